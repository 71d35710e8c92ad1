//! Puts together what the nodes say of their partitions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use log_core::Offset;
use log_segment::Result;

use super::driver::Driver;
use super::requests::answer_peer;
use super::{admin, members};
use crate::api::Response;
use crate::api::topics::{
    Health, NodeStatus, PartitionStatus, PeerRequest, TopicStatus, TopicsStatus,
};
use crate::config::topic::show;
use crate::node::host::Host;
use crate::protocol::NodeId;
use crate::topics::admin::{Presence, is_internal};
use crate::topics::{LogReport, Machine, NodeReport, Topic, TopicId};

/// How long a node that is up has to answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(3);

/// The most partitions that are named for one reason.
const MAX_NAMED: usize = 8;

/// The answers of the nodes that are up, this one too.
pub(super) async fn ask_all(
    host: &Host,
    driver: &Driver,
    request: PeerRequest,
) -> BTreeMap<NodeId, Response> {
    let up: Vec<_> = driver.look(|machine| {
        let nodes = machine.catalog().nodes.value.entries.keys().copied();
        nodes.filter(|&id| machine.presence(id) == Presence::Up).collect()
    });
    let ask = async |id| {
        let answer = match id == host.config.protocol.id {
            true => Box::pin(answer_peer(host, request.clone())).await,
            false => host.topics.calls.ask(&driver.address(id)?, request.clone(), PATIENCE).await,
        };
        Some((id, answer.ok()?))
    };
    join_all(up.into_iter().map(ask)).await.into_iter().flatten().collect()
}

pub(super) async fn describe(host: &Host, id: TopicId, name: &str) -> Result<TopicStatus> {
    let (driver, topic) = admin::current(host, name, Some(id)).await?;
    let answers = ask_all(host, &driver, PeerRequest::Describe(id)).await;
    let mut partitions: Vec<_> = driver.look(|machine| {
        let unknown = |key: crate::topics::LogKey| PartitionStatus {
            partition: key.index,
            leader: None,
            replicas: machine
                .record(key)
                .into_iter()
                .flat_map(|it| it.members.keys().copied())
                .collect(),
            in_sync: Vec::new(),
            reachable: false,
            first_offset: Offset(0),
            high_watermark: Offset(0),
        };
        topic.logs().map(unknown).collect()
    });
    let mut reports = Vec::new();
    for (node, answer) in answers {
        reports.extend(answer.unpack::<Vec<LogReport>>()?.into_iter().map(|report| (node, report)));
    }
    // The last word is that of the newest epoch, and there of its leader.
    reports.sort_by_key(|(_, report)| (report.epoch, report.leads));
    for (node, report) in reports {
        let Some(partition) = partitions.get_mut(report.index as usize) else { continue };
        (partition.leader, partition.reachable) = (report.leads.then_some(node), true);
        (partition.in_sync, partition.first_offset) = (report.in_sync, report.first_offset);
        partition.high_watermark = partition.high_watermark.max(report.high_watermark);
    }
    let (replicas, settings) = (topic.label.replicas, show(&topic.label.settings));
    Ok(TopicStatus { name: name.into(), replicas, settings, partitions })
}

fn count(number: usize, what: &str) -> String {
    format!("{number} {what}{}", if number == 1 { "" } else { "s" })
}

pub(super) async fn gather(host: &Host) -> Result<Health> {
    if members::read(host).await?.version == 0 {
        let lost = "the coordinator has lost its record of the nodes: use `tidelog recover URL`";
        return Ok(Health { problems: vec![lost.into()], ..Health::default() });
    }
    let driver = host.topics.started().await?;
    let version = driver.catch_up().await?;
    let answers = ask_all(host, &driver, PeerRequest::Report(version)).await.into_iter();
    let reports =
        answers.filter_map(|(id, answer)| Some((id, answer.into_report().ok()?))).collect();
    Ok(driver.look(|machine| sum_up(machine, &reports)))
}

/// Two nodes whose values differ, if there are any.
fn two_that_differ<T: PartialEq>(
    mut values: impl Iterator<Item = (NodeId, T)>,
) -> Option<[(NodeId, T); 2]> {
    let first = values.next()?;
    values.find(|other| other.1 != first.1).map(|other| [first, other])
}

/// The settings that should be the same on every node, and are not.
fn disagreements(machine: &Machine, reports: &BTreeMap<NodeId, NodeReport>) -> Vec<String> {
    let mut warnings = Vec::new();
    let (with, without): (Vec<NodeId>, Vec<NodeId>) =
        reports.keys().partition(|&&id| machine.kafka_address(id).is_some());
    if let (Some(with), Some(without)) = (with.first(), without.first()) {
        warnings.push(format!(
            "node {with} has --kafka and node {without} has not, so Kafka's clients cannot reach \
             the partitions that node {without} leads"
        ));
    }
    let buckets = reports.iter().map(|(&id, it)| (id, it.bucket.as_deref().unwrap_or("not set")));
    if let Some([(one, its), (other, others)]) = two_that_differ(buckets) {
        warnings.push(format!(
            "--bucket is {its} on node {one} and {others} on node {other}: give all the same"
        ));
    } else if reports.values().all(|it| it.bucket.is_none())
        && let Some(topic) = machine.catalog().topics().find(|it| it.label.settings.is_in_bucket())
    {
        let name = &topic.label.name;
        warnings.push(format!("the topic {name:?} is kept in a bucket, and no node has --bucket"));
    }
    let deeds = reports.iter().filter_map(|(&id, it)| Some((id, it.deed?)));
    if let Some([(one, _), (other, _)]) = two_that_differ(deeds) {
        warnings.push(format!(
            "nodes {one} and {other} do not see the same bucket: give all the same AWS_ENDPOINT, or \
             a directory that they share"
        ));
    }
    let defaults = reports.iter().map(|(&id, it)| (id, &it.topic_defaults));
    if let Some([(one, its), (other, others)]) = two_that_differ(defaults) {
        warnings.push(format!(
            "topic_defaults is {its:?} on node {one} and {others:?} on node {other}: a new topic \
             gets those of the node that is asked"
        ));
    }
    warnings
}

fn sum_up(machine: &Machine, reports: &BTreeMap<NodeId, NodeReport>) -> Health {
    let (catalog, mut problems, mut warnings) = (machine.catalog(), Vec::new(), Vec::new());
    let sum = |of: fn(&NodeReport) -> usize| reports.values().map(of).sum::<usize>();
    let partitions: usize = catalog.topics().map(|topic| topic.label.partitions as usize).sum();
    let users = || catalog.topics().filter(|topic| !is_internal(&topic.label.name));
    let mut status = TopicsStatus {
        topics: users().count(),
        partitions: users().map(|topic| topic.label.partitions as usize).sum(),
        without_leader: partitions.saturating_sub(sum(|it| it.leads)),
        under_replicated: sum(|it| it.under_replicated),
        moving: sum(|it| it.moving),
        entries_to_copy: reports.values().map(|it| it.entries_to_copy).sum(),
        bucket_lag_bytes: (reports.values().any(|it| it.bucket.is_some()))
            .then(|| reports.values().map(|it| it.bucket_lag_bytes).sum()),
        nodes: Vec::new(),
    };
    for (&id, entry) in &catalog.nodes.value.entries {
        let report = reports.get(&id);
        status.nodes.push(NodeStatus {
            id,
            address: entry.address.clone(),
            zone: entry.zone.clone(),
            topics_only: entry.is_topics_only,
            leaving: entry.is_leaving,
            reachable: report.is_some(),
            replicas: report.map_or_else(|| catalog.held_by(id), |it| it.replicas),
            leaders: report.map_or(0, |it| it.leads),
        });
        if report.is_none() {
            problems.push(format!("node {id} does not answer for its partitions"));
        }
        if entry.is_leaving {
            problems.push(format!(
                "node {id} is leaving, with {} to go",
                count(catalog.held_by(id), "partition")
            ));
        }
        if let Some(error) = report.and_then(|it| it.bucket_error.as_ref()) {
            warnings.push(format!("node {id} cannot use its bucket: {error}"));
        }
        if let Some(strays) = report.map(|it| it.strays).filter(|strays| *strays > 0) {
            warnings.push(format!(
                "node {id} has the files of {} that the catalog does not give to it. If the \
                 coordinator has lost records, use `tidelog recover URL`. Those of a deleted topic \
                 can be removed while the node is stopped",
                count(strays, "partition")
            ));
        }
    }
    warnings.extend(disagreements(machine, reports));
    if status.without_leader > 0 {
        problems.push(format!("no leader for {}", count(status.without_leader, "partition")));
    }
    if status.moving > 0 {
        let (moving, entries) = (count(status.moving, "partition"), status.entries_to_copy);
        problems.push(format!("moving {moving}, with {entries} entries left to copy"));
    }
    // An outage of the bucket harms no partition, and must not keep a script waiting.
    let is_stuck = reports.values().all(|it| it.bucket.is_none())
        || reports.values().any(|it| it.bucket_error.is_some());
    let tombstones = || catalog.names.values().flat_map(|stored| &stored.value.tombstones);
    if tombstones().any(|it| it.in_bucket == 0 || !it.pending.is_empty() || !is_stuck) {
        problems.push("a deleted topic's files or records are not gone yet".into());
    } else if tombstones().next().is_some() {
        warnings.push("a deleted topic has yet to leave the bucket".into());
    }
    for key in machine.unheld().into_iter().take(MAX_NAMED) {
        let name = catalog.name_of(key);
        problems.push(format!(
            "{name} has no record, or no replica that is up: start its nodes, or else use \
             `tidelog recover URL/{name} --accept-loss`"
        ));
    }
    for (id, report) in reports {
        problems.extend(report.problems.iter().cloned());
        let more = report.unwell.saturating_sub(report.problems.len());
        problems.extend((more > 0).then(|| format!("and {more} more on node {id}")));
    }
    // A move that has begun since the reports were made is in none of them.
    let is_moving = |it: &Arc<Topic>| it.logs().any(|key| !catalog.is_in_place(it, key.index));
    let has_begun = problems.is_empty() && catalog.topics().any(is_moving);
    if status.moving == 0 && (has_begun || machine.is_roster_stale() || !machine.moves().is_empty())
    {
        problems.push("partitions are about to be moved".into());
    }
    Health { status, problems, warnings }
}
