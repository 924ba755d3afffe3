//! What torch pickles for a tensor: a view of a storage that lies outside the pickle.

use weightplane_base::{Error, Result};
use weightplane_tensor::{Dtype, Shape, Tensor, packed_strides};

use super::{dtype, signs};
use crate::pickle::Value;
use crate::{TorchError, limits};

/// A Parameter of a subclass of a tensor on a device is three.
const MAX_WRAPPERS: usize = 8;

/// A run of bytes that tensors share.
#[derive(Clone, Copy)]
pub(super) struct Storage<'a> {
    pub(super) key: &'a str,
    pub(super) bytes: u64,
    dtype: &'static str,
    /// Before torch 0.4 a storage could be a view that starts this many bytes into another.
    skip: u64,
}

impl<'a> Storage<'a> {
    /// From a reference to `("storage", class, key, device, count)`, with a view in the legacy form.
    pub(super) fn of(value: Value<'a>) -> Option<Self> {
        let id = value.persistent_id().filter(|id| id.item(0).and_then(Value::str) == Some("storage"))?;
        let (dtype, width) = dtype::of_storage_class(id.item(1)?.global()?.1)?;
        let key = id.item(2)?.str().filter(|key| key.len() <= 64)?;
        let skip = id.item(5).filter(|view| !view.is_none()).map_or(Some(0), |view| view.item(1)?.uint())?;
        let bytes = id.item(4)?.uint()?.checked_mul(width)?;
        Some(Self { key, bytes, dtype, skip: skip.checked_mul(width)? })
    }
}

/// A tensor that lies inside its storage.
pub(super) struct View<'a> {
    pub(super) storage: Storage<'a>,
    pub(super) dtype: Dtype,
    pub(super) shape: Shape,
    /// In bytes from the start of the storage.
    pub(super) offset: u64,
    /// In elements, unless the tensor is packed.
    pub(super) strides: Option<Box<[u64]>>,
    /// As [`signs::flipped_bytes`] gives them.
    pub(super) flipped_bytes: u8,
}

/// The name of `callable`, if it is one of torch's that make a tensor.
fn tensor_maker(callable: Value<'_>) -> Option<&str> {
    match callable.global()? {
        ("torch._utils" | "torch._tensor" | "torch.tensor", name) if name.starts_with("_rebuild_") => {
            Some(name)
        }
        ("torch.nn.parameter", name @ "Parameter") => Some(name),
        _ => None,
    }
}

/// Whether `value` is a tensor of any kind, readable or not.
pub(super) fn is_tensor(value: Value<'_>) -> bool {
    value.call().is_some_and(|(callable, _)| tensor_maker(callable).is_some())
}

/// The tensor being read, for errors.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub(crate) path: &'a str,
    pub(crate) tensor: &'a str,
}

impl Subject<'_> {
    pub(crate) fn damaged(self, fault: &'static str) -> Error {
        TorchError::DamagedTensor { path: self.path.into(), tensor: self.tensor.into(), fault }.into()
    }

    pub(crate) fn malformed(self) -> Error {
        self.damaged("is not described as torch describes one")
    }

    fn unsupported(self, what: impl Into<String>, remedy: &'static str) -> Error {
        let (path, tensor) = (self.path.into(), self.tensor.into());
        TorchError::UnsupportedTensor { path, tensor, what: what.into(), remedy }.into()
    }

    /// Our dtype for the one that torch calls `name`.
    pub(crate) fn dtype(self, name: &str) -> Result<Dtype> {
        let remedy = "cast it, or view it as a real or integer dtype";
        dtype::from_name(name).ok_or_else(|| self.unsupported(format!("of dtype {name}"), remedy))
    }

    /// A tuple or `torch.Size` with a number for each axis.
    pub(crate) fn per_axis(self, value: Option<Value<'_>>) -> Result<Shape> {
        let tuple = value.and_then(|value| value.call().map_or(Some(value), |(_, args)| args.item(0)));
        let items = tuple.and_then(Value::items).ok_or_else(|| self.malformed())?;
        limits::AXES.check(self.path, items.len() as u64)?;
        items.map(Value::uint).collect::<Option<_>>().ok_or_else(|| self.malformed())
    }

    /// A shape or position in torch's elements, as one in ours.
    pub(crate) fn in_our_elements(self, dtype: Dtype, mut shape: Shape) -> Result<Shape> {
        match (shape.last_mut(), dtype::lanes(dtype)) {
            (_, 1) => {}
            (Some(last), lanes) => *last = last.saturating_mul(lanes),
            (None, _) => return Err(self.unsupported("a scalar of packed 4-bit floats", "give it an axis")),
        }
        Ok(shape)
    }

    /// Reads a value for which [`is_tensor`] holds.
    pub(super) fn view<'a>(self, value: Value<'a>) -> Result<View<'a>> {
        let (mut call, mut cast) = (value.call(), None);
        for _ in 0..MAX_WRAPPERS {
            let Some((Some(maker), args)) = call.map(|(callable, args)| (tensor_maker(callable), args))
            else {
                break;
            };
            let refuse = |what: &str, remedy| Err(self.unsupported(what, remedy));
            call = match maker {
                "_rebuild_tensor" | "_rebuild_tensor_v2" => {
                    return self.dense(args, None, args.item(6), cast);
                }
                "_rebuild_tensor_v3" => return self.dense(args, args.item(6), args.item(7), cast),
                "Parameter" | "_rebuild_parameter" | "_rebuild_parameter_with_state" => {
                    args.item(0).and_then(Value::call)
                }
                "_rebuild_from_type" | "_rebuild_from_type_v2" => args.item(0).zip(args.item(2)),
                "_rebuild_device_tensor_from_cpu_tensor" => {
                    cast = args.item(1).and_then(Value::global).map(|(_, name)| name);
                    args.item(0).and_then(Value::call)
                }
                "_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor" => {
                    return refuse("sparse", "call to_dense() on it");
                }
                "_rebuild_qtensor" => return refuse("quantised by torch", "call dequantize() on it"),
                "_rebuild_nested_tensor" => return refuse("nested", "call unbind() on it"),
                "_rebuild_meta_tensor_no_storage" => {
                    return refuse("on the meta device, and has no data", "give it values");
                }
                "_rebuild_wrapper_subclass" => {
                    let class = args.item(0).and_then(Value::kind).unwrap_or_default();
                    return refuse(&format!("a {class} that wraps other tensors"), "make it a plain tensor");
                }
                _ => return refuse(&format!("made by {maker}"), "make it a plain tensor on the CPU"),
            };
        }
        Err(self.malformed())
    }

    /// `args` start with the storage, offset, shape and strides. `cast` is a dtype that torch would
    /// convert the tensor to.
    fn dense<'a>(
        self,
        args: Value<'a>,
        dtype: Option<Value<'_>>,
        flags: Option<Value<'_>>,
        cast: Option<&str>,
    ) -> Result<View<'a>> {
        let storage = args.item(0).and_then(Storage::of).ok_or_else(|| self.malformed())?;
        let name = dtype.map_or(Some(storage.dtype), |dtype| Some(dtype.global()?.1));
        let name = name.ok_or_else(|| self.malformed())?;
        let dtype = self.dtype(name)?;
        if cast.is_some_and(|cast| cast != name) {
            return Err(self.unsupported("stored in another dtype than its own", "move it to the CPU"));
        }
        let is_set = |flag| flags.and_then(|flags| flags.field(flag)?.bool()) == Some(true);
        let flipped_bytes = signs::flipped_bytes(dtype, is_set("neg"), is_set("conj")).ok_or_else(|| {
            self.unsupported(format!("a negated view of {name}"), "call resolve_neg() on it")
        })?;
        let first = args.item(1).and_then(Value::uint).ok_or_else(|| self.malformed())?;
        let (shape, mut strides) = (self.per_axis(args.item(2))?, self.per_axis(args.item(3))?);
        if shape.len() != strides.len() {
            return Err(self.malformed());
        }
        let lanes = dtype::lanes(dtype);
        if let (2.., Some(&extent), [outer @ .., last]) = (lanes, shape.last(), &mut strides[..]) {
            if extent > 1 && *last != 1 && !shape.contains(&0) {
                return Err(
                    self.unsupported("a strided view of packed 4-bit floats", "call contiguous() on it")
                );
            }
            outer.iter_mut().for_each(|stride| *stride = stride.saturating_mul(lanes));
            *last = 1;
        }
        let shape = self.in_our_elements(dtype, shape)?;

        let outside = || self.damaged("reaches outside its storage");
        let span = Tensor::span(dtype, &shape, Some(&strides)).ok_or_else(outside)?;
        if span == 0 {
            return Ok(View { storage, dtype, shape, offset: 0, strides: None, flipped_bytes });
        }
        let offset = first.saturating_mul(lanes * dtype.bits() / 8).saturating_add(storage.skip);
        if offset.checked_add(span).is_none_or(|end| end > storage.bytes) {
            return Err(outside());
        }
        let packed = packed_strides(&shape);
        let is_packed = (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == packed[axis]);
        Ok(View {
            storage,
            dtype,
            shape,
            offset,
            strides: (!is_packed).then(|| strides[..].into()),
            flipped_bytes,
        })
    }
}
