//! A client's connections to the nodes of one cluster. They serve every log that it uses.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use log_core::Limits;
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::deadline::Deadline;
use crate::api::{Answer, ClientRequest, Response};
use crate::net::handshake::{ClusterKey, Hello, Purpose, Relay, dial, dial_through};
use crate::net::link::Link;
use crate::net::tls::Credentials;
use crate::net::{Stream, frame};

/// How long an address that is no known member has to say which cluster it belongs to.
const STRANGER_PATIENCE: Duration = Duration::from_secs(1);
/// How often a call that waits looks whether bytes are moving.
const PROGRESS_CHECK: Duration = Duration::from_millis(50);

pub(super) type NodeLink = Arc<Link<ClientRequest, Answer>>;

/// Appends have a connection of their own, so that neither they nor reads queue behind the other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Appends,
    Calls,
}

/// The node in this process: its address, and a way to it that needs no socket.
pub(crate) struct Local {
    pub address: String,
    pub limits: Limits,
    pub connect: Box<dyn Fn() -> Stream + Send + Sync>,
}

/// Where a connection leads.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Endpoint {
    pub address: String,
    /// Whether the node at that address passes it on to its leader.
    pub is_relayed: bool,
}

impl Endpoint {
    pub fn direct(address: String) -> Self {
        Self { address, is_relayed: false }
    }
}

/// Locked while the connection is being made, so that many callers share one dial.
type Slot = Arc<tokio::sync::Mutex<Option<NodeLink>>>;

pub(super) struct Pool {
    /// The addresses that the client was given.
    seeds: Vec<String>,
    credentials: Arc<Credentials>,
    local: Option<Local>,
    links: Mutex<HashMap<(Endpoint, Lane), Slot>>,
    /// That of the first node to answer. Every later connection must lead to the same.
    cluster: OnceLock<ClusterKey>,
    /// Whether the seeds have turned out to be of one cluster.
    seeds_agree: OnceCell<Result<()>>,
}

impl Pool {
    pub fn new(seeds: Vec<String>, credentials: Arc<Credentials>, local: Option<Local>) -> Self {
        let (links, cluster, seeds_agree) = Default::default();
        Self { seeds, credentials, local, links, cluster, seeds_agree }
    }

    pub fn seeds(&self) -> &[String] {
        &self.seeds
    }

    /// The limits to assume until a node has been asked.
    pub fn presumed_limits(&self) -> Limits {
        self.local.as_ref().map_or_else(Limits::default, |local| local.limits)
    }

    pub fn cluster(&self) -> Option<ClusterKey> {
        self.cluster.get().copied()
    }

    /// Takes the cluster and the members that the node at `address` has named, unless it is
    /// another.
    pub async fn check_cluster(
        &self,
        address: &str,
        theirs: ClusterKey,
        members: &[String],
    ) -> Result<()> {
        self.seeds_agree
            .get_or_init(|| self.check_seeds(address, theirs, members))
            .await
            .clone()?;
        let ours = *self.cluster.get_or_init(|| theirs);
        if ours != theirs {
            let message = format!("{address} belongs to {theirs}, and others to {ours}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(())
    }

    /// Whether the seeds are known to be of two clusters, so that no call can succeed.
    pub fn is_mixed(&self) -> bool {
        self.seeds_agree.get().is_some_and(Result::is_err)
    }

    /// Fails if another of the given addresses is of another cluster than `first`. The client would
    /// otherwise use whichever happened to answer first.
    async fn check_seeds(&self, first: &str, ours: ClusterKey, members: &[String]) -> Result<()> {
        let hello = Hello { purpose: Purpose::Client, cluster: None };
        let check = async |seed: &String| match timeout(
            STRANGER_PATIENCE,
            dial(seed, &self.credentials, &hello),
        )
        .await
        {
            Ok(Ok((_, Some(theirs)))) if theirs != ours => {
                let message = format!(
                    "the addresses are of two clusters: {first} belongs to {ours}, and {seed} \
                         to {theirs}; list the members of one only"
                );
                Err(Error::new(ErrorKind::InvalidInput, message))
            }
            _ => Ok(()),
        };
        let mut checks = Vec::new();
        for seed in &self.seeds {
            if seed != first && !members.contains(seed) {
                checks.push(check(seed));
            }
        }
        join_all(checks).await.into_iter().collect()
    }

    pub async fn link(&self, to: &Endpoint, lane: Lane) -> Result<NodeLink> {
        let slot = self.links.lock().entry((to.clone(), lane)).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(link) = slot.as_ref().filter(|link| link.is_open()) {
            return Ok(link.clone());
        }
        let stream = match &self.local {
            Some(local) if local.address == to.address && !to.is_relayed => (local.connect)(),
            _ => {
                let hello = Hello { purpose: Purpose::Client, cluster: self.cluster() };
                let relay = to.is_relayed.then_some(Relay::ToLeader);
                let dialled = dial_through(&to.address, &self.credentials, &hello, relay).await;
                dialled.map_err(|failed| failed.error)?.0
            }
        };
        Ok(slot.insert(Arc::new(Link::new(stream, &to.address, frame::MAX_BYTES))).clone())
    }

    /// Makes the next call dial again. Behind a load balancer or a relay, that may reach another
    /// node.
    pub fn redial(&self, to: &Endpoint, lane: Lane) {
        self.links.lock().remove(&(to.clone(), lane));
    }

    pub fn disconnect(&self) {
        self.links.lock().clear();
    }

    /// One attempt, on one node.
    pub async fn ask(&self, to: &Endpoint, request: ClientRequest) -> Result<Response> {
        Ok(self.link(to, Lane::Calls).await?.call(request).await??)
    }

    /// One attempt, given up with `None` once no bytes have moved for `patience`.
    pub async fn ask_patiently(
        &self,
        to: &Endpoint,
        request: ClientRequest,
        patience: Duration,
        deadline: Option<&Deadline>,
    ) -> Option<Result<Response>> {
        let stall = Deadline::new(patience);
        let asked = stall.limit(async {
            let link = self.link(to, Lane::Calls).await?;
            let mut answer = link.call(request);
            loop {
                // Bytes that move for another call also count: this answer waits behind them.
                let answered = timeout(PROGRESS_CHECK, &mut answer).await;
                if let Some(at) = link.moved_at() {
                    deadline.into_iter().chain([&stall]).for_each(|it| it.on_progress(at));
                }
                if let Ok(answer) = answered {
                    return Ok(answer??);
                }
            }
        });
        let answer = asked.await;
        if answer.is_none() {
            self.redial(to, Lane::Calls);
        }
        answer
    }
}
