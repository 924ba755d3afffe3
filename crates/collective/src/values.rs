//! The arguments of a call: packed values of one dtype, whole or as a part for each rank.

use smallvec::{SmallVec, smallvec};
use weightplane_base::Result;
use weightplane_tensor::Dtype;

use crate::error::usage;

/// A Rust type that is also a dtype.
pub trait Element: bytemuck::Pod {
    /// That dtype.
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
}
elements!(u8: U8, i8: I8, u16: U16, i16: I16, u32: U32, i32: I32, u64: U64, i64: I64, f32: F32, f64: F64);

/// Values in memory. A call that needs a part for each rank cuts a single one evenly.
pub struct Parts<Bytes> {
    pub(crate) dtype: Dtype,
    pub(crate) parts: SmallVec<[Bytes; 4]>,
}

/// What a call reads. `&[f32]`, `&Vec<i64>` and their like convert to it.
pub type Values<'a> = Parts<&'a [u8]>;
/// What a call writes.
pub type ValuesMut<'a> = Parts<&'a mut [u8]>;

/// Shared or exclusive bytes.
pub trait Bytes: AsRef<[u8]> + Default {
    fn cut_off(&mut self, len: usize) -> Option<Self>;
}

impl Bytes for &[u8] {
    fn cut_off(&mut self, len: usize) -> Option<Self> {
        self.split_off(..len)
    }
}

impl Bytes for &mut [u8] {
    fn cut_off(&mut self, len: usize) -> Option<Self> {
        self.split_off_mut(..len)
    }
}

impl<B: Bytes> Parts<B> {
    /// Little-endian values of any dtype.
    pub fn new(dtype: Dtype, bytes: B) -> Self {
        Self { dtype, parts: smallvec![bytes] }
    }

    /// A part for each rank, of any lengths.
    pub fn by_rank(dtype: Dtype, parts: impl IntoIterator<Item = B>) -> Self {
        Self { dtype, parts: parts.into_iter().collect() }
    }

    /// Cuts the values into parts of these numbers of elements.
    pub fn split(self, counts: &[usize]) -> Result<Self> {
        let (dtype, mut rest) = (self.dtype, self.whole()?);
        let count = rest.as_ref().len() as u64 * 8 / dtype.bits();
        let cut = |&count: &usize| rest.cut_off(dtype.byte_len(&[count as u64])? as usize);
        match counts.iter().map(cut).collect() {
            Some(parts) if rest.as_ref().is_empty() => Ok(Self { dtype, parts }),
            _ => {
                Err(usage(format!("parts of {counts:?} elements do not add up to the {count} of the tensor")))
            }
        }
    }

    fn checked(self) -> Result<SmallVec<[B; 4]>> {
        match self
            .parts
            .iter()
            .map(|part| part.as_ref().len() as u64)
            .find(|len| len * 8 % self.dtype.bits() != 0)
        {
            Some(len) => Err(usage(format!("{len} bytes are no whole number of {}", self.dtype))),
            None => Ok(self.parts),
        }
    }

    pub(crate) fn whole(self) -> Result<B> {
        let mut parts = self.checked()?;
        match parts.len() {
            1 => Ok(parts.swap_remove(0)),
            count => Err(usage(format!("the call takes one tensor here, and got {count}"))),
        }
    }

    pub(crate) fn for_ranks(self, size: usize) -> Result<SmallVec<[B; 4]>> {
        match &self.parts[..] {
            parts if parts.len() == size => self.checked(),
            [whole] => {
                let count = (whole.as_ref().len() as u64 * 8 / self.dtype.bits()) as usize;
                if !count.is_multiple_of(size) {
                    return Err(usage(format!(
                        "{count} elements cannot be shared evenly among {size} ranks"
                    )));
                }
                Ok(self.split(&SmallVec::<[_; 8]>::from_elem(count / size, size))?.parts)
            }
            parts => Err(usage(format!(
                "the call takes a tensor for each of {size} ranks, and got {}",
                parts.len()
            ))),
        }
    }
}

macro_rules! conversions {
    ($([$($generics:tt)*] $holder:ty),*) => {$(
        impl<'a, T: Element, $($generics)*> From<&'a $holder> for Values<'a> {
            fn from(values: &'a $holder) -> Self {
                Self::new(T::DTYPE, bytemuck::cast_slice(&values[..]))
            }
        }

        impl<'a, T: Element, $($generics)*> From<&'a mut $holder> for ValuesMut<'a> {
            fn from(values: &'a mut $holder) -> Self {
                Self::new(T::DTYPE, bytemuck::cast_slice_mut(&mut values[..]))
            }
        }
    )*};
}
conversions!([] [T], [] Vec<T>, [const N: usize] [T; N]);
