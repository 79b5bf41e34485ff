//! Draws and collects keys in whatever way a device accepts.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use super::client::check_size;
use super::habits::{
    Habits, LIMIT_LIFETIME, MAX_BATCH, Route, has_stock, is_about_method, may_be_batch_limit,
    may_want_get,
};
use super::refusal::{settled, shows_fault};
use super::{Address, Client, KeyContainer, KeyRequest, Method, Status};
use crate::tls::Credentials;
use crate::{Error, ErrorKind, Key, KeyBytes, KeyId};

/// How long a limit on collecting is kept. It is short, since one malformed ID looks the same.
const COLLECT_LIMIT_LIFETIME: Duration = Duration::from_secs(10);

/// One KME, at one address or several. Calls may run concurrently.
///
/// It learns from refusals, which cost no key: how many keys a request may name (apart for
/// drawing and collecting), how small a key may be, and whether to use POST or GET.
///
/// Addresses are tried in order, each with an equal share of the time left. One that failed is
/// passed over, and probed in the background until it answers again. A draw that has been sent
/// is never repeated, so while another address remains, one that has not yet answered is first
/// asked for its status. With a single address a draw is one request.
#[derive(Debug)]
pub struct Kme {
    client: Client,
    habits: Mutex<Habits>,
}

impl Kme {
    /// Makes a client, without connecting. See [`Client::new`] for `token`.
    pub fn new(
        addresses: &[Address],
        credentials: &Credentials,
        token: Option<&str>,
    ) -> Result<Self, Error> {
        let client = Client::with_addresses(addresses, credentials, token)?;
        Ok(Self {
            client,
            habits: Mutex::default(),
        })
    }

    /// The status of the link to `peer`, which also teaches the batch limit. A KME without this
    /// route gives [`ErrorKind::Rejected`], and may still deliver keys.
    pub async fn status(&self, peer: &str, deadline: Instant) -> Result<Status, Error> {
        let status = self.client.status(peer, deadline).await;
        let mut habits = self.habits();
        match &status {
            Ok(status) => habits.learn_status(status),
            Err(error) if error.kind() == ErrorKind::Rejected => {}
            Err(_) => return status,
        }
        habits.asked_status = true;
        habits.lacks_status = status.as_ref().is_err_and(|e| e.status() != Some(429));
        status
    }

    /// Whether the KME may have restarted, and so forgotten the keys drawn, since this was last
    /// asked.
    ///
    /// The sign is that a KME which rarely closes connections closed one that had just been in use,
    /// and then answered again.
    pub fn take_sign_of_restart(&self) -> bool {
        let addresses = self.client.link.transports();
        addresses.filter(|it| it.take_sign_of_restart()).count() > 0
    }

    /// When the KME's certificate expires, once a call has been answered over TLS. With several
    /// addresses, it is the earliest of the certificates that they last presented.
    pub fn peer_not_after(&self) -> Option<SystemTime> {
        self.client.link.peer_not_after()
    }

    /// How many keys one draw can get, as far as is known. It is at most [`MAX_BATCH`].
    pub fn draw_limit(&self) -> usize {
        self.habits().draw_limit()
    }

    /// How many IDs one request can name, as far as is known. It is at most [`MAX_BATCH`].
    pub fn collect_limit(&self) -> usize {
        self.habits().collect_limit()
    }

    /// Draws 1 to `up_to` keys of `bits` bits for `peer`, by one successful request.
    ///
    /// The batch shrinks if the KME refuses its size or has too few keys, so
    /// [`ErrorKind::OutOfKeys`] means that there was not even one. A refusal that could mean
    /// either that or a fault is settled by the status route. From a KME whose smallest key is
    /// longer, both ends use the first `bits` bits of one.
    pub async fn draw(
        &self,
        peer: &str,
        up_to: usize,
        bits: u32,
        deadline: Instant,
    ) -> Result<Vec<Key>, Error> {
        let mut number = {
            let habits = self.habits();
            up_to
                .min(habits.draw_limit())
                .min(habits.ramp.unwrap_or(MAX_BATCH))
        };
        let method = self.habits().draw.method.unwrap_or_default();
        let mut too_many = false;
        // Each of these allows one more try, and once only.
        let (mut may_resize, mut may_have_refilled) = (true, true);
        let container = loop {
            let size = self.habits().size_for(bits);
            let mut error = match self.enc_keys(peer, number, size, deadline).await {
                Ok(container) => break container,
                Err(error) => error,
            };
            let mut has_keys_now = false;
            if number == 1 && error.is_ambiguous() {
                let (kind, has_stock) = self.settle(&error, peer, size, deadline).await;
                // The store that the status shows may have been empty a moment before.
                has_keys_now = has_stock && error.kind() != ErrorKind::Server;
                error = settled(&error, kind);
            } else if may_be_batch_limit(&error) {
                self.ask_status_once(peer, deadline).await;
            }
            let wants_longer = self.habits().size_for(bits) != size;
            if !error.may_have_spent_keys()
                && ((wants_longer && std::mem::take(&mut may_resize))
                    || (has_keys_now && std::mem::take(&mut may_have_refilled)))
            {
                continue;
            }
            if error.kind() == ErrorKind::OutOfKeys {
                self.habits().ramp = Some(1);
            }
            number = match error.kind() {
                _ if number <= 1 || error.may_have_spent_keys() => return Err(error),
                ErrorKind::OutOfKeys | ErrorKind::Server => 1,
                _ if may_be_batch_limit(&error) => self.fewer(peer, number, deadline).await,
                // The store may hold fewer keys than that.
                _ if error.is_ambiguous() => {
                    self.habits().ramp = Some(1);
                    1
                }
                _ => return Err(error),
            };
            too_many = may_be_batch_limit(&error);
        };
        {
            let mut habits = self.habits();
            habits.ramp = habits
                .ramp
                .map(|ramp| ramp.max(2 * number))
                .filter(|&ramp| ramp < MAX_BATCH);
            // If the method had to change, the refusals may have been about that alone.
            if too_many && habits.draw.method == Some(method) {
                habits.draw.learn_limit(number, LIMIT_LIFETIME);
            }
        }
        let keys = self.fit(container, peer, bits, deadline).await;
        let mut habits = self.habits();
        match &keys {
            Ok(_) => habits.size_is_read = true,
            // Some read `size` only from a body and others only from a query: try the other next.
            Err(_) if !habits.size_is_read => {
                habits.draw.method = habits.draw.method.map(Method::other);
            }
            Err(_) => {}
        }
        keys
    }

    /// Collects keys of `bits` bits that `peer` drew: one result for each ID, in order.
    ///
    /// It calls [`collect_batch`](Self::collect_batch) until a batch fails, and from then on with one
    /// ID at a time. An ID that is not found is not asked for again, though a key may reach this KME
    /// a moment after the peer drew it.
    pub async fn collect(
        &self,
        peer: &str,
        ids: &[KeyId],
        bits: u32,
        deadline: Instant,
    ) -> Vec<Result<Key, Error>> {
        let (mut results, mut found, mut most) = (Vec::new(), Vec::new(), MAX_BATCH);
        while let Some(id) = ids.get(results.len()) {
            let (earlier, rest) = ids.split_at(results.len());
            // A KME gives each key once, so only the first mention of an ID can have it.
            let is_new = |id: &&KeyId| {
                !earlier
                    .iter()
                    .chain(found.iter().map(|key: &Key| &key.id))
                    .any(|it| it.names_same_key(id))
            };
            if !is_new(&id) {
                results.push(take(&mut found, id).ok_or_else(left_out));
                continue;
            }
            let batch = Vec::from_iter(rest.iter().filter(is_new).take(most).cloned());
            let is_single = batch.len().min(self.collect_limit()) == 1;
            match self.collect_batch(peer, &batch, bits, deadline).await {
                Ok(keys) => found.extend(keys),
                Err(error) if !is_about_an_id(&error) => {
                    let outcome = |id| take(&mut found, id).ok_or_else(|| error.clone());
                    results.extend(rest.iter().map(outcome));
                }
                Err(error) if is_single => results.push(Err(error)),
                Err(_) => most = 1,
            }
        }
        // Some KMEs word their limit as "not found".
        if most == 1 && results.iter().all(Result::is_ok) {
            self.habits().collect.learn_limit(1, COLLECT_LIMIT_LIFETIME);
        }
        results
    }

    /// Collects as many of the first `ids` as one request can name, and gives at least one key.
    ///
    /// Unlike [`collect`](Self::collect), it leaves it to the caller to find which ID of a batch
    /// is [`ErrorKind::KeyNotFound`], and to ask again for those that the reply lacks.
    pub async fn collect_batch(
        &self,
        peer: &str,
        ids: &[KeyId],
        bits: u32,
        deadline: Instant,
    ) -> Result<Vec<Key>, Error> {
        let mut seen = HashSet::new();
        let is_new = |id: &&KeyId| seen.insert(id.as_str().to_ascii_lowercase());
        let limit = self.collect_limit();
        let mut batch: Vec<_> = ids.iter().filter(is_new).take(limit).cloned().collect();
        let mut was_refused = false;
        let mut keys = loop {
            let size = match self.dec_keys(peer, &batch, bits, deadline).await {
                Ok(keys) => break keys,
                Err(error) if batch.len() <= 1 => return Err(error),
                Err(error) if may_be_batch_limit(&error) => {
                    self.fewer(peer, batch.len(), deadline).await
                }
                Err(error) if may_want_get(&error) => 1,
                Err(error) => return Err(error),
            };
            batch.truncate(size);
            was_refused = true;
        };
        if was_refused {
            let route = &mut self.habits().collect;
            route.learn_limit(batch.len(), COLLECT_LIMIT_LIFETIME);
        }
        let keys: Vec<_> = batch.iter().filter_map(|id| take(&mut keys, id)).collect();
        match keys.is_empty() {
            true => Err(left_out()),
            false => Ok(keys),
        }
    }

    async fn enc_keys(
        &self,
        peer: &str,
        number: usize,
        bits: u32,
        deadline: Instant,
    ) -> Result<KeyContainer, Error> {
        let request = KeyRequest {
            number: Some(number),
            size: Some(bits),
            ..KeyRequest::default()
        };
        let send = |method| {
            self.client
                .enc_keys_of_any_size(peer, &request, method, deadline)
        };
        let may_switch = |error: &Error| number == 1 || !may_be_batch_limit(error);
        self.by_either_method(|habits| &mut habits.draw, may_switch, send)
            .await
    }

    async fn dec_keys(
        &self,
        peer: &str,
        ids: &[KeyId],
        bits: u32,
        deadline: Instant,
    ) -> Result<Vec<Key>, Error> {
        let request = ids.iter().cloned().collect();
        let send = |method| self.client.dec_keys(peer, &request, method, deadline);
        let container = match ids {
            [_] => {
                self.by_either_method(|habits| &mut habits.collect, |_| true, send)
                    .await?
            }
            _ => send(Method::Post).await?,
        };
        self.fit(container, peer, bits, deadline).await
    }

    /// Sends by the method known to work, or else by POST. After a refusal that may be about the
    /// method, tries the other.
    async fn by_either_method<F: Future<Output = Result<KeyContainer, Error>>>(
        &self,
        route: fn(&mut Habits) -> &mut Route,
        may_switch: impl Fn(&Error) -> bool,
        send: impl Fn(Method) -> F,
    ) -> Result<KeyContainer, Error> {
        let known = route(&mut self.habits()).method;
        let mut method = known.unwrap_or_default();
        let mut outcome = send(method).await;
        if let Err(error) = &outcome
            && (is_about_method(error) || (known.is_none() && may_want_get(error)))
            && may_switch(error)
        {
            method = method.other();
            outcome = send(method)
                .await
                .map_err(|second| more_telling(error, second));
        }
        if was_understood(&outcome) {
            route(&mut self.habits()).method = Some(method);
        }
        outcome
    }

    /// Decides whether an ambiguous refusal of one key means an empty store or a fault, from the
    /// status or else from its wording. Also returns whether the status showed keys in stock.
    async fn settle(
        &self,
        refusal: &Error,
        peer: &str,
        bits: u32,
        deadline: Instant,
    ) -> (ErrorKind, bool) {
        let known = {
            let habits = self.habits();
            let by_wording = habits.lacks_status.then_some(refusal.kind());
            habits.verdict_on(refusal).or(by_wording)
        };
        if let Some(kind) = known {
            return (kind, false);
        }
        let fault = match refusal.kind() {
            ErrorKind::Rejected => ErrorKind::Rejected,
            _ => ErrorKind::Server,
        };
        let kind = match self.status(peer, deadline).await {
            Ok(status) => match has_stock(&status, bits) {
                // This verdict is not kept, since the KME may be empty the next time.
                Some(true) => return (fault, true),
                Some(false) => ErrorKind::OutOfKeys,
                None => refusal.kind(),
            },
            Err(error) if shows_fault(&error) => return (fault, false),
            Err(_) => refusal.kind(),
        };
        self.habits().learn_verdict(refusal, kind);
        (kind, false)
    }

    /// The next batch size to try after `refused`: the stated limit if it is lower, or else half.
    async fn fewer(&self, peer: &str, refused: usize, deadline: Instant) -> usize {
        self.ask_status_once(peer, deadline).await;
        match self.habits().stated_limit {
            Some(limit) if limit < refused => limit,
            _ => refused / 2,
        }
    }

    /// Checks the size of each key. A KME that ignores `size` sends its default, and some have
    /// no keys so short. If its status confirms either, both ends can use the start of a longer key.
    async fn fit(
        &self,
        container: KeyContainer,
        peer: &str,
        bits: u32,
        deadline: Instant,
    ) -> Result<Vec<Key>, Error> {
        let wanted = bits.div_ceil(8) as usize;
        let mut keys: Vec<Key> = container
            .keys
            .into_iter()
            .map(|delivered| delivered.key)
            .collect();
        for key in &mut keys {
            let len = key.bytes.expose().len();
            if len > wanted {
                self.ask_status_once(peer, deadline).await;
                if self.habits().explains_length(len, bits) {
                    key.bytes = KeyBytes::copy_from(&key.bytes.expose()[..wanted]);
                    key.bytes.check_not_blank()?;
                }
            }
            check_size(key, bits)?;
        }
        Ok(keys)
    }

    async fn ask_status_once(&self, peer: &str, deadline: Instant) {
        if !self.habits().asked_status {
            // Without a status, the limits are found by trial.
            let _ = self.status(peer, deadline).await;
        }
    }

    fn habits(&self) -> MutexGuard<'_, Habits> {
        crate::lock(&self.habits)
    }
}

/// Removes the key named `id`, and gives it the caller's spelling.
fn take(keys: &mut Vec<Key>, id: &KeyId) -> Option<Key> {
    let at = keys.iter().position(|key| key.id.names_same_key(id))?;
    Some(Key {
        id: id.clone(),
        bytes: keys.swap_remove(at).bytes,
    })
}

/// Whether a failed lookup may be the fault of one ID, so that others could still be found.
fn is_about_an_id(error: &Error) -> bool {
    matches!(
        (error.kind(), error.status()),
        (ErrorKind::KeyNotFound, _) | (ErrorKind::Rejected, Some(400 | 422))
    )
}

fn was_understood(outcome: &Result<KeyContainer, Error>) -> bool {
    match outcome {
        Ok(_) => true,
        // A bare 404 may be about the route as well as the key.
        Err(error) => {
            matches!(error.kind(), ErrorKind::OutOfKeys | ErrorKind::KeyNotFound)
                && error.status() != Some(404)
        }
    }
}

/// Of the refusals of the two methods, the one that is not merely about the method.
fn more_telling(first: &Error, second: Error) -> Error {
    match may_want_get(&second) && !is_about_method(first) {
        true => first.clone(),
        false => second,
    }
}

fn left_out() -> Error {
    Error::new(
        ErrorKind::KeyNotFound,
        "the KME has no such key: it is unknown, used or expired",
        "check that both ends use linked KMEs, and ask for each key once",
    )
}
