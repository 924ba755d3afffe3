//! Which host this is, and which of its addresses reaches another.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::os::unix::fs::MetadataExt;

use weightplane_base::Result;

use crate::error::{cannot, usage};

/// The same for processes that reach each other on loopback: one kernel, and one network namespace.
pub(crate) fn stack() -> Result<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").map_err(cannot("read /proc"))?;
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_err(cannot("read /proc"))?;
    Ok(format!("{}/{}", boot.trim(), namespace.ino()))
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The address of the interface with this name, or this address itself.
pub(crate) fn address_of(interface: &str) -> Result<IpAddr> {
    if let Ok(address) = interface.parse() {
        return Ok(address);
    }
    let addressed = |each: nix::ifaddrs::InterfaceAddress| {
        let address = each.address?;
        let six = || Some(address.as_sockaddr_in6()?.ip()).filter(|ip| !ip.is_unicast_link_local());
        let ip = address.as_sockaddr_in().map(|four| IpAddr::from(four.ip())).or(six().map(IpAddr::from))?;
        Some((each.interface_name, ip))
    };
    let all: Vec<_> =
        nix::ifaddrs::getifaddrs().map_err(cannot("list the interfaces"))?.filter_map(addressed).collect();
    all.iter().filter(|(name, _)| name == interface).map(|&(_, ip)| ip).min().ok_or_else(|| {
        let known: Vec<_> = all.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
        usage(format!(
            "this host has no interface {interface:?} with an address; it has {}",
            known.join(", ")
        ))
    })
}

/// IPv4 first, so that every host picks the same one.
pub(crate) fn resolve(host: &str) -> Result<IpAddr> {
    let found = (host.trim_matches(['[', ']']), 0)
        .to_socket_addrs()
        .map_err(cannot(format!("find host {host:?}")))?;
    found
        .map(|address| address.ip())
        .min_by_key(IpAddr::is_ipv6)
        .ok_or_else(|| usage(format!("{host:?} has no address")))
}

/// The address that packets to `other` would come from, unless that is loopback. Nothing is sent.
pub(crate) fn route_to(other: IpAddr) -> Option<IpAddr> {
    let any =
        if other.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((other, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|own| !own.is_loopback())
}
