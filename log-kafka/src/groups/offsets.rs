//! `OffsetCommit`, `OffsetFetch` and `OffsetDelete`.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use log_core::Epoch;
use log_replica::gateway::LogKey;
use log_replica::gateway::groups::{
    FetchedTopic, GroupError, OffsetCommit, Request, StoredOffset, View,
};

use super::{ask_each, sender};
use crate::call::{Call, kafka_offset};
use crate::code::Code;
use crate::messages::*;

/// Pairs the partitions of a request with their outcomes.
fn outcomes(
    topics: Vec<PartitionsOfTopic>,
    mut codes: impl Iterator<Item = Code>,
) -> Vec<OffsetOutcomes> {
    let topic = |PartitionsOfTopic { name, partitions }| {
        let partitions = partitions.into_iter().zip(&mut codes);
        OffsetOutcomes {
            name,
            partitions: partitions.map(|(index, error)| OffsetOutcome { index, error }).collect(),
        }
    };
    topics.into_iter().map(topic).collect()
}

pub(crate) async fn commit_offsets(
    call: &Call<'_>,
    request: OffsetCommitRequest,
) -> OffsetCommitResponse {
    let (mut asked, mut topics) = (Vec::new(), Vec::new());
    for CommitTopic { name, partitions } in request.topics {
        let commit = |CommitPartition { index, offset, leader_epoch, metadata }| OffsetCommit {
            partition: index,
            offset,
            leader_epoch,
            metadata: metadata.unwrap_or_default(),
            current_epoch: Epoch::default(),
        };
        asked.push(PartitionsOfTopic {
            name: name.clone(),
            partitions: partitions.iter().map(|it| it.index).collect(),
        });
        topics.push((name, partitions.into_iter().map(commit).collect()));
    }
    let sender = sender(&request.member, request.instance, request.epoch);
    let commit = Request::Commit { sender, knows_member_epochs: call.version() >= 9, topics };
    let topics = match ask_each(call, &request.group, commit).await.map_err(|it| it.code) {
        Ok(codes) => outcomes(asked, codes.into_iter()),
        Err(Code::GROUP_MAX_SIZE_REACHED) => {
            outcomes(asked, std::iter::repeat(Code::INVALID_COMMIT_OFFSET_SIZE))
        }
        Err(code) => outcomes(asked, std::iter::repeat(code)),
    };
    OffsetCommitResponse { throttle_ms: 0, topics }
}

pub(crate) async fn delete_offsets(
    call: &Call<'_>,
    request: OffsetDeleteRequest,
) -> OffsetDeleteResponse {
    let topics = request.topics.iter().map(|it| (it.name.clone(), it.partitions.clone())).collect();
    match ask_each(call, &request.group, Request::DeleteOffsets(topics)).await {
        Ok(codes) => OffsetDeleteResponse {
            topics: outcomes(request.topics, codes.into_iter()),
            ..Default::default()
        },
        Err(failure) => OffsetDeleteResponse { error: failure.code, ..Default::default() },
    }
}

/// A group, a topic or a partition that is named twice is answered once, so that a small request
/// cannot ask for a huge answer.
pub(crate) async fn fetch_offsets(
    call: &Call<'_>,
    request: OffsetFetchRequest,
) -> OffsetFetchResponse {
    let OffsetFetchRequest { group, topics, mut groups, .. } = request;
    let is_batched = call.version() >= 8;
    if !is_batched {
        groups = vec![OffsetFetchGroup { group, topics, ..Default::default() }];
    }
    let mut seen = HashSet::new();
    groups.retain(|it| seen.insert(it.group.clone()));
    let look = |view: View| Vec::from_iter(groups.iter().map(|asked| look_up(&view, asked)));
    let found =
        call.session.view_groups(look).await.unwrap_or_else(|error| vec![Err(error); groups.len()]);

    let mut response = OffsetFetchResponse::default();
    for (OffsetFetchGroup { group, topics, .. }, found) in groups.into_iter().zip(found) {
        let lowered = async {
            let mut found = found?;
            call.session.lower_recovered(&mut found).await.map(|()| found)
        };
        let (error, topics) = match (lowered.await, topics) {
            (Ok(found), Some(asked)) => (Code::NONE, as_asked(asked, &found, Code::NONE)),
            (Ok(found), None) => (Code::NONE, found.into_iter().map(whole).collect()),
            // Older clients look for the error in each partition, and take silence for "no offset".
            (Err(it), Some(asked)) if !is_batched => {
                (it.code.into(), as_asked(asked, &[], it.code.into()))
            }
            (Err(it), _) => (it.code.into(), Vec::new()),
        };
        match is_batched {
            true => response.groups.push(CommittedGroup { group, topics, error }),
            false => (response.topics, response.error) = (topics, error),
        }
    }
    response
}

fn look_up(view: &View, asked: &OffsetFetchGroup) -> Result<Vec<FetchedTopic>, GroupError> {
    let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
    for topic in asked.topics.iter().flatten() {
        wanted.entry(topic.name.clone()).or_default().extend(&topic.partitions);
    }
    let sender = sender(asked.member.as_deref().unwrap_or_default(), None, asked.epoch);
    view.offsets(&asked.group, &sender, asked.topics.is_some().then_some(&wanted))
}

/// Our own clients store an epoch with another meaning, which Kafka's must not check.
fn committed((key, stored): &(LogKey, StoredOffset)) -> CommittedOffset {
    let StoredOffset { committed, as_sent } = stored;
    let (offset, leader_epoch) = as_sent.unwrap_or((kafka_offset(committed.position.offset), -1));
    let (index, metadata) = (key.index.cast_signed(), committed.metadata.clone());
    CommittedOffset { index, offset, leader_epoch, metadata, error: Code::NONE }
}

fn whole(topic: FetchedTopic) -> CommittedTopic {
    CommittedTopic { name: topic.name, partitions: topic.offsets.iter().map(committed).collect() }
}

/// `found` is in order of name and partition. A topic that it lacks gets the `error`.
fn as_asked(
    asked: Vec<PartitionsOfTopic>,
    found: &[FetchedTopic],
    error: Code,
) -> Vec<CommittedTopic> {
    let mut seen = HashSet::new();
    let topic = |PartitionsOfTopic { name, mut partitions }| {
        let at = found.binary_search_by(|it| it.name.cmp(&name)).ok();
        partitions.retain(|&index| at.is_none() || seen.insert((at, index)));
        let error = at.and_then(|at| found[at].error).map_or(error, Code::from);
        let offsets = at.map_or(&[][..], |at| &found[at].offsets);
        let partition =
            |index| match offsets.binary_search_by_key(&index, |it| it.0.index.cast_signed()) {
                Ok(at) => committed(&offsets[at]),
                Err(_) => CommittedOffset { index, error, ..Default::default() },
            };
        CommittedTopic { name, partitions: partitions.into_iter().map(partition).collect() }
    };
    asked.into_iter().map(topic).collect()
}
