use weightplane_base::Result;

/// How the ranks of one call reach each other: a board of keys and values, such as torch's store.
/// Keys are private to the call. No method waits for another rank, and any thread may call them.
pub trait Coordinator: Send + Sync {
    /// This rank, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world(&self) -> usize;

    /// Sets `key`, for all ranks to see.
    fn post(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value of `key`, if it is set.
    fn fetch(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Unsets `key`, if it is set.
    fn remove(&self, key: &str) -> Result<()>;
}
