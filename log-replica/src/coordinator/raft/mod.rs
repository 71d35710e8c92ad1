//! The default coordinator: openraft inside the nodes, with nothing else to run.
//!
//! A node's id in raft is its directory's random identity, so an id is never used twice. Any node
//! takes calls and forwards them to raft's leader.

mod elections;
mod format;
mod journal;
mod machine;
mod members;
#[cfg(test)]
pub(crate) mod samples;
#[cfg(test)]
mod tests;
pub(crate) mod transport;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log_segment::{Error, ErrorKind, Result};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{InitializeError, RaftError};
use openraft::raft::VoteResponse;
use openraft::{BasicNode, Raft, ReadPolicy, SnapshotPolicy};

use self::elections::Elections;
use self::format::SwapCommand;
pub(crate) use self::journal::Journal;
use self::machine::{Applied, Machine};
pub(crate) use self::members::Wanted;
use self::transport::{Addressed, Operation, Outcome, Question, Transport};
use super::{Bookmark, Changes, Coordinator, Reply, Swap, Versioned, table};
use crate::runtime::{Task, closed, unblock};

openraft::declare_raft_types!(pub(crate) Types: D = SwapCommand, R = Option<Swap>);

pub(crate) struct Embedded {
    identity: u64,
    raft: Raft<Types, Machine>,
    journal: Journal,
    applied: tokio::sync::watch::Receiver<Applied>,
    transport: Transport,
    elections: Arc<Elections>,
    _election_timer: Task,
}

impl std::fmt::Debug for Embedded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "openraft as {:016x}", self.identity)
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("the coordinator failed: {cause}"))
}

impl Embedded {
    /// `founders` are the identities and addresses that a new cluster starts with.
    pub async fn start(
        journal: Journal,
        identity: u64,
        founders: Option<BTreeMap<u64, String>>,
        transport: Transport,
        failure_timeout: Duration,
        disk_timeout: Duration,
    ) -> Result<Self> {
        let machine = Machine::new(journal.clone()).map_err(failed)?;
        let applied = machine.applied.subscribe();
        let beat = (failure_timeout.as_millis() as u64 / 8).max(10);
        // A vote waits for a sync on each side. `Elections` says when a leader counts as dead.
        let vote_time = 3 * beat + 2 * disk_timeout.as_millis() as u64;
        let config = openraft::Config {
            heartbeat_interval: beat,
            election_timeout_min: vote_time,
            election_timeout_max: vote_time + 2 * beat,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(1000),
            max_in_snapshot_log_to_keep: 100,
            purge_batch_size: 100,
            api_batch_capacity: 64,
            backoff: "20ms 40ms 80ms 160ms ...200ms".into(),
            enable_pre_vote: Some(true),
            enable_leader_restore: Some(false),
            ..Default::default()
        };
        let config = Arc::new(config.validate().map_err(failed)?);
        let raft = Raft::new(identity, config, transport.clone(), journal.clone(), machine);
        let raft = raft.await.map_err(failed)?;
        if let Some(founders) = founders.filter(|founders| founders.contains_key(&identity)) {
            let nodes: BTreeMap<_, _> =
                founders.into_iter().map(|(id, address)| (id, BasicNode::new(address))).collect();
            match raft.initialize(nodes).await {
                Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => {}
                Err(cause) => return Err(failed(cause)),
            }
        }
        let heartbeat = Duration::from_millis(beat);
        let elections =
            Arc::new(Elections::new(identity, raft.clone(), journal.clone(), heartbeat));
        let timer = elections.clone();
        let _election_timer = Task::spawn(async move { timer.run().await });
        Ok(Self { identity, raft, journal, applied, transport, elections, _election_timer })
    }

    /// The records in a stopped node's journal, with those not known to be committed. Blocks.
    pub fn salvage(dir: &Path, prefix: &str) -> Result<Vec<(String, Versioned)>> {
        let journal = Journal::open(dir)?;
        let mut applied = Applied::saved(&journal).map_err(failed)?;
        for entry in journal.entries() {
            if !applied.covers(&entry) {
                applied.apply(entry);
            }
        }
        Ok(applied.table.list(prefix))
    }

    /// Resolves if raft stops by itself, as it does when its disk fails.
    pub async fn failure(&self) -> Error {
        let mut metrics = self.raft.metrics();
        loop {
            if let Err(cause) = &metrics.borrow_watched().running_state {
                return failed(cause);
            }
            if metrics.changed().await.is_err() {
                return failed("it has stopped");
            }
        }
    }

    pub async fn shutdown(&self) -> Result<()> {
        self.elections.retire();
        self.raft.shutdown().await.map_err(failed)?;
        let journal = self.journal.clone();
        unblock(move || journal.close()).await
    }

    /// Answers another node.
    pub async fn answer(&self, (identity, question): Addressed) -> Outcome {
        if identity != self.identity {
            return Outcome::Refused("the node at this address has another identity".into());
        }
        if matches!(question, Question::Append(_) | Question::Snapshot(..) | Question::Vote(_)) {
            self.elections.on_heard();
        }
        let raft = &self.raft;
        let voted = |response: VoteResponse<Types>| Outcome::Vote(response.into());
        let answered = match question {
            Question::Forwarded(operation) => return self.lead(operation).await,
            Question::Append(request) => {
                let appended = raft.append_entries(request.into()).await;
                appended.map(|response| Outcome::Append(response.into())).map_err(failed)
            }
            Question::Vote(request) => raft.vote(request.into()).await.map(voted).map_err(failed),
            Question::PreVote(request) => {
                raft.pre_vote(request.into()).await.map(voted).map_err(failed)
            }
            Question::Snapshot(vote, snapshot) => {
                let installed = raft.install_full_snapshot(vote.into(), snapshot.into()).await;
                installed.map(|response| Outcome::Snapshot(response.vote.into())).map_err(failed)
            }
            Question::Transfer(request) => {
                let handled = raft.handle_transfer_leader(request.into()).await;
                handled
                    .map(|response| Outcome::Transfer(response.map_err(Into::into)))
                    .map_err(failed)
            }
        };
        answered.unwrap_or_else(|error| Outcome::Failed(error.to_string()))
    }

    /// Carries out an operation as raft's leader.
    async fn lead(&self, operation: Operation) -> Outcome {
        if !self.raft.is_leader() {
            return Outcome::Refused("this node no longer leads it".into());
        }
        if !matches!(operation, Operation::Swap(_))
            && let Err(cause) = self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await
        {
            return Outcome::Refused(cause.to_string());
        }
        match operation {
            Operation::Read(name) => Outcome::Read(self.applied.borrow().table.read(&name)),
            Operation::List(prefix) => Outcome::List(self.applied.borrow().table.list(&prefix)),
            Operation::Swap(command) => match self.raft.client_write(command).await {
                Ok(written) => {
                    written.data.map_or(Outcome::Failed("no answer".into()), Outcome::Swap)
                }
                Err(cause) if cause.forward_to_leader().is_some() => {
                    Outcome::Failed("it is electing a leader".into())
                }
                Err(cause) => Outcome::Failed(cause.to_string()),
            },
        }
    }

    /// Tries until some leader has taken the operation. The caller limits the time.
    async fn perform(&self, operation: Operation) -> Outcome {
        loop {
            let leader = self.leader();
            let attempt = async {
                match &leader {
                    Some((identity, _)) if *identity == self.identity => {
                        self.lead(operation.clone()).await
                    }
                    Some((identity, address)) => {
                        let question = Question::Forwarded(operation.clone());
                        self.transport.ask(address, *identity, question).await
                    }
                    None => Outcome::Refused("it has no leader".into()),
                }
            };
            let known = leader.as_ref().map(|(identity, _)| *identity);
            let outcome = tokio::select! {
                biased;
                outcome = attempt => outcome,
                () = self.leader_other_than(known) => Outcome::Failed("its leader changed".into()),
            };
            match outcome {
                Outcome::Failed(_) if matches!(operation, Operation::Swap(_)) => return outcome,
                Outcome::Failed(_) | Outcome::Refused(_) => {
                    let changed = self.leader_other_than(known);
                    let _ = tokio::time::timeout(Duration::from_millis(25), changed).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// This node's copy of a record, which may be behind.
    pub fn local(&self, name: &str) -> Versioned {
        self.applied.borrow().table.read(name)
    }
}

impl Coordinator for Embedded {
    fn read<'a>(&'a self, name: &'a str) -> Reply<'a, Versioned> {
        Box::pin(async move {
            match self.perform(Operation::Read(name.into())).await {
                Outcome::Read(record) => Ok(record),
                other => Err(other.into_error()),
            }
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Reply<'a, Vec<(String, Versioned)>> {
        Box::pin(async move {
            match self.perform(Operation::List(prefix.into())).await {
                Outcome::List(records) => Ok(records),
                other => Err(other.into_error()),
            }
        })
    }

    fn swap<'a>(&'a self, name: &'a str, expected: u64, value: Option<Bytes>) -> Reply<'a, Swap> {
        Box::pin(async move {
            let command = SwapCommand { name: name.into(), expected, value };
            match self.perform(Operation::Swap(command)).await {
                Outcome::Swap(outcome) => Ok(outcome),
                other => Err(other.into_error()),
            }
        })
    }

    fn changes<'a>(&'a self, prefix: &'a str, after: Option<Bookmark>) -> Reply<'a, Changes> {
        Box::pin(table::changes(self.applied.clone(), |applied| &applied.table, prefix, after))
    }

    fn watch<'a>(&'a self, name: &'a str, seen: u64) -> Reply<'a, Versioned> {
        Box::pin(async move {
            let mut changes = self.applied.clone();
            let applied = changes.wait_for(|applied| applied.table.read(name).version > seen).await;
            Ok(applied.map_err(|_| closed())?.table.read(name))
        })
    }
}
