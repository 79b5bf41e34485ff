//! Whether a KME's credentials have changed, and what the KME says to the new ones.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{Context, SHA256};
use tokio::task::JoinHandle;

use crate::backend::{Backend, Delivery, Failure, Request};
use crate::error::os_error;
use crate::settings::{KmeSettings, read_bytes};
use crate::{Error, Reason, Settings};

/// For each KME that has a peer, by its label.
pub(super) type Versions = BTreeMap<String, Version>;

#[derive(PartialEq)]
pub(super) struct Version {
    /// Of a KME's settings and of their files.
    digest: Vec<u8>,
    pub(super) taken: Taken,
}

/// How much of a version is in use. The watch goes on trying one until all of it is.
#[derive(PartialEq)]
pub(super) enum Taken {
    All,
    /// Its trust, beside an earlier identity.
    Trust,
    /// It does not work, and there is no earlier one.
    Nothing,
}

/// It reads the contents, since times and inodes can stay when a file or a symbolic link changes.
pub(super) fn versions(settings: &Settings) -> Versions {
    let version = |kme: &KmeSettings| {
        let mut digest = Context::new(&SHA256);
        digest.update(format!("{kme:?}").as_bytes());
        for path in files(kme) {
            let bytes = read_bytes(path).unwrap_or_default();
            digest.update(&bytes.len().to_be_bytes());
            digest.update(&bytes);
        }
        let (digest, taken) = (digest.finish().as_ref().to_vec(), Taken::All);
        (kme.label.clone(), Version { digest, taken })
    };
    let in_use = |kme: &&KmeSettings| settings.peers_at(kme).next().is_some();
    settings.kmes.iter().filter(in_use).map(version).collect()
}

fn files(kme: &KmeSettings) -> impl Iterator<Item = &PathBuf> {
    let secrets = [&kme.key, &kme.password_file, &kme.token_file];
    let public = [&kme.cert, &kme.ca, &kme.crl];
    secrets.into_iter().chain(public).flatten()
}

/// A question to a KME that spends no key, on a connection with the new credentials.
pub(super) struct Trial {
    pub(super) backend: Arc<dyn Backend>,
    /// A peer's name at that KME.
    pub(super) peer: String,
    pub(super) timeout: Duration,
}

pub(super) enum Verdict {
    Accepted,
    /// The credentials cannot be used, or the KME refuses them.
    Refused(Error),
    /// They make us refuse the KME.
    Distrusted(Error),
    /// The KME did not answer.
    Unknown(Error),
}

/// Holds all trials at once, so that they take as long as the slowest.
pub(super) fn hold(trials: Vec<Trial>) -> Result<Vec<Verdict>, Error> {
    if trials.is_empty() {
        return Ok(Vec::new());
    }
    let cannot = |error: &dyn std::fmt::Display| os_error("try the new credentials", error);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build().map_err(|it| cannot(&it))?;
    let tasks = Vec::from_iter(trials.into_iter().map(|it| runtime.spawn(it.verdict())));
    let finish = |task: JoinHandle<_>| runtime.block_on(task).map_err(|it| cannot(&it));
    let verdicts = tasks.into_iter().map(finish).collect();
    // Does not wait for a name lookup that hangs.
    runtime.shutdown_background();
    verdicts
}

impl Trial {
    async fn verdict(self) -> Verdict {
        let deadline = Instant::now() + self.timeout;
        let answer = self.backend.call(&self.peer, &Request::Status, deadline);
        answer.await.err().map_or(Verdict::Accepted, Verdict::of)
    }
}

impl Verdict {
    fn of(failure: Failure) -> Self {
        use Reason::{Credentials, KmeRefused, KmeUntrusted};
        let is_answer = failure.delivery == Delivery::Answered;
        let error = Error::from(failure);
        match error.reason() {
            KmeUntrusted => Self::Distrusted(error),
            KmeRefused | Credentials | Reason::Settings => Self::Refused(error),
            // It has let us in, though it may lack the status route or not know that peer.
            _ if is_answer => Self::Accepted,
            _ => Self::Unknown(error),
        }
    }
}
