//! Says what is wrong with a settings file's TOML, and how it is most likely mended.

use toml::Spanned;
use toml::de::DeTable;

use super::shape::{Admission, Agent, Budget, Expansion, Kme, Log, Pool};
use super::toml_reader::{Kind, Mistake};

/// Where each setting belongs that people put in another section.
const HOMES: &[(&str, &[&str])] = &[
    (
        "at the top of the file, before any [section]",
        &["sae_id", "flow", "accept_flows"],
    ),
    ("under [kme] or [kmes.NAME]", Kme::KEYS),
    ("under a [[peer]]", &["kme", "kme_sae_id"]),
    ("under [budget]", Budget::KEYS),
    ("under [pool]", Pool::KEYS),
    ("under [expansion]", Expansion::KEYS),
    ("under [agent]", Agent::KEYS),
    ("under [admission]", Admission::KEYS),
    ("under [log]", Log::KEYS),
];

const TIMES: &[&str] = &[
    "timeout",
    "max_key_age",
    "max_held_age",
    "max_age",
    "renew_after",
];

const OTHER_KME: &str =
    "this is not a KME's section; write [kme] once, and [kmes.NAME] for each other KME";

/// Describes a mistake in `text`, and adds the likely fix.
pub(super) fn explain(mistake: &Spanned<Mistake>, text: &str) -> String {
    let start = text
        .get(..mistake.span().start)
        .and_then(|it| it.rfind('\n'));
    let (earlier, rest) = text.split_at(start.map_or(0, |at| at + 1));
    let line = rest
        .lines()
        .next()
        .unwrap_or_default()
        .trim_matches([' ', '\t']);
    // A line that is sound by itself, and that begins as an earlier one does.
    let key = line
        .split('=')
        .next()
        .unwrap_or_default()
        .trim_matches(['[', ']', ' ']);
    let has_key = |other: &str| {
        other
            .split('=')
            .next()
            .is_some_and(|it| it.trim_matches(['[', ']', ' ', '\t']) == key)
    };
    let is_repeated = matches!(mistake.get_ref(), Mistake::Syntax(_))
        && DeTable::parse(line).is_ok()
        && earlier.lines().any(has_key);
    let is_other_kme = match line {
        "[kme]" => is_repeated,
        _ if line.starts_with("[kme.") => !line.starts_with("[kme.qos"),
        _ => line.starts_with("[[kme"),
    };
    let section = earlier
        .lines()
        .map(str::trim)
        .rfind(|it| it.starts_with('['));
    match mistake.get_ref() {
        _ if ["openssl_conf", "config_diagnostics"].contains(&key) => {
            "this is an openssl.cnf; name the qkdkem.toml in its `config =` line".into()
        }
        _ if is_other_kme => OTHER_KME.into(),
        Mistake::NotA(Kind::Table, _) if key.starts_with("kme") || section == Some("[kmes]") => {
            OTHER_KME.into()
        }
        Mistake::UnknownKey(key, known) => {
            format!("unknown key `{key}`; {}", placement(key, known))
        }
        Mistake::MissingKey(key) => format!("this section lacks `{key}`; add it"),
        Mistake::NotA(kind, sentence) => format!("{sentence}; {}", fix(line, Some(*kind))),
        Mistake::Syntax(error) if is_repeated => match line.starts_with("[peer") {
            true => format!("{}; start each peer with [[peer]]", error.message()),
            false => format!("{}; keep only one of the two", error.message()),
        },
        Mistake::Syntax(error) => format!("{}; {}", error.message(), fix(line, None)),
    }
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

/// `expected` is known if the line is valid TOML.
fn fix(line: &str, expected: Option<Kind>) -> String {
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
        _ if line.contains('\0') => {
            "the line has a NUL byte: this is not UTF-8 text (save the file as UTF-8)".into()
        }
        _ if line.contains(['\r', '\x1a']) => {
            "the line has a stray CR or Ctrl-Z: end each line with LF or CRLF".into()
        }
        _ if line.starts_with("```") => "remove the ``` lines that came with the example".into(),
        _ if line.starts_with(';') || line.starts_with("//") => "a comment starts with #".into(),
        Some((_, value)) if value.contains('\\') => "write paths with / and not \\".into(),
        Some((key, "")) => format!("give `{key}` a value, or remove the line"),
        Some((key, _)) if TIMES.contains(&key) => {
            format!("write it with quotes and a unit, as in {key} = \"2s\"")
        }
        Some(("api", value)) if value.starts_with(['1', '4']) => {
            "write api = \"014\" or api = \"004\"".into()
        }
        Some(_) if expected == Some(Kind::Boolean) => "write true or false, without quotes".into(),
        Some((_, value))
            if value.contains(',') && value.chars().all(|c| c == ',' || c.is_ascii_digit()) =>
        {
            "write a number without commas, and a fraction with a point".into()
        }
        Some((_, value)) if expected == Some(Kind::Number) && value.starts_with(['"', '\'']) => {
            format!("write {value} without its quotes")
        }
        Some((key, value))
            if !value.starts_with(['"', '\'', '[', '{']) && expected != Some(Kind::Number) =>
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
