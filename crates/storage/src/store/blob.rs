use std::path::Path;

use futures_util::TryStreamExt;
use object_store::{GetOptions, GetResult, ObjectMeta, ObjectStore, ObjectStoreExt};
use weightplane_base::{ErrorKind, Result};

use super::{Call, Store};
use crate::blob::check_range;
use crate::net::{Failure, REMOTE_ACCESS, retry};
use crate::{Access, Blob, EntryKind, StorageError};

/// One version of an object. Once that is replaced or removed, reads fail.
pub(crate) struct ObjectBlob<S> {
    store: S,
    shown: String,
    when_opened: ObjectMeta,
}

impl<S: Store> ObjectBlob<S> {
    pub(crate) fn open(store: &S, path: &Path) -> Result<Self> {
        let (objects, key, shown) = (store.objects()?, store.key(path)?, store.show(path));
        let is_folder = || store.kind(path).is_ok_and(|kind| kind == Some(EntryKind::Folder));
        match store.session().call("open", shown.clone()).retried(|| objects.head(&key)) {
            Ok(when_opened) if !key.as_ref().is_empty() => {
                Ok(Self { store: store.clone(), shown, when_opened })
            }
            Err(error) if error.kind() != ErrorKind::NotFound || !is_folder() => Err(error),
            _ => Err(StorageError::NotAFile { path: shown }.into()),
        }
    }

    fn get(
        &self,
        objects: &dyn ObjectStore,
        call: &Call<'_>,
        options: GetOptions,
    ) -> Result<GetResult, Failure> {
        let ObjectMeta { location, e_tag, .. } = &self.when_opened;
        // Asking for a version id would need a permission that readers often lack.
        let options = GetOptions { if_match: e_tag.clone(), ..options };
        let answer = call.step(async {
            match objects.get_opts(location, options).await {
                Err(object_store::Error::Precondition { .. } | object_store::Error::NotFound { .. }) => {
                    Ok(None)
                }
                result => result.map(Some),
            }
        })?;
        // Not every server heeds the condition.
        let answer = answer.filter(|answer| answer.meta.e_tag == *e_tag && answer.meta.size == self.size());
        Ok(answer.ok_or_else(|| StorageError::Changed { path: self.shown.clone() })?)
    }
}

impl<S: Store> Blob for ObjectBlob<S> {
    fn name(&self) -> &str {
        &self.shown
    }

    fn size(&self) -> u64 {
        self.when_opened.size
    }

    fn access(&self) -> Access {
        REMOTE_ACCESS
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let end = check_range(self, offset, out.len())?;
        let (objects, session) = (self.store.objects()?, self.store.session());
        let call = session.call("read", self.shown.clone());
        let wrong_length = || call.failed("the server sent another length than was asked for".into());
        let mut filled = 0;
        retry(session.retries, &session.control, || {
            if filled < out.len() {
                let range = Some((offset + filled as u64..end).into());
                let mut chunks =
                    self.get(objects, &call, GetOptions { range, ..GetOptions::default() })?.into_stream();
                while let Some(chunk) = call.step(chunks.try_next())? {
                    out.get_mut(filled..filled + chunk.len())
                        .ok_or_else(wrong_length)?
                        .copy_from_slice(&chunk);
                    filled += chunk.len();
                }
            }
            if filled == out.len() { Ok(()) } else { Err(Failure::Passing(wrong_length())) }
        })
    }

    /// An MD5 of the contents, or of the MD5s of its parts. Other tags are made of times and sizes.
    fn remote_id(&self) -> Option<&str> {
        let tag = self.when_opened.e_tag.as_deref()?.trim_matches('"');
        let digest = tag.split_once('-').map_or(tag, |(digest, _parts)| digest);
        (digest.len() == 32 && digest.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(tag)
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn check_unchanged(&self) -> Result<()> {
        if S::PINS_READS {
            return Ok(());
        }
        let (objects, session) = (self.store.objects()?, self.store.session());
        let call = session.call("look at", self.shown.clone());
        let head = || GetOptions { head: true, ..GetOptions::default() };
        retry(session.retries, &session.control, || self.get(objects, &call, head()).map(drop))
    }
}
