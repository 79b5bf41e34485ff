//! A private key in a PKCS#11 token, as the settings name it.
//!
//! The code that talks to tokens is in the `qkdkem` command, so that no library which loads into
//! other programs carries it.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::OnceLock;

use etsi_client::tls::Signer;
use percent_encoding::percent_decode_str;

const SCHEME: &str = "pkcs11:";
const MAX_URI_LEN: usize = 2048;

/// Makes the signer for a key and its PIN, without asking the token anything.
pub type OpenToken = fn(&TokenKey, Option<&str>) -> Result<Box<dyn Signer>, String>;

static OPEN: OnceLock<OpenToken> = OnceLock::new();

/// Lets this process use keys in tokens.
pub fn use_tokens(open: OpenToken) {
    OPEN.get_or_init(|| open);
}

/// A key in a token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenKey {
    /// Which token, and which key in it.
    pub uri: TokenUri,
    /// The token's PKCS#11 library.
    pub module: PathBuf,
    /// The agent's socket, beside which a refused PIN is noted.
    pub socket: PathBuf,
}

impl TokenKey {
    pub(super) fn signer(&self, pin: Option<&str>) -> Result<Box<dyn Signer>, String> {
        let open = OPEN
            .get()
            .ok_or("only `qkdkem agent` can use a key in a token")?;
        open(self, pin)
    }
}

/// What an RFC 7512 URI says of a token and a private key. What it leaves out matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TokenUri {
    /// The token's label.
    pub token: Option<Vec<u8>>,
    /// Its maker.
    pub manufacturer: Option<Vec<u8>>,
    /// Its model.
    pub model: Option<Vec<u8>>,
    /// Its serial number.
    pub serial: Option<Vec<u8>>,
    /// The key's label.
    pub object: Option<Vec<u8>>,
    /// The key's ID.
    pub id: Option<Vec<u8>>,
}

impl TokenUri {
    /// Whether `text` is meant as such a URI, and not as a path.
    pub fn is_meant(text: &str) -> bool {
        let start = text.trim_start().get(..SCHEME.len());
        start.is_some_and(|it| it.eq_ignore_ascii_case(SCHEME))
    }
}

/// An error quotes no value, since that could be a PIN.
impl FromStr for TokenUri {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXAMPLE: &str = "write it like \"pkcs11:token=site;object=sae\"";
        if !Self::is_meant(text) || text.len() > MAX_URI_LEN {
            return Err(format!(
                "this is not a PKCS#11 URI of at most {MAX_URI_LEN} bytes; {EXAMPLE}"
            ));
        }
        let mut uri = Self::default();
        let attributes = text.trim()[SCHEME.len()..].split([';', '?']);
        for attribute in attributes.filter(|it| !it.is_empty()) {
            let Some((name, value)) = attribute.split_once('=') else {
                return Err(format!("a part of this URI has no `=`; {EXAMPLE}"));
            };
            let field = match name.trim() {
                "token" => &mut uri.token,
                "manufacturer" => &mut uri.manufacturer,
                "model" => &mut uri.model,
                "serial" => &mut uri.serial,
                "object" => &mut uri.object,
                "id" => &mut uri.id,
                "type" if value == "private" => continue,
                "type" => return Err("this URI names no private key; write type=private".into()),
                "pin-value" | "pin-source" => {
                    return Err(
                        "the PIN does not go in the URI; put it in a file, and set `password_file`"
                            .into(),
                    );
                }
                "module-path" | "module-name" => {
                    return Err("the module does not go in the URI; set `pkcs11_module`".into());
                }
                name => {
                    let known = "token, manufacturer, model, serial, object, id and type";
                    return Err(format!("a URI cannot have {name:?} here; use only {known}"));
                }
            };
            let is_hex =
                |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
            if !value.split('%').skip(1).all(is_hex) {
                return Err(
                    "a % in this URI lacks its two hex digits; write % itself as %25".into(),
                );
            }
            if field.replace(percent_decode_str(value).collect()).is_some() {
                return Err(format!("this URI has {name:?} twice; remove one"));
            }
        }
        Ok(uri)
    }
}
