//! Gives each request to a store a deadline, retries, and an error that names the file.

use std::error::Error as StdError;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use weightplane_base::{Control, Error, Result};

use crate::net::{self, Failure};
use crate::{Environment, StorageError};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// An upload shows no progress until it is done, so it gets one more timeout for each this many bytes.
const BYTES_PER_TIMEOUT: f64 = (4 << 20) as f64;
/// After a stop, how long one request may take that must not be left half done.
const GRACE: Duration = Duration::from_secs(2);

/// Turns a client library's error into ours.
pub(crate) type Explain = fn(&Call<'_>, &(dyn StdError + 'static)) -> Failure;

#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) control: Control,
    pub(crate) timeout: Duration,
    pub(crate) retries: u8,
    explain: Explain,
}

/// One thing being done to one path.
pub(crate) struct Call<'a> {
    session: &'a Session,
    pub(crate) action: &'static str,
    pub(crate) path: String,
    timeout: Duration,
    grace: Duration,
}

impl Session {
    pub(crate) fn new(environment: &Environment, control: &Control, explain: Explain) -> Result<Self> {
        let timeout = environment.timeout("WEIGHTPLANE_TIMEOUT", DEFAULT_TIMEOUT)?;
        Ok(Self { control: control.clone(), timeout, retries: environment.retries()?, explain })
    }

    pub(crate) fn call(&self, action: &'static str, path: String) -> Call<'_> {
        Call { session: self, action, path, timeout: self.timeout, grace: Duration::ZERO }
    }
}

impl Call<'_> {
    /// Allows time to send `bytes`.
    pub(crate) fn sending(self, bytes: usize) -> Self {
        Self { timeout: self.timeout.mul_f64(1.0 + bytes as f64 / BYTES_PER_TIMEOUT), ..self }
    }

    /// For committing and clearing up: a stop ends the wait only if the server is slow to answer.
    pub(crate) fn despite_stop(self) -> Self {
        Self { grace: GRACE, ..self }
    }

    /// Waits for one answer, or one chunk of it.
    pub(crate) fn step<T, E: StdError + 'static>(
        &self,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Failure> {
        let Self { session, action, timeout, grace, .. } = *self;
        // The client libraries unwrap some of what a server or a setting gives them.
        let step = AssertUnwindSafe(step).catch_unwind();
        let timed = async { tokio::time::timeout(timeout, step).await };
        match net::wait_with_grace(&session.control, grace, timed)? {
            Ok(Ok(result)) => result.map_err(|error| (session.explain)(self, &error)),
            Ok(Err(_)) => Err(self.failed("the client library panicked".into()).into()),
            Err(_) => Err(Failure::Passing(
                StorageError::Stalled { action, path: self.path.clone(), timeout }.into(),
            )),
        }
    }

    /// For a request that must not be sent twice.
    pub(crate) fn once<T, E: StdError + 'static>(
        &self,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T> {
        self.step(step).map_err(|(Failure::Passing(error) | Failure::Lasting(error))| error)
    }

    pub(crate) fn retried<T, E: StdError + 'static, F: Future<Output = Result<T, E>>>(
        &self,
        mut request: impl FnMut() -> F,
    ) -> Result<T> {
        net::retry(self.session.retries, &self.session.control, || self.step(request()))
    }

    pub(crate) fn failed(&self, cause: String) -> Error {
        StorageError::Network { action: self.action, path: self.path.clone(), cause }.into()
    }

    pub(crate) fn denied(&self, cause: String, check: &'static str) -> Error {
        StorageError::Denied { action: self.action, path: self.path.clone(), cause, check }.into()
    }
}
