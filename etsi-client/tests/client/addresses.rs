//! Addresses as people write them.

use etsi_client::{ErrorKind, KeyBytes, KeyId, v004, v014};

use crate::fails;

#[test]
fn spellings_of_a_url_mean_the_same() {
    let same = |clean: &str, others: &[&str]| {
        for other in others {
            let address: v014::Address = other.parse().unwrap();
            assert_eq!(address.to_string(), clean, "{other}");
            assert_eq!(clean.parse::<v014::Address>().unwrap(), address);
        }
    };
    same(
        "https://kme.example:443",
        &[
            "kme.example",
            "HTTPS://KME.example/",
            " https://kme.example:443//\r\n",
            "kme.example/api/v1",
            "https://kme.example/api/v1/keys",
            "https://kme.example/api/v1/keys/",
            "kme.example/api/v1/keys/bob/status",
        ],
    );
    same(
        "https://[::1]:8200/site/a",
        &[
            "[::1]:8200/site/a/",
            "https://[::1]:8200/site/a/api/v1/keys",
        ],
    );
    same("https://kme:443/api/api/v1/keys", &["kme/api/api/v1/keys"]);
}

#[test]
fn a_wrong_url_is_explained() {
    for (text, words) in [
        ("http://kme", "in clear"),
        ("tls://kme:1", "004"),
        ("", "KME address"),
        ("kme:99999", "KME address"),
        ("kme:0", "port"),
        ("kme:x", "KME address"),
        ("a b", "malformed"),
        ("kme/?x=1", "query"),
        (&"a/".repeat(2000), "longer than"),
    ] {
        fails(text.parse::<v014::Address>(), ErrorKind::Config, words);
    }
    let error = fails(
        "https://me:secret@kme".parse::<v014::Address>(),
        ErrorKind::Config,
        "user name",
    );
    assert!(!error.to_string().contains("secret"));
}

#[test]
fn a_004_address_says_whether_it_uses_tls() {
    let address: v004::Address = "TLS://kme/".parse().unwrap();
    assert_eq!(
        (address.to_string().as_str(), address.is_tls()),
        ("tls://kme:25575", true)
    );
    assert!(
        !"tcp://127.0.0.1:1"
            .parse::<v004::Address>()
            .unwrap()
            .is_tls()
    );
    for text in ["kme:1", "https://kme", "tcp://kme:1/keys"] {
        fails(
            text.parse::<v004::Address>(),
            ErrorKind::Config,
            "tls://HOST:PORT",
        );
    }
    fails(
        v004::Kme::new(std::slice::from_ref(&address), None),
        ErrorKind::Config,
        "mutual TLS",
    );
    fails(v004::Kme::new(&[], None), ErrorKind::Config, "0 addresses");
    fails(
        v004::Kme::new(&vec![address; 17], None),
        ErrorKind::Config,
        "1 to 16",
    );
}

#[test]
fn ids_are_bounded_and_escaped_and_keys_are_redacted() {
    assert_eq!(KeyId::new("a\nb").unwrap().to_string(), "a\\nb");
    assert_eq!(KeyId::new(&"x".repeat(255)).unwrap().as_str().len(), 255);
    fails(KeyId::new(&"x".repeat(256)), ErrorKind::Config, "1 to 255");
    fails(KeyId::new(""), ErrorKind::Config, "1 to 255");
    assert_eq!(
        format!("{:?}", KeyBytes::copy_from(b"abc")),
        "KeyBytes(<3 bytes redacted>)"
    );
}
