//! Seeded properties of the agent's protocol and the settings parser.

use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use qkdkem_hybrid::{Group, ShareDigest};
use qkdkem_supply::agent::protocol::{Hello, Reply, Request, Terms, payload_len};
use qkdkem_supply::{Reason, Settings};

const PATH: &str = "/site/qkdkem.toml";
const SETTINGS: [&str; 2] = [
    include_str!("../../../tests/fuzz/seeds/settings/full.toml"),
    include_str!("../../../tests/fuzz/seeds/settings/streams.toml"),
];

fn config() -> Config {
    Config {
        cases: 1024,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Config::default()
    }
}

fn group() -> impl Strategy<Value = &'static Group> {
    select(Group::built_in().collect::<Vec<_>>())
}

/// Values at and beyond the edges of every type that a setting has.
fn value() -> impl Strategy<Value = String> {
    let edges = [
        "0",
        "-1",
        "1e308",
        "nan",
        "inf",
        "4294967296",
        "true",
        "[]",
        "{}",
        "[[1]]",
        "\"\"",
        "\"0s\"",
        "\"584942417355y\"",
        "\"\\u0000\"",
        "\"\\u001b[2J\"",
        "\"..\"",
        "1979-05-27",
        "",
    ];
    prop_oneof![
        4 => select(edges.to_vec()).prop_map(str::to_owned),
        2 => "\"\\PC{0,20}\"",
        1 => ".{0,20}",
        1 => (0..3000usize).prop_map(|len| format!("\"{}\"", "é".repeat(len))),
    ]
}

/// Accepted settings are usable, and a refusal is one short line that names a line of the file.
fn check_settings(text: &str) -> Result<(), TestCaseError> {
    match Settings::parse(text, Path::new(PATH)) {
        Ok(settings) => {
            prop_assert!(settings.agent.is_some() || !settings.peers.is_empty());
            prop_assert!(!settings.timeout.is_zero() && !settings.accept_flows.is_empty());
            for rate in settings.key_budget.iter().chain([&settings.lookup_budget]) {
                prop_assert!(
                    rate.per_second.is_normal() && rate.per_second > 0.0 && rate.burst > 0
                );
            }
        }
        Err(error) => {
            let detail = error.detail();
            prop_assert_eq!(error.reason(), Reason::Settings);
            prop_assert!(
                detail.len() <= 2048 && !detail.contains(char::is_control),
                "{}",
                detail
            );
            let place = detail
                .strip_prefix(PATH)
                .and_then(|rest| rest.split(':').nth(1));
            prop_assert!(place.is_some(), "{}", detail);
            let line = place.and_then(|it| it.parse().ok()).unwrap_or(1);
            prop_assert!((1..=text.split('\n').count()).contains(&line), "{}", detail);
        }
    }
    Ok(())
}

#[test]
fn the_samples_are_valid() {
    for text in SETTINGS {
        Settings::parse(text, Path::new(PATH)).unwrap();
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn any_setting_may_have_any_value(text in select(SETTINGS.to_vec()), at: Index, value in value()) {
        let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
        let line = at.get_mut(&mut lines);
        *line = format!("{} = {value}", line.split(" = ").next().unwrap());
        check_settings(&lines.join("\n"))?;
    }

    #[test]
    fn damaged_settings(text in select(SETTINGS.to_vec()), changes in vec(any::<(Index, char)>(), 0..4), cut: Option<Index>) {
        let mut chars: Vec<_> = text.chars().collect();
        for (at, new) in changes {
            *at.get_mut(&mut chars) = new;
        }
        chars.truncate(cut.map_or(usize::MAX, |cut| cut.index(chars.len())));
        check_settings(&String::from_iter(chars))?;
    }

    #[test]
    fn requests_are_read_back(group in group(), digest: [u8; 32], suffix: Vec<u8>, reply: Vec<u8>, peers in vec("\\PC{1,60}", 0..3), retransmits: bool, is_fresh: bool) {
        let terms = Terms { only_peers: peers.into_iter().map(Into::into).collect(), retransmits, is_fresh };
        let hello = Hello { group, digest: ShareDigest(digest), suffix: &suffix };
        for request in [Request::Start(group, hello.digest), Request::Answer(hello), Request::Finish(hello, &reply), Request::Status, Request::Tunnel(&reply)] {
            let frame = request.encode_on(&terms);
            let (header, payload) = frame.split_first_chunk().unwrap();
            prop_assert_eq!(payload_len(*header, payload.len()), Ok(payload.len()));
            prop_assert!(payload_len(*header, payload.len() - 1).is_err());
            prop_assert_eq!(Request::decode(payload), Ok((request, terms.clone())));
        }
    }

    #[test]
    fn replies_are_read_back(key: [u8; 32], bytes: Vec<u8>, holds: bool, reason in select(Reason::ALL), detail: String) {
        for reply in [Reply::Started(&bytes, holds), Reply::Key(&key, &bytes), Reply::Status(&bytes), Reply::Noted, Reply::Failed(reason, &detail)] {
            prop_assert!(Reply::decode(&reply.encode()[4..]) == Ok(reply));
        }
    }

    #[test]
    fn a_message_has_one_encoding(
        kind in select(vec![0, 1, 2, 3, 4, 5, 129, 130, 132]),
        group in group(),
        body in vec(select(vec![0, 1, 255]), 0..48),
        cut: Option<Index>,
    ) {
        let mut payload = [&[1, kind][..], &group.code_point.to_be_bytes(), &body].concat();
        payload.truncate(cut.map_or(usize::MAX, |cut| cut.index(payload.len())));
        if let Ok((request, terms)) = Request::decode(&payload) {
            prop_assert_eq!(&request.encode_on(&terms)[4..], &payload);
        }
        if let Ok(reply) = Reply::decode(&payload) {
            prop_assert_eq!(&reply.encode()[4..], &payload);
        }
    }
}
