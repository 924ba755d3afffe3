//! What a rank does for the tables once all ranks have written their rows.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_delta::{Column, Modulo, Ownership, Sharding};

use super::writer::Writer;
use crate::CheckpointError;
use crate::data::{DataFile, Opener};
use crate::log::VERSIONS;
use crate::manifest::SegmentFile;
use crate::table::merge;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Chores {
    chores: Vec<Chore>,
    /// The files of their segments.
    files: BTreeMap<String, DataFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Chore {
    pub(super) table: String,
    pub(super) columns: Vec<Column>,
    pub(super) layers: Vec<Vec<SegmentFile>>,
    pub(super) task: Task,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Task {
    /// Fail if two segments that are on this disk share a key.
    CheckUnique,
    /// Write the layers as one: this rank's keys by `rule`, or else all.
    Fold { rule: Option<Modulo>, removals: bool },
}

impl Chores {
    pub(super) fn add(&mut self, chore: Chore) {
        self.chores.push(chore);
    }

    /// Takes from `files` those that the chores read.
    pub(super) fn describe_files(&mut self, files: &BTreeMap<String, DataFile>) {
        let segments = self.chores.iter().flat_map(|chore| chore.layers.iter().flatten());
        let names = segments.flat_map(|stored| &stored.files);
        self.files = names.map(|name| (name.clone(), files[name].clone())).collect();
    }

    pub(super) fn run(self, writer: &mut Writer<'_>, world: usize) -> Result<()> {
        let versions = writer.root.join(VERSIONS);
        self.chores.into_iter().try_for_each(|mut chore| {
            let opener = Opener { versions: &versions, files: &self.files, opened: Mutex::default() };
            chore.run(&opener, writer, world).map_err(CheckpointError::in_table(&chore.table))
        })
    }
}

impl Chore {
    fn run(&mut self, opener: &Opener<'_>, writer: &mut Writer<'_>, world: usize) -> Result<()> {
        let Task::Fold { rule, removals } = self.task else {
            let is_here = |stored: &SegmentFile| !matches!(opener.open(&stored.files[0]), Ok(None));
            self.layers.iter_mut().for_each(|layer| layer.retain(is_here));
            let mut merge = merge(opener, &self.columns, &self.layers, Ownership::ALL)?;
            while !merge.is_done() {
                merge.next_batch(1 << 16, false, writer.control)?;
            }
            return Ok(());
        };
        let (ownership, owner) = match rule {
            Some(rule) => {
                (Ownership::new(&Sharding::Modulo(rule), writer.rank, world)?, (writer.rank, world))
            }
            None => (Ownership::ALL, (0, 1)),
        };
        writer.merged(&self.table, merge(opener, &self.columns, &self.layers, ownership)?, removals, owner)
    }
}
