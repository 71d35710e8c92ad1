//! Does the protocol's errands at the coordinator, and keeps raft in step with the group.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log_segment::disk::OsDisk;
use log_segment::{Error, ErrorKind, Result};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::shared::{Event, Shared, with_way_out};
use super::{cleaning, cursors};
use crate::coordinator::raft::transport::Transport;
use crate::coordinator::raft::{Embedded, Journal, Wanted};
use crate::coordinator::{Swap, Versioned};
use crate::net::handshake::{GroupId, Hello, Purpose};
use crate::protocol::{self, GroupRecord, NodeId, Standing, Store};
use crate::runtime::{Task, unblock};

pub(super) struct Joined {
    pub group: GroupId,
    pub identity: u64,
    pub founders: Option<BTreeMap<u64, String>>,
}

/// The driver's handle. It has at most one errand of each kind under way.
pub(super) struct Coordination {
    shared: Arc<Shared>,
    joining: Option<oneshot::Sender<Joined>>,
    is_founder: bool,
    reading: Option<Task>,
    swapping: Option<(u64, GroupRecord, Task)>,
    suspecting: Option<Task>,
}

/// The folder of a node's directory that holds a raft journal for each identity.
pub(super) fn journals(shared: &Shared) -> PathBuf {
    shared.config.dir.join("coordinator")
}

/// The journal is made before the node joins a group, so that a member without one is known to have
/// lost it. Such a member has forgotten its votes, and could let one epoch be given out twice.
pub(super) async fn open_journal(shared: &Shared, store: &Store) -> Result<Option<Journal>> {
    if !shared.records.embedded {
        return Ok(None);
    }
    let (dir, is_member) =
        (journals(shared).join(store.identity().to_string()), store.cluster().is_some());
    let opened = unblock(move || {
        if is_member && log_segment::log_id(Arc::new(OsDisk), &dir)?.is_none() {
            let message = format!(
                "the coordinator's journal {dir:?} is missing, which is right only for a group \
                 that uses --etcd or a coordinator of its own"
            );
            return Err(Error::new(ErrorKind::Damaged, message));
        }
        Journal::open(&dir)
    });
    opened.await.map(Some).map_err(with_way_out)
}

/// Compares what the coordinator holds with the version that was `known` before it was asked.
///
/// No swap can succeed against a record that has gone back, so without a word on it the next
/// election would simply never end.
fn check_version(shared: &Shared, known: u64, stored: &Versioned) {
    let fault = (stored.version < known).then(|| {
        let name = shared.records.group_name();
        let holds = match stored.version {
            0 => "no record".into(),
            version => format!("version {version}"),
        };
        format!(
            "the coordinator has gone back: it holds {holds} under {name:?}, where this node has \
             seen version {known}, so no leader can be elected. Check --etcd and --etcd-prefix; if \
             etcd was restored or emptied, stop the writers and use `tidelog recover`"
        )
    });
    let before = std::mem::replace(&mut *shared.coordinator_fault.lock(), fault.clone());
    if let (None, Some(fault)) = (before, fault) {
        tracing::error!("{fault}");
    }
}

fn deliver(shared: &Shared, stored: &Versioned) {
    if stored.version == 0 {
        return shared.tell(Event::Record(None));
    }
    match GroupRecord::from_bytes(&stored.value) {
        Ok(record) => {
            shared
                .tell(Event::Record(Some(protocol::VersionedRecord::new(stored.version, record))));
        }
        Err(error) => tracing::error!("the coordinator holds an unreadable record: {error}"),
    }
}

impl Coordination {
    /// Also returns the work that goes on in the background. That ends only if it fails.
    pub fn new(
        shared: Arc<Shared>,
        journal: Option<Journal>,
    ) -> (Self, impl Future<Output = Error>) {
        let (joining, joined) = oneshot::channel();
        let work = run(shared.clone(), journal, joined);
        (
            Self {
                shared,
                joining: Some(joining),
                is_founder: false,
                reading: None,
                swapping: None,
                suspecting: None,
            },
            work,
        )
    }

    pub fn join(&mut self, joined: Joined) {
        self.is_founder = joined.founders.is_some();
        if let Some(joining) = self.joining.take() {
            let _ = joining.send(joined);
        }
    }

    /// `known` is the newest version of the record that this node has seen.
    pub fn read(&mut self, known: u64) {
        if self.shared.records.embedded && self.joining.is_some() {
            return self.shared.tell(Event::Record(None));
        }
        let shared = self.shared.clone();
        self.reading.take_if(|task| task.is_finished());
        self.reading.get_or_insert_with(|| {
            Task::spawn(async move {
                match shared.records.read(&shared.records.group_name()).await {
                    Ok(stored) => {
                        check_version(&shared, known, &stored);
                        deliver(&shared, &stored);
                    }
                    Err(error) => tracing::warn!("cannot read the group's record: {error}"),
                }
            })
        });
    }

    pub fn swap(&mut self, expected: u64, record: GroupRecord) {
        if let Some((version, sent, task)) = &self.swapping
            && (*version, sent) == (expected, &record)
            && !task.is_finished()
        {
            return;
        }
        let (shared, value) = (self.shared.clone(), Bytes::from(record.to_bytes()));
        let is_founder = self.is_founder;
        let task = Task::spawn(async move {
            // Once the record is stored, a restart no longer knows that there are cursors to bring.
            if is_founder && cursors::adopted(&shared).await.is_err() {
                return;
            }
            let name = shared.records.group_name();
            // An election waits on this, and the first attempt often went to a dead raft leader.
            for last in [false, true] {
                match shared.records.swap(&name, expected, Some(value.clone())).await {
                    Ok(Swap::Done(version)) => {
                        return deliver(&shared, &Versioned::new(version, value));
                    }
                    Ok(Swap::Stale(stored)) => return deliver(&shared, &stored),
                    Err(error) if last => {
                        tracing::warn!("cannot store the group's record: {error}")
                    }
                    Err(_) => {}
                }
            }
        });
        self.swapping = Some((expected, record, task));
    }

    pub fn suspect(&mut self, node: NodeId) {
        let record = self.shared.record.borrow();
        let identity = record.as_ref().and_then(|record| record.members.get(&node)?.identity);
        if let (Some(raft), Some(identity)) = (self.shared.records.raft().cloned(), identity) {
            self.suspecting.take_if(|task| task.is_finished());
            self.suspecting
                .get_or_insert_with(|| Task::spawn(async move { raft.suspect(identity.0).await }));
        }
    }
}

async fn run(
    shared: Arc<Shared>,
    journal: Option<Journal>,
    joined: oneshot::Receiver<Joined>,
) -> Error {
    let member = async {
        let Ok(joined) = joined.await else { return std::future::pending().await };
        let raft = async {
            let Some(journal) = journal else { return std::future::pending().await };
            match start_raft(&shared, journal, &joined).await {
                Ok(raft) => tokio::select! {
                    error = raft.failure() => error,
                    never = follow_members(&shared, &raft) => never,
                    never = follow_addresses(&shared, &raft) => never,
                },
                Err(error) => error,
            }
        };
        let cleaning = async {
            cursors::bring_along(&shared, &joined).await;
            cleaning::run(&shared).await
        };
        tokio::select! {
            error = raft => error,
            never = cleaning => never,
        }
    };
    tokio::select! {
        error = member => error,
        never = watch_record(&shared) => never,
    }
}

async fn start_raft(shared: &Shared, journal: Journal, joined: &Joined) -> Result<Arc<Embedded>> {
    let purpose = Purpose::Coordinator { address: shared.address().into() };
    let hello = Hello { purpose, group: Some(joined.group) };
    let protocol::Config { failure_timeout, disk_timeout, .. } = shared.config.protocol;
    let patience = (4 * failure_timeout).max(disk_timeout).max(Duration::from_secs(3));
    let transport = Transport::new(shared.credentials.clone(), hello, patience);
    let (identity, founders) = (joined.identity, joined.founders.clone());
    let started =
        Embedded::start(journal, identity, founders, transport, failure_timeout, disk_timeout);
    let raft = Arc::new(started.await.map_err(with_way_out)?);
    shared.records.use_raft(raft.clone());
    Ok(raft)
}

async fn watch_record(shared: &Shared) -> Error {
    let (name, mut seen) = (shared.records.group_name(), 0);
    loop {
        match shared.records.watch(&name, seen).await {
            Ok(stored) => {
                seen = stored.version;
                deliver(shared, &stored);
            }
            Err(error) => {
                tracing::debug!("cannot watch the group's record: {error}");
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

fn wanted(record: &GroupRecord) -> Wanted {
    let known = || record.members.values().filter_map(|member| Some((member.identity?.0, member)));
    // A replacement votes in raft only when it does in the group. Until then its seat stays empty.
    let settled = record.members.values().all(|member| member.standing != Standing::Replacing);
    let voters = known().filter(|(_, member)| member.standing == Standing::Voter);
    Wanted {
        nodes: known().map(|(identity, member)| (identity, member.address.clone())).collect(),
        voters: settled.then(|| voters.map(|(identity, _)| identity).collect()),
    }
}

/// From the record that the nodes pass among themselves, which needs no working raft.
async fn follow_addresses(shared: &Shared, raft: &Embedded) -> Error {
    let mut changes = shared.record.subscribe();
    loop {
        if let Some(record) = &*changes.borrow_and_update() {
            raft.set_addresses(wanted(record).nodes);
        }
        let _ = changes.changed().await;
    }
}

async fn follow_members(shared: &Shared, raft: &Embedded) -> Error {
    let mut changes = shared.record.subscribe();
    loop {
        let stored = || GroupRecord::from_bytes(&raft.local(&shared.records.group_name()).value);
        let step = raft.move_towards(|| stored().ok().map(|record| wanted(&record)));
        match timeout(Duration::from_secs(10), step).await {
            Ok(Ok(true)) => continue,
            Ok(Err(error)) => tracing::debug!("cannot change raft's members yet: {error}"),
            _ => {}
        }
        let _ = timeout(Duration::from_millis(250), changes.changed()).await;
    }
}

/// Why the coordinator might not survive what the group would, if that is so.
pub(super) fn problem(shared: &Shared) -> Option<String> {
    let record = shared.record.borrow();
    let record = record.as_ref().filter(|_| shared.records.embedded)?;
    let settled = shared.records.raft().is_some_and(|raft| raft.has_settled_on(&wanted(record)));
    (!settled).then(|| "the coordinator is electing a leader or changing its members".into())
}
