//! Passing leadership on: on request, before stopping, or because the leader needs help.
//!
//! The leader takes no more appends, waits until the heir has its whole log, and tells it to
//! stand. The election is an ordinary one, so a transfer can waste time but lose nothing.

use std::time::Duration;

use log_core::Epoch;
use log_segment::ErrorKind;

use super::action::{Refusal, Reply, RequestId};
use super::context::Context;
use super::leader::Leader;
use super::message::Body;
use super::record::NodeId;

/// Why leadership is moving, and so what to answer.
pub(super) enum Cause {
    Asked(RequestId),
    Stopping(RequestId),
    /// The leader is to be removed, which only its heir can do.
    Removal(RequestId),
    /// The leader's disk is full, or it needs another member's checkpoint.
    Ailing,
}

pub(super) struct Transfer {
    to: NodeId,
    cause: Cause,
    since: Duration,
    epoch: Epoch,
    told_at: Option<Duration>,
}

impl Leader {
    fn is_fit_heir(&self, cx: &Context, id: NodeId) -> bool {
        let follower = self.followers.get(&id);
        cx.record().counts(id)
            && follower.is_some_and(|follower| {
                let is_near = follower.lag.time(cx.now) < cx.config.failure_timeout;
                follower.condition.is_fit() && follower.is_alive(cx) && is_near
            })
    }

    /// The follower that could take over soonest.
    pub fn heir(&self, cx: &Context) -> Option<NodeId> {
        let fit = self.followers.values().filter(|f| self.is_fit_heir(cx, f.id));
        fit.max_by_key(|follower| (!follower.wants_checkpoint, follower.synced)).map(|f| f.id)
    }

    /// Checks the heir that an operator has named.
    pub fn check_heir(&self, cx: &Context, id: NodeId) -> Result<NodeId, Refusal> {
        if !cx.record().members.contains_key(&id) {
            let message = format!("{id} is not a member of the group");
            return Err(Refusal::new(ErrorKind::InvalidInput, message));
        }
        if !self.is_fit_heir(cx, id) {
            let why = self.why_behind(cx, id);
            let why = why.as_deref().unwrap_or("it has not caught up");
            let message = format!("member {id} cannot lead now: {why}");
            return Err(Refusal::new(ErrorKind::Unavailable, message));
        }
        Ok(id)
    }
}

impl Transfer {
    pub fn new(cx: &Context, to: NodeId, cause: Cause) -> Self {
        Self { to, cause, since: cx.now, epoch: cx.epoch(), told_at: None }
    }

    /// Tells the heir to stand, once no append is left in doubt.
    pub fn push(&mut self, cx: &mut Context, leader: &Leader) {
        let end = cx.log.position();
        let is_ready = leader.appends.are_all_stored()
            && leader.synced(cx, self.to) == end
            && cx.mark == end.offset;
        let pause = cx.config.heartbeat();
        if is_ready && self.told_at.is_none_or(|at| cx.since(at) >= pause) {
            self.told_at = Some(cx.now);
            cx.send(self.to, Body::TakeOver);
        }
    }

    /// Whether the transfer is over, given who leads now. If so, it has been answered.
    pub fn settle(&self, cx: &mut Context, leader: Option<NodeId>) -> bool {
        let successor = leader.filter(|&id| id != cx.id());
        // Once the heir has taken its epoch, the rest of the election waits for disks.
        let for_disks =
            if cx.epoch() > self.epoch { cx.config.disk_timeout } else { Duration::ZERO };
        let is_late = cx.since(self.since) > cx.config.failure_timeout * 2 + for_disks;
        if successor.is_none() && !is_late && cx.failure.is_none() {
            return false;
        }
        cx.counters.transfers += u64::from(successor.is_some());
        match (&self.cause, successor) {
            (Cause::Ailing, _) => {}
            (&Cause::Stopping(id), Some(_)) => cx.reply(id, Ok(Reply::Done)),
            (&Cause::Asked(id), Some(new)) if new == self.to => cx.reply(id, Ok(Reply::Done)),
            (&Cause::Removal(id), Some(_)) => cx.reply(id, Err(redirect(cx, successor))),
            (&(Cause::Asked(id) | Cause::Stopping(id) | Cause::Removal(id)), _) => {
                let message = format!("member {} did not take over in time", self.to);
                cx.refuse(id, ErrorKind::Unavailable, message);
            }
        }
        true
    }
}

/// Sends a caller on to the leader.
pub(super) fn redirect(cx: &Context, leader: Option<NodeId>) -> Refusal {
    let address = |id| Some((id, cx.addresses.get(id)?.to_string()));
    Refusal::NotLeader { leader: leader.and_then(address) }
}
