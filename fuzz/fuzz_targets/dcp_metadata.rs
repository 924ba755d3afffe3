//! Any metadata, beside a sound rank's file. Seed it with dcp/.metadata.
#![no_main]

#[path = "../../crates/formats/tests/formats/memory.rs"]
mod memory;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let rank = include_bytes!("../../tests/fixtures/torch/dcp/__0_0.distcp");
    memory::exercise(&[(".metadata", data), ("__0_0.distcp", rank)]);
});
