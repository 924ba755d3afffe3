//! Any zip archive. Seed it with zip.pt.
#![no_main]

#[path = "../../crates/formats/tests/formats/memory.rs"]
mod memory;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    memory::exercise(&[("zip.pt", &[b"PK\x03\x04", data.get(4..).unwrap_or_default()].concat())]);
});
