//! Settings of the whole process, which a library must leave alone.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

/// None of these is needed for a right result, so a refusal is ignored.
pub(super) fn prepare(stop: &Arc<AtomicBool>) {
    // The first signal stops the job, which then clears up. A second one exits at once.
    for signal in [SIGINT, SIGTERM] {
        let _ = flag::register_conditional_shutdown(signal, 130, stop.clone());
        let _ = flag::register(signal, stop.clone());
    }
    // Past a limit on file size, a write then fails like any other, and does not kill the process.
    let _ = flag::register(SIGXFSZ, Arc::default());
    // A set can have more bundles than the usual limit of 1,024 open files.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}
