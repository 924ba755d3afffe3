//! Each side proves that it knows the key, over fresh numbers from both. The caller goes first, so a
//! stranger who connects learns nothing to guess the secret from.

use std::io::{self, ErrorKind};

use super::{Socket, random};

/// Changes with anything that ranks send each other.
const PROTOCOL: &[u8; 8] = b"wplane01";

/// What opens a group's sockets.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    /// Sent in the open, to tell another job from a wrong secret.
    pub(crate) name: u128,
    pub(crate) key: [u8; 32],
}

/// Who calls whom, and for what.
pub(crate) type Intent = [u32; 3];

impl Pass {
    pub(crate) fn new(name: &[u8], secret: &[u8]) -> Self {
        let mut key = blake3::Hasher::new_derive_key("weightplane group key");
        key.update(blake3::hash(name).as_bytes()).update(secret);
        let name: [u128; 2] = bytemuck::cast(blake3::derive_key("weightplane group name", name));
        Self { name: name[0], key: *key.finalize().as_bytes() }
    }

    fn proof(&self, side: u8, intent: &[u8], nonces: [&[u8; 16]; 2]) -> blake3::Hash {
        blake3::keyed_hash(&self.key, &[&[side], intent, nonces[0], nonces[1]].concat())
    }

    /// Fails with `PermissionDenied` if the other side is of this job, but has another secret.
    pub(crate) async fn call(&self, socket: &Socket, intent: Intent) -> io::Result<()> {
        let (intent, own) = (bytemuck::bytes_of(&intent), random()?);
        socket.write(&[PROTOCOL, &self.name.to_le_bytes()[..], intent, &own].concat()).await?;
        let theirs = socket.read().await?;
        socket.write(self.proof(0, intent, [&own, &theirs]).as_bytes()).await?;
        // Hashes compare in constant time.
        let is_member = self.proof(1, intent, [&own, &theirs]) == socket.read::<32>().await?;
        if is_member { Ok(()) } else { Err(ErrorKind::PermissionDenied.into()) }
    }

    pub(crate) async fn answer(&self, socket: &Socket) -> io::Result<Intent> {
        if socket.read().await? != *PROTOCOL || socket.read().await? != self.name.to_le_bytes() {
            return Err(ErrorKind::InvalidData.into());
        }
        let (intent, theirs, own) = (socket.read::<12>().await?, socket.read().await?, random()?);
        socket.write(&own).await?;
        if self.proof(0, &intent, [&theirs, &own]) != socket.read::<32>().await? {
            socket.write(&[0; 32]).await?;
            return Err(ErrorKind::PermissionDenied.into());
        }
        socket.write(self.proof(1, &intent, [&theirs, &own]).as_bytes()).await?;
        Ok(bytemuck::cast(intent))
    }
}
