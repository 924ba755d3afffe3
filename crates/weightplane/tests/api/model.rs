//! Random models with every kind of cut in them.

use std::collections::BTreeMap;
use std::path::Path;

use weightplane::{Dtype, Tensor};

#[derive(Clone, Debug)]
pub(crate) struct Sizes {
    pub(crate) layers: u64,
    pub(crate) kv_heads: u64,
    pub(crate) vocabulary: u64,
    pub(crate) width: u64,
    pub(crate) experts: u64,
    pub(crate) tied: bool,
    pub(crate) seed: u64,
}

const HEADS: u64 = 12;
/// Whole bytes in every dtype.
const HEAD_SIZE: u64 = 4;
const HIDDEN: u64 = 8;

/// Adds a fused projection and interleaved experts to Qwen's two expert layouts.
pub(crate) const FAMILIES: &str = "
everything:
  extends: qwen_moe
  cut:
    layers.*.qkv.weight: {axis: 1, by: [heads, kv_heads, kv_heads]}
    layers.*.interleaved: {experts: stacked, axis: 2, by: pairs}
";

/// Writes a model's folder, and returns its tensors.
pub(crate) fn write(folder: &Path, sizes: &Sizes) -> BTreeMap<String, Tensor> {
    let &Sizes { layers, kv_heads, vocabulary, width, experts, tied, seed } = sizes;
    // Each shape, and whether every cut of it falls on a byte even for 4 and 6 bits.
    let mut shapes = vec![("model.embed_tokens.weight".to_owned(), vec![vocabulary, HIDDEN], true)];
    shapes.extend((!tied).then(|| ("lm_head.weight".into(), vec![vocabulary, HIDDEN], true)));
    shapes.push(("model.norm.weight".into(), vec![HIDDEN], true));
    for layer in 0..layers {
        let mut add = |name: &str, shape: &[u64], aligned| {
            shapes.push((format!("model.layers.{layer}.{name}"), shape.to_vec(), aligned));
        };
        add("input_layernorm.weight", &[], false);
        add("self_attn.k_proj.weight", &[kv_heads * HEAD_SIZE, HIDDEN], true);
        add("self_attn.o_proj.weight", &[HIDDEN, HEADS * HEAD_SIZE], true);
        add("qkv.weight", &[3, (HEADS + 2 * kv_heads) * HEAD_SIZE], true);
        add("interleaved", &[experts, 3, 2 * width], false);
        add("mlp.experts.gate_up_proj", &[experts, 2 * width, HIDDEN], true);
        add("mlp.experts.down_proj", &[experts, HIDDEN, width], false);
        for expert in 0..experts {
            add(&format!("mlp.experts.{expert}.down_proj.weight"), &[HIDDEN, width], false);
        }
    }

    let mut state = seed | 1;
    let mut random = move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize
    };
    let mut tensors = BTreeMap::new();
    for (name, shape, aligned) in shapes {
        let dtypes: Vec<_> = Dtype::ALL.iter().filter(|dtype| aligned || dtype.bits() >= 8).collect();
        let dtype = *dtypes[random() % dtypes.len()];
        let bytes: Vec<u8> = (0..dtype.byte_len(&shape).unwrap()).map(|_| random() as u8).collect();
        tensors.insert(name, Tensor::new(dtype, &shape, bytes).unwrap());
    }
    weightplane::save(&tensors, folder, &Default::default()).unwrap();
    let config = serde_json::json!({
        "model_type": "everything", "num_attention_heads": HEADS, "num_key_value_heads": kv_heads,
        "head_dim": HEAD_SIZE, "num_experts": experts, "vocab_size": vocabulary, "tie_word_embeddings": tied,
    });
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    tensors
}

pub(crate) fn assert_same(found: &BTreeMap<String, Tensor>, expected: &BTreeMap<String, Tensor>) {
    assert!(found.keys().eq(expected.keys()));
    for ((name, found), expected) in found.iter().zip(expected.values()) {
        assert_eq!((found.dtype(), found.shape()), (expected.dtype(), expected.shape()), "{name}");
        assert!(found.bytes().unwrap() == expected.bytes().unwrap(), "{name} differs");
    }
}
