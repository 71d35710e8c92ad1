//! One node's questions to another about topics, and the coordinator as seen from a node that does
//! not run it.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::Config;
use crate::api::topics::{PeerRequest, TopicRequest};
use crate::api::{Answer, LONG_POLL, Response, unexpected};
use crate::coordinator::{Bookmark, Changes, Coordinator, Reply, Swap, Versioned};
use crate::net::frame::MAX_BYTES;
use crate::net::handshake::{ClusterKey, Hello, Purpose, Wire, dial_for};
use crate::net::link::Link;
use crate::net::tls::Credentials;
use crate::node::partition::Partition;
use crate::node::records::Records;
use crate::topics::Nodes;

type PeerLink = Arc<Link<TopicRequest, Answer>>;

pub(super) struct Calls {
    config: Arc<Config>,
    credentials: Arc<Credentials>,
    cluster: OnceLock<ClusterKey>,
    /// Each is locked while its connection is being made.
    links: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<PeerLink>>>>>,
    nodes: Mutex<Nodes>,
}

impl Calls {
    pub fn new(config: &Arc<Config>, credentials: &Arc<Credentials>) -> Self {
        let (cluster, links, nodes) = Default::default();
        Self { config: config.clone(), credentials: credentials.clone(), cluster, links, nodes }
    }

    pub fn on_cluster(&self, cluster: ClusterKey) {
        let _ = self.cluster.set(cluster);
        self.links.lock().clear();
    }

    pub fn on_nodes(&self, nodes: &Nodes) {
        self.nodes.lock().clone_from(nodes);
    }

    /// The other nodes that were configured or are in the catalog, less those for topics only.
    pub fn voters(&self) -> Vec<String> {
        let (nodes, own) = (self.nodes.lock(), self.config.protocol.id);
        let listed = self.config.protocol.peers.iter();
        let all = listed.chain(nodes.entries.iter().map(|(id, entry)| (id, &entry.address)));
        let votes = |id| id != own && nodes.entries.get(&id).is_none_or(|it| !it.is_topics_only);
        BTreeSet::from_iter(all.filter(|(id, _)| votes(**id)).map(|it| it.1.clone()))
            .into_iter()
            .collect()
    }

    /// The addresses of all other nodes that this one has heard of.
    pub fn everyone(&self) -> BTreeSet<String> {
        let (voters, nodes) = (self.voters(), self.nodes.lock());
        let others = nodes.entries.iter().filter(|(id, _)| **id != self.config.protocol.id);
        others.map(|(_, entry)| entry.address.clone()).chain(voters).collect()
    }

    async fn dial(&self, address: &str, cluster: Option<ClusterKey>) -> Result<PeerLink> {
        let own = self.config.protocol.peers[&self.config.protocol.id].clone();
        let hello = Hello { purpose: Purpose::Coordinator { address: own }, cluster };
        let dialled = dial_for(address, &self.credentials, &hello, Wire::Topics).await;
        Ok(Arc::new(Link::new(dialled.map_err(|failed| failed.error)?.0, address, MAX_BYTES)))
    }

    pub async fn ask(
        &self,
        address: &str,
        request: PeerRequest,
        patience: Duration,
    ) -> Result<Response> {
        let slot = self.links.lock().entry(address.into()).or_default().clone();
        let asked = async {
            let mut slot = slot.lock().await;
            let link = match slot.clone().filter(|link| link.is_open()) {
                Some(link) => link,
                None => slot.insert(self.dial(address, self.cluster.get().copied()).await?).clone(),
            };
            drop(slot);
            Ok(link.call(TopicRequest::Peer(request)).await??)
        };
        timeout(patience, asked).await.unwrap_or_else(|_| {
            self.links.lock().remove(address);
            Err(Error::new(ErrorKind::Unavailable, format!("{address} does not answer")))
        })
    }

    /// Asks a node whichever cluster it belongs to.
    pub async fn ask_stranger(&self, address: &str, request: PeerRequest) -> Result<Response> {
        Ok(self.dial(address, None).await?.call(TopicRequest::Peer(request)).await??)
    }
}

/// The node's own coordinator if it has one, and otherwise that of a node which votes.
pub(super) struct Forwarding {
    own: Arc<Records>,
    default_log: Arc<Partition>,
    calls: Arc<Calls>,
    /// Counts the nodes that were given up, and so says which is asked now.
    turn: AtomicUsize,
}

impl std::fmt::Debug for Forwarding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Forwarding")
    }
}

/// Moves on to the next node when it is dropped, unless its call has succeeded.
struct Attempt<'a>(&'a AtomicUsize, usize);

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.0.fetch_max(self.1 + 1, Ordering::Relaxed);
    }
}

impl Forwarding {
    pub fn new(own: Arc<Records>, default_log: Arc<Partition>, calls: Arc<Calls>) -> Self {
        Self { own, default_log, calls, turn: AtomicUsize::new(0) }
    }

    async fn local(&self) -> Result<Option<Arc<dyn Coordinator>>> {
        match !self.own.embedded || is_voter(&self.default_log, &self.calls.config) {
            true => self.own.coordinator().await.map(Some),
            false => Ok(None),
        }
    }

    async fn forward<T: DeserializeOwned>(&self, request: PeerRequest) -> Result<T> {
        let (voters, attempt) =
            (self.calls.voters(), Attempt(&self.turn, self.turn.load(Ordering::Relaxed)));
        let Some(address) = attempt.1.checked_rem(voters.len()).map(|turn| &voters[turn]) else {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "it knows no node that runs the coordinator",
            ));
        };
        let patience = LONG_POLL + 4 * self.calls.config.protocol.failure_timeout;
        let answer = self.calls.ask(address, request, patience).await?.unpack()?;
        std::mem::forget(attempt);
        Ok(answer)
    }
}

/// Whether the default log, and so the coordinator in the nodes, has this node as a member.
fn is_voter(default_log: &Partition, config: &Config) -> bool {
    default_log.with_record(|it| it.members.contains_key(&config.protocol.id)) == Some(true)
}

impl Coordinator for Forwarding {
    fn read<'a>(&'a self, name: &'a str) -> Reply<'a, Versioned> {
        Box::pin(async move {
            match self.local().await? {
                Some(local) => local.read(name).await,
                None => self.forward(PeerRequest::Read(name.into())).await,
            }
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Reply<'a, Vec<(String, Versioned)>> {
        Box::pin(async move {
            match self.local().await? {
                Some(local) => local.list(prefix).await,
                None => self.forward(PeerRequest::List(prefix.into())).await,
            }
        })
    }

    fn swap<'a>(&'a self, name: &'a str, expected: u64, value: Option<Bytes>) -> Reply<'a, Swap> {
        Box::pin(async move {
            match self.local().await? {
                Some(local) => local.swap(name, expected, value).await,
                None => self.forward(PeerRequest::Swap(name.into(), expected, value)).await,
            }
        })
    }

    fn watch<'a>(&'a self, name: &'a str, seen: u64) -> Reply<'a, Versioned> {
        Box::pin(async move {
            loop {
                if let Some(local) = self.local().await? {
                    return local.watch(name, seen).await;
                }
                match self.read(name).await? {
                    stored if stored.version != seen => return Ok(stored),
                    _ => sleep(LONG_POLL).await,
                }
            }
        })
    }

    fn changes<'a>(&'a self, prefix: &'a str, after: Option<Bookmark>) -> Reply<'a, Changes> {
        Box::pin(async move {
            loop {
                let changes = match self.local().await? {
                    Some(local) if !self.own.embedded => return local.changes(prefix, after).await,
                    // The node may lose its vote meanwhile, and its copy would then stand still.
                    Some(local) => {
                        timeout(LONG_POLL, local.changes(prefix, after)).await.ok().transpose()?
                    }
                    None => self.forward(PeerRequest::Changes(prefix.into(), after)).await?,
                };
                if let Some(changes) = changes {
                    return Ok(changes);
                }
            }
        })
    }
}

/// Answers a node that calls the coordinator through this one.
pub(super) async fn coordinate(host: &super::Host, request: PeerRequest) -> Result<Response> {
    let records = &host.records;
    if records.raft().is_none() || !is_voter(&host.default_log, &host.config) {
        return Err(Error::new(ErrorKind::Unavailable, "this node runs no coordinator"));
    }
    match request {
        PeerRequest::Read(name) => Response::packed(&records.read(&name).await?),
        PeerRequest::List(prefix) => Response::packed(&records.list(&prefix).await?),
        PeerRequest::Swap(name, expected, value) => {
            Response::packed(&records.swap(&name, expected, value).await?)
        }
        // A node that is cut off from the others would say for ever that nothing has changed.
        PeerRequest::Changes(..) if records.raft().is_some_and(|raft| !raft.has_leader()) => {
            Err(Error::new(ErrorKind::Unavailable, "the coordinator has no leader"))
        }
        PeerRequest::Changes(prefix, after) => {
            let coordinator = records.coordinator().await?;
            let changes = timeout(LONG_POLL, coordinator.changes(&prefix, after)).await;
            Response::packed(&changes.ok().transpose()?)
        }
        _ => Err(unexpected()),
    }
}
