use weightplane_base::{ErrorKind, Fault};
use weightplane_tensor::Device;

use super::Holder;

/// Why a [`Balancer`](super::Balancer) refused a call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum BalancerError {
    #[error("cannot {action}: {state}")]
    OutOfTurn { action: String, state: String },
    #[error("there is no {what} {index}; they are numbered 0 to {last}")]
    OutOfRange { what: &'static str, index: usize, last: usize },
    #[error("{name:?} of {holder} in layer {layer} is registered twice")]
    RegisteredTwice { layer: usize, name: String, holder: Holder },
    #[error("layer {layer} has no weights; register them, or turn updates off with updates_per_iteration=0")]
    NoWeights { layer: usize },
    #[error("{name:?} of {holder} in layer {layer} is not registered")]
    NotRegistered { layer: usize, name: String, holder: Holder },
    #[error("{name:?} of {holder} in layer {layer} is {found}, but its slots are {expected}")]
    Unlike { layer: usize, name: String, holder: Holder, expected: String, found: String },
    #[error("{name:?} of {holder} in layer {layer} shares memory with {other}; every slot needs its own")]
    SharedMemory { layer: usize, name: String, holder: Holder, other: String },
    #[error("layer {layer} has the weights {expected:?}, which are refreshed together, not {found:?}")]
    OtherNames { layer: usize, expected: Vec<String>, found: Vec<String> },
    #[error("slots are on both {first} and {second}; a balancer stands for one GPU")]
    TwoDevices { first: Device, second: Device },
    #[error("the ranks disagree on {what}, or not all {ranks} of them took part in the sum")]
    RanksDisagree { what: &'static str, ranks: usize },
    #[error("layer {layer} was still being updated after {seconds} s")]
    TimedOut { layer: usize, seconds: f64 },
    #[error("the update of layer {layer} failed, and its slots cannot be trusted: {cause}")]
    UpdateFailed { layer: usize, cause: String },
    #[error("cannot start the thread that updates layers: {cause}")]
    NoThread { cause: std::io::Error },
}

impl Fault for BalancerError {
    fn kind(&self) -> ErrorKind {
        use BalancerError::*;
        match self {
            OutOfTurn { .. } | OutOfRange { .. } | RegisteredTwice { .. } | SharedMemory { .. } => {
                ErrorKind::Usage
            }
            NoWeights { .. }
            | NotRegistered { .. }
            | Unlike { .. }
            | OtherNames { .. }
            | TwoDevices { .. }
            | RanksDisagree { .. } => ErrorKind::Mismatch,
            TimedOut { .. } | NoThread { .. } => ErrorKind::Io,
            UpdateFailed { .. } => ErrorKind::PartialWrite,
        }
    }
}

pub(super) fn in_range(what: &'static str, index: usize, count: usize) -> Result<(), BalancerError> {
    if index < count { Ok(()) } else { Err(BalancerError::OutOfRange { what, index, last: count - 1 }) }
}
