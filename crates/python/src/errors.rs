use pyo3::prelude::*;
use weightplane::ErrorKind;

use crate::callback::Raised;

/// `error` as Python should see it.
pub(crate) fn exception(py: Python<'_>, error: weightplane::Error) -> PyErr {
    error
        .downcast_ref::<Raised>()
        .map_or_else(|| raise(py, error.kind(), &error), |raised| raised.exception.clone_ref(py))
}

/// The exception in `weightplane._errors` that stands for `kind`.
pub(crate) fn raise(py: Python<'_>, kind: ErrorKind, message: impl ToString) -> PyErr {
    let class = match kind {
        ErrorKind::Usage => "UsageError",
        ErrorKind::NotFound => "NotFoundError",
        ErrorKind::Exists => "ExistsError",
        ErrorKind::Io => "StorageError",
        ErrorKind::Corrupt => "CorruptError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::Layout => "LayoutError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::PartialWrite => "PartialWrite",
        ErrorKind::Group => "GroupError",
        _ => "Error",
    };
    let exception = py
        .import("weightplane._errors")
        .and_then(|errors| errors.call_method1(class, (message.to_string(),)));
    exception.map_or_else(|error| error, PyErr::from_value)
}
