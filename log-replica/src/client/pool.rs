//! A client's connections to the nodes of one cluster. They serve every log that it uses.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use log_core::Limits;
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout};

use super::deadline::Deadline;
use crate::api::topics::TopicRequest;
use crate::api::{Answer, ClientRequest, Response};
use crate::net::handshake::{ClusterKey, Hello, Purpose, Relay, Wire, dial, dial_for};
use crate::net::link::Link;
use crate::net::tls::Credentials;
use crate::net::{Stream, frame};

/// How long an address that is no known member has to say which cluster it belongs to.
const STRANGER_PATIENCE: Duration = Duration::from_secs(1);
/// How often a call that waits looks whether bytes are moving.
const PROGRESS_CHECK: Duration = Duration::from_millis(50);

/// A dial that has failed is not repeated for this long, however many logs need the node.
const DIAL_PAUSE: Duration = Duration::from_millis(10);

/// A connection that many logs share is given up only once it has been silent for this long.
const SHARED_SILENCE: Duration = Duration::from_secs(5);

/// A request in the form that its connection's wire version has.
#[derive(Clone, Serialize)]
#[serde(untagged)]
pub(super) enum Request {
    DefaultLog(ClientRequest),
    Topics(TopicRequest),
}

pub(super) type NodeLink = Arc<Link<Request, Answer>>;

/// Appends have a connection of their own, so that neither they nor reads queue behind the other.
/// So has a consumer group's coordinator, whose heartbeats must wait for neither.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Appends,
    Calls,
    Groups,
}

/// The node in this process: its address, and a way to it that needs no socket.
pub(crate) struct Local {
    pub address: String,
    pub limits: Limits,
    pub connect: Box<dyn Fn(Wire) -> Stream + Send + Sync>,
}

/// Where a connection leads.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Endpoint {
    pub address: String,
    pub wire: Wire,
}

impl Endpoint {
    pub fn for_topics(address: String) -> Self {
        Self { address, wire: Wire::Topics }
    }

    /// The node at `address` passes the connection on to the default log's leader.
    pub fn relayed(address: String) -> Self {
        Self { address, wire: Wire::Relayed(Relay::ToLeader) }
    }

    pub fn is_relayed(&self) -> bool {
        matches!(self.wire, Wire::Relayed(_))
    }
}

/// Locked while the connection is being made, so that many callers share one dial.
type Slot = Arc<tokio::sync::Mutex<Option<Result<NodeLink, (Error, Instant)>>>>;

pub(super) struct Pool {
    /// The addresses that the client was given.
    seeds: Vec<String>,
    /// The default log's members, as last heard of. They can say where any partition is.
    pub members: Mutex<Vec<String>>,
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
        let (members, links, cluster, seeds_agree) = Default::default();
        Self { seeds, members, credentials, local, links, cluster, seeds_agree }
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
        match &*slot {
            Some(Ok(link)) if link.is_open() => return Ok(link.clone()),
            Some(Err((error, at))) if at.elapsed() < DIAL_PAUSE => return Err(error.clone()),
            _ => {}
        }
        let stream = match &self.local {
            Some(local) if local.address == to.address && !to.is_relayed() => {
                Ok((local.connect)(to.wire))
            }
            _ => {
                let hello = Hello { purpose: Purpose::Client, cluster: self.cluster() };
                let dialled = dial_for(&to.address, &self.credentials, &hello, to.wire).await;
                dialled.map(|(stream, _)| stream).map_err(|failed| failed.error)
            }
        };
        let link = stream.map(|stream| Arc::new(Link::new(stream, &to.address, frame::MAX_BYTES)));
        *slot = Some(link.clone().map_err(|error| (error, Instant::now())));
        link
    }

    /// Makes the next call dial again. Behind a load balancer or a relay, that may reach another
    /// node. One partition's trouble is no reason to, while the node answers for the others.
    pub fn redial(&self, to: &Endpoint, lane: Lane) {
        let is_silent = |slot: &Slot| {
            slot.try_lock()
                .is_ok_and(|it| matches!(&*it, Some(Ok(link)) if link.silence() > SHARED_SILENCE))
        };
        let (key, mut links) = ((to.clone(), lane), self.links.lock());
        if to.wire != Wire::Topics || links.get(&key).is_some_and(is_silent) {
            links.remove(&key);
        }
    }

    pub fn disconnect(&self) {
        self.links.lock().clear();
    }

    /// One attempt, given up with `None` once no bytes have moved for `patience`.
    pub async fn ask_patiently(
        &self,
        to: &Endpoint,
        request: Request,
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
