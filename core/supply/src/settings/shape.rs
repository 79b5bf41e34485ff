//! The settings file as TOML: its tables and keys, with the place of each value.

use etsi_client::v004::Qos;
use toml::Spanned;

use super::toml_reader::{Named, OneOrMany, tables};

pub(super) type Text = Spanned<String>;
pub(super) type List = Spanned<OneOrMany<String>>;

tables! {
    Top {
        sae_id: Option<Text>,
        flow: Option<Text>,
        accept_flows: Option<List>,
        kme: Option<Kme>,
        kmes: Option<Named<Kme>>,
        peer: Option<OneOrMany<Peer>>,
        budget: Option<Budget>,
        pool: Option<Pool>,
        expansion: Option<Expansion>,
        agent: Option<Agent>,
        admission: Option<Admission>,
        log: Option<Log>,
    }

    Kme {
        api: Option<Text>,
        url: Option<List>,
        ca: Option<Text>,
        crl: Option<Text>,
        name: Option<Text>,
        pin: Option<List>,
        cert: Option<Text>,
        key: Option<Text>,
        password_file: Option<Text>,
        pkcs11_module: Option<Text>,
        token_file: Option<Text>,
        classical_tls: Option<bool>,
        timeout: Option<Text>,
        max_key_age: Option<Text>,
        streams: Option<Text>,
        sae_id: Option<Text>,
        danger_allow_repeated_keys: Option<bool>,
        danger_allow_plaintext: Option<bool>,
        qos: Option<QosTable>,
    }

    QosTable {
        max_bps: Option<u32>,
        min_bps: Option<u32>,
        jitter: Option<u32>,
        priority: Option<u32>,
        timeout_ms: Option<u32>,
        ttl_s: Option<u32>,
    }

    Peer {
        sae_id: Text,
        kme: Option<Text>,
        kme_sae_id: Option<Text>,
        admission: Option<List>,
        keys_per_second: Option<Spanned<f64>>,
        burst: Option<Spanned<u32>>,
        expansion: Option<Spanned<bool>>,
    }

    Budget {
        keys_per_second: Spanned<f64>,
        burst: Option<Spanned<u32>>,
        unknown_ids_per_second: Option<Spanned<f64>>,
        unknown_ids_burst: Option<Spanned<u32>>,
    }

    Pool {
        max_keys: Option<Spanned<usize>>,
        min_keys: Option<Spanned<usize>>,
        max_held_age: Option<Text>,
        lookahead: Option<bool>,
    }

    Expansion {
        max_age: Text,
        renew_after: Option<Text>,
        max_handshakes: Option<Spanned<u32>>,
    }

    Agent {
        socket: Text,
        users: Option<OneOrMany<String>>,
        user: Option<String>,
        metrics: Option<Text>,
    }

    Admission {
        key: Option<Text>,
        required: Option<bool>,
        danger_allow_paper_groups: Option<bool>,
    }

    Log {
        file: Option<Text>,
        level: Option<Text>,
        audit: Option<Text>,
    }
}

impl QosTable {
    pub(super) fn complete(&self) -> Qos {
        let default = Qos::default();
        Qos {
            max_bps: self.max_bps.unwrap_or(default.max_bps),
            min_bps: self.min_bps.unwrap_or(default.min_bps),
            jitter: self.jitter.unwrap_or(default.jitter),
            priority: self.priority.unwrap_or(default.priority),
            timeout_ms: self.timeout_ms.unwrap_or(default.timeout_ms),
            ttl_s: self.ttl_s.unwrap_or(default.ttl_s),
            ..default
        }
    }
}
