//! How much a file may ask for. Real files stay far below; `docs/formats.md` lists the same figures.

use weightplane_base::Result;

use crate::FormatError;

/// The most that there may be of something.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    what: &'static str,
    pub(crate) most: u64,
}

pub(crate) const PICKLE_BYTES: Limit = Limit { what: "bytes of pickle", most: 1 << 30 };
pub(crate) const PICKLE_STEPS: Limit = Limit { what: "pickle instructions", most: 100_000_000 };
pub(crate) const PICKLE_VALUES: Limit = Limit { what: "values in its pickle", most: 20_000_000 };
pub(crate) const PICKLE_STACK: Limit = Limit { what: "values on its pickle's stack", most: 4_000_000 };
pub(crate) const NESTING: Limit = Limit { what: "levels of nesting", most: 200 };
pub(crate) const ITEMS: Limit = Limit { what: "tensors and other items", most: 5_000_000 };
pub(crate) const NAME_BYTES: Limit = Limit { what: "bytes in one name", most: 4096 };
pub(crate) const AXES: Limit = Limit { what: "axes in one tensor", most: 64 };
pub(crate) const ZIP_DIRECTORY_BYTES: Limit = Limit { what: "bytes of zip directory", most: 1 << 30 };
pub(crate) const TAR_HEADER_BYTES: Limit = Limit { what: "bytes of tar headers", most: 64 << 20 };

/// A pickle can mention one container many times, and each mention names all that is in it anew.
pub(crate) fn unfolded_items(pickle_bytes: u64) -> Limit {
    let what = "items once its shared containers are unfolded";
    Limit { what, most: (pickle_bytes + 10_000).min(ITEMS.most) }
}

/// As [`unfolded_items`], for the length of all dotted names together.
pub(crate) fn unfolded_name_bytes(pickle_bytes: u64) -> Limit {
    Limit { what: "bytes of names", most: (64 * pickle_bytes + (1 << 20)).min(1 << 30) }
}

/// Zero strides and shared storage let a tiny file describe huge tensors.
pub(crate) fn expanded_bytes(file_bytes: u64) -> Limit {
    let what = "bytes of tensors once their views are expanded";
    Limit { what, most: file_bytes.saturating_mul(256).saturating_add(1 << 30) }
}

impl Limit {
    /// Fails if the file `path` has too many.
    pub(crate) fn check(self, path: &str, found: u64) -> Result<()> {
        if found <= self.most {
            return Ok(());
        }
        Err(FormatError::OverLimit { path: path.into(), what: self.what, limit: self.most }.into())
    }
}
