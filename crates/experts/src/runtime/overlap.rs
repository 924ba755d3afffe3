//! Whether strided tensors share bytes. Pitched slots may interleave, so their spans do not tell.

use std::ops::Range;

use weightplane_tensor::Tensor;

pub(super) fn overlap(a: &Tensor, b: &Tensor) -> bool {
    if a.overlaps_itself() || b.overlaps_itself() {
        return true;
    }
    let (mut a, mut b) = (runs(a).peekable(), runs(b).peekable());
    while let (Some(first), Some(second)) = (a.peek(), b.peek()) {
        match (first.end <= second.start, second.end <= first.start) {
            (true, _) => a.next(),
            (_, true) => b.next(),
            _ => return true,
        };
    }
    false
}

/// The stride and count of each axis that repeats, smallest stride first. A packed tensor has one.
fn axes(tensor: &Tensor) -> Vec<(u64, u64)> {
    if tensor.strides().is_some() { tensor.sorted_axes() } else { vec![(1, tensor.shape().iter().product())] }
}

/// The addresses that a tensor which does not overlap itself takes, ascending.
fn runs(tensor: &Tensor) -> impl Iterator<Item = Range<u64>> {
    let (mut axes, mut run) = (axes(tensor), 1);
    while axes.first().is_some_and(|&(stride, _)| stride == run) {
        run *= axes.remove(0).1;
    }
    let (start, bits) = (tensor.buffer().addresses().start as u64, tensor.dtype().bits());
    (0..axes.iter().map(|&(_, count)| count).product()).map(move |nth: u64| {
        let step = |(offset, rest): (u64, u64), &(stride, count): &(u64, u64)| {
            (offset + rest % count * stride, rest / count)
        };
        let (offset, _) = axes.iter().fold((0, nth), step);
        start + offset * bits / 8..start + ((offset + run) * bits).div_ceil(8)
    })
}
