//! One of everything that raft sends or stores, for the test of their bytes.

use std::collections::BTreeSet;

use openraft::impls::leader_id_adv::LeaderId;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, TransferLeaderError, TransferLeaderRequest,
    VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{Entry, EntryPayload, LogId, Membership, SnapshotMeta, StoredMembership, Vote};

use super::journal::{Change, Image, encode, seal};
use super::*;
use crate::coordinator::table::Table;
use crate::frozen::Samples;

/// One of openraft's values as ours, after it has been through both conversions.
fn both_ways<Theirs: From<Ours>, Ours: From<Theirs>>(value: Theirs) -> Ours {
    Theirs::from(Ours::from(value)).into()
}

fn at(index: u64) -> LogIdOf<Types> {
    LogId::new(LeaderId { term: 2, node_id: 3 }, index)
}

fn vote() -> VoteOf<Types> {
    Vote::new_committed(4, 5)
}

fn swap() -> SwapCommand {
    SwapCommand { name: "name".into(), expected: 6, value: Some("value".into()) }
}

fn membership() -> Membership<u64, BasicNode> {
    let nodes: BTreeMap<_, _> = [7, 8, 9].map(|id| (id, BasicNode::new("host:1"))).into();
    Membership::new(vec![BTreeSet::from([7]), BTreeSet::from([7, 8])], nodes).unwrap()
}

fn entries() -> Vec<EntryOf<Types>> {
    let payloads =
        [EntryPayload::Blank, EntryPayload::Normal(swap()), EntryPayload::Membership(membership())];
    (11..).zip(payloads).map(|(index, payload)| Entry { log_id: at(index), payload }).collect()
}

pub(super) fn snapshot() -> format::Snapshot {
    let mut table = Table::default();
    table.swap("name", 0, Some("value".into()));
    let last_membership = StoredMembership::new(Some(at(9)), membership());
    let meta = SnapshotMeta { last_log_id: Some(at(10)), last_membership };
    both_ways(openraft::Snapshot { meta, snapshot: Bytes::from(encode(&table).unwrap()) })
}

fn changes() -> Vec<Change> {
    let mut changes: Vec<_> = entries().into_iter().map(both_ways).map(Change::Entry).collect();
    changes.extend([
        Change::Vote(both_ways(vote())),
        Change::TruncateFrom(13),
        Change::Purge(both_ways(at(10))),
    ]);
    changes.push(Change::Snapshot(snapshot()));
    changes
}

pub(crate) fn add(samples: &mut Samples) {
    let (last, record) = (Some(at(10)), Versioned::new(6, "value".into()));
    let append = AppendEntriesRequest {
        vote: vote(),
        prev_log_id: last,
        entries: entries(),
        leader_commit: Some(at(11)),
    };
    let questions = vec![
        Question::Append(both_ways(append)),
        Question::Vote(both_ways(VoteRequest::new(vote(), last))),
        Question::PreVote(both_ways(VoteRequest::new(vote(), last))),
        Question::Snapshot(vote().into(), snapshot()),
        Question::Transfer(both_ways(TransferLeaderRequest::new(vote(), 7, last))),
        Question::Forwarded(Operation::Swap(swap())),
    ];
    samples.every("raft-question", questions);
    let (read, list) = (Operation::Read("name".into()), Operation::List("prefix".into()));
    samples.every("raft-operation", vec![read, list, Operation::Swap(swap())]);

    let vote_changed =
        TransferLeaderError::VoteChanged { expected: vote(), actual: Vote::new(6, 7) };
    let not_flushed = TransferLeaderError::LogNotFlushed { expected: last, actual: None };
    let outcomes = vec![
        Outcome::Append(both_ways(AppendEntriesResponse::Success)),
        Outcome::Append(both_ways(AppendEntriesResponse::PartialSuccess(last))),
        Outcome::Append(both_ways(AppendEntriesResponse::Conflict)),
        Outcome::Append(both_ways(AppendEntriesResponse::HigherVote(vote()))),
        Outcome::Vote(both_ways(VoteResponse::new(vote(), last, true))),
        Outcome::Snapshot(vote().into()),
        Outcome::Transfer(Ok(())),
        Outcome::Transfer(Err(both_ways(vote_changed))),
        Outcome::Transfer(Err(both_ways(not_flushed))),
        Outcome::Read(record.clone()),
        Outcome::List(vec![("name".into(), record.clone())]),
        Outcome::Swap(Swap::Done(6)),
        Outcome::Swap(Swap::Stale(record)),
        Outcome::Refused("why".into()),
        Outcome::Failed("why".into()),
    ];
    samples.every("raft-outcome", outcomes);

    samples.every("journal-change", changes());
    let mut image = Image::default();
    changes().into_iter().for_each(|change| image.apply(change));
    samples.bytes("journal-checkpoint", &seal(&image).unwrap());
}
