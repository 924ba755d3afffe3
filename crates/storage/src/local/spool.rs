use std::io::{Read, Write};
use std::sync::Arc;

use weightplane_base::{Control, Result};

use super::reader::LocalFile;
use crate::{Blob, StorageError};

/// Copies `stream` into a nameless file in the temporary folder, so that it can be read by range.
/// `name` stands for it in messages. It may not be longer than `limit`.
pub fn spool(name: &str, mut stream: impl Read, limit: u64, control: &Control) -> Result<Arc<dyn Blob>> {
    let folder = std::env::temp_dir();
    let mut file = tempfile::tempfile_in(&folder).map_err(StorageError::io("write in", &folder))?;
    let (mut buffer, mut len) = (vec![0; 256 << 10], 0);
    loop {
        control.check()?;
        let count = stream
            .read(&mut buffer)
            .map_err(|error| error.downcast().unwrap_or_else(StorageError::io("unpack", name.as_ref())))?;
        len += count as u64;
        if count == 0 {
            return Ok(Arc::new(LocalFile::new(file, name.as_ref())?));
        } else if len > limit {
            return Err(StorageError::TooLarge { path: format!("{name}, unpacked,"), len, limit }.into());
        }
        file.write_all(&buffer[..count]).map_err(StorageError::io("write in", &folder))?;
    }
}
