//! Reading small files, however an editor saved them. Errors name the file and the cause.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use encoding_rs::UTF_8;
use zeroize::Zeroizing;

/// The most MiB in a file of credentials.
const MAX_MIB: u64 = 1;
/// The most in a settings file. That holds 10,000 peers with the longest names and 16 keys each.
const MAX_SETTINGS_MIB: u64 = 16;

/// Reads a regular file of up to 1 MiB.
pub fn read_bytes(path: &Path) -> Result<Zeroizing<Vec<u8>>, String> {
    read_up_to(path, MAX_MIB)
}

fn read_up_to(path: &Path, mib: u64) -> Result<Zeroizing<Vec<u8>>, String> {
    read_limited(path, mib).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn read_limited(path: &Path, mib: u64) -> io::Result<Zeroizing<Vec<u8>>> {
    // Opening a FIFO would otherwise wait for a writer, without a deadline.
    let file = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > mib << 20 {
        let cause = format!("it is larger than the limit of {mib} MiB");
        return Err(io::Error::other(cause));
    }
    // Sized once, since growing would leave unwiped copies of a private key.
    let mut bytes = Zeroizing::new(Vec::with_capacity(metadata.len() as usize + 1));
    file.take(mib << 20).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads UTF-8, or UTF-16 with a byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<Zeroizing<String>, String> {
    decode(&read_bytes(path)?, path)
}

/// Reads the text of a settings file, of up to 16 MiB.
pub fn read_settings(path: &Path) -> Result<Zeroizing<String>, String> {
    decode(&read_up_to(path, MAX_SETTINGS_MIB)?, path)
}

fn decode(bytes: &[u8], path: &Path) -> Result<Zeroizing<String>, String> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    let text = Zeroizing::new(text.into_owned());
    if is_malformed {
        let good = text.split('\u{fffd}').next().unwrap_or_default();
        let (path, line) = (path.display(), good.split('\n').count());
        return Err(format!(
            "{path}:{line}: this is not UTF-8 text (save the file as UTF-8)"
        ));
    }
    Ok(text)
}

pub(super) fn others_can_read(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.permissions().mode() & 0o004 != 0)
}
