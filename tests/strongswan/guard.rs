//! The guard that `init` writes, at gateways with a host behind each and a default route.

use nix::sys::signal::Signal;
use qkdkem_tests::*;

use crate::gateway::Plan;
use crate::release::releases;

const FAR_HOST: [&str; 2] = ["10.2.1.2", "fd00:2::2"];

#[test]
fn nothing_leaves_in_clear_while_either_daemon_is_stopped() {
    side_by_side(releases(), |release| {
        let lab = Lab::default();
        let [mut alice, mut bob] = ["alice", "bob"].map(|it| Plan::new(&lab, it, release));
        alice.flags = &["--local-net=fd00:1::/48", "--remote-net=fd00:2::/48"];
        bob.flags = &["--local-net=fd00:2::/48", "--remote-net=fd00:1::/48"];
        let (alice, bob) = (alice.start(), bob.start());
        let (host, _far) = (alice.namespace.host_behind(1), bob.namespace.host_behind(2));
        alice.daemon.wait_for("fd00:1::1 appeared");
        bob.daemon.wait_for("fd00:2::1 appeared");
        alice.join(&bob);
        alice.add_default_routes(&bob);
        alice.apply_guards();
        bob.apply_guards();
        let in_clear = bob.namespace.count_pings("alice");
        alice.connect(&bob);
        for address in FAR_HOST {
            host.ping(address, 60).succeeded();
        }

        // Such a route would get around a guard that is a route itself.
        alice
            .namespace
            .run("ip route add 10.2.1.0/24 via 192.0.2.2");
        for stopped in [&bob, &alice] {
            stopped.daemon.signal(Signal::SIGTERM);
            until("the daemon has stopped", || !stopped.daemon.is_running());
            side_by_side(FAR_HOST, |address| {
                host.ping(address, 1).failed();
                alice.namespace.ping(address, 1).failed();
            });
            assert_eq!(in_clear(), 0);
        }

        alice.namespace.run("nft flush ruleset");
        for address in FAR_HOST {
            let before = in_clear();
            until("a ping leaves in clear without the guard", || {
                host.ping(address, 1);
                in_clear() > before
            });
        }
    });
}

/// This goes as far as a kernel without ESP can: a forwarded packet reaches the kernel's policy,
/// and IKE reaches a peer whose address is guarded.
#[test]
fn a_gateway_with_no_local_address_starts_the_kernels_tunnel() {
    side_by_side(releases(), |release| {
        let lab = Lab::default();
        let [mut alice, mut bob] = ["alice", "bob"].map(|it| Plan::new(&lab, it, release));
        alice.flags = &["--remote-net=192.0.2.2/32"];
        for plan in [&mut alice, &mut bob] {
            plan.options = "plugins { kernel-libipsec { load = no } }";
        }
        let (alice, bob) = (alice.start(), bob.start());
        let host = alice.namespace.host_behind(9);
        host.run("ip address add 10.1.1.2/32 dev lan; ip route replace default via 10.9.1.1 src 10.1.1.2");
        alice
            .namespace
            .run("ip address del 10.1.0.1/32 dev lo; ip route add 10.1.0.0/16 via 10.9.1.2");
        alice.daemon.wait_for("10.1.0.1 disappeared");
        alice.join(&bob);
        alice.add_default_routes(&bob);
        alice.apply_guards();
        let in_clear = bob.namespace.count_pings("alice");

        until("a forwarded ping has started the tunnel", || {
            host.ping("10.2.0.1", 1);
            alice.daemon.text().contains("derived a secret")
        });
        assert_eq!(lab.keys(), (1, 1));
        alice.namespace.ping("192.0.2.2", 1).failed();
        assert_eq!(in_clear(), 0);
    });
}
