//! Handshakes through nginx with four workers, while everything around it fails in turn.
//!
//! `SOAK_HANDSHAKES` is how many must finish. `make soak` asks for 200,000. The clients cover both
//! flows, expansion and a paper's group. In each of ten rounds a simulated KME hangs, empties,
//! restarts and sends rubbish. In the first and last three, the agent is also killed and nginx
//! reloaded. The soak requires that:
//!
//! - nothing crashes or hangs, and every client is served again after each fault;
//! - every handshake has a key that both ends logged;
//! - no fresh key serves twice, and no expanded key outlives `max_age`;
//! - every drawn key is in an audit log, unless it was drawn around a kill, an exit or a cut connection;
//! - no process gains 2 MiB or 32 descriptors from round 3 to round 8.

mod books;
mod load;

use std::thread::sleep;
use std::time::{Duration, Instant};

use qkdkem_tests::*;

use crate::books::{Books, Gap};
use crate::load::{Load, Usage};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_KEY_AGE: Duration = Duration::from_secs(3);
/// A hang outlasts this, so an expanded key runs out in it. The other faults are bridged.
const MAX_EXPANDED_AGE: Duration = Duration::from_secs(2);
const POOL: usize = 64;
const POLL: Duration = Duration::from_millis(50);
/// The run fails if no handshake finishes for this long.
const PATIENCE: Duration = Duration::from_secs(90);
const ENDING: &str = "on its way to a process that was ending";

#[test]
fn without_the_agent() {
    soak(false);
}

#[test]
fn with_the_agent() {
    soak(true);
}

fn soak(with_agent: bool) {
    let total: u64 = std::env::var("SOAK_HANDSHAKES").map_or(500, |it| it.parse().unwrap());
    let rounds = (total / 20_000).max(2);
    // In the rounds between these, the same processes must last, so that a leak can show.
    let replacing = (3 * rounds).div_ceil(10);
    let lab = Lab::default();
    let mut run = Run::start(&lab, with_agent);

    let mut usage = Vec::new();
    for round in 0..rounds {
        if round < replacing {
            run.replace_processes();
        }
        run.upset_kme(if round % 2 == 0 { "bob" } else { "alice" });
        run.until("the round ends", |run| {
            run.finished() >= total * (round + 1) / rounds
        });
        if round + 1 == replacing || round == rounds - replacing {
            usage.push((run.finished(), run.usage()));
        }
        if round >= rounds - replacing {
            run.replace_processes();
        }
    }

    let [(from, before), (to, after)] = usage.try_into().unwrap();
    let mut report = run.finish();
    report += &format!("From handshake {from} to {to}:\n");
    let pairs = || before.iter().zip(&after);
    for ((name, before), (_, after)) in pairs() {
        report += &format!(
            "  {name}: {} to {} KiB, {} to {} descriptors\n",
            before.kib, after.kib, before.descriptors, after.descriptors
        );
    }
    println!("{report}");
    for ((name, before), (_, after)) in pairs() {
        assert_eq!(before.pid, after.pid, "{name} was replaced");
        // Buffers and kept connections to the KME come and go with the load.
        assert!(after.kib <= before.kib + 2048, "{name} gains memory");
        assert!(
            after.descriptors <= before.descriptors + 32,
            "{name} gains descriptors"
        );
    }
}

struct Run<'a> {
    lab: &'a Lab,
    server: Host,
    agent: Option<Agent>,
    nginx: Nginx,
    loads: [Load; 4],
    books: Books,
    started: Instant,
    slowest_recovery: (Duration, String),
}

impl<'a> Run<'a> {
    fn start(lab: &'a Lab, with_agent: bool) -> Self {
        let host = |sae_id| {
            lab.host(sae_id)
                .kme(&format!("timeout = \"{TIMEOUT:?}\""))
                .kme(&format!("max_key_age = \"{MAX_KEY_AGE:?}\""))
                .with(&format!("[pool]\nmax_keys = {POOL}"))
        };
        let expansion =
            format!("[expansion]\nmax_age = \"{MAX_EXPANDED_AGE:?}\"\nrenew_after = \"200ms\"");
        let mut server = host("bob")
            .groups(&format!("{TRIPLE}:{PAPER}"))
            .with(&expansion);
        if with_agent {
            server = server.with_agent_for_nginx();
        }
        let agent = with_agent.then(|| Agent::start(&server));
        let nginx = Nginx::start(&server, 4);
        let clients = [
            host("alice").groups(TRIPLE),
            host("alice").groups(PAPER),
            host("alice").groups(TRIPLE).flow("client"),
            host("alice").groups(TRIPLE).with(&expansion),
        ];
        let mut run = Self {
            loads: Load::start(clients, nginx.port),
            lab,
            server,
            agent,
            nginx,
            books: Books::default(),
            started: Instant::now(),
            slowest_recovery: Default::default(),
        };
        run.recover("start");
        run
    }

    fn upset_kme(&mut self, sae_id: &str) {
        let site = self.lab.site(sae_id);
        for (fault, least) in [
            (Fault::Hang, TIMEOUT + TIMEOUT / 4),
            (Fault::Empty, Duration::from_millis(300)),
            (Fault::Down, Duration::from_millis(300)),
            (Fault::Rubbish, Duration::from_millis(300)),
        ] {
            let (began, failed) = (Instant::now(), self.failed());
            site.inject(fault.clone());
            self.until("the fault bites", |run| {
                began.elapsed() > least && run.failed() > failed + 10
            });
            if fault == Fault::Down {
                site.restart();
            }
            site.clear(fault.clone());
            self.recover(&fault.to_string());
            if matches!(fault, Fault::Hang | Fault::Down) {
                self.allow_gap(
                    "its reply was cut off by the KME",
                    began - TIMEOUT,
                    4 * POOL,
                );
            }
        }
    }

    fn replace_processes(&mut self) {
        if let Some(agent) = self.agent.take() {
            let (killed, failed) = (Instant::now(), self.failed());
            assert!(agent.is_running(), "the agent has crashed");
            drop(agent);
            self.until("the agent is missed", |run| run.failed() > failed + 10);
            // Its pool, what four waiting workers had ordered, and the next keys for expansion.
            // Keys are pruned once a second.
            let oldest = killed - MAX_KEY_AGE - Duration::from_secs(1);
            self.allow_gap("held by a killed agent", oldest, POOL + 4 + 2);
            self.agent = Some(Agent::start(&self.server));
            self.recover("kill");
        }
        let reloaded = Instant::now();
        self.nginx.reload();
        self.recover("reload");
        if self.agent.is_none() {
            self.allow_gap(ENDING, reloaded - TIMEOUT, 4 * POOL);
        }
    }

    /// Waits until every client is served again.
    fn recover(&mut self, cause: &str) {
        let (began, before) = (Instant::now(), self.loads.each_ref().map(Load::finished));
        self.until("service is back", |run| {
            run.loads
                .iter()
                .zip(before)
                .all(|(load, before)| load.finished() >= before + 10)
        });
        self.slowest_recovery =
            (began.elapsed(), cause.to_owned()).max(self.slowest_recovery.clone());
    }

    fn allow_gap(&mut self, cause: &'static str, from: Instant, room: usize) {
        self.books.follow(self.lab);
        self.books.gaps.push(Gap {
            cause,
            time: from..Instant::now(),
            room,
        });
    }

    /// Waits for as long as the slowest client makes progress.
    fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let least = |run: &Self| run.loads.iter().map(Load::finished).min();
        let mut progress = (least(self), Instant::now());
        while !holds(self) {
            if least(self) > progress.0 {
                progress = (least(self), Instant::now());
            }
            assert!(
                progress.1.elapsed() < PATIENCE,
                "gave up waiting until {what}"
            );
            assert!(
                self.started.elapsed() < Duration::from_secs(3600),
                "the run has taken an hour"
            );
            sleep(POLL);
            self.books.follow(self.lab);
        }
    }

    fn finished(&self) -> u64 {
        self.loads.iter().map(Load::finished).sum()
    }

    fn failed(&self) -> u64 {
        self.loads.iter().map(Load::failed).sum()
    }

    fn usage(&self) -> Vec<(&'static str, Usage)> {
        let workers = self
            .nginx
            .worker_ids()
            .into_iter()
            .map(|id| ("nginx worker", id));
        let agent = self.agent.iter().map(|agent| ("agent", agent.id()));
        let clients = self.loads.iter().map(|load| ("client", load.process.id()));
        workers
            .chain(agent)
            .chain(clients)
            .map(|(name, id)| (name, Usage::of(id)))
            .collect()
    }

    /// Stops everything, checks the books, and returns the report.
    fn finish(self) -> String {
        let (failed, ending) = (self.failed(), Instant::now());
        let Self {
            lab,
            server,
            agent,
            nginx,
            loads,
            mut books,
            started,
            slowest_recovery,
        } = self;
        let title = if agent.is_some() { "With" } else { "Without" };
        let clients = loads.each_ref().map(|load| load.host.clone());
        let (ids, longest): (Vec<_>, Vec<_>) = loads.map(Load::stop).into_iter().unzip();
        nginx.stop();
        if let Some(agent) = agent {
            agent.stop().succeeded();
        }
        books.follow(lab);
        books.gaps.push(Gap {
            cause: ENDING,
            time: ending - TIMEOUT..Instant::now(),
            room: 5 * POOL,
        });

        let (finished, (recovery, cause)) = (ids.concat(), slowest_recovery);
        let mut report = format!(
            "{title} the agent: {} handshakes finished and {failed} failed in {:.0?}\n\
             Longest attempt: {:.1?}. Slowest recovery: {recovery:.1?} ({cause})\n\
             Keys drawn: {}\n",
            finished.len(),
            started.elapsed(),
            longest.iter().max().unwrap(),
            lab.keys().0,
        );
        for (fate, count) in books.close(lab, &server, &clients, &finished) {
            report += &format!("  {fate}: {count}\n");
        }
        report
    }
}
