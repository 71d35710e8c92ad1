//! Simulated nodes, and the events between them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use log_core::{Batch, Offset};
use log_replica::protocol::{
    self, Ack, ClusterRecord, NodeId, Reply, Request, RequestId, Standing,
};
use log_replica::topics::{
    Action, Change, Config, Done, Group, Job, Key, LogKey, Machine, Packet, Shelf,
};
use log_segment::Options;
use log_segment::sim::SimDisk;

use super::bucket::SimBucket;
use super::coordinator::Coordinator;
use super::ledger::Ledger;
use crate::Tally;
use crate::network::{COORDINATOR, Network};

pub(super) const DIR: &str = "/topics";

/// Small, so that its laps come round.
const JOURNAL_BYTES: u64 = 8 << 10;

pub(super) enum Input {
    Packet(Packet),
    Unreachable(u64),
    Timer,
    /// The job is done now, and its result comes a moment later.
    Run(Job),
    /// The journal syncs what has been staged.
    Sync,
    Done(Done),
    /// The coordinator's history has grown.
    Feed,
    Swapped(Key, Option<Change>),
}

enum Event {
    /// For the process with this serial number, or else for any on the node.
    Input(u64, Option<u64>, Input),
    Swap(u64, u64, Change),
}

pub(super) struct Process {
    serial: u64,
    pub machine: Machine,
    shelf: Shelf,
    group: Group,
    /// How much of the coordinator's history it has been given.
    fed: usize,
    pub is_feed_due: bool,
    wake_at: Duration,
    /// The inputs that wait while it is paused.
    pub paused: Option<Vec<Input>>,
    /// The jobs that wait while their partition's disk hangs.
    pub stuck: Vec<Input>,
    /// How far each of its replicas has been compared with the ledger.
    pub checked: BTreeMap<LogKey, Offset>,
}

pub(super) struct Node {
    pub disk: SimDisk,
    pub process: Option<Process>,
    pub hung: BTreeSet<LogKey>,
}

/// Nodes, a coordinator and a network. A broken guarantee is a panic that names it.
pub struct World {
    /// Every node's settings, but for its id.
    pub config: Config,
    /// Whether to print every event.
    pub trace: bool,
    /// How many microseconds a disk job takes.
    pub disk_micros: Range<u64>,
    /// The paths that were reached.
    pub tally: Tally,
    pub(super) rng: Rng,
    pub(super) now: Duration,
    pub(super) nodes: BTreeMap<u64, Node>,
    pub(super) network: Network,
    pub(super) coordinator: Coordinator,
    pub(super) ledger: Ledger,
    /// With one, every topic is in it.
    pub(super) bucket: Option<SimBucket>,
    events: BTreeMap<(Duration, u64), Event>,
    /// When the last packet that was sent in an unruly time arrives.
    pub(super) late_until: Duration,
    serial: u64,
    appends: BTreeMap<RequestId, (LogKey, u64)>,
}

impl World {
    /// `nodes` running members, numbered from 1, with the product's default timing.
    pub fn new(seed: u64, nodes: u64, configure: impl FnOnce(&mut Self)) -> Self {
        let mut protocol = protocol::Config::new(NodeId(1), BTreeMap::new());
        protocol.fetch_bytes = 256;
        let (replace_after, park_after) = (Duration::from_secs(600), Duration::from_millis(500));
        let mut world = Self {
            config: Config {
                protocol,
                zone: None,
                kafka: None,
                replace_after,
                park_after,
                max_visits: 8,
            },
            trace: false,
            disk_micros: 200..3000,
            tally: Tally::default(),
            rng: Rng::with_seed(seed),
            now: Duration::ZERO,
            nodes: BTreeMap::new(),
            network: Network::new(),
            coordinator: Coordinator::default(),
            ledger: Ledger::default(),
            bucket: None,
            events: BTreeMap::new(),
            late_until: Duration::ZERO,
            serial: 0,
            appends: BTreeMap::new(),
        };
        configure(&mut world);
        (1..=nodes).for_each(|id| world.add_node(id));
        world.run_for(Duration::from_millis(300));
        world
    }

    pub(super) fn say(&self, what: impl FnOnce() -> String) {
        if self.trace {
            println!("{:>12.6} {}", self.now.as_secs_f64(), what());
        }
    }

    fn at(&mut self, time: Duration, event: Event) {
        self.serial += 1;
        self.events.insert((time, self.serial), event);
    }

    pub(super) fn process(&mut self, id: u64) -> Option<&mut Process> {
        self.nodes.get_mut(&id)?.process.as_mut()
    }

    /// The state of a running node.
    pub fn machine(&self, id: u64) -> Option<&Machine> {
        Some(&self.nodes.get(&id)?.process.as_ref()?.machine)
    }

    pub(super) fn post(&mut self, id: u64, delay: Duration, input: Input) {
        if let Some(serial) = self.process(id).map(|process| process.serial) {
            self.at(self.now + delay, Event::Input(id, Some(serial), input));
        }
    }

    /// Starts a node's process, unless it runs, or cannot reach the coordinator or open its disk.
    pub fn start(&mut self, id: u64) {
        let (seed, is_cut_off) = (self.rng.u64(..), !self.network.is_open(COORDINATOR, id));
        let new = || Node { disk: SimDisk::new(seed), process: None, hung: BTreeSet::new() };
        let node = self.nodes.entry(id).or_insert_with(new);
        if node.process.is_some() || is_cut_off {
            return;
        }
        let (disk, options) = (Arc::new(node.disk.clone()), Options::new().background(false));
        let bucket = self.bucket.as_ref().map(|it| Arc::new(it.connect()) as _);
        let opened = Shelf::open(disk.clone(), Path::new(DIR), options, NodeId(id), JOURNAL_BYTES)
            .map(|shelf| shelf.with_bucket(bucket));
        let Ok((dirs, shelf)) = opened.and_then(|shelf| Ok((shelf.list()?, shelf))) else {
            return node.disk.kill();
        };
        let mut config = self.config.clone();
        (config.protocol.id, config.protocol.peers) =
            (NodeId(id), [(NodeId(id), format!("node:{id}"))].into());
        let mut machine = Machine::new(config, disk, dirs, self.now);
        machine.handle_changes(self.now, self.coordinator.all(), true);
        self.serial += 1;
        node.process = Some(Process {
            serial: self.serial,
            machine,
            shelf,
            group: Group::default(),
            fed: self.coordinator.history.len(),
            is_feed_due: false,
            wake_at: Duration::MAX,
            paused: None,
            stuck: Vec::new(),
            checked: BTreeMap::new(),
        });
        self.say(|| format!("node {id} starts"));
        self.drive(id);
    }

    /// Ends a node's process. The peers notice at once unless the power went too.
    pub fn kill(&mut self, id: u64, loses_power: bool) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        // Whatever is dropped with the process must not get to write.
        node.disk.crash_at_call(0);
        let serial = node.process.take().map(|process| process.serial);
        self.events.retain(
            |_, event| !matches!(event, Event::Input(_, Some(of), _) if Some(*of) == serial),
        );
        if loses_power {
            node.disk.power_cut()
        } else {
            node.disk.kill()
        }
        self.say(|| format!("node {id} dies, and loses power: {loses_power}"));
        for peer in self.nodes.keys().copied().collect::<Vec<_>>() {
            if !loses_power && serial.is_some() && self.network.is_open(id, peer) {
                self.post(peer, Duration::from_micros(500), Input::Unreachable(id));
            }
        }
    }

    /// Sends one new entry to a node. Nobody tries again if it is refused.
    pub fn append(&mut self, id: u64, key: LogKey) {
        let (value, now) = (self.ledger.new_value(key), self.now);
        let Some(process) = self.process(id).filter(|it| it.paused.is_none()) else { return };
        let mut batch = Batch::new();
        batch.push(&value.to_le_bytes());
        let request = Request::Append { batch, ack: Ack::Committed, pipelined: false };
        process.machine.handle_request(now, key, RequestId(value), request);
        self.appends.insert(RequestId(value), (key, value));
        self.drive(id);
    }

    /// Lets this much time pass.
    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), event) = next.remove_entry();
            self.now = at;
            match event {
                Event::Input(id, serial, input) => {
                    if self
                        .process(id)
                        .is_some_and(|it| serial.is_none_or(|serial| serial == it.serial))
                    {
                        self.deliver(id, input);
                    }
                }
                Event::Swap(id, serial, change) => self.on_swap(id, serial, change),
            }
        }
        self.now = end;
    }

    pub(super) fn deliver(&mut self, id: u64, input: Input) {
        let (now, Some(node)) = (self.now, self.nodes.get_mut(&id)) else { return };
        let Some(process) = &mut node.process else { return };
        if let Some(waiting) = &mut process.paused {
            return waiting.push(input);
        }
        let machine = &mut process.machine;
        match input {
            Input::Packet(packet) => machine.handle_packet(now, packet),
            Input::Unreachable(peer) => machine.handle_unreachable(now, NodeId(peer)),
            Input::Timer if now < process.wake_at => return,
            Input::Timer => {
                process.wake_at = Duration::MAX;
                machine.handle_timeout(now);
            }
            Input::Run(job) if node.hung.contains(&job.key()) => {
                return process.stuck.push(Input::Run(job));
            }
            Input::Run(job) => {
                let next = match job.stage() {
                    Some(write) => {
                        process.group.push(job, write);
                        Input::Sync
                    }
                    None => Input::Done(process.shelf.run(job)),
                };
                return self.after_disk_work(id, vec![next]);
            }
            Input::Sync if process.group.jobs().is_empty() => return,
            Input::Sync => {
                let (done, refused) = process.shelf.sync(std::mem::take(&mut process.group));
                done.iter().for_each(|_| self.tally.count("syncs by the journal"));
                refused.iter().for_each(|_| self.tally.count("syncs that the journal refused"));
                let alone = refused.into_iter().map(|job| process.shelf.run(job));
                let next = done.into_iter().chain(alone).map(Input::Done).collect();
                return self.after_disk_work(id, next);
            }
            Input::Done(done) => machine.handle_done(now, done),
            Input::Feed if !self.network.is_open(COORDINATOR, id) => {
                return self.post(id, Duration::from_millis(200), Input::Feed);
            }
            Input::Feed => {
                machine.handle_changes(
                    now,
                    self.coordinator.history[process.fed..].to_vec(),
                    false,
                );
                (process.fed, process.is_feed_due) = (self.coordinator.history.len(), false);
            }
            Input::Swapped(key, stored) => {
                let holds = stored.as_ref().and_then(|it| Some((it.version, it.value.as_deref()?)));
                machine.handle_swapped(now, key, holds);
            }
        }
        self.drive(id);
    }

    fn after_disk_work(&mut self, id: u64, next: Vec<Input>) {
        if self.nodes[&id].disk.has_crashed() {
            self.tally.count("crashes inside a job");
            let loses_power = self.rng.bool();
            drop(next);
            return self.kill(id, loses_power);
        }
        for input in next {
            let is_sync = matches!(input, Input::Sync);
            let micros = if is_sync { self.rng.u64(self.disk_micros.clone()) } else { 50 };
            self.post(id, Duration::from_micros(micros), input);
        }
    }

    /// Carries out a node's actions, and sets its timer.
    pub(super) fn drive(&mut self, id: u64) {
        let mut changed = BTreeSet::new();
        while let Some(action) = self.process(id).and_then(|it| it.machine.poll_action()) {
            match action {
                Action::Send(to, packet) => self.send(id, to.0, packet),
                Action::Run(job) => {
                    self.tally.count(if job.is_sync() { "syncs" } else { "other jobs" });
                    let delay = Duration::from_micros(self.rng.u64(self.disk_micros.clone()));
                    self.post(id, delay, Input::Run(job));
                }
                Action::Reply(request, result) => {
                    if let (Some((key, value)), Ok(Reply::Appended { offsets, .. })) =
                        (self.appends.remove(&request), result)
                    {
                        self.tally.count("acknowledgements");
                        self.ledger.on_committed(key, offsets.start.0, value);
                    }
                }
                Action::Swap(change) => self.send_swap(id, change),
                Action::Changed(key) => _ = changed.insert(key),
                Action::Lost(peer) => self.say(|| format!("node {id} has lost node {peer}")),
            }
        }
        changed.into_iter().for_each(|key| self.check(id, key));
        let now = self.now;
        let Some(process) = self.process(id) else { return };
        let due = process.machine.poll_timeout().max(now + Duration::from_micros(10));
        if due < process.wake_at {
            process.wake_at = due;
            self.post(id, due - now, Input::Timer);
        }
    }

    fn send(&mut self, from: u64, to: u64, packet: Packet) {
        assert!(self.events.len() < 100_000, "Bounded: the messages multiply");
        let mut is_bulk = false;
        if let Packet::Log(key, message) = &packet {
            self.say(|| format!("{from} -> {to} {}/{} {message:?}", key.topic, key.index));
            self.tally.count("messages of logs");
            is_bulk = message.is_bulk();
        }
        let copy = self.network.misbehaves(&mut self.rng).then(|| packet.clone());
        for packet in copy.into_iter().chain([packet]) {
            if let Some(at) = self.network.arrival(&mut self.rng, self.now, (from, to), is_bulk) {
                if self.network.unruliness > 0 {
                    self.late_until = self.late_until.max(at);
                }
                self.at(at, Event::Input(to, None, Input::Packet(packet)));
            }
        }
    }

    fn send_swap(&mut self, id: u64, change: Change) {
        let Some(serial) = self.process(id).map(|process| process.serial) else { return };
        match self.network.arrival(&mut self.rng, self.now, (id, COORDINATOR), false) {
            Some(at) => self.at(at, Event::Swap(id, serial, change)),
            None => self.post(id, Duration::from_millis(1500), Input::Swapped(change.key, None)),
        }
    }

    fn on_swap(&mut self, id: u64, serial: u64, change: Change) {
        let key = change.key.clone();
        self.store(change);
        let (at, stored) =
            match self.network.arrival(&mut self.rng, self.now, (COORDINATOR, id), false) {
                Some(at) => (at, self.coordinator.get(&key).cloned()),
                None => (self.now + Duration::from_millis(1500), None),
            };
        self.at(at, Event::Input(id, Some(serial), Input::Swapped(key, stored)));
    }

    /// Makes a swap in the coordinator, and lets every node hear of it.
    pub(super) fn store(&mut self, change: Change) {
        if !self.coordinator.would_take(&change) {
            return;
        }
        let key = change.key.clone();
        let old = if let Key::Log(key) = key {
            self.coordinator.catalog.logs.get(&key).cloned()
        } else {
            None
        };
        self.coordinator.swap(change);
        let catalog = &self.coordinator.catalog;
        self.say(|| match &key {
            Key::Log(log) => format!("stored {key}: {:?}", catalog.logs.get(log)),
            Key::Name(name) => format!("stored {key}: {:?}", catalog.names.get(name)),
            _ => format!("stored {key}: {:?}", catalog.nodes),
        });
        if let (Key::Log(key), Some(old)) = (key, old)
            && let Some(new) = catalog.logs.get(&key).map(|stored| stored.record.clone())
        {
            self.check_record(key, &old.record, &new);
        }
        for id in self.nodes.keys().copied().collect::<Vec<_>>() {
            let longest = if self.network.misbehaves(&mut self.rng) { 1_000_000 } else { 3000 };
            let delay = Duration::from_micros(self.rng.u64(100..longest));
            if self.process(id).is_some_and(|it| !std::mem::replace(&mut it.is_feed_due, true)) {
                self.post(id, delay, Input::Feed);
            }
        }
    }

    fn check_record(&mut self, key: LogKey, old: &ClusterRecord, new: &ClusterRecord) {
        let voters = |it: &ClusterRecord| {
            it.members.values().filter(|it| it.standing == Standing::Voter).count()
        };
        if new.epoch > old.epoch {
            self.tally.count("elections");
        }
        if new.cluster == old.cluster && new.members.len() < old.members.len() {
            self.tally.count("replicas dropped");
            let least = voters(old).min(self.ledger.least_replicas[&key.topic] as usize);
            assert!(
                voters(new) >= least,
                "Redundant: {key:?} is left with {} voters of {least}",
                voters(new)
            );
        }
        if new.members.values().any(|member| member.standing == Standing::Replacing) {
            self.tally.count("seats refilled");
        }
    }

    /// Compares what a replica serves with what is known to be committed.
    pub(super) fn check(&mut self, id: u64, key: LogKey) {
        let (now, catalog) = (self.now, &self.coordinator.catalog);
        let Some(process) = self.nodes.get_mut(&id).and_then(|it| it.process.as_mut()) else {
            return;
        };
        let (view, newest) =
            (process.machine.view(key), catalog.logs.get(&key).map(|it| &it.record));
        // One that a forced recovery has left behind may serve what the operator has given up.
        let is_current =
            process.machine.record(key).map(|it| it.cluster) == newest.map(|it| it.cluster);
        if view.served.is_none() || !is_current {
            process.checked.remove(&key);
            return;
        }
        if view.leader == Some(NodeId(id)) && Some(view.epoch) == newest.map(|record| record.epoch)
        {
            let (end, committed) = (
                process.machine.status(key).map_or(0, |it| it.next_offset.0),
                self.ledger.end(key),
            );
            assert!(
                end >= committed,
                "Durable: node {id} leads {key:?} with {end} of {committed} entries"
            );
        }
        let checked = process.checked.entry(key).or_default();
        let Some(store) = (*checked < view.mark).then(|| process.machine.store(now, key)).flatten()
        else {
            return;
        };
        // The disk may be failing, and the entries are then compared at the next change.
        let _ = store.pin().and_then(|replica| {
            for entry in replica.log().read(*checked..view.mark)? {
                let entry = entry?;
                self.ledger.on_committed(key, entry.offset().0, value_of(&entry));
                *checked = entry.offset() + 1;
            }
            Ok(())
        });
    }
}

pub(super) fn value_of(entry: &log_segment::Entry) -> u64 {
    entry.value().and_then(|it| it.try_into().ok()).map_or(u64::MAX, u64::from_le_bytes)
}

impl Drop for World {
    fn drop(&mut self) {
        // Closing every log would take longer than the rest of a short history.
        self.nodes.values().for_each(|node| node.disk.crash_at_call(0));
    }
}
