//! One of every message and stored record, held against the bytes that version 1 made of it.
//!
//! postcard writes no names, so a field that is added, moved or retyped changes the format.
//! Reports go by name, and may only gain fields.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use log_core::{Epoch, Limits, LogId, Offset};
use log_segment::{Damage, Stats};
use serde::Serialize;
use serde::de::DeserializeOwned;

mod topics;

use crate::api::{Answer, Chunk, ClientRequest, Failure, NodeInfo, Response};
use crate::net::frame::decode;
use crate::net::handshake::{ClusterKey, Hello, Purpose, Rejection, Welcome};
use crate::protocol::{self, Ack, NodeId};

/// Lines of a name and bytes in hex.
#[derive(Default)]
pub(crate) struct Samples(String);

impl Samples {
    pub fn bytes(&mut self, name: &str, bytes: &[u8]) {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        self.0 += &format!("{name} {hex}\n");
    }

    /// Adds a value, which must read back whole.
    pub fn one<T: Serialize + DeserializeOwned>(&mut self, name: &str, value: T) -> Vec<u8> {
        let bytes = postcard::to_stdvec(&value).unwrap();
        let read: T = decode(&bytes).unwrap_or_else(|cause| panic!("{name}: {cause}"));
        assert_eq!(postcard::to_stdvec(&read).unwrap(), bytes, "{name}");
        self.bytes(name, &bytes);
        bytes
    }

    /// Adds values of an enum, which must leave out no variant.
    pub fn every<T: Serialize + DeserializeOwned>(&mut self, name: &str, values: Vec<T>) {
        let tags: BTreeSet<u8> = values.into_iter().map(|value| self.one(name, value)[0]).collect();
        let count = tags.len() as u8;
        let unknown = postcard::from_bytes::<T>(&[count]).err();
        let is_whole = tags.into_iter().eq(0..count);
        assert!(
            is_whole && unknown == Some(postcard::Error::SerdeDeCustom),
            "{name} lacks a sample"
        );
    }
}

const CLUSTER: ClusterKey = ClusterKey { cluster: 1 << 100, log: LogId(2) };

fn handshakes(samples: &mut Samples) {
    let address = || "host:1".to_owned();
    let (peer, raft) =
        (Purpose::Peer { address: address() }, Purpose::Coordinator { address: address() });
    samples.every("purpose", vec![Purpose::Client, peer.clone(), raft]);
    samples.one("hello", Hello { purpose: peer, cluster: Some(CLUSTER) });
    let refusal = Rejection { reason: "why".into(), passing: true };
    samples.every::<Welcome>("welcome", vec![Ok(Some(CLUSTER)), Err(refusal)]);
}

fn requests(samples: &mut Samples) {
    let (batch, name) = (Bytes::from("batch"), String::from("name"));
    let requests = vec![
        ClientRequest::Locate { leading: Some(Epoch(3)) },
        ClientRequest::Append { batch, ack: Ack::Committed, pipelined: true },
        ClientRequest::Read { from: Some(Offset(3)), max_bytes: 4, mark: Offset(5) },
        ClientRequest::ConfirmMark,
        ClientRequest::OffsetAt(-3),
        ClientRequest::LastSequence(3),
        ClientRequest::Stats,
        ClientRequest::Status,
        ClientRequest::Describe,
        ClientRequest::ReadForRepair { from: Offset(3), max_bytes: 4 },
        ClientRequest::ReadCheckpoint { offset: Offset(3), position: 4, max_bytes: 5 },
        ClientRequest::Cursor(name.clone()),
        ClientRequest::Cursors,
        ClientRequest::MoveCursor { name, expected: Some(Some(Offset(3))), to: Some(Offset(4)) },
        ClientRequest::Trim(Offset(3)),
        ClientRequest::Retain {
            max_bytes: Some(3),
            max_age: Some(Duration::new(4, 5)),
            drop_applied: false,
            pass_cursors: true,
        },
        ClientRequest::AddMember(NodeId(3), "host:1".into()),
        ClientRequest::MoveMember(NodeId(3), "host:1".into()),
        ClientRequest::RemoveMember(NodeId(3)),
        ClientRequest::TransferLeader(NodeId(3)),
    ];
    samples.every("request", requests);
    samples.every("ack", vec![Ack::Committed, Ack::Leader]);
}

fn stats() -> Stats {
    let segment = postcard::to_stdvec(&("file", 12u64, 13u64, 14u64, Some(15i64))).unwrap();
    let mut stats = Stats::default();
    [stats.first_offset, stats.high_watermark, stats.next_offset] = [3, 4, 5].map(Offset);
    [stats.bytes, stats.free_bytes, stats.syncs, stats.torn_bytes] = [6, 7, 8, 9];
    (stats.checkpoint, stats.bytes_per_second) = (Some(Offset(10)), 11.5);
    stats.segments = vec![decode(&segment).unwrap()];
    stats.damage = vec![Damage::new("file", Offset(16)..Offset(17), "cause")];
    stats.cleaning_error = Some("why".into());
    stats
}

fn answers(samples: &mut Samples) {
    let mut limits = Limits::default();
    [limits.entry_bytes, limits.batch_bytes, limits.key_bytes] = [4, 5, 6];
    let view = NodeInfo {
        cluster: Some(CLUSTER),
        epoch: Epoch(3),
        leads: false,
        has_leader: true,
        addresses: vec!["host:1".into()],
        limits,
        mark: Offset(7),
    };
    let (from, batches, mark) = (Offset(3), Bytes::from("batches"), Offset(4));
    let responses = vec![
        Response::Done,
        Response::NodeInfo(view),
        Response::Appended(from..mark),
        Response::Chunk(Chunk { log: CLUSTER.log, from, batches, mark, has_leader: true }),
        Response::Offset(from),
        Response::Number(Some(3)),
        Response::Stats(stats().into()),
        Response::Status(protocol::samples::status().into(), Some("why".into())),
        Response::Bytes("bytes".into()),
        Response::Cursors(vec![("name".into(), from)]),
    ];
    samples.every("response", responses);
    let gone = Failure::Gone { asked: from, first_offset: mark };
    let error = Failure::Error { kind: 3, message: "why".into() };
    samples.every("failure", vec![Failure::NotLeader, gone, error]);
    samples.every::<Answer>("answer", vec![Ok(Response::Done), Err(Failure::NotLeader)]);
}

#[test]
fn a_report_from_a_later_release_may_have_more_fields() {
    let status = protocol::samples::status();
    let mut later = serde_json::to_value(&status).unwrap();
    later["mood"] = "calm".into();
    later["counters"]["naps"] = 3.into();
    let tag = postcard::to_stdvec(&Response::Status(status.clone().into(), None)).unwrap()[0];
    let sent = postcard::to_stdvec(&(tag, later.to_string(), None::<String>)).unwrap();
    let Response::Status(read, None) = decode(&sent).unwrap() else { panic!("not a status") };
    assert_eq!((read.next_offset, read.counters), (status.next_offset, status.counters));
}

#[test]
fn damage_under_a_path_that_is_not_text_can_be_reported() {
    let path: std::ffi::OsString = std::os::unix::ffi::OsStringExt::from_vec(b"a\xff".into());
    let mut stats = stats();
    stats.damage[0].file = path.into();
    let sent = postcard::to_stdvec(&Response::Stats(stats.into())).unwrap();
    let Response::Stats(read) = decode(&sent).unwrap() else { panic!("not statistics") };
    assert_eq!(read.damage[0].file, Path::new("a\u{fffd}"));
}

#[test]
fn every_message_and_record_has_its_frozen_bytes() {
    let mut samples = Samples::default();
    handshakes(&mut samples);
    requests(&mut samples);
    answers(&mut samples);
    protocol::samples::add(&mut samples);
    crate::coordinator::raft::samples::add(&mut samples);

    compare(&samples, "v1");
}

/// A sample is written once, while its file is missing.
fn compare(samples: &Samples, version: &str) {
    let file =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/frozen/{version}/messages.txt"));
    if std::env::var_os("TIDELOG_REWRITE_FROZEN").is_some() && !file.exists() {
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(&file, &samples.0).unwrap();
    }
    let frozen = std::fs::read_to_string(file).unwrap();
    for (now, then) in samples.0.lines().zip(frozen.lines()) {
        assert_eq!(now, then);
    }
    assert_eq!(samples.0.lines().count(), frozen.lines().count());
}
