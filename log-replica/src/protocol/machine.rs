//! The protocol's face to its driver: inputs, outputs and timers.

use std::sync::Arc;
use std::time::Duration;

use log_core::Offset;
use log_segment::{Compaction, Error, ErrorKind};

use super::action::{Action, Refusal, Request, RequestId};
use super::bugs::Bug;
use super::clock::Clock;
use super::config::Config;
use super::context::Context;
use super::forming::Joiner;
use super::job::{Done, Outcome, Work, Written};
use super::message::Message;
use super::participant::Participant;
use super::record::{NodeId, VersionedRecord};
use super::status::Status;
use super::store::Store;
use super::trash::Trash;

enum State {
    Joiner(Box<Joiner>),
    Participant(Box<Participant>),
}

/// One member's part in replicating one log.
///
/// A driver runs this loop:
///
/// 1. Call a `handle_*` method for every input that is ready. Taking many at once is what lets
///    appends share a sync and a message.
/// 2. Call [`poll_action`](Self::poll_action) until it returns `None`, and start each action.
/// 3. Wait for an input, or until [`poll_timeout`](Self::poll_timeout), which calls for
///    [`handle_timeout`](Self::handle_timeout).
///
/// `now` is the time since any fixed instant. No guarantee but progress depends on it.
pub struct Protocol {
    state: State,
    /// Absent for a partition, which has joined from the start.
    store: Option<Store>,
    trash: Trash,
    run: u64,
    clock: Clock,
    heartbeat: Duration,
    now: Duration,
    tick_at: Duration,
    wake_at: Duration,
    least_cursor: Option<Option<Offset>>,
    /// Whether there have been inputs since the last advance.
    has_new_input: bool,
    has_stopped: bool,
}

impl Protocol {
    /// Starts a member on a freshly opened store. `seed` must be random, and new for each start.
    pub fn new(config: Config, store: &Store, seed: u64, now: Duration) -> Result<Self, Error> {
        config.check()?;
        let found = store.found();
        if found.id != config.id {
            let message = format!("the store is node {}'s, not node {}'s", found.id, config.id);
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let heartbeat = config.heartbeat();
        let joiner = Joiner::new(config, found.identity, seed, store.held(), found.former);
        let state = State::Joiner(joiner.into());
        let mut protocol = Self::with_state(state, store.trash().clone(), heartbeat, seed, now);
        protocol.store = Some(store.clone());
        if let Some(versioned) = found.versioned {
            protocol.join(Arc::new(versioned));
        }
        Ok(protocol)
    }

    /// Starts a member that is in `cx` already.
    pub(super) fn joined(cx: Context, trash: Trash, now: Duration) -> Self {
        let (heartbeat, seed) = (cx.config.heartbeat(), cx.as_owner().run);
        let state = State::Participant(Participant::new(cx, None).into());
        Self::with_state(state, trash, heartbeat, seed, now)
    }

    fn with_state(
        state: State,
        trash: Trash,
        heartbeat: Duration,
        seed: u64,
        now: Duration,
    ) -> Self {
        Self {
            state,
            store: None,
            trash,
            run: seed,
            clock: Clock::new(now, heartbeat * 2),
            heartbeat,
            now: Duration::ZERO,
            tick_at: Duration::ZERO,
            wake_at: Duration::ZERO,
            least_cursor: None,
            has_new_input: true,
            has_stopped: false,
        }
    }

    pub(super) fn participant(&self) -> Option<&Participant> {
        match &self.state {
            State::Joiner(_) => None,
            State::Participant(participant) => Some(participant),
        }
    }

    /// Changes the member's state, unless it has stopped, and has the next tick come at once.
    pub(super) fn disturb(&mut self, now: Duration, change: impl FnOnce(&mut Participant)) {
        if let Some(State::Participant(participant)) = self.enter(now) {
            change(participant);
            self.tick_at = self.now;
        }
    }

    /// Takes the driver's time after a sleep, of which the protocol knows nothing.
    pub(super) fn resume(&mut self, now: Duration) {
        self.clock.skip_to(now);
    }

    pub(super) fn shrink(&mut self) {
        if let State::Participant(participant) = &mut self.state {
            participant.shrink();
        }
    }

    fn join(&mut self, versioned: Arc<VersionedRecord>) {
        let (State::Joiner(joiner), Some(store)) = (&mut self.state, &self.store) else { return };
        let (found, Some(log)) = (store.found(), store.storage()) else { return };
        let mut cx = Context::new(joiner.config.clone(), found.identity, self.run, log, versioned);
        cx.now = self.now;
        joiner.actions.drain(..).for_each(|action| cx.emit(action));
        let mut participant = Participant::new(cx, found.former.map(|former| former.cluster));
        self.least_cursor.into_iter().for_each(|least| participant.cleaner.on_cursors(least));
        self.state = State::Participant(participant.into());
        self.tick_at = self.now;
    }

    fn failure(&self) -> Option<&Error> {
        match &self.state {
            State::Joiner(joiner) => joiner.failure.as_ref(),
            State::Participant(participant) => participant.cx.failure(),
        }
    }

    /// Takes the time, and gives the state unless the protocol has stopped.
    fn enter(&mut self, now: Duration) -> Option<&mut State> {
        self.now = self.clock.advance(now);
        self.has_new_input = true;
        if let State::Participant(participant) = &mut self.state {
            participant.cx.now = self.now;
        }
        self.failure().is_none().then_some(&mut self.state)
    }

    /// Takes a message from a peer.
    pub fn handle_message(&mut self, now: Duration, message: Message) {
        match self.enter(now) {
            Some(State::Joiner(joiner)) => joiner.on_message(message),
            Some(State::Participant(participant)) => participant.on_message(message),
            None => {}
        }
    }

    /// Takes a request, to which one [`Action::Reply`] will come. An append has no time limit.
    pub fn handle_request(&mut self, now: Duration, id: RequestId, request: Request) {
        if let Some(State::Participant(participant)) = self.enter(now) {
            return participant.on_request(id, request);
        }
        let result = request.without_leading().ok_or(Refusal::NotLeader { leader: None });
        self.emit(Action::Reply { id, result });
    }

    /// Takes the result of an [`Action::Run`].
    pub fn handle_done(&mut self, now: Duration, Done(outcome): Done) {
        match (self.enter(now), outcome) {
            (Some(State::Participant(participant)), outcome) => participant.on_done(outcome),
            (Some(State::Joiner(joiner)), Outcome::Written(Written::Save(versioned), result)) => {
                match result {
                    Ok(()) => self.join(versioned),
                    Err(error) => joiner.failure = Some(error),
                }
            }
            (_, Outcome::RetentionPlanned(request, _)) => {
                let result = Err(Refusal::NotLeader { leader: None });
                self.emit(Action::Reply { id: request.id, result });
            }
            _ => {}
        }
    }

    /// Takes what the coordinator holds, from a read, a watch or a swap. It may be out of date.
    ///
    /// A coordinator that lives in the nodes, and so starts only at [`Action::Joined`], holds
    /// `None` until then.
    pub fn handle_record(&mut self, now: Duration, stored: Option<VersionedRecord>) {
        match (self.enter(now), stored) {
            (Some(State::Joiner(joiner)), stored) => joiner.on_record(stored),
            (Some(State::Participant(participant)), Some(stored)) => participant.on_stored(stored),
            _ => {}
        }
    }

    /// Takes the hint that a connection to a peer was refused or has broken.
    ///
    /// It saves waiting for the failure timeout when a process has died. A wrong hint deposes
    /// nobody.
    pub fn handle_unreachable(&mut self, now: Duration, peer: NodeId) {
        if let Some(State::Participant(participant)) = self.enter(now) {
            participant.on_unreachable(peer);
        }
    }

    /// Takes the hint that part of a large message has just crossed the link to or from a peer.
    ///
    /// It counts as a sign of life, since heartbeats may be late on a link that is full. Once or
    /// twice in an eighth of the failure timeout is often enough.
    pub fn handle_activity(&mut self, now: Duration, peer: NodeId) {
        if let Some(State::Participant(participant)) = self.enter(now)
            && !participant.cx.config.planted(Bug::BeatBehindEntries)
        {
            participant.on_activity(peer);
        }
    }

    /// Takes the rule of compaction to use in place of the configured one.
    pub fn handle_compaction(&mut self, now: Duration, rule: Option<Compaction>) {
        match self.enter(now) {
            Some(State::Joiner(joiner)) => joiner.config.compaction = rule,
            Some(State::Participant(participant)) => participant.cx.config.compaction = rule,
            None => {}
        }
    }

    /// Takes the least of the cluster's cursors, or `None` if it has none. Retention and compaction
    /// wait for the first call.
    pub fn handle_cursors(&mut self, now: Duration, least: Option<Offset>) {
        self.least_cursor = Some(least);
        if let Some(State::Participant(participant)) = self.enter(now) {
            participant.cleaner.on_cursors(least);
        }
    }

    /// Takes the time, when nothing else has happened.
    pub fn handle_timeout(&mut self, now: Duration) {
        self.enter(now);
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        if std::mem::take(&mut self.has_new_input) {
            self.advance();
        }
        match &mut self.state {
            State::Joiner(joiner) => joiner.actions.pop_front(),
            State::Participant(participant) => participant.cx.next_action(),
        }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout), if no other input comes first.
    pub fn poll_timeout(&self) -> Duration {
        self.clock.driver_time(self.wake_at)
    }

    fn emit(&mut self, action: Action) {
        match &mut self.state {
            State::Joiner(joiner) => joiner.actions.push_back(action),
            State::Participant(participant) => participant.cx.emit(action),
        }
    }

    fn advance(&mut self) {
        let is_tick = self.now >= self.tick_at;
        if is_tick {
            self.tick_at = self.now + self.heartbeat;
        }
        let is_sound = self.failure().is_none();
        let mut needs_fine_timer = false;
        match &mut self.state {
            State::Joiner(joiner) if is_sound && is_tick => joiner.tick(),
            State::Participant(participant) if is_sound => {
                if is_tick {
                    participant.tick();
                }
                participant.advance();
                let discarded = self.trash.take();
                if !discarded.is_empty() {
                    participant.cx.start(Work::Discard(discarded));
                }
                needs_fine_timer = participant.needs_fine_timer();
            }
            _ => {}
        }
        self.wake_at = match needs_fine_timer {
            true => self.tick_at.min(self.now + self.heartbeat / 4),
            false => self.tick_at,
        };
        if let Some(error) = self.failure().filter(|_| !self.has_stopped).cloned() {
            self.stop(error);
        }
    }

    fn stop(&mut self, error: Error) {
        // A supervisor says so itself, and also halts a partition for reasons that are no fault.
        if self.store.is_some() {
            tracing::error!(%error, "the node cannot go on");
        }
        self.has_stopped = true;
        if let State::Participant(participant) = &mut self.state {
            participant.stop();
        }
        self.emit(Action::Failed(error));
    }

    /// The leader, if this node is it or hears from it.
    pub fn leader(&self) -> Option<NodeId> {
        match &self.state {
            State::Participant(participant) if !self.has_stopped => participant.leader(),
            _ => None,
        }
    }

    /// Whether this node leads, with its marker committed. It may have been deposed unawares.
    pub fn is_leader(&self) -> bool {
        matches!(&self.state, State::Participant(p) if self.leader() == Some(p.cx.id()))
    }

    /// The newest record that this node has seen, once it belongs to a cluster.
    pub fn record(&self) -> Option<&VersionedRecord> {
        match &self.state {
            State::Joiner(_) => None,
            State::Participant(participant) => Some(participant.cx.records.newest()),
        }
    }

    /// Where a member is reached: as in the record, unless it has been found at another address.
    pub fn address_of(&self, id: NodeId) -> Option<&str> {
        match &self.state {
            State::Joiner(_) => None,
            State::Participant(participant) => participant.cx.addresses.get(id).map(|at| &**at),
        }
    }

    /// How this node and its cluster are doing.
    pub fn status(&self) -> Status {
        match &self.state {
            State::Joiner(joiner) => joiner.status(),
            State::Participant(participant) => participant.status(),
        }
    }
}

impl std::fmt::Debug for Protocol {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Protocol").field(&self.status()).finish()
    }
}
