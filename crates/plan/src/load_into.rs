//! Plans whose target is tensors that exist already.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;

use weightplane_base::{Control, Result};
use weightplane_tensor::Tensor;

use crate::{
    Comparison, MemorySource, Mismatch, PlanError, Signature, Source, Wanted, fill_tensors, match_tensors,
};

type Named<'a> = (&'a str, &'a mut Tensor);

/// Reads `pieces` into the existing tensors of the same names.
///
/// Names, dtypes and shapes are checked before anything is written; a failure after that is
/// [`PlanError::PartialWrite`]. Targets that are one tensor under several names (tied weights) need
/// only one of those names in the source.
pub fn load_into(
    source: &dyn Source,
    pieces: &[Wanted],
    targets: &mut [Named<'_>],
    control: &Control,
) -> Result<()> {
    let fills = Fills::pair(source, pieces, targets)?;
    let filled = targets.iter().zip(&fills.by_target).filter(|(_, piece)| piece.is_some());
    check_apart(filled.map(|((name, tensor), _)| (*name, &**tensor)).collect())?;
    fills.run(source, targets, control).map_err(|cause| PlanError::PartialWrite { cause }.into())
}

/// Which piece goes into which target.
struct Fills<'a> {
    /// For each target, the piece that fills it. Of tied targets only one has a piece.
    by_target: Vec<Option<&'a Wanted>>,
    /// Further pieces for targets that are already filled under another name: the two must agree.
    repeats: Vec<(usize, usize, &'a Wanted)>,
}

impl<'a> Fills<'a> {
    fn pair(source: &dyn Source, pieces: &'a [Wanted], targets: &[Named<'_>]) -> Result<Self> {
        let catalog = source.catalog();
        let found: Vec<_> = pieces.iter().map(|wanted| wanted.signature(catalog)).collect();
        let expected: Vec<_> = targets
            .iter()
            .map(|(name, tensor)| Signature { name, dtype: tensor.dtype(), shape: tensor.shape().into() })
            .collect();
        let (pairs, mut mismatches) = match_tensors(&found, &expected);

        let view = |target: usize| view_of(targets[target].1);
        let mut fills = Self { by_target: vec![None; targets.len()], repeats: Vec::new() };
        let mut filled = HashMap::with_capacity(targets.len());
        for (wanted, target) in pieces.iter().zip(pairs).filter(|(wanted, _)| wanted.bytes > 0) {
            let Some(target) = target else { continue };
            match *filled.entry(view(target)).or_insert(target) {
                first if first == target => fills.by_target[target] = Some(wanted),
                first => fills.repeats.push((first, target, wanted)),
            }
        }
        if !mismatches.is_empty() {
            let tied = (0..targets.len()).filter(|&target| filled.contains_key(&view(target)));
            let tied: HashSet<_> = tied.map(|target| targets[target].0).collect();
            mismatches.retain(
                |mismatch| !matches!(mismatch, Mismatch::Missing { tensor } if tied.contains(&**tensor)),
            );
        }
        if mismatches.is_empty() {
            return Ok(fills);
        }
        Err(PlanError::Mismatch {
            found: catalog.name.to_string(),
            expected: "the target".into(),
            mismatches,
        }
        .into())
    }

    fn run(&self, source: &dyn Source, targets: &mut [Named<'_>], control: &Control) -> Result<()> {
        let mut filled: Vec<_> = targets
            .iter_mut()
            .zip(&self.by_target)
            .filter_map(|((_, t), piece)| Some(((*piece)?, t)))
            .collect();
        filled.sort_by_key(|(wanted, _)| wanted.tensor);
        let filled = filled.into_iter().map(|(wanted, tensor)| (wanted, &mut **tensor));
        // SAFETY: `check_apart` has shown that no target overlaps itself.
        unsafe { fill_tensors(source, filled.collect(), "loading", control) }?;

        for &(first, second, wanted) in &self.repeats {
            let (name, tensor) = &targets[first];
            let loaded = MemorySource::new([(name.to_string(), &**tensor)], BTreeMap::new())?;
            if !Comparison::run(&loaded, source, &[Some(wanted)], control)?.is_empty() {
                return Err(PlanError::TiedButDifferent {
                    first: name.to_string(),
                    second: targets[second].0.into(),
                }
                .into());
            }
        }
        Ok(())
    }
}

/// What targets have in common if they are one tensor under several names.
pub fn view_of(tensor: &Tensor) -> impl Eq + Hash {
    (tensor.buffer().addresses(), tensor.dtype(), tensor.shape(), tensor.strides())
}

/// Checks that no byte of the targets to be `filled` would be written twice.
pub fn check_apart(mut filled: Vec<(&str, &Tensor)>) -> Result<()> {
    for (name, tensor) in &filled {
        if tensor.overlaps_itself() {
            return Err(PlanError::SelfOverlap { tensor: name.to_string() }.into());
        }
    }
    filled.sort_by_key(|(_, tensor)| tensor.buffer().addresses().start);
    for (index, (first, a)) in filled.iter().enumerate() {
        let end = a.buffer().addresses().end;
        let mut later = filled[index + 1..].iter().take_while(|(_, b)| b.buffer().addresses().start < end);
        if let Some((second, _)) = later.find(|(_, b)| !are_side_by_side(a, b)) {
            return Err(
                PlanError::SharedMemory { first: first.to_string(), second: second.to_string() }.into()
            );
        }
    }
    Ok(())
}

/// Whether `a` and a later `b` are different columns of one matrix, as after `chunk(dim=1)`.
fn are_side_by_side(a: &Tensor, b: &Tensor) -> bool {
    // The outermost stride and the width of one row, in bytes.
    let rows = |tensor: &Tensor| {
        let (stride, extent) = tensor.sorted_axes().pop()?;
        let pitch = stride * tensor.dtype().bits() / 8;
        Some((pitch, tensor.buffer().addresses().len() as u64 - pitch * (extent - 1)))
    };
    let (Some((pitch, a_width)), Some((b_pitch, b_width))) = (rows(a), rows(b)) else { return false };
    let shift = (b.buffer().addresses().start - a.buffer().addresses().start) as u64 % pitch;
    pitch == b_pitch && a_width <= shift && shift + b_width <= pitch
}
