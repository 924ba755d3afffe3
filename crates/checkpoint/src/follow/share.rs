//! Which pieces of a version's tensors a follower holds.

use std::collections::HashMap;

use weightplane_base::{Control, Result};
use weightplane_delta::patch::Share;
use weightplane_plan::TensorInfo;
use weightplane_tensor::Piece;

use crate::Version;
use crate::manifest::blocks_of;
use crate::model::weights;

const CONFIG: &str = "config.json";

/// By stored name. A tensor that is not mentioned is held as the target says.
#[derive(Default)]
pub(super) struct Pieces {
    /// `None` for what other ranks hold.
    pub(super) held: HashMap<String, Option<Piece>>,
    /// The group sizes of the tensors whose values a cut changes.
    pub(super) renumbered: HashMap<String, u64>,
    /// The tensors and the digests of the config that these follow from.
    basis: (Vec<TensorInfo>, Vec<String>),
}

impl Pieces {
    /// Those of `version`. `None` if these still apply, which spares a read of the config.
    pub(super) fn renewed(
        &self,
        version: &Version,
        share: &Share,
        control: &Control,
    ) -> Result<Option<Self>> {
        let (catalog, positions) = weights(version.items().iter(), version.name())?;
        let config = version.items().iter().filter(|item| item.is_file && item.name() == CONFIG);
        let basis =
            (catalog.tensors.clone(), config.flat_map(blocks_of).map(|block| block.digest.clone()).collect());
        if self.basis == basis {
            return Ok(None);
        }
        let holding = share.holding(&catalog, version.file(CONFIG, control)?.as_deref())?;
        let renumbered =
            positions.iter().filter_map(|(name, at)| Some((name.clone(), *holding.renumbered.get(at)?)));
        let renumbered = renumbered.collect();
        let held = positions.into_iter().map(|(name, at)| (name, holding.pieces[at].clone())).collect();
        Ok(Some(Self { held, renumbered, basis }))
    }
}
