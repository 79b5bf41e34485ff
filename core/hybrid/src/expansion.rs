//! Expansion: one QKD key for several handshakes. `docs/protocol.md` specifies it.

use std::time::Duration;

use aws_lc_rs::{digest, hkdf};
use zeroize::Zeroizing;

use crate::QKD_KEY_LEN;
use crate::reader::Reader;

/// The most peers that a hello can exempt.
pub const MAX_EXEMPT: usize = 256;
/// The most claims in a hello.
pub const MAX_CLAIMS: usize = 64;
/// The length of a claim's MAC.
pub const CLAIM_MAC_LEN: usize = 16;

/// A server's random name for the run of keys that it shares with one client.
pub type SessionId = [u8; 8];

/// How far one key may be stretched. On the wire, times are whole milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How long a key serves, from its first use.
    pub max_age: Duration,
    /// How soon the next key takes over, if there is one.
    pub renew_after: Duration,
    /// How many handshakes a key serves.
    pub max_handshakes: u32,
}

/// A short hash that stands for a key ID or an SAE ID. The default stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark(pub [u8; 4]);

/// A client's consent to expansion.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Agreement {
    /// A random name, by which hellos without a claim share a session.
    pub name: [u8; 8],
    /// Counts the client's hellos, so that a claim cannot be replayed.
    pub number: u64,
    /// The client's limits.
    pub limits: Limits,
    /// The servers to which it does not consent.
    pub exempt: Vec<Mark>,
}

/// A client's proof that a session is its own, and what it says of that session's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The session.
    pub session: SessionId,
    /// The announced key that it holds.
    pub ready: Mark,
    /// The last key that it could not get or use.
    pub failed: Mark,
    /// The [MAC](crate::ShareDigest::claim_mac) under the session's secret.
    pub mac: [u8; CLAIM_MAC_LEN],
}

/// A server's statement that this handshake's QKD input is derived from a shared key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// The session that the key belongs to.
    pub session: SessionId,
    /// The lower of the two ends' limits.
    pub limits: Limits,
    /// The time since the key's first use.
    pub age: Duration,
    /// Which use of the key this is, counted from 1.
    pub number: u32,
    /// Random bytes, which differ even if a hello is replayed.
    pub nonce: [u8; 16],
}

/// Derives a value from a QKD key, with the info of [`Grant::input_info`] or [`secret_info`].
pub fn derive(qkd_key: &[u8], info: &[u8]) -> Zeroizing<[u8; QKD_KEY_LEN]> {
    let mut derived = Zeroizing::new([0; QKD_KEY_LEN]);
    hkdf::Salt::new(hkdf::HKDF_SHA256, b"qkdkem v1 expansion")
        .extract(qkd_key)
        .expand(&[info], hkdf::HKDF_SHA256)
        .and_then(|output| output.fill(&mut *derived))
        .expect("HKDF can give one hash's length");
    derived
}

/// The info by which a session's secret is derived from its first key.
pub fn secret_info(session: &SessionId) -> Vec<u8> {
    [&b"session"[..], session].concat()
}

impl Limits {
    /// The lower of each.
    pub fn min(self, other: Self) -> Self {
        Self {
            max_age: self.max_age.min(other.max_age),
            renew_after: self.renew_after.min(other.renew_after),
            max_handshakes: self.max_handshakes.min(other.max_handshakes),
        }
    }

    fn encode(&self) -> Vec<u8> {
        let count = self.max_handshakes.to_be_bytes();
        [millis(self.max_age), millis(self.renew_after), count].concat()
    }

    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let mut positive = || reader.number().filter(|number| *number > 0);
        Some(Self {
            max_age: Duration::from_millis(positive()?.into()),
            renew_after: Duration::from_millis(positive()?.into()),
            max_handshakes: positive()?,
        })
    }
}

impl Mark {
    /// The mark of an ID.
    pub fn of(id: &str) -> Self {
        let hash = digest::digest(&digest::SHA256, id.as_bytes());
        Self(std::array::from_fn(|i| hash.as_ref()[i]))
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Option<Self> {
        reader.array().map(Self)
    }
}

impl Agreement {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = [
            &self.name[..],
            &self.number.to_be_bytes(),
            &self.limits.encode(),
        ]
        .concat();
        out.extend(self.exempt.iter().flat_map(|mark| mark.0));
        out
    }

    pub(crate) fn read(mut reader: Reader<'_>) -> Option<Self> {
        Some(Self {
            name: reader.array()?,
            number: reader.array().map(u64::from_be_bytes)?,
            limits: Limits::read(&mut reader)?,
            exempt: reader.any(MAX_EXEMPT, Mark::read)?,
        })
    }
}

impl Claim {
    /// What the MAC covers beside the share: this claim, and the number and limits of its hello.
    pub(crate) fn label(&self, hello: &Agreement) -> Vec<u8> {
        let label = b"qkdkem v1 claim";
        [
            &label[..],
            &hello.number.to_be_bytes(),
            &hello.limits.encode(),
            &self.session,
            &self.ready.0,
            &self.failed.0,
        ]
        .concat()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        [&self.session[..], &self.ready.0, &self.failed.0, &self.mac].concat()
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Option<Self> {
        Some(Self {
            session: reader.array()?,
            ready: Mark::read(reader)?,
            failed: Mark::read(reader)?,
            mac: reader.array()?,
        })
    }
}

impl Grant {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (age, number) = (millis(self.age), self.number.to_be_bytes());
        [
            &self.session[..],
            &self.limits.encode(),
            &age,
            &number,
            &self.nonce,
        ]
        .concat()
    }

    pub(crate) fn read(mut reader: Reader<'_>) -> Option<Self> {
        let grant = Self {
            session: reader.array()?,
            limits: Limits::read(&mut reader)?,
            age: Duration::from_millis(reader.number()?.into()),
            number: reader.number().filter(|number| *number > 0)?,
            nonce: reader.array()?,
        };
        reader.0.is_empty().then_some(grant)
    }
}

fn millis(time: Duration) -> [u8; 4] {
    u32::try_from(time.as_millis())
        .unwrap_or(u32::MAX)
        .to_be_bytes()
}
