//! The TLS server's step: from the suffix of a hello to the suffix of the reply, and a key.

use std::sync::Arc;
use std::time::Duration;

use etsi_client::KeyBytes;
use qkdkem_hybrid::{Layout, Side, Trailer};

use super::exchange::Exchange;
use super::ledger::Held;
use super::{Hello, Peer, Store};
use crate::settings::Flow;
use crate::suffix::{self, Named};
use crate::{Error, Reason, admission};

impl Store {
    pub(crate) fn answer(&self, hello: Hello<'_>) -> Result<(Vec<u8>, KeyBytes), Error> {
        let mut exchange = Exchange::begin(self, hello.group, Side::Server, Duration::ZERO)?;
        let answer = match hello.group.layout {
            Layout::Paper => self.answer_paper(&mut exchange, hello),
            Layout::Trailer => self.answer_trailer(&mut exchange, hello),
        };
        let (reply, key) = answer.inspect_err(|error| exchange.fail(error))?;
        Ok((reply, exchange.derive(key)))
    }

    fn answer_paper(
        &self,
        exchange: &mut Exchange,
        hello: Hello<'_>,
    ) -> Result<(Vec<u8>, Held), Error> {
        let named = Named::in_paper(hello.suffix)?;
        let peer = self.let_in(exchange, hello, None, named.is_some())?;
        match named {
            Some(named) => Ok((hello.suffix.to_vec(), peer.collect(exchange, named)?)),
            None => {
                let key = peer.draw(exchange)?;
                Ok((suffix::paper(key.id())?, key))
            }
        }
    }

    fn answer_trailer(
        &self,
        exchange: &mut Exchange,
        hello: Hello<'_>,
    ) -> Result<(Vec<u8>, Held), Error> {
        let trailer = suffix::decode(hello.suffix)?;
        let named = Named::in_trailer(&trailer)?;
        let peer = self.let_in(exchange, hello, Some(&trailer), named.is_some())?;
        let active = exchange.active.clone();
        let looks_ahead = named.is_none() && active.looks_ahead();
        let (key, announced) = match named {
            Some(named) => (peer.collect(exchange, named)?, Vec::new()),
            None if looks_ahead => self.draw_looking_ahead(exchange, &peer, hello, &trailer)?,
            None => (peer.draw(exchange)?, Vec::new()),
        };
        let reply = suffix::encode(&Trailer {
            sender: &active.site.settings.sae_id,
            key_id: Some(trailer.key_id.unwrap_or(key.id().as_str())),
            key_tag: Some(key.with(|key| hello.digest.key_tag(key))),
            store: looks_ahead.then_some(self.name),
            announced: announced.iter().map(String::as_str).collect(),
            ..Trailer::default()
        })?;
        Ok((reply, key))
    }

    /// The offered key if it is good, or else a new one; and the keys to announce.
    fn draw_looking_ahead(
        &self,
        exchange: &mut Exchange,
        peer: &Arc<Peer>,
        hello: Hello<'_>,
        trailer: &Trailer<'_>,
    ) -> Result<(Held, Vec<String>), Error> {
        let offer = trailer.offers.iter().find(|offer| offer.store == self.name);
        let redeemed = offer.and_then(|offer| peer.redeem(&exchange.active, offer, &hello.digest));
        let proven = redeemed.is_some();
        let key = redeemed.map_or_else(|| peer.draw(exchange), Ok)?;
        let wanted = offer.map_or(trailer.want.into(), |offer| offer.want.into());
        Ok((key, peer.announce(&exchange.active, wanted, proven)))
    }

    /// All the checks that come before a key is touched.
    fn let_in(
        &self,
        exchange: &mut Exchange,
        hello: Hello<'_>,
        trailer: Option<&Trailer<'_>>,
        names_a_key: bool,
    ) -> Result<Arc<Peer>, Error> {
        let flow = *exchange.flow.insert(if names_a_key {
            Flow::Client
        } else {
            Flow::Server
        });
        let peer = exchange.meet(self, trailer.map(|trailer| trailer.sender))?;
        let (site, sae_id) = (&exchange.active.site, peer.sae_id());
        let settings = &site.settings;
        if !settings.accept_flows.contains(&flow) {
            let other = if names_a_key {
                Flow::Server
            } else {
                Flow::Client
            };
            let why =
                "accept_flows or the KME's API rules out here (ETSI 004 has only the client flow)";
            let detail = format!(
                "{sae_id:?} uses the {flow} flow, which {why}; set flow = \"{other}\" at the client"
            );
            return Err(Error::new(Reason::Flow, detail));
        }
        if let Some(recipient) = trailer
            .and_then(|trailer| trailer.recipient)
            .filter(|id| *id != settings.sae_id)
        {
            let fix =
                "in the client flow a client reaches only its first [[peer]]; use the server flow";
            let detail = format!(
                "{sae_id:?} drew its key for {recipient:?}, and this is {:?}; {fix}",
                settings.sae_id
            );
            return Err(Error::new(Reason::UnknownPeer, detail));
        }
        let listed = settings
            .peers
            .position(sae_id)
            .map(|position| &settings.peers[position]);
        if let Some(listed) = listed.filter(|listed| !listed.admission.is_empty()) {
            let proof = trailer.and_then(|trailer| trailer.admission);
            admission::check(
                listed,
                proof,
                &hello.digest,
                hello.suffix,
                &site.recent_hellos,
                admission::now(),
            )?;
        }
        Ok(peer)
    }
}
