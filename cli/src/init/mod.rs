//! `qkdkem init`: a site's settings, a service's `openssl.cnf`, and the lines for its program.

mod address;
mod agent;
pub(crate) mod cnf;
mod policy;
mod program;
mod site;
mod strongswan;
mod tunnel;
mod wireguard;

use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use qkdkem_harness::{Cnf, module};
use qkdkem_hybrid::{Group, Layout};
use qkdkem_supply::Settings;
use qkdkem_supply::settings::{Flow, PeerSettings};

use self::cnf::Rules;
use self::policy::{Choice, Policy, Release};
use self::program::Program;
use crate::admission_key;
use crate::edit::{self, KmeFlags, shell_word};

/// Write qkdkem.toml and an openssl.cnf for one service, and print the program's own lines.
///
/// A new site also gets its admission key, and refuses its peers until `qkdkem peer add` has their
/// cards. Changes no other program's TLS, and replaces no file without --force. Under the openssl.cnf, all of
/// the program's TLS uses QKD or fails, unless you say --allow-other-tls or --policy prefer.
#[derive(clap::Args)]
#[command(mut_arg("kme", |it| it.required_unless_present("config")))]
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
    /// Have this service take keys shared with this peer alone; repeat it for several [default:
    /// for a client or a paper's group, the site's one peer]
    #[arg(long, value_name = "ID")]
    only_peer: Vec<String>,
    /// The QKD group
    #[arg(long, value_name = "NAME", default_value = policy::RECIPE_GROUP, value_parser = group)]
    group: &'static Group,
    /// Where to write the files
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// Use these settings as they are, and write only openssl.cnf
    #[arg(long, value_name = "FILE", conflicts_with_all = ["site", "kme_flags"])]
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
    kme: KmeFlags,
    #[command(flatten)]
    addresses: address::Args,
    #[command(flatten)]
    tunnel: tunnel::Args,
    #[command(flatten)]
    wireguard: wireguard::Args,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let dir = path::absolute(&args.dir).context("--dir")?;
    if args.site.add {
        return add(&args, &dir).map(|()| ExitCode::SUCCESS);
    }
    let choice = Choice {
        policy: args.policy,
        is_locked: args.policy == Policy::Require && !args.allow_other_tls,
        group: args.group,
        release: args.openssl_version.unwrap_or_else(Release::linked),
    };
    let tunnel = (args.tunnel).tunnel(args.program, &args.addresses, args.wireguard.interface())?;
    let mut edits = args.addresses.edits(args.program)?;
    edits.extend(tunnel.iter().flat_map(|it| it.edits.clone()));
    let wireguard =
        (args.wireguard).end(args.program, &args.addresses, &edits, &dir, args.force)?;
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
        let text = args.site.toml(&settings_path, &args.kme, &choice)?;
        let settings = edit::check(&text, &settings_path)?;
        outputs.push((settings_path.as_path(), text.into_bytes()));
        settings
    };
    ensure!(
        args.policy == Policy::Require || settings.flow == Flow::Server,
        "the policy \"prefer\" needs the server flow, and so ETSI 014: in the client flow each \
         connection to a classical server would waste a key. Use that flow, or --policy require",
    );
    let only_peers = only_peers(&args, &settings)?;
    check_admission(&args, &settings)?;
    let mut drop_in = None;
    if let Some(end) = &wireguard {
        drop_in = end.drop_in(&choice, (&settings_path, &settings), &only_peers)?;
        outputs.extend(drop_in.iter().map(|it| (&*it.path, it.text.clone().into())));
    } else if is_strongswan {
        let text = strongswan::text(&choice, &settings_path, &only_peers)?;
        outputs.push((&cnf_path, text));
    } else {
        let module = (!args.linked_in)
            .then(|| find_module(args.module.as_deref()))
            .transpose()?;
        let rules = Rules {
            groups: &choice.groups(),
            is_locked: choice.is_locked,
            only_peers: &only_peers,
        };
        let text = rules.text(Cnf {
            module: module.as_deref(),
            settings: Some(&settings_path),
        })?;
        outputs.push((&cnf_path, text));
    }
    let guard = Vec::from_iter(tunnel.iter().flat_map(|it| it.files(&dir)));
    outputs.extend(guard.iter().map(|(path, text)| (&**path, text.clone())));
    let (config, cnf) = (shell_word(&settings_path)?, shell_word(&cnf_path)?);
    // Standard output holds the program's file alone, so that it can be redirected. It is printed
    // even if a file is in the way, since the shell has emptied the last copy by now.
    if wireguard.is_none() {
        print!("{}", args.program.lines(&choice, &cnf_path, edits)?);
    }
    edit::write_all(&dir, &outputs, args.force)?;
    wireguard.iter().try_for_each(wireguard::End::write)?;
    for (path, _) in &outputs {
        eprintln!("Wrote {}", path.display());
    }
    let mut notes = Vec::new();
    if args.config.is_none() {
        if let Some(path) = admission_key::provide(&settings)? {
            eprintln!("Wrote {}", path.display());
        }
        notes.extend(agent::prepare(&settings));
    }
    notes.extend(edit::notes(&settings));
    notes.extend(agent::note_on_users(&settings).filter(|_| wireguard.is_none()));
    if settings.expansion.is_some() && args.group.layout == Layout::Paper {
        eprintln!(
            "Note: [expansion] has no effect in {}; only the triple hybrids expand keys.",
            args.group.name
        );
    }
    for note in notes.into_iter().chain(args.program.notes(&choice)) {
        eprintln!("Note: {note}.");
    }
    if let Some(tunnel) = &tunnel {
        eprintln!("{}", tunnel.advice(&dir)?);
    }
    let lacks_card = |peer: &PeerSettings| peer.admission.is_empty();
    if settings.requires_admission && settings.peers.iter().all(lacks_card) {
        eprintln!("Other sites are refused until you add their cards, and they need this one's:");
        eprintln!("  qkdkem peer card --config {config} >this-site.card");
        eprintln!("  qkdkem peer add --config {config} other-site.card");
    }
    if let Some(end) = &wireguard {
        eprintln!("Check the site: qkdkem doctor --config {config}");
        eprintln!("{}", end.advice(drop_in.as_ref())?);
        return Ok(ExitCode::SUCCESS);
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

/// `--add`: another KME and its peers.
fn add(args: &Args, dir: &Path) -> anyhow::Result<()> {
    let path = dir.join("qkdkem.toml");
    edit::find(Some(&path)).context("--add needs a site's settings in --dir")?;
    let settings = edit::change(&path, |draft, _| args.site.add_to(draft, &args.kme))?;
    eprintln!("Wrote {}", path.display());
    for note in edit::notes(&settings) {
        eprintln!("Note: {note}.");
    }
    let config = shell_word(&path)?;
    if settings.requires_admission {
        eprintln!("Add each new peer's card: qkdkem peer add --config {config} CARD");
    }
    eprintln!("Check the site: qkdkem doctor --config {config}");
    Ok(())
}

/// A server in the paper's groups would refuse a peer that has to sign.
fn check_admission(args: &Args, settings: &Settings) -> anyhow::Result<()> {
    let named = args.only_peer.first();
    let peer = named.map_or(settings.peers.first(), |it| settings.peers.find(it));
    let must_sign = settings.requires_admission || peer.is_some_and(|it| !it.admission.is_empty());
    let cannot_sign = args.group.layout == Layout::Paper && !settings.admits_paper_groups;
    ensure!(
        !(must_sign && cannot_sign) || args.program.is_client(),
        "these settings admit only signed hellos, and one in {} cannot be signed; use a triple \
         hybrid, or set danger_allow_paper_groups = true under [admission]",
        args.group.name,
    );
    Ok(())
}

/// The peers whose keys alone the service takes. A client knows which site it calls, and a handshake in
/// the paper's groups names none. So those always have some, and a peer that is added later gains nothing.
fn only_peers(args: &Args, settings: &Settings) -> anyhow::Result<Vec<String>> {
    for peer in &args.only_peer {
        // A file that only names an agent lists none, nor does one that waits for its first card.
        ensure!(
            !peer.trim().is_empty()
                && (settings.peers.is_empty() || settings.peers.find(peer).is_some()),
            "--only-peer {peer:?} is not among the site's peers; give the `sae_id` of one",
        );
    }
    let (is_paper, is_client) = (args.group.layout == Layout::Paper, args.program.is_client());
    let peers = match (&args.only_peer[..], &settings.peers[..]) {
        ([], [only]) if is_paper || is_client => vec![only.sae_id.clone()],
        (named, _) => named.to_vec(),
    };
    ensure!(
        !is_paper || peers.len() == 1,
        "of a site's peers, a handshake in {} does not say which one is meant; name it with one \
         --only-peer, or use a triple hybrid",
        args.group.name,
    );
    ensure!(
        !is_client || !peers.is_empty(),
        "any of the site's peers could answer this client; name the one that it calls with --only-peer",
    );
    Ok(peers)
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
