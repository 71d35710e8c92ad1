//! One log on a node: its protocol, its replica, its cursors and its cleaning.
//!
//! A partition knows no socket and no other log. What it needs of its host is [`Services`] and the
//! coordinator's [`Records`]. The host gives it [`Event`]s, and reads what it publishes here.

pub(super) mod applier;
pub(super) mod cleaning;
pub(super) mod cursors;
mod driver;
mod outputs;
mod record;
mod settings;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use log_core::{Epoch, Offset};
use log_segment::{Compaction, Error, ErrorKind, Log, Result};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::cursors::Cursors;
use self::driver::Driver;
use self::settings::Comparison;
use super::Leadership;
use super::hosted::{Asker, Bounds, Hosted, Visit, Visitor};
use super::records::Records;
use crate::Config;
use crate::api::Failure;
use crate::protocol::{
    self, ClusterRecord, Done, Identity, Job, Message, NodeId, Refusal, Request, Status, Store,
};
use crate::runtime::closed;

/// How long a leader's report waits for the members' settings. A client gives it a second in all.
const SETTINGS_PATIENCE: Duration = Duration::from_millis(500);

/// What a host does for its partitions.
pub(super) trait Services: Send + Sync {
    /// The message may be lost.
    fn send(&self, to: NodeId, address: Arc<str>, message: Message);

    /// Has [`Partition::work`] called with the job, on a thread that may block.
    fn run(&self, partition: Arc<Partition>, job: Job) -> Result<()>;

    /// How far this node's clock is ahead of the median of its own and those at these addresses.
    fn clock_lead(&self, addresses: Vec<String>) -> BoxFuture<'_, Duration>;
}

/// An input for the protocol. Each sender holds a share of some limit, which bounds the queue.
pub(super) enum Event {
    Message(Message, Option<OwnedSemaphorePermit>),
    Request(Request, Asker),
    /// A request that rests on what this node learned while it led this epoch.
    RequestIn(Epoch, Request, Asker),
    Done(Done),
    Record(Option<protocol::VersionedRecord>),
    /// A connection has failed: the one from this peer, or the one to it at this address.
    Unreachable(NodeId, Option<Arc<str>>),
    /// Part of a large message has crossed the link to or from this peer.
    Activity(NodeId),
    LeastCursor(Option<Offset>),
    Compaction(Option<Compaction>),
    Status(oneshot::Sender<Status>),
    /// A job that the protocol waits for has crashed.
    Failed(Error),
}

/// What is known once the directory belongs to a cluster.
#[derive(Clone)]
pub(super) struct Joined {
    /// The first members' identities and addresses, if this node is one of them and the record may
    /// not be stored yet.
    pub founders: Option<BTreeMap<u64, String>>,
}

pub(super) struct Partition {
    config: Arc<Config>,
    store: Store,
    records: Arc<Records>,
    events: mpsc::UnboundedSender<Event>,
    cursors: Cursors,
    settings: Comparison,
    /// How the coordinator was last found to have lost what it had stored, if it was.
    coordinator_fault: Mutex<Option<String>>,
    /// How far the state machine has come, or why it has stopped. The applier writes it.
    applied: watch::Sender<Result<Offset>>,

    // The driver writes the rest.
    log: OnceLock<Log>,
    joined: watch::Sender<Option<Joined>>,
    mark: watch::Sender<Offset>,
    leadership: watch::Sender<Leadership>,
    /// With the addresses that members have been found at.
    record: watch::Sender<Option<ClusterRecord>>,
    /// The version of that record.
    version: AtomicU64,
    /// How often the log was replaced by another node's checkpoint.
    installs: AtomicU64,
    /// How often it was emptied to start over, which leaves no checkpoint to go on from.
    resets: AtomicU64,
    /// Whether no leader has admitted this directory yet, so that its log may still be emptied.
    awaits_admission: AtomicBool,
}

/// The events that wait for a partition that does not run yet.
pub(super) struct Inbox(mpsc::UnboundedReceiver<Event>);

/// Adds what to do about damage that a node cannot mend from its peers.
pub(super) fn with_way_out(error: Error) -> Error {
    if error.kind() != ErrorKind::Damaged {
        return error;
    }
    let what = error.damage().map_or_else(|| error.to_string(), ToString::to_string);
    let message = format!(
        "{what}. If the other members have a quorum, empty this node's directory, except for any \
         folder `topics`, and start it again: it copies the log from them. Otherwise keep the directory, and turn to a backup, \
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

impl Partition {
    pub fn new(config: Arc<Config>, store: Store, records: Arc<Records>) -> (Arc<Self>, Inbox) {
        let (events, inbox) = mpsc::unbounded_channel();
        let leadership = Leadership { leader: None, epoch: Epoch(0), is_leader: false };
        let partition = Self {
            config,
            store,
            records,
            events,
            cursors: Cursors::default(),
            settings: Comparison::default(),
            coordinator_fault: Mutex::default(),
            applied: watch::Sender::new(Ok(Offset(0))),
            log: OnceLock::new(),
            joined: watch::Sender::default(),
            mark: watch::Sender::default(),
            leadership: watch::Sender::new(leadership),
            record: watch::Sender::default(),
            version: 0.into(),
            installs: 0.into(),
            resets: 0.into(),
            awaits_admission: true.into(),
        };
        (Arc::new(partition), Inbox(inbox))
    }

    /// Adds this partition's tasks to `tasks`. One of them ends only if the partition fails.
    pub fn start(
        self: &Arc<Self>,
        inbox: Inbox,
        host: Arc<dyn Services>,
        tasks: &mut JoinSet<Error>,
    ) {
        match Driver::new(self.clone(), host.clone()) {
            Ok(driver) => tasks.spawn(driver.run(inbox.0)),
            Err(error) => tasks.spawn(async { error }),
        };
        tasks.spawn(record::watch(self.clone()));
        let this = self.clone();
        tasks.spawn(async move {
            cursors::bring_along(&this, &this.joined().await).await;
            cleaning::run(&this, &*host).await
        });
    }

    /// Says that nobody leads, now that the tasks have been stopped.
    pub fn on_stopped(&self) {
        self.leadership.send_modify(|known| (known.leader, known.is_leader) = (None, false));
    }

    /// Syncs and closes the log, and lets go of the directory. Blocks.
    pub fn close(&self) -> Result<()> {
        self.store.close()
    }

    /// Does a job. Blocks. The protocol waits for every job, so one that panics stops the
    /// partition.
    pub fn work(&self, job: Job) {
        let name = job.name();
        self.tell(match catch_unwind(AssertUnwindSafe(|| self.store.run(job))) {
            Ok(done) => Event::Done(done),
            Err(_) => {
                let message = format!("internal error: the disk job \"{name}\" panicked");
                Event::Failed(Error::new(ErrorKind::Io, message))
            }
        });
    }

    /// After the protocol has stopped, events are dropped.
    pub fn tell(&self, event: Event) {
        let _ = self.events.send(event);
    }

    /// What this node knows now.
    pub async fn status(&self) -> Result<Status> {
        let (asker, status) = oneshot::channel();
        self.tell(Event::Status(asker));
        let mut status = status.await.map_err(|_| closed())?;
        status.warnings = self.settings.warnings();
        status.problem = self.coordinator_fault.lock().clone().or(status.problem);
        if let Err(error) = self.applied() {
            (status.ready, status.problem) = (false, Some(error.to_string()));
        }
        Ok(status)
    }

    /// A leader's status speaks for the cluster. This makes the next one newer than this call.
    pub async fn refresh_status(&self) -> Result<(), Failure> {
        if self.leadership().is_leader {
            let settings = timeout(SETTINGS_PATIENCE, self.settings.exchange(self));
            tokio::join!(self.ask(Request::RollCall), settings).0?;
        }
        Ok(())
    }

    /// Until this node's settings are stored, the others may act on those of its last start.
    pub fn has_stored_settings(&self) -> bool {
        self.settings.are_stored()
    }

    pub fn identity(&self) -> Identity {
        self.store.identity()
    }

    /// Waits until the directory belongs to a cluster.
    pub async fn joined(&self) -> Joined {
        let mut joined = self.joined.subscribe();
        let joined = joined.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        joined.expect("the sender lives as long as the partition")
    }

    pub fn log(&self) -> Result<Log> {
        let waiting =
            || Error::new(ErrorKind::Unavailable, "the node has not joined a cluster yet");
        self.log.get().cloned().ok_or_else(waiting)
    }

    /// The log, if clients and the state machine may see it. Until a leader has admitted the
    /// directory, it may hold entries that were appended outside the cluster.
    pub fn served_log(&self) -> Result<Log> {
        let log = self.log()?;
        if self.awaits_admission.load(Ordering::SeqCst) {
            let message = "no leader has accepted this node's directory yet";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(log)
    }

    pub fn mark(&self) -> Offset {
        *self.mark.borrow()
    }

    pub fn watch_leadership(&self) -> watch::Receiver<Leadership> {
        self.leadership.subscribe()
    }

    /// Looks at the newest record, once there is one.
    pub fn with_record<T>(&self, look: impl FnOnce(&ClusterRecord) -> T) -> Option<T> {
        self.record.borrow().as_ref().map(look)
    }

    pub fn record_version(&self) -> u64 {
        self.version.load(Ordering::SeqCst)
    }

    /// Whether the directory has left a cluster in a forced recovery.
    pub fn was_recovered(&self) -> bool {
        self.store.was_recovered()
    }

    pub fn watch_record(&self) -> watch::Receiver<Option<ClusterRecord>> {
        self.record.subscribe()
    }

    pub fn applied(&self) -> Result<Offset> {
        self.applied.borrow().clone()
    }

    pub fn watch_applied(&self) -> watch::Receiver<Result<Offset>> {
        self.applied.subscribe()
    }
}

impl Hosted for Partition {
    fn leadership(&self) -> Leadership {
        *self.leadership.borrow()
    }

    fn bounds(&self) -> Result<Bounds> {
        let log = self.served_log()?;
        Ok(Bounds { log: log.id(), mark: log.high_watermark(), first_offset: log.first_offset() })
    }

    async fn await_mark(&self, offset: Offset, limit: Duration) {
        let _ = timeout(limit, self.mark.subscribe().wait_for(|mark| *mark >= offset)).await;
    }

    async fn visit<T: 'static>(&self, work: Visitor<T>) -> Result<Visit<T>> {
        self.visit_slowly(work)
    }

    fn visit_slowly<T: 'static>(&self, work: Visitor<T>) -> Result<Visit<T>> {
        let log = self.served_log()?;
        Ok(Box::new(move || work(&log)))
    }

    fn submit(&self, epoch: Option<Epoch>, request: Request, asker: Asker) {
        self.tell(match epoch {
            Some(epoch) => Event::RequestIn(epoch, request, asker),
            None => Event::Request(request, asker),
        });
    }

    fn records(&self) -> &Records {
        &self.records
    }

    async fn cursor_prefix(&self) -> Result<String> {
        self.records.limited(ErrorKind::Unavailable, cursors::adopted(self)).await?;
        Ok(self.records.cursor_prefix(self.log()?.id()))
    }

    fn cursor_moves(&self) -> &cursors::Moves {
        &self.cursors.moves
    }

    async fn check_room_for_cursor(&self) -> Result<()> {
        cursors::check_room(self).await
    }

    fn on_least_cursor(&self, least: Option<Offset>) {
        self.tell(Event::LeastCursor(least));
    }

    fn other_addresses(&self) -> Vec<String> {
        let record = self.record.borrow();
        let members = record.iter().flat_map(|record| &record.members);
        members
            .filter(|(id, _)| **id != self.config.protocol.id)
            .map(|(_, it)| it.address.clone())
            .collect()
    }
}
