use std::time::Duration;

use weightplane_base::{Control, Error, Result};

use super::pause;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// How one attempt failed.
pub(crate) enum Failure {
    /// Another attempt may work.
    Passing(Error),
    /// Another would fail too.
    Lasting(Error),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Lasting(error.into())
    }
}

/// Runs `attempt`, and after a passing failure up to `retries` more times, with growing pauses.
pub(crate) fn retry<T>(
    retries: u8,
    control: &Control,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let (mut left, mut delay) = (retries, FIRST_PAUSE);
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Passing(_)) if left > 0 => pause(control, delay)?,
            Err(Failure::Passing(error) | Failure::Lasting(error)) => return Err(error),
        }
        (left, delay) = (left - 1, (delay * 2).min(LONGEST_PAUSE));
    }
}
