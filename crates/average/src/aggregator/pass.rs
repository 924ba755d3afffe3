use std::ops::Range;

use weightplane_base::{Control, Result, cores, for_each_parallel};
use weightplane_plan::{Catalog, MemorySource, Scratch, Source, TensorInfo};
use weightplane_tensor::exact;

use super::{Form, Tally, held_as};
use crate::AverageError;
use crate::derived::Origins;
use crate::fetch::{BLOCK, Inputs, Stretch, Values, Wide, batches, count};
use crate::mean::empty;

/// One client, to be read twice: once to check it, and once to add it.
pub(super) struct Pass<'a> {
    inputs: Inputs<'a>,
    layout: &'a Catalog,
    form: Form,
    /// By tensor: the client's, if it has it, and then the reference's.
    origins: Vec<Origins>,
    batches: Vec<Vec<(usize, Range<u64>)>>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        client: &'a dyn Source,
        reference: Option<&'a MemorySource<'a>>,
        layout: &'a Catalog,
        positions: &[Option<usize>],
        form: Form,
    ) -> Self {
        let sources: Vec<_> = [client].into_iter().chain(reference.map(|source| source as _)).collect();
        let origins = |(tensor, position): (usize, &Option<usize>)| {
            position
                .map_or_else(Origins::new, |position| [(0, position), (1, tensor)][..sources.len()].into())
        };
        let origins = positions.iter().enumerate().map(origins).collect();
        let sent = layout.tensors.iter().enumerate().filter(|(tensor, _)| positions[*tensor].is_some());
        let batch = Inputs::batch_for(&sources);
        let batches = batches(sent.map(|(tensor, info)| (tensor, 0..count(info))), batch).collect();
        Self { inputs: Inputs::new(sources, batch), layout, form, origins, batches }
    }

    fn visit(
        &self,
        batch: &[(usize, Range<u64>)],
        scratch: &mut Scratch,
        work: impl FnMut(usize, Range<usize>, &[Values<'_>]) -> bool,
    ) -> Result<()> {
        let stretch = |(tensor, range): &(usize, Range<u64>)| Stretch {
            origins: &self.origins[*tensor],
            range: range.clone(),
        };
        self.inputs.visit(&batch.iter().map(stretch).collect::<Vec<_>>(), scratch, work, |index, element| {
            let TensorInfo { name, dtype, .. } = &self.layout.tensors[batch[index].0];
            AverageError::OutOfRange { tensor: name.clone(), dtype: *dtype, element }.into()
        })
    }

    /// The integers that the client stands for.
    fn integers<'b>(&self, inputs: &'b [Values<'b>]) -> impl Iterator<Item = i128> + use<'b> {
        let mut base = inputs.get(1).filter(|_| self.form == Form::Diff).map(Values::integers);
        inputs[0].integers().map(move |value| value + base.as_mut().and_then(Iterator::next).unwrap_or(0))
    }

    /// Returns the norm of the client's diff, or of its weights if there is no reference.
    pub(super) fn check(&self, is_clipped: bool, control: &Control) -> Result<f64> {
        let mut squares = vec![0.0; self.batches.len()];
        let jobs = self.batches.iter().zip(&mut squares);
        for_each_parallel(
            jobs,
            control.threads_or(cores().min(16)),
            control,
            |scratch: &mut Scratch, (batch, total)| {
                let (mut wide, mut narrow) = (Wide::new(), [0; BLOCK * 8]);
                self.visit(batch, scratch, |index, place, inputs| {
                    let (dtype, wide) =
                        (self.layout.tensors[batch[index].0].dtype, &mut wide.0[..place.len()]);
                    if dtype.is_whole() {
                        let element = &mut [0; 8][..dtype.bits() as usize / 8];
                        return self.integers(inputs).all(|value| exact::put_integer(value, dtype, element));
                    }
                    inputs[0].widen(wide);
                    if let Some(reference) = inputs.get(1).filter(|_| self.form == Form::Weights) {
                        exact::add_scaled(reference.dtype, reference.bytes, -1.0, wide);
                    }
                    let sum = sum_of_squares(wide);
                    *total += sum;
                    // A diff that takes the weights out of their dtype would fail the round for everyone.
                    if let Some(reference) = inputs.get(1).filter(|_| self.form == Form::Diff && !is_clipped)
                    {
                        exact::add_scaled(reference.dtype, reference.bytes, 1.0, wide);
                        return exact::narrow(wide, reference.dtype, &mut narrow[..reference.bytes.len()]);
                    }
                    // The squares of finite f64 values can overflow.
                    sum.is_finite() || wide.iter().all(|value| value.is_finite())
                })
            },
        )?;
        Ok(squares.iter().sum::<f64>().sqrt())
    }

    pub(super) fn add(
        &self,
        mut sums: &mut [f64],
        tallies: &[Tally],
        (weight, scale): (f64, f64),
        control: &Control,
    ) -> Result<()> {
        let mut taken = 0;
        let mut room = |(tensor, range): &(usize, Range<u64>)| {
            let start = tallies[*tensor].start + range.start as usize;
            let _skipped = sums.split_off_mut(..start - taken);
            taken = start + (range.end - range.start) as usize;
            sums.split_off_mut(..taken - start).unwrap_or_default()
        };
        let jobs = self.batches.iter().map(|batch| (batch, batch.iter().map(&mut room).collect::<Vec<_>>()));
        for_each_parallel(
            jobs,
            control.threads_or(cores().min(16)),
            control,
            |scratch: &mut Scratch, (batch, mut rooms)| {
                self.visit(batch, scratch, |index, place, inputs| {
                    let (tensor, sums) = (batch[index].0, &mut rooms[index][place]);
                    let (dtype, mean) = (self.layout.tensors[tensor].dtype, tallies[tensor].mean);
                    if dtype.is_whole() {
                        let (held, elements) = (held_as(dtype), bytemuck::cast_slice_mut::<_, [u8; 8]>(sums));
                        return elements.iter_mut().zip(self.integers(inputs)).all(|(element, value)| {
                            let earlier = exact::integers(held, element).next().filter(|_| mean.total > 0.0);
                            exact::put_integer(
                                earlier.map_or(value, |earlier| earlier.max(value)),
                                held,
                                element,
                            )
                        });
                    }
                    if mean.total == 0.0 {
                        empty(sums);
                    }
                    let _ = mean.add(&inputs[0], weight, scale, sums);
                    true
                })
            },
        )
    }
}

/// In a fixed number of lanes, so that every CPU gives the same sum.
#[multiversion::multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn sum_of_squares(values: &[f64]) -> f64 {
    let (mut lanes, (blocks, rest)) = ([0.0; 32], values.as_chunks::<32>());
    for block in blocks {
        lanes.iter_mut().zip(block).for_each(|(lane, value)| *lane += value * value);
    }
    lanes.iter().sum::<f64>() + rest.iter().map(|value| value * value).sum::<f64>()
}
