//! What one rank has to save, and its description for the others.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result};
use weightplane_delta::{Picked, Rows};
use weightplane_plan::{ChecksumSink, Discard, MemorySource, Plan, Source, Stream, Target, Wanted, execute};
use weightplane_tensor::{Dtype, Shape, Tensor, checksum};

use crate::manifest::{Block, Chain, box_as_piece, is_relative};
use crate::state::name_of;
use crate::{Batches, Body, CheckpointError, Entry, Item, Key, State};

/// Fixed for good: a block's digest must be the same in every version.
const DIGEST_BLOCK: u64 = 64 << 10;

/// A state, or a model to be saved as a flat one.
pub(crate) enum Contents<'a> {
    State(&'a State),
    Model(&'a dyn Source),
}

impl<'a> Contents<'a> {
    pub(crate) fn of_state(state: &'a State) -> Self {
        Self::State(state)
    }

    /// The side files, as tensors of bytes.
    pub(super) fn files(&self) -> Result<Vec<(String, Tensor)>> {
        let files: BTreeMap<_, _> = match self {
            Self::State(state) => state.files.clone(),
            Self::Model(model) => model
                .catalog()
                .side_files
                .iter()
                .map(|file| Ok((file.name.clone(), file.read()?)))
                .collect::<Result<_>>()?,
        };
        let tensor = |(name, bytes): (String, Vec<u8>)| match is_relative(&name) {
            true => Ok((name, Tensor::new(Dtype::U8, &[bytes.len() as u64], bytes)?)),
            false => Err(CheckpointError::BadFileName { name }.into()),
        };
        files.into_iter().map(tensor).collect()
    }
}

/// Every shard of every tensor of `state`, in order.
pub(crate) fn dense_tensors(state: &State) -> impl Iterator<Item = (String, &Tensor)> {
    state.leaves.iter().flat_map(|leaf| {
        let shards = if let Entry::Tensor { shards, .. } = &leaf.entry { &shards[..] } else { &[] };
        shards.iter().map(|shard| (name_of(&leaf.path), &shard.tensor))
    })
}

/// One rank's item. A table's chain has no layers yet.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) item: Item,
    pub(super) table: Option<TableOffer>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TableOffer {
    pub(super) is_update: bool,
    /// Of its rows, if there are some and other ranks that might have the same. Batches have none.
    pub(super) digest: Option<String>,
    pub(super) in_batches: bool,
}

pub(super) enum OwnRows<'a> {
    Sorted(Box<Picked<&'a Rows>>),
    Batches(&'a Batches),
}

/// What one rank can write.
pub(super) struct Share<'a> {
    /// The tensors, and the side files.
    pub(super) sources: [&'a dyn Source; 2],
    /// The digest of each tensor of each source.
    pub(super) digests: [Vec<String>; 2],
    pub(super) tables: BTreeMap<String, OwnRows<'a>>,
    pub(super) offers: Vec<Offer>,
    /// Whether its tensors are a state's, and not those of files that may be larger than memory.
    pub(super) is_in_memory: bool,
}

impl<'a> Share<'a> {
    /// Checks and digests `contents`, whose tensors and side files are `sources`.
    pub(super) fn new(
        contents: &Contents<'a>,
        sources: [&'a dyn Source; 2],
        (rank, world): (usize, usize),
        control: &Control,
    ) -> Result<Self> {
        let digests = [digests(sources[0], control)?, digests(sources[1], control)?];
        let mut share = Self {
            sources,
            digests,
            tables: BTreeMap::new(),
            offers: Vec::new(),
            is_in_memory: matches!(contents, Contents::State(_)),
        };
        match contents {
            Contents::State(state) => share.offer_state(state, rank, world, control)?,
            Contents::Model(_) => share.offer_whole(0),
        }
        share.offer_whole(1);
        let mut names = HashSet::new();
        match share
            .offers
            .iter()
            .map(|offer| &offer.item)
            .find(|item| !names.insert((item.is_file, item.name())))
        {
            Some(item) => Err(CheckpointError::DuplicateName { name: item.name() }.into()),
            None => Ok(share),
        }
    }

    fn offer_whole(&mut self, source: usize) {
        for (info, digest) in self.sources[source].catalog().tensors.iter().zip(&self.digests[source]) {
            let whole = Block {
                offsets: Shape::from_elem(0, info.shape.len()),
                shape: info.shape.clone(),
                digest: digest.clone(),
            };
            let body = Body::Tensor {
                dtype: info.dtype,
                shape: info.shape.clone(),
                blocks: Vec::from_iter((info.bytes > 0).then_some(whole)),
            };
            let item = Item {
                path: vec![Key::Text(info.name.clone())],
                rank: None,
                is_file: source == 1,
                numpy: false,
                of_some_ranks: false,
                body,
            };
            self.offers.push(Offer { item, table: None });
        }
    }

    fn offer_state(&mut self, state: &'a State, rank: usize, world: usize, control: &Control) -> Result<()> {
        let mut digests = self.digests[0].clone().into_iter();
        for (position, leaf) in state.leaves.iter().enumerate() {
            let name = name_of(&leaf.path);
            let (body, table) = match &leaf.entry {
                Entry::Value(value) => (Body::Value(value.clone()), None),
                Entry::Tensor { dtype, shape, shards } => {
                    let mut blocks = Vec::new();
                    for (shard, digest) in shards
                        .iter()
                        .zip(&mut digests)
                        .filter(|(shard, _)| !shard.tensor.shape().contains(&0))
                    {
                        if shard.tensor.dtype() != *dtype
                            || box_as_piece(&shard.offsets, shard.tensor.shape(), shape).is_none()
                        {
                            let problem = format!("a shard is not a box of {dtype} {shape:?}");
                            return Err(CheckpointError::NotWhole { name, problem }.into());
                        }
                        blocks.push(Block {
                            offsets: shard.offsets.clone(),
                            shape: shard.tensor.shape().into(),
                            digest,
                        });
                    }
                    (Body::Tensor { dtype: *dtype, shape: shape.clone(), blocks }, None)
                }
                _ if leaf.rank.is_some() => {
                    return Err(CheckpointError::Unsuitable {
                        what: "a table cannot be per rank; each rank gives its own keys of it anyway",
                    }
                    .into());
                }
                table => self
                    .offer_table(&name, table, world, control)
                    .map_err(CheckpointError::in_table(&name))?,
            };
            self.offers.push(Offer {
                item: Item {
                    path: leaf.path.clone(),
                    rank: leaf.rank.map(|_| rank),
                    is_file: false,
                    numpy: state.numpy.contains(&position),
                    of_some_ranks: false,
                    body,
                },
                table,
            });
        }
        Ok(())
    }

    fn offer_table(
        &mut self,
        name: &str,
        entry: &'a Entry,
        world: usize,
        control: &Control,
    ) -> Result<(Body, Option<TableOffer>)> {
        let given = match entry {
            Entry::Table { rows, len } => Some(rows.as_given(*len, None)?),
            Entry::TableUpdate { rows, removed } => Some(rows.as_given(None, removed.as_ref())?),
            _ => None,
        };
        let mut offer = TableOffer {
            is_update: matches!(
                entry,
                Entry::TableUpdate { .. } | Entry::TableBatches(Batches { is_update: true, .. })
            ),
            digest: None,
            in_batches: given.is_none(),
        };
        let mut chain = Chain::default();
        if let Some(given) = given {
            let sorted = given.sorted()?;
            chain.columns = sorted.columns().to_vec();
            if world > 1 && sorted.keys().len() + sorted.removed().len() > 0 {
                offer.digest = Some(checksum::digest(digests(&sorted, control)?.concat().as_bytes()));
            }
            self.tables.insert(name.into(), OwnRows::Sorted(Box::new(sorted)));
        } else if let Entry::TableBatches(batches) = entry {
            self.tables.insert(name.into(), OwnRows::Batches(batches));
        }
        Ok((Body::Table(chain), Some(offer)))
    }
}

/// The digest of the block checksums of each tensor of `source`.
fn digests(source: &dyn Source, control: &Control) -> Result<Vec<String>> {
    let plan = Plan::new(
        Wanted::everything(source.catalog()).into_iter().map(|wanted| Stream::from_iter([wanted])).collect(),
    );
    let sinks: Vec<_> = plan
        .streams
        .iter()
        .map(|stream| ChecksumSink::new(Box::new(Discard), stream.size(), DIGEST_BLOCK))
        .collect();
    source.read_whole(control, || {
        execute(source, &plan, sinks.iter().map(|sink| Target::Sink(sink)).collect(), "comparing", control)
    })?;
    Ok(sinks.iter().map(|sink| checksum::digest(&sink.sums())).collect())
}

/// The tensors and side files of `contents` as sources, for as long as `work` runs.
pub(super) fn with_sources<T>(
    contents: &Contents<'_>,
    work: impl FnOnce(Result<[&dyn Source; 2]>) -> T,
) -> T {
    let files = match contents.files() {
        Ok(files) => files,
        Err(error) => return work(Err(error)),
    };
    let no_tensors = State::default();
    let state = if let Contents::State(state) = contents { state } else { &no_tensors };
    let files = MemorySource::in_order(files.iter().map(|(name, tensor)| (name.clone(), tensor)));
    match (MemorySource::in_order(dense_tensors(state)), files, contents) {
        (Err(error), ..) | (_, Err(error), _) => work(Err(error)),
        (_, Ok(files), Contents::Model(model)) => work(Ok([*model, &files])),
        (Ok(tensors), Ok(files), _) => work(Ok([&tensors, &files])),
    }
}
