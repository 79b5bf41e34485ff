//! Full TLS 1.3 handshakes between a client's process and a server's, over TCP on loopback.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use qkdkem_harness::Process;

use crate::link::Ends;
use crate::programs::{Certificate, Stack};
use crate::run::Run;
use crate::schedule::{Batch, Subject, millis};
use crate::usage;
use crate::worker::{End, Job, Worker};

/// The metric of both processes' CPU time for each handshake.
pub(crate) const CPU: &str = "cpu_ms";

/// The description of an arm.
pub(crate) struct Pair {
    group: String,
    /// The client's and the server's, for the provider that is linked in.
    settings: Option<[PathBuf; 2]>,
    cold: bool,
    pause: Duration,
    /// The client's and the server's. Without `settings`, they must have the group.
    stacks: [Stack; 2],
}

impl Pair {
    /// In one of OpenSSL's own groups.
    pub(crate) fn plain(group: &str) -> Self {
        Self::on(group, &Stack::plain())
    }

    /// With our module at each end, loaded through `openssl.cnf`; like [`new`](Self::new) without one.
    pub(crate) fn loading(run: &Run, group: &str, ends: &Ends) -> Result<Self> {
        if run.args.module.is_none() {
            return Ok(Self::new(group, ends));
        }
        Ok(Self {
            stacks: [run.stack(&ends.client)?, run.stack(&ends.server)?],
            ..Self::plain(group)
        })
    }

    /// With the provider that is linked into this program at each end.
    pub(crate) fn new(group: &str, ends: &Ends) -> Self {
        Self {
            settings: Some([ends.client.clone(), ends.server.clone()]),
            ..Self::plain(group)
        }
    }

    /// With the providers of `stack`.
    pub(crate) fn on(group: &str, stack: &Stack) -> Self {
        Self {
            group: group.into(),
            settings: None,
            cold: false,
            pause: Duration::ZERO,
            stacks: [stack.clone(), stack.clone()],
        }
    }

    /// Whether each handshake has newly loaded providers. Loading them is not timed.
    pub(crate) fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
    }

    /// How long the client rests before each handshake.
    pub(crate) fn pause(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }

    pub(crate) fn start(self, run: &Run) -> Result<Running> {
        self.start_with(&run.certificate)
    }

    pub(crate) fn start_with(self, certificate: &Certificate) -> Result<Running> {
        let [client, server] = [0, 1].map(|end| End {
            group: self.group.clone(),
            settings: self.settings.as_ref().map(|both| both[end].clone()),
            cold: self.cold,
            pause: self.pause,
            certificate: certificate.clone(),
        });
        let (server, address) = Worker::start(&self.stacks[1], &Job::Server(server))?;
        let (client, ()) = Worker::start(&self.stacks[0], &Job::Client(client, address))?;
        Ok(Running {
            cpu: usage::cpu([&client.process, &server.process])?,
            client,
            server,
        })
    }
}

/// An arm's two processes.
pub(crate) struct Running {
    client: Worker,
    server: Worker,
    /// Their CPU time after the last batch. What they do between batches counts for the next.
    cpu: Duration,
}

impl Running {
    /// The client's and the server's.
    pub(crate) fn processes(&self) -> [&Process; 2] {
        [&self.client.process, &self.server.process]
    }
}

impl Subject for Running {
    fn take(&mut self, count: usize) -> Result<Batch> {
        let mut batch: Batch = self.client.ask(&count)?;
        for error in batch.times.iter_mut().filter_map(|it| it.as_mut().err()) {
            *error += &format!("; the server's log: {}", self.server.process.last_words());
        }
        let now = usage::cpu(self.processes())?;
        let cpu = millis(now - std::mem::replace(&mut self.cpu, now)) / count as f64;
        batch.metrics.push((CPU.into(), cpu));
        Ok(batch)
    }
}
