//! What a server keeps for one client: a key in service, and the next ones.
//!
//! A session's first key also gives it a secret, by which later hellos prove that it is theirs.
//! Until one has, the session may be a stranger's, and only a signed hello has more spent on it.

use std::collections::VecDeque;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::expansion::{Agreement, Claim, Grant, Limits, Mark, SessionId, secret_info};
use qkdkem_hybrid::trailer::StoreName;

use super::service::{InService, derive};
use super::window::Window;
use crate::ledger::{Held, Input};
use crate::peer::Need;
use crate::{Error, Handle, KeyId, KmeConfig, Result, Time};

/// A key is retired up to this long before its `max_age`, so that it is still valid when the reply
/// arrives.
const MARGIN: Duration = Duration::from_secs(1);

pub(super) struct Session {
    /// The name in the hello that began it. Hellos with that name share its first key, and no other.
    name: Option<StoreName>,
    pub(super) limits: Limits,
    secret: Option<Handle>,
    pub(super) is_proven: bool,
    hellos: Window,
    pub(super) current: Option<InService>,
    /// Whether the client has said that it cannot use the current key. A forged reply can make it
    /// say so, so the key stays in service if no other can be had.
    pub(super) is_in_doubt: bool,
    /// The current key's ID, unless a claim shows that the client holds it.
    pub(super) unconfirmed: Option<KeyId>,
    /// The keys that are to follow. The first is announced.
    pub(super) ahead: VecDeque<Held>,
    /// Whether a draw is under way, and when the last has ended.
    pub(super) is_drawing: bool,
    pub(super) drawn: Time,
    /// When it may draw ahead.
    pub(super) next_draw: Time,
    pub(super) last_hello: Time,
    /// The longest recent pause between hellos, and the longest at which keys are still drawn
    /// ahead.
    pause: Duration,
    max_pause: Duration,
}

/// What the reply says, and the handshake's input.
pub(crate) struct Served {
    pub(crate) input: Input,
    pub(crate) grant: Grant,
    pub(crate) announced: Option<KeyId>,
}

impl Session {
    pub(super) fn new(name: StoreName, limits: Limits, kme: &KmeConfig, now: Time) -> Self {
        Self {
            name: Some(name),
            limits,
            secret: None,
            is_proven: false,
            hellos: Window::default(),
            current: None,
            is_in_doubt: false,
            unconfirmed: None,
            ahead: VecDeque::new(),
            is_drawing: false,
            drawn: now,
            next_draw: now,
            last_hello: now,
            pause: Duration::ZERO,
            max_pause: kme.max_held_age / 3,
        }
    }

    pub(super) fn has_served(&self) -> bool {
        self.secret.is_some()
    }

    /// Whether a hello without a claim may use it. A client collects a key `within` this time, so
    /// only the hellos that were under way by then can lack the claim.
    pub(super) fn is_open_to(&self, ask: (StoreName, Limits), within: Duration, now: Time) -> bool {
        let is_new = |key: &InService| may_be_named(key, now) && key.age(now) <= within;
        (self.name, self.limits) == (Some(ask.0), ask.1)
            && (!self.has_served() || self.current.as_ref().is_some_and(is_new))
    }

    /// Applies a claim if its MAC is right and its hello is not a replay, and says whether it did.
    pub(super) fn honour(
        &mut self,
        claim: &Claim,
        hello: &Agreement,
        digest: &ShareDigest,
        now: Time,
    ) -> bool {
        let mac = (self.secret.as_ref()).map(|it| it.claim_mac(digest, claim, hello));
        let is_right = mac.is_some_and(|mac| verify_slices_are_equal(&mac, &claim.mac).is_ok());
        if !is_right || !self.hellos.insert(hello.number) {
            return false;
        }
        self.pause = (self.pause * 7 / 8).max(now - self.last_hello);
        (self.is_proven, self.last_hello) = (true, now);
        let has_failed =
            |key: &Held| claim.failed != Mark::default() && claim.failed == Mark::of(key.id());
        self.is_in_doubt |= self.current.as_ref().is_some_and(|it| has_failed(&it.held));
        let is_lost = |key: &mut Held| claim.failed != claim.ready && has_failed(key);
        if let Some(key) = self.ahead.pop_front_if(is_lost) {
            // The KMEs may keep keys for less time than this one waited.
            let kept_for = self.limits.max_age.max(key.age(now) / 2);
            self.max_pause = self.max_pause.min(kept_for);
        }
        true
    }

    /// Moves to the next key if renewal is due and the client has it `ready`. If no key can serve,
    /// takes one no older than `fresh` even if the client lacks it, since its KME will still have
    /// it.
    pub(super) fn renew(&mut self, ready: Option<Mark>, fresh: Duration, now: Time) {
        self.retire(now);
        let is_old = |it: &InService| it.age(now) >= it.limits.renew_after;
        let is_needed = self.needs_key();
        let is_due = is_needed || self.current.as_ref().is_some_and(is_old);
        let is_held = |key: &mut Held| is_due && ready == Some(Mark::of(key.id()));
        let is_new = |key: &mut Held| is_needed && (key.age(now) <= fresh || self.drawn == now);
        if let Some(key) = self.ahead.pop_front_if(is_held) {
            self.begin(key, now);
            self.unconfirmed = None;
        } else if let Some(key) = self.ahead.pop_back_if(is_new) {
            self.begin(key, now);
        }
    }

    /// Wipes the key in service if it has reached a limit.
    pub(super) fn retire(&mut self, now: Time) {
        self.current.take_if(|key| {
            key.limits = key.limits.min(self.limits);
            !may_be_named(key, now)
        });
    }

    pub(super) fn needs_key(&self) -> bool {
        self.current.is_none() || self.is_in_doubt
    }

    pub(super) fn begin(&mut self, key: Held, now: Time) {
        self.name.take_if(|_| self.secret.is_some());
        self.unconfirmed = self.has_served().then(|| key.id().clone());
        (self.current, self.is_in_doubt) = (Some(InService::new(key, self.limits, now)), false);
    }

    /// Gives one handshake between these `ends` its input, if a key is in service.
    pub(super) fn serve(
        &mut self,
        (id, ready): (SessionId, Option<Mark>),
        ends: (&str, &str),
        (digest, nonce): (&ShareDigest, [u8; 16]),
        now: Time,
    ) -> Result<Option<Served>> {
        let Some(current) = self.current.as_mut().filter(|_| !self.is_in_doubt) else {
            return Ok(None);
        };
        if self.secret.is_none() {
            let secret = current.held.key.derive(&secret_info(&id));
            self.secret = Some(secret.map_err(Error::Kme)?);
        }
        let grant = Grant {
            session: id,
            limits: current.limits,
            age: current.age(now),
            number: current.uses + 1,
            nonce,
        };
        let key = derive(&current.held, ends, digest, &grant)?;
        let next = self.ahead.front().map(|key| key.id().clone());
        Ok(Some(Served {
            input: current.serve(key, &grant, now),
            grant,
            announced: next.filter(|id| ready.is_some_and(|it| it != Mark::of(id))),
        }))
    }

    /// Whether to draw a key ahead now, and how badly it is needed. It wants one in time for the
    /// renewal. Where hellos are rare it wants a second, so that the reply which moves to one key can
    /// announce the next. Before its first claim it wants one only if the hello `is_trusted`.
    pub(super) fn wants_key(&self, is_trusted: bool, now: Time) -> Option<Need> {
        let current = self.current.as_ref()?;
        let (limits, age) = (current.limits, current.age(now));
        let is_due = age + (limits.renew_after / 2).min(self.max_pause) >= limits.renew_after
            || current.uses >= limits.max_handshakes / 2;
        let wanted = match self.pause {
            pause if pause > self.max_pause => 0,
            pause if pause * 4 > limits.renew_after => 2,
            _ => usize::from(is_due || !self.is_proven),
        };
        let may_draw = (self.is_proven || is_trusted) && !self.is_drawing && self.next_draw <= now;
        // From a quarter of `max_age` on, the alert rules take a key for overdue.
        let need = match age > limits.max_age / 5 || current.uses >= limits.max_handshakes / 2 {
            true => Need::Planned,
            false => Need::EarlyRenewal,
        };
        (may_draw && self.ahead.len() < wanted).then_some(need)
    }

    /// Why a handshake fails when no key could be drawn for it.
    pub(super) fn explain(&self, error: Error) -> Error {
        match error {
            Error::StreamGone(_) => error,
            _ if self.is_proven => Error::ExpansionEnded(error.into()),
            _ => error,
        }
    }
}

fn may_be_named(key: &InService, now: Time) -> bool {
    key.may_serve(now + MARGIN.min(key.limits.max_age / 10))
}
