//! Sockets, and who may connect to them.

pub(crate) mod fork;
pub(crate) mod handshake;
pub(crate) mod interface;
mod reactor;
mod socket;

pub(crate) use reactor::Reactor;
pub(crate) use socket::{Address, Listener, Socket};

pub(crate) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| std::io::Error::other(cause.to_string()))?;
    Ok(bytes)
}
