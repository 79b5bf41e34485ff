//! `qkdkem reload`, and credential files that are renewed under a running agent.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread;

use qkdkem_tests::*;

/// A certificate and its key.
type Identity = [Vec<u8>; 2];

/// Bob's agent, which reads its credentials through the symbolic link `data`, and a server.
struct Bob {
    agent: Agent,
    server: Server,
    host: Host,
    lab: Lab,
    /// One that the KME knows, and one of another network.
    good: Identity,
    foreign: Identity,
}

impl Bob {
    fn start(api: Api, is_good: bool) -> Self {
        let lab = Lab::new(Spec::default().api(api));
        let [good, foreign] = [&lab, &Lab::default()].map(|lab| {
            let site = lab.site("bob");
            [site.cert(), site.key()].map(|path| fs::read(path).unwrap())
        });
        let host = lab.host("bob").without_pool().with_agent("");
        let host = host.kme("cert = \"data/cert\"").kme("key = \"data/key\"");
        swap(host.site.dir(), if is_good { &good } else { &foreign });
        Self {
            agent: Agent::start(&host),
            server: OpenSsl::system().server(&host, &[]),
            host,
            lab,
            good,
            foreign,
        }
    }

    fn swap(&self, identity: &Identity) {
        swap(self.host.site.dir(), identity);
    }

    /// Whether a handshake succeeds on a new connection to the KME.
    fn serves(&self) -> bool {
        self.host.site.close_connections();
        let fetch = || OpenSsl::system().fetch(&self.lab.host("alice"), self.server.port, &[]);
        // The first may meet the connection that was closed.
        (0..2).any(|_| fetch().status.success())
    }

    fn is_successful(&self) -> bool {
        self.agent.metric("last_reload_successful", "") == 1
    }
}

/// Replaces both files at once, as Kubernetes does.
fn swap(site: &Path, [cert, key]: &Identity) {
    let dir = tempfile::tempdir_in(site).unwrap().keep();
    fs::write(dir.join("cert"), cert).unwrap();
    fs::write(dir.join("key"), key).unwrap();
    symlink(&dir, site.join("next")).unwrap();
    fs::rename(site.join("next"), site.join("data")).unwrap();
}

fn reload(host: &Host) -> Output {
    run(qkdkem().args(["reload", "--config"]).arg(host.settings()))
}

#[test]
fn a_certificate_that_the_kme_refuses_never_replaces_a_working_one() {
    for api in [Api::Etsi014, Api::Etsi004] {
        let bob = Bob::start(api, true);
        bob.swap(&bob.foreign);
        reload(&bob.host)
            .failed()
            .says("the old settings stay: KME refused our credentials");
        bob.agent.wait_for("the renewed credentials are refused");
        assert!(bob.serves() && !bob.is_successful());

        bob.swap(&bob.good);
        reload(&bob.host).succeeded().says("has reloaded");
        assert!(bob.serves() && bob.is_successful());
    }
}

#[test]
fn renewed_files_are_taken_up_without_a_reload() {
    let bob = Bob::start(Api::Etsi014, false);
    assert!(!bob.serves());
    bob.swap(&bob.good);
    bob.agent.wait_for("took up the renewed credentials");
    until("the KME serves", || bob.serves());
}

#[test]
fn a_certificate_waits_for_its_key() {
    let bob = Bob::start(Api::Etsi014, false);
    let data = bob.host.site.dir().join("data");
    fs::write(data.join("cert"), &bob.good[0]).unwrap();
    until("the mismatch is seen", || !bob.is_successful());
    fs::write(data.join("key"), &bob.good[1]).unwrap();
    until("the pair is taken up", || bob.is_successful());
    until("the KME serves", || bob.serves());
}

#[test]
fn a_kme_that_is_down_blocks_no_new_peer_and_lets_no_untried_certificate_in() {
    let bob = Bob::start(Api::Etsi014, true);
    bob.host.site.inject(Fault::Down);
    bob.swap(&bob.foreign);
    bob.host.clone().with("[[peer]]\nsae_id = \"carol\"");
    reload(&bob.host)
        .succeeded()
        .says("the old credentials stay until the KME has accepted the new ones");
    assert_eq!(bob.agent.metric("peer_info", "carol"), 1);

    bob.host.site.clear_all();
    bob.agent.wait_for("the renewed credentials are refused");
    until("the KME serves", || bob.serves());
    assert!(!bob.is_successful());
}

#[test]
fn a_mistake_in_the_file_is_reported_by_the_command_and_the_metrics() {
    let bob = Bob::start(Api::Etsi014, true);
    let good = fs::read_to_string(bob.host.settings()).unwrap();
    for mistake in ["[oops]", "oops = = ]"].repeat(3) {
        bob.host.clone().with(mistake);
        reload(&bob.host).failed().says("the old settings stay");
        assert!(bob.serves() && !bob.is_successful());
        fs::write(bob.host.settings(), &good).unwrap();
        reload(&bob.host).succeeded();
        assert!(bob.is_successful());
    }
    // The log's limit on lines of one kind leaves none of these out.
    until("each outcome is logged", || {
        bob.agent.text().matches("reload").count() == 12
    });
}

#[test]
fn a_reload_says_when_there_is_no_agent_that_takes_it() {
    let lab = Lab::default();
    let bob = lab.host("bob");
    reload(&bob).failed().says("no [agent] section");
    let bob = bob.with_agent("");
    reload(&bob).failed().says("agent is not answering");

    // The bytes with which the released agent refuses a kind of request that it does not know.
    let text = "a message is malformed, or names an unknown group; run the module and the agent \
                from the same release";
    let listener = UnixListener::bind(bob.file("sock")).unwrap();
    let old_agent = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; 6]).unwrap();
        let head = [0, 0, 0, 3 + text.len() as u8, 1, 255, 23];
        stream
            .write_all(&[&head, text.as_bytes()].concat())
            .unwrap();
    });
    reload(&bob).failed().says("earlier release");
    old_agent.join().unwrap();
}

#[test]
fn a_user_who_may_get_keys_may_not_reload() {
    if !have(is_root(), "root, to run programs as another user") {
        return;
    }
    let lab = Lab::default();
    let bob = lab.host("bob").with_agent_for_nginx();
    let _agent = Agent::start(&bob);
    let program = bob.file("bin");
    run(Command::new("cp").arg(built("qkdkem")).arg(&program)).succeeded();
    let as_nobody = |verb| {
        let mut command = Command::new(&program);
        run(command
            .args([verb, "--config"])
            .arg(bob.settings())
            .uid(NOBODY))
    };
    as_nobody("status").succeeded();
    as_nobody("reload").failed().says("use sudo");
}
