//! The hardware suite keeps to its keys, counts them truly, and fails when it should.

use std::fs;

use qkdkem_tests::hardware::{MAX_KEYS, Report, run};

use super::*;

fn test(a: &Host, b: &Host) -> Report {
    run(&a.settings(), &b.settings())
}

#[test]
fn it_spends_exactly_the_keys_that_it_reports_and_shows_none() {
    for (api, expected) in [(Api::Etsi014, MAX_KEYS), (Api::Etsi004, 8)] {
        let lab = Lab::new(Spec {
            token: Some("s3cret".into()),
            ..Spec::default().api(api)
        });
        // An agent would draw ahead, so the suite must not use one.
        let report = test(&lab.host("alice").with_agent(""), &lab.host("bob"));
        assert!(report.passed(), "{report}");
        assert_eq!(
            (report.keys_spent(), lab.keys()),
            (expected, (expected as u64, expected as u64))
        );
        await_closed_streams(&lab);

        let text = report.to_string();
        assert_eq!(text.matches("both ends used").count(), 4, "{text}");
        let private_key = fs::read_to_string(lab.site("alice").key()).unwrap();
        assert!(!text.contains("s3cret") && !text.contains(private_key.lines().nth(1).unwrap()));
    }
}

#[test]
fn it_stops_early_when_the_chain_is_broken() {
    let lab = Lab::default();
    lab.site("bob").inject(Fault::DifferentKeys);
    let report = test(&lab.host("alice"), &lab.host("bob"));
    assert!(
        !report.passed() && report.to_string().contains("different bytes"),
        "{report}"
    );
    assert_eq!((report.keys_spent(), lab.keys().0), (1, 1));

    let report = run(&lab.dir().join("missing.toml"), &lab.host("bob").settings());
    assert!(
        !report.passed() && report.to_string().contains("missing.toml"),
        "{report}"
    );
}

#[test]
fn a_failed_handshake_is_reported_with_its_reason() {
    let lab = lab_with(Spec::default(), &[Fault::NonUuidIds]);
    let text = test(&lab.host("alice"), &lab.host("bob")).to_string();
    let failures: Vec<_> = text
        .lines()
        .filter(|line| line.contains("**FAILED**"))
        .collect();
    assert_eq!(failures.len(), 2, "{text}");
    assert!(
        failures
            .iter()
            .all(|line| line.contains(PAPER) && line.contains("UUID")),
        "{text}"
    );
}
