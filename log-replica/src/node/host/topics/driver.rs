//! Feeds the machine and carries out its actions. It decides nothing itself.
//!
//! Whoever has an input gives it to the machine directly, and wakes the task that takes the
//! actions. They share a thread, so all inputs that are ready go in before any action comes out.

use std::collections::HashMap;
use std::hash::Hash;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use log_core::Epoch;
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::calls::Calls;
use super::groups::Groups;
use super::in_sync::InSync;
use super::jobs::Jobs;
use crate::coordinator::Swap;
use crate::net::handshake::{ClusterKey, Wire};
use crate::node::host::Host;
use crate::node::host::peers::{Lane, Peers, Recipient};
use crate::node::hosted::Asker;
use crate::node::partition::cursors::Moves;
use crate::node::records::Records;
use crate::protocol::{NodeId, Refusal, Request, RequestId};
use crate::runtime::closed;
use crate::topics::{Action, Change, Done, Key, LogKey, Machine, Packet, Shelf, TopicId};

/// Those who wait for news of something.
struct Watchers<K>(Mutex<HashMap<K, watch::Sender<()>>>);

impl<K: Eq + Hash> Watchers<K> {
    fn subscribe(&self, key: K) -> watch::Receiver<()> {
        self.0.lock().entry(key).or_default().subscribe()
    }

    fn notify(&self, key: &K) {
        self.0.lock().get(key).into_iter().for_each(|sender| _ = sender.send(()));
    }

    fn sweep(&self) {
        self.0.lock().retain(|_, sender| !sender.is_closed());
    }
}

/// A log that sends more than this in a second counts as heavy, for that second and the next.
const HEAVY_BYTES: usize = 256 << 10;

/// The bytes that each log has sent in this second and in the last. A change of lanes can reorder
/// a log's packets, which costs a resend, so it must be rare.
#[derive(Default)]
struct Traffic(HashMap<LogKey, [usize; 2]>);

impl Traffic {
    fn lane(&mut self, packet: &Packet) -> Lane {
        match packet {
            Packet::Log(key, message) if message.is_bulk() => {
                let sent = self.0.entry(*key).or_default();
                sent[0] += message.payload_len();
                if sent[0].max(sent[1]) > HEAVY_BYTES { Lane::Bulk } else { Lane::Trickle }
            }
            _ => Lane::Control,
        }
    }

    fn next_second(&mut self) {
        self.0.retain(|_, sent| {
            *sent = [0, sent[0]];
            sent[1] > 0
        });
    }
}

pub(super) struct Driver {
    pub records: Arc<Records>,
    pub prefix: String,
    pub jobs: Arc<Jobs>,
    pub started: Instant,
    pub groups: Groups,
    /// Unless this is false, the bucket may have groups' offsets that are yet to be restored.
    pub may_lack_groups: AtomicBool,
    pub in_sync: InSync,
    cluster: ClusterKey,
    pub calls: Arc<Calls>,
    machine: Mutex<Machine>,
    has_input: Notify,
    askers: Mutex<(u64, HashMap<RequestId, Asker>)>,
    /// The version of the catalog, which changes with every record.
    version: watch::Sender<u64>,
    addresses: Mutex<HashMap<NodeId, Arc<str>>>,
    traffic: Mutex<Traffic>,
    readers: Mutex<HashMap<LogKey, Weak<Semaphore>>>,
    logs: Watchers<LogKey>,
    topics: Watchers<TopicId>,
    /// Partitions share these, since a trim holds one only for a moment.
    cursor_moves: [Moves; 32],
}

impl Driver {
    pub fn new(
        host: &Host,
        cluster: ClusterKey,
        machine: Machine,
        shelf: Shelf,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Vec<Done>>) {
        let (records, (done, results)) = (host.topics.records.clone(), mpsc::unbounded_channel());
        let driver = Self {
            prefix: records.topics_prefix(cluster.cluster),
            records,
            jobs: Arc::new(Jobs::new(shelf, done, host.measures.sync_seconds.clone())),
            started: Instant::now(),
            groups: Groups::default(),
            may_lack_groups: host.topics.bucket.is_some().into(),
            in_sync: InSync::default(),
            cluster,
            calls: host.topics.calls.clone(),
            machine: machine.into(),
            has_input: Notify::new(),
            askers: Mutex::default(),
            version: watch::Sender::new(0),
            addresses: Mutex::default(),
            traffic: Mutex::default(),
            readers: Mutex::default(),
            logs: Watchers(Mutex::default()),
            topics: Watchers(Mutex::default()),
            cursor_moves: Default::default(),
        };
        (Arc::new(driver), results)
    }

    pub fn look<T>(&self, look: impl FnOnce(&Machine) -> T) -> T {
        look(&self.machine.lock())
    }

    /// Gives the machine an input, with the time.
    pub fn tell<T>(&self, input: impl FnOnce(&mut Machine, Duration) -> T) -> T {
        let output = input(&mut self.machine.lock(), self.started.elapsed());
        self.has_input.notify_one();
        output
    }

    pub fn on_changes(&self, changes: Vec<Change>, is_whole: bool) {
        let has_nodes = changes.iter().any(|change| change.key == Key::Nodes);
        self.tell(|machine, now| {
            machine.handle_changes(now, changes, is_whole);
            let (version, nodes) = (machine.catalog().version, &machine.catalog().nodes.value);
            if has_nodes {
                self.calls.on_nodes(nodes);
                let address = |(&id, entry): (&_, &crate::topics::NodeEntry)| {
                    (id, entry.address.as_str().into())
                };
                *self.addresses.lock() = nodes.entries.iter().map(address).collect();
            }
            self.version.send_replace(version);
        });
    }

    pub fn address(&self, id: NodeId) -> Option<Arc<str>> {
        self.addresses.lock().get(&id).cloned()
    }

    pub fn watch_catalog(&self) -> watch::Receiver<u64> {
        self.version.subscribe()
    }

    /// Waits a while until this node's copy of the catalog has a version.
    pub async fn await_version(&self, version: u64) -> Result<()> {
        let mut known = self.watch_catalog();
        let reached = async {
            known.wait_for(|known| *known >= version).await.map(drop).map_err(|_| closed())
        };
        self.records.limited(ErrorKind::Unavailable, reached).await
    }

    /// Waits until this node knows of every change to nodes and topics that came before this call.
    /// Returns the version that shows as much on another node.
    pub async fn catch_up(&self) -> Result<u64> {
        let (names, nodes) = (self.name(&Key::Name(String::new())), self.name(&Key::Nodes));
        let (names, nodes) =
            tokio::try_join!(self.records.list(&names), self.records.read(&nodes))?;
        let version = names.iter().map(|(_, it)| it.version).fold(nodes.version, u64::max);
        self.await_version(version).await.map(|()| version)
    }

    /// The same, for the records under a prefix.
    pub async fn catch_up_with(&self, prefix: &str) -> Result<u64> {
        let version = self.records.list(prefix).await?.iter().map(|(_, it)| it.version).max();
        self.await_version(version.unwrap_or(0)).await.map(|()| version.unwrap_or(0))
    }

    /// Fails if this node's catalog has a newer record than the coordinator. It has for a moment
    /// after the coordinator was restored to an older state, and waiting for a version hides that.
    pub async fn check_not_ahead(&self) -> Result<()> {
        let known: Vec<_> = self.look(|it| it.catalog().versions().collect());
        let stored = self.records.list(&self.prefix).await?;
        let stored: HashMap<_, _> =
            stored.into_iter().map(|(name, it)| (name, it.version)).collect();
        match known.iter().all(|(key, known)| stored.get(&self.name(key)).unwrap_or(&0) >= known) {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Unavailable, "the catalog has changed meanwhile")),
        }
    }

    pub fn name(&self, key: &Key) -> String {
        format!("{}{key}", self.prefix)
    }

    pub async fn swap(&self, change: Change) -> Result<Swap> {
        self.records.swap(&self.name(&change.key), change.version, change.value).await
    }

    /// Waits until `found` gives something, for `limit` at most. It is asked at each change of a log.
    pub async fn await_log<T>(
        &self,
        key: LogKey,
        limit: Duration,
        found: impl Fn(&Machine) -> Option<T>,
    ) -> Option<T> {
        match self.look(&found) {
            None => self.await_news(self.logs.subscribe(key), limit, found).await,
            found => found,
        }
    }

    /// It changes with any log of a topic.
    pub fn watch_topic(&self, id: TopicId) -> watch::Receiver<()> {
        self.topics.subscribe(id)
    }

    /// As [`Self::await_log`], for any log of a topic.
    pub async fn await_topic<T>(
        &self,
        id: TopicId,
        limit: Duration,
        found: impl Fn(&Machine) -> Option<T>,
    ) -> Option<T> {
        self.await_news(self.watch_topic(id), limit, found).await
    }

    async fn await_news<T>(
        &self,
        mut news: watch::Receiver<()>,
        limit: Duration,
        found: impl Fn(&Machine) -> Option<T>,
    ) -> Option<T> {
        let waiting = async {
            loop {
                match self.look(&found) {
                    None => news.changed().await.ok()?,
                    found => return found,
                }
            }
        };
        timeout(limit, waiting).await.ok().flatten()
    }

    pub fn submit(&self, key: LogKey, epoch: Option<Epoch>, request: Request, asker: Asker) {
        if epoch.is_some_and(|epoch| self.look(|it| it.view(key).epoch) != epoch) {
            return asker(Err(Refusal::NotLeader { leader: None }));
        }
        let mut askers = self.askers.lock();
        askers.0 += 1;
        let id = RequestId(askers.0);
        askers.1.insert(id, asker);
        drop(askers);
        self.tell(|machine, now| machine.handle_request(now, key, id, request));
    }

    /// Only so many calls read one partition at once, so one whose disk hangs leaves threads over.
    pub async fn turn_to_read(&self, key: LogKey) -> Option<OwnedSemaphorePermit> {
        let turns = {
            let mut readers = self.readers.lock();
            let known = readers.entry(key).or_default();
            let turns = known.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(2)));
            *known = Arc::downgrade(&turns);
            turns
        };
        turns.acquire_owned().await.ok()
    }

    pub fn cursor_moves(&self, key: LogKey) -> &Moves {
        let hash = key.topic.0.wrapping_add(key.index.into());
        &self.cursor_moves[(hash % self.cursor_moves.len() as u64) as usize]
    }

    pub async fn run(
        self: &Arc<Self>,
        host: &Host,
        peers: &Peers<Self>,
        mut done: mpsc::UnboundedReceiver<Vec<Done>>,
    ) -> ! {
        let (mut tasks, mut results, mut actions) = (JoinSet::new(), Vec::new(), Vec::new());
        let (mut alarm, mut swept) = (pin!(sleep_until(self.started)), self.started);
        loop {
            let due = {
                let (mut machine, now) = (self.machine.lock(), self.started.elapsed());
                machine.handle_timeout(now);
                results.drain(..).flatten().for_each(|done| machine.handle_done(now, done));
                actions.extend(std::iter::from_fn(|| machine.poll_action()));
                self.started + machine.poll_timeout()
            };
            actions.drain(..).for_each(|action| self.act(host, peers, &mut tasks, action));
            let due = self.jobs.start().map_or(due, |at| due.min(at.into()));
            while tasks.try_join_next().is_some() {}
            if swept.elapsed() > Duration::from_secs(1) {
                swept = Instant::now();
                self.logs.sweep();
                self.topics.sweep();
                self.readers.lock().retain(|_, turns| turns.strong_count() > 0);
                self.traffic.lock().next_second();
            }
            if due <= Instant::now() {
                // There is more to do, once the sockets have had their turn.
                tokio::task::yield_now().await;
                results.extend(std::iter::from_fn(|| done.try_recv().ok()));
                continue;
            }
            // An early alarm is harmless, and cheaper than moving it for every message.
            if due < alarm.deadline() || alarm.is_elapsed() {
                alarm.as_mut().reset(due);
            }
            tokio::select! {
                biased;
                _ = done.recv_many(&mut results, 1024) => {}
                () = self.has_input.notified() => {}
                () = &mut alarm => {}
            }
        }
    }

    fn act(
        self: &Arc<Self>,
        host: &Host,
        peers: &Peers<Self>,
        tasks: &mut JoinSet<()>,
        action: Action,
    ) {
        match action {
            Action::Send(to, packet) => {
                if let Some(address) = self.address(to) {
                    let lane = self.traffic.lock().lane(&packet);
                    peers.send(to, address, packet, lane);
                }
            }
            Action::Run(job) => self.jobs.add(job),
            Action::Reply(id, result) => {
                let asker = self.askers.lock().1.remove(&id);
                asker.into_iter().zip([result]).for_each(|(asker, result)| asker(result));
            }
            Action::Swap(change) => drop(tasks.spawn(self.clone().swap_for_machine(change))),
            Action::Changed(key) => {
                self.logs.notify(&key);
                self.topics.notify(&key.topic);
            }
            // The elections need the coordinator, whose leader may have been on that node too.
            Action::Lost(id) => {
                let identity = host.default_log.with_record(|it| it.members.get(&id)?.identity);
                if let (Some(raft), Some(identity)) =
                    (host.records.raft().cloned(), identity.flatten())
                {
                    tasks.spawn(async move { raft.suspect(identity.0).await });
                }
            }
        }
    }

    async fn swap_for_machine(self: Arc<Self>, change: Change) {
        let (key, value) = (change.key.clone(), change.value.clone());
        let holds = match self.swap(change).await {
            Ok(Swap::Done(version)) => value.map(|value| (version, value)),
            Ok(Swap::Stale(stored)) => Some((stored.version, stored.value)),
            Err(error) => {
                tracing::debug!("cannot store {key}: {error}");
                None
            }
        };
        let holds = holds.as_ref().map(|(version, value)| (*version, &value[..]));
        self.tell(|machine, now| machine.handle_swapped(now, key, holds));
    }
}

impl Recipient for Driver {
    type Message = Packet;
    const WIRE: Wire = Wire::Topics;

    fn describe(packet: &Packet) -> (NodeId, usize) {
        match packet {
            Packet::Heartbeat(heartbeat) => (heartbeat.from, 0),
            Packet::Log(_, message) => (message.from(), message.payload_len()),
        }
    }

    fn cluster(&self) -> Option<ClusterKey> {
        Some(self.cluster)
    }

    fn peer_at(&self, address: &str) -> Option<NodeId> {
        self.addresses.lock().iter().find(|(_, known)| ***known == *address).map(|it| *it.0)
    }

    fn on_message(&self, packet: Packet, _: Option<OwnedSemaphorePermit>) {
        self.tell(|machine, now| machine.handle_packet(now, packet));
    }

    fn on_activity(&self, peer: NodeId) {
        self.tell(|machine, now| machine.handle_activity(now, peer));
    }

    fn on_unreachable(&self, peer: NodeId, address: Option<Arc<str>>) {
        // A failure at an address that the peer has left says nothing about the peer.
        if address.is_none() || address == self.address(peer) {
            self.tell(|machine, now| machine.handle_unreachable(now, peer));
        }
    }
}
