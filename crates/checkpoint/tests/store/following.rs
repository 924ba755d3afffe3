//! Followers of a store that moves on while they read.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use weightplane_base::{ErrorKind, Result};
use weightplane_checkpoint::{Checkpoints, Follower, Relay, Restore, SaveOptions, State};

use crate::disk::Disk;
use crate::model::dense_bytes;
use crate::support::*;

/// `weight` changes a little at each step.
fn state_of(step: u8, frozen: usize) -> State {
    let (mut state, mut weight) = (State::default(), vec![0; 1000]);
    weight[..step.into()].fill(1);
    state.insert(&["frozen"], bytes(&[frozen as u64], vec![7; frozen]));
    state.insert(&["weight"], bytes(&[1000], weight));
    state
}

fn save_patch(store: &Checkpoints, step: u8) {
    let options = SaveOptions { patches: true, ..SaveOptions::default() };
    store.save(step.into(), &state_of(step, 9), &options, &Default::default(), &control()).unwrap();
}

#[test]
fn a_retry_that_writes_nothing_does_not_hide_a_partial_write() {
    let (disk, restore) = (Disk::default(), Restore::default());
    let (store, mut target) = (open(&disk), state_of(0, 9));
    save_patch(&store, 1);
    let path = disk.paths().into_iter().find(|path| path.ends_with(".tensors")).unwrap();
    let mut damaged = disk.read(&path);
    damaged[0] ^= 1;
    disk.replace(&path, Some(&damaged));

    let (follower, mut step) = (store.follow(None), 1);
    let polled = follower.poll_with(None, &control(), |version| {
        step += 1;
        save(&store, step, &state_of(step, 10))?;
        follower.fill(version, &mut target, &restore, &control())
    });
    assert_eq!((polled.unwrap_err().kind(), follower.step(), step), (ErrorKind::PartialWrite, None, 3));
}

/// One of two ranks. It calls `after` with each message.
struct Pair<F> {
    rank: usize,
    to: Sender<Vec<u8>>,
    from: Receiver<Vec<u8>>,
    after: F,
}

impl<F: Fn(&[u8])> Relay for Pair<F> {
    fn place(&self) -> (usize, usize) {
        (self.rank, 2)
    }

    fn broadcast(&self, bytes: Option<&[u8]>, _root: usize) -> Result<Vec<u8>> {
        let Some(bytes) = bytes else { return Ok(self.from.recv_timeout(Duration::from_secs(60)).unwrap()) };
        self.to.send(bytes.into()).unwrap();
        (self.after)(bytes);
        Ok(bytes.into())
    }
}

/// Polls on two ranks, of which the second is new. `after` sees the root's messages.
fn poll_together(root: &Follower, target: &mut State, after: impl Fn(&[u8])) -> [Result<u64>; 2] {
    let ((down, from_root), (up, from_other), restore) = (channel(), channel(), Restore::default());
    std::thread::scope(|scope| {
        let other = scope.spawn(move || {
            let (relay, mut target) =
                (Pair { rank: 1, to: up, from: from_root, after: |_: &[u8]| {} }, state_of(99, 9));
            let follower = open(&Disk::default()).follow(None);
            let step =
                follower.poll(&mut target, &Restore::default(), Some(&relay), &control())?.unwrap().step;
            assert_eq!(dense_bytes(&target), dense_bytes(&state_of(step as u8, 9)));
            Ok(step)
        });
        let relay = Pair { rank: 0, to: down, from: from_other, after };
        let own = root.poll(target, &restore, Some(&relay), &control()).map(|it| it.unwrap().step);
        [own, other.join().unwrap()]
    })
}

#[test]
fn a_group_reaches_a_step_that_is_dropped_while_its_files_are_broadcast() {
    let store = Checkpoints::new(Disk::default().root(), keep(1));
    (0..2).for_each(|step| save_patch(&store, step));
    let after = |message: &[u8]| {
        if message.starts_with(b"WPPATCH") {
            save_patch(&store, 2);
        }
    };
    assert_eq!(poll_together(&store.follow(None), &mut state_of(99, 9), after).map(Result::unwrap), [1, 1]);
    assert_eq!(store.list(&control()).unwrap()[0].step, 2);
}

#[test]
fn a_rank_that_reached_the_step_is_not_failed_by_what_another_lacks() {
    let disk = Disk::default();
    let (store, mut target) = (open(&disk), state_of(99, 9));
    let root = store.follow(None);
    save_patch(&store, 0);
    root.poll(&mut target, &Restore::default(), None, &control()).unwrap();
    save_patch(&store, 1);
    let is_base = |path: &String| path.contains("/step0-") && path.ends_with(".tensors");
    disk.replace(&disk.paths().into_iter().find(is_base).unwrap(), None);
    let [own, other] = poll_together(&root, &mut target, |_| {});
    assert_eq!((own.unwrap(), other.is_err()), (1, true));
}
