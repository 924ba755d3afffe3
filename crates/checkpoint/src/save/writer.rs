//! One rank's files in an attempt's folder.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result};
use weightplane_delta::{Column, Merge, Picked, RowReader};
use weightplane_formats::json::check_digest;
use weightplane_plan::{Content, Source, Stream, Wanted};
use weightplane_storage::Location;
use weightplane_tensor::checksum;

use super::Attempt;
use crate::data::DataFile;
use crate::log::VERSIONS;
use crate::manifest::{Place, SegmentFile};
use crate::patches::NewLink;
use crate::version::MANIFEST;

/// A tensor that never changes keeps its file alive, and with it no more than this of old data.
const FILE_BYTES: u64 = 1 << 30;
/// The rows of a merge that are written as one segment. Their index takes 16 bytes each.
const SEGMENT_ROWS: usize = 4 << 20;

/// What a rank has written.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Written {
    pub(super) files: BTreeMap<String, DataFile>,
    pub(super) blocks: Vec<(String, Place)>,
    pub(super) links: Vec<NewLink>,
    /// By table. Its columns are known once there has been a batch.
    pub(super) tables: BTreeMap<String, (Option<Vec<Column>>, Vec<SegmentFile>)>,
}

pub(super) struct Writer<'a> {
    pub(super) root: &'a Location,
    pub(super) attempt: &'a Attempt,
    pub(super) rank: usize,
    pub(super) control: &'a Control,
    pub(super) count: usize,
    pub(super) written: Written,
}

impl Writer<'_> {
    /// Writes the tensors of `source` at these positions, each under its digest.
    pub(super) fn blocks(&mut self, source: &dyn Source, tensors: &[(usize, &str)]) -> Result<()> {
        let mut rest = tensors.iter().peekable();
        while rest.peek().is_some() {
            let (mut stream, mut offsets) = (Stream::default(), Vec::new());
            let fits = |size: u64, tensor: usize| {
                size == 0 || size + source.catalog().tensors[tensor].bytes <= FILE_BYTES
            };
            while let Some(&(tensor, digest)) = rest.next_if(|next| fits(stream.size(), next.0)) {
                offsets
                    .push((digest, stream.push(Content::Piece(Wanted::whole(source.catalog(), tensor)), 64)));
            }
            let file = self.file("tensors", source, stream)?;
            self.written.blocks.extend(
                offsets
                    .into_iter()
                    .map(|(digest, offset)| (digest.into(), Place { file: file.clone(), offset })),
            );
        }
        Ok(())
    }

    /// Writes sorted `rows` as a segment of the table `name`, noting how they fit `owner`: a rank and world.
    pub(super) fn segment(
        &mut self,
        name: &str,
        rows: &Picked<impl RowReader>,
        owner: (usize, usize),
    ) -> Result<()> {
        let stored = match rows.segment(owner.0, owner.1) {
            Some(segment) => {
                Some(SegmentFile { segment, files: vec![self.file("rows", rows, rows.stream())?] })
            }
            None => None,
        };
        let (columns, segments) = self.written.tables.entry(name.into()).or_default();
        crate::restore::check_columns(
            columns.get_or_insert_with(|| rows.columns().to_vec()),
            rows.columns(),
        )?;
        segments.extend(stored);
        Ok(())
    }

    /// Writes all that `merge` gives as segments of the table `name`.
    pub(super) fn merged(
        &mut self,
        name: &str,
        mut merge: Merge,
        removals: bool,
        owner: (usize, usize),
    ) -> Result<()> {
        while !merge.is_done() {
            self.segment(name, &merge.next_batch(SEGMENT_ROWS, removals, self.control)?, owner)?;
        }
        Ok(())
    }

    /// Writes `text` as the manifest's file.
    pub(super) fn manifest(&self, text: &[u8]) -> Result<()> {
        let location = self.root.join(&self.attempt.path()).join(MANIFEST);
        match location.put_new(text) {
            // Two ranks that share a disk can fail to see each other, where listings are cached.
            Err(error) if error.kind() == weightplane_base::ErrorKind::Exists => {
                let found = location.open()?.read_all(text.len() as u64)?;
                check_digest(&found, &checksum::digest(text), &location.to_string())
            }
            result => result,
        }
    }

    pub(super) fn file(&mut self, kind: &str, source: &dyn Source, stream: Stream) -> Result<String> {
        let name = format!("{}/rank{}-{}.{kind}", self.attempt.folder, self.rank, self.count);
        self.count += 1;
        let file =
            DataFile::write(source, stream, &self.root.join(VERSIONS).join(&name), self.rank, self.control)?;
        self.written.files.insert(name.clone(), file);
        Ok(name)
    }
}
