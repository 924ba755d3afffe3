//! JSON, as configs, indexes and manifests use it.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weightplane_base::Result;
use weightplane_storage::{Location, TEXT_LIMIT};
use weightplane_tensor::checksum;

use crate::FormatError;

/// Parses the file `path`, which should be a `what`.
pub fn parse<'a, T: Deserialize<'a>>(text: &'a [u8], path: &str, what: &'static str) -> Result<T> {
    serde_json::from_slice(text).map_err(|cause| FormatError::Json { path: path.into(), what, cause }.into())
}

/// Appends `value` on one line.
pub fn append(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    // Only a map whose keys are not text can fail, and no caller has one.
    let _ = serde_json::to_writer(out, value);
}

/// `value` indented, with a final newline.
pub fn pretty(value: &impl Serialize) -> Vec<u8> {
    let mut text = serde_json::to_vec_pretty(value).unwrap_or_default();
    text.push(b'\n');
    text
}

/// Fails unless `bytes`, from the file `path`, have the digest `expected`.
pub fn check_digest(bytes: &[u8], expected: &str, path: &str) -> Result<()> {
    match checksum::digest(bytes) {
        found if found == expected => Ok(()),
        found => Err(FormatError::Digest { path: path.into(), expected: expected.into(), found }.into()),
    }
}

/// A kind of one-line file that has a version, and a digest of its body as that stands in the file:
/// `{FORMAT: VERSION, "checksum": DIGEST, BODY: ...}`.
pub struct Seal {
    /// The key of the version.
    pub format: &'static str,
    /// The version that is written and read.
    pub version: u64,
    /// The key of the body.
    pub body: &'static str,
    /// What to call such a file.
    pub what: &'static str,
}

impl Seal {
    /// The file that holds `body`.
    pub fn close(&self, body: &impl Serialize) -> Vec<u8> {
        let mut text = Vec::new();
        append(&mut text, body);
        // Raw JSON in the body may have line breaks, which there are only spacing.
        text.iter_mut().for_each(|byte| *byte = if *byte == b'\n' { b' ' } else { *byte });
        let start = format!(
            r#"{{"{}":{},"checksum":"{}","{}":"#,
            self.format,
            self.version,
            checksum::digest(&text),
            self.body
        );
        [start.as_bytes(), &text, b"}\n"].concat()
    }

    /// The body of `text`, which is the file `path`.
    pub fn open<T: DeserializeOwned>(&self, text: &[u8], path: &str) -> Result<T> {
        let fields: BTreeMap<String, &RawValue> = parse(text, path, self.what)?;
        let field = |key: &'static str| {
            let missing = || FormatError::Json {
                path: path.into(),
                what: self.what,
                cause: serde::de::Error::missing_field(key),
            };
            fields.get(key).map(|value| value.get().as_bytes()).ok_or_else(missing)
        };
        let found = parse(field(self.format)?, path, self.what)?;
        if found != self.version {
            return Err(FormatError::Version { path: path.into(), found, supported: self.version }.into());
        }
        check_digest(field(self.body)?, parse(field("checksum")?, path, self.what)?, path)?;
        parse(field(self.body)?, path, self.what)
    }

    /// The body of the file at `location`.
    pub fn read<T: DeserializeOwned>(&self, location: &Location) -> Result<T> {
        self.open(&location.open()?.read_all(TEXT_LIMIT)?, &location.to_string())
    }
}
