//! A token's failures, in words.

use std::fmt::Display;

use cryptoki::error::{Error, RvError};
use etsi_client::tls::SignerError;

pub(super) fn failure(problem: impl Display, fix: impl Display) -> SignerError {
    SignerError {
        problem: problem.to_string(),
        fix: fix.to_string(),
    }
}

pub(super) fn missing() -> SignerError {
    failure(
        "the PKCS#11 token is missing",
        "put it back, or check the URI in `key` and that this user may reach the token",
    )
}

pub(super) fn locked() -> SignerError {
    failure(
        "the PKCS#11 token is locked after too many wrong PINs",
        "have its owner unlock it",
    )
}

pub(super) fn explain(error: Error) -> SignerError {
    let fix = "check the token, and that this user may reach it";
    match error {
        Error::Pkcs11(RvError::TokenNotPresent | RvError::DeviceRemoved, _) => missing(),
        Error::Pkcs11(RvError::PinLocked, _) => locked(),
        Error::Pkcs11(RvError::PinExpired, _) => failure(
            "the PIN of the PKCS#11 token has expired",
            "change it there and in `password_file`",
        ),
        // The library's own text for a code is a paragraph of the standard.
        Error::Pkcs11(code, call) => failure(
            format_args!("the PKCS#11 token failed with {code:?} in {call:?}"),
            fix,
        ),
        other => failure(format_args!("the PKCS#11 library failed: {other}"), fix),
    }
}
