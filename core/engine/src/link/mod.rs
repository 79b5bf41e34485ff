//! All that is kept for a KME's link to one peer.

mod lookup;
mod lookups;
mod pool;
mod streams;
mod workers;

use std::time::Duration;

pub(crate) use self::lookup::{Lookup, Named, Purpose};
pub(crate) use self::lookups::Lookups;
pub(crate) use self::pool::Pool;
pub use self::streams::position_of;
pub(crate) use self::streams::{Role, Spare, Streams, key_id};
use crate::breaker::Breaker;
use crate::context::Context;
use crate::ledger::{Held, Stream};
use crate::shared::Block;
use crate::{Error, Failure, Key, KeyId, Name, Stock, Time, expansion, lookahead};

/// Others use the KME too, so we hold at most its store's capacity divided by this.
const STORE_SHARE: u64 = 5;
/// The most keys held while the size of the KME's store is unknown: before the KME has been asked,
/// and after it has failed to say.
const LIMIT_UNASKED: usize = 2;
const LIMIT_UNSTATED: usize = 32;
/// The longest pause between tries to learn that size.
const MAX_STATUS_PAUSE: Duration = Duration::from_secs(600);
/// Fewer refusals in a row than this never count as an outage.
const MIN_REFUSALS: u32 = 4;

pub(crate) struct Link<K> {
    pub(crate) name: Name,
    pub(crate) pool: Pool<K>,
    pub(crate) announced: lookahead::Server<K>,
    pub(crate) sessions: expansion::Sessions<K>,
    pub(crate) lookups: Lookups,
    pub(crate) streams: Streams<K>,
    pub(crate) breaker: Breaker,
    pub(crate) status: Status,
    /// Whether a handshake has got a key on it.
    pub(crate) has_served: bool,
    /// When the KME began to turn its calls away, and how often it has since.
    refusals: Option<(Time, u32)>,
}

/// What the KME has said of its store, and when to ask again.
#[derive(Default)]
pub(crate) struct Status {
    pub(crate) stock: Option<Stock>,
    /// Whether the metrics would like a new reading.
    pub(crate) is_wanted: bool,
    pub(crate) next_try: Time,
    failures: u32,
}

/// How urgent a call is. Within a rank, the oldest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    /// It asks for the size of the store, which a pool must know before it can grow.
    StoreSize,
    /// A handshake waits for it.
    Waiting,
    /// It gets keys ahead of need.
    Ahead,
    /// It is unlikely to help a handshake.
    Spare,
}

/// A call's end, as its link sees it.
pub(crate) struct Ended<K> {
    pub(crate) result: Result<Delivered<K>, Failure>,
    /// Whether those who wait for a failed call should get another.
    pub(crate) may_retry: bool,
    pub(crate) sent: Time,
    pub(crate) has_same_settings: bool,
    pub(crate) has_same_kme: bool,
}

/// An answer that has been entered in the ledger, which refuses repeated keys.
pub(crate) enum Delivered<K> {
    Stock(Stock),
    Keys(Vec<(KeyId, Result<Held<K>, Error>)>),
    Stream(Stream),
}

impl<K: Key> Link<K> {
    pub(crate) fn new(cx: &Context<K>, name: &Name) -> Self {
        let block = &mut cx.block_for(name);
        Self {
            name: name.clone(),
            pool: Pool::new(block, cx.config.key_budget_of(name), cx.config.kme_of(name)),
            announced: lookahead::Server::default(),
            lookups: Lookups::new(block, &cx.config, name),
            sessions: expansion::Sessions::default(),
            streams: Streams::new(name, cx.config.kme_of(name)),
            breaker: Breaker::new(block),
            status: Status::default(),
            has_served: false,
            refusals: None,
        }
    }

    /// The most keys drawn ahead of need, pooled and announced together.
    pub(crate) fn limit(&self, cx: &Context<K>) -> usize {
        let share = match self.status.stock.map(|stock| stock.capacity) {
            Some(Some(capacity @ 1..)) => {
                usize::try_from(capacity / STORE_SHARE).unwrap_or(usize::MAX)
            }
            None if self.status.failures == 0 => LIMIT_UNASKED,
            _ => LIMIT_UNSTATED,
        };
        share.max(1).min(cx.config.max_keys)
    }

    pub(crate) fn expire(&mut self, cx: &mut Context<K>) {
        self.pool.expire(cx.now);
        self.announced
            .expire(cx.config.kme_of(&self.name).max_held_age, cx.now);
        self.sessions.expire(cx, &self.name);
        self.pool.keeps_reserve = self.sessions.has_proven();
        self.streams.expire(cx);
    }

    /// Says whether one more stream can be kept in this role. If it replaces the stream that this
    /// end draws from, the pool is dropped, since its keys came from the old one.
    pub(crate) fn make_room_for_stream(&mut self, role: &Role, insists: bool, now: Time) -> bool {
        let draws = matches!(role, Role::Drawing { .. });
        let has_room =
            !(draws && self.pool.waiting() > 0) && self.streams.make_room(role, insists, now);
        if has_room && draws {
            self.pool.clear();
        }
        has_room
    }

    /// Notes an answer, and says whether it ended an outage.
    pub(crate) fn answered(&mut self, is_for_keys: bool, now: Time) -> bool {
        if is_for_keys {
            self.refusals = None;
        }
        let ends_outage = self.breaker.answered(is_for_keys, now);
        if ends_outage {
            self.pool.clear();
        }
        ends_outage
    }

    /// Whether keys that were asked for now would probably not come.
    pub(crate) fn is_in_trouble(&self) -> bool {
        self.breaker.in_outage() || self.refusals.is_some()
    }

    /// Notes a refusal, and says whether refusals have gone on for less than `patience`.
    pub(crate) fn is_briefly_refused(&mut self, patience: Duration, now: Time) -> bool {
        let (since, count) = self.refusals.get_or_insert((now, 0));
        *count += 1;
        *count < MIN_REFUSALS || now - *since < patience
    }

    pub(crate) fn reconfigure(&mut self, cx: &mut Context<K>, has_same_kme: bool) {
        self.breaker.retry();
        self.refusals = None;
        if !has_same_kme {
            self.breaker = Breaker::new(&mut Block::private());
            self.status = Status::default();
        }
        let limit = if has_same_kme { cx.config.max_keys } else { 0 };
        self.announced
            .truncate(if cx.config.lookahead { limit } else { 0 });
        self.pool.reconfigure(
            cx.config.key_budget_of(&self.name),
            cx.config.kme_of(&self.name),
            limit - self.announced.len(),
        );
        self.lookups.reconfigure(&cx.config);
        self.streams.reconfigure(cx, has_same_kme);
        if !has_same_kme || cx.config.expansion_with(&self.name).is_none() {
            self.sessions.clear(cx);
        }
        self.expire(cx);
    }

    pub(crate) fn start_over(&mut self, cx: &mut Context<K>, error: &Error) {
        self.pool.clear();
        self.announced.truncate(0);
        self.sessions.clear(cx);
        self.lookups.fail_all(cx, error);
        self.streams.end_all(cx, error);
    }

    /// Whether anything waits for a call.
    pub(crate) fn has_queue(&self) -> bool {
        self.pool.waiting() > 0
            || !self.lookups.is_empty()
            || self.streams.backlog() > 0
            || self.status.is_wanted
    }

    pub(crate) fn backlog(&self) -> usize {
        self.pool.waiting() + self.lookups.len() + self.streams.backlog()
    }
}

impl Status {
    pub(crate) fn call_ended(&mut self, stock: Option<Stock>, now: Time) {
        self.stock = stock.or(self.stock);
        self.failures += u32::from(stock.is_none());
        let pause = Duration::from_millis(500 << self.failures.min(11));
        self.next_try = now + pause.min(MAX_STATUS_PAUSE);
    }
}
