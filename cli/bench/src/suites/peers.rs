//! An operator's commands at a hub, each of whose peers has made one handshake.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};
use std::{env, fs};

use anyhow::{Context, Result};
use openssl::pkey::{PKey, Private};
use openssl::sign::Signer;
use qkdkem_hybrid::trailer::{Admission, SIGNATURE_LEN};
use qkdkem_hybrid::{Group, ShareDigest, Trailer};
use qkdkem_simulator::Fault;
use qkdkem_supply::admission::{Card, PublicKey};
use qkdkem_supply::agent::protocol::{Hello, Request};

use super::agent::Trip;
use crate::groups::TRIPLE;
use crate::link::Tuning;
use crate::programs::{self, OneShot, Stack, qkdkem};
use crate::results::Results;
use crate::run::Run;
use crate::schedule::Arm;

pub(super) fn measure(run: &Run, results: &mut Results) -> Result<()> {
    let counts = run.pick(&[10, 10_000][..], &[10]);
    counts.iter().try_for_each(|it| hub(run, *it, results))
}

fn hub(run: &Run, count: usize, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    link.simulator()?.site("bob").inject(Fault::AnyPeer);
    let settings = link.ends(Tuning::DEPLOYED, &run.scratch)?.server;
    let mut text = fs::read_to_string(&settings)?;
    text = text.replace("[agent]\n", "[agent]\nmetrics = \"127.0.0.1:0\"\n");
    // The link's other end is a peer too.
    let mut peers = Vec::new();
    for name in (1..count).map(|number| format!("peer-{number}")) {
        let key = PKey::generate_ed25519()?;
        let public = PublicKey(key.raw_public_key()?[..].try_into()?);
        text += &format!("[[peer]]\nsae_id = {name:?}\nadmission = [\"{public}\"]\n");
        peers.push((name, key, public));
    }
    fs::write(&settings, text)?;
    let agent = programs::agent(&settings)?;
    for (name, key, _) in &peers {
        greet(&settings, name, key)?;
    }

    let (sae_id, _, key) = peers.pop().context("there is no peer")?;
    let (last, keys) = (sae_id.clone(), vec![key]);
    let card = Card { sae_id, keys }.to_string();
    let mut add = qkdkem("peer add", &settings)?;
    add.arg(run.scratch.file("card", card)?);
    let mut curl = Stack::plain().command("curl");
    curl.args(["-q", "-sS", &agent.wait_for("metrics at ")?]);
    let mut audit = Stack::plain().command(env::current_exe()?);
    audit
        .arg("audit")
        .arg(settings.with_file_name("audit.jsonl"));
    let mut arms = [
        ("status", qkdkem("status", &settings)?, &*last),
        ("/metrics, by curl", curl, &last),
        ("reload", qkdkem("reload", &settings)?, "has reloaded"),
        ("peer add", add, "has reloaded"),
        ("audit", audit, &last),
    ]
    .map(|(name, command, sign)| {
        let program = OneShot::new(command, [sign.into()]);
        Arm::new(&format!("{count} peers"), name, program)
    });
    run.schedule(run.pick(7, 1)).run(&mut arms, results)
}

/// Has the agent answer a hello that `sender` has signed.
fn greet(settings: &Path, sender: &str, key: &PKey<Private>) -> Result<()> {
    let digest = ShareDigest(openssl::sha::sha256(sender.as_bytes()));
    let trailer = Trailer {
        sender,
        admission: Some(Admission {
            time: UNIX_EPOCH.elapsed()?.as_secs(),
            signature: [0; SIGNATURE_LEN],
        }),
        ..Trailer::default()
    };
    let mut suffix = trailer.encode()?;
    suffix.truncate(suffix.len() - SIGNATURE_LEN);
    let message = digest.admission_message(&suffix);
    suffix.extend(Signer::new_without_digest(key)?.sign_oneshot_to_vec(&message)?);
    let request = Request::Answer(Hello {
        group: Group::named(TRIPLE).context("a group is missing")?,
        digest,
        suffix: &suffix,
    });
    let socket = UnixStream::connect(settings.with_file_name("agent.sock"))?;
    Trip::to(socket, &request.encode(), true)?.time().map(drop)
}
