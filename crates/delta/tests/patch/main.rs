//! The fixture, and a short seeded form of the fuzz target.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod exercise;

use std::collections::BTreeMap;
use std::sync::Arc;

use exercise::{Parts, contents, exercise, fixture};
use weightplane_base::Control;
use weightplane_delta::patch::{self, Patch, Patched};
use weightplane_plan::{MemorySource, Source, Wanted, load};
use weightplane_tensor::{Dtype, Tensor};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/patch-v1");
const PATCH: &[u8] = include_bytes!("../../../../tests/fixtures/patch-v1/step.patch");

#[test]
fn the_fixture_gives_its_result() {
    for patch in [PATCH.to_vec(), Parts::of(PATCH).unwrap().sealed()] {
        assert_eq!(contents(&exercise(FOLDER, patch).unwrap()), contents(&fixture(FOLDER, "new").1));
    }
}

#[test]
fn a_change_behind_good_checksums_is_refused_or_gives_the_same_values() {
    let (parts, mut refused) = (Parts::of(PATCH).unwrap(), 0);
    let values = |tensors| Vec::from_iter(contents(&tensors).into_iter().map(|(_, bytes)| bytes));
    let mut expected = values(fixture(FOLDER, "new").1);
    expected.sort();
    let fields: [fn(&mut Parts) -> &mut Vec<u8>; 3] =
        [|it| &mut it.outline, |it| &mut it.records, |it| &mut it.payloads];
    for field in fields {
        for (place, flip) in
            (0..field(&mut parts.clone()).len()).flat_map(|place| [(place, 1), (place, 0xf4)])
        {
            let mut changed = parts.clone();
            field(&mut changed)[place] ^= flip;
            match exercise(FOLDER, changed.sealed()).map(values) {
                Some(mut found) => assert_eq!((found.sort(), &found).1, &expected),
                None => refused += 1,
            }
        }
    }
    assert!(refused > PATCH.len());
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let model =
        |value| BTreeMap::from([("w".to_owned(), Tensor::new(Dtype::U8, &[3], vec![1, 2, value]).unwrap())]);
    let (models, control) = (Box::leak(Box::new([3, 4].map(model))), Control::default());
    let [old, new] = models.each_ref().map(|model| {
        MemorySource::in_order(model.iter().map(|(name, tensor)| (name.clone(), tensor))).unwrap()
    });
    let link = |pair: [&dyn Source; 2]| {
        let made = patch::make(pair, &[], None, u64::MAX, &control).unwrap();
        (Arc::new(Patch::open(Arc::new(made)).unwrap()), 0)
    };
    let (there, back) = (link([&old, &new]), link([&new, &old]));
    let later = [back, there.clone()].into_iter().cycle().take(20_000).collect();
    let patched = Patched::tensor(Arc::new(old), there, later);
    let loaded = load(&patched, Wanted::everything(&patched.catalog), &control).unwrap();
    assert_eq!(loaded[0].bytes().unwrap(), [1, 2, 4]);
}
