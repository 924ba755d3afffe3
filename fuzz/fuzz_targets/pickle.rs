//! Any pickle in the legacy form, where no CRC stands in the fuzzer's way. Seed it with legacy.pt.
#![no_main]

#[path = "../../crates/formats/tests/formats/memory.rs"]
mod memory;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    memory::exercise(&[("legacy.pt", data)]);
});
