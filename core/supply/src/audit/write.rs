//! What each line says: one for each key, one for each further use of an expanded key, and marks.
//!
//! These are JSON objects. The journal makes lines of them, by adding them to its chain.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use qkdkem_engine::{Exchange, Fate, Origin};
use qkdkem_hybrid::expansion::Limits;
use serde::Serialize;

use super::chain::Process;
use crate::caller::Caller;
use crate::log::Log;
use crate::sink::LogFile;
use crate::{Error, Settings};

pub(super) const VERSION: u8 = 1;

pub(crate) struct Audit {
    pub(crate) file: LogFile,
    /// Where trouble with the file is reported.
    pub(crate) log: Arc<Log>,
    site: String,
    limits: Option<Limits>,
    socket: Option<String>,
}

/// A line that tells of the log itself.
pub(crate) enum Mark {
    /// A process's first line.
    Start,
    /// What it writes first in each further file.
    Continued,
    /// Its last line.
    Stop,
    /// In place of so many lost lines.
    Gap(u64),
}

#[derive(Serialize)]
struct Object<'a, T> {
    version: u8,
    time: String,
    #[serde(flatten)]
    fields: T,
    site: &'a str,
}

#[derive(Default, Serialize)]
struct Key<'a> {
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
    handshake: Option<Handshake>,
}

#[derive(Serialize)]
struct Handshake {
    #[serde(flatten)]
    kind: Kind,
    hello: &'static str,
    role: &'static str,
}

/// Whether a handshake had its key to itself.
#[derive(Serialize)]
#[serde(tag = "key", rename_all = "lowercase")]
enum Kind {
    Fresh,
    Expanded {
        key_use: u32,
        key_age_ms: u128,
        max_uses: Option<u32>,
        max_age_ms: Option<u128>,
    },
}

impl<'a> Key<'a> {
    fn new(peer: &'a str, key_id: &'a str, origin: Origin, result: &'a str) -> Self {
        Self {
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
    pub(crate) fn open(
        path: &Path,
        settings: &Settings,
        log: &Arc<Log>,
    ) -> Result<Arc<Self>, Error> {
        let file = LogFile::open(path).map_err(|cause| {
            let detail = format!("log.audit: {cause}; correct the path or its permissions");
            Error::settings(detail)
        })?;
        let agent = settings.agent.as_ref();
        Ok(Arc::new(Self {
            file,
            log: log.clone(),
            site: settings.sae_id.clone(),
            limits: settings.expansion,
            socket: agent.map(|it| it.socket.display().to_string()),
        }))
    }

    pub(crate) fn mark(&self, mark: Mark) -> String {
        #[derive(Serialize)]
        struct Fields {
            result: &'static str,
            #[serde(skip_serializing_if = "Option::is_none")]
            lost_lines: Option<u64>,
            #[serde(flatten)]
            process: Option<Process>,
        }

        let process = || Some(Process::current(self.socket.clone()));
        let (result, lost_lines, process) = match mark {
            Mark::Start => ("start", None, process()),
            Mark::Continued => ("continued", None, process()),
            Mark::Stop => ("stop", None, None),
            Mark::Gap(count) => ("gap", Some(count), None),
        };
        self.object(Fields {
            result,
            lost_lines,
            process,
        })
    }

    fn object(&self, fields: impl Serialize) -> String {
        let object = Object {
            version: VERSION,
            time: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            fields,
            site: &self.site,
        };
        serde_json::to_string(&object).expect("text and numbers are valid JSON")
    }
}

/// What is said of a key exchange, if it got a key.
pub(crate) fn used(audit: &Audit, exchange: &Exchange, caller: Option<&Caller>) -> Option<String> {
    let (key, peer) = (exchange.result.as_ref().ok()?, exchange.peer.as_ref()?);
    let is_first = key.expanded.is_none_or(|it| it.is_first);
    let result = if is_first { "used" } else { "expanded" };
    let handshake = Handshake {
        kind: key.expanded.map_or(Kind::Fresh, |it| Kind::Expanded {
            key_use: it.number,
            key_age_ms: it.age.as_millis(),
            max_uses: audit.limits.map(|it| it.max_handshakes),
            max_age_ms: audit.limits.map(|it| it.max_age.as_millis()),
        }),
        hello: exchange.hello.name(),
        role: exchange.side.name(),
    };
    Some(audit.object(Key {
        group: Some(exchange.group.name),
        waited_us: Some(exchange.waited.as_micros()),
        pid: caller.and_then(|it| it.pid),
        uid: caller.map(|it| it.uid),
        program: caller.and_then(|it| it.program.as_deref()),
        handshake: Some(handshake),
        ..Key::new(peer, &key.id, key.origin, result)
    }))
}

/// What is said of a key that is gone, if no handshake got it.
pub(crate) fn unused(
    audit: &Audit,
    peer: &str,
    key_id: &str,
    origin: Origin,
    fate: Fate,
) -> Option<String> {
    let result = match fate {
        Fate::Used => return None,
        Fate::Expired => "expired",
        Fate::Lost => "lost",
    };
    Some(audit.object(Key::new(peer, key_id, origin, result)))
}
