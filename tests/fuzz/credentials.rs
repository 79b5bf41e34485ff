//! Certificate and key files in every format, and the one-line forms of pins, keys and addresses.

#![no_main]

use etsi_client::tls::{Identity, Pin, Trust};
use etsi_client::{v004, v014};
use qkdkem_supply::admission::PublicKey;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    // `scripts/fuzz.sh` encrypts its seeds with this password.
    if let Ok(identity) = Identity::from_bytes(file, None, Some("word")) {
        let _ = identity.certificate();
    }
    if let Ok(trust) = Trust::new(Some(file), None, Vec::new()) {
        let _ = trust.with_crl(file).map(|trust| trust.crl_next_update());
    }

    let Ok(text) = str::from_utf8(file) else {
        return;
    };
    let _ = (text.parse::<Pin>(), text.parse::<PublicKey>());
    if let Ok(address) = text.parse::<v014::Address>() {
        assert_eq!(address.to_string().parse().ok(), Some(address));
    }
    if let Ok(address) = text.parse::<v004::Address>() {
        assert_eq!(address.to_string().parse().ok(), Some(address));
    }
});
