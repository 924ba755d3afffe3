use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use weightplane_base::{Control, ErrorKind, Result};
use weightplane_plan::{Chunk, Chunks, Inventory, PlanError, StoredSource, TensorInfo, Wanted};
use weightplane_storage::Location;
use weightplane_tensor::{Dtype, Shape, packed_strides};

use crate::data::Opener;
use crate::log::VERSIONS;
use crate::manifest::{Block, Manifest, box_as_piece};
use crate::parts::ManifestFile;
use crate::patches::BlockOpener;
use crate::{Body, Item, VersionRecord};

pub(crate) const MANIFEST: &str = "manifest.json";

/// One version, of which the manifest has been read.
#[derive(Clone)]
pub struct Version {
    /// What the log says of it.
    pub record: VersionRecord,
    pub(crate) root: Location,
    pub(crate) versions: Location,
    pub(crate) manifest: Arc<Manifest>,
    /// Set while `manifest` is an outline, which lacks the blocks of some tensors.
    pub(crate) unread: Option<Arc<ManifestFile>>,
}

impl Version {
    pub(crate) fn new(root: &Location, record: VersionRecord, manifest: Manifest) -> Self {
        Self {
            record,
            root: root.clone(),
            versions: root.join(VERSIONS),
            manifest: Arc::new(manifest),
            unread: None,
        }
    }

    /// Reads all of the manifest.
    pub(crate) fn open(root: &Location, record: VersionRecord) -> Result<Self> {
        Self::outline(root, record)?.whole()
    }

    /// Reads only the manifest's outline.
    pub(crate) fn outline(root: &Location, record: VersionRecord) -> Result<Self> {
        let blob = root.join(VERSIONS).join(&record.folder).join(MANIFEST).open()?;
        let (file, outline) = ManifestFile::open(blob, &record.manifest)?;
        let unread = (!outline.parts.is_empty()).then(|| Arc::new(file));
        Ok(Self { unread, ..Self::new(root, record, outline) })
    }

    /// The same, with all blocks.
    pub(crate) fn whole(&self) -> Result<Self> {
        self.with_parts(0..self.manifest.parts.len())
    }

    /// The same, with the blocks of the parts `numbers`, which ascend, and no way to get the others.
    pub(crate) fn with_parts(&self, numbers: impl IntoIterator<Item = usize>) -> Result<Self> {
        let Some(file) = &self.unread else { return Ok(self.clone()) };
        let manifest = file.read(Manifest::clone(&self.manifest), &Vec::from_iter(numbers))?;
        Ok(Self::new(&self.root, self.record.clone(), manifest))
    }

    /// The leaves of its state and its side files, in order.
    pub fn items(&self) -> &[Item] {
        &self.manifest.items
    }

    /// The number of ranks that saved it.
    pub fn world(&self) -> usize {
        self.manifest.world
    }

    /// The contents of the side file `name`, if it has one.
    pub fn file(&self, name: &str, control: &Control) -> Result<Option<Vec<u8>>> {
        let Some(item) = self.items().iter().find(|item| item.is_file && item.name() == name) else {
            return Ok(None);
        };
        let mut boxes = Boxes::new(self);
        boxes.add_whole(name.into(), item)?;
        let source = boxes.into_source()?;
        let tensors = weightplane_plan::load(&source, Wanted::everything(&source.catalog), control)?;
        tensors.first().map(|tensor| Ok(tensor.bytes()?.to_vec())).transpose()
    }

    pub(crate) fn opener(&self) -> Opener<'_> {
        Opener { versions: &self.versions, files: &self.manifest.files, opened: Mutex::default() }
    }

    pub(crate) fn name(&self) -> String {
        format!("{}@{}", self.root, self.record.step)
    }
}

/// Builds a source whose tensors are boxes of a version's. Only the files that they lie in are opened.
pub(crate) struct Boxes<'a> {
    opener: BlockOpener<'a>,
    pub(crate) inventory: Inventory,
    positions: HashMap<String, usize>,
}

impl<'a> Boxes<'a> {
    pub(crate) fn new(version: &'a Version) -> Self {
        let mut inventory = Inventory::default();
        inventory.catalog.name = version.name();
        Self { opener: BlockOpener::new(version), inventory, positions: HashMap::new() }
    }

    /// Adds all of `item` as `name`, if it is a tensor.
    pub(crate) fn add_whole(&mut self, name: String, item: &Item) -> Result<()> {
        let Body::Tensor { dtype, shape, blocks } = &item.body else { return Ok(()) };
        self.add(name, *dtype, blocks, &Shape::from_elem(0, shape.len()), shape)
    }

    /// Adds as `name` the box at `offsets` of `shape`, which lies inside the tensor of `blocks`.
    pub(crate) fn add(
        &mut self,
        name: String,
        dtype: Dtype,
        blocks: &[Block],
        offsets: &[u64],
        shape: &[u64],
    ) -> Result<()> {
        let mut chunks = Chunks::new();
        for block in blocks {
            let start = |axis: usize| offsets[axis].max(block.offsets[axis]);
            let end =
                |axis: usize| (offsets[axis] + shape[axis]).min(block.offsets[axis] + block.shape[axis]);
            let shared: Shape = (0..shape.len()).map(|axis| end(axis).saturating_sub(start(axis))).collect();
            let within: Shape = (0..shape.len()).map(|axis| start(axis) - offsets[axis]).collect();
            let Some(piece) = box_as_piece(&within, &shared, shape).filter(|_| !shared.contains(&0)) else {
                continue;
            };
            let strides = packed_strides(&block.shape);
            let skipped: u64 =
                (0..shape.len()).map(|axis| (start(axis) - block.offsets[axis]) * strides[axis]).sum();
            let skipped = dtype
                .byte_len(&[skipped])
                .ok_or_else(|| PlanError::SplitsByte { tensor: name.clone(), dtype })?;

            let (key, file, offset) =
                self.opener.block(&block.digest).map_err(|cause| match cause.kind() {
                    ErrorKind::Interrupted => cause,
                    _ => PlanError::InTensor { tensor: name.clone(), cause }.into(),
                })?;
            let blob = *self.positions.entry(key).or_insert_with(|| self.inventory.add_blob(file));
            let strides = (shared != block.shape).then(|| strides[..].into());
            chunks.push(Chunk { piece, blob, offset: offset.saturating_add(skipped), strides });
        }
        self.inventory.tensors.push((TensorInfo::new(name, dtype, shape.into())?, chunks));
        Ok(())
    }

    pub(crate) fn into_source(self) -> Result<StoredSource> {
        StoredSource::new(self.inventory)
    }
}
