//! Key exchange groups that put QKD keys into TLS 1.3, for unmodified rustls.
//!
//! ```no_run
//! # fn main() -> Result<(), qkdkem_rustls::Error> {
//! # let roots = rustls::RootCertStore::empty();
//! let qkd = qkdkem_rustls::Qkd::load("qkdkem.toml")?;
//! let config = qkd
//!     .client_builder()
//!     .with_root_certificates(roots)
//!     .with_no_client_auth();
//! // Use `config` as any other, and keep `qkd` until the program ends.
//! # Ok(())
//! # }
//! ```
//!
//! The settings, pools, budgets, agent and logs are those of the OpenSSL provider, which can be the
//! other end. `docs/programs.md` is the manual.

#![forbid(unsafe_code)]

mod group;
#[cfg(feature = "tokio")]
mod host;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use qkdkem_hybrid::{Group, Layout};
use qkdkem_supply::{Endpoint, Setup};
pub use qkdkem_supply::{Error, Host, PlainHost, Reason, Settings};
use rustls::crypto::{CryptoProvider, SupportedKxGroup, aws_lc_rs};
use rustls::version::TLS13;
use rustls::{ClientConfig, ConfigBuilder, NamedGroup, ServerConfig, WantsVerifier};

use crate::group::KxGroup;

/// A program's supply of QKD keys, and the source of its rustls configurations.
///
/// Keep it for as long as those are in use, since their handshakes fail once it is dropped.
/// Dropping it wipes pooled keys, closes key streams and writes out the audit log, and blocks until
/// that is done. So does the program's exit, if it is still there then.
///
/// A forked child can go on using it and its configurations, and gets keys of its own.
pub struct Qkd {
    setup: Arc<Setup>,
    /// The groups have only weak references, since rustls needs them to live for ever.
    endpoint: Arc<Endpoint>,
    /// With their code points.
    chosen: Vec<(&'static Group, u16)>,
    groups: Vec<&'static dyn SupportedKxGroup>,
}

impl Qkd {
    /// Loads a settings file and the files that it names. It starts no thread and calls no KME.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(Settings::load(path.as_ref())?)
    }

    /// The same with settings from elsewhere, such as [`Settings::parse`] or [`Settings::find`].
    pub fn new(settings: Settings) -> Result<Self, Error> {
        #[cfg(feature = "tokio")]
        let host = host::TokioHost;
        #[cfg(not(feature = "tokio"))]
        let host = PlainHost;
        Self::with_host(settings, Arc::new(host))
    }

    /// The same with another way to wait for keys.
    ///
    /// Handshakes in a `LocalSet` on a multi-threaded tokio runtime need [`PlainHost`], since tokio
    /// panics there at the `block_in_place` that is otherwise used.
    pub fn with_host(settings: Settings, host: Arc<dyn Host>) -> Result<Self, Error> {
        let setup = Setup::new(settings, host)?;
        let mut triple_hybrids = setup.groups().to_vec();
        triple_hybrids.retain(|(group, _)| group.layout == Layout::Trailer);
        Ok(Self::on(setup, triple_hybrids))
    }

    /// Has it take keys shared with these peers alone, as a client and as a server. In the client
    /// flow and the paper's groups, the first is the one that is meant.
    ///
    /// Configurations that were made before this call stop working. If no ID is a listed peer, that
    /// is an error: here, or with an agent at each handshake.
    pub fn with_only_peers(self, ids: &[&str]) -> Result<Self, Error> {
        if ids.is_empty() {
            let detail = "the list of only-peers is empty; name at least one";
            return Err(Error::new(Reason::Settings, detail));
        }
        let setup = Setup::clone(&self.setup).only_peers(ids).checked()?;
        Ok(Self::on(setup, self.chosen.clone()))
    }

    /// Has each handshake take a key of its own, even where the settings turn expansion on. As a
    /// client, and for signed hellos, it fetches no key ahead, so those handshakes wait for the KME.
    ///
    /// Configurations that were made before this call stop working.
    pub fn with_fresh_keys(self) -> Self {
        Self::on(Setup::clone(&self.setup).fresh(), self.chosen.clone())
    }

    /// Has later configurations use these QKD groups in place of the three triple hybrids.
    /// A client sends a share for the first.
    pub fn with_groups(mut self, names: &[&str]) -> Result<Self, Error> {
        if names.is_empty() {
            let detail = "the list of groups is empty; name at least one";
            return Err(Error::new(Reason::Settings, detail));
        }
        let chosen = names.iter().map(|name| self.group(name));
        self.choose(chosen.collect::<Result<_, _>>()?);
        Ok(self)
    }

    /// Begins a client's configuration that has TLS 1.3 with QKD, and nothing else.
    pub fn client_builder(&self) -> ConfigBuilder<ClientConfig, WantsVerifier> {
        ClientConfig::builder_with_provider(self.provider().into())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has groups and TLS 1.3 suites")
    }

    /// Begins a server's configuration that has TLS 1.3 with QKD, and nothing else.
    pub fn server_builder(&self) -> ConfigBuilder<ServerConfig, WantsVerifier> {
        ServerConfig::builder_with_provider(self.provider().into())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has groups and TLS 1.3 suites")
    }

    /// rustls's aws-lc-rs provider with only the QKD groups and the TLS 1.3 suites.
    ///
    /// Add no other group to it: rustls prefers its own to ours, whatever their order.
    pub fn provider(&self) -> CryptoProvider {
        let mut provider = aws_lc_rs::default_provider();
        // A TLS 1.2 client can resume a session without any group, so their refusal is not enough.
        provider.cipher_suites.retain(|it| it.tls13().is_some());
        provider.kx_groups = self.groups.clone();
        provider
    }

    /// The name of a connection's `negotiated_key_exchange_group`, if that is a QKD group.
    pub fn group_name(&self, group: NamedGroup) -> Option<&'static str> {
        let mut groups = self.setup.groups().iter();
        let found = groups.find(|(_, code_point)| *code_point == u16::from(group));
        found.map(|(group, _)| group.name)
    }

    fn on(setup: Setup, groups: Vec<(&'static Group, u16)>) -> Self {
        let setup = Arc::new(setup);
        let mut qkd = Self {
            endpoint: Arc::new(Endpoint::new(setup.clone())),
            setup,
            chosen: Vec::new(),
            groups: Vec::new(),
        };
        qkd.choose(groups);
        qkd
    }

    fn choose(&mut self, groups: Vec<(&'static Group, u16)>) {
        let leak = |&(group, code_point): &_| {
            KxGroup::leak(group, code_point, &self.setup, &self.endpoint)
        };
        self.groups = groups.iter().map(leak).collect();
        self.chosen = groups;
    }

    fn group(&self, name: &str) -> Result<(&'static Group, u16), Error> {
        let named = Group::named(name);
        let mut groups = self.setup.groups().iter();
        let Some(&(group, code_point)) = groups.find(|(group, _)| Some(*group) == named) else {
            let detail = match named {
                Some(_) => format!("{name} needs the Cargo feature `research`"),
                None => format!("{name:?} is not a QKD group; `qkdkem groups` lists them"),
            };
            return Err(Error::new(Reason::Settings, detail));
        };
        Ok((group, code_point))
    }
}

impl Drop for Qkd {
    fn drop(&mut self) {
        // A handshake that waits for a key would keep the endpoint from being dropped.
        self.endpoint.shut_down();
    }
}

impl fmt::Debug for Qkd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Qkd")
            .field("groups", &self.groups)
            .finish_non_exhaustive()
    }
}
