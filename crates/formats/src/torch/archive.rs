//! The zip form: under one folder, the pickle `data.pkl` and an entry `data/KEY` for each storage.

use std::borrow::Cow;
use std::collections::HashMap;

use weightplane_base::Result;

use super::view::Storage;
use crate::region::Region;
use crate::zip::{self, Entry};
use crate::{FormatError, TorchError, limits};

pub(super) const PICKLE: &str = "data.pkl";
pub(super) const BYTE_ORDER: &str = "byteorder";
pub(super) const LITTLE_ENDIAN: &[u8] = b"little";

pub(super) struct Archive<'a> {
    pub(super) pickle: Cow<'a, [u8]>,
    /// The top folder, with its slash.
    folder: String,
    entries: HashMap<String, Entry>,
}

impl<'a> Archive<'a> {
    pub(super) fn open(region: &'a Region<'_>) -> Result<Self> {
        let path = region.name();
        let refuse = |what| Err(FormatError::NotWeights { path: path.into(), what }.into());
        if !region.head.starts_with(zip::MAGIC) {
            return refuse("damaged: it has no torch.save archive where one should start");
        }
        let entries = zip::entries(region)?;
        let mut pickles = entries.iter().filter_map(|(name, entry)| {
            let folder = name.strip_suffix(PICKLE)?;
            (folder.find('/').map_or(0, |slash| slash + 1) == folder.len()).then_some((folder, entry))
        });
        let (Some((folder, pickle)), None) = (pickles.next(), pickles.next()) else {
            return refuse("a zip archive, but not one that torch.save wrote; unzip it first");
        };
        if entries.contains_key(&format!("{folder}constants.pkl")) {
            return refuse("a TorchScript program; load it with torch and save its state_dict()");
        }
        if let Some(order) = entries.get(&format!("{folder}{BYTE_ORDER}"))
            && (order.len > LITTLE_ENDIAN.len() as u64 || *order.read(region)? != *LITTLE_ENDIAN)
        {
            return Err(TorchError::BigEndian { path: path.into() }.into());
        }
        limits::PICKLE_BYTES.check(path, pickle.len)?;
        Ok(Self { pickle: pickle.read(region)?, folder: folder.into(), entries })
    }

    pub(super) fn find(&self, storage: Storage<'_>) -> Option<Entry> {
        self.entries.get(&format!("{}data/{}", self.folder, storage.key)).copied()
    }
}
