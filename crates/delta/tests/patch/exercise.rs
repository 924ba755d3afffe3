//! Applies any bytes as a patch, which may fail but never panics. The fuzz target shares this file.

use std::collections::BTreeMap;
use std::sync::Arc;

use weightplane_base::Control;
use weightplane_delta::patch::{self, Patch, Patched};
use weightplane_plan::{Source, Wanted, load};
use weightplane_storage::Location;
use weightplane_tensor::{Tensor, checksum};

const PREFIX_BYTES: usize = 28;

/// The tensors of a file of the fixture.
pub(crate) fn fixture(folder: &str, name: &str) -> (Arc<dyn Source>, BTreeMap<String, Tensor>) {
    let location = Location::local(format!("{folder}/{name}.safetensors"));
    let source = weightplane_formats::open(&location, &Default::default()).unwrap();
    let tensors = load(&source, Wanted::everything(&source.catalog), &Control::default()).unwrap();
    let tensors: BTreeMap<_, _> =
        source.catalog.tensors.iter().map(|info| info.name.clone()).zip(tensors).collect();
    (Arc::new(source), tensors)
}

pub(crate) fn contents(tensors: &BTreeMap<String, Tensor>) -> Vec<(String, Vec<u8>)> {
    tensors.iter().map(|(name, tensor)| (name.clone(), tensor.bytes().unwrap().to_vec())).collect()
}

/// A patch taken apart, so that a change to any part can be given good checksums and reach the decoder.
#[derive(Clone)]
pub(crate) struct Parts {
    pub(crate) outline: Vec<u8>,
    pub(crate) records: Vec<u8>,
    pub(crate) payloads: Vec<u8>,
}

type Records = Vec<(Option<[u8; 8]>, Option<([u8; 8], u32)>)>;

impl Parts {
    pub(crate) fn of(patch: &[u8]) -> Option<Self> {
        let len = u64::from_le_bytes(*patch.get(12..)?.first_chunk()?) as usize;
        let (header, payloads) = patch.get(PREFIX_BYTES..)?.split_at_checked(len)?;
        let (deflated, records): (&[u8], _) = postcard::take_from_bytes(header).ok()?;
        let outline = miniz_oxide::inflate::decompress_to_vec_with_limit(deflated, 1 << 20).ok()?;
        Some(Self { outline, records: records.into(), payloads: payloads.into() })
    }

    pub(crate) fn sealed(mut self) -> Vec<u8> {
        let mut rest = &mut self.payloads[..];
        let records: Records = postcard::from_bytes(&self.records).unwrap_or_default();
        for (_, len) in records.into_iter().filter_map(|record| record.1) {
            if let Some((body, sum)) =
                rest.split_off_mut(..len as usize).and_then(<[u8]>::split_last_chunk_mut)
            {
                *sum = (checksum::of_block(body) as u32).to_le_bytes();
            }
        }
        let deflated = miniz_oxide::deflate::compress_to_vec(&self.outline, 0);
        let header = [postcard::to_allocvec(&deflated).unwrap(), self.records].concat();
        let [len, sum] = [header.len() as u64, checksum::of_block(&header)].map(u64::to_le_bytes);
        [&b"WPPATCH\n\x01\0\0\0"[..], &len, &sum, &header, &self.payloads].concat()
    }
}

/// Applies `bytes` to the fixture's base, as a stage and in place. Returns the result, if there is one.
pub(crate) fn exercise(folder: &str, bytes: Vec<u8>) -> Option<BTreeMap<String, Tensor>> {
    let (patch, control) = (Arc::new(Patch::from_bytes(bytes).ok()?), Control::default());
    let (source, mut tensors) = fixture(folder, "old");
    let before = contents(&tensors);
    let staged = Patched::model(source, patch.clone(), &control)
        .and_then(|patched| load(&patched, Wanted::everything(patched.catalog()), &control));
    let applied = patch::apply(&mut tensors, &patch, None, false, &control);
    assert_eq!(applied.is_ok(), staged.is_ok());
    assert!(applied.is_ok() || contents(&tensors) == before, "a refused patch changed a tensor");
    applied.ok().map(|_| tensors)
}
