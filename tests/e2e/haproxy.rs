//! The HAProxy recipe under load, with clients that vanish, and in Debian's own configuration.

use std::fs;
use std::process::Command;

use nix::sys::socket::{setsockopt, sockopt};
use qkdkem_hybrid::Trailer;
use qkdkem_tests::*;

use crate::event_loop::paused_jobs;

const CLIENTS: usize = 100;
const STOCK_FILE: &str = "/etc/haproxy/haproxy.cfg";

/// The services at alice and bob, and bob's agent if he is to have one.
fn sites(lab: &Lab, with_agent: bool) -> (Service, Service, Option<Agent>) {
    let [alice, bob] = ["alice", "bob"].map(|site| Service::new(lab, site, &OpenSsl::system()));
    let agent = with_agent.then(|| Agent::start(&bob.host.clone().with_agent("")));
    (alice, bob, agent)
}

#[test]
fn as_many_handshakes_as_maxconn_can_wait_at_once() {
    for with_agent in [false, true] {
        let lab = Lab::default();
        let (alice, bob, _agent) = sites(&lab, with_agent);
        let text = recipe("haproxy.cfg")
            .replace("maxconn 500", "maxconn 100")
            .replace("maxsslconn 1000", "maxsslconn 200")
            .replace("maxpipes 1100", "maxpipes 300");
        assert_eq!(text.matches(" 100\n").count(), 1);
        let haproxy = bob.serve_text("haproxy.cfg", &text);
        let before = haproxy.descriptors().len();

        bob.host.site.inject(Fault::Hang);
        let mut curl = alice.command("curl");
        curl.args(
            "-q -sS --fail --cacert ca.pem -Z --parallel-immediate --parallel-max 100".split(' '),
        );
        let url = format!("https://127.0.0.1:{}/[1-{CLIENTS}]", haproxy.port);
        let clients = Process::spawn(curl.arg(url));
        until("all handshakes wait", || {
            assert!(haproxy.is_running());
            paused_jobs(&haproxy) == CLIENTS
        });
        // Each has its socket and two descriptors of ours. The rest are for the KME.
        let taken = haproxy.descriptors().len() - before;
        assert!(taken < 3 * CLIENTS + 50, "{taken}");
        bob.host.site.clear(Fault::Hang);
        let pages = clients.wait().succeeded().text.matches(ORIGIN_PAGE).count();
        assert_eq!((pages, lab.keys().1), (CLIENTS, CLIENTS as u64));
    }
}

/// Its address space, in KiB.
fn size(process: &Process) -> usize {
    let pages = fs::read_to_string(format!("/proc/{}/statm", process.id())).unwrap();
    4 * pages.split(' ').next().unwrap().parse::<usize>().unwrap()
}

#[test]
fn clients_that_reset_while_paused_leave_nothing_of_ours_behind() {
    let trailer = Trailer {
        sender: "alice",
        ..Trailer::default()
    };
    let share = [client_base(TRIPLE), trailer.encode().unwrap()].concat();
    let reset = nix::libc::linger {
        l_onoff: 1,
        l_linger: 0,
    };
    for with_agent in [false, true] {
        let lab = Lab::default();
        let (alice, bob, agent) = sites(&lab, with_agent);
        let text = recipe("haproxy.cfg").replace("global\n    ssl", "global\n nbthread 1\n ssl");
        let haproxy = bob.serve_text("haproxy.cfg", &text);
        alice.fetch("curl.sh", haproxy.port).succeeded();
        until("the first connection is closed", || {
            paused_jobs(&haproxy) == 0
        });
        let ours = || {
            let to_kme = bob.host.site.counts().open_connections as usize;
            haproxy
                .descriptors()
                .len()
                .saturating_sub(if with_agent { 0 } else { to_kme })
        };
        let (descriptors_before, size_before) = (ours(), size(&haproxy));
        let at_agent = || agent.as_ref().map_or(0, |it| it.threads());
        let threads_before = at_agent();

        bob.host.site.inject(Fault::Hang);
        let clients =
            Vec::from_iter((0..CLIENTS).map(|_| begin_hello(haproxy.port, TRIPLE, &share)));
        until("all handshakes wait", || paused_jobs(&haproxy) == CLIENTS);
        for client in clients {
            setsockopt(&client, sockopt::Linger, &reset).unwrap();
        }
        bob.host.site.clear(Fault::Hang);

        until(
            "descriptors, stacks and agent connections are freed",
            || {
                ours() <= descriptors_before
                    && size(&haproxy) < size_before + CLIENTS * 1024
                    && at_agent() <= threads_before
            },
        );
        until("each key has its line", || {
            bob.host.audit().len() as u64 == lab.keys().0
        });
        alice.fetch("curl.sh", haproxy.port).succeeded();
    }
}

/// Debian's file with its paths moved into the service's directory, and then `recipe`. It runs as
/// Debian's unit runs it, after `mount` has run in a mount namespace of its own.
fn from_stock_file(bob: &Service, recipe: &str, mount: &str) -> Server {
    let (dir, port) = (bob.dir.display(), free_port());
    let mut text = fs::read_to_string(STOCK_FILE).unwrap();
    for (stock, ours) in [
        ("chroot /var/lib/haproxy", format!("chroot {dir}/jail")),
        ("/run/haproxy", dir.to_string()),
        ("/etc/ssl/private", dir.to_string()),
        ("/dev/log", format!("{dir}/log")),
        ("user haproxy", "user haproxy".into()),
    ] {
        assert!(text.contains(stock), "{STOCK_FILE} lacks {stock}");
        text = text.replace(stock, &ours);
    }
    fs::create_dir_all(bob.dir.join("jail")).unwrap();
    bob.prepare("haproxy.cfg", &(text + recipe), port, 0);
    let script = format!("{mount}\nexec haproxy -Ws -f haproxy.cfg");
    listen(
        bob.command("unshare")
            .args(["--mount", "sh", "-ec", &script]),
        port,
    )
}

fn can_run_stock_file() -> bool {
    have(
        fs::exists(STOCK_FILE).unwrap() && is_root() && can_unshare_mounts(),
        "Debian's haproxy.cfg, root and mount namespaces",
    )
}

#[test]
fn from_debians_file_without_an_agent() {
    if !can_run_stock_file() {
        return;
    }
    let lab = Lab::default();
    let (alice, bob, _) = sites(&lab, false);
    let text = recipe("haproxy.cfg");
    let threadless = from_stock_file(&bob, &text.replace("insecure-fork-wanted", ""), "");
    alice.fetch("curl.sh", threadless.port).failed();
    threadless.wait_for("give it `insecure-fork-wanted`, or use the agent");

    let haproxy = from_stock_file(&bob, &text, "");
    alice
        .fetch("curl.sh", haproxy.port)
        .succeeded()
        .says(ORIGIN_PAGE);
    until("the key has its line", || bob.host.used_keys().len() == 1);
    assert_eq!(bob.host.audit()[0]["program"], "haproxy");
    alice.probe(haproxy.port, &["--strict"]).succeeded();
}

#[test]
fn from_debians_file_with_an_agent_that_restarts() {
    if !can_run_stock_file() {
        return;
    }
    let lab = Lab::default();
    let (alice, bob, _) = sites(&lab, false);
    let (run_dir, program) = (bob.host.file("run"), bob.host.file("bin"));
    let host = bob.host.clone().with(&format!(
        "[agent]\nsocket = {:?}\nusers = [\"haproxy\"]\nuser = \"nobody\"\nmetrics = \"127.0.0.1:0\"",
        run_dir.join("agent.sock")
    ));
    // As under its unit, the agent is neither root nor HAProxy's user.
    fs::create_dir(&run_dir).unwrap();
    run(Command::new("cp").arg(qkdkem().get_program()).arg(&program)).succeeded();
    run(Command::new("chown")
        .args(["-R", "nobody"])
        .arg(host.site.dir()))
    .succeeded();
    let start_agent = || {
        let mut setpriv = Command::new("setpriv");
        Agent::start_with(setpriv.arg("--reuid=nobody").arg(&program), &host)
    };
    let agent = start_agent();

    let text = recipe("haproxy.cfg").replace("insecure-fork-wanted", "");
    let unmounted = from_stock_file(&bob, &text, "");
    alice.fetch("curl.sh", unmounted.port).failed();
    unmounted.wait_for("in a chroot or container, mount its directory at this path");

    let mount = format!(
        "mkdir -p jail{0}; mount --bind -o ro {0} jail{0}",
        run_dir.display()
    );
    let haproxy = from_stock_file(&bob, &text, &mount);
    alice.fetch("curl.sh", haproxy.port).succeeded();
    agent.stop().succeeded();
    let _agent = start_agent();
    alice
        .fetch("curl.sh", haproxy.port)
        .succeeded()
        .says(ORIGIN_PAGE);

    until("both keys have their lines", || host.used_keys().len() == 2);
    let user = nix::unistd::User::from_name("haproxy").unwrap().unwrap();
    for line in host.audit() {
        assert_eq!(
            (&line["program"], &line["uid"]),
            (&"haproxy".into(), &user.uid.as_raw().into())
        );
    }
}
