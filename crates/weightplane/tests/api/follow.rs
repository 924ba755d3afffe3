//! Following a store over a group.

use std::time::Duration;

use weightplane::checkpoint::{self, Entry, OverGroup, SaveOptions, State};
use weightplane::collective::Launch;
use weightplane::{Control, Dtype, Group, GroupOptions, Tensor};

fn values_at(step: u8) -> Vec<u8> {
    [vec![step], vec![1; 999]].concat()
}

fn state_at(step: u8) -> State {
    let mut state = State::default();
    state.insert(&["weight"], Tensor::new(Dtype::U8, &[1000], values_at(step)).unwrap());
    state
}

#[test]
fn only_the_root_of_a_group_reads_the_store() {
    let folder = tempfile::tempdir().unwrap();
    let run = |rank: usize| {
        let job = format!("follow-{}", std::process::id());
        let launch = Launch { rank, size: 2, job, ..Launch::default() };
        let options = GroupOptions { timeout: Duration::from_secs(60), ..GroupOptions::default() };
        let (group, control) = (Group::join(&launch, options).unwrap(), Control::default());
        let store = checkpoint::open(folder.path().join(rank.to_string()), &Default::default()).unwrap();
        let (follower, mut replica) = (store.follow(None), state_at(99));
        for step in 0..3 {
            if rank == 0 {
                let options = SaveOptions { patches: true, ..SaveOptions::default() };
                store.save(step.into(), &state_at(step), &options, &Default::default(), &control).unwrap();
            }
            let followed =
                follower.poll(&mut replica, &Default::default(), Some(&OverGroup(&group)), &control);
            assert_eq!(followed.unwrap().unwrap().patched, usize::from(step > 0));
            assert_eq!(
                replica.get("weight").and_then(Entry::as_tensor).unwrap().bytes().unwrap(),
                values_at(step)
            );
        }
        group.close().unwrap();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run(1));
        run(0);
    });
}
