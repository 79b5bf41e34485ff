//! Settings files as people write and save them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use qkdkem_supply::settings::{Flow, Rate};
use qkdkem_supply::{Error, Settings};

use crate::parsing::{assert_refused, parse};

const CLEAN: &str = r#"sae_id = "alice"
flow = "client"

[kme]
url = "https://kme.example:8443"
ca = "ca.pem"
cert = "/keys/alice.pem"
timeout = "1500ms"

[[peer]]
sae_id = "bob"

[budget]
keys_per_second = 4
"#;

fn load(bytes: impl AsRef<[u8]>) -> Result<String, Error> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("qkdkem.toml");
    fs::write(&path, bytes).unwrap();
    Settings::load(&path)
        .map(|settings| format!("{settings:?}").replace(dir.path().to_str().unwrap(), ""))
}

#[test]
fn values_defaults_and_relative_paths() {
    let settings = parse(CLEAN).unwrap();
    let kme = &settings.kmes[0];
    assert_eq!(
        (&settings.sae_id[..], &settings.peers[0].sae_id[..]),
        ("alice", "bob")
    );
    assert_eq!(
        (settings.flow, &settings.accept_flows[..]),
        (Flow::Client, &[Flow::Server, Flow::Client][..])
    );
    assert_eq!(
        [&kme.ca, &kme.cert].map(|path| path.clone().unwrap()),
        ["/site/ca.pem", "/keys/alice.pem"].map(Path::new)
    );
    assert_eq!(
        [settings.timeout, kme.max_key_age],
        [1500, 60_000].map(Duration::from_millis)
    );
    assert_eq!(
        settings.key_budget,
        Some(Rate {
            per_second: 4.0,
            burst: 20
        })
    );
}

#[test]
fn a_file_as_people_save_or_type_it_means_the_same() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{CLEAN}")
            .encode_utf16()
            .flat_map(unit)
            .collect::<Vec<_>>()
    };
    let variants = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', " \t\n  "),
        format!("\u{feff}{CLEAN}"),
        CLEAN.trim_end().into(),
        CLEAN.replace('"', "'"),
        CLEAN.replace(":8443", ":8443/"),
        CLEAN.replace(":8443", ":8443/api/v1/keys/"),
        CLEAN.replace("https://", ""),
        CLEAN.replace(
            "\"https://kme.example:8443\"",
            "[\" https://kme.example:8443 \"]",
        ),
        CLEAN.replace("\"client\"", "\"Client\""),
        CLEAN.replace("\"bob\"", "\"bob \""),
        CLEAN.replace("[[peer]]", "[peer]"),
        CLEAN.replace("1500ms", "1.5 s"),
        CLEAN.replace("= 4", "= 4.0"),
        CLEAN.replace("[kme]", "[kme]\napi = \"014\""),
    ];
    let variants = variants
        .map(String::into_bytes)
        .into_iter()
        .chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]);
    for variant in variants {
        assert_eq!(
            load(&variant),
            load(CLEAN),
            "{}",
            String::from_utf8_lossy(&variant)
        );
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_fix() {
    let mistakes = [
        ("ca =", "crl =", ":6: a CRL is checked against its CA"),
        (
            "timeout",
            "timout",
            ":8: unknown key `timout`; did you mean `timeout`?",
        ),
        (
            "[[peer]]",
            "[[peers]]",
            ":10: unknown key `peers`; did you mean `peer`?",
        ),
        (
            "ca =",
            "flow =",
            ":6: unknown key `flow`; it belongs at the top of the file",
        ),
        (
            "flow =",
            "url =",
            ":2: unknown key `url`; it belongs under [kme]",
        ),
        (
            "ca =",
            "verify =",
            ":6: unknown key `verify`; the keys here are api, url, ca,",
        ),
        (
            "sae_id = \"bob\"",
            "sae = \"bob\"",
            ":11: unknown key `sae`; did you mean `sae_id`?",
        ),
        ("sae_id = \"bob\"", "", ":10: this section lacks `sae_id`"),
        (
            "\"alice\"",
            "alice",
            "text needs quotes, as in sae_id = \"alice\"",
        ),
        ("\"alice\"", "“alice”", "replace the curly quotes"),
        ("flow =", "flow\u{a0}=", "non-breaking space"),
        ("sae_id", "```toml\nsae_id", "remove the ``` lines"),
        (
            "sae_id",
            "openssl_conf = init\nsae_id",
            "this is an openssl.cnf",
        ),
        ("flow =", "# \0\nflow =", "a NUL byte"),
        (
            "\nflow =",
            "\rflow =",
            ":1: carriage return must be followed by newline",
        ),
        ("\nflow =", "\r\r\nflow =", "end each line with LF or CRLF"),
        ("= 4\n", "= 4\n\x1a", "a stray CR or Ctrl-Z"),
        (
            "flow =",
            "flow = \"server\"\nflow =",
            ":3: duplicate key; keep only one of the two",
        ),
        ("flow =", "; flow =", "a comment starts with #"),
        (
            "[kme]",
            "[kme]\napi = 014",
            "text needs quotes, as in api = \"014\"",
        ),
        ("[kme]", "[kme]\napi = 14", "write api = \"014\" or"),
        ("ca.pem", r"C:\qkd\ca.pem", "write paths with /"),
        ("ca.pem", "~/ca.pem", ":6: ~ and $ are not expanded"),
        ("\"1500ms\"", "2", "write it with quotes and a unit"),
        ("1500ms", "2", ":8: \"2\" is not a time from 1ms to 1h"),
        ("= 4", "= \"4\"", "write \"4\" without its quotes"),
        ("= 4", "= 1,000", "a number without commas"),
        (
            "= 4",
            "= 4\n[pool]\nlookahead = \"no\"",
            "write true or false",
        ),
        ("= 4", "= 0", ":14: 0 is out of range"),
        ("= 4", "= nan", ":14: NaN is out of range"),
        (
            "\"client\"",
            "\"both\"",
            ":2: \"both\" is not a choice here; write \"server\" or \"client\"",
        ),
        ("https://", "http://", ":5: "),
        (
            "https://",
            "tls://",
            ":5: this is an ETSI 004 address; add api = \"004\"",
        ),
        ("ca = \"ca.pem\"", "", "no `ca` or `pin`"),
        (
            "\"bob\"",
            "\"alice\"",
            ":11: \"alice\" is this host's own SAE ID",
        ),
        (
            "[budget]",
            "[[peer]]\nsae_id = \"bob\"\n[budget]",
            ":14: the peer \"bob\" is listed twice",
        ),
        (
            "\"bob\"",
            "\"bob\"\nadmission = \"abc\"",
            ":12: this is not an admission key",
        ),
        (
            "\"bob\"",
            &format!("\"{}\"", "b".repeat(256)),
            ":11: an SAE ID has 1 to 255 bytes",
        ),
        ("[[peer]]\nsae_id = \"bob\"", "", "there is no [[peer]]"),
        ("sae_id = \"alice\"", "", "there is no `sae_id`"),
    ];
    assert_refused(CLEAN, &mistakes);
}

#[test]
fn etsi_004_has_only_the_client_flow() {
    let text = CLEAN.replace("url = \"https", "api = \"004\"\nurl = \"tls");
    let by_default = parse(&text.replace("flow = \"client\"", "")).unwrap();
    assert_eq!(
        (by_default.flow, by_default.accept_flows),
        (Flow::Client, vec![Flow::Client])
    );
    for line in [
        "flow = \"server\"",
        "accept_flows = [\"client\", \"server\"]",
    ] {
        let error = parse(&text.replace("flow = \"client\"", line)).unwrap_err();
        assert!(
            error
                .detail()
                .contains(":2: ETSI 004 cannot run the server flow: both ends must open"),
            "{error}"
        );
    }
}

#[test]
fn a_provider_with_an_agent_needs_only_its_socket() {
    assert_eq!(
        parse("[agent]\nsocket = \"agent.sock\"")
            .unwrap()
            .agent
            .unwrap()
            .socket,
        Path::new("/site/agent.sock")
    );
}

#[test]
fn what_is_not_a_settings_file_is_refused_at_once() {
    let message = |bytes: &[u8]| load(bytes).unwrap_err().to_string();
    assert!(message(&vec![b'#'; (16 << 20) + 1]).contains("limit of 16 MiB"));
    assert!(message(b"sae_id = \"a\"\n# caf\xe9\n").contains("qkdkem.toml:2: this is not UTF-8"));
    assert!(message(b"s\0a\0e\0").contains("this is not UTF-8"));
    for (path, cause) in [
        ("/", "not a regular file"),
        ("/dev/zero", "not a regular file"),
        ("/nonexistent", "No such file"),
    ] {
        assert!(
            Settings::load(Path::new(path))
                .unwrap_err()
                .detail()
                .contains(cause)
        );
    }
}

#[test]
fn a_token_file_may_have_anything_after_its_first_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "secret\n\0rest").unwrap();
    let line = format!("[kme]\ntoken_file = {:?}", file.path());
    let kme = parse(&CLEAN.replace("[kme]", &line))
        .unwrap()
        .kmes
        .remove(0);
    assert_eq!(*kme.token().unwrap().unwrap(), "secret");
}

#[test]
fn the_example_in_the_docs_is_valid() {
    let page = include_str!("../../../../docs/settings.md");
    let example = page
        .split("```toml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    assert_eq!(parse(example).unwrap().peers.len(), 2);
}

#[test]
fn expansion_is_off_unless_it_has_a_max_age() {
    let limits = |lines: &str| {
        let limits = parse(&format!("{CLEAN}[expansion]\n{lines}"))
            .unwrap()
            .expansion
            .unwrap();
        (
            limits.max_age.as_secs(),
            limits.renew_after.as_millis(),
            limits.max_handshakes,
        )
    };
    assert_eq!(parse(CLEAN).unwrap().expansion, None);
    assert_eq!(limits("max_age = '2m'"), (120, 1000, 1_000_000));
    assert_eq!(
        limits("max_age = '1s'\nrenew_after = '1ms'\nmax_handshakes = 1"),
        (1, 1, 1)
    );
}

#[test]
fn the_limits_of_expansion_and_the_pool_have_ranges() {
    for (lines, words) in [
        ("[expansion]", "max_age"),
        ("[expansion]\nmax_age = '999ms'", "from 1s to 1day"),
        ("[expansion]\nmax_age = '25h'", "from 1s to 1day"),
        (
            "[expansion]\nmax_age = '2m'\nrenew_after = '3m'",
            "from 1ms to 2m",
        ),
        (
            "[expansion]\nmax_age = '2m'\nmax_handshakes = 0",
            "from 1 to 1000000000",
        ),
        ("[pool]\nmax_keys = 8\nmin_keys = 9", "from 0 to 8"),
        ("[pool]\nmax_held_age = '25h'", "from 1ms to 1day"),
    ] {
        let error = parse(&format!("{CLEAN}{lines}")).unwrap_err();
        assert!(error.detail().contains(words), "{lines}: {error}");
    }
}

#[test]
fn held_keys_last_an_hour_unless_the_file_limits_the_age_of_keys() {
    let held = |kme: &str, pool: &str| {
        let text = CLEAN.replace("[kme]", &format!("[kme]\n{kme}"));
        let settings = parse(&format!("{text}[pool]\n{pool}")).unwrap();
        assert_eq!(settings.pool.min_keys, 0);
        let ages = (settings.kmes[0].max_held_age, settings.pool.max_held_age);
        (ages.0.as_secs(), ages.1.map(|it| it.as_secs()))
    };
    assert_eq!(held("", ""), (3600, None));
    assert_eq!(held("max_key_age = '20s'", ""), (20, None));
    assert_eq!(
        held("max_key_age = '20s'", "max_held_age = '5m'"),
        (20, Some(300))
    );
}

#[test]
fn up_to_256_peers_can_be_exempt_from_expansion() {
    let exempting = |count| {
        let peer = |n| format!("[[peer]]\nsae_id = 'p{n}'\nexpansion = false\n");
        parse(&format!(
            "{CLEAN}{}",
            String::from_iter((0..count).map(peer))
        ))
    };
    let peers = exempting(256).unwrap().peers;
    assert!(!peers[0].is_exempt && peers[256].is_exempt);
    let error = exempting(257).unwrap_err();
    assert!(error.detail().contains("more than 256 peers"), "{error}");
}

#[test]
fn ten_thousand_peers_with_two_keys_each_load() {
    let key = format!("ed25519:{}=", "A".repeat(43));
    let peer = |n| format!("[[peer]]\nsae_id = \"site-{n}\"\nadmission = [{key:?}, {key:?}]\n");
    let text = CLEAN.to_owned() + &String::from_iter((1..10_000).map(peer));
    assert!(load(text).unwrap().contains("site-9999"));
}

#[test]
fn admission_is_required_and_a_budget_is_a_peers_own_only_if_the_file_says() {
    let usual = parse(CLEAN).unwrap();
    assert!(!usual.requires_admission);
    assert_eq!(usual.key_budget_of(&usual.peers[0]), usual.key_budget);

    let text = CLEAN.replace("\"bob\"", "\"bob\"\nkeys_per_second = 0.5");
    let own = parse(&(text + "[admission]\nrequired = true")).unwrap();
    let budget = own.key_budget_of(&own.peers[0]).unwrap();
    assert!(own.requires_admission);
    assert_eq!((budget.per_second, budget.burst), (0.5, 3));
}

#[test]
fn min_keys_are_refused_if_they_would_expire_within_a_second() {
    let with_age = |age: &str| {
        let text = CLEAN.replace("[kme]", &format!("[kme]\nmax_key_age = '{age}'"));
        parse(&format!("{text}[pool]\nmin_keys = 1"))
    };
    let error = with_age("999ms").unwrap_err();
    assert!(
        error
            .detail()
            .contains("set kme.max_key_age to at least 1s")
    );
    assert!(with_age("1s").is_ok());
}
