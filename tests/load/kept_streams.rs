//! Kept ETSI 004 streams at a KME that is far away.

use qkdkem_simulator::Api;
use qkdkem_tests::*;

use crate::{alone, distant_spec, scale};

#[test]
fn from_the_twentieth_handshake_on_few_wait() {
    let (_alone, lab) = (alone(), Lab::new(distant_spec().api(Api::Etsi004)));
    lab.sites()
        .iter()
        .for_each(|site| site.inject(Fault::BlocksFirstCaller));
    let pair = Pair::start(&lab, |host| {
        host.kme("streams = \"kept\"")
            .edit(|text| text.replace("flow = \"client\"", ""))
    });
    let count = scale(30, 200);
    let load = pair.load(2, count);
    (0..count).step_by(20).for_each(|done| load.reach(done));
    assert_eq!(load.wait().failed, 0);

    let (at_client, at_server) = (pair.alice.audit(), pair.bob.audit());
    let both = at_client.iter().zip(&at_server).skip(19);
    let waited = both
        .filter(|(client, server)| client["waited_us"] != 0 || server["waited_us"] != 0)
        .count() as u64;
    let keys = lab.keys().0;
    println!(
        "kept streams: {keys} keys for {count} handshakes, of which {waited} waited from the 20th on"
    );
    // The stock that is left at the end does not grow with the run.
    assert!(waited < scale(4, 9) && keys <= count + 20);
}
