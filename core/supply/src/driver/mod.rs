//! Runs the engine: gives it events and the time under one lock, and does what it asks afterwards.
//!
//! Handshakes call it on their own threads, and one that finds its key ready never leaves that
//! thread. KME calls and the timer run on a second thread. A third writes the log, and what waits
//! for the audit log.

mod journal;
mod report;
mod thread;
mod vault;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use etsi_client::KeyBytes;
use qkdkem_engine::{
    self as engine, Call, Done, Engine, Handle, HandshakeId, Outcome, Output, Record, Shared,
    Terms, Time,
};
use qkdkem_hybrid::{Group, ShareDigest};
use tokio::sync::Notify;
use tokio::task::JoinError;

use self::journal::Journal;
use self::thread::KmeThread;
use self::vault::{Slot, Vault};
use crate::admission::PublicKey;
use crate::agent::protocol::Hello;
use crate::backend::{self, Answer, Backend, Delivery, Failure};
use crate::caller::Caller;
use crate::clocks::{Clocks, date, now};
use crate::config::{Backends, Config};
use crate::error::os_error;
use crate::metrics::Metrics;
use crate::sync::{Sender, handoff, lock};
use crate::{Error, Host, Reason};

/// The engine answers each handshake by its deadline. One waits this much longer if it does not.
const GRACE: Duration = Duration::from_secs(1);

type Step = Result<Done, engine::Error>;

pub(crate) struct Driver {
    state: Mutex<State>,
    /// Tells the timer that the engine wants to be woken sooner.
    rearm: Arc<Notify>,
    thread: KmeThread,
    journal: Journal,
    vault: Arc<Vault>,
    metrics: Metrics,
    refusals: Mutex<BTreeMap<String, String>>,
    /// The admission key that each peer has last signed with, and the date.
    signers: Mutex<BTreeMap<engine::Name, (PublicKey, u64)>>,
    host: Arc<dyn Host>,
}

struct State {
    engine: Engine,
    config: Arc<Config>,
    /// One for each KME that the engine has ever had.
    backends: Backends,
    waiters: BTreeMap<HandshakeId, Sender<Step>>,
    /// Who has begun each step that has no result yet.
    callers: BTreeMap<HandshakeId, Caller>,
    /// When the timer will next wake the engine.
    armed: Time,
    /// As they stood at the last event.
    clocks: Clocks,
}

/// What a hello has reserved until the server answers. Dropping it releases that.
pub(crate) struct Reservation {
    driver: Arc<Driver>,
    id: Option<HandshakeId>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.driver
                .drive(|state, now| state.engine.abandon(id, now));
        }
    }
}

impl Driver {
    /// Starts the threads. The KME is not contacted until a key is needed.
    pub(crate) fn start_up(
        config: Arc<Config>,
        shared: Shared,
        host: Arc<dyn Host>,
    ) -> Result<Arc<Self>, Error> {
        let (settings, backends) = config.instantiate()?;
        config
            .warnings
            .iter()
            .for_each(|it| config.log.warn(it).write());
        let driver = Arc::new(Self {
            state: Mutex::new(State {
                engine: Engine::new(settings, shared, crate::random()?, now()),
                config,
                backends,
                waiters: BTreeMap::new(),
                callers: BTreeMap::new(),
                armed: Time::default(),
                clocks: Clocks::read(),
            }),
            rearm: Arc::default(),
            thread: KmeThread::start()?,
            journal: Journal::start()?,
            refusals: Mutex::default(),
            signers: Mutex::default(),
            vault: Arc::default(),
            metrics: Metrics::new().map_err(|error| os_error("set up counters", error))?,
            host,
        });
        driver
            .thread
            .spawn(keep_time(Arc::downgrade(&driver), driver.rearm.clone()));
        Ok(driver)
    }

    pub(crate) fn start(
        self: &Arc<Self>,
        group: &'static Group,
        digest: &ShareDigest,
        terms: &Terms,
        caller: &Caller,
    ) -> Result<(Vec<u8>, Option<Reservation>), Error> {
        let (id, done) = self.step(caller, |engine, now| {
            engine.start(group, *digest, terms, date(), now)
        })?;
        let reservation = done.has_reservation.then(|| Reservation {
            driver: self.clone(),
            id: Some(id),
        });
        Ok((done.suffix, reservation))
    }

    pub(crate) fn answer(
        self: &Arc<Self>,
        hello: Hello<'_>,
        terms: &Terms,
        caller: &Caller,
    ) -> Result<(Vec<u8>, KeyBytes), Error> {
        let (_, done) = self.step(caller, |engine, now| {
            engine.answer(hello, terms, date(), now)
        })?;
        Ok((done.suffix, key_bytes(done.key)?))
    }

    pub(crate) fn finish(
        self: &Arc<Self>,
        hello: Hello<'_>,
        mut reservation: Option<Reservation>,
        reply: &[u8],
        terms: &Terms,
        caller: &Caller,
    ) -> Result<KeyBytes, Error> {
        // One from before a shut-down belongs to another engine.
        let ours = reservation
            .as_mut()
            .filter(|it| Arc::ptr_eq(&it.driver, self));
        let reserved = ours.and_then(|it| it.id.take());
        let (_, done) = self.step(caller, |engine, now| {
            engine.finish(hello, reserved, reply, terms, now)
        })?;
        key_bytes(done.key)
    }

    /// Changes settings and credentials. Calls under way end with the old ones.
    pub(crate) fn reload(self: &Arc<Self>, config: Arc<Config>) -> Result<(), Error> {
        let (settings, backends) = config.instantiate()?;
        config
            .warnings
            .iter()
            .for_each(|it| config.log.warn(it).write());
        // The old files and connections are closed outside the lock.
        let _old = self.drive(|state, now| {
            state.engine.reconfigure(settings, now);
            // A KME that is no longer listed keeps its back end, since its streams must be closed.
            let replace = |(name, backend)| state.backends.insert(name, backend);
            let backends: Vec<_> = backends.into_iter().map(replace).collect();
            (std::mem::replace(&mut state.config, config), backends)
        });
        self.clear_gauges();
        Ok(())
    }

    pub(crate) fn become_agent(self: &Arc<Self>) {
        self.drive(|state, now| state.engine.become_agent(now));
    }

    /// Wipes all keys, closes all streams and writes out the logs. Each wait is up to the timeout.
    pub(crate) fn shut_down(self: &Arc<Self>) {
        self.drive(|state, now| state.engine.shut_down(now));
        let config = self.config();
        let deadline = Instant::now() + config.settings.timeout;
        while lock(&self.state).engine.has_streams() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.thread.stop();
        if let left @ 1.. = self.journal.stop(config.settings.timeout) {
            let message =
                format!("{left} lines are unwritten at exit; check the disk under log.audit");
            config.log.warn(message).write();
        }
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        lock(&self.state).config.clone()
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Runs one step of a handshake, and waits for its result if the engine does not have it yet.
    fn step(
        self: &Arc<Self>,
        caller: &Caller,
        begin: impl FnOnce(&mut Engine, Time) -> HandshakeId,
    ) -> Result<(HandshakeId, Done), Error> {
        let mut state = lock(&self.state);
        let now = state.read_clocks()?;
        let id = begin(&mut state.engine, now);
        state.callers.insert(id, caller.clone());
        let mut effects = state.take_effects();
        let result = match effects.unclaimed.remove(&id) {
            Some(result) => Ok(result),
            None => Err(handoff().map(|(sender, receiver)| {
                state.waiters.insert(id, sender);
                (
                    receiver,
                    Instant::now() + state.config.settings.timeout + GRACE,
                )
            })),
        };
        drop(state);
        self.perform(effects);

        let result = result.or_else(|waiting| {
            let received =
                waiting.and_then(|(receiver, deadline)| receiver.receive(&*self.host, deadline));
            let detail =
                "the KME thread did not answer; check the machine's load and standard error";
            let result =
                received.and_then(|it| it.ok_or_else(|| Error::new(Reason::Internal, detail)));
            result.inspect_err(|_| {
                self.drive(|state, now| {
                    state.waiters.remove(&id);
                    state.callers.remove(&id);
                    state.engine.abandon(id, now);
                })
            })
        });
        Ok((id, result??))
    }

    /// Gives the engine one event.
    fn drive<T>(self: &Arc<Self>, event: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut state = lock(&self.state);
        // If this fails, so does each step until it has succeeded.
        let now = state.read_clocks().unwrap_or_else(|_| now());
        let value = event(&mut state, now);
        let effects = state.take_effects();
        drop(state);
        self.perform(effects);
        value
    }

    fn perform(self: &Arc<Self>, effects: Effects) {
        for (record, caller) in effects.records {
            self.report(&effects.config, record, caller.as_ref());
        }
        for (call, backend) in effects.calls {
            let peer = effects.config.settings.peers.find(&call.peer);
            let peer = peer.map_or(&*call.peer, |it| &it.kme_sae_id).to_owned();
            self.thread.spawn(self.clone().call(call, peer, backend));
        }
        for (waiter, result) in effects.results {
            waiter.send(result);
        }
        if effects.wakes_sooner {
            self.rearm.notify_one();
        }
    }

    /// `peer` is the peer's name at the KME.
    async fn call(self: Arc<Self>, call: Call, peer: String, backend: Arc<dyn Backend>) {
        let (started, kme, request) = (Instant::now(), backend.clone(), call.clone());
        let deadline = started + (call.deadline - now());
        // In a task of its own, a panic is a failure like any other. Tokio has one when it cannot
        // start a thread to look up a name.
        let task = tokio::spawn(async move { kme.call(&peer, &request.request, deadline).await });
        let result = task.await.unwrap_or_else(|error| Err(panicked(error)));
        let result = result.and_then(|answer| self.lock_away(answer));
        let result = result.map_err(|failure| Failure {
            error: Arc::new(Error::from(failure.clone()).at_kme(&call.kme)),
            ..failure
        });
        self.report_call(&call, result.as_ref().err(), started.elapsed());
        let outcome = Outcome {
            result,
            batch: backend.batch_limits(),
            restarted: backend.take_sign_of_restart(),
        };
        self.drive(|state, now| state.engine.call_ended(&call, outcome, now));
    }

    /// Moves an answer's keys into the vault.
    fn lock_away(&self, answer: Answer<KeyBytes>) -> Result<Answer<Handle>, Failure> {
        let put = |key| match self.vault.put(key) {
            Ok(slot) => Ok(Box::new(slot) as Handle),
            Err(error) => Err(backend::local(Delivery::PerhapsServed, error)),
        };
        Ok(match answer {
            Answer::Keys(keys) => {
                let slots = keys.into_iter().map(|(id, key)| Ok((id, put(key)?)));
                Answer::Keys(slots.collect::<Result<_, _>>()?)
            }
            Answer::Stock(stock) => Answer::Stock(stock),
            Answer::Opened(id) => Answer::Opened(id),
            Answer::Closed => Answer::Closed,
        })
    }
}

/// What the engine has asked for, to be done once the lock is released.
struct Effects {
    config: Arc<Config>,
    /// Each with the process whose key exchange it tells of, if any.
    records: Vec<(Record, Option<Caller>)>,
    calls: Vec<(Call, Arc<dyn Backend>)>,
    results: Vec<(Sender<Step>, Step)>,
    /// The results that nobody waits for: that of the step which holds the lock, if it has one already.
    unclaimed: BTreeMap<HandshakeId, Step>,
    wakes_sooner: bool,
}

impl State {
    /// The time of an event. If the clocks have jumped since the last, the engine hears of that first.
    fn read_clocks(&mut self) -> Result<Time, Error> {
        let clocks = Clocks::read();
        if let Some(jump) = clocks.jump_since(&self.clocks) {
            self.engine
                .clock_jumped(jump, crate::random()?, clocks.time());
        }
        self.clocks = clocks;
        Ok(clocks.time())
    }

    fn take_effects(&mut self) -> Effects {
        let wake_at = self.engine.wake_at();
        let mut effects = Effects {
            config: self.config.clone(),
            records: Vec::new(),
            calls: Vec::new(),
            results: Vec::new(),
            unclaimed: BTreeMap::new(),
            wakes_sooner: wake_at < self.armed,
        };
        self.armed = self.armed.min(wake_at);
        while let Some(output) = self.engine.poll() {
            match output {
                Output::Record(record) => {
                    let caller = self.caller_in(&record);
                    effects.records.push((record, caller));
                }
                Output::Call(call) => {
                    let backend = self.backends[&call.kme].clone();
                    effects.calls.push((call, backend));
                }
                Output::Done(id, result) => {
                    self.callers.remove(&id);
                    match self.waiters.remove(&id) {
                        Some(waiter) => effects.results.push((waiter, result)),
                        None => drop(effects.unclaimed.insert(id, result)),
                    }
                }
            }
        }
        effects
    }

    fn caller_in(&self, record: &Record) -> Option<Caller> {
        match record {
            Record::Exchange(exchange) => self.callers.get(&exchange.step).cloned(),
            _ => None,
        }
    }
}

/// Wakes the engine when it has asked to be, for as long as the driver lives.
async fn keep_time(driver: Weak<Driver>, rearm: Arc<Notify>) {
    let tick = |state: &mut State, now| {
        state.engine.tick(now);
        state.armed = state.engine.wake_at();
        state.armed
    };
    while let Some(driver) = driver.upgrade() {
        // A panic has gone to standard error, and must not stop all later deadlines too.
        let armed =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || driver.drive(tick)));
        let pause = armed.map_or(GRACE, |armed| armed - now());
        let _ = tokio::time::timeout(pause, rearm.notified()).await;
    }
}

fn panicked(error: JoinError) -> Failure {
    let fix = "check the process's resource limits, and otherwise report this";
    let error = Error::new(Reason::Internal, format!("a call's {error}; {fix}"));
    backend::local(Delivery::PerhapsServed, error)
}

fn key_bytes(key: Option<Handle>) -> Result<KeyBytes, Error> {
    let missing = || Error::new(Reason::Internal, "the engine gave no key");
    let slot = key.and_then(|it| (it as Box<dyn Any>).downcast::<Slot>().ok());
    Ok(slot.ok_or_else(missing)?.read())
}
