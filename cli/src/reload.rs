//! `qkdkem reload`: has the agent take new settings, and says whether it did.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use qkdkem_supply::agent::{self, ReloadError};
use qkdkem_supply::settings::{DEFAULT_PATH, read_settings};
use qkdkem_supply::{Error, Settings};
use toml::de::DeTable;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The settings file [default: $QKDKEM_CONFIG, or /etc/qkdkem/qkdkem.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// For a service manager: if the agent cannot be asked, send this process SIGHUP, so that its
    /// log and metrics have the outcome
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
}

pub(crate) enum Outcome {
    /// What to tell the operator.
    Reloaded(String),
    /// Likewise, if all was taken but the credentials of some KME.
    InPart(String),
    /// The settings have no `[agent]`.
    NoAgent,
    NotRunning(Error),
}

pub(crate) fn run(args: Args) -> Result<()> {
    let error = match agent(args.config.as_deref()) {
        Ok(Outcome::Reloaded(text)) => {
            println!("{text}");
            return Ok(());
        }
        Ok(Outcome::InPart(text)) => bail!("{text}"),
        Ok(Outcome::NoAgent) => anyhow!(
            "the settings have no [agent] section; restart the programs that use them instead"
        ),
        Ok(Outcome::NotRunning(error)) => error.into(),
        Err(error) => error,
    };
    match args.pid {
        Some(pid) if !matches!(error.downcast_ref(), Some(ReloadError::Refused(_))) => {
            kill(Pid::from_raw(pid), Signal::SIGHUP)
                .with_context(|| format!("{error:#}. And --pid {pid} takes no signal"))?;
            bail!("{error:#}. The agent got SIGHUP instead, so see its log")
        }
        _ => Err(error),
    }
}

/// Reloads the agent that a settings file names. It fails if that agent has not taken its settings.
pub(crate) fn agent(config: Option<&Path>) -> Result<Outcome> {
    let (settings, mistake) = match Settings::find(config) {
        Ok(settings) => (settings, None),
        // The agent is still asked, so that its metrics show that it runs on older settings.
        Err(error) => (agent_section(config).ok_or(error.clone())?, Some(error)),
    };
    let Some(address) = &settings.agent else {
        return Ok(Outcome::NoAgent);
    };
    match (agent::reload(address, settings.timeout), mistake) {
        (Err(error @ ReloadError::Refused(_)), _) => Err(error.into()),
        (_, Some(mistake)) => Err(mistake.into()),
        (Ok((text, true)), None) => Ok(Outcome::Reloaded(text)),
        (Ok((text, false)), None) => Ok(Outcome::InPart(text)),
        (Err(ReloadError::NotRunning(error)), None) => Ok(Outcome::NotRunning(error)),
        (Err(error), None) => Err(error.into()),
    }
}

/// Where the agent is, from a file that has a mistake elsewhere.
fn agent_section(config: Option<&Path>) -> Option<Settings> {
    let named = env::var_os("QKDKEM_CONFIG").filter(|it| !it.is_empty());
    let path = config.or(named.as_deref().map(Path::new));
    let path = path.unwrap_or(Path::new(DEFAULT_PATH));
    let text = read_settings(path).ok()?;
    let (file, _) = DeTable::parse_recoverable(&text);
    let section = file.get_ref().get("agent")?.get_ref();
    let line = |key| Some(format!("{key} = {}\n", text.get(section.get(key)?.span())?));
    let lines = String::from_iter(["socket", "user"].into_iter().filter_map(line));
    Settings::parse(&format!("[agent]\n{lines}"), path).ok()
}
