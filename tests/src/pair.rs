//! A client's host and a server's, each with an agent.

use crate::{Agent, Host, Lab, Nginx, Output, Paced, TRIPLE, run};

/// Clients at alice and nginx with four workers at bob, in the triple hybrid and the server flow.
pub struct Pair {
    /// The server.
    pub nginx: Nginx,
    /// The clients' agent.
    pub alice_agent: Agent,
    /// The server's agent.
    pub bob_agent: Agent,
    /// The clients' host.
    pub alice: Host,
    /// The server's host.
    pub bob: Host,
}

impl Pair {
    /// Starts both agents and nginx. `adjust` can first change each host's settings.
    #[track_caller]
    pub fn start(lab: &Lab, adjust: impl Fn(Host) -> Host) -> Self {
        let host = |name| lab.host(name).groups(TRIPLE);
        let [alice, bob] = ["alice", "bob"].map(|name| adjust(host(name).with_agent_for_nginx()));
        let [alice_agent, bob_agent] = [&alice, &bob].map(Agent::start);
        Self {
            nginx: Nginx::start(&bob, 4),
            alice_agent,
            bob_agent,
            alice,
            bob,
        }
    }

    /// Starts `count` handshakes, `rate` a second.
    #[track_caller]
    pub fn load(&self, rate: u64, count: u64) -> Paced {
        Paced::start(&self.alice, self.nginx.port, rate, count)
    }

    /// Runs one curl at alice.
    #[track_caller]
    pub fn curl(&self) -> Output {
        run(&mut self.alice.curl(self.nginx.port))
    }

    /// Whether one curl gets its page.
    pub fn fetches(&self) -> bool {
        self.curl().status.success()
    }
}
