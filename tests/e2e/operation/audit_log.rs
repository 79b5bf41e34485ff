//! The audit log, while its disk fills or stalls, its file is taken away, or its writer is killed.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use qkdkem_tests::*;
use serde_json::Value;

use super::status;
use crate::drain::flood;

/// A server at bob that draws one key for each hello.
struct Bob {
    host: Host,
    agent: Option<Agent>,
    server: Server,
}

impl Bob {
    fn start(lab: &Lab, with_agent: bool) -> Self {
        Self::start_in(host(lab), with_agent, &[])
    }

    /// Its disk is slow while its file `slow` exists: by `millis`, or else without end.
    fn on_slow_disk(lab: &Lab, with_agent: bool, millis: Option<&str>) -> Self {
        let host = host(lab);
        let (library, flag) = (host.file("so"), host.file("slow"));
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Werror", "-shared", "-fPIC", "-o"])
            .arg(&library);
        run(cc.arg(root().join("tests/c/slow_disk.c"))).succeeded();
        fs::write(&flag, "").unwrap();
        let mut variables = vec![("LD_PRELOAD", &*library), ("SLOW_DISK", &flag)];
        variables.extend(millis.map(|it| ("SLOW_DISK_MS", Path::new(it))));
        Self::start_in(host, with_agent, &variables)
    }

    fn start_in(host: Host, with_agent: bool, variables: &[(&str, &Path)]) -> Self {
        let host = if with_agent {
            host.with_agent("")
        } else {
            host
        };
        let variables = || variables.iter().copied();
        let agent = with_agent.then(|| Agent::start_with(qkdkem().envs(variables()), &host));
        let serve = "s_server -www -accept 127.0.0.1:0 -cert server.pem -key server.key";
        let mut openssl = host.command("openssl");
        openssl.current_dir(host.site.dir()).envs(variables());
        let server = Server::start(openssl.args(serve.split(' ')));
        Self {
            host,
            agent,
            server,
        }
    }

    #[track_caller]
    fn serves(&self, hellos: usize) {
        assert_eq!(flood(self.server.port, hellos), hellos);
    }

    /// The process that writes the audit log.
    fn writer(&self) -> &Process {
        self.agent.as_deref().unwrap_or(&self.server)
    }

    /// Leaves room for the first 100 bytes of one more line.
    fn fill_disk(&self) {
        let room = fs::metadata(self.host.file("jsonl")).unwrap().len() + 100;
        self.limit_files(&room.to_string());
    }

    fn limit_files(&self, size: &str) {
        let id = self.writer().id();
        run(Command::new("prlimit").args([format!("--pid={id}"), format!("--fsize={size}:")]))
            .succeeded();
    }

    /// Checks both health checks, which must fail for `cause` if there is one.
    #[track_caller]
    fn is_healthy_but_for(&self, cause: Option<&str>) {
        let Some(agent) = &self.agent else { return };
        until("/health is as expected", || {
            let (code, text) = agent.get("/health");
            cause.map_or(code == 200, |it| code == 503 && text.contains(it))
        });
        let check = status(&self.host, "--check");
        match cause {
            Some(cause) => check.failed().says(cause),
            None => check.succeeded(),
        };
        assert_eq!(agent.metric("audit_ok", ""), u64::from(cause.is_none()));
    }

    /// Waits until the log has exactly the KME's keys, in the order in which they were drawn.
    #[track_caller]
    fn catches_up(&self, lab: &Lab) {
        until("every line is written", || {
            self.host.audit().len() == lab.key_ids().len()
        });
        assert_eq!(key_ids(&self.host.file("jsonl")), lab.key_ids());
        self.is_healthy_but_for(None);
    }
}

fn host(lab: &Lab) -> Host {
    lab.host("bob").groups(TRIPLE).without_pool()
}

/// The keys in a log as it is now, without a line that a full disk or a kill has torn.
fn key_ids(log: &Path) -> Vec<String> {
    let text = fs::read_to_string(log).unwrap();
    let lines = text.lines().filter_map(|it| it.parse::<Value>().ok());
    Vec::from_iter(lines.filter_map(|it| Some(it["key_id"].as_str()?.to_owned())))
}

#[test]
fn a_line_is_written_before_its_key_leaves_until_the_disk_proves_slow() {
    for with_agent in [false, true] {
        let lab = Lab::default();
        let bob = Bob::on_slow_disk(&lab, with_agent, Some("30"));
        bob.serves(1);
        assert_eq!(key_ids(&bob.host.file("jsonl")), lab.key_ids());
        bob.serves(9);
        bob.writer().wait_for("the audit log is slow");
        bob.catches_up(&lab);
    }
}

#[test]
fn handshakes_go_on_while_the_disk_is_stalled() {
    for with_agent in [false, true] {
        let lab = Lab::default();
        let bob = Bob::on_slow_disk(&lab, with_agent, None);
        bob.serves(20);
        bob.is_healthy_but_for(Some("the disk does not answer"));
        assert_eq!(bob.host.audit().len(), 0);
        fs::remove_file(bob.host.file("slow")).unwrap();
        bob.catches_up(&lab);
    }
}

#[test]
fn a_write_that_stalls_holds_up_no_other_handshake() {
    let lab = Lab::default();
    let bob = Bob::on_slow_disk(&lab, true, None);
    let flag = bob.host.file("slow");
    fs::remove_file(&flag).unwrap();
    bob.host
        .clone()
        .edit(|it| it.replace("max_keys = 0", "min_keys = 4"));
    bob.agent.as_ref().unwrap().reload();
    let other = OpenSsl::system().server(&bob.host, &[]);
    until("a key was ready", || {
        bob.serves(1);
        // The start's mark may have met the stalled disk, so that this line has to wait.
        let last = bob.host.audit().pop();
        last.is_some_and(|it| it["waited_us"] == 0)
    });
    let before = bob.host.used_keys().len();

    fs::write(&flag, "").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| bob.serves(1));
        until("a write is stalled", || {
            fs::metadata(&flag).unwrap().len() > 0
        });
        assert_eq!(flood(other.port, 20), 20);
        fs::remove_file(&flag).unwrap();
    });
    until("every line is written", || {
        bob.host.used_keys().len() == before + 21
    });
}

#[test]
fn lines_wait_in_order_while_the_disk_is_full() {
    for with_agent in [false, true] {
        let lab = Lab::default();
        let bob = Bob::start(&lab, with_agent);
        bob.serves(10);
        bob.fill_disk();
        bob.serves(40);
        bob.writer().wait_for("cannot write the audit log");
        bob.is_healthy_but_for(Some("File too large"));
        assert_eq!(bob.host.audit().len(), 10);
        bob.limit_files("unlimited");
        bob.catches_up(&lab);
    }
}

#[test]
fn lines_that_end_with_their_agent_are_counted_and_marked_by_the_next() {
    for is_killed in [true, false] {
        let lab = Lab::default();
        let mut bob = Bob::start(&lab, true);
        bob.serves(10);
        bob.fill_disk();
        bob.serves(7);
        let agent = bob.agent.take().unwrap();
        if is_killed {
            until("the lines are counted", || {
                fs::read_to_string(bob.host.file("sock.unwritten")).is_ok_and(|it| it == "7\n")
            });
            drop(agent);
        } else {
            agent.stop().says("7 lines are unwritten");
        }

        let agent = bob.agent.insert(Agent::start(&bob.host));
        assert_eq!(agent.metric("audit_lines_lost_total", ""), 7);
        bob.serves(1);
        let text = fs::read_to_string(bob.host.file("jsonl")).unwrap();
        let [torn, _start, gap, next] = Vec::from_iter(text.lines().skip(11)).try_into().unwrap();
        let [gap, next] = [gap, next].map(|it| it.parse::<Value>().unwrap());
        assert_eq!(torn.len(), 100);
        assert!(gap["result"] == "gap" && gap["lost_lines"] == 7, "{gap}");
        assert_eq!(next["key_id"], lab.key_ids()[17]);

        run(qkdkem().arg("audit").arg(bob.host.file("jsonl")))
            .failed()
            .says("jsonl:11: process ")
            .says("jsonl:12: this line is torn")
            .says("jsonl:14: 7 lines were lost");

        bob.is_healthy_but_for(Some("has lost 7 lines"));
        bob.agent.as_ref().unwrap().reload();
        bob.is_healthy_but_for(None);
        until("the count is gone", || {
            !bob.host.file("sock.unwritten").exists()
        });
    }
}

#[test]
fn a_killed_agent_has_logged_every_key_that_it_gave_out() {
    const CLIENTS: usize = 4;
    const POOL: usize = 32;
    let lab = Lab::default();
    let bob = lab.host("bob").groups(TRIPLE).with_agent_for_nginx();
    let bob = bob.with(&format!("[pool]\nmin_keys = {POOL}\nmax_keys = {POOL}"));
    let (nginx, served) = (Nginx::start(&bob, CLIENTS), AtomicUsize::new(0));
    for kills in 1..=5 {
        let agent = Agent::start(&bob);
        thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope.spawn(|| {
                    while served.load(Relaxed) < 2000 && is_served(nginx.port, "alice", None) {
                        served.fetch_add(1, Relaxed);
                    }
                });
            }
            let before = served.load(Relaxed);
            until("there is load", || served.load(Relaxed) >= before + 30);
            drop(agent);
        });
        let (logged, drawn) = (bob.used_keys(), lab.key_ids());
        assert!(logged.len() >= served.load(Relaxed));
        assert!(logged.iter().all(|id| drawn.contains(id)));
        // The pool is gone, and each client may have had a key on its way from the KME.
        assert!(drawn.len() - logged.len() <= kills * (POOL + CLIENTS));
    }
}

/// nginx with four workers, which may create files beside the audit log.
fn nginx(lab: &Lab, with_agent: bool) -> (Host, Option<Agent>, Nginx) {
    let bob = host(lab);
    let bob = if with_agent {
        bob.with_agent_for_nginx()
    } else {
        bob
    };
    fs::set_permissions(bob.site.dir(), Permissions::from_mode(0o777)).unwrap();
    let agent = with_agent.then(|| Agent::start(&bob));
    let nginx = Nginx::start(&bob, 4);
    (bob, agent, nginx)
}

/// Has 40 hellos served, four at a time, and returns their keys.
fn crowd(lab: &Lab, nginx: &Nginx) -> Vec<String> {
    let before = lab.key_ids().len();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(flood(nginx.port, 10), 10));
        }
    });
    let mut ids = lab.key_ids().split_off(before);
    ids.sort();
    ids
}

#[test]
fn a_moved_or_deleted_file_is_opened_anew() {
    for with_agent in [false, true] {
        let lab = Lab::default();
        let (bob, agent, nginx) = nginx(&lab, with_agent);
        let keys = crowd(&lab, &nginx);
        assert_eq!(bob.used_keys(), keys);

        fs::rename(bob.file("jsonl"), bob.file("moved")).unwrap();
        let keys = crowd(&lab, &nginx);
        assert_eq!(bob.used_keys(), keys);
        assert_eq!(key_ids(&bob.file("moved")).len(), 40);
        for logs in [&["jsonl", "moved"][..], &["jsonl"], &["moved"]] {
            run(qkdkem()
                .arg("audit")
                .args(logs.iter().map(|it| bob.file(it))))
            .succeeded();
        }

        fs::remove_file(bob.file("jsonl")).unwrap();
        nginx.reload();
        let keys = crowd(&lab, &nginx);
        assert_eq!(bob.used_keys(), keys);
        let mut held = agent.iter().flat_map(|it| it.descriptors().into_values());
        assert!(!held.any(|it| it.ends_with(".jsonl (deleted)")));
    }
}

#[test]
fn workers_that_may_not_open_the_file_anew_lose_no_line() {
    if !have(is_root(), "root, for workers that drop their privileges") {
        return;
    }
    let lab = Lab::default();
    let bob = host(&lab);
    let nginx = Nginx::start(&bob, 4);
    fs::rename(bob.file("jsonl"), bob.file("moved")).unwrap();
    crowd(&lab, &nginx);
    assert_eq!(key_ids(&bob.file("moved")).len(), 40);

    fs::remove_file(bob.file("moved")).unwrap();
    let keys = crowd(&lab, &nginx);
    nginx.wait_for("someone has deleted");
    fs::set_permissions(bob.site.dir(), Permissions::from_mode(0o777)).unwrap();
    until("every line is written", || bob.used_keys() == keys);

    fs::set_permissions(bob.site.dir(), Permissions::from_mode(0o755)).unwrap();
    fs::remove_file(bob.file("jsonl")).unwrap();
    let keys = crowd(&lab, &nginx);
    nginx.reload();
    until("the old workers have put their lines into the log", || {
        let log = nginx.text();
        let rescued = Vec::from_iter(log.split("unwritten audit line: ").skip(1));
        keys.iter()
            .all(|id| rescued.iter().any(|it| it.contains(id)))
    });
}

#[test]
fn a_log_that_root_creates_belongs_to_the_owner_of_its_directory() {
    if !have(is_root(), "root, to create a file for another user") {
        return;
    }
    let lab = Lab::default();
    let bob = host(&lab).with_agent("");
    chown(bob.site.dir(), Some(NOBODY), None).unwrap();
    run(qkdkem()
        .args(["agent", "--check", "--config"])
        .arg(bob.settings()))
    .succeeded();
    assert_eq!(fs::metadata(bob.file("jsonl")).unwrap().uid(), NOBODY);
}

#[test]
fn one_workers_torn_line_spoils_none_of_anothers() {
    let lab = Lab::default();
    let (bob, _, nginx) = nginx(&lab, false);
    let limit_files = |size: &str| {
        for id in nginx.worker_ids() {
            let mut prlimit = Command::new("prlimit");
            if is_root() {
                prlimit.uid(NOBODY).gid(NOBODY);
            }
            run(prlimit.args([format!("--pid={id}"), format!("--fsize={size}:")])).succeeded();
        }
    };
    // The limit holds for nginx's own log too, which must stay below it.
    fs::write(bob.file("jsonl"), " ".repeat(1 << 20) + "{}\n").unwrap();
    crowd(&lab, &nginx);
    limit_files(&(fs::metadata(bob.file("jsonl")).unwrap().len() + 100).to_string());
    crowd(&lab, &nginx);
    limit_files("unlimited");
    until("every key has its line", || {
        let logged = key_ids(&bob.file("jsonl"));
        logged.len() == 80 && lab.key_ids().iter().all(|id| logged.contains(id))
    });
    assert!(
        fs::read_to_string(bob.file("jsonl"))
            .unwrap()
            .lines()
            .count()
            <= 1 + 4 + 80 + 1
    );
}
