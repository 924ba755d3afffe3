//! TCP and Unix sockets as one type, for the reactor's thread.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::fork::Private;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Far above the list of members of the largest group.
const MAX_MESSAGE: usize = 256 << 20;

#[derive(Clone, Debug)]
pub(crate) enum Address {
    /// An abstract Unix socket, which leaves no file behind.
    Local(u128),
    Tcp(SocketAddr),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(name) => write!(f, "@weightplane-{name:032x}"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

impl Address {
    fn open(&self) -> io::Result<(Private, SocketAddrAny)> {
        let address: SocketAddrAny = match self {
            Self::Local(_) => SocketAddrUnix::new_abstract_name(&self.to_string().as_bytes()[1..])?.into(),
            Self::Tcp(address) => (*address).into(),
        };
        let socket =
            Private::new(net::socket_with(address.address_family(), SocketType::STREAM, FLAGS, None)?);
        if matches!(self, Self::Tcp(_)) {
            // Accepted sockets inherit this.
            sockopt::set_tcp_nodelay(&socket, true)?;
        }
        if matches!(self, Self::Tcp(address) if address.ip().is_loopback()) {
            // Loopback is never congested, and BBR's pacing can halve its speed. Any other choice works too.
            let _ = sockopt::set_tcp_congestion(&socket, "reno");
        }
        Ok((socket, address))
    }
}

fn register(socket: Private) -> io::Result<AsyncFd<Private>> {
    // SAFETY: a `Private` owns its descriptor, and keeps it open and the same until it is dropped.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

pub(crate) struct Listener(Private);

impl Listener {
    pub(crate) fn bind(address: &Address) -> io::Result<Self> {
        let (socket, address) = address.open()?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    pub(crate) fn port(&self) -> io::Result<u16> {
        Ok(SocketAddr::try_from(net::getsockname(&self.0)?)?.port())
    }

    /// Runs `greet` on each connection as a task of its own, so that none can hold up another. Of more
    /// than `limit` tasks the oldest is dropped, so that strays cannot use up the descriptors.
    pub(crate) async fn serve<Greeting: Future<Output = io::Result<()>> + Send + 'static>(
        self,
        limit: usize,
        greet: impl Fn(Socket) -> Greeting,
    ) -> io::Result<()> {
        let listener = register(self.0)?;
        let (mut tasks, mut oldest_first) = (tokio::task::JoinSet::new(), std::collections::VecDeque::new());
        loop {
            let accepted = listener.async_io(Interest::READABLE, |fd| Ok(net::accept_with(fd, FLAGS)?)).await;
            match accepted.and_then(|socket| register(Private::new(socket))) {
                Ok(socket) => oldest_first.push_back(tasks.spawn(greet(Socket(socket)))),
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
            while tasks.try_join_next().is_some() {}
            oldest_first.retain(|task| !task.is_finished());
            if oldest_first.len() > limit {
                oldest_first.pop_front().inspect(|task| task.abort());
            }
        }
    }
}

pub(crate) struct Socket(AsyncFd<Private>);

impl Socket {
    pub(crate) async fn connect(address: &Address) -> io::Result<Self> {
        let (socket, address) = address.open()?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(cause) => return Err(cause.into()),
        }
        let socket = register(socket)?;
        socket.writable().await?.retain_ready();
        sockopt::socket_error(&socket)??;
        Ok(Self(socket))
    }

    pub(crate) fn into_inner(self) -> Private {
        self.0.into_inner()
    }

    pub(crate) fn is_local(&self) -> bool {
        sockopt::socket_domain(&self.0) == Ok(AddressFamily::UNIX)
    }

    /// Whether the other end is a process of this user, on this host.
    pub(crate) fn is_own_user(&self) -> bool {
        self.is_local()
            && sockopt::socket_peercred(&self.0).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
    }

    pub(crate) async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = |fd: &Private| Ok(net::send(fd, bytes, SendFlags::NOSIGNAL)?);
            bytes = &bytes[self.0.async_io(Interest::WRITABLE, send).await?..];
        }
        Ok(())
    }

    async fn fill(&self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.0.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut *bytes)?)).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                read => bytes = &mut bytes[read..],
            }
        }
        Ok(())
    }

    pub(crate) async fn read<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).await?;
        Ok(bytes)
    }

    pub(crate) async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        self.write(&[&(json.len() as u32).to_le_bytes(), &json[..]].concat()).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let len = u32::from_le_bytes(self.read().await?) as usize;
        if len > MAX_MESSAGE {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut json = vec![0; len];
        self.fill(&mut json).await?;
        Ok(serde_json::from_slice(&json)?)
    }

    pub(crate) async fn send_file(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        let send = |fd: &Private| {
            let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&files));
            Ok(net::sendmsg(fd, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    pub(crate) async fn receive_file(&self) -> io::Result<OwnedFd> {
        let receive = |fd: &Private| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            net::recvmsg(fd, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            file.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
        };
        self.0.async_io(Interest::READABLE, receive).await
    }
}
