//! Writing and changing a site's settings, for `init`, `peer` and `sim`.

mod draft;
mod files;
mod kme;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use qkdkem_supply::Settings;
use qkdkem_supply::settings::read_settings;

pub(crate) use self::draft::{Draft, set};
pub(crate) use self::files::{shell_word, write_all};
pub(crate) use self::kme::{KmeFlags, section_name, seen_from};
use crate::reload::{self, Outcome};

/// Finds the file with a site's own settings, as every command does.
pub(crate) fn find(config: Option<&Path>) -> anyhow::Result<(PathBuf, Settings)> {
    let settings = Settings::find(config)?;
    let path = settings.path.clone();
    let path = path.context("the reference's variables are set; name a file with --config")?;
    ensure!(
        !settings.kmes.is_empty(),
        "{} only names an agent; name the agent's own settings with --config",
        path.display()
    );
    Ok((path, settings))
}

/// Has `edit` change the file at `path`, and replaces it only if the result is sound. `edit` is also
/// given what the file says now. Returns what it says afterwards.
pub(crate) fn change(
    path: &Path,
    edit: impl FnOnce(&mut Draft, &Settings) -> anyhow::Result<()>,
) -> anyhow::Result<Settings> {
    // A link to the file stays one.
    let target = path.canonicalize()?;
    let dir = target.parent().unwrap_or(&target);
    // Two commands at once would lose one's change. The file itself is about to be replaced.
    let turn = File::open(dir).and_then(|dir| dir.lock().map(|()| dir));
    let _turn = turn.with_context(|| format!("cannot lock {}", dir.display()))?;

    let old = read_settings(path).map_err(anyhow::Error::msg)?;
    let before = Settings::parse(&old, path)?;
    let mut draft = Draft::new(&old, path)?;
    edit(&mut draft, &before)?;
    let mut text = draft.to_string();
    if old.contains("\r\n") {
        text = text.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    let settings = check(&text, path)?;
    write_all(dir, &[(&target, text.into_bytes())], true)?;
    Ok(settings)
}

/// Has a running agent take up what has changed, or says what else must.
pub(crate) fn apply(settings: &Settings) -> anyhow::Result<()> {
    let refused =
        "the change is saved, but the agent runs as before until `qkdkem reload` succeeds";
    match reload::agent(settings.path.as_deref()).context(refused)? {
        Outcome::Reloaded(text) | Outcome::InPart(text) => eprintln!("{text}"),
        Outcome::NotRunning(_) => {
            eprintln!("The agent is not running, and will read this when it starts.")
        }
        Outcome::NoAgent => {
            eprintln!("Restart the programs that use these settings; for nginx, a reload will do.")
        }
    }
    Ok(())
}

/// Parses what is about to be written. No file has those lines yet, so an error quotes the line.
pub(crate) fn check(text: &str, path: &Path) -> anyhow::Result<Settings> {
    Settings::parse(text, path).map_err(|error| {
        let located = error
            .detail()
            .strip_prefix(&format!("{}:", path.display()))
            .and_then(|rest| {
                let (number, mistake) = rest.split_once(": ")?;
                Some((
                    text.lines()
                        .nth(number.parse::<usize>().ok()?.checked_sub(1)?)?,
                    mistake,
                ))
            });
        // A token's URI may hold a PIN.
        match located.filter(|(line, _)| !line.to_ascii_lowercase().contains("pkcs11:")) {
            Some((line, mistake)) => {
                anyhow!("the flags give `{line}`: {mistake}. Nothing was written")
            }
            None => anyhow!("{}. Nothing was written", error.detail()),
        }
    })
}

/// What is wrong with the files that these settings name, or with the mix of their KMEs.
pub(crate) fn notes(settings: &Settings) -> Vec<String> {
    let mut notes = settings.exposed_secrets();
    let kmes = settings.kmes.iter();
    notes.extend(kmes.filter_map(|kme| match kme.credentials() {
        Ok(credentials) => Some(credentials?.check().err()?.to_string()),
        Err(error) => Some(error.detail().to_owned()),
    }));
    notes.extend(settings.flow_conflicts());
    notes.extend(settings.idle_expansion());
    notes
}
