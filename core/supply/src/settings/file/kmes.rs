//! The sections `[kme]` and `[kmes.NAME]`.

use std::time::Duration;

use super::{DAY, File, MILLISECOND, optional};
use crate::Error;
use crate::settings::shape::{Kme, List, QosTable, Text, Top};
use crate::settings::{Api, DEFAULT_KME, KmeSettings, Settings, TokenKey, TokenUri, section};

const MAX_KMES: usize = 256;
const MAX_NAME_LEN: usize = 64;
/// A client opens its spare stream after a quarter of a second, and both ends must then join and read it.
const MIN_KEPT_TIMEOUT: Duration = Duration::from_secs(1);

impl File<'_> {
    pub(super) fn kmes(&self, top: &Top, settings: &mut Settings) -> Result<(), Error> {
        let mut timeouts = Vec::new();
        if let Some(table) = &top.kme {
            if let Some(id) = &table.sae_id {
                let mistake = "unknown key `sae_id`; it belongs at the top of the file, before any \
                               [section], or under [kmes.NAME]";
                return Err(self.error(id, mistake));
            }
            // Without `url`, the section still says how long a provider waits for its agent.
            let [timeout, _] = self.times(table)?;
            timeouts.extend(timeout);
            let kme = optional(&table.url, |url| {
                self.kme(DEFAULT_KME, url, table, settings)
            })?;
            settings.kmes.extend(kme);
        }
        for (name, table) in top.kmes.iter().flat_map(|it| &it.0) {
            let kme = self.named_kme(name, table, settings)?;
            settings.kmes.push(kme);
        }
        settings
            .kmes
            .sort_by_key(|kme| (kme.label != DEFAULT_KME, kme.label.clone()));
        timeouts.extend(settings.kmes.iter().map(|kme| kme.timeout));
        settings.timeout = timeouts.into_iter().max().unwrap_or(settings.timeout);
        Ok(())
    }

    fn named_kme(
        &self,
        name: &Text,
        table: &Kme,
        settings: &Settings,
    ) -> Result<KmeSettings, Error> {
        let label = name.get_ref();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        let mistake = if label == DEFAULT_KME {
            format!("{label:?} is the name of [kme]; use that section, or choose another name")
        } else if !(1..=MAX_NAME_LEN).contains(&label.len()) || !label.chars().all(is_plain) {
            format!(
                "{label:?} cannot name a KME; use 1 to {MAX_NAME_LEN} of A-Z, a-z, 0-9, - and _"
            )
        } else if settings.kmes.len() == MAX_KMES {
            format!(
                "there are more KMEs than the limit of {MAX_KMES}; spread them over several hosts"
            )
        } else if let Some(url) = &table.url {
            return self.kme(label, url, table, settings);
        } else {
            format!("[kmes.{label}] has no `url`; add the KME's address")
        };
        Err(self.error(name, mistake))
    }

    fn kme(
        &self,
        label: &str,
        url: &List,
        table: &Kme,
        settings: &Settings,
    ) -> Result<KmeSettings, Error> {
        let defaults = KmeSettings::new(self.api(label, url, table)?);
        let [timeout, max_key_age] = self.times(table)?;
        let sae_id = optional(&table.sae_id, |id| self.sae_id(id))?;
        let keeps_streams = optional(&table.streams, |text| self.streams(text, &defaults.api))?;
        let least_timeout = match keeps_streams {
            Some(true) => MIN_KEPT_TIMEOUT,
            _ => Duration::ZERO,
        };
        let file = |text| optional(text, |text| self.file(text));
        let pkcs11 = self.token_key(table, settings)?;
        let key_file = table.key.as_ref().filter(|_| pkcs11.is_none());
        let kme = KmeSettings {
            label: label.to_owned(),
            sae_id: sae_id.unwrap_or_else(|| settings.sae_id.clone()),
            keeps_streams: keeps_streams.unwrap_or_default(),
            timeout: timeout.unwrap_or(defaults.timeout).max(least_timeout),
            max_key_age: max_key_age.unwrap_or(defaults.max_key_age),
            max_held_age: max_key_age.unwrap_or(defaults.max_held_age),
            ca: file(&table.ca)?,
            crl: file(&table.crl)?,
            name: table.name.as_ref().map(|it| it.get_ref().trim().into()),
            pins: optional(&table.pin, |pins| self.list(pins))?.unwrap_or_default(),
            cert: file(&table.cert)?,
            key: key_file.map(|text| self.file(text)).transpose()?,
            pkcs11,
            password_file: file(&table.password_file)?,
            token_file: file(&table.token_file)?,
            classical_tls: table.classical_tls == Some(true),
            danger_allow_repeated_keys: table.danger_allow_repeated_keys == Some(true),
            ..defaults
        };
        if let (Some(crl), None) = (&table.crl, &table.ca) {
            let mistake = "a CRL is checked against its CA; set `ca` as well, or remove `crl`";
            return Err(self.error(crl, mistake));
        }
        if let Some(danger) = kme
            .plaintext_danger()
            .filter(|_| table.danger_allow_plaintext != Some(true))
        {
            let fix = format!(
                "use tls://, or add danger_allow_plaintext = true under [{}]",
                kme.section()
            );
            return Err(self.error(url, format!("{danger}; {fix}")));
        }
        // With an agent, the providers' copy of the file may leave the credentials out.
        if kme.api.uses_tls() && settings.agent.is_none() {
            kme.check_complete()
                .map_err(|missing| self.error(url, missing))?;
        }
        Ok(kme)
    }

    fn token_key(&self, table: &Kme, settings: &Settings) -> Result<Option<TokenKey>, Error> {
        let key = table
            .key
            .as_ref()
            .filter(|it| TokenUri::is_meant(it.get_ref()));
        let (at, mistake) = match (key, &table.pkcs11_module, &settings.agent) {
            (None, None, _) => return Ok(None),
            (Some(key), Some(module), Some(agent)) => {
                let uri = key.get_ref().parse();
                return Ok(Some(TokenKey {
                    uri: uri.map_err(|mistake| self.error(key, mistake))?,
                    module: self.file(module)?,
                    socket: agent.socket.clone(),
                }));
            }
            (None, Some(module), _) => (
                module,
                "a module needs a key in a token; set `key` to its pkcs11: URI, or remove this line",
            ),
            (Some(key), None, _) => (
                key,
                "a key in a token needs the token's library; set `pkcs11_module` to its path",
            ),
            (Some(key), _, None) => (
                key,
                "a key in a PKCS#11 token needs an agent; add [agent], as `qkdkem init --agent` does, and run `qkdkem agent`",
            ),
        };
        Err(self.error(at, mistake))
    }

    fn api(&self, label: &str, url: &List, table: &Kme) -> Result<Api, Error> {
        let choices = [("014", false), ("004", true)];
        let is_004 = optional(&table.api, |it| self.choice(it.get_ref(), it, &choices))?;
        let looks_004 = |url: &String| {
            ["tls://", "tcp://"]
                .iter()
                .any(|scheme| url.trim().starts_with(scheme))
        };
        match is_004 {
            Some(true) => {
                let qos = table.qos.as_ref().map(QosTable::complete);
                Ok(Api::V004(self.list(url)?, qos.unwrap_or_default()))
            }
            _ if url.get_ref().0.iter().any(looks_004) => {
                let section = section(label);
                let mistake =
                    format!("this is an ETSI 004 address; add api = \"004\" under [{section}]");
                Err(self.error(url, mistake))
            }
            _ => Ok(Api::V014(self.list(url)?)),
        }
    }

    /// Whether streams are kept.
    fn streams(&self, text: &Text, api: &Api) -> Result<bool, Error> {
        let choices = [("per-handshake", false), ("kept", true)];
        match api {
            Api::V004(..) => self.choice(text.get_ref(), text, &choices),
            Api::V014(_) => Err(self.error(
                text,
                "only ETSI 004 has streams; add api = \"004\", or remove this line",
            )),
        }
    }

    /// The section's `timeout` and `max_key_age`.
    fn times(&self, table: &Kme) -> Result<[Option<Duration>; 2], Error> {
        let time = |text, most| optional(text, |text| self.duration(text, MILLISECOND..=most));
        Ok([
            time(&table.timeout, DAY / 24)?,
            time(&table.max_key_age, DAY)?,
        ])
    }
}
