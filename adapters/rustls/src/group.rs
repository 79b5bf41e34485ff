//! rustls's key exchange traits, over the three calls of an [`Endpoint`].

use std::fmt;
use std::sync::{Arc, Weak};

use qkdkem_hybrid::Group;
use qkdkem_supply::{ClientExchange, Endpoint, Error, Reason, Setup};
use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{NamedGroup, OtherError, ProtocolVersion};

#[derive(Clone)]
pub(crate) struct KxGroup {
    group: &'static Group,
    name: NamedGroup,
    setup: Weak<Setup>,
    endpoint: Weak<Endpoint>,
}

impl KxGroup {
    /// rustls takes only `'static` groups. What is leaked holds no key, file or thread.
    pub(crate) fn leak(
        group: &'static Group,
        code_point: u16,
        setup: &Arc<Setup>,
        endpoint: &Arc<Endpoint>,
    ) -> &'static dyn SupportedKxGroup {
        Box::leak(Box::new(Self {
            group,
            name: code_point.into(),
            setup: Arc::downgrade(setup),
            endpoint: Arc::downgrade(endpoint),
        }))
    }

    /// Runs one step, and logs its failure, of which the peer sees only `illegal_parameter`.
    fn step<T>(
        &self,
        call: impl FnOnce(&Endpoint) -> Result<T, Error>,
    ) -> Result<T, rustls::Error> {
        let result = match self.setup.upgrade().zip(self.endpoint.upgrade()) {
            Some((setup, endpoint)) => {
                call(&endpoint).inspect_err(|error| setup.log_error(self.group.name, error))
            }
            None => Err(Error::new(
                Reason::Settings,
                "the `Qkd` that made this configuration was dropped; keep it while that is in use",
            )),
        };
        result.map_err(|error| OtherError(Arc::new(error)).into())
    }
}

impl SupportedKxGroup for KxGroup {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, rustls::Error> {
        Ok(Box::new(Started {
            exchange: self.step(|endpoint| endpoint.start(self.group))?,
            group: self.clone(),
        }))
    }

    fn start_and_complete(
        &self,
        client_share: &[u8],
    ) -> Result<CompletedKeyExchange, rustls::Error> {
        let (share, secret) = self.step(|endpoint| endpoint.answer(self.group, client_share))?;
        Ok(CompletedKeyExchange {
            group: self.name,
            pub_key: share,
            secret: secret.expose().into(),
        })
    }

    fn name(&self) -> NamedGroup {
        self.name
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        version == ProtocolVersion::TLSv1_3
    }
}

impl fmt::Debug for KxGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.group.fmt(f)
    }
}

/// A client's exchange. It has no `hybrid_component`, which rustls could offer without the QKD key.
struct Started {
    group: KxGroup,
    exchange: ClientExchange,
}

impl ActiveKeyExchange for Started {
    fn complete(self: Box<Self>, server_share: &[u8]) -> Result<SharedSecret, rustls::Error> {
        let finish = |endpoint: &Endpoint| endpoint.finish(&self.exchange, server_share);
        Ok(self.group.step(finish)?.expose().into())
    }

    fn pub_key(&self) -> &[u8] {
        self.exchange.share()
    }

    fn group(&self) -> NamedGroup {
        self.group.name
    }
}
