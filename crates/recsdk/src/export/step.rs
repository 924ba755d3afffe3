//! One base or delta. Its rows are counted beforehand, since a file's size must be known to start it.

use std::collections::HashSet;

use weightplane_base::{Control, Result};
use weightplane_checkpoint::{Body, Kind, TableReader, Version};
use weightplane_storage::Stage;

use super::tables::{Contents, Table};
use super::{ExportOptions, SsdOptions, slices, ssd};
use crate::layout::{SIDE_PREFIX, Save, USUAL_NAME, batch_rows};
use crate::{RecsdkError, StepSummary};

/// The rows of one table. Keys ascend, so those of the slices come first and then the SSD tier's.
#[derive(Clone, Copy, Default)]
struct Census {
    in_slices: u64,
    on_ssd: u64,
    has_negative_keys: bool,
}

pub(super) struct Step {
    pub(super) version: Version,
    pub(super) contents: Contents,
    /// The version that it is a delta to.
    parent: Option<Version>,
    /// One for each table.
    counts: Vec<Census>,
}

impl Step {
    /// `version` as a delta to `before`, if it can be one, and otherwise as a base.
    pub(super) fn new(version: Version, before: Option<&Version>, options: &ExportOptions) -> Result<Self> {
        let contents = Contents::of(&version, options)?;
        // A delta can take nothing away: no table, no side data and no key.
        let lasting = |version: &Version| {
            let items =
                version.items().iter().filter(|item| item.is_file || matches!(item.body, Body::Table(_)));
            items.map(|item| item.name()).collect::<HashSet<_>>()
        };
        let parent = before.filter(|before| lasting(before).is_subset(&lasting(&version))).cloned();
        let mut step = Self { version, contents, parent, counts: Vec::new() };
        while !step.count_rows(options)? {
            step.parent = None;
        }
        Ok(step)
    }

    /// False if a table cannot be a delta to the parent.
    fn count_rows(&mut self, options: &ExportOptions) -> Result<bool> {
        let first_on_ssd = options.ssd.map(|ssd| ssd.from_key.unwrap_or(i64::MIN));
        self.counts.clear();
        for table in &self.contents.tables {
            let Some(mut reader) = self.reader(table)? else { return Ok(false) };
            if let Some((in_slices, least)) = reader.known_rows().filter(|_| first_on_ssd.is_none()) {
                self.counts.push(Census { in_slices, on_ssd: 0, has_negative_keys: least < 0 });
                continue;
            }
            let mut census = Census::default();
            loop {
                let picked = reader.next_picked(batch_rows(0) as usize, &options.control)?;
                let keys = picked.keys();
                if !picked.removed().is_empty() {
                    return Ok(false);
                } else if keys.is_empty() {
                    break;
                }
                self.check_keys(table, keys)?;
                let in_slices = keys.partition_point(|&key| first_on_ssd.is_none_or(|first| key < first));
                census.in_slices += in_slices as u64;
                census.on_ssd += (keys.len() - in_slices) as u64;
                census.has_negative_keys |= in_slices > 0 && keys[0] < 0;
            }
            self.counts.push(census);
        }
        Ok(true)
    }

    fn check_keys(&self, table: &Table, keys: &[i64]) -> Result<()> {
        if keys.binary_search(&-1).is_err() {
            return Ok(());
        }
        Err(RecsdkError::ReservedKey { table: table.name.clone(), step: self.version.record.step }.into())
    }

    /// The rows to write. `None` if the store does not know what has changed since the parent.
    fn reader(&self, table: &Table) -> Result<Option<TableReader>> {
        match &self.parent {
            Some(parent) => self.version.changes_since(parent, &table.name),
            None => self.version.table(&table.name, &Default::default()).map(Some),
        }
    }

    pub(super) fn save(&self) -> Save {
        Save {
            step: self.version.record.step,
            kind: if self.parent.is_some() { Kind::Delta } else { Kind::Base },
        }
    }

    pub(super) fn has_negative_keys(&self) -> bool {
        self.counts.iter().any(|census| census.has_negative_keys)
    }

    pub(super) fn summary(&self) -> StepSummary {
        let (Save { step, kind }, counts) = (self.save(), self.counts.iter());
        let ssd_rows = counts.clone().map(|census| census.on_ssd).sum();
        StepSummary {
            step,
            kind,
            rows: counts.map(|census| census.in_slices + census.on_ssd).sum(),
            ssd_rows,
        }
    }

    pub(super) fn write(&self, stage: &dyn Stage, ssd: Option<SsdOptions>, control: &Control) -> Result<()> {
        let folder = self.save().folder(USUAL_NAME);
        for (table, census) in self.contents.tables.iter().zip(&self.counts) {
            let Some(mut reader) = self.reader(table)? else { continue };
            slices::write(
                stage,
                &format!("{folder}/{}", table.name),
                table,
                |limit| {
                    let picked = reader.next_picked(limit, control)?;
                    self.check_keys(table, picked.keys()).map(|()| picked)
                },
                census.in_slices,
                control,
            )?;
            if let Some(ssd) = ssd {
                ssd::write(stage, self.save(), table, &mut reader, ssd.ranks.get().into(), control)?;
            }
        }
        for path in &self.contents.side_files {
            let bytes = self.version.file(&format!("{SIDE_PREFIX}{path}"), control)?.unwrap_or_default();
            stage.put(&format!("{folder}/{path}"), &bytes)?;
        }
        Ok(())
    }
}
