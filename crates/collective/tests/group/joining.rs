use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use weightplane_base::Result;
use weightplane_collective::{Group, GroupOptions, Launch};
use weightplane_plan::Coordinator;

use crate::support::{job, on_threads, options};

struct Board<'a>(usize, &'a Mutex<HashMap<String, Vec<u8>>>);

impl Coordinator for Board<'_> {
    fn rank(&self) -> usize {
        self.0
    }

    fn world(&self) -> usize {
        3
    }

    fn post(&self, key: &str, value: &[u8]) -> Result<()> {
        self.1.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn fetch(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.1.lock().unwrap().get(key).cloned())
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.1.lock().unwrap().remove(key);
        Ok(())
    }
}

#[test]
fn a_board_may_hold_the_keys_of_an_earlier_run() {
    let keys = Mutex::default();
    for _ in 0..2 {
        on_threads(3, |rank| {
            std::thread::sleep(Duration::from_millis(if rank == 0 { 30 } else { 0 }));
            assert_eq!(Group::through(&Board(rank, &keys), None, options()).unwrap().rank(), rank);
        });
    }
}

fn join(
    size: usize,
    set: impl Fn(&mut Launch, &mut GroupOptions) + Sync,
) -> Vec<Result<Vec<Vec<usize>>, String>> {
    let job = job();
    on_threads(size, |rank| {
        let (mut launch, mut options) =
            (Launch { rank, size, job: job.clone(), ..Launch::default() }, options());
        set(&mut launch, &mut options);
        Group::join(&launch, options).map(|group| group.hosts().to_vec()).map_err(|error| error.to_string())
    })
}

#[test]
fn hosts_follow_the_order_given() {
    let ordered = |order: &'static [&str]| {
        join(4, |launch, options| {
            options.host = Some(["a.lan", "b", "a.lan", "c"][launch.rank].into());
            options.hosts = order.iter().map(|&name| name.into()).collect();
        })
        .remove(0)
    };
    assert_eq!(ordered(&[]).unwrap(), [vec![0, 2], vec![1], vec![3]]);
    assert_eq!(ordered(&["c", "spare", "a", "b"]).unwrap(), [vec![3], vec![0, 2], vec![1]]);
    assert_eq!(ordered(&["c", "a"]).unwrap_err(), "the order of hosts lacks b (127.0.0.1)");
}

#[test]
fn a_rank_with_another_secret_stays_out() {
    let outcomes = join(2, |launch, options| {
        options.secret = Some(format!("secret {}", launch.rank));
        options.timeout = Duration::from_secs(if launch.rank == 0 { 3 } else { 60 });
    });
    assert_eq!(outcomes[0], Err("rank 1 did not join the group within 3s".into()));
    assert!(outcomes[1].as_ref().unwrap_err().contains("another secret"));
}

#[test]
fn a_job_on_several_hosts_needs_a_secret() {
    let outcomes = join(2, |launch, _| launch.is_local = Some(false));
    assert!(outcomes.iter().all(|outcome| outcome.as_ref().unwrap_err().contains("WEIGHTPLANE_SECRET")));
}

#[test]
fn ranks_must_agree_on_the_size() {
    let outcomes = join(2, |launch, _| launch.size += launch.rank);
    assert!(
        outcomes.iter().all(|outcome| *outcome == Err("rank 0 counts 2 ranks, and rank 1 counts 3".into()))
    );
}
