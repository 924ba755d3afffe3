//! What the remote backends share: the bridge from blocking calls to async clients, and retries.

mod per_process;
mod retry;
mod runtime;

use std::error::Error;

pub(crate) use self::per_process::PerProcess;
pub(crate) use self::retry::{Failure, retry};
#[allow(unused_imports, reason = "each of S3 and HDFS needs only some")]
pub(crate) use self::runtime::{pause, runtime, wait, wait_with_grace};
use crate::Access;

/// A reading thread holds a 4 MiB job and at most one window, so ten of them fit in 128 MiB. The gap
/// spans a row of the widest matrices, or a slice of their columns would take a request per row.
pub(crate) const REMOTE_ACCESS: Access = Access { window: 8 << 20, gap: 256 << 10, block: 1, depth: 10 };

/// An error and its causes, outermost first.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// One line with every cause of `error`, since network libraries put the useful one last.
pub(crate) fn describe(error: &(dyn Error + 'static)) -> String {
    let mut parts: Vec<String> = Vec::new();
    for part in causes(error).map(ToString::to_string) {
        if !parts.iter().any(|earlier| earlier.contains(&part)) {
            parts.push(part);
        }
    }
    parts.join(": ").split_whitespace().collect::<Vec<_>>().join(" ")
}
