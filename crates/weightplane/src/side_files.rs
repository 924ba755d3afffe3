use std::collections::BTreeMap;
use std::path::Path;

use weightplane_base::{Control, Result};
use weightplane_plan::Catalog;

use crate::open::locate;

/// Reads the config, tokenizer and other side files in `folder`, which need not hold weights.
pub fn side_files(folder: impl AsRef<Path>, control: &Control) -> Result<BTreeMap<String, Vec<u8>>> {
    let (folder, mut catalog) = (locate(folder.as_ref(), control)?, Catalog::default());
    weightplane_formats::side_files::add_all(&mut catalog, &folder, &folder.list()?)?;
    catalog.side_files.iter().map(|file| Ok((file.name.clone(), file.read()?))).collect()
}
