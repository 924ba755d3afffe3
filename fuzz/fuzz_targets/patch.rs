//! Any patch, as it is and with its checksums made good, applied to the fixture's base.
#![no_main]

#[path = "../../crates/delta/tests/patch/exercise.rs"]
mod exercise;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/patch-v1");

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    exercise::exercise(FOLDER, data.to_vec());
    if let Some(parts) = exercise::Parts::of(data) {
        exercise::exercise(FOLDER, parts.sealed());
    }
});
