//! Everything that can be done to a machine or to the network.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use log_replica::protocol::Recovery;
use log_segment::Error;
use log_segment::sim::SimDisk;

use crate::check;
use crate::ledger::Item;
use crate::network::{COORDINATOR, Capacity};
use crate::setup::DIR;
use crate::world::{Input, World};

impl World {
    /// Starts a node, unless it runs. If it cannot, [`World::failure`] says why.
    pub fn start(&mut self, node: u64) {
        if self.machines[node].process.is_some() {
            return;
        }
        self.trace(format_args!("{node} starts"));
        self.set_wall_clock(node);
        let serial = self.rng.u64(..);
        let config = self.setup.config_of(node, &self.machines);
        let machine = &mut self.machines[node];
        machine.failure = machine.boot(&self.setup, config, serial, self.now).err();
        if let Some(error) = machine.failure.clone() {
            self.trace(format_args!("{node} cannot start: {error}"));
            self.machines[node].disk.kill();
        }
        self.give(node, Input::Timer);
    }

    /// Starts the node of a machine under another id from now on.
    pub fn rename(&mut self, node: u64, id: u64) {
        self.machine(node).id = id;
    }

    /// Kills a node and gives its machine a new address. Others are told only when they start.
    pub fn readdress(&mut self, node: u64) {
        self.kill(node);
        self.machine(node).change_address();
    }

    fn end_process(&mut self, node: u64) -> bool {
        let Some(process) = self.machine(node).process.take() else { return false };
        process.protocol.status().counters.iter().for_each(|(name, n)| self.tally.add(name, n));
        true
    }

    /// Kills a node's process. Its connections break, which its peers notice.
    pub fn kill(&mut self, node: u64) {
        self.trace(format_args!("{node} is killed"));
        self.machines[node].disk.kill();
        if self.end_process(node) {
            for peer in (1..=self.machines.count()).filter(|&peer| peer != node) {
                for is_bulk in [false, true] {
                    self.carry(self.now, (node, peer), is_bulk, Input::Unreachable(node));
                }
            }
        }
    }

    /// Cuts a machine's power. Unsynced writes are lost or torn, and nobody is told.
    pub fn power_cut(&mut self, node: u64) {
        self.trace(format_args!("{node} loses power"));
        self.machines[node].disk.power_cut();
        self.end_process(node);
    }

    /// Freezes a node's process. What arrives waits for it.
    pub fn pause(&mut self, node: u64) {
        self.trace(format_args!("{node} is paused"));
        if let Some(process) = &mut self.machine(node).process {
            process.paused.get_or_insert_default();
        }
    }

    /// Lets a frozen process go on.
    pub fn resume(&mut self, node: u64) {
        let process = self.machine(node).process.as_mut();
        let waiting = process.and_then(|process| process.paused.take());
        waiting.into_iter().flatten().for_each(|input| self.give(node, input));
    }

    /// Moves a machine's clocks forward, or back.
    pub fn jump_clock(&mut self, node: u64, millis: i64) {
        let (skew, step) =
            (&mut self.machine(node).skew, Duration::from_millis(millis.unsigned_abs()));
        *skew = if millis < 0 { skew.saturating_sub(step) } else { *skew + step };
    }

    /// Makes a disk hang, or work again.
    pub fn hang_disk(&mut self, node: u64, hangs: bool) {
        self.trace(format_args!("{node} has a disk that hangs: {hangs}"));
        let machine = self.machine(node);
        machine.hangs = hangs;
        let stuck = machine.process.as_mut().map(|process| std::mem::take(&mut process.stuck));
        stuck.into_iter().flatten().for_each(|input| self.give(node, input));
    }

    /// Adds to the time of every job on a disk.
    pub fn slow_disk(&mut self, node: u64, by: Duration) {
        self.machine(node).slowness = by;
    }

    /// Makes each sync of a disk take this long, so that a job which makes many takes longer.
    pub fn slow_syncs(&mut self, node: u64, each: Duration) {
        self.trace(format_args!("{node} has syncs of {each:?}"));
        let machine = self.machine(node);
        (machine.sync_time, machine.slowness) = (each, each);
    }

    /// Leaves a disk no room beyond what its files take now, or lifts that limit.
    pub fn fill_disk(&mut self, node: u64, is_full: bool) {
        self.trace(format_args!("{node} has a full disk: {is_full}"));
        let machine = self.machine(node);
        machine.was_harmed |= is_full;
        let used = || machine.disk.files().iter().map(|(_, size)| size).sum();
        machine.disk.set_capacity(is_full.then(used));
    }

    /// A machine's disk, to tamper with. Errors from it are expected from now on.
    pub fn disk(&mut self, node: u64) -> SimDisk {
        let machine = self.machine(node);
        machine.was_harmed = true;
        machine.disk.clone()
    }

    /// Stops a node and puts another disk in its machine.
    pub fn replace_disk(&mut self, node: u64, disk: SimDisk) {
        self.power_cut(node);
        self.trace(format_args!("{node} gets another disk"));
        disk.reseed(self.rng.u64(..));
        let machine = self.machine(node);
        (machine.disk, machine.held) = (disk, None);
    }

    /// Stops a node and empties its disk.
    pub fn wipe(&mut self, node: u64) {
        self.replace_disk(node, SimDisk::new(0));
    }

    /// A copy of a node's directory as it is now, without its identity.
    pub fn backup(&mut self, node: u64) -> SimDisk {
        let copy = self.machines[node].disk.snapshot();
        copy.power_cut();
        copy.delete(Path::new(DIR).join("node"));
        copy
    }

    /// Gives a machine that has never run a plain local log with these batches.
    pub fn write_local_log(&mut self, node: u64, batches: &[Vec<Item>]) {
        let disk = Arc::new(self.machines[node].disk.clone());
        self.set_wall_clock(node);
        let log = self.setup.options(node).disk(disk).open(DIR).expect("a local log opens");
        for items in batches {
            let id = self.batch(items, None, None);
            let batch = self.ledger.encode(id);
            let offsets = log.append_batch(&batch).expect("a local append succeeds");
            self.largest_batch = self.largest_batch.max(batch.bytes());
            self.ledger.batches[id.0].open_attempts = 1;
            check::place(&mut self.ledger, id, offsets.start.0);
        }
    }

    /// Runs a forced recovery on a stopped node, and forgets the entries that it gives up.
    pub fn recover(&mut self, node: u64) -> Result<Recovery, Error> {
        let disk = Arc::new(self.machines[node].disk.clone());
        let recovery =
            log_replica::protocol::recover(disk, Path::new(DIR), self.setup.options(node))?;
        for id in self.ledger.placed.split_off(&recovery.next_offset.0).into_values() {
            self.ledger.batches[id.0].first = None;
        }
        let damaged = recovery.damaged.iter().flat_map(|lost| lost.start.0..lost.end.0);
        self.ledger.given_up.extend(damaged);
        self.committed = Default::default();
        Ok(recovery)
    }

    /// Cuts the link from one node to another, in that direction only.
    pub fn cut(&mut self, from: u64, to: u64) {
        self.trace(format_args!("{from} cannot reach {to}"));
        self.network.cut.insert((from, to));
    }

    /// Mends the links between two nodes.
    pub fn join(&mut self, a: u64, b: u64) {
        self.network.cut.retain(|&link| link != (a, b) && link != (b, a));
    }

    /// Cuts a node off from the others and from the coordinator.
    pub fn isolate(&mut self, node: u64) {
        for other in (0..=self.machines.count()).filter(|&other| other != node) {
            self.cut(node, other);
            self.cut(other, node);
        }
    }

    /// Cuts every node off from the coordinator.
    pub fn isolate_coordinator(&mut self) {
        self.isolate(COORDINATOR);
    }

    /// Empties the coordinator, as when one that lives in the nodes is wiped with them.
    pub fn forget_record(&mut self) {
        (self.coordinator, self.stored) = Default::default();
    }

    /// Delays everything on the link from one node to another. The coordinator is node 0.
    pub fn delay(&mut self, from: u64, to: u64, by: Duration) {
        self.network.slow.insert((from, to), by);
    }

    /// Gives the link from one node to another a rate, and a buffer that takes so long to drain.
    pub fn throttle(&mut self, from: u64, to: u64, bytes_per_second: u64, buffer: Duration) {
        self.trace(format_args!("{from} reaches {to} at {bytes_per_second} bytes a second"));
        let capacity = Capacity { bytes_per_second, buffer };
        self.network.limited.entry((from, to)).or_insert((capacity, self.now)).0 = capacity;
    }

    /// Mends every link.
    pub fn heal(&mut self) {
        self.trace(format_args!("the network heals"));
        self.network.heal();
    }
}
