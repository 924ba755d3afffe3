use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weightplane_base::{Control, ErrorKind, Result};
use weightplane_formats::{WriteOptions, write_model};
use weightplane_plan::{Catalog, MemorySource, Read, Scratch, Source, StoredSource};
use weightplane_storage::{Backend, Blob, Entry, EntryKind, FileWriter, Location, Stage, StorageError};
use weightplane_tensor::{Dtype, Tensor};

use crate::support::*;

const TILE: usize = 4 << 20;

/// A place for one file, which keeps each write with its offset, in the order that they came.
#[derive(Clone, Default)]
struct Recorder {
    appends_only: bool,
    writes: Arc<Mutex<Vec<Write>>>,
}

type Write = (u64, Vec<u8>);

impl Backend for Recorder {
    fn show(&self, path: &Path) -> String {
        path.display().to_string()
    }

    fn kind(&self, _path: &Path) -> Result<Option<EntryKind>> {
        Ok(None)
    }

    fn list(&self, _path: &Path) -> Result<Vec<Entry>> {
        Ok(Vec::new())
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Blob>> {
        Err(StorageError::NotFound { path: self.show(path) }.into())
    }

    fn stage(&self, _path: &Path, _kind: EntryKind, _replace: bool) -> Result<Box<dyn Stage>> {
        Ok(Box::new(self.clone()))
    }
}

impl Stage for Recorder {
    fn create(&self, _name: &str, _len: u64) -> Result<Box<dyn FileWriter>> {
        Ok(Box::new(self.clone()))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl FileWriter for Recorder {
    fn appends_only(&self) -> bool {
        self.appends_only
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.writes.lock().unwrap().push((offset, bytes.into()));
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// Is late with the first tile, so that the CRCs in the later ones are not known in time.
struct SlowStart<'a>(MemorySource<'a>);

impl Source for SlowStart<'_> {
    fn catalog(&self) -> &Catalog {
        self.0.catalog()
    }

    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        if reads.iter().any(|read| (read.tensor, read.offset) == (0, 0)) {
            std::thread::sleep(Duration::from_millis(100));
        }
        self.0.fill(reads, scratch)
    }

    fn stored(&self) -> Vec<&StoredSource> {
        Vec::new()
    }
}

/// Writes `tensors`, checking that every byte is written once, and in order if it has to be.
fn record(tensors: &[(String, Tensor)], appends_only: bool) -> Vec<u8> {
    let recorder = Recorder { appends_only, ..Recorder::default() };
    let control = Control { threads: NonZeroUsize::new(4), ..Control::default() };
    let location = Location::new(Arc::new(recorder.clone()), "out.pt");
    write_model(&SlowStart(source(tensors)), &location, &WriteOptions::default(), &control).unwrap();
    let mut writes = std::mem::take(&mut *recorder.writes.lock().unwrap());
    if !appends_only {
        writes.sort_by_key(|(offset, _)| *offset);
    }
    writes.into_iter().fold(Vec::new(), |mut file, (offset, mut bytes)| {
        assert_eq!(offset, file.len() as u64);
        file.append(&mut bytes);
        file
    })
}

/// Checks each entry against both of its CRCs, and returns where the data of each ends.
fn check_zip(file: &[u8]) -> Vec<usize> {
    let archive = rawzip::ZipArchive::from_slice(file).unwrap();
    let check = |record: rawzip::ZipFileHeaderRecord<'_>| {
        let entry = archive.get_entry(record.wayfinder()).unwrap();
        let crc = crc32fast::hash(entry.data());
        assert_eq!((record.crc32(), entry.data_descriptor().unwrap().unwrap().crc32()), (crc, crc));
        let (start, end) = entry.compressed_data_range();
        assert_eq!(start % 64, 0);
        end as usize
    };
    archive.entries().map(|record| check(record.unwrap())).collect()
}

#[test]
fn the_bytes_and_crcs_do_not_depend_on_the_order_of_tiles() {
    let sizes = [TILE + 5000, 0, 7, TILE, 100];
    let tensors: Vec<_> =
        sizes.into_iter().zip(0..).map(|(len, i)| (format!("w{i}"), byte_tensor(len, i))).collect();
    let file = written("out.pt", &tensors).unwrap();
    assert_eq!(check_zip(&file).len(), 8);
    assert!(file == record(&tensors, false) && file == record(&tensors, true));
}

#[test]
fn a_crc_may_straddle_two_tiles() {
    let tensors = |len| [("w".to_owned(), byte_tensor(len, 0))];
    let data_start = check_zip(&record(&tensors(1000), true))[2] - 1000;
    // The CRC is the four bytes after the descriptor's own four.
    let file = record(&tensors(TILE - data_start - 6), false);
    assert_eq!(check_zip(&file)[2] + 6, TILE);
}

#[test]
fn what_torch_cannot_hold_is_refused() {
    for (dtype, shape) in [(Dtype::F6E2M3, [2, 4]), (Dtype::F4, [2, 3])] {
        let tensor = Tensor::new(dtype, &shape, noise(dtype.byte_len(&shape).unwrap() as usize, 0)).unwrap();
        assert_fails(written("a.pt", &[("w".into(), tensor)]), ErrorKind::Unsupported, "\"w\" is F");
    }
}
