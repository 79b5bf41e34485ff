//! Endpoints at the sites of a `Lab`, and handshakes between them.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;

use qkdkem_hybrid::{Group, Side, Trailer};
use qkdkem_supply::agent::Agent;
use qkdkem_supply::{Endpoint, Error, PlainHost, Settings, Setup};
use qkdkem_tests::{Host, Lab, PAPER, TRIPLE};

pub(crate) fn triple() -> &'static Group {
    Group::named(TRIPLE).unwrap()
}

pub(crate) fn paper() -> &'static Group {
    Group::named(PAPER).unwrap()
}

/// A host that writes no log but its audit log, since the test runner cannot capture one.
pub(crate) fn host(lab: &Lab, sae_id: &str) -> Host {
    lab.host_without_module(sae_id)
        .edit(|it| it.replace("[log]\n", "[log]\nlevel = \"off\"\n"))
}

/// An endpoint with a host's settings.
pub(crate) fn endpoint_on(host: &Host) -> Endpoint {
    service_on(host, |setup| setup)
}

/// The same for a service that has terms of its own.
pub(crate) fn service_on(host: &Host, terms: impl FnOnce(Setup) -> Setup) -> Endpoint {
    let setup = Setup::load(Some(&host.settings()), &|_| None, Arc::new(PlainHost));
    Endpoint::new(Arc::new(terms(setup)))
}

/// Gives a host an agent if `is_wanted`, on a thread of this process.
pub(crate) fn with_agent(host: Host, is_wanted: bool) -> Host {
    if !is_wanted {
        return host;
    }
    let host = host.with("[agent]\nsocket = \"agent.sock\"\n");
    let agent = Agent::bind(Settings::load(&host.settings()).unwrap()).unwrap();
    thread::spawn(move || agent.serve());
    host
}

/// An endpoint on a new host.
pub(crate) fn endpoint(lab: &Lab, sae_id: &str) -> Endpoint {
    endpoint_on(&host(lab, sae_id))
}

/// What a handshake left on the wire, and its QKD key.
pub(crate) struct Handshake {
    pub(crate) hello: Vec<u8>,
    pub(crate) key: Vec<u8>,
}

pub(crate) fn trailer(side: Side, share: &[u8]) -> Trailer<'_> {
    Trailer::decode(triple().split(side, share).unwrap().suffix).unwrap()
}

/// The share with its trailer changed.
pub(crate) fn rewrite<'a>(
    side: Side,
    share: &'a [u8],
    change: impl FnOnce(&mut Trailer<'a>),
) -> Vec<u8> {
    let mut trailer = trailer(side, share);
    change(&mut trailer);
    [
        &share[..triple().base_len(side)],
        &trailer.encode().unwrap(),
    ]
    .concat()
}

pub(crate) fn handshake(
    client: &Endpoint,
    server: &Endpoint,
    group: &'static Group,
) -> Result<Handshake, Error> {
    let exchange = client.start(group)?;
    let (reply, secret) = server.answer(group, exchange.share())?;
    assert_eq!(client.finish(&exchange, &reply)?.expose(), secret.expose());
    let key = secret.expose().last_chunk::<32>().unwrap().to_vec();
    Ok(Handshake {
        hello: exchange.share().to_vec(),
        key,
    })
}

#[track_caller]
pub(crate) fn assert_distinct(keys: &[Vec<u8>]) {
    assert_eq!(
        keys.iter().collect::<HashSet<_>>().len(),
        keys.len(),
        "a key served twice"
    );
}
