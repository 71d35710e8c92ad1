//! Producing, fetching, and finding offsets.

use crate::code::Code;
use crate::wire::{Records, Uuid, message};

message! {
    InitProducerIdRequest {
        transactional_id: Option<String>,
        transaction_timeout_ms: i32,
        producer_id: i64 [3..] = -1,
        producer_epoch: i16 [3..] = -1,
    }
    InitProducerIdResponse {
        throttle_ms: i32,
        error: Code,
        producer_id: i64 = -1,
        producer_epoch: i16 = -1,
    }

    ProduceRequest {
        transactional_id: Option<String> [3..],
        acks: i16,
        timeout_ms: i32,
        topics: Vec<ProduceTopic>,
    }
    ProduceTopic { name: String, partitions: Vec<ProducePartition> }
    ProducePartition { index: i32, records: Option<Records> }
    ProduceResponse { topics: Vec<ProducedTopic>, throttle_ms: i32 [1..] }
    ProducedTopic { name: String, partitions: Vec<ProducedPartition> }
    ProducedPartition {
        index: i32,
        error: Code,
        base_offset: i64 = -1,
        log_append_time: i64 [2..] = -1,
        log_start_offset: i64 [5..] = -1,
        record_errors: Vec<RecordError> [8..],
        message: Option<String> [8..],
    }
    RecordError { index: i32, message: Option<String> }

    FetchRequest {
        replica_id: i32 [..15] = -1,
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32,
        isolation_level: i8,
        session_id: i32 [7..],
        session_epoch: i32 [7..] = -1,
        topics: Vec<FetchTopic>,
        forgotten: Vec<ForgottenTopic> [7..],
        rack: String [11..],
    }
    FetchTopic { name: String [..13], id: Uuid [13..], partitions: Vec<FetchPartition> }
    FetchPartition {
        index: i32,
        current_leader_epoch: i32 [9..] = -1,
        offset: i64,
        last_fetched_epoch: i32 [12..] = -1,
        log_start_offset: i64 [5..],
        max_bytes: i32,
    }
    ForgottenTopic { name: String [..13], id: Uuid [13..], partitions: Vec<i32> }
    FetchResponse {
        throttle_ms: i32,
        error: Code [7..],
        session_id: i32 [7..],
        topics: Vec<FetchedTopic>,
    }
    FetchedTopic { name: String [..13], id: Uuid [13..], partitions: Vec<FetchedPartition> }
    FetchedPartition {
        index: i32,
        error: Code,
        high_watermark: i64 = -1,
        last_stable_offset: i64 = -1,
        log_start_offset: i64 [5..] = -1,
        aborted_transactions: Option<Vec<AbortedTransaction>>,
        preferred_read_replica: i32 [11..] = -1,
        records: Records,
    }
    AbortedTransaction { producer_id: i64, first_offset: i64 }

    ListOffsetsRequest {
        replica_id: i32,
        isolation_level: i8 [2..],
        topics: Vec<ListOffsetsTopic>,
        timeout_ms: i32 [10..],
    }
    ListOffsetsTopic { name: String, partitions: Vec<ListOffsetsPartition> }
    ListOffsetsPartition { index: i32, current_leader_epoch: i32 [4..] = -1, timestamp: i64 }
    ListOffsetsResponse { throttle_ms: i32 [2..], topics: Vec<ListedTopic> }
    ListedTopic { name: String, partitions: Vec<ListedOffset> }
    ListedOffset {
        index: i32,
        error: Code,
        timestamp: i64 = -1,
        offset: i64 = -1,
        leader_epoch: i32 [4..] = -1,
    }

    OffsetForLeaderEpochRequest { replica_id: i32 [3..], topics: Vec<EpochTopic> }
    EpochTopic { name: String, partitions: Vec<EpochPartition> }
    EpochPartition { index: i32, current_leader_epoch: i32, leader_epoch: i32 }
    OffsetForLeaderEpochResponse { throttle_ms: i32, topics: Vec<EpochEndTopic> }
    EpochEndTopic { name: String, partitions: Vec<EpochEnd> }
    EpochEnd { error: Code, index: i32, leader_epoch: i32 = -1, end_offset: i64 = -1 }

    DeleteRecordsRequest { topics: Vec<DeleteRecordsTopic>, timeout_ms: i32 }
    DeleteRecordsTopic { name: String, partitions: Vec<DeleteRecordsPartition> }
    DeleteRecordsPartition { index: i32, offset: i64 }
    DeleteRecordsResponse { throttle_ms: i32, topics: Vec<TrimmedTopic> }
    TrimmedTopic { name: String, partitions: Vec<TrimmedPartition> }
    TrimmedPartition { index: i32, low_watermark: i64 = -1, error: Code }
}
