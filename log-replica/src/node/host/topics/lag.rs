//! Shows the consumer groups: their members, their offsets, and how far those are below the marks.

use std::collections::BTreeMap;

use log_core::{Offset, Position};
use log_segment::{Error, ErrorKind, Result};

use super::driver::Driver;
use super::groups;
use super::health::{PATIENCE, ask_all};
use super::log::TopicLog;
use crate::api::Failure;
use crate::api::groups::{GroupDescription, GroupMember, GroupPartition, GroupSummary, Span};
use crate::api::topics::PeerRequest;
use crate::groups::Overview;
use crate::net::tls::{Access, Use};
use crate::node::host::Host;
use crate::topics::rebuild::is_recovered_between;
use crate::topics::{LogKey, TopicId};

/// For each partition with a replica that has answered, its first offset, and its epoch and mark.
type Bounds = BTreeMap<LogKey, (Offset, Position)>;

pub(super) async fn list(host: &Host, access: &Access) -> Result<Vec<GroupSummary>, Failure> {
    let summary = |(name, members, mut topics): (&str, usize, Vec<&str>)| {
        topics.sort_unstable();
        let topics = topics.into_iter().map(String::from).collect();
        GroupSummary { name: name.into(), members, topics }
    };
    let rights = |topic: &str| access.allows(Use::Read, topic);
    groups::query(&*host.topics.started().await?, |it| it.list(&rights).map(summary).collect())
        .await
}

async fn bounds(host: &Host, driver: &Driver, ids: Vec<TopicId>) -> Result<Bounds> {
    let mut all = Bounds::new();
    for answer in ask_all(host, driver, PeerRequest::Bounds(ids.clone())).await.into_values() {
        for (id, logs) in ids.iter().zip(answer.unpack::<Vec<Vec<(u32, Offset, Position)>>>()?) {
            for (index, first, mark) in logs {
                let known = all.entry(id.log(index)).or_default();
                if is_recovered_between(known.1.epoch, mark.epoch) {
                    *known = (first, mark);
                } else if !is_recovered_between(mark.epoch, known.1.epoch) {
                    let epoch = known.1.epoch.max(mark.epoch);
                    *known =
                        (known.0.max(first), Position::new(epoch, known.1.offset.max(mark.offset)));
                }
            }
        }
    }
    Ok(all)
}

/// Where an epoch ended, if the partition has a leader to say.
pub(super) async fn end_of_epoch(host: &Host, key: LogKey, at: Position) -> Option<Offset> {
    let driver = host.topics.driver()?;
    let span: Span = match driver.look(|it| it.view(key).leader)? {
        leader if leader == host.config.protocol.id => {
            TopicLog { driver, key }.span(at.epoch).await.ok()?
        }
        leader => {
            let (address, request) = (driver.address(leader)?, PeerRequest::Span(key, at.epoch));
            driver.calls.ask(&address, request, PATIENCE).await.ok()?.unpack().ok()?
        }
    };
    Some(span.end_of_epoch)
}

/// The partitions of the group's topics, less those that have been deleted.
async fn rows(
    host: &Host,
    driver: &Driver,
    group: &Overview,
    bounds: &Bounds,
) -> Vec<GroupPartition> {
    let mut topics: Vec<_> = group.topics.iter().collect();
    topics.sort_by_key(|(_, name)| *name);
    let mut rows = Vec::new();
    for (&id, topic) in topics {
        for key in
            driver.look(|it| it.catalog().topic(id).map(|it| it.logs())).into_iter().flatten()
        {
            let (committed, bounds) = (group.offsets.get(&key), bounds.get(&key));
            let mut offset = committed.map(|it| it.position.offset);
            if let Some((stored, (_, mark))) = committed.map(|it| it.position).zip(bounds)
                && is_recovered_between(stored.epoch, mark.epoch)
            {
                offset = offset.min(end_of_epoch(host, key, stored).await.or(Some(mark.offset)));
            }
            rows.push(GroupPartition {
                topic: topic.clone(),
                partition: key.index,
                offset,
                lag: bounds
                    .map(|&(first, mark)| mark.offset - offset.unwrap_or_default().max(first)),
                member: group.owners.get(&key).map(|id| id.to_string()),
                metadata: committed.map(|it| it.metadata.clone()).unwrap_or_default(),
            });
        }
    }
    rows
}

pub(super) async fn describe(
    host: &Host,
    access: &Access,
    name: &str,
) -> Result<GroupDescription, Failure> {
    let driver = host.topics.started().await?;
    let group = groups::query(&driver, |it| it.overview(name)).await?;
    let group = group.ok_or_else(|| Error::new(ErrorKind::NotALog, "there is no such group"))?;
    if !group.guarded.iter().all(|topic| access.allows(Use::Read, topic)) {
        return Ok(crate::groups::not_permitted()?);
    }
    let bounds = bounds(host, &driver, group.topics.keys().copied().collect()).await?;
    let members = group.members.iter().map(|(id, read)| GroupMember {
        id: id.to_string(),
        topics: read.iter().cloned().collect(),
    });
    let (members, partitions) = (members.collect(), rows(host, &driver, &group, &bounds).await);
    Ok(GroupDescription { name: name.into(), members, partitions })
}

/// Each group's lag in each of its topics. Empty unless this node coordinates the groups.
pub(in crate::node::host) async fn measure(host: &Host) -> Result<Vec<(String, String, u64)>> {
    let Some(driver) = host.topics.driver() else { return Ok(Vec::new()) };
    let all = |it: &crate::groups::GroupCoordinator| {
        (Vec::from_iter(it.list(&|_| true).map(|it| it.0.to_owned())), it.topics())
    };
    let Some((names, ids)) = groups::peek(&driver, all) else { return Ok(Vec::new()) };
    let (bounds, mut lags) = (bounds(host, &driver, ids).await?, Vec::new());
    for name in names {
        let Some(Some(group)) = groups::peek(&driver, |it| it.overview(&name)) else { continue };
        for rows in rows(host, &driver, &group, &bounds).await.chunk_by(|a, b| a.topic == b.topic) {
            lags.push((
                name.clone(),
                rows[0].topic.clone(),
                rows.iter().flat_map(|it| it.lag).sum(),
            ));
        }
        tokio::task::consume_budget().await;
    }
    Ok(lags)
}
