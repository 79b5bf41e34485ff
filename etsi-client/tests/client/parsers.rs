//! Seeded properties of every parser: no panic, tidy messages, and what was written is read back.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use etsi_client::tls::{Identity, Pin, Trust};
use etsi_client::v014::parse::Call;
use etsi_client::{Error, v004, v014};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::assert_well_worded;
use crate::mock::container;
use crate::pki::Pki;

fn config() -> Config {
    Config {
        cases: 512,
        rng_seed: RngSeed::Fixed(14_004),
        failure_persistence: None,
        ..Config::default()
    }
}

fn tidy<T>(result: Result<T, Error>) -> Option<T> {
    result.inspect_err(assert_well_worded).ok()
}

/// One of `samples` with a few bytes changed, and perhaps cut short.
fn damaged(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    (
        select(samples),
        vec(any::<(Index, u8)>(), 0..4),
        any::<Option<Index>>(),
    )
        .prop_map(|(mut bytes, changes, cut)| {
            for (at, byte) in changes {
                *at.get_mut(&mut bytes) = byte;
            }
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
            bytes
        })
}

fn json_samples() -> Vec<Vec<u8>> {
    vec![
        container(&["a", "b"], 32).into(),
        br#"{"keys": [{"key_ID": "a", "key": "\u002B\/\u00e9\n\\"}]}"#.into(),
        br#"{"key_size": 256, "stored_key_count": "3", "status_extension": {"a": [1]}}"#.into(),
        br#"{"message": "Key \n not found", "details": [{"key_ID": "a"}]}"#.into(),
        b"<html><title>400</title></html>".into(),
    ]
}

fn frame_samples() -> Vec<Vec<u8>> {
    vec![
        vec![0; 304],
        vec![0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 2, 9, 9, 0, 0, 0, 1, 7],
        vec![0, 0, 0, 8, 0, 0, 4, 0],
    ]
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn any_key_is_read_back(id in "\\PC{1,40}", key in vec(1..=255_u8, 1..100)) {
        let body = serde_json::json!({"keys": [{"key_ID": id, "key": STANDARD.encode(&key)}]});
        let read = v014::parse::key_container(body.to_string().as_bytes()).unwrap();
        prop_assert_eq!(read.keys[0].key.id.as_str(), id);
        prop_assert_eq!(read.keys[0].key.bytes.expose(), key);
    }

    #[test]
    fn damaged_json(body in damaged(json_samples()), code in 300..600_u16) {
        tidy(v014::parse::status(&body));
        for delivered in tidy(v014::parse::key_container(&body)).into_iter().flat_map(|c| c.keys) {
            prop_assert!(delivered.key.bytes.expose().iter().any(|&byte| byte != 0));
        }
        for call in [Call::Status, Call::Draw, Call::Collect] {
            assert_well_worded(&v014::parse::refusal(call, code, false, &body));
        }
    }

    #[test]
    fn damaged_frames(payload in damaged(frame_samples()), kind in 2..6_u8, len: u32) {
        tidy(v004::parse::open_reply(&payload));
        tidy(v004::parse::close_reply(&payload));
        if let Some(v004::GetKeyReply::Key(chunk)) = tidy(v004::parse::get_key_reply(&payload)) {
            prop_assert_eq!(16 + chunk.key.expose().len() + chunk.metadata.len(), payload.len());
        }
        let len = len >> (len % 32);
        let [a, b, c, d] = len.to_be_bytes();
        let fits = kind == 5 && len as usize <= v004::MAX_FRAME_LEN;
        let read = tidy(v004::parse::header([1, 0, 1, kind, a, b, c, d], 5));
        prop_assert_eq!(read, fits.then_some(len as usize));
    }

    #[test]
    fn an_address_reads_back_as_it_displays(
        text in "(https://|tls://)?(kme|KME\\.x|\\[::1\\]|1\\.2\\.3\\.4|.{0,3})(:[0-9]{0,5})?(/api|/v1|/keys|/|.){0,6}"
    ) {
        if let Some(address) = tidy(text.parse::<v014::Address>()) {
            prop_assert_eq!(address.to_string().parse::<v014::Address>().unwrap(), address);
        }
        if let Some(address) = tidy(text.parse::<v004::Address>()) {
            prop_assert_eq!(address.to_string().parse::<v004::Address>().unwrap(), address);
        }
        tidy(text.parse::<Pin>());
    }
}

#[test]
fn damaged_credential_files() {
    let pki = Pki::new();
    pki.openssl("x509 -in sae.pem -outform DER -out cert.der");
    pki.openssl("ec -in sae.key -outform DER -out key.der");
    pki.openssl("ec -in sae.key -aes128 -passout pass:word -out old.key");
    pki.openssl("pkcs12 -export -in sae.pem -inkey sae.key -passout pass:word -iter 1 -out p12");
    pki.crl("crl", "ca", &["kme"]);
    pki.openssl("crl -in crl -outform DER -out crl.der");
    let trust = pki.credentials().trust;
    let samples = [
        "crl.der",
        "sae.pem sae.key",
        "cert.der key.der",
        "sae.pem old.key",
        "p12",
    ];
    let files = damaged(samples.map(|names| pki.read(names)).into());
    let outcome = TestRunner::new(config()).run(&files, |file| {
        tidy(Identity::from_bytes(&file, None, Some("word")));
        tidy(Trust::new(Some(&file), None, Vec::new()));
        tidy(trust.clone().with_crl(&file));
        Ok(())
    });
    outcome.unwrap();
}
