//! The real store on the simulated disk, with the model beside it.
//!
//! After an operation fails, the log must be as it was before or as it would be after. Whatever is
//! then read becomes the model, so it must survive every later crash.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use log_segment::sim::SimDisk;
use log_segment::*;

use crate::model::{Cursors, Item, State};

pub const DIR: &str = "/data/orders";
const PRODUCER: u64 = 7;

/// Offsets are given in hundredths of the way from the start of the log to its end.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// This many batches under one sync, with values of up to this size.
    Append(usize, usize),
    /// A numbered batch, which is sent again until it is acknowledged.
    AppendOnce,
    Truncate(u64),
    Trim(u64),
    Retain(u64),
    Restart(u64),
    Checkpoint(u64, usize),
    Compact,
    /// Reopens the log with this setting. From then on, values shrink.
    Compress(Compression),
    Pack,
    Commit(&'static str, u64),
    Delete(&'static str),
    Maintain,
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    Kill,
    PowerCut,
    Close,
}

pub struct World {
    pub disk: SimDisk,
    pub rng: Rng,
    pub log: Option<Log>,
    pub state: State,
    cursors: Cursors,
    /// What the log may also be, since an operation failed.
    alternatives: Vec<State>,
    may_be_compacted: bool,
    /// Retention may have moved the start up to here.
    may_start_at: u64,
    /// No truncation below this need succeed.
    compacted_to: u64,
    /// The numbered batch that has not been acknowledged.
    unanswered: Option<(u64, Item)>,
    values_shrink: bool,
}

pub fn options(disk: &SimDisk) -> Options {
    let compaction = Compaction::new().tombstone_grace(Duration::ZERO).memory_bytes(100);
    Options::new()
        .disk(Arc::new(disk.clone()))
        .background(false)
        .segment_bytes(2000)
        .compaction(compaction)
        .retention(Retention::new().max_bytes(5000))
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            disk: SimDisk::new(seed),
            rng: Rng::with_seed(seed),
            log: None,
            state: State::default(),
            cursors: Cursors::default(),
            alternatives: Vec::new(),
            may_be_compacted: false,
            may_start_at: 0,
            compacted_to: 0,
            unanswered: None,
            values_shrink: false,
        }
    }

    /// A copy on a disk of its own. The log must not be open.
    pub fn fork(&self) -> Self {
        assert!(self.log.is_none());
        Self {
            disk: self.disk.snapshot(),
            rng: self.rng.clone(),
            log: None,
            state: self.state.clone(),
            cursors: self.cursors.clone(),
            alternatives: self.alternatives.clone(),
            unanswered: self.unanswered.clone(),
            ..*self
        }
    }

    pub fn stop(&mut self, how: Stop) {
        match how {
            Stop::Kill => self.disk.kill(),
            Stop::PowerCut => self.disk.power_cut(),
            Stop::Close => {}
        }
        if how != Stop::Close {
            // The dead process must not get to tidy up as its handle is dropped.
            self.disk.crash_at_call(0);
        }
        self.log = None;
        self.disk.kill();
    }

    /// Opens the log for writing, unless it is open, and checks it.
    pub fn open(&mut self) -> Result<Log> {
        if self.log.is_none() {
            let log = options(&self.disk).open(DIR)?;
            self.check(&log)?;
            self.log = Some(log);
        }
        Ok(self.log.clone().unwrap())
    }

    /// Checks the log as a reader without the lock finds it. What it sees must then stay.
    pub fn peek(&mut self) {
        let log = match options(&self.disk).read_only(true).open(DIR) {
            Err(error) if error.kind() == ErrorKind::NotALog && self.state == State::default() => {
                return;
            }
            opened => opened.unwrap(),
        };
        let seen = State::of(&log).unwrap();
        assert!(self.allows(&seen), "a reader saw {seen:?}");
        let is_append =
            |state: &State| (state.first, &state.checkpoint) == (seen.first, &seen.checkpoint);
        if seen.next > self.state.next && is_append(&self.state) {
            self.alternatives.retain(|state| state.next >= seen.next);
            self.state = seen;
        }
    }

    fn allows(&self, seen: &State) -> bool {
        self.alternatives.iter().chain([&self.state]).any(|state| {
            let mut state = state.clone();
            state.trim(seen.first.min(self.may_start_at));
            state == *seen || self.may_be_compacted && state.compacts_to(seen)
        })
    }

    pub fn check(&mut self, log: &Log) -> Result<()> {
        let seen = State::of(log)?;
        let span = |it: &State| {
            (it.first, it.next, it.entries.len(), it.checkpoint.as_ref().map(|it| it.0))
        };
        let allowed: Vec<_> = self.alternatives.iter().chain([&self.state]).map(span).collect();
        let missing: Vec<_> =
            self.state.entries.keys().filter(|at| !seen.entries.contains_key(at)).collect();
        assert!(
            self.allows(&seen),
            "the log is {:?}, lacks {missing:?}, and is none of {allowed:?}",
            span(&seen)
        );
        self.cursors.check(log, false)?;
        assert_eq!(log.verify()?.damage, []);
        if seen.first < seen.next {
            let offset = self.rng.u64(seen.first..seen.next);
            let value = log.get(offset)?.map(|entry| entry.value().map(Vec::from));
            assert_eq!(value, seen.entries.get(&offset).map(|item| item.value.clone()));
        }
        (self.state, self.alternatives) = (seen, Vec::new());
        (self.may_be_compacted, self.may_start_at) = (false, 0);
        Ok(())
    }

    /// Cuts the power, and checks that the log is whole and takes an append.
    pub fn survives(&mut self) {
        self.disk.set_capacity(None);
        self.stop(Stop::PowerCut);
        self.open().unwrap();
        self.run(Op::Append(1, 10)).unwrap();
    }

    fn expect_retention(&mut self) {
        let holds = Cursors::NAMES
            .map(|name| self.cursors.values(name).iter().map(|at| at.unwrap_or(u64::MAX)).max());
        self.may_start_at = holds.into_iter().flatten().fold(self.checkpoint_or_end(), u64::min);
    }

    fn at(&self, hundredths: u64) -> u64 {
        self.state.first + (self.state.next - self.state.first) * hundredths / 100
    }

    fn item(&mut self, max_bytes: usize) -> Item {
        let key = self.rng.bool().then(|| self.rng.u8(..6));
        let mut value = vec![0; self.rng.usize(..=max_bytes)];
        self.rng.fill(&mut value);
        if self.values_shrink {
            (40..value.len()).for_each(|at| value[at] = value[at - 40]);
        }
        Item { key, value: (key.is_none() || self.rng.u8(..4) > 0).then_some(value) }
    }

    /// Runs `action`, after which the log is `after`; or, if it fails, perhaps.
    fn attempt<T>(&mut self, after: State, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = action();
        match &outcome {
            Ok(_) => self.state = after,
            Err(error) if error.kind() == ErrorKind::Full => {}
            Err(_) => self.alternatives.push(after),
        }
        outcome
    }

    /// After an error the caller stops the log, or the disk was merely full.
    pub fn run(&mut self, op: Op) -> Result<()> {
        let log = self.open()?;
        if self.may_be_compacted || self.may_start_at > 0 || !self.alternatives.is_empty() {
            log.sync()?;
            self.check(&log)?;
        }
        let mut after = self.state.clone();
        match op {
            Op::Append(batches, max_bytes) => self.append(&log, batches, max_bytes),
            Op::AppendOnce => self.append_once(&log),
            Op::Truncate(at) => self.truncate(&log, self.at(at)),
            Op::Trim(at) => {
                let offset = self.at(at).min(self.checkpoint_or_end());
                after.trim(offset);
                self.attempt(after, || log.trim_before(offset))
            }
            Op::Retain(bytes) => {
                self.expect_retention();
                log.retain(&Retention::new().max_bytes(bytes))?;
                self.check(&log)
            }
            Op::Restart(offset) => {
                let after = State { first: offset, next: offset, ..State::default() };
                self.discarding(offset, |world| world.attempt(after, || log.restart_at(offset)))
            }
            Op::Checkpoint(at, bytes) => {
                let offset = self.at(at).max(self.state.checkpoint.as_ref().map_or(0, |it| it.0));
                let state: Vec<u8> =
                    std::iter::repeat_with(|| self.rng.u8(..)).take(bytes).collect();
                after.checkpoint = Some((offset, state.clone()));
                self.attempt(after, || {
                    let mut writer = log.checkpoint(offset)?;
                    writer.write_all(&state)?;
                    writer.commit()
                })
            }
            Op::Compact | Op::Maintain => {
                (self.may_be_compacted, self.compacted_to) =
                    (true, self.compacted_to.max(after.next));
                if matches!(op, Op::Maintain) {
                    self.expect_retention();
                }
                if matches!(op, Op::Compact) { log.compact() } else { log.maintain() }?;
                self.check(&log)
            }
            Op::Compress(compression) => {
                (self.log, self.values_shrink) = (None, true);
                log.close()?;
                let log = options(&self.disk).compression(compression).open(DIR)?;
                self.check(&log)?;
                self.log = Some(log);
                Ok(())
            }
            Op::Pack => log.pack().and_then(|()| self.check(&log)),
            Op::Commit(name, at) => {
                let offset = self.at(at);
                self.cursors.may_be(name, Some(offset));
                log.cursor(name)?.commit(offset).map(|()| self.cursors.is(name, Some(offset)))
            }
            Op::Delete(name) => {
                self.cursors.may_be(name, None);
                log.cursor(name)?.delete().map(|()| self.cursors.is(name, None))
            }
            Op::Close => {
                self.log = None;
                log.close()
            }
        }
    }

    fn checkpoint_or_end(&self) -> u64 {
        self.state.checkpoint.as_ref().map_or(self.state.next, |(offset, _)| *offset)
    }

    fn append(&mut self, log: &Log, batches: usize, max_bytes: usize) -> Result<()> {
        let mut after = self.state.clone();
        for _ in 0..batches {
            let items: Vec<_> = (0..self.rng.usize(1..4)).map(|_| self.item(max_bytes)).collect();
            // A submit that is refused has stored nothing.
            let ticket = log.submit_batch(&batch_of(&items))?;
            assert_eq!(ticket.offset().0, after.next);
            after.append(&items);
            self.alternatives.push(after.clone());
        }
        log.sync()?;
        (self.state, self.alternatives) = (after, Vec::new());
        Ok(())
    }

    fn append_once(&mut self, log: &Log) -> Result<()> {
        let fresh = Item { key: None, value: Some(self.rng.u128(..).to_le_bytes().into()) };
        let next_sequence = log.last_sequence(PRODUCER)?.map_or(0, |last| last + 1);
        let (sequence, item) = self.unanswered.get_or_insert((next_sequence, fresh)).clone();
        let mut batch = batch_of(std::slice::from_ref(&item));
        batch.set_producer(Producer { id: PRODUCER, sequence });
        let stored = self.state.entries.iter().find(|(_, it)| **it == item).map(|(&at, _)| at);
        let mut after = self.state.clone();
        let is_trimmed = stored.is_none() && next_sequence > sequence;
        if stored.is_none() && !is_trimmed {
            after.append(&[item]);
        }
        let (first, expected) = (self.state.first, stored.unwrap_or(self.state.next));
        let offset = self.attempt(after, || log.append_batch(&batch))?.start.0;
        assert!(if is_trimmed { offset < first } else { offset == expected });
        self.unanswered = None;
        Ok(())
    }

    fn truncate(&mut self, log: &Log, offset: u64) -> Result<()> {
        let mut after = self.state.clone();
        after.entries.split_off(&offset);
        after.next = offset;
        // The model keeps one checkpoint and the log two, so a cut stays above the newest.
        if offset < self.compacted_to || after.checkpoint.as_ref().is_some_and(|it| it.0 > offset) {
            return Ok(());
        }
        self.discarding(offset, |world| world.attempt(after, || log.truncate_discarding(offset)))
    }

    /// Runs an action that removes the cursors past `offset`.
    fn discarding(
        &mut self,
        offset: u64,
        action: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.unanswered = None;
        let is_past = |at: &Option<u64>| *at > Some(offset);
        for name in Cursors::NAMES {
            if self.cursors.values(name).iter().any(is_past) {
                self.cursors.may_be(name, None);
            }
        }
        action(self)?;
        self.compacted_to = self.compacted_to.min(offset);
        Cursors::NAMES.iter().for_each(|name| self.cursors.values(name).retain(|at| !is_past(at)));
        Ok(())
    }
}

pub fn batch_of(items: &[Item]) -> Batch {
    let mut batch = Batch::new();
    for Item { key, value } in items {
        let key = key.map(|key| [key]);
        match (&key, value) {
            (Some(key), Some(value)) => batch.push(Record::new(value).key(key)),
            (Some(key), None) => batch.push(Record::tombstone(key)),
            (None, value) => batch.push(value.as_ref().unwrap()),
        }
    }
    batch
}
