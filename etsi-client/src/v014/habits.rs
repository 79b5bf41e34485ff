//! What has been learned of one KME.

use std::time::{Duration, Instant};

use super::{MAX_BATCH, Method, Status};
use crate::{Error, ErrorKind};

/// How long a batch limit found by trial is believed. A passing fault can look like a limit.
pub(super) const LIMIT_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(super) struct Habits {
    pub(super) draw: Route,
    pub(super) collect: Route,
    /// `max_key_per_request`, if a status gave a usable one.
    pub(super) stated_limit: Option<usize>,
    /// The default key size in bits, if a status gave one.
    pub(super) key_size: Option<u64>,
    /// Whether the status route has answered, if only to say that it does not exist.
    pub(super) asked_status: bool,
    /// Whether a draw has brought keys of the size asked for.
    pub(super) size_is_read: bool,
    /// After the store ran dry, batches start from one key and double.
    pub(super) ramp: Option<usize>,
}

/// What is known of `enc_keys` or of `dec_keys`.
#[derive(Debug, Default)]
pub(super) struct Route {
    /// The method to use, once one has been seen to be understood.
    pub(super) method: Option<Method>,
    /// A batch limit found by trial, and when it lapses.
    limit: Option<(usize, Instant)>,
}

impl Habits {
    pub(super) fn learn_status(&mut self, status: &Status) {
        let stated = status.max_key_per_request.filter(|&limit| limit > 0);
        self.stated_limit = stated.and_then(|limit| limit.try_into().ok());
        self.key_size = status.key_size;
    }

    pub(super) fn draw_limit(&self) -> usize {
        self.limit(&self.draw)
    }

    pub(super) fn collect_limit(&self) -> usize {
        match self.collect.method {
            Some(Method::Get) => 1,
            _ => self.limit(&self.collect),
        }
    }

    fn limit(&self, route: &Route) -> usize {
        let found = route
            .limit
            .filter(|&(_, until)| Instant::now() < until)
            .map(|(limit, _)| limit);
        [found, self.stated_limit]
            .into_iter()
            .flatten()
            .fold(MAX_BATCH, usize::min)
    }
}

impl Route {
    pub(super) fn learn_limit(&mut self, limit: usize, lifetime: Duration) {
        self.limit = Some((limit, Instant::now() + lifetime));
    }
}

/// Whether the KME may have refused only because too many keys were named.
pub(super) fn may_be_batch_limit(error: &Error) -> bool {
    error.kind() == ErrorKind::Rejected && matches!(error.status(), Some(400 | 413 | 422))
}

/// Whether the KME does not allow the method at all.
pub(super) fn is_about_method(error: &Error) -> bool {
    matches!(error.status(), Some(405 | 501))
}

/// Whether the KME may have refused only because the request was a POST.
pub(super) fn may_want_get(error: &Error) -> bool {
    match error.kind() {
        ErrorKind::Rejected => error.status() != Some(429),
        _ => is_about_method(error),
    }
}
