//! Rows in memory.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_plan::Scratch;
use weightplane_tensor::{Dtype, Shape, Step, StridedCopy, Tensor, long_list, packed_strides};

use crate::{Picked, RowReader, TableError};

/// One column of a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// The shape of one row; empty if that is one value.
    pub row_shape: Shape,
}

impl Column {
    /// The size of one row. A column that cannot exist gets a size that no file has.
    pub fn row_bytes(&self) -> u64 {
        self.dtype.byte_len(&self.row_shape).unwrap_or(u64::MAX)
    }

    /// The shape of `rows` of it.
    pub fn shape(&self, rows: u64) -> Shape {
        [rows].into_iter().chain(self.row_shape.iter().copied()).collect()
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {:?}", self.name, self.dtype, self.row_shape)
    }
}

/// Keys, and a row for each in any number of columns.
#[derive(Debug)]
pub struct Rows {
    /// One axis of I64, in any order.
    pub keys: Tensor,
    /// Tensors whose first axis is the row.
    pub columns: BTreeMap<String, Tensor>,
    /// The row of each key, as one axis of I64, where the columns are larger buffers. Without it,
    /// row `i` belongs to key `i`.
    pub slots: Option<Tensor>,
}

impl Rows {
    /// Checks the shapes, and describes the columns.
    pub fn describe(&self) -> Result<Vec<Column>> {
        let keys = check_keys("keys", &self.keys)?;
        let ragged = |what, tensor: &Tensor| TableError::Ragged { what, shape: tensor.shape().into(), keys };
        if let Some(slots) = &self.slots
            && check_keys("row numbers", slots)? != keys
        {
            return Err(ragged("the list of rows".into(), slots).into());
        }
        let describe = |(name, tensor): (&String, &Tensor)| match tensor.shape().split_first() {
            Some((&rows, row_shape)) if rows == keys || self.slots.is_some() => {
                row_copy(tensor).ok_or_else(|| TableError::SplitsByte { column: name.clone() })?;
                Ok(Column { name: name.clone(), dtype: tensor.dtype(), row_shape: row_shape.into() })
            }
            _ => Err(ragged(format!("column {name:?}"), tensor).into()),
        };
        self.columns.iter().map(describe).collect()
    }

    /// The first `len` rows, or else all, in the order given, and the keys `removed`.
    pub fn as_given(&self, len: Option<u64>, removed: Option<&Tensor>) -> Result<Picked<&Self>> {
        let columns = self.describe()?;
        let mut keys = read_keys("keys", &self.keys)?;
        keys.truncate(len.map_or(usize::MAX, |len| len as usize));
        let removed =
            removed.map(|removed| read_keys("removed keys", removed)).transpose()?.unwrap_or_default();
        let Some(slots) = &self.slots else {
            let mut picks = long_list(keys.len());
            picks.extend(0..keys.len() as u64);
            return Picked::new(self, columns, keys, picks, removed);
        };
        let mut slots = read_keys("row numbers", slots)?;
        slots.truncate(keys.len());
        if let Some((column, rows)) =
            self.columns.iter().map(|(name, tensor)| (name, tensor.shape()[0])).min_by_key(|column| column.1)
            && let Some((&key, &slot)) = keys.iter().zip(&slots).find(|&(_, &slot)| slot as u64 >= rows)
        {
            return Err(TableError::SlotOutside { key, slot, column: column.clone(), rows }.into());
        }
        Picked::new(self, columns, keys, slots.into_iter().map(|slot| slot as u64).collect(), removed)
    }
}

impl RowReader for &Rows {
    fn read(&self, column: usize, picks: &[u64], out: &mut [u8], _scratch: &mut Scratch) -> Result<()> {
        let Some((tensor, Some((row, pitch)))) =
            self.columns.values().nth(column).map(|it| (it, row_copy(it)))
        else {
            return Ok(());
        };
        weightplane_cuda::read_rows(tensor.buffer(), (&row, pitch), picks, out)
    }
}

/// The copy that packs row 0, and the bytes from one row to the next.
fn row_copy(tensor: &Tensor) -> Option<(StridedCopy, u64)> {
    let (shape, bits) = (tensor.shape(), tensor.dtype().bits());
    let packed = packed_strides(shape);
    let strides = tensor.strides().unwrap_or(&packed);
    let axes: Vec<_> = (1..shape.len())
        .map(|axis| Step { count: shape[axis], from: strides[axis], to: packed[axis] })
        .collect();
    Some((StridedCopy::of_elements(bits, 0, 0, &axes)?, strides[0].checked_mul(bits)? / 8))
}

fn check_keys(what: &'static str, keys: &Tensor) -> Result<u64> {
    match (keys.dtype(), keys.shape()) {
        (Dtype::I64, &[count]) => Ok(count),
        (dtype, shape) => Err(TableError::NotKeys { what, dtype, shape: shape.into() }.into()),
    }
}

fn read_keys(what: &'static str, tensor: &Tensor) -> Result<Vec<i64>> {
    let count = check_keys(what, tensor)? as usize;
    let mut keys = long_list(count);
    keys.resize(count, 0i64);
    weightplane_cuda::read(tensor.buffer(), &tensor.packing(), bytemuck::cast_slice_mut(&mut keys))?;
    Ok(keys)
}
