//! Index files and segment headers.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| log_segment::fuzz("index", bytes));
