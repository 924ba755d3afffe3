//! Copies a remote file to disk by parallel ranges, hashing it on the way.

use std::path::Path;
use std::sync::mpsc::sync_channel;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use weightplane_base::{Control, Phase, Result, for_each_parallel};

use super::HubError;
use super::tree::FileInfo;
use crate::local::LOCAL_DISK;
use crate::net::REMOTE_ACCESS;
use crate::{Backend, EntryKind, WRITE_ALIGN};

/// Each thread holds one.
const RANGE: u64 = 6 << 20;

/// Makes `destination` appear only if what `read_at` gives has the size and hash in `info`.
pub(super) fn download(
    shown: &str,
    info: &FileInfo,
    read_at: impl Fn(u64, &mut [u8]) -> Result<()> + Sync,
    destination: &Path,
    phase: &Phase<'_>,
    control: &Control,
) -> Result<()> {
    let stage = LOCAL_DISK.stage(destination, EntryKind::File, true)?;
    let file = stage.create("", info.size)?;

    // The hash needs the bytes in order, so each range hands the hasher on to the next.
    let (first, mut last) = sync_channel(1);
    let _ = first.send(hasher(info));
    let ranges = (0..info.size).step_by(RANGE as usize).map(|offset| {
        let (to_next, next) = sync_channel(1);
        (offset, std::mem::replace(&mut last, next), to_next)
    });
    let threads = control.threads_or(REMOTE_ACCESS.depth);
    for_each_parallel(ranges, threads, control, |buffer: &mut Vec<u8>, (offset, from_previous, to_next)| {
        let bytes = aligned(buffer, RANGE.min(info.size - offset) as usize);
        read_at(offset, bytes)?;
        file.write_at(offset, bytes)?;
        phase.advance(bytes.len() as u64);
        // The chain breaks only where another range has failed, and that one reports it.
        if let Ok(mut hasher) = from_previous.recv() {
            hasher.update(bytes);
            let _ = to_next.send(hasher);
        }
        Ok(())
    })?;

    let found = last.try_recv().map(|hasher| hex::encode(hasher.finish())).unwrap_or_default();
    if info.hash() != Some(&found) {
        let expected = info.hash().unwrap_or_default().into();
        return Err(HubError::WrongHash { path: shown.into(), expected, found }.into());
    }
    file.finish()?;
    stage.commit()
}

fn hasher(info: &FileInfo) -> Context {
    if info.lfs_sha256.is_some() {
        return Context::new(&SHA256);
    }
    let mut git = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    git.update(format!("blob {}\0", info.size).as_bytes());
    git
}

/// `len` bytes of `buffer`, placed so that they can be written straight to the disk.
fn aligned(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    buffer.resize(len + WRITE_ALIGN, 0);
    let start = buffer.as_ptr().addr().wrapping_neg() % WRITE_ALIGN;
    &mut buffer[start..][..len]
}
