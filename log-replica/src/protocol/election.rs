//! Choosing a leader, in three steps.
//!
//! 1. A [`PreVote`] asks whether the others have lost the leader too. It changes nothing, so a
//!    node that is merely cut off disturbs nobody.
//! 2. The node takes the next epoch from the coordinator, and is a [`Candidate`].
//! 3. Members sync the new epoch as their fence and then fetch from it. When enough of them have
//!    logs no greater than its own, it holds everything committed, and writes its marker.
//!
//! Only the last two matter for safety.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use log_core::Position;

use super::context::Context;
use super::job::Write;
use super::message::{Body, Dated, Fetch, PreVoteReply, Sender};
use super::record::{CommitRule, NodeId};

/// How many times a pre-vote asks in quick succession.
const QUICK_ROUNDS: u32 = 8;

/// Asks the coordinator for the next epoch.
pub(super) fn campaign(cx: &mut Context) {
    if cx.records.proposal().is_none() && cx.can_lead() {
        let mut record = cx.record().clone();
        // A cluster that was formed from a local log can hold epochs above the record's.
        record.epoch = record.epoch.max(cx.log.position().epoch).next();
        record.owner = Some(cx.as_owner());
        cx.propose(record);
    }
}

/// A follower's search for others that have no leader.
#[derive(Default)]
pub(super) struct PreVote {
    /// Each with whether its sender is an admitted voter, and when it came.
    replies: BTreeMap<NodeId, Dated<(PreVoteReply, bool)>>,
    asked_at: Option<Duration>,
    rounds: u32,
    /// Since when enough members have been without a leader.
    quorum_since: Option<Duration>,
}

impl PreVote {
    pub fn on_reply(&mut self, cx: &Context, sender: Sender, reply: PreVoteReply) {
        let record = cx.record();
        let is_voter = record.admits(sender.id, sender.identity) && record.is_voter(sender.id);
        self.replies.insert(sender.id, ((reply, is_voter), cx.now));
    }

    pub fn has_heard(&self, id: NodeId) -> bool {
        self.replies.contains_key(&id)
    }

    pub fn forget(&mut self, id: NodeId) {
        self.replies.remove(&id);
    }

    /// Whether to ask often: if the leader has just died, the others are about to notice.
    pub fn needs_fine_timer(&self) -> bool {
        self.rounds < QUICK_ROUNDS
    }

    pub fn advance(&mut self, cx: &mut Context) {
        let timeout = cx.config.failure_timeout;
        let pause = cx.config.heartbeat() / if self.needs_fine_timer() { 4 } else { 1 };
        if self.asked_at.is_none_or(|at| cx.since(at) >= pause) {
            self.asked_at = Some(cx.now);
            self.rounds = self.rounds.saturating_add(1);
            self.replies.retain(|_, (_, at)| cx.since(*at) < timeout / 2);
            for id in cx.peers() {
                cx.send(id, Body::PreVote);
            }
        }
        let Some(delay) = self.delay(cx) else {
            self.quorum_since = None;
            // There may be a leader again. If we had asked for an epoch and went on asking, a late
            // success would depose it.
            cx.records.withdraw();
            return;
        };
        if cx.since(*self.quorum_since.get_or_insert(cx.now)) >= delay {
            campaign(cx);
        }
    }

    /// How long to let others go first, or `None` if this node should not campaign.
    fn delay(&self, cx: &Context) -> Option<Duration> {
        let (record, own) = (cx.record(), cx.log.position());
        let replies =
            || self.replies.iter().map(|(&id, &((reply, is_voter), _))| (id, reply, is_voter));
        if !cx.can_lead() || replies().any(|(_, reply, _)| reply.has_leader) {
            return None;
        }
        let votes = 1 + match record.commit {
            CommitRule::Majority => {
                replies().filter(|&(_, reply, is_voter)| is_voter && reply.position <= own).count()
            }
            // Here the reply need not vouch for our log. It shows only that the member is alive to
            // join the in-sync set, which a wiped one can also do.
            CommitRule::InSync => record.seats().filter(|&id| self.has_heard(id)).count(),
        };
        if votes < record.quorum() {
            return None;
        }
        let preferred = &cx.config.preferred;
        let place = |id| preferred.iter().position(|it| *it == id).unwrap_or(usize::MAX);
        let rank = |position, id| (position, Reverse(place(id)), Reverse(id));
        let better = replies().filter(|&(id, reply, _)| {
            reply.can_lead && rank(reply.position, id) > rank(own, cx.id())
        });
        // One that is preferred, and whose node is up, may only not have opened the log yet.
        let awaited = preferred.iter().take(place(cx.id())).filter(|&&id| {
            record.counts(id) && !self.has_heard(id) && !cx.addresses.is_unreachable(id)
        });
        let better = (better.count() + awaited.count()) as u32;
        // Without a majority of replies, we may be the ones who are cut off. Wait longer, so that a
        // leader that is still alive can remove us from the in-sync set before we depose it.
        let extra = if votes < record.majority() { 4 } else { 0 };
        Some(cx.config.failure_timeout / 2 * (better + extra))
    }
}

/// The owner of an epoch, until it knows whether it may lead.
pub(super) struct Candidate {
    since: Duration,
    announced_at: Option<Duration>,
    /// The first fetch of each fenced member, kept to be answered on winning.
    fetches: BTreeMap<NodeId, (Sender, Fetch)>,
    /// Whether a job is writing the marker.
    is_beginning: bool,
}

impl Candidate {
    pub fn new(cx: &Context) -> Self {
        Self { since: cx.now, announced_at: None, fetches: BTreeMap::new(), is_beginning: false }
    }

    pub fn on_fetch(&mut self, cx: &Context, sender: Sender, fetch: Fetch) {
        if cx.record().admits(sender.id, sender.identity) {
            self.fetches.insert(sender.id, (sender, fetch));
        }
    }

    pub fn take_fetches(&mut self) -> impl Iterator<Item = (Sender, Fetch)> + use<> {
        std::mem::take(&mut self.fetches).into_values()
    }

    /// The positions of the fenced voters.
    fn votes<'a>(&'a self, cx: &'a Context) -> impl Iterator<Item = Position> + 'a {
        let fetches = self.fetches.iter();
        fetches.filter_map(|(&id, (_, fetch))| cx.record().is_voter(id).then_some(fetch.received))
    }

    /// Moves the election on, or says why it is lost.
    pub fn advance(&mut self, cx: &mut Context) -> Result<(), &'static str> {
        let heartbeat = cx.config.heartbeat();
        if self.announced_at.is_none_or(|at| cx.since(at) >= heartbeat) {
            self.announced_at = Some(cx.now);
            for id in cx.peers() {
                if !self.fetches.contains_key(&id) {
                    cx.send_record(id);
                }
                cx.send(id, Body::Heartbeat { round: 0 });
            }
        }
        if !cx.can_lead() {
            return Err("it is not fit to lead");
        }
        // Our own position is final only once the fence is on disk: until then, a write for the
        // last leader may still be running.
        if self.is_beginning || !cx.is_fenced() || !cx.can_write() {
            return Ok(());
        }
        let own = cx.log.position();
        let votes = 1 + self.votes(cx).filter(|&position| position <= own).count();
        // Under `in-sync` every commit needed this node. So it holds them all, and now that it is
        // fenced the old leader can make no more. It needs no votes.
        if cx.record().commit == CommitRule::InSync || votes >= cx.record().majority() {
            self.is_beginning = true;
            cx.write(Write::Begin(cx.epoch()));
            return Ok(());
        }
        let waited = cx.since(self.since);
        if waited > heartbeat * 2 && self.votes(cx).any(|position| position > own) {
            return Err("another member has a greater log");
        }
        if waited > cx.config.disk_timeout.max(cx.config.failure_timeout) {
            return Err("too few members answered");
        }
        Ok(())
    }
}
