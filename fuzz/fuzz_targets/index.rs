//! Any index, beside a sound file.
#![no_main]

#[path = "../../crates/formats/tests/formats/memory.rs"]
mod memory;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let weights = include_bytes!("../../tests/fixtures/torch/zip.pt");
    memory::exercise(&[("model.safetensors.index.json", data), ("a", weights)]);
});
