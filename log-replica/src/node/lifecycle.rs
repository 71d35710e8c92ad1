//! A node from its start to its end.
//!
//! When it has ended, its port is free and its directory is unlocked, whatever ended it.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use log_segment::{Error, ErrorKind, ReadMode, Result};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinError, JoinSet};
use tokio::time::timeout;

use super::host::topics::gateway::KafkaPort;
use super::host::{Host, listener, metrics, raft, topics};
use super::hosted::Hosted;
use super::partition::{Inbox, Partition, with_way_out};
use super::records::Records;
use crate::Config;
use crate::coordinator::raft::Journal;
use crate::net::address;
use crate::net::handshake::{Listener, listen};
use crate::net::tls::{Credentials, Right};
use crate::protocol::Request;
use crate::runtime::unblock;

/// How long a stopping node waits for a thread that is in a sync or in the application's code.
const THREAD_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stop {
    AfterHandover,
    AtOnce,
}

/// A node that holds its port and its directory, and does not run yet.
pub(super) struct Opened {
    pub host: Arc<Host>,
    pub address: SocketAddr,
    pub metrics_address: Option<SocketAddr>,
    inbox: Inbox,
    journal: Option<Journal>,
    listener: Listener,
    metrics: Option<Listener>,
    kafka: Option<KafkaPort>,
}

/// The flag that stops the applier's thread, and what is dropped when it has.
pub(super) type Applying = (Arc<AtomicBool>, oneshot::Receiver<()>);

pub(super) async fn open(mut config: Config) -> Result<Opened> {
    let own = config.check()?;
    let security = config.checked_security()?;
    let credentials = Credentials::load(&security)?;
    if let Some(certificates) = credentials.certificates().await {
        certificates.right.require(Right::Peer, "running a node")?;
    }
    let listener = listen(&own, credentials.loopback_only()).await?;
    let metrics = match &config.metrics {
        Some(address) => Some(listen(address, credentials.loopback_only()).await?),
        None => None,
    };
    let address = listener.local_addr()?;
    if config.protocol.peers.is_empty() {
        let host = own.rsplit_once(':').map_or("", |(host, _)| host);
        config.protocol.peers.insert(config.protocol.id, format!("{host}:{}", address.port()));
    }
    for peer in config.protocol.peers.values().filter(|_| credentials.loopback_only()) {
        // Names are checked whenever they are resolved.
        address::require_loopback(peer, peer.parse().ok().as_slice())?;
    }
    config.protocol.check()?;
    let kafka = KafkaPort::open(&mut config, &credentials).await?;
    let bucket = topics::bucket::Bucket::open(&config).await?;
    let records = Records::new(&config, &security).await?;
    let (dir, id) = (config.dir.clone(), config.protocol.id);
    // A read error under a map would end the process, where it should start a repair.
    let options = config.store.clone().limits(config.limits).read_mode(ReadMode::Pread);
    // The default log's peers and clients may be of the first release.
    let mut options = options.plain_batches(true);
    if let Some(retention) = config.protocol.retention.clone() {
        options = options.retention(retention);
    }
    let found = unblock(move || topics::recovery::open_default_log(&dir, options, id));
    let topics::recovery::Found { default_log: store, holds_topics, former } =
        found.await.map_err(with_way_out)?;
    config.protocol.superseded = former;
    let journal = raft::open_journal(&records, &store).await?;
    let (config, records) = (Arc::new(config), Arc::new(records));
    let (default_log, inbox) = Partition::new(config.clone(), store, records.clone());
    let host =
        Arc::new(Host::new(config, credentials, records, default_log, bucket, holds_topics)?);
    let metrics_address = metrics.as_ref().map(|it| it.local_addr()).transpose()?;
    Ok(Opened { host, address, metrics_address, inbox, journal, listener, metrics, kafka })
}

impl Opened {
    pub fn kafka_address(&self) -> Option<SocketAddr> {
        self.kafka.as_ref().map(KafkaPort::address)
    }

    /// Runs the node until it is told to stop or fails.
    pub async fn run(
        self,
        mut stop: watch::Receiver<Option<Stop>>,
        applying: Option<Applying>,
    ) -> Result<()> {
        let Self { host, inbox, journal, listener, metrics, kafka, address, .. } = self;
        tracing::info!("node {} listens on {address}", host.config.protocol.id);
        let mut services = JoinSet::new();
        services.spawn(listener::run(host.clone(), listener));
        services.spawn(host.credentials.clone().renew_for_node(host.address()));
        if let Some(listener) = metrics {
            services.spawn(metrics::run(host.clone(), listener));
        }
        if let Some(port) = kafka {
            services.spawn(port.run(host.clone()));
        }
        let mut vitals = JoinSet::new();
        host.default_log.start(inbox, host.clone(), &mut vitals);
        if let Some(journal) = journal {
            vitals.spawn(raft::run(host.clone(), journal));
        }
        vitals.spawn(topics::run(host.clone()));
        let stopped = async {
            let how = stop.wait_for(Option::is_some).await.map(|how| *how);
            if how.is_ok_and(|how| how == Some(Stop::AfterHandover)) {
                hand_over(&host).await;
            }
        };
        let crashed = |cause| Error::new(ErrorKind::Io, format!("internal error: {cause}"));
        let mut outcome = tokio::select! {
            () = pin!(stopped) => Ok(()),
            Some(failed) = vitals.join_next() => Err(failed.unwrap_or_else(crashed)),
            cause = first_panic(&mut services) => Err(crashed(cause)),
        };

        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput)
            && let Some(advice) = topics::recovery::follow_successor(&host).await
        {
            outcome = Err(advice);
        }
        services.shutdown().await;
        vitals.shutdown().await;
        host.default_log.on_stopped();
        let written = host.stop();
        let mut closed = Ok(());
        if let Some(raft) = host.records.raft() {
            closed = raft.shutdown().await;
        }
        if let Some((stopping, ended)) = applying {
            stopping.store(true, Ordering::Relaxed);
            let _ = timeout(THREAD_PATIENCE, ended).await;
        }
        let _ = timeout(THREAD_PATIENCE, written).await;
        let closed =
            closed.and(timeout(THREAD_PATIENCE, host.topics.close()).await.unwrap_or(Ok(())));
        let default_log = host.default_log.clone();
        outcome.and(unblock(move || default_log.close()).await).and(closed)
    }
}

/// A service may also just end, as the renewal of certificates does without TLS.
async fn first_panic(services: &mut JoinSet<()>) -> JoinError {
    while let Some(ended) = services.join_next().await {
        if let Err(cause) = ended {
            return cause;
        }
    }
    std::future::pending().await
}

/// Passes on every leadership, so that the others need not wait to notice that this node is gone.
async fn hand_over(host: &Host) {
    let patience = host.config.protocol.failure_timeout;
    host.topics.hand_over(3 * patience).await;
    if let Ok(Err(failure)) = timeout(3 * patience, host.default_log.ask(Request::HandOver)).await {
        tracing::warn!("stopping without a handover: {}", Error::from(failure));
    }
    if let Some(raft) = host.records.raft() {
        let _ = timeout(patience, raft.hand_over()).await;
    }
}
