//! Any tar archive. Seed it with toy.nemo.
#![no_main]

#[path = "../../crates/formats/tests/formats/memory.rs"]
mod memory;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    memory::exercise(&[("toy.nemo", data)]);
});
