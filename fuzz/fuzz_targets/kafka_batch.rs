//! A record batch as a Kafka producer sends it.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| log_kafka::fuzz_record_batch(bytes));
