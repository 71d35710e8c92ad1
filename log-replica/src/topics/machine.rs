//! Every replica on one node: it starts and stops them as the catalog says, and passes on what they
//! hear and ask for.

mod lifecycle;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use log_core::Offset;
use log_segment::disk::Disk;
use log_segment::{Compaction, Error};

pub(super) use self::lifecycle::{Entry, State};
use super::action::{Action, Config, Packet};
use super::catalog::{Catalog, Change, Stored};
use super::chores::{Chores, Survey};
use super::liveness::Liveness;
use super::placement::Presence;
use super::records::{Key, LogKey, Topic, TopicId};
use super::replica::{Replica, Rest};
use super::schedule::{Queue, Rota, Timers, Visits};
use super::shelf::{Done, Job, Outcome, Work};
use super::throttle::Throttle;
use crate::protocol::partition_store::PartitionStore;
use crate::protocol::{
    self, ClusterRecord, NodeId, Refusal, Request, RequestId, Supervised, VersionedRecord,
};

/// The most swaps that are under way, beyond which visits wait.
const MAX_SWAPS: usize = 256;

/// The most visits between two inputs, so that heartbeats are not held up.
const VISITS_PER_TURN: usize = 64;

/// The most logs that are being parked at once.
const MAX_PARKING: usize = 256;

/// It is driven as a [`Protocol`](protocol::Protocol) is: inputs, then actions, then a timer.
pub struct Machine {
    pub(super) config: Config,
    disk: Arc<dyn Disk>,
    pub(super) catalog: Catalog,
    pub(super) liveness: Liveness,
    pub(super) entries: BTreeMap<LogKey, Entry>,
    /// The entries that have a failure.
    failed: BTreeSet<LogKey>,
    pub(super) visits: Visits,
    timers: Timers,
    /// The replicas that have had inputs since their actions were last taken.
    touched: Queue,
    /// Those whose log may be open.
    open: BTreeSet<LogKey>,
    /// Those that may have something to clean.
    dirty: BTreeSet<LogKey>,
    /// Those that may have something for the bucket.
    unpublished: BTreeSet<LogKey>,
    swaps: BTreeSet<Key>,
    throttle: Throttle,
    chores: Chores,
    scrubs: Rota,
    actions: VecDeque<Action>,
    now: Duration,
    tick_at: Duration,
    visits_left: usize,
    is_retiring: bool,
}

impl Machine {
    /// `dirs` is the shelf's list. The first [`Self::handle_changes`] must be whole and current.
    pub fn new(
        config: Config,
        disk: Arc<dyn Disk>,
        dirs: BTreeMap<LogKey, Vec<String>>,
        now: Duration,
    ) -> Self {
        let mut visits = Visits::new(config.max_visits);
        dirs.keys().for_each(|&key| visits.ask(key));
        Self {
            liveness: Liveness::new(&config, disk.random(), now),
            entries: dirs.into_iter().map(|(key, dirs)| (key, Entry::new(dirs))).collect(),
            config,
            disk,
            catalog: Catalog::default(),
            failed: BTreeSet::new(),
            visits,
            timers: Timers::default(),
            touched: Queue::default(),
            open: BTreeSet::new(),
            dirty: BTreeSet::new(),
            unpublished: BTreeSet::new(),
            swaps: BTreeSet::new(),
            throttle: Throttle::default(),
            chores: Chores::default(),
            scrubs: Rota::new(now),
            actions: VecDeque::new(),
            now,
            tick_at: now,
            visits_left: 0,
            is_retiring: false,
        }
    }

    pub fn id(&self) -> NodeId {
        self.config.protocol.id
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// Whether the cluster counts this node among those that hold topics.
    pub fn is_member(&self) -> bool {
        self.catalog.nodes.value.entries.contains_key(&self.id())
    }

    fn survey(&self) -> Survey<'_> {
        Survey { config: &self.config, catalog: &self.catalog, liveness: &self.liveness }
    }

    /// Whether this node sees to the catalog's chores.
    pub fn is_steward(&self) -> bool {
        self.survey().is_steward()
    }

    /// How placement should see a node.
    pub fn presence(&self, id: NodeId) -> Presence {
        self.survey().presence(id)
    }

    fn enter(&mut self, now: Duration) {
        (self.now, self.visits_left) = (now, VISITS_PER_TURN);
    }

    pub(super) fn replica(&self, key: LogKey) -> Option<&Replica> {
        self.entries.get(&key)?.replica().filter(|replica| !replica.has_stopped)
    }

    /// Works on a replica, if it runs, and has its actions taken afterwards.
    fn with_replica<T>(
        &mut self,
        key: LogKey,
        work: impl FnOnce(&mut Replica, &Liveness) -> T,
    ) -> Option<T> {
        let replica = self.entries.get_mut(&key)?.replica_mut()?;
        self.touched.push(key);
        Some(work(replica, &self.liveness))
    }

    fn input(&mut self, key: LogKey, input: impl FnOnce(&mut Supervised, Duration)) {
        let now = self.now;
        self.with_replica(key, |replica, liveness| {
            replica.on_progress();
            replica.input(now, liveness, |protocol| input(protocol, now));
        });
    }

    /// Takes what the coordinator holds, in the order in which it was stored. With `is_whole`, any
    /// other record is gone.
    pub fn handle_changes(&mut self, now: Duration, mut changes: Vec<Change>, is_whole: bool) {
        self.enter(now);
        if is_whole {
            let present: BTreeSet<_> = changes.iter().map(|change| &change.key).collect();
            let gone: Vec<_> = self.catalog.keys().filter(|key| !present.contains(key)).collect();
            changes.extend(gone.into_iter().map(|key| Change { key, version: 0, value: None }));
            self.catalog.version = 0;
        }
        for change in changes {
            self.catalog.version = self.catalog.version.max(change.version);
            if self.catalog.version_of(&change.key) != change.version {
                self.on_change(&change);
            }
        }
    }

    fn on_change(&mut self, change: &Change) {
        let id = self.id();
        let old = match &change.key {
            Key::Name(name) => self.catalog.named(name).cloned(),
            _ => None,
        };
        if let Err(error) = self.catalog.apply(change) {
            return tracing::error!("the coordinator's record {}: {error}", change.key);
        }
        match &change.key {
            Key::Nodes => {
                self.liveness.set_nodes(self.catalog.nodes.value.entries.keys().copied());
                self.tick_at = self.now;
            }
            Key::Name(name) => {
                let record = self.catalog.names.get(name).map(|stored| &stored.value);
                let tombstones = record.iter().flat_map(|it| &it.tombstones).map(|it| it.id);
                let new = self.catalog.named(name);
                let is_replaced = |old: &_| new.is_none_or(|new| new.id != *old);
                for topic in tombstones.chain(old.as_ref().map(|it| it.id).filter(is_replaced)) {
                    self.entries
                        .range(topic.logs())
                        .for_each(|(&key, _)| self.visits.ask_soon(key));
                }
                for (new, key) in new.iter().flat_map(|new| new.logs().map(move |key| (new, key))) {
                    let is_same = old.as_ref().is_some_and(|old| {
                        (old.id, old.label.revision, old.target(key.index))
                            == (new.id, new.label.revision, new.target(key.index))
                            && (key.index < old.founded) == (key.index < new.founded)
                    });
                    let is_listed = |it: &VersionedRecord| it.record.members.contains_key(&id);
                    if !is_same
                        && (self.entries.contains_key(&key)
                            || self.catalog.logs.get(&key).is_some_and(is_listed))
                    {
                        self.visits.ask(key);
                    }
                }
            }
            &Key::Log(key) => self.on_record(key),
            &Key::Cursor(key, _) => return self.mark_dirty(key),
            Key::Barrier(_) => return,
        }
        self.chores.plan_again(self.now, &self.config);
    }

    fn on_record(&mut self, key: LogKey) {
        let stored = self.catalog.logs.get(&key);
        let is_listed = stored.is_some_and(|it| it.record.members.contains_key(&self.id()));
        match (self.replica(key), stored) {
            (Some(replica), Some(stored)) if replica.record().cluster == stored.record.cluster => {
                let newer = (stored.version > replica.versioned().version).then(|| stored.clone());
                if newer.is_some() {
                    self.input(key, |protocol, now| protocol.handle_record(now, newer));
                }
            }
            _ if is_listed || self.entries.contains_key(&key) => self.visits.ask(key),
            _ => {}
        }
        self.actions.push_back(Action::Changed(key));
    }

    fn mark_dirty(&mut self, key: LogKey) {
        self.ask_for_cleaning(key);
        if self.is_in_bucket(key) {
            self.unpublished.insert(key);
        }
    }

    fn is_in_bucket(&self, key: LogKey) -> bool {
        self.replica(key).is_some_and(|replica| replica.label.settings.is_in_bucket())
    }

    /// The partitions in the bucket that have changed since the last call.
    pub fn take_unpublished(&mut self) -> BTreeSet<LogKey> {
        std::mem::take(&mut self.unpublished)
    }

    /// The partitions in the bucket whose replica here is damaged. Such a log is never parked.
    pub fn damaged_in_bucket(&self) -> Vec<LogKey> {
        let open = self.open.iter().copied();
        open.filter(|&key| self.is_in_bucket(key) && self.is_damaged(key)).collect()
    }

    pub fn is_damaged(&self, key: LogKey) -> bool {
        self.replica(key).is_some_and(|replica| replica.store.is_damaged())
    }

    /// Has [`Self::take_dirty`] give a partition, if it has rules for cleaning.
    pub fn ask_for_cleaning(&mut self, key: LogKey) {
        if self.replica(key).is_some_and(|replica| replica.topic.label.settings.cleans()) {
            self.dirty.insert(key);
        }
    }

    /// The partitions with rules for cleaning that have changed since the last call.
    pub fn take_dirty(&mut self) -> BTreeSet<LogKey> {
        std::mem::take(&mut self.dirty)
    }

    /// Takes the default log's members and their addresses, as of this version of its record.
    pub fn handle_members(&mut self, version: u64, value: BTreeMap<NodeId, String>) {
        self.chores.set_members(Stored { version, value });
    }

    /// Takes the end of an [`Action::Swap`], with what the record holds now if that is known.
    pub fn handle_swapped(&mut self, now: Duration, key: Key, holds: Option<(u64, &[u8])>) {
        self.enter(now);
        self.swaps.remove(&key);
        self.chores.look_again();
        // The catalog takes only the ordered stream of changes. A protocol can tell old from new.
        if let (Key::Log(key), Some((version, value))) = (key, holds)
            && let Ok(record) = ClusterRecord::from_bytes(value)
            && self.replica(key).is_some_and(|it| {
                it.record().cluster == record.cluster && it.versioned().version < version
            })
        {
            let stored = VersionedRecord::new(version, record);
            self.input(key, |protocol, now| protocol.handle_record(now, Some(stored)));
        }
    }

    fn swap(&mut self, change: Change) {
        if self.swaps.insert(change.key.clone()) {
            self.actions.push_back(Action::Swap(change));
        }
    }

    pub fn handle_packet(&mut self, now: Duration, packet: Packet) {
        self.enter(now);
        let from = packet.from();
        match packet {
            _ if !self.is_member() => {}
            Packet::Heartbeat(heartbeat) => {
                let news = self.liveness.on_heartbeat(now, heartbeat);
                if news.is_new {
                    self.send_heartbeat(from);
                }
                if news.has_changed {
                    self.on_node_changed(from);
                }
                news.replicas.into_iter().for_each(|key| self.visits.ask_soon(key));
            }
            // The protocol would take it for a sign of life, and nothing would correct that.
            Packet::Log(key, _) if !self.liveness.has_replica_up(from, key) => {}
            Packet::Log(key, message) => {
                let delivered = self.with_replica(key, |replica, liveness| {
                    if message.payload_len() > 0 {
                        replica.on_progress();
                    }
                    replica.input(now, liveness, |protocol| protocol.handle_message(now, message));
                });
                if delivered.is_none() && self.visits.is_asked(key) {
                    self.visits.ask_urgently(key);
                }
            }
        }
    }

    fn send_heartbeat(&mut self, to: NodeId) {
        let heartbeat = self.liveness.heartbeat(to, &self.failed);
        self.actions.push_back(Action::Send(to, Packet::Heartbeat(heartbeat)));
    }

    fn on_node_changed(&mut self, id: NodeId) {
        match self.liveness.is_up(id) {
            true => tracing::info!("node {id} is up"),
            false => tracing::warn!("node {id} is down"),
        }
        self.actions.extend((!self.liveness.is_up(id)).then_some(Action::Lost(id)));
        for (&key, entry) in &self.entries {
            match entry.replica() {
                Some(replica) if replica.record().owner() == Some(id) => self.visits.ask_soon(key),
                Some(replica)
                    if !replica.record().members.contains_key(&id)
                        && !replica.topic.target(key.index).contains(&id) => {}
                _ => self.visits.ask(key),
            }
        }
        self.chores.plan_again(self.now, &self.config);
    }

    /// Takes the hint that a connection to a node was refused or has broken.
    pub fn handle_unreachable(&mut self, now: Duration, id: NodeId) {
        self.enter(now);
        if self.liveness.on_lost(id) {
            self.on_node_changed(id);
        }
    }

    /// Takes the hint that part of a large packet has just crossed the link to or from a node.
    pub fn handle_activity(&mut self, now: Duration, id: NodeId) {
        self.enter(now);
        self.liveness.on_activity(now, id);
        let is_awake = |key: &&LogKey| self.timers.contains(**key);
        for key in self.open.iter().filter(is_awake).copied().collect::<Vec<_>>() {
            self.input(key, |protocol, now| protocol.handle_activity(now, id));
        }
    }

    /// Takes a request, to which one [`Action::Reply`] will come.
    pub fn handle_request(&mut self, now: Duration, key: LogKey, id: RequestId, request: Request) {
        self.enter(now);
        if let Request::Append { batch, .. } = &request {
            self.throttle.on_appended(batch.bytes());
        }
        if self
            .with_replica(key, |replica, liveness| replica.request(now, liveness, id, request))
            .is_none()
        {
            self.actions.push_back(Action::Reply(id, Err(Refusal::NotLeader { leader: None })));
        }
    }

    /// Lets a partition that a client waits for go ahead of the others, if it waits for its turn.
    pub fn hasten(&mut self, key: LogKey) {
        if self.visits.is_asked(key) {
            self.visits.ask_soon(key);
        }
    }

    /// The store of a replica, to read from. Its log is parked again once it has been left alone.
    pub fn store(&mut self, now: Duration, key: LogKey) -> Option<PartitionStore> {
        let replica = self.entries.get_mut(&key)?.replica_mut().filter(|it| !it.has_stopped)?;
        replica.used_at = now;
        self.open.insert(key);
        Some(replica.store.clone())
    }

    /// Takes the error of a read from [`Self::store`], which may have found damage or lost files.
    pub fn handle_read_error(&mut self, now: Duration, key: LogKey) {
        self.enter(now);
        let is_open = self.replica(key).is_some_and(|replica| replica.store.is_open());
        self.input(
            key,
            |protocol, now| if is_open { protocol.look(now) } else { protocol.scrub(now) },
        );
    }

    /// Takes a partition's least cursor, and has it cleaned once, with `rule` for a compaction.
    pub fn handle_cleaning(
        &mut self,
        now: Duration,
        key: LogKey,
        cursor: Option<Offset>,
        rule: Option<Compaction>,
    ) {
        self.enter(now);
        self.input(key, |protocol, now| protocol.clean(now, cursor, rule));
    }

    pub fn handle_done(&mut self, now: Duration, Done { key, outcome }: Done) {
        self.enter(now);
        let finish = |replica: &mut Replica, _: &Liveness| replica.jobs -= 1;
        match outcome {
            Outcome::Opened(dirs, opened) => self.on_opened(key, dirs, opened),
            Outcome::Closed => self.on_closed(key),
            Outcome::Crashed(error)
            | Outcome::Chore(Err(error))
            | Outcome::Relabeled(Err(error)) => match self.with_replica(key, finish) {
                Some(()) => self.stop(key, error),
                None => self.on_crashed(key, error),
            },
            Outcome::Chore(Ok(())) => drop(self.with_replica(key, finish)),
            Outcome::Relabeled(Ok(())) => {
                self.with_replica(key, finish);
                self.input(key, |protocol, now| protocol.look(now));
            }
            Outcome::Protocol(done) => {
                self.throttle.on_read(done.bytes_read());
                self.with_replica(key, finish);
                self.input(key, |protocol, now| protocol.handle_done(now, done));
            }
        }
    }

    /// Takes the time, when nothing else has happened.
    pub fn handle_timeout(&mut self, now: Duration) {
        self.enter(now);
    }

    /// Passes every leadership on, and takes no new one.
    pub fn retire(&mut self) {
        self.is_retiring = true;
        for (&key, entry) in &self.entries {
            match entry.replica().is_some_and(|replica| replica.protocol().is_leader()) {
                true => self.visits.ask_soon(key),
                false => self.visits.ask_urgently(key),
            }
        }
    }

    /// How many partitions another member could take over from this node, and has not yet.
    pub fn left_to_hand_over(&self) -> usize {
        let replicas = self.entries.values().filter_map(Entry::replica);
        let has_peer =
            |it: &Replica| it.record().seats().any(|id| id != self.id() && self.liveness.is_up(id));
        let is_ours = |it: &Replica| it.protocol().is_leader() || it.is_handing_over();
        replicas.filter(|it| is_ours(it) && has_peer(it)).count()
    }

    /// The stores to close, once no job runs.
    pub fn stores(&self) -> Vec<PartitionStore> {
        self.entries.values().filter_map(Entry::replica).map(|it| it.store.clone()).collect()
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        loop {
            if let Some(action) = self.actions.pop_front() {
                return Some(action);
            }
            let now = self.now;
            if now >= self.tick_at {
                self.tick();
            } else if let Some(key) = self.touched.pop() {
                self.advance(key);
            } else if let Some(key) = self.timers.pop_due(now) {
                self.with_replica(key, |it, liveness| {
                    it.input(now, liveness, |it| it.handle_timeout(now))
                });
            } else if let Some(job) = self.throttle.release() {
                return Some(Action::Run(job));
            } else if self.visits_left > 0 && self.may_visit() {
                self.visits_left -= 1;
                let key = self.visits.begin(now + self.patience())?;
                self.visit(key);
            } else {
                return None;
            }
        }
    }

    fn may_visit(&self) -> bool {
        self.swaps.len() < MAX_SWAPS && self.visits.can_begin()
    }

    /// When to call [`Self::handle_timeout`], if no other input comes first.
    pub fn poll_timeout(&self) -> Duration {
        match self.may_visit() {
            true => self.now,
            false => self.tick_at.min(self.timers.next().unwrap_or(Duration::MAX)),
        }
    }

    /// How long a replica may be awake to no effect. An election takes less.
    fn patience(&self) -> Duration {
        self.config.protocol.failure_timeout * 4
    }

    fn run(&mut self, key: LogKey, work: Work) {
        self.actions.push_back(Action::Run(Job { key, work }));
    }

    /// Takes a replica's actions, and sets its timer.
    fn advance(&mut self, key: LogKey) {
        let (now, patience) = (self.now, self.patience());
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let Some(replica) = entry.replica_mut() else { return };
        let (mut swap, mut has_new_record, mut failure) = (None, false, None);
        while let Some(action) = replica.next_action(now, &self.liveness, &self.config.protocol) {
            match action {
                protocol::Action::Send { to, message, .. }
                    if self.liveness.has_replica_up(to, key) =>
                {
                    self.actions.push_back(Action::Send(to, Packet::Log(key, message)));
                }
                protocol::Action::Run(job) => {
                    (replica.jobs, replica.used_at) = (replica.jobs + 1, now);
                    self.open.insert(key);
                    let catches_up = job.is_catching_up(replica.store.bounds().1);
                    let job = Job { key, work: Work::Protocol(replica.store.clone(), job) };
                    match catches_up {
                        true => self.throttle.hold(job),
                        false => self.actions.push_back(Action::Run(job)),
                    }
                }
                protocol::Action::Reply { id, result } => {
                    self.actions.push_back(Action::Reply(id, result))
                }
                protocol::Action::SwapRecord { expected, record } => {
                    swap = Some(Change::of_log(key, expected, &record))
                }
                protocol::Action::RecordChanged => has_new_record = true,
                protocol::Action::Failed(error) => {
                    (replica.has_stopped, failure) = (true, Some(error))
                }
                _ => {}
            }
        }
        if has_new_record && !replica.record().members.contains_key(&self.config.protocol.id) {
            self.visits.ask(key);
        }
        let has_news = replica.has_news() || has_new_record;
        let (rest, is_over) =
            (replica.rest(now, patience), replica.has_stopped && replica.jobs == 0);
        self.timers.set(key, if let Rest::Awake(at) = rest { Some(at) } else { None });
        match rest {
            Rest::Awake(_) => {}
            Rest::Asleep if !replica.has_stopped => {
                entry.on_success();
                self.visits.end(key);
            }
            Rest::Asleep => {}
            Rest::Stalled => {
                self.visits.end(key);
                self.retry_later(key);
            }
        }
        if has_news {
            self.mark_dirty(key);
            self.actions.push_back(Action::Changed(key));
        }
        swap.into_iter().for_each(|change| self.swap(change));
        failure.into_iter().for_each(|error| self.on_failed(key, error));
        if is_over {
            self.close(key);
        }
    }

    /// Runs once a heartbeat.
    fn tick(&mut self) {
        let (now, id, heartbeat) = (self.now, self.id(), self.config.protocol.heartbeat());
        self.tick_at = now + heartbeat;
        self.visits.tick(now);
        for lost in self.liveness.overdue(now) {
            if self.liveness.on_lost(lost) {
                self.on_node_changed(lost);
            }
        }
        let peers: Vec<_> = self.catalog.nodes.value.entries.keys().copied().collect();
        for &peer in peers.iter().filter(|&&peer| peer != id && peers.contains(&id)) {
            self.send_heartbeat(peer);
        }
        self.throttle.refill(self.config.protocol.catch_up_bytes_per_second, heartbeat);
        self.park_idle();
        self.scrub_next();
        self.do_chores();
    }

    fn do_chores(&mut self) {
        let Self { config, catalog, liveness, entries, disk, chores, now, .. } = self;
        let survey = Survey { config, catalog, liveness };
        let has_files = |topic: TopicId| entries.range(topic.logs()).next().is_some();
        let changes = chores.take_due(*now, &survey, has_files, || disk.random());
        changes.into_iter().for_each(|change| self.swap(change));
    }

    /// Whether the record of the nodes lacks a change of the default log's members.
    pub fn is_roster_stale(&self) -> bool {
        self.chores.roster(&self.survey()).is_some()
    }

    /// A topic, from the catalog or else from the replica that runs without it.
    pub fn topic_of(&self, key: LogKey) -> Option<&Arc<Topic>> {
        let running = || self.replica(key).filter(|_| !self.catalog.is_deleted(key.topic));
        self.catalog.topic(key.topic).or_else(|| running().map(|replica| &replica.topic))
    }

    /// The newest record of a partition that this node has seen.
    pub fn record(&self, key: LogKey) -> Option<&ClusterRecord> {
        self.replica(key).map(Replica::record).or(self.catalog.logs.get(&key).map(|it| &it.record))
    }

    /// The swaps that would start the next moves.
    pub fn moves(&self) -> Vec<Change> {
        self.survey().moves()
    }

    /// However many logs are open, none is parked sooner. Opening one takes a few syncs, which would
    /// slow all appends, and so leave yet more logs idle for long enough.
    fn park_idle(&mut self) {
        let mut parking = 0;
        self.open.retain(|&key| {
            let Some(replica) = self.entries.get_mut(&key).and_then(Entry::replica_mut) else {
                return false;
            };
            let is_idle =
                self.now >= replica.used_at + self.config.park_after && !replica.is_awake();
            if replica.jobs > 0 || replica.has_stopped || !is_idle || parking >= MAX_PARKING {
                return true;
            }
            if !replica.store.is_open() {
                replica.shrink();
                return false;
            }
            (replica.jobs, parking) = (1, parking + 1);
            self.actions
                .push_back(Action::Run(Job { key, work: Work::Park(replica.store.clone()) }));
            true
        });
    }

    /// Scrubs the replicas one at a time, spread over the interval.
    fn scrub_next(&mut self) {
        let config = &self.config.protocol;
        let last = self.scrubs.last().and_then(|key| self.replica(key));
        if config.scrub_bytes_per_second > 0
            && !last.is_some_and(|it| it.protocol().is_scrubbing())
            && let Some(key) = self.scrubs.take_due(self.now, config.scrub_interval, &self.entries)
        {
            self.input(key, Supervised::scrub);
        }
    }

    fn stop(&mut self, key: LogKey, cause: Error) {
        let now = self.now;
        self.with_replica(key, |replica, liveness| replica.halt(now, liveness, cause));
    }
}
