//! The paper's Table I and Figure 5: a handshake in each group, with nothing fetched ahead.
//!
//! The paper timed a whole `openssl s_client` process. That is the timer `process` here; the timer
//! `handshake` leaves out the program's start and exit. A case is `TIMER KME CERTIFICATE`.

use anyhow::Result;
use qkdkem_hybrid::Group;
use qkdkem_supply::settings::Flow;

use crate::groups;
use crate::link::{Link, Tuning};
use crate::pair::Pair;
use crate::programs::{Certificate, Server, Stack};
use crate::results::{Results, TIME, cell};
use crate::run::Run;
use crate::schedule::{Arm, Subject};

const AUTHORS_COLUMNS: [&str; 4] = ["KEM", "Cert", "Iteration", "Time"];
/// The reference has these without further providers.
const REFERENCE_GROUPS: [&str; 3] = ["qkd_mlkem512", "qkd_mlkem768", "qkd_mlkem1024"];

pub(super) fn keys(run: &Run) -> usize {
    let reference = run
        .reference(Flow::Client)
        .map_or(0, |_| REFERENCE_GROUPS.len());
    let samples: usize = rounds(run).iter().map(|rounds| 1 + rounds).sum();
    (Group::built_in().count() + reference) * samples * run.papers_certificates.len()
}

/// For each timer. The paper has 20.
fn rounds(run: &Run) -> [usize; 2] {
    run.pick([20, 8], [1, 1])
}

pub(super) fn measure(run: &Run, results: &mut Results) -> Result<()> {
    if Group::built_in().count() < qkdkem_hybrid::GROUPS.len() {
        println!("  This build lacks Frodo, BIKE and HQC; they need `--features research`.");
    }
    let links = super::common::papers_links(run)?;
    for certificate in &run.papers_certificates {
        whole_processes(run, &links, certificate, results)?;
        handshakes_alone(run, &links, certificate, results)?;
    }
    Ok(())
}

fn whole_processes(
    run: &Run,
    links: &[(&str, Link)],
    certificate: &Certificate,
    results: &mut Results,
) -> Result<()> {
    let (mut arms, mut servers) = (Vec::new(), Vec::new());
    let mut add = |kme: &str, [client, server]: [&Stack; 2], groups: &[&str]| -> Result<()> {
        let server = Server::s_server(server, groups, certificate)?;
        let case = format!("process {kme} {}", certificate.name);
        let arm = |group: &&str| Arm::new(&case, group, server.s_client(client, group));
        arms.extend(groups.iter().map(arm));
        servers.push(server);
        Ok(())
    };
    add("plain", [&Stack::plain(); 2], &plain_groups())?;
    let ours: Vec<_> = Group::built_in().map(|group| group.name).collect();
    for (kme, link) in links {
        let tuning = Tuning {
            verbose: true,
            ..Tuning::PAPER
        };
        let ends = link.ends(tuning, &run.scratch)?;
        add(
            kme,
            [&run.stack(&ends.client)?, &run.stack(&ends.server)?],
            &ours,
        )?;
        if let Some(stack) = run.reference_stack(Flow::Client, link)? {
            add(&format!("reference-{kme}"), [&stack; 2], &REFERENCE_GROUPS)?;
        }
    }
    time(run, rounds(run)[0], arms, results)
}

fn handshakes_alone(
    run: &Run,
    links: &[(&str, Link)],
    certificate: &Certificate,
    results: &mut Results,
) -> Result<()> {
    let mut arms = Vec::new();
    let mut add = |kme: &str, group: &str, pair: Pair| -> Result<()> {
        let case = format!("handshake {kme} {}", certificate.name);
        arms.push(Arm::new(&case, group, pair.start_with(certificate)?));
        Ok(())
    };
    for group in plain_groups() {
        add("plain", group, Pair::plain(group))?;
    }
    for (kme, link) in links {
        let ends = link.ends(Tuning::PAPER, &run.scratch)?;
        for group in Group::built_in() {
            add(kme, group.name, Pair::new(group.name, &ends))?;
        }
        if let Some(stack) = run.reference_stack(Flow::Client, link)? {
            for group in REFERENCE_GROUPS {
                add(&format!("reference-{kme}"), group, Pair::on(group, &stack))?;
            }
        }
    }
    time(run, rounds(run)[1], arms, results)
}

fn plain_groups() -> Vec<&'static str> {
    let twins = Group::built_in().filter_map(groups::without_qkd);
    [groups::CLASSICAL].into_iter().chain(twins).collect()
}

/// Measures the arms, and also writes their samples as the paper's authors do.
fn time<S: Subject>(
    run: &Run,
    rounds: usize,
    mut arms: Vec<Arm<S>>,
    results: &mut Results,
) -> Result<()> {
    run.schedule(rounds).run(&mut arms, results)?;
    for Arm { label, .. } in &arms {
        let (setting, certificate) = label.case.rsplit_once(' ').unwrap_or_default();
        let file = format!("tls_{}", setting.replace([' ', '-'], "_"));
        for (iteration, time) in (1..).zip(results.samples(label, TIME).to_vec()) {
            let row = vec![
                label.arm.clone(),
                certificate.into(),
                u32::to_string(&iteration),
                cell(&time),
            ];
            results.row(&file, &AUTHORS_COLUMNS, row);
        }
    }
    Ok(())
}
