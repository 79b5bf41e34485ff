//! A simulated network, and endpoints at its sites.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use qkdkem_hybrid::{Group, Side, Trailer};
use qkdkem_simulator::{KmeCounts, Simulator, Spec};
use qkdkem_supply::{Endpoint, Error, PlainHost, Setup};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) fn triple() -> &'static Group {
    Group::named("qkd_x25519mlkem768").unwrap()
}

pub(crate) fn paper() -> &'static Group {
    Group::named("qkd_mlkem768").unwrap()
}

pub(crate) struct Lab {
    pub(crate) network: Simulator,
    hosts: AtomicUsize,
    _dir: TempDir,
}

/// One process at a site.
pub(crate) struct Host {
    endpoint: Endpoint,
    audit: PathBuf,
}

impl std::ops::Deref for Host {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Lab {
    pub(crate) fn new(spec: Spec) -> Self {
        let dir = TempDir::new().unwrap();
        Self {
            network: Simulator::start(spec, dir.path()).unwrap(),
            hosts: AtomicUsize::new(0),
            _dir: dir,
        }
    }

    pub(crate) fn host(&self, sae_id: &str) -> Host {
        self.host_with(sae_id, |settings| settings)
    }

    pub(crate) fn host_with(&self, sae_id: &str, edit: impl FnOnce(String) -> String) -> Host {
        let site = self.network.site(sae_id);
        let path = site.dir().join(format!(
            "{}.toml",
            self.hosts.fetch_add(1, Ordering::Relaxed)
        ));
        let audit = path.with_extension("jsonl");
        let settings = site
            .settings(self.network.spec().api)
            .replace("[kme]", "[kme]\ntimeout = \"30s\"");
        fs::write(
            &path,
            format!(
                "{}\n[log]\nlevel = \"off\"\naudit = {audit:?}\n",
                edit(settings)
            ),
        )
        .unwrap();
        let setup = Setup::load(Some(&path), &|_| None, Arc::new(PlainHost));
        Host {
            endpoint: Endpoint::new(Arc::new(setup)),
            audit,
        }
    }

    pub(crate) fn counts(&self, sae_id: &str) -> KmeCounts {
        self.network.site(sae_id).counts()
    }
}

pub(crate) fn client_flow(settings: String) -> String {
    settings.replace("flow = \"server\"", "flow = \"client\"")
}

impl Host {
    pub(crate) fn audit(&self) -> Vec<Value> {
        let text = fs::read_to_string(&self.audit).unwrap();
        let whole_lines = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        whole_lines
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub(crate) fn count(&self, result: &str) -> usize {
        self.audit()
            .iter()
            .filter(|line| line["result"] == result)
            .count()
    }
}

/// What a handshake left on the wire, and its QKD key.
pub(crate) struct Handshake {
    pub(crate) hello: Vec<u8>,
    pub(crate) key: Vec<u8>,
}

pub(crate) fn trailer(side: Side, share: &[u8]) -> Trailer<'_> {
    Trailer::decode(triple().split(side, share).unwrap().suffix).unwrap()
}

/// The share with its trailer changed.
pub(crate) fn rewrite<'a>(
    side: Side,
    share: &'a [u8],
    change: impl FnOnce(&mut Trailer<'a>),
) -> Vec<u8> {
    let mut trailer = trailer(side, share);
    change(&mut trailer);
    [
        &share[..triple().base_len(side)],
        &trailer.encode().unwrap(),
    ]
    .concat()
}

pub(crate) fn handshake(
    client: &Endpoint,
    server: &Endpoint,
    group: &'static Group,
) -> Result<Handshake, Error> {
    let exchange = client.start(group)?;
    let (reply, secret) = server.answer(group, exchange.share())?;
    assert_eq!(client.finish(&exchange, &reply)?.expose(), secret.expose());
    let key = secret.expose().last_chunk::<32>().unwrap().to_vec();
    Ok(Handshake {
        hello: exchange.share().to_vec(),
        key,
    })
}

#[track_caller]
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub(crate) fn assert_distinct(keys: &[Vec<u8>]) {
    assert_eq!(
        keys.iter().collect::<HashSet<_>>().len(),
        keys.len(),
        "a key served twice"
    );
}
