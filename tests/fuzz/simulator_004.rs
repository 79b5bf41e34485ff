//! An ETSI 004 request, as the simulator reads it.

#![no_main]

// The simulator keeps its parser private, so that no client can come to share it.
#[allow(dead_code)]
#[path = "../../simulator/src/etsi004/frame.rs"]
mod frame;

use frame::{Request, Response, Status};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((header, payload)) = bytes.split_first_chunk() else {
        return;
    };
    let (kind, _) = frame::parse_header(*header);
    match Request::parse(kind, payload) {
        Some(Request::Open(open)) => {
            assert_eq!(
                open.source.len() + open.destination.len() + 302,
                payload.len()
            );
            let (status, qos, ksid) = (Status::Success, open.qos, open.ksid);
            let reply = frame::reply(kind, &Response::Stream { status, qos, ksid }.payload());
            assert_eq!(reply.len(), 312);
        }
        Some(Request::GetKey { .. }) => assert_eq!(payload.len(), 24),
        Some(Request::Close(_)) => assert_eq!(payload.len(), 16),
        None => {}
    }
});
