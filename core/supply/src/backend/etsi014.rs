//! ETSI GS QKD 014: keys are drawn at one end, and collected by their IDs at the other.

use std::time::{Instant, SystemTime};

use etsi_client::{Key, KeyBytes, KeyId, v014};
use qkdkem_hybrid::QKD_KEY_LEN;

use super::{Answer, Backend, BatchLimits, Calling, Request, Stock, classify, unsupported};

const KEY_BITS: u32 = 8 * QKD_KEY_LEN as u32;

/// The back end for ETSI GS QKD 014.
pub struct Etsi014(pub v014::Kme);

impl Backend for Etsi014 {
    fn call<'a>(&'a self, peer: &'a str, request: &'a Request, deadline: Instant) -> Calling<'a> {
        Box::pin(async move {
            let answer = match request {
                Request::Status => self.0.status(peer, deadline).await.map(|status| {
                    Answer::Stock(Stock {
                        stored: status.stored_key_count,
                        capacity: status.max_key_count,
                    })
                }),
                Request::Draw(count) => self
                    .0
                    .draw(peer, *count, KEY_BITS, deadline)
                    .await
                    .map(keys),
                Request::Collect(ids) => match ids
                    .iter()
                    .map(|id| KeyId::new(id))
                    .collect::<Result<Vec<_>, _>>()
                {
                    Ok(ids) => self
                        .0
                        .collect_batch(peer, &ids, KEY_BITS, deadline)
                        .await
                        .map(keys),
                    Err(error) => Err(error),
                },
                _ => return Err(unsupported()),
            };
            answer.map_err(|error| classify(peer, request, error))
        })
    }

    fn certificate_expiry(&self) -> Option<SystemTime> {
        self.0.peer_not_after()
    }

    fn batch_limits(&self) -> BatchLimits {
        BatchLimits {
            draw: self.0.draw_limit(),
            collect: self.0.collect_limit(),
        }
    }

    fn take_sign_of_restart(&self) -> bool {
        self.0.take_sign_of_restart()
    }
}

fn keys(keys: Vec<Key>) -> Answer<KeyBytes> {
    let named = keys
        .into_iter()
        .map(|key| (key.id.as_str().into(), key.bytes));
    Answer::Keys(named.collect())
}
