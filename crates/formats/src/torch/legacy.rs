//! The form from before torch 1.6: five pickles in a row, and then each storage after its length.

use std::collections::HashMap;

use weightplane_base::Result;

use super::view::Storage;
use crate::pickle::{Pickle, Value};
use crate::region::Region;
use crate::zip::Entry;
use crate::{FormatError, TorchError, limits};

const MAGIC_NUMBER: i128 = 0x1950_a86a_20f9_469c_fc6c;
const VERSION: u64 = 1001;
const LENGTH_BYTES: u64 = 8;

/// Whether a file that starts with `start` is in this form.
pub(super) fn is_start(start: &[u8]) -> bool {
    Pickle::parse(start, "").is_ok_and(|first| first.root().int() == Some(MAGIC_NUMBER))
}

/// Hands `work` what was saved, and where each storage is by its key.
pub(super) fn read<T>(
    region: &Region<'_>,
    work: impl FnOnce(&Pickle<'_>, &HashMap<&str, Entry>) -> Result<T>,
) -> Result<T> {
    let path = region.name();
    // Nothing says how long the pickles are, so ever more of the file is tried.
    let mut len = region.head.len() as u64;
    loop {
        let bytes = region.read(0..len)?;
        if let Some(pickles) = parse_all(&bytes, path)? {
            let start = pickles.iter().map(|pickle| pickle.len).sum();
            let [_magic, version, system, saved, keys] = &pickles;
            if version.root().uint() != Some(VERSION) {
                return Err(TorchError::Malformed { path: path.into(), part: "its version".into() }.into());
            }
            if system.root().field("little_endian").and_then(Value::bool) == Some(false) {
                return Err(TorchError::BigEndian { path: path.into() }.into());
            }
            return work(saved, &place_storages(region, saved, keys.root(), start)?);
        }
        if len == region.len {
            return Err(TorchError::CutOff { path: path.into() }.into());
        }
        limits::PICKLE_BYTES.check(path, len + 1)?;
        len = (4 * len).min(region.len).min(limits::PICKLE_BYTES.most);
    }
}

fn parse_all<'a>(mut bytes: &'a [u8], path: &str) -> Result<Option<[Pickle<'a>; 5]>> {
    let mut pickles = Vec::new();
    while pickles.len() < 5
        && let Some(pickle) = Pickle::parse_if_whole(bytes, path)?
    {
        bytes = &bytes[pickle.len as usize..];
        pickles.push(pickle);
    }
    Ok(pickles.try_into().ok())
}

/// The pickle repeats each storage's length, so the lengths in the file need not be fetched one by
/// one. That they add up to the file's size shows that the two agree.
fn place_storages<'a>(
    region: &Region<'_>,
    saved: &'a Pickle<'_>,
    keys: Value<'a>,
    mut position: u64,
) -> Result<HashMap<&'a str, Entry>> {
    let malformed =
        || TorchError::Malformed { path: region.name().into(), part: "its list of storages".into() };
    let mut lengths: HashMap<_, _> =
        saved.values().filter_map(Storage::of).map(|storage| (storage.key, storage.bytes)).collect();
    let mut places = HashMap::with_capacity(lengths.len());
    for key in keys.items().ok_or_else(malformed)? {
        let (key, len) = key.str().and_then(|key| lengths.remove_entry(key)).ok_or_else(malformed)?;
        let start = position.saturating_add(LENGTH_BYTES);
        places.insert(key, Entry { offset: region.start.saturating_add(start), len, crc: 0 });
        position = start.saturating_add(len);
    }
    region.check_reaches(position)?;
    match region.len - position {
        0 => Ok(places),
        extra => Err(FormatError::TrailingBytes { path: region.name().into(), extra }.into()),
    }
}
