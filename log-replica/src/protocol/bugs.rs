//! Known ways to get replication wrong, which the simulator plants to show that it finds them.
//!
//! Without the feature `planted-bugs` none can be switched on.

use super::config::Config;

/// A mistake to make on purpose. Unstable: for the simulator only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// A follower cuts its log back to the mark that it remembers.
    TruncateToMark,
    /// The leader counts entries that a follower has received but not synced.
    CountUnsynced,
    /// The leader commits entries of older epochs before a quorum holds its marker.
    MarkBeforeMarker,
    /// The leader stops waiting for a follower before the coordinator has stored its removal.
    ShrinkBeforeStored,
    /// A wiped node keeps its vote.
    TrustWiped,
    /// A new leader does not recognise the producers of earlier epochs.
    ForgetProducers,
    /// Only a whole message of the stream of entries is a sign of life, however long it takes.
    BeatBehindEntries,
    /// A node that has lost a partition's directory makes an empty one under the old identity.
    VoteAsEmpty,
    /// A move drops the old replica as soon as the topic no longer names its node.
    DropTooSoon,
    /// A topic that is made again has the id, and so the files, of the one before.
    #[cfg(feature = "planted-bugs")]
    ReuseTopicId,
    /// A group takes a member's commit without looking at who owns the partition.
    CommitWithoutGrant,
    /// A partition goes to its next owner as soon as the last one has been asked to give it up.
    GrantBeforeRelease,
    /// The group coordinator answers before its records are committed.
    #[cfg(feature = "planted-bugs")]
    AnswerBeforeCommit,
}

impl Config {
    #[cfg(feature = "planted-bugs")]
    pub(crate) fn planted(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }

    #[cfg(not(feature = "planted-bugs"))]
    pub(crate) fn planted(&self, _: Bug) -> bool {
        false
    }
}
