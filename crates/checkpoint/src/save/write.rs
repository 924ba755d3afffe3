//! The middle of a save: every rank writes its files, and each disk gets the manifest.

use std::collections::{BTreeSet, HashSet};
use std::sync::Mutex;

use weightplane_base::{Control, Result, map_parallel};
use weightplane_storage::Location;

use super::agree::agree;
use super::commit::Start;
use super::contents::{Offer, Share};
use super::dense::divide;
use super::patcher::Patcher;
use super::tables::Table;
use super::writer::{Writer, Written};
use super::{Clock, SaveOptions};
use crate::data::Opener;
use crate::log::{READERS, VERSIONS};
use crate::manifest::Manifest;
use crate::peers::Peers;
use crate::store::Store;
use crate::{Body, CheckpointError, Kind};

/// A version that is ready to be committed.
pub(super) struct Ready {
    pub(super) kind: Kind,
    pub(super) bytes: u64,
    pub(super) total_bytes: u64,
    /// The digest of the manifest.
    pub(super) manifest: String,
    /// Whether this is the first rank on its disk.
    pub(super) leads: bool,
}

#[allow(clippy::too_many_arguments, reason = "it is one phase of a save, with all that the save has")]
pub(super) fn write(
    store: &Store,
    start: &Start,
    share: &Share<'_>,
    offers: &[Vec<Offer>],
    options: &SaveOptions,
    peers: &mut Peers<'_>,
    clock: &mut Clock,
    control: &Control,
) -> Result<Ready> {
    let root = &store.log.root;
    let (rank, world, versions, empty) = (peers.rank, peers.world, root.join(VERSIONS), Manifest::default());
    let parent = start.parent.as_ref().map_or(&empty, |parent| &*parent.manifest);
    let agreed = agree(offers, options.first_rank_wins)?;
    let mut tables: Vec<_> =
        agreed.iter().filter_map(|agreed| Table::begin(agreed, parent, world)).collect::<Result<_>>()?;

    let disks = peers.gather(survey(root, start, parent, rank, control))?;
    let (leaders, leads): (BTreeSet<_>, _) =
        (disks.iter().map(|disk| disk.0).collect(), disks[rank].0 == rank);
    check_bases(
        &tables,
        &disks,
        &Opener { versions: &versions, files: &parent.files, opened: Mutex::default() },
    )?;
    let mut manifest = Manifest {
        world,
        metadata: options.metadata.clone(),
        files: parent.files.clone(),
        patch_files: parent.patch_files.clone(),
        ..Manifest::default()
    };
    // A chain of patches is kept on one disk only. With several, each gets whole blocks.
    let (has_one_disk, present) = (leaders.len() == 1, disks[0].1.iter().collect());
    let (mut own_blocks, patches) = (HashSet::new(), options.patches && has_one_disk);
    for &leader in &leaders {
        let mut present: HashSet<_> = disks[leader].1.iter().collect();
        parent.patch_files.iter().filter(|_| !has_one_disk).for_each(|file| _ = present.remove(file));
        let division = divide(&agreed, |rank| disks[rank].0 == leader, parent, &present, patches);
        manifest
            .patched
            .extend(division.patched.into_iter().map(|it| (it.clone(), parent.patched[&it].clone())));
        division
            .inherited
            .into_iter()
            .for_each(|(digest, place)| manifest.blocks.entry(digest).or_default().push(place));
        own_blocks.extend(
            division.writers.into_iter().filter(|(_, writer)| *writer == rank).map(|(digest, _)| digest),
        );
    }
    clock.lap("agree");

    let mut writer =
        Writer { root, attempt: &start.attempt, rank, control, count: 0, written: Written::default() };
    let mut write_share = || {
        let mut own = share.digests.each_ref().map(|digests| {
            let own = digests.iter().enumerate().filter(|(_, digest)| own_blocks.remove(*digest));
            own.map(|(tensor, digest)| (tensor, digest.as_str())).collect::<Vec<_>>()
        });
        if patches {
            let patcher = Patcher { store, share, parent: start.parent.as_ref(), present: &present, options };
            own[0] = patcher.write(&agreed, &own[0], &mut writer)?;
        }
        share.sources.iter().zip(&own).try_for_each(|(source, own)| writer.blocks(*source, own))?;
        for (table, own) in tables.iter().filter_map(|table| Some((table, share.tables.get(&table.name)?))) {
            table.write(own, &mut writer, world, leads).map_err(CheckpointError::in_table(&table.name))?;
        }
        Ok(std::mem::take(&mut writer.written))
    };
    let written = peers.gather(write_share())?;
    tables
        .iter_mut()
        .try_for_each(|table| table.add_layer(&written).map_err(CheckpointError::in_table(&table.name)))?;
    written.iter().flat_map(|written| &written.links).for_each(|link| manifest.add_link(parent, link));
    add_written(&mut manifest, written);
    manifest.inherit_bases(parent);
    clock.lap("write");

    if !tables.is_empty() {
        let folds: Vec<_> = tables
            .iter()
            .map(|table| table.fold(world, leaders.len()).filter(|_| !options.never_compact))
            .collect();
        let finish = tables.iter().zip(&folds).try_for_each(|(table, fold)| {
            let opener = Opener { versions: &versions, files: &manifest.files, opened: Mutex::default() };
            let checked = if leads { table.check_unique(&opener, control) } else { Ok(()) };
            let folded = checked.and_then(|()| {
                fold.map_or(Ok(()), |fold| table.write_fold(fold, &opener, &mut writer, world, leads))
            });
            folded.map_err(CheckpointError::in_table(&table.name))
        });
        let written = peers.gather(finish.map(|()| std::mem::take(&mut writer.written)))?;
        for (table, fold) in tables.iter_mut().zip(folds) {
            fold.into_iter().for_each(|fold| table.replace_folded(fold, &written));
        }
        add_written(&mut manifest, written);
        clock.lap("compact");
    }

    let mut chains = tables.into_iter().map(|table| table.chain);
    manifest.items = agreed.into_iter().map(|agreed| agreed.item).collect();
    for item in &mut manifest.items {
        if let Body::Table(chain) = &mut item.body {
            *chain = chains.next().unwrap_or_default();
        }
    }
    let is_new = |name: &str| name.starts_with(&start.attempt.folder);
    let new_files: Vec<_> = manifest.files.keys().filter(|name| is_new(name)).cloned().collect();
    manifest.forget_unused();
    let store = || {
        // A delta that was folded at once is not needed. It may be on another host's disk.
        let mut unused = new_files.iter().filter(|name| !manifest.files.contains_key(*name));
        unused.try_for_each(|name| versions.remove(name))?;
        writer.manifest(&manifest)
    };
    let digest = peers.gather(leads.then(store).transpose())?.swap_remove(0).unwrap_or_default();
    let bytes_of = |only_new: bool| {
        manifest
            .files
            .iter()
            .filter(|(name, _)| is_new(name) || !only_new)
            .map(|(_, file)| file.stored_bytes())
            .sum()
    };
    let kind = if manifest.files.keys().all(|name| is_new(name)) { Kind::Base } else { Kind::Delta };
    Ok(Ready { kind, bytes: bytes_of(true), total_bytes: bytes_of(false), manifest: digest, leads })
}

/// The first rank on this rank's disk. That rank also says which of the parent's files are there.
fn survey(
    root: &Location,
    start: &Start,
    parent: &Manifest,
    rank: usize,
    control: &Control,
) -> Result<(usize, Vec<String>)> {
    let leader = if rank == 0 { 0 } else { start.attempt.first_rank(root)?.unwrap_or(rank) };
    let files: Vec<_> = parent.files.iter().filter(|_| leader == rank).collect();
    let present = map_parallel(&files, READERS.min(files.len() / 8 + 1), control, |(name, file)| match file
        .find(&root.join(VERSIONS).join(name))
    {
        // What a file of the wrong size held is written again.
        Err(error) if error.kind() == weightplane_base::ErrorKind::Corrupt => Ok(None),
        found => Ok(found?.map(|_| (*name).clone())),
    })?;
    Ok((leader, present.into_iter().flatten().collect()))
}

/// Fails if an update would build on a file that no disk has.
fn check_bases(tables: &[Table], disks: &[(usize, Vec<String>)], opener: &Opener<'_>) -> Result<()> {
    let present: HashSet<_> = disks.iter().flat_map(|disk| &disk.1).collect();
    for table in tables {
        if let Some(lost) = table
            .chain
            .layers
            .iter()
            .flatten()
            .find(|stored| !stored.files.iter().any(|file| present.contains(file)))
        {
            return Err(CheckpointError::in_table(&table.name)(opener.missing(&lost.files[0])));
        }
    }
    Ok(())
}

fn add_written(manifest: &mut Manifest, written: Vec<Written>) {
    for Written { files, blocks, .. } in written {
        manifest.files.extend(files);
        blocks.into_iter().for_each(|(digest, place)| manifest.blocks.entry(digest).or_default().push(place));
    }
}
