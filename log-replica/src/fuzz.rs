//! Every parser that bytes from a socket can reach, for fuzzers.

use log_core::Batch;

use crate::api::topics::TopicRequest;
use crate::api::{Answer, ClientRequest};
use crate::coordinator::raft::transport::{Addressed, Outcome};
use crate::groups::Snapshot;
use crate::net::address::Url;
use crate::net::frame::{Frames, decode};
use crate::net::handshake::{Hello, Welcome, read_hello, read_welcome};
use crate::protocol::{ClusterRecord, Message};
use crate::topics::{self, Key, NameRecord, Nodes, Packet};

/// Reads `bytes` as a whole stream, and as the body of each kind of frame. It must not panic.
///
/// Unstable: for this project's fuzzers only.
pub fn fuzz_wire(bytes: &[u8]) {
    let timers = tokio::runtime::Builder::new_current_thread().enable_time().build();
    timers.expect("a runtime without I/O starts").block_on(async {
        let mut rest = bytes;
        let _ = (read_hello(&mut rest).await, read_welcome(&mut { bytes }).await);
        for stream in [bytes, rest] {
            let mut frames = Frames::new(stream, 1 << 20);
            while let Ok(Some(_)) = frames.next::<(u64, ClientRequest)>().await {}
        }
    });
    // A fuzzer rarely gets past a checksum, so bodies are also tried without one.
    if let Ok((_, ClientRequest::Append { batch, .. })) = decode::<(u64, ClientRequest)>(bytes) {
        let _ = Batch::from_wire(&batch);
    }
    if let Ok((_, Err(failure))) = decode::<(u64, Answer)>(bytes) {
        let _ = log_segment::Error::from(failure);
    }
    let _ = (decode::<Hello>(bytes), decode::<Welcome>(bytes), decode::<Message>(bytes));
    let _ = (decode::<(u64, Addressed)>(bytes), decode::<(u64, Outcome)>(bytes));
    let _ = ClusterRecord::from_bytes(bytes);
    let _ = (decode::<(u64, TopicRequest)>(bytes), decode::<Packet>(bytes));
    let _ = (topics::decode::<NameRecord>(bytes), topics::decode::<Nodes>(bytes));
    let (key, value) = bytes.split_at(bytes.first().map_or(0, |it| bytes.len().min((*it).into())));
    let _ = Snapshot::default().apply(key.get(1..).unwrap_or_default(), Some(value));
    let _ = decode::<crate::groups::Reply>(bytes);
    let text = String::from_utf8_lossy(bytes);
    let _ = (Key::parse(&text), Url::parse(&text), Url::parse(&format!("tidelog://a:1/{text}")));
}

#[cfg(test)]
mod tests {
    #[test]
    fn random_bytes_panic_no_parser() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            // Small bytes are valid tags and lengths, so they get further.
            let byte = |random: &mut fastrand::Rng| {
                if random.u8(..8) == 0 { random.u8(..) } else { random.u8(..6) }
            };
            let bytes: Vec<u8> = (0..random.usize(..60)).map(|_| byte(&mut random)).collect();
            super::fuzz_wire(&bytes);
        }
    }
}
