//! Following the owner of the current epoch.
//!
//! A follower speaks to it only once the epoch is on its disk as a fence, takes only batches that
//! continue its log exactly, and cuts only what the leader shows not to be in its own log.

use std::collections::VecDeque;
use std::time::Duration;

use log_core::{Offset, Position};
use log_segment::{CheckpointWriter, Error};

use super::bugs::Bug;
use super::context::Context;
use super::job::Write;
use super::message::{Body, Entries, Fetch, Health};
use super::record::NodeId;
use super::snapshot::Download;
use super::trash::Guarded;

/// The most messages that wait for a blocking write. Their bytes are bounded by the leader.
const INBOX: usize = 4096;

pub(super) struct Follower {
    /// The owner of the epoch, unless it is known not to lead.
    leader: Option<NodeId>,
    download: Download,
    heard_at: Option<Duration>,
    /// Whether the owner has shown that it won its election.
    is_confirmed: bool,
    /// Whether this log is known to be a prefix of the leader's.
    is_matched: bool,
    /// Names the stream that this follower wants. A new one makes the leader start again.
    session: u64,
    session_at: Duration,
    /// The newest round of heartbeats heard, which each fetch echoes.
    round: u64,
    inbox: VecDeque<Entries>,
    /// Where to cut a diverged tail, as soon as the disk is free.
    cut: Option<Position>,
    leader_mark: Offset,
    /// After a refused write, when to try again.
    resume_at: Option<Duration>,
    /// When the last fetch left, and the synced position in it. `None`: one is due.
    reported: Option<(Duration, Position)>,
    /// The mark and the health in it.
    reported_state: (Offset, Health),
}

impl Follower {
    /// Follows the owner of the newest epoch. One that has only just taken it is presumed alive for
    /// a failure timeout, and any other only once it has been heard.
    pub fn new(cx: &mut Context, is_new_epoch: bool) -> Self {
        let leader = cx.record().owner().filter(|&id| id != cx.id());
        let mut cut = None;
        if cx.config.planted(Bug::TruncateToMark) {
            let end = cx.log.position();
            let mark = Position::new(end.epoch, cx.mark());
            cut = (mark < end).then(|| cx.log.history().cut_for(mark, end.offset)).flatten();
        }
        Self {
            leader,
            download: Download::default(),
            heard_at: is_new_epoch.then_some(cx.now),
            is_confirmed: false,
            is_matched: false,
            session: cx.unique(),
            session_at: cx.now,
            round: 0,
            inbox: VecDeque::new(),
            cut,
            leader_mark: Offset(0),
            resume_at: None,
            reported: None,
            reported_state: Default::default(),
        }
    }

    /// Whether the owner of the epoch seems to be alive and willing.
    pub fn has_leader(&self, cx: &Context) -> bool {
        // A supervised leader may sleep for as long as its node is up.
        let may_sleep = cx.config.is_supervised && self.is_confirmed;
        let is_recent = |at| may_sleep || cx.since(at) < cx.config.silence();
        self.leader.is_some_and(|id| !cx.addresses.is_unreachable(id))
            && self.heard_at.is_some_and(is_recent)
    }

    /// Whether there is nothing to do until the leader sends more. The leader stays awake until
    /// it has heard so, which covers a report that is lost.
    pub fn is_idle(&self, cx: &Context) -> bool {
        self.confirmed_leader(cx).is_some()
            && self.is_current(cx)
            && self.inbox.is_empty()
            && self.cut.is_none()
            && self.resume_at.is_none()
            && self.download.progress().is_none()
    }

    /// Takes the owner for gone until it is heard again.
    pub fn doubt_leader(&mut self) {
        self.heard_at = None;
    }

    pub fn follows(&self, id: NodeId) -> bool {
        self.leader == Some(id)
    }

    pub fn confirmed_leader(&self, cx: &Context) -> Option<NodeId> {
        self.leader.filter(|_| self.is_confirmed && self.has_leader(cx))
    }

    /// The owner, if it was heard from and has not resigned.
    pub fn lost_leader(&self) -> Option<NodeId> {
        self.leader.filter(|_| self.heard_at.is_some())
    }

    /// Whether this log has all that the leader has said is committed.
    pub fn is_current(&self, cx: &Context) -> bool {
        self.is_matched && cx.log.position().offset >= self.leader_mark
    }

    /// Takes a message from the owner of the current epoch.
    pub fn on_message(&mut self, cx: &mut Context, body: Body) {
        self.heard_at = Some(cx.now);
        self.is_confirmed |= !matches!(body, Body::Heartbeat { round: 0 });
        match body {
            Body::Heartbeat { round } => self.on_round(round),
            Body::Entries(entries) => {
                self.on_round(entries.round);
                self.leader_mark = self.leader_mark.max(entries.mark);
                cx.limits.applied_by_all = entries.applied;
                if self.resume_at.is_none() && self.inbox.len() < INBOX {
                    self.inbox.push_back(entries);
                }
            }
            Body::Diverged { of, at } if !cx.is_rewriting() && of == cx.log.position() => {
                self.on_diverged(cx, of, at);
            }
            Body::Snapshot(chunk) if self.resume_at.is_none() => self.download.on_chunk(cx, chunk),
            Body::Resigned => self.leader = None,
            _ => {}
        }
    }

    /// Takes the news that a large message is on its way from the leader, or to it.
    pub fn on_activity(&mut self, cx: &Context) {
        self.heard_at = self.heard_at.map(|_| cx.now);
    }

    fn on_round(&mut self, round: u64) {
        if round > self.round {
            self.round = round;
            self.report_soon();
        }
    }

    fn on_diverged(&mut self, cx: &mut Context, end: Position, at: Position) {
        let cut = cx.log.history().cut_for(at, end.offset);
        self.cut = cut.filter(|cut| cut.offset >= cx.mark() && *cut < end);
        if self.cut.is_none() {
            cx.fail_as_forked();
        }
    }

    pub fn report_soon(&mut self) {
        self.reported = None;
    }

    pub fn on_chunk_written(&mut self, snapshot: u64, writer: Option<Guarded<CheckpointWriter>>) {
        self.download.on_written(snapshot, writer);
    }

    /// Starts over, now that a job has cut or replaced the log.
    pub fn on_log_replaced(&mut self, cx: &mut Context) {
        self.download = Download::default();
        self.restart(cx);
    }

    /// Asks the leader to send again from where the log ends.
    fn restart(&mut self, cx: &mut Context) {
        (self.session, self.session_at) = (cx.unique(), cx.now);
        self.inbox.clear();
        self.report_soon();
    }

    /// Takes no data for a while, after the store has refused some.
    pub fn pause(&mut self, cx: &Context, error: &Error) {
        tracing::warn!(%error, "cannot store what the leader sent");
        self.resume_at = Some(cx.now + cx.config.failure_timeout);
        self.download = Download::default();
        self.inbox.clear();
        self.report_soon();
    }

    pub fn advance(&mut self, cx: &mut Context) {
        let Some(leader) = self.leader.filter(|_| cx.is_fenced()) else {
            return;
        };
        if !cx.record().members.contains_key(&cx.id()) {
            return;
        }
        if is_outdated(cx) || cx.is_emptying() {
            if cx.can_write() {
                cx.write(Write::Reset);
            }
            return;
        }
        if self.resume_at.take_if(|at| *at <= cx.now).is_some() {
            self.restart(cx);
        }
        // A leader that finds nothing missing falls asleep, also if its first answer was lost.
        let is_overdue = !self.is_matched && cx.since(self.session_at) > cx.config.failure_timeout;
        if cx.config.is_supervised && is_overdue && self.download.progress().is_none() {
            self.restart(cx);
        }
        if let Some(cut) = self.cut.take_if(|_| cx.can_write()) {
            cx.write(Write::Cut(cut));
        }
        if self.download.advance(cx) {
            self.report_soon();
        }
        self.take_entries(cx);
        if self.is_matched && !cx.is_rewriting() {
            cx.raise_mark(self.leader_mark.min(cx.log.position().offset));
        }
        self.report(cx, leader);
    }

    fn take_entries(&mut self, cx: &mut Context) {
        while !cx.is_rewriting() && self.cut.is_none() && !cx.health().hung {
            let Some(mut entries) = self.inbox.pop_front() else {
                return;
            };
            let end = cx.log.position();
            if entries.after != end {
                if entries.after > end && entries.session == self.session {
                    self.restart(cx);
                }
                continue;
            }
            self.is_matched = true;
            if entries.batches.is_empty() {
                continue;
            }
            if !cx.wants_checkpoint() {
                self.download = Download::default();
            }
            let taken = cx.log.try_submit_encoded(&entries.batches);
            if !matches!(taken, Ok(0)) {
                cx.note_write(&taken);
            }
            entries.batches = match taken {
                Ok(taken) if taken == entries.batches.len() => continue,
                Ok(taken) => entries.batches.slice(taken..),
                Err(error) => return self.pause(cx, &error),
            };
            if cx.can_write() {
                return cx.write(Write::Append(entries.batches));
            }
            return self.inbox.push_front(Entries { after: cx.log.position(), ..entries });
        }
    }

    fn report(&mut self, cx: &mut Context, leader: NodeId) {
        let synced = cx.log.synced();
        let patience = cx.config.heartbeat() * 3 / 2;
        let is_fresh = |(at, reported)| reported == synced && cx.since(at) < patience;
        // Without heartbeats, the leader would not learn that the mark has reached the end.
        let has_news = || {
            let ((mark, health), now) = (self.reported_state, cx.health());
            mark < cx.mark() && cx.mark() == cx.log.position().offset
                || Health { applied: health.applied, ..now } != health
        };
        if self.reported.is_some_and(is_fresh) && !(cx.config.is_supervised && has_news()) {
            return;
        }
        self.reported = Some((cx.now, synced));
        self.reported_state = (cx.mark(), cx.health());
        let fetch = Fetch {
            session: self.session,
            round: self.round,
            received: cx.log.position(),
            synced,
            mark: cx.mark(),
            download: self.download.progress(),
            is_stranded: cx.wants_checkpoint(),
            health: cx.health(),
        };
        cx.send(leader, Body::Fetch(fetch));
    }
}

/// Whether this log comes from outside the cluster, a backup say, and ends before tombstones that
/// may be gone. It could hold values that nothing would ever delete, so it must start over.
fn is_outdated(cx: &Context) -> bool {
    !cx.is_admitted()
        && cx.log.position().offset > Offset(0)
        && cx.mark() < cx.record().tombstones_below
}
