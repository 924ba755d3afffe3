//! The files that engines record loads in, and read placements from.

mod loads;
mod npy;
mod placement;
mod tensorrt;

pub use loads::read_loads;
pub use placement::{Format, read_placement};
pub use tensorrt::is_statistics_file;
use weightplane_base::Result;
use weightplane_storage::Location;

/// The largest JSON or YAML file that is read.
const TEXT_LIMIT: u64 = 64 << 20;

fn read_text(location: &Location) -> Result<String> {
    location.open()?.read_text(TEXT_LIMIT)
}
