//! Where lines go: a file, standard error or syslog. None waits for a mutex, writes to a file of
//! the host's, or lets a failed write send the host a signal.

mod file;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{AddressFamily, SockaddrLike, SockaddrStorage, getsockname};
use nix::sys::stat::{SFlag, fstat};

pub(crate) use self::file::{LogFile, Position, Unfinished};
use crate::descriptor::Identity;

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
            || write(stderr.as_fd(), &mut format!("{line}\n").as_bytes()).is_err()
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

/// Writes `bytes`, and leaves in it what was not written.
///
/// A pipe without a reader, or a file at the process's size limit, raises a signal that would end
/// the host. It is blocked for the write, and taken if it came.
fn write(fd: BorrowedFd<'_>, bytes: &mut &[u8]) -> io::Result<()> {
    let signals = SigSet::from_iter([Signal::SIGPIPE, Signal::SIGXFSZ]);
    let mask = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let written = write_all(fd, bytes);
    if written.is_err() {
        let pending =
            SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC);
        let _ = pending.and_then(|it| it.read_signal());
    }
    mask.thread_set_mask()?;
    written
}

fn write_all(fd: BorrowedFd<'_>, bytes: &mut &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(fd, bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(count) => *bytes = &bytes[count..],
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
