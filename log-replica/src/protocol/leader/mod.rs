//! Leading one epoch: taking appends, feeding the followers and moving the mark.
//!
//! The mark is what a commit quorum has synced *of this epoch*, so it stands still until a quorum
//! holds the epoch's marker. Each part below owns its state, and [`Leader`] calls them in turn.

mod appends;
mod changes;
mod feed;
mod followers;
mod in_sync;
mod lag;
mod progress;
mod read_index;
mod roll_call;
mod throttle;
mod upload;

use std::time::Duration;

use log_core::Offset;
use log_segment::{Error, ErrorKind};

use self::appends::Appends;
use self::changes::{Changes, RecordChange};
pub(crate) use self::feed::WINDOW;
pub(super) use self::followers::Followers;
use self::followers::agreed;
use self::progress::Progress;
use self::read_index::{Query, ReadIndex};
use self::roll_call::RollCalls;
use super::action::{Refusal, Reply, Request, RequestId};
use super::cleaning::{Cleaner, RetentionRequest};
use super::context::Context;
use super::history::Relation;
use super::job::Work;
use super::message::{Body, Fetch, Sender};
use super::record::NodeId;
use super::storage::Placed;
use super::transfer::{Cause, Transfer};

pub(super) struct Leader {
    pub followers: Followers,
    appends: Appends,
    changes: Changes,
    read_index: ReadIndex,
    roll_calls: RollCalls,
    is_established: bool,
    /// Since when entries that are not committed yet have been damaged.
    damaged_since: Option<Duration>,
}

impl Leader {
    /// The leader of an epoch whose marker has just been written.
    pub fn new(cx: &Context) -> Self {
        let mut changes = Changes::default();
        changes.review_soon();
        Self {
            followers: Followers::new(cx),
            appends: Appends::new(cx),
            changes,
            read_index: ReadIndex::default(),
            roll_calls: RollCalls::default(),
            is_established: false,
            damaged_since: None,
        }
    }

    /// Whether a commit quorum has synced the marker.
    pub fn is_established(&self) -> bool {
        self.is_established
    }

    /// Whether a timer is running that a heartbeat is too coarse for.
    pub fn needs_fine_timer(&self) -> bool {
        self.roll_calls.are_open()
    }

    /// Whether nothing waits, and every follower within reach has confirmed that it has it all.
    pub fn is_idle(&self, cx: &Context) -> bool {
        let is_settled = |it: &Progress| cx.addresses.is_unreachable(it.id()) || it.is_settled(cx);
        self.is_established
            && cx.mark() == cx.log.position().offset
            && self.appends.are_all_answered()
            && self.changes.is_idle()
            && self.read_index.is_idle()
            && !self.roll_calls.are_open()
            && self.followers.iter().all(is_settled)
    }

    pub fn shrink(&mut self) {
        self.appends.shrink();
    }

    /// Whether every append that was taken is committed, and synced by this member too.
    pub fn has_replicated_all_to(&self, cx: &Context, id: NodeId) -> bool {
        let end = cx.log.position();
        self.appends.are_all_stored()
            && self.followers.synced(cx, id) == end
            && cx.mark() == end.offset
    }

    pub fn on_record(&mut self, cx: &Context) {
        self.followers.on_record(cx);
        self.changes.on_record();
    }

    pub fn on_unreachable(&mut self) {
        self.changes.review_soon();
    }

    pub fn on_fetch(&mut self, cx: &mut Context, sender: Sender, fetch: Fetch) {
        if !cx.record().admits(sender.id, sender.identity) {
            if cx.config.is_supervised {
                self.followers.challenge_later(sender.id);
            }
            // A node serves its log once it is admitted, so first it must cut what is not ours.
            return match self.followers.relate(cx, &fetch) {
                Relation::Diverged(at) => {
                    cx.send(sender.id, Body::Diverged { of: fetch.received, at })
                }
                _ => self.changes.admit(cx, &self.followers, sender),
            };
        }
        self.followers.on_fetch(cx, sender, &fetch);
        let has_forgotten = self.followers.get(sender.id).is_some_and(|it| it.has_forgotten());
        let has_compacted = fetch.health.compacted > cx.record().tombstones_below;
        if has_forgotten
            || !cx.record().counts(sender.id)
            || has_compacted && cx.config.is_supervised
        {
            self.changes.review_soon();
        }
    }

    pub fn on_submitted(&mut self, cx: &mut Context, result: Result<Placed, Error>) {
        self.appends.on_submitted(cx, &mut self.read_index, result);
    }

    /// Takes a request. Returns the transfer of leadership that it calls for, if any.
    pub fn on_request(
        &mut self,
        cx: &mut Context,
        cleaner: &Cleaner,
        id: RequestId,
        request: Request,
    ) -> Option<Transfer> {
        let (is_alone, trims) =
            (cx.record().seats().count() == 1, matches!(request, Request::Retain(_)));
        match request {
            Request::Append { batch, ack, pipelined } => match self.check_quorum(cx) {
                Ok(()) => {
                    self.appends.accept(cx, id, batch, ack, pipelined);
                    self.appends.submit(cx, &mut self.read_index);
                }
                Err(refusal) => cx.reply(id, Err(refusal)),
            },
            Request::ConfirmMark => self.read_index.add(cx, id, Query::Mark),
            Request::ConfirmStart => self.read_index.add(cx, id, Query::Start),
            Request::RollCall => self.roll_calls.add(cx.now, id, self.followers.start_round()),
            Request::Trim { before } => self.trim(cx, id, before),
            Request::Retain(rule) | Request::PlanRetention(rule) => match cleaner.knows_cursors() {
                true => {
                    cx.limits.applied_by_all = self.followers.least(cx, |health| health.applied);
                    let plan = cleaner.plan(cx, Some(rule));
                    cx.start(Work::PlanRetention(RetentionRequest { id, trims }, plan));
                }
                false => cx.refuse(id, ErrorKind::Unavailable, "the cursors are not known yet"),
            },
            Request::AddMember { id: member, address } => {
                self.changes.request(cx, id, RecordChange::Add(member, address));
            }
            Request::MoveMember { id: member, address } => {
                self.changes.request(cx, id, RecordChange::Move(member, address));
            }
            Request::RemoveMember { id: member } if member != cx.id() => {
                self.changes.request(cx, id, RecordChange::Remove(member));
            }
            Request::RemoveMember { .. } if is_alone => {
                cx.refuse(id, ErrorKind::InvalidInput, "the only voter cannot be removed");
            }
            Request::RemoveMember { .. } => return self.hand_over(cx, id, Cause::Removal(id)),
            Request::TransferLeader { to } if to == cx.id() => cx.reply(id, Ok(Reply::Done)),
            Request::TransferLeader { to } => match self.check_successor(cx, to) {
                Ok(()) => return Some(Transfer::new(cx, to, Cause::Asked(id))),
                Err(refusal) => cx.reply(id, Err(refusal)),
            },
            Request::HandOver if is_alone => cx.reply(id, Ok(Reply::Done)),
            Request::HandOver => return self.hand_over(cx, id, Cause::Stopping(id)),
        }
        None
    }

    /// Refuses an append that could not be committed, while that still means *not stored*.
    fn check_quorum(&self, cx: &Context) -> Result<(), Refusal> {
        let (record, follower) = (cx.record(), |id| self.followers.get(id));
        let alive = || {
            let voters = record.seats().filter(|&id| record.is_voter(id));
            voters.filter(|&id| follower(id).is_none_or(|it| it.is_alive(cx)))
        };
        let (count, needed) = (alive().count(), record.quorum());
        if count < needed {
            let message =
                format!("only {count} of the {needed} replicas that a commit needs are available");
            return Err(Refusal::new(ErrorKind::Unavailable, message));
        }
        // Appends that waited here would use up what the node's other logs need.
        if cx.config.is_supervised && cx.health().hung {
            return Err(Refusal::new(ErrorKind::Unavailable, "the leader's disk hangs"));
        }
        let has_room = |id: &NodeId| follower(*id).is_none_or(|it| !it.is_out_of_room(cx));
        if alive().filter(has_room).count() < needed {
            let message = "too many replicas have full disks to commit: trim the log or make room";
            return Err(Refusal::new(ErrorKind::Full, message));
        }
        Ok(())
    }

    fn trim(&mut self, cx: &mut Context, id: RequestId, before: Offset) {
        let (mark, end) = (cx.mark(), cx.log.position().offset);
        if before <= mark {
            return self.changes.request(cx, id, RecordChange::Trim(before));
        }
        let may_be_committed = !self.is_established && before <= end;
        let kind = if may_be_committed { ErrorKind::Unavailable } else { ErrorKind::InvalidInput };
        cx.refuse(id, kind, format!("cannot trim before {before}: the high-water mark is {mark}"));
    }

    fn hand_over(&self, cx: &mut Context, id: RequestId, cause: Cause) -> Option<Transfer> {
        let successor = self.followers.successor(cx);
        if successor.is_none() {
            cx.refuse(id, ErrorKind::Unavailable, "no other member is fit to take over");
        }
        Some(Transfer::new(cx, successor?.id(), cause))
    }

    fn check_successor(&self, cx: &Context, id: NodeId) -> Result<(), Refusal> {
        let Some(follower) = self.followers.get(id) else {
            let message = format!("{id} is not a member of the cluster");
            return Err(Refusal::new(ErrorKind::InvalidInput, message));
        };
        if !follower.can_succeed(cx) {
            let why = self.followers.why_behind(cx, id);
            let why = why.as_deref().unwrap_or("it has not caught up");
            let message = format!("member {id} cannot lead now: {why}");
            return Err(Refusal::new(ErrorKind::Unavailable, message));
        }
        Ok(())
    }

    /// Does whatever the inputs so far have made possible. `acknowledgeable` gives the offset up to
    /// which committed appends may be answered.
    pub fn advance(&mut self, cx: &mut Context, acknowledgeable: impl Fn(&Context) -> Offset) {
        self.appends.submit(cx, &mut self.read_index);
        self.commit(cx);
        if cx.failure().is_some() {
            return;
        }
        self.appends.answer(cx, self.is_established.then(|| acknowledgeable(cx)));
        self.changes.review(cx, &mut self.followers);
        self.changes.answer_trims(cx);
        self.read_index.start_round(&mut self.followers);
        if self.is_established {
            self.read_index.answer(cx, &self.followers, &self.changes);
        }
        self.roll_calls.answer(cx, &mut self.followers);
        self.followers.feed(cx, &self.appends);
    }

    fn commit(&mut self, cx: &mut Context) {
        let mut held = agreed(cx, |id| self.followers.synced(cx, id)).min(cx.log.synced());
        if let Some(awaited) = self.changes.awaited(cx, &self.followers) {
            held = held.min(awaited);
        }
        if held.epoch == cx.epoch() {
            self.is_established = true;
            cx.raise_mark(held.offset);
        }
    }

    /// Runs once a heartbeat. Says why this node must stop leading, if it must.
    pub fn tick(&mut self, cx: &mut Context) -> Result<(), &'static str> {
        let round = self.followers.start_round();
        self.changes.review_soon();
        cx.limits.applied_by_all = self.followers.least(cx, |health| health.applied);
        // A member that does not fetch may not know of this epoch, or that it is a member.
        for follower in self.followers.iter() {
            if !follower.is_polling(cx) && round.is_multiple_of(2) {
                cx.send_record(follower.id());
            }
        }

        let (timeout, record) = (cx.config.failure_timeout, cx.record());
        let is_heard = |id: NodeId| {
            self.followers.get(id).is_none_or(|follower| {
                // A follower says nothing in a new epoch until its disk has taken the fence.
                let may_be_fencing = !self.is_established && !follower.has_fetched();
                let for_disk = if may_be_fencing { cx.config.disk_timeout } else { Duration::ZERO };
                follower.heard_within(cx, cx.config.silence().max(for_disk))
            })
        };
        if record.seats().filter(|&id| is_heard(id)).count() < record.quorum()
            || cx.config.is_supervised && !cx.can_reach_quorum()
        {
            return Err("too few members are fetching");
        }
        if record.seats().count() == 1 {
            return Ok(());
        }
        if cx.health().hung {
            return Err("its disk hangs");
        }
        if cx.is_stranded() && self.followers.successor(cx).is_some() {
            return Err("only a leader's checkpoint can carry it past its damage");
        }
        let waited = cx.records.proposal().map(|proposal| cx.since(proposal.since));
        if waited > Some(timeout * 4) && !agreed(cx, is_heard) {
            return Err("it cannot commit without the coordinator, which does not answer");
        }
        // Damaged entries that no follower has yet cannot be repaired, and nothing after them can
        // be sent. Another leader can go on without them, since they were never acknowledged.
        let blocks_commits = cx.damages.segments().iter().any(|it| it.offsets.end > cx.mark());
        self.damaged_since = blocks_commits.then(|| self.damaged_since.unwrap_or(cx.now));
        if self.damaged_since.is_some_and(|at| cx.since(at) > timeout) {
            return Err("uncommitted entries are damaged");
        }
        Ok(())
    }

    /// Answers everything that still waits, as this node stops leading.
    pub fn close(mut self, cx: &mut Context) {
        self.appends.abandon(cx);
        self.changes.abandon(cx);
        self.roll_calls.abandon(cx);
        self.read_index.abandon(cx);
    }
}
