//! What a client of Kafka's sends: requests, SASL tokens and settings.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| log_kafka::fuzz_request(bytes));
