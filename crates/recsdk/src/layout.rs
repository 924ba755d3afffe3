//! The names and small records of RecSDK's files. All numbers are little-endian.

use weightplane_checkpoint::Kind;

/// The name of the saves that RecSDK's replay of deltas looks for.
pub(crate) const USUAL_NAME: &str = "model.ckpt";
pub(crate) const INDEX: &str = "model_index.json";
pub(crate) const DELTA_TIME: &str = "delta_export_time_ms.json";
pub(crate) const KEY: &str = "key";
pub(crate) const EMBEDDING: &str = "embedding";
pub(crate) const DATA: &str = "slice.data";
pub(crate) const ATTRIBUTE: &str = "slice.attribute";
/// The folders of a table that hold no rows, whatever their attribute files say.
pub(crate) const SIDE_FOLDERS: [&str; 5] =
    ["table_2_threshold", "history_record", "key_count_map", "ddr_key_freq_map", "exclude_ddr_key_freq_map"];
/// In a version, side data is the files `recsdk/TABLE/FOLDER/FILE`.
pub(crate) const SIDE_PREFIX: &str = "recsdk/";
/// With a rank after it, a folder of the SSD tier.
pub(crate) const SSD_PREFIX: &str = "ssd_sparse_model_rank_";

pub(crate) const KEY_BYTES: u64 = 8;
pub(crate) const FLOAT_BYTES: u64 = 4;
/// An SSD record starts with the number of its floats.
pub(crate) const COUNT_BYTES: usize = 8;
/// An entry of an SSD file's meta: a key, and the offset of its record as a u32.
pub(crate) const META_BYTES: usize = 12;
pub(crate) const MAX_TABLE_NAME: usize = 1024;
/// How much of a table is in memory at a time.
const BATCH_BYTES: u64 = 64 << 20;

/// The rows of a batch. Sorting takes some words for each, beside its floats.
pub(crate) fn batch_rows(floats: u64) -> u64 {
    (BATCH_BYTES / floats.saturating_mul(FLOAT_BYTES).saturating_add(64)).max(1)
}

/// The order of columns in an SSD record. That of each optimizer's slots is also that of their names.
pub(crate) fn record_order(column: &str) -> (bool, String) {
    (column != EMBEDDING, column.into())
}

/// One base or delta.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Save {
    pub(crate) step: u64,
    pub(crate) kind: Kind,
}

impl Save {
    /// The name and save of a folder, if it is one.
    pub(crate) fn parse(folder: &str) -> Option<(&str, Self)> {
        let (kind, rest) =
            folder.strip_prefix("delta-").map_or((Kind::Base, folder), |rest| (Kind::Delta, rest));
        let (name, step) = rest.strip_prefix("sparse-")?.rsplit_once('-')?;
        let save = Self { step: step.parse().ok()?, kind };
        (save.folder(name) == folder).then_some((name, save))
    }

    fn prefix(self) -> &'static str {
        if self.kind == Kind::Delta { "delta-" } else { "" }
    }

    pub(crate) fn folder(self, name: &str) -> String {
        format!("{}sparse-{name}-{}", self.prefix(), self.step)
    }

    /// The SSD file that lists the ids of the others.
    pub(crate) fn table_meta(self, table: &str) -> String {
        format!("{table}.meta.{}", self.step)
    }

    /// The meta and the data of the SSD file `id`.
    pub(crate) fn ssd_files(self, id: u64) -> [String; 2] {
        ["meta", "data"].map(|part| format!("{}{id}.{part}.{}", self.prefix(), self.step))
    }
}

pub(crate) fn pack_words(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// `None` unless `bytes` are whole words.
pub(crate) fn unpack_words(bytes: &[u8]) -> Option<Vec<u64>> {
    let (words, rest) = bytes.as_chunks();
    rest.is_empty().then(|| words.iter().copied().map(u64::from_le_bytes).collect())
}

/// The table meta for the file ids below `files`.
pub(crate) fn pack_table_meta(table: &str, files: u64) -> Vec<u8> {
    let ids = pack_words([files].into_iter().chain(0..files));
    [&(table.len() as u32).to_le_bytes(), table.as_bytes(), &ids].concat()
}

/// The file ids, if `bytes` are the table meta of `table`.
pub(crate) fn unpack_table_meta(table: &str, bytes: &[u8]) -> Option<Vec<u64>> {
    let rest = bytes.strip_prefix(&(table.len() as u32).to_le_bytes())?.strip_prefix(table.as_bytes())?;
    let words = unpack_words(rest)?;
    let (&count, ids) = words.split_first()?;
    (count == ids.len() as u64).then(|| ids.to_vec())
}
