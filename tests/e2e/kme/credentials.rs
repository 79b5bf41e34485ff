//! Credentials and the KME's identity, from a settings file to a handshake.

use std::fs;

use super::*;

#[test]
fn pkcs12_encrypted_and_combined_files_work() {
    let lab = Lab::default();
    let server = serve(&lab.host("bob").without_pool());
    let alice = || lab.host("alice").kme("password_file = \"password\"");
    let dir = lab.site("alice").dir();
    fs::write(dir.join("password"), "\u{feff}sesame\r\n").unwrap();

    openssl_at(
        &alice(),
        "pkcs12 -export -in sae.pem -inkey sae.key -passout pass:sesame -out sae.p12",
    );
    fetch(&without(alice(), "key").kme("cert = \"sae.p12\""), &server).succeeded();

    openssl_at(
        &alice(),
        "pkcs8 -topk8 -in sae.key -passout pass:sesame -outform DER -out key.der",
    );
    openssl_at(&alice(), "x509 -in sae.pem -outform DER -out cert.der");
    let der = alice().kme("cert = \"cert.der\"").kme("key = \"key.der\"");
    fetch(&der, &server).succeeded();

    let parts =
        ["ca.pem", "sae.key", "sae.pem"].map(|name| fs::read_to_string(dir.join(name)).unwrap());
    fs::write(dir.join("all.pem"), parts.concat().replace('\n', "\r\n")).unwrap();
    fetch(
        &without(lab.host("alice"), "key").kme("cert = \"all.pem\""),
        &server,
    )
    .succeeded();

    fs::write(dir.join("password"), "wrong").unwrap();
    fetch(&der, &server)
        .failed()
        .says("does not open with this password");
    assert_eq!(lab.keys(), (3, 3));
}

#[test]
fn a_pin_tells_apart_kmes_that_share_a_ca_and_a_name() {
    let lab = Lab::new(
        Spec::default()
            .profile(Profile::CerberisXgr)
            .without_delays(),
    );
    let server = serve(&lab.host("bob"));
    let pinned = |site| {
        lab.host("alice")
            .flow("client")
            .kme(&format!("pin = {:?}", lab.site(site).pin()))
    };
    fetch(&pinned("bob"), &server)
        .failed()
        .says("matches no pin");
    fetch(&without(lab.host("alice").flow("client"), "name"), &server)
        .failed()
        .says("name = \"QKDServer\"");
    assert_eq!(lab.counts().requests(), 0);

    fetch(&pinned("alice"), &server).succeeded();
    fetch(&without(without(pinned("alice"), "ca"), "name"), &server).succeeded();
}

#[test]
fn a_token_and_a_prefix_reach_the_kme_however_the_url_is_spelled() {
    let lab = Lab::new(Spec {
        token: Some("s3cret".into()),
        url_prefix: "/site/7".into(),
        ..Spec::default()
    });
    let server = serve(&lab.host("bob").without_pool());
    let url = lab.site("alice").url(Api::Etsi014);
    for spelling in [
        format!("{url}/"),
        format!("{url}/api/v1/keys"),
        url.replace("https://", ""),
    ] {
        fetch(
            &lab.host("alice").kme(&format!("url = {spelling:?}")),
            &server,
        )
        .succeeded();
    }
    fetch(
        &without(lab.host("alice").flow("client"), "token_file"),
        &server,
    )
    .failed()
    .says("token");
    assert_eq!(lab.keys(), (3, 3));
}

#[test]
fn the_agent_exports_when_the_kmes_certificate_expires() {
    for api in [Api::Etsi014, Api::Etsi004] {
        let lab = Lab::new(Spec::default().api(api));
        let agent = Agent::start(&lab.host("alice").with_agent(""));
        let expiry = || agent.metric("credential_expiry_timestamp_seconds", "\"kme\"");
        until("the KME has answered", || expiry() > 0);
        let now = std::time::UNIX_EPOCH.elapsed().unwrap();
        assert!(expiry() > now.as_secs());
    }
}

#[test]
fn proxy_variables_are_ignored() {
    let lab = Lab::default();
    let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", proxy.local_addr().unwrap());
    let mut doctor = qkdkem();
    doctor
        .args(["doctor", "--spend-keys", "--config"])
        .arg(lab.host("alice").settings())
        .envs(["HTTPS_PROXY", "https_proxy", "ALL_PROXY"].map(|name| (name, &url)))
        .envs([("NO_PROXY", ""), ("no_proxy", "")]);
    run(&mut doctor).succeeded();
    proxy.set_nonblocking(true).unwrap();
    assert!(proxy.accept().is_err());
}
