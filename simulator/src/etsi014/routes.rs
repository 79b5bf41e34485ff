//! The three calls of ETSI GS QKD 014.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE},
};
use hyper::{Method, http::request::Parts};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    keys::Keys,
    reply::Refusal,
    request::{self, KeyRequest, Route, Target},
};
use crate::{
    Fault, Profile,
    ledger::{Ledger, SiteIndex, kme_id, random_uuid},
};

/// The one extension that we know: the most relays that a key may have passed. Links are direct, so
/// every whole number is met. Any other value is refused.
const MAX_HOPS: &str = "qkdkem_max_hops";

/// The body of a successful reply.
pub(crate) fn answer(
    ledger: &mut Ledger,
    keys: &mut Keys,
    site: SiteIndex,
    target: &Target,
    head: &Parts,
    body: &[u8],
) -> Result<Vec<u8>, Refusal> {
    let allowed = match (target.route, &head.method) {
        (Route::Status, _) if ledger.strikes(site, Fault::NoStatus) => {
            return Err(Refusal::NoSuchRoute);
        }
        (Route::Status, method) => method == Method::GET,
        (_, &Method::GET) => !ledger.strikes(site, Fault::PostOnly),
        (_, &Method::POST) if ledger.strikes(site, Fault::CannotParsePost) => {
            return Err(Refusal::bad_request("Unexpected token"));
        }
        (_, &Method::POST) => !ledger.strikes(site, Fault::GetOnly),
        _ => false,
    };
    if !allowed {
        return Err(Refusal::MethodNotAllowed);
    }
    let peer = find_peer(ledger, site, &target.peer)?;
    let delivered = match target.route {
        Route::Status => {
            return Ok(status(ledger, site, peer, &target.peer)
                .to_string()
                .into_bytes());
        }
        Route::EncKeys
            if head.method == Method::GET && ledger.strikes(site, Fault::IgnoresQuery) =>
        {
            enc_keys(ledger, keys, site, peer, KeyRequest::default())?
        }
        Route::EncKeys => enc_keys(ledger, keys, site, peer, KeyRequest::parse(head, body)?)?,
        Route::DecKeys => dec_keys(ledger, keys, site, peer, &request::key_ids(head, body)?)?,
    };
    if ledger.strikes(site, Fault::QuotesKeys) {
        let quote =
            |(id, key): &(_, Vec<u8>)| format!("cannot store {id} as {}", URL_SAFE.encode(key));
        return Err(Refusal::Internal(
            Vec::from_iter(delivered.iter().map(quote)).join("; "),
        ));
    }
    Ok(container(ledger, site, delivered))
}

fn status(ledger: &mut Ledger, site: SiteIndex, peer: SiteIndex, other: &str) -> Value {
    let model = ledger.model;
    let scale = u64::from(!ledger.strikes(site, Fault::ZeroLimits));
    let stock = ledger.stock(site, peer);
    let far = ledger.find(other).map_or(other, |it| ledger.kme_name(it));
    let mut status = json!({
        "source_KME_ID": kme_id(ledger.kme_name(site)),
        "target_KME_ID": kme_id(far),
        "master_SAE_ID": ledger.sae_ids[site],
        "slave_SAE_ID": other,
        "key_size": model.key_bits,
        "stored_key_count": scale * (stock / model.key_bits),
        "max_key_count": scale * model.store,
        "max_key_per_request": scale * model.max_keys_per_request,
        "max_key_size": scale * model.max_key_bits,
        "min_key_size": scale * model.min_key_bits,
        "max_SAE_ID_count": scale * model.max_additional_saes as u64,
    });
    if ledger.kmes[site].faults.is_on(Fault::WrongLimits) {
        status["max_key_per_request"] = 128.into();
    }
    if ledger.strikes(site, Fault::StatusExtension) {
        status["status_extension"] = json!({ "qkdkem_bits_made": 1u64 << 40, "qkdkem_qber": 0.02 });
    }
    if ledger.strikes(site, Fault::SparseStatus)
        && let Some(fields) = status.as_object_mut()
    {
        fields.retain(|name, _| !["target_KME_ID", "slave_SAE_ID"].contains(&name.as_str()));
    }
    status
}

fn enc_keys(
    ledger: &mut Ledger,
    keys: &mut Keys,
    site: SiteIndex,
    peer: SiteIndex,
    request: KeyRequest,
) -> Result<Vec<(String, Vec<u8>)>, Refusal> {
    let model = ledger.model;
    let number = request.number.unwrap_or(1);
    check_batch(ledger, site, "number", number)?;
    let bits = request
        .size
        .filter(|_| !ledger.strikes(site, Fault::IgnoresSize));
    let bits = bits.unwrap_or(model.key_bits);
    let (min, max) = (model.min_key_bits, model.max_key_bits);
    if !(min..=max).contains(&bits) {
        return Err(Refusal::out_of_range("size", bits, min, max));
    }
    if !bits.is_multiple_of(8) {
        return Err(Refusal::bad_request("size shall be a multiple of 8"));
    }
    check_extensions(&request)?;

    let (count, most) = (request.additional_saes.len(), model.max_additional_saes);
    if count > most {
        let (name, allowed) = ("additional_slave_SAE_IDs", format!("at most {most}"));
        return Err(Refusal::parameter(name, count, &allowed));
    }
    let mut receivers = vec![peer];
    for sae_id in &request.additional_saes {
        receivers.push(find_peer(ledger, site, sae_id)?);
    }
    receivers.sort_unstable();
    receivers.dedup();

    let requested = number * bits;
    if !ledger.take(site, &receivers, requested) {
        if ledger.strikes(site, Fault::EmptyIs404) {
            return Err(Refusal::NoSuchItem);
        }
        return Err(Refusal::OutOfKeys {
            requested,
            available: ledger.stock(site, peer),
        });
    }
    Ok((0..number)
        .map(|_| keys.draw(ledger, site, &receivers, bits as usize / 8))
        .collect())
}

fn dec_keys(
    ledger: &mut Ledger,
    keys: &mut Keys,
    site: SiteIndex,
    peer: SiteIndex,
    ids: &[String],
) -> Result<Vec<(String, Vec<u8>)>, Refusal> {
    check_batch(ledger, site, "key_IDs", ids.len() as u64)?;
    let mut found = keys.collect(ledger, site, peer, ids).map_err(|refusal| {
        ledger.kmes[site].counts.failed_lookups += 1;
        match refusal {
            _ if ledger.strikes(site, Fault::NotFoundIs401) => Refusal::Unauthorized,
            Refusal::NotFound(id)
                if ledger.model.profile == Profile::Qukaydee
                    && uuid::Uuid::try_parse(&id).is_err() =>
            {
                Refusal::parameter("key_ID", id, "UUID")
            }
            refusal => refusal,
        }
    })?;
    if ledger.strikes(site, Fault::WrongIds) {
        found
            .iter_mut()
            .for_each(|(id, _)| *id = random_uuid().to_string());
    }
    Ok(found)
}

fn find_peer(ledger: &Ledger, site: SiteIndex, sae_id: &str) -> Result<SiteIndex, Refusal> {
    let peer = match ledger.find(sae_id) {
        Some(peer) => (peer != site).then_some(peer),
        // Made-up peers share a link from the KME to itself, so that they cost no memory.
        None => ledger.kmes[site]
            .faults
            .is_on(Fault::AnyPeer)
            .then_some(site),
    };
    peer.ok_or_else(|| Refusal::UnknownSae(sae_id.to_owned()))
}

fn check_batch(
    ledger: &mut Ledger,
    site: SiteIndex,
    name: &str,
    count: u64,
) -> Result<(), Refusal> {
    let most = match count > 1 && ledger.strikes(site, Fault::WrongLimits) {
        true => 1,
        false => ledger.model.max_keys_per_request,
    };
    match (1..=most).contains(&count) {
        true => Ok(()),
        false => Err(Refusal::out_of_range(name, count, 1, most)),
    }
}

fn check_extensions(request: &KeyRequest) -> Result<(), Refusal> {
    for (name, value) in request.extension_mandatory.iter().flatten() {
        if name != MAX_HOPS {
            return Err(Refusal::UnknownExtension(json!({ name: value })));
        }
        if !value.is_u64() {
            let message = "not all extension_mandatory request options could be met";
            return Err(Refusal::bad_request(message));
        }
    }
    let mut optional = request.extension_optional.iter().flatten();
    match optional.any(|(name, value)| name == MAX_HOPS && !value.is_u64()) {
        true => Err(Refusal::bad_request(
            "not all extension_optional request options handled",
        )),
        false => Ok(()),
    }
}

/// The standard's "Key container".
fn container(ledger: &mut Ledger, site: SiteIndex, keys: Vec<(String, Vec<u8>)>) -> Vec<u8> {
    #[derive(Serialize)]
    struct Container<T> {
        keys: T,
    }
    #[derive(Serialize)]
    struct Entry {
        #[serde(rename = "key_ID")]
        id: String,
        key: String,
    }

    let keys = keys.into_iter().map(|(mut id, key)| {
        if ledger.kmes[site].faults.is_on(Fault::UpperCaseIds) {
            id.make_ascii_uppercase();
        }
        Entry {
            id,
            key: STANDARD.encode(ledger.deliver(site, &key)),
        }
    });
    let json = match &Vec::from_iter(keys)[..] {
        [keys] if ledger.strikes(site, Fault::KeyWithoutList) => {
            serde_json::to_vec(&Container { keys })
        }
        keys => serde_json::to_vec(&Container { keys }),
    };
    json.expect("strings always serialise")
}
