//! The reference's environment variables.

use std::path::Path;

use qkdkem_supply::settings::{Api, Flow};
use qkdkem_supply::{Error, Origin, Settings};

use crate::lab::paper;

const ETSI_014: &[(&str, &str)] = &[
    ("QKD_MASTER_KME_HOSTNAME", "https://a.example"),
    ("QKD_SLAVE_KME_HOSTNAME", "https://b.example"),
    ("QKD_MASTER_SAE", "sae-1"),
    ("QKD_SLAVE_SAE", "sae-2"),
    ("QKD_SLAVE_CERT_PATH", "/b.pem"),
    ("QKD_SLAVE_KEY_PATH", "/b.key"),
    ("QKD_SLAVE_CA_CERT_PATH", "/ca.pem"),
];
const ETSI_004: &[(&str, &str)] = &[
    ("QKD_SOURCE_URI", "client://alice"),
    ("QKD_DEST_URI", "server://kme.example:25575"),
];

fn find(base: &[(&str, &str)], more: &[(&str, &str)]) -> Result<Settings, Error> {
    Settings::find_with(None, &|name| {
        more.iter()
            .chain(base)
            .find(|it| it.0 == name)
            .map(|it| it.1.into())
    })
}

#[test]
fn a_process_needs_only_its_own_role() {
    let settings = find(ETSI_014, &[]).unwrap();
    assert_eq!(
        settings.kme_for(Origin::Collected).unwrap().cert.as_deref(),
        Some(Path::new("/b.pem"))
    );
    assert!(
        settings
            .kme_for(Origin::Drawn)
            .unwrap_err()
            .detail()
            .contains("QKD_MASTER_CERT_PATH: not set")
    );
    assert_eq!(
        (
            &settings.peers[0].sae_id[..],
            settings.master_sae_id("sae-2")
        ),
        ("sae-2", "sae-1")
    );
    assert_eq!(
        (
            settings.flow,
            find(ETSI_014, &[("QKD_KEY_ID_CH", "on")]).unwrap().flow
        ),
        (Flow::Server, Flow::Client)
    );
}

#[test]
fn a_named_file_comes_first() {
    assert!(
        find(ETSI_014, &[("QKDKEM_CONFIG", "/nonexistent.toml")])
            .unwrap_err()
            .detail()
            .contains("/nonexistent.toml")
    );
}

#[test]
fn code_points_can_be_changed_but_not_to_a_standard_one() {
    let code_point = |more: &[_]| find(ETSI_014, more).map(|settings| settings.code_point(paper()));
    let [new, old] = ["QKDKEM_CODEPOINT_MLKEM768", "OQS_CODEPOINT_QKD_MLKEM768"];
    assert_eq!(code_point(&[]), Ok(0x3768));
    assert_eq!(code_point(&[(old, "65072")]), Ok(0xfe30));
    assert_eq!(code_point(&[(old, "65072"), (new, "0xFE31")]), Ok(0xfe31));
    for bad in ["0x1d", "0x11ec", "0x10000", "many"] {
        assert!(
            code_point(&[(new, bad)])
                .unwrap_err()
                .detail()
                .contains(new)
        );
    }
}

#[test]
fn etsi_004_never_falls_back_to_plain_tcp() {
    let consent = "QKDKEM_DANGER_ALLOW_PLAINTEXT";
    for refusal in [&[][..], &[(consent, "0")], &[(consent, "perhaps")]] {
        let error = find(ETSI_004, refusal).unwrap_err();
        assert!(error.detail().contains(consent), "{error}");
    }
    find(&[ETSI_004[0], ("QKD_DEST_URI", "server://localhost")], &[]).unwrap();

    let kme = find(ETSI_004, &[("QKD_QOS_TTL", "60"), (consent, "1")])
        .unwrap()
        .kmes
        .remove(0);
    assert_eq!(kme.api.addresses(), ["tcp://kme.example:25575"]);
    assert!(matches!(kme.api, Api::V004(_, qos) if qos.ttl_s == 60));

    let tls = [
        ("CLIENT_CERT_PEM", "/c.pem"),
        ("CLIENT_CERT_KEY", "/c.key"),
        ("SERVER_CERT_PEM", "/s.pem"),
    ];
    assert_eq!(
        find(ETSI_004, &tls).unwrap().kmes[0].api.addresses(),
        ["tls://kme.example:25575"]
    );
    assert!(
        find(ETSI_004, &tls[..2])
            .unwrap_err()
            .detail()
            .contains("SERVER_CERT_PEM: not set")
    );
}
