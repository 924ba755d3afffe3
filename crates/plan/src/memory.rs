use std::collections::BTreeMap;

use weightplane_base::Result;
use weightplane_tensor::{Piece, Tensor};

use crate::source::copies_for;
use crate::{Catalog, Read, Scratch, Source, StoredSource, TensorInfo};

/// Tensors in memory, as a source. They may be strided, share memory and be on GPUs.
pub struct MemorySource<'a> {
    catalog: Catalog,
    tensors: Vec<&'a Tensor>,
}

impl<'a> MemorySource<'a> {
    /// Borrows `tensors`, whose names must differ.
    pub fn new(
        tensors: impl IntoIterator<Item = (String, &'a Tensor)>,
        metadata: BTreeMap<String, String>,
    ) -> Result<Self> {
        let mut catalog = Catalog { name: "the given tensors".into(), metadata, ..Catalog::default() };
        let tensors = catalog.set_tensors(tensors.into_iter().map(describe).collect::<Result<_>>()?)?;
        Ok(Self { catalog, tensors })
    }

    /// The same tensors, with `name` for messages to call them by.
    #[must_use]
    pub fn named(mut self, name: &str) -> Self {
        self.catalog.name = name.into();
        self
    }

    /// Borrows `tensors` in the order given. Their names are only for messages, and may repeat.
    pub fn in_order(tensors: impl IntoIterator<Item = (String, &'a Tensor)>) -> Result<Self> {
        let (infos, tensors) = tensors.into_iter().map(describe).collect::<Result<(_, _)>>()?;
        Ok(Self { catalog: Catalog { tensors: infos, ..Catalog::default() }, tensors })
    }
}

fn describe((name, tensor): (String, &Tensor)) -> Result<(TensorInfo, &Tensor)> {
    Ok((TensorInfo::new(name, tensor.dtype(), tensor.shape().into())?, tensor))
}

impl Source for MemorySource<'_> {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn fill(&self, reads: &mut [Read<'_>], _scratch: &mut Scratch) -> Result<()> {
        reads.iter_mut().try_for_each(|read| {
            let (info, tensor) = (&self.catalog.tensors[read.tensor], self.tensors[read.tensor]);
            let (held, mut copied) = ((&Piece::WHOLE, tensor.strides()), Ok(()));
            copies_for(info, (read.piece, read.range()), held, |copy| {
                if copied.is_ok() {
                    copied = weightplane_cuda::read(tensor.buffer(), &copy, read.out);
                }
            })?;
            copied
        })
    }

    fn in_memory(&self, tensor: usize) -> Option<&[u8]> {
        Some(self.tensors[tensor]).filter(|tensor| tensor.is_plain())?.bytes().ok()
    }

    fn on_gpu(&self, tensor: usize) -> Option<&Tensor> {
        Some(self.tensors[tensor]).filter(|tensor| tensor.device().gpu().is_some())
    }

    fn stored(&self) -> Vec<&StoredSource> {
        Vec::new()
    }
}
