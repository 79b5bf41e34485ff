//! Network namespaces, which give a host a network of its own. Making one needs root.

use std::ffi::OsStr;
use std::fs::File;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::{io, thread};

use nix::sched::{CloneFlags, setns};

use crate::{Output, Process, process, run};

/// A network namespace. An idle process in it keeps it alive until this is dropped.
pub struct Namespace(Process, &'static [&'static str]);

impl Default for Namespace {
    fn default() -> Self {
        Self::of_kinds(&["--net"])
    }
}

impl Namespace {
    /// One whose programs also have an empty `/run` of their own, and start in `/`.
    pub fn with_own_run() -> Self {
        let namespace = Self::of_kinds(&["--net", "--mount"]);
        namespace.run("mount -t tmpfs none /run");
        namespace
    }

    fn of_kinds(kinds: &'static [&'static str]) -> Self {
        let mut unshare = process::command("unshare");
        let holder = Process::spawn(
            unshare
                .args(kinds)
                .args(["sh", "-c", "echo made; exec cat"]),
        );
        holder.wait_for("made");
        Self(holder, kinds)
    }

    /// The process ID by which `ip` can name it.
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// A program that will run in it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
            .args(self.1)
            .args(["--target", &self.id().to_string()]);
        command.arg(program);
        command
    }

    /// Runs a shell script in it, which must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) {
        run(self.command("bash").args(["-ec", script])).succeeded();
    }

    /// Joins two sites by a wire. Site N is at 192.0.2.N, and its device has the other site's name.
    pub fn wire(ends: [(&Self, &str, usize); 2]) {
        let [(near, near_name, _), (far, far_name, _)] = ends;
        near.run(&format!(
            "ip link add {far_name} type veth peer name {near_name} netns {}",
            far.id()
        ));
        for [(end, _, here), (_, wire, there)] in [ends, [ends[1], ends[0]]] {
            end.run(&format!(
                "ip address add 192.0.2.{here} peer 192.0.2.{there} dev {wire}; ip link set {wire} up"
            ));
        }
    }

    /// Makes it the gateway of a new host, which has the addresses 10.`site`.1.2 and fd00:`site`::2.
    pub fn host_behind(&self, site: usize) -> Self {
        let host = Self::default();
        let addresses = |end| {
            format!(
                "ip address add 10.{site}.1.{end}/24 dev lan
                 ip address add fd00:{site}::{end}/64 dev lan nodad
                 ip link set lan up"
            )
        };
        self.run(&format!(
            "echo 1 | tee /proc/sys/net/ipv{{4/ip_forward,6/conf/all/forwarding}}
             ip link add lan type veth peer name lan netns {}; {}",
            host.id(),
            addresses(1),
        ));
        host.run(&format!(
            "{}; ip route add default via 10.{site}.1.1; ip route add default via fd00:{site}::1",
            addresses(2),
        ));
        host
    }

    /// Pings an address until it answers, for at most `seconds`.
    pub fn ping(&self, address: &str, seconds: u32) -> Output {
        let deadline = format!("-w{seconds}");
        run(self
            .command("ping")
            .args(["-c1", "-i0.2", &deadline, address]))
    }

    /// Starts to count the pings that arrive in clear on `device`, and returns what reads the count.
    pub fn count_pings(&self, device: &str) -> impl Fn() -> u64 + use<'_> {
        let ping = |icmp| format!("iifname {device} meta ipsec missing {icmp} type echo-request");
        self.count("pings", &["icmp", "icmpv6"].map(ping))
    }

    /// The same for the packets that arrive and fit one of these nftables matches.
    pub fn count(&self, name: &str, matches: &[String]) -> impl Fn() -> u64 + use<'_> {
        let rules = String::from_iter(matches.iter().map(|it| format!("{it} counter name seen\n")));
        self.run(&format!(
            "nft 'table inet {name} {{ counter seen {{}}; chain arrivals {{
                 type filter hook prerouting priority raw
                 {rules}
             }}; }}'"
        ));
        let list = format!("list counter inet {name} seen");
        move || {
            let list = run(self.command("nft").arg(&list));
            let (_, count) = list.succeeded().text.split_once("packets ").unwrap();
            count.split(' ').next().unwrap().parse().unwrap()
        }
    }

    /// Does what the units of the guards that `qkdkem init` has left in `dir` do at boot.
    #[track_caller]
    pub fn apply_guards(&self, dir: &Path) {
        self.run(&format!(
            "cd {dir:?}; start=$(sed -n 's|/etc/qkdkem/guards/||; s/^ExecStart=//p' qkdkem-guard-*.service)
             test \"$start\"; eval \"$start\""
        ));
    }

    /// Runs `work` on a thread in it. A socket stays in the namespace that it was made in.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.id())).unwrap();
        let inside = || {
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// Makes one of the test's own loopback servers reachable in it, at the same address.
    pub fn forward(&self, address: SocketAddr) {
        self.run("ip link set lo up");
        let listener = self.enter(|| TcpListener::bind(address).unwrap());
        thread::spawn(move || {
            for inside in listener.incoming().flatten() {
                if let Ok(outside) = TcpStream::connect(address) {
                    relay(&inside, &outside);
                    relay(&outside, &inside);
                }
            }
        });
    }
}

fn relay(from: &TcpStream, to: &TcpStream) {
    let [mut from, mut to] = [from, to].map(|it| it.try_clone().unwrap());
    thread::spawn(move || {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Write);
    });
}
