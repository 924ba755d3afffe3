use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use weightplane_base::{Control, ErrorKind, Result};
use weightplane_storage::{Blob, Location};

/// Bytes in which any shift or swap of ranges shows.
pub(crate) fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (0..65_521u32).map(|i| (i.wrapping_mul(0x9e37_79b1) >> 24) as u8 ^ seed).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub(crate) fn read(file: &Location) -> Vec<u8> {
    file.open().unwrap().read_all(u64::MAX).unwrap()
}

pub(crate) fn read_range(blob: &dyn Blob, offset: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    blob.read_at(offset, &mut bytes).map(|()| bytes)
}

pub(crate) fn names(folder: &Location) -> Vec<String> {
    folder.list().unwrap().into_iter().map(|entry| entry.name).collect()
}

/// The contents of a local folder, which need not exist.
pub(crate) fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

/// Returns the message, which must contain `words`.
#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) -> String {
    let Err(error) = result else { panic!("expected an error with {words:?}") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error.to_string()
}

/// Stops `control` while `wait` is blocked, which must then end long before any timeout.
#[track_caller]
pub(crate) fn assert_stops<T: Debug>(control: &Control, wait: impl FnOnce() -> Result<T>) {
    let start = Instant::now();
    let result = thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(300));
            control.stop.store(true, Relaxed);
        });
        wait()
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Interrupted);
    assert!(start.elapsed() < Duration::from_secs(8), "took {:?}", start.elapsed());
}
