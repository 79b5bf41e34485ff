//! An agent or a KME is down during a rekey that alice starts.

use qkdkem_tests::*;

use crate::gateway::{Gateway, Plan, Sa, pair};
use crate::release::{Release, V5, V6, can_run};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Proposals {
    Printed5,
    Printed6,
    /// With the additional exchange that the recipe's comment suggests.
    Additional,
    /// With that in `esp_proposals` too.
    AdditionalForChildren,
}

impl Proposals {
    fn plan(self, host: Host) -> Plan {
        let release: &Release = if self == Self::Printed5 { &V5 } else { &V6 };
        let plan = Plan::on(host, release);
        match self {
            Self::Printed5 | Self::Printed6 => plan.without_additional_exchange(),
            Self::Additional => plan,
            Self::AdditionalForChildren => plan.replace("gcm16-qkd", "gcm16-x25519-ke1_qkd"),
        }
    }
}

const REKEYS: [(Proposals, Sa); 5] = [
    (Proposals::Printed5, Sa::Ike),
    (Proposals::Printed5, Sa::Child),
    (Proposals::Printed6, Sa::Ike),
    (Proposals::Printed6, Sa::Child),
    (Proposals::Additional, Sa::Ike),
];

fn for_each(cases: &[(Proposals, Sa)], test: impl Fn(Proposals, Sa) + Sync) {
    if can_run() {
        side_by_side(cases, |case| test(case.0, case.1));
    }
}

/// A tunnel that is up, with an agent at each end.
struct Tunnel {
    alice: Gateway,
    bob: Gateway,
    agents: [Option<Agent>; 2],
    lab: Lab,
}

#[derive(Clone, Copy)]
enum Down {
    Agent(usize),
    Kme(usize),
}

const ALICE: usize = 0;
const BOB: usize = 1;

impl Tunnel {
    fn new(proposals: Proposals, flow: &str) -> Self {
        let lab = Lab::default();
        let host = |site| lab.host(site).without_pool().flow(flow).with_agent("");
        let hosts = ["alice", "bob"].map(host);
        let agents = hosts.each_ref().map(|it| Some(Agent::start(it)));
        let [alice, bob] = hosts.map(|it| proposals.plan(it));
        let (alice, bob) = pair(alice, bob);
        alice.connect(&bob);
        Self {
            alice,
            bob,
            agents,
            lab,
        }
    }

    fn ends(&self) -> [&Gateway; 2] {
        [&self.alice, &self.bob]
    }

    /// The IKE SAs and the children of both ends.
    fn associations(&self) -> [[String; 2]; 2] {
        [Sa::Ike, Sa::Child].map(|sa| self.ends().map(|end| end.only(sa)))
    }

    /// Asks for a rekey, and waits until it has failed.
    fn fail_rekey(&mut self, sa: Sa, down: Down) {
        match down {
            Down::Agent(end) => self.agents[end] = None,
            Down::Kme(end) => self.ends()[end].plan.host.site.inject(Fault::Down),
        }
        self.alice.ask_for_rekey(&self.bob, sa);
        match down {
            Down::Agent(end) => self.ends()[end].logs("the qkdkem agent is not answering"),
            Down::Kme(end) => self.ends()[end].logs("KME is unreachable"),
        }
    }

    /// Ends the fault, and waits until both ends have replaced their `old` SA unasked.
    fn recover(&mut self, down: Down, sa: Sa, old: &[String; 2]) {
        match down {
            Down::Agent(end) => self.agents[end] = Some(Agent::start(&self.ends()[end].plan.host)),
            Down::Kme(end) => self.ends()[end].plan.host.site.clear(Fault::Down),
        }
        for (end, old) in self.ends().into_iter().zip(old) {
            end.wait_until_replaced(sa, old);
        }
        self.bob.ping(&self.alice).succeeded();
        assert!(self.lab.keys().1 >= 2, "the new SA has no new key");
    }
}

fn check_old_sas_stay(flow: &str, down: Down) {
    for_each(&REKEYS, |proposals, sa| {
        let mut tunnel = Tunnel::new(proposals, flow);
        let before = tunnel.associations();
        tunnel.fail_rekey(sa, down);
        tunnel
            .alice
            .daemon
            .wait_for("rekeying failed, trying again");
        assert_eq!(tunnel.associations(), before);
        tunnel.alice.ping(&tunnel.bob).succeeded();
        assert_eq!(tunnel.lab.keys().1, 1);

        tunnel.recover(down, sa, &before[sa as usize]);
        // Only the SA in question is new, so the tunnel was never started again.
        let other = 1 - sa as usize;
        assert_eq!(tunnel.associations()[other], before[other]);
    });
}

#[test]
fn the_old_sas_stay_without_the_initiators_agent() {
    check_old_sas_stay("server", Down::Agent(ALICE));
}

#[test]
fn the_old_sas_stay_without_the_responders_agent() {
    check_old_sas_stay("server", Down::Agent(BOB));
}

#[test]
fn the_old_sas_stay_without_the_responders_kme() {
    check_old_sas_stay("server", Down::Kme(BOB));
}

#[test]
fn the_old_sas_stay_without_the_initiators_kme_in_the_client_flow() {
    check_old_sas_stay("client", Down::Kme(ALICE));
}

#[test]
fn the_old_sas_stay_without_the_responders_kme_in_the_client_flow() {
    check_old_sas_stay("client", Down::Kme(BOB));
}

/// Bob has drawn a key and made his new SA before alice finds that she cannot collect it.
#[test]
fn the_tunnel_returns_after_the_responder_has_moved_on() {
    for_each(&REKEYS, |proposals, sa| {
        let mut tunnel = Tunnel::new(proposals, "server");
        let [_, children] = tunnel.associations();
        tunnel.fail_rekey(sa, Down::Kme(ALICE));
        // 6.0 closes the child, and at once tries to make another.
        let tries = 1 + u64::from(proposals == Proposals::Printed6 && matches!(sa, Sa::Child));
        until("bob has answered each try", || tunnel.lab.keys().0 > tries);
        assert_eq!(tunnel.lab.keys(), (1 + tries, 1));
        tunnel.recover(Down::Kme(ALICE), Sa::Child, &children);
        // Bob would have closed the old IKE SA after 90 s, and ignored its requests until then.
        assert!(
            !tunnel
                .alice
                .daemon
                .text()
                .contains("received DELETE for IKE_SA")
        );
        tunnel.alice.rekey(&tunnel.bob, Sa::Ike);
        tunnel.bob.rekey(&tunnel.alice, Sa::Child);
    });
}

/// 6.0 closes a child whose additional exchange fails, and tries only once to make another.
#[test]
fn a_closed_child_returns() {
    for_each(
        &[(Proposals::AdditionalForChildren, Sa::Child)],
        |proposals, sa| {
            let (mut tunnel, down) = (Tunnel::new(proposals, "server"), Down::Agent(ALICE));
            let [_, children] = tunnel.associations();
            tunnel.fail_rekey(sa, down);
            until("the second attempt has failed", || {
                let log = tunnel.alice.daemon.text();
                log.matches("failed to establish CHILD_SA").count() >= 2
            });
            tunnel.recover(down, sa, &children);
        },
    );
}

#[test]
fn the_tunnel_returns_after_a_fault_that_outlasts_the_first_retry() {
    for_each(&[REKEYS[0], REKEYS[2], REKEYS[4]], |proposals, sa| {
        let (mut tunnel, down) = (Tunnel::new(proposals, "server"), Down::Kme(ALICE));
        let [_, children] = tunnel.associations();
        tunnel.fail_rekey(sa, down);
        tunnel.bob.logs("the peer sent an invalid key share");
        until("alice has no SA", || {
            tunnel.alice.associations(Sa::Ike).is_empty()
        });
        tunnel.recover(down, Sa::Child, &children);
    });
}
