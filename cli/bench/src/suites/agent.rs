//! What the agent costs in time, and it and the provider in memory.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use qkdkem_hybrid::{Group, PAPER_ID_LEN, ShareDigest};
use qkdkem_supply::agent::protocol::{Hello, Reply, Request};
use qkdkem_supply::{Host, PlainHost};

use crate::groups::{PAPERS, TRIPLE};
use crate::link::Tuning;
use crate::pair::Pair;
use crate::results::{Label, Results};
use crate::run::Run;
use crate::schedule::{Arm, Batch, Schedule, Subject, millis};
use crate::{programs, usage};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Memory counts as flat if it grows by less than this many MB.
pub(super) const FLAT: f64 = 1.0;

pub(super) fn round_trip(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let tuning = Tuning {
        agent: true,
        ..Tuning::DEFAULT
    };
    let ends = link.ends(tuning, &run.scratch)?;
    let _agents = programs::agents(&ends)?;
    let socket = UnixStream::connect(ends.server.with_file_name("agent.sock"))?;
    let hello = Hello {
        group: Group::named(PAPERS).context("a group is missing")?,
        digest: ShareDigest([0; 32]),
        suffix: &[0; PAPER_ID_LEN],
    };
    let frame = Request::Answer(hello).encode();
    let mut arms = [
        Arm::new("", "a server's key", Trip::to(socket, &frame, true)?),
        Arm::new("", "a bare echo", Trip::to(echo()?, &frame, false)?),
    ];
    // After a pause both threads' cores must wake up, which the echo pays for too.
    for (case, block, rounds, period) in
        [("back to back", 500, 10, 0), ("500 a second", 1, 2000, 2)]
    {
        for arm in &mut arms {
            arm.label.case = case.into();
            (arm.warm_up, arm.block) = run.pick((200, block), (2, 1));
        }
        let schedule = Schedule {
            period: Duration::from_millis(period),
            rest: Duration::from_millis(period) / 4,
            rounds: run.pick(rounds, 4),
        };
        schedule.run(&mut arms, results)?;
    }
    Ok(())
}

/// A socket to a thread that sends back what it gets: the least that a round trip can cost.
fn echo() -> Result<UnixStream> {
    let (near, mut far) = UnixStream::pair()?;
    thread::spawn(move || -> io::Result<()> {
        let mut bytes = [0; 1024];
        loop {
            PlainHost.wait_readable(far.as_fd(), Instant::now() + TIMEOUT)?;
            match far.read(&mut bytes)? {
                0 => return Ok(()),
                len => far.write_all(&bytes[..len])?,
            }
        }
    });
    Ok(near)
}

/// What a TLS server's provider asks of its agent in each handshake.
pub(super) struct Trip {
    socket: UnixStream,
    frame: Vec<u8>,
    expects_key: bool,
}

impl Trip {
    pub(super) fn to(socket: UnixStream, frame: &[u8], expects_key: bool) -> Result<Self> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self {
            socket,
            frame: frame.into(),
            expects_key,
        })
    }

    pub(super) fn time(&mut self) -> Result<f64> {
        let (started, mut reply) = (Instant::now(), [0; 1024]);
        // The system calls of a provider. The agent writes a reply at once.
        self.socket.write_all(&self.frame)?;
        PlainHost.wait_readable(self.socket.as_fd(), started + TIMEOUT)?;
        let len = self.socket.read(&mut reply)?;
        if !self.expects_key {
            return Ok(millis(started.elapsed()));
        }
        match Reply::decode(reply.get(4..len).context("the agent gave no reply")?)? {
            Reply::Key(..) => Ok(millis(started.elapsed())),
            Reply::Failed(_, detail) => bail!("{detail}"),
            _ => bail!("the agent gave no key"),
        }
    }
}

impl Subject for Trip {
    fn take(&mut self, count: usize) -> Result<Batch> {
        (|| self.time()).take(count)
    }
}

pub(super) fn memory(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(run.slow_call())?;
    let through_agents = link.ends(Tuning::DEPLOYED, &run.scratch)?;
    let agents = programs::agents(&through_agents)?;
    // By then the fixed table of recent keys, whose pages come as they are touched, is all there.
    let block = run.pick(3000, 2);
    let arm = |case, ends| -> Result<_> {
        let arm = Arm::new(case, TRIPLE, Pair::new(TRIPLE, ends).start(run)?);
        Ok(Arm {
            block,
            ..arm.warm_up(0)
        })
    };
    let alone = link.ends(Tuning::DEFAULT, &run.scratch)?;
    let mut arms = [arm("no agent", &alone)?, arm("agents", &through_agents)?];

    let names = [
        "a client without an agent",
        "a server without an agent",
        "the client's agent",
        "the server's agent",
    ];
    let mut sizes = [[0.0; 4]; 2];
    for (sizes, (rounds, so_far)) in sizes.iter_mut().zip([(1, block), (9, 10 * block)]) {
        run.schedule(rounds).run(&mut arms, results)?;
        let processes = arms[0].subject.processes().into_iter().chain(&agents);
        for ((size, process), name) in sizes.iter_mut().zip(processes).zip(names) {
            *size = usage::memory(process)?;
            results.add(
                &Label::new(&format!("{so_far} handshakes"), name),
                "megabytes",
                Ok(*size),
            );
        }
    }
    for (index, name) in names.iter().enumerate() {
        let (before, after, is_agent) = (sizes[0][index], sizes[1][index], index > 1);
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
