//! A running member of a cluster: the protocol, driven by tokio on a thread of its own.
//!
//! A node is a *host*, which has the sockets, the threads and the topics, and a *partition* for its
//! default log.

mod host;
mod hosted;
mod lifecycle;
mod partition;
mod records;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, Offset, Record};
use log_segment::disk::OsDisk;
use log_segment::{Error, ErrorKind, Options, Result, spawn_thread};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout_at;

pub use self::host::topics::gateway;
use self::host::{Host, requests};
use self::hosted::Hosted;
use self::lifecycle::Stop;
use self::partition::applier::Applier;
use crate::client::Local;
use crate::net::Stream;
use crate::net::tls::Access;
use crate::protocol::{self, NodeId, Recovery, Status};
use crate::runtime::{EventLoop, block_on_timeout, closed, deadline_in, unblock};
use crate::{Call, Client, Config, StateMachine, Stateless};

/// Who leads, as one node sees it.
///
/// A node can be replaced before it knows, so this is for starting and stopping work. To shut out
/// a former leader's writes, use a conditional append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leadership {
    /// The leader, if one is known.
    pub leader: Option<NodeId>,
    /// The newest epoch known.
    pub epoch: Epoch,
    /// Whether the leader is this node.
    pub is_leader: bool,
}

/// What the clones of a node share. The node stops with the last of them.
struct Running {
    host: Arc<Host>,
    client: Client,
    address: SocketAddr,
    metrics_address: Option<SocketAddr>,
    kafka_address: Option<SocketAddr>,
    stop: watch::Sender<Option<Stop>>,
    ended: watch::Receiver<Option<Result<()>>>,
    thread: EventLoop,
}

async fn outcome(mut ended: watch::Receiver<Option<Result<()>>>) -> Result<()> {
    let ended = ended.wait_for(Option::is_some).await;
    ended.ok().and_then(|ended| ended.clone()).unwrap_or_else(|| Err(closed()))
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.thread.executor().process.is_forked() {
            return std::mem::forget((self.host.clone(), self.stop.clone(), self.ended.clone()));
        }
        self.stop.send_modify(|stop| *stop = stop.or(Some(Stop::AtOnce)));
        if !self.thread.is_current() {
            block_on_timeout(outcome(self.ended.clone()), Duration::from_secs(30));
        }
    }
}

/// A member of a cluster, in this process.
///
/// It runs on threads of its own, and its futures can be polled on any executor. Dropping the
/// last clone stops it without a handover, and blocks until its directory is closed.
pub struct Node<S: StateMachine = Stateless> {
    running: Arc<Running>,
    applier: Option<Arc<Applier<S>>>,
}

impl<S: StateMachine> Clone for Node<S> {
    fn clone(&self) -> Self {
        Self { running: self.running.clone(), applier: self.applier.clone() }
    }
}

impl<S: StateMachine> std::fmt::Debug for Node<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Node").field("id", &self.id()).field("address", &self.address()).finish()
    }
}

impl Node {
    /// Starts a node that keeps and serves the log, and applies it to nothing.
    pub async fn serve(config: Config) -> Result<Self> {
        Self::launch(config, None).await
    }
}

impl<S: StateMachine> Node<S> {
    /// Starts a node that applies the log to `machine`, which must be in its initial state.
    ///
    /// It returns once the node listens. Forming or finding the cluster goes on in the background,
    /// and calls wait for it.
    pub async fn start(config: Config, machine: S) -> Result<Self> {
        Self::launch(config, Some(machine)).await
    }

    async fn launch(mut config: Config, machine: Option<S>) -> Result<Self> {
        config.protocol.state_machine = machine.is_some();
        let thread = EventLoop::start("tidelog-node")?;
        let executor = thread.executor().clone();
        let opening = async move {
            let dir = config.dir.clone();
            unblock(move || log_segment::check_directory(&dir)).await?;
            lifecycle::open(config).await
        };
        let opened = Call::spawn(&executor, opening).await?;
        let (host, address) = (opened.host.clone(), opened.address);
        let (metrics_address, kafka_address) = (opened.metrics_address, opened.kafka_address());
        if let Some(age) = host.config.protocol.retention.as_ref().and_then(|rule| rule.max_age) {
            tracing::info!("max_age is {}", Config::describe_duration(age));
        }

        let applier =
            machine.map(|machine| Arc::new(Applier::new(host.default_log.clone(), machine)));
        let mut applying = None;
        if let Some(applier) = applier.clone() {
            let (alive, ended) = oneshot::channel();
            applying = Some((applier.stopping.clone(), ended));
            spawn_thread("tidelog-apply", move || {
                applier.run();
                drop((applier, alive));
            })?;
        }

        let served = host.clone();
        let connect = Box::new(move |wire| {
            let (ours, theirs) = tokio::io::duplex(256 << 10);
            let host = served.clone();
            tokio::spawn(async move {
                requests::serve(&host, Box::new(theirs), wire, Access::full()).await
            });
            Box::new(ours) as Stream
        });
        let local = Local { address: host.address().into(), limits: host.config.limits, connect };
        let client =
            Client::local(local, host.credentials.clone(), &host.config.client, executor.clone());

        let (stop, stopping) = watch::channel(None);
        let (ending, ended) = watch::channel(None);
        let closing = client.clone();
        executor.handle.spawn(async move {
            let outcome = opened.run(stopping, applying).await;
            closing.close();
            ending.send_replace(Some(outcome));
        });
        let running =
            Running { host, client, address, metrics_address, kafka_address, stop, ended, thread };
        Ok(Self { running: Arc::new(running), applier })
    }

    /// Runs `work` on the node's thread, unless the node stops first.
    fn spawn<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(Arc<Host>) -> F,
    ) -> Call<T> {
        let (work, ended) = (work(self.running.host.clone()), self.running.ended.clone());
        Call::spawn(self.running.thread.executor(), async move {
            tokio::select! {
                biased;
                result = work => result,
                ended = outcome(ended) => Err(ended.err().unwrap_or_else(closed)),
            }
        })
    }

    fn applier(&self) -> Result<&Arc<Applier<S>>> {
        self.running.thread.executor().process.check()?;
        let message = "this node has no state machine: use its client to append and read";
        let applier =
            self.applier.as_ref().ok_or_else(|| Error::new(ErrorKind::InvalidInput, message))?;
        applier.check_not_reentered().map(|()| applier)
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        self.running.host.config.protocol.id
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.running.address
    }

    /// Where it serves metrics and probes, if it does.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.running.metrics_address
    }

    /// Where it serves Kafka's clients, if it does.
    pub fn kafka_address(&self) -> Option<SocketAddr> {
        self.running.kafka_address
    }

    /// A client of the cluster that reads from this node. It closes when the node stops.
    pub fn client(&self) -> &Client {
        &self.running.client
    }

    /// Appends an entry, through whichever node leads, and returns what this node's state machine
    /// made of it.
    pub async fn propose<'a>(&self, record: impl Into<Record<'a>>) -> Result<S::Output> {
        self.submit(record).await?.await
    }

    /// The first half of [`Self::propose`]: queues the entry, waiting only while the queue is full.
    /// Entries are applied in the order in which they were queued.
    pub async fn submit<'a>(&self, record: impl Into<Record<'a>>) -> Result<Call<S::Output>> {
        let proposal = self.applier()?.outputs.open(self.applied()?);
        let ticket = self.client().submit(record).await?;
        let ended = self.running.ended.clone();
        let host = self.running.host.clone();
        Ok(Call::spawn(self.running.thread.executor(), async move {
            let offset = ticket.await?.start;
            let unknown = |cause: &dyn std::fmt::Display| {
                let message = format!("the entry is committed at offset {offset}, but {cause}");
                Error::new(ErrorKind::OutcomeUnknown, message)
            };
            let applied = tokio::select! {
                biased;
                applied = wait_applied(&host, offset + 1) => applied,
                _ = outcome(ended) => Err(closed()),
            };
            proposal.take(offset).ok_or_else(|| match applied {
                Ok(()) => {
                    unknown(&"this node has no output for it: it caught up from a checkpoint")
                }
                Err(error) => unknown(&error),
            })
        }))
    }

    /// The offset after the last entry applied here, or the failure that stopped the applying.
    pub fn applied(&self) -> Result<Offset> {
        self.running.thread.executor().process.check()?;
        self.running.host.default_log.applied()
    }

    /// Waits until every entry below `offset` is applied here.
    pub fn wait_applied(&self, offset: impl Into<Offset>) -> Call<()> {
        let (offset, usable) = (offset.into(), self.applier().map(drop));
        self.spawn(|host| async move { usable.map(|()| wait_applied(&host, offset))?.await })
    }

    /// Waits until everything committed before this call is applied here. Looking at the state
    /// afterwards is a linearizable read.
    pub fn catch_up(&self) -> Call<()> {
        let (mark, usable) = (self.client().high_watermark(), self.applier().map(drop));
        self.spawn(|host| async move {
            usable?;
            wait_applied(&host, mark.await?).await
        })
    }

    /// Looks at this replica's state, which may be behind. Applying waits meanwhile.
    pub fn inspect<T>(&self, look: impl FnOnce(&S) -> T) -> Result<T> {
        self.applier()?.inspect(look)
    }

    /// Saves the state now, and returns the offset that it was saved at.
    pub fn checkpoint(&self) -> Call<Offset> {
        let applier = self.applier().cloned();
        self.spawn(|_| unblock(move || applier?.checkpoint()))
    }

    /// Who leads now.
    pub fn leadership(&self) -> Leadership {
        self.running.host.default_log.leadership()
    }

    /// Waits, without a time limit, until the leadership differs from `known`.
    pub fn leadership_changed(&self, known: Leadership) -> Call<Leadership> {
        self.spawn(|host| async move {
            let mut changes = host.default_log.watch_leadership();
            changes.wait_for(|now| *now != known).await.map(|now| *now).map_err(|_| closed())
        })
    }

    /// This node's own view. [`Client::status`] gives the cluster's.
    pub fn status(&self) -> Call<Status> {
        self.spawn(|host| async move { host.status().await })
    }

    /// Reads the TLS files now, which the node also does by itself. Fails if they are refused.
    #[doc(hidden)]
    pub fn reload_certificates(&self) -> Call<()> {
        self.spawn(|host| async move { host.credentials.reload().await })
    }

    /// Hands leadership over if this node has it, then stops and closes the directory.
    pub fn shutdown(&self) -> Call<()> {
        if !self.running.thread.executor().process.is_forked() && self.may_wait().is_ok() {
            self.running.stop.send_modify(|stop| *stop = stop.or(Some(Stop::AfterHandover)));
        }
        self.stopped()
    }

    /// Waits until the node has stopped. It stops by itself, with the error, if its disk fails or
    /// it finds that its directory does not belong to the cluster.
    pub fn stopped(&self) -> Call<()> {
        let (allowed, ended) = (self.may_wait(), self.running.ended.clone());
        Call::spawn(self.running.thread.executor(), async {
            allowed.map(|()| outcome(ended))?.await
        })
    }

    /// Stopping waits for the applier, so a callback cannot wait for it.
    fn may_wait(&self) -> Result<()> {
        self.applier.as_ref().map_or(Ok(()), |applier| applier.check_not_reentered())
    }
}

async fn wait_applied(host: &Host, offset: Offset) -> Result<()> {
    let mut progress = host.default_log.watch_applied();
    let reached =
        progress.wait_for(|applied| !applied.as_ref().is_ok_and(|applied| *applied < offset));
    match timeout_at(deadline_in(host.config.client.timeout), reached).await {
        Ok(applied) => applied.map_err(|_| closed())?.clone().map(drop),
        Err(_) => {
            let message = format!("this node has not applied up to offset {offset} in time");
            Err(Error::new(ErrorKind::TimedOut, message))
        }
    }
}

/// Makes a stopped node the only voter of a new cluster with the same log, after the old cluster
/// has lost its quorum for good. Entries that this copy lacks are lost, acknowledged or not.
pub fn recover(dir: impl AsRef<Path>) -> Result<Recovery> {
    log_segment::check_directory(dir.as_ref())?;
    protocol::recover(Arc::new(OsDisk), dir.as_ref(), Options::new())
}
