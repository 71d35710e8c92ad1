//! What the members of consumer groups ask, under either protocol.

use bytes::Bytes;

use crate::code::Code;
use crate::wire::{Field, Malformed, Reader, Uuid, Writer, message};

message! {
    FindCoordinatorRequest { key: String [..=3], key_type: i8 [1..], keys: Vec<String> [4..] }
    FindCoordinatorResponse {
        throttle_ms: i32 [1..],
        error: Code [..=3],
        message: Option<String> [1..=3],
        node_id: i32 [..=3],
        host: String [..=3],
        port: i32 [..=3],
        coordinators: Vec<Coordinator> [4..],
    }
    Coordinator {
        key: String,
        node_id: i32 = -1,
        host: String,
        port: i32 = -1,
        error: Code,
        message: Option<String>,
    }

    JoinGroupRequest {
        group: String,
        session_timeout_ms: i32,
        rebalance_timeout_ms: i32 [1..] = -1,
        member: String,
        instance: Option<String> [5..],
        protocol_type: String,
        protocols: Vec<JoinProtocol>,
        reason: Option<String> [8..],
    }
    JoinProtocol { name: String, metadata: Bytes }
    JoinGroupResponse {
        throttle_ms: i32 [2..],
        error: Code,
        generation: i32 = -1,
        protocol_type: Option<String> [7..],
        protocol: Option<String>,
        leader: String,
        skip_assignment: bool [9..],
        member: String,
        members: Vec<JoinedMember>,
    }
    JoinedMember { member: String, instance: Option<String> [5..], metadata: Bytes }

    SyncGroupRequest {
        group: String,
        generation: i32,
        member: String,
        instance: Option<String> [3..],
        protocol_type: Option<String> [5..],
        protocol: Option<String> [5..],
        assignments: Vec<SyncAssignment>,
    }
    SyncAssignment { member: String, assignment: Bytes }
    SyncGroupResponse {
        throttle_ms: i32 [1..],
        error: Code,
        protocol_type: Option<String> [5..],
        protocol: Option<String> [5..],
        assignment: Bytes,
    }

    HeartbeatRequest { group: String, generation: i32, member: String, instance: Option<String> [3..] }
    HeartbeatResponse { throttle_ms: i32 [1..], error: Code }

    LeaveGroupRequest { group: String, member: String [..=2], members: Vec<LeavingMember> [3..] }
    LeavingMember { member: String, instance: Option<String>, reason: Option<String> [5..] }
    LeaveGroupResponse { throttle_ms: i32 [1..], error: Code, members: Vec<LeftMember> [3..] }
    LeftMember { member: String, instance: Option<String>, error: Code }

    ConsumerGroupHeartbeatRequest {
        group: String,
        member: String,
        epoch: i32,
        instance: Option<String>,
        rack: Option<String>,
        rebalance_timeout_ms: i32,
        topics: Option<Vec<String>>,
        pattern: Option<String> [1..],
        assignor: Option<String>,
        owned: Option<Vec<OwnedPartitions>>,
    }
    OwnedPartitions { topic_id: Uuid, partitions: Vec<i32> }
    ConsumerGroupHeartbeatResponse {
        throttle_ms: i32,
        error: Code,
        message: Option<String>,
        member: Option<String>,
        epoch: i32,
        heartbeat_interval_ms: i32,
        assignment: Nullable<HeartbeatAssignment>,
    }
    HeartbeatAssignment { topics: Vec<OwnedPartitions> }
}

/// A struct that may be null, as the byte before it says.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Nullable<T>(pub Option<T>);

impl<T: Field> Field for Nullable<T> {
    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        (reader.read::<i8>()? >= 0).then(|| reader.read()).transpose().map(Self)
    }

    fn write(&self, writer: &mut Writer) {
        writer.write(&if self.0.is_some() { 1i8 } else { -1 });
        self.0.iter().for_each(|value| writer.write(value));
    }
}
