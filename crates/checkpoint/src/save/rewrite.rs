//! Writes a version again, as one that stands alone.

use std::collections::HashSet;

use weightplane_base::{Control, Result};
use weightplane_delta::Ownership;

use super::writer::{Writer, Written};
use super::{Attempt, tables};
use crate::manifest::Manifest;
use crate::version::Boxes;
use crate::{Body, CheckpointError, Kind, Version, VersionRecord, table};

/// Writes the files and manifest of `attempt`, and returns the record to commit in place of `version`'s.
pub(crate) fn rewrite(version: &Version, attempt: &Attempt, control: &Control) -> Result<VersionRecord> {
    attempt.mark(&version.root, 0)?;
    let mut writer =
        Writer { root: &version.root, attempt, rank: 0, control, count: 0, written: Written::default() };
    let mut items = version.items().to_vec();
    let (mut boxes, mut seen, mut digests) = (Boxes::new(version), HashSet::new(), Vec::new());
    for item in version.items() {
        let Body::Tensor { dtype, blocks, .. } = &item.body else { continue };
        for block in blocks.iter().filter(|block| seen.insert(&block.digest)) {
            let name = format!("{} (block {})", item.name(), digests.len());
            boxes.add(name.clone(), *dtype, std::slice::from_ref(block), &block.offsets, &block.shape)?;
            digests.push((name, block.digest.as_str()));
        }
    }
    let source = boxes.into_source()?;
    let tensors: Vec<_> =
        digests.iter().filter_map(|(name, digest)| Some((source.catalog.find(name)?, *digest))).collect();
    writer.blocks(&source, &tensors)?;

    for item in &mut items {
        let name = item.name();
        let Body::Table(chain) = &mut item.body else { continue };
        let merge = table::merge(&version.opener(), &chain.columns, &chain.layers, Ownership::ALL);
        merge
            .and_then(|merge| writer.merged(&name, merge, false, (0, 1)))
            .map_err(CheckpointError::in_table(&name))?;
        chain.layers = vec![tables::layer(&name, std::slice::from_ref(&writer.written), false)];
    }
    let Written { files, blocks, .. } = std::mem::take(&mut writer.written);
    let bytes = files.values().map(|file| file.stored_bytes()).sum();
    let blocks = blocks.into_iter().map(|(digest, place)| (digest, vec![place])).collect();
    let (text, manifest) = Manifest {
        world: version.world(),
        metadata: version.manifest.metadata.clone(),
        items,
        blocks,
        files,
        ..Manifest::default()
    }
    .into_file();
    writer.manifest(&text)?;
    Ok(VersionRecord {
        kind: Kind::Base,
        bytes,
        total_bytes: bytes,
        folder: attempt.folder.clone(),
        manifest,
        ..version.record.clone()
    })
}
