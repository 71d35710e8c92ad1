//! Passing leadership on: on request, before stopping, or because the leader needs help.
//!
//! The leader takes no more appends, waits until the successor has its whole log, and tells it to
//! campaign. The election is an ordinary one, so a transfer can waste time but lose nothing.

use std::time::Duration;

use log_core::Epoch;
use log_segment::ErrorKind;

use super::action::{Reply, RequestId};
use super::context::Context;
use super::message::Body;
use super::record::NodeId;

/// Why leadership is moving, and so what to answer.
pub(super) enum Cause {
    Asked(RequestId),
    Stopping(RequestId),
    /// The leader is to be removed, which only its successor can do.
    Removal(RequestId),
    /// The leader's disk is full, or it needs another member's checkpoint.
    Unwell,
}

pub(super) struct Transfer {
    to: NodeId,
    cause: Cause,
    since: Duration,
    epoch: Epoch,
    told_at: Option<Duration>,
}

impl Transfer {
    pub fn new(cx: &Context, to: NodeId, cause: Cause) -> Self {
        Self { to, cause, since: cx.now, epoch: cx.epoch(), told_at: None }
    }

    pub fn successor(&self) -> NodeId {
        self.to
    }

    /// Tells the successor to campaign. It must hold the whole log, with no append left in doubt.
    pub fn send_timeout_now(&mut self, cx: &mut Context) {
        let pause = cx.config.heartbeat();
        if self.told_at.is_none_or(|at| cx.since(at) >= pause) {
            self.told_at = Some(cx.now);
            cx.send(self.to, Body::TimeoutNow);
        }
    }

    /// Whether the transfer is over, given who leads now. If so, it has been answered.
    pub fn settle(&self, cx: &mut Context, leader: Option<NodeId>) -> bool {
        let successor = leader.filter(|&id| id != cx.id());
        // Once the successor has taken its epoch, the rest of the election waits for disks.
        let for_disks =
            if cx.epoch() > self.epoch { cx.config.disk_timeout } else { Duration::ZERO };
        let is_late = cx.since(self.since) > cx.config.failure_timeout * 2 + for_disks;
        if successor.is_none() && !is_late && cx.failure().is_none() {
            return false;
        }
        cx.counters.transfers += u64::from(successor.is_some());
        match (&self.cause, successor) {
            (Cause::Unwell, _) => {}
            (&Cause::Stopping(id), Some(_)) => cx.reply(id, Ok(Reply::Done)),
            (&Cause::Asked(id), Some(new)) if new == self.to => cx.reply(id, Ok(Reply::Done)),
            (&Cause::Removal(id), Some(_)) => cx.reply(id, Err(cx.redirect(successor))),
            (&(Cause::Asked(id) | Cause::Stopping(id) | Cause::Removal(id)), _) => {
                let message = format!("member {} did not take over in time", self.to);
                cx.refuse(id, ErrorKind::Unavailable, message);
            }
        }
        true
    }
}
