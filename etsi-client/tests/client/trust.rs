//! How a KME is recognised, against `openssl s_server`.

use std::time::{Duration, SystemTime};

use etsi_client::ErrorKind::{Config, Refused, Unreachable, Untrusted};
use etsi_client::tls::{Credentials, Pin, Trust};
use etsi_client::v014::{Client, Kme};

use crate::mock::{Http, Mock};
use crate::pki::{CLIENT, P256, Pki, SERVER};
use crate::{fails, later};

const NO_NAMES: &str = "basicConstraints=CA:FALSE";

fn trusting(pki: &Pki, ca: Option<&str>, name: Option<&str>, pins: &[&str]) -> Credentials {
    let pins = pins
        .iter()
        .map(|name| pin_text(pki, name).parse().unwrap())
        .collect();
    let trust = Trust::new(ca.map(|ca| pki.read(ca)).as_deref(), name, pins).unwrap();
    Credentials {
        trust,
        ..pki.credentials()
    }
}

/// The pin as curl's manual has people compute it.
fn pin_text(pki: &Pki, name: &str) -> String {
    pki.openssl(&format!(
        "pkey -in {name}.key -pubout -outform DER -out spki"
    ));
    pki.openssl("dgst -sha256 -binary -out hash spki");
    format!("sha256//{}", pki.openssl("base64 -in hash").trim())
}

#[tokio::test]
async fn a_certificate_without_alt_names_is_known_by_its_common_name() {
    let pki = Pki::new();
    pki.issue("QKDServer", "ca", P256, NO_NAMES);
    let server = pki.serve("QKDServer", "");
    let error = fails(
        server.visit(&pki.credentials()).await,
        Untrusted,
        r#"set name = "QKDServer""#,
    );
    assert_eq!(
        error.certificate().unwrap().pin.to_string(),
        pin_text(&pki, "QKDServer")
    );
    server
        .visit(&trusting(&pki, Some("ca.pem"), Some("QKDServer"), &[]))
        .await
        .unwrap();
    fails(
        server
            .visit(&trusting(&pki, Some("ca.pem"), Some("Other"), &[]))
            .await,
        Untrusted,
        r#"not "Other""#,
    );

    pki.issue("127.0.0.1", "ca", P256, NO_NAMES);
    pki.serve("127.0.0.1", "")
        .visit(&pki.credentials())
        .await
        .unwrap();
}

#[tokio::test]
async fn alt_names_overrule_the_common_name() {
    let pki = Pki::new();
    pki.issue(
        "cn",
        "ca",
        P256,
        "subjectAltName=DNS:kme.test,DNS:*.site.test",
    );
    let server = pki.serve("cn", "");
    for name in ["KME.test", "a.site.test"] {
        server
            .visit(&trusting(&pki, Some("ca.pem"), Some(name), &[]))
            .await
            .unwrap();
    }
    for name in [Some("cn"), Some("a.b.site.test"), None] {
        fails(
            server
                .visit(&trusting(&pki, Some("ca.pem"), name, &[]))
                .await,
            Untrusted,
            "kme.test",
        );
    }
}

#[tokio::test]
async fn a_pin_stands_alone_and_adds_to_a_ca_or_a_name() {
    let pki = Pki::new();
    pki.self_signed("other");
    pki.issue("QKDServer", "ca", P256, NO_NAMES);
    let server = pki.serve("QKDServer", "");
    for ca in [None, Some("ca.pem")] {
        server
            .visit(&trusting(&pki, ca, None, &["sae", "QKDServer"]))
            .await
            .unwrap();
        let wrong = trusting(&pki, ca, Some("QKDServer"), &["sae"]);
        fails(
            server.visit(&wrong).await,
            Untrusted,
            &pin_text(&pki, "QKDServer"),
        );
    }
    fails(
        server
            .visit(&trusting(&pki, Some("other.pem"), None, &["QKDServer"]))
            .await,
        Untrusted,
        "trusted CA",
    );
    fails(
        server
            .visit(&trusting(&pki, None, Some("Other"), &["QKDServer"]))
            .await,
        Untrusted,
        "Other",
    );
}

#[test]
fn a_pin_can_be_written_in_several_ways() {
    let base64 = format!("{}8=", "/".repeat(42));
    let canonical = format!("sha256//{base64}");
    for text in [
        &canonical,
        &base64,
        &format!("sha256/{base64}"),
        &"ff".repeat(32),
        &["FF"; 32].join(":"),
    ] {
        assert_eq!(text.parse::<Pin>().unwrap().to_string(), canonical);
    }
    fails("sha256//AAAA".parse::<Pin>(), Config, "SHA-256");
}

#[tokio::test]
async fn a_self_signed_certificate_is_its_own_ca() {
    let pki = Pki::new();
    pki.self_signed("localhost");
    let server = pki.serve("localhost", "");
    let trusted = trusting(&pki, Some("localhost.pem"), Some("localhost"), &[]);
    server.visit(&trusted).await.unwrap();

    pki.self_signed("localhost");
    let fix = format!("pin = \"{}\"", pin_text(&pki, "localhost"));
    fails(
        pki.serve("localhost", "").visit(&trusted).await,
        Untrusted,
        &fix,
    );
}

#[tokio::test]
async fn what_openssl_makes_by_default_needs_the_right_signature() {
    let (pki, impostor) = (Pki::new(), Pki::new());
    for extensions in ["", "basicConstraints=critical,CA:TRUE"] {
        pki.issue("plain", "ca", P256, extensions);
        impostor.issue("plain", "ca", P256, extensions);
        let credentials = trusting(&pki, Some("ca.pem"), Some("plain"), &[]);
        for version in ["-tls1_2", "-tls1_3"] {
            pki.serve("plain", version)
                .visit(&credentials)
                .await
                .unwrap();
            fails(
                impostor.serve("plain", version).visit(&credentials).await,
                Untrusted,
                "trusted CA",
            );
        }
    }
}

#[tokio::test]
async fn chains_dates_and_purposes_are_checked() {
    let pki = Pki::new();
    pki.issue("sub", "ca", P256, "basicConstraints=CA:TRUE");
    pki.issue("deep", "sub", "rsa:2048", SERVER);
    for version in ["-tls1_2", "-tls1_3"] {
        pki.serve("deep", &format!("{version} -cert_chain sub.pem"))
            .visit(&pki.credentials())
            .await
            .unwrap();
    }
    fails(
        pki.serve("deep", "").visit(&pki.credentials()).await,
        Untrusted,
        "CN=sub",
    );

    // Neither another SAE's certificate nor one that it signs makes a KME.
    pki.issue("peer", "ca", P256, &format!("{SERVER}\n{CLIENT}"));
    fails(
        pki.serve("peer", "").visit(&pki.credentials()).await,
        Untrusted,
        "does not verify",
    );
    for extensions in ["", SERVER] {
        pki.issue("127.0.0.1", "sae", P256, extensions);
        fails(
            pki.serve("127.0.0.1", "-cert_chain sae.pem")
                .visit(&pki.credentials())
                .await,
            Untrusted,
            "`ca`",
        );
    }

    pki.write("index", "");
    pki.write("ca.cnf", "[ca]\ndefault_ca=own\n[own]\ndatabase=index\nserial=serial\npolicy=any\n[any]\nCN=supplied\n");
    pki.openssl(
        "ca -batch -config ca.cnf -cert ca.pem -keyfile ca.key -md sha256 -rand_serial -outdir . \
         -startdate 20200101000000Z -enddate 20200102000000Z -in kme.csr -out kme.pem",
    );
    fails(
        pki.serve("kme", "").visit(&pki.credentials()).await,
        Untrusted,
        "expired on Jan  2",
    );
}

#[tokio::test]
async fn the_link_itself_is_post_quantum_where_the_kme_can() {
    let pki = Pki::new();
    let mock = Mock::start(Some(&pki), Http::serve);
    let client = Client::new(&mock.address(), &pki.credentials(), None).unwrap();
    let info = client.connect(later()).await.unwrap();
    assert_eq!(
        (info.protocol, info.group),
        (Some("TLSv1_3"), Some("X25519MLKEM768"))
    );

    let classical = pki
        .serve("kme", "-groups P-384")
        .visit(&pki.credentials())
        .await;
    assert_eq!(classical.unwrap().group, Some("secp384r1"));
}

#[tokio::test]
async fn a_port_without_tls_is_named() {
    let pki = Pki::new();
    let mock = Mock::<crate::streams::Frame>::start(None, |_| crate::mock::reply(400, ""));
    let client = Client::new(
        &mock.socket.to_string().parse().unwrap(),
        &pki.credentials(),
        None,
    );
    fails(
        client.unwrap().status("bob", later()).await,
        Unreachable,
        "does not speak TLS",
    );
}

#[tokio::test]
async fn a_chain_that_does_not_verify_is_explained_in_words() {
    let (pki, namesake) = (Pki::new(), Pki::new());
    pki.write("namesake.pem", namesake.read("ca.pem"));
    pki.issue("client", "ca", P256, CLIENT);
    pki.issue("old", "ca", P256, SERVER);
    pki.openssl(
        "x509 -req -sha1 -in old.csr -extfile extensions -CA ca.pem -CAkey ca.key -out old.pem",
    );
    for (name, ca, words) in [
        ("kme", "namesake.pem", "another CA that is also named"),
        ("client", "ca.pem", "lacks serverAuth"),
        ("old", "ca.pem", "such as SHA-1"),
    ] {
        let server = pki.serve(name, "-cipher DEFAULT:@SECLEVEL=0");
        let credentials = trusting(&pki, Some(ca), None, &[]);
        fails(server.visit(&credentials).await, Untrusted, words);
    }
}

#[tokio::test]
async fn each_kind_of_key_and_group_works_in_both_tls_versions() {
    let pki = Pki::new();
    pki.issue("sae", "ca", "rsa:2048", CLIENT);
    let curve = |name| format!("ec -pkeyopt ec_paramgen_curve:{name}");
    for (key, groups) in [
        (curve("P-521"), "X25519:P-521"),
        (curve("P-521"), "P-521"),
        (curve("P-384"), "P-384"),
        ("ed25519".into(), "X25519"),
        ("rsa:2048".into(), "P-256"),
    ] {
        pki.issue("kme", "ca", &key, SERVER);
        for version in ["-tls1_2", "-tls1_3"] {
            let server = pki.serve("kme", &format!("{version} -groups {groups}"));
            let link = server.visit(&pki.credentials()).await;
            assert!(link.expect(&key).sent_certificate);
        }
    }
}

#[tokio::test]
async fn a_failed_handshake_is_blamed_on_our_certificate_only_if_the_kme_saw_it() {
    let pki = Pki::new();
    for (options, kind, words) in [
        ("-tls1_2 -cipher AES128+SHA", Unreachable, "no cipher suite"),
        ("-groups X448", Unreachable, "no cipher suite, curve"),
        (
            "-tls1 -cipher ALL:@SECLEVEL=0",
            Unreachable,
            "neither TLS 1.2",
        ),
        ("-tls1_2 -groups X25519", Refused, "curve of our key"),
        (
            "-tls1_2 -client_sigalgs ed25519",
            Refused,
            "that our key has",
        ),
        (
            "-tls1_3 -client_sigalgs ed25519",
            Refused,
            "that our key has",
        ),
    ] {
        let server = pki.serve("kme", options);
        let kme = Kme::new(&[server.address.parse().unwrap()], &pki.credentials(), None);
        let drawn = kme.unwrap().draw("bob", 1, 256, later()).await;
        assert!(!fails(drawn, kind, words).may_have_spent_keys());
    }
}

#[tokio::test]
async fn name_constraints_bind_every_name_that_is_accepted() {
    let pki = Pki::new();
    let (outside, inside) = ("kme.site-b.example", "kme.other.example");
    let (dotted, whole) = (
        "permitted;DNS:.other.example",
        "permitted;DNS:other.example",
    );
    for (constraint, name, extensions, is_allowed) in [
        (dotted, outside, NO_NAMES, false),
        (dotted, outside, "subjectAltName=email:a@b.example", false),
        (
            dotted,
            outside,
            "subjectAltName=DNS:kme.site-b.example",
            false,
        ),
        (dotted, outside, "basicConstraints=CA:TRUE", false),
        (dotted, outside, "", false),
        (dotted, "127.0.0.1", NO_NAMES, false),
        (dotted, inside, NO_NAMES, true),
        (dotted, inside, "subjectAltName=DNS:kme.other.example", true),
        (whole, "other.example", NO_NAMES, true),
        (whole, "another.example", NO_NAMES, false),
        ("excluded;DNS:SITE-B.example", outside, NO_NAMES, false),
        ("excluded;DNS:site-b.example", inside, NO_NAMES, true),
        (
            "excluded;IP:127.0.0.0/255.0.0.0",
            "127.0.0.1",
            NO_NAMES,
            false,
        ),
        (
            "permitted;IP:192.0.2.0/255.255.255.0",
            "127.0.0.1",
            "subjectAltName=DNS:127.0.0.1",
            false,
        ),
    ] {
        let ca = format!("basicConstraints=CA:TRUE\nnameConstraints=critical,{constraint}");
        pki.issue("sub", "ca", P256, &ca);
        pki.issue(name, "sub", P256, extensions);
        let server = pki.serve(name, "-cert_chain sub.pem");
        // The constrained CA is an intermediate, and then the trusted one itself.
        for ca in ["ca.pem", "sub.pem"] {
            let outcome = server
                .visit(&trusting(&pki, Some(ca), Some(name), &[]))
                .await;
            match is_allowed {
                true => drop(outcome.expect(constraint)),
                false => drop(fails(outcome, Untrusted, "name constraints")),
            }
        }
    }
}

#[tokio::test]
async fn what_goes_around_webpki_takes_no_more_than_it_must() {
    let pki = Pki::new();
    let refused = async |name, ca, words| {
        let credentials = trusting(&pki, Some(ca), None, &[]);
        fails(
            pki.serve(name, "").visit(&credentials).await,
            Untrusted,
            words,
        );
    };
    // A trusted certificate that is no CA vouches for no other.
    for issuer in [
        NO_NAMES,
        CLIENT,
        "",
        "basicConstraints=CA:TRUE\nkeyUsage=digitalSignature",
    ] {
        pki.issue("device", "ca", P256, issuer);
        for extensions in ["", SERVER] {
            pki.issue("127.0.0.1", "device", P256, extensions);
            refused("127.0.0.1", "device.pem", "trusted CA").await;
        }
    }
    // Nor does a client's certificate make a KME by being in `ca`.
    pki.issue("127.0.0.1", "ca", P256, CLIENT);
    refused("127.0.0.1", "127.0.0.1.pem", "lacks serverAuth").await;
    // A damaged subjectAltName does not hand over to the common name.
    pki.issue("127.0.0.1", "ca", P256, "2.5.29.17=DER:3003820561");
    refused("127.0.0.1", "ca.pem", "127.0.0.1").await;
    // A critical extension that nobody enforces is not passed over.
    let policy = "basicConstraints=CA:TRUE\npolicyConstraints=critical,requireExplicitPolicy:0";
    pki.issue("127.0.0.1", "ca", P256, policy);
    refused("127.0.0.1", "ca.pem", "trusted CA").await;

    pki.issue("kme", "ca", P256, "subjectAltName=DNS:127.0.0.1");
    refused("kme", "ca.pem", r#"set name = "127.0.0.1""#).await;
    let named = trusting(&pki, Some("ca.pem"), Some("127.0.0.1"), &[]);
    pki.serve("kme", "").visit(&named).await.unwrap();
}

#[tokio::test]
async fn a_crl_refuses_a_revoked_kme_or_intermediate_ca() {
    let (pki, namesake) = (Pki::new(), Pki::new());
    pki.issue("sub", "ca", P256, "basicConstraints=CA:TRUE");
    pki.issue("deep", "sub", P256, SERVER);
    pki.issue("127.0.0.1", "ca", P256, "");
    pki.crl("clean.crl", "ca", &[]);
    pki.crl("kme.crl", "ca", &["kme"]);
    pki.crl("no-sub.crl", "ca", &["sub"]);
    pki.crl("sub.crl", "sub", &[]);
    pki.openssl("crl -in kme.crl -outform DER -out kme.der");
    namesake.crl("forged.crl", "ca", &[]);
    pki.write("forged.crl", namesake.read("forged.crl"));
    for (name, ca, crl, refusal) in [
        ("kme", "ca.pem", "clean.crl", None),
        ("kme", "ca.pem", "kme.crl", Some("is revoked")),
        ("kme", "ca.pem", "kme.der", Some("is revoked")),
        ("kme", "ca.pem", "clean.crl kme.crl", Some("is revoked")),
        ("kme", "ca.pem kme.pem", "kme.crl", Some("is revoked")),
        ("kme", "kme.pem", "kme.crl", Some("cannot be checked")),
        ("kme", "ca.pem", "sub.crl", Some("signed no list")),
        ("kme", "ca.pem", "forged.crl", Some("signed no list")),
        ("deep", "ca.pem", "sub.crl kme.crl", None),
        ("deep", "ca.pem", "sub.crl no-sub.crl", Some("is revoked")),
        ("deep", "ca.pem", "sub.crl", Some("signed no list")),
        (
            "127.0.0.1",
            "ca.pem",
            "clean.crl",
            Some("cannot be checked"),
        ),
    ] {
        let mut credentials = trusting(&pki, Some(ca), None, &[]);
        credentials.trust = credentials.trust.with_crl(&pki.read(crl)).unwrap();
        assert!(credentials.trust.crl_next_update().unwrap() > SystemTime::now());
        let server = pki.serve(name, "-cert_chain sub.pem");
        match (server.visit(&credentials).await, refusal) {
            (outcome, None) => drop(outcome.expect(crl)),
            (outcome, Some(words)) => drop(fails(outcome, Untrusted, words)),
        }
    }
}

#[test]
fn a_crl_that_could_not_work_is_refused_when_it_is_read() {
    let pki = Pki::new();
    pki.crl("clean.crl", "ca", &[]);
    let config = String::from_utf8(pki.read("crl.cnf")).unwrap();
    pki.write("crl.cnf", config.replace("crlnumber", "#"));
    pki.openssl("ca -config crl.cnf -cert ca.pem -keyfile ca.key -gencrl -out v1.crl");
    for (ca, crl, words) in [
        (Some("ca.pem"), "ca.pem", "no revocation list"),
        (Some("ca.pem"), "v1.crl", "version 2"),
        (None, "clean.crl", "set `ca`"),
    ] {
        let trust = trusting(&pki, ca, None, &["kme"]).trust;
        fails(trust.with_crl(&pki.read(crl)), Config, words);
    }
}

#[tokio::test]
async fn the_expiry_of_the_kmes_certificate_is_known_after_a_call() {
    let pki = Pki::new();
    let assert_two_days = |end: Option<SystemTime>| {
        let left = end.unwrap().duration_since(SystemTime::now()).unwrap();
        assert_eq!((left + Duration::from_secs(3600)).as_secs() / 86_400, 2);
    };
    let mock = Mock::start(Some(&pki), Http::serve);
    let kme = mock.kme(&pki);
    assert_eq!(kme.peer_not_after(), None);
    for _ in 0..2 {
        kme.status("bob", later()).await.unwrap();
        assert_two_days(kme.peer_not_after());
    }

    let closed = || crate::mock::Act::Send(vec![1, 0, 1, 9, 0, 0, 0, 4, 0, 0, 0, 0]);
    let mock = Mock::<crate::streams::Frame>::start(Some(&pki), move |_| closed());
    let address = format!("tls://{}", mock.socket).parse().unwrap();
    let kme = etsi_client::v004::Kme::new(&[address], Some(&pki.credentials())).unwrap();
    kme.ping(later()).await.unwrap();
    assert_two_days(kme.peer_not_after());
}

/// The first TLS record that a client with these credentials sends.
async fn hello(credentials: &Credentials) -> Vec<u8> {
    use tokio::io::AsyncReadExt;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string().parse().unwrap();
    let client = Client::new(&address, credentials, None).unwrap();
    let read = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        stream.read_exact(&mut [0; 3]).await.unwrap();
        let mut hello = vec![0; stream.read_u16().await.unwrap().into()];
        stream.read_exact(&mut hello).await.unwrap();
        hello
    };
    tokio::join!(read, client.connect(later())).0
}

#[tokio::test]
async fn the_hello_has_one_hybrid_share_and_x25519_or_else_x25519_alone() {
    // A share starts with its group and its length.
    let (hybrid, x25519) = ([0x11, 0xec, 0x04, 0xc0], [0x00, 0x1d, 0x00, 0x20]);
    let has = |hello: &[u8], share: [u8; 4]| hello.windows(4).any(|it| it == share);
    let mut credentials = Pki::new().credentials();
    let usual = hello(&credentials).await;
    assert!(has(&usual, hybrid) && has(&usual, x25519));
    assert!(usual.len() < 1500, "{}", usual.len());

    credentials.trust = credentials.trust.with_classical_key_exchange();
    let small = hello(&credentials).await;
    assert!(has(&small, x25519) && small.len() < 256, "{}", small.len());
}
