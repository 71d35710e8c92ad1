//! Answers that are true only if this node still leads, as in Raft's ReadIndex.
//!
//! A leader can be deposed without knowing it. So it starts a round of heartbeats after the
//! question has come, and answers once a commit quorum has echoed that round. No clock is trusted.

use std::collections::VecDeque;

use log_core::Offset;
use log_segment::{Error, ErrorKind};

use super::changes::Changes;
use super::followers::Followers;
use crate::protocol::action::{Refusal, Reply, RequestId};
use crate::protocol::context::Context;

/// The most answers that may wait to be confirmed.
const MAX_WAITING: usize = 1 << 16;

pub(super) enum Query {
    Mark,
    /// Where the log starts, or will start once the trims that have been asked for are done.
    Start,
    /// With the end of the log that it rests on, which must be committed first.
    Refusal(Error, Offset),
}

#[derive(Default)]
pub(super) struct ReadIndex {
    /// Those that have come since the last round was started for any.
    new: Vec<(RequestId, Query)>,
    /// Each with the round that it waits for.
    waiting: VecDeque<(RequestId, Query, u64)>,
}

impl ReadIndex {
    pub fn add(&mut self, cx: &mut Context, id: RequestId, answer: Query) {
        if self.new.len() + self.waiting.len() >= MAX_WAITING {
            return cx.refuse(id, ErrorKind::Unavailable, "too many requests are waiting");
        }
        self.new.push((id, answer));
    }

    pub fn is_idle(&self) -> bool {
        self.new.is_empty() && self.waiting.is_empty()
    }

    /// Starts one round for all the questions that have none yet.
    pub fn start_round(&mut self, followers: &mut Followers) {
        if !self.new.is_empty() {
            let round = followers.start_round();
            self.waiting.extend(self.new.drain(..).map(|(id, answer)| (id, answer, round)));
        }
    }

    /// Gives the answers that are confirmed. The leader's marker must be committed.
    pub fn answer(&mut self, cx: &mut Context, followers: &Followers, changes: &Changes) {
        if self.waiting.is_empty() {
            return;
        }
        let confirmed = followers.confirmed_round(cx);
        let is_ready = |(_, answer, round): &&(_, Query, u64)| {
            *round <= confirmed && !matches!(answer, Query::Refusal(_, end) if *end > cx.mark())
        };
        let ready = self.waiting.iter().take_while(is_ready).count();
        for (id, answer, _) in self.waiting.drain(..ready) {
            let result = match answer {
                Query::Mark => Ok(Reply::Mark(cx.mark())),
                Query::Start => Ok(Reply::Mark(changes.coming_start(cx))),
                Query::Refusal(error, _) => Err(Refusal::Error(error)),
            };
            cx.reply(id, result);
        }
    }

    pub fn abandon(self, cx: &mut Context) {
        for id in self.waiting.iter().map(|it| it.0).chain(self.new.iter().map(|it| it.0)) {
            cx.reply(id, Err(Refusal::NotLeader { leader: None }));
        }
    }
}
