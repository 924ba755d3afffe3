//! Data files: some bytes, and then a checksum for each block of them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, ErrorKind, Result};
use weightplane_plan::{ChecksumSink, Plan, Sink, Source, Stream, Target, execute};
use weightplane_storage::{Access, Blob, CheckedBlob, FileWriter, Location};
use weightplane_tensor::checksum;

use crate::CheckpointError;

/// Past this many, a local file is opened for each read, since a chain can have more files than a
/// process may hold open.
const MAX_OPEN: usize = 200;
/// A restore reads a delta's few rows between many of the base's, so small files get small blocks.
const SMALL_FILE: u64 = 256 << 20;
const SMALL_BLOCK: u64 = 8 << 10;

/// What a manifest says of a data file.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DataFile {
    /// Without the checksums.
    pub(crate) bytes: u64,
    block_bytes: u64,
    /// The digest of the checksums.
    checksums: String,
    pub(crate) rank: usize,
    host: String,
}

impl DataFile {
    /// With the checksums.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.bytes.saturating_add(8 * self.bytes.div_ceil(self.block_bytes))
    }

    pub(crate) fn is_sound(&self) -> bool {
        checksum::is_block_size(self.block_bytes)
    }

    /// Writes `stream` of `source` as the new file `location`, durably.
    pub(crate) fn write(
        source: &dyn Source,
        stream: Stream,
        location: &Location,
        rank: usize,
        control: &Control,
    ) -> Result<Self> {
        let bytes = stream.size();
        let mut file = Self {
            bytes,
            block_bytes: if bytes < SMALL_FILE { SMALL_BLOCK } else { checksum::block_size_for(bytes) },
            checksums: String::new(),
            rank,
            host: host_name(),
        };
        let stage = location.stage_new_file()?;
        let writer: Arc<dyn FileWriter> = stage.create("", file.stored_bytes())?.into();
        let sink = ChecksumSink::new(Box::new(Unfinished(writer.clone())), bytes, file.block_bytes);
        execute(source, &Plan::new(vec![stream]), vec![Target::Sink(&sink)], "saving", control)?;
        let sums = sink.sums();
        writer.write_at(bytes, &sums)?;
        writer.finish()?;
        stage.commit()?;
        file.checksums = checksum::digest(&sums);
        Ok(file)
    }

    /// The file at `location` if it is there, and an error if it has the wrong size.
    pub(crate) fn find(&self, location: &Location) -> Result<Option<Arc<dyn Blob>>> {
        match location.open() {
            Ok(blob) if blob.size() == self.stored_bytes() => Ok(Some(blob)),
            Ok(blob) => {
                let problem = format!(
                    "it is truncated or extended: expected {} bytes, found {}",
                    self.stored_bytes(),
                    blob.size()
                );
                Err(CheckpointError::Inconsistent { path: location.to_string(), problem }.into())
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Leaves the file open for its checksums.
struct Unfinished(Arc<dyn FileWriter>);

impl Sink for Unfinished {
    fn appends_only(&self) -> bool {
        self.0.appends_only()
    }

    fn write(&self, offset: u64, tile: &mut [u8]) -> Result<()> {
        self.0.write_at(offset, tile)
    }
}

/// Opens the data files that one read needs, each once.
pub(crate) struct Opener<'a> {
    pub(crate) versions: &'a Location,
    pub(crate) files: &'a std::collections::BTreeMap<String, DataFile>,
    pub(crate) opened: Mutex<HashMap<String, Option<Arc<dyn Blob>>>>,
}

impl Opener<'_> {
    /// The first of `copies` that is here, and its position among them. There must be at least one.
    pub(crate) fn first<'n>(
        &self,
        copies: impl Iterator<Item = &'n String> + Clone,
    ) -> Result<(usize, Arc<dyn Blob>)> {
        for (index, name) in copies.clone().enumerate() {
            if let Some(blob) = self.open(name)? {
                return Ok((index, blob));
            }
        }
        Err(self.missing(copies.into_iter().next().map_or("", String::as_str)))
    }

    pub(crate) fn missing(&self, name: &str) -> weightplane_base::Error {
        let (rank, host) =
            self.files.get(name).map(|file| (file.rank, file.host.clone())).unwrap_or_default();
        CheckpointError::MissingShare { path: self.versions.join(name).to_string(), rank, host }.into()
    }

    pub(crate) fn open(&self, name: &str) -> Result<Option<Arc<dyn Blob>>> {
        let opened = || self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(blob) = opened().get(name) {
            return Ok(blob.clone());
        }
        let (file, location) = (&self.files[name], self.versions.join(name));
        let guard = |blob: Arc<dyn Blob>| -> Result<Arc<dyn Blob>> {
            let mut sums = vec![0; (file.stored_bytes() - file.bytes) as usize];
            blob.read_at(file.bytes, &mut sums)?;
            weightplane_formats::json::check_digest(&sums, &file.checksums, blob.name())?;
            let (name, access) = (blob.name().into(), blob.access());
            let held = Some(blob).filter(|blob| blob.is_remote() || opened().len() < MAX_OPEN);
            let data = Data { location: location.clone(), name, access, bytes: file.bytes, held };
            Ok(Arc::new(CheckedBlob::new(Arc::new(data), file.block_bytes, &sums)?))
        };
        let blob = file.find(&location)?.map(guard).transpose()?;
        opened().insert(name.into(), blob.clone());
        Ok(blob)
    }
}

/// A data file without its checksums.
struct Data {
    location: Location,
    name: String,
    access: Access,
    bytes: u64,
    held: Option<Arc<dyn Blob>>,
}

impl Blob for Data {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes
    }

    fn access(&self) -> Access {
        self.access
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.held.clone().map_or_else(|| self.location.open(), Ok)?.read_at(offset, out)
    }

    fn wrapped(&self) -> Option<&dyn Blob> {
        self.held.as_deref()
    }
}
