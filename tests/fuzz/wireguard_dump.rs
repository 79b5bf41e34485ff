//! What is read from `wg show INTERFACE dump` comes from the line of the peer that was asked for.

#![no_main]

use qkdkem_wireguard::dump::Dump;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(dump) = Dump::find(text, "B") {
        let is_its_line = |line: &&str| line.split('\t').next() == Some("B");
        let line = text.lines().skip(1).find(is_its_line).unwrap();
        assert!(line.starts_with(&format!("B\t{}\t", dump.preshared_key)));
        for [_, value] in dump.settings {
            assert!(line.split('\t').any(|it| it == value) && value != "(none)");
        }
    }
});
