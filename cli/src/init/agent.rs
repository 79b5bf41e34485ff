//! What a new site's agent needs beside its settings, since it does not run as root.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, lchown};
use std::path::Path;

use nix::unistd::{Uid, User};
use qkdkem_supply::Settings;

/// Gives the agent's user the admission key and the audit log. Returns a note if that fails.
pub(super) fn prepare(settings: &Settings) -> Option<String> {
    let name = settings.agent.as_ref()?.user.as_deref()?;
    // Anyone else cannot give a file away, and so runs the agent as themselves.
    if !Uid::effective().is_root() {
        return None;
    }
    let named = || Some(User::from_name(name).ok()??.uid.as_raw());
    let outcome = match name.parse().ok().or_else(named) {
        Some(uid) => hand_over(settings, uid),
        None => Err(io::Error::other("there is no such user")),
    };
    outcome.err().map(|error| {
        format!(
            "the agent's files could not be given to {name:?}: {error}; unless the agent runs as \
             root, name its user with --agent-user, or add that user, and run this again"
        )
    })
}

fn hand_over(settings: &Settings, uid: u32) -> io::Result<()> {
    let give = |path: &Path| lchown(path, Some(uid), None);
    if let Some(key) = &settings.admission_key {
        give(key)?;
    }
    if let Some(log) = settings.log.audit.as_ref().filter(|it| !it.exists()) {
        if let Some(dir) = log.parent().filter(|it| !it.exists()) {
            DirBuilder::new().mode(0o750).create(dir)?;
            give(dir)?;
        }
        let mut options = File::options();
        options.write(true).create_new(true).mode(0o640).open(log)?;
        give(log)?;
    }
    Ok(())
}

pub(super) fn note_on_users(settings: &Settings) -> Option<String> {
    let note = "only root and the agent's own user may ask it for keys; add the user of the \
                service's workers with --agent-allow, or to `users` under [agent]";
    let agent = settings.agent.as_ref()?;
    agent.users.is_empty().then(|| note.into())
}
