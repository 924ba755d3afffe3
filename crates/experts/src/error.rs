use weightplane_base::{ErrorKind, Fault};

/// Why loads cannot be read or experts cannot be placed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum ExpertsError {
    #[error("{name} must be {expected}, not {found}")]
    BadSetting { name: &'static str, expected: &'static str, found: String },
    #[error(
        "{count} {what} cannot be divided evenly among {parts} {among}; make the first a multiple of the second"
    )]
    Uneven { count: usize, what: &'static str, parts: usize, among: &'static str },
    #[error("GPU {gpu} is marked dead, but the GPUs are numbered 0 to {last}")]
    NoSuchGpu { gpu: usize, last: usize },
    #[error(
        "{experts} experts need a slot each, but the live GPUs have {slots}; slots counts those of one layer on all GPUs"
    )]
    TooFewSlots { experts: usize, slots: usize },
    #[error("{count} {what} are more than the limit of {limit}")]
    TooMany { count: usize, what: &'static str, limit: usize },
    #[error(
        "{name} has the shape {shape:?}; loads are [experts], [layers, experts] or [steps, layers, experts], and not empty"
    )]
    LoadsShape { name: String, shape: Vec<u64> },
    #[error(
        "{name}: the load of expert {expert} in layer {layer} is {value}; loads must be finite and not negative"
    )]
    BadLoad { name: String, layer: usize, expert: usize, value: f64 },
    #[error("{name} does not hold {what}: {why}")]
    Malformed { name: String, what: &'static str, why: String },
    #[error("{name} has {found} {what}, where {expected} are expected")]
    Differs { name: String, what: &'static str, expected: usize, found: usize },
    #[error("the placement holds expert {expert} in layer {layer}, but the experts are numbered 0 to {last}")]
    NoSuchExpert { layer: usize, expert: i32, last: usize },
    #[error("the placement has no slot for expert {expert} in layer {layer}")]
    NoSlot { layer: usize, expert: usize },
    #[error(
        "the placement has {found} layers and the loads {expected}; if the loads leave out dense layers, say which layer is their first"
    )]
    OtherLayers { expected: usize, found: usize },
    #[error("the placement has no layer {layer}, which the loads have")]
    NoSuchLayer { layer: usize },
    #[error(
        "a budget of {budget} copies is too small: {needed} are needed to give every expert a slot, once on a GPU and on its group's node"
    )]
    Budget { budget: usize, needed: usize },
    #[error("a trace needs two or more steps with load, as [steps, layers, experts], and this has {steps}")]
    ShortTrace { steps: usize },
    #[error("{format} cannot mark a slot as empty, so it cannot hold a placement with dead GPUs")]
    EmptySlots { format: &'static str },
}

impl Fault for ExpertsError {
    fn kind(&self) -> ErrorKind {
        use ExpertsError::*;
        match self {
            BadSetting { .. } | NoSuchGpu { .. } => ErrorKind::Usage,
            Uneven { .. } | TooFewSlots { .. } | Budget { .. } => ErrorKind::Layout,
            TooMany { .. } | EmptySlots { .. } => ErrorKind::Unsupported,
            LoadsShape { .. } | BadLoad { .. } | Malformed { .. } | ShortTrace { .. } => ErrorKind::Corrupt,
            Differs { .. }
            | NoSuchExpert { .. }
            | NoSlot { .. }
            | OtherLayers { .. }
            | NoSuchLayer { .. } => ErrorKind::Mismatch,
        }
    }
}

pub(crate) fn require(
    is_met: bool,
    name: &'static str,
    expected: &'static str,
    found: impl ToString,
) -> Result<(), ExpertsError> {
    if is_met { Ok(()) } else { Err(ExpertsError::BadSetting { name, expected, found: found.to_string() }) }
}

pub(crate) fn at_most(count: usize, what: &'static str, limit: usize) -> Result<(), ExpertsError> {
    if count > limit { Err(ExpertsError::TooMany { count, what, limit }) } else { Ok(()) }
}

pub(crate) fn same(
    name: &str,
    what: &'static str,
    expected: usize,
    found: usize,
) -> Result<(), ExpertsError> {
    if expected == found {
        Ok(())
    } else {
        Err(ExpertsError::Differs { name: name.into(), what, expected, found })
    }
}

pub(crate) fn malformed(name: &str, what: &'static str, why: impl ToString) -> ExpertsError {
    ExpertsError::Malformed { name: name.into(), what, why: why.to_string() }
}
