//! Listing, describing and deleting consumer groups.

use bytes::Bytes;

use crate::code::Code;
use crate::wire::{Uuid, message};

message! {
    ListGroupsRequest { states: Vec<String> [4..], types: Vec<String> [5..] }
    ListGroupsResponse { throttle_ms: i32 [1..], error: Code, groups: Vec<ListedGroup> }
    ListedGroup { group: String, protocol_type: String, state: String [4..], group_type: String [5..] }

    DescribeGroupsRequest { groups: Vec<String>, include_operations: bool [3..] }
    DescribeGroupsResponse { throttle_ms: i32 [1..], groups: Vec<ClassicGroup> }
    ClassicGroup {
        error: Code,
        message: Option<String> [6..],
        group: String,
        state: String,
        protocol_type: String,
        protocol: String,
        members: Vec<ClassicMember>,
        operations: i32 [3..] = i32::MIN,
    }
    ClassicMember {
        member: String,
        instance: Option<String> [4..],
        client_id: String,
        client_host: String,
        metadata: Bytes,
        assignment: Bytes,
    }
    /// A classic consumer's metadata and assignment, in their first version.
    EmbeddedSubscription { version: i16, topics: Vec<String>, user_data: Option<Bytes> }
    EmbeddedAssignment { version: i16, topics: Vec<super::PartitionsOfTopic>, user_data: Option<Bytes> }

    ConsumerGroupDescribeRequest { groups: Vec<String>, include_operations: bool }
    ConsumerGroupDescribeResponse { throttle_ms: i32, groups: Vec<ConsumerGroup> }
    ConsumerGroup {
        error: Code,
        message: Option<String>,
        group: String,
        state: String,
        epoch: i32,
        assignment_epoch: i32,
        assignor: String,
        members: Vec<ConsumerMember>,
        operations: i32 = i32::MIN,
    }
    ConsumerMember {
        member: String,
        instance: Option<String>,
        rack: Option<String>,
        epoch: i32,
        client_id: String,
        client_host: String,
        topics: Vec<String>,
        pattern: Option<String>,
        assignment: DescribedAssignment,
        target: DescribedAssignment,
        member_type: i8 [1..],
    }
    DescribedAssignment { topics: Vec<AssignedTopic> }
    AssignedTopic { id: Uuid, name: String, partitions: Vec<i32> }

    DeleteGroupsRequest { groups: Vec<String> }
    DeleteGroupsResponse { throttle_ms: i32, groups: Vec<DeletedGroup> }
    DeletedGroup { group: String, error: Code }
}
