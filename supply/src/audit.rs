//! The audit log: one line of JSON for each key. `docs/monitoring.md` specifies it.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use qkdkem_engine::{Fate, Origin};
use serde::Serialize;

use crate::caller::Caller;
use crate::log::{Line, Log};
use crate::sink::LogFile;
use crate::{Error, Reason};

pub(crate) struct Audit {
    file: LogFile,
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
    pid: Option<u32>,
    uid: Option<u32>,
    program: Option<&'a str>,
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

    pub(crate) fn line(
        self: &Arc<Self>,
        peer: &str,
        key_id: &str,
        origin: Origin,
        fate: Fate,
        caller: Option<&Caller>,
    ) -> Line {
        let (result, used) = match fate {
            Fate::Used(group, waited, _) => ("used", Some((group.name, waited.as_micros()))),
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
            pid: caller.and_then(|it| it.pid),
            uid: caller.map(|it| it.uid),
            program: caller.and_then(|it| it.program.as_deref()),
        };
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
