//! The SSD tier. Its data files hold dead records too, so only the offsets in their metas count.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use weightplane_base::{Control, ErrorKind, Result};
use weightplane_delta::Rows;
use weightplane_storage::{Blob, EntryKind, Location, TEXT_LIMIT};
use weightplane_tensor::{Dtype, Tensor};

use super::ImportOptions;
use super::slices::RowShape;
use crate::RecsdkError;
use crate::layout::{COUNT_BYTES, FLOAT_BYTES, META_BYTES, SSD_PREFIX, Save, batch_rows, unpack_table_meta};

/// Records that start within one stretch of this size are read together.
const WINDOW_BYTES: u64 = 4 << 20;

/// By name, one rank's files of one table. They may be spread over several disks.
type Files = BTreeMap<String, Location>;

#[derive(Default)]
pub(super) struct SsdTier {
    pub(super) paths: Vec<String>,
    ranks: BTreeSet<u32>,
    tables: BTreeMap<String, BTreeMap<u32, Files>>,
}

impl SsdTier {
    pub(super) fn find(folder: &Location, options: &ImportOptions) -> Result<Self> {
        let mut tier = Self::default();
        if options.no_ssd {
            return Ok(tier);
        }
        for path in &options.ssd_paths {
            if !tier.add(&Location::parse(path, &options.control)?)? {
                let what = format!("a folder such as {SSD_PREFIX}0 in {}", path.display());
                return Err(RecsdkError::SsdIncomplete { what }.into());
            }
        }
        if options.ssd_paths.is_empty() && !tier.add(folder)? {
            // `.` has no name to take off, and the top of a bucket has no parent at all.
            let parent = if folder.file_name().is_empty() { folder.join("..") } else { folder.parent() };
            match tier.add(&parent) {
                Err(error) if error.kind() == ErrorKind::Usage => {}
                added => drop(added?),
            }
        }
        match tier.ranks.iter().zip(0..).find(|(rank, expected)| *rank != expected) {
            Some((_, rank)) => Err(RecsdkError::SsdIncomplete { what: format!("{SSD_PREFIX}{rank}") }.into()),
            None => Ok(tier),
        }
    }

    /// Notes the files under `path`. False if it has no rank's folder.
    fn add(&mut self, path: &Location) -> Result<bool> {
        let mut is_tier = false;
        for entry in path.list()? {
            let Some(rank) = entry.name.strip_prefix(SSD_PREFIX).and_then(|rank| rank.parse().ok()) else {
                continue;
            };
            is_tier = true;
            self.ranks.insert(rank);
            let of_rank = path.join(&entry.name);
            for table in of_rank.list()?.into_iter().filter(|entry| entry.kind == EntryKind::Folder) {
                let folder = of_rank.join(&table.name);
                let files = self.tables.entry(table.name).or_default().entry(rank).or_default();
                for file in folder.list()?.into_iter().filter(|file| !file.name.ends_with(".latest")) {
                    let location = folder.join(&file.name);
                    if let Some(first) = files.insert(file.name, location.clone()) {
                        let (first, second) = (first.to_string(), location.to_string());
                        return Err(RecsdkError::SsdTwice { first, second }.into());
                    }
                }
            }
        }
        self.paths.extend(is_tier.then(|| path.to_string()));
        Ok(is_tier)
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = &String> {
        self.tables.keys()
    }

    /// Checks that every rank has all files of `table` for `save`, and that their records lie inside them.
    pub(super) fn check(
        &self,
        table: &str,
        save: Save,
        shape: &RowShape,
        control: &Control,
    ) -> Result<SsdRows> {
        let mut found = SsdRows { shape: shape.clone(), batches: Vec::new() };
        let Some(by_rank) = self.tables.get(table) else { return Ok(found) };
        for rank in &self.ranks {
            let locate = |name: &str| {
                let lacking =
                    || RecsdkError::SsdIncomplete { what: format!("{SSD_PREFIX}{rank}/{table}/{name}") };
                by_rank.get(rank).and_then(|files| files.get(name)).cloned().ok_or_else(lacking)
            };
            let list = locate(&save.table_meta(table))?;
            let ids = unpack_table_meta(table, &list.open()?.read_all(TEXT_LIMIT)?).ok_or_else(|| {
                RecsdkError::damaged(&list, format!("it is not a list of the files of {table:?}"))
            })?;
            for id in ids {
                control.check()?;
                let [meta, data] = save.ssd_files(id);
                found.add(locate(&meta)?, locate(&data)?)?;
            }
        }
        Ok(found)
    }
}

/// Some entries of one file's meta.
struct Part {
    meta: Location,
    data: Location,
    entries: Range<u64>,
}

/// One table's rows in one save, on all ranks.
pub(super) struct SsdRows {
    shape: RowShape,
    /// Each with its number of rows.
    batches: Vec<(u64, Vec<Part>)>,
}

impl SsdRows {
    pub(super) fn rows(&self) -> u64 {
        self.batches.iter().map(|batch| batch.0).sum()
    }

    fn add(&mut self, meta: Location, data: Location) -> Result<()> {
        let (entries, records) = (meta.open()?, data.open()?);
        if !entries.size().is_multiple_of(META_BYTES as u64) {
            let problem = format!("its {} bytes are not whole entries of {META_BYTES}", entries.size());
            return Err(RecsdkError::damaged(meta, problem));
        }
        let (count, at_once) = (entries.size() / META_BYTES as u64, batch_rows(self.shape.floats()));
        for start in (0..count).step_by(at_once as usize) {
            let rows = at_once.min(count - start);
            let part = Part { meta: meta.clone(), data: data.clone(), entries: start..start + rows };
            read_entries(&*entries, &part.entries, &*records, &self.shape)?;
            match self.batches.last_mut().filter(|batch| batch.0 + rows <= at_once) {
                Some((total, parts)) => {
                    *total += rows;
                    parts.push(part);
                }
                None => self.batches.push((rows, vec![part])),
            }
        }
        Ok(())
    }

    pub(super) fn batches(self) -> impl Iterator<Item = Result<Rows>> + Send {
        self.batches.into_iter().map(move |(rows, parts)| read_batch(rows, &parts, &self.shape))
    }
}

fn record_bytes(shape: &RowShape) -> u64 {
    COUNT_BYTES as u64 + shape.floats() * FLOAT_BYTES
}

/// The offset and key of each of `entries`, in the order of `data`, inside which they all lie.
fn read_entries(
    meta: &dyn Blob,
    entries: &Range<u64>,
    data: &dyn Blob,
    shape: &RowShape,
) -> Result<Vec<(u64, i64)>> {
    let mut bytes = vec![0; (entries.end - entries.start) as usize * META_BYTES];
    meta.read_at(entries.start * META_BYTES as u64, &mut bytes)?;
    let split = |&[key @ .., a, b, c, d]: &[u8; META_BYTES]| {
        (u64::from(u32::from_le_bytes([a, b, c, d])), i64::from_le_bytes(key))
    };
    let mut entries: Vec<_> = bytes.as_chunks().0.iter().map(split).collect();
    entries.sort_unstable();
    match entries.last().map(|&(offset, key)| (offset + record_bytes(shape), key)) {
        Some((end, key)) if end > data.size() => {
            let problem =
                format!("it has {} bytes, and by {} key {key} ends at byte {end}", data.size(), meta.name());
            Err(RecsdkError::damaged(data.name(), problem))
        }
        _ => Ok(entries),
    }
}

fn read_batch(rows: u64, parts: &[Part], shape: &RowShape) -> Result<Rows> {
    let (record_bytes, row_bytes) = (record_bytes(shape) as usize, (shape.width * FLOAT_BYTES) as usize);
    let (mut keys, mut window) = (Vec::new(), Vec::new());
    let mut columns: Vec<_> =
        shape.columns.iter().map(|_| Vec::with_capacity(rows as usize * row_bytes)).collect();
    for part in parts {
        let data = part.data.open()?;
        let entries = read_entries(&*part.meta.open()?, &part.entries, &*data, shape)?;
        for near in entries.chunk_by(|a, b| a.0 / WINDOW_BYTES == b.0 / WINDOW_BYTES) {
            let start = near[0].0;
            window.resize((near[near.len() - 1].0 - start) as usize + record_bytes, 0);
            data.read_at(start, &mut window)?;
            for &(offset, key) in near {
                let (count, floats) =
                    window[(offset - start) as usize..][..record_bytes].split_at(COUNT_BYTES);
                if count != shape.floats().to_le_bytes() {
                    let problem = format!("key {key} at byte {offset} is not a record of {shape}");
                    return Err(RecsdkError::damaged(data.name(), problem));
                }
                keys.extend_from_slice(&key.to_le_bytes());
                columns
                    .iter_mut()
                    .zip(floats.chunks(row_bytes))
                    .for_each(|(column, row)| column.extend_from_slice(row));
            }
        }
    }
    let column = |(name, bytes): (&String, Vec<u8>)| {
        Ok((name.clone(), Tensor::new(Dtype::F32, &[rows, shape.width], bytes)?))
    };
    let columns = shape.columns.iter().zip(columns).map(column).collect::<Result<_>>()?;
    Ok(Rows { keys: Tensor::new(Dtype::I64, &[rows], keys)?, columns, slots: None })
}
