//! Durable: no member that could be elected lacks a committed entry.
//!
//! This is stronger than looking for lost entries. It judges synced state only, as if every
//! machine lost power now, and so it fails at the step that makes a loss possible, without waiting
//! for the crashes that would bring it about.

use log_core::{Offset, Position};
use log_replica::protocol::{ClusterRecord, CommitRule, Identity, NodeId, Standing};

/// What a machine's disk is sure to hold.
#[derive(Clone, Debug)]
pub(crate) struct Held {
    pub identity: Identity,
    pub synced: Position,
    pub first_offset: Offset,
    pub epochs: Vec<Position>,
}

impl Held {
    /// The position of this log when it ended with the entry before `offset`, if it has that.
    pub fn position_at(&self, offset: Offset) -> Option<Position> {
        let start = self.epochs.iter().rfind(|start| start.offset < offset)?;
        (self.first_offset < offset && offset <= self.synced.offset)
            .then_some(Position::new(start.epoch, offset))
    }

    fn has(&self, committed: Position) -> bool {
        committed.offset <= self.first_offset
            || self.position_at(committed.offset) == Some(committed)
    }
}

pub(crate) fn every_possible_leader_has<'a>(
    committed: Position,
    record: &ClusterRecord,
    held: impl Fn(NodeId) -> Option<&'a Held>,
) {
    let seats = || record.members.iter().filter(|(_, m)| m.standing != Standing::Learner);
    let voters = || {
        seats().filter_map(|(&id, member)| {
            let held = held(id).filter(|held| member.identity == Some(held.identity))?;
            (member.standing == Standing::Voter).then_some((id, held))
        })
    };
    for (id, held) in voters().filter(|(_, held)| held.synced >= record.adopted) {
        let could_lead = match record.commit {
            CommitRule::InSync => record.in_sync.contains(&id),
            CommitRule::Majority => {
                let backers = voters().filter(|(_, other)| other.synced <= held.synced).count();
                backers > seats().count() / 2
            }
            rule => panic!("Durable: nothing checks the rule {rule:?}"),
        };
        assert!(
            !could_lead || held.has(committed),
            "Durable: the log is committed up to {committed}, but node {id} could be elected \
             with a log that is synced to {} and has the epochs {:?}",
            held.synced,
            held.epochs
        );
    }
}

/// An append is acknowledged only below a mark, which the check above covers.
pub(crate) fn acknowledgement_is_committed(end: u64, committed: Position) {
    assert!(
        end <= committed.offset.0,
        "Durable: entries up to {end} were acknowledged, but the greatest mark is {committed}"
    );
}
