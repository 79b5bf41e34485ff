//! The reference's variables name two KMEs: one to draw at as the "master", and one to collect at
//! as the "slave". A process needs only that of the role which it plays.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use super::{Backend, BatchLimits, Calling, Delivery, Request, local};
use crate::Error;

type Role = Result<Box<dyn Backend>, Error>;

pub(crate) struct Roles {
    master: Role,
    slave: Role,
    /// The name that keys are collected under.
    master_sae_id: String,
    /// Whether a probe is about the slave's KME, since that is the one that fails.
    slave_is_silent: AtomicBool,
}

impl Roles {
    pub(crate) fn new(master: Role, slave: Role, master_sae_id: &str) -> Self {
        Self {
            master,
            slave,
            master_sae_id: master_sae_id.to_owned(),
            slave_is_silent: AtomicBool::new(false),
        }
    }
}

impl Backend for Roles {
    fn call<'a>(&'a self, peer: &'a str, request: &'a Request, deadline: Instant) -> Calling<'a> {
        let is_slaves = match request {
            Request::Status => self.master.is_err() || self.slave_is_silent.load(Relaxed),
            _ => matches!(request, Request::Collect(_)),
        };
        let (role, peer) = match is_slaves {
            true => (&self.slave, self.master_sae_id.as_str()),
            false => (&self.master, peer),
        };
        Box::pin(async move {
            let kme = role
                .as_ref()
                .map_err(|error| local(Delivery::NotSent, error.clone()))?;
            let result = kme.call(peer, request, deadline).await;
            if is_slaves {
                let is_silent = result
                    .as_ref()
                    .is_err_and(|it| it.delivery != Delivery::Answered);
                self.slave_is_silent.store(is_silent, Relaxed);
            }
            result
        })
    }

    fn certificate_expiry(&self) -> Option<SystemTime> {
        self.master.as_ref().ok()?.certificate_expiry()
    }

    fn batch_limits(&self) -> BatchLimits {
        let of = |role: &Role| role.as_ref().map_or(super::ONE_KEY, |it| it.batch_limits());
        BatchLimits {
            draw: of(&self.master).draw,
            collect: of(&self.slave).collect,
        }
    }

    fn take_sign_of_restart(&self) -> bool {
        self.master
            .as_ref()
            .is_ok_and(|it| it.take_sign_of_restart())
    }
}
