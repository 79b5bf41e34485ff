//! The body of an ETSI 014 reply, as a status, as keys and as a refusal.

#![no_main]

use etsi_client::v014::parse::{Call, key_container, refusal, status};
use etsi_client::{Error, KeyId};

/// The KME's text reaches a log only as part of one short line.
fn check(error: &Error) {
    let line = error.to_string();
    assert!(
        line.len() < 4096 && !line.contains(char::is_control),
        "{line:?}"
    );
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let _ = status(body).inspect_err(check);
    for delivered in key_container(body)
        .inspect_err(check)
        .iter()
        .flat_map(|it| &it.keys)
    {
        assert!((1..=KeyId::MAX_LEN).contains(&delivered.key.id.as_str().len()));
        assert!(delivered.key.bytes.expose().iter().any(|byte| *byte != 0));
    }
    let code = [302, 400, 401, 403, 404, 405, 422, 500, 503][body.len() % 9];
    for call in [Call::Status, Call::Draw, Call::Collect] {
        check(&refusal(call, code, false, body));
    }
});
