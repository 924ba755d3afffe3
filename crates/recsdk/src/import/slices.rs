//! One table's folder in one save.

use std::collections::BTreeSet;
use std::fmt;

use weightplane_base::{Control, Result};
use weightplane_delta::Rows;
use weightplane_plan::{Chunk, Chunks, Inventory, StoredSource, TensorInfo, Wanted};
use weightplane_storage::{EntryKind, Location};
use weightplane_tensor::Dtype;

use crate::RecsdkError;
use crate::layout::{
    ATTRIBUTE, DATA, EMBEDDING, FLOAT_BYTES, KEY, KEY_BYTES, SIDE_FOLDERS, batch_rows, record_order,
    unpack_words,
};

/// No embedding is near this wide, and with it no size of a row overflows.
const MAX_WIDTH: u64 = 1 << 24;

/// What every row of a table has.
#[derive(Clone, PartialEq)]
pub(super) struct RowShape {
    /// In the order of an SSD record.
    pub(super) columns: Vec<String>,
    /// The floats of each.
    pub(super) width: u64,
}

impl RowShape {
    pub(super) fn floats(&self) -> u64 {
        self.width * self.columns.len() as u64
    }
}

impl fmt::Display for RowShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of width {}", self.columns.join(", "), self.width)
    }
}

pub(super) struct Slices {
    folder: Location,
    pub(super) rows: u64,
    pub(super) shape: RowShape,
    /// By path within the table's folder.
    pub(super) side_files: Vec<(String, Location)>,
}

impl Slices {
    /// Checks that the save finished, and that attributes and sizes all agree.
    pub(super) fn check(folder: &Location, left_out: &mut BTreeSet<String>) -> Result<Self> {
        let (mut columns, mut side_files) = (Vec::new(), Vec::new());
        let mut leave_out = |path: &str| left_out.insert(format!("{}/{path}", folder.file_name()));
        for entry in folder.list()? {
            if entry.kind == EntryKind::File {
                leave_out(&entry.name);
                continue;
            }
            let is_side_data = SIDE_FOLDERS.contains(&&*entry.name);
            for file in folder.join(&entry.name).list()? {
                let path = format!("{}/{}", entry.name, file.name);
                if file.name.starts_with("slice_") && file.name.ends_with(".data") {
                    return Err(RecsdkError::Unfinished { path: folder.join(&path).to_string() }.into());
                } else if ![DATA, ATTRIBUTE].contains(&&*file.name) {
                    leave_out(&path);
                } else if is_side_data {
                    side_files.push((path.clone(), folder.join(&path)));
                }
            }
            columns.extend((!is_side_data && entry.name != KEY).then_some(entry.name));
        }
        columns.sort_by_key(|column| record_order(column));

        let [rows, _] = attribute(folder, KEY)?;
        check_array(folder, KEY, [rows, KEY_BYTES])?;
        let [_, width, _] = attribute(folder, EMBEDDING)?;
        if !(1..=MAX_WIDTH).contains(&width) {
            let file = folder.join(EMBEDDING).join(ATTRIBUTE);
            return Err(RecsdkError::damaged(file, format!("a row cannot have {width} floats")));
        }
        columns.iter().try_for_each(|column| check_array(folder, column, [rows, width, FLOAT_BYTES]))?;
        Ok(Self { folder: folder.clone(), rows, shape: RowShape { columns, width }, side_files })
    }

    /// There is at least one, so that an empty table has its columns.
    pub(super) fn batches(self, control: Control) -> impl Iterator<Item = Result<Rows>> + Send {
        let at_once = batch_rows(self.shape.floats());
        let starts = (0..self.rows.max(1)).step_by(at_once as usize);
        starts.map(move |start| self.read(start, at_once.min(self.rows - start), &control))
    }

    fn read(&self, start: u64, rows: u64, control: &Control) -> Result<Rows> {
        let mut inventory = Inventory::default();
        let mut add = |name: &str, dtype: Dtype, shape: &[u64], row_bytes: u64| -> Result<()> {
            let blob = inventory.add_blob(self.folder.join(name).join(DATA).open()?);
            let chunks = Chunks::from_iter([Chunk::whole(blob, start * row_bytes)]);
            inventory.tensors.push((TensorInfo::new(name.into(), dtype, shape.into())?, chunks));
            Ok(())
        };
        add(KEY, Dtype::I64, &[rows], KEY_BYTES)?;
        let RowShape { columns, width } = &self.shape;
        columns.iter().try_for_each(|name| add(name, Dtype::F32, &[rows, *width], width * FLOAT_BYTES))?;
        let source = StoredSource::new(inventory)?;
        let catalog = &source.catalog;
        let positions = columns.iter().map(String::as_str).chain([KEY]).filter_map(|name| catalog.find(name));
        let pieces = positions.map(|tensor| Wanted::whole(catalog, tensor)).collect();
        let mut tensors = weightplane_plan::load(&source, pieces, control)?;
        let keys = tensors.remove(columns.len());
        Ok(Rows { keys, columns: columns.iter().cloned().zip(tensors).collect(), slots: None })
    }
}

fn attribute<const N: usize>(table: &Location, array: &str) -> Result<[u64; N]> {
    let file = table.join(array).join(ATTRIBUTE);
    let bytes = file.open()?.read_all(1 << 10)?;
    let numbers = unpack_words(&bytes).and_then(|words| words.try_into().ok());
    numbers
        .ok_or_else(|| RecsdkError::damaged(file, format!("expected {} bytes, found {}", 8 * N, bytes.len())))
}

/// Fails unless the attribute of `array` is `expected`, and its data has the size that follows.
fn check_array<const N: usize>(table: &Location, array: &str, expected: [u64; N]) -> Result<()> {
    let (found, folder) = (attribute::<N>(table, array)?, table.join(array));
    if found != expected {
        let problem =
            format!("it says {found:?}, and by the table's keys and embedding it should say {expected:?}");
        return Err(RecsdkError::damaged(folder.join(ATTRIBUTE), problem));
    }
    let (data, bytes) = (folder.join(DATA).open()?, found.into_iter().fold(1, u64::saturating_mul));
    if data.size() != bytes {
        let problem = format!("expected {bytes} bytes for its attribute {found:?}, found {}", data.size());
        return Err(RecsdkError::damaged(data.name(), problem));
    }
    Ok(())
}
