//! An idle agent with 10,000 peers.

use std::thread::sleep;
use std::time::{Duration, Instant};

use qkdkem_hybrid::Trailer;
use qkdkem_tests::*;

use crate::{alone, scale};

pub(crate) fn name(n: u64) -> String {
    format!("peer-{n}")
}

/// A host at bob that also lists `count` peers without a site, all of which its KME serves.
pub(crate) fn with_peers(lab: &Lab, count: u64) -> Host {
    lab.site("bob").inject(Fault::AnyPeer);
    let peers = (0..count).map(|n| format!("[[peer]]\nsae_id = {:?}\n", name(n)));
    lab.host("bob").with(&String::from_iter(peers))
}

/// Starts a server that refuses hellos which name a key.
fn hub(lab: &Lab) -> (Agent, Nginx) {
    let bob = with_peers(lab, 9_999).groups(TRIPLE).with_agent_for_nginx();
    let bob = bob.edit(|settings| format!("accept_flows = \"server\"\n{settings}"));
    (Agent::start(&bob), Nginx::start(&bob, 1))
}

#[test]
fn peers_that_were_met_once_cause_few_status_calls_and_refused_ones_none() {
    let _alone = alone();
    let labs = [(); 3].map(|()| Lab::default());
    let [
        _untouched,
        (_served_agent, served),
        (_refused_agent, refused),
    ] = labs.each_ref().map(hub);
    let (base, id, peers) = (client_base(TRIPLE), invented_id(1), scale(1_000, 9_999));
    for sender in (0..peers).map(name) {
        for (nginx, key_id) in [(&served, None), (&refused, Some(id.as_str()))] {
            let trailer = Trailer {
                sender: &sender,
                key_id,
                ..Trailer::default()
            };
            let reply = send_hello(
                nginx.port,
                TRIPLE,
                &[&base[..], &trailer.encode().unwrap()].concat(),
            );
            assert_eq!(matches!(reply, Reply::Share(_)), key_id.is_none());
        }
    }

    // Even a short run must outlast the 15 s between two readings of the KME's stock.
    let statuses = || {
        labs.each_ref()
            .map(|lab| lab.site("bob").counts().requests.status)
    };
    let (started, before) = (Instant::now(), statuses());
    sleep(Duration::from_secs(scale(16, 25)));
    let (after, seconds) = (statuses(), started.elapsed().as_secs());
    let [untouched, served, refused] = [0, 1, 2].map(|hub| after[hub] - before[hub]);
    println!(
        "status calls in {seconds} idle s: {served} after {peers} handshakes, {refused} after as many refusals, {untouched} after neither"
    );
    assert!(served < 1000 * seconds / 25);
    // The agents are not in step, so one may have read its first 32 peers' stock once more.
    assert!(refused <= untouched + 32);
}
