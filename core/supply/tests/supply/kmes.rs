//! Settings with several KMEs.

use std::time::Duration;

use qkdkem_supply::settings::Flow;

use crate::parsing::{assert_refused, parse};

const HUB: &str = r#"sae_id = "hub"

[kmes.north]
url = "https://north.example"
ca = "north-ca.pem"
cert = "north.pem"
timeout = "500ms"

[kmes.south]
sae_id = "1"
api = "004"
url = "tcp://localhost:25575"
timeout = "1500ms"

[[peer]]
sae_id = "bob"
kme = "north"
kme_sae_id = "2"

[[peer]]
sae_id = "carol"
kme = "south"
kme_sae_id = "2"
"#;

#[test]
fn each_peer_has_its_kme_and_the_longest_timeout_holds_for_the_host() {
    let settings = parse(HUB).unwrap();
    let links = settings.peers.iter().map(|peer| {
        let kme = settings.kme(&peer.kme).unwrap();
        (&*kme.sae_id, &*peer.kme_sae_id, kme.timeout.as_millis())
    });
    assert_eq!(Vec::from_iter(links), [("hub", "2", 500), ("1", "2", 1500)]);
    assert_eq!(settings.timeout, Duration::from_millis(1500));

    let error = settings.kme("north").unwrap().credentials().err().unwrap();
    assert!(error.detail().starts_with("kmes.north.cert: "), "{error}");
}

#[test]
fn kept_streams_get_a_second_at_least() {
    for (streams, set, used) in [
        ("kept", 400, 1000),
        ("kept", 1500, 1500),
        ("per-handshake", 400, 400),
    ] {
        let text = HUB.replace("1500ms\"", &format!("{set}ms\"\nstreams = {streams:?}"));
        let settings = parse(&text).unwrap();
        assert_eq!(settings.kme("south").unwrap().timeout.as_millis(), used);
        assert_eq!(settings.timeout.as_millis(), used.max(500));
    }
}

#[test]
fn keys_travel_in_clear_only_on_loopback_or_by_consent() {
    const CONSENT: &str = "danger_allow_plaintext = true";
    const TLS: &str = "ca = 'ca.pem'\ncert = 'sae.pem'";
    let (far, ignored) = (Some("over the network in clear"), Some("it ignores"));
    for (url, more, danger) in [
        ("'tcp://127.0.0.1'", "", None),
        (
            "['TCP://LocalHost:1', 'tcp://127.9.9.9', 'tcp://[::ffff:127.0.0.1]']",
            "",
            None,
        ),
        ("'tls://kme.example'", TLS, None),
        ("'tcp://192.0.2.1'", "", far),
        ("'tcp://0.0.0.0'", "", far),
        ("'tcp://[2001:db8::1]'", "", far),
        ("'tcp://localhost.example'", "", far),
        ("'tcp://127.0.0.1.example'", "", far),
        ("['tcp://localhost', 'tcp://kme.example']", "", far),
        ("['tls://kme.example', 'tcp://kme.example']", TLS, far),
        ("['tls://localhost:1', 'tcp://localhost:2']", TLS, ignored),
        ("'tcp://localhost'", TLS, ignored),
        ("'tcp://localhost'", "token_file = 'token'", ignored),
    ] {
        for (section, peer) in [("kme", ""), ("kmes.lab", "kme = 'lab'")] {
            let text = format!(
                "sae_id = 'a'\n[[peer]]\nsae_id = 'b'\n{peer}\n[{section}]\napi = '004'\nurl = {url}\n{more}\n"
            );
            match (parse(&text), danger) {
                (Ok(_), None) => {}
                (Err(error), Some(danger)) => {
                    let fix = format!("add {CONSENT} under [{section}]");
                    let parts = [":7: ", danger, &fix];
                    assert!(
                        parts.iter().all(|it| error.detail().contains(it)),
                        "{error}"
                    );
                }
                (result, _) => panic!("{text}: {result:?}"),
            }
            let warnings = parse(&(text + CONSENT)).unwrap().exposed_secrets();
            let is_unused = !more.is_empty() && !url.contains("tls://");
            assert_eq!(
                warnings.len(),
                usize::from(is_unused),
                "{url}: {warnings:?}"
            );
        }
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_section() {
    let many = (0..255).map(|n| format!("[kmes.k{n}]\napi = '004'\nurl = 'tcp://[::1]:1'\n"));
    let too_many = format!("{}[[peer]]", String::from_iter(many));
    let mistakes = [
        (
            "kme = \"south\"",
            "kme = \"sout\"",
            ":22: there is no KME called \"sout\"; add its [kmes.NAME], or set kme = \"north\" or \"south\"",
        ),
        (
            "kme = \"south\"",
            "",
            ":21: this peer uses [kme], which is missing",
        ),
        (
            "kme = \"south\"",
            "kme = \"north\"",
            ":23: \"2\" is already the name of the peer \"bob\" at [kmes.north]",
        ),
        (
            "\"1\"",
            "\"2\"",
            ":23: \"2\" is already the name of this host at [kmes.south]",
        ),
        (
            "kmes.north",
            "kmes.default",
            ":3: \"default\" is the name of [kme]",
        ),
        (
            "kmes.north",
            "kmes.\"a b\"",
            ":3: \"a b\" cannot name a KME",
        ),
        ("kmes.north", "kme.north", ":3: this is not a KME's section"),
        (
            "[kmes.north]",
            "[[kmes]]",
            ":3: this is not a KME's section",
        ),
        ("kmes.north", "kmes", ":5: this is not a KME's section"),
        (
            "[[peer]]",
            "[kme]\ntimeout = \"9s\"\n[[peer]]",
            "other KMEs inherit nothing",
        ),
        ("kmes.south", "kmes.north", ":9: duplicate key"),
        (
            "kmes.south",
            "kme",
            ":10: unknown key `sae_id`; it belongs at the top",
        ),
        (
            "url = \"https://north.example\"",
            "",
            ":3: [kmes.north] has no `url`",
        ),
        ("cert = \"north.pem\"", "", ":4: [kmes.north] has no `cert`"),
        (
            "api = \"004\"",
            "",
            ":12: this is an ETSI 004 address; add api = \"004\" under [kmes.south]",
        ),
        (
            "ca =",
            "kme_sae_id =",
            ":5: unknown key `kme_sae_id`; it belongs under a [[peer]]",
        ),
        (
            "[[peer]]",
            &too_many,
            ":777: there are more KMEs than the limit of 256",
        ),
    ];
    assert_refused(HUB, &mistakes);
}

#[test]
fn a_client_reaches_its_first_peer_by_default_and_a_server_accepts_all() {
    let (rest, carol) = HUB.split_at(HUB.rfind("[[peer]]").unwrap());
    let carol_first = rest.replace("[[peer]]", &format!("{carol}[[peer]]"));
    let kept = carol_first.replace("api =", "streams = \"kept\"\napi =");
    let explicit = format!("flow = \"server\"\n{carol_first}");
    for (text, flow, conflict) in [
        (
            HUB,
            Flow::Server,
            Some("[kmes.south] have only the client flow"),
        ),
        (&explicit, Flow::Server, Some("cannot reach them")),
        (&carol_first, Flow::Client, Some("reaches only \"carol\"")),
        (&kept, Flow::Server, None),
    ] {
        let settings = parse(text).unwrap();
        assert_eq!(settings.flow, flow);
        assert_eq!(settings.accept_flows, [Flow::Server, Flow::Client]);
        match (&settings.flow_conflicts()[..], conflict) {
            ([], None) => {}
            ([line], Some(expected)) if line.contains(expected) => {}
            other => panic!("{other:?}"),
        }
    }

    let only_carol = explicit.split("[[peer]]\nsae_id = \"bob\"").next().unwrap();
    let error = parse(only_carol).unwrap_err();
    assert!(
        error.detail().contains("\"kept\" under [kmes.south]"),
        "{error}"
    );
}

#[test]
fn a_provider_with_an_agent_may_leave_the_kmes_out() {
    let peers = &HUB[HUB.find("[[peer]]").unwrap()..];
    let text = format!("[agent]\nsocket = \"a.sock\"\n[kme]\ntimeout = \"9s\"\n{peers}");
    assert_eq!(parse(&text).unwrap().timeout, Duration::from_secs(9));
}
