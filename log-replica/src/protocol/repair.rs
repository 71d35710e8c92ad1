//! Finding damage, and mending it from any other member, with or without a leader.
//!
//! The store takes a batch only if its epoch and offset match its own history, which makes it the
//! very batch that was lost. So a peer need not be trusted to be up to date.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use log_core::Offset;
use log_segment::{Damage, Error, Repair};

use super::context::Context;
use super::job::Work;
use super::message::Body;
use super::record::NodeId;
use super::trash::Guarded;

/// How many failure timeouts a peer may take over its answer while bytes arrive from it.
const TRANSFER_TIMEOUTS: u32 = 80;

/// How a step of a repair ended.
pub(super) enum Step {
    Wants { repair: Guarded<Repair>, from: Offset },
    Finished,
}

/// The repair of one stretch.
struct Mending {
    damage: Damage,
    /// Absent while a job has it.
    repair: Option<Guarded<Repair>>,
    from: Offset,
    /// The peers that have not failed to give `from`, the one being asked last.
    sources: Vec<NodeId>,
    asked_at: Duration,
    /// When a large message from that peer, which may be the answer, last made progress.
    moved_at: Duration,
    /// The least start of the peers' logs that start after `from`. No leader's checkpoint is older.
    trimmed: Option<Offset>,
}

#[derive(Default)]
pub(super) struct Repairer {
    mending: Option<Mending>,
    /// Picks the next stretch, so that one which nobody has does not block the others.
    turn: usize,
    resume_at: Duration,
    /// The peers that a job is reading for.
    serving: BTreeSet<NodeId>,
    is_scrubbing: bool,
    scrub_from: Offset,
    scrub_at: Duration,
    /// Whether the newest checkpoint has been read since the start, or since the last scrub.
    has_checked_checkpoint: bool,
}

impl Repairer {
    /// Runs once a heartbeat.
    pub fn tick(&mut self, cx: &mut Context) {
        let known = cx.damage.len();
        cx.damage = cx.log.damage();
        if let Some(damage) = cx.damage.get(known) {
            tracing::warn!(%damage, "found damage");
        }
        let rate = cx.config.scrub_bytes_per_second as f64;
        if rate > 0.0 && !self.is_scrubbing && self.scrub_at <= cx.now {
            self.is_scrubbing = true;
            let max_bytes = (rate * cx.config.heartbeat().as_secs_f64()) as usize;
            let from = self.scrub_from.max(cx.log.first_offset());
            cx.start(Work::Scrub { from, max_bytes: max_bytes.max(1) });
        }
        if !std::mem::replace(&mut self.has_checked_checkpoint, true) {
            cx.start(Work::CheckCheckpoint);
        }
        self.mending.take_if(|m| m.repair.is_some() && !cx.damage.contains(&m.damage));
        let timeout = cx.config.failure_timeout;
        let is_late = |mending: &Mending| {
            cx.since(mending.moved_at) > timeout
                || cx.since(mending.asked_at) > timeout * TRANSFER_TIMEOUTS
        };
        if self.mending.as_ref().is_some_and(|mending| mending.repair.is_some() && is_late(mending))
        {
            self.ask_another(cx);
        }
        self.begin(cx);
    }

    fn begin(&mut self, cx: &mut Context) {
        if self.mending.is_some() || cx.damage.is_empty() || cx.now < self.resume_at {
            return;
        }
        let damage = cx.damage[self.turn % cx.damage.len()].clone();
        cx.start(Work::Mend { damage: damage.clone(), repair: None, batches: Bytes::new() });
        self.mending = Some(Mending {
            damage,
            repair: None,
            from: Offset::MAX,
            sources: Vec::new(),
            asked_at: cx.now,
            moved_at: cx.now,
            trimmed: None,
        });
    }

    pub fn on_step(&mut self, cx: &mut Context, result: Result<Step, Error>) {
        let Some(mending) = &mut self.mending else { return };
        match result {
            Ok(Step::Wants { repair, from }) => {
                mending.repair = Some(repair);
                if from == mending.from {
                    return self.ask_another(cx);
                }
                let helper = mending.sources.last().copied();
                (mending.from, mending.sources, mending.trimmed) = (from, cx.peers(), None);
                mending
                    .sources
                    .sort_by_key(|id| (Some(*id) == helper, !cx.unreachable.contains(id)));
                self.ask(cx);
            }
            Ok(Step::Finished) => {
                tracing::info!(damage = %mending.damage, "repaired");
                cx.counters.repairs += 1;
                let remaining = cx.log.damage();
                if remaining.contains(&mending.damage) {
                    self.give_up(cx);
                }
                (cx.damage, self.mending) = (remaining, None);
                self.begin(cx);
            }
            Err(error) => {
                tracing::warn!(%error, "a repair failed, and will be tried again");
                self.give_up(cx);
            }
        }
    }

    fn ask(&mut self, cx: &mut Context) {
        let Some(mending) = &mut self.mending else { return };
        if let Some(&peer) = mending.sources.last() {
            (mending.asked_at, mending.moved_at) = (cx.now, cx.now);
            return cx.send(peer, Body::Damaged { from: mending.from });
        }
        // The group has moved on from these entries, so this replica can do without them too.
        cx.lost_below = mending.trimmed.unwrap_or(cx.lost_below);
        self.give_up(cx);
    }

    fn ask_another(&mut self, cx: &mut Context) {
        self.mending.as_mut().map(|mending| mending.sources.pop());
        self.ask(cx);
    }

    fn give_up(&mut self, cx: &Context) {
        self.mending = None;
        self.turn += 1;
        self.resume_at = cx.now + cx.config.heartbeat() * 2;
    }

    pub fn on_mend(
        &mut self,
        cx: &mut Context,
        peer: NodeId,
        from: Offset,
        batches: Bytes,
        first_offset: Offset,
    ) {
        let is_awaited = |m: &&mut Mending| {
            m.repair.is_some() && m.from == from && m.sources.last() == Some(&peer)
        };
        let Some(mending) = self.mending.as_mut().filter(is_awaited) else { return };
        if first_offset > from {
            mending.trimmed = Some(mending.trimmed.map_or(first_offset, |t| t.min(first_offset)));
        }
        if batches.is_empty() {
            return self.ask_another(cx);
        }
        let (damage, repair) = (mending.damage.clone(), mending.repair.take());
        cx.start(Work::Mend { damage, repair, batches });
    }

    pub fn on_transfer(&mut self, now: Duration, peer: NodeId) {
        if let Some(mending) = self.mending.as_mut().filter(|m| m.sources.last() == Some(&peer)) {
            mending.moved_at = now;
        }
    }

    pub fn on_damaged(&mut self, cx: &mut Context, peer: NodeId, from: Offset) {
        if cx.record().members.contains_key(&peer) && self.serving.insert(peer) {
            cx.start(Work::ReadForRepair { peer, from, max_bytes: cx.config.fetch_bytes });
        }
    }

    pub fn on_read(&mut self, cx: &mut Context, peer: NodeId, from: Offset, batches: Bytes) {
        self.serving.remove(&peer);
        cx.send(peer, Body::Mend { from, batches, first_offset: cx.log.first_offset() });
    }

    pub fn on_scrubbed(&mut self, cx: &mut Context, result: Result<Option<Offset>, Error>) {
        self.is_scrubbing = false;
        match result {
            Ok(Some(next)) => self.scrub_from = next,
            Ok(None) => {
                cx.counters.scrubs += 1;
                self.has_checked_checkpoint = false;
                (self.scrub_from, self.scrub_at) = (Offset(0), cx.now + cx.config.scrub_interval);
            }
            Err(error) => {
                tracing::warn!(%error, "the scrub failed, and will be tried again");
                self.scrub_at = cx.now + cx.config.failure_timeout * 8;
            }
        }
    }
}

pub(super) fn on_checkpoint_checked(cx: &mut Context, result: Result<Option<Offset>, Error>) {
    match result {
        Ok(damaged) => {
            if let Some(offset) = damaged.filter(|_| damaged != cx.damaged_checkpoint) {
                tracing::warn!("the checkpoint at {offset} is damaged");
            }
            cx.damaged_checkpoint = damaged;
        }
        Err(error) => tracing::warn!(%error, "cannot check the checkpoint"),
    }
}
