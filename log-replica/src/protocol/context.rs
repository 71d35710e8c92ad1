//! What every part of the protocol shares: the record, the log, the time and the way out.
//!
//! It keeps two things true. At most one job that writes the log or the fence runs at a time. And
//! a proposal stays pending until a later version of the record is seen, since a swap that timed
//! out can still happen.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, Offset};
use log_segment::{Damage, Error, ErrorKind};

use super::action::{Action, Refusal, Reply, RequestId};
use super::addresses::Addresses;
use super::config::Config;
use super::job::{Job, Work, Write};
use super::message::{Body, Condition, Message, Sender};
use super::record::{GroupRecord, Identity, NodeId, Owner, VersionedRecord};
use super::status::Counters;
use super::storage::Storage;

/// How many failure timeouts a disk is remembered as full, unless a write succeeds.
const FULL_MEMORY: u32 = 10;

/// A record that this node has asked the coordinator to store in place of the current one.
pub(super) struct Proposal {
    pub record: GroupRecord,
    pub since: Duration,
    pub sent_at: Duration,
}

/// The state of a node that belongs to a group.
pub(super) struct Context {
    pub config: Config,
    pub identity: Identity,
    /// Tells this process from the node's earlier ones.
    pub run: u64,
    pub now: Duration,
    pub log: Box<dyn Storage>,
    pub actions: VecDeque<Action>,
    pub counters: Counters,
    /// The newest record seen.
    pub group: Arc<VersionedRecord>,
    /// The record on this node's disk. Its epoch is the fence.
    pub saved: Arc<VersionedRecord>,
    pub proposal: Option<Proposal>,
    /// The offset below which everything is known to be committed.
    pub mark: Offset,
    /// Peers whose connection has failed since their last message.
    pub unreachable: BTreeSet<NodeId>,
    pub damage: Vec<Damage>,
    /// What this node has applied and compacted, and what the whole group has applied.
    pub applied: Offset,
    pub compacted: Offset,
    pub group_applied: Offset,
    /// Damage below this offset cannot be repaired, because the peers have trimmed it away.
    pub lost_below: Offset,
    /// The offset of the newest checkpoint, if that is damaged.
    pub damaged_checkpoint: Option<Offset>,
    /// The version of a former group's record, which the founding record is to replace.
    pub superseded: u64,
    pub retiring: bool,
    pub failure: Option<Error>,
    pub addresses: Addresses,
    /// When the running write began, and whether it moves the log's end.
    writing: Option<(Duration, bool)>,
    full_at: Option<Duration>,
    serial: u64,
}

impl Context {
    pub fn new(
        config: Config,
        identity: Identity,
        run: u64,
        log: Box<dyn Storage>,
        saved: Arc<VersionedRecord>,
    ) -> Self {
        let mut cx = Self {
            addresses: Addresses::new(config.failure_timeout),
            config,
            identity,
            run,
            now: Duration::ZERO,
            actions: VecDeque::new(),
            counters: Counters::default(),
            group: saved.clone(),
            saved: saved.clone(),
            proposal: None,
            mark: log.high_watermark(),
            unreachable: BTreeSet::new(),
            damage: log.damage(),
            applied: Offset(0),
            compacted: Offset(0),
            group_applied: Offset(0),
            lost_below: Offset(0),
            damaged_checkpoint: None,
            superseded: 0,
            retiring: false,
            failure: None,
            writing: None,
            full_at: None,
            serial: run,
            log,
        };
        cx.adopt(saved);
        cx
    }

    pub fn id(&self) -> NodeId {
        self.config.id
    }

    pub fn record(&self) -> &GroupRecord {
        &self.group.record
    }

    pub fn epoch(&self) -> Epoch {
        self.group.record.epoch
    }

    pub fn as_owner(&self) -> Owner {
        Owner { id: self.id(), run: self.run }
    }

    pub fn since(&self, then: Duration) -> Duration {
        self.now.saturating_sub(then)
    }

    /// A number that this node has not used before.
    pub fn unique(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// Whether the disk holds this node's promise to ignore older epochs, and whether it knows
    /// that the node is a member: one that restarts as an outsider may empty its log.
    pub fn is_fenced(&self) -> bool {
        let saved = &self.saved.record;
        saved.epoch == self.epoch() && saved.admits(self.id(), self.identity) == self.is_admitted()
    }

    pub fn is_admitted(&self) -> bool {
        self.record().admits(self.id(), self.identity)
    }

    /// Makes a later record the current one, which settles any proposal.
    pub fn adopt(&mut self, group: Arc<VersionedRecord>) {
        self.addresses.on_record(self.now, &group.record);
        self.group = group;
        self.proposal = None;
    }

    pub fn propose(&mut self, record: GroupRecord) {
        self.proposal = Some(Proposal { record, since: self.now, sent_at: self.now });
        self.send_proposal();
    }

    pub fn send_proposal(&mut self) {
        if let Some(proposal) = &mut self.proposal {
            proposal.sent_at = self.now;
            self.actions.push_back(Action::SwapRecord {
                expected: self.group.version.max(self.superseded),
                record: proposal.record.clone(),
            });
        }
    }

    /// The other members.
    pub fn peers(&self) -> Vec<NodeId> {
        let members = self.record().members.keys().copied();
        members.filter(|&id| id != self.id()).collect()
    }

    pub fn send(&mut self, to: NodeId, body: Body) {
        if let Some(address) = self.addresses.get(to).cloned() {
            self.send_at(to, address, body);
        }
    }

    pub fn send_at(&mut self, to: NodeId, address: Arc<str>, body: Body) {
        let sender = Sender {
            id: self.id(),
            identity: self.identity,
            cluster: Some(self.record().cluster),
            version: self.group.version,
            epoch: self.epoch(),
        };
        self.actions.push_back(Action::Send { to, address, message: Message { sender, body } });
    }

    /// Asks whoever is at `address` for its group. The answer carries `nonce` back.
    pub fn greet(&mut self, id: NodeId, address: Arc<str>, nonce: u64) {
        self.send_at(
            id,
            address,
            Body::Hello { address: self.config.address().into(), run: nonce },
        );
    }

    pub fn send_record(&mut self, to: NodeId) {
        self.send(to, Body::Record(Box::new(VersionedRecord::clone(&self.group))));
    }

    pub fn reply(&mut self, id: RequestId, result: Result<Reply, Refusal>) {
        self.actions.push_back(Action::Reply { id, result });
    }

    pub fn refuse(&mut self, id: RequestId, kind: ErrorKind, message: impl Into<String>) {
        self.reply(id, Err(Refusal::new(kind, message)));
    }

    pub fn start(&mut self, work: Work) {
        self.actions.push_back(Action::Run(Job(work)));
    }

    pub fn can_write(&self) -> bool {
        self.writing.is_none()
    }

    /// Whether a running job may move the log's end, so that nothing else may.
    pub fn is_rewriting(&self) -> bool {
        matches!(self.writing, Some((_, true)))
    }

    pub fn write(&mut self, write: Write) {
        debug_assert!(self.can_write());
        let rewrites = !matches!(write, Write::Sync | Write::Save(_));
        self.writing = Some((self.now, rewrites));
        self.start(Work::Write(write));
    }

    pub fn finish_write(&mut self) {
        self.writing = None;
    }

    /// Learns from an attempt to add to the log whether the disk is full, or the store unusable.
    pub fn note_write<T>(&mut self, result: &Result<T, Error>) {
        let Err(error) = result else {
            self.full_at = None;
            return;
        };
        match error.kind() {
            ErrorKind::Full => self.full_at = Some(self.now),
            ErrorKind::OutcomeUnknown | ErrorKind::Io | ErrorKind::Closed => {
                self.fail(error.clone());
            }
            _ => {}
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn raise_mark(&mut self, mark: Offset) {
        if mark > self.mark {
            self.mark = mark;
            if let Err(error) = self.log.raise_high_watermark(mark) {
                self.fail(error);
            }
        }
    }

    pub fn condition(&self) -> Condition {
        let remembered = self.config.failure_timeout * FULL_MEMORY;
        let is_late = |(since, _)| self.since(since) > self.config.disk_timeout;
        Condition {
            damaged: self.damage.iter().any(|damage| !damage.offsets.is_empty()),
            full: self.full_at.is_some_and(|at| self.since(at) < remembered),
            hung: self.writing.is_some_and(is_late),
            retiring: self.retiring,
            applied: self.applied,
            compacted: self.compacted,
        }
    }

    /// Whether only a newer checkpoint can carry this node past damage that no peer can repair.
    pub fn is_stranded(&self) -> bool {
        self.applied < self.lost_below && self.log.first_offset() < self.lost_below
    }

    /// Whether this node wants its leader's checkpoint, though its log is long enough.
    pub fn wants_checkpoint(&self) -> bool {
        self.is_stranded() || self.damaged_checkpoint.is_some()
    }

    /// Whether this node may stand for election. A full disk is no bar: a trim needs a leader.
    pub fn can_lead(&self) -> bool {
        let condition = self.condition();
        self.group.version > 0
            && self.is_admitted()
            && self.record().counts(self.id())
            && self.log.position() >= self.record().adopted
            && !(condition.damaged || condition.hung || condition.retiring)
    }
}
