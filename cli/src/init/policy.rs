//! The two policies, as lists of groups.

use std::iter;
use std::str::FromStr;

use qkdkem_hybrid::Group;

/// The group that the recipes name.
pub(super) const RECIPE_GROUP: &str = "qkd_x25519mlkem768";

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Policy {
    /// It is refused
    #[default]
    Require,
    /// It gets X25519MLKEM768 or X25519
    Prefer,
}

/// An OpenSSL version, major and minor.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Release(pub(super) u8, pub(super) u8);

impl Release {
    /// The first with ML-KEM, and with a way to rank groups above the client's key shares.
    pub(super) const RANKS_GROUPS: Self = Self(3, 5);

    pub(super) fn linked() -> Self {
        let number = openssl::version::number();
        Self((number >> 28 & 0xf) as u8, (number >> 20 & 0xff) as u8)
    }
}

impl FromStr for Release {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut numbers = text.trim().split('.').map(str::parse);
        match (numbers.next(), numbers.next().unwrap_or(Ok(0))) {
            (Some(Ok(major @ 3..)), Ok(minor)) => Ok(Self(major, minor)),
            _ => Err("write a version from 3.0 on, like 3.5"),
        }
    }
}

pub(super) struct Choice {
    pub(super) policy: Policy,
    /// Whether the process can have no TLS without QKD.
    pub(super) is_locked: bool,
    pub(super) group: &'static Group,
    pub(super) release: Release,
}

impl Choice {
    /// The list for `Groups`, `ssl_ecdh_curve` and their like.
    pub(super) fn groups(&self) -> String {
        let name = self.group.name;
        match self.policy {
            Policy::Require => name.to_owned(),
            Policy::Prefer if self.release < Release::RANKS_GROUPS => format!("{name}:X25519"),
            Policy::Prefer => format!("{name}/X25519MLKEM768:X25519"),
        }
    }

    /// The same list as a hello has it.
    pub(super) fn code_points(&self) -> impl Iterator<Item = u16> {
        const X25519: u16 = 0x001d;
        const X25519_MLKEM768: u16 = 0x11ec;
        let others: &[u16] = match self.policy {
            Policy::Require => &[],
            Policy::Prefer if self.release < Release::RANKS_GROUPS => &[X25519],
            Policy::Prefer => &[X25519_MLKEM768, X25519],
        };
        iter::once(self.group.code_point).chain(others.iter().copied())
    }
}
