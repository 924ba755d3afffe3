use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weightplane_collective::{Algorithm, Group, GroupOptions, Launch, Transport};

pub(crate) const ALGORITHMS: [Algorithm; 4] =
    [Algorithm::Auto, Algorithm::Direct, Algorithm::Ring, Algorithm::Tree];

pub(crate) fn job() -> String {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    format!("test-{}-{}", std::process::id(), JOBS.fetch_add(1, Relaxed))
}

pub(crate) fn options() -> GroupOptions {
    GroupOptions { timeout: Duration::from_secs(60), ..GroupOptions::default() }
}

pub(crate) fn on_threads<T: Send>(size: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    // One process holds the sockets of all ranks.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    thread::scope(|scope| {
        let work = &work;
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || work(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Each letter of `hosts` is a rank, on the host of that name.
pub(crate) fn on_hosts<T: Send>(
    hosts: &str,
    transport: Transport,
    work: impl Fn(Group) -> T + Sync,
) -> Vec<T> {
    let (job, size) = (job(), hosts.len());
    on_threads(size, |rank| {
        let launch = Launch { rank, size, job: job.clone(), ..Launch::default() };
        let host = Some(hosts[rank..=rank].to_owned());
        work(Group::join(&launch, GroupOptions { host, transport, ..options() }).unwrap())
    })
}

pub(crate) fn on_ranks<T: Send>(size: usize, work: impl Fn(Group) -> T + Sync) -> Vec<T> {
    on_hosts(&"a".repeat(size), Transport::Auto, work)
}

/// Every algorithm, on one host and on several, with even and uneven numbers of ranks.
pub(crate) fn everywhere(work: impl Fn(&Group) + Sync) {
    let shared = ["a", "aa", "aaaa", "abc", "abab", "abacb"].map(|hosts| (hosts, Transport::Auto));
    for (hosts, transport) in shared.into_iter().chain([("aaa", Transport::Tcp)]) {
        on_hosts(hosts, transport, |group| {
            for algorithm in ALGORITHMS {
                group.set_algorithm(algorithm).unwrap();
                work(&group);
            }
        });
    }
}
