//! Pairs a base's tensors with a patch's.

use weightplane_base::{Control, Result};
use weightplane_plan::{Mismatch, Signature, Source, match_tensors};
use weightplane_tensor::{Piece, checksum};

use super::format::{Origin, Unlisted};
use super::tiles::{self, TileReader};
use super::{Patch, PatchError, TILE_BYTES};

/// Positions in a base's catalog.
pub(super) struct Paired {
    /// For each tensor that the patch lists, the one that it changes in value.
    pub(super) bases: Vec<Option<usize>>,
    /// Those that the patch does not list, and leaves as they are.
    pub(super) unlisted: Vec<usize>,
}

impl Patch {
    /// Checks names, dtypes and shapes, and the values of unlisted tensors. `base` has the `share` of
    /// each listed tensor, or else all of it. It may have more tensors if each `is_alias` of another.
    pub(super) fn pair(
        &self,
        base: &dyn Source,
        share: Option<&[Option<Piece>]>,
        is_alias: impl Fn(usize) -> bool,
        control: &Control,
    ) -> Result<Paired> {
        let (own, catalog, mut problems) = (self.tensors(), base.catalog(), Vec::new());
        let mut is_dropped = vec![false; catalog.tensors.len()];
        let replaced = own.iter().zip(&self.origins).filter(|(_, origin)| **origin == Origin::Replaced);
        let removed = self.surroundings.removed.iter().map(|name| (name, None));
        for (name, result) in replaced.map(|(info, _)| (&info.name, Some(info))).chain(removed) {
            match catalog.find(name) {
                None if share.is_some() => {}
                None => problems.push(Mismatch::Missing { tensor: name.clone() }.to_string()),
                Some(found) => {
                    is_dropped[found] = true;
                    let is_result = share.is_none() && Some(&catalog.tensors[found]) == result;
                    problems.extend(is_result.then(|| format!("{name:?} has its new dtype and shape")));
                }
            }
        }

        let whole = Piece::WHOLE;
        let piece = |tensor: usize| share.map_or(Some(&whole), |pieces| pieces[tensor].as_ref());
        let signature =
            |info: &'_ weightplane_plan::TensorInfo, piece: &Piece| (info.dtype, piece.shape(&info.shape));
        let (entries, expected): (Vec<_>, Vec<_>) = (0..own.len())
            .filter(|&tensor| self.origins[tensor] == Origin::Patched)
            .filter_map(|tensor| Some((tensor, signature(&own[tensor], piece(tensor)?))))
            .map(|(tensor, (dtype, shape))| (tensor, Signature { name: &own[tensor].name, dtype, shape }))
            .unzip();
        let (kept, found): (Vec<_>, Vec<_>) = (catalog.tensors.iter().enumerate())
            .filter(|(tensor, _)| !is_dropped[*tensor])
            .map(|(tensor, info)| {
                (tensor, Signature { name: &info.name, dtype: info.dtype, shape: info.shape.clone() })
            })
            .unzip();
        let (positions, mismatches) = match_tensors(&found, &expected);
        let mut paired = Paired { bases: vec![None; own.len()], unlisted: Vec::new() };
        for (tensor, position) in kept.into_iter().zip(positions) {
            position.into_iter().for_each(|position| paired.bases[entries[position]] = Some(tensor));
        }
        let unlisted = self.surroundings.unlisted;
        for mismatch in mismatches {
            let surplus = match &mismatch {
                Mismatch::Surplus { tensor } if self.catalog.find(tensor).is_none() => catalog.find(tensor),
                _ => None,
            };
            match surplus {
                Some(tensor) if unlisted.count > 0 && catalog.tensors[tensor].bytes <= TILE_BYTES => {
                    paired.unlisted.push(tensor);
                }
                Some(tensor) if is_alias(tensor) => {}
                _ => problems.push(mismatch.to_string()),
            }
        }
        if paired.unlisted.len() != unlisted.count {
            paired.unlisted.retain(|&tensor| !is_alias(tensor));
        }
        if problems.is_empty() && sum_up(base, &paired.unlisted, control)? != unlisted {
            let (expected, found) = (unlisted.count, paired.unlisted.len());
            problems.push(format!(
                "the {found} small tensors that it does not list are not the {expected} that it expects"
            ));
        }
        match problems.is_empty() {
            true => Ok(paired),
            false => Err(PatchError::OtherTensors { patch: self.name(), mismatches: problems }.into()),
        }
    }
}

fn sum_up(source: &dyn Source, tensors: &[usize], control: &Control) -> Result<Unlisted> {
    let (infos, whole) = (&source.catalog().tensors, Piece::WHOLE);
    let places: Vec<_> = tensors.iter().map(|&tensor| (tensor, &whole, 0..infos[tensor].bytes)).collect();
    let hash = |reader: &mut TileReader, job: &&[tiles::Place<'_>]| {
        Ok(reader.read(source, job)?.into_iter().map(checksum::of_block).collect::<Vec<_>>())
    };
    let jobs = tiles::jobs(&places, |place| place.2.end);
    let hashes = tiles::map_jobs(&jobs, tiles::threads(source.blobs(), control), control, hash)?;
    let mut sum = Unlisted::default();
    tensors
        .iter()
        .zip(hashes.into_iter().flatten())
        .for_each(|(&tensor, hash)| sum.add(&infos[tensor], hash));
    Ok(sum)
}
