//! A failure at every storage call.

use weightplane_base::Result;
use weightplane_checkpoint::{CheckpointError, Checkpoints, Retention};

use crate::disk::{Disk, Event};
use crate::support::*;

/// Fails each call of `work` on a run of `steps`, in each way. It must leave those steps or `new`.
fn sweep(steps: u8, retention: Retention, new: &[u8], work: impl Fn(&Checkpoints) -> Result<()>) {
    let (start, old) = (run_of(steps), Vec::from_iter(0..steps));
    let fail = |after, for_good| Event::Fail { after, for_good };
    for call in 0.. {
        // Each with whether power is then lost, and whether that undoes removals.
        let cases = [
            (fail(false, false), None),
            (fail(true, false), None),
            (Event::Echo, None),
            (fail(false, true), Some(false)),
            (fail(true, true), Some(false)),
            (fail(true, true), Some(true)),
        ];
        let mut happened = false;
        for (event, power_loss) in cases {
            let disk = start.copy();
            disk.schedule(call, event);
            let result = work(&Checkpoints::new(disk.root(), retention));
            happened |= disk.recover();
            power_loss.into_iter().for_each(|undo_removals| disk.lose_power(undo_removals));
            let found = whole_steps(&disk);
            assert!(found == new || (found == old && result.is_err()), "call {call}: {found:?}, {result:?}");
            if power_loss.is_some() {
                assert_eq!(open(&disk).prune(keep(0), &control()).unwrap().in_progress, 0, "call {call}");
            }
            carry_on(&disk, found.last().map_or(0, |last| last + 1));
        }
        if !happened {
            return assert!(call > 10);
        }
    }
}

/// The store works, and nothing of the failure stays in it for good.
fn carry_on(disk: &Disk, step: u8) {
    let store = open(disk);
    save(&store, step, &state_at(step)).unwrap();
    let folder = store.compact(None, &control()).unwrap().folder;
    store.prune(keep(1), &control()).unwrap();
    assert_eq!(whole_steps(disk), [step]);
    let mut others = disk.paths();
    others.retain(|path| !path.contains(&folder));
    assert!(others.len() <= 2 && others.iter().all(|path| path.contains("commits")), "{others:?}");
}

#[test]
fn the_first_save() {
    sweep(0, keep(0), &[0], |store| save(store, 0, &state_at(0)).map(drop));
}

#[test]
fn a_save_of_an_update() {
    sweep(2, keep(0), &[0, 1, 2], |store| save(store, 2, &state_at(2)).map(drop));
}

#[test]
fn a_save_that_folds_and_removes_older_steps() {
    sweep(4, keep(1), &[4], |store| save(store, 4, &state_at(4)).map(drop));
}

#[test]
fn a_save_after_a_rollback() {
    sweep(4, keep(9), &[0, 1, 2], |store| {
        store.resume_with(Some(1), &Default::default(), &control(), |_| Ok(()))?;
        save(store, 2, &state_at(2)).map(drop)
    });
}

#[test]
fn a_prune() {
    sweep(3, keep(0), &[2], |store| store.prune(keep(1), &control()).map(drop));
}

#[test]
fn a_compaction() {
    sweep(3, keep(0), &[0, 1, 2], |store| store.compact(Some(1), &control()).map(drop));
}

#[test]
fn the_keys_of_a_failed_update_must_be_given_again() {
    let disk = run_of(1);
    let store = open(&disk);
    disk.schedule(0, Event::Fail { after: false, for_good: false });
    save(&store, 1, &state_at(1)).unwrap_err();
    let error = save(&store, 2, &state_at(2)).unwrap_err();
    assert!(error.to_string().contains(&CheckpointError::UpdateLost { key: -1 }.to_string()), "{error}");
    save(&store, 1, &state_at(1)).unwrap();
    assert_eq!(whole_steps(&disk), [0, 1]);
}

#[test]
fn a_pruned_compaction_leaves_nothing() {
    let disk = run_of(3);
    let folder = open(&disk).compact(Some(1), &control()).unwrap().folder;
    assert_eq!(open(&disk).prune(keep(1), &control()).unwrap().in_progress, 0);
    assert!(!disk.paths().iter().any(|path| path.contains(&folder)));
}
