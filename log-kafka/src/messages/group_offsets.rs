//! Committing, fetching and deleting the offsets of consumer groups.

use crate::code::Code;
use crate::wire::message;

message! {
    OffsetCommitRequest {
        group: String,
        epoch: i32,
        member: String,
        instance: Option<String> [7..],
        retention_ms: i64 [..=4],
        topics: Vec<CommitTopic>,
    }
    CommitTopic { name: String, partitions: Vec<CommitPartition> }
    CommitPartition { index: i32, offset: i64, leader_epoch: i32 [6..] = -1, metadata: Option<String> }
    OffsetCommitResponse { throttle_ms: i32 [3..], topics: Vec<OffsetOutcomes> }
    OffsetOutcomes { name: String, partitions: Vec<OffsetOutcome> }
    OffsetOutcome { index: i32, error: Code }

    OffsetFetchRequest {
        group: String [..=7],
        topics: Option<Vec<PartitionsOfTopic>> [..=7],
        groups: Vec<OffsetFetchGroup> [8..],
        require_stable: bool [7..],
    }
    OffsetFetchGroup {
        group: String,
        member: Option<String> [9..],
        epoch: i32 [9..] = -1,
        topics: Option<Vec<PartitionsOfTopic>>,
    }
    PartitionsOfTopic { name: String, partitions: Vec<i32> }
    OffsetFetchResponse {
        throttle_ms: i32 [3..],
        topics: Vec<CommittedTopic> [..=7],
        error: Code [2..=7],
        groups: Vec<CommittedGroup> [8..],
    }
    CommittedGroup { group: String, topics: Vec<CommittedTopic>, error: Code }
    CommittedTopic { name: String, partitions: Vec<CommittedOffset> }
    CommittedOffset {
        index: i32,
        offset: i64 = -1,
        leader_epoch: i32 [5..] = -1,
        metadata: String,
        error: Code,
    }

    OffsetDeleteRequest { group: String, topics: Vec<PartitionsOfTopic> }
    OffsetDeleteResponse { error: Code, throttle_ms: i32, topics: Vec<OffsetOutcomes> }
}
