//! Brings a table in memory to a version.

use weightplane_base::{Control, Result};
use weightplane_delta::{Picked, Rows, StoredRows, Upsert};
use weightplane_tensor::Tensor;

use crate::manifest::Chain;
use crate::restore::{check_target, fill_rows};
use crate::{CheckpointError, Restore, Version};

/// What to do to a table, worked out before anything is written.
pub(super) enum TableStep {
    Keep(u64),
    Update(Upsert),
    Read(Picked<StoredRows>),
}

impl TableStep {
    /// For the table with these `names` in the target and in the store. If `rows` hold a version, `since`
    /// is that and their number.
    pub(super) fn new(
        version: &Version,
        ([name, stored_name], chain): ([&str; 2], &Chain),
        rows: &Rows,
        since: Option<(&Version, u64)>,
        restore: &Restore,
        control: &Control,
    ) -> Result<Self> {
        let capacity = check_target(rows, chain).map_err(CheckpointError::in_table(name))?;
        let ownership = restore.ownership(name, chain)?;
        // Which rows are this rank's depends on whether the table was replicated.
        let is_shared_alike =
            |earlier: &Version| earlier.chain(stored_name).is_ok_and(|it| it.replicated == chain.replicated);
        if let Some((earlier, len)) =
            since.filter(|&(earlier, len)| len <= capacity && is_shared_alike(earlier))
            && let Some(mut changes) = version.own_changes_since(earlier, stored_name, ownership)?
        {
            let Some((changed, removed)) = changes.next_batch(usize::MAX, control)? else {
                return Ok(Self::Keep(len));
            };
            let upsert = Upsert::new(rows, len as usize, changed, &removed)?;
            let is_indexed = restore.indexed.iter().any(|indexed| indexed == name);
            let may_move = !is_indexed && rows.columns.values().chain([&rows.keys]).all(Tensor::is_plain);
            if upsert.rows() <= capacity && (may_move || !upsert.changes_keys) {
                return Ok(Self::Update(upsert));
            }
        }
        // An update that does not fit is refused here, as a restore is.
        version.pick_rows(name, chain, restore, Some(capacity), control).map(Self::Read)
    }

    /// Returns the number of rows that are then occupied.
    pub(super) fn write(&self, rows: &mut Rows, pad: bool, control: &Control) -> Result<u64> {
        match self {
            Self::Keep(len) => Ok(*len),
            Self::Update(upsert) => upsert.write(rows, pad).map(|()| upsert.rows()),
            Self::Read(picked) => fill_rows(picked, rows, pad, control).map(|()| picked.keys().len() as u64),
        }
    }
}
