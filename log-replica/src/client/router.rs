//! Finds the node that can answer a request, and tries again when that changes.
//!
//! All known nodes are asked at once, so one that is frozen or cut off delays nothing. A leader
//! that cannot be reached is called through a member that can.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use log_core::{Epoch, Limits, Offset};
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout, timeout_at};

use super::deadline::Deadline;
use crate::api::{Answer, Failure, LONG_POLL, Request, Response, View, unexpected};
use crate::net::handshake::{GroupId, Hello, Purpose, Relay, dial, dial_through};
use crate::net::link::Link;
use crate::net::tls::Credentials;
use crate::net::{Stream, address, frame};
use crate::runtime::deadline_in;

/// How long the leader has to answer for itself before a member is asked to relay.
const RELAY_DELAY: Duration = Duration::from_millis(400);
/// How long an address that is no known member has to say which cluster it belongs to.
const STRANGER_PATIENCE: Duration = Duration::from_secs(1);
/// How long an answer may be overdue before other nodes are asked whether one of them leads.
pub(super) const OVERDUE: Duration = Duration::from_millis(200);
/// How long to wait for a leader when any replica would do.
const LEADER_PATIENCE: Duration = Duration::from_secs(2);
/// How often a call that waits looks whether bytes are moving.
const PROGRESS_CHECK: Duration = Duration::from_millis(50);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(10);

pub(super) type NodeLink = Arc<Link<Request, Answer>>;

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
    is_relayed: bool,
}

impl Endpoint {
    pub fn direct(address: String) -> Self {
        Self { address, is_relayed: false }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Leader {
    pub endpoint: Endpoint,
    pub epoch: Epoch,
}

/// The replica that a series of reads stays with while it serves them.
#[derive(Clone, Debug, Default)]
pub(super) struct Affinity {
    current: Option<Endpoint>,
    /// The replica that was last left, which is asked last.
    shunned: Option<String>,
}

impl Affinity {
    pub fn move_on(&mut self) {
        self.shunned = self.current.take().map(|endpoint| endpoint.address);
    }
}

#[derive(Default)]
struct Known {
    members: Vec<String>,
    epoch: Epoch,
    group: Option<GroupId>,
    leader: Option<Leader>,
    /// Whether the last leader was reached through another member.
    was_relayed: bool,
    limits: Limits,
    /// Whether `limits` are a leader's, which are the ones that count.
    has_leaders_limits: bool,
    /// The last thing that went wrong with each address, for the message when time runs out.
    troubles: BTreeMap<String, Error>,
    links: HashMap<(Endpoint, Lane), Arc<tokio::sync::Mutex<Option<NodeLink>>>>,
}

pub(super) struct Router {
    seeds: Vec<String>,
    credentials: Arc<Credentials>,
    local: Option<Local>,
    known: Mutex<Known>,
    /// Whether the given addresses have turned out to be of one cluster.
    seeds_agree: OnceCell<Result<()>>,
    /// The highest committed offset that this client has heard of. No read stops short of it.
    mark: AtomicU64,
}

fn unavailable(address: &str, state: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("{address} {state}"))
}

impl Router {
    pub fn new(seeds: Vec<String>, credentials: Arc<Credentials>, local: Option<Local>) -> Self {
        let limits = local.as_ref().map_or_else(Limits::default, |local| local.limits);
        let known = Mutex::new(Known { limits, ..Known::default() });
        Self {
            seeds,
            credentials,
            local,
            known,
            seeds_agree: OnceCell::new(),
            mark: AtomicU64::new(0),
        }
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

    pub fn group(&self) -> Option<GroupId> {
        self.known.lock().group
    }

    /// The given addresses first, then the other members'.
    pub fn addresses(&self) -> Vec<String> {
        let known = self.known.lock();
        let learned = known.members.iter().filter(|address| !self.seeds.contains(address));
        self.seeds.iter().chain(learned).cloned().collect()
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
            causes.push(format!("no answer from {}", self.seeds.join(", ")));
        }
        let full = known.troubles.values().any(|trouble| trouble.kind() == ErrorKind::Full);
        let (kind, what) = match (in_doubt, full) {
            (true, _) => (ErrorKind::OutcomeUnknown, "the outcome is unknown"),
            (false, true) => (ErrorKind::Full, "the group has no room"),
            (false, false) => (ErrorKind::Unavailable, "the group is unavailable"),
        };
        let waited = humantime::format_duration(waited);
        Error::new(kind, format!("{what} after {waited}: {}", causes.join("; ")))
    }

    pub async fn link(&self, to: &Endpoint, lane: Lane) -> Result<NodeLink> {
        let slot = self.known.lock().links.entry((to.clone(), lane)).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(link) = slot.as_ref().filter(|link| link.is_open()) {
            return Ok(link.clone());
        }
        let stream = match &self.local {
            Some(local) if local.address == to.address && !to.is_relayed => (local.connect)(),
            _ => {
                let hello = Hello { purpose: Purpose::Client, group: self.group() };
                let relay = to.is_relayed.then_some(Relay::ToLeader);
                let dialled = dial_through(&to.address, &self.credentials, &hello, relay).await;
                dialled.map_err(|failed| failed.error)?.0
            }
        };
        Ok(slot.insert(Arc::new(Link::new(stream, &to.address, frame::MAX_BYTES))).clone())
    }

    /// Makes the next call dial again. Behind a load balancer or a relay, that may reach another node.
    pub fn redial(&self, to: &Endpoint, lane: Lane) {
        self.known.lock().links.remove(&(to.clone(), lane));
    }

    /// Gives up on a connection that has gone silent.
    pub fn hang_up(&self, to: &Endpoint, lane: Lane) {
        self.redial(to, lane);
        self.note(&to.address, unavailable(&to.address, "does not answer"));
    }

    pub fn disconnect(&self) {
        self.known.lock().links.clear();
    }

    /// One attempt, on one node.
    pub async fn ask(&self, to: &Endpoint, request: Request) -> Result<Response> {
        Ok(self.link(to, Lane::Calls).await?.call(request).await??)
    }

    /// One attempt, given up with `None` once no bytes have moved for `patience`.
    async fn ask_patiently(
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
            self.hang_up(to, Lane::Calls);
        }
        answer
    }

    /// Fails if another of the given addresses is of another cluster than `first`. The client would
    /// otherwise use whichever happened to answer first.
    async fn check_seeds(&self, first: &str, ours: GroupId, members: &[String]) -> Result<()> {
        let hello = Hello { purpose: Purpose::Client, group: None };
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

    async fn locate(&self, to: &Endpoint, leading: Option<Epoch>) -> Result<View> {
        let address = &to.address;
        let asked = self.ask_patiently(to, Request::Locate { leading }, 12 * LONG_POLL, None);
        let response = asked.await.ok_or_else(|| unavailable(address, "does not answer"))?;
        let Response::View(view) = response? else { return Err(unexpected()) };
        if let Some(group) = view.group {
            let check = || self.check_seeds(address, group, &view.addresses);
            self.seeds_agree.get_or_init(check).await.clone()?;
        }
        let mut known = self.known.lock();
        if let Some(theirs) = view.group {
            let ours = *known.group.get_or_insert(theirs);
            if ours != theirs {
                let message = format!("{address} belongs to {theirs}, and others to {ours}");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            self.raise_mark(view.mark);
        }
        if view.epoch >= known.epoch {
            known.has_leaders_limits &= view.epoch == known.epoch;
            if view.leads || !known.has_leaders_limits {
                (known.limits, known.has_leaders_limits) = (view.limits, view.leads);
            }
            known.epoch = view.epoch;
            known.members = view.addresses.clone();
            known.members.retain(|member| address::host(member).is_ok());
        }
        Ok(view)
    }

    /// Asks every node, again and again, until one gives a fitting view. `delay` says how long an
    /// address waits for its first turn. Fails only if every node refuses this client for good.
    async fn search(
        &self,
        leading: Option<Epoch>,
        delay: impl Fn(usize, &str) -> Duration,
        fits: impl Fn(&View) -> bool,
    ) -> Result<(String, View)> {
        let probe = |address: String, pause: Duration, attempt: u32| async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            // The first answer must come at once: it names the other members.
            let to = Endpoint::direct(address);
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
                        View { group: None, .. } => "waits for its peers to form a group",
                        View { has_leader: false, .. } => "knows of no leader",
                        View { leads: false, .. } => "follows another node",
                        _ => "leads, but has not answered",
                    };
                    self.note(&address, unavailable(&address, state));
                    if leading.is_some() {
                        pause = Duration::from_millis(attempt.min(1).into());
                    }
                }
                Err(error) => {
                    if error.kind() == ErrorKind::InvalidInput {
                        refusing.insert(address.clone());
                        let are_mixed = self.seeds_agree.get().is_some_and(Result::is_err);
                        if refusing.len() == asked.len() || are_mixed {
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

    async fn find_leader(&self, least: Epoch) -> Result<Leader> {
        let leads = |view: &View| view.leads && view.epoch >= least;
        let leader = tokio::select! {
            biased;
            found = self.search(Some(least), |_, _| Duration::ZERO, leads) => {
                let (address, view) = found?;
                Leader { endpoint: Endpoint::direct(address), epoch: view.epoch }
            }
            leader = self.find_relay(least) => leader,
        };
        let mut known = self.known.lock();
        known.troubles.retain(|with, _| *with == leader.endpoint.address);
        known.was_relayed = leader.endpoint.is_relayed;
        Ok(known.leader.insert(leader).clone())
    }

    /// A member that passes connections on to the leader. It is slow on purpose, so that a leader
    /// that can be reached is found first.
    async fn find_relay(&self, least: Epoch) -> Leader {
        let head_start = if self.known.lock().was_relayed { RETRY_PAUSE } else { RELAY_DELAY };
        let follows = |view: &View| view.has_leader && !view.leads && view.epoch >= least;
        loop {
            sleep(head_start).await;
            if let Ok((address, _)) = self.search(None, |_, _| Duration::ZERO, follows).await {
                let endpoint = Endpoint { address, is_relayed: true };
                match self.locate(&endpoint, None).await {
                    Ok(view) if view.leads && view.epoch >= least => {
                        // The leader may have been elected just now, and be about to answer.
                        sleep(head_start / 2).await;
                        return Leader { endpoint, epoch: view.epoch };
                    }
                    Ok(_) => self.redial(&endpoint, Lane::Calls),
                    Err(error) => self.note(&endpoint.address, error),
                }
            }
            sleep(OVERDUE).await;
        }
    }

    pub async fn leader(&self) -> Result<Leader> {
        let known = self.known.lock().leader.clone();
        match known {
            Some(leader) => Ok(leader),
            None => self.find_leader(Epoch(0)).await,
        }
    }

    pub fn forget(&self, leader: &Leader) {
        self.known.lock().leader.take_if(|known| known == leader);
    }

    /// Resolves once some node leads in a later epoch.
    pub async fn superseded(&self, epoch: Epoch) {
        if self.find_leader(epoch.next()).await.is_err() {
            std::future::pending().await
        }
    }

    /// Puts a request to the leader, whoever that is or becomes.
    pub async fn call_leader(&self, request: Request, limit: Duration) -> Result<Response> {
        let (mut in_doubt, mut on_the_wire) = (false, false);
        let attempts = async {
            loop {
                let leader = self.leader().await?;
                let attempt = async {
                    let link = self.link(&leader.endpoint, Lane::Calls).await?;
                    on_the_wire = true;
                    let answer = link.call(request.clone()).await?;
                    if matches!(answer, Err(Failure::NotLeader)) && leader.endpoint.is_relayed {
                        self.redial(&leader.endpoint, Lane::Calls);
                    }
                    let answer = answer.map_err(Error::from);
                    on_the_wire =
                        matches!(&answer, Err(e) if e.kind() == ErrorKind::OutcomeUnknown);
                    answer
                };
                let replaced = async {
                    sleep(OVERDUE).await;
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
                match error.kind() {
                    ErrorKind::Unavailable | ErrorKind::OutcomeUnknown => {}
                    ErrorKind::Conflict if in_doubt && request.changes_state() => {
                        let message = format!("an earlier attempt may have succeeded: {error}");
                        return Err(Error::new(ErrorKind::OutcomeUnknown, message));
                    }
                    _ => return Err(error),
                }
                self.note(&leader.endpoint.address, error);
                self.forget(&leader);
                sleep(RETRY_PAUSE).await;
            }
        };
        match timeout_at(deadline_in(limit), attempts).await {
            Ok(answer) => answer,
            Err(_) => {
                Err(self.timed_out(limit, request.changes_state() && (in_doubt || on_the_wire)))
            }
        }
    }

    /// Puts a request to one replica, and to others if that one fails.
    pub async fn call_replica(
        &self,
        affinity: &mut Affinity,
        request: &Request,
        deadline: &Deadline,
    ) -> Result<Response> {
        let attempts = deadline.limit(self.try_replicas(affinity, request, deadline));
        attempts.await.unwrap_or_else(|| Err(self.timed_out(deadline.timeout(), false)))
    }

    async fn try_replicas(
        &self,
        affinity: &mut Affinity,
        request: &Request,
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
                    Endpoint::direct(self.search(None, delay, |view| view.group.is_some()).await?.0)
                }
            };
            affinity.current = Some(to.clone());
            match self.ask_patiently(&to, request.clone(), patience, Some(deadline)).await {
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
                None => patience = patience.saturating_mul(2),
            }
            deadline.forget_progress();
            affinity.move_on();
        }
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
            self.call_leader(Request::ConfirmMark, LEADER_PATIENCE).await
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
