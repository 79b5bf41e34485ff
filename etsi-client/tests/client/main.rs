//! The clients against scripted KMEs and against `openssl s_server`, over real mutual TLS.

mod addresses;
mod credentials;
mod fail_over;
mod habits;
mod mock;
mod parsers;
mod pki;
mod redaction;
mod replies;
mod signer;
mod standard;
mod streams;
mod trust;

use std::fmt::Debug;
use std::time::{Duration, Instant};

use etsi_client::{Error, ErrorKind, KeyId};

/// A deadline that only a hang could reach.
fn later() -> Instant {
    within(30_000)
}

fn within(millis: u64) -> Instant {
    Instant::now() + Duration::from_millis(millis)
}

fn ids(names: &[&str]) -> Vec<KeyId> {
    names.iter().map(|name| KeyId::new(name).unwrap()).collect()
}

/// Checks what holds for every message: it names the KME and a fix, on one bounded line.
#[track_caller]
fn assert_well_worded(error: &Error) {
    let text = error.to_string();
    assert!(text.contains("KME") && text.contains("; "), "{text}");
    assert!(
        text.len() < 900 && !text.contains(char::is_control),
        "{text:?}"
    );
}

#[track_caller]
fn fails<T: Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        error.to_string().contains(words),
        "{words:?} is not in: {error}"
    );
    assert_well_worded(&error);
    error
}

async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let deadline = later();
    while !condition().await {
        assert!(Instant::now() < deadline, "the condition never came true");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
