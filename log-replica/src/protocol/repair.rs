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
const MAX_ANSWER_TIMEOUTS: u32 = 80;

/// How a step of a repair ended.
pub(super) enum Step {
    Wants { repair: Guarded<Repair>, from: Offset },
    Finished,
}

/// The repair of one stretch.
struct ActiveRepair {
    damage: Damage,
    /// Absent while a job has it.
    repair: Option<Guarded<Repair>>,
    from: Offset,
    /// The peers that have not failed to give `from`, the one being asked last.
    sources: Vec<NodeId>,
    asked_at: Duration,
    /// When a large message from that peer, which may be the answer, last made progress.
    moved_at: Duration,
    /// The least first offset among the peers that have trimmed `from` away. Whichever of them
    /// leads has a checkpoint at or after it.
    trimmed: Option<Offset>,
}

#[derive(Default)]
pub(super) struct Repairer {
    active: Option<ActiveRepair>,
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
    /// One that scrubs only when it is asked to.
    pub fn on_request_only() -> Self {
        Self { scrub_at: Duration::MAX, has_checked_checkpoint: true, ..Self::default() }
    }

    pub fn scrub_soon(&mut self) {
        self.scrub_at = Duration::ZERO;
    }

    pub fn is_idle(&self) -> bool {
        self.active.is_none() && !self.is_scrub_due()
    }

    pub fn is_scrub_due(&self) -> bool {
        self.scrub_at != Duration::MAX
    }

    /// Runs once a heartbeat.
    pub fn tick(&mut self, cx: &mut Context) {
        cx.damages.refresh(&*cx.log);
        let rate = cx.config.scrub_bytes_per_second as f64;
        if (rate > 0.0 || cx.config.is_supervised) && !self.is_scrubbing && self.scrub_at <= cx.now
        {
            self.is_scrubbing = true;
            let max_bytes = (rate * cx.config.heartbeat().as_secs_f64()) as usize;
            let max_bytes = if rate > 0.0 { max_bytes } else { cx.config.fetch_bytes };
            let from = self.scrub_from.max(cx.log.first_offset());
            cx.start(Work::Scrub { from, max_bytes: max_bytes.max(1) });
        }
        if !std::mem::replace(&mut self.has_checked_checkpoint, true) {
            cx.start(Work::CheckCheckpoint);
        }
        self.active.take_if(|m| m.repair.is_some() && !cx.damages.segments().contains(&m.damage));
        let timeout = cx.config.failure_timeout;
        let is_late = |active: &ActiveRepair| {
            cx.since(active.moved_at) > timeout
                || cx.since(active.asked_at) > timeout * MAX_ANSWER_TIMEOUTS
        };
        if self.active.as_ref().is_some_and(|active| active.repair.is_some() && is_late(active)) {
            self.ask_another(cx);
        }
        self.begin(cx);
    }

    fn begin(&mut self, cx: &mut Context) {
        if self.active.is_some() || cx.damages.segments().is_empty() || cx.now < self.resume_at {
            return;
        }
        let damage = cx.damages.segments()[self.turn % cx.damages.segments().len()].clone();
        cx.start(Work::Repair { damage: damage.clone(), repair: None, batches: Bytes::new() });
        self.active = Some(ActiveRepair {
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
        let Some(active) = &mut self.active else { return };
        match result {
            Ok(Step::Wants { repair, from }) => {
                active.repair = Some(repair);
                if from == active.from {
                    return self.ask_another(cx);
                }
                let helper = active.sources.last().copied();
                (active.from, active.sources, active.trimmed) = (from, cx.peers(), None);
                active
                    .sources
                    .sort_by_key(|id| (Some(*id) == helper, !cx.addresses.is_unreachable(*id)));
                self.ask(cx);
            }
            Ok(Step::Finished) => {
                tracing::info!(damage = %active.damage, "repaired");
                cx.counters.repairs += 1;
                cx.damages.refresh(&*cx.log);
                if cx.damages.segments().contains(&active.damage) {
                    self.give_up(cx);
                }
                self.active = None;
                self.begin(cx);
            }
            Err(error) => {
                tracing::warn!(%error, "a repair failed, and will be tried again");
                self.give_up(cx);
            }
        }
    }

    fn ask(&mut self, cx: &mut Context) {
        let Some(active) = &mut self.active else { return };
        if let Some(&peer) = active.sources.last() {
            (active.asked_at, active.moved_at) = (cx.now, cx.now);
            return cx.send(peer, Body::RepairRequest { from: active.from });
        }
        // No peer could help. If that is because they have trimmed these entries, this replica can
        // do without them too.
        if let Some(first_offset) = active.trimmed {
            cx.damages.give_up_below(first_offset);
        }
        self.give_up(cx);
    }

    fn ask_another(&mut self, cx: &mut Context) {
        self.active.as_mut().map(|active| active.sources.pop());
        self.ask(cx);
    }

    fn give_up(&mut self, cx: &Context) {
        self.active = None;
        self.turn += 1;
        self.resume_at = cx.now + cx.config.heartbeat() * 2;
    }

    pub fn on_reply(
        &mut self,
        cx: &mut Context,
        peer: NodeId,
        from: Offset,
        batches: Bytes,
        first_offset: Offset,
    ) {
        let is_awaited = |m: &&mut ActiveRepair| {
            m.repair.is_some() && m.from == from && m.sources.last() == Some(&peer)
        };
        let Some(active) = self.active.as_mut().filter(is_awaited) else { return };
        if first_offset > from {
            active.trimmed = Some(active.trimmed.map_or(first_offset, |t| t.min(first_offset)));
        }
        if batches.is_empty() {
            return self.ask_another(cx);
        }
        let (damage, repair) = (active.damage.clone(), active.repair.take());
        cx.start(Work::Repair { damage, repair, batches });
    }

    pub fn on_activity(&mut self, now: Duration, peer: NodeId) {
        if let Some(active) = self.active.as_mut().filter(|m| m.sources.last() == Some(&peer)) {
            active.moved_at = now;
        }
    }

    pub fn on_request(&mut self, cx: &mut Context, peer: NodeId, from: Offset) {
        if cx.record().members.contains_key(&peer) && self.serving.insert(peer) {
            cx.start(Work::ReadForRepair { peer, from, max_bytes: cx.config.fetch_bytes });
        }
    }

    pub fn on_read(&mut self, cx: &mut Context, peer: NodeId, from: Offset, batches: Bytes) {
        self.serving.remove(&peer);
        cx.send(peer, Body::RepairReply { from, batches, first_offset: cx.log.first_offset() });
    }

    pub fn on_scrubbed(&mut self, cx: &mut Context, result: Result<Option<Offset>, Error>) {
        self.is_scrubbing = false;
        let has_ended = !matches!(result, Ok(Some(_)));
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
        if has_ended && cx.config.is_supervised {
            (self.scrub_at, self.has_checked_checkpoint) = (Duration::MAX, true);
            cx.damages.refresh(&*cx.log);
        }
    }
}
