//! `qkdkem init`: a site's settings, a service's `openssl.cnf`, and the lines for its program.

mod add;
pub(crate) mod cnf;
mod files;
mod policy;
mod program;
mod site;
mod strongswan;
mod tunnel;

use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use qkdkem_harness::{Cnf, module};
use qkdkem_hybrid::{Group, Layout};
use qkdkem_supply::Settings;
use qkdkem_supply::settings::Flow;

use self::cnf::Rules;
use self::policy::{Choice, Policy, Release};
use self::program::{Program, shell_word};

/// Write qkdkem.toml and an openssl.cnf for one service, and print the program's own lines.
///
/// Changes nothing system-wide, and replaces no file without --force. Under the openssl.cnf, all of
/// the program's TLS uses QKD or fails, unless you say --allow-other-tls or --policy prefer.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The program to print a configuration for
    #[arg(long, value_enum, default_value_t)]
    program: Program,
    /// What happens to a peer without QKD
    #[arg(long, value_enum, default_value_t)]
    policy: Policy,
    /// Write no lock, for a process that also makes ordinary TLS connections
    #[arg(long)]
    allow_other_tls: bool,
    /// Have this service take keys shared with this peer alone; repeat it for several
    #[arg(long, value_name = "ID")]
    only_peer: Vec<String>,
    /// The QKD group
    #[arg(long, value_name = "NAME", default_value = policy::RECIPE_GROUP, value_parser = group)]
    group: &'static Group,
    /// Where to write the files
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// Use these settings as they are, and write only openssl.cnf
    #[arg(long, value_name = "FILE", conflicts_with = "site")]
    config: Option<PathBuf>,
    /// The provider module [default: beside this program, or where it is installed]
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
    /// Name no module, for a program that has the provider linked in
    #[arg(long, conflicts_with = "module")]
    linked_in: bool,
    /// The program's OpenSSL, which matters to the policy "prefer" [default: this command's]
    #[arg(long, value_name = "X.Y")]
    openssl_version: Option<Release>,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    site: site::Args,
    #[command(flatten)]
    tunnel: tunnel::Args,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let dir = path::absolute(&args.dir).context("--dir")?;
    if args.site.add {
        return add::run(&args.site, &dir).map(|()| ExitCode::SUCCESS);
    }
    let choice = Choice {
        policy: args.policy,
        is_locked: args.policy == Policy::Require && !args.allow_other_tls,
        group: args.group,
        release: args.openssl_version.unwrap_or_else(Release::linked),
    };
    let tunnel = args.tunnel.tunnel(args.program)?;
    let is_strongswan = args.program == Program::Strongswan;
    let (settings_path, cnf_path) = (
        path::absolute(args.config.clone().unwrap_or(dir.join("qkdkem.toml")))?,
        dir.join(if is_strongswan {
            strongswan::FILE
        } else {
            "openssl.cnf"
        }),
    );
    let mut outputs = Vec::new();
    let settings = if args.config.is_some() {
        Settings::load(&settings_path)?
    } else {
        let text = args.site.toml(&dir, args.policy)?;
        let settings = site::check(&text, &settings_path)?;
        outputs.push((settings_path.as_path(), text.into_bytes()));
        settings
    };
    ensure!(
        args.policy == Policy::Require || settings.flow == Flow::Server,
        "the policy \"prefer\" needs the server flow, and so ETSI 014: in the client flow each \
         connection to a classical server would waste a key. Use that flow, or --policy require",
    );
    check_only_peers(&args, &settings)?;
    let cnf = if is_strongswan {
        strongswan::text(&choice, &settings_path, &args.only_peer)?
    } else {
        let module = (!args.linked_in)
            .then(|| find_module(args.module.as_deref()))
            .transpose()?;
        let rules = Rules {
            groups: &choice.groups(),
            is_locked: choice.is_locked,
            only_peers: &args.only_peer,
        };
        rules.text(Cnf {
            module: module.as_deref(),
            settings: Some(&settings_path),
        })?
    };
    outputs.push((&cnf_path, cnf));
    let guard = Vec::from_iter(tunnel.iter().flat_map(|it| it.files(&dir)));
    outputs.extend(guard.iter().map(|(path, text)| (&**path, text.clone())));
    let (config, cnf) = (shell_word(&settings_path)?, shell_word(&cnf_path)?);
    // Standard output holds the program's file alone, so that it can be redirected. It is printed
    // even if a file is in the way, since the shell has emptied the last copy by now.
    let recipe = args.program.lines(&choice, &cnf_path)?;
    print!("{}", tunnel.iter().fold(recipe, |text, it| it.fill(text)));
    files::write_all(&dir, &outputs, args.force)?;
    for (path, _) in &outputs {
        eprintln!("Wrote {}", path.display());
    }
    if settings.expansion.is_some() && args.group.layout == Layout::Paper {
        eprintln!(
            "Note: [expansion] has no effect in {}; only the triple hybrids expand keys.",
            args.group.name
        );
    }
    for note in site::notes(&settings)
        .into_iter()
        .chain(args.program.notes(&choice))
    {
        eprintln!("Note: {note}.");
    }
    if let Some(tunnel) = &tunnel {
        eprintln!("{}", tunnel.advice(&dir)?);
    }
    if is_strongswan {
        eprintln!("Check the site:  qkdkem doctor --config {config}");
        eprintln!("Load the plugin: copy {cnf} to /etc/strongswan.d, and restart strongSwan");
        return Ok(ExitCode::SUCCESS);
    }
    // The doctor tries the file with the system's openssl, into which nothing is linked.
    let check_cnf = if args.linked_in {
        String::new()
    } else {
        format!(" --openssl-conf {cnf}")
    };
    eprintln!("Check the site:    qkdkem doctor --config {config}{check_cnf}");
    // OpenVPN wraps TLS in a protocol of its own, which the probe does not speak.
    if !matches!(args.program, Program::Openvpn | Program::OpenvpnClient) {
        let flags = args.program.probe_flags(&choice);
        eprintln!("Check the service: qkdkem probe HOST:PORT{flags}, from a peer");
    }
    Ok(ExitCode::SUCCESS)
}

/// A client knows which site it calls, and should refuse a key that another site shares with it.
fn check_only_peers(args: &Args, settings: &Settings) -> anyhow::Result<()> {
    for peer in &args.only_peer {
        // A file that only names an agent lists none.
        ensure!(
            !peer.trim().is_empty()
                && (settings.peers.is_empty() || settings.peers.find(peer).is_some()),
            "--only-peer {peer:?} is not among the site's peers; give the `sae_id` of one",
        );
    }
    if settings.peers.len() > 1 {
        ensure!(
            args.group.layout != Layout::Paper || args.only_peer.len() == 1,
            "the site has several peers, and a handshake in {} does not say which one is meant; \
             name it with one --only-peer, or use a triple hybrid",
            args.group.name,
        );
        ensure!(
            !args.program.is_client() || !args.only_peer.is_empty(),
            "the site has several peers, and any of them could answer this client; name the one \
             that it calls with --only-peer",
        );
    }
    Ok(())
}

fn find_module(named: Option<&Path>) -> anyhow::Result<PathBuf> {
    let places = named.map_or_else(module::usual_places, |path| vec![path.to_owned()]);
    match places.iter().find(|path| path.is_file()) {
        Some(found) => Ok(path::absolute(found)?),
        None => bail!(
            "there is no module at {}; install it (the package, or `make install`), name it with \
             --module, or say --linked-in",
            Vec::from_iter(places.iter().map(|path| path.display().to_string())).join(" or "),
        ),
    }
}

pub(crate) fn group(name: &str) -> Result<&'static Group, &'static str> {
    match Group::named(name.trim()) {
        Some(group) if group.is_built_in() => Ok(group),
        Some(_) => Err("this build lacks the research groups; rebuild with `--features research`"),
        None => Err("not a QKD group; `qkdkem groups` lists them"),
    }
}
