//! `ListGroups`, `DescribeGroups`, `ConsumerGroupDescribe` and `DeleteGroups`.

use std::collections::HashSet;

use bytes::Bytes;
use futures_util::StreamExt;
use log_replica::gateway::groups::{
    self, Description, GroupError, GroupType, Listing, MemberDescription, Request, State,
    TopicPartitions, View,
};

use super::ask;
use crate::call::{Call, uuid_of};
use crate::code::{Code, Failure};
use crate::messages::*;
use crate::wire::{Field, Layout, Writer};

/// Whoever may see a group may also read, delete and describe it: Kafka's operations 3, 6 and 8.
const OPERATIONS: i32 = 1 << 3 | 1 << 6 | 1 << 8;

/// The member type of one under `group.protocol=consumer`.
const CONSUMER_MEMBER: i8 = 1;

/// So many deletions of one request share a sync.
const DELETIONS_AT_ONCE: usize = 256;

fn state_name(state: State) -> &'static str {
    match state {
        State::Empty => "Empty",
        State::PreparingRebalance => "PreparingRebalance",
        State::CompletingRebalance => "CompletingRebalance",
        State::Assigning => "Assigning",
        State::Reconciling => "Reconciling",
        State::Stable => "Stable",
    }
}

fn type_name(group_type: GroupType) -> &'static str {
    match group_type {
        GroupType::Native | GroupType::Classic => "classic",
        GroupType::Consumer => "consumer",
    }
}

fn operations(are_wanted: bool) -> i32 {
    if are_wanted { OPERATIONS } else { i32::MIN }
}

pub(crate) async fn list(call: &Call<'_>, request: ListGroupsRequest) -> ListGroupsResponse {
    let groups = match call.session.list_groups().await {
        Ok(groups) => groups,
        // A client retries on this one, and takes "not the coordinator" for a failure.
        Err(_) => {
            return ListGroupsResponse {
                error: groups::Code::CoordinatorNotAvailable.into(),
                ..Default::default()
            };
        }
    };
    let filter =
        |names: &[String]| HashSet::<_>::from_iter(names.iter().map(|it| it.trim().to_lowercase()));
    let (states, types) = (filter(&request.states), filter(&request.types));
    let passes = |filter: &HashSet<String>, name: &str| {
        filter.is_empty() || filter.contains(&name.to_lowercase())
    };
    let listed = |Listing { name, group_type, protocol_type, state }| ListedGroup {
        group: name.to_string(),
        protocol_type,
        state: state_name(state).into(),
        group_type: type_name(group_type).into(),
    };
    let groups = groups.into_iter().map(listed);
    let groups = groups.filter(|it| passes(&states, &it.state) && passes(&types, &it.group_type));
    ListGroupsResponse { groups: groups.collect(), ..Default::default() }
}

/// Each of the groups once. One of another type is not found, and the client then asks for that.
async fn describe(
    call: &Call<'_>,
    mut names: Vec<String>,
    wanted: &str,
) -> impl Iterator<Item = (String, Result<Description, GroupError>)> {
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    let describe = |view: &View, name: &str| match view.describe(name)? {
        group if type_name(group.listing.group_type) == wanted => Ok(group),
        _ => Err(groups::Code::GroupIdNotFound
            .because(format!("the group {name:?} is not a {wanted} group"))),
    };
    let found =
        call.session.view_groups(|view| Vec::from_iter(names.iter().map(|it| describe(&view, it))));
    let found = found.await.unwrap_or_else(|error| vec![Err(error); names.len()]);
    names.into_iter().zip(found)
}

fn indexes(partitions: Vec<u32>) -> Vec<i32> {
    partitions.into_iter().map(u32::cast_signed).collect()
}

fn embedded(message: &impl Field) -> Bytes {
    let mut writer = Writer::new(Layout::default());
    writer.write(message);
    writer.finish().concat().into()
}

/// One of our own members is given the bytes that a classic consumer would have in its place.
fn classic_member(member: MemberDescription, group_type: GroupType) -> ClassicMember {
    let MemberDescription { id, instance, client, mut metadata, mut assignment, .. } = member;
    if group_type == GroupType::Native {
        let topics = member.topics.into_iter().collect();
        metadata = embedded(&EmbeddedSubscription { topics, ..Default::default() });
        let topic = |it: TopicPartitions| PartitionsOfTopic {
            name: it.name,
            partitions: indexes(it.partitions),
        };
        let topics = member.assigned.into_iter().map(topic).collect();
        assignment = embedded(&EmbeddedAssignment { topics, ..Default::default() });
    }
    ClassicMember {
        member: id.to_string(),
        instance,
        client_id: client.id,
        client_host: client.host,
        metadata,
        assignment,
    }
}

pub(crate) async fn describe_classic(
    call: &Call<'_>,
    request: DescribeGroupsRequest,
) -> DescribeGroupsResponse {
    let operations = operations(request.include_operations);
    let described = |(group, found): (String, Result<Description, GroupError>)| match found {
        Ok(Description { listing, protocol, members, .. }) => ClassicGroup {
            group,
            state: state_name(listing.state).into(),
            protocol_type: listing.protocol_type,
            protocol,
            members: members.into_iter().map(|it| classic_member(it, listing.group_type)).collect(),
            operations,
            ..Default::default()
        },
        Err(error) => {
            let is_missing = error.code == groups::Code::GroupIdNotFound;
            let state = if is_missing { "Dead".into() } else { String::new() };
            let Failure { code, message } = error.into();
            match is_missing && call.version() < 6 {
                true => ClassicGroup { group, state, operations, ..Default::default() },
                false => ClassicGroup { error: code, message, group, state, ..Default::default() },
            }
        }
    };
    let groups = describe(call, request.groups, "classic").await.map(described).collect();
    DescribeGroupsResponse { throttle_ms: 0, groups }
}

fn consumer_member(member: MemberDescription) -> ConsumerMember {
    let topic = |TopicPartitions { id, name, partitions }| AssignedTopic {
        id: uuid_of(id),
        name,
        partitions: indexes(partitions),
    };
    let assignment =
        |topics: Vec<_>| DescribedAssignment { topics: topics.into_iter().map(topic).collect() };
    ConsumerMember {
        member: member.id.to_string(),
        instance: member.instance,
        rack: member.rack,
        epoch: member.epoch,
        client_id: member.client.id,
        client_host: member.client.host,
        topics: member.topics.into_iter().collect(),
        pattern: Some(member.pattern.unwrap_or_default()),
        assignment: assignment(member.assigned),
        target: assignment(member.target),
        member_type: CONSUMER_MEMBER,
    }
}

pub(crate) async fn describe_consumer(
    call: &Call<'_>,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let described = |(group, found): (String, Result<Description, GroupError>)| match found
        .map_err(Failure::from)
    {
        Ok(Description { listing, epoch, protocol, members }) => ConsumerGroup {
            group,
            state: state_name(listing.state).into(),
            epoch,
            assignment_epoch: epoch,
            assignor: protocol,
            members: members.into_iter().map(consumer_member).collect(),
            operations: operations(request.include_operations),
            ..Default::default()
        },
        Err(Failure { code, message }) => {
            ConsumerGroup { error: code, message, group, ..Default::default() }
        }
    };
    let groups = describe(call, request.groups, "consumer").await.map(described).collect();
    ConsumerGroupDescribeResponse { throttle_ms: 0, groups }
}

pub(crate) async fn delete(
    call: &Call<'_>,
    mut request: DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    let mut seen = HashSet::new();
    request.groups.retain(|name| seen.insert(name.clone()));
    let delete = |group: String| async move {
        let error =
            ask(call, &group, Request::Delete).await.map_or_else(|it| it.code, |_| Code::NONE);
        DeletedGroup { group, error }
    };
    let deletions = futures_util::stream::iter(request.groups).map(delete);
    DeleteGroupsResponse {
        throttle_ms: 0,
        groups: deletions.buffered(DELETIONS_AT_ONCE).collect().await,
    }
}
