//! One KME of a site: its credentials, and the back end for the addresses that work.

use std::time::SystemTime;

use etsi_client::tls::Credentials;
use etsi_client::{v004, v014};
use qkdkem_supply::backend::{Backend, Etsi004, Etsi014};
use qkdkem_supply::settings::{Api, KmeSettings};
use qkdkem_supply::{Origin, Settings};

use super::access::Access;
use super::report::{Report, Verdict, date};
use super::{address, peers};

/// A KME that answers.
pub(super) struct Kme {
    pub(super) settings: KmeSettings,
    pub(super) backend: Box<dyn Backend>,
}

pub(super) async fn connect(
    settings: &Settings,
    kme: &KmeSettings,
    origin: Origin,
    report: &mut Report,
) -> Option<Kme> {
    let credentials = report.require("credentials", kme.credentials())?;
    let token = report.require("credentials", kme.token())?;
    if let Some(credentials) = &credentials {
        report.require("credentials", credentials.check())?;
        describe_credentials(credentials, report);
    }
    let peers = settings.peers_at(kme).map(|peer| match origin {
        Origin::Drawn => peer.kme_sae_id.as_str(),
        Origin::Collected => settings.master_sae_id(&peer.kme_sae_id),
    });
    let access = Access {
        peers: peers.collect(),
        site: settings,
        settings: kme,
        sae_id: settings.path.is_some().then_some(&kme.sae_id),
        credentials: credentials.as_ref(),
        token: token.as_ref().map(|token| token.as_str()),
    };
    let backend: Box<dyn Backend> = match &kme.api {
        Api::V014(addresses) => {
            let working = address::working(addresses, &access, report).await?;
            let client = v014::Kme::new(&working, access.credentials?, access.token);
            let client = report.require("credentials", client)?;
            let serves_any = peers::examine(&client, &access, report).await;
            Box::new(Etsi014(serves_any.then_some(client)?))
        }
        Api::V004(addresses, qos) => {
            let working = address::working(addresses, &access, report).await?;
            report.skip(
                "status",
                "ETSI 004 has no status or stock; only a key shows that a peer is known",
            );
            let client =
                report.require("credentials", v004::Kme::new(&working, access.credentials))?;
            Box::new(Etsi004::new(client, qos.clone(), &kme.sae_id))
        }
    };
    Some(Kme {
        settings: kme.clone(),
        backend,
    })
}

fn describe_credentials(credentials: &Credentials, report: &mut Report) {
    if let Some(ours) = credentials.identity.certificate() {
        let (subject, issuer) = (ours.subject, ours.issuer);
        let message = format!("the key belongs to \"{subject}\", issued by \"{issuer}\"");
        report.ok("credentials", message);
        if ours.not_before > SystemTime::now() {
            let cause = format!(
                "our certificate is not valid before {}",
                date(ours.not_before)
            );
            report.warn("expiry", cause, "wait, or correct this machine's clock");
        }
    }
    let not_after = credentials.identity.not_after();
    report.expiry("our certificate", not_after, Verdict::Failed);
    if let Some(not_after) = credentials.trust.not_after() {
        // A trust anchor's own dates are not enforced.
        report.expiry("the CA certificate", not_after, Verdict::Warning);
    }
    match credentials.trust.crl_next_update() {
        Some(due) if due < SystemTime::now() => report.warn(
            "expiry",
            format!(
                "the CRL was due to be replaced on {}, and later revocations are missed",
                date(due)
            ),
            "fetch the CA's current CRL, and reload the agent or restart the program",
        ),
        Some(due) => report.ok("expiry", format!("the CRL is current until {}", date(due))),
        None => {}
    }
}
