//! Packs, their indexes and their blocks.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| log_segment::fuzz("pack", bytes));
