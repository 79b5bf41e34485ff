//! No bytes crash the reader of audit lines, and it never takes a torn line for a whole one.

#![no_main]

use qkdkem_supply::audit::Line;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let bytes = bytes.trim_ascii();
    if Line::parse(bytes).is_ok() {
        assert!(Line::parse(&bytes[..bytes.len() - 1]).is_err());
        assert!(Line::parse(&bytes[..bytes.len() / 2]).is_err());
    }
});
