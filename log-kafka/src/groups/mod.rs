//! Consumer groups. One node coordinates them all, and these requests are translated for it.

mod admin;
mod classic;
mod consumer;
mod offsets;

use std::time::Duration;

use log_replica::gateway::groups::{self, ClientInfo, GroupError, Reply, Request, Sender};

pub(crate) use self::admin::{delete, describe_classic, describe_consumer, list};
pub(crate) use self::classic::{heartbeat, join, leave, sync};
pub(crate) use self::consumer::consumer_heartbeat;
pub(crate) use self::offsets::{commit_offsets, delete_offsets, fetch_offsets};
use crate::call::{Call, broker_id};
use crate::code::{Code, Failure, Outcome};
use crate::messages::{Coordinator, FindCoordinatorRequest, FindCoordinatorResponse};

/// What a coordinator can be asked for.
const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;

impl From<groups::Code> for Code {
    fn from(code: groups::Code) -> Self {
        use groups::Code::*;
        Self(match code {
            UnknownTopicOrPartition => 3,
            OffsetMetadataTooLarge => 12,
            CoordinatorNotAvailable => 15,
            NotCoordinator => 16,
            IllegalGeneration => 22,
            InconsistentGroupProtocol => 23,
            InvalidGroupId => 24,
            UnknownMemberId => 25,
            InvalidSessionTimeout => 26,
            RebalanceInProgress => 27,
            TopicAuthorizationFailed => 29,
            GroupAuthorizationFailed => 30,
            UnsupportedVersion => 35,
            InvalidRequest => 42,
            NonEmptyGroup => 68,
            GroupIdNotFound => 69,
            LimitReached => return Self::GROUP_MAX_SIZE_REACHED,
            FencedInstanceId => 82,
            GroupSubscribedToTopic => 86,
            FencedMemberEpoch => 110,
            UnreleasedInstanceId => 111,
            UnsupportedAssignor => 112,
            StaleMemberEpoch => 113,
            InvalidRegularExpression => 128,
        })
    }
}

impl From<GroupError> for Failure {
    fn from(error: GroupError) -> Self {
        Code::from(error.code).because(error.message)
    }
}

/// Most answers have no room for a message, so the cause of one that a person must mend is logged.
async fn ask(call: &Call<'_>, group: &str, request: Request) -> Outcome<Reply> {
    use groups::Code::{
        GroupAuthorizationFailed, InconsistentGroupProtocol, InvalidRequest, LimitReached,
    };

    let reply = call.session.ask_group(group, request).await;
    if let Err(GroupError { code, message }) = &reply
        && matches!(
            code,
            GroupAuthorizationFailed | InconsistentGroupProtocol | InvalidRequest | LimitReached
        )
    {
        tracing::info!(
            "the group {group:?} refuses a Kafka client's {:?}: {message}",
            call.header.api
        );
    }
    Ok(reply?)
}

/// For a request with an outcome for each of its members or partitions.
async fn ask_each(call: &Call<'_>, group: &str, request: Request) -> Outcome<Vec<Code>> {
    let Reply::Each(outcomes) = ask(call, group, request).await? else { return Err(unexpected()) };
    Ok(outcomes.into_iter().map(|it| it.map_or_else(Code::from, |()| Code::NONE)).collect())
}

fn unexpected() -> Failure {
    Code::UNKNOWN_SERVER_ERROR.because("the group coordinator has answered another request")
}

fn sender(member: &str, instance: Option<String>, epoch: i32) -> Sender {
    Sender { member: member.into(), instance, epoch }
}

fn client(call: &Call<'_>) -> ClientInfo {
    ClientInfo {
        id: call.header.client_id.clone(),
        host: format!("/{}", call.session.client_address()),
    }
}

fn nonce(call: &Call<'_>) -> u128 {
    u128::from(call.session.random()) << 64 | u128::from(call.session.random())
}

/// `None` for a negative number.
fn millis(millis: i32) -> Option<Duration> {
    millis.try_into().ok().map(Duration::from_millis)
}

pub(crate) async fn find_coordinator(
    call: &Call<'_>,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let found = match request.key_type {
        GROUP => call.session.group_coordinator().await.map_err(Failure::from),
        // Clients give up on this code at once, and show its message. On most others they retry.
        TRANSACTION => Err(Code::CLUSTER_AUTHORIZATION_FAILED
            .because("tidelog does not support transactions: unset transactional.id")),
        _ => Err(Code::INVALID_REQUEST
            .because("tidelog coordinates consumer groups only, and no share groups")),
    };
    let found = match found {
        Ok(it) => Coordinator {
            node_id: broker_id(it.id),
            host: it.host,
            port: it.port.into(),
            ..Default::default()
        },
        Err(Failure { code, message }) => {
            Coordinator { error: code, message, ..Default::default() }
        }
    };
    let coordinators =
        request.keys.into_iter().map(|key| Coordinator { key, ..found.clone() }).collect();
    let Coordinator { node_id, host, port, error, message, .. } = found;
    FindCoordinatorResponse { throttle_ms: 0, error, message, node_id, host, port, coordinators }
}
