//! Where lines go: a file, standard error or syslog. None takes a lock, writes to a file of the
//! host's, or lets a failed write send the host a signal.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{AddressFamily, SockaddrLike, SockaddrStorage, getsockname};
use nix::sys::stat::{SFlag, fstat};

use crate::descriptor::{Descriptor, Identity};

/// A file that lines are appended to.
pub(crate) struct LogFile {
    path: PathBuf,
    descriptor: Descriptor,
}

impl LogFile {
    pub(crate) fn open(path: &Path) -> Result<Self, String> {
        let file =
            append(path).map_err(|error| format!("cannot open {}: {error}", path.display()))?;
        Ok(Self {
            path: path.into(),
            descriptor: Descriptor::new(file),
        })
    }

    /// If the host has closed the file, it is opened for this one line.
    pub(crate) fn write(&self, line: &str) -> Result<(), String> {
        let path = self.path.display();
        let written = match self.descriptor.get() {
            Some(fd) => write_line(fd, line),
            None => {
                let file = append(&self.path).map_err(|error| {
                    format!("the program has closed {path}, and cannot open it again: {error}")
                })?;
                write_line(file.as_fd(), line)
            }
        };
        written.map_err(|error| format!("cannot write to {path}: {error}"))
    }
}

fn append(path: &Path) -> io::Result<File> {
    File::options()
        .append(true)
        .create(true)
        .mode(0o640)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)
}

/// Standard error for as long as the host has one, and then syslog.
pub(crate) struct Stderr {
    /// What the standard descriptors were at first.
    original: [Option<Identity>; 3],
}

impl Stderr {
    pub(crate) fn new() -> Self {
        Self {
            original: [
                Identity::of(io::stdin()),
                Identity::of(io::stdout()),
                Identity::of(io::stderr()),
            ],
        }
    }

    pub(crate) fn write(&self, line: &str) {
        let stderr = io::stderr();
        if !self.is_usable(stderr.as_fd()).unwrap_or(false)
            || write_line(stderr.as_fd(), line).is_err()
        {
            // A failure here has nowhere to go.
            let _ = syslog(line);
        }
    }

    /// Whether descriptor 2 is meant for messages, and did not just get a number that was free.
    fn is_usable(&self, fd: BorrowedFd<'_>) -> nix::Result<bool> {
        // Under inetd it is the client's connection.
        let address = getsockname::<SockaddrStorage>(fd.as_raw_fd()).ok();
        let is_network = address.is_some_and(|it| it.family() != Some(AddressFamily::Unix));
        let is_private = fcntl(fd, FcntlArg::F_GETFD)? & FdFlag::FD_CLOEXEC.bits() != 0;
        let identity = Identity::of(fd);
        if is_network || identity == self.original[2] {
            return Ok(!is_network);
        }
        // nginx and others put their log there: a pipe, or a file that they only append to. A host
        // that has given the other two numbers to files of its own has chosen nothing.
        let flags = OFlag::from_bits_retain(fcntl(fd, FcntlArg::F_GETFL)?);
        let is_log = match kind(fd)? {
            SFlag::S_IFREG => flags.contains(OFlag::O_APPEND),
            kind => kind == SFlag::S_IFIFO,
        };
        let is_standard = |other: BorrowedFd<'_>, original| {
            [original, identity].contains(&Identity::of(other)) || kind(other) == Ok(SFlag::S_IFCHR)
        };
        Ok(is_log
            && !is_private
            && flags & OFlag::O_ACCMODE == OFlag::O_WRONLY
            && is_standard(io::stdin().as_fd(), self.original[0])
            && is_standard(io::stdout().as_fd(), self.original[1]))
    }
}

fn kind(fd: BorrowedFd<'_>) -> nix::Result<SFlag> {
    Ok(SFlag::from_bits_retain(fstat(fd)?.st_mode) & SFlag::S_IFMT)
}

/// Not syslog(3), whose lock, descriptor and name are the host's.
fn syslog(line: &str) -> io::Result<usize> {
    const PRIORITY: i32 = nix::libc::LOG_DAEMON | nix::libc::LOG_WARNING;
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to(format!("<{PRIORITY}>qkdkem: {line}").as_bytes(), "/dev/log")
}

/// A pipe without a reader, or a file at the process's size limit, raises a signal that would end
/// the host. It is blocked for the write, and taken if it came.
fn write_line(fd: BorrowedFd<'_>, line: &str) -> io::Result<()> {
    let signals = SigSet::from_iter([Signal::SIGPIPE, Signal::SIGXFSZ]);
    let mask = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // One write for a line keeps processes from interleaving.
    let written = write_all(fd, format!("{line}\n").as_bytes());
    if written.is_err() {
        let pending =
            SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC);
        let _ = pending.and_then(|it| it.read_signal());
    }
    mask.thread_set_mask()?;
    written
}

fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(fd, bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
