//! Settings files from the release, read by this checkout.

use std::fs;
use std::path::Path;

use qkdkem_tests::*;

/// Has the checkout's module make a handshake with two sites' `qkdkem.toml`, whose KMEs are running.
fn shake_hands(lab: &Lab, network: &Path) {
    let [alice, bob] = ["alice", "bob"].map(|name| {
        let (host, dir) = (lab.host(name).groups(TRIPLE), network.join(name));
        // Beside the original, whose paths are relative, with time for a busy machine.
        let (text, patient) = (dir.join("qkdkem.toml"), dir.join("patient.toml"));
        let text = fs::read_to_string(text).unwrap();
        fs::write(
            &patient,
            text.replace("[kme]\n", "[kme]\ntimeout = \"30s\"\n"),
        )
        .unwrap();
        let cnf = fs::read_to_string(host.cnf()).unwrap();
        let own = host.settings();
        fs::write(
            host.cnf(),
            cnf.replace(own.to_str().unwrap(), patient.to_str().unwrap()),
        )
        .unwrap();
        host
    });
    let openssl = OpenSsl::system();
    openssl
        .fetch(&alice, openssl.server(&bob, &[]).port, &[])
        .succeeded();
}

/// `init --config` reads and checks a file, and contacts nothing.
fn assert_loads(version: &Version, settings: &Path) {
    let (mut init, dir) = (version.qkdkem(), tempfile::tempdir().unwrap());
    run(init
        .current_dir(&dir)
        .args(["init", "--config"])
        .arg(settings))
    .succeeded();
}

#[test]
fn what_the_released_sim_writes_makes_a_handshake() {
    let Some(old) = Version::released() else {
        return;
    };
    for api in ["014", "004", "004-tcp"] {
        let (lab, dir) = (Lab::default(), tempfile::tempdir().unwrap());
        let sim = Process::spawn(
            old.qkdkem()
                .args(["sim", "--api", api, "--dir"])
                .arg(dir.path()),
        );
        sim.wait_for("Ready.");
        shake_hands(&lab, dir.path());
        // The lab lent only its TLS certificates, so the key was the released simulator's.
        assert_eq!(lab.keys(), (0, 0));
    }
}

#[test]
fn what_the_released_init_writes_makes_a_handshake() {
    let Some(old) = Version::released() else {
        return;
    };
    for api in [Api::Etsi014, Api::Etsi004] {
        let (lab, dir) = (Lab::default(), tempfile::tempdir().unwrap());
        for (own, peer) in [("alice", "bob"), ("bob", "alice")] {
            let (site, mut init) = (lab.site(own), old.qkdkem());
            init.current_dir(site.dir())
                .args([
                    "init",
                    "--sae-id",
                    own,
                    "--peer",
                    peer,
                    "--kme",
                    &site.url(api),
                ])
                .args("--ca ca.pem --cert sae.pem --key sae.key --dir".split(' '));
            run(init.arg(dir.path().join(own))).succeeded();
        }
        shake_hands(&lab, dir.path());
        assert_eq!(lab.keys(), (1, 1));
    }
}

#[test]
fn what_the_released_init_writes_for_an_agent_loads() {
    let Some(old) = Version::released() else {
        return;
    };
    let dir = tempfile::tempdir().unwrap();
    let flags = "init --sae-id alice --peer bob --peer carol --kme https://127.0.0.1 --ca ca.pem \
        --cert sae.pem --policy prefer --agent --agent-socket agent.sock --agent-allow nobody \
        --metrics 127.0.0.1:0";
    run(old.qkdkem().current_dir(&dir).args(flags.split(' '))).succeeded();
    assert_loads(&Version::current(), &dir.path().join("qkdkem.toml"));
}

#[test]
fn every_released_key_loads() {
    let Some(old) = Version::released() else {
        return;
    };
    for version in [old, Version::current()] {
        for file in ["etsi014.toml", "etsi004.toml"] {
            assert_loads(&version, &root().join("tests/compat").join(file));
        }
    }
}
