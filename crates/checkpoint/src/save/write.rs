//! The middle of a save: every rank writes its files, and each disk gets the manifest.

use std::sync::PoisonError;

use weightplane_base::{Control, ErrorKind, Result, map_parallel};
use weightplane_storage::Location;

use super::commit::Start;
use super::contents::{Offer, OwnRows, Share};
use super::patcher::Patcher;
use super::planner::{Order, Planner, Summary, Survey};
use super::writer::{Writer, Written};
use super::{Clock, SaveOptions};
use crate::log::{READERS, VERSIONS};
use crate::manifest::Manifest;
use crate::peers::Peers;
use crate::store::Store;
use crate::{CheckpointError, Version};

/// Returns a version that is ready to be committed, and whether this is the first rank on its disk. Only rank
/// 0 has `offers`.
#[allow(clippy::too_many_arguments, reason = "it is one phase of a save, with all that the save has")]
pub(super) fn write(
    store: &Store,
    start: &Start,
    share: &Share<'_>,
    offers: Vec<Vec<Offer>>,
    options: &SaveOptions,
    peers: &mut Peers<'_>,
    clock: &mut Clock,
    control: &Control,
) -> Result<(Summary, bool)> {
    let root = &store.log.root;
    let (rank, world, versions, empty) = (peers.rank, peers.world, root.join(VERSIONS), Manifest::default());
    let parent = start.opened.as_ref().map_or(&empty, |parent| &*parent.manifest);
    let mut planner = Planner::new(parent, world, options);
    let survey = survey(root, start, rank, control);
    let leads = survey.as_ref().is_ok_and(|survey| survey.leader == rank);
    let order = peers.deal(survey, |surveys| planner.assign(&offers, &surveys, options, &versions))?;
    drop(offers);
    clock.lap("agree");

    let mut writer =
        Writer { root, attempt: &start.attempt, rank, control, count: 0, written: Written::default() };
    let (has_tables, has_one_disk) = (order.has_tables, order.has_one_disk);
    let patcher = Patcher { store, share, parent: start.parent.as_ref(), options };
    let mut done = write_share(&patcher, order, &mut writer, world, leads);
    if has_tables {
        let written = done.map(|()| std::mem::take(&mut writer.written));
        let chores = peers.deal(written, |all| planner.add_shares(all).map(|()| planner.chores(options)))?;
        clock.lap("write");
        done = chores.run(&mut writer, world);
    }
    let mut text = Vec::new();
    let summary = peers.deal(done.map(|()| std::mem::take(&mut writer.written)), |all| {
        if has_tables {
            planner.add_folds(all);
        } else {
            planner.add_shares(all)?;
        }
        let summaries;
        (text, summaries) = planner.finish(&start.attempt.folder);
        Ok(summaries)
    })?;
    clock.lap(if has_tables { "compact" } else { "write" });

    if !has_one_disk {
        peers.publish(&text)?;
    }
    let store = || {
        summary.unused.iter().try_for_each(|name| versions.remove(name))?;
        match rank {
            0 => writer.manifest(&text),
            _ if leads => writer.manifest(&peers.published()?),
            _ => Ok(()),
        }
    };
    peers.check(store())?;
    Ok((summary, leads))
}

fn write_share(
    patcher: &Patcher<'_>,
    mut order: Order,
    writer: &mut Writer<'_>,
    world: usize,
    leads: bool,
) -> Result<()> {
    let share = patcher.share;
    let mut own = share.digests.each_ref().map(|digests| {
        let own = digests.iter().enumerate().filter(|(_, digest)| order.blocks.remove(*digest));
        own.map(|(tensor, digest)| (tensor, digest.as_str())).collect::<Vec<_>>()
    });
    if let Some(patches) = order.patches {
        own[0] = patcher.write(patches, &own[0], writer)?;
    }
    share.sources.iter().zip(&own).try_for_each(|(source, own)| writer.blocks(*source, own))?;
    for name in share.offers.iter().filter(|offer| offer.table.is_some()).map(|offer| offer.item.name()) {
        let is_replica = order.replicas.contains(&name);
        let owner = if is_replica { (0, 1) } else { (writer.rank, world) };
        let written = match &share.tables[&name] {
            OwnRows::Sorted(_) if is_replica && !leads => Ok(()),
            OwnRows::Sorted(rows) => writer.segment(&name, rows, owner),
            OwnRows::Batches(batches) => {
                let mut batches = batches.rows.lock().unwrap_or_else(PoisonError::into_inner);
                batches
                    .try_for_each(|rows| writer.segment(&name, &rows?.as_given(None, None)?.sorted()?, owner))
            }
        };
        written.map_err(CheckpointError::in_table(&name))?;
    }
    Ok(())
}

fn survey(root: &Location, start: &Start, rank: usize, control: &Control) -> Result<Survey> {
    let leader = if rank == 0 { 0 } else { start.attempt.first_rank(root)?.unwrap_or(rank) };
    let parent = match &start.parent {
        Some(record) if leader == rank => {
            start.opened.clone().map_or_else(|| Version::outline(root, record.clone()), Ok)?
        }
        _ => return Ok(Survey { leader, present: Vec::new() }),
    };
    let files: Vec<_> = parent.manifest.files.iter().collect();
    let present = map_parallel(&files, READERS.min(files.len() / 8 + 1), control, |(name, file)| {
        match file.find(&parent.versions.join(name)) {
            // What a file of the wrong size held is written again.
            Err(error) if error.kind() == ErrorKind::Corrupt => Ok(None),
            found => Ok(found?.map(|_| (*name).clone())),
        }
    })?;
    Ok(Survey { leader, present: present.into_iter().flatten().collect() })
}
