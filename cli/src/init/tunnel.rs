//! A tunnel's addresses and networks, and the guard that keeps its packets off every other path.
//!
//! The guard is a firewall table and not an unreachable route. The kernel looks a route up before
//! an IPsec policy, so such a route would also stop a gateway that has no address in its local
//! networks, and any more specific route would get around it.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;

use super::address::{self, Address};
use super::program::{Edit, Program};
use crate::edit::shell_word;

/// The most networks at each end. IKE's messages have room for 255.
const MAX_NETS: usize = 100;
/// Where the unit expects the rules.
const GUARDS: &str = "/etc/qkdkem/guards";

#[derive(clap::Args, Default, PartialEq)]
#[group(id = "tunnel", conflicts_with = "add")]
#[command(next_help_heading = "A tunnel (OpenVPN, strongSwan and WireGuard)")]
pub(super) struct Args {
    /// A network behind this end, like 10.1.0.0/16; repeat it for up to 100. A WireGuard interface
    /// gets each /32 and /128 as its address
    #[arg(long, value_name = "NET", value_parser = network)]
    local_net: Vec<IpNet>,
    /// A network behind the other end, which the guard lets only the tunnel reach; likewise
    #[arg(long, value_name = "NET", value_parser = network)]
    remote_net: Vec<IpNet>,
}

fn network(text: &str) -> Result<IpNet, String> {
    match text.parse::<IpNet>() {
        Ok(net) if net == net.trunc() => Ok(net),
        Ok(net) => Err(format!("that is a host; its network is {}", net.trunc())),
        Err(_) => Err("write a network like 10.1.0.0/16 or fd00:1::/48".into()),
    }
}

/// The local and the remote address, if flags give them.
type Ends = [Option<IpAddr>; 2];

fn ip(address: &Option<Address>) -> Result<Option<IpAddr>> {
    let mistake = "a tunnel's guard cannot look up a name; give --remote-address as an IP address";
    address
        .as_ref()
        .map(|it| it.ip().context(mistake))
        .transpose()
}

/// One end of a tunnel.
pub(super) struct Tunnel {
    /// What its networks change in the recipe.
    pub(super) edits: Vec<Edit>,
    /// What only the tunnel may reach. There is at least one.
    guarded: Vec<IpNet>,
    /// The guard's rules for the packets that may go there.
    allowed: Vec<String>,
}

impl Args {
    /// The tunnel, if `program` makes one. `interface` is for WireGuard.
    pub(super) fn tunnel(
        &self,
        program: Program,
        addresses: &address::Args,
        interface: &str,
    ) -> Result<Option<Tunnel>> {
        ensure!(
            self.local_net.len().max(self.remote_net.len()) <= MAX_NETS,
            "each end can have at most {MAX_NETS} networks; name larger ones",
        );
        let ends = || {
            anyhow::Ok([
                ip(&addresses.local_address)?,
                ip(&addresses.remote_address)?,
            ])
        };
        match program {
            Program::Strongswan => self.strongswan(ends()?).map(Some),
            Program::Openvpn => self.openvpn(ends()?, 2).map(Some),
            Program::OpenvpnClient => self.openvpn(ends()?, 1).map(Some),
            Program::Wireguard => self.wireguard(ends()?, interface).map(Some),
            _ => {
                ensure!(
                    *self == Self::default(),
                    "networks are for a tunnel; add --program strongswan, wireguard, openvpn or \
                     openvpn-client",
                );
                Ok(None)
            }
        }
    }

    fn strongswan(&self, [local, remote]: Ends) -> Result<Tunnel> {
        let local = local.unwrap_or([192, 0, 2, 1].into());
        let remote = remote.unwrap_or([192, 0, 2, 2].into());
        let (ours, theirs) = (
            or_example(&self.local_net, 1),
            or_example(&self.remote_net, 2),
        );
        check_addresses(local, remote)?;
        check_outside(ours.iter().copied().chain([local.into()]), &theirs)?;
        for net in &theirs {
            ensure!(
                ours.iter()
                    .any(|it| family(it.addr()) == family(net.addr())),
                "nothing could reach {net}; add a --local-net of the same IP version",
            );
        }

        let mut allowed = vec![
            r#"rt ipsec exists accept comment "the kernel will encrypt it""#.into(),
            r#"oifname "ipsec0" accept comment "kernel-libipsec will""#.into(),
        ];
        if theirs.iter().any(|net| net.contains(&remote)) {
            let own = format!("fib saddr type local {} daddr {remote}", family(remote));
            allowed.extend([
                format!(r#"{own} udp sport {{ 500, 4500 }} accept comment "the tunnel itself""#),
                format!("{own} meta l4proto esp accept"),
            ]);
            if remote.is_ipv6() {
                let neighbours = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert }";
                allowed.push(format!("{own} {neighbours} accept"));
            }
        }
        let edits = vec![
            (
                "local_ts = 10.1.0.0/16",
                format!("local_ts = {}", list(&ours)),
            ),
            (
                "remote_ts = 10.2.0.0/16",
                format!("remote_ts = {}", list(&theirs)),
            ),
        ];
        Ok(Tunnel {
            edits,
            guarded: theirs,
            allowed,
        })
    }

    fn wireguard(&self, ends: Ends, interface: &str) -> Result<Tunnel> {
        if let [Some(local), Some(remote)] = ends {
            check_addresses(local, remote)?;
        }
        let guarded = or_example(&self.remote_net, 2);
        // Keys are agreed outside the tunnel, so that no mismatch can block its own repair.
        let outside = ends.into_iter().flatten().map(IpNet::from);
        check_outside(outside.chain(self.local_net.iter().copied()), &guarded)?;

        let hosts = self
            .local_net
            .iter()
            .filter(|it| it.prefix_len() == it.max_prefix_len());
        let addresses = String::from_iter(hosts.map(|it| format!("Address = {it}\n")));
        let mut edits = vec![
            ("PrivateKey", addresses + "PrivateKey"),
            ("10.2.0.0/16", list(&guarded)),
        ];
        if ends[1].is_none() {
            edits.push(("Endpoint = 192.0.2.2:51820\n", String::new()));
        }
        Ok(Tunnel {
            edits,
            guarded,
            allowed: vec![format!(r#"oifname "{interface}" accept"#)],
        })
    }

    /// The other end has the address 10.8.0.`peer` inside the tunnel.
    fn openvpn(&self, ends: Ends, peer: u8) -> Result<Tunnel> {
        if let [Some(local), Some(remote)] = ends {
            check_addresses(local, remote)?;
        }
        let [local, remote] = ends.map(|it| it.unwrap_or(Ipv4Addr::LOCALHOST.into()));
        let mut guarded = self.remote_net.clone();
        guarded.push(IpAddr::from([10, 8, 0, peer]).into());
        // With the remote address among them, OpenVPN would route its own packets into the tunnel.
        let outside = self.local_net.iter().copied();
        check_outside(outside.chain([local.into(), remote.into()]), &guarded)?;

        let mut routes = String::new();
        if self.remote_net.iter().any(|net| net.addr().is_ipv6()) {
            routes += &format!("ifconfig-ipv6 fd00:8::{}/64 fd00:8::{peer}\n", 3 - peer);
            guarded.push(IpAddr::from([0xfd00, 8, 0, 0, 0, 0, 0, peer.into()]).into());
        }
        routes.extend(self.remote_net.iter().map(|net| match net {
            IpNet::V4(net) => format!("route {} {}\n", net.addr(), net.netmask()),
            IpNet::V6(net) => format!("route-ipv6 {net}\n"),
        }));
        let edits = vec![("keepalive ", routes + "keepalive ")];
        Ok(Tunnel {
            edits,
            guarded,
            allowed: vec![r#"oifname "tun-qkd*" accept"#.into()],
        })
    }
}

fn or_example(nets: &[IpNet], site: u8) -> Vec<IpNet> {
    match nets {
        [] => vec![IpNet::new_assert([10, site, 0, 0].into(), 16)],
        _ => nets.to_vec(),
    }
}

fn check_addresses(local: IpAddr, remote: IpAddr) -> Result<()> {
    ensure!(
        local != remote && family(local) == family(remote),
        "the tunnel would run from {local} to {remote}; give a --local-address and a \
         --remote-address that differ, of one IP version",
    );
    Ok(())
}

/// The guard would cut this end off from anything inside the guarded networks.
fn check_outside(needed: impl Iterator<Item = IpNet>, guarded: &[IpNet]) -> Result<()> {
    for needed in needed {
        for net in guarded {
            ensure!(
                !net.contains(&needed),
                "{needed} must be reached outside the tunnel, but the remote network {net} holds \
                 it; give each --remote-net so that it leaves that out",
            );
        }
    }
    Ok(())
}

fn list(nets: &[IpNet]) -> String {
    Vec::from_iter(nets.iter().map(IpNet::to_string)).join(", ")
}

/// What nftables calls the address's IP version.
fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}

impl Tunnel {
    /// The guard's files in `dir`, with their contents.
    pub(super) fn files(&self, dir: &Path) -> [(PathBuf, Vec<u8>); 3] {
        self.parts(dir).map(|(path, _, text)| (path, text.into()))
    }

    /// What to do with those files.
    pub(super) fn advice(&self, dir: &Path) -> Result<String> {
        let mut text = format!(
            "Install the guard, which needs nftables. It lets only the tunnel reach {}:\n",
            list(&self.guarded),
        );
        for (path, place, _) in self.parts(dir) {
            text += &format!(
                "  sudo install -D -m 644 -t {place} {}\n",
                shell_word(&path)?
            );
        }
        let name = self.name();
        text += &format!("  sudo systemctl enable {name} && sudo systemctl restart {name}\n");
        Ok(text
            + "A network that you write into the recipe by hand is not guarded. Run this again with \
                   --remote-net instead.")
    }

    /// Each file, the directory to install it in, and its text.
    fn parts(&self, dir: &Path) -> [(PathBuf, &'static str, String); 3] {
        let path = |extension| dir.join(self.name()).with_extension(extension);
        let apply = format!("/usr/sbin/nft -f {GUARDS}/{}.nft", self.name());
        [
            (path("nft"), GUARDS, self.rules()),
            (path("service"), "/etc/systemd/system", unit(&apply)),
            (
                path("conf"),
                "/etc/systemd/system/nftables.service.d",
                drop_in(&apply),
            ),
        ]
    }

    /// Each of a hub's tunnels has a guard of its own.
    fn name(&self) -> String {
        format!("qkdkem-guard-{}", self.guarded[0]).replace(['.', ':', '/'], "-")
    }

    fn rules(&self) -> String {
        let name = self.name();
        let drop = |net: &IpNet| format!("{} daddr {net} counter drop", family(net.addr()));
        let rules = self
            .allowed
            .iter()
            .cloned()
            .chain(self.guarded.iter().map(drop));
        let rules = Vec::from_iter(rules).join("\n        ");
        format!(
            r#"# Written by `qkdkem init`, for `nft -f`. Packets for the other site take the tunnel or are dropped.
# The first two lines make it replace an earlier copy in one step.
table inet {name}
delete table inet {name}
table inet {name} {{
    chain guard {{
        # After NAT, which can take a packet out of an IPsec policy.
        type filter hook postrouting priority srcnat + 100;
        oifname "lo" accept
        {rules}
    }}
}}
"#
        )
    }
}

/// Stopping it leaves the rules in place.
fn unit(apply: &str) -> String {
    format!(
        "# Written by `qkdkem init`. It applies the guard before the network comes up.
[Unit]
Description=Keep the other site's packets inside the QKD tunnel
DefaultDependencies=no
Wants=network-pre.target
Before=network-pre.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={apply}

[Install]
WantedBy=sysinit.target
"
    )
}

fn drop_in(apply: &str) -> String {
    format!(
        "# Written by `qkdkem init`. nftables.service deletes every table when it starts, reloads or stops.
[Service]
ExecStartPost=-{apply}
ExecReload=-{apply}
ExecStopPost=-{apply}
"
    )
}
