//! Lays out a `torch.save` file.

use weightplane_base::Result;
use weightplane_plan::{Catalog, Content, Stream, TensorInfo, Wanted};
use weightplane_tensor::{Shape, packed_strides};

use super::archive::{BYTE_ORDER, LITTLE_ENDIAN, PICKLE};
use super::dtype;
use crate::TorchError;
use crate::pickle::Emitter;
use crate::zip::{CrcFields, Layout};

/// Torch's own name for the top folder when it is not told the file's.
const FOLDER: &str = "archive";
const ARCHIVE_VERSION: &[u8] = b"3\n";
/// Lightning needs some version. It migrates checkpoints from before this one, and warns of any
/// that is newer than itself.
const LIGHTNING_VERSION: &str = "2.0.0";

/// What `torch.load` returns.
#[derive(Clone, Copy)]
pub(crate) enum Root {
    /// The tensors by name.
    StateDict,
    /// The least that Lightning's `load_from_checkpoint` accepts.
    Lightning,
}

/// A tensor in torch's terms, with a storage to itself.
struct Saved {
    key: usize,
    dtype: &'static str,
    shape: Shape,
    bytes: u64,
}

/// Lays out a file that holds every tensor of `catalog`.
pub(crate) fn stream(catalog: &Catalog, root: Root) -> Result<(Stream, CrcFields)> {
    let saved = catalog.tensors.iter().enumerate().map(Saved::new).collect::<Result<Vec<_>>>()?;
    let state_dict = |out: &mut Emitter| {
        out.dict(catalog.tensors.iter().map(|info| &*info.name).zip(&saved), |out, tensor| tensor.emit(out));
    };
    let pickle = Emitter::pickle(|out| match root {
        Root::StateDict => state_dict(out),
        Root::Lightning => {
            let entries = [("pytorch-lightning_version", Some(LIGHTNING_VERSION)), ("state_dict", None)];
            out.dict(entries, |out, text| match text {
                Some(text) => out.str(text),
                None => state_dict(out),
            });
        }
    });

    let mut layout = Layout::default();
    let mut add = |name: &str, content| layout.add(&format!("{FOLDER}/{name}"), content);
    add(PICKLE, Content::Bytes(pickle));
    add(BYTE_ORDER, Content::Bytes(LITTLE_ENDIAN.into()));
    for wanted in Wanted::everything(catalog) {
        add(&format!("data/{}", wanted.tensor), Content::Piece(wanted));
    }
    add("version", Content::Bytes(ARCHIVE_VERSION.into()));
    Ok(layout.finish())
}

impl Saved {
    fn new((key, info): (usize, &TensorInfo)) -> Result<Self> {
        let refuse = || TorchError::NotInTorch {
            tensor: info.name.clone(),
            dtype: info.dtype,
            shape: info.shape.clone(),
        };
        let dtype = dtype::name(info.dtype).ok_or_else(refuse)?;
        let (mut shape, lanes) = (info.shape.clone(), dtype::lanes(info.dtype));
        if let Some(last) = shape.last_mut() {
            *last = last.is_multiple_of(lanes).then_some(*last / lanes).ok_or_else(refuse)?;
        }
        Ok(Self { key, dtype, shape, bytes: info.bytes })
    }

    fn emit(&self, out: &mut Emitter) {
        let class = dtype::storage_class(self.dtype);
        let rebuild = if class.is_some() { "_rebuild_tensor_v2" } else { "_rebuild_tensor_v3" };
        out.call("torch._utils", rebuild, |out| {
            out.persistent(|out| {
                out.str("storage");
                match class {
                    Some(class) => out.global("torch", class),
                    None => out.global("torch.storage", "UntypedStorage"),
                }
                out.str(&self.key.to_string());
                out.str("cpu");
                out.uint(if class.is_some() { self.shape.iter().product() } else { self.bytes });
            });
            out.uint(0);
            for per_axis in [&self.shape, &packed_strides(&self.shape)] {
                out.tuple(|out| per_axis.iter().for_each(|&number| out.uint(number)));
            }
            // It needs no gradient, and has no hooks.
            out.bool(false);
            out.call("collections", "OrderedDict", |_| {});
            if class.is_none() {
                out.global("torch", self.dtype);
            }
        });
    }
}
