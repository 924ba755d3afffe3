//! Writes one table's folder.

use std::sync::mpsc;
use std::thread;

use weightplane_base::{Control, Result};
use weightplane_delta::{Picked, StoredRows};
use weightplane_plan::{Plan, Sink, Source, Stream, Target, Wanted, execute};
use weightplane_storage::{FileWriter, Stage};

use super::tables::Table;
use crate::layout::{ATTRIBUTE, DATA, FLOAT_BYTES, KEY, KEY_BYTES, pack_words};

/// Only keys and row numbers are held for a batch. This many keep every file's writes aligned.
const BATCH_ROWS: u64 = 1 << 20;

/// Writes `rows` in `folder`. `next` gives as many as it is asked for.
pub(super) fn write(
    stage: &dyn Stage,
    folder: &str,
    table: &Table,
    mut next: impl FnMut(usize) -> Result<Picked<StoredRows>> + Send,
    rows: u64,
    control: &Control,
) -> Result<()> {
    let columns = table.columns.iter().map(|(name, position)| {
        (&**name, Picked::<StoredRows>::FIRST_COLUMN + position, vec![table.width, FLOAT_BYTES])
    });
    let mut files = Vec::new();
    for (name, tensor, row_sizes) in [(KEY, 0, vec![KEY_BYTES])].into_iter().chain(columns) {
        let row_bytes: u64 = row_sizes.iter().product();
        stage
            .put(&format!("{folder}/{name}/{ATTRIBUTE}"), &pack_words([rows].into_iter().chain(row_sizes)))?;
        files.push((tensor, row_bytes, stage.create(&format!("{folder}/{name}/{DATA}"), rows * row_bytes)?));
    }
    let write_batch = |start: u64, picked: Picked<StoredRows>| {
        let streams = files.iter().map(|file| Stream::from_iter([Wanted::whole(picked.catalog(), file.0)]));
        let sinks: Vec<_> = files
            .iter()
            .map(|(_, row_bytes, file)| Stretch { file: &**file, start: start * row_bytes })
            .collect();
        let targets = sinks.iter().map(|sink| Target::Sink(sink)).collect();
        execute(&picked, &Plan::new(streams.collect()), targets, "exporting", control)
    };
    // Keys are merged on one thread, so the next batch's are while this one is written.
    thread::scope(|scope| {
        let (merged, batches) = mpsc::sync_channel(0);
        let mut starts = (0..rows).step_by(BATCH_ROWS as usize);
        scope.spawn(move || {
            starts.try_for_each(|at| merged.send((at, next(BATCH_ROWS.min(rows - at) as usize))).ok())
        });
        batches.into_iter().try_for_each(|(start, picked)| write_batch(start, picked?))
    })?;
    files.iter().try_for_each(|(.., file)| file.finish())
}

/// The part of a file from `start` on. The file stays open for the next part.
struct Stretch<'a> {
    file: &'a dyn FileWriter,
    start: u64,
}

impl Sink for Stretch<'_> {
    fn appends_only(&self) -> bool {
        self.file.appends_only()
    }

    fn write(&self, offset: u64, tile: &mut [u8]) -> Result<()> {
        self.file.write_at(self.start + offset, tile)
    }
}
