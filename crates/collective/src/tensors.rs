//! Calls on tensors as frameworks hand them over: strided, on a GPU, or sharing memory with each other.

use smallvec::SmallVec;
use weightplane_base::Result;
use weightplane_cuda::{to_host, write_back};
use weightplane_tensor::{Dtype, ReduceOp, Tensor};

use crate::error::usage;
use crate::{Group, Values, ValuesMut};

/// A collective, for [`Group::call`].
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each is the method of `Group` with that name")]
pub enum Call {
    Barrier,
    AllReduce {
        op: ReduceOp,
    },
    Reduce {
        root: usize,
        op: ReduceOp,
    },
    Broadcast {
        root: usize,
    },
    AllGather,
    ReduceScatter {
        op: ReduceOp,
    },
    Gather {
        root: usize,
    },
    Scatter {
        root: usize,
    },
    /// The numbers of rows for each rank in a single input and output. Empty means even shares.
    AllToAll {
        input_rows: Vec<usize>,
        output_rows: Vec<usize>,
    },
}

/// A packed copy on the host, of a tensor that is strided or on a GPU.
pub(crate) fn staged(tensor: &Tensor) -> Result<Option<Tensor>> {
    (!tensor.is_plain()).then(|| to_host(tensor)).transpose()
}

/// As [`staged`], for an output.
pub(crate) fn stand_in(output: &Tensor) -> Result<Option<Tensor>> {
    if output.overlaps_itself() {
        return Err(usage("elements of an output share memory, as after expand(); pass a copy"));
    }
    staged(output)
}

fn overlap(a: &Tensor, b: &Tensor) -> bool {
    let (a, b) = (a.buffer().addresses(), b.buffer().addresses());
    a.start.max(b.start) < a.end.min(b.end)
}

fn common_dtype(tensors: &[Tensor]) -> Result<Dtype> {
    let dtype = tensors.first().map_or(Dtype::U8, Tensor::dtype);
    match tensors.iter().find(|tensor| tensor.dtype() != dtype) {
        Some(other) => Err(usage(format!("a list of tensors mixes {dtype} and {}", other.dtype()))),
        None => Ok(dtype),
    }
}

type Copies = SmallVec<[Option<Tensor>; 1]>;

impl Group {
    /// Makes a collective on tensors of any strides. Where the method takes a part for each rank, give
    /// one tensor to cut evenly, or one for each. Data that changes in place is an output.
    pub fn call(&self, call: &Call, inputs: &[Tensor], outputs: &mut [Tensor]) -> Result<()> {
        let in_place = matches!(call, Call::AllGather) && self.is_own_part(inputs, outputs);
        let inputs = if in_place { &[] } else { inputs };
        let (input_copies, mut stand_ins) = self.checked(|| stage(inputs, outputs))?;
        self.call_packed(call, in_place, (inputs, &input_copies), (outputs, &mut stand_ins))?;
        let mut staged =
            stand_ins.iter().zip(outputs).filter_map(|(copy, output)| Some((copy.as_ref()?, output)));
        staged.try_for_each(|(copy, output)| write_back(copy, output))
    }

    fn call_packed(
        &self,
        call: &Call,
        in_place: bool,
        (inputs, input_copies): (&[Tensor], &Copies),
        (outputs, stand_ins): (&mut [Tensor], &mut Copies),
    ) -> Result<()> {
        let (input, output) = self.checked(|| {
            if let Call::AllToAll { input_rows, output_rows } = call {
                self.check_rows(inputs, input_rows)?;
                self.check_rows(outputs, output_rows)?;
            }
            let row = |tensors: &[Tensor]| {
                tensors.first().map_or(1, |first| first.shape().iter().skip(1).product::<u64>())
            };
            let (rows, dtypes) =
                ((row(inputs), row(outputs)), (common_dtype(inputs)?, common_dtype(outputs)?));
            let read =
                inputs.iter().zip(input_copies).map(|(own, copy)| copy.as_ref().unwrap_or(own).bytes());
            let written =
                outputs.iter_mut().zip(stand_ins).map(|(own, copy)| copy.as_mut().unwrap_or(own).bytes_mut());
            let mut input = Values { dtype: dtypes.0, parts: read.collect::<Result<_>>()? };
            let mut output = ValuesMut { dtype: dtypes.1, parts: written.collect::<Result<_>>()? };
            if let Call::AllToAll { input_rows, output_rows } = call {
                let counts = |rows: &[usize], row: u64| {
                    rows.iter().map(|rows| rows.saturating_mul(row as usize)).collect::<Vec<_>>()
                };
                input =
                    if input_rows.is_empty() { input } else { input.split(&counts(input_rows, rows.0))? };
                output = if output_rows.is_empty() {
                    output
                } else {
                    output.split(&counts(output_rows, rows.1))?
                };
            }
            Ok((input, output))
        })?;
        match *call {
            Call::Barrier => self.barrier(),
            Call::AllReduce { op } => self.all_reduce(output, op),
            Call::Reduce { root, op } => self.reduce(output, root, op),
            Call::Broadcast { root } => self.broadcast(output, root),
            Call::AllGather if in_place => self.all_gather_in_place(output),
            Call::AllGather => self.all_gather(input, output),
            Call::ReduceScatter { op } => self.reduce_scatter(input, output, op),
            Call::Gather { root } => self.gather(input, Some(output), root),
            Call::Scatter { root } => self.scatter(Some(input), output, root),
            Call::AllToAll { .. } => self.all_to_all(input, output),
        }
    }

    /// Even shares of the elements would cut a row in two, if the rows cannot be shared evenly.
    fn check_rows(&self, tensors: &[Tensor], rows: &[usize]) -> Result<()> {
        let size = self.size();
        if ![0, size].contains(&rows.len()) {
            return Err(usage(format!("give a number of rows for each of the {size} ranks")));
        }
        let ([whole], []) = (tensors, rows) else { return Ok(()) };
        match whole.shape().first() {
            Some(count) if !count.is_multiple_of(size as u64) => {
                Err(usage(format!("{count} rows cannot be shared evenly among {size} ranks")))
            }
            _ => Ok(()),
        }
    }

    /// Whether the input of an all-gather is this rank's part of the output, as FSDP has it.
    fn is_own_part(&self, inputs: &[Tensor], outputs: &[Tensor]) -> bool {
        let ([input], Some(output)) = (inputs, outputs.get(self.rank()).or(outputs.first())) else {
            return false;
        };
        let (own, all) = (input.buffer().addresses(), output.buffer().addresses());
        let (place, parts) = if outputs.len() == 1 { (self.rank(), self.size()) } else { (0, 1) };
        (input.strides(), output.strides(), input.dtype()) == (None, None, output.dtype())
            && (own.start, own.len() * parts) == (all.start + place * own.len(), all.len())
    }
}

/// Copies of the inputs that are not plain or would be overwritten, and stand-ins for such outputs.
fn stage(inputs: &[Tensor], outputs: &[Tensor]) -> Result<(Copies, Copies)> {
    let is_direct = |output: &&Tensor| output.strides().is_none() && !output.buffer().addresses().is_empty();
    let mut direct: SmallVec<[_; 8]> = outputs.iter().filter(is_direct).collect();
    direct.sort_unstable_by_key(|output| output.buffer().addresses().start);
    if direct.windows(2).any(|pair| overlap(pair[0], pair[1])) {
        return Err(usage("two outputs share memory, as in [tensor] * n; give each rank's part its own"));
    }
    let copy = |input: &Tensor| {
        let after = direct
            .partition_point(|output| output.buffer().addresses().end <= input.buffer().addresses().start);
        let is_at_risk = direct.get(after).is_some_and(|output| overlap(input, output));
        if is_at_risk { to_host(input).map(Some) } else { staged(input) }
    };
    Ok((
        inputs.iter().map(copy).collect::<Result<_>>()?,
        outputs.iter().map(stand_in).collect::<Result<_>>()?,
    ))
}
