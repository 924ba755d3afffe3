//! What the ranks of a group know of each other.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;

use crate::Transport;
use crate::error::cannot;
use crate::net::{Address, Listener, random};

/// Ranks are on one host if both fields agree.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Host {
    pub(crate) name: String,
    pub(crate) stack: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) host: Host,
    pub(crate) transport: Transport,
    pub(crate) silence: Duration,
    pub(crate) card: Card,
}

/// Where a rank listens, for one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) local: u128,
    pub(crate) tcp: SocketAddr,
}

impl Member {
    pub(crate) fn shares_memory_with(&self, other: &Self) -> bool {
        self.host == other.host && (self.transport, other.transport) == (Transport::Auto, Transport::Auto)
    }
}

pub(crate) struct Endpoint {
    pub(crate) card: Card,
    pub(crate) listeners: [Listener; 2],
}

impl Endpoint {
    pub(crate) fn bind(ip: IpAddr) -> Result<Self> {
        let bind = || -> std::io::Result<Self> {
            let (local, tcp) =
                (u128::from_le_bytes(random()?), Listener::bind(&Address::Tcp((ip, 0).into()))?);
            let card = Card { local, tcp: (ip, tcp.port()?).into() };
            Ok(Self { card, listeners: [Listener::bind(&Address::Local(local))?, tcp] })
        };
        bind().map_err(cannot(format!("listen on {ip}")))
    }
}
