//! Leading one epoch: feeding the followers and moving the mark.
//!
//! The mark is what a commit quorum has synced *of this epoch*, so it stands still until the
//! marker is held. While a change of the record is pending, it needs both the old quorum and the
//! new one.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use log_core::{Offset, Position};
use log_segment::{Error, ErrorKind};

use super::action::{Refusal, Reply, RequestId};
use super::appends::Appends;
use super::bugs::Bug;
use super::context::Context;
use super::history::{History, Relation};
use super::job::Work;
use super::mark::MarkRecorder;
use super::membership::Changes;
use super::message::{Body, Fetch, Sender};
use super::progress::{Progress, Stream};
use super::record::{CommitRule, NodeId};
use super::roll_call::RollCalls;

/// The most answers that may wait to be confirmed.
const MAX_CONFIRMATIONS: usize = 1 << 16;

/// An answer that is true only if this node still leads.
struct Confirmation {
    id: RequestId,
    round: u64,
    claim: Claim,
}

/// What a leader says only once it has confirmed that it leads.
pub(super) enum Claim {
    Mark,
    /// Where the log starts, or will start once the trims that have been asked for are done.
    Start,
    /// With the end of the log that it rests on.
    Refusal(Error, Offset),
}

pub(super) struct Leader {
    pub followers: BTreeMap<NodeId, Progress>,
    pub appends: Appends,
    pub changes: Changes,
    pub roll_calls: RollCalls,
    /// Whether a commit quorum has synced the marker.
    pub is_established: bool,
    /// Whether something has happened that may call for a change of the record.
    pub needs_review: bool,
    history: History,
    /// Rises with each heartbeat. A follower that echoes it was still following after it began.
    round: u64,
    confirmations: VecDeque<Confirmation>,
    damaged_since: Option<Duration>,
}

impl Leader {
    /// The leader of an epoch whose marker has just been written.
    pub fn new(cx: &Context) -> Self {
        let mut leader = Self {
            followers: BTreeMap::new(),
            appends: Appends::new(cx),
            changes: Changes::default(),
            roll_calls: RollCalls::default(),
            is_established: false,
            needs_review: true,
            history: cx.log.history(),
            round: 1,
            confirmations: VecDeque::new(),
            damaged_since: None,
        };
        leader.on_record(cx);
        leader
    }

    /// Forgets all that was reported by directories which are no longer members.
    pub fn on_record(&mut self, cx: &Context) {
        let members = &cx.record().members;
        self.followers
            .retain(|id, known| members.get(id).map(|m| m.identity) == Some(known.identity));
        for (&id, member) in members.iter().filter(|(id, _)| **id != cx.id()) {
            let fresh = || Progress::new(cx, id, member.identity);
            self.followers.entry(id).or_insert_with(fresh);
        }
        self.changes.on_record();
        self.needs_review = true;
    }

    pub fn on_fetch(&mut self, cx: &mut Context, sender: Sender, fetch: Fetch) {
        if !cx.record().admits(sender.id, sender.identity) {
            return self.admit(cx, sender);
        }
        let follower = self.followers.get_mut(&sender.id);
        let Some(follower) = follower.filter(|f| f.since_version <= sender.version) else {
            return;
        };
        follower.on_fetch(cx, &fetch);
        self.needs_review |= follower.has_forgotten;
        follower.stream.take_if(|s| s.session != fetch.session);
        let end = cx.log.position();
        match self.history.relate(fetch.received, end.offset) {
            Relation::Prefix => {}
            Relation::Diverged(at) => {
                let of = fetch.received;
                return cx.send(sender.id, Body::Diverged { of, at });
            }
            Relation::Forgotten => return follower.upload.request(cx, &fetch),
        }
        if follower.upload.is_needed_by(&fetch) {
            return follower.upload.request(cx, &fetch);
        }
        match fetch.is_stranded {
            true => follower.upload.request(cx, &fetch),
            false => follower.upload = Default::default(),
        }
        let stream = follower.stream.get_or_insert_with(|| Stream::new(&fetch));
        stream.on_fetch(&fetch);

        let mut held = fetch.synced.min(fetch.received);
        if cx.config.planted(Bug::CountUnsynced) {
            held = fetch.received;
        }
        if cx.config.planted(Bug::MarkBeforeMarker) {
            held.epoch = end.epoch;
        }
        if held.epoch == end.epoch {
            follower.synced = follower.synced.max(held);
            follower.lag.on_synced(cx.now, follower.synced, end);
        }
        if cx.record().counts(sender.id) {
            // It may have heard more from the last leader than this node did.
            cx.raise_mark(fetch.mark.min(fetch.received.offset));
        } else {
            self.needs_review = true;
        }
    }

    /// What a member has synced of this epoch.
    pub fn synced(&self, cx: &Context, id: NodeId) -> Position {
        match self.followers.get(&id) {
            Some(follower) => follower.synced,
            None if id == cx.id() => cx.log.synced(),
            None => Position::default(),
        }
    }

    /// The greatest value that the stored quorum and any proposed one have both reached.
    fn agreed<T: Ord + Copy + Default>(&self, cx: &Context, reached: impl Fn(NodeId) -> T) -> T {
        let stored = cx.record().agreed(&reached);
        let Some(proposal) = &cx.proposal else {
            return stored;
        };
        let proposed = proposal.record.agreed(&reached);
        if cx.config.planted(Bug::ShrinkBeforeStored) && cx.record().commit == CommitRule::InSync {
            return proposed;
        }
        stored.min(proposed)
    }

    fn commit(&mut self, cx: &mut Context) {
        let mut held = self.agreed(cx, |id| self.synced(cx, id)).min(cx.log.synced());
        if let Some(awaited) = self.awaited(cx) {
            held = held.min(awaited);
        }
        if held.epoch == cx.epoch() {
            self.is_established = true;
            cx.raise_mark(held.offset);
        }
    }

    /// Answers with `claim` once a quorum has echoed a round begun after now.
    pub fn confirm(&mut self, cx: &mut Context, id: RequestId, claim: Claim) {
        if self.confirmations.len() >= MAX_CONFIRMATIONS {
            return cx.refuse(id, ErrorKind::Unavailable, "too many requests are waiting");
        }
        self.confirmations.push_back(Confirmation { id, round: self.round + 1, claim });
    }

    /// Starts a round, and answers once the followers have echoed it or had time to.
    pub fn call_roll(&mut self, cx: &Context, id: RequestId) {
        self.round += 1;
        self.roll_calls.add(cx.now, id, self.round);
    }

    fn answer_confirmations(&mut self, cx: &mut Context) {
        let Some(newest) = self.confirmations.back() else {
            return;
        };
        self.round = self.round.max(newest.round);
        let echoed = |id| self.followers.get(&id).map_or(self.round, |f| f.round);
        let confirmed = self.agreed(cx, echoed);
        let is_ready = |waiting: &&Confirmation| {
            let is_committed = !matches!(waiting.claim, Claim::Refusal(_, end) if end > cx.mark);
            self.is_established && waiting.round <= confirmed && is_committed
        };
        let ready = self.confirmations.iter().take_while(is_ready).count();
        for Confirmation { id, claim, .. } in self.confirmations.drain(..ready) {
            let answer = match claim {
                Claim::Mark => Ok(Reply::Mark(cx.mark)),
                Claim::Start => Ok(Reply::Mark(self.changes.coming_start(cx))),
                Claim::Refusal(error, _) => Err(Refusal::Error(error)),
            };
            cx.reply(id, answer);
        }
    }

    pub fn advance(&mut self, cx: &mut Context, recorder: &MarkRecorder) {
        self.submit_queued(cx);
        self.commit(cx);
        if cx.failure.is_some() {
            return;
        }
        self.appends.answer(cx, self.is_established.then(|| recorder.acknowledgeable(cx)));
        if std::mem::take(&mut self.needs_review) || self.changes.is_staging() {
            self.review(cx);
        }
        self.changes.answer_trims(cx);
        self.answer_confirmations(cx);
        self.roll_calls.answer(cx, &mut self.followers);
        let end = cx.log.position();
        for follower in self.followers.values_mut() {
            if follower.is_polling(cx) {
                feed(cx, follower, &self.appends, self.round, end);
                follower.send_news(cx, self.round);
            }
        }
    }

    pub fn on_read(
        &mut self,
        cx: &mut Context,
        id: NodeId,
        after: Position,
        result: Result<(Bytes, Position), Error>,
    ) {
        let Some(follower) = self.followers.get_mut(&id) else {
            return;
        };
        follower.is_reading = false;
        if follower.stream.as_ref().is_some_and(|s| s.sent == after) {
            deliver(cx, follower, self.round, after, result);
        }
    }

    /// Runs once a heartbeat. Says why this node must stop leading, if it must.
    pub fn tick(&mut self, cx: &mut Context) -> Result<(), &'static str> {
        self.round += 1;
        self.needs_review = true;
        let admitted = self.followers.values().filter(|f| f.identity.is_some());
        cx.group_applied = admitted.fold(cx.applied, |least, f| least.min(f.condition.applied));
        for follower in self.followers.values() {
            if !follower.is_polling(cx) && self.round.is_multiple_of(2) {
                cx.send_record(follower.id);
            }
        }

        let timeout = cx.config.failure_timeout;
        let record = cx.record();
        let is_heard = |id: &NodeId| {
            let follower = self.followers.get(id);
            follower.is_none_or(|follower| {
                // A follower says nothing in a new epoch until its disk has taken the fence.
                let may_be_fencing = !self.is_established && !follower.has_fetched();
                let for_disk = if may_be_fencing { cx.config.disk_timeout } else { Duration::ZERO };
                follower.heard_within(cx, timeout.max(for_disk))
            })
        };
        if record.seats().filter(is_heard).count() < record.quorum() {
            return Err("too few members are fetching");
        }
        if record.seats().count() == 1 {
            return Ok(());
        }
        if cx.condition().hung {
            return Err("its disk hangs");
        }
        if cx.is_stranded() && self.heir(cx).is_some() {
            return Err("only a leader's checkpoint can carry it past its damage");
        }
        let waited = cx.proposal.as_ref().map(|p| cx.since(p.since));
        if waited > Some(timeout * 4) && !self.agreed(cx, |id| is_heard(&id)) {
            return Err("it cannot commit without the coordinator, which does not answer");
        }
        // Nobody else may have those entries, and nothing behind them can be sent.
        let blocks_commits = cx.damage.iter().any(|damage| damage.offsets.end > cx.mark);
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
        for Confirmation { id, .. } in self.confirmations {
            cx.reply(id, Err(Refusal::NotLeader { leader: None }));
        }
    }
}

/// Sends a follower what it lacks, as far as its window and its throttle allow.
fn feed(cx: &mut Context, follower: &mut Progress, appends: &Appends, round: u64, end: Position) {
    let max_bytes = cx.config.fetch_bytes;
    while !follower.is_reading && follower.retry_at <= cx.now {
        if follower.upload.is_requested() && follower.throttle.allows(cx, appends) {
            follower.is_reading = true;
            return follower.upload.read(cx, follower.id);
        }
        let Some(stream) = &follower.stream else { return };
        let after = stream.sent;
        if after >= end || !stream.has_room(cx) {
            return;
        }
        let is_recent = after.epoch == end.epoch && appends.is_recent(after.offset);
        if is_recent && let Some(read) = cx.log.read_recent(after, max_bytes) {
            deliver(cx, follower, round, after, Ok(read));
        } else if is_recent || after.offset >= cx.mark || follower.throttle.allows(cx, appends) {
            follower.is_reading = true;
            cx.start(Work::Read { epoch: end.epoch, peer: follower.id, after, max_bytes });
        } else {
            return;
        }
    }
}

fn deliver(
    cx: &mut Context,
    follower: &mut Progress,
    round: u64,
    after: Position,
    result: Result<(Bytes, Position), Error>,
) {
    match result {
        Ok((batches, end)) if end > after => {
            follower.throttle.spend(batches.len());
            follower.send(cx, round, batches, end);
        }
        Err(error) if error.kind() == ErrorKind::Gone => {
            follower.stream = None;
            follower.upload.require(after);
        }
        other => {
            if let Err(error) = other {
                tracing::warn!(follower = %follower.id, %error, "cannot read for a follower");
            }
            cx.damage = cx.log.damage();
            follower.retry_at = cx.now + cx.config.heartbeat();
        }
    }
}

/// The least position that holds this epoch's marker and everything committed.
pub(super) fn committed(cx: &Context) -> Position {
    Position::new(cx.epoch(), cx.mark)
}
