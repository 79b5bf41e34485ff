//! Handing a key to another program, in a file or on its standard input.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::keeper::Target;
use crate::key::{self, Key};

/// How long the command of `--exec` may take.
pub(crate) const EXEC_TIME: Duration = Duration::from_secs(30);

/// A program that is killed after `time`, with its children, and has `key` as its input.
pub(crate) fn command(program: &str, time: Duration, key: Option<&Key>) -> io::Result<Command> {
    // The pipe is filled first. If this process were killed between the two, `wg` would read an empty
    // key, and take the preshared key away.
    let (input, mut writer) = io::pipe()?;
    if let Some(key) = key {
        writer.write_all(key.line().as_bytes())?;
    }
    let mut command = Command::new("timeout");
    command.args(["-s", "KILL", &time.as_secs().to_string(), program]);
    command.env_remove("NOTIFY_SOCKET").stdin(input);
    Ok(command)
}

/// Keeps other processes from `what`, for as long as the result lives.
pub(crate) fn lock(path: &Path, what: &str) -> Result<File> {
    let opened = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path);
    let file = opened.with_context(|| unwritable(path))?;
    let locked = file.try_lock();
    locked.with_context(|| format!("another `qkdkem wireguard` has {what}; stop it first"))?;
    Ok(file)
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {path:?}; check its directory")
}

/// A shell command. It gets only keys that both ends have, so it is not told when one ends.
pub(crate) struct Exec(pub(crate) String);

impl Target for Exec {
    fn install(&mut self, key: &Key, _: bool) -> Result<()> {
        let mut shell = command("sh", EXEC_TIME, Some(key))?;
        // `tee`, `sh -x` or an error that quotes its input would copy the key into our log.
        shell.stdout(Stdio::null()).stderr(Stdio::null());
        let status = shell.args(["-c", &self.0]).status()?;
        ensure!(
            status.success(),
            "the command of --exec has failed or taken over {EXEC_TIME:?} ({status}); to see why, \
             have it send its errors to a private file"
        );
        Ok(())
    }

    fn withdraw(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A file that has the key for as long as that is good.
pub(crate) struct KeyFile {
    path: PathBuf,
    /// Its name is fixed, so that the next process finds what a killed one has left.
    draft: PathBuf,
}

impl KeyFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let holds_key = || fs::read(path).is_ok_and(|it| key::decode(&it).is_some());
        let is_in_the_way = path.symlink_metadata().is_ok_and(|it| {
            // A crash of the host can leave it empty.
            !it.is_file() || it.len() > 0 && (it.len() > 64 || !holds_key())
        });
        ensure!(
            !is_in_the_way,
            "{path:?} exists and is not a key file; give --key-file another path"
        );
        Ok(Self {
            path: path.into(),
            draft: path.with_added_extension("qkdkem-draft"),
        })
    }

    fn write_draft(&self, text: &str) -> io::Result<()> {
        remove(&self.draft)?;
        let mut options = File::options();
        let options = options.write(true).create_new(true).mode(0o600);
        options.open(&self.draft)?.write_all(text.as_bytes())
    }
}

impl Target for KeyFile {
    fn install(&mut self, key: &Key, _: bool) -> Result<()> {
        self.write_draft(&key.line())
            .and_then(|()| fs::rename(&self.draft, &self.path))
            .with_context(|| unwritable(&self.path))
    }

    /// It ends with a trial, so that a wrong directory is found before a key is spent.
    fn withdraw(&mut self) -> Result<()> {
        remove(&self.path)
            .and_then(|()| self.write_draft(""))
            .and_then(|()| remove(&self.draft))
            .with_context(|| unwritable(&self.path))
    }

    fn claim(&self) -> Result<Option<File>> {
        lock(&self.path.with_added_extension("qkdkem-lock"), "this file").map(Some)
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
