//! Two jobs on one store. All of one runs at each storage call of the other.

use std::sync::mpsc;
use std::time::Duration;

use weightplane_base::Result;
use weightplane_checkpoint::{Checkpoints, Retention};
use weightplane_storage::Location;

use crate::disk::{Disk, Event};
use crate::support::*;

/// `judge` gets both results, and whether `outer` had begun to write when `inner` ran.
fn interleave(
    outer: impl Fn(&Disk) -> Result<()>,
    inner: fn(&Disk) -> Result<()>,
    judge: impl Fn(&Disk, Result<()>, Result<()>, bool),
) {
    let start = run_of(3);
    for call in 0.. {
        let (disk, (report, reported)) = (start.copy(), mpsc::channel());
        let (same, files) = (disk.clone(), disk.paths().len());
        let run = move || report.send((same.paths().len() > files, inner(&same))).unwrap();
        disk.schedule(call, Event::Run(Box::new(run)));
        let outer = outer(&disk);
        let Ok((had_begun, inner)) = reported.try_recv() else { return assert!(call > 10) };
        judge(&disk, outer, inner, had_begun);
    }
}

fn save_next(disk: &Disk) -> Result<()> {
    save(&Checkpoints::new(disk.root(), keep(2)), 3, &state_at(3)).map(drop)
}

fn prune(disk: &Disk) -> Result<()> {
    open(disk).prune(keep(1), &control()).map(drop)
}

fn compact_and_prune(disk: &Disk) -> Result<()> {
    open(disk).compact(None, &control()).and_then(|_| prune(disk))
}

#[test]
fn of_two_writers_exactly_one_wins() {
    interleave(save_next, save_next, |disk, first, second, _| {
        assert_ne!(first.is_ok(), second.is_ok(), "{first:?}, {second:?}");
        assert_eq!(whole_steps(disk), [2, 3]);
    });
}

#[test]
fn of_two_threads_in_a_real_folder_exactly_one_wins() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Checkpoints::new(Location::local(folder.path()), keep(2));
    for step in 0..9 {
        let results = on_ranks(2, |_, _| save(&open(), step, &state_at(step)));
        assert_ne!(results[0].is_ok(), results[1].is_ok(), "{results:?}");
        check_step(&open(), step).unwrap();
    }
}

#[test]
fn a_prune_leaves_a_save_alone() {
    // The second removes the commit of the first, which frees the number that the save may have chosen.
    let prune_twice = |disk: &Disk| open(disk).prune(keep(2), &control()).and_then(|_| prune(disk));
    interleave(save_next, prune_twice, |disk, saved, pruned, _| {
        saved.and(pruned).unwrap();
        assert_eq!(whole_steps(disk).last(), Some(&3));
    });
}

#[test]
fn a_prune_keeps_the_step_that_a_rollback_builds_on() {
    let roll_back = |disk: &Disk| {
        let store = open(disk);
        store.resume_with(Some(0), &Default::default(), &control(), |_| Ok(()))?;
        save(&store, 1, &state_at(1)).map(drop)
    };
    interleave(roll_back, prune, |disk, saved, pruned, had_begun| {
        pruned.unwrap();
        assert!(saved.is_ok() || !had_begun, "{saved:?}");
        assert_eq!(whole_steps(disk).last(), Some(if saved.is_ok() { &1 } else { &2 }));
    });
}

#[test]
fn a_compaction_leaves_a_save_alone() {
    interleave(save_next, compact_and_prune, |disk, saved, _, had_begun| {
        assert!(saved.is_ok() || !had_begun, "{saved:?}");
        assert_eq!(whole_steps(disk).last(), Some(if saved.is_ok() { &3 } else { &2 }));
    });
}

#[test]
fn an_update_that_lost_to_a_compaction_is_not_skipped() {
    let save_and_go_on = |disk: &Disk| {
        let store = open(disk);
        let saved = save(&store, 3, &state_at(3));
        assert!(saved.is_ok() || save(&store, 4, &state_at(4)).is_err());
        saved.map(drop)
    };
    interleave(save_and_go_on, compact_and_prune, |disk, _, _, _| assert!(!whole_steps(disk).is_empty()));
}

#[test]
fn a_save_survives_upkeep_that_began_before_it() {
    interleave(compact_and_prune, save_next, |disk, _, saved, _| {
        saved.unwrap();
        assert_eq!(whole_steps(disk).last(), Some(&3));
    });
}

#[test]
fn a_prune_waits_for_the_mark_of_a_folder_that_was_just_made() {
    let folder = tempfile::tempdir().unwrap();
    let store = Checkpoints::new(Location::local(folder.path()), Retention::default());
    save(&store, 0, &state_at(0)).unwrap();
    let attempt = folder.path().join("versions/step1-1-1-0123456789abcdef");
    std::fs::create_dir(&attempt).unwrap();
    std::thread::scope(|scope| {
        let pruned = scope.spawn(|| store.prune(keep(1), &control()).unwrap());
        std::thread::sleep(Duration::from_millis(100));
        let marker = serde_json::json!({"host": "another", "process": 1, "time": u64::MAX});
        Location::local(attempt.join("writer-0")).put_new(marker.to_string().as_bytes()).unwrap();
        assert_eq!(pruned.join().unwrap().in_progress, 1);
    });
}
