//! How a KME is recognised, against `openssl s_server`.

use etsi_client::ErrorKind::{Config, Unreachable, Untrusted};
use etsi_client::tls::{Credentials, Pin, Trust};
use etsi_client::v014::Client;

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
