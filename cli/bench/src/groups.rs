//! The groups that suites compare.

use anyhow::{Context, Result};
use qkdkem_hybrid::Group;

/// The group that we recommend.
pub(crate) const TRIPLE: &str = "qkd_x25519mlkem768";
/// The paper's group of the same strength.
pub(crate) const PAPERS: &str = "qkd_mlkem768";
pub(crate) const CLASSICAL: &str = "X25519";
pub(crate) const HYBRID: &str = "X25519MLKEM768";

const STANDARD: [(&str, u16); 5] = [
    (CLASSICAL, 0x001d),
    (HYBRID, 0x11ec),
    ("MLKEM512", 0x0200),
    ("MLKEM768", 0x0201),
    ("MLKEM1024", 0x0202),
];

/// Whether the OpenSSL that this process runs on has ML-KEM, which came in 3.5.
pub(crate) fn openssl_has_mlkem() -> bool {
    openssl::version::number() >= 0x3050_0000
}

/// What [`TRIPLE`] is held against.
pub(crate) fn baseline() -> &'static str {
    if openssl_has_mlkem() {
        HYBRID
    } else {
        CLASSICAL
    }
}

/// [`CLASSICAL`], the [`baseline`] if that is another, and [`TRIPLE`].
pub(crate) fn ladder() -> Vec<&'static str> {
    let mut groups = vec![CLASSICAL, baseline(), TRIPLE];
    groups.dedup();
    groups
}

/// Each triple hybrid, with OpenSSL's own group of the same KEMs or, before 3.5, of the same curve.
pub(crate) fn hybrids() -> [(&'static str, &'static str); 3] {
    [
        (TRIPLE, HYBRID, CLASSICAL),
        ("qkd_p256mlkem768", "SecP256r1MLKEM768", "secp256r1"),
        ("qkd_p384mlkem1024", "SecP384r1MLKEM1024", "secp384r1"),
    ]
    .map(|(ours, new, old)| (ours, if openssl_has_mlkem() { new } else { old }))
}

/// OpenSSL's own group of the same KEM without QKD, if it has one.
pub(crate) fn without_qkd(group: &Group) -> Option<&'static str> {
    let name = group.name.strip_prefix("qkd_")?;
    let mut standard = STANDARD.iter().map(|(name, _)| *name);
    standard.find(|it| it.eq_ignore_ascii_case(name) && openssl_has_mlkem())
}

pub(crate) fn code_point(name: &str) -> Result<u16> {
    let standard = STANDARD.iter().find(|(known, _)| *known == name);
    standard
        .map(|(_, code_point)| *code_point)
        .or_else(|| Some(Group::named(name)?.code_point))
        .with_context(|| format!("there is no group {name}"))
}
