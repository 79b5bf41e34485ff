//! Settings are usable, or are refused in one line that names the file. The same text is also
//! read as the reference's environment variables, `NAME=value` on each line.

#![no_main]

use std::path::Path;

use qkdkem_supply::Settings;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match Settings::parse(text, Path::new("/site/qkdkem.toml")) {
        Ok(settings) => {
            let may_lack_peers = settings.agent.is_some() || settings.requires_admission;
            assert!(may_lack_peers || !settings.peers.is_empty());
            assert!(!settings.timeout.is_zero() && !settings.accept_flows.is_empty());
            assert!(
                settings
                    .key_budget
                    .is_none_or(|it| it.per_second > 0.0 && it.burst > 0)
            );
        }
        Err(error) => {
            assert!(error.detail().starts_with("/site/qkdkem.toml:"), "{error}");
            assert!(!error.detail().contains(char::is_control), "{error}");
        }
    }

    let variable = |name: &str| {
        let mut pairs = text.lines().filter_map(|line| line.split_once('='));
        // This one would have a file read.
        let found = pairs.find(|(key, _)| *key == name && name != "QKDKEM_CONFIG");
        found.map(|(_, value)| value.into())
    };
    if text.contains("QKD_") {
        let _ = Settings::find_with(None, &variable);
    }
});
