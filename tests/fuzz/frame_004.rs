//! An ETSI 004 reply: its header, and its payload as each of the three types.

#![no_main]

use etsi_client::v004::{GetKeyReply, MAX_FRAME_LEN, parse};

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    let Some((header, payload)) = frame.split_first_chunk() else {
        return;
    };
    if let Ok(len) = parse::header(*header, 5) {
        assert!(len <= MAX_FRAME_LEN);
    }
    assert!(parse::open_reply(payload).is_err() || matches!(payload.len(), 4 | 304));
    assert!(parse::close_reply(payload).is_err() || payload.len() == 4);
    if let Ok(GetKeyReply::Key(chunk)) = parse::get_key_reply(payload) {
        assert_eq!(
            16 + chunk.key.expose().len() + chunk.metadata.len(),
            payload.len()
        );
    }
});
