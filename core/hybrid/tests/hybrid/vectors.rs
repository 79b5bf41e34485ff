//! The vectors in `docs/test-vectors.txt`, which freeze what is on the wire.

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::Ed25519KeyPair;
use qkdkem_hybrid::expansion::{Agreement, Claim, Grant, Limits, Mark, derive, secret_info};
use qkdkem_hybrid::trailer::{Admission, Offer, Position};
use qkdkem_hybrid::{Group, ShareDigest, Trailer};

use crate::{QKD_KEY, group};

const KEY_ID: &str = "00112233-4455-4677-8899-aabbccddeeff";
const STORE: [u8; 8] = [1, 2, 3, 4, 5, 6, 7, 8];

#[track_caller]
fn assert_vector(name: &str, actual: &[u8]) {
    let mut lines = include_str!("../../../../docs/test-vectors.txt").lines();
    let expected = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(" = "));
    assert_eq!(Some(hex::encode(actual).as_str()), expected, "{name}");
}

fn counting_from(first: u8) -> Vec<u8> {
    (first..=u8::MAX).collect()
}

/// liboqs takes no randomness from us, so the provider's known-answer tests freeze its groups.
#[test]
fn bases_and_secrets() {
    for group in
        Group::built_in().filter(|group| group.name.contains("mlkem") || group.name.contains("hqc"))
    {
        let pair = group.generate(&mut &counting_from(0)[..]).unwrap();
        let (server_base, secret) = group
            .encapsulate(pair.public(), &mut &counting_from(128)[..])
            .unwrap();
        assert_vector(
            &format!("{} client base, SHA-256", group.name),
            digest(&SHA256, pair.public()).as_ref(),
        );
        assert_vector(
            &format!("{} server base, SHA-256", group.name),
            digest(&SHA256, &server_base).as_ref(),
        );
        assert_vector(
            &format!("{} secret", group.name),
            secret.join(&QKD_KEY).expose(),
        );
    }
}

#[test]
fn trailers() {
    let digest = ShareDigest::new(group("qkd_x25519mlkem768"), &[0xcc; 1216]);
    assert_vector("share digest", &digest.0);
    let alice = Trailer {
        sender: "alice",
        ..Trailer::default()
    };
    let offer = Offer {
        store: STORE,
        want: 2,
        mac: digest.offer_mac(&QKD_KEY),
        key_id: KEY_ID,
    };
    let reply = Trailer {
        sender: "bob",
        key_id: Some(KEY_ID),
        key_tag: Some(digest.key_tag(&QKD_KEY)),
        store: Some(STORE),
        announced: vec!["k-1", "k-2"],
        ..Trailer::default()
    };
    for (name, trailer) in [
        ("hello, server flow", alice.clone()),
        (
            "hello, client flow",
            Trailer {
                recipient: Some("bob"),
                key_id: Some(KEY_ID),
                ..alice.clone()
            },
        ),
        (
            "hello, lookahead",
            Trailer {
                want: true,
                offers: vec![offer],
                ..alice.clone()
            },
        ),
        ("reply", reply),
    ] {
        assert_vector(name, &trailer.encode().unwrap());
    }

    let admission = Some(Admission {
        time: 1_800_000_000,
        signature: [0; 64],
    });
    let unsigned = Trailer { admission, ..alice }.encode().unwrap();
    let signed_part = &unsigned[..unsigned.len() - 64];
    let signature = Ed25519KeyPair::from_seed_unchecked(&[0xad; 32])
        .unwrap()
        .sign(&digest.admission_message(signed_part));
    assert_vector(
        "hello, admission",
        &[signed_part, signature.as_ref()].concat(),
    );
}

#[test]
fn lost_keys_kept_streams_and_expansion() {
    let digest = ShareDigest::new(group("qkd_x25519mlkem768"), &[0xcc; 1216]);
    let hello = |name, fill: &dyn Fn(&mut Trailer<'_>)| {
        let mut alice = Trailer {
            sender: "alice",
            ..Trailer::default()
        };
        fill(&mut alice);
        let bytes = alice.encode().unwrap();
        assert_vector(name, &bytes);
        assert_eq!(Trailer::decode(&bytes), Ok(alice));
    };
    hello("hello, lost key", &|it| {
        (it.missing, it.loss_proofs) = (vec!["k-1"], vec![digest.loss_proof(&QKD_KEY)])
    });
    let stream = digest.spare_stream("bob");
    assert_vector("spare stream", &stream);
    hello("hello, kept stream", &|it| {
        it.streams = Some(vec![Position { stream, index: 5 }])
    });

    let limits = Limits {
        max_age: Duration::from_secs(120),
        renew_after: Duration::from_secs(1),
        max_handshakes: 1_000_000,
    };
    let session = [0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x17, 0x18];
    let secret = derive(&QKD_KEY, &secret_info(&session));
    assert_vector("session secret", &*secret);
    hello("hello, expansion", &|it| {
        let mut claim = Claim {
            session,
            ready: Mark::of("k-1"),
            failed: Mark::default(),
            mac: [0; 16],
        };
        let agreement = it.agreement.insert(Agreement {
            name: STORE,
            number: 9,
            limits,
            exempt: vec![Mark::of("carol")],
        });
        claim.mac = digest.claim_mac(&*secret, &claim, agreement);
        it.claims.push(claim);
    });

    let grant = Grant {
        session,
        limits,
        age: Duration::from_millis(250),
        number: 7,
        nonce: [0x4e; 16],
    };
    let input = derive(&QKD_KEY, &grant.input_info("alice", "bob", KEY_ID, &digest));
    assert_vector("expansion input", &*input);
    let reply = Trailer {
        sender: "bob",
        key_id: Some(KEY_ID),
        key_tag: Some(digest.key_tag(&*input)),
        grant: Some(grant),
        ..Trailer::default()
    };
    let bytes = reply.encode().unwrap();
    assert_vector("reply, expansion", &bytes);
    assert_eq!(Trailer::decode(&bytes), Ok(reply));
}
