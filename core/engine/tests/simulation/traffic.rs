//! Handshakes between sites, and those of strangers and false servers.

use std::time::Duration;

use qkdkem_engine::{Error, Flow, HandshakeId, Hello, Terms, Time};
use qkdkem_hybrid::expansion::{Agreement, Limits};

use qkdkem_hybrid::{Group, Layout, ShareDigest, Side, Trailer};
use uuid::Uuid;

use crate::checks::Spent;
use crate::settings::limits;
use crate::world::{StepResult, World};
use crate::{ms, secs};

/// A client hangs up if no worker has taken its connection by then.
const PATIENCE: Duration = secs(3);

/// In seconds since 1970.
fn date(now: Time) -> u64 {
    1_800_000_000 + now.0 / 1_000_000
}

pub(crate) fn triple() -> &'static Group {
    Group::named("qkd_x25519mlkem768").unwrap()
}

pub(crate) fn paper() -> &'static Group {
    Group::named("qkd_mlkem768").unwrap()
}

#[derive(Debug, Default)]
pub(crate) struct Results {
    pub(crate) succeeded: usize,
    pub(crate) failures: Vec<Error>,
    /// When the last handshake began that has failed, and the same without those that are excused.
    pub(crate) last_failed: Time,
    last_unexcused: Time,
}

impl Results {
    fn fail(&mut self, error: Error, began: Time, is_excused: bool) {
        self.failures.push(error);
        self.last_failed = self.last_failed.max(began);
        if !is_excused {
            self.last_unexcused = self.last_unexcused.max(began);
        }
    }
}

/// A client's hello, on its way.
#[derive(Clone)]
pub(crate) struct Sent {
    site: usize,
    began: Time,
    process: usize,
    reservation: Option<HandshakeId>,
    group: &'static Group,
    digest: ShareDigest,
    pub(crate) suffix: Vec<u8>,
}

impl Sent {
    fn hello(&self) -> Hello<'_> {
        Hello {
            group: self.group,
            digest: self.digest,
            suffix: &self.suffix,
        }
    }
}

impl World {
    /// Has `event` happen at random times for a while, `per_second` on average. It returns at once.
    pub(crate) fn repeat(
        &mut self,
        per_second: f64,
        time: Duration,
        event: impl Fn(&mut Self) + Clone + 'static,
    ) {
        let gap = Duration::from_secs_f64(2.0 * self.rng.f64() / per_second);
        if let Some(left) = time.checked_sub(gap) {
            self.after(gap, move |world| {
                event(world);
                world.repeat(per_second, left, event);
            });
        }
    }

    /// Runs handshakes for a while and until the last has ended, and returns how they went.
    pub(crate) fn load(
        &mut self,
        ends: (usize, usize),
        group: &'static Group,
        per_second: f64,
        time: Duration,
    ) -> Results {
        self.repeat(per_second, time, move |world| world.connect(ends, group));
        self.run_for(time);
        self.results(ends.0)
    }

    /// Begins a handshake after each `gap`, for a while.
    pub(crate) fn steady(&mut self, ends: (usize, usize), gap: Duration, time: Duration) {
        for _ in 0..time.as_millis() / gap.as_millis() {
            self.connect(ends, triple());
            self.run_for(gap);
        }
    }

    /// Runs `count` bursts of handshakes, each followed by `pause`, and returns how they went.
    pub(crate) fn bursts(
        &mut self,
        ends: (usize, usize),
        size: usize,
        pause: Duration,
        count: usize,
    ) -> Results {
        for _ in 0..count {
            for _ in 0..size {
                let delay = ms(self.rng.u64(..20));
                self.after(delay, move |world| world.connect(ends, triple()));
            }
            self.run_for(pause);
        }
        std::mem::take(&mut self.sites[ends.0].results)
    }

    /// Lets the handshakes under way end, and returns a client's results since it was last asked.
    pub(crate) fn results(&mut self, site: usize) -> Results {
        let longest = self.sites.iter().map(|site| site.settings.timeout).max();
        self.run_for(longest.unwrap() * 2 + ms(100));
        std::mem::take(&mut self.sites[site].results)
    }

    pub(crate) fn connect(&mut self, (client, server): (usize, usize), group: &'static Group) {
        self.send_hello(client, group, move |world, sent| {
            world.deliver(sent, server)
        });
    }

    /// Has a client make a hello, which `network` gets a moment later.
    pub(crate) fn send_hello(
        &mut self,
        site: usize,
        group: &'static Group,
        network: impl FnOnce(&mut Self, Sent) + 'static,
    ) {
        let digest = match group.layout {
            Layout::Paper => ShareDigest([0; 32]),
            Layout::Trailer => self.digest(),
        };
        let (process, terms, began) = (self.any_process(site), self.terms(site), self.now);
        let then = move |world: &mut Self, result: StepResult| match result {
            Ok((id, done)) => {
                let sent = Sent {
                    site,
                    began,
                    process,
                    reservation: done.has_reservation.then_some(id),
                    group,
                    digest,
                    suffix: done.suffix,
                };
                world.after(world.transit, |world| network(world, sent));
            }
            Err(error) => world.fail(site, error, began, &[]),
        };
        self.step(
            process,
            None,
            |it, now| it.start(group, digest, &terms, date(now), now),
            then,
        );
    }

    /// Brings a hello to a server, and its reply back.
    pub(crate) fn deliver(&mut self, sent: Sent, server: usize) {
        self.answer(server, sent.clone().hello(), |world, result| {
            world.after(world.transit, |world| match result {
                Ok((_, reply)) => {
                    world.last_reply.clone_from(&reply.suffix);
                    world.reply(sent, &reply.suffix, reply.key.map(|it| it.bytes))
                }
                Err(error) => {
                    world.fail(sent.site, error, sent.began, &sent.suffix);
                    world.lose(sent);
                }
            });
        });
    }

    /// The client hears no more of its hello.
    pub(crate) fn lose(&mut self, sent: Sent) {
        self.abandon(sent.process, sent.reservation);
    }

    /// The server answers a hello, and the client never hears.
    pub(crate) fn lose_reply(&mut self, sent: Sent, server: usize) {
        self.answer(server, sent.clone().hello(), |world, _| world.lose(sent));
    }

    fn answer(
        &mut self,
        server: usize,
        hello: Hello<'_>,
        then: impl FnOnce(&mut Self, StepResult) + 'static,
    ) {
        let (group, digest, suffix) = (hello.group, hello.digest, hello.suffix.to_vec());
        let came = self.now;
        let then = move |world: &mut Self, result| {
            world.free_worker(server);
            then(world, result);
        };
        self.with_worker(server, move |world| {
            if world.now - came >= PATIENCE {
                return then(world, Err(Error::Timeout(PATIENCE)));
            }
            let (process, terms) = (world.any_process(server), world.terms(server));
            let asked = Trailer::decode(&suffix).ok().and_then(|it| it.agreement);
            let limits = world.limits(server, asked.map(|it| it.limits));
            let suffix = &suffix;
            let hello = Hello {
                group,
                digest,
                suffix,
            };
            world.step(
                process,
                None,
                |it, now| it.answer(hello, &terms, date(now), now),
                move |world, result| {
                    if let Ok((_, done)) = &result {
                        world.spend(done.key.as_ref().unwrap(), Side::Server, limits);
                    }
                    then(world, result);
                },
            );
        });
    }

    /// A handshake that needs a worker and no key.
    pub(crate) fn classical(&mut self, server: usize) {
        let came = self.now;
        self.with_worker(server, move |world| {
            world.sites[server].classical_delays.push(world.now - came);
            world.free_worker(server);
        });
    }

    /// Notes a client's failure. It is excused if the last `suffix` names a key that a KME has lost,
    /// or if a budget has refused it that is set below the demand.
    fn fail(&mut self, client: usize, error: Error, began: Time, suffix: &[u8]) {
        let named = Trailer::decode(suffix).ok().and_then(|it| it.key_id);
        let rates = self
            .sites
            .iter()
            .flat_map(|it| [it.settings.keys(), Some(it.settings.lookups())]);
        let is_excused = named.is_some_and(|id| self.network.has_lost(id))
            || error.is_over_budget() && rates.flatten().any(|it| it.per_second < 4.0);
        self.sites[client].results.fail(error, began, is_excused);
    }

    /// `servers_key` is `None` if the reply is a false server's.
    fn reply(&mut self, sent: Sent, reply: &[u8], servers_key: Option<u64>) {
        let (site, reservation, terms) = (sent.site, sent.reservation, self.terms(sent.site));
        let granted = Trailer::decode(reply).ok().and_then(|it| it.grant);
        let limits = self.limits(site, granted.map(|it| it.limits));
        let (began, suffix) = (sent.began, reply.to_vec());
        let then = move |world: &mut Self, result: StepResult| {
            let result = result.map(|(_, done)| done.key.unwrap());
            if let Ok(key) = &result {
                world.spend(key, Side::Client, limits);
                assert_eq!(Some(key.bytes), servers_key, "the ends have different keys");
            }
            world.sites[site].results.succeeded += usize::from(result.is_ok());
            if let (Some(_), Err(error)) = (servers_key, result) {
                world.fail(site, error, began, &suffix);
            }
        };
        self.step(
            sent.process,
            reservation,
            |it, now| it.finish(sent.hello(), reservation, reply, &terms, now),
            then,
        );
    }

    /// The limits on expansion between a site and an end that has stated its own.
    fn limits(&self, site: usize, theirs: Option<Limits>) -> Option<Limits> {
        let settings = &self.sites[site].settings;
        Some(
            settings
                .expansion
                .filter(|_| !settings.exempts)?
                .min(theirs?),
        )
    }

    fn spend(&mut self, input: &Spent, side: Side, limits: Option<Limits>) {
        if self.used.insert(input, side, limits, self.now)
            && let (Some((_, key)), Some(limits)) = (input.source.clone(), limits)
        {
            self.after(limits.max_age + ms(1001), move |_| {
                assert_eq!(key.strong_count(), 0, "an expired key is still in memory")
            });
        }
    }

    /// A stranger sends a hello with this trailer, and `then` reads the reply.
    pub(crate) fn stranger_sends(
        &mut self,
        server: usize,
        trailer: &Trailer<'_>,
        then: impl FnOnce(&mut Self, Result<Vec<u8>, Error>) + 'static,
    ) {
        let hello = Hello {
            group: triple(),
            digest: self.digest(),
            suffix: &trailer.encode().unwrap(),
        };
        self.answer(server, hello, |world, result| {
            then(world, result.map(|it| it.1.suffix))
        });
    }

    /// A stranger sends a hello under a peer's name: with an invented key ID, or asking for a key.
    pub(crate) fn stranger(&mut self, server: usize, sender: &str, invents_id: bool) {
        let id = self.invented_id();
        let trailer = Trailer {
            sender,
            key_id: invents_id.then_some(&id),
            want: true,
            ..Trailer::default()
        };
        self.stranger_sends(server, &trailer, |_, _| {});
    }

    /// A stranger agrees to expansion under a peer's name, as a new client each time.
    pub(crate) fn stranger_agrees(&mut self, server: usize, sender: &str) {
        let agreement = Some(Agreement {
            name: self.rng.u64(..).to_be_bytes(),
            number: 1,
            limits: limits(secs(120)),
            exempt: Vec::new(),
        });
        self.stranger_sends(
            server,
            &Trailer {
                sender,
                agreement,
                ..Trailer::default()
            },
            |_, _| {},
        );
    }

    /// Someone names an index of the stream between alice and bob, to the end that collects.
    pub(crate) fn guess_index(&mut self, (client, server): (usize, usize), index: u32) {
        let id = format!("{}/{index}", self.network.busiest_stream().unwrap());
        if self.sites[client].settings.flow == Flow::Client {
            let hello = Trailer {
                sender: "alice",
                recipient: Some("bob"),
                key_id: Some(&id),
                streams: Some(Vec::new()),
                ..Trailer::default()
            };
            return self.stranger_sends(server, &hello, |_, _| {});
        }
        self.send_hello(client, triple(), move |world, sent| {
            let reply = Trailer {
                sender: "bob",
                key_id: Some(&id),
                streams: Some(Vec::new()),
                key_tag: Some([0; 8]),
                ..Trailer::default()
            };
            world.reply(sent, &reply.encode().unwrap(), None);
        });
    }

    /// Someone copies a hello, and sends the copy after it.
    pub(crate) fn replay_later(&mut self, sent: Sent, server: usize) {
        self.deliver(sent.clone(), server);
        self.copy(&sent, server);
    }

    pub(crate) fn copy(&mut self, sent: &Sent, server: usize) {
        self.answer(server, sent.hello(), |_, _| {});
    }

    /// Someone copies a hello, and sends the copy ahead of it.
    pub(crate) fn replay(&mut self, sent: Sent, server: usize) {
        self.copy(&sent, server);
        self.deliver(sent, server);
    }

    /// A false server answers a hello under a peer's name, with what it can read there or invent.
    pub(crate) fn false_server(
        &mut self,
        client: usize,
        sender: &'static str,
        group: &'static Group,
    ) {
        self.send_hello(client, group, move |world, sent| {
            let ids: Vec<_> = (0..20).map(|_| world.invented_id()).collect();
            if group.layout == Layout::Paper {
                return world.reply(sent, Uuid::try_parse(&ids[0]).unwrap().as_bytes(), None);
            }
            let seen = world.last_reply.clone();
            if let Ok(mut reply) = Trailer::decode(&seen)
                && reply.grant.is_some()
                && world.rng.bool()
            {
                reply.key_id = reply.announced.first().copied().or(reply.key_id);
                return world.reply(sent, &reply.encode().unwrap(), None);
            }
            let hello = Trailer::decode(&sent.suffix).unwrap();
            let offer = hello.offers.first().filter(|_| world.rng.bool());
            let copied = offer.map(|it| it.key_id).filter(|_| world.rng.bool());
            let reply = Trailer {
                sender,
                key_id: hello.key_id.or(copied).or(Some(&ids[0])),
                key_tag: Some([0; 8]),
                store: Some(offer.map_or(world.rng.u64(..).to_be_bytes(), |it| it.store)),
                announced: ids[1..].iter().map(String::as_str).collect(),
                missing: hello.key_id.into_iter().collect(),
                ..Trailer::default()
            };
            let reply = reply.encode().unwrap();
            world.reply(sent, &reply, None);
        });
    }

    /// Runs a little traffic after trouble has ended, and then expects no handshake to fail.
    #[track_caller]
    pub(crate) fn expect_service(
        &mut self,
        ends: (usize, usize),
        group: &'static Group,
        within: Duration,
    ) {
        self.load(ends, group, 1.0, within);
        let results = self.load(ends, group, 1.0, secs(10));
        assert!(
            results.succeeded > 0 && results.failures.is_empty(),
            "{results:?}"
        );
    }

    /// All faults have just ended. Of the handshakes that begin 5 s from now or later, only one
    /// that names a key which a KME has lost may fail.
    #[track_caller]
    pub(crate) fn expect_recovery(&mut self, pairs: &[(usize, usize)]) {
        let back = self.now + secs(5);
        // The first handshakes may come at once, or only when service should be back.
        let quiet = self.rng.choice([0, 5]).unwrap();
        self.run_for(secs(quiet));
        // A stream can take four calls for one key, and a KME may serve only ten in a second.
        let round = secs(1 + u64::from(self.sites[0].settings.opens_streams));
        while self.now < back + secs(8) {
            for &ends in pairs {
                self.connect(ends, triple());
                self.run_for(round / pairs.len() as u32);
            }
        }
        let end = self.now + self.longest_timeout * 2;
        while self.now < end && (self.now < back + secs(16) || self.is_waiting()) {
            self.run_for(secs(4));
        }
        for (client, _) in pairs {
            let Results {
                last_unexcused,
                failures,
                ..
            } = &self.sites[*client].results;
            let last = failures.last();
            assert!(
                *last_unexcused < back,
                "{client} {:?} late: {last:?}",
                *last_unexcused - back
            );
        }
    }

    fn terms(&self, site: usize) -> Terms {
        self.sites[site].settings.terms.clone()
    }

    fn any_process(&mut self, site: usize) -> usize {
        *self.rng.choice(&self.sites[site].processes).unwrap()
    }

    fn digest(&mut self) -> ShareDigest {
        let mut digest = ShareDigest([0; 32]);
        self.rng.fill(&mut digest.0);
        digest
    }

    fn invented_id(&mut self) -> String {
        Uuid::from_u128(self.rng.u128(1..)).to_string()
    }
}
