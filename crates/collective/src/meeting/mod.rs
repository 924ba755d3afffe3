//! How ranks that know nothing of each other become a group.

mod board;
mod star;

use std::net::{IpAddr, Ipv4Addr};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weightplane_base::Result;

pub(crate) use self::board::Board;
pub(crate) use self::star::Star;
use crate::error::{broken, cannot, named, usage};
use crate::member::{Endpoint, Host, Member};
use crate::net::handshake::Pass;
use crate::net::{interface, random};
use crate::{GroupError, GroupOptions};

/// A slow way for all ranks to hear each other, which only members can use.
pub(crate) trait Meeting {
    /// What every rank said, by rank.
    fn gather(&mut self, own: String) -> Result<Vec<String>>;
}

/// All that a group is made from.
pub(crate) struct Roster {
    pub(crate) rank: usize,
    pub(crate) members: Vec<Member>,
    pub(crate) pass: Pass,
    pub(crate) endpoint: Endpoint,
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    host: Host,
    /// This rank's address, if it could tell before it knew of the others.
    address: Option<IpAddr>,
    /// A hash of the order of hosts.
    order: String,
    /// This rank's part of the group's key.
    salt: u128,
}

/// `master` names a host of the job.
pub(crate) fn meet(
    meeting: &mut impl Meeting,
    rank: usize,
    master: Option<&str>,
    options: &GroupOptions,
) -> Result<Roster> {
    let host =
        Host { name: options.host.clone().unwrap_or_else(interface::host_name), stack: interface::stack()? };
    let address = match &options.interface {
        Some(interface) => Some(interface::address_of(interface)?),
        None => master.and_then(|master| interface::route_to(interface::resolve(master).ok()?)),
    };
    let order = blake3::hash(options.hosts.join(",").as_bytes()).to_hex()[..16].to_owned();
    let salt = u128::from_le_bytes(random().map_err(cannot("draw a key"))?);
    let all = gather(meeting, &Introduction { host: host.clone(), address, order, salt })?;
    if let Some(other) = all.iter().position(|each| each.order != all[0].order) {
        let message = format!("ranks 0 and {other} were given different orders of hosts");
        return Err(GroupError::Disagreement(message).into());
    }

    // A rank that cannot listen says so, or the others would wait for it.
    let endpoint = choose_address(&all, rank).and_then(Endpoint::bind);
    let (transport, silence) = (options.transport, options.silence);
    let own = endpoint.as_ref().map(|endpoint| Member { host, transport, silence, card: endpoint.card });
    let members = gather(meeting, &own.map_err(|error| format!("rank {rank} cannot join: {error}")))?;
    let endpoint = endpoint?;
    let members = members.into_iter().collect::<Result<Vec<_>, _>>().map_err(broken)?;

    let salts: Vec<_> = all.iter().map(|each| each.salt).collect();
    let pass =
        Pass::new(bytemuck::cast_slice(&salts), options.secret.as_deref().unwrap_or_default().as_bytes());
    Ok(Roster { rank, members, pass, endpoint })
}

fn gather<T: Serialize + DeserializeOwned>(meeting: &mut impl Meeting, own: &T) -> Result<Vec<T>> {
    let all = meeting.gather(serde_json::to_string(own).map_err(cannot("describe this rank"))?)?;
    let read = |(rank, text): (usize, &String)| {
        serde_json::from_str(text).map_err(cannot(format!("understand rank {rank}; is its release the same")))
    };
    all.iter().enumerate().map(read).collect()
}

/// On the master's own host its name often means loopback, so there the route to another host decides.
fn choose_address(all: &[Introduction], rank: usize) -> Result<IpAddr> {
    let own = &all[rank];
    let remote = || all.iter().filter(|other| other.host.stack != own.host.stack);
    if remote().next().is_none() {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let by_address = || remote().find_map(|other| interface::route_to(other.address?));
    let by_name = || interface::route_to(interface::resolve(&remote().next()?.host.name).ok()?);
    own.address.or_else(by_address).or_else(by_name).ok_or_else(|| {
        usage(format!(
            "no interface of {} is known to reach the other hosts; set WEIGHTPLANE_INTERFACE",
            own.host.name
        ))
    })
}

fn absent(ranks: &[usize], options: &GroupOptions) -> String {
    format!("{} did not join the group within {:?}", named(ranks), options.timeout)
}
