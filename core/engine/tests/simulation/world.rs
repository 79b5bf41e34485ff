//! The clock, the sites, and a driver for each engine.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use fastrand::Rng;
use qkdkem_engine::{
    Answer, BatchLimits, Call, Cause, Delivery, Engine, Error, Failure, HandshakeId, Health, Jump,
    KeyId, Name, Outcome, Output, Request, Shared, Time, Words,
};

use crate::checks::{Budget, Done, Ledger, Tally, Used};
use crate::kme::{Fault, Kme, Network, Reception, failure, timeout};
use crate::settings::Settings;
use crate::traffic::Results;
use crate::{ms, secs};

const START: Time = Time(1_000_000_000);

type Event = Box<dyn FnOnce(&mut World)>;
pub(crate) type StepResult = Result<(HandshakeId, Done), Error>;
type Then = Box<dyn FnOnce(&mut World, StepResult)>;

pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) now: Time,
    pub(crate) network: Network,
    pub(crate) sites: Vec<Site>,
    pub(crate) used: Used,
    /// What anyone on the path has seen last.
    pub(crate) last_reply: Vec<u8>,
    /// Those that have ended keep their place.
    processes: Vec<Option<Process>>,
    events: BTreeMap<(Time, u64), Event>,
    steps: u64,
    /// When the last call ends that a KME does not answer.
    hung_until: Time,
    /// How long a share takes from one end to the other.
    pub(crate) transit: Duration,
    /// The longest that any site has had.
    pub(crate) longest_timeout: Duration,
    /// Whether calls and failures are printed, as they are when one seed is run alone.
    pub(crate) is_traced: bool,
}

pub(crate) struct Site {
    pub(crate) name: Name,
    pub(crate) kme: Kme,
    pub(crate) settings: Settings,
    pub(crate) tally: Tally,
    /// The handshakes that it has begun as a client.
    pub(crate) results: Results,
    pub(crate) processes: Vec<usize>,
    /// How many of its blocking workers are busy, and the connections that wait for one.
    busy_workers: usize,
    connections: VecDeque<Event>,
    /// How long classical handshakes have waited for a worker.
    pub(crate) classical_delays: Vec<Duration>,
    budget: Budget,
    /// How often its settings have changed, and the largest pool that they have allowed.
    reloads: usize,
    most_keys: usize,
}

struct Process {
    site: usize,
    engine: Engine,
    ledger: Ledger,
    waiting: BTreeMap<HandshakeId, (Time, Then)>,
    reserved: BTreeSet<HandshakeId>,
    armed: Option<Time>,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            now: START,
            network: Network::new(),
            sites: Vec::new(),
            used: Used::default(),
            last_reply: Vec::new(),
            processes: Vec::new(),
            events: BTreeMap::new(),
            steps: 0,
            hung_until: START,
            transit: ms(1),
            longest_timeout: Duration::ZERO,
            is_traced: std::env::var_os("SIMULATION_SEED").is_some(),
        }
    }

    pub(crate) fn add_site(&mut self, name: &str, settings: Settings, kme: Kme) -> usize {
        self.sites.push(Site {
            name: name.into(),
            kme,
            most_keys: settings.max_keys,
            settings,
            tally: Tally::default(),
            results: Results::default(),
            processes: Vec::new(),
            busy_workers: 0,
            connections: VecDeque::new(),
            classical_delays: Vec::new(),
            budget: Budget::default(),
            reloads: 0,
        });
        self.restart(self.sites.len() - 1);
        self.sites.len() - 1
    }

    /// Adds the sites alice and bob, with the same kind of KME and with their settings edited.
    pub(crate) fn add_pair(
        &mut self,
        kme: Kme,
        edit: impl Fn(&mut Settings, &mut Settings),
    ) -> (usize, usize) {
        let (mut alice, mut bob) = (Settings::new(&["bob"]), Settings::new(&["alice"]));
        edit(&mut alice, &mut bob);
        (
            self.add_site("alice", alice, kme.clone()),
            self.add_site("bob", bob, kme),
        )
    }

    /// Adds alice and bob on the paper's link: one key a call, 100 stored, and 4 made a second.
    pub(crate) fn add_papers_link(&mut self, edit: impl Fn(&mut Settings)) -> (usize, usize) {
        (self.network.capacity, self.network.keys_per_second) = (100.0, 4.0);
        self.add_pair(
            Kme {
                batch: 1,
                ..Kme::default()
            },
            |alice, bob| {
                edit(alice);
                edit(bob);
            },
        )
    }

    /// How many steps have waited for a KME, at all sites.
    pub(crate) fn waited(&self) -> usize {
        self.sites.iter().map(|site| site.tally.waited).sum()
    }

    /// Ends a site's processes and starts new ones, which remember nothing.
    pub(crate) fn restart(&mut self, index: usize) {
        for id in std::mem::take(&mut self.sites[index].processes) {
            self.drive(id, |it, now| it.shut_down(now));
            // It exits once it has had its timeout to close streams.
            self.after(self.sites[index].settings.timeout, move |world| {
                world.processes[id] = None
            });
        }
        let site = &mut self.sites[index];
        self.longest_timeout = self.longest_timeout.max(site.settings.timeout);
        site.budget = Budget::default();
        site.budget.set(site.settings.keys());
        site.reloads += 1;
        let allocate = |len| {
            let words: Vec<_> = (0..len).map(|_| AtomicU64::new(0)).collect();
            Ok::<Words, Infallible>(Box::new(words))
        };
        let kmes = 1 + usize::from(site.settings.has_kme_for_last_peer);
        let Ok(shared) = Shared::new(kmes, site.settings.peers.len(), 256, [0; 16], allocate);
        for _ in 0..site.settings.workers {
            let (site, id) = (&mut self.sites[index], self.processes.len());
            // Workers do not start together, so their timers do not run in step.
            let phase = if site.settings.is_agent {
                0
            } else {
                id as u64 * 381_966 % 1_000_000
            };
            let (config, store) = (site.settings.config(&site.name), (id as u64).to_be_bytes());
            site.processes.push(id);
            self.processes.push(Some(Process {
                site: index,
                engine: Engine::new(config, shared.clone(), store, Time(self.now.0 - phase)),
                ledger: Ledger::default(),
                waiting: BTreeMap::new(),
                reserved: BTreeSet::new(),
                armed: None,
            }));
            let is_agent = site.settings.is_agent;
            self.drive(id, |it, now| {
                if is_agent {
                    it.become_agent(now)
                } else {
                    it.tick(now)
                }
            });
        }
    }

    /// Ends one of a site's workers at once.
    pub(crate) fn kill(&mut self, site: usize, id: usize) {
        self.sites[site].processes.retain(|it| *it != id);
        self.processes[id] = None;
    }

    /// Changes an agent's settings.
    pub(crate) fn reload(&mut self, index: usize, edit: impl FnOnce(&mut Settings)) {
        let site = &mut self.sites[index];
        edit(&mut site.settings);
        self.longest_timeout = self.longest_timeout.max(site.settings.timeout);
        site.budget.set(site.settings.keys());
        site.reloads += 1;
        site.budget.keep_only(&site.settings.peers);
        site.most_keys = site.most_keys.max(site.settings.max_keys);
        let (config, id) = (site.settings.config(&site.name), site.processes[0]);
        self.drive(id, |it, now| it.reconfigure(config, now));
    }

    /// Tells a site's engines that its clocks have jumped.
    pub(crate) fn jump(&mut self, index: usize) {
        for id in self.sites[index].processes.clone() {
            let store = self.rng.u64(..).to_be_bytes();
            self.drive(id, |it, now| it.clock_jumped(Jump::Suspended, store, now));
        }
    }

    /// Has a fault come and go at random for a while.
    pub(crate) fn flap(&mut self, site: usize, fault: Fault, time: Duration) {
        let on = ms(self.rng.u64(50..2500)).min(time);
        let period = on + ms(self.rng.u64(50..2500));
        self.sites[site].kme.fault = Some(fault.clone());
        self.after(on, move |world| world.sites[site].kme.fault = None);
        if let Some(left) = time.checked_sub(period) {
            self.after(period, move |world| world.flap(site, fault, left));
        }
    }

    /// Runs `serve` once one of a server's workers is free. It must [free](Self::free_worker) that again.
    pub(crate) fn with_worker(&mut self, index: usize, serve: impl FnOnce(&mut Self) + 'static) {
        let site = &mut self.sites[index];
        if site.settings.blocking_workers == Some(site.busy_workers) {
            return site.connections.push_back(Box::new(serve));
        }
        site.busy_workers += 1;
        serve(self);
    }

    pub(crate) fn free_worker(&mut self, index: usize) {
        match self.sites[index].connections.pop_front() {
            Some(serve) => self.at(self.now, serve),
            None => self.sites[index].busy_workers -= 1,
        }
    }

    /// An agent's engine.
    pub(crate) fn engine(&self, site: usize) -> &Engine {
        let process = self.processes[self.sites[site].processes[0]].as_ref();
        &process.unwrap().engine
    }

    /// The health of each of an agent's KMEs.
    pub(crate) fn health(&self, site: usize) -> Vec<Health> {
        self.engine(site).kmes().map(|it| it.1).collect()
    }

    /// Lets time pass while no timer runs, and tells no engine.
    pub(crate) fn sleep(&mut self, time: Duration) {
        self.now = self.now + time;
        let events = std::mem::take(&mut self.events).into_iter();
        self.events = events
            .map(|((at, step), it)| ((at + time, step), it))
            .collect();
        for process in self.processes.iter_mut().flatten() {
            process.armed = process.armed.map(|at| at + time);
        }
    }

    pub(crate) fn after(&mut self, delay: Duration, event: impl FnOnce(&mut Self) + 'static) {
        self.at(self.now + delay, event);
    }

    fn at(&mut self, time: Time, event: impl FnOnce(&mut Self) + 'static) {
        self.steps += 1;
        self.events.insert((time, self.steps), Box::new(event));
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(next) = self.events.first_entry().filter(|it| it.key().0 <= end) {
            self.now = self.now.max(next.key().0);
            next.remove()(self);
        }
        self.now = end;
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.now - START
    }

    /// With no more traffic and no faults, every engine must let go of everything.
    pub(crate) fn wind_down(&mut self) {
        self.sites.iter_mut().for_each(|site| site.kme.fault = None);
        let mut longest = secs(60);
        for index in 0..self.sites.len() {
            if self.sites[index].settings.min_keys > 0 {
                self.sites[index].settings.min_keys = 0;
                self.restart(index);
            }
            let settings = &self.sites[index].settings;
            longest = longest
                .max(settings.max_held_age.max(settings.max_key_age))
                .max(settings.expansion.map_or(secs(0), |it| it.max_age));
        }
        // A pool may be drawn half way through that time, for a burst that never comes.
        let end = self.now + longest * 3 / 2;
        self.run_for(secs(40));
        let is_busy = |it: &Process| !it.waiting.is_empty() || it.engine.backlog() > 2;
        let timeout = self.longest_timeout;
        let idle_by = self.now + timeout * 3;
        // A backlog of streams to close may take longer, but must keep shrinking.
        let backlog = |it: &Self| -> usize {
            it.processes
                .iter()
                .flatten()
                .map(|it| it.engine.backlog())
                .sum()
        };
        let mut before = usize::MAX;
        while self.processes.iter().flatten().any(is_busy)
            && (self.now < idle_by || backlog(self) < before)
        {
            before = backlog(self);
            self.run_for(secs(20));
        }
        let end = end + timeout;
        while self.now < end && (0..self.sites.len()).any(|site| self.held(site) > 0) {
            // Ticking through a whole day would take long.
            if longest > secs(3600)
                && self
                    .processes
                    .iter()
                    .flatten()
                    .all(|it| it.engine.backlog() == 0)
            {
                self.sleep(longest / 100);
            }
            self.run_for(secs(20));
        }
        self.run_for(secs(20));
        for process in self.processes.iter().flatten() {
            assert!(process.waiting.is_empty() && process.reserved.is_empty());
            assert_eq!(process.ledger.held(), 0, "keys outlive their age");
            // An agent may be reading the stock.
            assert!(process.engine.backlog() <= 2 && !process.engine.has_streams());
        }
    }

    /// Whether a timeout of more than 4 s lets a step go on waiting, or a call go on hanging.
    pub(crate) fn is_held_up(&self) -> bool {
        self.longest_timeout > secs(4) && (self.is_waiting() || self.hung_until > self.now)
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.processes
            .iter()
            .flatten()
            .any(|it| !it.waiting.is_empty())
    }

    /// The keys that a site's engines hold.
    pub(crate) fn held(&self, site: usize) -> usize {
        let processes = self.sites[site].processes.iter();
        processes
            .map(|id| self.processes[*id].as_ref().unwrap().ledger.held())
            .sum()
    }

    /// Begins a step of a handshake. `then` gets its result, unless the process is gone.
    pub(crate) fn step(
        &mut self,
        id: usize,
        reservation: Option<HandshakeId>,
        begin: impl FnOnce(&mut Engine, Time) -> HandshakeId,
        then: impl FnOnce(&mut Self, StepResult) + 'static,
    ) {
        let Some(process) = &mut self.processes[id] else {
            return then(self, Err(Error::ShutDown));
        };
        reservation.inspect(|it| assert!(process.reserved.remove(it)));
        let deadline = self.now + self.sites[process.site].settings.timeout;
        let step = begin(&mut process.engine, self.now);
        process.waiting.insert(step, (deadline, Box::new(then)));
        self.drive(id, |_, _| {});
    }

    pub(crate) fn abandon(&mut self, id: usize, reservation: Option<HandshakeId>) {
        if let (Some(process), Some(reservation)) = (&mut self.processes[id], reservation) {
            process.reserved.remove(&reservation);
            self.drive(id, |it, now| it.abandon(reservation, now));
        }
    }

    /// Gives an engine an event, does what it asks, and checks it.
    fn drive(&mut self, id: usize, event: impl FnOnce(&mut Engine, Time)) {
        let Some(mut process) = self.processes[id].take() else {
            return;
        };
        event(&mut process.engine, self.now);
        while let Some(output) = process.engine.poll() {
            match output {
                Output::Call(call) => self.call(id, process.site, call),
                Output::Record(record) => {
                    process.ledger.record(&record);
                    self.sites[process.site].tally.record(&record);
                }
                Output::Done(step, result) => {
                    let (deadline, then) =
                        process.waiting.remove(&step).expect("one result a step");
                    assert!(self.now <= deadline, "a step was answered late");
                    if let (true, Err(error)) = (self.is_traced, &result) {
                        println!(
                            "{:.3?} {} {id} fails: {error}",
                            self.elapsed(),
                            self.sites[process.site].name
                        );
                    }
                    let result = result.map(|done| {
                        (process.reserved).extend(done.has_reservation.then_some(step));
                        (step, done.into())
                    });
                    self.at(self.now, |world| then(world, result));
                }
            }
        }

        let site = &self.sites[process.site];
        process.ledger.check_balance();
        let oldest = process.waiting.values().next();
        assert!(
            oldest.is_none_or(|it| self.now <= it.0),
            "a step is overdue"
        );
        // This looks at every peer.
        if self
            .steps
            .is_multiple_of(if site.settings.peers.len() < 100 {
                1
            } else {
                1000
            })
        {
            let steps = process.waiting.len() + process.reserved.len();
            process
                .ledger
                .check_bounds(&process.engine, steps, site.most_keys);
        }

        let wake_at = process.engine.wake_at().max(self.now);
        if process.armed.is_none_or(|armed| wake_at < armed) {
            process.armed = Some(wake_at);
            self.at(wake_at, move |world| world.wake(id));
        }
        self.processes[id] = Some(process);
    }

    fn wake(&mut self, id: usize) {
        let process = self.processes[id].as_mut();
        if process.is_some_and(|it| it.armed.take_if(|armed| *armed == self.now).is_some()) {
            self.drive(id, |engine, now| {
                engine.tick(now);
                assert!(engine.wake_at() > now, "the timer would spin");
            });
        }
    }

    fn call(&mut self, id: usize, index: usize, call: Call) {
        let site = &mut self.sites[index];
        let asked = match call.request {
            Request::Draw(count) => count,
            Request::Open => 1,
            _ => 0,
        };
        site.budget.spend(&call.peer, asked as f64, self.now);
        let paid = (index, site.reloads, asked);
        // A status takes no random number, so a seed's traffic is the same however often it is read.
        let jitter = match call.request {
            Request::Status => 0.5,
            _ => self.rng.f64(),
        };
        let work = site.kme.latency.mul_f64(1.0 + jitter / 10.0);
        match site.kme.receive(&call, work, self.now) {
            Reception::Failed(time, failure) => self.end_call(time, id, paid, call, Err(failure)),
            Reception::Served(time) => {
                if time > call.deadline {
                    self.end_call(call.deadline, id, paid, call.clone(), Err(timeout()));
                }
                // The KME does the work even if nobody waits for it any more.
                self.at(time, move |world| {
                    let site = &mut world.sites[index];
                    let mut result = world.network.serve(&mut site.kme, &site.name, &call, time);
                    let is_lost = site.kme.fault == Some(Fault::LosesReplies) && world.rng.bool();
                    if is_lost || time > call.deadline {
                        world.network.lose_collected(&call, &result);
                    }
                    if is_lost {
                        result = Err(failure(Delivery::PerhapsServed, Cause::Unreachable));
                    }
                    let is_held = result.as_ref().is_err_and(|it| it.cause == Cause::Timeout);
                    match result {
                        _ if time > call.deadline => {}
                        Ok(Answer::Opened(stream)) if site.kme.blocks_first_caller => {
                            world.wait_for_other_end(stream, id, paid, call)
                        }
                        _ => world.end_call(
                            if is_held { call.deadline } else { time },
                            id,
                            paid,
                            call,
                            result,
                        ),
                    }
                });
            }
        }
    }

    fn wait_for_other_end(
        &mut self,
        stream: KeyId,
        id: usize,
        paid: (usize, usize, usize),
        call: Call,
    ) {
        if self.network.is_joined(&stream) {
            self.end_call(self.now, id, paid, call, Ok(Answer::Opened(stream)));
        } else if self.now >= call.deadline {
            self.end_call(self.now, id, paid, call, Err(timeout()));
        } else {
            self.after(ms(5), move |world| {
                world.wait_for_other_end(stream, id, paid, call)
            });
        }
    }

    fn end_call(
        &mut self,
        time: Time,
        id: usize,
        (index, reloads, asked): (usize, usize, usize),
        call: Call,
        result: Result<Answer<u64>, Failure>,
    ) {
        self.hung_until = self.hung_until.max(time.min(call.deadline));
        self.at(time.min(call.deadline + ms(1)), move |world| {
            let site = &mut world.sites[index];
            if world.is_traced {
                let result = result.as_ref().map(|_| ()).map_err(|it| it.cause);
                println!(
                    "{:.3?} {} {id} {:?} {result:?}",
                    world.now - START,
                    site.name,
                    call.request
                );
            }
            let spent = match &result {
                Ok(Answer::Keys(keys)) => keys.len().min(asked),
                Err(failure) if failure.delivery != Delivery::PerhapsServed => 0,
                _ => asked,
            };
            if site.reloads == reloads {
                site.budget
                    .spend(&call.peer, spent as f64 - asked as f64, world.now);
            }
            let Some(process) = &mut world.processes[id] else {
                return;
            };
            let give = |(id, key)| (id, process.ledger.give(key));
            let outcome = Outcome {
                result: result.map(|answer| match answer {
                    Answer::Keys(keys) => Answer::Keys(keys.into_iter().map(give).collect()),
                    Answer::Stock(stock) => Answer::Stock(stock),
                    Answer::Opened(id) => Answer::Opened(id),
                    Answer::Closed => Answer::Closed,
                }),
                batch: BatchLimits {
                    draw: site.kme.batch,
                    collect: site.kme.batch,
                },
                restarted: false,
            };
            world.drive(id, |engine, now| engine.call_ended(&call, outcome, now));
        });
    }
}
