//! Finds the node that can answer a request, and tries again when that changes.
//!
//! All known nodes are asked at once, so one that is frozen or cut off delays nothing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use log_core::{Epoch, Limits, Offset};
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout, timeout_at};

use crate::api::{Answer, LONG_POLL, Request, Response, View, unexpected};
use crate::net::handshake::{GroupId, Hello, Purpose, dial};
use crate::net::link::Link;
use crate::net::tls::Credentials;
use crate::net::{Stream, address};
use crate::runtime::deadline_in;

/// No batch that a log can hold is larger.
const ANSWER_BYTES: usize = 1600 << 20;
/// How long an answer may be overdue before other nodes are asked whether one of them leads.
pub(super) const OVERDUE: Duration = Duration::from_millis(200);
/// How long to wait for a leader when any replica would do.
const LEADER_PATIENCE: Duration = Duration::from_secs(2);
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

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Leader {
    pub address: String,
    pub epoch: Epoch,
}

/// The replica that a series of reads stays with while it serves them.
#[derive(Clone, Debug, Default)]
pub(super) struct Affinity {
    current: Option<String>,
    /// The replica that was last left, which is asked last.
    shunned: Option<String>,
}

impl Affinity {
    pub fn move_on(&mut self) {
        self.shunned = self.current.take();
    }
}

#[derive(Default)]
struct Known {
    members: Vec<String>,
    epoch: Epoch,
    group: Option<GroupId>,
    leader: Option<Leader>,
    limits: Limits,
    /// The last thing that went wrong with each address, for the message when time runs out.
    troubles: BTreeMap<String, Error>,
    links: HashMap<(String, Lane), Arc<tokio::sync::Mutex<Option<NodeLink>>>>,
}

pub(super) struct Router {
    seeds: Vec<String>,
    credentials: Arc<Credentials>,
    local: Option<Local>,
    known: Mutex<Known>,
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
        Self { seeds, credentials, local, known, mark: AtomicU64::new(0) }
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

    pub async fn link(&self, address: &str, lane: Lane) -> Result<NodeLink> {
        let slot = self.known.lock().links.entry((address.to_owned(), lane)).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(link) = slot.as_ref().filter(|link| link.is_open()) {
            return Ok(link.clone());
        }
        let stream = match &self.local {
            Some(local) if local.address == address => (local.connect)(),
            _ => {
                let hello = Hello { purpose: Purpose::Client, group: self.group() };
                dial(address, &self.credentials, &hello).await.map_err(|failed| failed.error)?.0
            }
        };
        Ok(slot.insert(Arc::new(Link::new(stream, address, ANSWER_BYTES))).clone())
    }

    /// Gives up on a connection that has gone silent.
    pub fn hang_up(&self, address: &str, lane: Lane) {
        self.known.lock().links.remove(&(address.to_owned(), lane));
        self.note(address, unavailable(address, "does not answer"));
    }

    pub fn disconnect(&self) {
        self.known.lock().links.clear();
    }

    /// One attempt, on one node.
    pub async fn ask(&self, address: &str, request: Request) -> Result<Response> {
        Ok(self.link(address, Lane::Calls).await?.call(request).await??)
    }

    async fn locate(&self, address: &str, leading: Option<Epoch>) -> Result<View> {
        let asked = timeout(12 * LONG_POLL, self.ask(address, Request::Locate { leading })).await;
        let Ok(response) = asked else {
            self.hang_up(address, Lane::Calls);
            return Err(unavailable(address, "does not answer"));
        };
        let Response::View(view) = response? else { return Err(unexpected()) };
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
            (known.epoch, known.limits) = (view.epoch, view.limits);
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
            let view = self.locate(&address, leading.filter(|_| attempt > 0)).await;
            (address, attempt, view)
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
                        if refusing.len() == asked.len() {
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
        let (address, view) = self.search(Some(least), |_, _| Duration::ZERO, leads).await?;
        let mut known = self.known.lock();
        known.troubles.retain(|with, _| *with == address);
        Ok(known.leader.insert(Leader { address, epoch: view.epoch }).clone())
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
                    let link = self.link(&leader.address, Lane::Calls).await?;
                    on_the_wire = true;
                    let answer = link.call(request.clone()).await?.map_err(Error::from);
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
                self.note(&leader.address, error);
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

    /// Puts a request to one replica, and to others if that one fails. The caller limits the time.
    pub async fn call_replica(
        &self,
        affinity: &mut Affinity,
        request: &Request,
    ) -> Result<Response> {
        let mut damaged = HashSet::new();
        let mut patience = 4 * LONG_POLL;
        loop {
            let address = match affinity.current.clone() {
                Some(address) => address,
                None => {
                    let delay = |rank: usize, address: &str| {
                        let shunned = affinity.shunned.as_deref() == Some(address);
                        let last = shunned || damaged.contains(address);
                        Duration::from_millis(30 * rank as u64 + if last { 300 } else { 0 })
                    };
                    self.search(None, delay, |view| view.group.is_some()).await?.0
                }
            };
            affinity.current = Some(address.clone());
            match timeout(patience, self.ask(&address, request.clone())).await {
                Ok(Err(error)) if error.kind() == ErrorKind::Unavailable => {
                    self.note(&address, error)
                }
                Ok(Err(error)) if error.kind() == ErrorKind::Damaged => {
                    // Coming back to a damaged replica means that no other could be reached.
                    if !damaged.insert(address) {
                        return Err(error);
                    }
                }
                Ok(answer) => return answer,
                Err(_) => {
                    // A large batch on a slow network needs longer.
                    patience = patience.saturating_mul(2);
                    self.hang_up(&address, Lane::Calls);
                }
            }
            affinity.move_on();
        }
    }

    /// The leader if there is one at hand, or else any replica.
    pub async fn freshest(&self) -> Affinity {
        let leader = timeout(LEADER_PATIENCE, self.find_leader(Epoch(0))).await;
        let current = leader.ok().and_then(Result::ok).map(|leader| leader.address);
        Affinity { current, shunned: None }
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
