//! The collectives as users call them. Each checks its own arguments, states its terms, and runs.

use weightplane_base::Result;
use weightplane_tensor::{Dtype, ReduceOp, Reduction};

use crate::error::usage;
use crate::header::{Kind, Terms, mix};
use crate::wire::Step;
use crate::{Group, Values, ValuesMut};

impl Group {
    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Terms::new(Kind::Barrier, Dtype::U8, 0), 0, false, |_, _| Ok(()))
    }

    /// Combines the data of all ranks, in place on each.
    pub fn all_reduce<'a>(&self, data: impl Into<ValuesMut<'a>>, op: ReduceOp) -> Result<()> {
        let data = data.into();
        let dtype = data.dtype;
        let (reduction, data) = self.checked(|| Ok((Reduction::new(dtype, op)?, data.whole()?)))?;
        let terms = Terms { op, ..Terms::new(Kind::AllReduce, dtype, data.len()) };
        self.run(terms, 0, !data.is_empty(), |engine, sums| engine.all_reduce(reduction, data, sums))
    }

    /// Combines the data of all ranks into that of `root`. The others' stays as it is.
    pub fn reduce<'a>(&self, data: impl Into<ValuesMut<'a>>, root: usize, op: ReduceOp) -> Result<()> {
        let data = data.into();
        let dtype = data.dtype;
        let (root, reduction, data) =
            self.checked(|| Ok((self.member(root)?, Reduction::new(dtype, op)?, data.whole()?)))?;
        let terms = Terms { op, root, ..Terms::new(Kind::Reduce, dtype, data.len()) };
        self.run(terms, 0, false, |engine, _| engine.reduce(reduction, data, root))
    }

    /// Copies the data of `root` over that of the others.
    pub fn broadcast<'a>(&self, data: impl Into<ValuesMut<'a>>, root: usize) -> Result<()> {
        let data = data.into();
        let dtype = data.dtype;
        let (root, data) = self.checked(|| Ok((self.member(root)?, data.whole()?)))?;
        let terms = Terms { root, ..Terms::new(Kind::Broadcast, dtype, data.len()) };
        self.run(terms, 0, false, |engine, _| engine.broadcast(data, root))
    }

    /// Returns the `bytes` of `root`, whose length the others need not know. This counts as two calls.
    pub fn broadcast_bytes(&self, mut bytes: Vec<u8>, root: usize) -> Result<Vec<u8>> {
        let mut len = [bytes.len() as u64];
        self.broadcast(&mut len, root)?;
        bytes.resize(len[0] as usize, 0);
        self.broadcast(&mut bytes, root)?;
        Ok(bytes)
    }

    /// Fills each rank's part of `output` with that rank's `input`.
    pub fn all_gather<'a>(
        &self,
        input: impl Into<Values<'a>>,
        output: impl Into<ValuesMut<'a>>,
    ) -> Result<()> {
        self.gather_all(Kind::AllGather, Some(input.into()), output.into())
    }

    /// An all-gather whose input is this rank's part of `output`.
    pub fn all_gather_in_place<'a>(&self, output: impl Into<ValuesMut<'a>>) -> Result<()> {
        self.gather_all(Kind::AllGather, None, output.into())
    }

    pub(crate) fn gather_all(
        &self,
        kind: Kind,
        input: Option<Values<'_>>,
        output: ValuesMut<'_>,
    ) -> Result<()> {
        let dtype = output.dtype;
        let (input, mut parts) = self.checked(|| {
            let parts = output.for_ranks(self.size())?;
            let input =
                input.map(|input| matching((input.dtype, input.whole()?), (dtype, parts[self.rank()])));
            Ok((input.transpose()?, parts))
        })?;
        let (terms, are_filled) = terms_of_parts(kind, dtype, &parts);
        self.run(terms, 0, are_filled, |engine, _| engine.all_gather(input, &mut parts))
    }

    /// Combines every rank's part for this rank into `output`.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<Values<'a>>,
        output: impl Into<ValuesMut<'a>>,
        op: ReduceOp,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        let dtype = input.dtype;
        let (reduction, parts, output) = self.checked(|| {
            let parts = input.for_ranks(self.size())?;
            let output = matching((output.dtype, output.whole()?), (dtype, parts[self.rank()]))?;
            Ok((Reduction::new(dtype, op)?, parts, output))
        })?;
        let (terms, are_filled) = terms_of_parts(Kind::ReduceScatter, dtype, &parts);
        self.run(Terms { op, ..terms }, 0, are_filled, |engine, _| {
            engine.reduce_scatter(reduction, &parts, output)
        })
    }

    /// Fills each rank's part of `output`, which only `root` gives, with that rank's `input`.
    pub fn gather<'a>(
        &self,
        input: impl Into<Values<'a>>,
        output: Option<ValuesMut<'a>>,
        root: usize,
    ) -> Result<()> {
        let input = input.into();
        let dtype = input.dtype;
        let (input, parts) = self.checked(|| {
            let input = input.whole()?;
            Ok((input, self.parts_of_root(output, root, (dtype, input))?))
        })?;
        self.run(Terms { root, ..Terms::new(Kind::Gather, dtype, input.len()) }, 0, false, |engine, _| {
            let (mut step, mut own) = (Step::default(), None);
            if parts.is_empty() {
                step.send(root, input);
            }
            for (rank, part) in parts.into_iter().enumerate() {
                if rank == root { own = Some(part) } else { _ = step.receive(rank, part) }
            }
            engine.run_beside_copy(&mut step, own.map(|own| (input, own)))
        })
    }

    /// Fills `output` with this rank's part of `input`, which only `root` gives.
    pub fn scatter<'a>(
        &self,
        input: Option<Values<'a>>,
        output: impl Into<ValuesMut<'a>>,
        root: usize,
    ) -> Result<()> {
        let output = output.into();
        let dtype = output.dtype;
        let (parts, output) = self.checked(|| {
            let output = output.whole()?;
            Ok((self.parts_of_root(input, root, (dtype, output))?, output))
        })?;
        self.run(Terms { root, ..Terms::new(Kind::Scatter, dtype, output.len()) }, 0, false, |engine, _| {
            let mut step = Step::default();
            let Some(&own) = parts.get(root) else { return engine.wire.run(step.receive(root, output)) };
            for (rank, part) in parts.iter().enumerate().filter(|&(rank, _)| rank != root) {
                step.send(rank, part);
            }
            engine.run_beside_copy(&mut step, Some((own, output)))
        })
    }

    /// Sends each rank its part of `input`, and fills that rank's part of `output` with what it sends.
    pub fn all_to_all<'a>(
        &self,
        input: impl Into<Values<'a>>,
        output: impl Into<ValuesMut<'a>>,
    ) -> Result<()> {
        let (input, output, rank, size) = (input.into(), output.into(), self.rank(), self.size());
        let dtype = input.dtype;
        let (sent, mut received) = self.checked(|| {
            let (sent, output_dtype, received) =
                (input.for_ranks(size)?, output.dtype, output.for_ranks(size)?);
            matching((dtype, sent[rank]), (output_dtype, received[rank]))?;
            Ok((sent, received))
        })?;
        let hash = |from: usize, to: usize, len: usize| mix((from * size + to) as u64, len as u64);
        let balance = |other| {
            hash(rank, other, sent[other].len()).wrapping_sub(hash(other, rank, received[other].len()))
        };
        let balance = (0..size).map(balance).fold(0, u64::wrapping_add);
        self.run(Terms::new(Kind::AllToAll, dtype, 0), balance, true, |engine, _| {
            let mut step = Step::default();
            for other in (rank + 1..size).chain(0..rank) {
                step.send(other, sent[other]).receive(other, std::mem::take(&mut received[other]));
            }
            engine.run_beside_copy(&mut step, Some((sent[rank], std::mem::take(&mut received[rank]))))
        })
    }

    pub(crate) fn checked<T>(&self, check: impl FnOnce() -> Result<T>) -> Result<T> {
        check().inspect_err(|_| self.skip())
    }

    pub(crate) fn member(&self, rank: usize) -> Result<usize> {
        if rank < self.size() {
            Ok(rank)
        } else {
            Err(usage(format!("a group of {} has no rank {rank}", self.size())))
        }
    }

    /// A part like `own` for each rank on the root, and none elsewhere.
    fn parts_of_root<B: crate::values::Bytes>(
        &self,
        all: Option<crate::values::Parts<B>>,
        root: usize,
        own: (Dtype, &[u8]),
    ) -> Result<smallvec::SmallVec<[B; 4]>> {
        match all {
            _ if self.member(root)? != self.rank() => Ok(Default::default()),
            None => Err(usage(format!("rank {root} is the root, and must give a part for each rank"))),
            Some(all) => {
                let dtype = all.dtype;
                all.for_ranks(self.size())?.into_iter().map(|part| matching((dtype, part), own)).collect()
            }
        }
    }
}

/// Returns the first, if the two have the same dtype and length.
fn matching<B: AsRef<[u8]>>((dtype, bytes): (Dtype, B), (other_dtype, other): (Dtype, &[u8])) -> Result<B> {
    if (dtype, bytes.as_ref().len()) == (other_dtype, other.len()) {
        return Ok(bytes);
    }
    let describe = |dtype: Dtype, bytes: &[u8]| {
        format!("{} of {}", bytes.len() as u64 * 8 / dtype.bits(), dtype.python_name())
    };
    let (one, other) = (describe(dtype, bytes.as_ref()), describe(other_dtype, other));
    Err(usage(format!(
        "the input and the output do not fit each other: a rank's part is {one} in one, and {other} in the other"
    )))
}

/// Also returns whether no part is empty.
fn terms_of_parts(kind: Kind, dtype: Dtype, parts: &[impl AsRef<[u8]>]) -> (Terms, bool) {
    let mut lens = parts.iter().map(|part| part.as_ref().len());
    let hash = lens.clone().fold(0, |hash, len| mix(hash, len as u64));
    (Terms { parts: hash, ..Terms::new(kind, dtype, parts[0].as_ref().len()) }, lens.all(|len| len > 0))
}
