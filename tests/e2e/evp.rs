//! The groups as plain KEMs, and their secrets as seen from outside the provider.

use qkdkem_hybrid::{Group, Side};
use qkdkem_tests::*;

/// Each of our groups, with the name that OpenSSL 3.5 gives the KEM that it is built on.
const BUILT_ON: [(&str, &str); 6] = [
    ("qkd_mlkem512", "ML-KEM-512"),
    ("qkd_mlkem768", "ML-KEM-768"),
    ("qkd_mlkem1024", "ML-KEM-1024"),
    ("qkd_x25519mlkem768", "X25519MLKEM768"),
    ("qkd_p256mlkem768", "SecP256r1MLKEM768"),
    ("qkd_p384mlkem1024", "SecP384r1MLKEM1024"),
];

fn pair(openssl: &OpenSsl, lab: &Lab, flow: &str) -> [Kem; 2] {
    let hosts = [lab.host("alice").flow(flow), lab.host("bob")].map(Host::without_pool);
    let program = openssl.compile("kem", &hosts[0]);
    hosts.map(|host| Kem::start(&program, &host))
}

fn latest_key(lab: &Lab) -> Vec<u8> {
    lab.key(lab.key_ids().last().unwrap()).unwrap()
}

#[test]
fn two_saes_agree_on_a_secret_that_ends_in_the_kmes_key() {
    for openssl in OpenSsl::all() {
        for flow in ["server", "client"] {
            let lab = Lab::default();
            let [mut alice, mut bob] = pair(&openssl, &lab, flow);
            for (done, group) in (1..).zip([PAPER, TRIPLE]) {
                let public = alice.keygen(group);
                let requests = lab.counts().requests();
                bob.call(&format!("sizes {group} {}", hex::encode(&public)))
                    .unwrap();
                assert_eq!(lab.counts().requests(), requests);

                let (ciphertext, secret) = bob.encapsulate(group, &public).unwrap();
                assert_eq!(alice.decapsulate(&ciphertext).unwrap(), secret);
                assert!(secret.ends_with(&latest_key(&lab)));
                assert!(
                    alice.decapsulate(&ciphertext).is_err(),
                    "a key served twice"
                );
                assert_eq!(lab.keys(), (done, done));
            }
        }
    }
}

#[test]
fn the_papers_shares_end_in_the_keys_uuid() {
    for flow in ["server", "client"] {
        let lab = Lab::default();
        let [mut alice, mut bob] = pair(&OpenSsl::system(), &lab, flow);
        let public = alice.keygen(PAPER);
        let (ciphertext, _) = bob.encapsulate(PAPER, &public).unwrap();
        let id = hex::decode(lab.key_ids()[0].replace('-', "")).unwrap();
        assert_eq!(
            public[1184..],
            if flow == "client" {
                id.clone()
            } else {
                vec![0; 16]
            }
        );
        assert_eq!(ciphertext[1088..], id);
    }
}

/// OpenSSL's own KEM takes the place of ours at one end, and then at the other.
#[test]
fn the_secret_is_openssls_own_followed_by_the_kmes_key() {
    let Some(openssl) = OpenSsl::version("3.5") else {
        return;
    };
    let lab = Lab::default();
    let [mut alice, mut bob] = pair(&openssl, &lab, "server");
    for (group, standard) in BUILT_ON {
        let base_len = |side| Group::named(group).unwrap().base_len(side);
        let ours = alice.keygen(group);
        let (base, suffix) = ours.split_at(base_len(Side::Client));
        let (reply, _) = bob.encapsulate(group, &ours).unwrap();
        let (ciphertext, secret) = bob.encapsulate(standard, base).unwrap();
        let spliced = [&ciphertext, &reply[base_len(Side::Server)..]].concat();
        assert_eq!(
            alice.decapsulate(&spliced),
            Ok([secret, latest_key(&lab)].concat()),
            "{group}"
        );

        let theirs = [&alice.keygen(standard), suffix].concat();
        let (reply, secret) = bob.encapsulate(group, &theirs).unwrap();
        let first = alice.decapsulate(&reply[..base_len(Side::Server)]).unwrap();
        assert_eq!(secret, [first, latest_key(&lab)].concat(), "{group}");
    }
}

#[test]
fn a_client_refuses_a_malformed_reply_without_calling_its_kme() {
    let lab = Lab::default();
    let [mut alice, mut bob] = pair(&OpenSsl::system(), &lab, "server");
    type Damage = fn(&mut Vec<u8>);
    let cases: [(&str, Damage); 7] = [
        (PAPER, |reply| reply.truncate(1088)),
        (PAPER, |reply| reply.push(0)),
        (PAPER, |reply| reply[1088..].fill(0)),
        (TRIPLE, |reply| reply[1088..1120].fill(0)),
        (TRIPLE, |reply| reply[1120] = 2),
        (TRIPLE, |reply| reply.truncate(reply.len() - 1)),
        ("qkd_p256mlkem768", |reply| reply[64] ^= 1),
    ];
    for (case, (group, damage)) in cases.into_iter().enumerate() {
        let (mut reply, _) = bob.encapsulate(group, &alice.keygen(group)).unwrap();
        damage(&mut reply);
        let reason = alice.decapsulate(&reply).unwrap_err();
        assert!(
            reason.contains("invalid key share") || reason.contains("QKD flow"),
            "{case}: {reason}"
        );
    }
    assert_eq!(lab.site("alice").counts().connections, 0);
}

#[test]
fn in_the_client_flow_the_server_may_echo_the_id_or_zeros_and_nothing_else() {
    let lab = Lab::default();
    let [mut alice, mut bob] = pair(&OpenSsl::system(), &lab, "client");
    for (byte, accepted) in [(0, true), (1, false)] {
        let (mut reply, secret) = bob.encapsulate(PAPER, &alice.keygen(PAPER)).unwrap();
        reply[1088..].fill(byte);
        assert_eq!(alice.decapsulate(&reply).ok(), accepted.then_some(secret));
    }
}
