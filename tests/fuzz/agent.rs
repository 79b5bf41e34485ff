//! A message on the agent's socket has one encoding.

#![no_main]

use qkdkem_supply::agent::protocol::{Reply, Request};

libfuzzer_sys::fuzz_target!(|payload: &[u8]| {
    if let Ok((request, terms)) = Request::decode(payload) {
        assert_eq!(&request.encode_on(&terms)[4..], payload);
    }
    match Reply::decode(payload) {
        // An unknown reason's code is not kept.
        Ok(Reply::Failed(_, detail)) => assert_eq!(detail.as_bytes(), &payload[3..]),
        Ok(reply) => assert_eq!(&reply.encode()[4..], payload),
        Err(_) => {}
    }
});
