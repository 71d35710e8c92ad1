//! Choosing a leader, in three steps.
//!
//! 1. A [`Canvass`] asks whether the others have lost the leader too. It changes nothing, so a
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
use super::message::{Body, Dated, Fetch, Sender, Stance};
use super::record::{CommitRule, NodeId};

/// How many times a canvass asks in quick succession.
const HURRIED_ROUNDS: u32 = 8;

/// Asks the coordinator for the next epoch.
pub(super) fn stand(cx: &mut Context) {
    if cx.proposal.is_none() && cx.can_lead() {
        let mut record = cx.record().clone();
        // A log that was adopted brings epochs of its own.
        record.epoch = record.epoch.max(cx.log.position().epoch).next();
        record.owner = Some(cx.as_owner());
        cx.propose(record);
    }
}

/// A follower's search for others that have no leader.
#[derive(Default)]
pub(super) struct Canvass {
    stances: BTreeMap<NodeId, Dated<(Stance, bool)>>,
    asked_at: Option<Duration>,
    rounds: u32,
    /// Since when enough members have been without a leader.
    ripe_since: Option<Duration>,
}

impl Canvass {
    pub fn on_stance(&mut self, cx: &Context, sender: Sender, stance: Stance) {
        let record = cx.record();
        let is_voter = record.admits(sender.id, sender.identity) && record.is_voter(sender.id);
        self.stances.insert(sender.id, ((stance, is_voter), cx.now));
    }

    pub fn has_heard(&self, id: NodeId) -> bool {
        self.stances.contains_key(&id)
    }

    pub fn forget(&mut self, id: NodeId) {
        self.stances.remove(&id);
    }

    /// Whether to ask often: if the leader has just died, the others are about to notice.
    pub fn is_hurried(&self) -> bool {
        self.rounds < HURRIED_ROUNDS
    }

    pub fn advance(&mut self, cx: &mut Context) {
        let timeout = cx.config.failure_timeout;
        let pause = cx.config.heartbeat() / if self.is_hurried() { 4 } else { 1 };
        if self.asked_at.is_none_or(|at| cx.since(at) >= pause) {
            self.asked_at = Some(cx.now);
            self.rounds = self.rounds.saturating_add(1);
            self.stances.retain(|_, (_, at)| cx.since(*at) < timeout / 2);
            for id in cx.peers() {
                cx.send(id, Body::Probe);
            }
        }
        let Some(delay) = self.delay(cx) else {
            self.ripe_since = None;
            // The swap may still happen, but asking for it again could depose a sound leader.
            cx.proposal = None;
            return;
        };
        if cx.since(*self.ripe_since.get_or_insert(cx.now)) >= delay {
            stand(cx);
        }
    }

    /// How long to let others go first, or `None` if this node should not stand.
    fn delay(&self, cx: &Context) -> Option<Duration> {
        let (record, own) = (cx.record(), cx.log.position());
        let stances = || self.stances.iter().map(|(&id, &((s, v), _))| (id, s, v));
        if !cx.can_lead() || stances().any(|(_, stance, _)| stance.has_leader) {
            return None;
        }
        let backers = 1 + match record.commit {
            CommitRule::Majority => stances()
                .filter(|&(_, stance, is_voter)| is_voter && stance.position <= own)
                .count(),
            // Any seat can refill the in-sync set, a wiped one too.
            CommitRule::InSync => record.seats().filter(|&id| self.has_heard(id)).count(),
        };
        if backers < record.quorum() {
            return None;
        }
        let rank = |position, id| (position, Reverse(id));
        let better = stances()
            .filter(|&(id, s, _)| s.can_lead && rank(s.position, id) > rank(own, cx.id()))
            .count() as u32;
        // A minority may be the part that is cut off. A live leader gets time to drop it.
        let doubt = if backers < record.majority() { 4 } else { 0 };
        Some(cx.config.failure_timeout / 2 * (better + doubt))
    }
}

/// The owner of an epoch, until it knows whether it may lead.
pub(super) struct Candidate {
    since: Duration,
    announced_at: Option<Duration>,
    /// The first fetch of each fenced member, kept to be answered on winning.
    pub fetches: BTreeMap<NodeId, (Sender, Fetch)>,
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
                cx.send(id, Body::Beat { round: 0 });
            }
        }
        if !cx.can_lead() {
            return Err("it is not fit to lead");
        }
        // With the fence on disk, every write of an older epoch has finished.
        if self.is_beginning || !cx.is_fenced() || !cx.can_write() {
            return Ok(());
        }
        let own = cx.log.position();
        let backers = 1 + self.votes(cx).filter(|&position| position <= own).count();
        // Under `in-sync` no commit passes this node by, so its own fence is enough.
        if cx.record().commit == CommitRule::InSync || backers >= cx.record().majority() {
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
