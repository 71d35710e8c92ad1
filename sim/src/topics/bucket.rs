//! A bucket that fails, and the work that each node does on it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use log_bucket::{Archive, Bucket, Objects, Version};
use log_core::{Epoch, LogId, Offset};
use log_replica::protocol::NodeId;
use log_replica::topics::bucket::{Deed, Departed};
use log_replica::topics::{Change, LogKey, Stored};
use log_segment::bucket::{Duty, Prefix, Published};
use log_segment::{Bytes, Error, ErrorKind, Log, Result};

use super::world::{World, value_of};

#[derive(Debug)]
enum Write {
    Put(String, Bytes, Option<Version>),
    Delete(String),
}

#[derive(Debug)]
struct State {
    objects: BTreeMap<String, (Bytes, Version)>,
    versions: u64,
    rng: Rng,
    /// How many of a hundred calls fail.
    failing: u32,
    /// Writes that have timed out, and may yet take effect.
    late: Vec<Write>,
}

impl State {
    fn apply(&mut self, write: Write) -> Option<Version> {
        match write {
            Write::Put(key, bytes, expected) => {
                (self.objects.get(&key).map(|it| &it.1) == expected.as_ref()).then_some(())?;
                self.versions += 1;
                self.objects.insert(key, (bytes, self.versions.to_string()));
                Some(self.versions.to_string())
            }
            Write::Delete(key) => self.objects.remove(&key).and(None),
        }
    }
}

/// Clones share the objects.
#[derive(Clone, Debug)]
pub(super) struct SimBucket {
    state: Arc<Mutex<State>>,
    /// The simulator's own checks meet no fault.
    is_reliable: bool,
}

fn outage<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Unavailable, "the bucket has failed"))
}

impl SimBucket {
    pub fn new(seed: u64) -> Self {
        let (objects, late, rng) = (BTreeMap::new(), Vec::new(), Rng::with_seed(seed));
        let state = State { objects, versions: 0, rng, failing: 0, late };
        Self { state: Arc::new(state.into()), is_reliable: false }
    }

    /// With a cache of its own.
    pub fn connect(&self) -> Bucket {
        Bucket::over(Arc::new(self.clone()), "sim://bucket")
    }

    fn reliable(&self) -> Bucket {
        Self { is_reliable: true, ..self.clone() }.connect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn set_failing(&self, percent: u32) {
        self.state().failing = percent;
    }

    fn fails(&self) -> bool {
        let mut state = self.state();
        !self.is_reliable && state.rng.u32(..100) < state.failing
    }

    fn read<T>(&self, read: impl FnOnce(&State) -> T) -> Result<T> {
        if self.fails() { outage() } else { Ok(read(&self.state())) }
    }

    fn write(&self, write: Write) -> Result<Option<Version>> {
        let (fails, mut state) = (self.fails(), self.state());
        match fails.then(|| state.rng.u32(..3)) {
            None => return Ok(state.apply(write)),
            Some(0) => drop(state.apply(write)),
            Some(1) => state.late.push(write),
            Some(_) => {}
        }
        outage()
    }

    /// Lets one write that has timed out take effect.
    fn land(&self) -> bool {
        let mut state = self.state();
        let count = state.late.len();
        let Some(at) = (count > 0).then(|| state.rng.usize(..count)) else { return false };
        let write = state.late.remove(at);
        state.apply(write);
        true
    }
}

impl Objects for SimBucket {
    fn get(&self, key: &str) -> Result<Option<(Bytes, Version)>> {
        self.read(|state| state.objects.get(key).cloned())
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let part = |(bytes, _): (Bytes, _)| {
            let within = |at: u64| bytes.len().min(at as usize);
            bytes.slice(within(range.start)..within(range.end))
        };
        Ok(self.get(key)?.map(part))
    }

    fn put_if(&self, key: &str, bytes: Bytes, old: Option<&Version>) -> Result<Option<Version>> {
        self.write(Write::Put(key.into(), bytes, old.cloned()))
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        let name = |key: &String| Some(key.strip_prefix(folder)?.strip_prefix('/')?.to_owned());
        self.read(|state| state.objects.keys().filter_map(name).collect())
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.write(Write::Delete(key.into())).map(drop)
    }

    fn is_worth_reading_ahead(&self) -> bool {
        false
    }
}

impl World {
    /// Works on a node's replica of a partition, if clients could use it now.
    fn on_replica<T>(
        &mut self,
        id: u64,
        key: LogKey,
        work: impl FnOnce(&Log) -> Result<T>,
    ) -> Option<Result<T>> {
        let (now, node) = (self.now, self.nodes.get_mut(&id).filter(|it| !it.hung.contains(&key))?);
        let process = node.process.as_mut().filter(|it| it.paused.is_none())?;
        process.machine.view(key).served?;
        let outcome = process.machine.store(now, key)?.pin().and_then(|it| work(it.log()));
        if node.disk.has_crashed() {
            self.tally.count("crashes while uploading or evicting");
            let loses_power = self.rng.bool();
            self.kill(id, loses_power);
        }
        Some(outcome)
    }

    /// Has a node publish a partition if it takes itself for the leader, and else evict.
    pub(super) fn tend(&mut self, id: u64, key: LogKey) {
        let Some(view) = self.machine(id).map(|it| it.view(key)) else { return };
        match view.leader {
            Some(NodeId(leader)) if leader == id => {
                let owner = Deed::owner(0, key.topic, view.epoch);
                let duty = Duty::new(owner, true);
                let outcome = self.on_replica(id, key, |log| log.publish_some(&duty));
                self.say(|| format!("node {id} publishes {key:?}: {outcome:?}"));
                self.tally.count(match outcome.map(|it| it.map_err(|error| error.kind())) {
                    Some(Ok(_)) => "uploads",
                    Some(Err(ErrorKind::Conflict)) => "uploads refused",
                    _ => "uploads failed",
                });
            }
            Some(NodeId(leader)) => {
                let known = self.on_replica(leader, key, |log| Ok(log.published()));
                if let Some(Ok(Some(published))) = known {
                    self.on_replica(id, key, |log| log.evict(&published.summary));
                }
            }
            None => {}
        }
        self.check_published(key);
    }

    /// Lets a late write land, and takes the deletion of topics a step further.
    pub(super) fn tend_bucket(&mut self) {
        let Some(bucket) = self.bucket.clone() else { return };
        if bucket.land() {
            self.tally.count("late writes");
        }
        for Departed { name, id, partitions } in self.coordinator.catalog.departed() {
            let delete = |index| {
                bucket.connect().partition(&name, index)?.1.delete(Deed::owner(0, id, Epoch(0)))
            };
            if (0..partitions).try_for_each(delete).is_ok() {
                let Stored { version, mut value } = self.coordinator.catalog.names[&name].clone();
                value
                    .tombstones
                    .iter_mut()
                    .filter(|it| it.id == id)
                    .for_each(|it| it.in_bucket = 0);
                self.store(Change::of_name(&name, version, &value));
            }
        }
        self.logs().into_iter().for_each(|key| _ = self.check_published(key));
    }

    /// Takes a partition's place over for a recovery.
    pub(super) fn fence(&mut self, key: LogKey, name: &str) -> Option<Arc<Published>> {
        let epoch = self.coordinator.catalog.logs.get(&key).map(|it| it.record.epoch.next());
        let (_, tier) = self.bucket.as_ref()?.connect().partition(name, key.index).ok()?;
        let owner = Deed::owner(0, key.topic, epoch.unwrap_or_default());
        tier.take_over(owner, LogId(self.rng.u128(..))).ok()?
    }

    /// Reads all that the bucket has of a partition, and returns where that ends.
    fn check_published(&mut self, key: LogKey) -> u64 {
        let (Some(bucket), catalog) = (&self.bucket, &self.coordinator.catalog) else { return 0 };
        let (Some(topic), Some(stored)) = (catalog.topic(key.topic), catalog.logs.get(&key)) else {
            return 0;
        };
        let place = bucket.reliable().below(&topic.label.name).unwrap();
        let archive = Archive::open(&place.below(&key.index.to_string()).unwrap()).ok();
        let is_ours = |it: &Archive| {
            log_segment::Source::describe(it).is_ok_and(|it| it.id() == stored.record.log)
        };
        let mut next = Offset(0);
        if let Some(archive) = archive.filter(is_ours) {
            while next < archive.offsets().end {
                for entry in archive.entries(next).unwrap_or_else(|it| panic!("Published: {it}")) {
                    let entry = entry.unwrap_or_else(|error| panic!("Published: {error}"));
                    assert!(entry.offset() == next, "Published: {key:?} has a hole at {next}");
                    self.ledger.on_committed(key, next.0, value_of(&entry));
                    next += 1;
                }
            }
        }
        let known = std::mem::replace(self.ledger.published.entry(key).or_default(), next.0);
        assert!(next.0 >= known, "Published: {key:?} ends at {next}, and had {known} entries");
        next.0
    }

    /// Once the faults have ended, all must reach the bucket, and every replica must serve it.
    pub(super) fn settle_bucket(&mut self) {
        let Some(bucket) = self.bucket.clone() else { return };
        while bucket.land() {}
        for key in self.logs() {
            let Some(leader) = self.leader(key) else { continue };
            (0..3).for_each(|_| self.tend(leader, key));
            let committed = self.ledger.end(key);
            for id in self.members() {
                self.tend(id, key);
                let read = |log: &Log| {
                    let entries: Vec<_> = log.read(0..)?.collect::<Result<_>>()?;
                    Ok((entries, log.local_offset()))
                };
                let outcome = self.on_replica(id, key, read);
                // A fault that was set for its disk has only now come.
                if self.machine(id).zip(self.machine(leader)).is_none() {
                    return;
                }
                let Some(outcome) = outcome else { continue };
                let (entries, local) =
                    outcome.unwrap_or_else(|it| panic!("Whole: node {id}: {it}"));
                assert!(
                    entries.len() as u64 >= committed,
                    "Whole: node {id} lacks some of {key:?}"
                );
                for entry in entries {
                    self.ledger.on_committed(key, entry.offset().0, value_of(&entry));
                }
                if local > Offset(0) {
                    self.tally.count("replicas that have evicted");
                }
            }
            let published = self.check_published(key);
            assert!(published >= committed, "Whole: the bucket has {published} of {committed}");
        }
    }
}
