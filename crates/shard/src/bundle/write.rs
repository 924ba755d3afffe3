use std::collections::BTreeMap;
use std::num::NonZeroU64;

use weightplane_base::{Control, Result, for_each_parallel, map_parallel};
use weightplane_formats::{index, json, safetensors};
use weightplane_plan::{
    ChecksumSink, Discard, FileSink, Plan, Sink, Source, Stream, Target, Wanted, execute,
};
use weightplane_storage::Stage;
use weightplane_tensor::checksum;

use super::destination::NEW_BUNDLE;
use super::set::check_one_set;
use super::{
    Bundle, BundleError, CHECKSUMS, Destination, FOLDER_SUFFIX, MANIFEST, MODEL, Manifest, SetRecord,
    TOPOLOGY, TensorRecord, WEIGHTS,
};
use crate::{Layout, Renumbered};

/// Writing small files is mostly waiting for their syncs, which a file system batches.
const SMALL_WRITERS: usize = 8;

/// The name of a worker's bundle.
pub fn folder_name(worker: &str) -> String {
    format!("{worker}{FOLDER_SUFFIX}")
}

/// Writes the bundles of `layout`, and returns what names their set.
///
/// The set's id is a digest of all its bundles, so that two fine-tunes differ in it even if only
/// one bit does. When one bundle is written, the others are therefore read and checksummed too,
/// unless the source is remote and its storage has hashes to go by.
pub fn write(
    source: &dyn Source,
    layout: &Layout<'_>,
    destination: &Destination<'_>,
    control: &Control,
) -> Result<SetRecord> {
    let catalog = source.catalog();
    let workers = layout.workers();
    let ordered_groups = layout.ordered_groups();
    let shares: Vec<_> = (0..workers.len()).map(|rank| layout.share(rank)).collect::<Result<_>>()?;
    let records = |rank: usize| -> Vec<TensorRecord> {
        let record = |wanted: &Wanted| {
            let info = &catalog.tensors[wanted.tensor];
            let group_size = ordered_groups.get(&wanted.tensor).filter(|_| !wanted.piece.is_whole());
            TensorRecord {
                name: info.name.clone(),
                dtype: info.dtype,
                shape: info.shape.clone(),
                piece: wanted.piece.clone(),
                group_size: group_size.copied().and_then(NonZeroU64::new),
            }
        };
        shares[rank].iter().map(record).collect()
    };
    let layout_digests: Vec<_> =
        (0..workers.len()).map(|rank| digest_of(&(&workers[rank], records(rank)))).collect();
    let remote_ids: Option<Vec<_>> = source.blobs().map(|blob| blob.remote_id()).collect();
    let origin = remote_ids
        .filter(|ids| !ids.is_empty())
        .map(|ids| digest_of(&(&layout_digests, ids, &catalog.selection)));

    let lone = destination.only.filter(|_| origin.is_some() && source.blobs().any(|blob| blob.is_remote()));
    let read = lone.map_or(0..workers.len(), |rank| rank..rank + 1);
    let written: Vec<_> = destination.only.map_or(0..workers.len(), |rank| rank..rank + 1).collect();
    let streams = read.clone().map(|rank| safetensors::stream(catalog, shares[rank].clone()));
    let plan =
        Plan { streams: streams.collect::<Result<_>>()?, abreast: layout.ranks_per_stage().min(read.len()) };
    let block_bytes = checksum::block_size_for(
        shares.iter().flatten().fold(0, |sum, wanted| wanted.bytes.saturating_add(sum)),
    );

    let neighbours = destination.check_neighbours(layout, control)?;
    let stage = destination.with_output(catalog, layout, |output| output.stage())?;
    let staged = Staged { stage: &*stage, workers, is_lone: destination.only.is_some() };
    let side_digests =
        map_parallel(&catalog.side_files, control.threads_or(SMALL_WRITERS), control, |file| {
            let bytes = file.read()?;
            written.iter().try_for_each(|&rank| staged.put(rank, &file.name, &bytes))?;
            Ok((file.name.clone(), checksum::digest(&bytes)))
        })?;
    for (name, digest) in &side_digests {
        let differs = |bundle: &&Bundle| bundle.manifest.files.get(name).is_some_and(|other| other != digest);
        if let Some(bundle) = neighbours.iter().find(differs) {
            let (first, second) = (bundle.location.to_string(), NEW_BUNDLE.into());
            return Err(BundleError::SideFilesDiffer { first, second, file: name.clone() }.into());
        }
    }

    let sink = |(rank, stream): (usize, &Stream)| {
        let inner: Box<dyn Sink> = if written.binary_search(&rank).is_ok() {
            Box::new(FileSink(stage.create(&staged.in_model(rank, WEIGHTS), stream.size())?))
        } else {
            Box::new(Discard)
        };
        Ok(ChecksumSink::new(inner, stream.size(), block_bytes))
    };
    let sinks: Vec<_> = read.clone().zip(&plan.streams).map(sink).collect::<Result<_>>()?;
    let renumbered = Renumbered::new(source, ordered_groups.clone());
    let run = || {
        execute(
            &renumbered,
            &plan,
            sinks.iter().map(|sink| Target::Sink(sink)).collect(),
            "splitting",
            control,
        )
    };
    if lone.is_some() { run() } else { source.read_whole(control, run) }?;

    let sums = |rank: usize| sinks[rank - read.start].sums();
    let sum_digests: Vec<_> = read.clone().map(|rank| checksum::digest(&sums(rank))).collect();
    let id = lone.is_none().then(|| digest_of(&(&layout_digests, &sum_digests)));
    let set = SetRecord { id, origin, scheme: layout.summary().clone(), workers: workers.to_vec() };
    for_each_parallel(written.iter().copied(), control.threads_or(SMALL_WRITERS), control, |(), rank| {
        let stream = &plan.streams[rank - read.start];
        let index = index::text(catalog, [(WEIGHTS, stream)]);
        let mut files = BTreeMap::from_iter(side_digests.iter().cloned());
        files.insert(index::FILE_NAME.into(), checksum::digest(&index));
        let manifest = Manifest {
            set: set.clone(),
            rank,
            weights_bytes: stream.size(),
            block_bytes,
            checksums: sum_digests[rank - read.start].clone(),
            files,
            family: layout.own_family().cloned(),
            tensors: records(rank),
        };
        let topology = &layout.stage(rank).topology;
        if !topology.is_empty() {
            stage.put(&staged.path(rank, TOPOLOGY), topology.as_bytes())?;
        }
        staged.put(rank, CHECKSUMS, &sums(rank))?;
        staged.put(rank, index::FILE_NAME, &index)?;
        // Last, because on an object store the manifest is the commit.
        staged.put(rank, MANIFEST, &manifest.to_bytes())
    })?;

    // Listed again, since other workers may have finished meanwhile.
    let beside = destination.neighbours(control)?;
    let beside = beside.iter().map(|bundle| (bundle.location.to_string(), &bundle.manifest.set));
    check_one_set(&beside.chain([(NEW_BUNDLE.into(), &set)]).collect::<Vec<_>>())?;
    control.check()?;
    stage.commit()?;
    Ok(set)
}

fn digest_of(value: &impl serde::Serialize) -> String {
    let mut text = Vec::new();
    json::append(&mut text, value);
    checksum::digest(&text)
}

/// A stage that is a folder of bundles, or one bundle's own folder.
struct Staged<'a> {
    stage: &'a dyn Stage,
    workers: &'a [String],
    is_lone: bool,
}

impl Staged<'_> {
    fn path(&self, rank: usize, name: &str) -> String {
        if self.is_lone { name.into() } else { format!("{}/{name}", folder_name(&self.workers[rank])) }
    }

    fn in_model(&self, rank: usize, name: &str) -> String {
        self.path(rank, &format!("{MODEL}/{name}"))
    }

    fn put(&self, rank: usize, name: &str, bytes: &[u8]) -> Result<()> {
        self.stage.put(&self.in_model(rank, name), bytes)
    }
}
