//! What leader, candidate and follower all need: the settings, the time, the log, the record, and
//! the way to ask the driver for something.
//!
//! It keeps one thing true itself: at most one job that writes the log or the fence runs at a time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, Offset};
use log_segment::{Error, ErrorKind};

use super::action::{Action, Refusal, Reply, RequestId};
use super::addresses::Addresses;
use super::config::Config;
use super::damages::Damages;
use super::job::{Job, Work, Write};
use super::message::{Body, Health, Message, Sender};
use super::record::{ClusterRecord, Identity, NodeId, Owner, VersionedRecord};
use super::record_state::RecordState;
use super::status::Counters;
use super::storage::Storage;

/// Logs an event that is routine for a partition, of which a node may have thousands.
macro_rules! note {
    ($cx:expr, $level:ident, $($event:tt)*) => {
        match $cx.config.is_supervised {
            true => tracing::debug!($($event)*),
            false => tracing::$level!($($event)*),
        }
    };
}
pub(super) use note;

/// How many failure timeouts a disk is remembered as full, unless a write succeeds.
const FULL_MEMORY: u32 = 10;

/// The job that is writing the log or the fence.
#[derive(Clone, Copy)]
struct Writing {
    since: Duration,
    moves_end: bool,
    empties: bool,
}

/// How far the log has been used, which limits what may be cleaned away.
#[derive(Default)]
pub(super) struct CleanLimits {
    /// This node's newest checkpoint, or its mark if it has no state machine.
    pub applied: Offset,
    pub compacted: Offset,
    /// The least that any member has applied, as the leader last said.
    pub applied_by_all: Offset,
}

/// The state of a node that belongs to a cluster, whatever its role.
pub(super) struct Context {
    pub config: Config,
    pub now: Duration,
    pub log: Box<dyn Storage>,
    pub records: RecordState,
    pub addresses: Addresses,
    pub damages: Damages,
    pub limits: CleanLimits,
    pub counters: Counters,
    identity: Identity,
    /// Tells this process from the node's earlier ones.
    run: u64,
    serial: u64,
    mark: Offset,
    writing: Option<Writing>,
    full_at: Option<Duration>,
    is_retiring: bool,
    failure: Option<Error>,
    actions: VecDeque<Action>,
}

impl Context {
    pub fn new(
        config: Config,
        identity: Identity,
        run: u64,
        log: Box<dyn Storage>,
        saved: Arc<VersionedRecord>,
    ) -> Self {
        let (mut addresses, mut damages) =
            (Addresses::new(config.failure_timeout), Damages::default());
        addresses.on_record(Duration::ZERO, &saved.record);
        damages.refresh(&*log);
        Self {
            config,
            now: Duration::ZERO,
            records: RecordState::new(saved),
            addresses,
            damages,
            limits: CleanLimits::default(),
            counters: Counters::default(),
            identity,
            run,
            serial: run,
            mark: log.high_watermark(),
            writing: None,
            full_at: None,
            is_retiring: false,
            failure: None,
            actions: VecDeque::new(),
            log,
        }
    }

    pub fn id(&self) -> NodeId {
        self.config.id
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

    pub fn record(&self) -> &ClusterRecord {
        &self.records.newest().record
    }

    pub fn epoch(&self) -> Epoch {
        self.record().epoch
    }

    /// The other members.
    pub fn peers(&self) -> Vec<NodeId> {
        let members = self.record().members.keys().copied();
        members.filter(|&id| id != self.id()).collect()
    }

    /// Whether enough seats are within reach to commit, as far as connections have shown.
    pub fn can_reach_quorum(&self) -> bool {
        let reachable = self.record().seats().filter(|&id| !self.addresses.is_unreachable(id));
        reachable.count() >= self.record().quorum()
    }

    pub fn is_admitted(&self) -> bool {
        self.record().admits(self.id(), self.identity)
    }

    pub fn is_fenced(&self) -> bool {
        self.records.is_fenced(self.id(), self.identity)
    }

    /// Starts to save the newest record, if a restart needs it and the disk is free.
    pub fn save_record(&mut self) {
        if self.can_write() && self.records.must_save(self.id(), self.identity) {
            self.write(Write::Save(self.records.newest().clone()));
        }
    }

    pub fn propose(&mut self, record: ClusterRecord) {
        self.records.propose(self.now, record);
        self.send_proposal();
    }

    pub fn send_proposal(&mut self) {
        self.actions.extend(self.records.swap(self.now));
    }

    pub fn emit(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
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
            version: self.records.version(),
            epoch: self.epoch(),
        };
        self.emit(Action::Send { to, address, message: Message { sender, body } });
    }

    /// Asks whoever is at `address` for its cluster. The answer carries `nonce` back.
    pub fn greet(&mut self, id: NodeId, address: Arc<str>, nonce: u64) {
        let hello = Body::Hello { address: self.config.address().into(), run: nonce };
        self.send_at(id, address, hello);
    }

    /// Tests the address that this node was started with against the one in the record. If it has
    /// moved and comes to lead, nobody else can store its new address.
    pub fn check_own_address(&mut self) {
        if self.is_admitted() && !self.config.is_supervised {
            let nonce = self.unique();
            self.addresses.on_announced(self.now, self.config.id, self.config.address(), nonce);
        }
    }

    pub fn send_record(&mut self, to: NodeId) {
        self.send(to, Body::Record(Box::new(VersionedRecord::clone(self.records.newest()))));
    }

    pub fn reply(&mut self, id: RequestId, result: Result<Reply, Refusal>) {
        self.emit(Action::Reply { id, result });
    }

    pub fn refuse(&mut self, id: RequestId, kind: ErrorKind, message: impl Into<String>) {
        self.reply(id, Err(Refusal::new(kind, message)));
    }

    /// The refusal that sends a caller on to `leader`.
    pub fn redirect(&self, leader: Option<NodeId>) -> Refusal {
        let address = |id| Some((id, self.addresses.get(id)?.to_string()));
        Refusal::NotLeader { leader: leader.and_then(address) }
    }

    pub fn start(&mut self, work: Work) {
        self.emit(Action::Run(Job(work)));
    }

    pub fn can_write(&self) -> bool {
        self.writing.is_none()
    }

    /// Whether a running job may move the log's end, so that nothing else may.
    pub fn is_rewriting(&self) -> bool {
        self.writing.is_some_and(|writing| writing.moves_end)
    }

    /// Whether a running job may have emptied the log already, while the mark is still the old one.
    pub fn is_emptying(&self) -> bool {
        self.writing.is_some_and(|writing| writing.empties)
    }

    pub fn write(&mut self, write: Write) {
        debug_assert!(self.can_write());
        let moves_end = !matches!(write, Write::Sync | Write::Save(_));
        let empties = matches!(write, Write::Reset);
        self.writing = Some(Writing { since: self.now, moves_end, empties });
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

    /// Stops the protocol for good. The first error is the one that is reported.
    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn fail_as_forked(&mut self) {
        let message = format!(
            "this directory has committed entries, up to offset {}, that the cluster's log lacks: \
             it was written to outside the cluster; move it away and start again",
            self.mark
        );
        self.fail(Error::new(ErrorKind::Forked, message));
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// The offset below which everything is known to be committed.
    pub fn mark(&self) -> Offset {
        self.mark
    }

    pub fn raise_mark(&mut self, mark: Offset) {
        if mark > self.mark {
            self.mark = mark;
            if let Err(error) = self.log.raise_high_watermark(mark) {
                self.fail(error);
            }
        }
    }

    /// Forgets all that was known of the log, which has been emptied.
    pub fn on_log_emptied(&mut self) {
        (self.mark, self.limits.applied, self.damages) = Default::default();
    }

    /// From now on this node passes leadership on, and never campaigns.
    pub fn retire(&mut self) {
        self.is_retiring = true;
    }

    pub fn health(&self) -> Health {
        let remembered = self.config.failure_timeout * FULL_MEMORY;
        Health {
            damaged: self.damages.segments().iter().any(|damage| !damage.offsets.is_empty()),
            full: self.full_at.is_some_and(|at| self.since(at) < remembered),
            hung: self.writing.is_some_and(|it| self.since(it.since) > self.config.disk_timeout),
            retiring: self.is_retiring,
            applied: match self.config.is_supervised {
                true => self.log.high_watermark(),
                false => self.limits.applied,
            },
            compacted: self.limits.compacted,
        }
    }

    /// Whether this node has damage that no peer can repair, and no checkpoint of its own beyond
    /// it. Only a leader's checkpoint can then carry it past the damage.
    pub fn is_stranded(&self) -> bool {
        self.limits.applied.max(self.log.first_offset()) < self.damages.lost_below()
    }

    /// Whether this node wants its leader's checkpoint, though its log is long enough.
    pub fn wants_checkpoint(&self) -> bool {
        self.is_stranded() || self.damages.checkpoint().is_some()
    }

    /// Whether this node may campaign. A full disk is no bar, since a trim needs a leader.
    pub fn can_lead(&self) -> bool {
        let health = self.health();
        self.records.version() > 0
            && self.is_admitted()
            && self.record().counts(self.id())
            && self.log.position() >= self.record().adopted
            && !(health.damaged || health.hung || health.retiring)
    }
}
