//! Everything that arrives on a socket.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| log_replica::fuzz_wire(bytes));
