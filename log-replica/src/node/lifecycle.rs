//! A node from its start to its end.
//!
//! When it has ended, its port is free and its directory is unlocked, whatever ended it.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use log_core::{Epoch, Offset};
use log_segment::disk::OsDisk;
use log_segment::{Error, ErrorKind, ReadMode, Result};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::coordination::{Coordination, open_journal};
use super::driver::Driver;
use super::records::Records;
use super::settings::Comparison;
use super::shared::{Event, Shared, request_bytes, with_way_out};
use super::{Leadership, listener, metrics};
use crate::Config;
use crate::api::View;
use crate::coordinator::raft::Journal;
use crate::net::address;
use crate::net::budget::Budget;
use crate::net::handshake::{Listener, listen};
use crate::net::service::Budgets;
use crate::net::tls::{Credentials, Right};
use crate::protocol::{Request, Store};
use crate::runtime::unblock;

/// How long a stopping node waits for a thread that is in a sync or in the application's code.
const THREAD_PATIENCE: Duration = Duration::from_secs(10);

/// How many disk calls may run for clients at once.
const DISK_CALLS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stop {
    AfterHandover,
    AtOnce,
}

/// A node that holds its port and its directory, and does not run yet.
pub(super) struct Opened {
    pub shared: Arc<Shared>,
    pub address: SocketAddr,
    pub metrics_address: Option<SocketAddr>,
    events: mpsc::UnboundedReceiver<Event>,
    store: Store,
    journal: Option<Journal>,
    listener: Listener,
    metrics: Option<Listener>,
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
    let records = Records::new(&config, &security).await?;
    let (dir, id) = (config.dir.clone(), config.protocol.id);
    // A read error under a map would end the process, where it should start a repair.
    let mut options = config.store.clone().limits(config.limits).read_mode(ReadMode::Pread);
    if let Some(retention) = config.protocol.retention.clone() {
        options = options.retention(retention);
    }
    let store = unblock(move || Store::open(Arc::new(OsDisk), &dir, options, id));
    let store = store.await.map_err(with_way_out)?;
    let (sender, events) = mpsc::unbounded_channel();
    let view = View {
        group: None,
        epoch: Epoch(0),
        leads: false,
        has_leader: false,
        addresses: config.protocol.peers.values().cloned().collect(),
        limits: config.limits,
        mark: Offset(0),
    };
    let in_flight = Budget::new(config.in_flight_bytes);
    let shared = Arc::new(Shared {
        credentials,
        events: sender,
        log: OnceLock::new(),
        view: watch::Sender::new(view),
        mark: watch::Sender::default(),
        leadership: watch::Sender::new(Leadership {
            leader: None,
            epoch: Epoch(0),
            is_leader: false,
        }),
        record: watch::Sender::default(),
        installs: watch::Sender::default(),
        resets: 0.into(),
        is_on_trial: true.into(),
        applied: watch::Sender::new(Ok(Offset(0))),
        records,
        coordinator_fault: Default::default(),
        settings: Comparison::new(store.identity()),
        cursor_moves: Default::default(),
        budgets: Budgets::new(request_bytes(&config), in_flight.clone()),
        in_flight,
        disk_calls: Budget::new(DISK_CALLS),
        measures: metrics::Measures::default(),
        config,
    });
    let journal = open_journal(&shared, &store).await?;
    let metrics_address = metrics.as_ref().map(|it| it.local_addr()).transpose()?;
    Ok(Opened { shared, address, metrics_address, events, store, journal, listener, metrics })
}

impl Opened {
    /// Runs the node until it is told to stop or fails.
    pub async fn run(
        self,
        mut stop: watch::Receiver<Option<Stop>>,
        applying: Option<Applying>,
    ) -> Result<()> {
        let Self { shared, events, store, journal, listener, metrics, address, .. } = self;
        tracing::info!("node {} listens on {address}", shared.config.protocol.id);
        let mut services = JoinSet::new();
        services.spawn(listener::run(shared.clone(), listener));
        if let Some(listener) = metrics {
            services.spawn(metrics::run(shared.clone(), listener));
        }
        let (coordination, background) = Coordination::new(shared.clone(), journal);
        let (syncing, synced) = oneshot::channel();
        let mut vitals = JoinSet::new();
        vitals.spawn(background);
        match Driver::new(shared.clone(), store.clone(), coordination, syncing) {
            Ok(driver) => vitals.spawn(driver.run(events)),
            Err(error) => vitals.spawn(async { error }),
        };
        let stopped = async {
            let how = stop.wait_for(Option::is_some).await.map(|how| *how);
            if how.is_ok_and(|how| how == Some(Stop::AfterHandover)) {
                hand_over(&shared).await;
            }
        };
        let crashed = |cause| Error::new(ErrorKind::Io, format!("internal error: {cause}"));
        let outcome = tokio::select! {
            () = pin!(stopped) => Ok(()),
            Some(failed) = vitals.join_next() => Err(failed.unwrap_or_else(crashed)),
            Some(Err(cause)) = services.join_next() => Err(crashed(cause)),
        };

        services.shutdown().await;
        vitals.shutdown().await;
        shared.leadership.send_modify(|known| (known.leader, known.is_leader) = (None, false));
        shared.view.send_modify(|view| (view.leads, view.has_leader) = (false, false));
        let mut closed = Ok(());
        if let Some(raft) = shared.records.raft() {
            closed = raft.shutdown().await;
        }
        if let Some((stopping, ended)) = applying {
            stopping.store(true, Ordering::Relaxed);
            let _ = timeout(THREAD_PATIENCE, ended).await;
        }
        let _ = timeout(THREAD_PATIENCE, synced).await;
        outcome.and(unblock(move || store.close()).await).and(closed)
    }
}

/// Passes on both leaderships, so that the others need not wait to notice that this node is gone.
async fn hand_over(shared: &Shared) {
    let patience = shared.config.protocol.failure_timeout;
    if let Ok(Err(failure)) = timeout(3 * patience, shared.ask(Request::HandOver)).await {
        tracing::warn!("stopping without a handover: {}", Error::from(failure));
    }
    if let Some(raft) = shared.records.raft() {
        let _ = timeout(patience, raft.hand_over()).await;
    }
}
