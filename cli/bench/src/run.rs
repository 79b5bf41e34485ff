//! One run of the benchmarks.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use qkdkem_harness::module;
use qkdkem_simulator::Spec;
use qkdkem_supply::settings::Flow;

use crate::args::Args;
use crate::groups;
use crate::link::{Ends, Link};
use crate::programs::{self, Certificate, CertificateKind, Server, Stack};
use crate::schedule::Schedule;
use crate::scratch::Scratch;

/// What every suite needs.
pub(crate) struct Run {
    pub(crate) args: Args,
    pub(crate) scratch: Scratch,
    pub(crate) certificate: Certificate,
    /// Those of the suite `paper`.
    pub(crate) papers_certificates: Vec<Certificate>,
}

impl Run {
    pub(crate) fn new(mut args: Args) -> Result<Self> {
        let modules = [
            &mut args.module,
            &mut args.reference,
            &mut args.reference_client_flow,
        ];
        for path in modules.into_iter().flatten() {
            ensure!(path.is_file(), "there is no module at {}", path.display());
            *path = path.canonicalize()?;
        }
        args.module = module::find(args.module.as_deref())?;
        let scratch = Scratch::new()?;
        let first = args.cert.first().unwrap_or(&CertificateKind::Ecdsa);
        let certificate = Certificate::new(*first, &scratch)?;
        let kinds = match args.cert.is_empty() {
            true => BTreeSet::from([CertificateKind::Rsa2048]),
            false => args.cert.iter().copied().collect(),
        };
        let papers = kinds
            .into_iter()
            .map(|kind| Certificate::new(kind, &scratch));
        Ok(Self {
            papers_certificates: papers.collect::<Result<_>>()?,
            args,
            scratch,
            certificate,
        })
    }

    pub(crate) fn has_own_kmes(&self) -> bool {
        self.args.config.is_some()
    }

    pub(crate) fn why_not_judged(&self) -> Option<&'static str> {
        let is_ecdsa = matches!(self.args.cert[..], [] | [CertificateKind::Ecdsa, ..]);
        let reasons = [
            (self.args.quick, "a quick run has too few samples"),
            (cfg!(debug_assertions), "this is a debug build"),
            (
                !groups::openssl_has_mlkem(),
                "they are set against X25519MLKEM768, which needs OpenSSL 3.5",
            ),
            (!is_ecdsa, "they are set for an ECDSA certificate"),
        ];
        reasons
            .into_iter()
            .find_map(|(holds, why)| holds.then_some(why))
    }

    /// `full`, or `quick` in a quick run.
    pub(crate) fn pick<T>(&self, full: T, quick: T) -> T {
        if self.args.quick { quick } else { full }
    }

    /// How long a slow KME takes over a call: as long as the paper's.
    pub(crate) fn slow_call(&self) -> Duration {
        Duration::from_millis(self.pick(100, 5))
    }

    /// The user's KMEs, or simulated ones with keys to spare that take `delay` over each call.
    pub(crate) fn link(&self, delay: Duration) -> Result<Link> {
        match (&self.args.config, &self.args.peer_config) {
            (Some(client), Some(server)) => Link::between(client, server),
            _ => self.simulated(Spec::default().delays(Duration::ZERO, delay)),
        }
    }

    pub(crate) fn simulated(&self, spec: Spec) -> Result<Link> {
        Link::simulated(spec, &self.scratch, self.args.quick)
    }

    /// An nginx with our module and the server's settings.
    pub(crate) fn nginx(&self, ends: &Ends, groups: &[&str]) -> Result<Server> {
        let stack = self.stack(&ends.server)?;
        Server::nginx(&stack, &self.certificate, groups, &self.scratch)
    }

    pub(crate) fn schedule(&self, rounds: usize) -> Schedule {
        let rest = Duration::from_secs(self.has_own_kmes().into()) / self.args.keys_per_second;
        Schedule {
            rounds,
            rest,
            period: Duration::ZERO,
        }
    }

    /// Our module with these settings.
    pub(crate) fn stack(&self, settings: &Path) -> Result<Stack> {
        let variables = vec![("QKDKEM_CONFIG".into(), settings.into())];
        Stack::with_module(self.module()?, variables, &self.scratch)
    }

    /// The same in the `openssl.cnf` that `qkdkem init` writes.
    pub(crate) fn locked(&self, settings: &Path) -> Result<Stack> {
        let (dir, mut init) = (self.scratch.dir()?, programs::qkdkem("init", settings)?);
        programs::run(
            init.arg("--dir")
                .arg(&dir)
                .arg("--module")
                .arg(self.module()?),
        )?;
        Ok(Stack::of(dir.join("openssl.cnf")))
    }

    fn module(&self) -> Result<&Path> {
        let module = self.args.module.as_deref();
        module.context("cannot find our module; name it with --module")
    }

    /// The reference's module for `flow`, if there is one.
    pub(crate) fn reference(&self, flow: Flow) -> Option<&Path> {
        match flow {
            Flow::Server => self.args.reference.as_deref(),
            Flow::Client => self.args.reference_client_flow.as_deref(),
        }
    }

    pub(crate) fn reference_stack(&self, flow: Flow, link: &Link) -> Result<Option<Stack>> {
        let stack = |module| Stack::with_module(module, link.reference_variables()?, &self.scratch);
        self.reference(flow).map(stack).transpose()
    }
}
