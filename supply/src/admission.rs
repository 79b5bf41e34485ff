//! Admission: a signed hello, so that a stranger cannot spend a peer's keys.
//!
//! The signature guards the key supply and nothing else, so a classical one will do.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use pem::{EncodeConfig, LineEnding, Pem};
use qkdkem_hybrid::trailer::{Admission, SIGNATURE_LEN};
use qkdkem_hybrid::{ShareDigest, Trailer};
use zeroize::{Zeroize, Zeroizing};

use crate::recent::Recent;
use crate::settings::{PeerSettings, read_text};
use crate::{Error, Reason};

/// How far a hello's time may be from the server's clock, in seconds.
const MAX_SKEW: u64 = 30;
const PREFIX: &str = "ed25519:";
const PEM_TAG: &str = "PRIVATE KEY";

/// The private key that signs a host's hellos, in PKCS#8.
pub struct SigningKey(Zeroizing<Vec<u8>>);

impl SigningKey {
    /// Makes a new key.
    pub fn generate() -> Result<Self, Error> {
        let document = Ed25519KeyPair::generate().and_then(|pair| pair.to_pkcs8v1());
        let document =
            document.map_err(|_| Error::new(Reason::Internal, "cannot make an Ed25519 key"))?;
        Ok(Self(Zeroizing::new(document.as_ref().to_vec())))
    }

    /// Reads a PEM file. The key itself is checked when it is first used.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let text = read_text(path).map_err(unusable)?;
        // The parser would take what comes before a blank line for headers, and this key has none.
        let blocks = pem::parse_many(Zeroizing::new(text.replace('\n', " ")));
        let key = blocks.into_iter().flatten().find(|it| it.tag() == PEM_TAG);
        key.map(|key| Self(key.into_contents().into()))
            .ok_or_else(|| {
                unusable(format!(
                    "{} holds no unencrypted PEM private key",
                    path.display()
                ))
            })
    }

    /// The key as a PEM file.
    pub fn to_pem(&self) -> Zeroizing<String> {
        let block = Pem::new(PEM_TAG, self.0.as_slice());
        let unix = EncodeConfig::new().set_line_ending(LineEnding::LF);
        let text = pem::encode_config(&block, unix);
        block.into_contents().zeroize();
        text.into()
    }

    /// The half that servers list under this host's `[[peer]]`.
    pub fn public_key(&self) -> Result<PublicKey, Error> {
        let bytes = self.signer()?.0.public_key().as_ref().try_into();
        bytes.map(PublicKey).map_err(unusable)
    }

    pub(crate) fn signer(&self) -> Result<Signer, Error> {
        let pair = Ed25519KeyPair::from_pkcs8_maybe_unchecked(&self.0);
        pair.map(Signer)
            .map_err(|_| unusable("this is not an Ed25519 key"))
    }
}

fn unusable(cause: impl fmt::Display) -> Error {
    Error::new(
        Reason::Settings,
        format!("admission.key: {cause}; make one with `qkdkem admission-key`"),
    )
}

pub(crate) struct Signer(Ed25519KeyPair);

impl Signer {
    /// Encodes `hello` with the time and a signature.
    pub(crate) fn sign(
        &self,
        mut hello: Trailer<'_>,
        digest: &ShareDigest,
        time: u64,
    ) -> Result<Vec<u8>, Error> {
        hello.admission = Some(Admission {
            time,
            signature: [0; SIGNATURE_LEN],
        });
        let mut bytes = crate::suffix::encode(&hello)?;
        bytes.truncate(bytes.len() - SIGNATURE_LEN);
        bytes.extend_from_slice(self.0.sign(&digest.admission_message(&bytes)).as_ref());
        Ok(bytes)
    }
}

/// The public half of an admission key, written `ed25519:` and base64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublicKey([u8; 32]);

impl FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = BASE64_STANDARD
            .decode(text.strip_prefix(PREFIX).unwrap_or(text))
            .ok();
        let key = bytes.and_then(|bytes| bytes.try_into().ok()).map(Self);
        key.ok_or("this is not an admission key; copy the \"ed25519:...\" that `qkdkem admission-key` prints")
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", BASE64_STANDARD.encode(self.0))
    }
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
}

/// Checks a hello that names `peer`, and remembers it in `served`. `suffix` is its encoding.
pub(crate) fn check(
    peer: &PeerSettings,
    admission: Option<Admission>,
    digest: &ShareDigest,
    suffix: &[u8],
    served: &Recent,
    now: u64,
) -> Result<(), Error> {
    let refuse = |why: &str| {
        Err(Error::new(
            Reason::Admission,
            format!("a hello as {:?} {why}", peer.sae_id),
        ))
    };
    let Some(Admission { time, signature }) = admission else {
        return refuse(
            "is not signed; it needs a triple hybrid such as qkd_x25519mlkem768, and an [admission] key",
        );
    };
    if time.abs_diff(now) > MAX_SKEW {
        let skew = time.abs_diff(now);
        return refuse(&format!(
            "is {skew} s from this host's clock, and the limit is {MAX_SKEW}; set both clocks"
        ));
    }
    let message = digest.admission_message(&suffix[..suffix.len() - SIGNATURE_LEN]);
    let signed_by = |key: &PublicKey| {
        UnparsedPublicKey::new(&ED25519, key.0)
            .verify(&message, &signature)
            .is_ok()
    };
    if !peer.admission.iter().any(signed_by) {
        return refuse(
            "is not signed by a listed key; if it is the peer's, add its new key to `admission`",
        );
    }
    match served.insert_timed(time, &digest.0) {
        true => Ok(()),
        false => refuse("was served before; someone is replaying it, which costs no key"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PlainHost;

    #[test]
    fn a_key_file_loads_however_it_was_saved() {
        let key = SigningKey::generate().unwrap();
        let (pem, file) = (key.to_pem(), tempfile::NamedTempFile::new().unwrap());
        assert_eq!(pem.lines().map(str::len).collect::<Vec<_>>(), [27, 64, 25]);
        for line_end in ["\n", "\r\n", "\r", "\n\n", "\n  ", " "] {
            let text = format!("\u{feff}A note\n{}", *pem).replace('\n', line_end);
            std::fs::write(&file, text).unwrap();
            let loaded = SigningKey::load(file.path()).unwrap();
            assert_eq!(loaded.public_key().unwrap(), key.public_key().unwrap());
        }
    }

    #[test]
    fn admits_a_fresh_signed_hello_once() {
        let [old, new, stranger] = [(); 3].map(|()| SigningKey::generate().unwrap());
        let admission =
            [&old, &new].map(|key| key.public_key().unwrap().to_string().parse().unwrap());
        let peer = PeerSettings {
            sae_id: "bob".into(),
            admission: admission.into(),
        };
        let served = Recent::new(&PlainHost).unwrap();
        let sign = |key: &SigningKey, share, time| {
            let hello = Trailer {
                sender: "bob",
                ..Trailer::default()
            };
            key.signer()
                .unwrap()
                .sign(hello, &ShareDigest([share; 32]), time)
                .unwrap()
        };
        let verdict = |bytes: &[u8], share| {
            let admission = Trailer::decode(bytes).unwrap().admission;
            let verdict = check(
                &peer,
                admission,
                &ShareDigest([share; 32]),
                bytes,
                &served,
                1000,
            );
            verdict.map_or_else(|error| error.detail().to_owned(), |()| "admitted".into())
        };

        assert_eq!(verdict(&sign(&old, 1, 970), 1), "admitted");
        assert_eq!(verdict(&sign(&new, 2, 1030), 2), "admitted");
        assert!(verdict(&sign(&old, 1, 970), 1).contains("served before"));
        assert!(verdict(&sign(&old, 3, 969), 3).contains("31 s from"));
        assert!(verdict(&sign(&old, 3, 1031), 3).contains("31 s from"));
        assert!(verdict(&sign(&stranger, 3, 1000), 3).contains("not signed by"));
        assert!(verdict(&sign(&old, 4, 1000), 3).contains("not signed by"));
        let mut renamed = sign(&old, 3, 1000);
        renamed[4] = b'r';
        assert!(verdict(&renamed, 3).contains("not signed by"));
        assert!(verdict(b"\x01\x01\x00\x03bob", 3).contains("is not signed;"));
    }
}
