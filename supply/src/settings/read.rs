//! Reading small files, however an editor saved them. Errors name the file and the cause.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use zeroize::Zeroizing;

/// The most bytes in a settings or credentials file.
const MAX_LEN: u64 = 1 << 20;

/// Reads a regular file of up to 1 MiB.
pub fn read_bytes(path: &Path) -> Result<Zeroizing<Vec<u8>>, String> {
    read_limited(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn read_limited(path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
    // Opening a FIFO would otherwise wait for a writer, without a deadline.
    let file = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > MAX_LEN {
        return Err(io::Error::other("it is larger than the limit of 1 MiB"));
    }
    // Sized once, since growing would leave unwiped copies of a private key.
    let mut bytes = Zeroizing::new(Vec::with_capacity(metadata.len() as usize + 1));
    file.take(MAX_LEN).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads UTF-8, or UTF-16 with a byte-order mark. Every kind of line end becomes `\n`.
pub(crate) fn read_text(path: &Path) -> Result<Zeroizing<String>, String> {
    let text = decode(&read_bytes(path)?).map_err(|line| {
        format!(
            "{}:{line}: this is not UTF-8 text (save the file as UTF-8)",
            path.display()
        )
    })?;
    let mut clean = Zeroizing::new(String::with_capacity(text.len()));
    // DOS editors end a file with Ctrl-Z.
    let mut chars = text
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\x1a', '\0'])
        .chars()
        .peekable();
    while let Some(c) = chars.next() {
        match (c, chars.peek()) {
            ('\r', Some('\n' | '\r')) => {}
            ('\r', _) => clean.push('\n'),
            _ => clean.push(c),
        }
    }
    Ok(clean)
}

/// Fails with the number of the first line that is not text.
fn decode(bytes: &[u8]) -> Result<Zeroizing<String>, usize> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units = Zeroizing::new(
            bytes
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(unit)
                .collect::<Vec<_>>(),
        );
        String::from_utf16(&units).or(Err(1))
    };
    match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        [0, _, ..] | [_, 0, ..] => Err(1),
        _ => str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            bytes[..error.valid_up_to()]
                .split(|byte| *byte == b'\n')
                .count()
        }),
    }
    .map(Zeroizing::new)
}

pub(super) fn others_can_read(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.permissions().mode() & 0o004 != 0)
}
