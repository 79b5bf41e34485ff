//! What the end of a call means for its lookups, any of whose IDs may be a stranger's invention.
//!
//! A KME refuses a whole batch for one unknown ID, so such a batch is halved until that ID is
//! alone. It is then asked for a few more times, since a key may reach this end's KME late.

use std::time::Duration;

use super::Source;
use crate::context::Context;
use crate::device::Device;
use crate::ledger::Held;
use crate::link::lookup::{Lookup, Purpose};
use crate::link::work::{Delivered, Ended};
use crate::loss::push_bounded;
use crate::{Cause, Delivery, Error, Failure, KeyApi, KeyId, Result, Time};

/// An unknown ID counts from this long after its hello at the latest, so that a long timeout does
/// not prolong the refusals.
const LATEST_CHARGE: Duration = Duration::from_secs(2);
/// How many unknown IDs a server tells the peer of.
const MAX_UNKNOWN: usize = 4;

impl Source {
    pub(crate) fn call_ended(
        &mut self,
        cx: &mut Context,
        device: &mut Device,
        batch: Vec<Lookup>,
        ended: Ended,
    ) {
        if let (Err(failure), false) = (&ended.result, ended.may_retry) {
            return self.call_failed(cx, device, batch, failure);
        }
        if ended.result.is_ok() && !batch.iter().any(Lookup::was_missed) {
            self.lateness = self.lateness * 15 / 16;
        }
        // Those that the answer does not end are asked for again.
        self.lookups.extend(batch);
        match ended.result {
            Ok(Delivered::Keys(keys)) => {
                for key in keys {
                    self.found(cx, device, key, ended.sent);
                }
            }
            Ok(Delivered::Stream(stream)) => self.streams.opened(stream),
            _ => {}
        }
    }

    fn found(
        &mut self,
        cx: &mut Context,
        device: &mut Device,
        (id, key): (KeyId, Result<Held>),
        sent: Time,
    ) {
        let wants_it = |it: &Lookup| it.id == id && it.purpose != Purpose::Opening;
        let Some(place) = self.lookups.iter().rposition(wants_it) else {
            return key.into_iter().for_each(|key| self.streams.pass(key));
        };
        let lookup = self.lookups.remove(place);
        if lookup.other_case.is_some() {
            device.upper_case_ids = Some(id.contains(|c: char| c.is_ascii_uppercase()));
        } else if lookup.lone_misses > 0 && lookup.at.is_none() {
            self.lateness = (sent - lookup.began).min(device.config.timeout / 2);
        }
        self.budget.refund(lookup.paid);
        if lookup.is_anonymous() && key.is_ok() {
            self.waits.id_found();
        }
        lookup.end(cx, &self.peer, key);
    }

    fn call_failed(
        &mut self,
        cx: &mut Context,
        device: &Device,
        mut batch: Vec<Lookup>,
        failure: &Failure,
    ) {
        let Some(first) = batch.first() else { return };
        let is_missing = match (failure.cause, self.api) {
            // A kept stream's key has been read at the other end, so it can only be late here.
            (Cause::Empty, KeyApi::KeptStreams(_)) => first.purpose.standing().is_none(),
            (cause, _) => cause == Cause::NotFound,
        };
        let is_refusal = (is_missing || failure.cause == Cause::Rejected)
            && failure.delivery == Delivery::Answered;
        // A KME may hold the join of an invented stream until we stop waiting.
        let is_held = failure.cause == Cause::Timeout
            && first.at.is_some_and(|at| self.streams.is_unopened(at.0));
        let error = Error::Kme(failure.clone());
        if is_refusal || is_held {
            self.set_apart(&mut batch, cx.now);
            if is_missing {
                self.report(cx, &mut batch[0]);
            }
            // A miss costs a token. If none was left, the lookups that are charged give up.
            if let Some(payer) = batch.iter_mut().find(|it| it.is_charged()) {
                payer.paid += 1;
                if self.budget.take(1, cx.now) == 0 {
                    self.budget.charge(1, cx.now);
                    let charged = batch.extract_if(.., |it| it.is_charged());
                    charged.for_each(|it| self.give_up(cx, &it, &error));
                    return self.lookups.extend(batch);
                }
            }
        }
        if is_refusal && batch.len() > 1 {
            let half = batch.len() / 2;
            self.set_apart(&mut batch[half..], cx.now);
            return self.lookups.extend(batch);
        }
        let to_open = self.waits.time_to_open(cx.now);
        for mut lookup in batch {
            if is_missing && let Some(due) = lookup.next_try(device, to_open, cx.now) {
                self.lookups.push(Lookup { due, ..lookup });
                continue;
            }
            if is_missing && lookup.is_reported {
                cx.reports.lookup_ended(&lookup.id, true);
            }
            self.give_up(cx, &lookup, &error);
        }
    }

    fn set_apart(&mut self, batch: &mut [Lookup], due: Time) {
        self.last_batch += 1;
        for lookup in batch {
            (lookup.batch, lookup.due) = (self.last_batch, due);
        }
    }

    /// Has the next hellos tell the server that this key is missing, unless keys are often this late.
    fn report(&self, cx: &mut Context, lookup: &mut Lookup) {
        let store = match lookup.purpose {
            Purpose::Reply(_, store) => store,
            Purpose::Expanded { .. } => None,
            Purpose::Ahead(store) => Some(store),
            _ => return,
        };
        if lookup.at.is_none() && cx.now - lookup.began >= self.lateness * 3 / 2 {
            let server = (self.peer.clone(), store);
            lookup.is_reported |= cx.reports.open(server, &lookup.id, cx.now);
        }
    }

    /// Fails a lookup. A stream that has failed or will not be opened ends, with all lookups in it.
    pub(super) fn give_up(&mut self, cx: &mut Context, lookup: &Lookup, error: &Error) {
        let is_missing = matches!(error, Error::Kme(it) if it.cause == Cause::NotFound);
        if lookup.purpose.standing().is_some() && is_missing {
            push_bounded(&mut self.unknown, (lookup.id.clone(), cx.now), MAX_UNKNOWN);
        }
        let stream = lookup.at.map(|at| at.0);
        if lookup.is_anonymous() && lookup.was_missed() {
            // Some KMEs open a stream under any ID, which then has to be closed too.
            let is_open = stream.is_some_and(|it| !self.streams.is_unopened(it));
            self.budget.charge(2 * usize::from(is_open), cx.now);
            let since = cx.now.min(lookup.began + LATEST_CHARGE);
            self.waits.id_unknown(since);
        }
        lookup.end(cx, &self.peer, Err(error.clone()));
        let ends = matches!(error, Error::Kme(_)) || lookup.purpose == Purpose::Opening;
        if ends && stream.is_some_and(|it| self.streams.end(it)) {
            self.fail_if(cx, error, |it| it.at.map(|at| at.0) == stream);
        }
    }
}
