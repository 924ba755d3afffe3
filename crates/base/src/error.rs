use std::fmt;

/// The result of any Weightplane call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an error. Exit statuses and Python exceptions follow from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The arguments make no sense, whatever the files hold.
    Usage,
    /// A file, folder, repository or bundle is not there.
    NotFound,
    /// The output would replace something.
    Exists,
    /// The disk, the network or the operating system failed.
    Io,
    /// A file is malformed, cut short or fails its checksum.
    Corrupt,
    /// Things that must agree do not: names, shapes, dtypes, contents or sets of bundles.
    Mismatch,
    /// The model cannot be divided as asked.
    Layout,
    /// The request is sound, but beyond a stated limit or this build.
    Unsupported,
    /// A load into existing tensors failed after it began to write.
    PartialWrite,
    /// Another rank has died, is frozen or cut off, or did not make the call in time.
    Group,
    /// The job was stopped through its [`Control`](crate::Control).
    Interrupted,
}

/// A layer's own error enum, whose variants hold the facts as fields.
pub trait Fault: std::error::Error + Send + Sync + 'static {
    /// The class that this failure belongs to.
    fn kind(&self) -> ErrorKind;
}

/// Any failure. Its message is complete, causes included.
pub struct Error(Box<dyn Fault>);

impl Error {
    /// The class that this failure belongs to.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind()
    }

    /// The layer's own error, if it is an `F`.
    pub fn downcast_ref<F: Fault>(&self) -> Option<&F> {
        let error: &dyn std::error::Error = &*self.0;
        error.downcast_ref()
    }
}

impl<F: Fault> From<F> for Error {
    fn from(fault: F) -> Self {
        Self(Box::new(fault))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind(), self.0)
    }
}

impl std::error::Error for Error {}

/// Joins the first few items for a message, and counts the rest.
pub fn abridged<T: fmt::Display>(items: &[T]) -> String {
    const SHOWN: usize = 8;
    let shown = items.iter().take(SHOWN).map(T::to_string).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(SHOWN) {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}
