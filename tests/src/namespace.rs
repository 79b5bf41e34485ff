//! Network namespaces, which give a host a network of its own. Making one needs root.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::{io, thread};

use nix::sched::{CloneFlags, setns};

use crate::{Output, Process, process, run, until};

/// A network namespace. An idle process in it keeps it alive until this is dropped.
pub struct Namespace(Process);

impl Default for Namespace {
    fn default() -> Self {
        let holder = Process::spawn(process::command("unshare").args(["--net", "cat"]));
        let of = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        until("the namespace is made", || {
            of(&holder.id().to_string()) != of("self")
        });
        Self(holder)
    }
}

impl Namespace {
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
        command.args(["--net", "--target", &self.id().to_string()]);
        command.arg(program);
        command
    }

    /// Runs a shell script in it, which must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) {
        run(self.command("bash").args(["-ec", script])).succeeded();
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
    pub fn count_pings(&self, device: &str) -> impl Fn() -> u64 {
        self.run(&format!(
            "nft 'table inet tap {{ counter pings {{}}; chain arrivals {{
                 type filter hook prerouting priority raw
                 iifname {device} meta ipsec missing icmp type echo-request counter name pings
                 iifname {device} meta ipsec missing icmpv6 type echo-request counter name pings
             }}; }}'"
        ));
        || {
            let list = run(self.command("nft").arg("list counter inet tap pings"));
            let (_, count) = list.succeeded().text.split_once("packets ").unwrap();
            count.split(' ').next().unwrap().parse().unwrap()
        }
    }

    /// Does what the units of the guards that `qkdkem init` has left in `dir` do at boot.
    #[track_caller]
    pub fn apply_guards(&self, dir: &Path) {
        self.run(&format!(
            "cd {dir:?}; start=$(sed -n 's|/etc/qkdkem/guards/||; s/^ExecStart=//p' *.service)
             test \"$start\"; eval \"$start\""
        ));
    }

    /// Makes one of the test's own loopback servers reachable in it, at the same address.
    pub fn forward(&self, address: SocketAddr) {
        self.run("ip link set lo up");
        let namespace = File::open(format!("/proc/{}/ns/net", self.id())).unwrap();
        // `setns` moves only the calling thread, and a socket stays in the namespace it was made in.
        let listen = move || {
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            TcpListener::bind(address).unwrap()
        };
        let listener = thread::spawn(listen).join().unwrap();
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
