//! Every form of our own credentials, each proved by a handshake with `openssl s_server`.

use std::time::{Duration, SystemTime};

use etsi_client::ErrorKind::{Config, Refused};
use etsi_client::tls::{Credentials, Identity, MAX_FILE_LEN, Trust};

use crate::fails;
use crate::pki::{CLIENT, P256, Pki, Server};

async fn works(pki: &Pki, server: &Server, cert: &str, key: Option<&str>, password: Option<&str>) {
    let explain = |error| panic!("{cert} with {key:?}: {error}");
    let identity = pki.identity(cert, key, password).map_err(explain).unwrap();
    let credentials = Credentials {
        identity,
        ..pki.credentials()
    };
    server.visit(&credentials).await.map_err(explain).unwrap();
}

/// Has `command` rewrite the key, and checks that the result works, and only with its password.
async fn converted_keys_work(pki: &Pki, name: &str, commands: &[&str], password: Option<&str>) {
    let server = pki.serve("kme", "");
    let cert = format!("{name}.pem");
    for command in commands {
        pki.openssl(&format!(
            "{command} -in {name}.key -out converted -passout pass:sésame"
        ));
        works(pki, &server, &cert, Some("converted"), password).await;
        if password.is_some() {
            fails(
                pki.identity(&cert, Some("converted"), None),
                Config,
                "is encrypted",
            );
            fails(
                pki.identity(&cert, Some("converted"), Some("wrong")),
                Config,
                "password",
            );
        }
    }
}

#[tokio::test]
async fn each_key_type_in_each_plain_encoding() {
    let pki = Pki::new();
    let pkcs8 = [
        "pkcs8 -topk8 -nocrypt",
        "pkcs8 -topk8 -nocrypt -outform DER",
    ];
    for (key, traditional) in [
        (
            "rsa:2048",
            &["rsa -traditional", "rsa -traditional -outform DER"][..],
        ),
        (P256, &["ec", "ec -outform DER", "ec -no_public"]),
        ("ec -pkeyopt ec_paramgen_curve:P-384", &["ec"]),
        ("ec -pkeyopt ec_paramgen_curve:P-521", &["ec"]),
        ("ed25519", &[]),
    ] {
        pki.issue("me", "ca", key, CLIENT);
        converted_keys_work(&pki, "me", &[&pkcs8, traditional].concat(), None).await;
    }
}

#[tokio::test]
async fn encrypted_pkcs8() {
    let commands = [
        "pkcs8 -topk8",
        "pkcs8 -topk8 -outform DER",
        "pkcs8 -topk8 -v2 des3",
        "pkcs8 -topk8 -v2 aes-128-cbc -v2prf hmacWithSHA1",
        "pkcs8 -topk8 -scrypt -scrypt_N 16",
    ];
    converted_keys_work(&Pki::new(), "sae", &commands, Some("sésame")).await;
}

#[tokio::test]
async fn traditional_encrypted_pem_with_the_password_as_a_file_has_it() {
    let commands = ["ec -aes128", "ec -aes192", "ec -aes256", "ec -des3"];
    converted_keys_work(&Pki::new(), "sae", &commands, Some("\u{feff}sésame\r\n")).await;
}

#[test]
fn unsupported_encryption_comes_with_the_command_that_converts_it() {
    let pki = Pki::new();
    for command in ["pkcs8 -topk8 -v1 PBE-SHA1-3DES", "ec -camellia128"] {
        pki.openssl(&format!(
            "{command} -in sae.key -out old -passout pass:word"
        ));
        fails(
            pki.identity("sae.pem", Some("old"), Some("word")),
            Config,
            "openssl pkcs8 -topk8",
        );
    }
}

#[tokio::test]
async fn pkcs12_modern_legacy_and_without_a_password() {
    let pki = Pki::new();
    let server = pki.serve("kme", "");
    for (options, password) in [
        ("-keypbe NONE -certpbe NONE", None),
        ("", None),
        ("-legacy", Some("word")),
        ("", Some("word")),
    ] {
        pki.openssl(&format!(
            "pkcs12 -export {options} -in sae.pem -inkey sae.key -certfile ca.pem -out p12 -passout pass:{}",
            password.unwrap_or("")
        ));
        works(&pki, &server, "p12", None, password).await;
    }
    works(&pki, &server, "p12", Some("p12"), Some("word")).await;
    fails(pki.identity("p12", None, None), Config, "is encrypted");
    fails(
        pki.identity("p12", None, Some("wrong")),
        Config,
        "does not open with this password",
    );
    fails(
        Trust::new(Some(&pki.read("p12")), None, vec![]),
        Config,
        "-cacerts",
    );
}

#[tokio::test]
async fn one_file_chains_in_any_order_and_der() {
    let pki = Pki::new();
    let server = pki.serve("kme", "");
    pki.issue("sub", "ca", P256, "basicConstraints=CA:TRUE");
    pki.issue("me", "sub", P256, CLIENT);
    pki.write("curve", pki.openssl("ecparam -name prime256v1"));
    for files in [
        "me.pem sub.pem me.key",
        "curve me.key sub.pem me.pem",
        "ca.pem me.pem me.key sub.pem",
        "sae.pem sub.pem ca.pem me.pem me.key",
    ] {
        works(&pki, &server, files, None, None).await;
    }
    for name in ["me", "sub", "ca"] {
        pki.openssl(&format!("x509 -in {name}.pem -outform DER -out {name}.der"));
    }
    works(&pki, &server, "sub.der me.der", Some("me.key"), None).await;
    let trust = Trust::new(Some(&pki.read("ca.der")), None, vec![]).unwrap();
    server
        .visit(&Credentials {
            trust,
            ..pki.credentials()
        })
        .await
        .unwrap();

    // The chain is needed: without it the KME refuses us.
    let identity = pki.identity("me.pem", Some("me.key"), None).unwrap();
    let error = fails(
        server
            .visit(&Credentials {
                identity,
                ..pki.credentials()
            })
            .await,
        Refused,
        "client certificate",
    );
    assert!(!error.may_have_spent_keys());
}

#[tokio::test]
async fn an_x509_v1_client_certificate() {
    let pki = Pki::new();
    pki.issue("old", "ca", P256, "");
    for version in ["-tls1_2", "-tls1_3"] {
        works(
            &pki,
            &pki.serve("kme", version),
            "old.pem",
            Some("old.key"),
            None,
        )
        .await;
    }
}

#[tokio::test]
async fn pem_as_editors_save_it() {
    let pki = Pki::new();
    let server = pki.serve("kme", "");
    let clean = pki.openssl("x509 -text -in sae.pem")
        + &pki.openssl("ec -aes128 -in sae.key -passout pass:word");
    let crlf = clean.replace('\n', "\r\n");
    let utf16 = |text: &str| {
        let marked = format!("\u{feff}{text}");
        Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes))
    };
    for saved in [&format!("\u{feff}{crlf}"), clean.trim_end()] {
        pki.write("saved", saved);
        works(&pki, &server, "saved", None, Some("word")).await;
    }
    for saved in [
        clean.replace('\n', "\r").into(),
        clean.replace('\n', "\n    ").into(),
        clean.replace('\n', " \n").into(),
        clean.replace('\n', "\n\u{a0}\u{200b}").into(),
        utf16(&crlf),
    ] {
        pki.write("saved", saved);
        let cause = "ASCII or UTF-8 with ordinary spaces and line ends";
        fails(pki.identity("saved", None, Some("word")), Config, cause);
    }
}

#[tokio::test]
async fn a_certificate_from_another_ca_is_refused_in_both_tls_versions() {
    let pki = Pki::new();
    pki.self_signed("stranger");
    let identity = pki
        .identity("stranger.pem stranger.key", None, None)
        .unwrap();
    let credentials = Credentials {
        identity,
        ..pki.credentials()
    };
    for version in ["-tls1_2", "-tls1_3"] {
        fails(
            pki.serve("kme", version).visit(&credentials).await,
            Refused,
            "refused our client certificate",
        );
    }
}

#[test]
fn mistakes_are_named() {
    let pki = Pki::new();
    pki.write("empty", "");
    pki.write("text", "hello");
    pki.write("cut", &pki.read("sae.pem")[..200]);
    pki.write("huge", vec![b' '; MAX_FILE_LEN + 1]);
    pki.write("many", pki.read("sae.pem").repeat(65));
    pki.openssl("crl2pkcs7 -nocrl -certfile sae.pem -out p7b");
    for (cert, key, words) in [
        ("sae.key", Some("sae.pem"), "swapped"),
        ("sae.pem", None, "name the key file"),
        ("sae.pem", Some("sae.pem"), "no private key"),
        ("sae.csr", None, "certificate request"),
        ("empty", None, "is empty"),
        ("text", None, "not PEM, DER or PKCS#12"),
        ("cut", None, "its BEGIN and END lines"),
        ("huge", None, "1 MiB"),
        ("many", None, "more than 64"),
        ("p7b", None, "-print_certs"),
    ] {
        fails(pki.identity(cert, key, None), Config, words);
    }
    let check = |identity: Identity| {
        Credentials {
            identity,
            ..pki.credentials()
        }
        .check()
    };
    fails(
        check(pki.identity("sae.pem kme.key", None, None).unwrap()),
        Config,
        "does not belong",
    );
    pki.issue("weak", "ca", "rsa:1024", CLIENT);
    fails(
        check(pki.identity("weak.pem weak.key", None, None).unwrap()),
        Config,
        "2048",
    );
    fails(Trust::new(None, Some("kme"), vec![]), Config, "`pin`");
    fails(
        Trust::new(Some(&pki.read("ca.key")), None, vec![]),
        Config,
        "no certificate",
    );
}

#[test]
fn expiry_is_that_of_our_own_certificate() {
    let pki = Pki::new();
    let days_left = |end: SystemTime| {
        (end.duration_since(SystemTime::now()).unwrap() + Duration::from_secs(3600)).as_secs()
            / 86_400
    };
    assert_eq!(
        days_left(
            pki.identity("ca.pem sae.pem sae.key", None, None)
                .unwrap()
                .not_after()
        ),
        2
    );
    assert_eq!(days_left(pki.credentials().trust.not_after().unwrap()), 9);
}
