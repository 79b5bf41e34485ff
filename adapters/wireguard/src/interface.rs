//! One peer of a WireGuard interface, through `wg`, which serves the kernel and user space alike.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use zeroize::Zeroizing;

use crate::dump::{Dump, NONE};
use crate::hand_over::{command, lock};
use crate::keeper::Target;
use crate::key::{Key, PublicKey};
use crate::log::say;

/// How long `wg` may take.
const WG_TIME: Duration = Duration::from_secs(3);
/// Only root can enter it, so no other user can keep a process from starting.
const LOCKS: &str = "/run/qkdkem-wireguard";

pub(crate) struct Interface {
    name: String,
    peer: PublicKey,
    /// The interface's public key, when it was last read.
    own_key: String,
    /// The preshared key that the peer should have.
    wanted: Key,
}

impl Interface {
    /// Checks that the interface has this peer, and changes nothing.
    pub(crate) fn open(name: &str, peer: &PublicKey) -> Result<Self> {
        let mut interface = Self {
            name: name.into(),
            peer: peer.clone(),
            own_key: String::new(),
            wanted: Key::random()?,
        };
        if interface.read(|_, dump| Ok(dump.preshared_key == NONE))? {
            say(format_args!(
                "the peer has had no preshared key, so traffic passes without QKD whenever {name} \
                 starts; give it one from `wg genpsk` in the interface's file, another at each end"
            ));
        }
        Ok(interface)
    }

    /// `wg set` would make a peer that is missing, so every change begins with this.
    fn read<T>(&mut self, then: impl FnOnce(&Self, &Dump<'_>) -> Result<T>) -> Result<T> {
        let name = &self.name;
        let text = wg(&["show", name, "dump"], None).with_context(|| {
            format!("cannot read {name}; it must be up, and this needs root and wireguard-tools")
        })?;
        let dump = Dump::find(str::from_utf8(&text)?, self.peer.as_str()).with_context(|| {
            format!("{name} has no peer with this --public-key; `wg show {name} peers` lists them")
        })?;
        self.own_key = dump.own_key.into();
        then(self, &dump)
    }

    fn has_wanted_key(&self, dump: &Dump<'_>) -> bool {
        dump.preshared_key == self.wanted.expose()
    }

    /// A session outlives its preshared key by up to 180 s, unless the peer is removed. One request
    /// removes it and adds it again, so no crash of ours can come between the two.
    fn set(&self, key: &Key, ends_session: bool, dump: &Dump<'_>) -> Result<()> {
        let peer = ["peer", self.peer.as_str()];
        let mut words = vec!["set", &self.name];
        if ends_session {
            words.extend(peer.into_iter().chain(["remove"]));
        }
        words.extend(peer.into_iter().chain(["preshared-key", "/dev/stdin"]));
        if ends_session {
            words.extend(dump.settings.as_flattened());
        }
        wg(&words, Some(key)).with_context(|| format!("cannot change {}", self.name))?;
        Ok(())
    }
}

impl Target for Interface {
    fn install(&mut self, key: &Key, ends_session: bool) -> Result<()> {
        self.read(|this, dump| {
            // `mend` must still see that, and end the session.
            ensure!(this.has_wanted_key(dump), "{} was reloaded", this.name);
            this.set(key, ends_session, dump)
        })?;
        let has_taken = self.read(|_, dump| Ok(dump.preshared_key == key.expose()))?;
        ensure!(has_taken, "{} has not taken the key", self.name);
        self.wanted = key.clone();
        Ok(())
    }

    fn withdraw(&mut self) -> Result<()> {
        self.wanted = Key::random()?;
        self.read(|this, dump| this.set(&this.wanted, true, dump))
    }

    /// A session may have begun under the other key, so it is ended.
    fn mend(&mut self) -> Result<bool> {
        self.read(|this, dump| match this.has_wanted_key(dump) {
            true => Ok(false),
            false => this.set(&this.wanted, true, dump).map(|()| true),
        })
    }

    fn public_keys(&self) -> Option<[String; 2]> {
        Some([self.own_key.clone(), self.peer.to_string()])
    }

    /// An interface's name belongs to a network namespace, and `/run` may serve several.
    fn claim(&self) -> Result<Option<File>> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(LOCKS);
        made.with_context(|| format!("cannot make {LOCKS}; this needs root"))?;
        let network = fs::metadata("/proc/self/ns/net").context("cannot read /proc")?;
        let peer = self.peer.as_str().replace('/', "_");
        let name = format!("{}-{}-{peer}", network.ino(), self.name);
        lock(&Path::new(LOCKS).join(name), "this peer of this interface").map(Some)
    }
}

/// Returns its output, which may have every secret of the interface.
fn wg(words: &[&str], key: Option<&Key>) -> Result<Zeroizing<Vec<u8>>> {
    let output = command("wg", WG_TIME, key)?.args(words).output()?;
    let text = Zeroizing::new(output.stdout);
    match String::from_utf8_lossy(&output.stderr).lines().next() {
        _ if output.status.success() => Ok(text),
        Some(cause) => bail!("{cause}"),
        None => bail!("`wg` has not answered within {WG_TIME:?}"),
    }
}
