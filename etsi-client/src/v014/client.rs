//! The standard's three calls.

use std::time::Instant;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::HeaderValue;
use serde::Serialize;
use zeroize::Zeroizing;

use super::http::{Reply, Request};
use super::refusal::Call;
use super::transport::Https;
use super::{Address, KeyContainer, KeyIds, KeyRequest, Method, Status, reply};
use crate::error::quote;
use crate::link::Link;
use crate::tls::Credentials;
use crate::{Error, ErrorKind, Key, LinkInfo};

const MAX_SAE_ID_LEN: usize = 255;
const MAX_TOKEN_LEN: usize = 16 << 10;
/// All but RFC 3986's unreserved characters.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// The standard's calls to one address, one to one. Clones share their kept connections.
#[derive(Clone, Debug)]
pub struct Client {
    pub(super) link: Link<Https>,
    authorization: Option<HeaderValue>,
}

/// How a key call carries its arguments.
enum Arguments {
    Query(String),
    Json(Vec<u8>),
}

impl Client {
    /// Makes a client, without connecting. `token` is sent as a bearer token; white space around
    /// it is dropped, so it can be a file's contents.
    pub fn new(
        address: &Address,
        credentials: &Credentials,
        token: Option<&str>,
    ) -> Result<Self, Error> {
        Self::with_addresses(std::slice::from_ref(address), credentials, token)
    }

    pub(super) fn with_addresses(
        addresses: &[Address],
        credentials: &Credentials,
        token: Option<&str>,
    ) -> Result<Self, Error> {
        let targets = addresses.iter().map(|address| address.0.clone()).collect();
        Ok(Self {
            link: Link::new(targets, Some(credentials))?,
            authorization: token.map(bearer).transpose()?,
        })
    }

    /// Opens a connection, describes it and closes it. In TLS 1.3 only a call shows whether
    /// the KME accepts our certificate.
    pub async fn connect(&self, deadline: Instant) -> Result<LinkInfo, Error> {
        Ok(self.link.first().dialer.open(deadline).await?.info)
    }

    /// "Get status" of the link to the SAE `slave`.
    pub async fn status(&self, slave: &str, deadline: Instant) -> Result<Status, Error> {
        let arguments = Arguments::Query(String::new());
        let body = self.call(Call::Status, slave, arguments, deadline).await;
        reply::status(&body.map_err(|error| error.spent(false))?)
    }

    /// "Get key": new keys, which the SAE `slave` can then collect.
    ///
    /// There is at least one key and no more than were asked for, each of the size asked for.
    pub async fn enc_keys(
        &self,
        slave: &str,
        request: &KeyRequest,
        method: Method,
        deadline: Instant,
    ) -> Result<KeyContainer, Error> {
        let container = self
            .enc_keys_of_any_size(slave, request, method, deadline)
            .await?;
        if let Some(bits) = request.size {
            container
                .keys
                .iter()
                .try_for_each(|delivered| check_size(&delivered.key, bits))?;
        }
        Ok(container)
    }

    pub(super) async fn enc_keys_of_any_size(
        &self,
        slave: &str,
        request: &KeyRequest,
        method: Method,
        deadline: Instant,
    ) -> Result<KeyContainer, Error> {
        if request.number == Some(0) || request.size == Some(0) {
            return Err(Error::config(
                "a KME cannot deliver 0 keys or 0 bits",
                "ask for at least one",
            ));
        }
        let plain = request.additional_slave_sae_ids.is_empty()
            && request.extension_mandatory.is_empty()
            && request.extension_optional.is_empty();
        let arguments = match (method, request.number, request.size) {
            (Method::Post, ..) => Arguments::json(request)?,
            _ if !plain => return Err(needs_post()),
            (_, Some(number), Some(size)) => {
                Arguments::Query(format!("?number={number}&size={size}"))
            }
            (_, Some(number), None) => Arguments::Query(format!("?number={number}")),
            (_, None, Some(size)) => Arguments::Query(format!("?size={size}")),
            (_, None, None) => Arguments::Query(String::new()),
        };
        let container =
            reply::key_container(&self.call(Call::Draw, slave, arguments, deadline).await?)?;
        match (container.keys.len(), request.number.unwrap_or(1)) {
            (0, _) => Err(Error::new(
                ErrorKind::OutOfKeys,
                "the KME is out of keys (it sent an empty list)",
                "wait for it to refill, or check its QKD link",
            )),
            (got, asked) if got > asked => Err(Error::bad_reply(format_args!(
                "has {got} keys for a request of {asked}"
            ))),
            _ => Ok(container),
        }
    }

    /// "Get key with key IDs": keys that the SAE `master` drew for us.
    ///
    /// Each key in the reply is one that was asked for, but a KME may leave some out.
    pub async fn dec_keys(
        &self,
        master: &str,
        ids: &KeyIds,
        method: Method,
        deadline: Instant,
    ) -> Result<KeyContainer, Error> {
        let arguments = match (method, ids.keys.as_slice()) {
            (_, []) => {
                return Err(Error::config(
                    "a KME cannot look up 0 key IDs",
                    "give at least one",
                ));
            }
            (Method::Post, _) => Arguments::json(ids)?,
            (Method::Get, [only]) if only.extension.is_none() && ids.extension.is_none() => {
                Arguments::Query(format!(
                    "?key_ID={}",
                    utf8_percent_encode(only.id.as_str(), RESERVED)
                ))
            }
            (Method::Get, _) => return Err(needs_post()),
        };
        let body = self
            .call(Call::Collect, master, arguments, deadline)
            .await?;
        let container = reply::key_container(&body)?;
        let was_asked = |key: &Key| ids.keys.iter().any(|it| it.id.names_same_key(&key.id));
        match container.keys.iter().all(|it| was_asked(&it.key)) {
            true => Ok(container),
            false => Err(Error::bad_reply("has a key ID that was not asked for")),
        }
    }

    async fn call(&self, call: Call, peer: &str, arguments: Arguments, deadline: Instant) -> Reply {
        // A server reads `.` and `..` as steps in the path, however they are encoded.
        if matches!(peer, "" | "." | "..") || peer.len() > MAX_SAE_ID_LEN {
            let fix = format!("give the peer's ID, of 1 to {MAX_SAE_ID_LEN} bytes");
            return Err(Error::config(
                format_args!("{} cannot be an SAE ID at a KME", quote(peer)),
                fix,
            ));
        }
        let (query, body) = match arguments {
            Arguments::Query(query) => (query, None),
            Arguments::Json(json) => (String::new(), Some(json.into())),
        };
        let peer = utf8_percent_encode(peer, RESERVED).to_string();
        let request = Request {
            call,
            peer,
            query,
            body,
            authorization: self.authorization.clone(),
        };
        self.link.call(&request, deadline).await?
    }
}

impl Arguments {
    fn json(value: &impl Serialize) -> Result<Self, Error> {
        serde_json::to_vec(value).map(Self::Json).map_err(|e| {
            Error::config(
                format_args!("the request to the KME is not JSON: {e}"),
                "check its extensions",
            )
        })
    }
}

pub(super) fn check_size(key: &Key, bits: u32) -> Result<(), Error> {
    match key.bytes.expose().len() {
        len if len == bits.div_ceil(8) as usize => Ok(()),
        len => Err(Error::new(
            ErrorKind::BadReply,
            format_args!(
                "the KME sent a key of the wrong length, {} bits instead of {bits}",
                8 * len
            ),
            format_args!("set its key size to {bits} bits"),
        )
        .spent(true)),
    }
}

fn needs_post() -> Error {
    Error::config(
        "a KME takes only `number` and `size`, or one key ID, by GET",
        "use POST",
    )
}

fn bearer(token: &str) -> Result<HeaderValue, Error> {
    let token = token.trim_start_matches('\u{feff}').trim();
    let token = token.strip_prefix("Bearer ").unwrap_or(token);
    let valid =
        (1..=MAX_TOKEN_LEN).contains(&token.len()) && token.bytes().all(|b| b.is_ascii_graphic());
    let header = HeaderValue::from_str(&Zeroizing::new(format!("Bearer {token}")));
    let mut header = header.ok().filter(|_| valid).ok_or_else(|| {
        Error::config(
            "the bearer token for the KME is not one word of 1 to 16384 ASCII characters",
            "supply the token alone, on one line",
        )
    })?;
    header.set_sensitive(true);
    Ok(header)
}
