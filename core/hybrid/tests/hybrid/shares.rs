use std::collections::HashSet;

use proptest::prelude::*;
use qkdkem_hybrid::{Error, GROUPS, Group, Layout, OsRandom, Side, Status};

use crate::{QKD_KEY, group, seeded};

#[test]
fn names_and_code_points_are_unique() {
    assert_eq!(
        GROUPS
            .iter()
            .map(|group| group.name)
            .collect::<HashSet<_>>()
            .len(),
        GROUPS.len()
    );
    assert_eq!(
        GROUPS
            .iter()
            .map(|group| group.code_point)
            .collect::<HashSet<_>>()
            .len(),
        GROUPS.len()
    );
}

#[test]
fn only_the_feature_brings_in_research_code() {
    for group in GROUPS {
        assert_eq!(
            group.is_built_in(),
            cfg!(feature = "research") || group.status != Status::Research
        );
    }
}

#[test]
fn every_group_agrees_and_has_the_sizes_of_its_row() {
    for group in Group::built_in() {
        let pair = group.generate(&mut OsRandom).unwrap();
        let (mut ciphertext, server) = group.encapsulate(pair.public(), &mut OsRandom).unwrap();
        let server = server.join(&QKD_KEY);
        assert_eq!(
            pair.decapsulate(&ciphertext)
                .unwrap()
                .join(&QKD_KEY)
                .expose(),
            server.expose()
        );
        assert!(server.expose().ends_with(&QKD_KEY));
        assert_eq!(
            [pair.public().len(), ciphertext.len(), server.expose().len()],
            [
                group.base_len(Side::Client),
                group.base_len(Side::Server),
                group.secret_len()
            ]
        );

        ciphertext[100] ^= 1;
        assert_ne!(
            pair.decapsulate(&ciphertext)
                .unwrap()
                .join(&QKD_KEY)
                .expose(),
            server.expose()
        );
    }
}

#[test]
fn another_revision_is_named() {
    let cases = [
        (
            "qkd_frodo640aes",
            Side::Server,
            9752,
            "salted FrodoKEM (liboqs 0.16",
        ),
        (
            "qkd_frodo976shake",
            Side::Server,
            15792,
            "salted FrodoKEM (liboqs 0.16",
        ),
        (
            "qkd_frodo1344aes",
            Side::Server,
            21696,
            "salted FrodoKEM (liboqs 0.16",
        ),
        ("qkd_hqc128", Side::Client, 2249, "HQC of 2023"),
        ("qkd_hqc192", Side::Client, 4522, "HQC of 2023"),
        ("qkd_hqc256", Side::Client, 7245, "HQC of 2023"),
    ];
    for (name, side, len, revision) in cases {
        let message = group(name)
            .split(side, &vec![0; len + 16])
            .unwrap_err()
            .to_string();
        assert!(
            message.contains("another revision") && message.contains(revision),
            "{message}"
        );
    }
}

#[test]
fn a_bad_point_is_refused_at_both_ends() {
    for (name, at, point, expected) in [
        (
            "qkd_x25519mlkem768",
            None,
            vec![0; 32],
            "a low-order X25519 point",
        ),
        (
            "qkd_p256mlkem768",
            Some(0),
            vec![4; 65],
            "an invalid P-256 point",
        ),
        (
            "qkd_p384mlkem1024",
            Some(0),
            vec![4; 97],
            "an invalid P-384 point",
        ),
    ] {
        let spoil = |share: &[u8]| {
            let mut share = share.to_vec();
            let at = at.unwrap_or(share.len() - point.len());
            share[at..][..point.len()].copy_from_slice(&point);
            share
        };
        let pair = group(name).generate(&mut OsRandom).unwrap();
        let (ciphertext, _) = group(name)
            .encapsulate(pair.public(), &mut OsRandom)
            .unwrap();
        let expected = Some(Error::InvalidShare(expected));
        assert_eq!(
            group(name)
                .encapsulate(&spoil(pair.public()), &mut OsRandom)
                .err(),
            expected
        );
        assert_eq!(pair.decapsulate(&spoil(&ciphertext)).err(), expected);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_share_splits_only_at_its_length(row in 0..GROUPS.len(), server: bool, change in -40isize..40) {
        let (group, side) = (&GROUPS[row], if server { Side::Server } else { Side::Client });
        let suffix: &[u8] = if group.layout == Layout::Paper { &[7; 16] } else { b"\x01\x01\x00\x05alice" };
        let mut share = [&vec![0; group.base_len(side)], suffix].concat();
        share.resize(share.len().saturating_add_signed(change), 0xff);
        let split = group.split(side, &share).ok();
        prop_assert_eq!(split.map(|split| (split.base.len(), split.suffix)), (change == 0).then_some((group.base_len(side), suffix)));
    }
}
