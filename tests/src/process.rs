//! The harness's child processes, for tests: every error is a panic.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt::Debug;
use std::io::{Seek, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};

/// How long `until` waits. It can be long, since only a test that is failing waits it out.
const PATIENCE: Duration = Duration::from_secs(90);

/// A command that takes nothing from the environment but `PATH`.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    let path = format!("{}:/usr/sbin", env::var("PATH").unwrap_or_default());
    command
        .env_clear()
        .env("PATH", path)
        .env("OPENSSL_CONF", "/dev/null");
    command
}

/// Waits until `holds` returns true. `what` completes the message "gave up waiting until ...".
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_millis(1));
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(pause);
        pause = (pause + pause / 4).min(Duration::from_millis(50));
    }
}

/// Runs cases that mostly wait, each on a thread that is named after it.
pub fn side_by_side<T: Debug + Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        for case in cases {
            let named = thread::Builder::new().name(format!("{case:?}"));
            named.spawn_scoped(scope, || test(case)).unwrap();
        }
    });
}

/// A loopback port for a program that cannot pick its own. Tests run side by side, so each port is
/// given out once, and is below those that the kernel gives to other sockets.
pub fn free_port() -> u16 {
    static GIVEN: AtomicU32 = AtomicU32::new(0);
    let next = || (std::process::id() % 12 * 1000 + GIVEN.fetch_add(1, Relaxed)) % 12_000 + 20_000;
    let mut ports = std::iter::repeat_with(|| next() as u16);
    let is_free = |port: &u16| TcpStream::connect(("127.0.0.1", *port)).is_err();
    ports.find(is_free).unwrap()
}

/// Runs a command to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Output {
    Process::spawn_with_input(command, b"").wait()
}

/// How a process ended, and its standard output and error together.
#[derive(Clone, Debug)]
pub struct Output {
    /// Its exit status.
    pub status: ExitStatus,
    /// What it printed.
    pub text: String,
}

impl Output {
    /// Checks that it succeeded.
    #[track_caller]
    pub fn succeeded(&self) -> &Self {
        assert!(self.status.success(), "{}:\n{}", self.status, self.text);
        self
    }

    /// Checks that it exited with an error, and was not killed by a signal.
    #[track_caller]
    pub fn failed(&self) -> &Self {
        assert!(
            self.status.code().is_some_and(|code| code != 0),
            "{}:\n{}",
            self.status,
            self.text
        );
        self
    }

    /// Checks that it printed `expected`.
    #[track_caller]
    pub fn says(&self, expected: &str) -> &Self {
        assert!(
            self.text.contains(expected),
            "expected {expected:?} in:\n{}",
            self.text
        );
        self
    }
}

/// A running process, in a process group of its own. Dropping it kills that group, and shows the
/// output if the test is failing. It derefs to the harness's `Process`.
pub struct Process {
    inner: qkdkem_harness::Process,
    input: Option<ChildStdin>,
}

impl Process {
    /// Starts a command whose standard input stays open.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::start(command.stdin(Stdio::piped()))
    }

    /// Starts a command that reads `input`.
    #[track_caller]
    pub fn spawn_with_input(command: &mut Command, input: &[u8]) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input).and_then(|()| file.rewind()).unwrap();
        Self::start(command.stdin(file))
    }

    #[track_caller]
    fn start(command: &mut Command) -> Self {
        let inner = qkdkem_harness::Process::spawn(command.process_group(0));
        Self::adopt(inner.expect("scripts/setup.sh installs what the tests need"))
    }

    /// Takes over a process whose command gave it a group of its own.
    pub(crate) fn adopt(mut inner: qkdkem_harness::Process) -> Self {
        let input = inner.take_stdin();
        Self { inner, input }
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.pid().as_raw().cast_unsigned()
    }

    /// Writes to its standard input.
    pub fn send(&mut self, text: &str) {
        let input = self.input.as_mut().unwrap();
        input.write_all(text.as_bytes()).unwrap();
    }

    /// Waits until it has printed `expected`, and returns the rest of that line.
    #[track_caller]
    pub fn wait_for(&self, expected: &str) -> String {
        self.inner.wait_for(expected).unwrap()
    }

    /// How many threads it has.
    pub fn threads(&self) -> usize {
        fs::read_dir(format!("/proc/{}/task", self.id()))
            .unwrap()
            .count()
    }

    /// Its open descriptors, and what each leads to.
    pub fn descriptors(&self) -> BTreeMap<String, String> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap();
        let describe = |entry: fs::DirEntry| {
            let target = fs::read_link(entry.path()).ok()?.display().to_string();
            Some((entry.file_name().into_string().ok()?, target))
        };
        entries.flatten().filter_map(describe).collect()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        Output {
            status: self.inner.wait().unwrap(),
            text: self.text(),
        }
    }
}

impl std::ops::Deref for Process {
    type Target = qkdkem_harness::Process;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("---- output of {} ----\n{}", self.name(), self.text());
        }
    }
}
