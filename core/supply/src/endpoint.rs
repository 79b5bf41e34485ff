//! A key exchange from end to end: the KEM's part, and the QKD key from wherever it is kept.

use std::mem;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use etsi_client::KeyBytes;
use qkdkem_engine::{Name, Shared, Terms};
use qkdkem_hybrid::trailer::{MAX_ID_LEN, MAX_SERVERS};
use qkdkem_hybrid::{
    BaseSecret, Group, KeyPair, Layout, OsRandom, Secret, Share, ShareDigest, Side, Status,
};

use crate::agent::protocol::{Hello, Request};
use crate::caller::{self, Caller};
use crate::clocks::Clocks;
use crate::config::Config;
use crate::driver::{self, Driver};
use crate::key_pairs::KeyPairs;
use crate::log::Log;
use crate::process::exit::{self, ShutDown};
use crate::process::fork::{PerProcess, Process};
use crate::process::memory::Mapping;
use crate::process::stack::{self, Depth, StepHost};
use crate::settings::{Environment, LogSettings};
use crate::sync::lock;
use crate::{Error, Host, Reason, Settings, agent};

/// Settings, credentials and logs, loaded once. Forked children may share it.
///
/// Loading starts no thread, opens no connection, and does not fail: hosts ignore a provider that
/// fails to load, and carry on without QKD. An error is kept instead, and fails each exchange.
#[derive(Clone)]
pub struct Setup {
    terms: Terms,
    host: Arc<dyn Host>,
    log: Arc<Log>,
    code_points: Vec<(&'static Group, u16)>,
    source: Result<Source, Error>,
    /// The name of this program, if an audit log here needs it.
    program: Option<Arc<str>>,
}

#[derive(Clone)]
enum Source {
    Kme(Arc<Config>, Shared),
    Agent(agent::Address),
}

impl Source {
    fn check(&self, terms: &Terms) -> Result<(), Error> {
        if terms.only_peers.len() > MAX_SERVERS {
            let detail = format!("a service can have at most {MAX_SERVERS} only-peers; name fewer");
            return Err(Error::settings(detail));
        }
        Ok(terms.check(|id| match self {
            Self::Kme(config, ..) => config.settings.peers.find(id).is_some(),
            Self::Agent(_) => (1..=MAX_ID_LEN).contains(&id.len()),
        })?)
    }
}

impl Setup {
    /// Loads the settings that [`Settings::find_with`] finds, and the files that they name.
    pub fn load(path: Option<&Path>, environment: Environment<'_>, host: Arc<dyn Host>) -> Self {
        stack::run_once(|| Self::keeping_errors(Settings::find_with(path, environment), host))
    }

    /// Loads the files that `settings` name, for a host that can refuse to start. Unlike
    /// [`load`](Self::load), it returns the error.
    pub fn new(settings: Settings, host: Arc<dyn Host>) -> Result<Self, Error> {
        stack::run_once(|| Self::keeping_errors(Ok(settings), host)).checked()
    }

    /// Has this service take keys shared with these peers alone, or with any if there are none. The
    /// first is the one that is meant in the client flow and in the paper's groups.
    ///
    /// If none is listed, that is an error, which is kept like any other. Only an agent knows its
    /// own list, so with one the error comes at each exchange.
    pub fn only_peers(mut self, ids: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.terms.only_peers = ids.into_iter().map(|it| Name::from(it.as_ref())).collect();
        self.source = self
            .source
            .and_then(|source| source.check(&self.terms).map(|()| source));
        self
    }

    /// Says that this service sends a hello again, unchanged, until it is answered, as IKE does.
    /// Servers then admit its signed hellos for as long as that can take.
    pub fn retransmitting(mut self) -> Self {
        self.terms.retransmits = true;
        self
    }

    /// Has each handshake of this service take a key of its own, even where expansion is on.
    pub fn fresh(mut self) -> Self {
        self.terms.is_fresh = true;
        self
    }

    /// Returns the error that it has kept, if there is one.
    pub fn checked(self) -> Result<Self, Error> {
        self.source.as_ref().map_err(Error::clone)?;
        Ok(self)
    }

    fn keeping_errors(settings: Result<Settings, Error>, host: Arc<dyn Host>) -> Self {
        let usable = settings.as_ref().ok();
        let log = Log::open(usable.map_or(&LogSettings::default(), |it| &it.log));
        let code_point = |group: &Group| usable.map_or(group.code_point, |it| it.code_point(group));
        let code_points = Vec::from_iter(Group::built_in().map(|it| (it, code_point(it))));
        let source = settings.and_then(|settings| match &settings.agent {
            Some(agent) => Ok(Source::Agent(agent::Address::new(
                agent,
                settings.timeout,
                Arc::new(StepHost),
            ))),
            None => {
                let config = Config::load(settings, log.clone())?;
                let shared = config.share(Mapping::shared)?;
                Ok(Source::Kme(config, shared))
            }
        });
        let is_audited = matches!(&source, Ok(Source::Kme(config, ..)) if config.audit.is_some());
        Self {
            terms: Terms::default(),
            host,
            program: is_audited.then(|| caller::program("self")).flatten(),
            log,
            code_points,
            source,
        }
    }

    /// The groups to advertise, with their code points.
    pub fn groups(&self) -> &[(&'static Group, u16)] {
        &self.code_points
    }

    /// Writes a failure to the log. `context` says what was being done.
    pub fn log_error(&self, context: &str, error: &Error) {
        self.log.error(context, error).write();
    }

    fn check_roles(&self, group: &Group, is_client: bool) -> Result<(), Error> {
        match &self.source {
            Ok(Source::Kme(config, ..)) => config.check_roles(group, is_client),
            _ => Ok(()),
        }
    }
}

/// A program's end of key exchanges.
///
/// A forked child may go on using it: it starts with no key, thread or connection of its parent's.
/// Each step runs on a stack of its own, which is then wiped.
pub struct Endpoint {
    setup: Arc<Setup>,
    supply: PerProcess<Result<Arc<Supply>, Error>>,
}

enum Supply {
    Driver(LazyDriver),
    Agent(agent::Client, Mutex<KeyPairs>),
}

impl Supply {
    fn new(setup: &Setup) -> Result<Arc<Self>, Error> {
        let supply = Arc::new(match setup.source.clone()? {
            Source::Kme(config, shared) => Self::Driver(LazyDriver {
                config,
                shared,
                started: Mutex::new(None),
            }),
            Source::Agent(address) => Self::Agent(
                agent::Client::new(address, setup.terms.clone()),
                Mutex::default(),
            ),
        });
        exit::register(Arc::<Self>::downgrade(&supply));
        Ok(supply)
    }
}

impl ShutDown for Supply {
    fn shut_down(&self) {
        match self {
            Self::Driver(driver) => driver.shut_down(),
            Self::Agent(agent, pairs) => {
                agent.disconnect();
                *lock(pairs) = KeyPairs::default();
            }
        }
    }
}

/// A driver that starts, and so first calls its KME, when a valid share needs a key.
struct LazyDriver {
    config: Arc<Config>,
    shared: Shared,
    started: Mutex<Option<Arc<Driver>>>,
}

impl LazyDriver {
    fn get(&self) -> Result<Arc<Driver>, Error> {
        let mut started = lock(&self.started);
        if let Some(driver) = &*started {
            return Ok(driver.clone());
        }
        let driver =
            Driver::start_up(self.config.clone(), self.shared.clone(), Arc::new(StepHost))?;
        Ok(started.insert(driver).clone())
    }

    fn shut_down(&self) {
        let started = lock(&self.started).take();
        if let Some(driver) = started {
            driver.shut_down();
        }
    }
}

/// The client's side of an exchange. Dropping it gives back or closes what it has reserved.
///
/// What it has reserved stays with the process that made it: a forked child can finish the
/// exchange only with a key that the server has drawn.
pub struct ClientExchange {
    group: &'static Group,
    key_pair: KeyPair,
    digest: ShareDigest,
    share: Vec<u8>,
    reservation: Mutex<Reservation>,
    /// The supply that the reservation belongs to, and its process.
    supply: Weak<Supply>,
    process: Process,
}

/// What a hello holds, in this process's driver or at the agent.
#[derive(Default)]
struct Reservation {
    here: Option<driver::Reservation>,
    at_agent: Option<agent::Connection>,
}

impl ClientExchange {
    /// The client's share.
    pub fn share(&self) -> &[u8] {
        &self.share
    }
}

impl Drop for ClientExchange {
    fn drop(&mut self) {
        if self.process != Process::current() {
            // Releasing it would take the parent's locks, and close the parent's stream.
            mem::forget(mem::take(&mut self.reservation));
        }
    }
}

impl Endpoint {
    /// Does nothing yet.
    pub fn new(setup: Arc<Setup>) -> Self {
        Self {
            setup,
            supply: PerProcess::new(),
        }
    }

    /// Makes the client's share. In the client flow this draws a key.
    pub fn start(&self, group: &'static Group) -> Result<ClientExchange, Error> {
        self.on_own_stack(group, || self.make_share(group))
    }

    /// Answers a client's share with the server's, and derives the secret.
    pub fn answer(
        &self,
        group: &'static Group,
        client_share: &[u8],
    ) -> Result<(Vec<u8>, Secret), Error> {
        self.on_own_stack(group, || self.encapsulate(group, client_share))
    }

    /// Derives the client's secret from the server's share.
    pub fn finish(&self, exchange: &ClientExchange, server_share: &[u8]) -> Result<Secret, Error> {
        self.on_own_stack(exchange.group, || self.decapsulate(exchange, server_share))
    }

    /// Wipes this process's keys, closes its key streams and ends its background threads. Dropping
    /// does too, and so does the process's exit.
    pub fn shut_down(&self) {
        if let Some(Ok(supply)) = self.supply.made() {
            supply.shut_down();
        }
    }

    fn on_own_stack<T>(&self, group: &Group, step: impl FnOnce() -> T) -> T {
        let depth = match group.status {
            Status::Research => Depth::Deep,
            _ => Depth::Usual,
        };
        stack::run(depth, &*self.setup.host, step)
    }

    fn make_share(&self, group: &'static Group) -> Result<ClientExchange, Error> {
        self.setup.check_roles(group, true)?;
        let (supply, terms) = (self.supply()?, &self.setup.terms);
        let generate = || group.generate(&mut OsRandom);
        let (ready, is_busy) = match &**supply {
            Supply::Driver(_) => (None, false),
            // The clocks are read under the lock, so that threads see them in order.
            Supply::Agent(_, pairs) => lock(pairs).take(group, Clocks::read()),
        };
        let key_pair = ready.map_or_else(generate, Ok)?;
        let digest = digest(group, key_pair.public());
        let suffix;
        let mut reservation = Reservation::default();
        match &**supply {
            Supply::Driver(driver) => {
                (suffix, reservation.here) =
                    driver.get()?.start(group, &digest, terms, &self.caller())?;
            }
            Supply::Agent(agent, pairs) => {
                let make_next = || {
                    let began = Clocks::read();
                    // If this fails, the next hello tries again and reports it.
                    if is_busy && let Ok(next) = generate() {
                        lock(pairs).put(group, next, began);
                    }
                };
                (suffix, reservation.at_agent) = agent.start(group, &digest, make_next)?;
            }
        }
        let share = [key_pair.public(), &suffix].concat();
        Ok(ClientExchange {
            group,
            key_pair,
            digest,
            share,
            reservation: Mutex::new(reservation),
            supply: Arc::downgrade(supply),
            process: Process::current(),
        })
    }

    fn encapsulate(
        &self,
        group: &'static Group,
        client_share: &[u8],
    ) -> Result<(Vec<u8>, Secret), Error> {
        let Share { base, suffix } = group.split(Side::Client, client_share)?;
        let hello = Hello {
            group,
            digest: digest(group, base),
            suffix,
        };
        let encapsulate = || group.encapsulate(base, &mut OsRandom);
        self.setup.check_roles(group, false)?;
        let terms = &self.setup.terms;
        // Either way, all that can be wrong with the share is found before a key is touched.
        let ((mut share, secret), (suffix, key)) = match &**self.supply()? {
            Supply::Driver(driver) => (
                encapsulate()?,
                driver.get()?.answer(hello, terms, &self.caller())?,
            ),
            Supply::Agent(agent, _) => {
                group.check(Side::Client, base)?;
                let call = agent.send(Request::Answer(hello), None)?;
                (encapsulate()?, call.key()?)
            }
        };
        share.extend_from_slice(&suffix);
        Ok((share, join(secret, key)?))
    }

    fn decapsulate(&self, exchange: &ClientExchange, server_share: &[u8]) -> Result<Secret, Error> {
        let (group, key_pair) = (exchange.group, &exchange.key_pair);
        let reply = group.split(Side::Server, server_share)?;
        let hello = Hello {
            group,
            digest: exchange.digest,
            suffix: &exchange.share[key_pair.public().len()..],
        };
        let (supply, terms) = (self.supply()?, &self.setup.terms);
        let take_reservation = || match exchange.supply.as_ptr() == Arc::as_ptr(supply) {
            true => mem::take(&mut *lock(&exchange.reservation)),
            false => Reservation::default(),
        };
        match &**supply {
            Supply::Driver(driver) => {
                let secret = key_pair.decapsulate(reply.base)?;
                let (held, caller) = (take_reservation().here, self.caller());
                let key = driver
                    .get()?
                    .finish(hello, held, reply.suffix, terms, &caller);
                join(secret, key?)
            }
            Supply::Agent(agent, _) => {
                group.check(Side::Server, reply.base)?;
                let held = take_reservation().at_agent;
                let call = agent.send(Request::Finish(hello, reply.suffix), held)?;
                join(key_pair.decapsulate(reply.base)?, call.key()?.1)
            }
        }
    }

    fn caller(&self) -> Caller {
        Caller::this_process(self.setup.program.clone())
    }

    fn supply(&self) -> Result<&Arc<Supply>, Error> {
        self.supply
            .get(|| Supply::new(&self.setup))
            .as_ref()
            .map_err(Error::clone)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.shut_down();
    }
}

fn digest(group: &Group, client_base: &[u8]) -> ShareDigest {
    match group.layout {
        Layout::Trailer => ShareDigest::new(group, client_base),
        // Nothing in this layout refers to it.
        Layout::Paper => ShareDigest([0; 32]),
    }
}

/// The one place where a QKD key is used, and it ends here.
fn join(base: BaseSecret, key: KeyBytes) -> Result<Secret, Error> {
    let bytes = key
        .expose()
        .try_into()
        .map_err(|_| Error::new(Reason::Internal, "a key has the wrong length"))?;
    Ok(base.join(bytes))
}
