//! Turning the TOML parser's complaints into likely fixes.

/// Where each setting belongs that people put in another section.
const HOMES: &[(&str, &[&str])] = &[
    (
        "at the top of the file, before any [section]",
        &["sae_id", "flow", "accept_flows"],
    ),
    (
        "under [kme] or [kmes.NAME]",
        &[
            "api",
            "streams",
            "url",
            "ca",
            "crl",
            "cert",
            "key",
            "name",
            "pin",
            "timeout",
            "max_key_age",
            "danger_allow_plaintext",
        ],
    ),
    ("under a [[peer]]", &["kme", "kme_sae_id"]),
    ("under [budget]", &["keys_per_second", "burst"]),
    (
        "under [pool]",
        &["min_keys", "max_keys", "max_held_age", "lookahead"],
    ),
    (
        "under [expansion]",
        &["max_age", "renew_after", "max_handshakes"],
    ),
    ("under [agent]", &["socket", "users", "user", "metrics"]),
    ("under [log]", &["audit", "level"]),
];

const TIMES: &[&str] = &[
    "timeout",
    "max_key_age",
    "max_held_age",
    "max_age",
    "renew_after",
];

/// Rewords the parser's `message` about `line`, and adds the likely fix.
pub(super) fn explain(message: &str, line: &str) -> String {
    if ["openssl_conf", "config_diagnostics"]
        .iter()
        .any(|key| line.starts_with(key))
    {
        return "this is an openssl.cnf; name the qkdkem.toml in its `config =` line".into();
    }
    let is_other_kme = match line.trim() {
        "[kme]" => message.contains("duplicate"),
        line if line.starts_with("[kme.") => !line.starts_with("[kme.qos"),
        line => line.starts_with("[[kme") || message.ends_with("expected struct Kme"),
    };
    if is_other_kme {
        return "this is not a KME's section; write [kme] once, and [kmes.NAME] for each other KME"
            .into();
    }
    if let Some(rest) = message.strip_prefix("unknown field `") {
        let mut names = rest.split('`').step_by(2).filter(|name| !name.is_empty());
        let unknown = names.next().unwrap_or_default();
        return format!(
            "unknown key `{unknown}`; {}",
            placement(unknown, &names.collect::<Vec<_>>())
        );
    }
    if let Some(key) = message.strip_prefix("missing field ") {
        return format!("this section lacks {key}; add it");
    }
    format!(
        "{message}; {}",
        syntax(message, line.trim_matches([' ', '\t']))
    )
}

fn placement(unknown: &str, known: &[&str]) -> String {
    if let Some((home, _)) = HOMES.iter().find(|(_, keys)| keys.contains(&unknown)) {
        return format!("it belongs {home}");
    }
    let typed = unknown.to_lowercase();
    let scored = known
        .iter()
        .map(|name| (strsim::jaro_winkler(&typed, name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, name)) if score > 0.8 => format!("did you mean `{name}`?"),
        _ => format!("the keys here are {}", known.join(", ")),
    }
}

fn syntax(message: &str, line: &str) -> String {
    let invisible =
        |c: char| !c.is_ascii() && (c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}'));
    match line
        .split_once('=')
        .map(|(key, value)| (key.trim(), value.trim()))
    {
        _ if line.contains(['“', '”', '‘', '’', '„']) => {
            "replace the curly quotes with plain \" marks".into()
        }
        _ if line.contains(invisible) => {
            "the line has an invisible or non-breaking space: retype it".into()
        }
        _ if line.contains('\0') => "the line has a NUL byte: retype it".into(),
        _ if line.starts_with("```") => "remove the ``` lines that came with the example".into(),
        _ if line.starts_with(';') || line.starts_with("//") => "a comment starts with #".into(),
        _ if message.contains("duplicate") && line.starts_with("[peer") => {
            "start each peer with [[peer]]".into()
        }
        _ if message.contains("duplicate") => "keep only one of the two".into(),
        Some((_, value)) if value.contains('\\') => "write paths with / and not \\".into(),
        Some((key, "")) => format!("give `{key}` a value, or remove the line"),
        Some((key, _)) if TIMES.contains(&key) => {
            format!("write it with quotes and a unit, as in {key} = \"2s\"")
        }
        Some(("api", value)) if value.starts_with(['1', '4']) => {
            "write api = \"014\" or api = \"004\"".into()
        }
        Some(_) if message.contains("expected a boolean") => {
            "write true or false, without quotes".into()
        }
        Some((_, value))
            if value.contains(',') && value.chars().all(|c| c == ',' || c.is_ascii_digit()) =>
        {
            "write a number without commas, and a fraction with a point".into()
        }
        Some((_, value)) if message.contains("invalid type: string") => {
            format!("write {value} without its quotes")
        }
        Some((key, value))
            if !value.starts_with(['"', '\'', '[', '{']) && !message.contains("invalid value") =>
        {
            let value = value.split(" #").next().unwrap_or(value).trim();
            format!(
                "text needs quotes, as in {key} = \"{}\"",
                value.chars().take(80).collect::<String>()
            )
        }
        Some(_) => "check the value, its quotes and what follows them".into(),
        None => "a line is a [section], or key = \"value\", or a # comment".into(),
    }
}
