use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use weightplane::{Dtype, ErrorKind, LayoutOptions, LoadOptions, Size, Split, SplitOptions, Tensor};

use crate::model::{self, FAMILIES, Sizes, assert_same};

fn sizes() -> impl Strategy<Value = Sizes> {
    // The large sizes make tensors of several tiles and checksum blocks.
    let (vocabulary, width) =
        (prop_oneof![3 => 1u64..40, 1 => 60_000u64..90_000], prop_oneof![5 => 1u64..9, 1 => 500u64..900]);
    (3u64..5, select(vec![1, 12]), vocabulary, width, 4u64..7, any::<bool>(), any::<u64>()).prop_map(
        |(layers, kv_heads, vocabulary, width, experts, tied, seed)| Sizes {
            layers,
            kv_heads,
            vocabulary,
            width,
            experts,
            tied,
            seed,
        },
    )
}

fn layouts() -> impl Strategy<Value = LayoutOptions> {
    let degrees = select(vec![(1, 1), (2, 1), (3, 1), (4, 1), (1, 3), (2, 2), (4, 2), (6, 3), (4, 4)]);
    let none = LayoutOptions::default;
    prop_oneof![
        1 => (1usize..4).prop_map(move |workers| LayoutOptions { workers: Some(workers), ..none() }),
        1 => prop::collection::vec((20u64..90).prop_map(|size| Size(size << 20)), 1..4)
            .prop_map(move |memory| LayoutOptions { memory: Some(memory), ..none() }),
        1 => Just(LayoutOptions { topology: Some("topology.yml".into()), ..none() }),
        6 => (degrees, 1usize..3).prop_map(move |((tp, ep), pp)| LayoutOptions { tp: Some(tp), pp: Some(pp), ep: Some(ep), ..none() }),
    ]
}

fn split(from: &Path, to: &Path, layout: &LayoutOptions) -> Split {
    weightplane::split(from, to, &SplitOptions { layout: layout.clone(), ..Default::default() }).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 48, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_layout_to_any_other_and_back_is_bit_identical(sizes in sizes(), first in layouts(), second in layouts()) {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        let tensors = model::write(&at("model"), &sizes);
        fs::write(at("families.yml"), FAMILIES).unwrap();
        fs::write(at("topology.yml"), "a: {layers: model.layers.2}\nb: {layers: model.layers.0-1}").unwrap();
        let [first, second] = [first, second].map(|layout| LayoutOptions {
            topology: layout.topology.as_ref().map(|name| folder.path().join(name)),
            families: Some(at("families.yml")),
            ..layout
        });

        let there = split(&at("model"), &at("first"), &first);
        let between = split(&at("first"), &at("second"), &second);
        let back = split(&at("second"), &at("back"), &first);
        for bundle in &there.bundles {
            let read = |set: &str, file: &str| fs::read(at(set).join(&bundle.folder).join("model").join(file)).unwrap();
            prop_assert!(read("first", "reduced.safetensors") == read("back", "reduced.safetensors"));
            prop_assert!(read("first", "bundle.json") == read("back", "bundle.json"));
        }
        prop_assert_eq!(there.set, back.set);

        let last = between.bundles.last().unwrap();
        let share = LoadOptions { layout: second, rank: Some(last.rank), ..Default::default() };
        let stored = weightplane::load(at("second").join(&last.folder), &Default::default()).unwrap();
        assert_same(&weightplane::load(at("model"), &share).unwrap(), &stored);

        weightplane::merge(&[at("back")], at("whole"), &Default::default()).unwrap();
        prop_assert!(fs::read(at("whole/model.safetensors")).unwrap() == fs::read(at("model/model.safetensors")).unwrap());
        assert_same(&weightplane::load(at("second"), &Default::default()).unwrap(), &tensors);
    }
}

#[test]
fn a_cut_inside_a_byte_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let weight = Tensor::new(Dtype::F4, &[2, 6], vec![0; 6]).unwrap();
    weightplane::save([("layers.0.mlp.down_proj.weight", &weight)], &folder, &Default::default()).unwrap();
    fs::write(folder.path().join("config.json"), r#"{"model_type": "llama"}"#).unwrap();
    let share = |tp| LoadOptions {
        layout: LayoutOptions { tp: Some(tp), ..Default::default() },
        rank: Some(0),
        ..Default::default()
    };
    assert_eq!(
        weightplane::load(&folder, &share(3)).unwrap()["layers.0.mlp.down_proj.weight"].shape(),
        [2, 2]
    );
    let error = weightplane::load(&folder, &share(2)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Layout);
    assert!(error.to_string().contains("inside a byte"), "{error}");
}
