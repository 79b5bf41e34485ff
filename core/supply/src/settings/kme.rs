//! One KME's settings, and the files that they name.

use std::fmt::Display;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use etsi_client::tls::{Credentials, Identity, Pin, Trust};
use etsi_client::{v004, v014};
use zeroize::Zeroizing;

use super::pkcs11::TokenKey;
use super::{read_bytes, read_text};
use crate::{Error, Reason};

/// The label of the KME in the section `[kme]`.
pub const DEFAULT_KME: &str = "default";

pub(super) const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_KEY_AGE: Duration = Duration::from_secs(60);
const MAX_HELD_AGE: Duration = Duration::from_secs(3600);

/// How to reach a KME.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KmeSettings {
    /// The NAME of its section `[kmes.NAME]`, or [`DEFAULT_KME`].
    pub label: String,
    /// This host's name there.
    pub sae_id: String,
    /// Its API and addresses.
    pub api: Api,
    /// The certificates that its own must chain to.
    pub ca: Option<PathBuf>,
    /// The revocation lists of the CAs in its chain.
    pub crl: Option<PathBuf>,
    /// The name in its certificate, if not the host in its address.
    pub name: Option<String>,
    /// The public keys that it may have.
    pub pins: Vec<Pin>,
    /// Our certificate, perhaps with its chain and key. `None` only over `tcp://`.
    pub cert: Option<PathBuf>,
    /// Our private key, unless `cert` or a token holds it.
    pub key: Option<PathBuf>,
    /// Our private key, if it is in a PKCS#11 token.
    pub pkcs11: Option<TokenKey>,
    /// The password of the key, or the PIN of its token.
    pub password_file: Option<PathBuf>,
    /// A bearer token.
    pub token_file: Option<PathBuf>,
    /// Whether TLS offers no post-quantum key exchange, to keep its hello small.
    pub classical_tls: bool,
    /// With ETSI 004, whether a stream is kept for many handshakes.
    pub keeps_streams: bool,
    /// The longest that a handshake waits for a key.
    pub timeout: Duration,
    /// How long a key may wait for the other end to collect it.
    pub max_key_age: Duration,
    /// How long a key that both ends hold is kept, if `pool.max_held_age` does not say.
    pub max_held_age: Duration,
    /// Whether a key that was seen before is used all the same.
    pub danger_allow_repeated_keys: bool,
}

impl KmeSettings {
    pub(super) fn new(api: Api) -> Self {
        Self {
            label: DEFAULT_KME.into(),
            sae_id: String::new(),
            api,
            ca: None,
            crl: None,
            name: None,
            pins: Vec::new(),
            cert: None,
            key: None,
            pkcs11: None,
            password_file: None,
            token_file: None,
            classical_tls: false,
            keeps_streams: false,
            timeout: TIMEOUT,
            max_key_age: MAX_KEY_AGE,
            max_held_age: MAX_HELD_AGE,
            danger_allow_repeated_keys: false,
        }
    }

    /// Its section as messages spell it: `kme` or `kmes.NAME`.
    pub fn section(&self) -> String {
        section(&self.label)
    }

    /// If streams are kept, how long the KME is asked to let one live.
    pub(crate) fn kept_stream_ttl(&self) -> Option<Duration> {
        let seconds = match &self.api {
            Api::V004(_, qos) if self.keeps_streams => qos.ttl_s,
            _ => return None,
        };
        // Zero leaves it to the KME.
        let seconds = NonZero::new(seconds).map_or(v004::Qos::default().ttl_s, NonZero::get);
        Some(Duration::from_secs(seconds.into()))
    }

    /// The file that holds our private key, if one does.
    pub(super) fn key_file(&self) -> Option<&PathBuf> {
        let file = self.key.as_ref().or(self.cert.as_ref());
        file.filter(|_| self.pkcs11.is_none())
    }

    /// Says what a TLS link still needs.
    pub(super) fn check_complete(&self) -> Result<&Path, String> {
        let missing = match &self.cert {
            None => "`cert`; add the certificate that the KME knows this host by",
            _ if self.ca.is_none() && self.pins.is_empty() => {
                "`ca` or `pin`; add the CA that signed the KME's certificate, or its key's pin"
            }
            Some(cert) => return Ok(cert),
        };
        Err(format!("[{}] has no {missing}", self.section()))
    }

    /// Why an address without TLS needs the operator's consent, if one does.
    pub(super) fn plaintext_danger(&self) -> Option<String> {
        let Api::V004(addresses, _) = &self.api else {
            return None;
        };
        let mut plain = addresses.iter().filter(|it| !it.is_tls());
        match plain.clone().find(|it| !it.is_loopback()) {
            Some(far) => Some(format!("{far} would carry keys over the network in clear")),
            None => Some(ignores(plain.next()?, self.credential()?)),
        }
    }

    /// Says so if credentials are set, and no address uses them.
    pub(super) fn unused_credentials(&self) -> Option<String> {
        let credential = self.credential().filter(|_| !self.api.uses_tls())?;
        let ignored = ignores(self.api.addresses().first()?, credential);
        Some(format!(
            "{ignored}; use tls://, or remove the credentials from [{}]",
            self.section()
        ))
    }

    /// The first setting that only TLS has a use for.
    fn credential(&self) -> Option<&'static str> {
        let settings = [
            ("cert", self.cert.is_some()),
            ("key", self.key.is_some() || self.pkcs11.is_some()),
            ("ca", self.ca.is_some()),
            ("pin", !self.pins.is_empty()),
            ("name", self.name.is_some()),
            ("password_file", self.password_file.is_some()),
            ("token_file", self.token_file.is_some()),
        ];
        settings
            .into_iter()
            .find_map(|(name, is_set)| is_set.then_some(name))
    }

    /// Reads the certificates and the key. `None` if the link has no TLS.
    pub fn credentials(&self) -> Result<Option<Credentials>, Error> {
        if !self.api.uses_tls() {
            return Ok(None);
        }
        let cert_path = self.check_complete().map_err(Error::settings)?;
        let key_path = self.key.as_deref();
        let cert = read_bytes(cert_path).map_err(self.unreadable("cert"))?;
        let key = key_path.map(read_bytes).transpose();
        let key = key.map_err(self.unreadable("key"))?;
        let password = self.first_line("password_file", self.password_file.as_deref())?;
        let password = password.as_ref().map(|it| &it[..]);

        let identity = match &self.pkcs11 {
            Some(key) => {
                let signer = key.signer(password).map_err(|cause| {
                    let detail = format!("{}.pkcs11_module: {cause}", self.section());
                    Error::new(Reason::Credentials, detail)
                })?;
                Identity::with_signer(&cert, signer)
            }
            None => Identity::from_bytes(&cert, key.as_ref().map(|it| &it[..]), password),
        };
        let identity = identity.map_err(|error| invalid([Some(cert_path), key_path], error))?;
        let trust = self.trust()?;
        Ok(Some(Credentials { identity, trust }))
    }

    /// Reads what the KME's certificate is checked against.
    pub(crate) fn trust(&self) -> Result<Trust, Error> {
        let ca_path = self.ca.as_deref();
        let ca = ca_path.map(read_bytes).transpose();
        let ca = ca.map_err(self.unreadable("ca"))?;
        let ca = ca.as_ref().map(|it| &it[..]);
        let trust = Trust::new(ca, self.name.as_deref(), self.pins.clone());
        let mut trust = trust.map_err(|error| invalid([ca_path, None], error))?;
        if let Some(path) = self.crl.as_deref() {
            trust = trust
                .with_crl(&read_bytes(path).map_err(self.unreadable("crl"))?)
                .map_err(|error| invalid([Some(path), None], error))?;
        }
        if self.classical_tls {
            trust = trust.with_classical_key_exchange();
        }
        Ok(trust)
    }

    /// Reads the bearer token, if there is one.
    pub fn token(&self) -> Result<Option<Zeroizing<String>>, Error> {
        let line = self.first_line("token_file", self.token_file.as_deref())?;
        Ok(line.map(|line| Zeroizing::new(line.trim().to_owned())))
    }

    fn first_line(
        &self,
        setting: &'static str,
        path: Option<&Path>,
    ) -> Result<Option<Zeroizing<String>>, Error> {
        let text = path
            .map(read_text)
            .transpose()
            .map_err(self.unreadable(setting))?;
        Ok(text.map(|text| Zeroizing::new(text.lines().next().unwrap_or_default().to_owned())))
    }

    fn unreadable(&self, setting: &'static str) -> impl Fn(String) -> Error {
        move |cause| {
            let fix = "correct the path or its permissions; with `qkdkem agent`, only its user must read it";
            let detail = format!("{}.{setting}: {cause}; {fix}", self.section());
            Error::new(Reason::Credentials, detail)
        }
    }
}

fn invalid(paths: [Option<&Path>; 2], error: etsi_client::Error) -> Error {
    let paths = paths.iter().flatten().map(|it| it.display().to_string());
    let paths = Vec::from_iter(paths).join(" and ");
    Error::new(Reason::Credentials, format!("{paths}: {error}"))
}

fn ignores(address: impl Display, credential: &str) -> String {
    format!("{address} has no TLS, so it ignores `{credential}` and carries keys in clear")
}

pub(crate) fn section(label: &str) -> String {
    match label {
        DEFAULT_KME => "kme".into(),
        name => format!("kmes.{name}"),
    }
}

impl Error {
    /// Says which KME this is about, unless it is that of `[kme]`.
    pub(crate) fn at_kme(self, label: &str) -> Self {
        match label {
            DEFAULT_KME => self,
            _ => Self::new(
                self.reason(),
                format!("[{}] {}", section(label), self.detail()),
            ),
        }
    }
}

/// A KME's API, and its addresses in the order of preference.
#[derive(Clone, Debug)]
pub enum Api {
    /// ETSI GS QKD 014.
    V014(Vec<v014::Address>),
    /// ETSI GS QKD 004, with the quality of service to ask for.
    V004(Vec<v004::Address>, v004::Qos),
}

impl Api {
    /// Whether any address needs credentials.
    pub fn uses_tls(&self) -> bool {
        match self {
            Self::V014(_) => true,
            Self::V004(addresses, _) => addresses.iter().any(v004::Address::is_tls),
        }
    }

    /// The addresses, as text.
    pub fn addresses(&self) -> Vec<String> {
        match self {
            Self::V014(addresses) => addresses.iter().map(ToString::to_string).collect(),
            Self::V004(addresses, _) => addresses.iter().map(ToString::to_string).collect(),
        }
    }
}

/// An SAE ID as ETSI 004 wants it: a URI.
pub fn sae_uri(sae_id: &str) -> String {
    use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'.')
        .remove(b'_')
        .remove(b'~');
    match sae_id.contains("://") {
        true => sae_id.to_owned(),
        false => format!("sae://{}", utf8_percent_encode(sae_id, RESERVED)),
    }
}
