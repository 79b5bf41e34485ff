//! A file that lines are appended to, perhaps by several processes, while others move or delete it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::RwLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::stat::{FileStat, fstat, lstat, stat};
use nix::sys::uio::pread;
use nix::unistd::geteuid;

use crate::descriptor::Descriptor;

pub(crate) struct LogFile {
    /// Without symbolic links, so that `/dev/stdout` never comes to mean a file of the host's.
    path: PathBuf,
    /// The root directory. After a chroot, `path` means another file.
    root: nix::Result<FileStat>,
    /// Only ever tried, since a fork may have left it locked.
    kept: RwLock<Descriptor>,
}

/// An append that has failed.
pub(crate) struct Unfinished {
    /// How many bytes of the text are in the file.
    pub(crate) written: usize,
    pub(crate) cause: String,
}

/// A file, and how long it was before an append.
#[derive(Clone, Copy)]
pub(crate) struct Position(FileStat);

impl Position {
    /// Whether the file still has what was appended at `earlier`.
    pub(crate) fn follows(self, earlier: Self) -> bool {
        let is_regular = self.0.st_mode & libc::S_IFMT == libc::S_IFREG;
        is_same(Ok(self.0), Ok(earlier.0)) && (!is_regular || self.0.st_size > earlier.0.st_size)
    }
}

/// Gives a line that must come before those that are appended at this position, if any must.
type Heading<'a> = &'a dyn Fn(Position) -> Option<String>;

impl LogFile {
    pub(crate) fn open(path: &Path) -> Result<Self, String> {
        let file =
            open(path, 0).map_err(|error| format!("cannot open {}: {error}", path.display()))?;
        Ok(Self {
            path: path.canonicalize().unwrap_or_else(|_| path.into()),
            root: stat("/"),
            kept: RwLock::new(Descriptor::new(file)),
        })
    }

    /// Appends whole lines to the file that is now at the path. `torn` is how many bytes of the
    /// first an earlier call has written.
    pub(crate) fn append(
        &self,
        text: &str,
        torn: usize,
        heading: Heading<'_>,
    ) -> Result<(), Unfinished> {
        let path = self.path.display();
        let append_to = |fd: BorrowedFd<'_>| {
            append(fd, text.as_bytes(), torn, heading).map_err(|(written, error)| Unfinished {
                written,
                cause: format!("cannot write to {path}: {error}"),
            })
        };
        let kept = self.kept.try_read().ok();
        let fd = kept.as_ref().and_then(|it| it.get());
        let linked = fd.and_then(|fd| Some((fd, fstat(fd).ok().filter(|it| it.st_nlink > 0)?)));
        if let Some((fd, file)) = linked
            && (is_same(lstat(&self.path), Ok(file)) || !is_same(stat("/"), self.root))
        {
            return append_to(fd);
        }
        match (open(&self.path, libc::O_NOFOLLOW), linked) {
            (Ok(file), _) => {
                let appended = append_to(file.as_fd());
                drop(kept);
                if let Ok(mut kept) = self.kept.try_write() {
                    *kept = Descriptor::new(file);
                }
                appended
            }
            // A worker that has dropped its privileges still has the file that was moved.
            (Err(_), Some((fd, _))) => append_to(fd),
            (Err(error), None) => {
                let who = fd.map_or("the program has closed", |_| "someone has deleted");
                Err(Unfinished {
                    written: torn,
                    cause: format!("{who} {path}, and it cannot be opened again: {error}"),
                })
            }
        }
    }
}

fn is_same(one: nix::Result<FileStat>, other: nix::Result<FileStat>) -> bool {
    let [one, other] = [one, other].map(|it| it.map(|it| (it.st_dev, it.st_ino)));
    one == other
}

/// Opens a regular file for reading too, if that is allowed, to see how it ends.
fn open(path: &Path, flags: i32) -> io::Result<File> {
    let mut options = File::options();
    options.append(true).create(true).mode(0o640);
    options.custom_flags(libc::O_NONBLOCK | flags);
    // If root is first after a rotation, it must not lock out the agent whose directory this is.
    let directory = path.parent().and_then(|it| fs::metadata(it).ok());
    if let Some(owner) = directory.map(|it| it.uid()).filter(|it| *it != 0)
        && geteuid().is_root()
        && let Ok(new) = options.clone().create_new(true).open(path)
    {
        // Without the right to do so, root still has its log.
        let _ = fchown(&new, Some(owner), None);
    }
    let is_special = fs::metadata(path).is_ok_and(|it| !it.is_file());
    match options.read(!is_special).open(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => options.read(false).open(path),
        result => result,
    }
}

/// If the file ends in our own torn line, that is finished. After any other, a new line begins.
/// On failure, it says how much of `text` is in the file.
fn append(
    fd: BorrowedFd<'_>,
    text: &[u8],
    torn: usize,
    heading: Heading<'_>,
) -> Result<(), (usize, io::Error)> {
    let _turn = Turn::take(fd);
    let file = fstat(fd).map_err(|errno| (torn, errno.into()))?;
    let (size, heading) = (file.st_size, heading(Position(file)));
    let ends_with = |end: &[u8]| {
        let mut found = vec![0; end.len()];
        pread(fd, &mut found, size - end.len() as libc::off_t).map(|_| found == end)
    };
    let mut rest = text;
    if torn > 0 && ends_with(&text[..torn]) == Ok(true) {
        rest = &text[torn..];
    } else {
        let is_torn = size > 0 && !ends_with(b"\n").unwrap_or(torn == 0);
        for first in is_torn
            .then_some("\n")
            .into_iter()
            .chain(heading.as_deref())
        {
            super::write(fd, &mut first.as_bytes()).map_err(|error| (torn, error))?;
        }
    }
    super::write(fd, &mut rest).map_err(|error| (text.len() - rest.len(), error))
}

/// One process's turn at the file. Without it, a line that another is still writing would look
/// torn. It is a record lock, since forked workers would share a `flock`.
struct Turn<'a>(BorrowedFd<'a>);

impl<'a> Turn<'a> {
    /// Gives up after 20 ms, so that a stopped process holds nobody up.
    fn take(fd: BorrowedFd<'a>) -> Self {
        let turn = Self(fd);
        for _ in 0..200 {
            if !matches!(turn.set(libc::F_WRLCK), Err(Errno::EAGAIN | Errno::EACCES)) {
                break;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        turn
    }

    fn set(&self, kind: i32) -> nix::Result<i32> {
        let whole_file = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: 0,
            l_len: 0,
            l_pid: 0,
        };
        fcntl(self.0, FcntlArg::F_SETLK(&whole_file))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = self.set(libc::F_UNLCK);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_line_is_finished_by_its_writer_and_ended_by_any_other() {
        for (before, torn, after) in [
            ("one\ntw", 2, "one\ntwo\n"),
            ("one\nsi", 0, "one\nsi\ntwo\n"),
            ("one\nsi", 2, "one\nsi\ntwo\n"),
            ("tw\nsix\n", 2, "tw\nsix\ntwo\n"),
            ("", 2, "two\n"),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, before).unwrap();
            let log = LogFile::open(file.path()).unwrap();
            assert!(log.append("two\n", torn, &|_| None).is_ok());
            assert_eq!(fs::read_to_string(&file).unwrap(), after);
        }
    }

    #[test]
    fn a_link_in_the_place_of_a_moved_file_is_not_followed() {
        let dir = tempfile::tempdir().unwrap();
        let [path, moved, other] = ["log", "moved", "other"].map(|it| dir.path().join(it));
        let log = LogFile::open(&path).unwrap();
        fs::rename(&path, &moved).unwrap();
        std::os::unix::fs::symlink(&other, &path).unwrap();
        assert!(log.append("one\n", 0, &|_| None).is_ok());
        assert_eq!(fs::read_to_string(&moved).unwrap(), "one\n");
        fs::remove_file(&moved).unwrap();
        assert!(log.append("two\n", 0, &|_| None).is_err() && !other.exists());
    }
}
