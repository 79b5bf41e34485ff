//! The checks that spend keys, and those that need both sites.

use std::time::{Duration, Instant};

use etsi_client::KeyBytes;
use qkdkem_supply::Settings;
use qkdkem_supply::backend::{Answer, Cause, Delivery, Failure, KeyId, Request};
use qkdkem_supply::settings::{KmeSettings, PeerSettings};

use super::access::{KEY_BITS, deadline};
use super::admission;
use super::kme::Kme;
use super::report::{Problem, Report, Verdict, millis};
use super::site::{Site, api};

/// How long a server waits for a key to reach the far KME.
const TOLERATED_DELAY: Duration = Duration::from_millis(300);
/// How long we wait, to tell a late key from a missing one.
const LONGEST_DELAY: Duration = Duration::from_secs(2);

/// One key, as both ends got it.
struct Exchange {
    id: KeyId,
    drawn: KeyBytes,
    collected: KeyBytes,
    /// How long after the first request the far KME still lacked it.
    delay: Duration,
    /// Whether the far KME granted it a second time.
    again: Result<bool, Failure>,
}

/// Checks that the two sites' settings fit together.
pub(super) fn are_a_pair(here: &Site, there: &Site, report: &mut Report) -> bool {
    let mut fit = true;
    let (ours, theirs) = (&here.settings, &there.settings);
    if ours.sae_id == theirs.sae_id {
        let cause = format!("both settings are those of {:?}", ours.sae_id);
        report.fail("pair", cause, "give --peer-config the other site's file");
        return false;
    }
    if let (Some(a), Some(b)) = (kme_towards(ours, theirs), kme_towards(theirs, ours))
        && api(a) != api(b)
    {
        let cause = format!("one site uses {} and the other {}", api(a), api(b));
        let (a, b) = (a.section(), b.section());
        let fix = format!("set the same `api` and `streams` under [{a}] here and [{b}] there");
        report.fail("pair", cause, fix);
        fit = false;
    }
    for (a, b) in [(ours, theirs), (theirs, ours)] {
        let (a_id, b_id) = (&a.sae_id, &b.sae_id);
        if a.peers.position(b_id).is_none() {
            let fix = format!("give `qkdkem peer add` there the card of {b_id:?}");
            let cause = format!("{a_id:?} does not list {b_id:?} as a peer");
            report.fail("pair", cause, fix);
            fit = false;
        }
        check_name(a, b, report);
        if !b.accept_flows.contains(&a.flow) {
            let cause = format!(
                "as a TLS client {a_id:?} uses the {} flow, which {b_id:?} does not accept",
                a.flow
            );
            report.warn(
                "pair",
                cause,
                "if it is to be one, change its `flow` or the other's `accept_flows`",
            );
        }
    }
    if fit {
        let message = format!("{:?} and {:?} name each other", ours.sae_id, theirs.sae_id);
        report.ok("pair", message);
    }
    let (here, there) = ((ours, &here.admission), (theirs, &there.admission));
    admission::check_pair(here, there, report);
    admission::check_pair(there, here, report);
    fit
}

/// The KME at which `site` gets the keys for `other`.
fn kme_towards<'a>(site: &'a Settings, other: &Settings) -> Option<&'a KmeSettings> {
    site.kme(&site.peers.find(&other.sae_id)?.kme)
}

/// Warns if `a` asks its KME for `b` under another name than `b` has at its own.
fn check_name(a: &Settings, b: &Settings, report: &mut Report) {
    if let (Some(peer), Some(kme)) = (a.peers.find(&b.sae_id), kme_towards(b, a))
        && peer.kme_sae_id != kme.sae_id
    {
        let cause = format!(
            "{:?} asks its KME for {:?}, and {:?} is {:?} at its own",
            a.sae_id, peer.kme_sae_id, b.sae_id, kme.sae_id
        );
        let fix = "correct `kme_sae_id` at the one, or `sae_id` under [kmes.NAME] at the other";
        report.warn("pair", cause, fix);
    }
}

/// Draws one key at each KME, for its first peer, and throws it away.
pub(super) async fn draw_from_each(site: &Site, report: &mut Report) {
    for kme in site.kmes.values() {
        if let Some(peer) = site.settings.peers_at(&kme.settings).next() {
            draw_one(&End { kme, peer }, report).await;
        }
    }
}

async fn draw_one(end: &End<'_>, report: &mut Report) {
    let peer = &end.peer.sae_id;
    let outcome = match end.kme.backend.opens_streams() {
        true => open_alone(end, report).await,
        false => {
            let drawn = count(end.key(Request::Draw(1)).await, report);
            drawn.map(|_| format!("drew a key of {KEY_BITS} bits for {peer:?}"))
        }
    };
    if let Some(message) = report.require("keys", outcome) {
        report.ok("keys", message);
    }
}

/// Passes one key in each direction.
pub(super) async fn compare(here: &Site, there: &Site, report: &mut Report) {
    let (Some(ours), Some(theirs)) = (End::towards(here, there), End::towards(there, here)) else {
        return report.skip("keys", "these need a working KME connection, checked above");
    };
    let mut keys = Vec::new();
    for (drawer, collector) in [(&ours, &theirs), (&theirs, &ours)] {
        let route = format!("{:?} to {:?}", collector.peer.sae_id, drawer.peer.sae_id);
        let exchange = match drawer.kme.backend.opens_streams() {
            true => by_stream(drawer, collector, report).await,
            false => by_id(drawer, collector, report).await,
        };
        let exchange = exchange.map_err(Problem::from);
        let exchange = exchange.map_err(|it| Problem::new(format!("{route}: {}", it.0), it.1));
        // After a failure a second key would only be wasted.
        let Some(exchange) = report.require("keys", exchange) else {
            return;
        };
        if !judge(&exchange, &route, report) {
            return;
        }
        keys.push(exchange.drawn);
    }

    if keys[0].expose() != keys[1].expose() {
        return report.ok("freshness", "the two keys differ from each other");
    }
    let allowed = [&ours, &theirs]
        .iter()
        .all(|end| end.kme.settings.danger_allow_repeated_keys);
    report.problem("freshness", if allowed { Verdict::Warning } else { Verdict::Failed }, Problem::new(
        "the KMEs gave the same bytes for two keys, as QUBIP's ETSI 004 server does for every stream",
        format!(
            "use KMEs that give fresh keys; in a lab, set danger_allow_repeated_keys = true under [{}] at both sites",
            ours.kme.settings.section()
        ),
    ));
}

/// Returns whether the two ends agree.
fn judge(exchange: &Exchange, route: &str, report: &mut Report) -> bool {
    let id = exchange.id.escape_debug();
    if exchange.drawn.expose() != exchange.collected.expose() {
        let cause = format!("{route}: the two KMEs gave different bytes for {id}");
        report.fail(
            "keys",
            cause,
            "check that they are the two ends of one QKD link, and resynchronise them",
        );
        return false;
    }
    report.ok(
        "keys",
        format!("{route}: both ends have the same {KEY_BITS} bits for {id}"),
    );
    if exchange.delay > TOLERATED_DELAY {
        let cause = format!(
            "{route}: the key was still missing at the far KME after {}, longer than a server waits",
            millis(exchange.delay)
        );
        let fix = "speed up the link between the KMEs, or use the server flow with a pool, whose \
                   keys are older";
        report.warn("keys", cause, fix);
    }
    match &exchange.again {
        Ok(false) => report.ok("single-use", format!("{route}: a second request for it is refused")),
        Ok(true) => report.warn(
            "single-use",
            format!("{route}: the KME grants the same ID twice, so only this provider's memory of recent keys stops a replay"),
            "have the KME delete what it has delivered, and run `qkdkem agent` so that all processes share that memory",
        ),
        Err(error) => report.problem("single-use", Verdict::Warning, error.clone()),
    }
    true
}

/// A site's end of its link to one peer, reached through the back end that handshakes use.
struct End<'a> {
    kme: &'a Kme,
    peer: &'a PeerSettings,
}

impl<'a> End<'a> {
    /// `None` unless the KME for `other` answers.
    fn towards(site: &'a Site, other: &Site) -> Option<Self> {
        let peer = site.settings.peers.find(&other.settings.sae_id)?;
        let kme = site.kmes.get(&peer.kme)?;
        Some(Self { kme, peer })
    }

    async fn call(&self, request: Request) -> Result<Answer<KeyBytes>, Failure> {
        let (Kme { settings, backend }, peer) = (self.kme, &self.peer.kme_sae_id);
        backend.call(peer, &request, deadline(settings)).await
    }

    async fn key(&self, request: Request) -> Result<(KeyId, KeyBytes), Failure> {
        match self.call(request).await? {
            Answer::Keys(mut keys) => Ok(keys.remove(0)),
            other => unreachable!("a call for a key gave {other:?}"),
        }
    }

    async fn open(&self) -> Result<KeyId, Failure> {
        match self.call(Request::Open).await? {
            Answer::Opened(id) => Ok(id),
            other => unreachable!("a call for a stream gave {other:?}"),
        }
    }

    async fn close(&self, id: &KeyId, report: &mut Report) {
        if let Err(failure) = self.call(Request::Close(id.clone())).await {
            report.problem("keys", Verdict::Warning, failure);
        }
    }
}

async fn by_id(
    drawer: &End<'_>,
    collector: &End<'_>,
    report: &mut Report,
) -> Result<Exchange, Failure> {
    let (id, drawn) = count(drawer.key(Request::Draw(1)).await, report)?;
    let collect = async || collector.key(Request::Collect(vec![id.clone()])).await;
    let ((_, collected), delay) = patiently(&collect).await?;
    let again = was_granted(collect().await);
    Ok(Exchange {
        id,
        drawn,
        collected,
        delay,
        again,
    })
}

async fn open_alone(end: &End<'_>, report: &mut Report) -> Result<String, Failure> {
    let (id, peer) = (end.open().await?, &end.peer.sae_id);
    let key = count(end.key(Request::Read(id.clone())).await, report);
    end.close(&id, report).await;
    match key {
        Ok(_) => Ok(format!(
            "opened a stream to {peer:?} and read a key of {KEY_BITS} bits"
        )),
        Err(failure) if failure.cause == Cause::NotFound => Ok(format!(
            "opened a stream to {peer:?}; it has no key until the peer joins, so add --peer-config"
        )),
        Err(failure) => Err(failure),
    }
}

/// In a handshake's order: the client opens, the server joins and reads, the client reads.
async fn by_stream(
    client: &End<'_>,
    server: &End<'_>,
    report: &mut Report,
) -> Result<Exchange, Failure> {
    let id = client.open().await?;
    let join = async || server.call(Request::Join(id.clone())).await;
    let read = async |end: &End<'_>| Ok(end.key(Request::Read(id.clone())).await?.1);
    let exchange = async {
        let (_, delay) = patiently(&join).await?;
        let collected = count(patiently(async || read(server).await).await, report);
        let again = was_granted(join().await);
        server.close(&id, report).await;
        Ok(Exchange {
            id: id.clone(),
            collected: collected?.0,
            drawn: read(client).await?,
            delay,
            again,
        })
    };
    let exchange = exchange.await;
    client.close(&id, report).await;
    exchange
}

/// Repeats `call` while the key is not found. Also returns the time from the first try to the last
/// that failed.
async fn patiently<T>(
    call: impl AsyncFn() -> Result<T, Failure>,
) -> Result<(T, Duration), Failure> {
    let started = Instant::now();
    let mut delay = Duration::ZERO;
    loop {
        let asked = started.elapsed();
        match call().await {
            Err(failure) if failure.cause == Cause::NotFound && asked < LONGEST_DELAY => {
                delay = asked
            }
            outcome => return outcome.map(|value| (value, delay)),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn was_granted<T>(second_try: Result<T, Failure>) -> Result<bool, Failure> {
    match second_try {
        Ok(_) => Ok(true),
        Err(failure) if failure.delivery == Delivery::Answered => Ok(false),
        Err(failure) => Err(failure),
    }
}

/// Counts the key that a call has spent, or may have.
fn count<T>(outcome: Result<T, Failure>, report: &mut Report) -> Result<T, Failure> {
    let failure = outcome.as_ref().err();
    report.keys_spent +=
        usize::from(failure.is_none_or(|it| it.delivery == Delivery::PerhapsServed));
    outcome
}
