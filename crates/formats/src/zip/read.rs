//! Finds the entries of an archive.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io;

use rawzip::{CompressionMethod, ErrorKind, ReaderAt, ZipLocator};
use weightplane_base::{Error, Result};
use weightplane_storage::StorageError;

use super::{ALIGN, LOCAL_HEADER_LEN, MAGIC};
use crate::region::{Region, read_ranges, recover};
use crate::{TorchError, limits};

/// The end record, with the longest comment that it can have.
const MAX_END_RECORD: u64 = 22 + u16::MAX as u64;
const MAX_DIRECTORY_READ: u64 = 16 << 20;

/// The data of one entry.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// Where it starts in the blob.
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) crc: u32,
}

impl Entry {
    /// Torch writes zeros when told not to compute CRCs.
    pub(crate) fn has_crc(&self) -> bool {
        self.crc != 0
    }

    pub(super) fn check_crc(&self, path: &str, found: u32) -> Result<()> {
        if found == self.crc || !self.has_crc() {
            return Ok(());
        }
        let (start, end) = (self.offset, self.offset + self.len);
        let (expected, found) = (self.crc.into(), found.into());
        Err(StorageError::Checksum { path: path.into(), start, end, expected, found }.into())
    }

    /// Reads and checks an entry of the archive in `region`.
    pub(crate) fn read<'a>(&self, region: &'a Region<'_>) -> Result<Cow<'a, [u8]>> {
        let start = self.offset - region.start;
        let bytes = region.read(start..start + self.len)?;
        self.check_crc(region.name(), crc32fast::hash(&bytes))?;
        Ok(bytes)
    }
}

/// An entry as the directory gives it, which says where its header is, but not its data.
struct Record {
    name: String,
    header: u64,
    /// Where the next entry, or else the directory, starts.
    next: u64,
    len: u64,
    crc: u32,
    has_descriptor: bool,
}

/// The entries of the archive that fills `region`, by name. They lie inside it and apart.
pub(crate) fn entries(region: &Region<'_>) -> Result<HashMap<String, Entry>> {
    let records = read_directory(region)?;
    let starts = match records.iter().map(start_as_torch_lays_out).collect() {
        Some(starts) => starts,
        None => starts_from_local_headers(region, &records)?,
    };
    let mut entries = HashMap::with_capacity(records.len());
    for (Record { name, next, len, crc, .. }, start) in records.into_iter().zip(starts) {
        if start.saturating_add(len) > next {
            return Err(damaged(region, format!("entry {name:?} runs into what follows it")));
        }
        if entries.contains_key(&name) {
            return Err(damaged(region, format!("it has two entries named {name:?}")));
        }
        entries.insert(name, Entry { offset: region.start + start, len, crc });
    }
    Ok(entries)
}

/// The records, in the order of their entries.
fn read_directory(region: &Region<'_>) -> Result<Vec<Record>> {
    let path = region.name();
    let explain = |error: rawzip::Error| match error.into_kind() {
        ErrorKind::MissingEndOfCentralDirectory | ErrorKind::Eof => {
            TorchError::CutOff { path: path.into() }.into()
        }
        ErrorKind::IO(error) => recover(error, |cause| damaged(region, cause)),
        cause => damaged(region, cause),
    };
    let mut buffer = vec![0; region.len.clamp(1 << 10, MAX_END_RECORD) as usize];
    let locator = ZipLocator::new().max_search_space(MAX_END_RECORD);
    let archive = locator.locate_in_reader(region, &mut buffer, region.len).map_err(|(_, e)| explain(e))?;
    let directory = archive.directory_offset().min(region.len);
    limits::ITEMS.check(path, archive.entries_hint())?;
    limits::ZIP_DIRECTORY_BYTES.check(path, region.len - directory)?;

    buffer.resize(buffer.len().max((region.len - directory).min(MAX_DIRECTORY_READ) as usize), 0);
    let mut listing = archive.entries(&mut buffer);
    let mut records = Vec::new();
    while let Some(record) = listing.next_entry().map_err(explain)? {
        let name = String::from_utf8_lossy(record.file_path().as_ref()).into_owned();
        let len = record.compressed_size_hint();
        if record.compression_method() != CompressionMethod::STORE || record.flags().is_encrypted() {
            return Err(TorchError::Compressed { path: path.into(), entry: name }.into());
        }
        if len != record.uncompressed_size_hint() || record.local_header_offset() > directory {
            return Err(damaged(region, format!("the size or place of entry {name:?} is impossible")));
        }
        let (header, has_descriptor) = (record.local_header_offset(), record.flags().has_data_descriptor());
        records.push(Record { name, header, next: directory, len, crc: record.crc32(), has_descriptor });
        limits::ITEMS.check(path, records.len() as u64)?;
    }
    records.sort_by_key(|record| record.header);
    for index in 1..records.len() {
        records[index - 1].next = records[index].header;
    }
    Ok(records)
}

/// Torch puts nothing between entries but a descriptor, and pads each header to the next aligned
/// byte. If every record fits that, the data is found without a read for each local header.
fn start_as_torch_lays_out(record: &Record) -> Option<u64> {
    /// The longest zip64 field, and the padding field with its own header.
    const MAX_EXTRA: u64 = 28 + 4 + ALIGN - 1;
    if record.len == 0 {
        return Some(record.header);
    }
    let extra = record.header + LOCAL_HEADER_LEN + record.name.len() as u64;
    let start = |descriptor: u64| record.next.checked_sub(record.len)?.checked_sub(descriptor);
    let fits = |start: &u64| start.is_multiple_of(ALIGN) && (extra..=extra + MAX_EXTRA).contains(start);
    [16, 24].into_iter().filter_map(start).find(fits).filter(|_| record.has_descriptor)
}

fn starts_from_local_headers(region: &Region<'_>, records: &[Record]) -> Result<Vec<u64>> {
    let place =
        |record: &Record| region.start + record.header..region.start + record.header + LOCAL_HEADER_LEN;
    let headers = read_ranges(region.blob, &records.iter().map(place).collect::<Vec<_>>())?;
    let start = |(record, header): (&Record, Vec<u8>)| {
        if !header.starts_with(MAGIC) {
            return Err(damaged(region, format!("entry {:?} is not where its directory says", record.name)));
        }
        let length = |at: usize| u64::from(u16::from_le_bytes([header[at], header[at + 1]]));
        let (name, extra) = (length(26), length(28));
        Ok(record.header + LOCAL_HEADER_LEN + name + extra)
    };
    records.iter().zip(headers).map(start).collect()
}

fn damaged(region: &Region<'_>, cause: impl ToString) -> Error {
    TorchError::Archive { path: region.name().into(), kind: "zip", cause: cause.to_string() }.into()
}

impl ReaderAt for Region<'_> {
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let range = offset.min(self.len)..offset.saturating_add(out.len() as u64).min(self.len);
        let bytes = self.read(range).map_err(io::Error::other)?;
        out[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}
