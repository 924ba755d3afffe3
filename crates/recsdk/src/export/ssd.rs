//! Writes one table's SSD tier.

use weightplane_base::{Control, Result};
use weightplane_checkpoint::TableReader;
use weightplane_delta::Modulo;
use weightplane_storage::Stage;

use super::tables::Table;
use crate::layout::{FLOAT_BYTES, META_BYTES, SSD_PREFIX, Save, batch_rows, pack_table_meta};

/// As many as RecSDK puts in one file.
const FILE_RECORDS: usize = 10_000;
/// What the unwritten files of all ranks hold together. It also keeps offsets within a u32.
const PENDING_BYTES: usize = 128 << 20;

/// One rank's files: the number written, and the next.
#[derive(Default)]
struct Files {
    folder: String,
    written: u64,
    meta: Vec<u8>,
    data: Vec<u8>,
}

impl Files {
    fn flush(&mut self, stage: &dyn Stage, save: Save) -> Result<()> {
        for (name, bytes) in save.ssd_files(self.written).iter().zip([&mut self.meta, &mut self.data]) {
            stage.put(&format!("{}/{name}", self.folder), bytes)?;
            bytes.clear();
        }
        self.written += 1;
        Ok(())
    }
}

/// Writes the rest of `reader`, each row for the rank that training asks for it.
pub(super) fn write(
    stage: &dyn Stage,
    save: Save,
    table: &Table,
    reader: &mut TableReader,
    world: usize,
    control: &Control,
) -> Result<()> {
    let files = |rank| Files { folder: format!("{SSD_PREFIX}{rank}/{}", table.name), ..Files::default() };
    let mut ranks: Vec<_> = (0..world).map(files).collect();
    let row_bytes = (table.width * FLOAT_BYTES) as usize;
    while let Some((rows, _)) = reader.next_batch(batch_rows(table.floats()) as usize, control)? {
        let stored = rows.columns.values().map(|tensor| tensor.bytes()).collect::<Result<Vec<_>>>()?;
        for (row, key) in rows.keys.bytes()?.as_chunks().0.iter().enumerate() {
            let own = &mut ranks[Modulo::Recsdk.owner(i64::from_le_bytes(*key), world)];
            own.meta.extend_from_slice(key);
            own.meta.extend_from_slice(&(own.data.len() as u32).to_le_bytes());
            own.data.extend_from_slice(&table.floats().to_le_bytes());
            for &(_, position) in &table.columns {
                own.data.extend_from_slice(&stored[position][row * row_bytes..][..row_bytes]);
            }
            if own.meta.len() == FILE_RECORDS * META_BYTES || own.data.len() >= PENDING_BYTES / world {
                own.flush(stage, save)?;
            }
        }
    }
    for own in &mut ranks {
        if !own.meta.is_empty() {
            own.flush(stage, save)?;
        }
        let list = format!("{}/{}", own.folder, save.table_meta(&table.name));
        stage.put(&list, &pack_table_meta(&table.name, own.written))?;
    }
    Ok(())
}
