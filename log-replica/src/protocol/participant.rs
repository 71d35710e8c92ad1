//! A node that belongs to a group: it gives each input to the part that it now plays.
//!
//! The record decides the part. When its epoch rises, whatever the node was doing ends, and it
//! becomes a candidate if this very process took the epoch, or else a follower.

use std::sync::Arc;
use std::time::Duration;

use log_core::Epoch;
use log_segment::{Error, ErrorKind};

use super::action::Action;
use super::cleaning::Cleaner;
use super::context::Context;
use super::election::{self, Candidate, Canvass};
use super::follower::Follower;
use super::forming::Introduction;
use super::job::{Outcome, Write, Written};
use super::leader::Leader;
use super::mark::MarkRecorder;
use super::message::{Body, Greeting, Message, Sender, Stance};
use super::record::{ClusterId, NodeId, VersionedRecord};
use super::repair::{self, Repairer};
use super::transfer::{Cause, Transfer};

pub(super) enum Part {
    Follower(Box<Follower>),
    Candidate(Candidate),
    Leader(Box<Leader>),
}

pub(super) struct Participant {
    pub cx: Context,
    pub part: Part,
    /// Present while this node is a follower without a leader.
    pub canvass: Option<Canvass>,
    pub transfer: Option<Transfer>,
    pub introduction: Introduction,
    pub cleaner: Cleaner,
    repairer: Repairer,
    recorder: MarkRecorder,
    /// The group that this directory left in a forced recovery.
    former: Option<ClusterId>,
    announced: Option<NodeId>,
    handed_over_at: Option<Duration>,
    /// When the coordinator was last asked for the record.
    read_at: Duration,
}

impl Participant {
    pub fn new(mut cx: Context, former: Option<ClusterId>) -> Self {
        let record = cx.record();
        let is_founder = cx.group.version == 0 && cx.is_admitted();
        let founders = record.members.values();
        let founders = founders.filter_map(|m| Some((m.identity?, m.address.clone())));
        let joined = Action::Joined {
            cluster: record.cluster,
            log: record.log,
            founders: is_founder.then(|| founders.collect()),
        };
        cx.actions.extend([joined, Action::RecordChanged, Action::ReadRecord]);
        if is_founder {
            cx.propose(cx.record().clone());
        }
        // If this node has moved and comes to lead, nobody else can store its new address.
        if cx.is_admitted() {
            let nonce = cx.unique();
            cx.addresses.on_announced(cx.now, cx.config.id, cx.config.address(), nonce);
        }
        Self {
            part: Part::Follower(Follower::new(&mut cx, false).into()),
            cx,
            canvass: None,
            transfer: None,
            introduction: Introduction::default(),
            cleaner: Cleaner::default(),
            repairer: Repairer::default(),
            recorder: MarkRecorder::default(),
            former,
            announced: None,
            handed_over_at: None,
            read_at: Duration::ZERO,
        }
    }

    pub fn leader(&self) -> Option<NodeId> {
        match &self.part {
            Part::Leader(leader) => leader.is_established.then_some(self.cx.id()),
            Part::Follower(follower) => follower.confirmed_leader(&self.cx),
            Part::Candidate(_) => None,
        }
    }

    /// Takes a record from the coordinator.
    pub fn on_stored(&mut self, stored: VersionedRecord) {
        let cx = &mut self.cx;
        let (own, other) = (cx.record().cluster, stored.record.cluster);
        if own == other {
            self.on_record(stored);
        } else if Some(other) != self.former {
            let message = format!(
                "this directory belongs to group {own}, but the coordinator holds group {other}: \
                 give this node its own directory, or the group its own key"
            );
            cx.fail(Error::new(ErrorKind::InvalidInput, message));
        } else if stored.version > cx.superseded {
            cx.superseded = stored.version;
            cx.send_proposal();
        }
    }

    fn on_record(&mut self, group: VersionedRecord) {
        let cx = &mut self.cx;
        // A coordinator that was restored to an older state can give an epoch out a second time.
        let is_rival = group.record.epoch == cx.epoch() && group.record.owner != cx.record().owner;
        if group.version <= cx.group.version || group.record.epoch < cx.epoch() || is_rival {
            return;
        }
        let old = cx.group.clone();
        cx.adopt(Arc::new(group));
        cx.actions.push_back(Action::RecordChanged);
        if cx.epoch() > old.record.epoch {
            let part = if cx.record().owner == Some(cx.as_owner()) {
                tracing::info!(epoch = %cx.epoch(), "standing for election");
                cx.counters.elections += 1;
                Part::Candidate(Candidate::new(cx))
            } else {
                Part::Follower(Follower::new(cx, true).into())
            };
            return self.play(part);
        }
        match &mut self.part {
            Part::Leader(leader) => {
                let (old, new) = (&old.record, &cx.group.record);
                if old.in_sync != new.in_sync {
                    tracing::info!(in_sync = ?new.in_sync, "the in-sync set has changed");
                    cx.counters.in_sync_changes += 1;
                }
                if old.members != new.members {
                    tracing::info!(members = ?new.members, "the members have changed");
                    cx.counters.member_changes += 1;
                }
                leader.on_record(cx);
            }
            Part::Follower(follower) => follower.report_soon(),
            Part::Candidate(_) => {}
        }
    }

    fn play(&mut self, part: Part) {
        self.canvass = None;
        if let Part::Leader(leader) = std::mem::replace(&mut self.part, part) {
            leader.close(&mut self.cx);
        }
    }

    pub fn resign(&mut self, reason: &str) {
        let cx = &mut self.cx;
        tracing::warn!(epoch = %cx.epoch(), "giving up the epoch: {reason}");
        cx.counters.resignations += 1;
        cx.proposal = None;
        for id in cx.peers() {
            cx.send(id, Body::Resigned);
        }
        let follower = Follower::new(cx, false);
        self.play(Part::Follower(follower.into()));
    }

    pub fn on_message(&mut self, Message { sender, body }: Message) {
        let cx = &mut self.cx;
        let is_own_group = sender.cluster == Some(cx.record().cluster);
        if is_own_group && cx.record().admits(sender.id, sender.identity) {
            match &body {
                Body::Hello { address, .. } if sender.id != cx.id() => {
                    let nonce = cx.unique();
                    cx.addresses.on_announced(cx.now, sender.id, address, nonce);
                }
                Body::Greeting(answer) => cx.addresses.on_answer(cx.now, sender.id, answer.run),
                _ => {}
            }
        }
        match (body, sender.cluster) {
            (Body::Hello { address, run }, _) => {
                let greeting =
                    Greeting { run, group: Some(VersionedRecord::clone(&cx.group)), held: None };
                cx.send_at(sender.id, address.into(), Body::Greeting(greeting.into()));
            }
            (body, _) if is_own_group && sender.id != cx.id() => self.on_peer(sender, body),
            (Body::Greeting(_), Some(other)) if !is_own_group && Some(other) != self.former => {
                self.introduction.on_stranger(cx, sender.id, other);
            }
            _ => {}
        }
    }

    fn on_peer(&mut self, sender: Sender, body: Body) {
        let cx = &mut self.cx;
        self.introduction.is_done = true;
        cx.unreachable.remove(&sender.id);
        if sender.version < cx.group.version {
            cx.send_record(sender.id);
        }
        let is_current = sender.epoch == cx.epoch();
        let is_from_owner = is_current && cx.record().owner() == Some(sender.id);
        match (body, &mut self.part) {
            (Body::Record(group), _) => self.on_stored(*group),
            (Body::Greeting(greeting), _) => {
                greeting.group.into_iter().for_each(|group| self.on_stored(group));
            }
            (Body::Damaged { from }, _) => self.repairer.on_damaged(cx, sender.id, from),
            (Body::Mend { from, batches, first_offset }, _) => {
                self.repairer.on_mend(cx, sender.id, from, batches, first_offset);
            }
            (Body::Probe, part) => {
                let has_leader = match part {
                    Part::Follower(follower) => follower.has_leader(cx),
                    Part::Candidate(_) | Part::Leader(_) => true,
                };
                let stance =
                    Stance { has_leader, can_lead: cx.can_lead(), position: cx.log.position() };
                cx.send(sender.id, Body::Stance(stance));
            }
            _ if !is_current => {}
            (Body::Stance(stance), _) => {
                if let Some(canvass) = &mut self.canvass {
                    canvass.on_stance(cx, sender, stance);
                }
            }
            (Body::Fetch(fetch), Part::Leader(leader)) => leader.on_fetch(cx, sender, fetch),
            (Body::Fetch(fetch), Part::Candidate(candidate)) => {
                candidate.on_fetch(cx, sender, fetch);
            }
            (Body::Fetch(_), Part::Follower(_)) => cx.send(sender.id, Body::Resigned),
            (Body::TakeOver, Part::Follower(_)) if is_from_owner => election::stand(cx),
            (body, Part::Follower(follower)) if is_from_owner => follower.on_message(cx, body),
            _ => {}
        }
    }

    /// Takes the news that a large message is on its way to a peer, or from it.
    pub fn on_transfer(&mut self, peer: NodeId) {
        let cx = &self.cx;
        self.repairer.on_transfer(cx.now, peer);
        match &mut self.part {
            Part::Leader(leader) => {
                leader.followers.get_mut(&peer).into_iter().for_each(|it| it.on_transfer(cx));
            }
            Part::Follower(follower) if follower.leader == Some(peer) => follower.on_transfer(cx),
            _ => {}
        }
    }

    pub fn on_done(&mut self, outcome: Outcome) {
        let cx = &mut self.cx;
        match (outcome, &mut self.part) {
            (Outcome::Written(written, result), _) => self.on_written(written, result),
            (Outcome::Submitted(result), part) => {
                cx.finish_write();
                match part {
                    Part::Leader(leader) => leader.on_submitted(cx, result),
                    _ => cx.note_write(&result),
                }
            }
            (Outcome::MarkRecorded(result), _) => self.recorder.on_recorded(cx, result),
            (Outcome::Read { epoch, peer, after, result }, Part::Leader(leader))
                if epoch == cx.epoch() =>
            {
                leader.on_read(cx, peer, after, result);
            }
            (Outcome::ReadBase { epoch, peer, result }, Part::Leader(leader))
                if epoch == cx.epoch() =>
            {
                leader.on_base_read(cx, peer, result);
            }
            (Outcome::Read { .. } | Outcome::ReadBase { .. } | Outcome::Discarded, _) => {}
            (Outcome::ReadForRepair { peer, from, batches }, _) => {
                self.repairer.on_read(cx, peer, from, batches);
            }
            (Outcome::Mended(result), _) => self.repairer.on_step(cx, result),
            (Outcome::Scrubbed(result), _) => self.repairer.on_scrubbed(cx, result),
            (Outcome::Cleaned(result), _) => self.cleaner.on_cleaned(cx, result),
            (Outcome::Compacted(result), _) => self.cleaner.on_compacted(cx, result),
            (Outcome::CheckpointChecked(result), _) => repair::on_checkpoint_checked(cx, result),
            (Outcome::RetentionPlanned(request, start), _) => {
                self.on_retention_planned(request, start);
            }
        }
    }

    fn on_written(&mut self, written: Written, result: Result<(), Error>) {
        let cx = &mut self.cx;
        cx.finish_write();
        if result.is_err() || matches!(written, Written::Append | Written::Install(_)) {
            cx.note_write(&result);
        }
        match (written, result) {
            (Written::Sync, Ok(())) | (Written::Append, Ok(())) => {}
            (Written::Save(group), Ok(())) => cx.saved = group,
            (Written::Sync | Written::Save(_), Err(error)) => cx.fail(error),
            (Written::Begin(epoch), result) => self.on_begun(epoch, result),
            (_, Err(error)) => {
                if let Part::Follower(follower) = &mut self.part {
                    follower.pause(cx, &error);
                }
            }
            (Written::Chunk { offer, writer }, Ok(())) => {
                if let Part::Follower(follower) = &mut self.part {
                    follower.download.on_written(offer, writer);
                }
            }
            (written @ (Written::Cut | Written::Reset | Written::Install(_)), Ok(())) => {
                self.on_rewritten(&written);
            }
        }
    }

    fn on_rewritten(&mut self, written: &Written) {
        let cx = &mut self.cx;
        let end = cx.log.position();
        cx.damage = cx.log.damage();
        if let Written::Cut = written {
            tracing::info!("cut a diverged tail: the log now ends at {end}");
            cx.counters.truncations += 1;
        } else {
            let first_offset = cx.log.first_offset();
            tracing::info!(%first_offset, "replaced the start of the log");
            cx.actions.push_back(Action::Installed { first_offset });
            if let Written::Install(checkpoint) = written {
                cx.counters.installs += 1;
                cx.raise_mark(first_offset);
                cx.applied = checkpoint.unwrap_or_default();
            } else {
                cx.counters.resets += 1;
                (cx.mark, cx.applied, cx.lost_below) = Default::default();
            }
            (cx.compacted, cx.damaged_checkpoint) = Default::default();
            self.cleaner.start_over();
        }
        if let Part::Follower(follower) = &mut self.part {
            follower.download = Default::default();
            follower.restart(cx);
        }
    }

    fn on_begun(&mut self, epoch: Epoch, result: Result<(), Error>) {
        let cx = &mut self.cx;
        let Part::Candidate(candidate) = &mut self.part else { return };
        if epoch != cx.epoch() {
            return;
        }
        if let Err(error) = result {
            return self.resign(&error.to_string());
        }
        tracing::info!(%epoch, "elected");
        let mut leader = Leader::new(cx);
        for (sender, fetch) in std::mem::take(&mut candidate.fetches).into_values() {
            leader.on_fetch(cx, sender, fetch);
        }
        self.part = Part::Leader(leader.into());
    }

    /// Runs once a heartbeat.
    pub fn tick(&mut self) {
        let cx = &mut self.cx;
        self.repairer.tick(cx);
        if cx.addresses.conclude(cx.now) {
            cx.actions.push_back(Action::RecordChanged);
        }
        for (id, address, nonce) in cx.addresses.greetings() {
            cx.greet(id, address, nonce);
        }
        // A swap that was given up can still land, and a watch can miss it.
        let is_due = cx.since(self.read_at) > cx.config.failure_timeout * 16;
        if self.introduction.tick(cx, self.canvass.is_some()) || is_due {
            self.read_at = cx.now;
            cx.actions.push_back(Action::ReadRecord);
        }
        if cx.proposal.as_ref().is_some_and(|p| cx.since(p.sent_at) >= cx.config.heartbeat() / 2) {
            let is_follower = matches!(self.part, Part::Follower(_));
            if is_follower && self.canvass.is_none() && cx.group.version > 0 {
                cx.proposal = None;
            }
            cx.send_proposal();
        }
        if let Part::Leader(leader) = &mut self.part
            && let Err(reason) = leader.tick(cx)
        {
            self.resign(reason);
        }
    }

    /// Does whatever the inputs so far have made possible.
    pub fn advance(&mut self) {
        let cx = &mut self.cx;
        let (saved, group) = (&cx.saved, &cx.group);
        let is_stale = saved.version != group.version
            && (!cx.is_fenced()
                || saved.version == 0
                || saved.record.members != group.record.members
                || saved.record.tombstones_below != group.record.tombstones_below);
        if is_stale && cx.can_write() {
            cx.write(Write::Save(cx.group.clone()));
        }
        if let Part::Candidate(candidate) = &mut self.part
            && let Err(reason) = candidate.advance(cx)
        {
            self.resign(reason);
        }
        match self.part {
            Part::Follower(_) => self.follow(),
            Part::Leader(_) => self.lead(),
            Part::Candidate(_) => {}
        }
        let leader = self.leader();
        let cx = &mut self.cx;
        if cx.can_write() && cx.log.synced() < cx.log.position() {
            cx.write(Write::Sync);
        }
        self.recorder.advance(cx);
        self.cleaner.advance(cx);
        self.transfer.take_if(|transfer| transfer.settle(cx, leader));
        if std::mem::replace(&mut self.announced, leader) != leader {
            cx.actions.push_back(Action::LeaderChanged { leader, epoch: cx.epoch() });
        }
    }

    fn follow(&mut self) {
        let (cx, Part::Follower(follower)) = (&mut self.cx, &mut self.part) else { return };
        follower.advance(cx);
        if follower.has_leader(cx) || cx.group.version == 0 {
            self.canvass = None;
            return;
        }
        if let (None, Some(suspect)) = (&self.canvass, follower.lost_leader()) {
            tracing::warn!(leader = %suspect, "lost the leader");
            cx.unreachable.insert(suspect);
            cx.actions.push_back(Action::Suspect(suspect));
        }
        self.canvass.get_or_insert_default().advance(cx);
    }

    fn lead(&mut self) {
        let (cx, Part::Leader(leader)) = (&mut self.cx, &mut self.part) else { return };
        leader.advance(cx, &self.recorder);
        let rest = cx.config.failure_timeout * 4;
        let is_full = cx.condition().full;
        if (is_full || cx.damaged_checkpoint.is_some())
            && self.transfer.is_none()
            && self.handed_over_at.is_none_or(|at| cx.since(at) > rest)
            && let Some(heir) = leader.heir(cx)
            && (is_full || !leader.followers[&heir].wants_checkpoint)
        {
            let cause = if is_full { "the disk is full" } else { "the checkpoint is damaged" };
            tracing::warn!(%heir, "{cause}: passing leadership on");
            self.handed_over_at = Some(cx.now);
            self.transfer = Some(Transfer::new(cx, heir, Cause::Ailing));
        }
        if let Some(transfer) = &mut self.transfer {
            transfer.push(cx, leader);
        }
    }

    /// Whether timers are running that a heartbeat is too coarse for.
    pub fn is_hurried(&self) -> bool {
        self.canvass.as_ref().is_some_and(Canvass::is_hurried)
            || self.recorder.is_behind(&self.cx)
            || matches!(&self.part, Part::Leader(leader) if leader.roll_calls.are_open())
    }
}
