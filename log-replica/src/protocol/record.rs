//! The cluster's record, which the coordinator keeps, and the quorums that follow from it.
//!
//! Only two kinds of writer change a record: a node that takes the next epoch, and the owner of
//! the current one. So an owner whose swap succeeds knows that nobody has been elected since.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use log_core::{Epoch, LogId, Offset, Position};
use log_segment::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

/// The most members that a cluster can have. With [`MAX_ADDRESS`] it bounds a record's size.
pub(crate) const MAX_MEMBERS: usize = 15;
/// The longest address: a full host name and a port.
pub(super) const MAX_ADDRESS: usize = 260;

const FORMAT: u8 = 1;

/// The number by which an operator knows a member. It outlives the member's disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// A random number for one life of a node's directory. A wiped node has a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Identity(pub u64);

/// A random number for one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClusterId(pub u128);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// Whose disks an entry must be on before it is committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum CommitRule {
    /// A majority of the voters, the leader among them.
    #[default]
    Majority,
    /// Every member of the in-sync set.
    InSync,
}

/// How far a member is trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Standing {
    /// Added and catching up. Quorums ignore it.
    Learner,
    /// Catching up in the seat of a voter that was wiped. The seat counts towards the size of a
    /// quorum, as a dead voter's would.
    Replacing,
    /// Counted in commits and elections.
    Voter,
}

/// One member of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// Where the others reach it, as the operator gave it.
    pub address: String,
    /// Its directory's identity, once it has been admitted.
    pub identity: Option<Identity>,
    /// How far it is trusted.
    pub standing: Standing,
}

impl Member {
    /// What a partition's record has for an address. Its nodes' addresses are kept once for all.
    pub(crate) fn by_id(id: NodeId) -> String {
        format!("node-{id}")
    }
}

/// The process that took an epoch. A restart changes `run`, so no epoch is ever resumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Owner {
    pub id: NodeId,
    pub run: u64,
}

/// What a cluster has agreed on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClusterRecord {
    /// The cluster's id.
    pub cluster: ClusterId,
    /// The id of the log that it keeps.
    pub log: LogId,
    /// The newest epoch that anybody has taken.
    pub epoch: Epoch,
    pub(super) owner: Option<Owner>,
    /// Voters and learners.
    pub members: BTreeMap<NodeId, Member>,
    /// The commit rule, fixed when the cluster formed.
    pub commit: CommitRule,
    /// Under [`CommitRule::InSync`], the seats that a commit waits for. Otherwise empty.
    pub in_sync: BTreeSet<NodeId>,
    /// The least size of the in-sync set, if it is not a majority.
    pub(super) min_in_sync: Option<usize>,
    /// The end of the log that the cluster was formed from. A shorter log cannot lead.
    pub adopted: Position,
    /// Every member trims its log to here.
    pub first_offset: Offset,
    /// Every member has compacted up to here, so tombstones below it may go.
    pub(crate) tombstones_below: Offset,
}

/// A record with the coordinator's version of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VersionedRecord {
    /// Rises with every write. Zero: the coordinator has not stored the record yet.
    pub version: u64,
    /// The record.
    pub record: ClusterRecord,
}

impl VersionedRecord {
    /// `record`, as the coordinator has it under `version`.
    pub fn new(version: u64, record: ClusterRecord) -> Self {
        Self { version, record }
    }
}

impl ClusterRecord {
    /// The bytes to give a coordinator.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![FORMAT]).expect("a record always encodes")
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let record = match bytes.split_first() {
            Some((&FORMAT, rest)) => postcard::take_from_bytes(rest).ok(),
            _ => None,
        };
        // A part that this release skipped would be missing from the next record that it stores.
        record.and_then(|(record, rest)| rest.is_empty().then_some(record)).ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                "the coordinator holds a cluster record that this version cannot read: \
                 upgrade this node, or give the cluster a key of its own",
            )
        })
    }

    /// The record of a partition that has never had a leader. No directory is admitted yet.
    pub(crate) fn of_partition(
        cluster: ClusterId,
        log: LogId,
        voters: &[NodeId],
        commit: CommitRule,
        min_in_sync: Option<usize>,
    ) -> Self {
        let member = |&id| {
            (id, Member { address: Member::by_id(id), identity: None, standing: Standing::Voter })
        };
        Self {
            cluster,
            log,
            epoch: Epoch(0),
            owner: None,
            members: voters.iter().map(member).collect(),
            commit,
            in_sync: voters.iter().copied().filter(|_| commit == CommitRule::InSync).collect(),
            min_in_sync,
            adopted: Position::default(),
            first_offset: Offset(0),
            tombstones_below: Offset(0),
        }
    }

    /// The same members under another cluster id, with an epoch that nobody owns.
    pub(crate) fn reborn(&self, cluster: ClusterId, epoch: Epoch) -> Self {
        Self { cluster, epoch, owner: None, ..self.clone() }
    }

    /// Whether nobody has ever led the log, so that a voter without a directory has lost nothing.
    pub(crate) fn is_unused(&self) -> bool {
        self.owner.is_none() && self.adopted == Position::default()
    }

    /// The node that took the newest epoch. It leads if it went on to win the election.
    pub fn owner(&self) -> Option<NodeId> {
        self.owner.map(|owner| owner.id)
    }

    /// Whether `identity` is the admitted holder of the id.
    pub(crate) fn admits(&self, id: NodeId, identity: Identity) -> bool {
        self.members.get(&id).and_then(|member| member.identity) == Some(identity)
    }

    pub(crate) fn is_voter(&self, id: NodeId) -> bool {
        self.members.get(&id).map(|member| member.standing) == Some(Standing::Voter)
    }

    /// The members that quorums are measured against.
    pub(crate) fn seats(&self) -> impl Iterator<Item = NodeId> + '_ {
        let members = self.members.iter();
        members.filter_map(|(&id, member)| (member.standing != Standing::Learner).then_some(id))
    }

    pub(crate) fn majority(&self) -> usize {
        self.seats().count() / 2 + 1
    }

    /// The fewest members that can commit an entry.
    pub(crate) fn quorum(&self) -> usize {
        match (self.commit, self.min_in_sync) {
            (CommitRule::InSync, Some(least)) => least.min(self.seats().count()).max(1),
            _ => self.majority(),
        }
    }

    /// Whether the member's word is needed or heard in a commit, and so whether it may lead.
    pub(crate) fn counts(&self, id: NodeId) -> bool {
        self.is_voter(id) && (self.commit == CommitRule::Majority || self.in_sync.contains(&id))
    }

    /// The greatest value that a commit quorum has reached.
    pub(super) fn agreed<T: Ord + Copy + Default>(&self, reached: impl Fn(NodeId) -> T) -> T {
        let value = |id| match self.is_voter(id) {
            true => reached(id),
            false => T::default(),
        };
        if self.commit == CommitRule::InSync {
            let least = self.in_sync.iter().map(|&id| value(id)).min();
            return least.unwrap_or_default();
        }
        let mut values = [T::default(); MAX_MEMBERS];
        for (slot, id) in values.iter_mut().zip(self.seats()) {
            *slot = value(id);
        }
        values.sort_unstable_by(|a, b| b.cmp(a));
        values.get(self.majority() - 1).copied().unwrap_or_default()
    }
}

/// Refuses an address that would not fit a record or could not be shown safely.
pub(super) fn check_address(id: NodeId, address: &str) -> Result<(), Error> {
    let unfit = |c: char| c.is_control() || c.is_whitespace();
    if address.is_empty() || address.len() > MAX_ADDRESS || address.contains(unfit) {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            format!(
                "the address of node {id} must be HOST:PORT, at most {MAX_ADDRESS} bytes \
                 without spaces"
            ),
        ));
    }
    Ok(())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// A record whose members are numbered from 1, all seats in sync.
    pub fn record_of(rule: CommitRule, standings: &[Standing]) -> ClusterRecord {
        let member = |(id, &standing)| {
            let member =
                Member { address: format!("node-{id}:1"), identity: Some(Identity(id)), standing };
            (NodeId(id), member)
        };
        let mut record = ClusterRecord {
            cluster: ClusterId(1),
            log: LogId(2),
            epoch: Epoch(3),
            owner: None,
            members: (1..).zip(standings).map(member).collect(),
            commit: rule,
            in_sync: BTreeSet::new(),
            min_in_sync: None,
            adopted: Position::default(),
            first_offset: Offset(0),
            tombstones_below: Offset(0),
        };
        if rule == CommitRule::InSync {
            record.in_sync = record.seats().collect();
        }
        record
    }

    fn agreed(rule: CommitRule, standings: &[Standing], ends: &[u64]) -> u64 {
        record_of(rule, standings).agreed(|id| ends[id.0 as usize - 1])
    }

    #[test]
    fn majority_takes_the_middle_log_and_in_sync_the_shortest() {
        let voters = [Standing::Voter; 3];
        assert_eq!(agreed(CommitRule::Majority, &voters, &[8, 7, 6]), 7);
        assert_eq!(agreed(CommitRule::InSync, &voters, &[8, 7, 6]), 6);
        let voters = [Standing::Voter; 4];
        assert_eq!(agreed(CommitRule::Majority, &voters, &[9, 8, 7, 6]), 7);
    }

    #[test]
    fn learner_is_ignored_and_a_replaced_seat_counts_as_dead() {
        use Standing::*;
        for rule in [CommitRule::Majority, CommitRule::InSync] {
            assert_eq!(agreed(rule, &[Voter, Learner, Learner], &[8, 1, 1]), 8);
            assert_eq!(agreed(rule, &[Voter, Replacing], &[8, 8]), 0);
        }
    }

    #[test]
    fn record_survives_its_encoding_and_other_bytes_are_refused() {
        let record = record_of(CommitRule::InSync, &[Standing::Voter; 3]);
        let bytes = record.to_bytes();
        assert_eq!(ClusterRecord::from_bytes(&bytes).unwrap(), record);
        for newer in [[&[FORMAT + 1], &bytes[1..]].concat(), [&bytes[..], &[0]].concat()] {
            let error = ClusterRecord::from_bytes(&newer).unwrap_err();
            assert!(error.to_string().contains("upgrade"), "{error}");
        }
        for length in 0..bytes.len() {
            assert!(ClusterRecord::from_bytes(&bytes[..length]).is_err());
        }
    }
}
