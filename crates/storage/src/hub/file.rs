//! A file of a repository, read from the cache if it is there and by range if not.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use reqwest::Url;
use weightplane_base::{Control, Result};
use weightplane_tensor::Pages;

use super::download::download;
use super::tree::FileInfo;
use super::{HubError, Repo};
use crate::blob::{check_limit, check_range};
use crate::local::LOCAL_DISK;
use crate::net::{Failure, REMOTE_ACCESS, retry};
use crate::{Access, Backend, Blob};

/// The hub keeps no larger file outside LFS.
const SMALL_FILE: u64 = 10 << 20;
/// In bytes a second. Another process that downloads more slowly than this is taken to be stuck.
const SLOWEST_DOWNLOAD: u64 = 256 << 10;

pub(super) struct HubFile {
    repo: Arc<Repo>,
    commit: String,
    path: String,
    shown: String,
    info: FileInfo,
    /// Where the hub last sent us. Its redirects are slow, and count against a rate limit.
    served_from: Mutex<Option<Url>>,
    cached: OnceLock<Arc<dyn Blob>>,
}

impl HubFile {
    /// Every part of `path` must be a plain name.
    pub(super) fn open(repo: Arc<Repo>, commit: String, path: String, info: FileInfo) -> Result<Self> {
        let shown = repo.client.address.show(&path);
        let file =
            Self { repo, commit, path, shown, info, served_from: Mutex::default(), cached: OnceLock::new() };
        if !file.find_in_cache()? && file.info.lfs_sha256.is_none() && file.size() <= SMALL_FILE {
            file.cache_quietly()?;
        }
        Ok(file)
    }

    fn find_in_cache(&self) -> Result<bool> {
        let cache = &self.repo.cache;
        let mut path = cache.snapshot(&self.commit).join(&self.path);
        if !path.exists() {
            let Some(hash) = self.info.hash().filter(|hash| cache.blob(hash).exists()) else {
                return Ok(false);
            };
            // The blob serves even if the cache is read-only, or another process linked it first.
            let _ = cache.link(&self.commit, &self.path, hash);
            path = cache.blob(hash);
        }
        let local = LOCAL_DISK.open(&path)?;
        if local.size() != self.size() {
            let cached = path.canonicalize().unwrap_or(path).display().to_string();
            let (path, expected, found) = (self.shown.clone(), self.size(), local.size());
            return Err(HubError::DamagedCache { path, cached, expected, found }.into());
        }
        // The revision moves only now, so that a mere look leaves an older snapshot usable offline.
        let _ = cache.save_commit(&self.commit);
        self.cached.get_or_init(|| local);
        Ok(true)
    }

    /// Side files are read while other work reports its progress, and phases must not overlap.
    fn cache_quietly(&self) -> Result<()> {
        self.prepare_full_read(&Control { progress: None, ..self.repo.control.clone() })
    }

    fn fetch(&self, offset: u64, out: &mut [u8], control: &Control) -> Result<()> {
        let client = &self.repo.client;
        let request = client.request(&self.shown, client.settings.download_timeout, control);
        let served_from = || self.served_from.lock().unwrap_or_else(PoisonError::into_inner);
        let at_hub = || {
            let repo = client.address.repo.split('/');
            client.url(repo.chain(["resolve", &self.commit]).chain(self.path.split('/')))
        };
        retry(client.settings.retries, control, || {
            let remembered = served_from().clone();
            let result = request.range(remembered.clone().unwrap_or_else(at_hub), self.size(), offset, out);
            *served_from() = result.as_ref().ok().cloned();
            match result {
                Ok(_) => Ok(()),
                // The target may have expired, and the hub will then name a new one.
                Err(Failure::Lasting(error)) if remembered.is_some_and(|url| url != at_hub()) => {
                    control.check()?;
                    Err(Failure::Passing(error))
                }
                Err(failure) => Err(failure),
            }
        })
    }
}

impl Blob for HubFile {
    fn name(&self) -> &str {
        &self.shown
    }

    fn size(&self) -> u64 {
        self.info.size
    }

    fn access(&self) -> Access {
        self.cached.get().map_or(REMOTE_ACCESS, |local| local.access())
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        check_range(self, offset, out.len())?;
        match self.cached.get() {
            Some(local) => local.read_at(offset, out),
            None if out.is_empty() => Ok(()),
            None => self.fetch(offset, out, &self.repo.control),
        }
    }

    fn remote_id(&self) -> Option<&str> {
        self.info.hash()
    }

    fn is_remote(&self) -> bool {
        self.cached.get().is_none()
    }

    fn prepare_full_read(&self, control: &Control) -> Result<()> {
        let Some(hash) = self.info.hash().filter(|_| self.is_remote()) else { return Ok(()) };
        let Repo { client, cache, .. } = &*self.repo;
        let phase = control.phase(&format!("downloading {}", self.path), self.size());
        let patience = client.settings.download_timeout + Duration::from_secs(self.size() / SLOWEST_DOWNLOAD);
        let _lock = cache.lock(hash, patience, control)?;
        if !self.find_in_cache()? {
            let read_at = |offset, out: &mut [u8]| self.fetch(offset, out, control);
            download(&self.shown, &self.info, read_at, &cache.blob(hash), &phase, control)?;
            self.find_in_cache()?;
        }
        Ok(())
    }

    unsafe fn map(&self) -> Option<Result<Pages>> {
        // SAFETY: the caller keeps the file as it is.
        unsafe { self.cached.get()?.map() }
    }

    fn check_unchanged(&self) -> Result<()> {
        self.cached.get().map_or(Ok(()), |local| local.check_unchanged())
    }

    /// Goes through the cache, so that a tokenizer kept in LFS is checked, and there when offline.
    fn read_all(&self, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; check_limit(self, limit)?];
        self.cache_quietly()?;
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }
}
