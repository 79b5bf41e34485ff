//! No piece of a key that a KME quotes reaches an error, and the rest of its words do.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE, URL_SAFE_NO_PAD};
use etsi_client::v014::parse::{Call, key_container, refusal};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode, utf8_percent_encode};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

const ID: &str = "5f0c2a4e-8d1b-4c7a-9e55-0b6f3d2a91c4";

fn spellings(key: &[u8]) -> Vec<String> {
    let base64 = STANDARD.encode(key);
    let each =
        |spell: fn(&u8) -> String, between| Vec::from_iter(key.iter().map(spell)).join(between);
    let escaped = |spell: fn(u32) -> String| {
        let escape = |c: char| match c.is_ascii_alphanumeric() {
            true => c.into(),
            false => spell(c.into()),
        };
        String::from_iter(base64.chars().map(escape))
    };
    let mut spellings = vec![
        base64.replace('/', "\\/"),
        escaped(|c| format!("\\u{c:04X}")),
        escaped(|c| format!("&#{c};")),
        utf8_percent_encode(&base64, NON_ALPHANUMERIC).to_string(),
        percent_encode(key, NON_ALPHANUMERIC).to_string(),
        each(|it| format!("{it:02x}"), " "),
        each(|it| format!("{it:02X}"), ":"),
        each(|it| format!("{it:02X}"), "-"),
        each(|it| format!("{it:#04x}"), ", "),
        each(|it| format!("\\x{it:02x}"), ""),
        each(|it| it.to_string(), ", "),
        each(|it| it.to_string(), " "),
        each(|it| it.cast_signed().to_string(), ","),
        key.escape_ascii().to_string(),
    ];
    for whole in [STANDARD, STANDARD_NO_PAD, URL_SAFE, URL_SAFE_NO_PAD]
        .map(|engine| engine.encode(key))
        .into_iter()
        .chain([hex::encode(key), hex::encode_upper(key)])
    {
        for (width, fold) in [(4, " "), (8, " "), (16, "\r\n  "), (20, "\\n"), (40, "\n")] {
            let lines = whole.as_bytes().chunks(width).map(String::from_utf8_lossy);
            spellings.push(Vec::from_iter(lines).join(fold));
        }
        spellings.push(whole);
    }
    spellings
}

/// What an error quotes of the reply with this body.
fn quoted(body: &str) -> String {
    let error = refusal(Call::Draw, 500, false, body.as_bytes());
    let (_, quoted) = error.problem().split_once(": \"").unwrap();
    quoted.strip_suffix("\")").unwrap().to_owned()
}

proptest! {
    #![proptest_config(Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(14_004),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    })]

    #[test]
    fn no_spelling_of_a_key_is_quoted(
        key in select(&[32, 64][..]).prop_flat_map(|len| vec(any::<u8>(), len)),
    ) {
        for key in spellings(&key) {
            let message = format!("cannot store {ID} {key} {ID} today");
            for body in [
                json!({ "message": message }).to_string(),
                json!({ "message": "cannot", "details": [&message[7..]] }).to_string(),
                format!("<p>{}</p>", message.replace('<', "&lt;")),
                message,
            ] {
                // Between the two IDs, no letter or digit may be left.
                let quoted = quoted(&body).replace("[redacted]", "");
                let words = quoted.split(|c: char| !c.is_alphanumeric() && c != '-');
                let words = Vec::from_iter(words.filter(|it| it.contains(char::is_alphanumeric)));
                prop_assert_eq!(words, ["cannot", "store", ID, ID, "today"], "{}", body);
            }
        }
    }
}

#[test]
fn ordinary_messages_stay_as_they_are() {
    for message in [
        "Not enough key material available: 1024 bits requested, 256 stored of 1000000",
        "key_ID=5f0c2a4e-8d1b-4c7a-9e55-0b6f3d2a91c4 expired at 2026-01-05T09:30:00.123456Z",
        "keys 5F0C2A4E-8D1B-4C7A-9E55-0B6F3D2A91C4,5f0c2a4e-8d1b-4c7a-9e55-0b6f3d2a91c5 are gone",
        "no route for /api/v1/keys/SAE_B1/enc_keys?number=128&size=256 at 192.168.100.200:8443",
        "INSUFFICIENT_KEY_MATERIAL_FOR_REQUESTED_SIZE (code 0x80070057)",
        "java.lang.IllegalArgumentException: KeyIDNotFoundException in Base64FormatReader",
        "not all extension_mandatory parameters are supported by kme-1.acct-1234.example.org",
        "the QKD link to KME 2 is down (TLS 1.3, HTTP 503); key-00042 could be added",
        "Schlüssel für SAE nicht verfügbar; 没有足够的密钥可供使用，请稍后再试",
    ] {
        assert_eq!(quoted(message), message);
    }
}

#[test]
fn a_key_whose_id_spells_it_is_refused() {
    let key = Vec::from_iter(224..=255);
    for id in [
        STANDARD.encode(&key),
        URL_SAFE_NO_PAD.encode(&key),
        format!("k-{}", hex::encode_upper(&key)),
    ] {
        let body = json!({ "keys": [{ "key_ID": id, "key": STANDARD.encode(&key) }] });
        let error = key_container(body.to_string().as_bytes()).unwrap_err();
        assert!(error.problem().contains("gives the key away"), "{error}");
    }
}
