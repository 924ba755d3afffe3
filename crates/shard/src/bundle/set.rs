use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use weightplane_base::{Control, Result, map_parallel};
use weightplane_plan::{Catalog, Chunk, Chunks, Inventory, StoredSource, TensorInfo};
use weightplane_storage::{EntryKind, Location};

use super::replicas::without_replicas;
use super::{Bundle, BundleError, FOLDER_SUFFIX, SetRecord, folder_name};
use crate::SchemeSummary;
use crate::group_index::OrderedGroups;
use crate::layout::rank_name;

/// Opening a bundle is mostly waiting for small reads.
const OPENERS: usize = 8;
/// Up to this many bundles, one rank checks them all.
const FEW_BUNDLES: usize = 64;

/// Bundles of one split. Some of the set may be missing.
pub struct BundleSet {
    name: String,
    /// By rank.
    bundles: Vec<Bundle>,
    /// Whether the user named one bundle, and not a folder of them.
    is_lone: bool,
}

impl BundleSet {
    /// The bundle at `location`, or those in it. `None` if it is something else.
    pub fn find(location: &Location, control: &Control) -> Result<Option<Self>> {
        let (bundles, is_lone) = match Bundle::find(location, location.existing_kind()?)? {
            Some(bundle) => (vec![bundle], true),
            None => (bundles_in(location, control)?, false),
        };
        (!bundles.is_empty()).then(|| Self::new(location.to_string(), bundles, is_lone)).transpose()
    }

    /// As [`find`](Self::find). But of many bundles it reads only that of `rank`, and rank 0's to check it
    /// against, if the set is `enough` for the caller. So the ranks of a large job check the set between them.
    pub fn find_for(
        location: &Location,
        rank: usize,
        enough: impl Fn(&Self) -> bool,
        control: &Control,
    ) -> Result<Option<Self>> {
        let (mut folders, wanted) =
            (bundle_folders(location)?, [0, rank].map(|it| folder_name(&rank_name(it))));
        if folders.len() > FEW_BUNDLES && wanted.iter().all(|name| folders.contains(name)) {
            folders.retain(|name| wanted.contains(name));
            let bundles = open_all(location, &folders, control)?;
            if bundles.len() == folders.len() && bundles.iter().any(|bundle| bundle.manifest.rank == rank) {
                let set = Self::new(location.to_string(), bundles, false)?;
                if enough(&set) {
                    return Ok(Some(set));
                }
            }
        }
        Self::find(location, control)
    }

    /// The bundles at or in all of `locations`.
    pub fn gather(locations: &[Location], control: &Control) -> Result<Self> {
        let mut bundles = Vec::new();
        for location in locations {
            let found = Self::find(location, control)?;
            bundles
                .extend(found.ok_or_else(|| BundleError::NotABundle { path: location.to_string() })?.bundles);
        }
        let name = weightplane_base::abridged(locations);
        if bundles.is_empty() {
            Err(BundleError::NotABundle { path: name }.into())
        } else {
            Self::new(name, bundles, false)
        }
    }

    fn new(name: String, mut bundles: Vec<Bundle>, is_lone: bool) -> Result<Self> {
        bundles.sort_by_key(|bundle| bundle.manifest.rank);
        let named: Vec<_> =
            bundles.iter().map(|bundle| (bundle.location.to_string(), &bundle.manifest.set)).collect();
        check_one_set(&named)?;
        if let Some([a, b]) = bundles.array_windows().find(|[a, b]| a.manifest.rank == b.manifest.rank) {
            let (first, second, worker) =
                (a.location.to_string(), b.location.to_string(), a.manifest.worker().into());
            return Err(BundleError::Repeated { first, second, worker }.into());
        }
        Ok(Self { name, bundles, is_lone })
    }

    /// What the bundles have in common.
    pub fn record(&self) -> &SetRecord {
        &self.bundles[0].manifest.set
    }

    /// The bundles that are there, by rank.
    pub fn bundles(&self) -> &[Bundle] {
        &self.bundles
    }

    /// The bundle that the user named, if they named just one.
    pub fn lone(&self) -> Option<&Bundle> {
        self.bundles.first().filter(|_| self.is_lone)
    }

    /// The bundle of `rank`, which must be a rank of the set.
    pub fn of_rank(&self, rank: usize) -> Result<&Bundle> {
        let found = self.bundles.binary_search_by_key(&rank, |bundle| bundle.manifest.rank);
        match (found, self.lone()) {
            (Ok(index), _) => Ok(&self.bundles[index]),
            (Err(_), None) => Err(self.missing([rank]).into()),
            (Err(_), Some(Bundle { manifest, .. })) => {
                let (path, wanted) = (self.name.clone(), folder_name(&self.record().workers[rank]));
                Err(BundleError::OtherRank { path, found: manifest.rank, rank, wanted }.into())
            }
        }
    }

    /// The whole model. Where bundles hold the same piece, the first is read.
    pub fn open_whole(&self, control: &Control) -> Result<StoredSource> {
        let workers = self.record().workers.len();
        if self.bundles.len() < workers {
            return Err(self.missing((0..workers).filter(|&rank| self.of_rank(rank).is_err())).into());
        }
        let weights =
            map_parallel(&self.bundles, control.threads_or(OPENERS), control, Bundle::open_weights)?;
        let catalog = Catalog {
            name: self.name.clone(),
            metadata: weights[0].metadata.clone(),
            side_files: self.side_files()?,
            inputs: self.bundles.iter().flat_map(Bundle::inputs).collect(),
            ..Catalog::default()
        };
        let mut inventory = Inventory { catalog, ..Inventory::default() };
        let mut positions = HashMap::new();
        for (bundle, weights) in self.bundles.iter().zip(weights) {
            let blob = inventory.add_blob(weights.blob);
            for (record, offset) in bundle.manifest.tensors.iter().zip(weights.offsets) {
                let position = *positions.entry(&record.name).or_insert(inventory.tensors.len());
                if position == inventory.tensors.len() {
                    let info = TensorInfo::new(record.name.clone(), record.dtype, record.shape.clone())?;
                    let ordered = record.group_size.map(|size| OrderedGroups {
                        name: info.name.clone(),
                        group_size: size.get(),
                        bytes: info.bytes,
                    });
                    let chunks =
                        ordered.map(|ordered| Chunk::whole(inventory.add_blob(Arc::new(ordered)), 0));
                    inventory.tensors.push((info, Chunks::from_iter(chunks)));
                }
                let (info, chunks) = &mut inventory.tensors[position];
                if (info.dtype, &info.shape) != (record.dtype, &record.shape) {
                    let problem =
                        format!("other bundles have {:?} as {} {:?}", info.name, info.dtype, info.shape);
                    return Err(
                        BundleError::Inconsistent { path: bundle.location.to_string(), problem }.into()
                    );
                }
                if record.group_size.is_none() {
                    chunks.push(Chunk { piece: record.piece.clone(), blob, offset, strides: None });
                }
            }
        }
        for (info, chunks) in inventory.tensors.iter_mut().filter(|(_, chunks)| chunks.len() > 1) {
            *chunks = without_replicas(info, std::mem::take(chunks));
        }
        StoredSource::new(inventory)
    }

    fn side_files(&self) -> Result<Vec<weightplane_plan::SideFile>> {
        let mut holders = BTreeMap::new();
        for bundle in &self.bundles {
            for (name, digest) in bundle.side_files() {
                let (first, first_digest) = *holders.entry(name).or_insert((bundle, digest));
                if first_digest != digest {
                    let (first, second) = (first.location.to_string(), bundle.location.to_string());
                    return Err(BundleError::SideFilesDiffer { first, second, file: name.clone() }.into());
                }
            }
        }
        Ok(holders.into_iter().map(|(name, (bundle, _))| bundle.side_file(name)).collect())
    }

    fn missing(&self, ranks: impl IntoIterator<Item = usize>) -> BundleError {
        let workers = &self.record().workers;
        BundleError::Missing {
            missing: ranks.into_iter().map(|rank| folder_name(&workers[rank])).collect(),
            workers: workers.len(),
        }
    }
}

/// The bundles directly inside `folder`, whichever sets they belong to.
pub(super) fn bundles_in(folder: &Location, control: &Control) -> Result<Vec<Bundle>> {
    open_all(folder, &bundle_folders(folder)?, control)
}

fn bundle_folders(folder: &Location) -> Result<Vec<String>> {
    let mut entries = if folder.kind()? == Some(EntryKind::Folder) { folder.list()? } else { Vec::new() };
    entries.retain(|entry| entry.kind == EntryKind::Folder && entry.name.ends_with(FOLDER_SUFFIX));
    Ok(entries.into_iter().map(|entry| entry.name).collect())
}

fn open_all(folder: &Location, names: &[String], control: &Control) -> Result<Vec<Bundle>> {
    let found = map_parallel(names, control.threads_or(OPENERS), control, |name| {
        Bundle::find(&folder.join(name), EntryKind::Folder)
    })?;
    Ok(found.into_iter().flatten().collect())
}

/// Fails unless the bundles, each given by its name, come from one split of one model.
pub(super) fn check_one_set(bundles: &[(String, &SetRecord)]) -> Result<()> {
    // A bundle with an id is compared by that, and one without by its origin.
    let Some((first, a)) = bundles.iter().find(|(_, set)| set.id.is_some()).or(bundles.first()) else {
        return Ok(());
    };
    for (second, b) in bundles {
        check_one_scheme((first, &a.scheme), (second, &b.scheme))?;
        let (first, second) = (first.clone(), second.clone());
        let marks = if b.id.is_none() {
            a.origin.clone().zip(b.origin.clone())
        } else {
            a.id.clone().zip(b.id.clone())
        };
        match marks {
            Some((first_set, second_set)) if first_set != second_set || a.workers != b.workers => {
                return Err(BundleError::DifferentSets { first, second, first_set, second_set }.into());
            }
            Some(_) => {}
            None => return Err(BundleError::Unrelated { first, second }.into()),
        }
    }
    Ok(())
}

/// Fails unless two bundles, each given by its name, were split in the same way.
pub(super) fn check_one_scheme(
    (first, a): (&str, &SchemeSummary),
    (second, b): (&str, &SchemeSummary),
) -> Result<()> {
    if a == b {
        return Ok(());
    }
    let (first, second) = (first.into(), second.into());
    Err(BundleError::DifferentSplits { first, second, first_scheme: a.clone(), second_scheme: b.clone() }
        .into())
}
