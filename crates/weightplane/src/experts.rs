//! Balances the load of mixture-of-experts layers.
//!
//! ```
//! use weightplane::experts::{Cluster, Loads, PlanOptions, plan};
//!
//! let mut options = PlanOptions { cluster: Cluster::new(2, 6), ..Default::default() };
//! let first = plan(&Loads::new(&[1, 6], vec![8.0, 7.0, 6.0, 5.0, 4.0, 0.0])?, &options)?;
//! assert_eq!(first.imbalance.mean, 1.0);
//!
//! (options.current, options.tolerance) = (Some(first.placement), Some(0.1));
//! let next = plan(&Loads::new(&[1, 6], vec![8.0, 7.0, 6.0, 5.0, 4.0, 1.0])?, &options)?;
//! assert!(next.moves.is_empty());
//! # Ok::<(), weightplane::Error>(())
//! ```

use std::path::Path;

use weightplane_base::{Control, Result};
pub use weightplane_experts::{
    Balancer, BalancerError, BalancerOptions, Cluster, EMPTY, ExpertsError, Format, Holder, Imbalance, Loads,
    MAX_LAYERS, MAX_LOADS, MAX_SLOTS, Move, Placement, Plan, PlanOptions, Policy, Replay, ReplayOptions,
    ReplayStep, Source, SumOverRanks, Switches, Table, plan, replay,
};
use weightplane_storage::{EntryKind, Output};

use crate::UsageError;
use crate::open::locate;

/// Reads loads from JSON, `.npy`, a dump of SGLang's recorder or a folder of TensorRT-LLM's
/// statistics. The steps of several `paths` follow one another.
pub fn read_loads(paths: &[impl AsRef<Path>], control: &Control) -> Result<Loads> {
    let read = |path: &Path| weightplane_experts::read_loads(&locate(path, control)?, control);
    let (first, later) = paths.split_first().ok_or(UsageError::EmptyPath)?;
    let mut loads = read(first.as_ref())?;
    for path in later.iter().map(AsRef::as_ref) {
        loads.append(&path.display().to_string(), read(path)?)?;
    }
    Ok(loads)
}

/// Reads a placement in any [`Format`].
pub fn read_placement(path: impl AsRef<Path>, control: &Control) -> Result<Placement> {
    weightplane_experts::read_placement(&locate(path.as_ref(), control)?)
}

/// Writes the text that `make` gives, a placement or a report, whole or not at all. It is called only
/// if `output` may be written: that takes `force` if it exists, and is never so for one of `inputs`.
pub fn write_text<T>(
    output: impl AsRef<Path>,
    inputs: &[impl AsRef<Path>],
    force: bool,
    control: &Control,
    make: impl FnOnce() -> Result<(String, T)>,
) -> Result<T> {
    let location = &locate(output.as_ref(), control)?;
    let mut read = Vec::new();
    for input in inputs {
        let input = locate(input.as_ref(), control)?;
        if input.kind()? == Some(EntryKind::Folder) {
            let files = input.list()?.into_iter().map(|entry| entry.name);
            read.extend(
                files
                    .filter(|name| weightplane_experts::is_statistics_file(name))
                    .map(|name| input.join(&name)),
            );
        }
        read.push(input);
    }
    let output =
        Output { location, kind: EntryKind::File, force, inputs: &read, is_earlier_output: &|_| false };
    output.check()?;
    let (text, made) = make()?;
    let stage = output.stage()?;
    stage.put("", text.as_bytes())?;
    control.check()?;
    stage.commit().map(|()| made)
}
