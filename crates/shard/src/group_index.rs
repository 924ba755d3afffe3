//! GPTQ's `g_idx` gives, for each input, the row of scales that it uses. A rank that holds only some
//! of those rows counts them from zero, so this is the one tensor whose values change in a cut.

use std::collections::BTreeMap;

use weightplane_base::Result;
use weightplane_plan::{Catalog, Chunk, Read, Scratch, Source, StoredSource};
use weightplane_storage::{Access, Blob};

use crate::LayoutError;

/// The bytes from `offset` on of the I32 indexes of groups that are in order.
fn ordered_bytes(group_size: u64, offset: u64) -> impl Iterator<Item = u8> {
    (offset..).map(move |byte| ((byte / 4 / group_size) as u32).to_le_bytes()[(byte % 4) as usize])
}

/// A stage that renumbers the pieces of group indexes, after checking that they were in order.
pub struct Renumbered<'a> {
    source: &'a dyn Source,
    group_sizes: BTreeMap<usize, u64>,
}

impl<'a> Renumbered<'a> {
    /// Wraps `source`. `group_sizes` has the positions of the tensors to renumber.
    pub fn new(source: &'a dyn Source, group_sizes: BTreeMap<usize, u64>) -> Self {
        Self { source, group_sizes }
    }
}

impl Source for Renumbered<'_> {
    fn catalog(&self) -> &Catalog {
        self.source.catalog()
    }

    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        self.source.fill(reads, scratch)?;
        for read in reads {
            let (Some(&group_size), [cut]) = (self.group_sizes.get(&read.tensor), read.piece.cuts()) else {
                continue;
            };
            let whole = |&(start, _): &(u64, u64)| {
                ordered_bytes(group_size, start * 4 + read.offset).take(read.out.len())
            };
            if !matches!(&cut.ranges[..], [range] if whole(range).eq(read.out.iter().copied())) {
                let tensor = self.catalog().tensors[read.tensor].name.clone();
                let why = "its groups are not in order, though quantization_config has no desc_act".into();
                return Err(LayoutError::Quantisation { tensor, why }.into());
            }
            read.out
                .iter_mut()
                .zip(ordered_bytes(group_size, read.offset))
                .for_each(|(out, byte)| *out = byte);
        }
        Ok(())
    }

    fn packed_chunk(&self, tensor: usize) -> Option<&Chunk> {
        self.source.packed_chunk(tensor).filter(|_| !self.group_sizes.contains_key(&tensor))
    }

    fn stored(&self) -> Vec<&StoredSource> {
        self.source.stored()
    }
}

/// The whole group index that renumbered pieces came from.
pub(crate) struct OrderedGroups {
    pub(crate) name: String,
    pub(crate) group_size: u64,
    pub(crate) bytes: u64,
}

impl Blob for OrderedGroups {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes
    }

    fn access(&self) -> Access {
        Access { window: 1 << 20, gap: 0, block: 1, depth: 1 }
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        out.iter_mut().zip(ordered_bytes(self.group_size, offset)).for_each(|(out, byte)| *out = byte);
        Ok(())
    }
}
