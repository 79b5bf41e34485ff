//! Writing files without losing any, and naming them in commands.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, ensure};
use qkdkem_supply::settings::read_bytes;
use tempfile::NamedTempFile;

/// Writes every file, or none if another is in the way. All are in `dir`.
pub(crate) fn write_all(dir: &Path, files: &[(&Path, Vec<u8>)], force: bool) -> anyhow::Result<()> {
    let is_there = |path: &Path, text: &[u8]| read_bytes(path).is_ok_and(|old| *old == *text);
    let files = Vec::from_iter(files.iter().filter(|(path, text)| !is_there(path, text)));
    for (path, _) in &files {
        let name = path.display();
        ensure!(
            !path.is_dir(),
            "{name} is a directory; choose another --dir"
        );
        ensure!(
            force || path.symlink_metadata().is_err(),
            "{name} exists and differs, so it was not written; add --force to replace it, or choose another --dir \
             (with --config FILE to keep a site's settings)",
        );
    }
    let unwritable = || {
        format!(
            "cannot write in {}; use sudo, or choose another directory",
            dir.display()
        )
    };
    fs::create_dir_all(dir).with_context(unwritable)?;
    let drafts: io::Result<Vec<_>> = files
        .iter()
        .map(|(path, text)| draft(dir, path, text))
        .collect();
    for (draft, (path, _)) in drafts.with_context(unwritable)?.into_iter().zip(files) {
        let placed = match force {
            true => draft.persist(path),
            false => draft.persist_noclobber(path),
        };
        placed.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Whoever could read the old file can read the new one. Neither holds a secret.
fn draft(dir: &Path, path: &Path, text: &[u8]) -> io::Result<NamedTempFile> {
    let mut draft = NamedTempFile::new_in(dir)?;
    draft.write_all(text)?;
    let file = draft.as_file();
    match path.metadata() {
        Ok(old) => {
            // A member may give a file to a group, but only root may give it to a user.
            let _ = fchown(file, None, Some(old.gid()));
            let _ = fchown(file, Some(old.uid()), None);
            file.set_permissions(old.permissions())?;
        }
        Err(_) => file.set_permissions(Permissions::from_mode(0o644))?,
    }
    file.sync_all()?;
    Ok(draft)
}

/// A path for a shell command. That may stand in a comment, so the path must not end the line.
pub(crate) fn shell_word(path: &Path) -> anyhow::Result<String> {
    let ends_a_line = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    let text = path.to_str().filter(|text| !text.contains(ends_a_line));
    let text = text.with_context(|| {
        format!(
            "{path:?} has a control character or is not UTF-8; rename it, or choose another --dir"
        )
    })?;
    Ok(shlex::try_quote(text)?.into())
}
