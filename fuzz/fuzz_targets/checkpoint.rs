//! Checkpoint files.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| log_segment::fuzz("checkpoint", bytes));
