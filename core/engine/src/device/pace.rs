//! How many calls a KME can take, found by trying.
//!
//! Two numbers hold calls back: a window of calls under way at once, and a gap between their starts.
//! A KME that queues calls shows it by answering later, which narrows the window. One that turns
//! calls away narrows the window and widens the gap. Both relax again while it keeps up.

use std::time::Duration;

use crate::Time;

const FIRST_WINDOW: usize = 2;
const MAX_WINDOW: usize = 32;
/// After a sign of overload, the window widens by one call in this time, and not with each answer.
const CAUTIOUS_STEP: Duration = Duration::from_secs(1);
/// How long a sign of overload is remembered.
const CAUTION: Duration = Duration::from_secs(30);
/// After this long without a refusal, the gap closes quickly.
const CALM: Duration = Duration::from_secs(2);
/// The gap is halved for each time this long by which a pause between calls exceeds it.
const IDLE: Duration = Duration::from_millis(500);
const MIN_GAP: Duration = Duration::from_millis(10);
const MAX_GAP: Duration = Duration::from_millis(1100);

#[derive(Default)]
pub(crate) struct Pace {
    window: usize,
    gap: Duration,
    /// The pause after a refusal. It doubles until a call is answered.
    back_off: Duration,
    pub(crate) next_send: Time,
    /// When overload was last seen. A refusal of a call sent before then is not counted again.
    overloaded: Option<Time>,
    widened: Time,
    /// How long a call takes lately.
    latency: Duration,
    /// How long a draw, and any other call for keys, takes when no other is under way.
    unloaded_draw: Duration,
    unloaded_other: Duration,
}

/// The circumstances in which a call was sent.
#[derive(Clone, Copy)]
pub(crate) struct Sent {
    pub(crate) at: Time,
    /// How many other calls were under way.
    pub(crate) others: usize,
}

impl Pace {
    pub(crate) fn new() -> Self {
        Self {
            window: FIRST_WINDOW,
            ..Self::default()
        }
    }

    pub(crate) fn allows(&self, under_way: usize, now: Time) -> bool {
        under_way < self.window && self.next_send <= now
    }

    /// How long it takes from wanting a call until its answer.
    pub(crate) fn latency(&self) -> Duration {
        self.latency + self.gap
    }

    /// When a call counts as stuck. It then gives up its place in the window, so that one link
    /// that hangs cannot hold up the others.
    pub(crate) fn overdue_after(&self, timeout: Duration) -> Duration {
        let usual = match self.latency {
            Duration::ZERO => Duration::from_secs(1),
            latency => (latency * 3).max(Duration::from_millis(250)),
        };
        usual.min((timeout / 2).max(self.latency * 3 / 2))
    }

    /// How long new requests wait for a call under way, so that they can follow it as one batch. It
    /// leaves them enough of their timeout for their own call.
    pub(crate) fn merge_for(&self, timeout: Duration) -> Duration {
        let spare = timeout.saturating_sub(self.latency) / 3;
        spare.min(self.overdue_after(timeout))
    }

    pub(crate) fn call_sent(&mut self, now: Time) {
        // A gap that held nothing back came from other workers' calls, or from trouble that is over.
        let pauses = (now - self.next_send).div_duration_f64(IDLE) as u32;
        self.gap /= 2u32.saturating_pow(pauses);
        self.next_send = self.next_send.max(now + self.gap);
    }

    /// Notes any answer that is not a refusal for overload.
    pub(crate) fn answered(&mut self, sent: Sent, now: Time) {
        if self.is_news(sent) {
            self.back_off = Duration::ZERO;
        }
        let is_calm = self.overloaded.is_none_or(|time| now - time > CALM);
        self.gap = match self.gap - self.gap / if is_calm { 3 } else { 32 } {
            gap if gap > MIN_GAP / 10 && self.is_cautious(now) => gap,
            _ => Duration::ZERO,
        };
    }

    /// Notes how long a successful call for keys took.
    pub(crate) fn delivered(&mut self, is_draw: bool, sent: Sent, timeout: Duration, now: Time) {
        let took = now - sent.at;
        // Quick to rise and slow to fall, since too small a pool makes handshakes wait.
        self.latency = match self.latency {
            Duration::ZERO => took,
            latency if took > latency => (latency + took) / 2,
            // So great a difference comes from trouble that is over.
            latency if took * 4 < latency => (latency + took) / 2,
            latency => (latency * 7 + took) / 8,
        };
        let unloaded = match is_draw {
            true => &mut self.unloaded_draw,
            false => &mut self.unloaded_other,
        };
        if unloaded.is_zero() {
            *unloaded = took;
        } else if sent.others == 0 {
            *unloaded = (*unloaded + took) / 2;
        }

        let usual = *unloaded;

        // If a call takes much of the timeout, widen the window at once: by steps it would be too
        // late.
        if !self.is_cautious(now) {
            let batches = self.latency.div_duration_f64(self.merge_for(timeout)) as usize;
            self.window = self.window.max(batches.saturating_add(2).min(MAX_WINDOW));
        }

        // A short queue at the KME keeps it busy. A long one eats the handshakes' time.
        let tolerated = usual * 5 / 2 + Duration::from_millis(25);
        let tolerated = tolerated.min((timeout / 2).max(usual * 5 / 4));
        if took > tolerated && sent.others > 0 {
            let fitting = (sent.others + 1) as f64 * tolerated.div_duration_f64(took);
            self.narrow(fitting as usize, now);
        } else if sent.others >= self.window / 2
            && took <= usual * 3 / 2 + Duration::from_millis(25)
        {
            // Only a call that did not queue shows room for more.
            let step = CAUTIOUS_STEP.max(took * 10);
            if !self.is_cautious(now) || now - self.widened >= step {
                self.window = MAX_WINDOW.min(self.window + 1);
                self.widened = now;
            }
        }
    }

    /// Notes that the KME refused a call, perhaps because of our others.
    pub(crate) fn turned_away(&mut self, sent: Sent, now: Time) {
        if !self.is_news(sent) {
            return;
        }
        if self.back_off.is_zero() {
            self.gap = (self.gap * 3 / 2).clamp(MIN_GAP, MAX_GAP);
        }
        self.back_off = (self.back_off * 2).clamp(self.gap, MAX_GAP);
        self.next_send = now + self.back_off;
        // If no other call was under way, the limit is on the rate, and the gap deals with that.
        let others = Some(sent.others).filter(|it| *it > 0);
        self.narrow(others.unwrap_or(self.window), now);
    }

    fn narrow(&mut self, window: usize, now: Time) {
        self.window = window.clamp(1, self.window);
        (self.overloaded, self.widened) = (Some(now), now);
    }

    fn is_news(&self, sent: Sent) -> bool {
        self.overloaded.is_none_or(|time| sent.at > time)
    }

    /// Whether calls that can wait should leave room. Its queue may have been long from the first.
    pub(crate) fn is_busy(&self, now: Time) -> bool {
        self.is_cautious(now) || self.latency > Duration::from_millis(250)
    }

    /// Whether the KME has shown signs of overload lately.
    pub(crate) fn is_cautious(&self, now: Time) -> bool {
        self.overloaded.is_some_and(|time| now - time < CAUTION)
    }
}
