//! Parsing settings from text, for the tests of what they may say.

use std::path::Path;

use qkdkem_supply::{Error, Reason, Settings};

const FILE: &str = "/site/qkdkem.toml";

pub(crate) fn parse(text: &str) -> Result<Settings, Error> {
    Settings::parse(text, Path::new(FILE))
}

/// For each `(from, to, expected)`, replaces the first `from` in `valid` with `to`, and checks
/// that the error names the file and says `expected`.
pub(crate) fn assert_refused(valid: &str, mistakes: &[(&str, &str, &str)]) {
    for (from, to, expected) in mistakes {
        let error = parse(&valid.replacen(from, to, 1)).expect_err(expected);
        assert_eq!(error.reason(), Reason::Settings, "{error}");
        assert!(
            error.detail().starts_with(FILE) && error.detail().contains(expected),
            "{expected}: {error}"
        );
    }
}
