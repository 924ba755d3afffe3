//! Waiting for links: spin briefly, then yield, then sleep.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

use super::Link;

/// The longest sleep, after which deadlines and Ctrl-C are looked at.
pub(crate) const NAP: Duration = Duration::from_millis(50);
const SPINS: u32 = 8;
/// A few times what it costs to sleep and be woken.
const YIELDING: Duration = Duration::from_micros(150);
/// A yield this long went to a thread that computes, and not to a rank with one step to make.
const TIME_SLICE: Duration = Duration::from_millis(1);

thread_local! {
    /// Beside a thread that computes, each yield loses a whole time slice, but a sleeper is woken at once.
    static CROWDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Wakes a thread that sleeps on links.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(crate) fn new() -> std::io::Result<Self> {
        Ok(Self(event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(crate) fn ring(&self) {
        // This fails only if it has been rung 2^64 times already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// One stretch in which nothing moves. The caller tries its links again after every pause.
#[derive(Default)]
pub(crate) struct Patience {
    spins: u32,
    since: Option<Instant>,
    is_armed: bool,
}

impl Patience {
    /// After a sleep, returns how long the stretch has lasted.
    pub(crate) fn pause<'a>(
        &mut self,
        bell: &Bell,
        links: impl Iterator<Item = (&'a Link, PollFlags)>,
    ) -> Option<Duration> {
        if self.spins < SPINS {
            self.spins += 1;
            std::hint::spin_loop();
            return None;
        }
        let now = Instant::now();
        let since = *self.since.get_or_insert(now);
        if now - since < YIELDING && CROWDED_UNTIL.get().is_none_or(|until| now > until) {
            std::thread::yield_now();
            let lost = now.elapsed();
            if lost > TIME_SLICE {
                CROWDED_UNTIL.set(Some(now + 10 * lost.min(NAP)));
            }
            return None;
        }
        self.is_armed = !self.is_armed;
        if self.is_armed {
            links.for_each(|(link, _)| link.arm());
            return None;
        }
        sleep(bell, &links.collect::<SmallVec<[_; 16]>>());
        Some(since.elapsed())
    }
}

fn sleep(bell: &Bell, links: &[(&Link, PollFlags)]) {
    let interests = links.iter().map(|(link, events)| link.interest(*events));
    let mut polled: SmallVec<[_; 16]> =
        interests.map(|(fd, events)| PollFd::from_borrowed_fd(fd, events)).collect();
    polled.push(PollFd::new(&bell.0, PollFlags::IN));
    // A signal only ends the nap early.
    let _ = event::poll(&mut polled, Timespec::try_from(NAP).ok().as_ref());
    for (index, _) in polled.iter().enumerate().filter(|(_, each)| !each.revents().is_empty()) {
        match links.get(index) {
            Some((Link::Shared(link), _)) => link.take_signals(),
            Some(_) => {}
            None => _ = rustix::io::read(&bell.0, &mut [0; 8]),
        }
    }
}
