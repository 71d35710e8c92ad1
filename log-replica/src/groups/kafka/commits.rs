//! Sets and deletes a group's offsets for Kafka's clients. Each partition has its own outcome.

use std::collections::BTreeSet;

use log_core::{Epoch, Offset, Position};

use super::limits::{Context, MAX_TOPICS, check_limit};
use super::messages::{Code, GroupError, OffsetCommit, Rights};
use crate::groups::messages::{Committed, MAX_METADATA, MAX_METADATA_IN_ALL, MAX_OFFSETS_IN_ALL};
use crate::groups::offsets::Offsets;
use crate::groups::records::StoredOffset;
use crate::topics::LogKey;

/// A commit to a topic that no member reads restarts its expiry, if that has run for so long.
const REFRESH_MILLIS: i64 = 1000;

fn find(name: &str, index: i32, rights: Rights, context: &Context) -> Result<LogKey, Code> {
    if !rights(name) {
        return Err(Code::TopicAuthorizationFailed);
    }
    let key = context.directory.get(name).and_then(|topic| topic.partition(index));
    key.ok_or(Code::UnknownTopicOrPartition)
}

/// Checks that a group whose members `read` some topics can take those that are `named` too.
pub fn check_topics<'a>(
    offsets: &'a Offsets,
    read: impl Iterator<Item = &'a str>,
    named: impl Iterator<Item = &'a str>,
    context: &Context,
) -> Result<(), GroupError> {
    let listed = |name| context.directory.get(name);
    let new = BTreeSet::from_iter(
        named.filter(|it| listed(it).is_none_or(|it| !offsets.has_topic(it.id))),
    );
    if new.is_empty() {
        return Ok(());
    }
    let kept = offsets.names().filter(|it| listed(it).is_some());
    let all = BTreeSet::from_iter(kept.chain(read).chain(new.iter().copied()));
    check_limit(all.len(), MAX_TOPICS, "a group", "topics")?;
    match new.into_iter().filter_map(listed).map(|it| it.partitions as usize).sum() {
        0 => Ok(()),
        more => check_limit(
            context.used.partitions + more,
            MAX_OFFSETS_IN_ALL,
            "a cluster",
            "offsets of groups: delete some groups",
        ),
    }
}

/// The commits of a request that can be stored, and the outcome of each.
pub struct Checked<'a> {
    accepted: Vec<(&'a str, LogKey, &'a OffsetCommit)>,
    outcomes: Vec<Result<(), Code>>,
}

impl<'a> Checked<'a> {
    /// `is_stale` tells whether the sender may mean a deleted topic of the same name.
    pub fn new(
        topics: &'a [(String, Vec<OffsetCommit>)],
        is_stale: impl Fn(LogKey) -> bool,
        offsets: &Offsets,
        rights: Rights,
        context: &Context,
    ) -> Result<Self, GroupError> {
        let (mut accepted, mut outcomes, mut more) = (Vec::new(), Vec::new(), 0);
        for (name, commits) in topics {
            for commit in commits {
                let key = find(name, commit.partition, rights, context).and_then(|key| {
                    if is_stale(key) {
                        return Err(Code::UnknownTopicOrPartition);
                    }
                    (commit.metadata.len() <= MAX_METADATA)
                        .then_some(key)
                        .ok_or(Code::OffsetMetadataTooLarge)
                });
                if let Ok(key) = key {
                    let old = offsets.get(key).map_or(0, |it| it.committed.metadata.len());
                    more += commit.metadata.len().saturating_sub(old);
                    accepted.push((name.as_str(), key, commit));
                }
                outcomes.push(key.map(drop));
            }
        }
        check_topics(offsets, [].into_iter(), accepted.iter().map(|it| it.0), context)?;
        if more > 0 {
            check_limit(
                context.used.metadata + more,
                MAX_METADATA_IN_ALL,
                "a cluster",
                "bytes of commits' metadata",
            )?;
        }
        // Only the last commit of a partition counts, so a request cannot multiply its records.
        accepted.reverse();
        accepted.sort_by_key(|(_, key, _)| *key);
        accepted.dedup_by_key(|(_, key, _)| *key);
        Ok(Self { accepted, outcomes })
    }

    pub fn is_empty(&self) -> bool {
        self.accepted.is_empty()
    }

    /// `allowed` is the verdict on the sender. As in Kafka, it counts for more than the metadata's
    /// size, and for less than what is wrong with a partition.
    pub fn outcomes(&self, allowed: Result<(), Code>) -> Vec<Result<(), Code>> {
        let outcome = |&own: &Result<(), Code>| match own {
            Ok(()) | Err(Code::OffsetMetadataTooLarge) => allowed.and(own),
            Err(_) => own,
        };
        self.outcomes.iter().map(outcome).collect()
    }

    pub fn store(
        &self,
        offsets: &mut Offsets,
        is_read: impl Fn(LogKey, &str) -> bool,
        context: &mut Context,
    ) {
        let now = context.now.unix_millis;
        for &(name, key, commit) in &self.accepted {
            let is_fresh = |since: i64| now.saturating_sub(since) < REFRESH_MILLIS;
            let is_current = offsets.topic(key.topic).is_some_and(|it| {
                key.index < it.partitions && it.unused_since.is_none_or(is_fresh)
            });
            if let Some(topic) = context.directory.get(name).filter(|_| !is_current) {
                let unused_since = (!is_read(key, name)).then_some(now);
                offsets.subscribe(&topic.subscribed(name), unused_since, context.out);
            }
            let OffsetCommit { offset, leader_epoch, current_epoch, .. } = *commit;
            // No entry has epoch 0, which some clients send for none.
            let sent = u64::try_from(leader_epoch).ok().filter(|epoch| *epoch > 0);
            let epoch = sent.map_or(current_epoch, |it| Epoch(it).min(current_epoch));
            let position = Position::new(epoch, Offset(offset.try_into().unwrap_or(0)));
            let committed = Committed { position, metadata: commit.metadata.clone() };
            offsets.set(
                key,
                StoredOffset { committed, as_sent: Some((offset, leader_epoch)) },
                context.out,
            );
        }
    }
}

/// The topics that no member reads must have been noted as unused.
pub fn delete(
    topics: &[(String, Vec<i32>)],
    offsets: &mut Offsets,
    rights: Rights,
    context: &mut Context,
) -> Vec<Result<(), Code>> {
    let (mut outcomes, mut touched) = (Vec::new(), BTreeSet::new());
    for (name, indexes) in topics {
        for &index in indexes {
            outcomes.push(find(name, index, rights, context).and_then(|key| {
                if offsets.topic(key.topic).is_some_and(|it| it.unused_since.is_none()) {
                    return Err(Code::GroupSubscribedToTopic);
                }
                offsets.delete(key, context.out);
                touched.insert(key.topic);
                Ok(())
            }));
        }
    }
    // Otherwise the group would go on holding a topic with `drop_applied`, from its start.
    touched.retain(|&id| offsets.of_topic(id).next().is_none());
    offsets.forget(context.out, |id, _| touched.contains(&id));
    outcomes
}
