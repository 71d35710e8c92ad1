//! `Metadata` and `DescribeCluster`: which nodes are up, and which leads each partition.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use log_replica::gateway::{Broker, Mode, Placement, Topic, Use, check_name, is_internal};
use log_replica::{ErrorKind, NodeId};
use tokio::time::{Instant, timeout_at};

use crate::call::{Call, broker_id, leader_epoch, uuid_of};
use crate::code::{Code, Outcome};
use crate::messages::*;

/// How long a request waits to learn that a topic is missing, and then for those that it makes.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(1);
const CREATE_PATIENCE: Duration = Duration::from_secs(3);

const BROKERS_ENDPOINT: i8 = 1;

fn cluster_id(call: &Call<'_>) -> String {
    URL_SAFE_NO_PAD.encode(call.session.cluster_id().to_be_bytes())
}

/// Every node takes what Kafka's controller does. They name the same one, as clients expect.
fn controller(brokers: &[Broker]) -> i32 {
    brokers.iter().find(|broker| broker.is_up).map_or(-1, |broker| broker_id(broker.id))
}

pub(crate) fn describe(
    call: &Call<'_>,
    request: &DescribeClusterRequest,
) -> DescribeClusterResponse {
    if request.endpoint_type != BROKERS_ENDPOINT {
        let message = Some("every node is a broker: use bootstrap.servers".into());
        return DescribeClusterResponse {
            error: Code::MISMATCHED_ENDPOINT_TYPE,
            message,
            ..Default::default()
        };
    }
    let brokers = call.session.brokers();
    let described = |Broker { id, host, port, zone, .. }| DescribedBroker {
        id: broker_id(id),
        host,
        port: port.into(),
        rack: zone,
        is_fenced: false,
    };
    DescribeClusterResponse {
        cluster_id: cluster_id(call),
        controller_id: controller(&brokers),
        brokers: brokers.into_iter().filter(|it| it.is_up).map(described).collect(),
        ..Default::default()
    }
}

pub(crate) async fn metadata(call: &Call<'_>, request: MetadataRequest) -> MetadataResponse {
    let found = match request.topics.filter(|it| call.version() > 0 || !it.is_empty()) {
        Some(asked) => find_all(call, asked, request.allow_auto_creation).await,
        None => {
            let topics = call.session.topics().into_iter();
            topics.filter(|it| !is_internal(&it.label.name)).map(Ok).collect()
        }
    };
    let mut placed = Vec::with_capacity(found.len());
    for found in found {
        placed.push(match found {
            Ok(topic) => Ok((call.session.placements(&topic).await, topic)),
            Err(missing) => Err(missing),
        });
    }
    let brokers = call.session.brokers();
    let describe = |(placements, topic): (Vec<Placement>, Arc<Topic>)| {
        let name = &topic.label.name;
        let partitions = (0..).zip(placements).map(|(index, it)| partition(index, it, &brokers));
        let described = MetadataTopic {
            name: Some(name.clone()),
            id: uuid_of(topic.id),
            is_internal: is_internal(name),
            partitions: partitions.collect(),
            ..Default::default()
        };
        match request.include_topic_operations {
            true => MetadataTopic { operations: operations(call, name), ..described },
            false => described,
        }
    };
    let listed = |Broker { id, host, port, zone, .. }| MetadataBroker {
        id: broker_id(id),
        host,
        port: port.into(),
        rack: zone,
    };
    MetadataResponse {
        topics: placed.into_iter().map(|it| it.map_or_else(|missing| missing, describe)).collect(),
        cluster_id: cluster_id(call),
        controller_id: controller(&brokers),
        brokers: brokers.iter().cloned().map(listed).collect(),
        ..Default::default()
    }
}

fn partition(index: i32, placement: Placement, brokers: &[Broker]) -> MetadataPartition {
    let is_up = |id: &NodeId| {
        brokers.binary_search_by_key(id, |it| it.id).is_ok_and(|at| brokers[at].is_up)
    };
    let Placement { leader, epoch, replicas, in_sync } = placement;
    let leader = leader.filter(is_up);
    MetadataPartition {
        error: if leader.is_some() { Code::NONE } else { Code::LEADER_NOT_AVAILABLE },
        index,
        leader: leader.map_or(-1, broker_id),
        leader_epoch: leader_epoch(epoch),
        offline: replicas.iter().copied().filter(|id| !is_up(id)).map(broker_id).collect(),
        replicas: replicas.into_iter().map(broker_id).collect(),
        in_sync: in_sync.into_iter().map(broker_id).collect(),
    }
}

/// What the client may do with a topic, as a set of Kafka's numbers for operations.
fn operations(call: &Call<'_>, name: &str) -> i32 {
    let numbers: [(Use, &[u8]); 4] = [
        (Use::Look, &[8, 10]),
        (Use::Read, &[3]),
        (Use::Write, &[4]),
        (Use::Manage, &[5, 6, 7, 11]),
    ];
    let allowed = numbers.into_iter().filter(|(wanted, _)| call.allow(*wanted, name).is_ok());
    allowed.flat_map(|(_, numbers)| numbers).map(|number| 1 << number).sum()
}

/// Each topic that was asked for, once, or the answer that says why it is not there.
async fn find_all(
    call: &Call<'_>,
    mut asked: Vec<MetadataRequestTopic>,
    may_create: bool,
) -> Vec<Result<Arc<Topic>, MetadataTopic>> {
    let mut seen = HashSet::new();
    asked.retain(|it| seen.insert(if it.id == 0 { (0, it.name.clone()) } else { (it.id, None) }));
    let find = |asked: &MetadataRequestTopic| match asked.name.as_deref().unwrap_or_default() {
        _ if asked.id != 0 => call.topic_by_id(Use::Look, asked.id),
        name if check_name(name).is_err() => Err(Code::INVALID_TOPIC.into()),
        name => call.topic(Use::Look, name),
    };
    let is_missing = |found: &Outcome<_>| {
        let missing = [Code::UNKNOWN_TOPIC_OR_PARTITION, Code::UNKNOWN_TOPIC_ID];
        found.as_ref().is_err_and(|failure| missing.contains(&failure.code))
    };
    // Another node may have made it a moment ago.
    let is_sure = !asked.iter().any(|it| is_missing(&find(it)))
        || matches!(
            timeout_at(Instant::now() + LOOKUP_PATIENCE, call.session.catch_up()).await,
            Ok(Ok(()))
        );
    let may_create = may_create && call.session.creates_topics_on_first_use();
    let (until, mut all) = (Instant::now() + CREATE_PATIENCE, Vec::with_capacity(asked.len()));
    for asked in asked {
        let found = match (find(&asked), &asked.name) {
            (found, _) if !is_missing(&found) => found,
            _ if !is_sure => Err(Code::LEADER_NOT_AVAILABLE.into()),
            (_, Some(name)) if may_create && asked.id == 0 && !is_internal(name) => {
                create(call, name, until).await
            }
            (missing, _) => missing,
        };
        all.push(found.map_err(|failure| MetadataTopic {
            error: failure.code,
            name: asked.name.or_else(|| (call.version() < 12).then(String::new)),
            id: asked.id,
            ..Default::default()
        }));
    }
    all
}

/// Makes a topic on its first use, and waits for its leaders so that the client need not ask again.
async fn create(call: &Call<'_>, name: &str, until: Instant) -> Outcome<Arc<Topic>> {
    call.allow(Use::Manage, name)?;
    let session = call.session;
    let making = async {
        match session.create_topic(name, session.topic_defaults(), Mode::Apply).await {
            Ok(_) => tracing::info!("made the topic {name:?}, which a Kafka client has asked for"),
            Err(error) if error.kind() == ErrorKind::Conflict => _ = session.catch_up().await,
            Err(error) => {
                tracing::warn!("cannot make the topic {name:?} for a Kafka client: {error}");
                if error.kind() == ErrorKind::InvalidInput {
                    return Err(Code::POLICY_VIOLATION);
                }
            }
        }
        if let Some(topic) = session.topic(name) {
            session.await_leaders(topic.id, 0..topic.label.partitions).await;
        }
        Ok(())
    };
    if Instant::now() < until {
        timeout_at(until, making).await.unwrap_or(Ok(()))?;
    }
    session.topic(name).ok_or(Code::LEADER_NOT_AVAILABLE.into())
}
