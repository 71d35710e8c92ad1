//! `ConsumerGroupHeartbeat`, the one request of a member under `group.protocol=consumer`.

use std::collections::BTreeSet;

use log_replica::gateway::LogKey;
use log_replica::gateway::groups::{ConsumerHeartbeat, Reply, Request};

use super::{ask, client, millis, nonce, sender, unexpected};
use crate::call::{Call, topic_id, uuid_of};
use crate::code::{Code, Failure, Outcome};
use crate::messages::*;

/// Those that no topic of ours could have are left out.
fn keys_of(topics: Vec<OwnedPartitions>) -> BTreeSet<LogKey> {
    let keys = |OwnedPartitions { topic_id: uuid, partitions }| {
        partitions
            .into_iter()
            .filter_map(move |index| Some(topic_id(uuid)?.log(index.try_into().ok()?)))
    };
    topics.into_iter().flat_map(keys).collect()
}

fn assignment_of(keys: BTreeSet<LogKey>) -> HeartbeatAssignment {
    let topic = |keys: &[LogKey]| OwnedPartitions {
        topic_id: uuid_of(keys[0].topic),
        partitions: keys.iter().map(|key| key.index.cast_signed()).collect(),
    };
    HeartbeatAssignment {
        topics: Vec::from_iter(keys).chunk_by(|a, b| a.topic == b.topic).map(topic).collect(),
    }
}

pub(crate) async fn consumer_heartbeat(
    call: &Call<'_>,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    let refuse = |Failure { code, message }| ConsumerGroupHeartbeatResponse {
        error: code,
        message,
        ..Default::default()
    };
    answer(call, request).await.unwrap_or_else(refuse)
}

async fn answer(
    call: &Call<'_>,
    request: ConsumerGroupHeartbeatRequest,
) -> Outcome<ConsumerGroupHeartbeatResponse> {
    // From version 1 on, a member makes up its own id.
    if request.group.is_empty() || request.member.is_empty() && call.version() >= 1 {
        return Err(Code::INVALID_REQUEST.because("a heartbeat needs a group id and a member id"));
    }
    let heartbeat = ConsumerHeartbeat {
        sender: sender(&request.member, request.instance, request.epoch),
        client: client(call),
        nonce: if request.member.is_empty() { nonce(call) } else { 0 },
        rack: request.rack,
        rebalance_timeout: millis(request.rebalance_timeout_ms),
        topics: request.topics.map(BTreeSet::from_iter),
        pattern: request.pattern,
        matches: None,
        assignor: request.assignor,
        owned: request.owned.map(keys_of),
    };
    let reply = ask(call, &request.group, Request::ConsumerHeartbeat(heartbeat)).await?;
    let Reply::Consumer(reply) = reply else { return Err(unexpected()) };
    Ok(ConsumerGroupHeartbeatResponse {
        member: Some(reply.member.to_string()),
        epoch: reply.epoch,
        heartbeat_interval_ms: reply.heartbeat_interval.as_millis().try_into().unwrap_or(i32::MAX),
        assignment: Nullable(reply.assignment.map(assignment_of)),
        ..Default::default()
    })
}
