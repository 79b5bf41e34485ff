//! Keys for tunnels, with both sites as deployed and a local KME.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Result, ensure};
use qkdkem_harness::{Process, free_port};

use crate::groups::{self, TRIPLE};
use crate::link::Tuning;
use crate::programs::{self, OneShot, Server, Stack, qkdkem};
use crate::results::Results;
use crate::run::Run;
use crate::schedule::{Arm, millis};

const PLUGIN: &str = "libstrongswan-qkdkem.so";
/// Where Debian has the daemon.
const STRONGSWAN: &str = "/usr/lib/ipsec";

/// From the start of the calling end until both have the same new key. That is a whole renewal but
/// for the call to `wg`, so it needs no interface. Without QKD, a script would agree on such a key
/// with `openssl s_client`.
pub(super) fn wireguard(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let ends = link.ends(Tuning::DEPLOYED, &run.scratch)?;
    let _agents = programs::agents(&ends)?;
    let files = [&ends.client, &ends.server].map(|it| it.with_file_name("tunnel.key"));
    let mut renew = || {
        let address = format!("127.0.0.1:{}", free_port()?);
        let start = |words: &str, settings, file| {
            let mut command = qkdkem(&format!("wireguard {words} {address}"), settings)?;
            Process::spawn(command.arg("--key-file").arg(file))
        };
        let listener = start("--peer alice --listen", &ends.server, &files[1])?;
        listener.wait_for(&address)?;
        let started = Instant::now();
        let caller = start("--peer bob --connect", &ends.client, &files[0])?;
        caller.until("get a key", || {
            let [ours, theirs] = files.each_ref().map(|it| fs::read(it).ok());
            ours.filter(|it| Some(it) == theirs.as_ref())
        })?;
        Ok(millis(started.elapsed()))
    };
    let (plain, baseline) = (Stack::plain(), groups::baseline());
    let server = Server::s_server(&plain, &[baseline], &run.certificate)?;
    let mut classical = server.s_client(&plain, baseline);
    let mut classical = || classical.time();
    let subjects = [
        (TRIPLE, &mut renew as &mut dyn FnMut() -> Result<f64>),
        (baseline, &mut classical),
    ];
    let mut arms =
        subjects.map(|(name, it)| Arm::new("a first key", name, it).warm_up(run.pick(1, 0)));
    // Each end takes a second to stop.
    run.schedule(run.pick(10, 1)).run(&mut arms, results)
}

/// `swanctl` sets up an IKE SA without a child, between two daemons in a network of their own.
pub(super) fn ike(run: &Run, results: &mut Results) -> Result<()> {
    let plugin = env::current_exe()?.with_file_name(PLUGIN);
    ensure!(
        plugin.exists(),
        "there is no {plugin:?}; run `make bench BENCH=ike`"
    );
    let link = run.link(Duration::ZERO)?;
    let ends = link.ends(Tuning::DEPLOYED, &run.scratch)?;
    let _agents = programs::agents(&ends)?;
    let mut unshare = Stack::plain().command("unshare");
    let script = "ip link set lo up; echo made; exec cat >&2";
    let (network, _open, mut made) =
        Process::spawn_piped(unshare.args(["--net", "sh", "-ec", script]))?;
    std::io::copy(&mut made, &mut std::io::sink())?;
    ensure!(
        network.is_running(),
        "this suite needs root: {}",
        network.last_words()
    );

    let methods = [TRIPLE, "x25519"];
    let _daemons = [
        charon(&network, &plugin, &ends.client, [501, 502], methods)?,
        charon(&network, &plugin, &ends.server, [502, 501], methods)?,
    ];
    let mut arms = methods.map(|method| {
        let initiate = swanctl(&ends.client, &format!("--initiate --ike {method}"));
        let mut initiate = OneShot::new(initiate, ["completed successfully".into()]);
        let terminate = format!("--terminate --ike {method}");
        let settings = &ends.client;
        Arm::new("an IKE SA", method, move || {
            let time = initiate.time();
            programs::run(&mut swanctl(settings, &terminate))?;
            time
        })
    });
    run.schedule(run.pick(200, 2)).run(&mut arms, results)
}

/// Starts a daemon beside these settings, with a connection for each method and no other proposal.
fn charon(
    network: &Process,
    plugin: &Path,
    settings: &Path,
    [port, remote_port]: [u16; 2],
    methods: [&str; 2],
) -> Result<Process> {
    let dir = settings.with_file_name("");
    programs::run(
        qkdkem("init --program strongswan", settings)?
            .arg("--dir")
            .arg(&dir),
    )?;
    let plugins = "openssl kdf nonce socket-default kernel-netlink vici";
    let daemon = format!(
        "include qkdkem.conf
         charon {{
             load = {plugins} qkdkem
             port = {port}
             port_nat_t = 4{port}
             plugins {{ vici {{ socket = unix://vici
             }} }}
             filelog {{ stderr {{ flush_line = yes
             }} }}
         }}
         swanctl {{ load = openssl
         }}"
    );
    let connection = |method| {
        format!(
            "{method} {{
                 remote_addrs = 127.0.0.1
                 remote_port = {remote_port}
                 mobike = no
                 proposals = aes256gcm16-prfsha384-{method}
                 local {{ auth = psk
                     id = {port}.{method}
                 }}
                 remote {{ auth = psk
                     id = {remote_port}.{method}
                 }}
             }}\n"
        )
    };
    let connections = methods.map(connection).concat();
    let secrets = "secrets { ike { secret = only for this benchmark\n} }";
    fs::write(dir.join("strongswan.conf"), daemon)?;
    fs::write(
        dir.join("swanctl.conf"),
        format!("connections {{\n{connections}}}\n{secrets}"),
    )?;

    // The copy is out of AppArmor's reach, and the mounts are seen by this process alone.
    let script = format!(
        "mkdir plugins; cp \"$0\" plugins; cp {STRONGSWAN}/charon .
         for it in {plugins}; do cp {STRONGSWAN}/plugins/libstrongswan-$it.so plugins; done
         mount -t tmpfs none /run; mount --bind plugins {STRONGSWAN}/plugins; exec ./charon"
    );
    let mut command = Stack::plain().command("nsenter");
    command.args(["--net", "--target", &network.pid().to_string()]);
    command
        .args(["unshare", "--mount", "sh", "-ec", &script])
        .arg(plugin);
    let daemon = Process::spawn(
        command
            .current_dir(&dir)
            .env("STRONGSWAN_CONF", "strongswan.conf"),
    )?;
    daemon.wait_for("worker threads")?;
    programs::run(&mut swanctl(settings, "--load-all --file swanctl.conf"))?;
    Ok(daemon)
}

fn swanctl(settings: &Path, words: &str) -> std::process::Command {
    let mut swanctl = Stack::plain().command("swanctl");
    swanctl.current_dir(settings.with_file_name(""));
    swanctl
        .env("STRONGSWAN_CONF", "strongswan.conf")
        .env("SWANCTL_DIR", ".");
    swanctl.args(words.split(' ')).arg("--uri=unix://vici");
    swanctl
}
