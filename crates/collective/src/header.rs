//! What a rank says of a call, ahead of its data on every link that the call uses.

use weightplane_tensor::{Dtype, ReduceOp};

use crate::Algorithm;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Split,
}

const KINDS: [&str; 10] = [
    "barrier",
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "split",
];

/// What all ranks must agree on.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) kind: Kind,
    pub(crate) dtype: Dtype,
    pub(crate) op: ReduceOp,
    pub(crate) root: usize,
    /// Of one rank's part, in bytes.
    pub(crate) len: usize,
    /// A hash of the lengths of all parts.
    pub(crate) parts: u64,
}

impl Terms {
    pub(crate) fn new(kind: Kind, dtype: Dtype, len: usize) -> Self {
        Self { kind, dtype, op: ReduceOp::Sum, root: 0, len, parts: 0 }
    }
}

#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// The call's number, as users count.
    number: u64,
    len: u64,
    parts: u64,
    root: u32,
    kind: u8,
    dtype: u8,
    op: u8,
    algorithm: u8,
    /// For an all-to-all, the bytes that follow on this link.
    pub(crate) share: u64,
    /// For an all-to-all, hashes of the shares sent less those expected. Over all ranks they add to 0.
    pub(crate) balance: u64,
}

impl Header {
    pub(crate) fn new(number: u64, terms: Terms, algorithm: Algorithm) -> Self {
        let Terms { kind, dtype, op, root, len, parts } = terms;
        let (kind, dtype, op, algorithm) = (kind as u8, dtype as u8, op as u8, algorithm as u8);
        Self {
            number,
            len: len as u64,
            parts,
            root: root as u32,
            kind,
            dtype,
            op,
            algorithm,
            share: 0,
            balance: 0,
        }
    }

    /// Such as "call 3 (broadcast)".
    pub(crate) fn title(&self) -> String {
        if self.number == 0 {
            "the forming of the group".into()
        } else {
            format!("call {} ({})", self.number, self.kind())
        }
    }

    fn kind(&self) -> &'static str {
        KINDS.get(usize::from(self.kind)).unwrap_or(&"?")
    }

    /// `bytes` as a number of elements.
    fn count(&self, bytes: u64) -> u64 {
        bytes * 8 / Dtype::ALL.get(usize::from(self.dtype)).map_or(8, |dtype| dtype.bits())
    }

    fn terms(&self) -> [(&'static str, String); 7] {
        let name = |name: Option<&str>| name.unwrap_or("?").to_owned();
        [
            ("the number of the call", self.number.to_string()),
            ("the operation", self.kind().into()),
            ("the dtype", name(Dtype::ALL.get(usize::from(self.dtype)).map(|dtype| dtype.python_name()))),
            ("the reduction", name(ReduceOp::ALL.get(usize::from(self.op)).map(|op| op.name()))),
            ("the root", self.root.to_string()),
            ("the count", self.count(self.len).to_string()),
            ("the algorithm", name(Algorithm::ALL.get(usize::from(self.algorithm)).map(|each| each.name()))),
        ]
    }

    /// Says how `theirs` differs, if it does. `expected` is the share that this rank has room for.
    pub(crate) fn dispute(&self, rank: usize, theirs: &Self, peer: usize, expected: usize) -> Option<String> {
        let agreed = ..std::mem::offset_of!(Self, share);
        if bytemuck::bytes_of(self)[agreed] == bytemuck::bytes_of(theirs)[agreed] {
            return (self.kind == Kind::AllToAll as u8 && theirs.share != expected as u64).then(|| {
                let (title, sent, expected) = (self.title(), self.count(theirs.share), self.count(expected as u64));
                format!("ranks disagree on the count in {title}: rank {peer} sends {sent} to rank {rank}, which expects {expected}")
            });
        }
        let ((a, first), (b, second)) =
            if rank < peer { ((rank, self), (peer, theirs)) } else { ((peer, theirs), (rank, self)) };
        let differing = first.terms().into_iter().zip(second.terms()).find(|(one, other)| one != other);
        let title = first.title();
        Some(match differing {
            Some(((term, one), (_, other))) => {
                format!("ranks disagree on {term} in {title}: rank {a} has {one}, and rank {b} has {other}")
            }
            None => format!("ranks {a} and {b} disagree on the counts of the other ranks' parts in {title}"),
        })
    }
}

/// Scatters the bits of a pair of numbers.
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    weightplane_tensor::checksum::of_block(bytemuck::bytes_of(&[a, b]))
}
