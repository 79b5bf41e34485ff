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
        let mut device = Self {
            name,
            config,
            breaker: Breaker::new(block),
            pace: Pace::new(),
            batch: BatchLimits::SINGLE,
            upper_case_ids: None,
            gives_status: false,
            last_answer: None,
            last_silent: Name::default(),
        };
        // The back end sends fewer if it must, and then reports the real limits.
        let (draw, collect) = (128, 128);
        device.set_batch(BatchLimits { draw, collect });
        device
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

    /// A stream gives one key at a time, whatever the back end says.
    pub(crate) fn set_batch(&mut self, limits: BatchLimits) {
        if self.config.api == KeyApi::ById {
            self.batch = limits;
        }
    }
}
