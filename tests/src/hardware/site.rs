//! A site under test, and the settings that the tests give it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use qkdkem_supply::settings::{Api, KmeSettings};
use qkdkem_supply::{Origin, Settings};
use toml::{Table, Value, toml};

pub(super) struct Site {
    pub(super) sae_id: String,
    pub(super) peer: String,
    pub(super) kme: KmeSettings,
    timeout: Duration,
    stem: PathBuf,
}

impl Site {
    /// Reads two settings files, and makes each site the other's only peer. Their files go into `dir`.
    pub(super) fn pair(a: &Path, b: &Path, dir: &Path) -> Result<[Self; 2], String> {
        let load = |path| Settings::load(path).map_err(|error| error.to_string());
        let (a, b) = (load(a)?, load(b)?);
        let site = |own: &Settings, other: &Settings, name| {
            Ok::<_, String>(Self {
                sae_id: own.sae_id.clone(),
                peer: other.sae_id.clone(),
                kme: own
                    .kme_for(Origin::Drawn)
                    .map_err(|error| error.to_string())?
                    .clone(),
                timeout: own.timeout,
                stem: dir.join(name),
            })
        };
        Ok([site(&a, &b, "a")?, site(&b, &a, "b")?])
    }

    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout.max(Duration::from_secs(10))
    }

    pub(super) fn file(&self, extension: &str) -> PathBuf {
        self.stem.with_extension(extension)
    }

    /// Writes settings with the user's `[kme]` and nothing else of theirs. Without an agent or a
    /// pool, a handshake draws exactly one key.
    pub(super) fn write_settings(&self, flow: &str) -> PathBuf {
        let (sae_id, peer) = (self.sae_id.as_str(), self.peer.as_str());
        let audit = self.file("jsonl").display().to_string();
        let mut settings = toml! {
            sae_id = sae_id
            flow = flow
            peer = [{ sae_id = peer }]
            pool = { max_keys = 0 }
            budget = { keys_per_second = 1, burst = 1 }
            log = { audit = audit }
        };
        settings.insert("kme".into(), self.kme_table().into());
        let path = self.file("toml");
        fs::write(&path, settings.to_string()).unwrap();
        path
    }

    fn kme_table(&self) -> Table {
        let kme = &self.kme;
        let path =
            |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string().into());
        let pins: Vec<_> = kme.pins.iter().map(ToString::to_string).collect();
        let (api, qos) = match &kme.api {
            Api::V014(_) => ("014", None),
            Api::V004(_, qos) => {
                let fields = [
                    ("max_bps", qos.max_bps),
                    ("min_bps", qos.min_bps),
                    ("jitter", qos.jitter),
                    ("priority", qos.priority),
                    ("timeout_ms", qos.timeout_ms),
                    ("ttl_s", qos.ttl_s),
                ];
                (
                    "004",
                    Some(Table::from_iter(
                        fields.map(|(name, value)| (name.into(), value.into())),
                    )),
                )
            }
        };
        let entries: [(&str, Option<Value>); _] = [
            ("api", Some(api.into())),
            ("url", Some(kme.api.addresses().into())),
            (
                "timeout",
                Some(format!("{}ms", self.timeout.as_millis()).into()),
            ),
            ("ca", path(&kme.ca)),
            ("cert", path(&kme.cert)),
            ("key", path(&kme.key)),
            ("password_file", path(&kme.password_file)),
            ("token_file", path(&kme.token_file)),
            ("name", kme.name.clone().map(Value::from)),
            ("pin", (!pins.is_empty()).then(|| pins.into())),
            (
                "danger_allow_repeated_keys",
                Some(kme.danger_allow_repeated_keys.into()),
            ),
            ("qos", qos.map(Value::from)),
        ];
        entries
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?)))
            .collect()
    }
}
