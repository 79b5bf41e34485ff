//! Who has asked for a key, for the audit log.

use std::fs;
use std::sync::Arc;

use nix::sys::socket::UnixCredentials;
use nix::unistd::geteuid;

/// A process that makes handshakes.
#[derive(Clone)]
pub(crate) struct Caller {
    /// `None` if it is in a PID namespace that we cannot see into.
    pub(crate) pid: Option<u32>,
    pub(crate) uid: u32,
    pub(crate) program: Option<Arc<str>>,
}

impl Caller {
    /// The process at the other end of a socket.
    pub(crate) fn of_peer(credentials: UnixCredentials) -> Self {
        let pid = u32::try_from(credentials.pid()).ok().filter(|it| *it != 0);
        Self {
            pid,
            uid: credentials.uid(),
            program: pid.and_then(|pid| program(&pid.to_string())),
        }
    }

    /// This process as it is now. Its `program` was read earlier, since a chroot has no `/proc`.
    pub(crate) fn this_process(program: Option<Arc<str>>) -> Self {
        Self {
            pid: Some(std::process::id()),
            uid: geteuid().as_raw(),
            program,
        }
    }
}

/// The name that `ps` shows for `/proc/{process}`. Only root may read another user's `exe`.
pub(crate) fn program(process: &str) -> Option<Arc<str>> {
    let name = fs::read(format!("/proc/{process}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into())
}
