use weightplane_base::Result;
use weightplane_tensor::{Dtype, Tensor, cast, element_count};

use crate::error::{at_most, malformed, require, same};
use crate::{ExpertsError, MAX_LAYERS, MAX_LOADS, MAX_SLOTS};

/// How often each expert of each layer was picked, in one or more steps.
#[derive(Clone, Debug, PartialEq)]
pub struct Loads {
    layers: usize,
    experts: usize,
    /// `[steps, layers, experts]`.
    values: Vec<f64>,
    layer_ids: Option<Vec<usize>>,
}

impl Loads {
    /// Row-major `values` of the shape `[experts]`, `[layers, experts]` or `[steps, layers, experts]`.
    pub fn new(shape: &[u64], values: Vec<f64>) -> Result<Self> {
        Self::named("the array", shape, values)
    }

    /// The numbers in `tensor`, which has a shape that [`new`](Self::new) takes.
    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        Self::of_tensor("the array", tensor)
    }

    pub(crate) fn of_tensor(name: &str, tensor: &Tensor) -> Result<Self> {
        Self::check_shape(name, tensor.shape())?;
        Self::named(name, tensor.shape(), numbers(name, tensor)?)
    }

    pub(crate) fn named(name: &str, shape: &[u64], values: Vec<f64>) -> Result<Self> {
        let (count, layers, experts) = Self::check_shape(name, shape)?;
        same(name, "loads", count, values.len())?;
        // Sums of anything larger could overflow.
        if let Some(at) = values.iter().position(|value| !(0.0..=1e290).contains(value)) {
            let (layer, expert, value) = (at / experts % layers, at % experts, values[at]);
            return Err(ExpertsError::BadLoad { name: name.into(), layer, expert, value }.into());
        }
        Ok(Self { layers, experts, values, layer_ids: None })
    }

    /// The numbers of values, layers and experts in loads of `shape`.
    pub(crate) fn check_shape(name: &str, shape: &[u64]) -> Result<(usize, usize, usize)> {
        let (layers, experts) = match *shape {
            [experts] if experts > 0 => (1, experts as usize),
            [layers, experts] | [_, layers, experts] if !shape.contains(&0) => {
                (layers as usize, experts as usize)
            }
            _ => return Err(ExpertsError::LoadsShape { name: name.into(), shape: shape.into() }.into()),
        };
        let count = element_count(shape).unwrap_or(u64::MAX) as usize;
        at_most(layers, "layers", MAX_LAYERS)?;
        at_most(experts, "experts in a layer", MAX_SLOTS)?;
        at_most(count, "loads", MAX_LOADS)?;
        Ok((count, layers, experts))
    }

    /// Gives each row its index among the model's layers.
    pub fn with_layer_ids(self, ids: Vec<usize>) -> Result<Self> {
        check_layer_ids(&ids, self.layers)?;
        Ok(Self { layer_ids: Some(ids), ..self })
    }

    /// Says that the rows are the model's layers from `first` on.
    pub fn starting_at(self, first: usize) -> Result<Self> {
        let ids = (0..self.layers).map(|row| first.saturating_add(row)).collect();
        self.with_layer_ids(ids)
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.layers
    }

    /// The number of experts in a layer.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// Each row's index among the model's layers, if that is known.
    pub fn layer_ids(&self) -> Option<&[usize]> {
        self.layer_ids.as_deref()
    }

    /// Each step's `[layers, experts]`.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = &[f64]> {
        self.values.chunks_exact(self.layers * self.experts)
    }

    /// `[layers, experts]`, summed over the steps.
    pub fn total(&self) -> Vec<f64> {
        let mut total = vec![0.0; self.layers * self.experts];
        for step in self.steps() {
            total.iter_mut().zip(step).for_each(|(sum, value)| *sum += value);
        }
        total
    }

    /// Adds the steps of `later`, which is called `name`.
    pub fn append(&mut self, name: &str, later: Self) -> Result<()> {
        same(name, "layers", self.layers, later.layers)?;
        same(name, "experts", self.experts, later.experts)?;
        at_most(self.values.len() + later.values.len(), "loads", MAX_LOADS)?;
        if self.layer_ids().zip(later.layer_ids()).is_some_and(|(own, other)| own != other) {
            return Err(malformed(name, "further loads", "they are of other layers").into());
        }
        self.layer_ids = self.layer_ids.take().or(later.layer_ids);
        self.values.extend(later.values);
        Ok(())
    }
}

pub(crate) fn check_layer_ids(ids: &[usize], layers: usize) -> Result<()> {
    same("the list of layers", "entries", layers, ids.len())?;
    at_most(ids.iter().max().map_or(0, |last| last.saturating_add(1)), "layers", MAX_LAYERS)?;
    Ok(require(ids.is_sorted_by(|a, b| a < b), "layers", "in ascending order", format_args!("{ids:?}"))?)
}

/// The elements of `tensor`, in row-major order.
pub(crate) fn numbers(name: &str, tensor: &Tensor) -> Result<Vec<f64>> {
    let (dtype, bytes) = (tensor.dtype(), packed(tensor)?);
    macro_rules! read {
        ($type:ty, $bytes:expr) => {
            $bytes.as_chunks().0.iter().map(|&each| <$type>::from_le_bytes(each) as f64).collect()
        };
    }
    Ok(match dtype {
        Dtype::U8 => read!(u8, bytes),
        Dtype::I8 => read!(i8, bytes),
        Dtype::U16 => read!(u16, bytes),
        Dtype::I16 => read!(i16, bytes),
        Dtype::U32 => read!(u32, bytes),
        Dtype::I32 => read!(i32, bytes),
        Dtype::U64 => read!(u64, bytes),
        Dtype::I64 => read!(i64, bytes),
        Dtype::F32 => read!(f32, bytes),
        Dtype::F64 => read!(f64, bytes),
        _ if dtype.is_castable() => {
            let mut wide = vec![0; bytes.len() * 32 / dtype.bits() as usize];
            cast(dtype, &bytes, Dtype::F32, &mut wide)
                .map_err(|_| malformed(name, "numbers", "one is too large"))?;
            read!(f32, wide)
        }
        _ => {
            return Err(
                malformed(name, "numbers", format_args!("its dtype is {}", dtype.python_name())).into()
            );
        }
    })
}

/// The bytes of `tensor` in row-major order, copied only if it is strided or on a GPU.
pub(crate) fn packed(tensor: &Tensor) -> Result<std::borrow::Cow<'_, [u8]>> {
    if tensor.strides().is_some() {
        at_most(element_count(tensor.shape()).unwrap_or(u64::MAX) as usize, "strided values", MAX_LOADS)?;
    }
    weightplane_cuda::packed_bytes(tensor)
}
