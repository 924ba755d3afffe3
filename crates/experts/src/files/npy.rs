//! NumPy's `.npy`.

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use weightplane_base::Result;
use weightplane_storage::Blob;
use weightplane_tensor::{Dtype, Tensor, packed_strides};

use crate::Loads;
use crate::error::malformed;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's header for a plain array takes 128 bytes, and longer ones are slow to parse.
const HEADER_LIMIT: u64 = 512;

pub(super) fn read(blob: &dyn Blob) -> Result<Loads> {
    let refuse = |why: String| malformed(blob.name(), "loads", why);
    let mut start = vec![0; blob.size().min(HEADER_LIMIT) as usize];
    blob.read_at(0, &mut start)?;
    // The parser trusts the header's length, and takes exponential time over nested brackets.
    let is_long = matches!(start[MAGIC.len()..], [2..=u8::MAX, _, _, _, a, b, ..] if [a, b] != [0, 0]);
    let header = start.split(|&byte| byte == b'}').next().unwrap_or_default();
    if is_long || header.iter().skip(12).filter(|byte| b"([{".contains(byte)).count() > 4 {
        return Err(refuse("its header is not that of a plain array".into()).into());
    }
    let mut rest = start.as_slice();
    let header = NpyHeader::from_reader(&mut rest)
        .map_err(|cause| refuse(format!("its header is damaged ({cause})")))?;
    let described = header.dtype();
    let number = if let DType::Plain(number) = &described { Some(number) } else { None };
    let dtype = number.and_then(|number| {
        let kind = match number.type_char() {
            TypeChar::Int => "int",
            TypeChar::Uint => "uint",
            TypeChar::Float => "float",
            _ => return None,
        };
        Dtype::from_python_name(&format!("{kind}{}", 8 * number.size_field()))
    });
    let dtype = dtype.ok_or_else(|| refuse(format!("its dtype is {}", described.descr())))?;

    let (shape, size) = (header.shape(), dtype.bits() as usize / 8);
    let (count, ..) = Loads::check_shape(blob.name(), shape)?;
    let offset = (start.len() - rest.len()) as u64;
    if blob.size() - offset != (count * size) as u64 {
        let why =
            format!("its shape {shape:?} needs {} bytes, but it has {}", count * size, blob.size() - offset);
        return Err(refuse(why).into());
    }
    let mut bytes = vec![0; count * size];
    blob.read_at(offset, &mut bytes)?;
    if number.is_some_and(|number| number.endianness() == Endianness::Big) {
        bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    let reversed = |axes: &[u64]| axes.iter().rev().copied().collect::<Vec<_>>();
    let strides = (header.order() == Order::Fortran).then(|| reversed(&packed_strides(&reversed(shape))));
    Loads::of_tensor(blob.name(), &Tensor::strided(dtype, shape, strides.as_deref(), bytes.into())?)
}
