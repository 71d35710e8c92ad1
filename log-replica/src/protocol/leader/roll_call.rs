//! Makes a leader's report of its followers newer than the question that asked for it.
//!
//! A follower that was stopped and wiped a moment ago still looks healthy in the leader's memory.
//! A script that trusted such a report would go on to the next node, and lose the quorum.

use std::collections::VecDeque;
use std::time::Duration;

use super::followers::Followers;
use super::progress::Progress;
use crate::protocol::action::{Reply, RequestId};
use crate::protocol::context::Context;

/// The longest wait for a follower. A client gives a node a second to report.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct RollCalls {
    /// Each with the round that it waits for, and when it was asked.
    open: VecDeque<(RequestId, u64, Duration)>,
}

impl RollCalls {
    /// `round` must not have been sent yet.
    pub fn add(&mut self, now: Duration, id: RequestId, round: u64) {
        self.open.push_back((id, round, now));
    }

    pub fn are_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Ends the calls that every live follower has answered, or that have waited long enough.
    pub fn answer(&mut self, cx: &mut Context, followers: &mut Followers) {
        while let Some(&(id, round, since)) = self.open.front() {
            let is_awaited =
                |follower: &Progress| follower.round() < round && follower.is_present(cx);
            let is_late = cx.since(since) >= PATIENCE.min(cx.config.failure_timeout);
            if !is_late && followers.iter().any(is_awaited) {
                return;
            }
            followers.iter_mut().for_each(|follower| follower.owe(round));
            cx.reply(id, Ok(Reply::Done));
            self.open.pop_front();
        }
    }

    pub fn abandon(self, cx: &mut Context) {
        self.open.into_iter().for_each(|(id, ..)| cx.reply(id, Ok(Reply::Done)));
    }
}
