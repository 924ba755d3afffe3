//! Reading a stored table.

use weightplane_base::{Control, Result};
use weightplane_delta::{Column, Merge, Ownership, Picked, Rows, StoredRows, StoredSegment};
use weightplane_plan::{Source, Wanted};
use weightplane_tensor::Tensor;

use crate::data::Opener;
use crate::manifest::{Chain, SegmentFile};
use crate::{Body, CheckpointError, Version};

/// Merges `layers`, opening only the segments that can have keys of `ownership`.
pub(crate) fn merge(
    opener: &Opener<'_>,
    columns: &[Column],
    layers: &[Vec<SegmentFile>],
    ownership: Ownership,
) -> Result<Merge> {
    let segments = layers
        .iter()
        .enumerate()
        .flat_map(|(layer, segments)| segments.iter().map(move |stored| (layer, stored)));
    let open = |(layer, stored): (usize, &SegmentFile)| {
        Ok(StoredSegment {
            layer,
            segment: stored.segment.clone(),
            blob: opener.first(stored.files.iter())?.1,
        })
    };
    let needed = segments.filter(|(_, stored)| ownership.may_have(&stored.segment.keys));
    Merge::new(columns.to_vec(), needed.map(open).collect::<Result<_>>()?, ownership)
}

/// One rank's rows of a table, in ascending order of key and a batch at a time.
pub struct TableReader {
    name: String,
    merge: Merge,
    removals: bool,
}

impl TableReader {
    pub(crate) fn new(version: &Version, name: &str, chain: &Chain, ownership: Ownership) -> Result<Self> {
        let merge = merge(&version.opener(), &chain.columns, &chain.layers, ownership);
        Ok(Self {
            name: name.into(),
            merge: merge.map_err(CheckpointError::in_table(name))?,
            removals: false,
        })
    }

    /// Before any are read: the number of rows and the least key, if the manifest tells them.
    pub fn known_rows(&self) -> Option<(u64, i64)> {
        self.merge.known_rows()
    }

    /// The next rows, at most `limit`, as a source that has yet to read them.
    pub fn next_picked(&mut self, limit: usize, control: &Control) -> Result<Picked<StoredRows>> {
        self.merge
            .next_batch(limit.max(1), self.removals, control)
            .map_err(CheckpointError::in_table(&self.name))
    }

    /// The next rows, at most `limit`, and the keys removed among them. `None` when there are no more.
    pub fn next_batch(&mut self, limit: usize, control: &Control) -> Result<Option<(Rows, Tensor)>> {
        let picked = self.next_picked(limit, control)?;
        if picked.keys().is_empty() && picked.removed().is_empty() {
            return Ok(None);
        }
        let tensors = weightplane_plan::load(&picked, Wanted::everything(picked.catalog()), control);
        let mut tensors = tensors.map_err(CheckpointError::in_table(&self.name))?.into_iter();
        Ok(tensors.next().zip(tensors.next()).map(|(keys, removed)| {
            let columns = picked.columns().iter().map(|column| column.name.clone()).zip(tensors).collect();
            (Rows { keys, columns, slots: None }, removed)
        }))
    }
}

impl Version {
    pub(crate) fn chain(&self, name: &str) -> Result<&Chain> {
        let named = self.items().iter().find_map(|item| match &item.body {
            Body::Table(chain) if item.name() == name => Some(chain),
            _ => None,
        });
        named.ok_or_else(|| {
            CheckpointError::Mismatch {
                step: self.record.step,
                mismatches: vec![format!("it has no table {name:?}")],
            }
            .into()
        })
    }

    /// The update that led to the table `name` from its state in `earlier`: the rows touched and the
    /// keys removed. `None` if the table has been saved whole or compacted since.
    pub fn changes_since(&self, earlier: &Version, name: &str) -> Result<Option<TableReader>> {
        self.own_changes_since(earlier, name, Ownership::ALL)
    }

    pub(crate) fn own_changes_since(
        &self,
        earlier: &Version,
        name: &str,
        ownership: Ownership,
    ) -> Result<Option<TableReader>> {
        let (chain, Ok(before)) = (self.chain(name)?, earlier.chain(name)) else { return Ok(None) };
        let files = |layers: &[Vec<SegmentFile>]| {
            layers.iter().flatten().map(|stored| stored.files.clone()).collect::<Vec<_>>()
        };
        let split = chain.layers.split_at_checked(before.layers.len());
        let Some((_, since)) = split
            .filter(|(shared, _)| chain.columns == before.columns && files(shared) == files(&before.layers))
        else {
            return Ok(None);
        };
        let changes = Chain { layers: since.to_vec(), ..chain.clone() };
        Ok(Some(TableReader { removals: true, ..TableReader::new(self, name, &changes, ownership)? }))
    }
}
