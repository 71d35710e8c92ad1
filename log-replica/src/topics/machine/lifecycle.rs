//! Takes each replica from where it is to where the catalog wants it: made, opened, stopped or
//! deleted.
//!
//! Files go for two reasons only: the topic's tombstone, or a record that leaves this node out and
//! is newer than the one in the directory. A record that is merely missing deletes nothing.

use std::sync::Arc;

use log_segment::{Error, ErrorKind, Result};

use super::{Action, Machine};
use crate::protocol::{Bug, Identity, VersionedRecord};
use crate::topics::catalog::Change;
use crate::topics::rebuild::Copy;
use crate::topics::records::{LogKey, Topic};
use crate::topics::replica::Replica;
use crate::topics::shelf::{Opened, Order, Work};

/// The pause before the next attempt doubles up to this many times.
const MAX_DOUBLINGS: u32 = 5;

pub(in crate::topics) enum State {
    Closed,
    /// A job has the directory.
    Working,
    Running(Box<Replica>),
    /// The directory holds this, and the catalog gives it nothing to do.
    Idle(Box<Copy>),
}

/// What a node has, or is to have, of one partition.
pub(in crate::topics) struct Entry {
    pub state: State,
    /// Why it does not run, if that is a fault.
    pub failure: Option<Error>,
    dirs: Vec<String>,
    /// The identity that it has claimed in a new partition's record, until a directory has it.
    claim: Option<Identity>,
    /// Whether a visit came while a job had the directory.
    is_visit_owed: bool,
    setbacks: u32,
}

impl Entry {
    pub(super) fn new(dirs: Vec<String>) -> Self {
        Self {
            state: State::Closed,
            failure: None,
            dirs,
            claim: None,
            is_visit_owed: false,
            setbacks: 0,
        }
    }

    pub fn replica(&self) -> Option<&Replica> {
        if let State::Running(replica) = &self.state { Some(replica) } else { None }
    }

    pub(super) fn replica_mut(&mut self) -> Option<&mut Replica> {
        if let State::Running(replica) = &mut self.state { Some(replica) } else { None }
    }

    pub(super) fn on_success(&mut self) {
        self.setbacks = 0;
    }
}

impl Machine {
    /// The topic and the record of a partition, if the catalog has both.
    fn known(&self, key: LogKey) -> Option<(&Arc<Topic>, &VersionedRecord)> {
        let topic = self.catalog.topic(key.topic).filter(|topic| key.index < topic.founded)?;
        Some((topic, self.catalog.logs.get(&key)?))
    }

    pub(super) fn visit(&mut self, key: LogKey) {
        let id = self.id();
        let is_listed = self.known(key).is_some_and(|(_, it)| it.record.members.contains_key(&id));
        let entry = self.entries.entry(key).or_insert_with(|| Entry::new(Vec::new()));
        match &entry.state {
            State::Working => entry.is_visit_owed = true,
            State::Running(_) => self.visit_running(key),
            _ if self.is_retiring => self.visits.end(key),
            _ if entry.dirs.is_empty() && !is_listed => self.forget(key),
            _ if self.catalog.is_deleted(key.topic) => {
                entry.state = State::Working;
                let dirs = entry.dirs.clone();
                self.run(key, Work::Delete(dirs));
            }
            _ => self.open(key),
        }
    }

    fn forget(&mut self, key: LogKey) {
        self.entries.remove(&key);
        self.failed.remove(&key);
        self.visits.end(key);
        self.chores.look_again();
    }

    fn visit_running(&mut self, key: LogKey) {
        let (id, now, is_retiring) = (self.id(), self.now, self.is_retiring);
        let Some(replica) = self.replica(key) else { return };
        let is_reborn = |it: &VersionedRecord| it.record.cluster != replica.record().cluster;
        let newer =
            self.catalog.logs.get(&key).filter(|it| it.version > replica.versioned().version);
        // It keeps its files, since only wall clocks say which of the two topics came later.
        let is_displaced =
            |it: &Arc<Topic>| it.id != key.topic && it.label.created > replica.label.created;
        if self.catalog.is_deleted(key.topic)
            || self.catalog.named(&replica.label.name).is_some_and(is_displaced)
            || !newer.unwrap_or(replica.versioned()).record.members.contains_key(&id)
            || self.catalog.logs.get(&key).is_some_and(is_reborn)
        {
            return self
                .stop(key, Error::new(ErrorKind::Closed, "the partition has left this node"));
        }
        // If the coordinator has lost the topic, the replica goes on as it was.
        let topic = self.catalog.topic(key.topic).unwrap_or(&replica.topic).clone();
        let is_altered =
            topic.label.revision >= replica.label.revision && topic.label != replica.label;
        let max_lag = topic.label.settings.max_lag().unwrap_or(self.config.protocol.max_lag);
        let stored = self.catalog.logs.get(&key).cloned();
        if is_altered {
            self.run(key, Work::Relabel(replica.store.clone(), topic.label.clone().into()));
            self.open.insert(key);
        }
        self.with_replica(key, |replica, liveness| {
            replica.jobs += usize::from(is_altered);
            replica.on_progress();
            replica.input(now, liveness, |protocol| {
                protocol.configure(now, max_lag, topic.target(key.index));
                protocol.handle_record(now, stored);
            });
            if is_altered {
                replica.label = topic.label.clone();
            }
            replica.topic = topic;
            if is_retiring {
                replica.retire(now, liveness);
            }
        });
        if is_altered {
            self.mark_dirty(key);
        }
    }

    /// Starts the job that opens, makes or deletes the directory.
    fn open(&mut self, key: LogKey) {
        let id = self.id();
        let known = self.known(key).map(|(topic, stored)| (topic.clone(), stored.clone()));
        let record = known.as_ref().map(|(_, stored)| &stored.record);
        let is_founding = record.is_some_and(|it| it.is_unused() && it.is_voter(id));
        let listed = record.and_then(|record| record.members.get(&id)?.identity);
        let entry = &self.entries[&key];
        let claim = entry.claim.filter(|claim| listed == Some(*claim));
        if let Some((_, stored)) = known.as_ref().filter(|_| is_founding)
            && (entry.dirs.is_empty() || entry.claim.is_some())
            && !self.is_founded(key, stored, claim.is_some())
        {
            self.visits.end(key);
            return self.retry_later(key);
        }
        let identity = match claim {
            _ if self.config.protocol.planted(Bug::VoteAsEmpty) && listed.is_some() => listed,
            None if !is_founding => Some(Identity(self.disk.random())),
            claim => claim,
        };
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let kind = entry.failure.as_ref().map(Error::kind);
        let order = Order {
            is_target: known.as_ref().is_some_and(|(it, _)| it.target(key.index).contains(&id)),
            known: known.map(|(topic, stored)| (topic.label.clone(), stored)),
            dirs: entry.dirs.clone(),
            identity,
            is_spoiled: kind == Some(ErrorKind::Forked),
        };
        // An identity is given to one directory only, or a lost one could pass for itself.
        (entry.state, entry.claim) = (State::Working, None);
        self.run(key, Work::Open(order.into()));
    }

    /// Claims this node's seat in a new partition. Returns whether all that are up have theirs.
    ///
    /// They take turns, so that no swap is wasted. The first election then finds them all voters.
    fn is_founded(&mut self, key: LogKey, stored: &VersionedRecord, has_claimed: bool) -> bool {
        let (id, mut record) = (self.id(), stored.record.clone());
        let mut awaited = (record.members.iter())
            .filter(|(id, member)| {
                member.identity.is_none() && self.liveness.has_replica_up(**id, key)
            })
            .map(|(&id, _)| id);
        let (first, Some(entry)) = (awaited.next(), self.entries.get_mut(&key)) else {
            return false;
        };
        // A node that seems up may never get to it.
        let is_tired = entry.setbacks >= MAX_DOUBLINGS;
        if !has_claimed && (first.is_none_or(|first| first >= id) || is_tired) {
            let claim = *entry.claim.get_or_insert_with(|| Identity(self.disk.random()));
            record.members.entry(id).and_modify(|member| member.identity = Some(claim));
            self.swap(Change::of_log(key, stored.version, &record));
        }
        has_claimed && (first.is_none() || is_tired)
    }

    pub(super) fn on_opened(&mut self, key: LogKey, dirs: Vec<String>, opened: Result<Opened>) {
        let (id, topic) = (self.id(), self.catalog.topic(key.topic).cloned());
        let is_listed = self.known(key).is_some_and(|(_, it)| it.record.members.contains_key(&id));
        let Some(entry) = self.entries.get_mut(&key) else { return };
        (entry.dirs, entry.state, entry.failure) = (dirs, State::Closed, None);
        self.failed.remove(&key);
        if std::mem::take(&mut entry.is_visit_owed) {
            self.visits.ask(key);
        }
        match (opened, topic) {
            (Ok(Opened::Store(store, saved)), Some(topic)) => {
                let (config, seed) = (self.config.protocol.clone(), self.disk.random());
                let replica = Replica::new(config, key, topic, (store, *saved), seed, self.now);
                entry.state = State::Running(replica.into());
                self.open.insert(key);
                return self.visit_running(key);
            }
            (Ok(Opened::Store(store, _)), None) => {
                entry.state = State::Working;
                return self.run(key, Work::Close(store));
            }
            (Ok(Opened::Absent), _) if entry.dirs.is_empty() && !is_listed => self.forget(key),
            (Ok(Opened::Absent), _) if is_listed => {
                // What a crash has left is no replica, so the seat is claimed anew.
                entry.claim = Some(Identity(self.disk.random()));
                self.visits.ask(key);
            }
            (Ok(Opened::Absent), _) => {}
            (Ok(Opened::Idle(copy, fault)), _) => {
                entry.state = State::Idle(copy);
                fault.into_iter().for_each(|error| self.on_failed(key, error));
            }
            (Err(error), _) => {
                self.on_failed(key, error);
                self.retry_later(key);
            }
        }
        self.visits.end(key);
    }

    /// Takes the end of a job that had the directory, and left it in an unknown state.
    pub(super) fn on_crashed(&mut self, key: LogKey, error: Error) {
        let dirs = self.entries.get(&key).map(|entry| entry.dirs.clone());
        self.on_opened(key, dirs.unwrap_or_default(), Err(error));
    }

    pub(super) fn on_failed(&mut self, key: LogKey, error: Error) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if error.kind() != ErrorKind::Closed {
            if entry.setbacks == 0 {
                tracing::error!(
                    "the replica of {} has stopped: {error}",
                    self.catalog.name_of(key)
                );
            }
            entry.failure = Some(error);
            self.failed.insert(key);
        }
        self.actions.push_back(Action::Changed(key));
    }

    /// Closes the directory of a replica that has stopped, and whose jobs have ended.
    pub(super) fn close(&mut self, key: LogKey) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if let State::Running(replica) = std::mem::replace(&mut entry.state, State::Working) {
            self.run(key, Work::Close(replica.store));
        }
    }

    pub(super) fn on_closed(&mut self, key: LogKey) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.state = State::Closed;
        self.visits.end(key);
        match entry.failure.is_some() && entry.setbacks > 0 && !self.catalog.is_deleted(key.topic) {
            true => self.retry_later(key),
            false => {
                entry.setbacks += u32::from(entry.failure.is_some());
                self.visits.ask_soon(key);
            }
        }
    }

    /// Asks for another visit, after a pause that grows with each setback.
    pub(super) fn retry_later(&mut self, key: LogKey) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let pause = self.config.protocol.failure_timeout * (1 << entry.setbacks.min(MAX_DOUBLINGS));
        entry.setbacks += u32::from(self.visits.ask_at(key, self.now + pause));
    }
}
