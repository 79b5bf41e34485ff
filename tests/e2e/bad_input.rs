//! A bad KME, share or settings file fails one handshake, says why, and harms nothing else.

use std::fs;
use std::time::Duration;

use qkdkem_supply::Reason;
use qkdkem_tests::*;

/// With a classical group to slip to, were that possible.
const OURS_THEN_CLASSICAL: &str = "qkd_mlkem768:X25519";
const ILLEGAL_PARAMETER: Reply = Reply::Alert(47);

fn field(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind][..], &(value.len() as u16).to_be_bytes(), value].concat()
}

fn host(lab: &Lab, sae_id: &str) -> Host {
    lab.host(sae_id).without_pool().groups(OURS_THEN_CLASSICAL)
}

#[test]
fn a_failing_kme_is_named_at_either_end_and_service_resumes() {
    let openssl = OpenSsl::system();
    for (fault, reason, on_the_client) in [
        (Fault::Down, Reason::KmeUnreachable, true),
        (Fault::Unavailable, Reason::KmeFailed, false),
        (Fault::Empty, Reason::KmeEmpty, false),
        (Fault::RefusesClients, Reason::KmeRefused, true),
        (Fault::Rubbish, Reason::KmeBadReply, true),
        (Fault::Oversized, Reason::KmeBadReply, true),
        (Fault::ZeroKeys, Reason::KmeBadReply, false),
        (Fault::ShortKeys, Reason::KmeBadReply, true),
    ] {
        let lab = Lab::default();
        let (alice, server) = (host(&lab, "alice"), openssl.server(&host(&lab, "bob"), &[]));
        let fetch = || openssl.fetch(&alice, server.port, &[]);
        if on_the_client {
            lab.site("alice").inject(fault.clone());
            fetch().failed().says(reason.text());
            lab.site("alice").clear(fault.clone());
        }
        lab.site("bob").inject(fault.clone());
        fetch().failed();
        server.wait_for(reason.text());
        lab.site("bob").clear(fault.clone());

        let collected = lab.keys().1;
        until("service resumes", || fetch().status.success());
        assert_eq!(lab.keys().1, collected + 1, "{fault}");
    }
}

#[test]
fn a_key_under_another_id_is_refused() {
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let server = openssl.server(&host(&lab, "bob"), &[]);
    lab.site("alice").inject(Fault::WrongIds);
    openssl
        .fetch(&host(&lab, "alice"), server.port, &[])
        .failed()
        .says(Reason::KmeBadReply.text());
}

#[test]
fn a_slow_kme_times_out() {
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let server = openssl.server(&host(&lab, "bob"), &[]);
    let (alice, kme) = (
        host(&lab, "alice").kme("timeout = \"200ms\""),
        lab.site("alice"),
    );
    let times_out = || {
        openssl
            .fetch(&alice, server.port, &[])
            .failed()
            .says(Reason::KmeTimeout.text());
    };
    for fault in [Fault::Hang, Fault::Silent] {
        kme.inject_times(fault, 1);
        times_out();
    }
    kme.set_connection_delay(Duration::from_secs(3600));
    times_out();
}

#[test]
fn an_untrusted_kme_is_never_asked() {
    let (lab, elsewhere, openssl) = (Lab::default(), Lab::default(), OpenSsl::system());
    let server = openssl.server(&host(&lab, "bob"), &[]);
    let alice = host(&lab, "alice").kme(&format!("ca = {:?}", elsewhere.site("alice").ca()));
    openssl
        .fetch(&alice, server.port, &[])
        .failed()
        .says(Reason::KmeUntrusted.text());
    assert_eq!(lab.site("alice").counts().requests.total(), 0);
}

#[test]
fn missing_or_wrong_settings_fail_the_handshake_in_every_version() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let missing = host(&lab, "alice");
        fs::remove_file(missing.settings()).unwrap();
        let good = openssl.server(&host(&lab, "bob"), &[]);
        for (broken, reason, cause) in [
            (missing, Reason::Settings, ".toml"),
            (
                host(&lab, "alice").kme("tiemout = \"1s\""),
                Reason::Settings,
                "tiemout",
            ),
            (
                host(&lab, "alice").with("[[peer"),
                Reason::Settings,
                ".toml:",
            ),
            (
                host(&lab, "alice").kme("key = \"absent.key\""),
                Reason::Credentials,
                "absent.key",
            ),
        ] {
            openssl
                .fetch(&broken, good.port, &[])
                .failed()
                .says(reason.text())
                .says(cause);
            let server = openssl.server(&broken, &[]);
            openssl.fetch(&host(&lab, "bob"), server.port, &[]).failed();
            assert!(server.wait_for(reason.text()).contains(cause) && server.is_running());
        }
        assert_eq!(lab.keys().1, 0);
    }
}

#[test]
fn a_malformed_share_is_refused_by_name_and_costs_no_kme_call() {
    let p256 = "qkd_p256mlkem768";
    let sender = field(1, b"alice");
    let paper = |damage: fn(&mut Vec<u8>)| {
        let mut share = [client_base(PAPER), vec![0; 16]].concat();
        damage(&mut share);
        (PAPER, share)
    };
    let base = |group, damage: fn(&mut Vec<u8>)| {
        let mut base = client_base(group);
        damage(&mut base);
        (group, [&base[..], &[1], &sender].concat())
    };
    let trailer = |parts: &[&[u8]]| (TRIPLE, [client_base(TRIPLE), parts.concat()].concat());
    let cases = [
        (paper(|share| share.truncate(1)), "wrong length"),
        (paper(|share| share.truncate(1184)), "wrong length"),
        (paper(|share| share.push(0)), "wrong length"),
        (paper(|share| share[..3].fill(0xff)), "ML-KEM"),
        // In the client flow too, where the next step would be a lookup.
        (paper(|share| share.fill(0xff)), "ML-KEM"),
        (base(TRIPLE, |base| base[..3].fill(0xff)), "ML-KEM"),
        (base(TRIPLE, |base| base[1184..].fill(0)), "X25519"),
        (base(p256, |base| base[64] ^= 1), "point"),
        (base(p256, |base| base[0] = 2), "point"),
        (base("qkd_p384mlkem1024", |base| base[96] ^= 1), "point"),
        (trailer(&[]), "truncated"),
        (trailer(&[&[2], &sender]), "version"),
        (trailer(&[&[1], &sender[..5]]), "truncated"),
        (trailer(&[&[1], &sender, &sender]), "duplicate"),
        (trailer(&[&[1], &sender, &field(200, &[0; 8192])]), "8192"),
        (trailer(&[&[1], &field(1, &[0xff])]), "trailer"),
        (trailer(&[&[1], &field(200, b"no sender")]), "trailer"),
        (trailer(&[&[1], &field(1, b"mallory")]), "mallory"),
    ];
    let alone = OpenSsl::all().into_iter().map(|openssl| (openssl, false));
    for (openssl, has_agent) in alone.chain([(OpenSsl::system(), true)]) {
        let lab = Lab::default();
        let groups = [PAPER, TRIPLE, p256, "qkd_p384mlkem1024"].join(":");
        let bob = match has_agent {
            true => lab.host("bob").groups(&groups).with_agent(""),
            // Were the supply to start, it would fill this reserve.
            false => lab.host("bob").groups(&groups).with("[pool]\nmin_keys = 1"),
        };
        let _agent = has_agent.then(|| Agent::start(&bob));
        let server = openssl.server(&bob, &[]);
        for ((group, share), cause) in &cases {
            let before = server.text().len();
            assert_eq!(
                send_hello(server.port, group, share),
                ILLEGAL_PARAMETER,
                "{cause}"
            );
            let mut news = String::new();
            until("the server prints its error queue", || {
                news = server.text().split_off(before);
                news.contains(":SSL routines:") && news.ends_with('\n')
            });
            assert!(news.contains(cause), "expected {cause:?} in:\n{news}");
        }
        // An agent asks for its KME's status by itself.
        assert!(has_agent || lab.counts().connections() == 0);
        let requests = lab.site("bob").counts().requests;
        assert_eq!((requests.enc_keys, requests.dec_keys), (0, 0));

        // A field that it does not know is no fault.
        let (group, share) = trailer(&[&[1], &sender, &field(200, b"later")]);
        assert!(matches!(
            send_hello(server.port, group, &share),
            Reply::Share(_)
        ));
        let drawn = if has_agent { 1 } else { 2 };
        until("any reserve is filled", || lab.keys().0 >= drawn);
        assert_eq!(lab.keys(), (drawn, 0));
    }
}
