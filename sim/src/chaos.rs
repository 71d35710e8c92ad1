//! One random history: a random cluster, random faults under load, then calm and a final audit.
//!
//! The faults stay within what a cluster is promised to survive. Any number of machines may crash,
//! pause, fill up or be cut off, but only one of them, the *fragile* one, ever loses data that it
//! had synced. Each seed leaves out some kinds of fault, so that the others get further.
//!
//! In some histories nothing fails, and disks and links are only slow. There the leader must stay.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use log_core::{Epoch, Offset};
use log_replica::protocol::{Ack, Bug, CommitRule, NodeId, Reply, Request, Standing};
use log_segment::sim::SimDisk;
use log_segment::{Compaction, Retention};

use crate::check::isolated;
use crate::ledger::Item;
use crate::setup::Setup;
use crate::tally::Tally;
use crate::world::World;

/// The bugs that can be planted, by name.
pub const BUGS: [(&str, Bug); 7] = [
    ("truncate-to-mark", Bug::TruncateToMark),
    ("count-unsynced", Bug::CountUnsynced),
    ("mark-before-marker", Bug::MarkBeforeMarker),
    ("shrink-before-stored", Bug::ShrinkBeforeStored),
    ("trust-wiped", Bug::TrustWiped),
    ("forget-producers", Bug::ForgetProducers),
    ("beat-behind-entries", Bug::BeatBehindEntries),
];

/// Which history to play, and how.
#[derive(Clone, Copy, Debug, Default)]
pub struct Run {
    /// Fixes the cluster, the load and the faults.
    pub seed: u64,
    /// A bug to plant in every node.
    pub bug: Option<Bug>,
    /// Whether to print every event.
    pub trace: bool,
}

/// A guarantee that did not hold.
#[derive(Clone, Debug)]
pub struct Violation {
    /// The seed that replays it.
    pub seed: u64,
    /// The guarantee, a colon, and what happened.
    pub message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}: {}", self.seed, self.message)
    }
}

/// Plays one history, and returns the paths that it reached.
pub fn run_seed(run: Run) -> Result<Tally, Violation> {
    caught(run.seed, || play(run))
}

/// Turns the panic of a history into its violation.
pub(crate) fn caught(seed: u64, play: impl FnOnce() -> Tally) -> Result<Tally, Violation> {
    catch_unwind(AssertUnwindSafe(play)).map_err(|panic| {
        let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
        let message = text.or_else(|| panic.downcast_ref::<String>().cloned());
        Violation { seed, message: message.unwrap_or_default() }
    })
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn random_setup(run: Run, rng: &mut Rng) -> Setup {
    let rule = if rng.bool() { CommitRule::Majority } else { CommitRule::InSync };
    let mut setup = Setup::new([1, 2, 3, 3, 3, 3, 3, 3, 3, 3, 4, 5][rng.usize(..12)], rule);
    (setup.seed, setup.trace) = (rng.u64(..), run.trace);
    setup.segment_bytes = [600, 2000, 8000][rng.usize(..3)];
    setup.checkpoint_every = (rng.u8(..3) == 0).then(|| rng.u64(8..40));
    setup.disk_micros = 100..[1000, 10_000, 60_000][rng.usize(..3)];
    let config = &mut setup.config;
    config.bug = run.bug;
    config.min_in_sync = (rule == CommitRule::InSync && rng.u8(..4) == 0)
        .then(|| rng.usize(1..=setup.nodes as usize));
    config.max_lag = ms(rng.u64(500..2500));
    config.disk_timeout = ms(rng.u64(800..2000));
    config.fetch_bytes = [100, 700, 4000][rng.usize(..3)];
    config.max_pending_bytes = [1000, 1 << 20][rng.usize(..2)];
    config.catch_up_bytes_per_second = [4000, 1 << 20][rng.usize(..2)];
    config.scrub_bytes_per_second = [0, 200_000][rng.usize(..2)];
    config.retention = match rng.u8(..6) {
        0 => Some(Retention::new().max_bytes(3000)),
        1 => Some(Retention::new().drop_applied(true).max_age(ms(4000))),
        _ => None,
    };
    config.compaction = (rng.u8(..4) == 0).then(|| Compaction::new().tombstone_grace(ms(300)));
    setup.compresses = rng.u8(..3) == 0;
    setup
}

macro_rules! faults {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug)]
        enum Fault {
            $($(#[$doc])* $name,)*
        }

        const FAULTS: &[Fault] = &[$(Fault::$name),*];
    };
}

faults! {
    Kill,
    PowerCut,
    PowerCutAll,
    CrashInDiskCall,
    FailDiskCall,
    Pause,
    JumpClock,
    Isolate,
    CutOneWay,
    LoseCoordinator,
    HangDisk,
    FillDisk,
    Damage,
    Wipe,
    Restore,
    AddMember,
    RemoveMember,
    Transfer,
    Trim,
    Retain,
    SlowDisk,
    SlowLinks,
    /// Restarts one member, or all, at new addresses.
    Readdress,
    DamageCheckpoint,
    /// Cuts off each new leader just as it starts, so that epochs pile up uncommitted.
    HuntLeaders,
}

/// The faults that give no cause for an election.
const SLOWNESS: &[Fault] = &[Fault::SlowDisk, Fault::SlowLinks, Fault::Trim, Fault::Retain];

struct Chaos {
    world: World,
    rng: Rng,
    /// The machines that have been started at some time.
    in_use: u64,
    fragile: Option<u64>,
    /// The one member that may be removed, which keeps the cluster large enough.
    removable: u64,
    backup: Option<SimDisk>,
    has_damaged_checkpoint: bool,
    /// The epoch that must last, in a history of slowness alone.
    lasting_epoch: Option<Epoch>,
}

fn play(run: Run) -> Tally {
    let mut rng = Rng::with_seed(run.seed);
    let (mut setup, is_only_slow) = (random_setup(run, &mut rng), rng.u8(..10) == 0);
    if is_only_slow {
        setup.config.disk_timeout = Duration::from_secs(60);
    }
    let nodes = setup.nodes;
    let can_lose_a_disk = nodes >= 3 && setup.config.min_in_sync.is_none_or(|least| least >= 2);
    let mut world = World::new(setup);
    world.trace(format_args!("{:?}", world.setup));
    world.network.unruliness = if is_only_slow { 0 } else { [0, 0, 10, 60][rng.usize(..4)] };
    world.network.micros = 50..[500, 5000, 30_000][rng.usize(..3)];
    if rng.u8(..8) == 0 {
        let batches: Vec<_> = (0..rng.usize(..8)).map(|_| world.random_items()).collect();
        world.write_local_log(rng.u64(1..=nodes), &batches);
    }
    (1..=nodes).for_each(|node| world.start(node));
    let lasting_epoch = is_only_slow.then(|| {
        world.settle();
        world.record().epoch
    });
    world.start_producers(2, ms(rng.u64(200..900)));

    let faults = match is_only_slow {
        true => SLOWNESS.to_vec(),
        false => FAULTS.iter().copied().filter(|_| rng.u8(..5) < 2).collect(),
    };
    let fragile = can_lose_a_disk.then(|| rng.u64(1..=nodes));
    let removable = rng.u64(1..=nodes);
    let (end, backup, has_damaged_checkpoint) = (world.now + ms(4500), None, false);
    let in_use = nodes;
    let mut chaos = Chaos {
        world,
        rng,
        in_use,
        fragile,
        removable,
        backup,
        has_damaged_checkpoint,
        lasting_epoch,
    };
    while chaos.world.now < end {
        let longest = [30, 250, 700][chaos.rng.usize(..3)];
        chaos.world.run_for(ms(chaos.rng.u64(..longest)));
        chaos.ask();
        for node in 1..=chaos.in_use {
            if chaos.rng.u8(..3) == 0 {
                chaos.mend(node);
            }
        }
        if chaos.rng.u8(..4) == 0 {
            chaos.world.heal();
        }
        if let Some(&fault) = chaos.rng.choice(&faults).filter(|_| chaos.rng.u8(..3) > 0) {
            chaos.inflict(fault);
        }
    }
    chaos.calm()
}

impl Chaos {
    fn any_node(&mut self) -> u64 {
        self.rng.u64(1..=self.in_use)
    }

    /// Mostly the owner of the newest epoch.
    fn likely_leader(&mut self, chance: u8) -> u64 {
        let owner = self.world.stored.as_ref().and_then(|stored| stored.record.owner());
        let any = self.any_node();
        owner.filter(|_| self.rng.u8(..100) < chance).map_or(any, |id| id.0)
    }

    /// Makes one request that is not retried: a linearizable read, or an append of some kind.
    fn ask(&mut self) {
        let node = self.likely_leader(60);
        if !self.world.is_running(node) {
            return;
        }
        if self.rng.bool() {
            self.world.request(node, Request::ConfirmMark);
            return;
        }
        let items = self.world.random_items();
        let condition = self.rng.bool().then(|| self.world.ledger.end());
        let batch = self.world.batch(&items, None, condition);
        let ack = if self.rng.u8(..4) == 0 { Ack::Leader } else { Ack::Committed };
        self.world.append(node, batch, ack, false);
    }

    fn mend(&mut self, node: u64) {
        self.world.fill_disk(node, false);
        self.world.hang_disk(node, false);
        self.world.slow_syncs(node, Duration::ZERO);
        self.world.resume(node);
        self.world.start(node);
    }

    fn inflict(&mut self, fault: Fault) {
        let (node, leader) = (self.likely_leader(40), self.likely_leader(95));
        let other = self.any_node();
        let (world, rng) = (&mut self.world, &mut self.rng);
        world.trace(format_args!("fault {fault:?}"));
        match fault {
            Fault::Kill => world.kill(node),
            Fault::PowerCut => world.power_cut(node),
            Fault::PowerCutAll => {
                (1..=self.in_use).for_each(|node| world.power_cut(node));
                (1..=self.in_use).for_each(|node| world.start(node));
            }
            Fault::CrashInDiskCall => world.disk(node).crash_at_call(rng.u64(..40)),
            Fault::FailDiskCall if rng.bool() => world.disk(node).fail_next_sync(),
            Fault::FailDiskCall => world.disk(node).fail_call(rng.u64(..40)),
            Fault::Pause => world.pause(node),
            Fault::JumpClock => world.jump_clock(node, rng.i64(-60_000..60_000)),
            Fault::Isolate => world.isolate(node),
            Fault::CutOneWay if rng.bool() => world.cut(node, rng.u64(0..=self.in_use)),
            Fault::CutOneWay => world.cut(rng.u64(0..=self.in_use), node),
            Fault::LoseCoordinator => world.isolate_coordinator(),
            Fault::HangDisk => world.hang_disk(node, true),
            Fault::FillDisk => world.fill_disk(node, true),
            Fault::Damage | Fault::Wipe | Fault::Restore => self.lose_data(fault),
            Fault::AddMember => {
                self.in_use = (self.in_use + 1).min(world.machines.count());
                let new = if rng.u8(..4) == 0 { self.removable } else { self.in_use };
                world.start(self.in_use);
                let address = world.machines[new].address.clone();
                world.request(leader, Request::AddMember { id: NodeId(new), address });
            }
            Fault::RemoveMember => {
                let members = world.stored.iter().flat_map(|stored| &stored.record.members);
                let voters = members.filter(|(_, m)| m.standing != Standing::Learner).count();
                if voters > 3 || self.fragile.is_none() {
                    world.request(leader, Request::RemoveMember { id: NodeId(self.removable) });
                }
            }
            Fault::Transfer => {
                world.request(leader, Request::TransferLeader { to: NodeId(other) });
            }
            Fault::Trim => {
                let before = Offset(world.ledger.end().saturating_sub(rng.u64(..10)));
                world.request(leader, Request::Trim { before });
            }
            Fault::Retain => {
                world.request(leader, Request::Retain(Retention::new().max_bytes(rng.u64(..4000))));
            }
            Fault::SlowDisk => world.slow_syncs(node, ms(rng.u64(..400))),
            Fault::SlowLinks => {
                let (rate, buffer) = (100 << rng.u32(..6), ms([0, 100, 2000][rng.usize(..3)]));
                for to in (1..=self.in_use).filter(|&to| to != leader && rng.u8(..4) > 0) {
                    world.throttle(leader, to, rate, buffer);
                }
            }
            Fault::Readdress if world.has_formed() => {
                // A wiped node is let in only at the address that the record has for it.
                let (all, fragile) = (rng.bool(), self.fragile);
                let moved =
                    (1..=self.in_use).filter(|&it| (all || it == node) && Some(it) != fragile);
                moved.clone().for_each(|node| world.readdress(node));
                moved.for_each(|node| world.start(node));
            }
            Fault::Readdress => {}
            Fault::DamageCheckpoint => self.damage_checkpoint(),
            Fault::HuntLeaders => self.hunt_leaders(),
        }
    }

    fn hunt_leaders(&mut self) {
        for _ in 0..self.rng.u8(2..4) {
            let hunted = self.likely_leader(100);
            self.world.heal();
            self.world.isolate(hunted);
            let world = &mut self.world;
            for _ in 0..2 {
                let items = world.random_items();
                let batch = world.batch(&items, None, None);
                world.append(hunted, batch, Ack::Committed, false);
            }
            let limit = world.now + ms(1500);
            let has_successor = |world: &World| {
                let Some(record) = world.stored.as_ref().map(|s| &s.record) else { return false };
                let owner = record.owner().filter(|id| id.0 != hunted && world.is_running(id.0));
                owner.is_some_and(|id| world.end(id.0).epoch == record.epoch)
            };
            while !has_successor(world) && world.step(limit) {}
            let longest = [1, 1, 3000, 30_000][self.rng.usize(..4)];
            world.run_for(Duration::from_micros(self.rng.u64(..longest)));
        }
    }

    fn lose_data(&mut self, fault: Fault) {
        let world = &mut self.world;
        // Until the cluster has committed, a log that it was formed from has no second copy.
        let Some(node) = self.fragile.filter(|_| world.has_formed()) else { return };
        if world.committed.epoch <= world.record().adopted.epoch {
            return;
        }
        match (fault, self.backup.take()) {
            (Fault::Wipe, _) => world.wipe(node),
            (Fault::Restore, None) => self.backup = Some(world.backup(node)),
            (Fault::Restore, Some(backup)) => world.replace_disk(node, backup),
            (_, backup) => {
                self.backup = backup;
                self.damage(node);
            }
        }
    }

    fn damage(&mut self, node: u64) {
        let (world, rng) = (&mut self.world, &mut self.rng);
        let process = world.machines[node].process.as_ref();
        let Some(replica) = process.and_then(|process| process.store.replica()).cloned() else {
            return;
        };
        // Damage to the last second of writes can look like a torn write, as the docs say. So
        // the store is first made to record how far it has synced.
        let (first, end) = (replica.log().first_offset().0, replica.position());
        if first == end.offset.0
            || replica.synced_position() != end
            || replica.log().maintain().is_err()
        {
            return;
        }
        let Some((file, bytes)) = world.segment_of(node, rng.u64(first..end.offset.0)) else {
            return;
        };
        world.trace(format_args!("{node} has {file:?} damaged"));
        world.has_lost_data = true;
        let (disk, harm) = (world.disk(node), rng.u8(..4));
        if harm < 2 {
            return disk.flip_bit(file, rng.u64(..bytes * 8));
        }
        world.kill(node);
        match harm {
            2 => disk.shorten(file, rng.u64(..bytes)),
            _ => disk.delete(file),
        }
    }

    fn damage_checkpoint(&mut self) {
        let Some(node) = self.fragile else { return };
        let mut files = self.world.machines[node].disk.files();
        files.retain(|(file, bytes)| {
            *bytes > 0 && file.extension().is_some_and(|it| it == "checkpoint")
        });
        if let Some((file, bytes)) = self.rng.choice(files) {
            self.world.trace(format_args!("{node} has {file:?} damaged"));
            self.world.tally.add("damaged checkpoints", 1);
            self.world.disk(node).flip_bit(file, self.rng.u64(..bytes * 8));
            self.has_damaged_checkpoint = true;
        }
    }

    /// Ends all faults, and checks that the cluster recovers and takes appends again.
    fn calm(mut self) -> Tally {
        self.world.trace(format_args!("calm"));
        self.world.heal();
        self.world.network.unruliness = 0;
        self.world.clients.are_writing = false;
        if self.has_damaged_checkpoint {
            // Another member's checkpoint serves only if the damaged node's log still reaches it.
            self.world.setup.checkpoint_every = Some(1);
        }
        for node in 1..=self.in_use {
            // A fault that is still due on a disk goes with the process.
            if self.world.machines[node].was_harmed {
                self.world.kill(node);
            }
            self.mend(node);
            let failure = self.world.failure(node);
            assert!(failure.is_none(), "Progress: node {node} does not start: {failure:?}");
        }
        let mut world = self.world;
        let batch =
            world.batch(&[Item::Plain(1)], Some(log_core::Producer { id: 9, sequence: 0 }), None);
        world.move_members_that_have_not_joined();
        // Late messages from the faulty time may still cause an election.
        for _ in 0..10 {
            let leader = world.settle();
            let id = world.append(leader, batch, Ack::Committed, false);
            world.run_until("an append is answered", |world| world.answer(id).is_some());
            if let Some(Ok(Reply::Appended { .. })) = world.answer(id) {
                world.settle();
                if let Some(epoch) = self.lasting_epoch {
                    isolated::healthy_leader_stays(epoch, world.record().epoch);
                    world.tally.add("histories of slowness alone", 1);
                }
                return world.tally();
            }
            world.run_for(ms(500));
        }
        panic!("Progress: the settled cluster takes no append");
    }
}
