//! What a node's tasks share: the way to the protocol, and what it last made known.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use log_core::{Epoch, Offset};
use log_segment::{Compaction, Error, ErrorKind, Log, Result};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, RwLock, mpsc, oneshot, watch};
use tokio::time::Instant;

use super::Leadership;
use super::metrics::Measures;
use super::records::Records;
use super::settings::Comparison;
use crate::Config;
use crate::api::{Answer, Failure, View, unexpected};
use crate::net::budget::Budget;
use crate::net::frame::ENVELOPE_BYTES;
use crate::net::service::{Budgets, Responder};
use crate::net::tls::Credentials;
use crate::protocol::{self, Done, GroupRecord, Message, NodeId, Refusal, Reply, Status};
use crate::runtime::closed;

/// An input for the protocol. Each sender holds a share of some limit, which bounds the queue.
pub(super) enum Event {
    Message(Message, Option<OwnedSemaphorePermit>),
    Request(protocol::Request, Asker),
    /// A request that rests on what this node learned while it led this epoch.
    RequestIn(Epoch, protocol::Request, Asker),
    Done(Done),
    Record(Option<protocol::VersionedRecord>),
    /// A connection has failed: the one from this peer, or the one to it at this address.
    Unreachable(NodeId, Option<Arc<str>>),
    Transfer(NodeId),
    LeastCursor(Option<Offset>),
    Compaction(Option<Compaction>),
    Status(oneshot::Sender<Status>),
    /// A thread that the protocol waits for has crashed.
    Failed(Error),
}

pub(super) enum Asker {
    /// An append, answered straight onto its connection.
    Append(Responder<Answer>, Instant),
    Task(oneshot::Sender<Result<Reply, Refusal>>),
}

pub(super) struct Shared {
    pub config: Config,
    pub credentials: Arc<Credentials>,
    pub events: mpsc::UnboundedSender<Event>,
    /// There once the node belongs to a group.
    pub log: OnceLock<Log>,
    pub view: watch::Sender<View>,
    pub mark: watch::Sender<Offset>,
    pub leadership: watch::Sender<Leadership>,
    /// With the addresses that members have been found at.
    pub record: watch::Sender<Option<GroupRecord>>,
    /// How often the log was replaced by another node's checkpoint.
    pub installs: watch::Sender<u64>,
    /// How often it was emptied to start over, which leaves no checkpoint to go on from.
    pub resets: AtomicU64,
    /// Whether the group has yet to accept this directory, and so may have its log emptied.
    pub is_on_trial: AtomicBool,
    /// How far the state machine has come, or why it has stopped.
    pub applied: watch::Sender<Result<Offset>>,
    pub records: Records,
    /// How the coordinator was last found to have lost what it had stored, if it was.
    pub coordinator_fault: Mutex<Option<String>>,
    pub settings: Comparison,
    /// Shared by the moves of cursors. Retention takes it alone to read them and ask for its trim.
    pub cursor_moves: RwLock<()>,
    /// The bytes of clients' requests that are not answered yet.
    pub in_flight: Budget,
    pub budgets: Budgets,
    /// Counts the disk calls made for clients, so that they leave threads for the protocol's jobs.
    pub disk_calls: Budget,
    pub measures: Measures,
}

/// Adds what to do about damage that a node cannot mend from its peers.
pub(super) fn with_way_out(error: Error) -> Error {
    if error.kind() != ErrorKind::Damaged {
        return error;
    }
    let what = error.damage().map_or_else(|| error.to_string(), ToString::to_string);
    let message = format!(
        "{what}. If the other members have a quorum, empty this node's directory and start it \
         again: it copies the log from them. Otherwise keep the directory, and turn to a backup, \
         `tidelog repair` or `tidelog recover`"
    );
    Error::new(ErrorKind::Damaged, message)
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotLeader { .. } => Self::NotLeader,
            Refusal::Error(error) => error.into(),
        }
    }
}

impl Shared {
    /// After the protocol has stopped, events are dropped.
    pub fn tell(&self, event: Event) {
        let _ = self.events.send(event);
    }

    /// Gives the protocol a request now, ahead of any later one. The future is its answer.
    pub fn send(
        &self,
        event: impl FnOnce(Asker) -> Event,
    ) -> impl Future<Output = Result<Reply, Failure>> {
        let (asker, reply) = oneshot::channel();
        self.tell(event(Asker::Task(asker)));
        let stopped = |_| Error::new(ErrorKind::OutcomeUnknown, "the node stopped meanwhile");
        async move { Ok(reply.await.map_err(stopped)??) }
    }

    pub async fn ask(&self, request: protocol::Request) -> Result<Reply, Failure> {
        self.send(|asker| Event::Request(request, asker)).await
    }

    pub async fn ask_offset(&self, request: protocol::Request) -> Result<Offset, Failure> {
        match self.ask(request).await? {
            Reply::Mark(offset) => Ok(offset),
            _ => Err(unexpected().into()),
        }
    }

    pub async fn status(&self) -> Result<Status> {
        let (asker, status) = oneshot::channel();
        self.tell(Event::Status(asker));
        let mut status = status.await.map_err(|_| closed())?;
        status.warnings = self.settings.warnings();
        let keeps = |cause| format!("node {} keeps its former certificate: {cause}", status.id);
        status.warnings.extend(self.credentials.refusal().map(keeps));
        status.problem = self.coordinator_fault.lock().clone().or(status.problem);
        if let Some(problem) = self.credentials.expired() {
            (status.ready, status.problem) = (false, Some(problem));
        }
        if let Err(error) = &*self.applied.borrow() {
            (status.ready, status.problem) = (false, Some(error.to_string()));
        }
        Ok(status)
    }

    pub fn log(&self) -> Result<Log> {
        let waiting = || Error::new(ErrorKind::Unavailable, "the node has not joined a group yet");
        self.log.get().cloned().ok_or_else(waiting)
    }

    /// The log, if clients may see it. Until the group has accepted a directory, it may hold
    /// entries that were appended outside the group.
    pub fn served_log(&self) -> Result<Log> {
        let log = self.log()?;
        if self.is_on_trial.load(Ordering::SeqCst) {
            let message = "no leader has accepted this node's directory yet";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(log)
    }

    /// The address that others reach this node at, as it was configured.
    pub fn address(&self) -> &str {
        &self.config.protocol.peers[&self.config.protocol.id]
    }
}

/// The largest message that a client may send.
pub(super) fn request_bytes(config: &Config) -> usize {
    let limits = &config.limits;
    limits.batch_bytes.max(limits.entry_bytes).min(1 << 30) + ENVELOPE_BYTES
}
