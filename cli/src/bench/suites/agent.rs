//! What the agent costs in time, and it and the provider in memory.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use qkdkem_hybrid::{Group, PAPER_ID_LEN, ShareDigest};
use qkdkem_supply::agent::protocol::{Hello, Reply, Request};
use qkdkem_supply::{Host, PlainHost};

use crate::bench::groups::{PAPERS, TRIPLE};
use crate::bench::link::Tuning;
use crate::bench::programs::{Certificate, CertificateKind};
use crate::bench::results::{Label, Results, TIME};
use crate::bench::schedule::{Arm, Batch, Schedule, Subject, millis};
use crate::bench::worker::Pair;
use crate::bench::{Run, programs};

const WITH_AGENTS: Tuning = Tuning {
    agent: true,
    ..Tuning::DEFAULT
};
const TIMEOUT: Duration = Duration::from_secs(30);
/// Memory counts as flat if it grows by less than this many MB.
const FLAT: f64 = 1.0;

pub(super) fn round_trip(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let ends = link.ends(WITH_AGENTS, &run.scratch)?;
    let _agents = programs::agents(&ends, &run.scratch)?;
    let socket = UnixStream::connect(ends.server.with_file_name("agent.sock"))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let hello = Hello {
        group: Group::named(PAPERS).context("a group is missing")?,
        digest: ShareDigest([0; 32]),
        suffix: &[0; PAPER_ID_LEN],
    };
    let subject = KeyRequest {
        socket,
        frame: Request::Answer(hello).encode().to_vec(),
    };
    let mut arms =
        [Arm::new("1,000 a second", "a server's key", subject).warm_up(run.pick(500, 2))];
    // At a busy server's pace. Back to back, the agent's thread would never fall asleep.
    let schedule = Schedule {
        period: Duration::from_millis(1),
        ..run.schedule(run.pick(3000, 10))
    };
    schedule.run(&mut arms, results)?;

    let time = results.summary(&arms[0].label, TIME)?.median * 1e3;
    let measured = format!("median {time:.1} µs");
    results.target(
        "an agent round trip, with a key",
        "under 50 µs",
        measured,
        time < 50.0,
    );
    Ok(())
}

/// What a TLS server's provider asks of its agent in each handshake.
struct KeyRequest {
    socket: UnixStream,
    frame: Vec<u8>,
}

impl KeyRequest {
    fn time(&mut self) -> Result<f64> {
        let (started, mut reply) = (Instant::now(), [0; 1024]);
        // The system calls of a provider. The agent writes a reply at once.
        self.socket.write_all(&self.frame)?;
        PlainHost.wait_readable(self.socket.as_fd(), started + TIMEOUT)?;
        let len = self.socket.read(&mut reply)?;
        match Reply::decode(reply.get(4..len).context("the agent gave no reply")?)? {
            Reply::Key(..) => Ok(millis(started.elapsed())),
            Reply::Failed(_, detail) => bail!("{detail}"),
            _ => bail!("the agent gave no key"),
        }
    }
}

impl Subject for KeyRequest {
    fn take(&mut self, count: usize) -> Result<Batch> {
        let times = (0..count).map(|_| self.time().map_err(|error| format!("{error:#}")));
        Ok(Batch {
            times: times.collect(),
            ..Batch::default()
        })
    }
}

pub(super) fn memory(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(run.slow_call())?;
    let through_agents = link.ends(WITH_AGENTS, &run.scratch)?;
    let agents = programs::agents(&through_agents, &run.scratch)?;
    // By then the fixed table of recent keys, whose pages come as they are touched, is all there.
    let block = run.pick(3000, 2);
    // No time is judged here, so the cheapest signature serves.
    let certificate = Certificate::new(CertificateKind::Ecdsa, &run.scratch)?;
    let arm = |case, ends| -> Result<_> {
        let arm = Arm::new(
            case,
            TRIPLE,
            Pair::new(TRIPLE, ends).start_with(run, &certificate)?,
        );
        Ok(Arm {
            block,
            ..arm.warm_up(0)
        })
    };
    let alone = link.ends(Tuning::DEFAULT, &run.scratch)?;
    let mut arms = [arm("no agent", &alone)?, arm("agents", &through_agents)?];

    let names = [
        "a program with both ends' providers",
        "the client's agent",
        "the server's agent",
    ];
    let mut sizes = [[0.0; 3]; 2];
    for (sizes, (rounds, so_far)) in sizes.iter_mut().zip([(1, block), (9, 10 * block)]) {
        run.schedule(rounds).run(&mut arms, results)?;
        let processes = [&arms[0].subject.process, &agents[0], &agents[1]];
        for ((size, process), name) in sizes.iter_mut().zip(processes).zip(names) {
            *size = process.memory()?;
            results.add(
                &Label::new(&format!("{so_far} handshakes"), name),
                "megabytes",
                Ok(*size),
            );
        }
    }
    for (index, name) in names.iter().enumerate() {
        let (before, after, is_agent) = (sizes[0][index], sizes[1][index], index > 0);
        let limit = if is_agent { "; under 30 MB" } else { "" };
        results.target(
            &format!(
                "memory of {name}, from {block} to {} handshakes",
                10 * block
            ),
            &format!("flat (under {FLAT} MB more){limit}"),
            format!("{before:.1} MB, then {after:.1} MB"),
            after - before < FLAT && (!is_agent || after < 30.0),
        );
    }
    Ok(())
}
