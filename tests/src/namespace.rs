//! Network namespaces, which give a host a network of its own. Making one needs root.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::{io, thread};

use nix::sched::{CloneFlags, setns};

use crate::{Process, process, run, until};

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
