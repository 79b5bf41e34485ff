//! A service's `openssl.cnf`: the doctor's check of it, and a mandatory default property.

use std::fs;

use qkdkem_tests::*;
use serde_json::Value;

const FIPS: &str =
    "[openssl_init]\nalg_section = algorithms\n[algorithms]\ndefault_properties = fips=yes\n";

/// The doctor's verdict on the file in `OPENSSL_CONF`, and its words.
fn examine(service: &Service) -> (String, String) {
    let mut doctor = service.command(qkdkem().get_program().to_str().unwrap());
    doctor
        .args(["doctor", "--json", "--config"])
        .arg(service.host.settings());
    let output = doctor.output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let check = report["checks"].as_array().unwrap().last().unwrap();
    assert_eq!(check["check"], "openssl.cnf");
    assert_eq!(
        output.status.success(),
        check["verdict"] != "failed",
        "{report}"
    );
    (
        check["verdict"].as_str().unwrap().to_owned(),
        check["message"].to_string(),
    )
}

#[test]
fn the_doctor_reports_a_file_that_cannot_give_qkd_or_allows_more() {
    let mixed = format!("Groups = {TRIPLE}:X25519");
    let cases = [
        (
            "",
            "ok",
            "gives qkd_x25519mlkem768, and nothing without QKD",
        ),
        (&mixed, "failed", "also allows X25519"),
        ("Groups = X25519", "failed", "allows no QKD group"),
        (
            "MinProtocol = TLSv1.2\nProtocol = ALL",
            "failed",
            "allows TLS 1.2",
        ),
        (
            "Options = AllowNoDHEKEX",
            "failed",
            "resume without a new key",
        ),
        (FIPS, "failed", "mandatory default property"),
        (
            "[openssl_init]\nproviders = p\n[p]\nqkdkem = qkdkem_section",
            "failed",
            "the default provider",
        ),
        (
            "[qkdkem_section]\nmodule = /missing.so",
            "failed",
            "does not load qkdkem",
        ),
        (
            "[qkdkem_section]\nconfig = /missing",
            "failed",
            "settings that it names",
        ),
        ("stray line", "failed", "missing equal sign in line"),
    ];
    for openssl in [Some(OpenSsl::system()), OpenSsl::version("4")]
        .iter()
        .flatten()
    {
        let lab = Lab::default();
        let service = Service::new(&lab, "bob", openssl).unlocked();
        // In this flow, a client's hello alone would draw a key.
        service.host.clone().flow("client");
        let cnf = service.read("openssl.cnf") + ".include later.cnf\n";
        fs::write(service.dir.join("openssl.cnf"), cnf).unwrap();
        for (later, verdict, words) in cases {
            fs::write(service.dir.join("later.cnf"), format!("{later}\n")).unwrap();
            let found = examine(&service);
            assert!(
                found.0 == verdict && found.1.contains(words),
                "{} {later}: {found:?}",
                openssl.name
            );
        }
        fs::write(service.dir.join("later.cnf"), "").unwrap();
        let prefers = service
            .read("openssl.cnf")
            .replace(&format!("Groups = {TRIPLE}"), &mixed);
        fs::write(service.dir.join("openssl.cnf"), prefers).unwrap();
        assert_eq!(examine(&service).0, "warning");
        assert!(examine(&service.classical()).1.contains("cannot read"));
        assert_eq!(lab.keys(), (0, 0));
    }
}

#[test]
fn a_mandatory_property_stops_tls_instead_of_dropping_qkd() {
    let lab = Lab::default();
    let service = |site| Service::new(&lab, site, &OpenSsl::system()).unlocked();
    let (alice, server) = (service("alice"), service("bob").classical().s_server(&[]));
    let mut cc = alice.command("cc");
    cc.args(["-Wall", "-Werror", "-shared", "-fPIC", "-o", "like_fips.so"]);
    run(cc.arg(root().join("tests/c/like_fips.c")).arg("-lcrypto")).succeeded();
    let cnf = format!(
        "{}{FIPS}[provider_section]\nlike_fips = like_fips\n\
         [like_fips]\nmodule = {}/like_fips.so\nactivate = 1\n",
        alice.read("openssl.cnf"),
        alice.dir.display()
    );
    let fetch = |cnf: &str| {
        fs::write(alice.dir.join("openssl.cnf"), cnf).unwrap();
        alice.s_client(server.port, &[])
    };
    fetch(&cnf).failed().says("unable to fetch drbg");
    // Without our guard, OpenSSL 3.0 uses a classical group.
    let unguarded = cnf
        .replace("random = random_section", "")
        .replace("config_diagnostics = 1", "");
    fetch(&unguarded).succeeded().says("200 ok");
    assert_eq!(lab.keys(), (0, 0));

    // An optional property leaves QKD as it was.
    let server = service("bob").s_server(&[]);
    fs::write(
        alice.dir.join("openssl.cnf"),
        cnf.replace("= fips=yes", "= ?fips=yes"),
    )
    .unwrap();
    alice.s_client(server.port, &[]).succeeded().says("200 ok");
    assert_eq!(lab.keys(), (1, 1));
}
