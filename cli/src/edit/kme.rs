//! The flags that describe a KME, and its section in the settings.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, ensure};
use qkdkem_supply::settings::TokenUri;
use toml_edit::{Table, Value};

use super::draft::set;

#[derive(clap::Args)]
#[group(id = "kme_flags")]
#[command(next_help_heading = "The KME")]
pub(crate) struct KmeFlags {
    /// The KME: https:// for ETSI 014, tls:// or tcp:// for 004; repeat it for spare addresses
    #[arg(long, visible_alias = "url", value_name = "URL")]
    pub(crate) kme: Vec<String>,
    /// The KME's section is [kmes.NAME], one of several
    #[arg(long, value_name = "NAME", value_parser = section_name)]
    pub(crate) kme_section: Option<String>,
    /// This host's name at that KME, if that is another
    #[arg(long, value_name = "ID", requires = "kme_section")]
    kme_sae_id: Option<String>,
    /// A peer's name at the KME, if that is another; give one for each peer, or none
    #[arg(long, value_name = "ID")]
    peer_kme_sae_id: Vec<String>,
    /// Whether an ETSI 004 stream serves one handshake or many [default: per-handshake]
    #[arg(long, value_parser = ["per-handshake", "kept"])]
    streams: Option<String>,
    /// The CA that signed the KME's certificate
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// That CA's revocation list
    #[arg(long, value_name = "FILE", requires = "ca")]
    crl: Option<PathBuf>,
    /// The KME's public key, beside or in place of --ca
    #[arg(long, value_name = "sha256//BASE64")]
    pin: Vec<String>,
    /// The name in the KME's certificate, if not the host in its address
    #[arg(long, value_name = "NAME")]
    kme_name: Option<String>,
    /// The certificate that the KME knows this host by
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// Its private key, unless --cert holds it: a file, or the pkcs11: URI of a key in a token
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The PKCS#11 library of that token, which needs an agent
    #[arg(long, value_name = "FILE", requires = "key")]
    pkcs11_module: Option<PathBuf>,
    /// The password of that key, or the PIN of its token
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// A bearer token for the KME
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Let tcp:// carry keys in clear to another host
    #[arg(long)]
    danger_allow_plaintext: bool,
}

impl KmeFlags {
    /// The KME's section, for a file in `dir`. It is empty if no flag describes one.
    pub(crate) fn table(&self, dir: &Path) -> anyhow::Result<Table> {
        let mut section = Table::new();
        let table = &mut section;
        let api = if self.is_004() { "004" } else { "014" };
        set(table, "sae_id", self.kme_sae_id.as_deref());
        set(table, "api", self.kme.first().map(|_| api));
        set(table, "streams", self.streams.as_deref());
        set(table, "url", one_or_many(&self.kme));
        set(
            table,
            "danger_allow_plaintext",
            self.danger_allow_plaintext.then_some(true),
        );
        set(table, "name", self.kme_name.as_deref());
        set(table, "pin", one_or_many(&self.pin));
        for (name, path) in [
            ("ca", &self.ca),
            ("crl", &self.crl),
            ("cert", &self.cert),
            ("key", &self.key),
            ("pkcs11_module", &self.pkcs11_module),
            ("password_file", &self.password_file),
            ("token_file", &self.token_file),
        ] {
            let path = path.as_deref().map(|path| match path.to_str() {
                Some(uri) if TokenUri::is_meant(uri) => Ok(uri.to_owned()),
                _ => seen_from(dir, path),
            });
            set(table, name, path.transpose()?);
        }
        Ok(section)
    }

    /// The name at the KME of each of `count` peers, where it is not the peer's own.
    pub(crate) fn peer_names(&self, count: usize) -> anyhow::Result<Vec<Option<&str>>> {
        ensure!(
            [0, count].contains(&self.peer_kme_sae_id.len()),
            "give one --peer-kme-sae-id for each --peer or card, in the same order, or none"
        );
        let name = |index: usize| self.peer_kme_sae_id.get(index).map(String::as_str);
        Ok((0..count).map(name).collect())
    }

    /// Whether each handshake opens an ETSI 004 stream, which rules out the server flow.
    pub(crate) fn opens_streams(&self) -> bool {
        self.is_004() && self.streams.as_deref() != Some("kept")
    }

    fn is_004(&self) -> bool {
        let has_scheme = |scheme| self.kme.iter().any(|url| url.trim().starts_with(scheme));
        has_scheme("tls://") || has_scheme("tcp://")
    }
}

/// A name that needs no quotes in TOML. The settings have the other rules.
pub(crate) fn section_name(name: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    match !name.is_empty() && name.chars().all(is_plain) {
        true => Ok(name.to_owned()),
        false => Err("use only A-Z, a-z, 0-9, - and _"),
    }
}

fn one_or_many(values: &[String]) -> Option<Value> {
    match values {
        [] => None,
        [one] => Some(one[..].into()),
        many => Some(Value::from_iter(many)),
    }
}

/// A path from the command line, as a file in `dir` has to spell it.
pub(crate) fn seen_from(dir: &Path, path: &Path) -> anyhow::Result<String> {
    let path = path::absolute(path)?;
    let text = path
        .strip_prefix(dir)
        .unwrap_or(&path)
        .to_str()
        .map(str::to_owned);
    text.with_context(|| {
        format!(
            "{} is not UTF-8, which TOML needs; rename it",
            path.display()
        )
    })
}
