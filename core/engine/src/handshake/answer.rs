//! The TLS server's step: from the suffix of a hello to the suffix of the reply, and a key.

use std::time::Duration;

use qkdkem_hybrid::expansion::Mark;
use qkdkem_hybrid::trailer::StoreName;
use qkdkem_hybrid::{Layout, Trailer};

use super::progress::{Step, Stepped, named_in_paper, paper_suffix, wait};
use super::streams::Route;
use crate::context::{Context, Supplied};
use crate::expansion::{Ask, Granting, Supply};
use crate::ledger::{Held, Input};
use crate::link::Named;
use crate::site::Site;
use crate::step::Handshake;
use crate::{Error, Flow, Hello, Result, Standing, admission};

/// Replies tell of an unknown ID for at least this long, since the client may pool keys for longer.
const UNKNOWN_TIME: Duration = Duration::from_secs(60);

/// What a hello has asked of the reply.
#[derive(Default)]
struct Reply {
    route: Route,
    expansion: Option<Ask>,
    /// This store's name, if the reply is to give it.
    store: Option<StoreName>,
    /// How many keys to announce, and the age of the key that the hello proved, or zero.
    wanted: usize,
    redeemed: Duration,
    /// Whether keys are drawn for its wishes before any demand has shown.
    is_trusted: bool,
    /// The age of a key that the hello reported as missing.
    reported: Option<Duration>,
}

pub(crate) fn answer(
    site: &mut Site,
    handshake: &mut Handshake,
    hello: Hello<'_>,
    date: u64,
) -> Stepped {
    let first_peer = handshake.terms.first_peer(&site.cx.config);
    let mut trailer = Trailer::default();
    let named = if hello.group.layout == Layout::Paper {
        trailer.sender = &first_peer;
        named_in_paper(hello.suffix)?
    } else {
        trailer = Trailer::decode(hello.suffix)?;
        trailer.key_id.map(|id| Named::Spelled(id.into()))
    };
    let has_drawn = named.is_some() || trailer.streams.is_some() && trailer.recipient.is_some();
    let flow = *handshake.flow.insert(Flow::of(has_drawn));
    handshake.signer = admit(&site.cx, handshake, (hello, &trailer, flow), date)?;

    let (mut step, mut reply, mut offered) = (Step::new(site, handshake)?, Reply::default(), None);
    reply.route = Route::new(&mut step.peer, &trailer, flow);
    if flow == Flow::Server {
        reply.is_trusted = trailer.want && step.handshake.signer.is_some() && step.peer.cx.is_agent;
        let link = &mut *step.peer.link;
        if let Some(age) = link.issued.confirmed_by(&trailer.loss_proofs) {
            link.keys_lost_at_peer(step.peer.cx, age);
        }
        reply.reported = link.issued.age_of(&trailer.missing);
        if !step.handshake.terms.is_fresh {
            reply.expansion = step.expansion.receive(&step.peer, &trailer, &hello.digest);
        }
        if reply.expansion.is_none() && hello.group.layout == Layout::Trailer {
            offered = reply.look_ahead(&mut step, &trailer);
        }
    }

    // The hello is judged here, once, and every limit goes by that.
    let is_proved = offered.is_some() || reply.expansion.is_some_and(|it| it.claim.is_some());
    step.handshake.standing = match step.handshake.signer {
        Some(_) => Standing::Signed,
        None if is_proved => {
            step.peer.link.draws.budget.proved(step.peer.cx.now);
            Standing::Proved
        }
        None => Standing::Anonymous,
    };

    match (offered, reply.expansion) {
        (Some(key), _) => reply.write(step, key),
        (None, Some(ask)) => reply.expand(step, ask),
        (None, None) if flow == Flow::Server => reply.draw(step),
        (None, None) => reply.route.collect(&mut step, named).and(reply.wait()),
    }
}

/// Makes all the checks that come before a key is touched. Returns the key that signed the hello.
fn admit(
    cx: &Context,
    handshake: &mut Handshake,
    (hello, trailer, flow): (Hello<'_>, &Trailer<'_>, Flow),
    date: u64,
) -> Result<Option<[u8; 32]>> {
    let (config, us) = (&cx.config, &cx.config.sae_id);
    let peer = handshake.set_peer(config, trailer.sender)?;
    if !trailer.servers.is_empty() && !trailer.servers.contains(&Mark::of(us)) {
        return Err(Error::OtherServer(peer));
    }
    Route::check(config.kme_of(&peer).api, trailer, flow)?;
    if !config.accept_flows.contains(&flow) {
        return Err(Error::FlowRefused(peer, flow));
    }
    if let Some(recipient) = trailer.recipient.filter(|id| **id != **us) {
        return Err(Error::WrongRecipient(peer, recipient.into(), us.clone()));
    }
    match &config.peer(&peer)?.1.admission[..] {
        _ if config.admits_paper_groups && hello.group.layout == Layout::Paper => Ok(None),
        [] if config.requires_admission => Err(Error::NoAdmissionKey(peer)),
        [] => Ok(None),
        keys => admission::check(keys, hello, trailer, &cx.shared.hellos, date)
            .map(Some)
            .map_err(|why| Error::NotAdmitted(peer, why)),
    }
}

impl Reply {
    fn wait(self) -> Stepped {
        let has_wished = self.is_trusted && self.route.can_draw;
        wait(Box::new(move |step, got| match (got, self.expansion) {
            (Ok(Supplied::Retry), Some(ask)) => self.expand(step, ask),
            (Ok(supplied), _) => self.write(step, supplied.into_key()?),
            (Err(error), _) if self.route.can_replace(&error) => self.take_spare(step),
            // The key that was drawn to be announced must not cost this handshake its own.
            (Err(error @ (Error::Kme(_) | Error::Timeout(_))), None) if has_wished => {
                let key = step.peer.link.pool.pop().ok_or(error)?;
                self.write(step, key)
            }
            (Err(error), _) => Err(error),
        }))
    }

    /// Reads what a hello says of lookahead, and returns the key that it has proved, if any.
    fn look_ahead(&mut self, step: &mut Step<'_>, hello: &Trailer<'_>) -> Option<Held> {
        let (store, now, peer) = (step.peer.cx.store, step.peer.cx.now, &mut step.peer);
        self.store = Some(peer.cx.config.looks_ahead().then_some(store)?);
        let offer = hello.offers.iter().find(|offer| offer.store == store);
        let key = offer.and_then(|offer| peer.redeem(offer, &step.handshake.digest));
        self.wanted = offer.map_or(hello.want.into(), |offer| offer.want.into());
        let looks_ahead = self.wanted > 0 || key.is_some();
        (peer.link.forecast.bursts).record(looks_ahead.into(), self.is_trusted, now);
        key.inspect(|key| self.redeemed = key.age(now))
    }

    /// The server flow: gets a new key.
    fn draw(self, mut step: Step<'_>) -> Stepped {
        if !self.route.can_draw {
            return self.take_spare(step);
        }
        // A pooled key saves the next handshake two KME calls if it is announced, and this
        // handshake only one. So a small pool is left for announcing.
        let announces = self.wanted > 0 && step.peer.is_pool_for_announcing(self.is_trusted);
        let (id, need) = (step.handshake.id, step.need(step.handshake.standing));
        let wants_fresh = announces || self.reported.is_some();
        if let Some(key) = step.peer.draw(id, need, wants_fresh)? {
            return self.write(step, key);
        }
        if self.is_trusted && announces {
            step.peer.draw_to_announce(id);
        }
        self.wait()
    }

    fn take_spare(mut self, mut step: Step<'_>) -> Stepped {
        self.route.take_spare(&mut step)?;
        self.wait()
    }

    fn expand(self, mut step: Step<'_>, ask: Ask) -> Stepped {
        let supply = Supply {
            can_draw: self.route.can_draw,
            wants_fresh: self.reported.is_some(),
            is_trusted: self.is_trusted,
        };
        let sessions = step.expansion.sessions_with(&step.peer.link.name);
        let served = match sessions.expand(&mut step.peer, step.handshake, (ask, supply))? {
            Granting::Served(served) => served,
            Granting::Waiting => return self.wait(),
            Granting::Declined => return self.draw(step),
        };
        let trailer = Trailer {
            grant: Some(served.grant),
            announced: served.announced.as_deref().into_iter().collect(),
            ..Trailer::default()
        };
        self.send(step, served.input, trailer)
    }

    /// Ends the step with a fresh key.
    fn write(self, mut step: Step<'_>, key: Held) -> Stepped {
        if step.handshake.group.layout == Layout::Paper {
            let (suffix, input) = (paper_suffix(key.id())?, step.spend(key)?);
            return step.keyed(suffix, input);
        }
        let (handshake, peer) = (&*step.handshake, &mut step.peer);
        let (mut announced, mut missing) = (Vec::new(), Vec::new());
        // No pooled key is announced until the client confirms or withdraws its report.
        if let Some(age) = self.reported {
            let proof = key.key.loss_proof(&handshake.digest);
            peer.link.issued.expect(proof, age);
        } else if self.route.can_draw {
            announced = peer.announce(self.wanted, handshake.standing, self.redeemed);
        } else if handshake.flow == Some(Flow::Client) {
            let max_age = UNKNOWN_TIME.max(peer.device.config.max_key_age);
            missing.extend(peer.link.source.unknown.iter().cloned());
            missing.retain(|(_, since)| peer.cx.now - *since < max_age);
        }
        let trailer = Trailer {
            announced: announced.iter().map(|id| &**id).collect(),
            missing: missing.iter().map(|(id, _)| &**id).collect(),
            ..Trailer::default()
        };
        let input = step.spend(key)?;
        self.send(step, input, trailer)
    }

    fn send(self, mut step: Step<'_>, input: Input, others: Trailer<'_>) -> Stepped {
        let trailer = Trailer {
            streams: self.route.reply(&mut step),
            sender: &step.peer.cx.config.sae_id,
            key_id: Some(&input.source.id),
            key_tag: Some(input.key.tag(&step.handshake.digest)),
            store: self.store,
            ..others
        };
        let suffix = trailer.encode().map_err(Error::Encoding)?;
        step.keyed(suffix, input)
    }
}
