//! Any header, with a length that fits it. Its first byte says how much data follows.
#![no_main]

#[path = "../../crates/formats/tests/formats/memory.rs"]
mod memory;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&data_len, header)) = data.split_first() else { return };
    let file = [&(header.len() as u64).to_le_bytes(), header, &vec![0; data_len.into()]].concat();
    memory::exercise(&[("model.safetensors", &file)]);
});
