//! Both ends of a rustls handshake on one thread, with no socket between them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use qkdkem_rustls::Qkd;
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
};

use super::common::{THROUGH_AGENTS, judge_median};
use crate::groups::{HYBRID, TRIPLE, code_point};
use crate::link::{Ends, Tuning};
use crate::programs::{self, Certificate, CertificateKind};
use crate::results::Results;
use crate::run::Run;
use crate::schedule::{Arm, Subject, millis};

pub(super) fn measure(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let deployed = link.ends(Tuning::DEPLOYED, &run.scratch)?;
    let _agents = programs::agents(&deployed)?;
    let load = |ends: &Ends| anyhow::Ok([Qkd::load(&ends.client)?, Qkd::load(&ends.server)?]);
    let directly = load(&link.ends(Tuning::DEFAULT, &run.scratch)?)?;
    let through_agents = load(&deployed)?;
    let certificate = Certificate::new(CertificateKind::Ecdsa, &run.scratch)?;
    let arm = |name, group, providers| {
        anyhow::Ok(Arm {
            block: run.pick(100, 2),
            warm_up: run.pick(200, 2),
            ..Arm::new("in memory", name, pair(providers, group, &certificate)?)
        })
    };
    // With its usual groups, a client would make a second share.
    let plain = CryptoProvider {
        kx_groups: vec![aws_lc_rs::kx_group::X25519MLKEM768],
        ..aws_lc_rs::default_provider()
    };
    let providers = |ends: &[Qkd; 2]| ends.each_ref().map(Qkd::provider);
    let mut arms = [
        arm(HYBRID, HYBRID, [plain.clone(), plain])?,
        arm("directly", TRIPLE, providers(&directly))?,
        arm(THROUGH_AGENTS, TRIPLE, providers(&through_agents))?,
    ];
    run.schedule(run.pick(60, 1)).run(&mut arms, results)?;
    for (arm, limit) in arms[1..].iter().zip([1.25, 1.35]) {
        let labels = [&arm.label, &arms[0].label];
        judge_median("rustls in memory", labels, limit, results)?;
    }
    Ok(())
}

fn pair(
    [client, server]: [CryptoProvider; 2],
    group: &str,
    certificate: &Certificate,
) -> Result<impl Subject + use<>> {
    let cert = CertificateDer::from_pem_file(&certificate.cert)?;
    let mut roots = RootCertStore::empty();
    roots.add(cert.clone())?;
    let mut client = ClientConfig::builder_with_provider(client.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    client.resumption = Resumption::disabled();
    let mut server = ServerConfig::builder_with_provider(server.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![cert], PrivateKeyDer::from_pem_file(&certificate.key)?)?;
    server.send_tls13_tickets = 0;
    let (client, server, group) = (Arc::new(client), Arc::new(server), code_point(group)?);

    Ok(move || {
        let started = Instant::now();
        let mut ends: [Connection; 2] = [
            ClientConnection::new(client.clone(), "127.0.0.1".try_into()?)?.into(),
            ServerConnection::new(server.clone())?.into(),
        ];
        // The hello, the server's flight, and the client's last message.
        for sender in [0, 1, 0] {
            let mut bytes = Vec::new();
            ends[sender].write_tls(&mut bytes)?;
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                ends[1 - sender].read_tls(&mut rest)?;
                ends[1 - sender].process_new_packets()?;
            }
        }
        let time = millis(started.elapsed());
        let used = ends[1].negotiated_key_exchange_group().map(|it| it.name());
        ensure!(!ends[1].is_handshaking(), "the server did not finish");
        ensure!(used == Some(group.into()), "the group was {used:?}");
        Ok(time)
    })
}
