//! Each arm that makes handshakes has processes of its own, so that its CPU time and memory are its
//! alone, background threads included, and the reference can have its environment.
//!
//! A worker reads its job and then its orders as lines of JSON, and answers each with one.

mod end;
mod http;
mod tls;

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{ChildStdin, ChildStdout};

use anyhow::{Context, Result};
use qkdkem_harness::Process;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::end::End;
pub(crate) use self::http::{Load, Served, Traffic};
use crate::link::Ends;
use crate::programs::Stack;
use crate::results::Sample;
use crate::run::Run;

#[derive(Deserialize, Serialize)]
pub(crate) enum Job {
    Server(End),
    Client(End, SocketAddr),
    Http(http::Target),
}

/// What the clients of nginx can be told to do.
#[derive(Deserialize, Serialize)]
enum Order {
    Load(Load),
    Play(Traffic),
}

pub(crate) struct Worker {
    pub(crate) process: Process,
    orders: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    /// Clients of the nginx at `address`.
    pub(crate) fn http(run: &Run, group: &str, ends: &Ends, address: SocketAddr) -> Result<Self> {
        let target = http::Target {
            address,
            group: group.into(),
            settings: ends.client.clone(),
            certificate: run.certificate.clone(),
        };
        let (worker, ()) = Self::start(&Stack::plain(), &Job::Http(target))?;
        Ok(worker)
    }

    pub(crate) fn load(&mut self, load: Load) -> Result<Served> {
        self.ask(&Order::Load(load))
    }

    /// The time of each connection in turn, up to the end of its handshake.
    pub(crate) fn play(&mut self, traffic: Traffic) -> Result<Vec<Sample>> {
        self.ask(&Order::Play(traffic))
    }

    /// Returns the worker with its answer to the job.
    pub(crate) fn start<T: DeserializeOwned>(stack: &Stack, job: &Job) -> Result<(Self, T)> {
        let mut command = stack.command(env::current_exe()?);
        let (process, orders, answers) = Process::spawn_piped(command.args(["bench", "--worker"]))?;
        let mut worker = Self {
            process,
            orders,
            answers,
        };
        let answer = worker.ask(job)?;
        Ok((worker, answer))
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, order: &impl Serialize) -> Result<T> {
        // If it has ended, its log says why.
        let _ = self.orders.write_all(&line(order)?);
        // The reference prints to standard output.
        for text in (&mut self.answers).lines() {
            if let Some((_, answer)) = text?.split_once(ANSWER) {
                return Ok(serde_json::from_str(answer)?);
            }
        }
        let status = self.process.wait()?;
        anyhow::bail!("an arm ended ({status}): {}", self.process.last_words())
    }
}

/// What a worker's answers start with.
const ANSWER: &str = "qkdkem-answer ";

/// The worker's side. It ends with its standard input.
pub(crate) fn serve() -> Result<()> {
    let mut job = String::new();
    io::stdin().read_line(&mut job)?;
    match serde_json::from_str(&job).context("--worker is for the benchmark's own use")? {
        Job::Server(end) => obey(end.listen()?, |(): ()| Ok(())),
        Job::Client(end, address) => obey((), end.client(address)?),
        Job::Http(target) => {
            let mut clients = http::Clients::new(target)?;
            obey((), |order| {
                Ok(match order {
                    Order::Load(load) => serde_json::to_value(clients.run(load))?,
                    Order::Play(traffic) => serde_json::to_value(clients.play(traffic))?,
                })
            })
        }
    }
}

/// Answers the job with `ready`, and each order with what `act` returns.
fn obey<O: DeserializeOwned, A: Serialize>(
    ready: impl Serialize,
    mut act: impl FnMut(O) -> Result<A>,
) -> Result<()> {
    let answer = |line: Vec<u8>| io::stdout().write_all(&[ANSWER.as_bytes(), &line].concat());
    answer(line(&ready)?)?;
    for order in io::stdin().lines() {
        answer(line(&act(serde_json::from_str(&order?)?)?)?)?;
    }
    Ok(())
}

fn line(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
