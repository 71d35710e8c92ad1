//! Gives any bytes to the parsers that a socket reaches. None may panic, or take much memory.

use std::sync::Arc;

use bytes::Bytes;
use log_core::{Compression, Limits};

use crate::login::{Exchange, Step};
use crate::settings::{Configs, ProduceRules};
use crate::{apis, produce, record_batch, users};

/// Takes the bytes as a request, as SASL tokens, as a setting and as a file of users.
pub fn fuzz_request(bytes: &[u8]) {
    if let Ok((_, _, memory)) = apis::decode(Bytes::copy_from_slice(bytes)) {
        assert!(memory <= 32 * bytes.len());
    }
    let text = String::from_utf8_lossy(bytes);
    let _ = users::parse(&text);
    if let Some((name, value)) = text.split_once('=') {
        let _ = Configs::default().set(name, Some(value), &Limits::default());
    }
    let mut exchange =
        Exchange::start("SCRAM-SHA-256", Arc::default(), [0; 16]).expect("it is served");
    for token in bytes.split(|&byte| byte == b'\n') {
        match exchange.step(token) {
            Step::Challenge(_) => {}
            Step::Accepted(..) => panic!("there are no users"),
            Step::Refused => break,
        }
    }
}

/// Takes the bytes as a producer's batch, also with its length and checksum put right.
pub fn fuzz_record_batch(bytes: &[u8]) {
    let (mut limits, mut sealed) = (Limits::default(), bytes.to_vec());
    (limits.batch_bytes, limits.entry_bytes) = (1 << 20, 1 << 20);
    record_batch::claimed_producer(bytes);
    if sealed.len() >= record_batch::HEADER_BYTES {
        record_batch::seal(&mut sealed, &[]);
    }
    for (bytes, compression) in [(bytes, None), (&sealed, None), (&sealed, Some(Compression::Lz4))]
    {
        let rules = ProduceRules { compression, ..ProduceRules::default() };
        if let Ok(batch) = produce::check(bytes, rules, &limits) {
            // It panics on a body that it cannot read.
            batch.to_plain();
        }
    }
}
