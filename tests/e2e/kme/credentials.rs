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

/// Bob's agent with a pool of keys and a CRL that revokes nothing, and a server.
fn trusting_bob(lab: &Lab) -> (Host, Agent, Server) {
    let bob = lab.host("bob").with_agent("").kme("crl = \"ca.crl\"");
    let (bob, site) = (bob.with("[pool]\nmin_keys = 4"), lab.site("bob"));
    let mut s_client = OpenSsl::system().command(&bob);
    s_client.env("OPENSSL_CONF", "/dev/null");
    let address = site.address(Api::Etsi014).to_string();
    let shown = s_client.args(["s_client", "-connect", &address]).output();
    fs::write(site.dir().join("kme.pem"), shown.unwrap().stdout).unwrap();
    fs::write(site.dir().join("index"), "").unwrap();
    let cnf = "[ca]\ndefault_ca=own\n[own]\ndatabase=index\ncrlnumber=number\n";
    fs::write(site.dir().join("ca.cnf"), cnf).unwrap();
    fs::write(site.dir().join("number"), "01").unwrap();
    issue_crl(&bob, "");
    let (agent, server) = (Agent::start(&bob), serve(&bob));
    fetch(&lab.host("alice"), &server).succeeded();
    until("keys are pooled", || agent.metric("keys_held", "") > 0);
    (bob, agent, server)
}

fn issue_crl(host: &Host, revoked: &str) {
    let ca = "ca -config ca.cnf -md sha256 -cert ca.pem -keyfile ../ca.key";
    if !revoked.is_empty() {
        openssl_at(host, &format!("{ca} -revoke {revoked}"));
    }
    openssl_at(host, &format!("{ca} -gencrl -crldays 1 -out ca.crl"));
}

#[test]
fn a_renewed_crl_that_revokes_the_kme_stops_its_keys_without_a_reload() {
    let lab = Lab::default();
    let (bob, agent, server) = trusting_bob(&lab);
    issue_crl(&bob, "kme.pem");
    agent.wait_for("is revoked");
    assert_eq!(agent.metric("keys_held", ""), 0);
    fetch(&lab.host("alice"), &server).failed();
}

#[test]
fn withdrawn_trust_takes_effect_whatever_becomes_of_our_own_certificate() {
    let other = Lab::default();
    let other = other.site("bob");
    let pin = format!("pin = {:?}", other.pin());
    let ca = format!("ca = {:?}", other.ca());
    let missing = "key = \"missing.key\"";
    for (lines, is_down) in [
        (&[&*pin][..], false),
        (&[&*ca], false),
        (&[&*pin], true),
        (&[&*pin, missing], false),
    ] {
        let lab = Lab::default();
        let bob = lab.host("bob").with_agent("").without_pool();
        let (agent, server) = (Agent::start(&bob), serve(&bob));
        fetch(&lab.host("alice"), &server).succeeded();
        if is_down {
            bob.site.inject(Fault::Down);
        }
        let good = fs::read(bob.settings()).unwrap();
        lines.iter().fold(bob.clone(), |bob, line| bob.kme(line));
        agent.reload();
        bob.site.clear_all();
        fetch(&lab.host("alice"), &server).failed();
        assert_eq!(lab.keys(), (1, 1), "{lines:?}");

        fs::write(bob.settings(), good).unwrap();
        agent.reload();
        let serves = || fetch(&lab.host("alice"), &server).status.success();
        until("trust is back", serves);
    }
}
