//! The TLS client's two steps: the suffix of its hello, and the key for the server's reply.

use std::sync::Arc;
use std::time::Duration;

use etsi_client::{KeyBytes, KeyId};
use qkdkem_hybrid::trailer::TrailerError;
use qkdkem_hybrid::{Group, Layout, ShareDigest, Side, Trailer};

use super::ahead::Offers;
use super::exchange::Exchange;
use super::ledger::Held;
use super::link::Kme;
use super::stream::Stream;
use super::{Hello, Peer, Store};
use crate::settings::Flow;
use crate::suffix::{self, NO_ID, Named};
use crate::{Error, Origin, Reason, admission};

/// What a hello has reserved until the server answers. Dropping it releases that.
pub(crate) struct Ticket {
    reserved: Reserved,
    waited: Duration,
}

enum Reserved {
    Key(Held),
    Stream(Stream),
    Offers(Offers),
}

impl Reserved {
    fn key_id(&self) -> Option<&KeyId> {
        match self {
            Self::Key(key) => Some(key.id()),
            Self::Stream(stream) => Some(&stream.id),
            Self::Offers(_) => None,
        }
    }
}

impl Store {
    pub(crate) fn start(
        &self,
        group: &'static Group,
        digest: &ShareDigest,
    ) -> Result<(Vec<u8>, Option<Ticket>), Error> {
        let mut exchange = Exchange::begin(self, group, Side::Client, Duration::ZERO)?;
        let hello = self.reserve(&mut exchange, group).and_then(|reserved| {
            let suffix = hello_suffix(&exchange, group, digest, reserved.as_ref())?;
            Ok((suffix, reserved))
        });
        let (suffix, reserved) = hello.inspect_err(|error| exchange.fail(error))?;
        let reserved =
            reserved.filter(|it| !matches!(it, Reserved::Offers(offers) if offers.is_empty()));
        Ok((
            suffix,
            reserved.map(|reserved| Ticket {
                reserved,
                waited: exchange.waited,
            }),
        ))
    }

    pub(crate) fn finish(
        &self,
        hello: Hello<'_>,
        ticket: Option<Ticket>,
        reply: &[u8],
    ) -> Result<KeyBytes, Error> {
        let (reserved, waited) = ticket
            .map(|ticket| (ticket.reserved, ticket.waited))
            .unzip();
        let mut exchange =
            Exchange::begin(self, hello.group, Side::Client, waited.unwrap_or_default())?;
        let key = match hello.group.layout {
            Layout::Paper => self.finish_paper(&mut exchange, hello, reserved, reply),
            Layout::Trailer => self.finish_trailer(&mut exchange, hello, reserved, reply),
        };
        Ok(exchange.derive(key.inspect_err(|error| exchange.fail(error))?))
    }

    fn reserve(&self, exchange: &mut Exchange, group: &Group) -> Result<Option<Reserved>, Error> {
        let active = exchange.active.clone();
        if *exchange.flow.insert(active.site.settings.flow) == Flow::Server {
            // Unusable credentials are better found now than after the server has spent a key.
            let link = active.link(Origin::Collected)?;
            let looks_ahead = group.layout == Layout::Trailer && active.looks_ahead();
            let offers = looks_ahead.then(|| self.ahead.reserve(&active));
            if offers.as_ref().is_none_or(Offers::is_empty) {
                link.check()?;
            }
            return Ok(offers.map(Reserved::Offers));
        }
        let peer = exchange.meet(self, None)?;
        Ok(Some(match active.link(Origin::Drawn)?.kme {
            Kme::V014(_) => Reserved::Key(peer.draw(exchange)?),
            Kme::V004(..) => Reserved::Stream(peer.open_stream(exchange)?),
        }))
    }

    fn finish_paper(
        &self,
        exchange: &mut Exchange,
        hello: Hello<'_>,
        reserved: Option<Reserved>,
        reply: &[u8],
    ) -> Result<Held, Error> {
        let peer = exchange.meet(self, None)?;
        if hello.suffix != NO_ID {
            // Version 0.1.0 of the reference echoes zeros.
            return redeem(
                exchange,
                &peer,
                reserved,
                reply == hello.suffix || reply == NO_ID,
            );
        }
        exchange.flow = Some(Flow::Server);
        let named = Named::in_paper(reply)?.ok_or_else(|| {
            Error::new(
                Reason::Flow,
                "the server named no key, so it expects the client to; set flow = \"client\"",
            )
        })?;
        peer.collect(exchange, named)
    }

    fn finish_trailer(
        &self,
        exchange: &mut Exchange,
        hello: Hello<'_>,
        reserved: Option<Reserved>,
        reply: &[u8],
    ) -> Result<Held, Error> {
        let (sent, reply) = (suffix::decode(hello.suffix)?, suffix::decode(reply)?);
        let named = Named::in_trailer(&reply)?
            .ok_or_else(|| suffix::malformed(TrailerError::Missing("key ID")))?;
        let tag = reply
            .key_tag
            .ok_or_else(|| suffix::malformed(TrailerError::Missing("key tag")))?;
        let peer = exchange.meet(self, Some(reply.sender))?;
        let key = match sent.key_id {
            Some(id) => redeem(
                exchange,
                &peer,
                reserved,
                reply.key_id == Some(id) && sent.recipient == Some(reply.sender),
            )?,
            None => {
                exchange.flow = Some(Flow::Server);
                match self.look_ahead(exchange, &peer, reserved, &sent, &reply) {
                    Some(key) => key,
                    None => peer.collect(exchange, named)?,
                }
            }
        };
        if key.with(|key| hello.digest.key_tag(key)) != tag {
            let detail = format!(
                "the key \"{}\" differs between our KME and that of {:?}; compare them with `qkdkem doctor`",
                key.id(),
                peer.sae_id()
            );
            return Err(Error::new(Reason::KeyMismatch, detail));
        }
        Ok(key)
    }

    /// Acts on a reply's announcements. Returns the offered key, if the server took it.
    fn look_ahead(
        &self,
        exchange: &Exchange,
        peer: &Arc<Peer>,
        mut reserved: Option<Reserved>,
        sent: &Trailer<'_>,
        reply: &Trailer<'_>,
    ) -> Option<Held> {
        let store = reply.store.filter(|_| exchange.active.looks_ahead())?;
        let offered = match &mut reserved {
            Some(Reserved::Offers(offers)) => offers.take(peer, store),
            _ => None,
        };
        // The reply is not authenticated yet, so it gets no more KME calls than were asked for.
        let offer = sent.offers.iter().find(|offer| offer.store == store);
        let asked = offer.map_or(sent.want.into(), |offer| offer.want.into());
        let announced = reply
            .announced
            .iter()
            .take(asked)
            .filter_map(|id| KeyId::new(id).ok());
        self.ahead.met(
            &exchange.active,
            peer,
            store,
            offered.is_none(),
            announced.collect(),
        );
        offered.filter(|key| reply.key_id == Some(key.id().as_str()))
    }
}

fn hello_suffix(
    exchange: &Exchange,
    group: &Group,
    digest: &ShareDigest,
    reserved: Option<&Reserved>,
) -> Result<Vec<u8>, Error> {
    let active = &exchange.active;
    let key_id = reserved.and_then(Reserved::key_id);
    if group.layout == Layout::Paper {
        return key_id.map_or(Ok(NO_ID.into()), suffix::paper);
    }
    let mut trailer = Trailer {
        sender: &active.site.settings.sae_id,
        recipient: key_id.map(|_| active.first_peer()),
        key_id: key_id.map(KeyId::as_str),
        ..Trailer::default()
    };
    if let Some(Reserved::Offers(offers)) = reserved {
        (trailer.want, trailer.offers) = (offers.want, offers.encode(digest));
    }
    match &active.signer {
        Some(signer) => signer.sign(trailer, digest, admission::now()),
        None => suffix::encode(&trailer),
    }
}

/// The client flow's key: the one that the hello named, if the server `echoed` its ID.
fn redeem(
    exchange: &mut Exchange,
    peer: &Arc<Peer>,
    reserved: Option<Reserved>,
    echoed: bool,
) -> Result<Held, Error> {
    exchange.flow = Some(Flow::Client);
    if !echoed {
        let detail = "the server answered with another key than the client drew for it; if it runs only the \
                      server flow, set flow = \"server\"";
        return Err(Error::new(Reason::Flow, detail));
    }
    match reserved {
        Some(Reserved::Key(key)) => Ok(key),
        Some(Reserved::Stream(stream)) => peer.read_stream(exchange, stream),
        _ => Err(Error::new(
            Reason::Misuse,
            "this share's QKD key is gone: it was used already, the process forked, or the agent restarted; start a new exchange",
        )),
    }
}
