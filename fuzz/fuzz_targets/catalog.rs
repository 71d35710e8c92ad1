//! The catalog of a log in a bucket.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| log_bucket::fuzz_catalog(bytes));
