//! RecSDK's sparse checkpoints, to and from a store. `docs/recsdk.md` describes both directions.

mod error;
mod export;
mod import;
mod layout;

use serde::Serialize;
use weightplane_checkpoint::Kind;

pub use error::RecsdkError;
pub use export::{ExportOptions, Exported, SsdOptions, export};
pub use import::{ImportOptions, Imported, import};

/// One save, as it is in RecSDK's folder.
#[derive(Clone, Debug, Serialize)]
pub struct StepSummary {
    /// The step.
    pub step: u64,
    /// Whether it holds all rows, or those that were touched.
    pub kind: Kind,
    /// The rows of all its tables.
    pub rows: u64,
    /// How many of them are in the SSD tier.
    pub ssd_rows: u64,
}
