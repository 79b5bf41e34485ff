//! The audit log: one line of JSON for each key, and for each further use of an expanded one.
//! `docs/monitoring.md` specifies it.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use qkdkem_engine::{Expanded, Fate, Origin};
use serde::Serialize;

use crate::log::{self, Line, Log};
use crate::{Error, Reason};

pub(crate) struct Audit {
    file: File,
    log: Arc<Log>,
}

#[derive(Serialize)]
struct Entry<'a> {
    version: u8,
    time: String,
    peer: &'a str,
    key_id: &'a str,
    origin: &'a str,
    group: Option<&'a str>,
    result: &'a str,
    waited_us: Option<u128>,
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

impl Audit {
    pub(crate) fn open(path: &Path, log: &Arc<Log>) -> Result<Arc<Self>, Error> {
        let file = log::append(path).map_err(|cause| {
            let detail = format!("log.audit: {cause}; correct the path or its permissions");
            Error::new(Reason::Settings, detail)
        })?;
        let log = log.clone();
        Ok(Arc::new(Self { file, log }))
    }

    pub(crate) fn line(
        self: &Arc<Self>,
        peer: &str,
        key_id: &str,
        origin: Origin,
        fate: Fate,
        expanded: Option<Expanded>,
    ) -> Line {
        let (result, used) = match fate {
            Fate::Used(group, waited) => {
                let result = if expanded.is_none_or(|it| it.is_first) {
                    "used"
                } else {
                    "expanded"
                };
                (result, Some((group.name, waited.as_micros())))
            }
            Fate::Expanded => return Line::default(),
            Fate::Expired => ("expired", None),
            Fate::Lost => ("lost", None),
        };
        let (group, waited_us) = used.unzip();
        let entry = Entry {
            version: 1,
            time: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            peer,
            key_id,
            origin: match origin {
                Origin::Drawn => "drawn",
                Origin::Collected => "collected",
            },
            group,
            result,
            waited_us,
            kind: used.map(|_| {
                expanded.map_or(Kind::Fresh, |it| Kind::Expanded {
                    key_use: it.number,
                    key_age_ms: it.age.as_millis(),
                })
            }),
        };
        let (audit, json) = (self.clone(), serde_json::to_string(&entry));
        Line::new(move || {
            // One write for a line keeps workers from interleaving.
            let write = |json: String| (&audit.file).write_all((json + "\n").as_bytes());
            if let Err(error) = json.map_err(Into::into).and_then(write) {
                let fix = "check the disk under log.audit";
                audit
                    .log
                    .warn(format_args!("cannot write the audit log: {error}; {fix}"))
                    .write();
            }
        })
    }
}
