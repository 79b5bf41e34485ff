//! A simulated network of QKD key managers (KMEs), for tests, demonstrations and benchmarks.
//!
//! Each site has a KME on loopback that speaks ETSI GS QKD 014 and 004 over mutual TLS, and an
//! SAE that it knows by its certificate. Sites can share a KME, and [`Systems`] runs several networks
//! side by side. The keys are ordinary random bytes: nothing here is quantum, and nothing here is
//! fit to protect data.
//!
//! ```no_run
//! use qkdkem_simulator::{Api, Fault, Profile, Simulator, Spec};
//!
//! let spec = Spec::default().profile(Profile::CerberisXgr).without_delays();
//! let network = Simulator::start(spec, "network".as_ref())?;
//! let alice = network.site("alice");
//! println!("{} with {}", alice.url(Api::Etsi014), alice.cert().display());
//!
//! network.site("bob").inject(Fault::DifferentKeys);
//! assert_eq!(alice.counts().keys.drawn, 0);
//! # anyhow::Ok(())
//! ```

pub mod control;
mod counts;
mod etsi004;
mod etsi014;
mod fault;
mod files;
mod kme;
mod ledger;
mod limit;
mod network;
mod network_file;
mod pki;
mod port;
mod profile;
mod server;
mod simulator;
mod site;
mod spec;
mod systems;
mod tls;

pub use crate::{
    counts::{Counts, KeyCounts, KmeCounts, LinkCounts, Requests},
    fault::Fault,
    limit::Limit,
    network_file::NetworkFile,
    profile::Profile,
    simulator::Simulator,
    site::Site,
    spec::{Api, SiteSpec, Spec, Streams},
    systems::Systems,
};
