//! A trailer that is accepted keeps to the limits, and means the same when written again.

#![no_main]

use qkdkem_hybrid::trailer::{MAX_ANNOUNCED, MAX_ID_LEN, MAX_LEN, MAX_OFFERS, Trailer};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(trailer) = Trailer::decode(bytes) else {
        return;
    };
    assert!(bytes.len() <= MAX_LEN && (1..=MAX_ID_LEN).contains(&trailer.sender.len()));
    assert!(trailer.offers.len() <= MAX_OFFERS && trailer.announced.len() <= MAX_ANNOUNCED);
    // Admission takes the signed bytes to be all that comes before the signature.
    assert!(
        trailer
            .admission
            .is_none_or(|it| bytes.ends_with(&it.signature))
    );
    let again = trailer.encode().unwrap();
    assert_eq!(Trailer::decode(&again).unwrap(), trailer);
});
