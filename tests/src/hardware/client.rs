//! The client suite, which calls the KMEs through `etsi-client`. It also notes each KME's status
//! and whether it takes GET.

use std::error::Error;

use etsi_client::v004::{self, StreamId};
use etsi_client::v014::{self, KeyRequest, Method};
use etsi_client::{ErrorKind, KeyId};
use qkdkem_supply::settings::{Api, sae_uri};

use super::Report;
use super::site::Site;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BATCH: usize = 3;
/// The pause that lets a drawn key reach the other KME. A handshake would wait far less.
const SETTLING: std::time::Duration = std::time::Duration::from_millis(500);

pub(super) fn run(sites: &[Site; 2], report: &mut Report) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let outcome = match sites[0].kme.api {
        Api::V014(_) => runtime.block_on(by_id(sites, report)),
        Api::V004(..) => runtime.block_on(by_stream(sites, report)),
    };
    if let Err(error) = outcome {
        report.record("client", 0, Err(error.to_string()));
    }
}

fn record(report: &mut Report, test: &str, keys: usize, outcome: Result<String>) {
    report.record(test, keys, outcome.map_err(|error| error.to_string()));
}

/// Passes if the KME answered that it does not have the key or stream.
fn not_found<T>(outcome: std::result::Result<T, etsi_client::Error>) -> Result<String> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::KeyNotFound => Ok(error.problem().into()),
        Err(error) => Err(format!("not recognised as \"not found\": {error}").into()),
        Ok(_) => Err("the KME delivered a key".into()),
    }
}

fn connect_014(site: &Site) -> Result<(v014::Kme, v014::Client)> {
    let (Api::V014(addresses), Some(credentials)) = (&site.kme.api, site.kme.credentials()?) else {
        return Err("the sites use different APIs".into());
    };
    let token = site.kme.token()?;
    let token = token.as_ref().map(|token| token.as_str());
    Ok((
        v014::Kme::new(addresses, &credentials, token)?,
        v014::Client::new(&addresses[0], &credentials, token)?,
    ))
}

async fn by_id([a, b]: &[Site; 2], report: &mut Report) -> Result<()> {
    let ((drawer, client), (collector, _)) = (connect_014(a)?, connect_014(b)?);
    let collect = async |ids: &[KeyId]| collector.collect(&b.peer, ids, 256, b.deadline()).await;

    let status = client.status(&a.peer, a.deadline()).await;
    report.attach(
        "Status",
        status.map_or_else(|error| error.to_string(), |status| format!("{status:#?}")),
    );

    let unknown = KeyId::new("00000000-0000-4000-8000-000000000000")?;
    record(
        report,
        "an unknown key ID",
        0,
        not_found(collect(&[unknown]).await.remove(0)),
    );

    let drawn = drawer.draw(&a.peer, BATCH, 256, a.deadline()).await;
    let spent = drawn.as_ref().map_or(BATCH, Vec::len);
    let batch = async {
        let drawn = drawn?;
        tokio::time::sleep(SETTLING).await;
        let ids: Vec<_> = drawn.iter().map(|key| key.id.clone()).collect();
        for (key, collected) in drawn.iter().zip(collect(&ids).await) {
            if key.bytes.expose() != collected?.bytes.expose() {
                return Err(format!("the two KMEs gave different bytes for {}", key.id).into());
            }
        }
        Ok(format!(
            "asked for {BATCH}, got {}; both ends agree",
            drawn.len()
        ))
    };
    record(report, "a batch", spent, batch.await);

    // The provider uses POST where it can, so a KME that refuses GET still passes.
    let request = KeyRequest {
        size: Some(256),
        ..KeyRequest::default()
    };
    match client
        .enc_keys(&a.peer, &request, Method::Get, a.deadline())
        .await
    {
        Ok(mut container) => {
            let key = container.keys.remove(0).key;
            tokio::time::sleep(SETTLING).await;
            let outcome = match collect(&[key.id]).await.remove(0) {
                Ok(collected) if collected.bytes.expose() == key.bytes.expose() => {
                    Ok("both ends agree".into())
                }
                Ok(_) => Err("the two KMEs gave different bytes".into()),
                Err(error) => Err(error.into()),
            };
            record(report, "a key by GET", 1, outcome);
        }
        Err(error) => {
            let note = format!("optional, and not available: {}", error.problem());
            record(
                report,
                "a key by GET",
                error.may_have_spent_keys().into(),
                Ok(note),
            );
        }
    }
    Ok(())
}

fn connect_004(site: &Site) -> Result<(v004::Kme, &v004::Qos)> {
    let Api::V004(addresses, qos) = &site.kme.api else {
        return Err("the sites use different APIs".into());
    };
    Ok((
        v004::Kme::new(addresses, site.kme.credentials()?.as_ref())?,
        qos,
    ))
}

async fn by_stream([a, b]: &[Site; 2], report: &mut Report) -> Result<()> {
    let ((opener, a_qos), (joiner, b_qos)) = (connect_004(a)?, connect_004(b)?);
    let unknown = joiner.key(StreamId([0x4a; 16]), 0, 32, b.deadline()).await;
    record(report, "an unknown stream", 0, not_found(unknown));

    let (a_uri, b_uri) = (sae_uri(&a.sae_id), sae_uri(&b.sae_id));
    let id = opener
        .open(&a_uri, &b_uri, a_qos, None, a.deadline())
        .await?;
    let read = async {
        joiner
            .open(&b_uri, &a_uri, b_qos, Some(id), b.deadline())
            .await?;
        let mut keys = Vec::new();
        for index in 0..2 {
            let key = opener.key(id, index, 32, a.deadline()).await?;
            tokio::time::sleep(SETTLING).await;
            if key.expose() != joiner.key(id, index, 32, b.deadline()).await?.expose() {
                return Err(format!("the two KMEs gave different bytes at index {index}").into());
            }
            keys.push(key);
        }
        match keys[0].expose() == keys[1].expose() {
            true => Err("both indexes have the same bytes".into()),
            false => Ok("both ends agree, and the keys differ".into()),
        }
    };
    record(report, "two keys of a stream", 2, read.await);

    let closed = joiner
        .close(id, b.deadline())
        .await
        .and(opener.close(id, a.deadline()).await);
    record(
        report,
        "closing the stream",
        0,
        closed
            .map(|()| "closed at both ends".into())
            .map_err(Into::into),
    );
    Ok(())
}
