//! A leader's followers, and what a quorum of them has reached.
//!
//! While a change of the record is pending, a quorum means both the old one and the new one.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{Offset, Position};
use log_segment::Error;

use super::appends::Appends;
use super::feed::Feed;
use super::progress::Progress;
use crate::protocol::bugs::Bug;
use crate::protocol::context::Context;
use crate::protocol::history::{History, Relation};
use crate::protocol::message::{Fetch, Health, Sender, SnapshotChunk};
use crate::protocol::record::{CommitRule, NodeId, Standing};
use crate::protocol::snapshot::OpenSnapshot;

/// The least position that holds this epoch's marker and everything committed.
pub(super) fn committed(cx: &Context) -> Position {
    Position::new(cx.epoch(), cx.mark())
}

pub(in crate::protocol) struct Followers {
    members: BTreeMap<NodeId, (Progress, Feed)>,
    /// The leader's epochs, which do not change while it leads.
    history: History,
    /// Rises with each heartbeat. A follower that echoes it was still following after it began.
    round: u64,
}

impl Followers {
    pub(super) fn new(cx: &Context) -> Self {
        let mut followers = Self { members: BTreeMap::new(), history: cx.log.history(), round: 1 };
        followers.on_record(cx);
        followers
    }

    /// Forgets all that was reported by directories which are no longer members.
    pub(super) fn on_record(&mut self, cx: &Context) {
        let members = &cx.record().members;
        let stays = |id, known: &Progress| {
            members.get(&id).is_some_and(|member| member.identity == known.identity())
        };
        self.members.retain(|id, (known, _)| stays(*id, known));
        for (&id, member) in members.iter().filter(|(id, _)| **id != cx.id()) {
            let fresh = || (Progress::new(cx, id, member.identity), Feed::new(cx.now, id));
            self.members.entry(id).or_insert_with(fresh);
        }
    }

    pub fn get(&self, id: NodeId) -> Option<&Progress> {
        self.members.get(&id).map(|(progress, _)| progress)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Progress> {
        self.members.values().map(|(progress, _)| progress)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Progress> {
        self.members.values_mut().map(|(progress, _)| progress)
    }

    /// Starts a round of heartbeats, and returns its number.
    pub(super) fn start_round(&mut self) -> u64 {
        self.round += 1;
        self.round
    }

    /// Keeps the leader awake until this follower has echoed a new round.
    pub fn challenge(&mut self, id: NodeId) {
        let round = self.start_round();
        self.members.get_mut(&id).into_iter().for_each(|(progress, _)| progress.owe(round));
    }

    /// As [`Self::challenge`], with the round that the next heartbeat starts. A round that each fetch
    /// started would bring a fetch from every follower, and so ever more of both.
    pub(super) fn challenge_later(&mut self, id: NodeId) {
        let round = self.round + 1;
        self.members.get_mut(&id).into_iter().for_each(|(progress, _)| progress.owe(round));
    }

    pub fn on_reachable(&mut self, cx: &Context, id: NodeId) {
        self.members.get_mut(&id).into_iter().for_each(|(progress, _)| progress.on_reachable(cx));
        self.challenge(id);
    }

    /// The newest round that a commit quorum has echoed.
    pub(super) fn confirmed_round(&self, cx: &Context) -> u64 {
        agreed(cx, |id| self.get(id).map_or(self.round, Progress::round))
    }

    /// What a member, this one too, has synced of this epoch.
    pub fn synced(&self, cx: &Context, id: NodeId) -> Position {
        match self.get(id) {
            Some(follower) => follower.synced(),
            None if id == cx.id() => cx.log.synced(),
            None => Position::default(),
        }
    }

    /// The least of an offset that every admitted member reports, this one too.
    pub(super) fn least(&self, cx: &Context, of: impl Fn(Health) -> Offset) -> Offset {
        let admitted = self.iter().filter(|follower| follower.identity().is_some());
        admitted.map(|follower| of(follower.health())).fold(of(cx.health()), Offset::min)
    }

    /// How the log of a fetch's sender stands to this one.
    pub(super) fn relate(&self, cx: &Context, fetch: &Fetch) -> Relation {
        match self.history.relate(fetch.received, cx.log.position().offset) {
            // It has committed entries of a forgotten epoch where this log has those of later ones.
            // They were written outside the cluster, and a snapshot must not replace them.
            Relation::Forgotten if fetch.mark > cx.log.first_offset() => {
                Relation::Diverged(Position::new(cx.epoch(), Offset(0)))
            }
            relation => relation,
        }
    }

    /// Takes a fetch from an admitted member.
    pub(super) fn on_fetch(&mut self, cx: &mut Context, sender: Sender, fetch: &Fetch) {
        let (end, relation) = (cx.log.position(), self.relate(cx, fetch));
        let Some((progress, feed)) = self.members.get_mut(&sender.id) else { return };
        if !progress.on_fetch(cx, sender.version, fetch) || !feed.on_fetch(cx, fetch, relation) {
            return;
        }
        let mut held = fetch.synced.min(fetch.received);
        if cx.config.planted(Bug::CountUnsynced) {
            held = fetch.received;
        }
        if cx.config.planted(Bug::MarkBeforeMarker) {
            held.epoch = end.epoch;
        }
        if held.epoch == end.epoch {
            progress.on_synced(cx, held);
        }
        if cx.record().counts(sender.id) {
            // The last leader may have told this follower a higher mark than it told this node.
            cx.raise_mark(fetch.mark.min(fetch.received.offset));
        }
    }

    pub fn on_activity(&mut self, cx: &Context, id: NodeId) {
        if let Some((progress, feed)) = self.members.get_mut(&id) {
            progress.on_activity(cx);
            feed.on_activity(cx.now);
        }
    }

    pub fn on_read(
        &mut self,
        cx: &mut Context,
        id: NodeId,
        after: Position,
        result: Result<(Bytes, Position), Error>,
    ) {
        if let Some((_, feed)) = self.members.get_mut(&id) {
            feed.on_read(cx, self.round, after, result);
        }
    }

    pub fn on_chunk_read(
        &mut self,
        cx: &mut Context,
        id: NodeId,
        result: Result<(Arc<OpenSnapshot>, SnapshotChunk), Error>,
    ) {
        if let Some((_, feed)) = self.members.get_mut(&id) {
            feed.on_chunk_read(cx, result);
        }
    }

    /// Sends each follower that is fetching what it lacks.
    pub(super) fn feed(&mut self, cx: &mut Context, appends: &Appends) {
        for (progress, feed) in self.members.values_mut() {
            if progress.is_polling(cx) {
                feed.advance(cx, appends, self.round);
            }
        }
    }

    /// The follower that could take over soonest.
    pub fn successor(&self, cx: &Context) -> Option<&Progress> {
        let fit = self.iter().filter(|follower| follower.can_succeed(cx));
        fit.max_by_key(|follower| (!follower.wants_checkpoint(), follower.synced()))
    }

    /// Why a follower is behind or unwell, in words for an operator.
    pub fn why_behind(&self, cx: &Context, id: NodeId) -> Option<String> {
        let (follower, feed) = self.members.get(&id)?;
        let lacks = cx.log.position().offset - follower.received().offset;
        Some(match cx.record().members.get(&id)?.standing {
            _ if follower.identity().is_none() => "it has not joined yet".into(),
            _ if !follower.is_polling(cx) => "it is not fetching".into(),
            _ if !follower.is_alive(cx) => "it fetches but does not hear the leader".into(),
            _ if !follower.is_present(cx) => "it did not answer in time".into(),
            _ if !follower.health().is_fit() => follower.health().problem()?.into(),
            _ if feed.is_sending_snapshot() => "it is receiving the checkpoint".into(),
            Standing::Learner => format!("it is new and catching up, {lacks} entries behind"),
            Standing::Replacing => {
                format!("it was wiped and is catching up, {lacks} entries behind")
            }
            _ if !follower.keeps_up(cx) => {
                let seconds = follower.lag(cx).as_secs();
                format!("it has not caught up for {seconds} s, and is {lacks} entries behind")
            }
            _ if !cx.record().counts(id) => "it has not rejoined the in-sync set yet".into(),
            Standing::Voter => return None,
        })
    }
}

/// The greatest value that the stored quorum and any proposed one have both reached.
pub(super) fn agreed<T: Ord + Copy + Default>(cx: &Context, reached: impl Fn(NodeId) -> T) -> T {
    let stored = cx.record().agreed(&reached);
    let Some(proposal) = cx.records.proposal() else { return stored };
    let proposed = proposal.record.agreed(&reached);
    if cx.config.planted(Bug::ShrinkBeforeStored) && cx.record().commit == CommitRule::InSync {
        return proposed;
    }
    stored.min(proposed)
}
