//! A disk in memory that can fail at any call, lose power, or let something else happen first.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use weightplane_base::Result;
use weightplane_storage::{
    Access, Backend, Blob, Entry, EntryKind, FileWriter, Location, Stage, StorageError,
};

type Files = BTreeMap<PathBuf, Arc<[u8]>>;

/// What happens at the chosen call.
pub(crate) enum Event {
    /// The call fails, before or `after` its effect. With `for_good`, so does every later one.
    Fail { after: bool, for_good: bool },
    /// A commit takes effect and reports that the file exists, as a retried request does. The next
    /// call fails.
    Echo,
    /// This runs first.
    Run(Box<dyn FnOnce() + Send>),
}

#[derive(Default)]
struct Contents {
    files: Files,
    /// Removals are not synced, so a loss of power may undo them.
    removed: Files,
    /// Files that can be seen, but whose directory entries a failed commit did not sync.
    unsynced: Vec<PathBuf>,
    event: Option<(usize, Event)>,
    is_down: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Disk(Arc<Mutex<Contents>>);

impl Disk {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap()
    }

    pub(crate) fn root(&self) -> Location {
        Location::new(Arc::new(self.clone()), "store")
    }

    pub(crate) fn copy(&self) -> Self {
        Self(Arc::new(Mutex::new(Contents { files: self.contents().files.clone(), ..Contents::default() })))
    }

    pub(crate) fn paths(&self) -> Vec<String> {
        self.contents().files.keys().map(|path| path.display().to_string()).collect()
    }

    pub(crate) fn read(&self, path: &str) -> Vec<u8> {
        self.contents().files[Path::new(path)].to_vec()
    }

    pub(crate) fn replace(&self, path: &str, bytes: Option<&[u8]>) {
        match bytes {
            Some(bytes) => self.contents().files.insert(path.into(), bytes.into()),
            None => self.contents().files.remove(Path::new(path)),
        };
    }

    /// Lets `calls` more calls pass before `event`.
    pub(crate) fn schedule(&self, calls: usize, event: Event) {
        self.contents().event = Some((calls, event));
    }

    /// Ends all failures. Returns whether the event happened.
    pub(crate) fn recover(&self) -> bool {
        let mut contents = self.contents();
        contents.is_down = false;
        contents.event.take().is_none()
    }

    pub(crate) fn lose_power(&self, undo_removals: bool) {
        let Contents { files, removed, unsynced, .. } = &mut *self.contents();
        files.extend(std::mem::take(removed).into_iter().filter(|_| undo_removals));
        unsynced.drain(..).for_each(|path| drop(files.remove(&path)));
        // The writers have died with the machine.
        let own = format!("\"process\": {}", std::process::id());
        for (_, marker) in files.iter_mut().filter(|file| file.0.to_string_lossy().contains("/writer-")) {
            let text = String::from_utf8_lossy(marker).replace(&own, &format!("\"process\": {}", i32::MAX));
            *marker = text.as_bytes().into();
        }
    }

    /// One storage call. `effect` is told whether the call is going to fail after it.
    fn call<T>(&self, path: &Path, effect: impl FnOnce(&mut Contents, Ending) -> Result<T>) -> Result<T> {
        let failed = || Err(StorageError::io("use", path)(io::Error::other("the disk failed")));
        let mut contents = self.contents();
        if contents.is_down {
            return failed();
        }
        let due = contents.event.take_if(|(calls, _)| *calls == 0);
        contents.event.iter_mut().for_each(|(calls, _)| *calls -= 1);
        match due.map(|due| due.1) {
            None => effect(&mut contents, Ending::Well),
            Some(Event::Echo) => effect(&mut contents, Ending::Echo),
            Some(Event::Run(other)) => {
                drop(contents);
                other();
                effect(&mut self.contents(), Ending::Well)
            }
            Some(Event::Fail { after, for_good }) => {
                contents.is_down = for_good;
                if after {
                    let _ = effect(&mut contents, Ending::Badly);
                }
                failed()
            }
        }
    }
}

#[derive(PartialEq)]
enum Ending {
    Well,
    Badly,
    Echo,
}

fn not_found(path: &Path) -> weightplane_base::Error {
    StorageError::NotFound { path: path.display().to_string() }.into()
}

fn entries(files: &Files, folder: &Path) -> Vec<Entry> {
    let inside = files.range(folder.to_owned()..).map_while(|(path, _)| path.strip_prefix(folder).ok());
    let entry = |path: &Path| {
        let kind = if path.iter().count() > 1 { EntryKind::Folder } else { EntryKind::File };
        Some(Entry { name: path.iter().next()?.to_str()?.into(), kind })
    };
    let mut entries: Vec<_> = inside.filter_map(entry).collect();
    entries.dedup();
    entries
}

impl Backend for Disk {
    fn show(&self, path: &Path) -> String {
        path.display().to_string()
    }

    fn kind(&self, path: &Path) -> Result<Option<EntryKind>> {
        self.call(path, |Contents { files, .. }, _| {
            let folder = (!entries(files, path).is_empty()).then_some(EntryKind::Folder);
            Ok(files.get(path).map(|_| EntryKind::File).or(folder))
        })
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        self.call(path, |contents, _| {
            Some(entries(&contents.files, path)).filter(|all| !all.is_empty()).ok_or_else(|| not_found(path))
        })
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Blob>> {
        let bytes =
            self.call(path, |contents, _| contents.files.get(path).cloned().ok_or_else(|| not_found(path)))?;
        Ok(Arc::new(Opened { disk: self.clone(), name: self.show(path), bytes }))
    }

    fn stage(&self, path: &Path, kind: EntryKind, replace: bool) -> Result<Box<dyn Stage>> {
        assert_eq!((kind, replace), (EntryKind::File, false), "a store only ever adds files");
        self.call(path, |_, _| Ok(()))?;
        Ok(Box::new(Staged { disk: self.clone(), path: path.into(), file: Arc::default() }))
    }

    fn remove(&self, root: &Path, inside: &str) -> Result<()> {
        let path = root.join(inside);
        self.call(&path, |Contents { files, removed, .. }, _| {
            removed.extend(files.extract_if(.., |file, _| file.starts_with(&path)));
            Ok(())
        })
    }
}

struct Opened {
    disk: Disk,
    name: String,
    bytes: Arc<[u8]>,
}

impl Blob for Opened {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn access(&self) -> Access {
        Access { window: 1 << 20, gap: 4096, block: 1, depth: 1 }
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.bytes[offset as usize..][..out.len()]);
        self.disk.call(Path::new(&self.name), |_, _| Ok(()))
    }
}

#[derive(Clone)]
struct Staged {
    disk: Disk,
    path: PathBuf,
    /// The bytes, and whether they are synced.
    file: Arc<Mutex<(Vec<u8>, bool)>>,
}

impl Stage for Staged {
    fn create(&self, _name: &str, len: u64) -> Result<Box<dyn FileWriter>> {
        self.file.lock().unwrap().0 = vec![0; len as usize];
        self.disk.call(&self.path, |_, _| Ok(Box::new(self.clone()) as _))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let (bytes, is_synced) = self.file.lock().unwrap().clone();
        assert!(is_synced, "{} was committed before it was synced", self.path.display());
        let exists = || Err(StorageError::Exists { path: self.path.display().to_string() }.into());
        self.disk.call(&self.path, |contents, ending| {
            if contents.files.contains_key(&self.path) {
                return exists();
            }
            contents.files.insert(self.path.clone(), bytes.into());
            contents.removed.remove(&self.path);
            // Syncing a folder syncs all of its entries.
            contents.unsynced.retain(|other| other.parent() != self.path.parent());
            contents.unsynced.extend((ending == Ending::Badly).then(|| self.path.clone()));
            if ending == Ending::Echo {
                contents.event = Some((0, Event::Fail { after: false, for_good: false }));
                return exists();
            }
            Ok(())
        })
    }
}

impl FileWriter for Staged {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.lock().unwrap().0[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        self.disk.call(&self.path, |_, _| Ok(()))
    }

    fn finish(&self) -> Result<()> {
        self.disk.call(&self.path, |_, _| Ok(())).map(|()| self.file.lock().unwrap().1 = true)
    }
}
