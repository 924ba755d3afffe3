//! One object on its way to S3. Its parts are sent as they fill, but it stays invisible until it is
//! published. An object of one part is sent only then.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path as Key;
use object_store::{
    Attribute, Attributes, GetOptions, MultipartId, ObjectStore, PutMode, PutOptions, PutPayload,
};
use tokio::sync::Semaphore;
use weightplane_base::Result;

use super::Bucket;
use super::spool::{Slot, Spool};
use crate::store::{Call, Store, check_written, unique_id};
use crate::{Backend, FileWriter, StorageError, net};

const MIN_PART: u64 = 5 << 20;
const MAX_PARTS: u64 = 10_000;
/// The most that the parts being sent hold in memory, unless one alone is larger.
const IN_FLIGHT: u64 = 6 * MIN_PART;
/// The metadata by which a stage knows its own objects.
const TAG: &str = "weightplane-commit";

/// What the uploads of one stage share.
pub(super) struct Uploader {
    pub(super) bucket: Bucket,
    tag: String,
    spool: Spool,
    memory: Semaphore,
}

pub(super) struct Upload {
    uploader: Arc<Uploader>,
    pub(super) key: Key,
    shown: String,
    len: u64,
    part_len: u64,
    /// Set if there is more than one part.
    pub(super) multipart: Option<MultipartId>,
    parts: Mutex<Parts>,
}

#[derive(Default)]
struct Parts {
    /// By index: the slot, and how many of its bytes have come.
    filling: HashMap<u64, (Slot, u64)>,
    sent: BTreeMap<u64, PartId>,
    written: u64,
}

impl Uploader {
    pub(super) fn new(bucket: Bucket) -> Result<Self> {
        Ok(Self {
            bucket,
            tag: unique_id()?,
            spool: Spool::new()?,
            memory: Semaphore::new(IN_FLIGHT as usize),
        })
    }

    fn attributes(&self) -> Attributes {
        Attributes::from_iter([(Attribute::Metadata(TAG.into()), self.tag.clone())])
    }
}

impl Upload {
    pub(super) fn begin(uploader: &Arc<Uploader>, path: &Path, len: u64) -> Result<Self> {
        let bucket = &uploader.bucket;
        let (client, key, shown) = (bucket.client()?, bucket.key(path)?, bucket.show(path));
        bucket.session.control.check()?;
        // An upload whose id never arrives cannot be aborted.
        let call = bucket.session.call("write", shown.clone()).despite_stop();
        let create = || call.retried(|| client.create_multipart_opts(&key, uploader.attributes().into()));
        let multipart = (len > MIN_PART).then(create).transpose()?;
        let part_len = part_len(len);
        Ok(Self { uploader: uploader.clone(), key, shown, len, part_len, multipart, parts: Mutex::default() })
    }

    /// Makes the object appear. Without `replace`, that fails if there is one already.
    pub(super) fn publish(&self, replace: bool) -> Result<()> {
        let Err(error) = self.send_last_request(replace) else { return Ok(()) };
        // The request may have worked and only its answer been lost, so the object decides.
        let head = GetOptions { head: true, ..GetOptions::default() };
        let found = self.call().despite_stop().once(self.uploader.bucket.client()?.get_opts(&self.key, head));
        let tag = Attribute::Metadata(TAG.into());
        match found {
            Ok(found) if found.attributes.get(&tag).is_some_and(|tag| **tag == self.uploader.tag) => Ok(()),
            Ok(_) if !replace => Err(StorageError::Exists { path: self.shown.clone() }.into()),
            _ => Err(error),
        }
    }

    fn send_last_request(&self, replace: bool) -> Result<()> {
        let Uploader { bucket, spool, .. } = &*self.uploader;
        let (client, call) = (bucket.client()?, self.call().despite_stop());
        if let Some(id) = &self.multipart {
            let client = if replace { client } else { bucket.clients.creating(&bucket.session)? };
            let parts: Vec<_> = self.parts().sent.values().cloned().collect();
            return call.retried(|| client.complete_multipart(&self.key, id, parts.clone())).map(drop);
        }
        let only_part = self.parts().filling.remove(&0).map(|(slot, len)| spool.drain(slot, len));
        let payload = PutPayload::from(only_part.transpose()?.unwrap_or_default());
        let mode = if replace { PutMode::Overwrite } else { PutMode::Create };
        let options = PutOptions { mode, attributes: self.uploader.attributes(), ..PutOptions::default() };
        let put = || client.put_opts(&self.key, payload.clone(), options.clone());
        call.sending(self.len as usize).retried(put).map(drop)
    }

    /// Takes `bytes` that lie within one part, and sends that part if they complete it.
    fn write_within_part(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (spool, index) = (&self.uploader.spool, offset / self.part_len);
        let new_slot = || (spool.take(self.part_len.min(self.len)), 0);
        let (slot, _) = *self.parts().filling.entry(index).or_insert_with(new_slot);
        spool.write(slot, offset % self.part_len, bytes)?;
        let (_, filled) = *self
            .parts()
            .filling
            .entry(index)
            .and_modify(|(_, filled)| *filled += bytes.len() as u64)
            .or_insert((slot, 0));
        let is_full = filled == self.part_len.min(self.len - index * self.part_len);
        if let Some(id) = self.multipart.as_ref().filter(|_| is_full) {
            self.parts().filling.remove(&index);
            self.send_part(id, index, slot, filled)?;
        }
        self.parts().written += bytes.len() as u64;
        Ok(())
    }

    fn send_part(&self, id: &MultipartId, index: u64, slot: Slot, len: u64) -> Result<()> {
        let Uploader { bucket, spool, memory, .. } = &*self.uploader;
        // This wait is bounded too: those who hold the memory have deadlines.
        let _permit = net::wait(&bucket.session.control, memory.acquire_many(len.min(IN_FLIGHT) as u32))?;
        let (client, payload) = (bucket.client()?, PutPayload::from(spool.drain(slot, len)?));
        let put = || client.put_part(&self.key, id, index as usize, payload.clone());
        let part = self.call().sending(len as usize).retried(put)?;
        self.parts().sent.insert(index, part);
        Ok(())
    }

    fn call(&self) -> Call<'_> {
        self.uploader.bucket.session.call("write", self.shown.clone())
    }

    fn parts(&self) -> MutexGuard<'_, Parts> {
        self.parts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl FileWriter for Arc<Upload> {
    fn write_at(&self, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        let end = offset.saturating_add(bytes.len() as u64);
        if end > self.len {
            return check_written(&self.shown, self.len, end);
        }
        while !bytes.is_empty() {
            let room = self.part_len - offset % self.part_len;
            let (now, later) = bytes.split_at(bytes.len().min(room as usize));
            self.write_within_part(offset, now)?;
            (offset, bytes) = (offset + now.len() as u64, later);
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        check_written(&self.shown, self.len, self.parts().written)
    }
}

/// All parts but the last are equal, which some stores insist on.
fn part_len(len: u64) -> u64 {
    len.div_ceil(MAX_PARTS).max(MIN_PART)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_stay_within_the_limits_of_s3() {
        for len in [MIN_PART + 1, MIN_PART * MAX_PARTS, MIN_PART * MAX_PARTS + 1, 5 << 40] {
            assert!((5 << 20..=5 << 30).contains(&part_len(len)) && len.div_ceil(part_len(len)) <= 10_000);
        }
    }
}
