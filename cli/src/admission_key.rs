//! `qkdkem admission-key`: makes the key pair that signs a host's hellos.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::Context;
use qkdkem_supply::admission::SigningKey;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to write the private key. An existing file is never replaced
    file: PathBuf,
    /// Print the public half of an existing key instead
    #[arg(long)]
    show: bool,
}

/// Only the public key goes to standard output, so that a script can take it.
pub(crate) fn run(Args { file, show }: Args) -> anyhow::Result<()> {
    if show {
        println!("{}", SigningKey::load(&file)?.public_key()?);
        return Ok(());
    }
    let path = std::path::absolute(&file)?;
    let path = path
        .to_str()
        .with_context(|| format!("{path:?} is not UTF-8, which TOML needs; choose another name"))?;
    let key = SigningKey::generate()?;
    let public = key.public_key()?;
    let created = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&file);
    created
        .and_then(|mut out| {
            out.write_all(key.to_pem().as_bytes())
                .and_then(|()| out.sync_all())
        })
        .with_context(|| {
            format!(
                "cannot create {} (choose a new name, or use --show)",
                file.display()
            )
        })?;
    println!("{public}");
    eprintln!(
        "\nIn this host's settings:\n\n    [admission]\n    key = {}\n\n\
         Then at each server, under the [[peer]] for this host:\n\n    admission = [\"{public}\"]",
        toml::Value::from(path)
    );
    Ok(())
}
