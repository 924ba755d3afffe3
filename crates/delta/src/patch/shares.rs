//! Where the receivers' layouts cut tensors.

use std::collections::{BTreeMap, BTreeSet};

use weightplane_base::Result;
use weightplane_plan::{Catalog, SideFile};
use weightplane_shard::{Families, Layout, LayoutError, Scheme};
use weightplane_tensor::Piece;

/// Ranks that divide a model among them.
#[derive(Clone, Debug)]
pub struct Receivers {
    /// How.
    pub scheme: Scheme,
    /// The user's own model families.
    pub families: Families,
}

/// One of some [`Receivers`].
#[derive(Clone, Debug)]
pub struct Share {
    /// All of them.
    pub receivers: Receivers,
    /// This one.
    pub rank: usize,
    /// The model's `config.json`, in place of the sender's.
    pub config: Option<Vec<u8>>,
}

/// What a receiver has of a model.
pub struct Holding {
    /// By tensor.
    pub pieces: Vec<Option<Piece>>,
    /// The tensors whose values a cut changes, as [`weightplane_shard::Renumbered`] takes them.
    pub renumbered: BTreeMap<usize, u64>,
}

fn with_config(catalog: &Catalog, config: Option<&[u8]>) -> Catalog {
    let file = |config: Vec<u8>| SideFile::new("config.json", move || Ok(config.clone()));
    Catalog { side_files: Vec::from_iter(config.map(<[u8]>::to_vec).map(file)), ..catalog.clone() }
}

impl Share {
    /// What this rank has of the model of `catalog` and `config`.
    pub fn holding(&self, catalog: &Catalog, config: Option<&[u8]>) -> Result<Holding> {
        let catalog = with_config(catalog, self.config.as_deref().or(config));
        let layout = Layout::new(&catalog, &self.receivers.scheme, &self.receivers.families)?;
        if self.rank >= layout.workers().len() {
            let (asked, workers) = (format!("rank {}", self.rank), layout.workers().to_vec());
            return Err(LayoutError::NoSuchWorker { asked, workers }.into());
        }
        let mut pieces = vec![None; catalog.tensors.len()];
        layout.share(self.rank)?.into_iter().for_each(|wanted| pieces[wanted.tensor] = Some(wanted.piece));
        Ok(Holding { pieces, renumbered: layout.ordered_groups() })
    }
}

/// For each tensor, the receivers that hold some of it, numbered through all layouts, and their pieces.
#[derive(Default)]
pub struct Cuts(Vec<Vec<(usize, Piece)>>);

/// The cells of a tensor, each with the receivers that hold it.
pub(super) type Cells = Vec<(Vec<usize>, Piece)>;

impl Cuts {
    /// For the model of `catalog` and `config`.
    pub fn new(catalog: &Catalog, config: Option<&[u8]>, layouts: &[Receivers]) -> Result<Self> {
        if layouts.is_empty() {
            return Ok(Self::default());
        }
        let catalog = with_config(catalog, config);
        let (mut holders, mut receiver) = (vec![Vec::new(); catalog.tensors.len()], 0);
        for Receivers { scheme, families } in layouts {
            let layout = Layout::new(&catalog, scheme, families)?;
            for rank in 0..layout.workers().len() {
                layout
                    .share(rank)?
                    .into_iter()
                    .for_each(|wanted| holders[wanted.tensor].push((receiver, wanted.piece)));
                receiver += 1;
            }
        }
        Ok(Self(holders))
    }

    /// The cells of the box at `offsets` of `shape` in the tensor at `tensor`, as pieces of that box.
    pub fn cells(&self, tensor: Option<usize>, offsets: &[u64], shape: &[u64]) -> Cells {
        let holders = tensor.and_then(|tensor| self.0.get(tensor)).map_or(&[][..], Vec::as_slice);
        let mut cells = vec![(Vec::from_iter(holders), Piece::WHOLE)];
        let axes: BTreeSet<_> =
            holders.iter().flat_map(|(_, piece)| piece.cuts()).map(|cut| cut.axis).collect();
        for axis in axes {
            let on_axis = |piece: &Piece| {
                piece.cuts().iter().find(|cut| cut.axis == axis).map(|cut| cut.ranges.clone())
            };
            let ends =
                holders.iter().filter_map(|(_, piece)| on_axis(piece)).flatten().flat_map(|(a, b)| [a, b]);
            let within = ends.map(|end| end.saturating_sub(offsets[axis]).min(shape[axis]));
            let bounds = Vec::from_iter(within.chain([0, shape[axis]]).collect::<BTreeSet<_>>());
            let mut finer = Vec::new();
            for ((holders, piece), &[start, end]) in
                cells.iter().flat_map(|cell| bounds.array_windows().map(move |range| (cell, range)))
            {
                let has_start = |&(a, b): &(u64, u64)| (a..b).contains(&(offsets[axis] + start));
                let holds =
                    |holder: &&(usize, Piece)| on_axis(&holder.1).is_none_or(|own| own.iter().any(has_start));
                let holders = holders.iter().copied().filter(holds).collect();
                finer.push((holders, piece.clone().cut(shape, axis, [(start, end)])));
            }
            cells = finer;
        }
        cells
            .into_iter()
            .map(|(holders, piece)| (holders.iter().map(|holder| holder.0).collect(), piece))
            .collect()
    }
}
