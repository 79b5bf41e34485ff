//! Reading one line, of this release or of an earlier or later one.

use std::borrow::Cow;
use std::time::SystemTime;

use qkdkem_engine::{Fate, Origin};
use serde::Deserialize;

use super::chain::{self, Hash, Process};
use super::write::VERSION;

/// A line of an audit log.
#[derive(Debug, PartialEq)]
pub struct Line<'a> {
    /// When it was made.
    pub time: SystemTime,
    /// The writer's SAE ID. Version 0.2 left it out.
    pub site: Option<Cow<'a, str>>,
    /// What it tells.
    pub event: Event<'a>,
    /// Its place in its run. Version 0.2 had no chain.
    pub link: Option<Link>,
}

/// What a line tells.
#[derive(Debug, PartialEq)]
pub enum Event<'a> {
    /// A key was used or dropped.
    Key(KeyLine<'a>),
    /// A run begins.
    Start(Process),
    /// A run goes on in this file. The mark is outside the chain, and has the `seq` of the next line.
    Continued(Process),
    /// A run ends cleanly.
    Stop,
    /// So many lines were lost.
    Gap(u64),
    /// Something that a later release has added.
    Other,
}

/// A key's use in one handshake, or its end without any.
#[derive(Debug, PartialEq)]
pub struct KeyLine<'a> {
    /// The SAE at the other end.
    pub peer: Cow<'a, str>,
    /// The key's ID.
    pub id: Cow<'a, str>,
    /// How it came.
    pub origin: Origin,
    /// What became of it.
    pub fate: Fate,
    /// Whether the line says that this end was the handshake's server.
    pub is_server: bool,
    /// If it is expanded: which use this is, and the milliseconds since the first.
    pub expanded: Option<(u32, u32)>,
    /// The most that this end's settings allowed for each of those two, if the line says.
    pub limits: Option<(u32, u32)>,
}

/// A line's place in its run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// The run.
    pub run: u64,
    /// Which line of the run it is, from 1.
    pub seq: u64,
    /// The hash of the line before.
    pub prev: Option<Hash>,
    /// The hash that it states for itself.
    pub hash: Hash,
    /// Whether that is its hash.
    pub is_intact: bool,
}

/// Why some bytes are not a line.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Flaw {
    /// They are only the beginning of one.
    #[error("the line is torn")]
    Torn,
    /// They are something else.
    #[error("{0}")]
    Malformed(String),
}

/// Text that is copied only if it has escapes. Serde would always copy an `Option<Cow>`.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Fields<'a> {
    version: u8,
    time: Text<'a>,
    result: Text<'a>,
    site: Option<Text<'a>>,
    peer: Option<Text<'a>>,
    key_id: Option<Text<'a>>,
    origin: Option<Text<'a>>,
    role: Option<Text<'a>>,
    key_use: Option<u32>,
    key_age_ms: Option<u32>,
    max_uses: Option<u32>,
    max_age_ms: Option<u32>,
    lost_lines: Option<u64>,
    pid: Option<u32>,
    pid_namespace: Option<u64>,
    machine: Option<String>,
    socket: Option<String>,
    run: Option<Text<'a>>,
    seq: Option<u64>,
    prev: Option<Text<'a>>,
    hash: Option<Text<'a>>,
}

impl<'a> Line<'a> {
    /// Parses a line without its line ending.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Flaw> {
        let parsed = match str::from_utf8(bytes) {
            // This way, serde does not check each string again.
            Ok(text) => serde_json::from_str(text),
            Err(_) => serde_json::from_slice(bytes),
        };
        let mut fields: Fields<'a> = parsed.map_err(|error| match error.is_eof() {
            true if bytes.starts_with(b"{") => Flaw::Torn,
            _ => Flaw::Malformed(error.to_string().replace(" line 1 column", " column")),
        })?;
        if fields.version != VERSION {
            let version = fields.version;
            let flaw = format!("it has version {version}; use the qkdkem that wrote it");
            return Err(Flaw::Malformed(flaw));
        }
        Ok(Self {
            time: humantime::parse_rfc3339(&fields.time.0).map_err(|_| wrong("time"))?,
            site: fields.site.take().map(|it| it.0),
            link: fields.link(bytes)?,
            event: fields.event()?,
        })
    }
}

impl<'a> Fields<'a> {
    fn link(&self, line: &[u8]) -> Result<Option<Link>, Flaw> {
        if self.run.is_none() && self.seq.is_none() && self.hash.is_none() {
            return Ok(None);
        }
        let hex = |text: &Option<Text<'_>>, name| {
            let number = text.as_ref().map(|it| Hash::from_str_radix(&it.0, 16));
            number.and_then(Result::ok).ok_or_else(|| wrong(name))
        };
        let hash = hex(&self.hash, "hash")?;
        let prev = self.prev.as_ref().map(|_| hex(&self.prev, "prev"));
        Ok(Some(Link {
            run: u64::try_from(hex(&self.run, "run")?).map_err(|_| wrong("run"))?,
            seq: self.seq.filter(|it| *it > 0).ok_or_else(|| wrong("seq"))?,
            prev: prev.transpose()?,
            hash,
            is_intact: chain::hash_of_line(line) == Some(hash),
        }))
    }

    fn event(self) -> Result<Event<'a>, Flaw> {
        let fate = match &*self.result.0 {
            "used" | "expanded" => Fate::Used,
            "expired" => Fate::Expired,
            "lost" => Fate::Lost,
            "start" => return self.process().map(Event::Start),
            "continued" => return self.process().map(Event::Continued),
            "stop" => return Ok(Event::Stop),
            "gap" => {
                return self
                    .lost_lines
                    .map(Event::Gap)
                    .ok_or_else(|| wrong("lost_lines"));
            }
            _ => return Ok(Event::Other),
        };
        let expanded = match (self.key_use, self.key_age_ms) {
            (Some(number @ 1..), Some(age)) => Some((number, age)),
            (None, None) if self.result.0 != "expanded" => None,
            (Some(1..), None) => return Err(wrong("key_age_ms")),
            _ => return Err(wrong("key_use")),
        };
        Ok(Event::Key(KeyLine {
            peer: self.peer.ok_or_else(|| wrong("peer"))?.0,
            id: self.key_id.ok_or_else(|| wrong("key_id"))?.0,
            origin: match self.origin.as_ref().map(|it| &*it.0) {
                Some("drawn") => Origin::Drawn,
                Some("collected") => Origin::Collected,
                _ => return Err(wrong("origin")),
            },
            fate,
            is_server: self.role.is_some_and(|it| it.0 == "server"),
            expanded,
            limits: self.max_uses.zip(self.max_age_ms),
        }))
    }

    fn process(self) -> Result<Process, Flaw> {
        Ok(Process {
            pid: self.pid.ok_or_else(|| wrong("pid"))?,
            pid_namespace: self.pid_namespace,
            machine: self.machine,
            socket: self.socket,
        })
    }
}

fn wrong(field: &str) -> Flaw {
    Flaw::Malformed(format!("`{field}` is missing or wrong"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::Chain;

    #[test]
    fn no_cut_and_no_changed_bit_leaves_a_line_intact() {
        let object = r#"{"version":1,"time":"2026-01-05T09:30:00.123456Z","peer":"bö\"b","key_id":"k","origin":"drawn","group":null,"result":"lost"}"#;
        let mut chain = Chain::new(7);
        let [first, second] = [(); 2].map(|()| chain.add(object.into()));
        let link = |line: &[u8]| Line::parse(line).ok()?.link.filter(|it| it.is_intact);
        let [first, line] = [&first, &second].map(|it| it.trim_end().as_bytes());
        assert_eq!(link(line).unwrap().prev, Some(link(first).unwrap().hash));
        for at in 1..line.len() {
            assert_eq!(Line::parse(&line[..at]), Err(Flaw::Torn), "{at}");
            for bit in 0..8 {
                let mut changed = line.to_vec();
                changed[at] ^= 1 << bit;
                // The hash's own digits mean the same in upper case.
                let is_same = at > line.len() - 35 && changed.eq_ignore_ascii_case(line);
                assert!(is_same || link(&changed).is_none(), "{at} {bit}");
            }
        }
    }
}
