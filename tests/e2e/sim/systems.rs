//! `qkdkem sim` with several systems, and with several SAEs on one KME.

use std::fs;
use std::path::Path;
use std::process::Command;

use qkdkem_tests::*;
use serde_json::Value;
use tempfile::TempDir;

/// A network that was started from a file, and is used through the files that it wrote.
struct Network {
    _process: Process,
    dir: TempDir,
}

impl Network {
    fn start(text: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("network.toml"), text).unwrap();
        let process = Process::spawn(&mut sim(dir.path(), "--network network.toml"));
        process.wait_for("Ready");
        Self {
            _process: process,
            dir,
        }
    }

    fn tell(&self, line: &str) -> Output {
        run(&mut sim(self.dir.path(), line))
    }

    fn counts(&self) -> Value {
        serde_json::from_str(&self.tell("counts --json").succeeded().text).unwrap()
    }

    fn openssl(&self, host: &str, line: &str) -> Command {
        let mut command = Command::new("openssl");
        command.current_dir(self.dir.path().join("qkdkem-sim").join(host));
        command
            .env("OPENSSL_CONF", "openssl.cnf")
            .args(line.split(' '));
        command
    }

    fn serve(&self, host: &str) -> Server {
        let line = "s_server -www -accept 127.0.0.1:0 -cert server.pem -key server.key";
        Server::start(&mut self.openssl(host, line))
    }

    fn connect(&self, host: &str, server: &Server) -> Output {
        let line = "s_client -CAfile ca.pem -verify_return_error -connect 127.0.0.1:";
        run(&mut self.openssl(host, &format!("{line}{}", server.port)))
    }
}

fn sim(dir: &Path, line: &str) -> Command {
    let mut command = qkdkem();
    command.current_dir(dir).arg("sim").args(line.split(' '));
    command
}

/// The first example under a heading of the manual.
fn example(heading: &str) -> String {
    let page = fs::read_to_string(root().join("docs/simulator.md")).unwrap();
    let (_, section) = page.split_once(heading).unwrap();
    let (_, block) = section.split_once("```toml\n").unwrap();
    block.split_once("```").unwrap().0.to_owned()
}

#[test]
fn the_hub_of_the_manual_serves_both_neighbours_and_each_system_can_be_changed() {
    let network = Network::start(&example("### Several systems"));
    let hub = network.serve("hub");
    network.connect("bob", &hub).succeeded();
    network.tell("inject --system north 1 down").succeeded();
    network.connect("bob", &hub).failed();
    network.connect("carol", &hub).succeeded();

    let systems = &network.counts()["systems"];
    assert_eq!(systems["north"]["kmes"]["1"]["drawn"], 1);
    assert_eq!(systems["south"]["kmes"]["1"]["collected"], 1);
    network
        .tell("counts")
        .says("System north")
        .says("System south");
    for (line, cause) in [
        ("restart 1", "--system; the systems are north, south"),
        ("restart 1 --system east", "there is no system \"east\""),
        ("--network network.toml", "a simulator is running"),
    ] {
        network.tell(line).failed().says(cause);
    }
}

#[test]
fn saes_on_one_kme_share_its_store_and_its_faults() {
    for api in ["014", "004"] {
        let sites = example("### Several SAEs on one KME");
        let network = Network::start(&format!("api = \"{api}\"\n{sites}"));
        let bob = network.serve("bob");
        network.connect("web", &bob).succeeded();
        network.connect("mail", &bob).succeeded();
        let counts = network.counts();
        assert_eq!(counts["kmes"].as_object().unwrap().len(), 2);
        assert_eq!(counts["links"][0]["collected"], 2);

        network.tell("inject mail down").succeeded();
        network.connect("web", &bob).failed();
    }
}

#[test]
fn mistakes_are_named() {
    let dir = tempfile::tempdir().unwrap();
    let system = |name| format!("[[system]]\nname = \"{name}\"\n");
    let shared = |more| format!("site = [{{ sae_id = \"a\" }}, {{ sae_id = \"b\", {more} }}]\n");
    for (text, cause) in [
        (shared("kme = \"c\""), "no earlier site"),
        (shared("kme = \"a\", port = 1"), "no `port` of its own"),
        (
            shared("kme = \"a\"") + "api = \"004-tcp\"",
            "no certificates",
        ),
        (shared("host = \"a\""), "`host` belong in a [[system]]"),
        (
            system("n") + &shared("host = \"a\""),
            "two sites have the host",
        ),
        (system("n") + "stor = 1", "line 3"),
        (system("n") + "streams = \"kept\"", "only ETSI 004"),
        (system("../n"), "cannot name a system"),
        (system("n") + &system("n"), "cannot name a system"),
        (system("n") + &system("s"), "a peer has only one KME"),
        (
            format!("store = 1\n{}", system("n")),
            "put each key in its system",
        ),
    ] {
        fs::write(dir.path().join("network.toml"), text).unwrap();
        run(&mut sim(dir.path(), "--network network.toml"))
            .failed()
            .says(cause);
    }
}
