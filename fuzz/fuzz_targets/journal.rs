//! The journal's head, groups and records.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| log_segment::fuzz("journal", bytes));
