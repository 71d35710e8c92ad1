//! `JoinGroup`, `SyncGroup`, `Heartbeat` and `LeaveGroup`.

use log_replica::gateway::groups::{self, Join, Reply, Request, SyncRequest};

use super::{ask, ask_each, client, millis, nonce, sender, unexpected};
use crate::call::Call;
use crate::code::Code;
use crate::messages::*;

pub(crate) async fn join(call: &Call<'_>, request: JoinGroupRequest) -> JoinGroupResponse {
    let session_timeout = millis(request.session_timeout_ms).unwrap_or_default();
    let join = Join {
        sender: sender(&request.member, request.instance, -1),
        client: client(call),
        nonce: nonce(call),
        session_timeout,
        rebalance_timeout: millis(request.rebalance_timeout_ms).unwrap_or(session_timeout),
        protocol_type: request.protocol_type,
        protocols: request.protocols.into_iter().map(|it| (it.name, it.metadata)).collect(),
        can_repeat_with_id: call.version() >= 4,
        can_skip_assignment: call.version() >= 9,
    };
    let protocol = (call.version() < 7).then(String::new);
    let refuse =
        |error, member| JoinGroupResponse { error, member, protocol, ..Default::default() };
    let joined = match ask(call, &request.group, Request::Join(join)).await {
        Ok(Reply::Joined(joined)) => joined,
        Ok(Reply::MemberIdRequired(id)) => return refuse(Code::MEMBER_ID_REQUIRED, id.to_string()),
        other => return refuse(other.err().unwrap_or_else(unexpected).code, request.member),
    };
    let members = joined.members.into_iter();
    let members = members.map(|(id, instance, metadata)| JoinedMember {
        member: id.to_string(),
        instance,
        metadata,
    });
    JoinGroupResponse {
        generation: joined.generation,
        protocol_type: Some(joined.protocol_type),
        protocol: Some(joined.protocol),
        leader: joined.leader.to_string(),
        skip_assignment: joined.skips_assignment,
        member: joined.member.to_string(),
        members: members.collect(),
        ..Default::default()
    }
}

pub(crate) async fn sync(call: &Call<'_>, request: SyncGroupRequest) -> SyncGroupResponse {
    if call.version() >= 5 && (request.protocol_type.is_none() || request.protocol.is_none()) {
        return SyncGroupResponse {
            error: groups::Code::InconsistentGroupProtocol.into(),
            ..Default::default()
        };
    }
    let sync = SyncRequest {
        sender: sender(&request.member, request.instance, request.generation),
        protocol_type: request.protocol_type,
        protocol: request.protocol,
        assignments: request.assignments.into_iter().map(|it| (it.member, it.assignment)).collect(),
    };
    let error = match ask(call, &request.group, Request::Sync(sync)).await {
        Ok(Reply::Synced(synced)) => {
            let (protocol_type, protocol) = (Some(synced.protocol_type), Some(synced.protocol));
            return SyncGroupResponse {
                protocol_type,
                protocol,
                assignment: synced.assignment,
                ..Default::default()
            };
        }
        // Kafka has no code of its own for assignments that are too large.
        Err(failure) if failure.code != Code::GROUP_MAX_SIZE_REACHED => failure.code,
        _ => Code::UNKNOWN_SERVER_ERROR,
    };
    SyncGroupResponse { error, ..Default::default() }
}

pub(crate) async fn heartbeat(call: &Call<'_>, request: HeartbeatRequest) -> HeartbeatResponse {
    let sender = sender(&request.member, request.instance, request.generation);
    let reply = ask(call, &request.group, Request::Heartbeat(sender)).await;
    HeartbeatResponse { throttle_ms: 0, error: reply.err().unwrap_or_default().code }
}

pub(crate) async fn leave(call: &Call<'_>, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let is_batched = call.version() >= 3;
    let leavers = match is_batched {
        true => request.members,
        false => vec![LeavingMember { member: request.member, ..Default::default() }],
    };
    let senders = leavers.iter().map(|it| sender(&it.member, it.instance.clone(), -1)).collect();
    let outcomes = match ask_each(call, &request.group, Request::Leave(senders)).await {
        Ok(outcomes) => outcomes,
        Err(failure) => return LeaveGroupResponse { error: failure.code, ..Default::default() },
    };
    let error = outcomes.first().copied().filter(|_| !is_batched).unwrap_or_default();
    let left =
        |(LeavingMember { member, instance, .. }, error)| LeftMember { member, instance, error };
    LeaveGroupResponse {
        throttle_ms: 0,
        error,
        members: leavers.into_iter().zip(outcomes).map(left).collect(),
    }
}
