//! The audit log: one line of JSON for each key, and for each further use of an expanded one.
//! `docs/operating.md` specifies it.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use qkdkem_engine::{Exchange, Fate, Origin};
use serde::Serialize;

use crate::caller::Caller;
use crate::log::{Line, Log};
use crate::sink::LogFile;
use crate::{Error, Reason};

pub(crate) struct Audit {
    file: LogFile,
    log: Arc<Log>,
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
            version: 1,
            time: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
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

    /// The line for a key exchange, if it got a key.
    pub(crate) fn used(self: &Arc<Self>, exchange: &Exchange, caller: Option<&Caller>) -> Line {
        let (Ok(key), Some(peer)) = (&exchange.result, &exchange.peer) else {
            return Line::default();
        };
        let is_first = key.expanded.is_none_or(|it| it.is_first);
        self.line(Entry {
            group: Some(exchange.group.name),
            waited_us: Some(exchange.waited.as_micros()),
            pid: caller.and_then(|it| it.pid),
            uid: caller.map(|it| it.uid),
            program: caller.and_then(|it| it.program.as_deref()),
            kind: Some(key.expanded.map_or(Kind::Fresh, |it| Kind::Expanded {
                key_use: it.number,
                key_age_ms: it.age.as_millis(),
            })),
            ..Entry::new(
                peer,
                &key.id,
                key.origin,
                if is_first { "used" } else { "expanded" },
            )
        })
    }

    /// The line for a key that is gone, if no handshake got it.
    pub(crate) fn unused(
        self: &Arc<Self>,
        peer: &str,
        key_id: &str,
        origin: Origin,
        fate: Fate,
    ) -> Line {
        match fate {
            Fate::Used => Line::default(),
            Fate::Expired => self.line(Entry::new(peer, key_id, origin, "expired")),
            Fate::Lost => self.line(Entry::new(peer, key_id, origin, "lost")),
        }
    }

    fn line(self: &Arc<Self>, entry: Entry<'_>) -> Line {
        let (audit, json) = (self.clone(), serde_json::to_string(&entry));
        Line::new(move || {
            let json = json.map_err(|error| error.to_string());
            if let Err(cause) = json.and_then(|json| audit.file.write(&json)) {
                let fix =
                    "check the disk under log.audit, and that the program's user may write there";
                let message = format_args!("cannot write the audit log: {cause}; {fix}");
                audit.log.warn(message).write();
            }
        })
    }
}
