//! What is known of a KME as a whole.

mod pace;

use self::pace::Pace;
pub(crate) use self::pace::Sent;
use crate::breaker::Breaker;
use crate::demand::Conditions;
use crate::shared::Block;
use crate::{BatchLimits, KeyApi, KmeConfig, Name, Time};

pub(crate) struct Device {
    pub(crate) name: Name,
    pub(crate) config: KmeConfig,
    pub(crate) breaker: Breaker,
    pub(crate) pace: Pace,
    pub(crate) batch: BatchLimits,
    /// Whether the last UUID that it found was in upper case.
    pub(crate) upper_case_ids: Option<bool>,
    /// Whether it has ever given a status.
    pub(crate) gives_status: bool,
    pub(crate) last_answer: Option<Time>,
    /// The link on which a status last failed.
    pub(crate) last_silent: Name,
}

impl Device {
    pub(crate) fn new(name: Name, config: KmeConfig, block: &mut Block) -> Self {
        // The back end sends fewer if it must, and then reports the real limits.
        let most = if config.api == KeyApi::ById { 128 } else { 1 };
        let (draw, collect) = (most, most);
        Self {
            name,
            config,
            breaker: Breaker::new(block),
            pace: Pace::new(),
            batch: BatchLimits { draw, collect },
            upper_case_ids: None,
            gives_status: false,
            last_answer: None,
            last_silent: Name::default(),
        }
    }

    /// What a stock of up to `limit` keys from this KME depends on.
    pub(crate) fn conditions(&self, batch_limit: usize, limit: usize, now: Time) -> Conditions {
        Conditions {
            now,
            latency: self.pace.latency(),
            batch_limit,
            max_age: self.config.max_key_age,
            max_held_age: self.config.max_held_age,
            limit,
            is_thrifty: false,
        }
    }
}
