//! Settings from the environment variables of the reference provider.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use etsi_client::v004::Qos;
use qkdkem_hybrid::Group;

use super::flows::no_server_flow_in_004;
use super::site::Roles;
use super::{Api, DEFAULT_KME, Flow, KmeSettings, PeerSettings, Settings};
use crate::Error;

const PLAINTEXT: &str = "QKDKEM_DANGER_ALLOW_PLAINTEXT";

/// Reads an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// `None` if no variable names a KME.
pub(super) fn settings(environment: Environment<'_>) -> Option<Result<Settings, Error>> {
    let variables = Variables(environment);
    let any = |names: [&str; 2]| names.iter().any(|name| variables.get(name).is_some());
    let settings = if any(["QKD_MASTER_KME_HOSTNAME", "QKD_SLAVE_KME_HOSTNAME"]) {
        variables.etsi_014()
    } else if any(["QKD_SOURCE_URI", "QKD_DEST_URI"]) {
        variables.etsi_004()
    } else {
        return None;
    };
    Some(settings.and_then(|settings| {
        Ok(Settings {
            code_points: variables.code_points()?,
            ..settings
        })
    }))
}

struct Variables<'a>(Environment<'a>);

impl Variables<'_> {
    fn etsi_014(&self) -> Result<Settings, Error> {
        let roles = Roles {
            master: self.role("MASTER"),
            slave: self.role("SLAVE"),
        };
        let mut settings = self.between("QKD_MASTER_SAE", "QKD_SLAVE_SAE")?;
        settings.flow = self.flow()?.unwrap_or(Flow::Server);
        let usable = [&roles.master, &roles.slave]
            .into_iter()
            .find(|it| it.is_ok());
        settings.kmes.push(usable.unwrap_or(&roles.master).clone()?);
        settings.reference = Some(roles);
        Ok(settings)
    }

    fn role(&self, role: &str) -> Result<KmeSettings, Error> {
        let address = self.required(&format!("QKD_{role}_KME_HOSTNAME"))?;
        let path = |name| self.required(&format!("QKD_{role}_{name}_PATH")).map(Some);
        Ok(KmeSettings {
            sae_id: self.required("QKD_MASTER_SAE")?,
            cert: path("CERT")?,
            key: path("KEY")?,
            ca: path("CA_CERT")?,
            ..KmeSettings::new(Api::V014(vec![address]))
        })
    }

    fn etsi_004(&self) -> Result<Settings, Error> {
        if self.flow()? == Some(Flow::Server) {
            return Err(invalid("QKD_KEY_ID_CH", no_server_flow_in_004("kme")));
        }
        let mut settings = self.between("QKD_SOURCE_URI", "QKD_DEST_URI")?;
        (settings.flow, settings.accept_flows) = (Flow::Client, vec![Flow::Client]);

        let default = Qos::default();
        let qos = |name, default| {
            let value = self.optional(&format!("QKD_QOS_{name}"));
            value.map(|it| it.unwrap_or(default))
        };
        let qos = Qos {
            max_bps: qos("MAX_BPS", default.max_bps)?,
            min_bps: qos("MIN_BPS", default.min_bps)?,
            jitter: qos("JITTER", default.jitter)?,
            priority: qos("PRIORITY", default.priority)?,
            timeout_ms: qos("TIMEOUT", default.timeout_ms)?,
            ttl_s: qos("TTL", default.ttl_s)?,
            ..default
        };
        // With only some of the three, the reference falls back to plain TCP. We ask for the rest.
        let names = ["CLIENT_CERT_PEM", "CLIENT_CERT_KEY", "SERVER_CERT_PEM"];
        let tls = names.iter().any(|name| self.get(name).is_some());
        let [cert, key, ca] =
            names.map(|name| tls.then(|| self.required::<PathBuf>(name)).transpose());

        let destination = &settings.peers[0].sae_id;
        let host = destination
            .split_once("://")
            .map_or(&destination[..], |(_, host)| host);
        let address = format!("{}://{host}", if tls { "tls" } else { "tcp" });
        let address = address
            .parse()
            .map_err(|error| invalid("QKD_DEST_URI", error))?;
        let kme = KmeSettings::new(Api::V004(vec![address], qos));
        let is_allowed = self.switch(PLAINTEXT, "to let keys travel in clear")? == Some(true);
        if let Some(danger) = kme.plaintext_danger().filter(|_| !is_allowed) {
            let fix = format!("set {} for TLS, or {PLAINTEXT}=ON", names.join(", "));
            return Err(invalid("QKD_DEST_URI", format!("{danger}; {fix}")));
        }
        settings.kmes.push(KmeSettings {
            sae_id: settings.sae_id.clone(),
            cert: cert?,
            key: key?,
            ca: ca?,
            ..kme
        });
        Ok(settings)
    }

    fn between(&self, own: &str, peer: &str) -> Result<Settings, Error> {
        let mut settings = Settings::defaults();
        settings.sae_id = self.required(own)?;
        settings.peers.push(PeerSettings {
            sae_id: self.required(peer)?,
            kme: DEFAULT_KME.into(),
            kme_sae_id: self.required(peer)?,
            admission: Vec::new(),
            key_budget: None,
            is_exempt: false,
        });
        Ok(settings)
    }

    fn flow(&self) -> Result<Option<Flow>, Error> {
        let is_client = self.switch("QKD_KEY_ID_CH", "for the client flow")?;
        Ok(is_client.map(|it| if it { Flow::Client } else { Flow::Server }))
    }

    fn switch(&self, name: &str, purpose: &str) -> Result<Option<bool>, Error> {
        match self.get(name).map(|value| value.to_uppercase()).as_deref() {
            None => Ok(None),
            Some("ON" | "1" | "TRUE" | "YES") => Ok(Some(true)),
            Some("OFF" | "0" | "FALSE" | "NO") => Ok(Some(false)),
            Some(_) => Err(invalid(name, format!("set it to ON {purpose}, or OFF"))),
        }
    }

    fn code_points(&self) -> Result<Vec<(&'static Group, u16)>, Error> {
        let changed = |group: &'static Group| {
            let suffix = group.name.trim_start_matches("qkd_").to_uppercase();
            let names = ["QKDKEM_CODEPOINT_", "OQS_CODEPOINT_QKD_"]
                .map(|prefix| format!("{prefix}{suffix}"));
            let (name, text) = names
                .iter()
                .find_map(|name| Some((name, self.get(name)?)))?;
            let value = code_point(&text).map_err(|mistake| invalid(name, mistake));
            Some(value.map(|value| (group, value)))
        };
        Group::built_in().filter_map(changed).collect()
    }

    fn get(&self, name: &str) -> Option<String> {
        let value = self.0(name)?;
        Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn optional<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Error> {
        self.get(name)
            .map(|value| value.parse().map_err(|error| invalid(name, error)))
            .transpose()
    }

    fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T, Error> {
        self.optional(name)?
            .ok_or_else(|| invalid(name, "not set; set it, or use a settings file"))
    }
}

/// Reads a number as C's `strtoul` does.
fn code_point(text: &str) -> Result<u16, &'static str> {
    let number = match text.to_lowercase().strip_prefix("0x") {
        Some(hex) => u16::from_str_radix(hex, 16),
        None if text.starts_with('0') => u16::from_str_radix(text, 8),
        None => text.parse(),
    };
    match number {
        // OpenSSL would run its own group under our name, without a word.
        Ok(0..=0x0202 | 0x11eb..=0x11ee) => {
            Err("a standard group has that code point; choose another")
        }
        Ok(number) => Ok(number),
        Err(_) => Err("not a code point; write a number up to 0xffff"),
    }
}

fn invalid(name: &str, mistake: impl Display) -> Error {
    Error::settings(format!("environment variable {name}: {mistake}"))
}
