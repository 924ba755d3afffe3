//! Tagged messages between two ranks. They have links of their own, so they never wait for a collective.
//!
//! One thread at a time moves all messages: a caller that would wait anyway, or else the group's own.

mod api;
mod office;
mod request;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, TryLockError, mpsc};
use std::time::Duration;

use weightplane_base::{Error, Result};

pub use self::api::{Delivered, Transfer};
use self::office::Office;
use self::request::Request;
use crate::error::cannot;
use crate::link::Patience;
use crate::watch::{Lane, Service};
use crate::{Interrupt, lock};

/// Most callers wait for a message right after they start it, and are quicker at moving it themselves
/// than at being woken. So the group's own thread steps in only after this long.
const HEAD_START: Duration = Duration::from_micros(300);

pub(crate) struct Post {
    shared: Arc<Shared>,
    /// Wakes the group's own thread, which is started when first needed.
    summons: Mutex<Option<mpsc::SyncSender<()>>>,
}

struct Shared {
    service: Arc<Service>,
    /// The serial of the last collective.
    serial: Arc<AtomicU64>,
    interrupt: Interrupt,
    submitted: Mutex<Vec<Request>>,
    office: Mutex<Office>,
}

impl Post {
    pub(crate) fn new(service: Arc<Service>, serial: Arc<AtomicU64>, interrupt: Interrupt) -> Self {
        let office = Mutex::new(Office::new(service.clone()));
        let shared = Shared { service, serial, interrupt, submitted: Mutex::default(), office };
        Self { shared: Arc::new(shared), summons: Mutex::default() }
    }

    fn submit(&self, request: Request) {
        lock(&self.shared.submitted).push(request);
    }

    /// Moves messages while `goes_on` says so, which is told how long nothing has moved. If another
    /// thread is doing that, it is left to that one.
    fn attend(&self, goes_on: impl FnMut(Duration) -> bool) {
        if self.shared.attend(goes_on)
            && let Err(error) = self.summon()
        {
            self.shared.fail(format!("rank {} {error}", self.shared.service.health.rank));
            self.close();
        }
    }

    fn summon(&self) -> Result<()> {
        let mut summons = lock(&self.summons);
        if summons.is_none() {
            let ((sender, calls), shared) = (mpsc::sync_channel(1), self.shared.clone());
            let work = move || {
                for () in calls {
                    std::thread::sleep(HEAD_START);
                    while shared.attend(|_| true) {}
                }
            };
            std::thread::Builder::new()
                .name("weightplane-post".into())
                .spawn(work)
                .map_err(cannot("start a thread"))?;
            *summons = Some(sender);
        }
        // A full channel means that it has been summoned already.
        summons.iter().for_each(|summons| _ = summons.try_send(()));
        Ok(())
    }

    /// Ends all requests and links. The group must have failed or been left.
    pub(crate) fn close(&self) {
        self.shared.end_all(&mut lock(&self.shared.office));
        while self.shared.attend(|_| true) {}
    }
}

impl Shared {
    fn next_serial(&self) -> u64 {
        self.serial.load(SeqCst) + 1
    }

    fn fail(&self, message: String) -> Error {
        self.service.health.fail(self.next_serial(), message)
    }

    /// Returns whether work is left that no thread is seeing to.
    fn attend(&self, goes_on: impl FnMut(Duration) -> bool) -> bool {
        let mut office = match self.office.try_lock() {
            Ok(office) => office,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.service.health.bells[Lane::Post as usize].ring();
                return false;
            }
        };
        self.work(&mut office, goes_on);
        let is_idle = office.is_idle();
        drop(office);
        // Whoever found the office taken has left its request to this thread.
        !is_idle || !lock(&self.submitted).is_empty()
    }

    fn work(&self, office: &mut Office, mut goes_on: impl FnMut(Duration) -> bool) {
        let (mut patience, mut stuck) = (Patience::default(), None);
        loop {
            lock(&self.submitted).drain(..).for_each(|request| office.accept(request));
            let moved = office.advance(self.next_serial()).and_then(|moved| {
                // The links come first: a sender may have finished and gone since the last look.
                if let (false, Some(stuck)) = (moved, stuck) {
                    self.service.health.check_post(self.next_serial(), Some(stuck))?;
                    office.check_partners(self.next_serial())?;
                }
                Ok(moved)
            });
            let Ok(moved) = moved else { return self.end_all(office) };
            if office.is_idle() || !goes_on(stuck.filter(|_| !moved).unwrap_or_default()) {
                return;
            }
            (patience, stuck) = if moved {
                (Patience::default(), None)
            } else {
                let stuck = patience.pause(&self.service.health.bells[Lane::Post as usize], office.awaited());
                (patience, stuck)
            };
        }
    }

    fn end_all(&self, office: &mut Office) {
        lock(&self.submitted).drain(..).for_each(|request| office.accept(request));
        for request in office.shut() {
            // Failing again gives the error that the group first failed with.
            request.slot.fill(Err(self.fail("the group has failed".into())));
        }
    }
}
