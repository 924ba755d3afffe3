//! NeMo's archives: a tar of a `torch.save` file, a config and a tokenizer's files.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;
use weightplane_base::{Control, Error, Result};
use weightplane_plan::{Inventory, SideFile};
use weightplane_storage::{Blob, StorageError, TEXT_LIMIT, spool};

use crate::file::read_start;
use crate::region::{check_reaches, read_ranges, recover};
use crate::{FormatError, TorchError, limits, side_files, torch};

const WEIGHTS: &str = "model_weights.ckpt";
pub(crate) const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// Whether a file that starts with `start` is a tar archive.
pub(crate) fn is_start(start: &[u8]) -> bool {
    start.get(257..262) == Some(b"ustar")
}

/// Unpacks an archive from before NeMo 1.7, since a compressed one cannot be read by range.
pub(crate) fn gunzip(blob: &dyn Blob, control: &Control) -> Result<Arc<dyn Blob>> {
    blob.prepare_full_read(control)?;
    let packed = BufReader::with_capacity(blob.access().window as usize, Sequential { blob, position: 0 });
    let unpacked =
        spool(blob.name(), MultiGzDecoder::new(packed), limits::expanded_bytes(blob.size()).most, control)
            .map_err(|error| explain_unpacking(blob.name(), error))?;
    if is_start(&read_start(&*unpacked)?) {
        return Ok(unpacked);
    }
    let what = "compressed with gzip, and not a NeMo archive; decompress it with `gunzip`";
    Err(FormatError::NotWeights { path: blob.name().into(), what }.into())
}

/// The decoder reports a bad archive as a failure to read.
fn explain_unpacking(path: &str, error: Error) -> Error {
    let Some(StorageError::Io { action: "unpack", cause, .. }) = error.downcast_ref() else { return error };
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => TorchError::CutOff { path: path.into() }.into(),
        _ => TorchError::Archive { path: path.into(), kind: "gzip", cause: cause.to_string() }.into(),
    }
}

/// A blob from start to end.
struct Sequential<'a> {
    blob: &'a dyn Blob,
    position: u64,
}

impl Read for Sequential<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = (self.blob.size() - self.position).min(out.len() as u64) as usize;
        self.blob.read_at(self.position, &mut out[..count]).map_err(io::Error::other)?;
        self.position += count as u64;
        Ok(count)
    }
}

/// Adds the tensors under `key`, and the side files, of the archive `blob`.
pub(crate) fn add_file(inventory: &mut Inventory, blob: &Arc<dyn Blob>, key: Option<&str>) -> Result<()> {
    let mut members = list(&**blob)?;
    check_kind(blob.name(), &members)?;
    let what = "a tar archive, but not NeMo's: it has no model_weights.ckpt; unpack it first";
    let weights =
        members.remove(WEIGHTS).ok_or(FormatError::NotWeights { path: blob.name().into(), what })?;
    torch::add_file(inventory, blob, weights, key)?;
    for (name, range) in members {
        if side_files::is_side_file(&name) {
            let (blob, path) = (blob.clone(), format!("{name} in {}", blob.name()));
            let read = move || match range.end - range.start {
                len if len > TEXT_LIMIT => {
                    Err(StorageError::TooLarge { path: path.clone(), len, limit: TEXT_LIMIT }.into())
                }
                _ => Ok(read_ranges(&*blob, std::slice::from_ref(&range))?.swap_remove(0)),
            };
            side_files::insert(&mut inventory.catalog, SideFile::new(&name, read));
        } else {
            inventory.catalog.left_out.push(name);
        }
    }
    Ok(())
}

/// Refuses the archives whose weights are not one whole file.
fn check_kind(path: &str, members: &BTreeMap<String, Range<u64>>) -> Result<()> {
    let has = |start: &str| members.keys().any(|name| name.starts_with(start));
    let (what, remedy) = if has("mp_rank_") || has("tp_rank_") {
        ("a model-parallel NeMo archive", "have NeMo merge its ranks into one")
    } else if has("model_weights/") || has("weights/") {
        (
            "a NeMo archive with sharded weights",
            "unpack it and, if they are in torch_dist form, name their folder",
        )
    } else if has("pickle") && has("storages") {
        ("in the tar form that torch wrote until 2017", "load it with torch and save it again")
    } else {
        return Ok(());
    };
    Err(TorchError::UnsupportedArchive { path: path.into(), what, remedy }.into())
}

/// Where each plain file is. Of two with one name the later counts, as when a tar is unpacked.
fn list(blob: &dyn Blob) -> Result<BTreeMap<String, Range<u64>>> {
    let explain = |error| {
        recover(error, |cause| {
            TorchError::Archive { path: blob.name().into(), kind: "tar", cause: cause.to_string() }.into()
        })
    };
    let mut archive = tar::Archive::new(Cursor { blob, position: 0, bytes_read: 0 });
    let mut members = BTreeMap::new();
    for member in archive.entries_with_seek().map_err(explain)? {
        let member = member.map_err(explain)?;
        let start = member.raw_file_position();
        let range = start..start.saturating_add(member.size());
        if member.header().entry_type().is_file() {
            check_reaches(blob, range.end)?;
            let name = String::from_utf8_lossy(&member.path_bytes()).trim_start_matches("./").to_owned();
            members.insert(name, range);
        }
    }
    Ok(members)
}

/// A blob as the tar library reads it: headers only, seeking over the data.
struct Cursor<'a> {
    blob: &'a dyn Blob,
    position: u64,
    bytes_read: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let end = self.position.saturating_add(out.len() as u64);
        self.bytes_read += out.len() as u64;
        // A whole archive ends in blocks of zeros, so no header lies at the very end.
        check_reaches(self.blob, end)
            .and_then(|()| limits::TAR_HEADER_BYTES.check(self.blob.name(), self.bytes_read))
            .and_then(|()| self.blob.read_at(self.position, out))
            .map_err(io::Error::other)?;
        self.position = end;
        Ok(out.len())
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(step) => self.position.saturating_add_signed(step),
            SeekFrom::End(step) => self.blob.size().saturating_add_signed(step),
        };
        Ok(self.position)
    }
}
