//! The faults. Each lasts a while and is then undone.
//!
//! Any number of nodes may be killed, frozen or cut off at once. Data is destroyed on one node at
//! a time, and only while the other copies are whole, since no log survives more than that. Members
//! and addresses change under the same condition, as a careful operator would change them.

use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use fastrand::Rng;
use log_replica::blocking::Client;
use tidelog_testkit::{Cluster, Etcd, PATIENCE, Signal};

use crate::bucket::Bucket;
use crate::clients::connect;
use crate::damage::{Victim, is_whole};

/// The exit code of a node that has found damage which it cannot mend.
const EXIT_DAMAGED: i32 = 4;
/// The exit codes of a node whose write has failed, the second if the write may have been stored.
const EXIT_FAILED: i32 = 1;
const EXIT_UNKNOWN: i32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    Kill,
    KillAll,
    Terminate,
    Freeze,
    Isolate,
    Deafen,
    CutOneLink,
    SlowLink,
    TransferLeader,
    KillEtcd,
    KillBucket,
    HangBucket,
    SlowBucket,
    FlipByte,
    DeleteSegment,
    DamageActiveSegment,
    DamageSideFile,
    Wipe,
    ReplaceMember,
    MoveMember,
    MoveAll,
}

use Fault::*;

/// The faults that leave no trace. Those listed twice or more come that much more often.
const PASSING: &[Fault] = &[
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
    SlowLink,
    SlowLink,
    TransferLeader,
    KillEtcd,
    KillBucket,
    HangBucket,
    SlowBucket,
];

/// The faults that need a healthy cluster with whole copies.
const LASTING: &[Fault] = &[
    FlipByte,
    FlipByte,
    DeleteSegment,
    DamageActiveSegment,
    DamageActiveSegment,
    DamageSideFile,
    DamageSideFile,
    DamageSideFile,
    Wipe,
    ReplaceMember,
    MoveMember,
    MoveAll,
];

/// Short enough to notice soon that a node has ended, and long enough for a status on a busy machine.
const STATUS_PATIENCE: Duration = Duration::from_secs(10);
const NOT_WHOLE: &str = "its copy is not whole";

pub struct Attacker {
    pub cluster: Cluster,
    pub etcd: Option<Etcd>,
    pub bucket: Option<Bucket>,
    pub random: Rng,
    /// The faults to choose from.
    pub allowed: Vec<Fault>,
    /// The node whose files were last damaged, until they are found whole again.
    pub damaged: Option<u64>,
}

/// Repeats `attempt` until it succeeds, or else gives its last error.
fn insist<T, E: ToString>(mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, String> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < PATIENCE => sleep(Duration::from_millis(100)),
            outcome => return outcome.map_err(|error| error.to_string()),
        }
    }
}

impl Attacker {
    pub fn addresses(&self) -> Vec<String> {
        self.cluster.ids().into_iter().map(|id| self.cluster.address(id).to_owned()).collect()
    }

    fn client(&self) -> Client {
        connect(&self.addresses(), Duration::from_secs(3))
    }

    fn choose(&mut self, among: &[Fault]) -> Option<Fault> {
        let is_possible = |fault: &&Fault| {
            self.allowed.contains(fault)
                && match fault {
                    KillEtcd => self.etcd.is_some(),
                    KillBucket | HangBucket | SlowBucket => self.bucket.is_some(),
                    _ => true,
                }
        };
        let possible: Vec<_> = among.iter().filter(is_possible).collect();
        self.random.choice(possible).copied()
    }

    /// One to two faults at once.
    pub fn strike(&mut self) -> Vec<(Fault, u64)> {
        let leader = self.client().status().ok().and_then(|status| status.leader).map(|id| id.0);
        let mut faults = Vec::new();
        if self.random.bool() && self.all_copies_are_whole() {
            faults.extend(self.choose(LASTING));
        }
        if faults.is_empty() {
            faults.extend(self.choose(PASSING));
        }
        if self.random.u8(..3) == 0 {
            faults.extend(self.choose(PASSING));
        }
        let mut struck = Vec::new();
        for fault in faults {
            let ids = self.cluster.ids();
            let victim = leader.filter(|id| ids.contains(id) && self.random.bool());
            let victim = victim.unwrap_or(ids[self.random.usize(..ids.len())]);
            if self.inflict(fault, victim) {
                struck.push((fault, victim));
            }
            sleep(Duration::from_millis(self.random.u64(..1000)));
        }
        sleep(Duration::from_millis(self.random.u64(..2500)));
        struck
    }

    fn all_copies_are_whole(&mut self) -> bool {
        self.damaged.take_if(|id| is_whole(&self.cluster.dir(*id)));
        self.damaged.is_none() && self.client().wait_healthy().is_ok()
    }

    /// Returns whether there was anything to strike.
    fn inflict(&mut self, fault: Fault, victim: u64) -> bool {
        let client = self.client();
        let Self { cluster, random, .. } = self;
        let (address, dir) = (cluster.address(victim).to_owned(), cluster.dir(victim));
        let others: Vec<_> = cluster.ids().into_iter().filter(|id| *id != victim).collect();
        match fault {
            Kill => cluster.kill(victim),
            KillAll => cluster.ids().into_iter().for_each(|id| cluster.kill(id)),
            Terminate => {
                if let Some(process) = cluster.process(victim) {
                    process.signal(Signal::CONT);
                    process.signal(Signal::TERM);
                    process.wait();
                }
                cluster.kill(victim);
            }
            Freeze => cluster.process(victim).into_iter().for_each(|p| p.signal(Signal::STOP)),
            // Clients still reach it, which is what tempts a deposed leader to answer them.
            Isolate => others.into_iter().for_each(|other| {
                cluster.proxy(other).cut_from(&address);
                cluster.proxy(victim).cut_from(cluster.address(other));
            }),
            Deafen => cluster.proxy(victim).cut_all(),
            CutOneLink => cluster.proxy(others[random.usize(..others.len())]).cut_from(&address),
            // From 80 kbit to 10 Mbit, in front of one node or of all.
            SlowLink => {
                let rate = Some(10_000 << random.u8(..8));
                let slowed = if random.bool() { vec![victim] } else { cluster.ids() };
                slowed.into_iter().for_each(|id| cluster.proxy(id).set_rate(rate));
            }
            TransferLeader => drop(client.transfer_leader(victim)),
            KillEtcd => self.etcd.iter_mut().for_each(Etcd::kill),
            KillBucket => self.bucket.iter_mut().for_each(|it| it.server.kill()),
            HangBucket => self.bucket.iter().for_each(|it| it.proxy.cut_all()),
            SlowBucket => {
                let delay = Duration::from_millis(random.u64(..2000));
                self.bucket.iter().for_each(|it| it.proxy.delay_requests(delay));
            }
            FlipByte => {
                self.damaged = Some(victim);
                return Victim::sealed_segment(&dir, random).is_some_and(|file| file.flip(random));
            }
            DeleteSegment => {
                cluster.kill(victim);
                self.damaged = Some(victim);
                return Victim::sealed_segment(&dir, random).is_some_and(|file| file.delete());
            }
            DamageActiveSegment | DamageSideFile => {
                if random.bool() {
                    cluster.kill(victim);
                }
                self.damaged = Some(victim);
                let file = match fault {
                    DamageSideFile => Victim::side_file(&dir, random),
                    _ => Victim::active_segment(&dir),
                };
                return file.is_some_and(|file| file.harm(random));
            }
            Wipe => cluster.wipe(victim),
            // The request may fail here. Relenting repeats it, and then removes the victim.
            ReplaceMember => {
                let newcomer = cluster.ids().last().unwrap() + 1;
                cluster.place(newcomer);
                let _ = client.add_member(newcomer, cluster.address(newcomer));
                cluster.start(newcomer);
            }
            MoveMember => {
                cluster.place(victim);
                cluster.start(victim);
                let _ = client.move_member(victim, cluster.address(victim));
            }
            MoveAll => {
                cluster.place_all();
                cluster.start_all();
            }
        }
        true
    }

    /// Undoes or completes every fault, and returns what went wrong meanwhile.
    pub fn relent(&mut self, struck: &[(Fault, u64)]) -> Vec<String> {
        if struck.iter().any(|(fault, _)| *fault == KillEtcd) {
            self.etcd.iter_mut().for_each(Etcd::restart);
        }
        if let Some(Bucket { server, proxy }) = &mut self.bucket {
            if struck.iter().any(|(fault, _)| *fault == KillBucket) {
                server.restart();
            }
            proxy.heal();
            proxy.delay_requests(Duration::ZERO);
        }
        let mut wrong = Vec::new();
        for id in self.cluster.ids() {
            self.cluster.proxy(id).heal();
            self.cluster.proxy(id).set_rate(None);
            let Some(process) = self.cluster.process(id) else { continue };
            process.signal(Signal::CONT);
            let Some(status) = process.ended() else { continue };
            let lost_a_file = [DamageActiveSegment, DamageSideFile]
                .iter()
                .any(|fault| struck.contains(&(*fault, id)));
            if !(lost_a_file
                && matches!(status.code(), Some(EXIT_FAILED | EXIT_UNKNOWN | EXIT_DAMAGED)))
            {
                wrong.push(format!("node {id} ended by itself, with {status}"));
            }
            self.cluster.kill(id);
        }
        self.cluster.start_all();
        for &(fault, victim) in struck {
            let completed = match fault {
                DamageActiveSegment | DamageSideFile => self.mend(victim),
                ReplaceMember => self.replace(victim),
                MoveMember => {
                    insist(|| self.client().move_member(victim, self.cluster.address(victim)))
                }
                _ => Ok(()),
            };
            wrong.extend(completed.err().map(|cause| format!("{fault:?} did not end: {cause}")));
        }
        wrong
    }

    /// Restarts a damaged node, since some files are read only then. If it ends as damaged, its
    /// directory is emptied, as the manual says to.
    fn mend(&mut self, id: u64) -> Result<(), String> {
        self.cluster.start(id);
        let alone = connect(&[self.cluster.address(id).to_owned()], STATUS_PATIENCE);
        let is_past_repair = insist(|| match self.cluster.process(id).unwrap().ended() {
            Some(status) if status.code() == Some(EXIT_DAMAGED) => Ok(true),
            Some(status) => Err(format!("it ended with {status}")),
            None if !is_whole(&self.cluster.dir(id)) => Err(NOT_WHOLE.to_owned()),
            None => alone.wait_healthy().map(|_| false).map_err(|error| error.to_string()),
        })?;
        if is_past_repair {
            self.cluster.wipe(id);
            self.cluster.start(id);
            self.await_copy(id)?;
            insist(|| alone.wait_healthy())?;
            return insist(|| is_whole(&self.cluster.dir(id)).then_some(()).ok_or(NOT_WHOLE));
        }
        Ok(())
    }

    /// Waits until an empty node has what the default log holds now. That takes ever longer as the
    /// run goes on, so the limit is on a standstill.
    fn await_copy(&self, id: u64) -> Result<(), String> {
        let client = connect(&self.addresses(), STATUS_PATIENCE);
        let (end, mut copied) = (insist(|| client.high_watermark())?.0, 0);
        while copied < end {
            copied = insist(|| {
                let status = client.status().map_err(|error| error.to_string())?;
                let own = status.replicas.iter().find(|it| it.id.0 == id);
                let further = own.map(|it| it.next_offset.0).filter(|&it| it > copied);
                further.ok_or_else(|| format!("node {id} stands still at offset {copied} of {end}"))
            })?;
            sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    /// Lets the newest node take the place of `old`. A request whose answer was lost may have been
    /// carried out, so the status decides whether it is repeated.
    fn replace(&mut self, old: u64) -> Result<(), String> {
        let (client, new) = (self.client(), *self.cluster.ids().last().unwrap());
        let is_member =
            |id| client.wait_healthy().map(|all| all.replicas.iter().any(|it| it.id.0 == id));
        let address = self.cluster.address(new);
        insist(|| {
            client
                .add_member(new, address)
                .or_else(|error| is_member(new)?.then_some(()).ok_or(error))
        })?;
        self.await_copy(new)?;
        insist(|| client.wait_healthy())?;
        insist(|| {
            client.remove_member(old).or_else(|error| (!is_member(old)?).then_some(()).ok_or(error))
        })?;
        self.cluster.remove(old);
        Ok(())
    }
}
