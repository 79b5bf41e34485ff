//! `qkdkem doctor`: walks the chain from the settings to the keys, and says what to fix.

mod access;
mod address;
mod admission;
mod capacity;
mod keys;
mod kme;
mod module;
mod obstacle;
mod openssl_conf;
mod peers;
mod report;
mod site;
mod trial;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use self::report::Report;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if there are at most warnings. Spends no key without --spend-keys."
)]
pub(crate) struct Args {
    /// This site's settings [default: as the provider finds them]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The other site's settings, to check both ends of the link
    #[arg(long, value_name = "FILE")]
    peer_config: Option<PathBuf>,
    /// Try real keys: 1 at each KME, or with --peer-config 2, which are compared and checked for single use
    #[arg(long)]
    spend_keys: bool,
    /// The provider module [default: beside this program, and where it is installed]
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
    /// The service's openssl.cnf, which must give QKD and nothing else [default: $OPENSSL_CONF]
    #[arg(long, value_name = "FILE")]
    openssl_conf: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    // `OPENSSL_CONF` names the file to examine, so this process must not load it.
    qkdkem_libssl::start_without_cnf();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.context("cannot start a runtime")?;
    let mut report = Report::new(args.json);
    runtime.block_on(examine(&args, &mut report));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    module::examine(args.module.as_deref(), &mut report);
    openssl_conf::examine(args.openssl_conf.as_deref(), &mut report);
    Ok(ExitCode::from(u8::from(!report.finish())))
}

async fn examine(args: &Args, report: &mut Report) {
    let here = site::examine(args.config.as_deref(), "This site", report).await;
    let there = match args.peer_config.as_deref() {
        Some(path) => Some(site::examine(Some(path), "The other site", report).await),
        None => None,
    };

    report.section("Keys");
    match (here, there) {
        (None, _) | (_, Some(None)) => report.skip("keys", "these need a working KME connection, checked above"),
        (Some(here), Some(Some(there))) => match (keys::are_a_pair(&here, &there, report), args.spend_keys) {
            (false, _) => {}
            (true, false) => report.skip("keys", "add --spend-keys to compare the two KMEs' keys, which spends 2"),
            (true, true) => keys::compare(&here, &there, report).await,
        },
        (Some(here), None) if args.spend_keys => keys::draw_from_each(&here, report).await,
        (Some(_), None) => report.skip(
            "keys",
            "add --spend-keys to draw 1 key, and --peer-config FILE as well to compare 2 with the other site's",
        ),
    }
}
