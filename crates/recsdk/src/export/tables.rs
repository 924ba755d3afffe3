//! What RecSDK can hold of a version.

use std::collections::BTreeSet;

use weightplane_base::Result;
use weightplane_checkpoint::{Body, Version};
use weightplane_delta::Column;
use weightplane_storage::is_plain_name;
use weightplane_tensor::Dtype;

use super::ExportOptions;
use crate::RecsdkError;
use crate::layout::{
    ATTRIBUTE, DATA, EMBEDDING, KEY, MAX_TABLE_NAME, SIDE_FOLDERS, SIDE_PREFIX, record_order,
};

pub(super) struct Table {
    pub(super) name: String,
    /// In the order of an SSD record: RecSDK's name for each, and its position in the stored table.
    pub(super) columns: Vec<(String, usize)>,
    /// The floats of each.
    pub(super) width: u64,
}

impl Table {
    pub(super) fn floats(&self) -> u64 {
        self.width.saturating_mul(self.columns.len() as u64)
    }
}

#[derive(Default)]
pub(super) struct Contents {
    pub(super) tables: Vec<Table>,
    /// By path within a save's folder.
    pub(super) side_files: Vec<String>,
    pub(super) left_out: BTreeSet<String>,
}

impl Contents {
    pub(super) fn of(version: &Version, options: &ExportOptions) -> Result<Self> {
        let mut contents = Self::default();
        for item in version.items() {
            if let Body::Table(chain) = &item.body {
                contents.add_table(item.name(), &chain.columns, options)?;
            }
        }
        if contents.tables.is_empty() {
            return Err(RecsdkError::NoTables { step: version.record.step }.into());
        }
        for item in version.items().iter().filter(|item| !matches!(item.body, Body::Table(_))) {
            let name = item.name();
            match name.strip_prefix(SIDE_PREFIX).filter(|path| item.is_file && contents.is_side_data(path)) {
                Some(path) => contents.side_files.push(path.into()),
                None => drop(contents.left_out.insert(name)),
            }
        }
        Ok(contents)
    }

    fn is_side_data(&self, path: &str) -> bool {
        matches!(path.split('/').collect::<Vec<_>>()[..], [table, folder, DATA | ATTRIBUTE]
            if SIDE_FOLDERS.contains(&folder) && self.tables.iter().any(|own| own.name == table))
    }

    fn add_table(&mut self, name: String, stored: &[Column], options: &ExportOptions) -> Result<()> {
        let mut refuse = |what: String| {
            if !options.skip_unsupported {
                return Err(RecsdkError::Unsupported { what }.into());
            }
            self.left_out.insert(what);
            Ok(())
        };
        if !is_plain_name(&name) || name.len() > MAX_TABLE_NAME {
            return refuse(format!("table {name:?}, whose name cannot be a folder's"));
        }
        let folder_of = |column: &Column| options.columns.get(&column.name).unwrap_or(&column.name).clone();
        let width_of = |column: &Column| match (column.dtype, &column.row_shape[..]) {
            (Dtype::F32, &[width]) if width > 0 => Some(width),
            _ => None,
        };
        let Some(width) = stored.iter().find(|column| folder_of(column) == EMBEDDING).and_then(width_of)
        else {
            let has: Vec<_> = stored.iter().map(Column::to_string).collect();
            return refuse(format!(
                "table {name:?} ({}), which has no {EMBEDDING} of F32 rows",
                has.join(", ")
            ));
        };
        let mut columns = Vec::<(String, usize)>::new();
        for (position, column) in stored.iter().enumerate() {
            let folder = folder_of(column);
            let is_taken =
                folder == KEY || SIDE_FOLDERS.contains(&&*folder) || columns.iter().any(|it| it.0 == folder);
            if width_of(column) != Some(width) {
                refuse(format!(
                    "column ({column}) of {name:?}, which is not F32 [{width}] as its {EMBEDDING} is"
                ))?;
            } else if is_taken || !is_plain_name(&folder) {
                refuse(format!(
                    "column {:?} of {name:?}, which cannot be the folder {folder:?}",
                    column.name
                ))?;
            } else {
                columns.push((folder, position));
            }
        }
        columns.sort_by_key(|column| record_order(&column.0));
        self.tables.push(Table { name, columns, width });
        Ok(())
    }
}

/// Fails if a column is to be renamed that no table of `version` has.
pub(super) fn check_renames(version: &Version, options: &ExportOptions) -> Result<()> {
    let columns = version.items().iter().flat_map(|item| match &item.body {
        Body::Table(chain) => &chain.columns[..],
        _ => &[],
    });
    match options.columns.keys().find(|old| columns.clone().all(|column| column.name != **old)) {
        Some(column) => Err(RecsdkError::NoSuchColumn { column: column.clone() }.into()),
        None => Ok(()),
    }
}
