//! What a renewal needs of this site's settings.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use qkdkem_rustls::{Qkd, Settings};
use qkdkem_supply::admission::SigningKey;

use crate::raw_keys::Credentials;

const GROUP: &str = "qkd_x25519mlkem768";

/// What changes when a file is written or replaced.
type Version = Option<(u64, u64, i64, i64)>;

fn version(path: &Path) -> (PathBuf, Version) {
    let found = path.metadata().ok();
    let version = found.map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()));
    (path.into(), version)
}

/// The two ends of a tunnel, as this one knows them.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Ends {
    pub(crate) peer: String,
    /// What tells this tunnel from another of the same two sites: this end's WireGuard public key and
    /// the other's, or without an interface the listener's port, twice.
    pub(crate) labels: [String; 2],
    pub(crate) is_caller: bool,
}

pub(crate) struct Site {
    pub(crate) settings: Settings,
    pub(crate) credentials: Credentials,
    /// The names and labels of both ends, to which every key is bound.
    pub(crate) context: Vec<u8>,
    ends: Ends,
    files: [(PathBuf, Version); 2],
    _qkd: Qkd,
}

impl Site {
    pub(crate) fn load(path: &Path, ends: Ends) -> Result<Self> {
        let (file, settings, peer) = (version(path), Settings::load(path)?, &ends.peer);
        let key_path = settings.admission_key.as_deref().context(
            "these settings name no admission key, by which the other end would know this one; make \
             one with `qkdkem admission-key FILE`, and exchange cards with `qkdkem peer`",
        )?;
        let files = [file, version(key_path)];
        let listed = settings.peers.find(peer).with_context(|| {
            format!("{peer:?} is not a peer in {path:?}; give its card to `qkdkem peer add`")
        })?;
        ensure!(
            !listed.admission.is_empty(),
            "{peer:?} has no admission key in {path:?}; run `qkdkem peer card` at that site, and \
             give the card to `qkdkem peer add` here",
        );
        let own_key = SigningKey::load(key_path)?;
        let qkd = Qkd::new(settings.clone())?.with_only_peers(&[peer])?;
        let qkd = qkd.with_fresh_keys().with_groups(&[GROUP])?;

        let [ours, theirs] = &ends.labels;
        let mut fields = [[&settings.sae_id, ours], [peer, theirs]];
        if !ends.is_caller {
            fields.reverse();
        }
        let mut context = Vec::new();
        for field in fields.as_flattened() {
            context.push(field.len().try_into()?);
            context.extend(field.bytes());
        }
        Ok(Self {
            credentials: Credentials::new(&qkd, &own_key, &listed.admission)?,
            settings,
            context,
            ends,
            files,
            _qkd: qkd,
        })
    }

    /// Whether loading it again would give the same.
    pub(crate) fn is_current(&self, ends: &Ends) -> bool {
        self.ends == *ends && self.files.iter().all(|file| version(&file.0) == *file)
    }
}
