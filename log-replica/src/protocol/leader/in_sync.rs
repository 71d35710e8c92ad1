//! Drops members from the in-sync set when they hold commits up.

use std::collections::BTreeSet;

use super::followers::{Followers, committed};
use crate::protocol::context::Context;
use crate::protocol::record::{ClusterRecord, CommitRule, NodeId};

/// The record without the in-sync members that are dead or slow, if there are any to drop.
pub(super) fn shrunk(cx: &Context, followers: &Followers) -> Option<ClusterRecord> {
    let record = cx.record();
    if record.commit != CommitRule::InSync {
        return None;
    }
    let is_sound =
        |id: &NodeId| record.is_voter(*id) && followers.get(*id).is_none_or(|f| f.keeps_up(cx));
    if record.in_sync.iter().all(is_sound) {
        return None;
    }
    let mut set: BTreeSet<_> = record.in_sync.iter().copied().filter(is_sound).collect();
    // Whoever holds everything committed can take a place in the same swap.
    let is_ready = |id: &NodeId| is_sound(id) && followers.synced(cx, *id) >= committed(cx);
    set.extend(record.seats().filter(is_ready));

    // If the set would now be below its least size, the best of the slow members stay in it.
    // Keeping a dead one would be no use, since no commit could then finish.
    let mut slow: Vec<_> = (record.in_sync.difference(&set))
        .filter_map(|id| followers.get(*id))
        .filter(|follower| follower.is_alive(cx))
        .collect();
    slow.sort_by_key(|follower| (follower.is_working(cx), follower.synced()));
    while set.len() < record.quorum() {
        set.insert(slow.pop()?.id());
    }
    (set != record.in_sync).then(|| ClusterRecord { in_sync: set, ..record.clone() })
}
