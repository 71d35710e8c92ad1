//! The manifest and the marks.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| log_segment::fuzz("manifest", bytes));
