//! The event loop. It plays the driver for every node, and runs the checkers after each step.

use std::time::Duration;

use fastrand::Rng;
use log_core::Position;
use log_replica::protocol::{
    Action, ClusterRecord, Done, Job, Message, NodeId, Refusal, Reply, Request, RequestId,
    VersionedRecord,
};
use log_segment::ErrorKind;

use crate::app::App;
use crate::check::{atomic, bounded, durable, honest, isolated, ordered, stable};
use crate::clients::{Asked, Clients};
use crate::coordinator::Coordinator;
use crate::ledger::Ledger;
use crate::machine::{Machine, Machines};
use crate::network::{COORDINATOR, Network};
use crate::setup::Setup;
use crate::tally::Tally;

/// How many machines there are besides those that form the cluster.
const SPARES: u64 = 2;
/// The wall clock when the world begins, in Unix milliseconds.
const DAWN: i64 = 1_700_000_000_000;

/// How often both ends of a link are told that a message is making its way over it.
const ACTIVITY_INTERVAL: Duration = Duration::from_millis(80);

/// How a request ended.
pub type Answer = Result<Reply, Refusal>;

#[derive(Debug)]
pub(crate) enum Input {
    Message(Message),
    Request(RequestId, Request),
    Run(Job),
    Done(Done),
    Record(Option<VersionedRecord>),
    Unreachable(u64),
    Activity(u64),
    Timer,
}

pub(crate) enum Event {
    /// For a node: for one process of it, or for whichever runs.
    Input {
        node: u64,
        serial: Option<u64>,
        input: Input,
    },
    /// For the coordinator: a read, or a swap.
    Consult {
        node: u64,
        swap: Option<(u64, ClusterRecord)>,
    },
    /// For the clients: an answer, or their turn to act.
    Answer(RequestId, Answer),
    Clients,
}

/// A cluster with its machines, network, coordinator and clients. Nodes are numbered from 1.
pub struct World {
    pub(crate) setup: Setup,
    pub(crate) rng: Rng,
    pub(crate) now: Duration,
    pub(crate) machines: Machines,
    pub(crate) network: Network,
    pub(crate) coordinator: Coordinator,
    pub(crate) ledger: Ledger,
    pub(crate) clients: Clients,
    pub(crate) asked: Vec<Asked>,
    pub(crate) tally: Tally,
    /// The greatest mark that any node has had.
    pub(crate) committed: Position,
    pub(crate) largest_batch: usize,
    /// Whether a segment has been damaged.
    pub(crate) has_lost_data: bool,
    /// The coordinator's record, kept at hand for the checks.
    pub(crate) stored: Option<VersionedRecord>,
    leaders: ordered::Leaders,
    /// Latest first, so that the next is popped, and most new ones go near the end.
    events: Vec<(Duration, Box<Event>)>,
    pub(crate) steps: u64,
}

impl World {
    /// A world in which no node has been started yet.
    pub fn new(setup: Setup) -> Self {
        let mut rng = Rng::with_seed(setup.seed);
        let machines = (1..=setup.nodes + SPARES).map(|id| Machine::new(id, rng.u64(..)));
        Self {
            machines: Machines(machines.collect()),
            setup,
            rng,
            now: Duration::ZERO,
            network: Network::new(),
            coordinator: Coordinator::default(),
            ledger: Ledger::default(),
            clients: Clients::default(),
            asked: Vec::new(),
            tally: Tally::default(),
            committed: Position::default(),
            largest_batch: 0,
            has_lost_data: false,
            stored: None,
            leaders: ordered::Leaders::default(),
            events: Vec::new(),
            steps: 0,
        }
    }

    pub(crate) fn machine(&mut self, node: u64) -> &mut Machine {
        &mut self.machines[node]
    }

    pub(crate) fn trace(&self, text: std::fmt::Arguments<'_>) {
        if self.setup.trace {
            let text: String = text.to_string().chars().take(600).collect();
            println!("{:>10.4} {text}", self.now.as_secs_f64());
        }
    }

    pub(crate) fn schedule(&mut self, at: Duration, event: Event) {
        let place = self.events.partition_point(|&(other, _)| other > at);
        self.events.insert(place, (at, event.into()));
    }

    /// Sends an event over a link of the network.
    pub(crate) fn transmit(&mut self, link: (u64, u64), event: Event) {
        if let Some(at) = self.network.arrival(&mut self.rng, self.now, link, false) {
            self.schedule(at, event);
        }
    }

    pub(crate) fn deliver(&mut self, from: u64, node: u64, input: Input) {
        self.carry(self.now, (from, node), false, input);
    }

    /// Delivers an input that has left by `sent`, over one of the link's two connections.
    pub(crate) fn carry(&mut self, sent: Duration, link: (u64, u64), is_bulk: bool, input: Input) {
        if let Some(at) = self.network.arrival(&mut self.rng, sent, link, is_bulk) {
            self.schedule(at, Event::Input { node: link.1, serial: None, input });
        }
    }

    pub(crate) fn set_wall_clock(&mut self, node: u64) {
        let now = self.now;
        let machine = self.machine(node);
        machine.disk.set_time(DAWN + (now + machine.skew).as_millis() as i64);
    }

    /// Takes the next step, unless it lies after `limit`.
    pub(crate) fn step(&mut self, limit: Duration) -> bool {
        let processes = self.machines.iter().filter_map(|(n, m)| Some((m.process.as_ref()?, n)));
        let running = processes.filter(|(process, _)| process.paused.is_none());
        let timer = running.map(|(process, node)| (process.wake_at, node)).min();
        let next = self.events.last().map(|&(at, _)| at);
        match timer {
            Some((at, node)) if at <= limit && next.is_none_or(|next| at < next) => {
                self.now = self.now.max(at);
                self.give(node, Input::Timer);
            }
            _ if next.is_some_and(|next| next <= limit) => {
                let (at, event) = self.events.pop().expect("there is an event");
                self.now = self.now.max(at);
                self.happen(*event);
            }
            _ => {
                self.now = self.now.max(limit);
                return false;
            }
        }
        self.steps += 1;
        true
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Input { node, serial, input } => {
                let from = if let Input::Message(m) = &input { Some(m.from().0) } else { None };
                match (&self.machines[node].process, from) {
                    _ if matches!(input, Input::Activity(peer) if !self.are_linked(node, peer)) => {
                    }
                    // A link that is cut loses what was on its way.
                    (_, Some(from)) if !self.network.is_open(from, node) => {}
                    (Some(process), _) if serial.is_none_or(|s| s == process.serial) => {
                        self.give(node, input);
                    }
                    (None, Some(from)) if self.rng.bool() => {
                        self.deliver(node, from, Input::Unreachable(node));
                    }
                    _ => {}
                }
            }
            Event::Consult { node, swap } => self.consult(node, swap),
            Event::Answer(id, answer) => self.on_answer(id, answer),
            Event::Clients => self.move_clients(),
        }
    }

    fn are_linked(&self, a: u64, b: u64) -> bool {
        let runs =
            |node| self.machines[node].process.as_ref().is_some_and(|it| it.paused.is_none());
        self.network.is_open(a, b) && self.network.is_open(b, a) && runs(a) && runs(b)
    }

    fn consult(&mut self, node: u64, swap: Option<(u64, ClusterRecord)>) {
        let before = self.stored.as_ref().map(|stored| stored.version);
        if let Some((expected, record)) = swap {
            self.stored = self.coordinator.swap(expected, record);
        }
        if self.stored.as_ref().map(|stored| stored.version) == before {
            return self.deliver(COORDINATOR, node, Input::Record(self.stored.clone()));
        }
        self.trace(format_args!("stored {:?}", self.stored));
        self.check_durability();
        for watcher in 1..=self.machines.count() {
            if watcher == node || self.machines[watcher].process.is_some() && self.rng.bool() {
                self.deliver(COORDINATOR, watcher, Input::Record(self.stored.clone()));
            }
        }
    }

    /// Gives one input to a running node, and does what follows from it.
    pub(crate) fn give(&mut self, node: u64, input: Input) {
        if !matches!(input, Input::Timer) {
            self.trace(format_args!("{node} <- {input:?}"));
        }
        self.set_wall_clock(node);
        let machine = &mut self.machines[node];
        let Some(process) = &mut machine.process else { return };
        if let Some(waiting) = &mut process.paused {
            return waiting.push(input);
        }
        let (now, serial) = (self.now + machine.skew, Some(process.serial));
        let (protocol, disk_calls) = (&mut process.protocol, machine.disk.calls());
        match input {
            Input::Message(message) => protocol.handle_message(now, message),
            Input::Request(id, request) => {
                process.backlog += self.asked[id.0 as usize].bytes;
                protocol.handle_request(now, id, request);
            }
            Input::Run(_) if machine.hangs => return process.stuck.push(input),
            Input::Run(job) => {
                if job.name() == "reset" {
                    process.mark = 0;
                }
                self.tally.add("packings", u64::from(job.name() == "pack"));
                let before = (!machine.sync_time.is_zero()).then(|| machine.disk.syncs());
                let input = Input::Done(process.store.run(job));
                let syncs = before.map_or(0, |before| machine.disk.syncs() - before) as u32;
                let took = machine.sync_time * syncs + Duration::from_micros(self.rng.u64(..200));
                let at = self.now + took;
                self.schedule(at, Event::Input { node, serial, input });
                return self.inspect(node);
            }
            Input::Done(done) => {
                process.jobs -= 1;
                protocol.handle_done(now, done);
            }
            Input::Record(stored) => protocol.handle_record(now, stored),
            Input::Unreachable(peer) => protocol.handle_unreachable(now, NodeId(peer)),
            Input::Activity(peer) => protocol.handle_activity(now, NodeId(peer)),
            Input::Timer => protocol.handle_timeout(now),
        }
        let actions: Vec<_> = std::iter::from_fn(|| protocol.poll_action()).collect();
        isolated::event_loop_calls_no_disk(node, machine.disk.calls() - disk_calls);
        process.wake_at = self.now + protocol.poll_timeout().saturating_sub(now);
        for action in &actions {
            match action {
                Action::Joined { .. } => process.log = process.store.log(),
                Action::Installed { .. } => process.app = None,
                _ => {}
            }
        }
        self.inspect(node);
        for action in actions {
            self.act(node, action);
        }
        if let Some(process) = &self.machines[node].process {
            bounded::jobs_are_few(node, process.jobs);
            let (config, bytes) = (&self.setup.config, process.backlog);
            bounded::backlog_is_limited(config, node, bytes, self.largest_batch);
        }
    }

    fn act(&mut self, node: u64, action: Action) {
        let machine = &mut self.machines[node];
        let Some(process) = &mut machine.process else { return };
        match action {
            Action::Send { address, message, .. } => self.send(node, &address, message),
            Action::Run(job) => {
                process.jobs += 1;
                let time = Duration::from_micros(self.rng.u64(self.setup.disk_micros.clone()));
                let (at, serial) = (self.now + time + machine.slowness, Some(process.serial));
                self.schedule(at, Event::Input { node, serial, input: Input::Run(job) });
            }
            Action::Reply { id, result, .. } => {
                process.backlog -= self.asked[id.0 as usize].bytes;
                self.on_reply(node, id, result);
            }
            Action::ReadRecord => {
                self.transmit((node, COORDINATOR), Event::Consult { node, swap: None });
            }
            Action::SwapRecord { expected, record, .. } => {
                let swap = Some((expected, record));
                self.transmit((node, COORDINATOR), Event::Consult { node, swap });
            }
            Action::LeaderChanged { leader, epoch, .. } => {
                if leader == Some(NodeId(machine.id)) {
                    self.leaders.note(epoch, process.serial);
                }
                self.trace(format_args!("{node} follows {leader:?} in epoch {epoch}"));
            }
            Action::Failed(error) => {
                let is_refusal = error.kind() == ErrorKind::InvalidInput;
                let is_expected = machine.was_harmed && error.kind() != ErrorKind::Forked;
                assert!(is_refusal || is_expected, "Progress: node {node} stopped: {error}");
                self.trace(format_args!("{node} failed: {error}"));
                self.machine(node).failure = Some(error);
                self.tally.add("nodes stopped by a failed write", 1);
                self.kill(node);
            }
            _ => {}
        }
    }

    fn send(&mut self, from: u64, address: &str, mut message: Message) {
        bounded::message_is_small(&self.setup.config, self.largest_batch, &message);
        let Some((to, _)) = self.machines.iter().find(|(_, it)| it.address == address) else {
            return;
        };
        if self.rng.u8(..) < 4 {
            let bytes = postcard::to_stdvec(&message).expect("a message encodes");
            message = postcard::from_bytes(&bytes).expect("a message decodes");
        }
        let (link, is_bulk) = ((from, to), message.is_bulk());
        let sending = self.network.occupy(self.now, link, is_bulk.then(|| message.payload_len()));
        let mut at = sending.start;
        while at < sending.end {
            for (node, peer) in [link, (to, from)] {
                self.schedule(
                    at,
                    Event::Input { node, serial: None, input: Input::Activity(peer) },
                );
            }
            at += ACTIVITY_INTERVAL;
        }
        let copy = self.network.misbehaves(&mut self.rng).then(|| message.clone());
        for input in copy.into_iter().chain([message]).map(Input::Message) {
            self.carry(sending.end, link, is_bulk, input);
        }
    }

    /// Looks at a node after a step: at its disk, its mark and what its application can read.
    fn inspect(&mut self, node: u64) {
        let machine = &mut self.machines[node];
        if machine.disk.has_crashed() {
            self.tally.add("crashes in the middle of a disk operation", 1);
            return self.power_cut(node);
        }
        let mut has_changed = machine.survey();
        let Some(process) = &mut machine.process else { return };
        let Some(log) = &process.log else { return };
        let mark = log.high_watermark();
        stable::mark_does_not_fall(node, process.mark, mark.0);
        process.mark = mark.0;
        if mark > self.committed.offset
            && let Some(position) = machine.held.as_ref().and_then(|h| h.position_at(mark))
        {
            (self.committed, has_changed) = (position, true);
        }
        if process.read_at <= self.now && !machine.hangs {
            let is_due = self.now - process.maintained_at > Duration::from_millis(500);
            let mut work = || {
                let app = match &mut process.app {
                    Some(app) => app,
                    none => none.insert(App::restore(log)?),
                };
                app.apply(node, log, &mut self.ledger, &self.setup)?;
                self.setup.checkpoint_every.map_or(Ok(()), |every| app.checkpoint(log, every))
            };
            let mut result = work();
            if is_due {
                process.maintained_at = self.now;
                result = result.and(log.maintain());
            }
            if let Err(error) = result {
                // The log can be replaced a moment before the application is told so.
                if error.kind() != ErrorKind::Gone || process.app.take().is_none() {
                    honest::error_has_a_cause(node, &error, machine.was_harmed);
                }
                process.read_at = self.now + Duration::from_millis(100);
            }
        }
        if mark > log.first_offset() {
            atomic::mark_is_between_batches(&self.ledger, node, mark.0);
        }
        if has_changed {
            self.check_durability();
        }
    }

    fn check_durability(&self) {
        if let Some(stored) = &self.stored {
            let held = |id: NodeId| {
                self.machines.0.iter().filter(|m| m.id == id.0).find_map(|m| m.held.as_ref())
            };
            durable::every_possible_leader_has(self.committed, &stored.record, held);
        }
    }
}
