//! Files to test with, and ways to look at the outcome.

use std::collections::BTreeMap;
use std::path::Path;

use weightplane_base::{Control, ErrorKind, Result};
use weightplane_formats::{OpenOptions, WriteOptions, open, write_model};
use weightplane_plan::{MemorySource, StoredSource};
use weightplane_storage::Location;
use weightplane_tensor::{Dtype, Tensor};

use crate::memory::folder;

/// A file from the repository's `tests/fixtures`.
pub(crate) fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)).unwrap()
}

/// The weights that every file in `tests/fixtures/torch` holds.
pub(crate) fn fixture_weights() -> BTreeMap<String, Vec<u8>> {
    BTreeMap::from([
        ("bias".into(), [1f32.to_le_bytes(), (-2f32).to_le_bytes()].concat()),
        ("columns".into(), vec![1, 5, 9, 2, 6, 10]),
        ("grid".into(), (0..12).collect()),
    ])
}

pub(crate) fn open_folder(files: &[(&str, &[u8])], key: Option<&str>) -> Result<StoredSource> {
    open(&folder(files).0, &OpenOptions { key: key.map(str::to_owned), ..OpenOptions::default() })
}

pub(crate) fn open_file(bytes: &[u8]) -> Result<StoredSource> {
    open(&folder(&[("file", bytes)]).0.join("file"), &OpenOptions::default())
}

pub(crate) fn names(source: &StoredSource) -> Vec<&str> {
    source.catalog.tensors.iter().map(|info| &*info.name).collect()
}

#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T>, kind: ErrorKind, says: &str) {
    let Err(error) = result else { panic!("no error, where one should say {says:?}") };
    assert!(error.kind() == kind && error.to_string().contains(says), "{error:?} is not {kind:?}: {says}");
}

/// A safetensors file with this header, whatever it says.
pub(crate) fn raw_safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// Bytes with no period that a misplaced tile could hide behind.
pub(crate) fn noise(len: usize, seed: u64) -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
    std::iter::successors(Some(seed), next).skip(1).take(len).map(|state| (state >> 56) as u8).collect()
}

pub(crate) fn byte_tensor(len: usize, seed: u64) -> Tensor {
    Tensor::new(Dtype::U8, &[len as u64], noise(len, seed)).unwrap()
}

pub(crate) fn source(tensors: &[(String, Tensor)]) -> MemorySource<'_> {
    MemorySource::new(tensors.iter().map(|(name, tensor)| (name.clone(), tensor)), BTreeMap::new()).unwrap()
}

/// What `write_model` makes of `tensors` in a file called `name`.
pub(crate) fn written(name: &str, tensors: &[(String, Tensor)]) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    write_model(&source(tensors), &Location::local(&path), &WriteOptions::default(), &Control::default())?;
    Ok(std::fs::read(path).unwrap())
}

/// A file called `name` with a small tensor for each of `tensors`.
pub(crate) fn file_of(name: &str, tensors: &[&str]) -> Vec<u8> {
    written(name, &tensors.iter().map(|&name| (name.into(), byte_tensor(4, 1))).collect::<Vec<_>>()).unwrap()
}

/// The pickles before the saved object in the legacy form: magic number, version and system.
pub(crate) const LEGACY_START: &[u8] =
    b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.\x80\x02M\xe9\x03.\x80\x02}.";

/// A legacy file in which the instructions `object` make what was saved, with the one storage that
/// [`tensor_pickle`] uses: the bytes 0 to 7.
pub(crate) fn legacy_file(object: &[u8]) -> Vec<u8> {
    let storage = [8u64.to_le_bytes(), [0, 1, 2, 3, 4, 5, 6, 7]].concat();
    [LEGACY_START, b"\x80\x02", object, b".\x80\x02]U\x010a.", &storage].concat()
}

/// The instructions for a tensor of one axis, with strings as Python 2 wrote them.
pub(crate) fn tensor_pickle(offset: u64, extent: u64, stride: u64) -> Vec<u8> {
    let storage = "(U\x07storagectorch\nByteStorage\nU\x010U\x03cpuK\x08NtQ";
    format!("ctorch._utils\n_rebuild_tensor\n({storage}I{offset}\n(I{extent}\nt(I{stride}\nttR").into()
}
