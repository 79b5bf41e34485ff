use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use qkdkem_hybrid::Trailer;
use qkdkem_hybrid::trailer::TrailerError::*;
use qkdkem_hybrid::trailer::{Admission, Offer};

use crate::seeded;

fn field(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind][..], &(value.len() as u16).to_be_bytes(), value].concat()
}

fn from_alice(rest: &[Vec<u8>]) -> Vec<u8> {
    [vec![1], field(1, b"alice"), rest.concat()].concat()
}

#[test]
fn each_mistake_has_its_own_refusal() {
    let offer = [&[0; 25][..], b"\x01k"].concat();
    let cases = [
        (vec![], Truncated),
        (vec![1, 1, 0], Truncated),
        (vec![1, 1, 0, 5, b'a'], Truncated),
        (vec![2, 1, 0, 1, b'a'], Version(2)),
        (vec![1], Missing("sender")),
        (from_alice(&[field(200, &[0; 8181])]), Oversized(8193)),
        (from_alice(&[field(1, b"bob")]), Duplicate(1)),
        (
            from_alice(&[field(200, b""), field(200, b"")]),
            Duplicate(200),
        ),
        (from_alice(&[field(3, b"")]), Malformed("key ID")),
        (from_alice(&[field(3, &[b'k'; 256])]), Malformed("key ID")),
        (from_alice(&[field(2, b"\xff")]), Malformed("recipient")),
        (from_alice(&[field(4, &[0; 9])]), Malformed("key tag")),
        (from_alice(&[field(5, &[1])]), Malformed("want")),
        (
            from_alice(&[field(6, &offer.repeat(9))]),
            Malformed("offers"),
        ),
        (from_alice(&[field(6, &offer[..26])]), Malformed("offers")),
        (from_alice(&[field(7, &[0; 7])]), Malformed("store")),
        (
            from_alice(&[field(8, &b"\x01k".repeat(129))]),
            Malformed("announced"),
        ),
        (from_alice(&[field(9, &[0; 71])]), Malformed("admission")),
        (
            from_alice(&[field(10, &b"\x01k".repeat(9))]),
            Malformed("missing"),
        ),
        (from_alice(&[field(11, &[0; 17])]), Malformed("loss proofs")),
        (
            from_alice(&[field(12, &[0; 17 * 20])]),
            Malformed("streams"),
        ),
        (from_alice(&[field(13, &[0; 28])]), Malformed("agreement")),
        (
            from_alice(&[field(13, &[1; 28 + 257 * 4])]),
            Malformed("agreement"),
        ),
        (from_alice(&[field(14, &[0; 65 * 32])]), Malformed("claims")),
        (from_alice(&[field(15, &[1; 45])]), Malformed("grant")),
        (
            from_alice(&[field(9, &[0; 72]), field(200, b"")]),
            AfterAdmission,
        ),
    ];
    for (bytes, expected) in cases {
        assert_eq!(Trailer::decode(&bytes), Err(expected));
    }
}

#[test]
fn the_limits_themselves_are_allowed_and_unknown_fields_are_skipped() {
    let offer = [&[0; 25][..], b"\x01k"].concat();
    let bytes = from_alice(&[
        field(3, &[b'k'; 255]),
        field(6, &offer.repeat(8)),
        field(8, &b"\x01k".repeat(128)),
    ]);
    let trailer = Trailer::decode(&bytes).unwrap();
    assert_eq!(
        (
            trailer.key_id.unwrap().len(),
            trailer.offers.len(),
            trailer.announced.len()
        ),
        (255, 8, 128)
    );

    let padded = from_alice(&[field(200, &[0; 8180])]);
    assert_eq!(
        Trailer::decode(&padded),
        Ok(Trailer {
            sender: "alice",
            ..Trailer::default()
        })
    );
}

fn id() -> impl Strategy<Value = String> {
    vec(any::<char>(), 1..20).prop_map(String::from_iter)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn what_is_encoded_decodes_the_same(
        (sender, recipient, key_id) in (id(), option::of(id()), option::of(id())),
        (key_tag, want, store, time) in any::<(Option<[u8; 8]>, bool, Option<[u8; 8]>, Option<u64>)>(),
        offers in vec((any::<([u8; 8], u8, [u8; 16])>(), id()), 0..=8),
        announced in vec(id(), 0..5),
    ) {
        let trailer = Trailer {
            sender: &sender,
            recipient: recipient.as_deref(),
            key_id: key_id.as_deref(),
            key_tag,
            want,
            offers: offers.iter().map(|&((store, want, mac), ref key_id)| Offer { store, want, mac, key_id }).collect(),
            store,
            announced: announced.iter().map(String::as_str).collect(),
            admission: time.map(|time| Admission { time, signature: [9; 64] }),
            ..Trailer::default()
        };
        let bytes = trailer.encode().unwrap();
        prop_assert_eq!(Trailer::decode(&bytes), Ok(trailer));
        prop_assert_eq!(Trailer::decode(&bytes[..bytes.len() - 1]), Err(Truncated));
    }

    #[test]
    fn what_is_accepted_can_be_encoded_again(fields in vec((0u8..19, vec(0u8..4, 0..80)), 0..4)) {
        let bytes = from_alice(&fields.iter().map(|(kind, value)| field(*kind, value)).collect::<Vec<_>>());
        if let Ok(trailer) = Trailer::decode(&bytes) {
            let again = trailer.encode().unwrap();
            prop_assert!(again.len() <= bytes.len());
            prop_assert_eq!(Trailer::decode(&again), Ok(trailer));
        }
    }
}
