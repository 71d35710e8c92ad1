//! A node that belongs to a cluster: it gives each input to the role that it now has.
//!
//! The record decides the role. When its epoch rises, whatever the node was doing ends, and it
//! becomes a candidate if this very process took the epoch, or else a follower.

use std::time::Duration;

use log_core::Epoch;
use log_segment::{Error, ErrorKind};

use super::action::{Action, Refusal, Reply, Request, RequestId};
use super::cleaning::Cleaner;
use super::context::{Context, note};
use super::election::{self, Candidate, PreVote};
use super::follower::Follower;
use super::forming::PeerCheck;
use super::job::{Outcome, Write, Written};
use super::leader::Leader;
use super::mark::MarkRecorder;
use super::message::{Body, Health, HelloReply, Message, PreVoteReply, Sender};
use super::packing::Packer;
use super::record::{ClusterId, NodeId, VersionedRecord};
use super::repair::Repairer;
use super::report::Report;
use super::status::Status;
use super::transfer::{Cause, Transfer};

enum RoleState {
    Follower(Box<Follower>),
    Candidate(Candidate),
    Leader(Box<Leader>),
}

pub(super) struct Participant {
    pub cx: Context,
    role: RoleState,
    /// Present while this node is a follower without a leader.
    pre_vote: Option<PreVote>,
    transfer: Option<Transfer>,
    peer_check: PeerCheck,
    pub cleaner: Cleaner,
    packer: Packer,
    pub repairer: Repairer,
    recorder: MarkRecorder,
    /// The cluster that this directory left in a forced recovery.
    former: Option<ClusterId>,
    /// The leader that the driver was last told of.
    announced: Option<NodeId>,
    /// When this node last tried to pass leadership on because it is unwell.
    handed_over_at: Option<Duration>,
    /// When the coordinator was last asked for the record.
    read_at: Duration,
}

impl Participant {
    pub fn new(mut cx: Context, former: Option<ClusterId>) -> Self {
        let record = cx.record();
        let is_founder = cx.records.version() == 0 && cx.is_admitted();
        let founders = record.members.values();
        let founders = founders.filter_map(|m| Some((m.identity?, m.address.clone())));
        let joined = Action::Joined {
            cluster: record.cluster,
            log: record.log,
            founders: is_founder.then(|| founders.collect()),
        };
        [joined, Action::RecordChanged, Action::ReadRecord].into_iter().for_each(|it| cx.emit(it));
        if is_founder {
            cx.propose(cx.record().clone());
        }
        cx.check_own_address();
        let repairer =
            if cx.config.is_supervised { Repairer::on_request_only() } else { Repairer::default() };
        Self {
            role: RoleState::Follower(Follower::new(&mut cx, false).into()),
            cx,
            pre_vote: None,
            transfer: None,
            peer_check: PeerCheck::default(),
            cleaner: Cleaner::default(),
            packer: Packer::default(),
            repairer,
            recorder: MarkRecorder::default(),
            former,
            announced: None,
            handed_over_at: None,
            read_at: Duration::ZERO,
        }
    }

    pub fn leader(&self) -> Option<NodeId> {
        match &self.role {
            RoleState::Leader(leader) => leader.is_established().then_some(self.cx.id()),
            RoleState::Follower(follower) => follower.confirmed_leader(&self.cx),
            RoleState::Candidate(_) => None,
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
                "this directory belongs to cluster {own}, but the coordinator holds cluster \
                 {other}: give this node its own directory, or the cluster its own key"
            );
            cx.fail(Error::new(ErrorKind::InvalidInput, message));
        } else if cx.records.supersede(stored.version) {
            cx.send_proposal();
        }
    }

    fn on_record(&mut self, versioned: VersionedRecord) {
        let cx = &mut self.cx;
        let Some(old) = cx.records.adopt(versioned) else { return };
        cx.addresses.on_record(cx.now, &cx.records.newest().record);
        if old.record.members.get(&cx.id()) != cx.record().members.get(&cx.id()) {
            cx.check_own_address();
        }
        cx.emit(Action::RecordChanged);
        if cx.epoch() > old.record.epoch {
            let role = if cx.record().owner == Some(cx.as_owner()) {
                note!(cx, info, epoch = %cx.epoch(), "campaigning");
                cx.counters.elections += 1;
                RoleState::Candidate(Candidate::new(cx))
            } else {
                RoleState::Follower(Follower::new(cx, true).into())
            };
            return self.take_role(role);
        }
        match &mut self.role {
            RoleState::Leader(leader) => {
                let (old, new) = (&old.record, &cx.records.newest().record);
                if old.in_sync != new.in_sync {
                    note!(cx, info, in_sync = ?new.in_sync, "the in-sync set has changed");
                    cx.counters.in_sync_changes += 1;
                }
                if old.members != new.members {
                    note!(cx, info, members = ?new.members, "the members have changed");
                    cx.counters.member_changes += 1;
                }
                leader.on_record(cx);
            }
            RoleState::Follower(follower) => follower.report_soon(),
            RoleState::Candidate(_) => {}
        }
    }

    fn take_role(&mut self, role: RoleState) {
        self.pre_vote = None;
        if let RoleState::Leader(leader) = std::mem::replace(&mut self.role, role) {
            leader.close(&mut self.cx);
        }
    }

    /// Answers all that waits, and tells the peers, now that the protocol has failed.
    pub fn stop(&mut self) {
        if !matches!(self.role, RoleState::Follower(_)) {
            self.resign("the node cannot go on");
        }
        if let Some(transfer) = self.transfer.take() {
            transfer.settle(&mut self.cx, None);
        }
    }

    /// Every request gets exactly one answer.
    pub fn on_request(&mut self, id: RequestId, request: Request) {
        let (known, cx) = (self.leader(), &mut self.cx);
        let is_handover = matches!(request, Request::HandOver);
        if is_handover {
            cx.retire();
        }
        let RoleState::Leader(leader) = &mut self.role else {
            return cx.reply(id, request.without_leading().ok_or_else(|| cx.redirect(known)));
        };
        if self.transfer.is_none() || request.is_question() {
            let transfer = leader.on_request(cx, &self.cleaner, id, request);
            self.transfer = self.transfer.take().or(transfer);
        } else if is_handover {
            cx.refuse(id, ErrorKind::Unavailable, "leadership is already moving");
        } else {
            cx.reply(id, Err(cx.redirect(None)));
        }
    }

    pub fn on_unreachable(&mut self, peer: NodeId) {
        if peer != self.cx.id() && self.cx.addresses.set_unreachable(peer, true) {
            match &mut self.role {
                RoleState::Leader(leader) => leader.on_unreachable(),
                RoleState::Follower(it) if self.cx.config.is_supervised && it.follows(peer) => {
                    it.doubt_leader();
                }
                _ => {}
            }
            self.pre_vote.iter_mut().for_each(|pre_vote| pre_vote.forget(peer));
        }
    }

    pub fn on_reachable(&mut self, peer: NodeId) {
        if self.cx.addresses.set_unreachable(peer, false) {
            match &mut self.role {
                RoleState::Leader(leader) => leader.followers.on_reachable(&self.cx, peer),
                // Its search for a leader starts afresh, and so asks at once.
                _ => self.pre_vote = None,
            }
        }
    }

    /// Whether no timer could change anything: all is confirmed, or too few nodes are up.
    pub fn is_quiet(&self) -> bool {
        let cx = &self.cx;
        let is_idle = match &self.role {
            RoleState::Leader(leader) => leader.is_idle(cx),
            RoleState::Follower(follower) => {
                follower.is_idle(cx) || !follower.has_leader(cx) && !cx.can_reach_quorum()
            }
            RoleState::Candidate(_) => false,
        };
        is_idle
            && cx.can_write()
            && cx.records.proposal().is_none()
            && Health { retiring: false, ..cx.health() }.is_fit()
            && cx.damages.segments().is_empty()
            && self.transfer.is_none()
            && self.repairer.is_idle()
            && !self.recorder.is_behind(cx)
    }

    /// Whether this node leads, and `id` is a fit voter that keeps up.
    pub fn is_sound(&self, id: NodeId) -> bool {
        let RoleState::Leader(leader) = &self.role else { return false };
        let follower = leader.followers.get(id);
        follower.map_or(id == self.cx.id(), |it| it.can_succeed(&self.cx) && it.is_close(&self.cx))
    }

    pub fn shrink(&mut self) {
        if let RoleState::Leader(leader) = &mut self.role {
            leader.shrink();
        }
    }

    pub fn status(&self) -> Status {
        let report = Report {
            cx: &self.cx,
            known_leader: self.leader(),
            leader: if let RoleState::Leader(leader) = &self.role { Some(leader) } else { None },
            follower: if let RoleState::Follower(follower) = &self.role {
                Some(follower)
            } else {
                None
            },
            pre_vote: self.pre_vote.as_ref(),
        };
        report.status(
            self.peer_check.problem(&self.cx),
            self.cleaner.problem().or(self.packer.problem()),
        )
    }

    fn resign(&mut self, reason: &str) {
        let cx = &mut self.cx;
        note!(cx, warn, epoch = %cx.epoch(), "giving up the epoch: {reason}");
        cx.counters.resignations += 1;
        cx.records.withdraw();
        for id in cx.peers() {
            cx.send(id, Body::Resigned);
        }
        let follower = Follower::new(cx, false);
        self.take_role(RoleState::Follower(follower.into()));
    }

    pub fn on_message(&mut self, Message { sender, body }: Message) {
        let cx = &mut self.cx;
        let is_own_cluster = sender.cluster == Some(cx.record().cluster);
        if is_own_cluster && cx.record().admits(sender.id, sender.identity) {
            match &body {
                Body::Hello { address, .. } if sender.id != cx.id() => {
                    let nonce = cx.unique();
                    cx.addresses.on_announced(cx.now, sender.id, address, nonce);
                }
                Body::HelloReply(answer) => cx.addresses.on_answer(cx.now, sender.id, answer.run),
                _ => {}
            }
        }
        match (body, sender.cluster) {
            (Body::Hello { address, run }, _) => {
                let answer = HelloReply {
                    run,
                    versioned: Some(VersionedRecord::clone(cx.records.newest())),
                    held: None,
                };
                cx.send_at(sender.id, address.into(), Body::HelloReply(answer.into()));
            }
            (body, _) if is_own_cluster && sender.id != cx.id() => self.on_peer(sender, body),
            (Body::HelloReply(_), Some(other)) if !is_own_cluster && Some(other) != self.former => {
                self.peer_check.on_stranger(cx, sender.id, other);
            }
            _ => {}
        }
    }

    fn on_peer(&mut self, sender: Sender, body: Body) {
        let cx = &mut self.cx;
        self.peer_check.on_member_heard();
        cx.addresses.set_unreachable(sender.id, false);
        if sender.version < cx.records.version() {
            cx.send_record(sender.id);
        }
        let is_current = sender.epoch == cx.epoch();
        let is_from_owner = is_current && cx.record().owner() == Some(sender.id);
        if cx.config.is_supervised {
            // Nobody repeats itself to a log that sleeps, so each of these must tell its tale.
            match (&body, &mut self.role) {
                (Body::PreVote, RoleState::Follower(follower)) if is_from_owner => {
                    follower.on_message(cx, Body::Resigned);
                }
                (Body::PreVote, RoleState::Leader(leader)) => leader.followers.challenge(sender.id),
                (Body::Record(_), RoleState::Follower(follower)) if is_from_owner => {
                    follower.report_soon();
                }
                _ => {}
            }
        }
        match (body, &mut self.role) {
            (Body::Record(versioned), _) => self.on_stored(*versioned),
            (Body::HelloReply(answer), _) => {
                answer.versioned.into_iter().for_each(|versioned| self.on_stored(versioned));
            }
            (Body::RepairRequest { from }, _) => self.repairer.on_request(cx, sender.id, from),
            (Body::RepairReply { from, batches, first_offset }, _) => {
                self.repairer.on_reply(cx, sender.id, from, batches, first_offset);
            }
            (Body::PreVote, role) => {
                let has_leader = match role {
                    RoleState::Follower(follower) => follower.has_leader(cx),
                    RoleState::Candidate(_) | RoleState::Leader(_) => true,
                };
                let reply = PreVoteReply {
                    has_leader,
                    can_lead: cx.can_lead(),
                    position: cx.log.position(),
                };
                cx.send(sender.id, Body::PreVoteReply(reply));
            }
            _ if !is_current => {}
            (Body::PreVoteReply(reply), _) => {
                if let Some(pre_vote) = &mut self.pre_vote {
                    pre_vote.on_reply(cx, sender, reply);
                }
            }
            (Body::Fetch(fetch), RoleState::Leader(leader)) => leader.on_fetch(cx, sender, fetch),
            (Body::Fetch(fetch), RoleState::Candidate(candidate)) => {
                candidate.on_fetch(cx, sender, fetch);
            }
            (Body::Fetch(_), RoleState::Follower(_)) => cx.send(sender.id, Body::Resigned),
            (Body::TimeoutNow, RoleState::Follower(_)) if is_from_owner => election::campaign(cx),
            (body, RoleState::Follower(follower)) if is_from_owner => follower.on_message(cx, body),
            _ => {}
        }
    }

    /// Takes the news that a large message is on its way to a peer, or from it.
    pub fn on_activity(&mut self, peer: NodeId) {
        let cx = &self.cx;
        self.repairer.on_activity(cx.now, peer);
        match &mut self.role {
            RoleState::Leader(leader) => leader.followers.on_activity(cx, peer),
            RoleState::Follower(follower) if follower.follows(peer) => follower.on_activity(cx),
            _ => {}
        }
    }

    pub fn on_done(&mut self, outcome: Outcome) {
        let cx = &mut self.cx;
        match (outcome, &mut self.role) {
            (Outcome::Written(written, result), _) => self.on_written(written, result),
            (Outcome::Submitted(result), role) => {
                cx.finish_write();
                match role {
                    RoleState::Leader(leader) => leader.on_submitted(cx, result),
                    _ => cx.note_write(&result),
                }
            }
            (Outcome::Failed(error), _) => cx.fail(error),
            (Outcome::MarkRecorded(result), _) => self.recorder.on_recorded(cx, result),
            (Outcome::Read { epoch, peer, after, result }, RoleState::Leader(leader))
                if epoch == cx.epoch() =>
            {
                leader.followers.on_read(cx, peer, after, result);
            }
            (Outcome::ReadSnapshot { epoch, peer, result }, RoleState::Leader(leader))
                if epoch == cx.epoch() =>
            {
                leader.followers.on_chunk_read(cx, peer, result);
            }
            (Outcome::Read { .. } | Outcome::ReadSnapshot { .. } | Outcome::Discarded, _) => {}
            (Outcome::ReadForRepair { peer, from, batches }, _) => {
                self.repairer.on_read(cx, peer, from, batches);
            }
            (Outcome::Repaired(result), _) => self.repairer.on_step(cx, result),
            (Outcome::Scrubbed(result), _) => self.repairer.on_scrubbed(cx, result),
            (Outcome::Cleaned(result), _) => self.cleaner.on_cleaned(cx, result),
            (Outcome::Compacted(result), _) => self.cleaner.on_compacted(cx, result),
            (Outcome::Packed(result), _) => self.packer.on_packed(cx, result),
            (Outcome::CheckpointChecked(result), _) => cx.damages.on_checkpoint_checked(result),
            (Outcome::RetentionPlanned(request, Ok(before)), _) if request.trims => {
                self.on_request(request.id, Request::Trim { before });
            }
            (Outcome::RetentionPlanned(request, start), _) => {
                cx.reply(request.id, start.map(Reply::Mark).map_err(Refusal::Error));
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
            (Written::Save(versioned), Ok(())) => cx.records.on_saved(versioned),
            (Written::Sync | Written::Save(_), Err(error)) => cx.fail(error),
            (Written::Begin(epoch), result) => self.on_begun(epoch, result),
            (_, Err(error)) => {
                if let RoleState::Follower(follower) = &mut self.role {
                    follower.pause(cx, &error);
                }
            }
            (Written::Chunk { snapshot, writer }, Ok(())) => {
                if let RoleState::Follower(follower) = &mut self.role {
                    follower.on_chunk_written(snapshot, writer);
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
        cx.damages.refresh(&*cx.log);
        if let Written::Cut = written {
            tracing::info!("cut a diverged tail: the log now ends at {end}");
            cx.counters.truncations += 1;
        } else {
            let first_offset = cx.log.first_offset();
            tracing::info!(%first_offset, "replaced the start of the log");
            cx.emit(Action::Installed { first_offset });
            if let Written::Install(checkpoint) = written {
                cx.counters.installs += 1;
                cx.raise_mark(first_offset);
                cx.limits.applied = checkpoint.unwrap_or_default();
            } else {
                cx.counters.resets += 1;
                cx.on_log_emptied();
            }
            cx.limits.compacted = Default::default();
            cx.damages.on_snapshot_installed();
            self.cleaner.start_over();
        }
        if let RoleState::Follower(follower) = &mut self.role {
            follower.on_log_replaced(cx);
        }
    }

    fn on_begun(&mut self, epoch: Epoch, result: Result<(), Error>) {
        let cx = &mut self.cx;
        let RoleState::Candidate(candidate) = &mut self.role else { return };
        if epoch != cx.epoch() {
            return;
        }
        if let Err(error) = result {
            return self.resign(&error.to_string());
        }
        note!(cx, info, %epoch, "elected");
        let mut leader = Leader::new(cx);
        for (sender, fetch) in candidate.take_fetches() {
            leader.on_fetch(cx, sender, fetch);
        }
        self.role = RoleState::Leader(leader.into());
    }

    /// Runs once a heartbeat.
    pub fn tick(&mut self) {
        let cx = &mut self.cx;
        self.repairer.tick(cx);
        if cx.addresses.conclude(cx.now) {
            cx.emit(Action::RecordChanged);
        }
        for (id, address, nonce) in cx.addresses.greetings() {
            cx.greet(id, address, nonce);
        }
        // A swap that was withdrawn can still take effect, and the coordinator's watch may miss it.
        // So the record is also read now and then, even while all is well.
        let is_due = cx.since(self.read_at) > cx.config.failure_timeout * 16;
        if !cx.config.is_supervised && (self.peer_check.tick(cx, self.pre_vote.is_some()) || is_due)
        {
            self.read_at = cx.now;
            cx.emit(Action::ReadRecord);
        }
        if cx.records.proposal().is_some_and(|p| cx.since(p.sent_at) >= cx.config.heartbeat() / 2) {
            let is_follower = matches!(self.role, RoleState::Follower(_));
            if is_follower && self.pre_vote.is_none() && cx.records.version() > 0 {
                cx.records.withdraw();
            }
            cx.send_proposal();
        }
        if let RoleState::Leader(leader) = &mut self.role
            && let Err(reason) = leader.tick(cx)
        {
            self.resign(reason);
        }
    }

    /// Does whatever the inputs so far have made possible.
    pub fn advance(&mut self) {
        let cx = &mut self.cx;
        cx.save_record();
        if let RoleState::Candidate(candidate) = &mut self.role
            && let Err(reason) = candidate.advance(cx)
        {
            self.resign(reason);
        }
        match self.role {
            RoleState::Follower(_) => self.follow(),
            RoleState::Leader(_) => self.lead(),
            RoleState::Candidate(_) => {}
        }
        let leader = self.leader();
        let cx = &mut self.cx;
        if cx.can_write() && cx.log.synced() < cx.log.position() {
            cx.write(Write::Sync);
        }
        self.recorder.advance(cx);
        self.cleaner.advance(cx);
        self.packer.advance(cx);
        self.transfer.take_if(|transfer| transfer.settle(cx, leader));
        if std::mem::replace(&mut self.announced, leader) != leader {
            cx.emit(Action::LeaderChanged { leader, epoch: cx.epoch() });
        }
    }

    fn follow(&mut self) {
        let (cx, RoleState::Follower(follower)) = (&mut self.cx, &mut self.role) else { return };
        follower.advance(cx);
        if follower.has_leader(cx) || cx.records.version() == 0 {
            self.pre_vote = None;
            return;
        }
        if let (None, Some(suspect)) = (&self.pre_vote, follower.lost_leader())
            && !cx.config.is_supervised
        {
            tracing::warn!(leader = %suspect, "lost the leader");
            cx.addresses.set_unreachable(suspect, true);
            cx.emit(Action::Suspect(suspect));
        }
        self.pre_vote.get_or_insert_default().advance(cx);
    }

    fn lead(&mut self) {
        let (cx, RoleState::Leader(leader)) = (&mut self.cx, &mut self.role) else { return };
        leader.advance(cx, |cx| self.recorder.acknowledgeable(cx));
        let rest = cx.config.failure_timeout * 4;
        let is_full = cx.health().full;
        if (is_full || cx.damages.checkpoint().is_some())
            && self.transfer.is_none()
            && self.handed_over_at.is_none_or(|at| cx.since(at) > rest)
            && let Some(successor) = leader.followers.successor(cx)
            && (is_full || !successor.wants_checkpoint())
        {
            let successor = successor.id();
            let cause = if is_full { "the disk is full" } else { "the checkpoint is damaged" };
            tracing::warn!(%successor, "{cause}: passing leadership on");
            self.handed_over_at = Some(cx.now);
            self.transfer = Some(Transfer::new(cx, successor, Cause::Unwell));
        }
        if let Some(transfer) = &mut self.transfer
            && leader.has_replicated_all_to(cx, transfer.successor())
        {
            transfer.send_timeout_now(cx);
        }
    }

    /// Whether timers are running that a heartbeat is too coarse for.
    pub fn needs_fine_timer(&self) -> bool {
        self.pre_vote.as_ref().is_some_and(PreVote::needs_fine_timer)
            || self.recorder.is_behind(&self.cx)
            || matches!(&self.role, RoleState::Leader(leader) if leader.needs_fine_timer())
    }
}
