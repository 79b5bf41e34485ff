//! A site's settings. `docs/settings.md` describes each.

mod environment;
mod file;
mod flows;
mod hints;
mod kme;
mod pkcs11;
mod read;
mod shape;
mod site;
mod toml_reader;

use std::path::{Path, PathBuf};

pub use self::environment::Environment;
pub(crate) use self::kme::section;
pub use self::kme::{Api, DEFAULT_KME, KmeSettings, sae_uri};
pub use self::pkcs11::{OpenToken, TokenKey, TokenUri, use_tokens};
pub(crate) use self::read::read_text;
pub use self::read::{read_bytes, read_settings};
pub(crate) use self::site::no_kme;
pub use self::site::{
    AgentSettings, Level, LogSettings, PeerSettings, Peers, PoolSettings, Settings,
};
use crate::Error;
pub use qkdkem_engine::{Flow, Rate};

/// Where the settings are when nothing says otherwise.
pub const DEFAULT_PATH: &str = "/etc/qkdkem/qkdkem.toml";

impl Settings {
    /// Loads `path`; or else `$QKDKEM_CONFIG`, the reference's variables, or [`DEFAULT_PATH`].
    pub fn find(path: Option<&Path>) -> Result<Self, Error> {
        Self::find_with(path, &|name| std::env::var_os(name))
    }

    /// Like [`find`](Self::find), in the given environment.
    pub fn find_with(path: Option<&Path>, environment: Environment<'_>) -> Result<Self, Error> {
        let named = environment("QKDKEM_CONFIG")
            .filter(|path| !path.is_empty())
            .map(PathBuf::from);
        match path.or(named.as_deref()) {
            Some(path) => Self::load(path),
            None => environment::settings(environment)
                .unwrap_or_else(|| Self::load(Path::new(DEFAULT_PATH))),
        }
    }

    /// Loads a settings file.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let text = read_settings(path).map_err(|cause| {
            let fix = "name the file with `config =` in openssl.cnf, $QKDKEM_CONFIG or --config, \
                       or write one with `qkdkem init`";
            Error::settings(format!("{cause}; {fix}"))
        })?;
        Self::parse(&text, path)
    }

    /// Parses the text of a settings file that lies at `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self, Error> {
        file::parse(text, path)
    }
}
