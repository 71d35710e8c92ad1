//! The faults. Each lasts a while and is then undone.
//!
//! Any number of nodes may be killed, frozen or cut off at once. Data is destroyed on one node at
//! a time, and only while the other copies are whole, since no log survives more than that.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use log_replica::blocking::Client;
use log_segment::Options;
use tidelog_testkit::{Etcd, Group, Signal, flip_byte, segment_files};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    KillAll,
    Terminate,
    Freeze,
    Isolate,
    Deafen,
    CutOneLink,
    FlipByte,
    DeleteSegment,
    Wipe,
    TransferLeader,
    KillEtcd,
}

use Fault::*;

pub struct Attacker {
    pub group: Group,
    pub etcd: Option<Etcd>,
    pub client: Client,
    pub random: Rng,
    /// The node whose files were last damaged, until they are found whole again.
    pub damaged: Option<u64>,
}

/// Whether every entry in a directory reads back.
fn is_whole(dir: &Path) -> bool {
    let log = Options::new().read_only(true).open(dir);
    log.and_then(|log| log.verify()).is_ok_and(|verified| verified.damage.is_empty())
}

impl Attacker {
    /// One to two faults at once.
    pub fn strike(&mut self) -> Vec<(Fault, u64)> {
        let passing = [
            Kill,
            Kill,
            Kill,
            KillAll,
            Terminate,
            Freeze,
            Freeze,
            Isolate,
            Isolate,
            Deafen,
            CutOneLink,
            TransferLeader,
            KillEtcd,
        ];
        let passing = &passing[..passing.len() - usize::from(self.etcd.is_none())];
        let leader = self.client.status().ok().and_then(|status| status.leader).map(|id| id.0);
        let mut faults = Vec::new();
        if self.random.u8(..3) == 0 && self.all_copies_are_whole() {
            faults.push([FlipByte, FlipByte, DeleteSegment, Wipe][self.random.usize(..4)]);
        }
        while faults.is_empty() || (faults.len() == 1 && self.random.u8(..3) == 0) {
            faults.push(passing[self.random.usize(..passing.len())]);
        }
        let mut struck = Vec::new();
        for fault in faults {
            let victim = leader.filter(|_| self.random.bool()).unwrap_or(self.random.u64(1..=3));
            if self.inflict(fault, victim) {
                struck.push((fault, victim));
            }
            sleep(Duration::from_millis(self.random.u64(..1000)));
        }
        sleep(Duration::from_millis(self.random.u64(..2500)));
        struck
    }

    fn all_copies_are_whole(&mut self) -> bool {
        self.damaged.take_if(|id| is_whole(&self.group.dir(*id)));
        self.damaged.is_none() && self.client.wait_healthy().is_ok()
    }

    /// Returns whether there was anything to strike.
    fn inflict(&mut self, fault: Fault, victim: u64) -> bool {
        let group = &mut self.group;
        let address = group.address(victim).to_owned();
        let others: Vec<_> = group.ids().into_iter().filter(|id| *id != victim).collect();
        // The newest segments are left alone: damage to the last writes looks like a torn write.
        let mut sealed = segment_files(&group.dir(victim));
        sealed.truncate(sealed.len().saturating_sub(2));
        match (fault, self.random.choice(sealed)) {
            (Kill, _) => group.kill(victim),
            (KillAll, _) => group.ids().into_iter().for_each(|id| group.kill(id)),
            (Terminate, _) => {
                if let Some(process) = group.process(victim) {
                    process.signal(Signal::CONT);
                    process.signal(Signal::TERM);
                    process.wait();
                }
                group.kill(victim);
            }
            (Freeze, _) => group.process(victim).into_iter().for_each(|p| p.signal(Signal::STOP)),
            // Clients still reach it, which is what tempts a deposed leader to answer them.
            (Isolate, _) => others.into_iter().for_each(|other| {
                group.proxy(other).cut_from(&address);
                group.proxy(victim).cut_from(group.address(other));
            }),
            (Deafen, _) => group.proxy(victim).cut_all(),
            (CutOneLink, _) => group.proxy(others[self.random.usize(..2)]).cut_from(&address),
            (FlipByte, Some(file)) => {
                let length = file.metadata().map_or(1, |data| data.len().max(1));
                self.damaged = Some(victim);
                // A repair may have replaced the file just now.
                return flip_byte(&file, self.random.u64(..length)).is_ok();
            }
            (DeleteSegment, Some(file)) => {
                group.kill(victim);
                self.damaged = Some(victim);
                return std::fs::remove_file(file).is_ok();
            }
            (FlipByte | DeleteSegment, None) => return false,
            (Wipe, _) => group.wipe(victim),
            (TransferLeader, _) => drop(self.client.transfer_leader(victim)),
            (KillEtcd, _) => self.etcd.iter_mut().for_each(Etcd::kill),
        }
        true
    }

    /// Undoes every fault, and returns the nodes that were found to have ended by themselves.
    pub fn relent(&mut self, struck: &[(Fault, u64)]) -> Vec<u64> {
        if struck.iter().any(|(fault, _)| *fault == KillEtcd) {
            self.etcd.iter_mut().for_each(Etcd::restart);
        }
        let mut crashed = Vec::new();
        for id in self.group.ids() {
            self.group.proxy(id).heal();
            if let Some(process) = self.group.process(id) {
                process.signal(Signal::CONT);
                crashed.extend(process.ended().map(|_| id));
            }
        }
        crashed.iter().for_each(|id| self.group.kill(*id));
        self.group.start_all();
        crashed
    }
}
