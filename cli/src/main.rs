//! The `qkdkem` command.

// Its `println!` and the like do not panic when a reader such as `head` has stopped.
#[macro_use]
extern crate anstream;

mod admission_key;
mod agent;
mod audit;
mod demo;
mod doctor;
mod edit;
mod groups;
mod init;
mod manuals;
mod peer;
mod pkcs11;
mod probe;
mod reload;
mod sim;
mod status;
mod table;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Keys from quantum key distribution (QKD) in TLS 1.3, for programs that use OpenSSL
#[derive(Parser)]
#[command(name = "qkdkem", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a QKD handshake between two simulated sites, and show what happened
    Demo(demo::Args),
    /// Run a simulated network of KMEs, or control one that is running
    Sim(sim::Args),
    Init(Box<init::Args>),
    Peer(peer::Args),
    Probe(probe::Args),
    /// Check the settings, the credentials, the KME and the module, and say what to fix
    Doctor(doctor::Args),
    /// Serve this host's QKD keys on a Unix socket
    Agent(agent::Args),
    /// Show the agent's keys, pools and KME
    Status(status::Args),
    /// Have the agent read its settings and credentials again, and say whether it took them
    Reload(reload::Args),
    /// Check the audit logs of one site or several, and sum up their keys
    Audit(audit::Args),
    /// Measure what QKD costs, on simulated KMEs or on your own
    Bench(qkdkem_bench::Args),
    /// List the TLS groups
    Groups(groups::Args),
    /// Rotate the key that signs this site's hellos, or make one
    AdmissionKey(admission_key::Args),
    Wireguard(qkdkem_wireguard::Args),
    Completions(manuals::Completions),
    #[command(hide = true)]
    ManPages(manuals::ManPages),
}

fn main() -> ExitCode {
    qkdkem_supply::settings::use_tokens(pkcs11::open);
    let succeeded = |()| ExitCode::SUCCESS;
    let outcome = match Cli::parse().command {
        Command::Demo(args) => demo::run(args),
        Command::Sim(args) => sim::run(args),
        Command::Init(args) => init::run(*args),
        Command::Peer(args) => peer::run(args).map(succeeded),
        Command::Probe(args) => probe::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Agent(args) => agent::run(args).map(succeeded),
        Command::Status(args) => status::run(args).map(succeeded),
        Command::Reload(args) => reload::run(args).map(succeeded),
        Command::Audit(args) => audit::run(args),
        Command::Bench(args) => qkdkem_bench::run(args),
        Command::Groups(args) => groups::run(args).map(succeeded),
        Command::AdmissionKey(args) => admission_key::run(args).map(succeeded),
        Command::Wireguard(args) => qkdkem_wireguard::run(args).map(succeeded),
        Command::Completions(args) => manuals::completions(args, Cli::command()),
        Command::ManPages(args) => manuals::man_pages(args, Cli::command()),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("qkdkem: {error:#}");
        ExitCode::FAILURE
    })
}
