//! The safetensors format: a length, a JSON header, and then packed tensors with no gaps.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use weightplane_base::Result;
use weightplane_plan::{Catalog, Content, Stream, TensorInfo, Wanted};
use weightplane_storage::{Blob, StorageError};
use weightplane_tensor::{Dtype, Shape};

use crate::{FormatError, json};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;
const METADATA: &str = "__metadata__";

/// What a file's header says.
pub struct Header {
    /// The free-text metadata.
    pub metadata: BTreeMap<String, String>,
    /// Each tensor and its offset in the file, in the file's order.
    pub tensors: Vec<(TensorInfo, u64)>,
}

/// Whether a file that starts with `start` is in this format.
pub(crate) fn is_start(start: &[u8]) -> bool {
    // Text has no zero bytes, and the length of any header has four.
    start.get(4..8) == Some(&[0; 4]) && start[8..].trim_ascii_start().first().is_none_or(|&byte| byte == b'{')
}

/// Reads the header, and checks that its tensors fill the rest of the file exactly.
pub fn read_header(blob: &dyn Blob) -> Result<Header> {
    let path = || blob.name().to_owned();
    let truncated = |expected| StorageError::Truncated { path: path(), expected, found: blob.size() };
    let mut len = [0; 8];
    blob.read_at(0, &mut len)?;
    let len = u64::from_le_bytes(len);
    if len > MAX_HEADER {
        return Err(FormatError::HeaderTooLarge { path: path(), len, limit: MAX_HEADER }.into());
    }
    let data_start = 8 + len;
    if data_start > blob.size() {
        return Err(truncated(data_start).into());
    }
    let mut text = vec![0; len as usize];
    blob.read_at(8, &mut text)?;
    let RawHeader { metadata, mut entries } = json::parse(&text, blob.name(), "safetensors file")?;
    drop(text);

    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let mut tensors = Vec::with_capacity(entries.len());
    let mut expected = 0;
    for (name, RawEntry { dtype, shape, data_offsets: (start, end) }) in entries {
        let info = TensorInfo::new(name, dtype, shape)?;
        if end.checked_sub(start) != Some(info.bytes) {
            let (tensor, expected) = (info.name, info.bytes);
            return Err(FormatError::WrongExtent { path: path(), tensor, expected, start, end }.into());
        }
        if start != expected {
            return Err(FormatError::NotTiled { path: path(), tensor: info.name, start, expected }.into());
        }
        tensors.push((info, data_start.saturating_add(start)));
        expected = end;
    }
    match (blob.size() - data_start).checked_sub(expected) {
        Some(0) => Ok(Header { metadata, tensors }),
        Some(extra) => Err(FormatError::TrailingBytes { path: path(), extra }.into()),
        None => Err(truncated(data_start.saturating_add(expected)).into()),
    }
}

/// Lays out a file that holds `pieces` as tensors of their own, with the catalog's metadata.
/// Wider dtypes come first, which aligns every tensor, and then names decide.
pub fn stream(catalog: &Catalog, mut pieces: Vec<Wanted>) -> Result<Stream> {
    pieces.sort_by_key(|wanted| (Reverse(catalog.tensors[wanted.tensor].dtype.bits()), wanted.tensor));
    let mut header = Vec::with_capacity(64 + 100 * pieces.len());
    header.extend(b"\0\0\0\0\0\0\0\0{");
    if !catalog.metadata.is_empty() {
        json::append(&mut header, METADATA);
        header.push(b':');
        json::append(&mut header, &catalog.metadata);
        header.push(b',');
    }
    let mut start = 0u64;
    for wanted in &pieces {
        let info = &catalog.tensors[wanted.tensor];
        if info.name == METADATA {
            return Err(FormatError::ReservedName.into());
        }
        let end = start.saturating_add(wanted.bytes);
        json::append(&mut header, &info.name);
        header.push(b':');
        json::append(
            &mut header,
            &RawEntry { dtype: info.dtype, shape: wanted.shape(catalog), data_offsets: (start, end) },
        );
        header.push(b',');
        start = end;
    }
    header.pop_if(|last| *last == b',');
    header.push(b'}');
    header.resize(header.len().next_multiple_of(8), b' ');
    let len = header.len() as u64 - 8;
    if len > MAX_HEADER {
        return Err(FormatError::HeaderTooLarge { path: "the output".into(), len, limit: MAX_HEADER }.into());
    }
    header[..8].copy_from_slice(&len.to_le_bytes());

    let mut stream = Stream::with_capacity(pieces.len() + 1);
    stream.push(Content::Bytes(header), 1);
    stream.extend(pieces);
    Ok(stream)
}

#[derive(Deserialize, serde::Serialize)]
struct RawEntry {
    dtype: Dtype,
    shape: Shape,
    data_offsets: (u64, u64),
}

/// The header as a list, so that a repeated name is seen and not overwritten.
#[derive(Default)]
struct RawHeader {
    metadata: BTreeMap<String, String>,
    entries: Vec<(String, RawEntry)>,
}

impl<'de> Deserialize<'de> for RawHeader {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for RawHeader {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from tensor names to their dtypes, shapes and offsets")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                self.entries.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}
