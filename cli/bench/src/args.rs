//! The command line of `qkdkem bench`.

use std::path::PathBuf;

use crate::programs::CertificateKind;
use crate::suite::Suite;

/// Measure what QKD costs, on simulated KMEs or on your own.
///
/// Writes raw CSV and summaries; `make bench` also makes a report of them. Exits with 1 if a
/// sample failed. A missed target is shown, and is no error.
#[derive(clap::Args)]
pub struct Args {
    /// The suites to run [default: all but ike and cerberis; on your own KMEs kem, paper and supply]
    #[arg(value_name = "SUITE")]
    pub(crate) suites: Vec<Suite>,
    /// Where the results go. Those of suites that are not run stay
    #[arg(long, value_name = "DIR", default_value = "bench-results")]
    pub(crate) out: PathBuf,
    /// Take just enough samples to show that everything works
    #[arg(long)]
    pub(crate) quick: bool,
    /// The TLS server's certificate. The suite paper runs each, and the others the first [default:
    /// rsa2048 in paper, ecdsa in the others]
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    pub(crate) cert: Vec<CertificateKind>,
    /// Use your own KMEs: the TLS client's settings
    #[arg(long, value_name = "FILE", requires = "peer_config")]
    pub(crate) config: Option<PathBuf>,
    /// The TLS server's settings
    #[arg(long, value_name = "FILE", requires = "config")]
    pub(crate) peer_config: Option<PathBuf>,
    /// The most keys a second to take from your own KMEs
    #[arg(long, value_name = "N", default_value_t = 3, requires = "config")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) keys_per_second: u32,
    /// Say how many of your keys would be spent, and stop
    #[arg(long, requires = "config")]
    pub(crate) dry_run: bool,
    /// Spend your keys without asking at the terminal
    #[arg(long, requires = "config")]
    pub(crate) yes: bool,
    /// The reference provider's module, built for ETSI 014 and the server flow
    #[arg(long, value_name = "FILE")]
    pub(crate) reference: Option<PathBuf>,
    /// The same, built for the client flow (QKD_KEY_ID_CH=ON)
    #[arg(long, value_name = "FILE")]
    pub(crate) reference_client_flow: Option<PathBuf>,
    /// Our module [default: beside this program, or where it is installed]
    #[arg(long, value_name = "FILE")]
    pub(crate) module: Option<PathBuf>,
    /// Be one arm of the benchmark that started this process
    #[arg(long, hide = true)]
    pub(crate) worker: bool,
}
