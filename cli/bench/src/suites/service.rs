//! What a service feels: requests a second through nginx, with both sites as deployed and slow KMEs.
//!
//! The clients, nginx, the agents and the KMEs all share this machine's cores.

use std::time::Duration;

use anyhow::Result;
use nix::unistd::Pid;

use crate::groups::{self, TRIPLE};
use crate::link::{Link, Tuning};
use crate::programs::{self, Server};
use crate::results::{Label, Results, TIME};
use crate::run::Run;
use crate::schedule::{millis, progress};
use crate::usage;
use crate::worker::{Load, Worker};
use qkdkem_harness::Process;

const RATE: &str = "requests_per_second";
const SERVER_CPU: &str = "server_cpu_ms";

pub(super) fn targets(run: &Run, results: &mut Results) -> Result<()> {
    let (mut service, baseline) = (Service::start(run)?, groups::baseline());
    let load = |clients, reuse, millis| Load {
        clients,
        reuse,
        duration: Duration::from_millis(run.pick(millis, 50)),
    };
    let [few, many, kept] = [
        (load(32, false, 1000), 10),
        (load(run.pick(256, 64), false, 1000), 10),
        (load(32, true, 400), 16),
    ]
    .map(|(load, rounds)| service.measure(load, run.pick(rounds, 1), results));
    let (few, many, kept) = (few?, many?, kept?);
    let percent = |case: &str, metric| {
        let labels = [TRIPLE, baseline].map(|group| Label::new(case, group));
        results.paired(labels.each_ref(), metric, |a, b| 100.0 * a / b)
    };
    let (cpu, with_reuse) = (percent(&few, SERVER_CPU)?, percent(&kept, RATE)?);
    let (with_few, with_many) = (percent(&few, RATE)?, percent(&many, RATE)?);
    for (subject, goal, measured, met) in [
        (
            format!("{few}: CPU of nginx and its agent for a request"),
            "at most 108%".into(),
            cpu,
            cpu.median <= 108.0,
        ),
        (
            format!("{many}: requests a second"),
            format!("no worse than with {few}, which is {}%", with_few.text()),
            with_many,
            with_many.median >= with_few.median,
        ),
        (
            format!("{kept}: requests a second"),
            "no measurable difference: the interval reaches 100%".into(),
            with_reuse,
            with_reuse.interval.is_some_and(|[_, high]| high >= 100.0),
        ),
    ] {
        let subject = format!("{TRIPLE} through nginx with agents, slow KME, {subject}");
        let measured = format!("{}% of {baseline}, by rounds", measured.text());
        results.target(&subject, &goal, measured, met);
    }
    Ok(())
}

pub(super) fn sweep(run: &Run, results: &mut Results) -> Result<()> {
    let mut service = Service::start(run)?;
    for (reuse, millis) in [(false, 400), (true, 150)] {
        for &clients in run.pick(&[1, 4, 16, 64, 256][..], &[1]) {
            let duration = Duration::from_millis(run.pick(millis, 50));
            let load = Load {
                clients,
                reuse,
                duration,
            };
            service.measure(load, run.pick(6, 1), results)?;
        }
    }
    Ok(())
}

struct Service {
    /// A group, and the process whose clients use it.
    arms: Vec<(&'static str, Worker)>,
    nginx: Server,
    agents: [Process; 2],
    link: Link,
    /// Pools take some twenty KME calls to grow from nothing, so our first turn is this much longer.
    head_start: Duration,
}

impl Service {
    fn start(run: &Run) -> Result<Self> {
        let link = run.link(run.slow_call())?;
        let ends = link.ends(Tuning::DEPLOYED, &run.scratch)?;
        let agents = programs::agents(&ends)?;
        let groups = groups::ladder();
        let nginx = run.nginx(&ends, &groups)?;
        let arm = |group| Ok((group, Worker::http(run, group, &ends, nginx.address)?));
        Ok(Self {
            arms: groups.into_iter().map(arm).collect::<Result<_>>()?,
            nginx,
            agents,
            link,
            head_start: Duration::from_secs(run.pick(3, 0)),
        })
    }

    /// Runs a round to warm up and `rounds` more. Returns the name of the case.
    fn measure(&mut self, load: Load, rounds: usize, results: &mut Results) -> Result<String> {
        let reuse = if load.reuse { "reuse" } else { "no reuse" };
        let case = format!("{} clients, {reuse}", load.clients);
        let bar = progress(rounds + 1);
        for round in 0..=rounds {
            for turn in 0..self.arms.len() {
                let index = (round + turn) % self.arms.len();
                let label = Label::new(&case, self.arms[index].0);
                let mut load = load;
                if label.arm == TRIPLE {
                    load.duration += std::mem::take(&mut self.head_start);
                }
                let metrics = self.turn(index, load, &label, results)?;
                for (name, value) in metrics.into_iter().filter(|_| round > 0) {
                    results.add(&label, name, Ok(value));
                }
            }
            bar.inc(1);
        }
        Ok(case)
    }

    fn turn(
        &mut self,
        arm: usize,
        load: Load,
        label: &Label,
        results: &mut Results,
    ) -> Result<Vec<(&'static str, f64)>> {
        let (cpu, keys) = (self.cpu(arm)?, self.link.counts()?.keys().drawn);
        let served = self.arms[arm].1.load(load)?;
        let keys = self.link.counts()?.keys().drawn - keys;
        for error in served.errors {
            results.add(label, "error", Err(error));
        }
        let requests = served.requests.max(1) as f64;
        let mut metrics = vec![
            (RATE, served.requests as f64 / served.elapsed.as_secs_f64()),
            ("handshakes", served.first_requests.len() as f64),
            ("keys_drawn", keys as f64),
        ];
        if !load.reuse {
            metrics.extend(served.first_requests.iter().map(|time| (TIME, *time)));
        }
        for ((name, before), (_, after)) in cpu.into_iter().zip(self.cpu(arm)?) {
            metrics.push((name, millis(after.saturating_sub(before)) / requests));
        }
        Ok(metrics)
    }

    fn cpu(&self, arm: usize) -> Result<[(&'static str, Duration); 5]> {
        Ok([
            ("client_cpu_ms", usage::cpu([&self.arms[arm].1.process])?),
            ("nginx_cpu_ms", usage::cpu([&self.nginx.process])?),
            ("agents_cpu_ms", usage::cpu(&self.agents)?),
            (
                SERVER_CPU,
                usage::cpu([&self.nginx.process, &self.agents[1]])?,
            ),
            ("kmes_cpu_ms", usage::cpu_of(Pid::this())?),
        ])
    }
}
