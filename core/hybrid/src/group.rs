//! The table of groups.

use std::fmt;

use crate::Layout::{self, Paper, Trailer};
use crate::kem::Kem;
use crate::kem::ecdh::{P256, P384};
use crate::kem::hqc::{HQC_128, HQC_192, HQC_256};
use crate::kem::liboqs::{
    BIKE_L1, BIKE_L3, BIKE_L5, FRODO_640_AES, FRODO_640_SHAKE, FRODO_976_AES, FRODO_976_SHAKE,
    FRODO_1344_AES, FRODO_1344_SHAKE,
};
use crate::kem::mlkem::{ML_KEM_512, ML_KEM_768, ML_KEM_1024};
use crate::kem::x25519::X25519;
use crate::{QKD_KEY_LEN, Side};
use Status::{Production, Recommended, Research};

/// Every group, whether or not it is [built in](Group::is_built_in).
#[rustfmt::skip]
pub static GROUPS: &[Group] = &[
    row("qkd_x25519mlkem768", 0xfed0, 192, Trailer, Recommended, &[ML_KEM_768, X25519]),
    row("qkd_p256mlkem768",   0xfed1, 192, Trailer, Production,  &[P256, ML_KEM_768]),
    row("qkd_p384mlkem1024",  0xfed2, 256, Trailer, Production,  &[P384, ML_KEM_1024]),
    row("qkd_mlkem512",       0x304a, 128, Paper,   Production,  &[ML_KEM_512]),
    row("qkd_mlkem768",       0x3768, 192, Paper,   Production,  &[ML_KEM_768]),
    row("qkd_mlkem1024",      0x3024, 256, Paper,   Production,  &[ML_KEM_1024]),
    row("qkd_frodo640aes",    0x3000, 128, Paper,   Research,    &[FRODO_640_AES]),
    row("qkd_frodo640shake",  0x3001, 128, Paper,   Research,    &[FRODO_640_SHAKE]),
    row("qkd_frodo976aes",    0x3002, 192, Paper,   Research,    &[FRODO_976_AES]),
    row("qkd_frodo976shake",  0x3003, 192, Paper,   Research,    &[FRODO_976_SHAKE]),
    row("qkd_frodo1344aes",   0x3004, 256, Paper,   Research,    &[FRODO_1344_AES]),
    row("qkd_frodo1344shake", 0x3005, 256, Paper,   Research,    &[FRODO_1344_SHAKE]),
    row("qkd_bikel1",         0x3041, 128, Paper,   Research,    &[BIKE_L1]),
    row("qkd_bikel3",         0x3042, 192, Paper,   Research,    &[BIKE_L3]),
    row("qkd_bikel5",         0x3043, 256, Paper,   Research,    &[BIKE_L5]),
    row("qkd_hqc128",         0x3044, 128, Paper,   Research,    &[HQC_128]),
    row("qkd_hqc192",         0x3045, 192, Paper,   Research,    &[HQC_192]),
    row("qkd_hqc256",         0x3046, 256, Paper,   Research,    &[HQC_256]),
];

/// A QKD key with no KEM, for a protocol that chains it to other key exchanges, as IKEv2 can. A
/// share is the key's ID, and the secret is the key. It is not in [`GROUPS`], so TLS never has it.
pub static KEY_ONLY: Group = row("qkd", 0xffff, 0, Paper, Production, &[]);

const fn row(
    name: &'static str,
    code_point: u16,
    security_bits: u16,
    layout: Layout,
    status: Status,
    parts: &'static [Kem],
) -> Group {
    Group {
        name,
        code_point,
        security_bits,
        layout,
        status,
        parts,
    }
}

/// A TLS 1.3 key exchange group.
pub struct Group {
    /// The name in `Groups` lines and EVP calls.
    pub name: &'static str,
    /// The `NamedGroup` value on the wire.
    pub code_point: u16,
    /// The strength of the post-quantum part.
    pub security_bits: u16,
    /// How shares name the QKD key.
    pub layout: Layout,
    /// What the group is fit for.
    pub status: Status,
    /// The KEMs, in the order of their shares and secrets.
    pub(crate) parts: &'static [Kem],
}

impl Group {
    /// Finds a group by name, in any letter case.
    pub fn named(name: &str) -> Option<&'static Self> {
        GROUPS
            .iter()
            .find(|group| group.name.eq_ignore_ascii_case(name))
    }

    /// Finds a group by its code point.
    pub fn with_code_point(code_point: u16) -> Option<&'static Self> {
        GROUPS.iter().find(|group| group.code_point == code_point)
    }

    /// The groups that this build can run.
    pub fn built_in() -> impl Iterator<Item = &'static Self> {
        GROUPS.iter().filter(|group| group.is_built_in())
    }

    /// Whether this build has the code for the group.
    pub fn is_built_in(&self) -> bool {
        self.parts.iter().all(|kem| kem.algorithm.is_some())
    }

    /// The names of the KEMs that the QKD key is joined with.
    pub fn part_names(&self) -> impl Iterator<Item = &'static str> {
        self.parts.iter().map(|kem| kem.name)
    }

    /// The length of `side`'s share without its suffix.
    pub fn base_len(&self, side: Side) -> usize {
        self.parts.iter().map(|kem| kem.share_len(side)).sum()
    }

    /// The greatest length of `side`'s share.
    pub fn max_share_len(&self, side: Side) -> usize {
        self.base_len(side) + self.layout.suffix_len().end()
    }

    /// The length of the shared secret, QKD key included.
    pub fn secret_len(&self) -> usize {
        self.parts.iter().map(|kem| kem.secret_len).sum::<usize>() + QKD_KEY_LEN
    }
}

impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        self.code_point == other.code_point
    }
}

impl Eq for Group {}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// What a group is fit for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The one to use unless there is a reason not to.
    Recommended,
    /// Built on standardised algorithms.
    Production,
    /// For measurements. Needs the Cargo feature `research`.
    Research,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Recommended => "recommended",
            Production => "production",
            Research => "research",
        })
    }
}
