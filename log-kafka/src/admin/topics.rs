//! `CreateTopics`, `DeleteTopics` and `CreatePartitions`.

use std::ops::Range;

use log_replica::gateway::{MAX_PER_TOPIC, Mode, Shape, TopicId, Use, check_name};
use tokio::time::timeout_at;

use super::configs::entries;
use super::{catch_up, distinct, existing, mode, refusal};
use crate::call::{Call, deadline, uuid_of};
use crate::code::{Code, Failure, Outcome};
use crate::messages::*;
use crate::settings::Configs;

fn no_assignments() -> Failure {
    Code::INVALID_REPLICA_ASSIGNMENT
        .because("tidelog places replicas itself: give the numbers of partitions and replicas")
}

fn partition_count(count: i32) -> Outcome<u32> {
    count.try_into().ok().filter(|count| (1..=MAX_PER_TOPIC).contains(count)).ok_or_else(|| {
        Code::INVALID_PARTITIONS
            .because(format!("a topic has 1 to {MAX_PER_TOPIC} partitions, not {count}"))
    })
}

/// The change is made by now. A client that need not look for leaders starts sooner.
async fn await_leaders(call: &Call<'_>, new: Vec<(TopicId, Range<u32>)>, timeout_ms: i32) {
    let until = deadline(timeout_ms / 2);
    for (id, indexes) in new {
        let _ = timeout_at(until, call.session.await_leaders(id, indexes)).await;
    }
}

pub(crate) async fn create_topics(
    call: &Call<'_>,
    request: CreateTopicsRequest,
) -> CreateTopicsResponse {
    let (mode, is_current) = (mode(request.validate_only), catch_up(call).await);
    let (mut response, mut new) = (CreateTopicsResponse::default(), Vec::new());
    for (asked, is_once) in distinct(request.topics, |it| it.name.clone()) {
        let created = async {
            is_once.and(is_current.clone())?;
            let shape = shape_of(call, &asked)?;
            let made = call.session.create_topic(&asked.name, shape.clone(), mode).await;
            let id = made.map_err(|error| refusal(error, Code::POLICY_VIOLATION))?;
            let (partitions, replicas) =
                (shape.partitions.unwrap_or(1), shape.replicas.unwrap_or(1));
            new.push((id, 0..partitions));
            let configs = entries(call, &shape).into_iter().map(|it| CreatedConfig {
                name: it.name,
                value: it.value,
                source: it.source,
                ..Default::default()
            });
            Ok(CreatedTopic {
                id: uuid_of(id),
                partitions: partitions as i32,
                replicas: replicas as i16,
                configs: configs.collect(),
                ..Default::default()
            })
        };
        let created = created.await.unwrap_or_else(|Failure { code, message }| CreatedTopic {
            error: code,
            message,
            ..Default::default()
        });
        response.topics.push(CreatedTopic { name: asked.name, ..created });
    }
    await_leaders(call, new, request.timeout_ms).await;
    response
}

fn shape_of(call: &Call<'_>, asked: &NewTopic) -> Outcome<Shape> {
    let name = &asked.name;
    check_name(name).map_err(|error| Code::INVALID_TOPIC.because(error))?;
    call.allow(Use::Manage, name)?;
    if call.session.topic(name).is_some() {
        return Err(
            Code::TOPIC_ALREADY_EXISTS.because(format!("the topic {name:?} exists already"))
        );
    }
    let mut shape = call.session.topic_defaults();
    let mut configs = Configs::of(&shape);
    for NewConfig { name, value } in &asked.configs {
        configs.set(name, value.as_deref(), &call.session.limits())?;
    }
    if !asked.assignments.is_empty() {
        return Err(match (asked.partitions, asked.replicas) {
            (-1, -1) => no_assignments(),
            _ => Code::INVALID_REQUEST.because("give the numbers of partitions and replicas alone"),
        });
    }
    let (replicas, nodes) = (asked.replicas, call.session.node_count());
    let unfit = || {
        let message =
            format!("{replicas} replicas cannot be placed on the cluster's {nodes} nodes");
        Err(Code::INVALID_REPLICATION_FACTOR.because(message))
    };
    if replicas == 0 || replicas < -1 {
        return unfit();
    }
    if asked.partitions != -1 {
        shape.partitions = Some(partition_count(asked.partitions)?);
    }
    match u16::try_from(replicas) {
        Ok(replicas) if usize::from(replicas) > nodes => return unfit(),
        Ok(replicas) => shape.replicas = Some(replicas.into()),
        Err(_) => {}
    }
    Ok(configs.for_new(shape))
}

pub(crate) async fn delete_topics(
    call: &Call<'_>,
    request: DeleteTopicsRequest,
) -> DeleteTopicsResponse {
    let named = request.names.into_iter().map(|name| TopicToDelete { name: Some(name), id: 0 });
    let asked = named.chain(request.topics).collect();
    let (mut response, is_current) = (DeleteTopicsResponse::default(), catch_up(call).await);
    for (TopicToDelete { mut name, mut id }, is_once) in
        distinct(asked, |it| (it.name.clone(), it.id))
    {
        let deleted = async {
            is_once.and(is_current.clone())?;
            let topic = match (&name, id) {
                (Some(name), 0) => existing(call, Use::Manage, name)?,
                (None, 1..) => call.topic_by_id(Use::Manage, id)?,
                _ => {
                    return Err(
                        Code::INVALID_REQUEST.because("give either a topic's name or its id")
                    );
                }
            };
            (name, id) = (Some(topic.label.name.clone()), uuid_of(topic.id));
            call.session.delete_topic(&topic).await.map_err(|it| refusal(it, Code::INVALID_REQUEST))
        };
        let Failure { code, message } = deleted.await.err().unwrap_or_default();
        response.topics.push(DeletedTopic { name, id, error: code, message });
    }
    response
}

pub(crate) async fn create_partitions(
    call: &Call<'_>,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let (mode, is_current) = (mode(request.validate_only), catch_up(call).await);
    let (mut response, mut new) = (CreatePartitionsResponse::default(), Vec::new());
    for (asked, is_once) in distinct(request.topics, |it| it.name.clone()) {
        let grown = async {
            is_once.and(is_current.clone())?;
            let topic = existing(call, Use::Manage, &asked.name)?;
            let (old, count) = (topic.label.partitions, partition_count(asked.count)?);
            if count <= old {
                let message = format!("the topic has {old} partitions, and can only get more");
                return Err(Code::INVALID_PARTITIONS.because(message));
            }
            if asked.assignments.as_ref().is_some_and(|it| !it.is_empty()) {
                return Err(no_assignments());
            }
            let grow = |shape| Ok(Shape { partitions: Some(count), ..shape });
            let grown = call.session.alter_topic(&topic, mode, grow).await;
            grown.map_err(|error| refusal(error, Code::INVALID_PARTITIONS))?;
            new.extend((mode == Mode::Apply).then_some((topic.id, old..count)));
            Ok(())
        };
        let Failure { code, message } = grown.await.err().unwrap_or_default();
        response.topics.push(GrownTopic { name: asked.name, error: code, message });
    }
    await_leaders(call, new, request.timeout_ms).await;
    response
}
