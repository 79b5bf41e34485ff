//! What has been learned of one KME.

use std::time::{Duration, Instant};

use super::{Method, Status};
use crate::{Error, ErrorKind};

/// The most keys that [`Kme`](super::Kme) names in one request.
pub const MAX_BATCH: usize = 128;

/// The largest `min_key_size` that [`Kme`](super::Kme) supports, in bits. A full batch of such keys
/// still fits in a reply.
pub const MAX_MIN_KEY_SIZE: u32 = 32_768;

/// How long a batch limit found by trial is believed. A passing fault can look like a limit.
pub(super) const LIMIT_LIFETIME: Duration = Duration::from_secs(600);

/// Once the status has explained a refusal, how long others with the same wording are taken to mean
/// the same.
const VERDICT_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Habits {
    pub(super) draw: Route,
    pub(super) collect: Route,
    /// `max_key_per_request`, if a status gave a usable one.
    pub(super) stated_limit: Option<usize>,
    /// The default key size in bits, if a status gave one.
    key_size: Option<u64>,
    /// `min_key_size` in bits, rounded up to whole bytes, if a status gave a usable one.
    min_key_size: Option<u32>,
    /// Whether the status route has said that it does not exist.
    pub(super) lacks_status: bool,
    /// The last ambiguous refusal without its digits, what it turned out to mean, and until when.
    verdict: Option<(Wording, ErrorKind, Instant)>,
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
        let least = status
            .min_key_size
            .and_then(|bits| u32::try_from(bits).ok());
        let least = least.filter(|&bits| bits <= MAX_MIN_KEY_SIZE);
        self.min_key_size = least.map(|bits| bits.next_multiple_of(8));
    }

    /// The size to ask for, to get keys of at least `bits` bits.
    pub(super) fn size_for(&self, bits: u32) -> u32 {
        bits.max(self.min_key_size.unwrap_or(0))
    }

    /// Whether the status explains a key of `len` bytes where `bits` bits are wanted.
    pub(super) fn explains_length(&self, len: usize, bits: u32) -> bool {
        let (got, least) = (8 * len as u64, self.size_for(bits));
        self.key_size == Some(got) || (least > bits && got >= least.into())
    }

    pub(super) fn verdict_on(&self, refusal: &Error) -> Option<ErrorKind> {
        let (words, kind, until) = self.verdict.as_ref()?;
        (Instant::now() < *until && *words == wording(refusal)).then_some(*kind)
    }

    pub(super) fn learn_verdict(&mut self, refusal: &Error, kind: ErrorKind) {
        self.verdict = Some((wording(refusal), kind, Instant::now() + VERDICT_LIFETIME));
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

/// A refusal's status, and its words without their digits, since counts and times differ from one to
/// the next.
type Wording = (Option<u32>, String);

fn wording(refusal: &Error) -> Wording {
    let words = refusal.kmes_words().unwrap_or_default();
    (
        refusal.status(),
        words.replace(|c: char| c.is_ascii_digit(), ""),
    )
}

/// Whether a status shows enough for a key of `bits` bits, if it shows the stock at all.
pub(super) fn has_stock(status: &Status, bits: u32) -> Option<bool> {
    // Some KMEs report every count and limit as 0.
    let count = status
        .stored_key_count
        .filter(|&count| count > 0 || status.max_key_count != Some(0))?;
    let each = status
        .key_size
        .filter(|&size| size > 0)
        .unwrap_or(bits.into());
    Some(count.saturating_mul(each) >= bits.into())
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
        // Only its wording made it a refusal of our credentials.
        ErrorKind::Refused => error.status() == Some(400),
        _ => is_about_method(error),
    }
}
