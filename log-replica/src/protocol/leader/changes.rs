//! The leader's changes to the record: members, the in-sync set and the limits of cleaning.
//!
//! One rule makes them all safe: a record is proposed only when the members that could elect a
//! leader under it hold everything committed. Under steady appends a member is always a moment
//! behind, and would never qualify. So the record is first *staged*, and the mark waits until they
//! have caught up.

use std::collections::VecDeque;
use std::time::Duration;

use log_core::{Offset, Position};
use log_segment::ErrorKind;

use super::followers::{Followers, committed};
use super::in_sync;
use crate::protocol::action::{Refusal, Reply, RequestId};
use crate::protocol::bugs::Bug;
use crate::protocol::context::Context;
use crate::protocol::message::Sender;
use crate::protocol::record::{
    ClusterRecord, CommitRule, MAX_MEMBERS, Member, NodeId, Standing, check_address,
};

/// The most requests that may wait for a change.
const MAX_REQUESTS: usize = 64;
/// How many failure timeouts such a request may wait.
const PATIENCE: u32 = 8;

/// A change that an operator has asked for.
pub(super) enum RecordChange {
    Add(NodeId, String),
    Move(NodeId, String),
    Remove(NodeId),
    Trim(Offset),
}

impl RecordChange {
    /// The record with this change made.
    fn apply(&self, mut record: ClusterRecord) -> Result<ClusterRecord, Refusal> {
        let invalid = |message: String| Err(Refusal::new(ErrorKind::InvalidInput, message));
        if let Self::Add(id, address) | Self::Move(id, address) = self {
            check_address(*id, address).map_err(Refusal::Error)?;
            let mut members = record.members.iter();
            if let Some((other, _)) = members.find(|(i, m)| *i != id && m.address == *address) {
                return invalid(format!("{address} is the address of member {other}"));
            }
        }
        match self {
            Self::Add(id, address) => match record.members.get(id) {
                Some(member) if member.address == *address => {}
                Some(member) => {
                    let at = &member.address;
                    return invalid(format!("{id} is already a member, at {at}: move it instead"));
                }
                None if record.members.len() >= MAX_MEMBERS => {
                    return invalid(format!("a cluster has at most {MAX_MEMBERS} members"));
                }
                None => {
                    let member = Member {
                        address: address.clone(),
                        identity: None,
                        standing: Standing::Learner,
                    };
                    record.members.insert(*id, member);
                }
            },
            Self::Move(id, address) => match record.members.get_mut(id) {
                Some(member) => member.address.clone_from(address),
                None => return invalid(format!("{id} is not a member: add it instead")),
            },
            Self::Remove(id) => {
                record.members.remove(id);
                record.in_sync.remove(id);
            }
            Self::Trim(before) => record.first_offset = record.first_offset.max(*before),
        }
        Ok(record)
    }
}

struct Waiting {
    id: RequestId,
    change: RecordChange,
    since: Duration,
    /// The version of the record when it was asked for.
    version: u64,
    /// Whether the coordinator may have been asked, so that a failure leaves the outcome open.
    was_tried: bool,
}

#[derive(Default)]
pub(super) struct Changes {
    requested: VecDeque<Waiting>,
    /// Trims that are in the record and not yet done on this node.
    trims: Vec<(RequestId, Offset, Duration)>,
    staged: Option<(ClusterRecord, Duration)>,
    /// If a staged record had to be given up, none may hold commits up again before this time.
    stage_after: Duration,
    needs_review: bool,
}

impl Changes {
    pub fn on_record(&mut self) {
        (self.staged, self.needs_review) = (None, true);
    }

    pub fn is_idle(&self) -> bool {
        self.requested.is_empty() && self.trims.is_empty() && self.staged.is_none()
    }

    /// Notes that something has happened which may call for a change.
    pub fn review_soon(&mut self) {
        self.needs_review = true;
    }

    pub fn request(&mut self, cx: &mut Context, id: RequestId, change: RecordChange) {
        if self.requested.len() + self.trims.len() >= MAX_REQUESTS {
            return cx.refuse(id, ErrorKind::Unavailable, "too many changes are waiting");
        }
        let (since, version) = (cx.now, cx.records.version());
        self.requested.push_back(Waiting { id, change, since, version, was_tried: false });
        self.needs_review = true;
    }

    /// Gives a member's id to a directory that the record does not know: a new or a wiped one.
    pub fn admit(&mut self, cx: &mut Context, followers: &Followers, sender: Sender) {
        let Some(holder) = followers.get(sender.id) else {
            return;
        };
        let is_in_use = holder.is_polling(cx) && holder.heard_within(cx, cx.config.heartbeat() * 3);
        // A node that joins empties its log if the record says that it is outdated. So it may be
        // admitted only once it has seen this very version of the record.
        if is_in_use || sender.version != cx.records.version() || cx.records.proposal().is_some() {
            return;
        }
        let mut record = cx.record().clone();
        let Some(member) = record.members.get_mut(&sender.id) else {
            return;
        };
        member.identity = Some(sender.identity);
        if member.standing == Standing::Voter && !cx.config.planted(Bug::TrustWiped) {
            member.standing = Standing::Replacing;
        }
        self.staged = None;
        cx.propose(record);
    }

    /// The position that the mark may not pass while a change is staged.
    pub fn awaited(&self, cx: &Context, followers: &Followers) -> Option<Position> {
        let (staged, _) = self.staged.as_ref()?;
        proof(cx.record(), staged, |id| followers.synced(cx, id))
    }

    /// Proposes the most urgent change that is due, if none is pending.
    pub fn review(&mut self, cx: &mut Context, followers: &mut Followers) {
        if !std::mem::take(&mut self.needs_review) && self.staged.is_none() {
            return;
        }
        self.expire(cx);
        if cx.records.proposal().is_some() {
            return;
        }
        if let Some(record) = demotion(cx, followers).or_else(|| in_sync::shrunk(cx, followers)) {
            self.staged = None;
            return cx.propose(record);
        }
        if self.staged.is_none() {
            let next = cx.addresses.corrected(cx.record());
            let next = next.or_else(|| self.promotion(cx, followers));
            let next = next.or_else(|| self.next_requested(cx, followers));
            let next = next.or_else(|| tombstone_limit(cx, followers));
            self.staged = next.map(|record| (record, cx.now));
        }
        let is_proven = self.awaited(cx, followers).is_none_or(|held| held >= committed(cx));
        let timeout = cx.config.failure_timeout;
        match self.staged.take() {
            Some((record, _)) if is_proven => cx.propose(record),
            Some((_, since)) if cx.since(since) > timeout => {
                self.stage_after = cx.now + timeout * 4;
            }
            staged => self.staged = staged,
        }
    }

    /// Whether the quorums of `next` hold everything committed, or are close enough for the mark to
    /// wait.
    fn can_stage(&self, cx: &Context, followers: &Followers, next: &ClusterRecord) -> bool {
        let holds = |id| followers.synced(cx, id) >= committed(cx);
        let may_wait = cx.now >= self.stage_after;
        let will_hold = |id| match followers.get(id) {
            Some(follower) => follower.is_close(cx) && (may_wait || holds(id)),
            None => true,
        };
        let is_large_enough =
            next.commit != CommitRule::InSync || next.in_sync.len() >= next.quorum();
        is_large_enough && proof(cx.record(), next, will_hold).unwrap_or(true)
    }

    /// The record in which one more follower that has caught up is counted.
    fn promotion(&self, cx: &Context, followers: &Followers) -> Option<ClusterRecord> {
        followers
            .iter()
            .filter(|f| !cx.record().counts(f.id()) && !f.health().damaged && f.is_close(cx))
            .find_map(|follower| {
                let mut record = cx.record().clone();
                record.members.get_mut(&follower.id())?.standing = Standing::Voter;
                if record.commit == CommitRule::InSync {
                    record.in_sync.insert(follower.id());
                }
                self.can_stage(cx, followers, &record).then_some(record)
            })
    }

    /// Answers the requests that are already met or are invalid, and returns the record for the
    /// next.
    fn next_requested(&mut self, cx: &mut Context, followers: &Followers) -> Option<ClusterRecord> {
        loop {
            let waiting = self.requested.front()?;
            match (waiting.change.apply(cx.record().clone()), &waiting.change) {
                // A move drops a replica because of how the others stand, which may have changed.
                (Ok(record), RecordChange::Remove(_))
                    if cx.config.is_supervised
                        && waiting.version != cx.records.version()
                        && record != *cx.record() =>
                {
                    cx.refuse(waiting.id, ErrorKind::Conflict, "the record has changed meanwhile");
                }
                (Ok(record), _) if record != *cx.record() => {
                    let can_stage = self.can_stage(cx, followers, &record);
                    self.requested.front_mut()?.was_tried |= can_stage;
                    return can_stage.then_some(record);
                }
                (Ok(_), &RecordChange::Trim(before)) => {
                    self.trims.push((waiting.id, before, cx.now));
                }
                (result, _) => cx.reply(waiting.id, result.map(|_| Reply::Done)),
            }
            self.requested.pop_front();
        }
    }

    /// Where the log will start if every trim that has been asked for is made.
    pub fn coming_start(&self, cx: &Context) -> Offset {
        let asked = self.requested.iter().filter_map(|waiting| match waiting.change {
            RecordChange::Trim(before) => Some(before),
            _ => None,
        });
        let proposed = cx.records.proposal().into_iter().map(|proposal| &proposal.record);
        let records = proposed.chain(self.staged.iter().map(|(record, _)| record));
        let starts = records.chain([cx.record()]).map(|record| record.first_offset);
        starts.chain(asked).fold(cx.log.first_offset(), Offset::max)
    }

    pub fn answer_trims(&mut self, cx: &mut Context) {
        self.trims.retain(|&(id, before, since)| {
            let first_offset = cx.log.first_offset();
            let is_over = first_offset >= before || has_expired(cx, since);
            if is_over {
                cx.reply(id, Ok(Reply::Mark(first_offset)));
            }
            !is_over
        });
    }

    pub fn abandon(&mut self, cx: &mut Context) {
        // Every change can safely be asked for again, but one that was tried may have been made.
        let requested = self.requested.drain(..).map(|waiting| (waiting.id, waiting.was_tried));
        for (id, was_tried) in requested.chain(self.trims.drain(..).map(|(id, ..)| (id, true))) {
            if was_tried {
                let message = "the leader stepped down before the change was confirmed";
                cx.refuse(id, ErrorKind::OutcomeUnknown, message);
            } else {
                cx.reply(id, Err(Refusal::NotLeader { leader: None }));
            }
        }
    }

    fn expire(&mut self, cx: &mut Context) {
        while self.requested.front().is_some_and(|w| has_expired(cx, w.since)) {
            match self.requested.pop_front() {
                Some(Waiting { id, was_tried, .. }) if was_tried => cx.refuse(
                    id,
                    ErrorKind::OutcomeUnknown,
                    "the change was not confirmed in time, and may still be made: \
                     check that the coordinator and the members are up",
                ),
                Some(Waiting { id, .. }) => cx.refuse(
                    id,
                    ErrorKind::Unavailable,
                    "the change cannot be made now: the coordinator does not answer, \
                     or too few members would be up to date",
                ),
                None => {}
            }
        }
    }
}

fn has_expired(cx: &Context, since: Duration) -> bool {
    cx.since(since) > cx.config.failure_timeout * PATIENCE
}

/// How far the quorums of `next` are known to hold the log: the least that any newly counted member
/// has reached, and a majority of the seats if those change. `None` if no quorum changes.
fn proof<T: Ord + Copy + Default>(
    current: &ClusterRecord,
    next: &ClusterRecord,
    reached: impl Fn(NodeId) -> T,
) -> Option<T> {
    let newly_counted = next.seats().filter(|&id| next.counts(id) && !current.counts(id));
    let is_new_majority = next.commit == CommitRule::Majority && !next.seats().eq(current.seats());
    let majority = is_new_majority.then(|| next.agreed(&reached));
    newly_counted.map(&reached).chain(majority).min()
}

/// The record in which a voter that has forgotten entries must catch up like a wiped one.
fn demotion(cx: &Context, followers: &mut Followers) -> Option<ClusterRecord> {
    let follower = followers.iter_mut().find(|follower| follower.has_forgotten())?;
    follower.on_demoted();
    let mut record = cx.record().clone();
    let member = record.members.get_mut(&follower.id())?;
    (member.standing == Standing::Voter).then(|| member.standing = Standing::Replacing)?;
    Some(record)
}

/// The record that frees the tombstones which every member has now compacted past.
fn tombstone_limit(cx: &Context, followers: &Followers) -> Option<ClusterRecord> {
    let least = followers.least(cx, |health| health.compacted);
    (least > cx.record().tombstones_below)
        .then(|| ClusterRecord { tombstones_below: least, ..cx.record().clone() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::record::tests::record_of;
    use Standing::*;

    fn proof_of(before: &[Standing], after: &[Standing], ends: &[u64]) -> Option<u64> {
        let [before, after] = [before, after].map(|s| record_of(CommitRule::Majority, s));
        proof(&before, &after, |id| ends[id.0 as usize - 1])
    }

    #[test]
    fn new_voter_and_a_majority_of_the_new_set_must_hold_the_log() {
        let before = [Voter, Voter, Voter, Learner];
        assert_eq!(proof_of(&before, &[Voter; 4], &[9, 9, 9, 5]), Some(5));
        assert_eq!(proof_of(&before, &[Voter; 4], &[9, 4, 3, 9]), Some(4));
        assert_eq!(proof_of(&[Voter; 3], &[Voter; 2], &[9, 2, 9]), Some(2));
    }

    #[test]
    fn replacement_answers_for_itself_alone() {
        let before = [Voter, Replacing, Replacing, Voter, Voter];
        let after = [Voter, Voter, Replacing, Voter, Voter];
        assert_eq!(proof_of(&before, &after, &[9, 8, 0, 0, 0]), Some(8));
        assert_eq!(proof_of(&after, &before, &[9, 8, 0, 0, 0]), None);
    }
}
