//! The `[[peer]]` sections, and the flows that their KMEs allow.

use std::collections::HashMap;

use qkdkem_hybrid::expansion::MAX_EXEMPT;
use toml::Spanned;

use super::{File, optional};
use crate::Error;
use crate::settings::flows::no_server_flow_in_004;
use crate::settings::shape::{Peer, Top};
use crate::settings::{DEFAULT_KME, Flow, PeerSettings, Rate, Settings};

const MAX_PEERS: usize = 10_000;

impl File<'_> {
    pub(super) fn peers(&self, top: &Top, settings: &mut Settings) -> Result<(), Error> {
        // The peer that has each name at each KME.
        let mut owners = HashMap::new();
        for table in top.peer.iter().flat_map(|peers| &peers.0) {
            let peer = self.peer(table, settings)?;
            if let Some(kme) = settings.kme(&peer.kme) {
                let id = &peer.kme_sae_id;
                let owner = match *id == kme.sae_id {
                    true => Some("this host".to_owned()),
                    false => owners.insert(
                        (peer.kme.clone(), id.clone()),
                        format!("the peer {:?}", peer.sae_id),
                    ),
                };
                if let Some(owner) = owner {
                    let mistake = format!(
                        "{id:?} is already the name of {owner} at [{}]; correct `kme` or `kme_sae_id`",
                        kme.section()
                    );
                    let line = table.kme_sae_id.as_ref().unwrap_or(&table.sae_id);
                    return Err(self.error(line, mistake));
                }
            }
            settings.peers.push(peer);
        }
        Ok(())
    }

    fn peer(&self, table: &Peer, settings: &Settings) -> Result<PeerSettings, Error> {
        let sae_id = self.sae_id(&table.sae_id)?;
        let mistake = if sae_id == settings.sae_id {
            format!("{sae_id:?} is this host's own SAE ID; a [[peer]] names the other end")
        } else if settings.peers.position(&sae_id).is_some() {
            format!("the peer {sae_id:?} is listed twice; keep one")
        } else if settings.peers.len() == MAX_PEERS {
            format!(
                "there are more peers than the limit of {MAX_PEERS}; spread them over several hosts"
            )
        } else {
            let kme_sae_id = optional(&table.kme_sae_id, |id| self.sae_id(id))?;
            return Ok(PeerSettings {
                kme: self.kme_label(table, settings)?,
                kme_sae_id: kme_sae_id.unwrap_or_else(|| sae_id.clone()),
                sae_id,
                admission: optional(&table.admission, |keys| self.list(keys))?.unwrap_or_default(),
                key_budget: self.own_budget(table)?,
                is_exempt: self.is_exempt(table, settings)?,
            });
        };
        Err(self.error(&table.sae_id, mistake))
    }

    fn own_budget(&self, table: &Peer) -> Result<Option<Rate>, Error> {
        if let (None, Some(burst)) = (&table.keys_per_second, &table.burst) {
            let mistake = "a peer's own budget needs `keys_per_second` too; add it";
            return Err(self.error(burst, mistake));
        }
        optional(&table.keys_per_second, |it| self.rate(it, &table.burst))
    }

    fn kme_label(&self, table: &Peer, settings: &Settings) -> Result<String, Error> {
        let named = table.kme.as_ref();
        let label = named.map_or(DEFAULT_KME, |name| name.get_ref().trim());
        // A file without any KME is either for a provider with an agent, or refused later.
        if settings.kmes.is_empty() || settings.kmes.iter().any(|kme| kme.label == label) {
            return Ok(label.to_owned());
        }
        let choices = Vec::from_iter(settings.kmes.iter().map(|kme| format!("{:?}", kme.label)));
        let choices = choices.join(" or ");
        let mistake = match label {
            DEFAULT_KME => format!(
                "this peer uses [kme], which is missing or has no `url`; add that, or set kme = {choices}"
            ),
            _ => format!(
                "there is no KME called {label:?}; add its [kmes.NAME], or set kme = {choices}"
            ),
        };
        Err(self.error(named.unwrap_or(&table.sae_id), mistake))
    }

    fn is_exempt(&self, table: &Peer, settings: &Settings) -> Result<bool, Error> {
        let exemption = table.expansion.as_ref().filter(|it| !it.get_ref());
        if let Some(line) = exemption
            && settings.peers.iter().filter(|it| it.is_exempt).count() == MAX_EXEMPT
        {
            let mistake = format!(
                "more than {MAX_EXEMPT} peers are exempt from expansion; serve them from a host without [expansion]"
            );
            return Err(self.error(line, mistake));
        }
        Ok(exemption.is_some())
    }

    /// By default a client reaches its first peer, and a server accepts every peer.
    pub(super) fn flows(&self, top: &Top, settings: &mut Settings) -> Result<(), Error> {
        let lacks_server_flow = |peer| !settings.has_flow(peer, Flow::Server);
        let first = settings.peers.first().filter(|it| lacks_server_flow(it));
        // The section to blame, if no peer has the server flow.
        let obstacle = first
            .filter(|_| settings.peers.iter().all(lacks_server_flow))
            .and_then(|peer| Some(settings.kme(&peer.kme)?.section()));
        if first.is_some() {
            settings.flow = Flow::Client;
        }
        if obstacle.is_some() {
            settings.accept_flows = vec![Flow::Client];
        }

        let choices = [("server", Flow::Server), ("client", Flow::Client)];
        let flow =
            |name: &str, at: &Spanned<()>| match (self.choice(name, at, &choices)?, &obstacle) {
                (Flow::Server, Some(section)) => {
                    Err(self.error(at, no_server_flow_in_004(section)))
                }
                (flow, _) => Ok(flow),
            };
        if let Some(name) = &top.flow {
            settings.flow = flow(name.get_ref(), &Spanned::new(name.span(), ()))?;
        }
        if let Some(list) = &top.accept_flows {
            let (names, at) = (self.list::<String>(list)?, Spanned::new(list.span(), ()));
            let flows = names.iter().map(|name| flow(name, &at));
            settings.accept_flows = flows.collect::<Result<_, _>>()?;
        }
        Ok(())
    }
}
