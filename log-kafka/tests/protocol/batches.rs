//! Builds record batches, and the requests that produce and fetch them.

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::*;
use kafka_protocol::records::*;

use crate::harness::{Connection, name};

pub const CODECS: [Compression; 5] = [
    Compression::None,
    Compression::Gzip,
    Compression::Snappy,
    Compression::Lz4,
    Compression::Zstd,
];

pub fn record(key: Option<&str>, value: Option<&str>, timestamp: i64) -> Record {
    Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id: -1,
        producer_epoch: -1,
        timestamp_type: TimestampType::Creation,
        offset: 0,
        sequence: -1,
        timestamp,
        key: key.map(|it| Bytes::from(it.to_owned())),
        value: value.map(|it| Bytes::from(it.to_owned())),
        headers: Default::default(),
    }
}

pub fn encode(records: &[Record], compression: Compression) -> Bytes {
    let number = |(index, record): (i32, &Record)| Record {
        offset: index.into(),
        sequence: records[0].sequence.wrapping_add(index),
        ..record.clone()
    };
    let (records, mut bytes) = (Vec::from_iter((0..).zip(records).map(number)), BytesMut::new());
    let options = RecordEncodeOptions { version: 2, compression };
    RecordBatchEncoder::encode(&mut bytes, &records, &options).unwrap();
    bytes.freeze()
}

/// A batch of these values.
pub fn batch(values: &[&str]) -> Bytes {
    encode(
        &Vec::from_iter(values.iter().map(|it| record(Some("key"), Some(it), 1))),
        Compression::None,
    )
}

/// `batch` with some bytes of its header replaced, and a checksum to match.
pub fn patched(batch: &[u8], at: usize, bytes: &[u8]) -> Bytes {
    let mut batch = batch.to_vec();
    batch[at..at + bytes.len()].copy_from_slice(bytes);
    let checksum = crc32c::crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    batch.into()
}

/// A batch of an idempotent producer.
pub fn numbered(values: &[&str], id: i64, epoch: i16, sequence: i32) -> Bytes {
    let producer = [&id.to_be_bytes()[..], &epoch.to_be_bytes(), &sequence.to_be_bytes()].concat();
    patched(&batch(values), 43, &producer)
}

/// For partition 0, as the rest here.
pub fn produce(topic: &str, batch: Bytes) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_records(Some(batch));
    let topic =
        TopicProduceData::default().with_name(name(topic)).with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(vec![topic])
}

pub fn produced(mut response: ProduceResponse) -> PartitionProduceResponse {
    response.responses.remove(0).partition_responses.remove(0)
}

pub fn fetch(topic: &str, offset: i64, max_bytes: i32) -> FetchRequest {
    let partition =
        FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(max_bytes);
    let topic = FetchTopic::default().with_topic(name(topic)).with_partitions(vec![partition]);
    FetchRequest::default().with_topics(vec![topic])
}

pub fn fetched(mut response: FetchResponse) -> PartitionData {
    response.responses.remove(0).partitions.remove(0)
}

pub fn batches_in(partition: &PartitionData) -> Vec<RecordSet> {
    RecordBatchDecoder::decode_all(&mut partition.records.clone().expect("records are not null"))
        .unwrap()
}

pub fn records_in(partition: &PartitionData) -> Vec<Record> {
    batches_in(partition).into_iter().flat_map(|batch| batch.records).collect()
}

pub fn list_offsets(topic: &str, timestamp: i64) -> ListOffsetsRequest {
    let partitions = vec![ListOffsetsPartition::default().with_timestamp(timestamp)];
    let topic = ListOffsetsTopic::default().with_name(name(topic)).with_partitions(partitions);
    ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic])
}

impl Connection {
    /// The error code and the base offset.
    pub fn produce(&mut self, topic: &str, batch: Bytes) -> (i16, i64) {
        let answer = produced(self.call(12, &produce(topic, batch)));
        (answer.error_code, answer.base_offset)
    }

    pub fn fetch(&mut self, topic: &str, offset: i64) -> PartitionData {
        fetched(self.call(12, &fetch(topic, offset, 1 << 20)))
    }

    /// Every value, as a consumer reads them.
    pub fn values(&mut self, topic: &str) -> Vec<String> {
        let (mut next, end) = (self.offset(topic, -2).offset, self.offset(topic, -1).offset);
        let mut values = Vec::new();
        while next < end {
            for record in records_in(&self.fetch(topic, next)) {
                if record.offset >= next {
                    values.push(String::from_utf8(record.value.unwrap().to_vec()).unwrap());
                    next = record.offset + 1;
                }
            }
        }
        values
    }

    pub fn offset(&mut self, topic: &str, timestamp: i64) -> ListOffsetsPartitionResponse {
        self.call(10, &list_offsets(topic, timestamp)).topics.remove(0).partitions.remove(0)
    }
}
