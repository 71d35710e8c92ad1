//! What the members have been granted, given and acknowledged, as an outsider sees it.

use std::collections::BTreeMap;

use log_replica::groups::{MemberId, Reply, Request};
use log_replica::topics::LogKey;

#[derive(Default)]
pub(super) struct Partition {
    /// How many entries it has, how many of them have been given, and how many are known to be committed.
    pub end: u64,
    pub given: u64,
    pub committed: u64,
    /// Every grant that a coordinator has told of, by its epoch.
    owners: BTreeMap<u64, MemberId>,
}

#[derive(Default)]
pub(super) struct Ledger(pub BTreeMap<LogKey, Partition>);

impl Ledger {
    /// Takes a reply as it leaves a coordinator.
    pub fn on_reply(&mut self, request: &Request, reply: &Reply) {
        match (request, reply) {
            (Request::Commit(member, commits), _) => {
                for commit in commits {
                    let (key, partition) = (commit.key, self.0.entry(commit.key).or_default());
                    let owner = partition.owners.last_key_value();
                    assert!(
                        owner == Some((&commit.epoch, member)),
                        "Fenced: a commit of {member} in epoch {} counts for {key:?}, which is {owner:?}",
                        commit.epoch
                    );
                    partition.committed =
                        partition.committed.max(commit.committed.position.offset.0);
                }
            }
            (
                Request::Join(log_replica::groups::Join { member, .. })
                | Request::Heartbeat(log_replica::groups::Heartbeat { member, .. }),
                Reply::Assignment(assignment),
            ) => {
                for (key, grant, stored) in &assignment.grants {
                    let Partition { owners, committed, given, .. } =
                        self.0.entry(*key).or_default();
                    // A commit may have been stored by a coordinator that never got to answer it.
                    let stored = stored.as_ref().map_or(0, |it| it.position.offset.0);
                    assert!(stored <= *given, "Complete: {key:?} is committed past {given}");
                    *committed = stored.max(*committed);
                    let known = owners.entry(grant.epoch).or_insert_with(|| member.clone());
                    assert!(
                        known == member,
                        "Fenced: {key:?} went to {known} and {member} in one epoch"
                    );
                }
            }
            _ => {}
        }
    }

    pub fn on_given(&mut self, member: &MemberId, key: LogKey, epoch: u64, offset: u64) {
        let partition = self.0.entry(key).or_default();
        let owner = partition.owners.last_key_value();
        assert!(
            owner == Some((&epoch, member)),
            "Exclusive: {member} reads {key:?}, which is {owner:?}"
        );
        let Partition { given, committed, .. } = partition;
        assert!(offset <= *given, "Complete: {key:?} goes on at {offset}, and had got to {given}");
        assert!(
            offset >= *committed,
            "Once: {key:?} gives {offset} again, below the commit {committed}"
        );
        *given = (offset + 1).max(*given);
    }
}
