//! A WireGuard interface's file, and the drop-in that fills in the package's unit for one peer.
//!
//! Each run adds one peer to the file and leaves the rest as it is, so a hub runs it for each branch.

use std::io::{ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::{fs, iter};

use anyhow::{Context, Result, bail, ensure};
use qkdkem_supply::Settings;
use qkdkem_wireguard::{Key, PublicKey, interface_name};
use tempfile::NamedTempFile;

use super::address::{self, Address};
use super::policy::{Choice, Policy, RECIPE_GROUP};
use super::program::{Edit, Program, replace};
use crate::edit::shell_word;

/// Where `wg-quick@.service` reads an interface's file.
const INTERFACES: &str = "/etc/wireguard";

#[derive(clap::Args, Default, PartialEq)]
#[group(id = "wireguard", conflicts_with = "add")]
#[command(next_help_heading = "WireGuard")]
pub(super) struct Args {
    /// The other end's public key, which this command prints there; without it, no peer is added
    #[arg(long, value_name = "KEY")]
    public_key: Option<PublicKey>,
    /// The interface [default: wg0]
    #[arg(long, value_name = "NAME", value_parser = interface_name)]
    interface: Option<String>,
    /// The TCP port on which keys are agreed; a hub needs one for each peer [default: 51821]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    key_port: Option<u16>,
}

/// One end of a WireGuard tunnel.
pub(super) struct End<'a> {
    args: &'a Args,
    path: PathBuf,
    /// The whole of the interface's file.
    text: String,
    own_key: PublicKey,
    is_listener: bool,
    key_address: SocketAddr,
    notes: Vec<String>,
}

impl Args {
    pub(super) fn interface(&self) -> &str {
        self.interface.as_deref().unwrap_or("wg0")
    }

    /// The end that `edits` describe, if `program` is WireGuard. It writes nothing.
    pub(super) fn end(
        &self,
        program: Program,
        addresses: &address::Args,
        edits: &[Edit],
        dir: &Path,
        force: bool,
    ) -> Result<Option<End<'_>>> {
        if program != Program::Wireguard {
            ensure!(
                *self == Self::default(),
                "--public-key, --interface and --key-port need --program wireguard"
            );
            return Ok(None);
        }
        let peer_key = self.public_key.as_ref().map(PublicKey::as_str);
        let keys = [
            ("PRIVATE-KEY", Key::random()?.expose().into()),
            ("PUBLIC-KEY", peer_key.unwrap_or_default().into()),
            ("RANDOM-KEY", Key::random()?.expose().into()),
        ];
        let recipe = replace(program.recipe().0, &[edits, &keys].concat());
        let (interface, peer) = recipe.split_once("\n\n").unwrap_or_default();

        let path = dir.join(format!("{}.conf", self.interface()));
        let mut text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => format!("{interface}\n"),
            old => old.with_context(|| format!("cannot read {path:?}"))?,
        };
        ensure!(
            !values(&text, "SaveConfig").any(|it| it.eq_ignore_ascii_case("true")),
            "wg-quick would write the key in use into {path:?}, and traffic would pass after a boot \
             without a new one; take the interface down, and remove SaveConfig"
        );
        let own_key = values(&text, "PrivateKey").last();
        let own_key = own_key.and_then(|it| PublicKey::of(&it)).with_context(|| {
            format!("{path:?} has no usable PrivateKey; add one, or choose another --interface")
        })?;
        ensure!(
            self.public_key.as_ref() != Some(&own_key),
            "--public-key is this end's own; give the one that the other site's `init` has printed"
        );
        if let Some(key) = peer_key {
            text = with_peer(&text, key, peer, force).with_context(|| {
                format!("{path:?} has this peer with other settings; add --force to replace them")
            })?;
        }
        let mut notes = Vec::new();
        for name in ["Address", "ListenPort"] {
            let has = |value: &String| values(&text, name).any(|it| it == *value);
            notes.extend(values(interface, name).filter(|it| !has(it)).map(|value| {
                format!("[Interface] in {path:?} is left as it was, without `{name} = {value}`")
            }));
        }

        let [local, remote] = [&addresses.local_address, &addresses.remote_address]
            .map(|it| it.as_ref().and_then(Address::ip));
        // Two ends that know each other's address must come to opposite roles.
        let waits_for =
            |remote| local.is_some_and(|it: IpAddr| !it.is_unspecified() && it < remote);
        let called = remote.filter(|remote| !waits_for(*remote));
        let ip = called.or(local).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        Ok(Some(End {
            args: self,
            path,
            text,
            own_key,
            is_listener: called.is_none(),
            key_address: (ip, self.key_port.unwrap_or(51821)).into(),
            notes,
        }))
    }
}

/// A line as `wg` reads it, which is without its comment and its spaces.
fn bare(line: &str) -> String {
    let code = line.split('#').next().unwrap_or_default();
    code.split_whitespace().collect()
}

fn values(text: &str, name: &str) -> impl Iterator<Item = String> {
    text.lines().filter_map(move |line| {
        let line = bare(line);
        let (key, value) = line.split_once('=')?;
        key.eq_ignore_ascii_case(name).then(|| value.to_owned())
    })
}

/// The file with this `[Peer]` section, or nothing if the peer has another and `force` is not set.
fn with_peer(file: &str, key: &str, peer: &str, force: bool) -> Option<String> {
    let mut sections = vec![String::new()];
    for line in file.split_inclusive('\n') {
        sections.extend(bare(line).starts_with('[').then(String::new));
        sections.last_mut()?.push_str(line);
    }
    let is_its = |section: &str| values(section, "PublicKey").any(|it| it == key);
    if !is_its(file) {
        return Some(format!("{}\n\n{peer}", file.trim_end()));
    }
    // The random key differs in each run. Only our own comment says that the other end lacks it.
    let settings = |section: &str| {
        let lines = section.trim_end().lines().map(str::trim_end);
        let cut = |line: &str| line.split("PresharedKey = ").next().map(str::to_owned);
        Vec::from_iter(lines.map(cut))
    };
    // `wg` takes several sections for one peer, and the last preshared key among them.
    for old in sections.iter_mut().filter(|it| is_its(it)) {
        if settings(old) != settings(peer) {
            *old = force.then(|| format!("{peer}\n"))?;
        }
    }
    Some(sections.concat())
}

/// A value for `Environment=`, which unescapes and then expands `%`.
fn assignment(name: &str, value: &str) -> Result<String> {
    ensure!(
        !value.contains(char::is_control),
        "{value:?} has a control character, which a unit cannot hold; choose another name"
    );
    let value = value.replace('\\', r"\\").replace('"', r#"\""#);
    Ok(format!(
        "Environment=\"{name}={}\"\n",
        value.replace('%', "%%")
    ))
}

/// The drop-in for one peer's instance of the unit.
pub(super) struct DropIn {
    unit: String,
    pub(super) path: PathBuf,
    pub(super) text: String,
}

impl End<'_> {
    /// There is none until the peer's public key is known.
    pub(super) fn drop_in(
        &self,
        choice: &Choice,
        (path, settings): (&Path, &Settings),
        only_peers: &[String],
    ) -> Result<Option<DropIn>> {
        ensure!(
            choice.policy == Policy::Require && choice.group.name == RECIPE_GROUP,
            "WireGuard's keys always come from {RECIPE_GROUP}; leave out --policy and --group"
        );
        ensure!(
            settings.admission_key.is_some(),
            "WireGuard's two ends know each other by their admission keys, and this site has none; \
             leave out --no-admission, or make one with `qkdkem admission-key FILE`"
        );
        let Some(key) = &self.args.public_key else {
            return Ok(None);
        };
        let peer = match (only_peers, &settings.peers[..]) {
            ([peer], _) => peer,
            ([], [peer]) => &peer.sae_id,
            _ => bail!("name the site that has this --public-key, with one --only-peer"),
        };
        let (interface, address) = (self.args.interface(), self.key_address);
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-.".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("_{byte:02x}"),
        };
        let instance = String::from_iter(format!("{interface}-{peer}").bytes().map(escape));
        let unit = format!("qkdkem-wireguard@{instance}");
        let role = if self.is_listener {
            "listen"
        } else {
            "connect"
        };
        let text = [
            "# Written by `qkdkem init`. --every and --max-age can be added to TUNNEL.\n".into(),
            format!("[Unit]\nAfter=wg-quick@{interface}.service\n\n[Service]\n"),
            assignment("QKDKEM_CONFIG", &path.to_string_lossy())?,
            assignment("PEER", peer)?,
            assignment(
                "TUNNEL",
                &format!("{interface} --public-key {key} --{role} {address}"),
            )?,
        ];
        Ok(Some(DropIn {
            path: self.path.with_file_name(format!("{unit}.conf")),
            unit,
            text: text.concat(),
        }))
    }

    /// Writes the interface's file, for its owner alone, and prints this end's public key.
    pub(super) fn write(&self) -> Result<()> {
        let write = || {
            // A link to the file stays one.
            let path = self.path.canonicalize().unwrap_or(self.path.clone());
            let mut draft = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
            draft.write_all(self.text.as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(path).map_err(|it| it.error)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))?;
        eprintln!("Wrote {}", self.path.display());
        for note in &self.notes {
            eprintln!("Note: {note}.");
        }
        println!("{}", self.own_key);
        Ok(())
    }

    /// What is left to do.
    pub(super) fn advice(&self, drop_in: Option<&DropIn>) -> Result<String> {
        let (interface, own_key) = (self.args.interface(), &self.own_key);
        let introduction = format!("The other site's `init` needs: --public-key {own_key}");
        let Some(DropIn { unit, path, .. }) = drop_in else {
            return Ok(format!("{introduction}\nRun this again with that site's."));
        };
        let (mut commands, quick) = (Vec::new(), format!("wg-quick@{interface}"));
        if self.path.parent() != Some(Path::new(INTERFACES)) {
            let file = shell_word(&self.path)?;
            commands.push(format!("install -D -m 600 -t {INTERFACES} {file}"));
        }
        commands.extend([
            format!(
                "install -D -m 644 -t /etc/systemd/system/{unit}.service.d {}",
                shell_word(path)?
            ),
            format!("systemctl enable {quick} {unit}"),
            format!("systemctl restart {quick} {unit}"),
        ]);
        let role = if self.is_listener {
            "waits for the other on"
        } else {
            "calls the other at"
        };
        let heading = format!(
            "{introduction}\nThis end {role} TCP {}. Start it, with wireguard-tools installed:",
            self.key_address,
        );
        Ok(Vec::from_iter(iter::once(heading).chain(commands)).join("\n  sudo "))
    }
}
