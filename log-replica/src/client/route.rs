//! Where one log's leader is, and which replica can answer. It tries again when that changes.
//!
//! All known nodes are asked at once, so one that is frozen or cut off delays nothing. A leader
//! that cannot be reached is called through a member that can.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use log_core::{Epoch, Limits, Offset};
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout, timeout_at};

use super::deadline::Deadline;
use super::pool::{Endpoint, Lane, NodeLink, Pool, Request};
use super::scope::{Envelope, Scope};
use crate::api::topics::TopicRequest;
use crate::api::{ClientRequest, Failure, LONG_POLL, NodeInfo, Response, unexpected};
use crate::net::address;
use crate::runtime::deadline_in;

/// How long the leader has to answer for itself before a member is asked to relay.
const RELAY_DELAY: Duration = Duration::from_millis(400);
/// How long an answer may be overdue before other nodes are asked whether one of them leads.
pub(super) const OVERDUE: Duration = Duration::from_millis(200);
/// How long to wait for a leader when any replica would do.
const LEADER_PATIENCE: Duration = Duration::from_secs(2);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct KnownLeader {
    pub endpoint: Endpoint,
    pub epoch: Epoch,
}

/// How a request is put to a leader.
pub(super) struct Manner<'a> {
    pub lane: Lane,
    /// How long the leader may hold its answer back on purpose.
    pub held: Duration,
    /// Whether an attempt that got no answer may have done something.
    pub changes_state: bool,
    pub on_failure: &'a (dyn Fn(&Error) + Sync),
}

impl Manner<'_> {
    pub const PLAIN: Self =
        Self { lane: Lane::Calls, held: Duration::ZERO, changes_state: false, on_failure: &|_| {} };
}

/// The replica that a series of reads stays with while it serves them.
#[derive(Clone, Debug, Default)]
pub(super) struct Affinity {
    current: Option<Endpoint>,
    /// The replica that was last left, which is asked last.
    shunned: Option<String>,
}

impl Affinity {
    /// `other`, unless this one has a replica.
    pub fn or(self, other: Self) -> Self {
        if self.current.is_some() { self } else { other }
    }

    pub fn move_on(&mut self) {
        self.shunned = self.current.take().map(|endpoint| endpoint.address);
    }
}

#[derive(Default)]
struct Known {
    members: Vec<String>,
    epoch: Epoch,
    leader: Option<KnownLeader>,
    /// Whether the last leader was reached through another member.
    was_relayed: bool,
    limits: Limits,
    /// Whether `limits` are a leader's, which are the ones that count.
    has_leaders_limits: bool,
    /// The last thing that went wrong with each address, for the message when time runs out.
    troubles: BTreeMap<String, Error>,
}

pub(super) struct Route {
    pub pool: Arc<Pool>,
    pub scope: Scope,
    known: Mutex<Known>,
    /// The highest committed offset that this client has heard of. No read stops short of it.
    mark: AtomicU64,
}

fn unavailable(address: &str, state: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("{address} {state}"))
}

impl Route {
    pub fn new(pool: Arc<Pool>, scope: Scope) -> Self {
        let known = Mutex::new(Known { limits: pool.presumed_limits(), ..Known::default() });
        Self { pool, scope, known, mark: AtomicU64::new(0) }
    }

    /// A route to another log of the same cluster. Until it knows better, it takes the same limits.
    pub fn beside(&self, scope: Scope) -> Self {
        let route = Self::new(self.pool.clone(), scope);
        route.known.lock().limits = self.limits();
        route
    }

    /// Takes word of who leads, which saves a search if it is right.
    pub fn hint(&self, address: String, epoch: Epoch) {
        let endpoint = self.scope.endpoint(address);
        self.known.lock().leader.get_or_insert(KnownLeader { endpoint, epoch });
    }

    /// The replica to begin reading from. Any node may have the default log, but few a partition.
    pub fn first_choice(&self) -> Affinity {
        let leader = self.known.lock().leader.clone().filter(|_| self.scope.is_partition());
        Affinity { current: leader.map(|leader| leader.endpoint), shunned: None }
    }

    pub async fn link(&self, to: &Endpoint, lane: Lane) -> Result<(NodeLink, Envelope)> {
        let envelope = self.scope.envelope(&self.pool, to).await?;
        Ok((self.pool.link(to, lane).await?, envelope))
    }

    /// One attempt, given up with `None` once no bytes have moved for `patience`.
    pub async fn ask(
        &self,
        to: &Endpoint,
        request: ClientRequest,
        patience: Duration,
        deadline: Option<&Deadline>,
    ) -> Option<Result<Response>> {
        let answer = match self.scope.envelope(&self.pool, to).await {
            Ok(envelope) => {
                self.pool.ask_patiently(to, envelope.around(request), patience, deadline).await?
            }
            Err(error) => Err(error),
        };
        Some(answer.map_err(|error| self.scope.explain(error)))
    }

    pub fn mark(&self) -> Offset {
        Offset(self.mark.load(Ordering::Acquire))
    }

    pub fn raise_mark(&self, mark: Offset) {
        self.mark.fetch_max(mark.0, Ordering::AcqRel);
    }

    pub fn limits(&self) -> Limits {
        self.known.lock().limits
    }

    /// The given addresses first, then the other members'.
    pub fn addresses(&self) -> Vec<String> {
        let (mut all, known) = (self.pool.seeds().to_vec(), self.known.lock());
        for address in known.members.iter().chain(&*self.pool.members.lock()) {
            if !all.contains(address) {
                all.push(address.clone());
            }
        }
        all
    }

    pub fn note(&self, address: &str, trouble: Error) {
        self.known.lock().troubles.insert(address.to_owned(), trouble);
    }

    /// The error for a call that ran out of time.
    pub fn timed_out(&self, waited: Duration, in_doubt: bool) -> Error {
        let known = self.known.lock();
        let mut causes: Vec<_> = known.troubles.values().map(Error::to_string).collect();
        causes.dedup();
        if causes.is_empty() {
            causes.push(format!("no answer from {}", self.pool.seeds().join(", ")));
        }
        let full = known.troubles.values().any(|trouble| trouble.kind() == ErrorKind::Full);
        let (kind, what) = match (in_doubt, full) {
            (true, _) => (ErrorKind::OutcomeUnknown, "the outcome is unknown"),
            (false, true) => (ErrorKind::Full, "the cluster has no room"),
            (false, false) => (ErrorKind::Unavailable, "the cluster is unavailable"),
        };
        let waited = humantime::format_duration(waited);
        Error::new(kind, format!("{what} after {waited}: {}", causes.join("; ")))
    }

    /// Gives up on a connection that has gone silent.
    pub fn hang_up(&self, to: &Endpoint, lane: Lane) {
        self.pool.redial(to, lane);
        self.note(&to.address, unavailable(&to.address, "does not answer"));
    }

    async fn locate(&self, to: &Endpoint, leading: Option<Epoch>) -> Result<NodeInfo> {
        let address = &to.address;
        let asked = self.ask(to, ClientRequest::Locate { leading }, 12 * LONG_POLL, None);
        let response = asked.await.ok_or_else(|| unavailable(address, "does not answer"))?;
        let Response::NodeInfo(view) = response? else { return Err(unexpected()) };
        if let Some(cluster) = view.cluster {
            self.pool.check_cluster(address, cluster, &view.addresses).await?;
            self.raise_mark(view.mark);
        }
        let mut known = self.known.lock();
        if view.epoch >= known.epoch {
            known.has_leaders_limits &= view.epoch == known.epoch;
            if view.leads || !known.has_leaders_limits {
                (known.limits, known.has_leaders_limits) = (view.limits, view.leads);
            }
            known.epoch = view.epoch;
            known.members = view.addresses.clone();
            known.members.retain(|member| address::host(member).is_ok());
            if !self.scope.is_partition() {
                self.pool.members.lock().clone_from(&known.members);
            }
        }
        Ok(view)
    }

    /// Asks every node, again and again, until one gives a fitting view. `delay` says how long an
    /// address waits for its first turn. Fails only if every node refuses this client for good.
    async fn search(
        &self,
        leading: Option<Epoch>,
        delay: impl Fn(usize, &str) -> Duration,
        fits: impl Fn(&NodeInfo) -> bool,
    ) -> Result<(String, NodeInfo)> {
        let probe = |address: String, pause: Duration, attempt: u32| async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            // The first answer must come at once: it names the other members.
            let to = self.scope.endpoint(address);
            let view = self.locate(&to, leading.filter(|_| attempt > 0)).await;
            (to.address, attempt, view)
        };
        let (mut asked, mut refusing) = (HashSet::new(), HashSet::new());
        let mut probes = FuturesUnordered::new();
        loop {
            for (rank, address) in self.addresses().into_iter().enumerate() {
                if asked.insert(address.clone()) {
                    let pause = delay(rank, &address);
                    probes.push(probe(address, pause, 0));
                }
            }
            let Some((address, attempt, view)) = probes.next().await else {
                return Err(Error::new(ErrorKind::InvalidInput, "no address was given"));
            };
            let mut pause = RETRY_PAUSE * (attempt.min(19) + 1);
            match view {
                Ok(view) if fits(&view) => return Ok((address, view)),
                Ok(view) => {
                    refusing.remove(&address);
                    let state = match view {
                        NodeInfo { cluster: None, .. } if self.scope.is_partition() => {
                            "has no working replica"
                        }
                        NodeInfo { cluster: None, .. } => "waits for its peers to form a cluster",
                        NodeInfo { has_leader: false, .. } => "knows of no leader",
                        NodeInfo { leads: false, .. } => "follows another node",
                        _ => "leads, but has not answered",
                    };
                    self.note(&address, unavailable(&address, state));
                    if leading.is_some() {
                        pause = Duration::from_millis(attempt.min(1).into());
                    }
                }
                Err(error) if error.kind() == ErrorKind::NotALog => return Err(error),
                Err(error) => {
                    if error.kind() == ErrorKind::InvalidInput {
                        refusing.insert(address.clone());
                        if refusing.len() == asked.len() || self.pool.is_mixed() {
                            return Err(error);
                        }
                    }
                    self.note(&address, error);
                }
            }
            probes.push(probe(address, pause, attempt.saturating_add(1)));
        }
    }

    /// Waits until any node answers.
    pub async fn reach(&self) -> Result<()> {
        self.search(None, |_, _| Duration::ZERO, |_| true).await.map(drop)
    }

    async fn find_leader(&self, least: Epoch) -> Result<KnownLeader> {
        let leads = |view: &NodeInfo| view.leads && view.epoch >= least;
        let leader = tokio::select! {
            biased;
            found = self.search(Some(least), |_, _| Duration::ZERO, leads) => {
                let (address, view) = found?;
                KnownLeader { endpoint: self.scope.endpoint(address), epoch: view.epoch }
            }
            leader = self.find_relay(least), if !self.scope.is_partition() => leader,
        };
        let mut known = self.known.lock();
        known.troubles.retain(|with, _| *with == leader.endpoint.address);
        known.was_relayed = leader.endpoint.is_relayed();
        Ok(known.leader.insert(leader).clone())
    }

    /// A member that passes connections on to the leader. It is slow on purpose, so that a leader
    /// that can be reached is found first.
    async fn find_relay(&self, least: Epoch) -> KnownLeader {
        let head_start = if self.known.lock().was_relayed { RETRY_PAUSE } else { RELAY_DELAY };
        let follows = |view: &NodeInfo| view.has_leader && !view.leads && view.epoch >= least;
        loop {
            sleep(head_start).await;
            if let Ok((address, _)) = self.search(None, |_, _| Duration::ZERO, follows).await {
                let endpoint = Endpoint::relayed(address);
                match self.locate(&endpoint, None).await {
                    Ok(view) if view.leads && view.epoch >= least => {
                        // The leader may have been elected just now, and be about to answer.
                        sleep(head_start / 2).await;
                        return KnownLeader { endpoint, epoch: view.epoch };
                    }
                    Ok(_) => self.pool.redial(&endpoint, Lane::Calls),
                    Err(error) => self.note(&endpoint.address, error),
                }
            }
            sleep(OVERDUE).await;
        }
    }

    pub async fn leader(&self) -> Result<KnownLeader> {
        let known = self.known.lock().leader.clone();
        match known {
            Some(leader) => Ok(leader),
            None => self.find_leader(Epoch(0)).await,
        }
    }

    pub fn forget(&self, leader: &KnownLeader) {
        self.known.lock().leader.take_if(|known| known == leader);
    }

    /// Has the next call look for the leader again, and dial it again if it has long been silent.
    pub fn leave_leader(&self, lane: Lane) {
        let leader = self.known.lock().leader.take();
        leader.into_iter().for_each(|leader| self.hang_up(&leader.endpoint, lane));
    }

    /// Resolves once some node leads in a later epoch.
    pub async fn superseded(&self, epoch: Epoch) {
        if self.find_leader(epoch.next()).await.is_err() {
            std::future::pending().await
        }
    }

    /// Puts a request to the leader, whoever that is or becomes.
    pub async fn call_leader(&self, request: ClientRequest, limit: Duration) -> Result<Response> {
        let manner = Manner { changes_state: request.changes_state(), ..Manner::PLAIN };
        self.call_leader_with(|envelope| envelope.around(request.clone()), manner, limit).await
    }

    /// The same, for any request that this log's leader answers.
    pub async fn call_leader_with(
        &self,
        request: impl Fn(Envelope) -> Request,
        Manner { lane, held, changes_state, on_failure }: Manner<'_>,
        limit: Duration,
    ) -> Result<Response> {
        let (mut in_doubt, mut on_the_wire) = (false, false);
        let attempts = async {
            loop {
                let leader = self.leader().await?;
                let attempt = async {
                    let (link, envelope) = self.link(&leader.endpoint, lane).await?;
                    on_the_wire = true;
                    let answer = link.call(request(envelope)).await?;
                    if matches!(answer, Err(Failure::NotLeader)) && leader.endpoint.is_relayed() {
                        self.pool.redial(&leader.endpoint, Lane::Calls);
                    }
                    let answer = answer.map_err(Error::from);
                    on_the_wire =
                        matches!(&answer, Err(e) if e.kind() == ErrorKind::OutcomeUnknown);
                    answer
                };
                let replaced = async {
                    sleep(held + OVERDUE).await;
                    self.superseded(leader.epoch).await;
                };
                let answer = tokio::select! {
                    biased;
                    answer = attempt => Some(answer),
                    () = replaced => None,
                };
                in_doubt |= std::mem::take(&mut on_the_wire);
                let Some(answer) = answer else { continue };
                let Err(error) = answer else { return answer };
                on_failure(&error);
                match error.kind() {
                    ErrorKind::Unavailable | ErrorKind::OutcomeUnknown => {}
                    ErrorKind::Conflict if in_doubt && changes_state => {
                        let message = format!("an earlier attempt may have succeeded: {error}");
                        return Err(Error::new(ErrorKind::OutcomeUnknown, message));
                    }
                    _ => return Err(self.scope.explain(error)),
                }
                self.note(&leader.endpoint.address, error);
                self.forget(&leader);
                sleep(RETRY_PAUSE).await;
            }
        };
        match timeout_at(deadline_in(limit), attempts).await {
            Ok(answer) => answer,
            Err(_) => Err(self.timed_out(limit, changes_state && (in_doubt || on_the_wire))),
        }
    }

    /// Puts a request to one replica, and to others if that one fails.
    pub async fn call_replica(
        &self,
        affinity: &mut Affinity,
        request: &ClientRequest,
        deadline: &Deadline,
    ) -> Result<Response> {
        let attempts = deadline.limit(self.try_replicas(affinity, request, deadline));
        attempts.await.unwrap_or_else(|| Err(self.timed_out(deadline.timeout(), false)))
    }

    async fn try_replicas(
        &self,
        affinity: &mut Affinity,
        request: &ClientRequest,
        deadline: &Deadline,
    ) -> Result<Response> {
        let mut damaged = HashSet::new();
        let mut patience = 4 * LONG_POLL;
        loop {
            let to = match affinity.current.clone() {
                Some(to) => to,
                None => {
                    let delay = |rank: usize, address: &str| {
                        let shunned = affinity.shunned.as_deref() == Some(address);
                        let last = shunned || damaged.contains(address);
                        Duration::from_millis(30 * rank as u64 + if last { 300 } else { 0 })
                    };
                    self.scope
                        .endpoint(self.search(None, delay, |view| view.cluster.is_some()).await?.0)
                }
            };
            affinity.current = Some(to.clone());
            match self.ask(&to, request.clone(), patience, Some(deadline)).await {
                Some(Err(error)) if error.kind() == ErrorKind::Unavailable => {
                    self.note(&to.address, error)
                }
                Some(Err(error)) if error.kind() == ErrorKind::Damaged => {
                    // Coming back to a damaged replica means that no other could be reached.
                    if !damaged.insert(to.address) {
                        return Err(error);
                    }
                }
                Some(answer) => return answer,
                // Every replica may be busy, and take longer to begin its answer.
                None => {
                    self.note(&to.address, unavailable(&to.address, "does not answer"));
                    patience = patience.saturating_mul(2);
                }
            }
            deadline.forget_progress();
            self.known.lock().leader.take_if(|it| Some(&it.endpoint) == affinity.current.as_ref());
            affinity.move_on();
        }
    }

    /// Puts a request about topics to any node, and to others if that one fails. Each is safe to
    /// repeat. `changes_state` says whether one that got no answer may have done something.
    pub async fn call_any(
        &self,
        request: TopicRequest,
        changes_state: bool,
        limit: Duration,
    ) -> Result<Response> {
        let (mut in_doubt, mut on_the_wire) = (false, false);
        let attempts = async {
            // A recovery that is asked for twice does not tell all that it has done.
            let is_recovery = matches!(request, TopicRequest::Recover(..));
            let (mut shunned, mut patience) =
                (Vec::new(), if is_recovery { limit } else { 4 * LONG_POLL });
            loop {
                let delay = |_, address: &str| {
                    let turn = shunned.iter().position(|it| it == address).map_or(0, |at| at + 1);
                    Duration::from_millis(50 * turn as u64)
                };
                let to = Endpoint::for_topics(self.search(None, delay, |_| true).await?.0);
                on_the_wire = true;
                let asked =
                    self.pool.ask_patiently(&to, Request::Topics(request.clone()), patience, None);
                let error = match asked.await {
                    Some(Err(error))
                        if matches!(
                            error.kind(),
                            ErrorKind::Unavailable | ErrorKind::OutcomeUnknown
                        ) =>
                    {
                        error
                    }
                    Some(answer) => return answer,
                    None => {
                        patience = patience.saturating_mul(2);
                        Error::new(
                            ErrorKind::OutcomeUnknown,
                            format!("{} does not answer", to.address),
                        )
                    }
                };
                // A connection that breaks leaves open whether the request arrived.
                (in_doubt, on_the_wire) = (true, false);
                self.note(&to.address, error);
                shunned.retain(|address| *address != to.address);
                shunned.push(to.address);
            }
        };
        let answer = timeout_at(deadline_in(limit), attempts).await;
        answer.unwrap_or_else(|_| {
            Err(self.timed_out(limit, changes_state && (in_doubt || on_the_wire)))
        })
    }

    /// The way to whoever says that it leads now, if one does so soon.
    pub async fn leader_at_hand(&self) -> Option<Endpoint> {
        Some(timeout(LEADER_PATIENCE, self.find_leader(Epoch(0))).await.ok()?.ok()?.endpoint)
    }

    /// The leader if there is one at hand, or else any replica.
    pub async fn freshest(&self) -> Affinity {
        Affinity { current: self.leader_at_hand().await, shunned: None }
    }

    /// The leader, if there is one at hand and it is not the replica that `asked` stays with.
    pub async fn leader_other_than(&self, asked: &Affinity) -> Option<Affinity> {
        let leader = self.freshest().await;
        (leader.current.is_some() && leader.current != asked.current).then_some(leader)
    }

    /// Learns the leader's mark, if there is a leader at hand.
    pub async fn refresh_mark(&self) {
        if let Ok(Response::Offset(mark)) =
            self.call_leader(ClientRequest::ConfirmMark, LEADER_PATIENCE).await
        {
            self.raise_mark(mark);
        }
    }

    /// Gives `work` until `limit`.
    pub async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let done = timeout_at(deadline_in(limit), work).await;
        done.unwrap_or_else(|_| Err(self.timed_out(limit, false)))
    }
}
