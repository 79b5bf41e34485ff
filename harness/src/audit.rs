//! Reading an audit log.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Deserializer;

/// The entries of an audit log, without a last one that is still being written.
pub fn entries<T: DeserializeOwned>(path: &Path) -> Result<impl Iterator<Item = Result<T>>> {
    let context = move || format!("cannot read the audit log {}", path.display());
    let file = BufReader::new(File::open(path).with_context(context)?);
    let entries = Deserializer::from_reader(file).into_iter();
    Ok(entries
        .take_while(|entry| !entry.as_ref().is_err_and(serde_json::Error::is_eof))
        .map(move |entry| entry.with_context(context)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unfinished_line_is_left_out_and_a_broken_one_is_an_error() {
        let read = |text: &str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            let entries = entries::<serde_json::Value>(file.path()).unwrap();
            Vec::from_iter(entries.map(|entry| entry.is_ok()))
        };
        assert_eq!(read("{\"a\":1}\n{\"a\":"), [true]);
        assert_eq!(read("{\"a\":1}\n{\"a\":}\n"), [true, false]);
    }
}
