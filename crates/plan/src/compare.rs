use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use weightplane_base::{Control, Result};

use crate::execute::take;
use crate::{Catalog, Discard, Mismatch, Plan, Read, Scratch, Source, StoredSource, Target, Wanted, execute};

/// Reads `pieces` and keeps nothing, so that only the source's own checks run.
pub fn read_through(source: &dyn Source, pieces: Vec<Wanted>, label: &str, control: &Control) -> Result<()> {
    execute(
        source,
        &Plan::new(vec![pieces.into_iter().collect()]),
        vec![Target::Sink(&Discard)],
        label,
        control,
    )
}

/// A stage that compares whole tensors of one source with pieces of another, bit for bit.
pub struct Comparison<'a> {
    found: &'a dyn Source,
    expected: &'a dyn Source,
    /// For each tensor found, the piece that it should equal.
    counterparts: &'a [Option<&'a Wanted>],
    /// The first differing byte of each tensor that has one.
    differences: Mutex<BTreeMap<usize, u64>>,
}

impl<'a> Comparison<'a> {
    /// Compares each tensor of `found` that has a counterpart, of the same size, in `expected`.
    pub fn run(
        found: &'a dyn Source,
        expected: &'a dyn Source,
        counterparts: &'a [Option<&'a Wanted>],
        control: &Control,
    ) -> Result<Vec<Mismatch>> {
        let stage = Self { found, expected, counterparts, differences: Mutex::default() };
        let mut pieces = Wanted::everything(found.catalog());
        pieces.retain(|wanted| counterparts[wanted.tensor].is_some());
        read_through(&stage, pieces, "comparing", control)?;
        let differences = stage.differences.into_inner().unwrap_or_else(PoisonError::into_inner);
        let describe = |(tensor, byte): (usize, u64)| {
            let info = &found.catalog().tensors[tensor];
            Mismatch::Values { tensor: info.name.clone(), first_element: byte * 8 / info.dtype.bits() }
        };
        Ok(differences.into_iter().map(describe).collect())
    }
}

impl Source for Comparison<'_> {
    fn catalog(&self) -> &Catalog {
        self.found.catalog()
    }

    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        self.found.fill(reads, scratch)?;
        scratch.with_buffer(reads.iter().map(|read| read.out.len()).sum(), |mut free, scratch| {
            let mirror = |read: &Read<'_>| {
                let Wanted { tensor, piece, .. } = self.counterparts[read.tensor]?;
                Some(Read {
                    tensor: *tensor,
                    piece,
                    offset: read.offset,
                    out: take(&mut free, read.out.len()),
                })
            };
            let mut mirrored: Vec<_> = reads.iter().filter_map(mirror).collect();
            self.expected.fill(&mut mirrored, scratch)?;
            for (found, expected) in reads.iter().zip(&mirrored).filter(|(a, b)| a.out != b.out) {
                let equal = found.out.iter().zip(&*expected.out).take_while(|(a, b)| a == b).count();
                let mut differences = self.differences.lock().unwrap_or_else(PoisonError::into_inner);
                let first = differences.entry(found.tensor).or_insert(u64::MAX);
                *first = (found.offset + equal as u64).min(*first);
            }
            Ok(())
        })
    }

    fn stored(&self) -> Vec<&StoredSource> {
        [self.found.stored(), self.expected.stored()].concat()
    }
}
