//! Finding the logs, and reading their lines.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The most bytes in a line. Ours have a few hundred.
const MAX_LINE: u64 = 64 << 10;
const BUFFER: usize = 256 << 10;

/// Where a line is. Places are ordered by file, and then by line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) file: u32,
    /// From 1.
    pub(super) line: u32,
}

pub(super) struct Logs {
    paths: Vec<PathBuf>,
    bytes: u64,
}

impl Logs {
    /// A file that is named twice is taken once.
    pub(super) fn find(named: &[PathBuf]) -> Result<Self> {
        let (mut paths, mut bytes, mut seen) = (Vec::new(), 0, HashSet::new());
        for path in named {
            for path in files_at(path).with_context(|| cannot_read(path))? {
                let file = path.metadata().with_context(|| cannot_read(&path))?;
                if seen.insert((file.dev(), file.ino())) {
                    bytes += file.len();
                    paths.push(path);
                }
            }
        }
        Ok(Self { paths, bytes })
    }

    pub(super) fn len(&self) -> usize {
        self.paths.len()
    }

    pub(super) fn path(&self, file: u32) -> &Path {
        &self.paths[file as usize]
    }

    /// For each file, its path without what rotation has added, such as `.2.gz` or `-20260105`.
    pub(super) fn origins(&self) -> impl Iterator<Item = String> {
        self.paths.iter().map(|path| {
            let path = path.to_string_lossy();
            let path = path.trim_end_matches(".gz");
            let is_added = |c: char| c.is_ascii_digit() || c == '.' || c == '-';
            let added = &path[path.trim_end_matches(is_added).len()..];
            let added = added.trim_start_matches(|c: char| c.is_ascii_digit());
            path[..path.len() - added.len()].to_owned()
        })
    }

    /// Gives `take` each line that is not blank, or the reason why there is none at that place.
    pub(super) fn read(&self, mut take: impl FnMut(Place, Result<&[u8], String>)) -> Result<()> {
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::new(self.bytes).with_style(style);
        let bar = bar.with_finish(ProgressFinish::AndClear);
        for (file, path) in (0..).zip(&self.paths) {
            let mut reader = open(path, &bar).with_context(|| cannot_read(path))?;
            let mut buffer = Vec::new();
            for line in 1..=u32::MAX {
                let place = Place { file, line };
                match read_line(&mut reader, &mut buffer) {
                    Ok(0) => break,
                    Ok(len) if len > MAX_LINE => take(place, Err("it is over 64 KiB".into())),
                    Ok(_) => match buffer.strip_prefix("\u{feff}".as_bytes()) {
                        _ if buffer.trim_ascii().is_empty() => {}
                        rest => take(place, Ok(rest.unwrap_or(&buffer).trim_ascii())),
                    },
                    Err(error) => {
                        take(
                            place,
                            Err(format!("the file is damaged from here on: {error}")),
                        );
                        break;
                    }
                }
            }
        }
        Ok(())
    }
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().contains(".jsonl") {
            files.push(entry.path());
        }
    }
    ensure!(
        !files.is_empty(),
        "no file there has .jsonl in its name; name the logs"
    );
    files.sort();
    Ok(files)
}

fn open(path: &Path, bar: &ProgressBar) -> Result<Box<dyn BufRead>> {
    let mut file = BufReader::with_capacity(BUFFER, bar.wrap_read(File::open(path)?));
    let tool = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => {
            let text = BufReader::with_capacity(BUFFER, MultiGzDecoder::new(file));
            return Ok(Box::new(text));
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstdcat",
        [0xfd, b'7', b'z', b'X', b'Z', ..] => "xzcat",
        [b'B', b'Z', b'h', ..] => "bzcat",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "iconv -f UTF-16 -t UTF-8",
        _ => return Ok(Box::new(file)),
    };
    bail!("it is neither UTF-8 nor gzip; give it as <({tool} FILE)")
}

/// Returns the line's length. Of one that is over the limit, only the beginning is kept.
fn read_line(reader: &mut impl BufRead, buffer: &mut Vec<u8>) -> io::Result<u64> {
    buffer.clear();
    let len = reader.take(MAX_LINE + 1).read_until(b'\n', buffer)? as u64;
    if len > MAX_LINE && !buffer.ends_with(b"\n") {
        reader.skip_until(b'\n')?;
    }
    Ok(len)
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
