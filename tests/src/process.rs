//! Child processes that cannot outlive their test or hang it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

/// Generous, since it ends only tests that have failed anyway.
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

/// Waits for a condition.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_millis(1));
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(pause);
        pause = (pause + pause / 4).min(Duration::from_millis(50));
    }
}

/// A loopback port that was free a moment ago, for programs that cannot pick their own.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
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

/// A running process. Dropping it kills its process group; a failing test also shows its output.
pub struct Process {
    child: Child,
    output: NamedTempFile,
    name: String,
    reaped: bool,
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
        let output = tempfile::Builder::new().append(true).tempfile().unwrap();
        let [stdout, stderr] = [(); 2].map(|()| output.as_file().try_clone().unwrap());
        let name = command.get_program().to_string_lossy().into_owned();
        match command
            .stdout(stdout)
            .stderr(stderr)
            .process_group(0)
            .spawn()
        {
            Ok(child) => Self {
                child,
                output,
                name,
                reaped: false,
            },
            Err(error) => {
                panic!("cannot run {name}: {error}; scripts/setup.sh installs what the tests need")
            }
        }
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Writes to its standard input.
    pub fn send(&mut self, text: &str) {
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    /// What it has printed so far.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into_owned()
    }

    /// Waits until it has printed `expected`, and returns the rest of that line.
    #[track_caller]
    pub fn wait_for(&self, expected: &str) -> String {
        let mut rest = None;
        until(&format!("{} prints {expected:?}", self.name), || {
            let running = self.is_running();
            rest = self
                .text()
                .split_once(expected)
                .and_then(|(_, rest)| Some(rest.split_once('\n')?.0.to_owned()));
            assert!(
                running || rest.is_some(),
                "{} ended without printing {expected:?}",
                self.name
            );
            rest.is_some()
        });
        rest.unwrap()
    }

    /// Whether it has not ended.
    pub fn is_running(&self) -> bool {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id()));
        stat.is_ok_and(|stat| !stat.contains(") Z "))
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
        until(&format!("{} ends", self.name), || !self.is_running());
        Output {
            status: self.end(),
            text: self.text(),
        }
    }

    fn end(&mut self) -> ExitStatus {
        // Until it is reaped, its ID cannot pass to another process.
        if !std::mem::replace(&mut self.reaped, true) {
            let _ = killpg(self.pid(), Signal::SIGKILL);
        }
        self.child.wait().unwrap()
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.id().cast_signed())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
        if thread::panicking() {
            eprintln!("---- output of {} ----\n{}", self.name, self.text());
        }
    }
}
