//! The checks that turn a settings file into [`Settings`].

mod kmes;
mod peers;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use qkdkem_hybrid::expansion::Limits;
use qkdkem_hybrid::trailer::MAX_ID_LEN;
use toml::Spanned;

use super::shape::{Agent, Budget, Expansion, List, Log, Pool, Text, Top};
use super::{
    AgentSettings, DEFAULT_KME, KmeSettings, Level, LogSettings, PoolSettings, Rate, Settings,
    hints, section, toml_reader,
};
use crate::Error;

const MAX_LIST: usize = 16;
const MAX_SOCKET_PATH: usize = 107;
const RATES: RangeInclusive<f64> = 0.001..=1e6;
const BURSTS: RangeInclusive<u32> = 1..=1_000_000;
const MILLISECOND: Duration = Duration::from_millis(1);
const DAY: Duration = Duration::from_secs(24 * 3600);

pub(super) fn parse(text: &str, path: &Path) -> Result<Settings, Error> {
    // Daemons change directory after reading their settings.
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let file = File { text, path: &path };
    let top = toml_reader::read(text).map_err(|it| file.error(&it, hints::explain(&it, text)))?;
    file.settings(top)
}

/// The file being checked, for error messages and relative paths.
struct File<'a> {
    text: &'a str,
    path: &'a Path,
}

impl File<'_> {
    fn settings(&self, top: Top) -> Result<Settings, Error> {
        let mut settings = Settings::defaults();
        settings.path = Some(self.path.to_owned());
        settings.sae_id = optional(&top.sae_id, |id| self.sae_id(id))?.unwrap_or_default();
        settings.agent = optional(&top.agent, |agent| self.agent(agent))?;
        if let Some(table) = &top.admission {
            settings.admission_key = optional(&table.key, |key| self.file(key))?;
            settings.requires_admission = table.required == Some(true);
            settings.admits_paper_groups = table.danger_allow_paper_groups == Some(true);
        }
        settings.log = optional(&top.log, |log| self.log(log))?.unwrap_or_default();
        self.kmes(&top, &mut settings)?;
        self.peers(&top, &mut settings)?;
        self.flows(&top, &mut settings)?;
        if let Some(budget) = &top.budget {
            self.budget(budget, &mut settings)?;
        }
        if let Some(pool) = &top.pool {
            self.pool(pool, &mut settings.pool)?;
        }
        let is_brief = |kme: &&KmeSettings| kme.max_key_age < Duration::from_secs(1);
        if let (1.., Some(kme)) = (settings.pool.min_keys, settings.kmes.iter().find(is_brief)) {
            let (path, section) = (self.path.display(), section(&kme.label));
            let detail = format!(
                "{path}: pool.min_keys would be replaced without a pause, and leave handshakes no keys; \
                 remove it, or set {section}.max_key_age to at least 1s"
            );
            return Err(Error::settings(detail));
        }
        settings.expansion = optional(&top.expansion, |table| self.expansion(table))?;

        let only_names_an_agent = settings.agent.is_some() && settings.kmes.is_empty();
        let missing = match () {
            () if only_names_an_agent => return Ok(settings),
            () if settings.sae_id.is_empty() => {
                "`sae_id`; add this host's name at its KME, at the top"
            }
            () if settings.kmes.is_empty() => "`url` under [kme]; add the KME's address",
            () if top.kme.is_some() && settings.kme(DEFAULT_KME).is_none() => {
                "`url` under [kme], and other KMEs inherit nothing from it; add one, or remove the section"
            }
            // Such a site may still be waiting for its first card.
            () if settings.peers.is_empty() && !settings.requires_admission => {
                "[[peer]]; add one with the other end's `sae_id`"
            }
            () => return Ok(settings),
        };
        Err(Error::settings(format!(
            "{}: there is no {missing}",
            self.path.display()
        )))
    }

    fn pool(&self, table: &Pool, pool: &mut PoolSettings) -> Result<(), Error> {
        let max_keys = optional(&table.max_keys, |count| self.within(count, 0..=65_536))?;
        pool.max_keys = max_keys.unwrap_or(pool.max_keys);
        let min_keys = optional(&table.min_keys, |count| {
            self.within(count, 0..=pool.max_keys)
        })?;
        pool.min_keys = min_keys.unwrap_or(pool.min_keys);
        pool.max_held_age = optional(&table.max_held_age, |text| {
            self.duration(text, MILLISECOND..=DAY)
        })?;
        pool.lookahead = table.lookahead.unwrap_or(pool.lookahead);
        Ok(())
    }

    fn expansion(&self, table: &Expansion) -> Result<Limits, Error> {
        let second = Duration::from_secs(1);
        let max_age = self.duration(&table.max_age, second..=DAY)?;
        let renew_after = optional(&table.renew_after, |text| {
            self.duration(text, MILLISECOND..=max_age)
        })?;
        let max_handshakes = optional(&table.max_handshakes, |count| {
            self.within(count, 1..=1_000_000_000)
        })?;
        Ok(Limits {
            max_age,
            renew_after: renew_after.unwrap_or(second),
            max_handshakes: max_handshakes.unwrap_or(1_000_000),
        })
    }

    fn budget(&self, table: &Budget, settings: &mut Settings) -> Result<(), Error> {
        let keys = self.rate(&table.keys_per_second, &table.burst)?;
        let per_second = optional(&table.unknown_ids_per_second, |it| self.within(it, RATES))?;
        let burst = optional(&table.unknown_ids_burst, |it| self.within(it, BURSTS))?;
        settings.key_budget = Some(keys);
        settings.lookup_budget = Rate {
            per_second: per_second.unwrap_or(keys.per_second),
            burst: burst.unwrap_or(keys.burst),
        };
        Ok(())
    }

    fn rate(&self, per_second: &Spanned<f64>, burst: &Option<Spanned<u32>>) -> Result<Rate, Error> {
        let per_second = self.within(per_second, RATES)?;
        let five_seconds = (5.0 * per_second).ceil() as u32;
        Ok(Rate {
            per_second,
            burst: optional(burst, |it| self.within(it, BURSTS))?.unwrap_or(five_seconds),
        })
    }

    fn agent(&self, table: &Agent) -> Result<AgentSettings, Error> {
        let socket = self.file(&table.socket)?;
        if socket.as_os_str().len() > MAX_SOCKET_PATH {
            let mistake = format!(
                "{} is longer than a socket's limit of {MAX_SOCKET_PATH} bytes; choose a shorter path",
                socket.display()
            );
            return Err(self.error(&table.socket, mistake));
        }
        let metrics = optional(&table.metrics, |text| {
            let address = text.get_ref().trim().trim_start_matches("http://");
            let address = address.trim_end_matches("/metrics").trim_end_matches('/');
            let address = address.replace("localhost:", "127.0.0.1:").parse();
            let mistake = "this is not an IP address and port; write it like \"127.0.0.1:9464\"";
            address.map_err(|_| self.error(text, mistake))
        })?;
        let users = table.users.iter().flat_map(|users| &users.0);
        let users = users.map(|user| user.trim().to_owned());
        let user = table.user.as_ref().map(|user| user.trim().to_owned());
        Ok(AgentSettings {
            socket,
            users: users.collect(),
            user,
            metrics,
        })
    }

    fn log(&self, table: &Log) -> Result<LogSettings, Error> {
        let levels = [
            ("off", Level::Off),
            ("warn", Level::Warn),
            ("info", Level::Info),
        ];
        let level = optional(&table.level, |it| self.choice(it.get_ref(), it, &levels))?;
        Ok(LogSettings {
            file: optional(&table.file, |text| self.file(text))?,
            level: level.unwrap_or_default(),
            audit: optional(&table.audit, |text| self.file(text))?,
        })
    }

    fn sae_id(&self, text: &Text) -> Result<String, Error> {
        let id = text.get_ref().trim();
        if id.is_empty() || id.len() > MAX_ID_LEN || id.contains(char::is_control) {
            let rule = format!("an SAE ID has 1 to {MAX_ID_LEN} bytes and no control characters");
            return Err(self.error(text, format!("{rule}; copy it from the KME's settings")));
        }
        Ok(id.to_owned())
    }

    fn file(&self, text: &Text) -> Result<PathBuf, Error> {
        let mistake = match text.get_ref().trim() {
            "" => "the path is empty; name a file, or remove the line",
            path if path.starts_with("~/") || path.starts_with('$') => {
                "~ and $ are not expanded; write the whole path"
            }
            path if path.starts_with("-----") => {
                "this is a file's content; save it, and write the file's path here"
            }
            path => return Ok(self.path.with_file_name(path)),
        };
        Err(self.error(text, mistake))
    }

    fn duration(&self, text: &Text, range: RangeInclusive<Duration>) -> Result<Duration, Error> {
        let [least, most] =
            [range.start(), range.end()].map(|limit| humantime::format_duration(*limit));
        let (written, fix) = (
            text.get_ref(),
            "write it with a unit, like \"500ms\" or \"2s\"",
        );
        let mistake = format!("{written:?} is not a time from {least} to {most}; {fix}");
        let duration = humantime::parse_duration(written.trim()).ok();
        let duration = duration.filter(|duration| range.contains(duration));
        duration.ok_or_else(|| self.error(text, mistake))
    }

    fn within<T: Copy + Display + PartialOrd>(
        &self,
        number: &Spanned<T>,
        range: RangeInclusive<T>,
    ) -> Result<T, Error> {
        let (value, least, most) = (*number.get_ref(), range.start(), range.end());
        let mistake = || format!("{value} is out of range; choose from {least} to {most}");
        match range.contains(&value) {
            true => Ok(value),
            false => Err(self.error(number, mistake())),
        }
    }

    fn choice<T: Copy, U>(
        &self,
        text: &str,
        at: &Spanned<U>,
        choices: &[(&str, T)],
    ) -> Result<T, Error> {
        let is_meant = |(name, _): &&(&str, T)| name.eq_ignore_ascii_case(text.trim());
        choices.iter().find(is_meant).map(|it| it.1).ok_or_else(|| {
            let names = Vec::from_iter(choices.iter().map(|(name, _)| format!("{name:?}")));
            let names = names.join(" or ");
            self.error(at, format!("{text:?} is not a choice here; write {names}"))
        })
    }

    fn list<T: FromStr<Err: Display>>(&self, list: &List) -> Result<Vec<T>, Error> {
        let items = &list.get_ref().0;
        if items.is_empty() || items.len() > MAX_LIST {
            let len = items.len();
            let mistake = format!("this list has {len} entries; give it 1 to {MAX_LIST}");
            return Err(self.error(list, mistake));
        }
        let parse = |item: &String| item.trim().parse().map_err(|error| self.error(list, error));
        items.iter().map(parse).collect()
    }

    /// A mistake in the line that has the value `at`.
    fn error<T>(&self, at: &Spanned<T>, mistake: impl Display) -> Error {
        let before = self.text.bytes().take(at.span().start);
        let line = 1 + before.filter(|byte| *byte == b'\n').count();
        Error::settings(format!("{}:{line}: {mistake}", self.path.display()))
    }
}

fn optional<T, U>(
    value: &Option<T>,
    check: impl FnOnce(&T) -> Result<U, Error>,
) -> Result<Option<U>, Error> {
    value.as_ref().map(check).transpose()
}
