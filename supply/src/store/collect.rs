//! Collecting: getting the key that a peer has named. The name may be a stranger's invention.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use etsi_client::{ErrorKind, Key, KeyId};
use tokio::time::sleep_until;

use super::exchange::Exchange;
use super::ledger::Held;
use super::link::{self, Call, Kme, Link};
use super::pool::KEY_BITS;
use super::{Active, Peer};
use crate::budget::Bucket;
use crate::recent::Kind;
use crate::suffix::{self, Named};
use crate::{Error, Origin, Reason};

/// A key may reach this end's KME a little late. It is asked for again at these times.
const RETRIES: [Duration; 3] = [
    Duration::from_millis(30),
    Duration::from_millis(120),
    Duration::from_millis(300),
];

impl Peer {
    /// The key with this ID, which is honoured once.
    pub(super) fn collect(
        self: &Arc<Self>,
        exchange: &mut Exchange,
        named: Named,
    ) -> Result<Held, Error> {
        let (peer, active) = (self.clone(), exchange.active.clone());
        let link = active.link(Origin::Collected)?.clone();
        let id = named.key_id()?;
        self.check_unused(&active, &link, &id)?;
        link.check()?;
        self.check_lookups(&active)?;

        let deadline = link::before(exchange.deadline);
        exchange.call(async move {
            let key = match &link.kme {
                Kme::V014(_) => peer.look_up(&active, &link, &named, deadline).await?,
                Kme::V004(..) => peer.join_stream(&active, &link, &id, deadline).await?,
            };
            peer.enter_collected(&active, &link, &id, key)
        })
    }

    /// Collects announced keys in the background. What is missing costs a KME call later.
    pub(super) async fn collect_ahead(&self, active: &Active, mut ids: Vec<KeyId>) -> Vec<Held> {
        let mut keys = Vec::new();
        let Ok(link) = active.link(Origin::Collected) else {
            return keys;
        };
        ids.retain(|id| self.check_unused(active, link, id).is_ok());
        let mut lookup = Lookup::new(self, active, Instant::now() + active.site.settings.timeout);
        let mut failure = link.check().and_then(|()| self.check_lookups(active)).err();
        while failure.is_none() && !ids.is_empty() {
            let results = self.request(active, link, &ids, lookup.deadline).await;
            let mut missing = None;
            for (id, result) in std::mem::take(&mut ids).into_iter().zip(results) {
                match result.and_then(|key| self.enter_collected(active, link, &id, key)) {
                    Ok(key) => keys.push(key),
                    Err(error) if error.reason() == Reason::KeyNotFound => {
                        ids.push(id);
                        missing = Some(error);
                    }
                    Err(error) => failure = Some(error),
                }
            }
            if let Some(error) = missing {
                // To find which IDs of a batch are missing, each is asked for singly.
                lookup.extra_calls += if ids.len() > 1 { ids.len() } else { 0 };
                failure = failure.or(lookup.retry(error).await.err());
            }
        }
        if let Some(error) = failure {
            active.site.log.error("collecting ahead", &error);
        }
        keys
    }

    async fn look_up(
        &self,
        active: &Active,
        link: &Link,
        named: &Named,
        deadline: Instant,
    ) -> Result<Key, Error> {
        let mut spellings = vec![named.key_id()?];
        if let Named::Uuid(uuid) = named {
            spellings.push(suffix::key_id(&format!("{uuid:X}"))?);
            spellings.dedup();
        }
        let known_case = link.upper_case_ids.get().map(|upper| upper.load(Relaxed));
        if known_case == Some(true) {
            spellings.reverse();
        }

        let mut lookup = Lookup::new(self, active, deadline);
        let mut next = 0;
        loop {
            let id = &spellings[next];
            let error = match self
                .request(active, link, std::slice::from_ref(id), deadline)
                .await
                .pop()
            {
                Some(Ok(key)) => {
                    if matches!(named, Named::Uuid(_)) {
                        let upper = id.as_str().contains(|c: char| c.is_ascii_uppercase());
                        link.upper_case_ids
                            .get_or_init(AtomicBool::default)
                            .store(upper, Relaxed);
                    }
                    return Ok(key);
                }
                Some(Err(error)) => error,
                None => Error::new(Reason::Internal, "the KME client returned no result"),
            };
            next = (next + 1) % spellings.len();
            if next > 0 && error.reason() == Reason::KeyNotFound {
                lookup.misses += 1;
                continue;
            }
            lookup.retry(error).await?;
            if known_case.is_some() {
                spellings.truncate(1);
            }
        }
    }

    async fn request(
        &self,
        active: &Active,
        link: &Link,
        ids: &[KeyId],
        deadline: Instant,
    ) -> Vec<Result<Key, Error>> {
        let kme = match link.v014() {
            Ok(kme) => kme,
            Err(error) => return vec![Err(error)],
        };
        let started = Instant::now();
        let results = kme
            .collect(
                active.site.settings.master_sae_id(self.sae_id()),
                ids,
                KEY_BITS,
                deadline,
            )
            .await;
        let mut errors = results.iter().filter_map(|result| result.as_ref().err());
        let answered = results.iter().any(Result::is_ok);
        link.observe(
            Call::Collect,
            started,
            errors.clone().next().filter(|_| !answered),
        );
        let unconfirmed = errors
            .by_ref()
            .filter(|error| error.kind() != ErrorKind::KeyNotFound && error.may_have_spent_keys());
        self.ledger.unconfirmed.inc_by(unconfirmed.count() as u64);
        results.into_iter().map(|result| Ok(result?)).collect()
    }

    fn enter_collected(
        &self,
        active: &Active,
        link: &Link,
        id: &KeyId,
        key: Key,
    ) -> Result<Held, Error> {
        // Only an ID that the KME has honoured is remembered, so invented ones push nothing out.
        let is_new = link.allows_repeated_keys
            || active
                .site
                .recent_keys
                .insert(Kind::CollectedId, &self.scoped(id));
        let key = self.ledger.enter(active, link, key, Origin::Collected)?;
        is_new.then_some(key).ok_or_else(|| self.replayed(id))
    }

    fn check_unused(&self, active: &Active, link: &Link, id: &KeyId) -> Result<(), Error> {
        match !link.allows_repeated_keys
            && active
                .site
                .recent_keys
                .contains(Kind::CollectedId, &self.scoped(id))
        {
            true => Err(self.replayed(id)),
            false => Ok(()),
        }
    }

    fn check_lookups(&self, active: &Active) -> Result<(), Error> {
        if active
            .site
            .lookup_budget(self.sae_id())
            .is_some_and(|bucket| bucket.available() == 0)
        {
            let detail = format!(
                "too many key IDs sent as {:?} were unknown to the KME; find who sends them, or raise \
                 budget.unknown_ids_per_second",
                self.sae_id()
            );
            return Err(Error::new(Reason::Budget, detail));
        }
        Ok(())
    }

    /// IDs need be unique only within a link. An SAE ID has no NUL. A KME may ignore letter case,
    /// and then one replayed ID would have thousands of spellings.
    fn scoped(&self, id: &KeyId) -> Vec<u8> {
        let id = id.as_str().to_ascii_lowercase();
        [self.sae_id(), "\0", &id].concat().into_bytes()
    }

    fn replayed(&self, id: &KeyId) -> Error {
        let cause =
            "the share is a replay, or the peer's KME repeats IDs; a new handshake gets a new key";
        Error::new(
            Reason::KeyRepeated,
            format!(
                "the key \"{id}\" of {:?} was collected before; {cause}",
                self.sae_id()
            ),
        )
    }
}

/// The tries to find a key. If they fail, each is charged to the peer's lookup budget.
///
/// One that tries again holds a token meanwhile, so the budget also bounds many that run at once.
pub(super) struct Lookup<'a> {
    pub(super) peer: &'a Peer,
    active: &'a Active,
    started: Instant,
    deadline: Instant,
    misses: usize,
    /// Calls beside the tries themselves.
    pub(super) extra_calls: usize,
    holds_token: bool,
}

impl<'a> Lookup<'a> {
    pub(super) fn new(peer: &'a Peer, active: &'a Active, deadline: Instant) -> Self {
        Self {
            peer,
            active,
            started: Instant::now(),
            deadline,
            misses: 0,
            extra_calls: 0,
            holds_token: false,
        }
    }

    /// Waits until the next try is due, or gives up with `error`.
    pub(super) async fn retry(&mut self, error: Error) -> Result<(), Error> {
        self.misses += 1;
        let now = Instant::now();
        // A try that ran into the deadline would look like a KME that hangs.
        let call = (now - self.started) / self.misses as u32;
        let next = RETRIES
            .iter()
            .map(|delay| self.started + *delay)
            .find(|due| *due > now);
        if let Some(due) = next
            .filter(|due| error.reason() == Reason::KeyNotFound && *due + 2 * call < self.deadline)
            && self.hold_token()
        {
            sleep_until(due.into()).await;
            return Ok(());
        }
        // An outage is not the sender's doing.
        if !matches!(error.reason(), Reason::KmeUnreachable | Reason::KmeTimeout)
            && let Some(bucket) = self.budget()
        {
            bucket.charge(self.misses + self.extra_calls);
        }
        Err(error)
    }

    fn hold_token(&mut self) -> bool {
        self.holds_token = self.holds_token || self.budget().is_none_or(|it| it.take(1) == 1);
        self.holds_token
    }

    fn budget(&self) -> Option<Bucket<'a>> {
        self.active.site.lookup_budget(self.peer.sae_id())
    }
}

impl Drop for Lookup<'_> {
    fn drop(&mut self) {
        if let Some(bucket) = self.budget().filter(|_| self.holds_token) {
            bucket.refund(1);
        }
    }
}
