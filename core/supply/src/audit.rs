//! The audit log: one line of JSON for each key, and for each further use of an expanded one.
//! `docs/operating.md` specifies it.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use qkdkem_engine::{Exchange, Fate, Origin};
use serde::Serialize;

use crate::caller::Caller;
use crate::log::Log;
use crate::sink::LogFile;
use crate::{Error, Reason};

const VERSION: u8 = 1;

pub(crate) struct Audit {
    pub(crate) file: LogFile,
    /// Where trouble with the file is reported.
    pub(crate) log: Arc<Log>,
}

#[derive(Default, Serialize)]
struct Entry<'a> {
    version: u8,
    time: String,
    peer: &'a str,
    key_id: &'a str,
    origin: &'a str,
    group: Option<&'a str>,
    result: &'a str,
    waited_us: Option<u128>,
    pid: Option<u32>,
    uid: Option<u32>,
    program: Option<&'a str>,
    #[serde(flatten)]
    kind: Option<Kind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hello: Option<&'a str>,
}

/// Whether a handshake had its key to itself.
#[derive(Serialize)]
#[serde(tag = "key", rename_all = "lowercase")]
enum Kind {
    Fresh,
    Expanded { key_use: u32, key_age_ms: u128 },
}

impl<'a> Entry<'a> {
    fn new(peer: &'a str, key_id: &'a str, origin: Origin, result: &'a str) -> Self {
        Self {
            version: VERSION,
            time: timestamp(),
            peer,
            key_id,
            origin: match origin {
                Origin::Drawn => "drawn",
                Origin::Collected => "collected",
            },
            result,
            ..Self::default()
        }
    }
}

impl Audit {
    pub(crate) fn open(path: &Path, log: &Arc<Log>) -> Result<Arc<Self>, Error> {
        let file = LogFile::open(path).map_err(|cause| {
            let detail = format!("log.audit: {cause}; correct the path or its permissions");
            Error::new(Reason::Settings, detail)
        })?;
        let log = log.clone();
        Ok(Arc::new(Self { file, log }))
    }
}

/// The line for a key exchange, if it got a key.
pub(crate) fn used(exchange: &Exchange, caller: Option<&Caller>) -> Option<String> {
    let (key, peer) = (exchange.result.as_ref().ok()?, exchange.peer.as_ref()?);
    let is_first = key.expanded.is_none_or(|it| it.is_first);
    let result = if is_first { "used" } else { "expanded" };
    Some(line(&Entry {
        group: Some(exchange.group.name),
        waited_us: Some(exchange.waited.as_micros()),
        pid: caller.and_then(|it| it.pid),
        uid: caller.map(|it| it.uid),
        program: caller.and_then(|it| it.program.as_deref()),
        kind: Some(key.expanded.map_or(Kind::Fresh, |it| Kind::Expanded {
            key_use: it.number,
            key_age_ms: it.age.as_millis(),
        })),
        hello: Some(exchange.hello.name()),
        ..Entry::new(peer, &key.id, key.origin, result)
    }))
}

/// The line for a key that is gone, if no handshake got it.
pub(crate) fn unused(peer: &str, key_id: &str, origin: Origin, fate: Fate) -> Option<String> {
    let result = match fate {
        Fate::Used => return None,
        Fate::Expired => "expired",
        Fate::Lost => "lost",
    };
    Some(line(&Entry::new(peer, key_id, origin, result)))
}

/// The line that stands in for lines which were lost.
pub(crate) fn gap(lost_lines: u64) -> String {
    #[derive(Serialize)]
    struct Gap {
        version: u8,
        time: String,
        result: &'static str,
        lost_lines: u64,
    }

    line(&Gap {
        version: VERSION,
        time: timestamp(),
        result: "gap",
        lost_lines,
    })
}

fn line(entry: &impl Serialize) -> String {
    serde_json::to_string(entry).expect("text and numbers are valid JSON") + "\n"
}

fn timestamp() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}
