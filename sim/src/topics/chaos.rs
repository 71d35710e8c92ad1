//! One random history of topics, which its seed fixes entirely.

use std::time::Duration;

use log_replica::protocol::Bug;

use super::bucket::SimBucket;
use super::world::World;
use crate::chaos::caught;
use crate::network::COORDINATOR;
use crate::{Run, Tally, Violation};

/// The mistakes that can be planted, by name.
pub const BUGS: [(&str, Bug); 3] = [
    ("vote-as-empty", Bug::VoteAsEmpty),
    ("drop-too-soon", Bug::DropTooSoon),
    ("reuse-topic-id", Bug::ReuseTopicId),
];

const NAMES: [&str; 2] = ["a", "b"];

/// The most members at once.
const MAX_NODES: usize = 5;

/// Plays one history, and returns the paths that it reached.
pub fn run_seed(run: Run) -> Result<Tally, Violation> {
    caught(run.seed, || play(run, false))
}

/// The same, with every topic in a bucket that fails.
pub fn run_seed_with_bucket(run: Run) -> Result<Tally, Violation> {
    caught(run.seed, || play(run, true))
}

fn play(run: Run, has_bucket: bool) -> Tally {
    let nodes = [3, 3, 4, 1][(run.seed % 4) as usize];
    let mut world = World::new(run.seed, nodes, |world| {
        (world.trace, world.config.protocol.bug) = (run.trace, run.bug);
        world.bucket = has_bucket.then(|| SimBucket::new(run.seed));
        world.config.protocol.disk_timeout = Duration::from_millis(1500);
        world.config.replace_after = Duration::from_secs([1, 3, 600][world.rng.usize(..3)]);
        world.config.max_visits = [1, 2, 128][world.rng.usize(..3)];
        world.config.park_after = Duration::from_millis([0, 100, 500][world.rng.usize(..3)]);
    });
    world.network.unruliness = [0, 0, 5, 50][world.rng.usize(..4)];
    let mut next_id = nodes;
    create(&mut world);
    for _ in 0..world.rng.u32(5..30) {
        append(&mut world);
        match world.rng.u32(..3) {
            0 => operate(&mut world, &mut next_id),
            _ => disturb(&mut world),
        }
        append(&mut world);
        use_bucket(&mut world);
        let longest = 1 << world.rng.u32(10..21);
        let pause = world.rng.u64(..longest);
        world.run_for(Duration::from_micros(pause));
        world.remove_drained();
        use_bucket(&mut world);
    }
    world.settle();
    world.assert_silent_for(Duration::from_millis(300));
    world.settle_bucket();
    std::mem::take(&mut world.tally)
}

fn pick<T: Copy>(world: &mut World, choices: &[T]) -> Option<T> {
    world.rng.choice(choices).copied()
}

fn replicas(world: &mut World) -> u32 {
    [1, 2, 3, 3, 3][world.rng.usize(..5)].min(world.members().len() as u32)
}

fn create(world: &mut World) {
    let (name, partitions) = (NAMES[world.rng.usize(..NAMES.len())], world.rng.u32(1..3));
    let (replicas, is_in_sync) = (replicas(world), world.rng.u32(..3) == 0);
    world.create(name, partitions, replicas, is_in_sync);
    let pause = world.rng.u64(..200);
    world.run_for(Duration::from_millis(pause));
}

/// Appends a few entries, through whoever takes itself for the leader.
fn append(world: &mut World) {
    // It takes a burst for logs to start sharing the journal.
    let most = if world.rng.u32(..8) == 0 { 30 } else { 3 };
    for _ in 0..world.rng.u32(..most) {
        let Some(key) = pick(world, &world.logs()) else { return };
        let leads =
            |id: &u64| world.machine(*id).is_some_and(|it| it.view(key).leader == Some(it.id()));
        let leaders: Vec<_> = world.members().into_iter().filter(leads).collect();
        pick(world, &leaders).into_iter().for_each(|id| world.append(id, key));
        let pause = world.rng.u64(..8000);
        world.run_for(Duration::from_micros(pause));
    }
}

/// Has some nodes publish or evict, and perhaps changes how the bucket behaves.
fn use_bucket(world: &mut World) {
    let Some(bucket) = world.bucket.clone() else { return };
    if world.rng.u32(..4) == 0 {
        bucket.set_failing([0, 0, 10, 30, 100][world.rng.usize(..5)]);
    }
    for _ in 0..world.rng.u32(..8) {
        let (members, logs) = (world.members(), world.logs());
        if let Some((id, key)) = pick(world, &members).zip(pick(world, &logs)) {
            world.tend(id, key);
        }
    }
    if world.rng.bool() {
        world.tend_bucket();
    }
}

fn operate(world: &mut World, next_id: &mut u64) {
    let name = NAMES[world.rng.usize(..NAMES.len())];
    match world.rng.u32(..8) {
        0 => create(world),
        1 => world.delete(name),
        2 => {
            world.delete(name);
            create(world);
        }
        3 => {
            let (more, replicas) =
                (u32::from(world.logs().len() < 4 && world.rng.bool()), replicas(world));
            world.alter(name, more, replicas);
        }
        4 | 5 if world.members().len() < MAX_NODES => {
            *next_id += 1;
            world.add_node(*next_id);
        }
        _ if world
            .coordinator
            .catalog
            .nodes
            .value
            .entries
            .values()
            .filter(|it| !it.is_leaving)
            .count()
            > 1 =>
        {
            pick(world, &world.members()).into_iter().for_each(|id| world.drain(id));
        }
        _ => {}
    }
}

fn disturb(world: &mut World) {
    let members = world.members();
    let (Some(id), Some(other)) = (pick(world, &members), pick(world, &members)) else { return };
    if !world.nodes.contains_key(&id) {
        return;
    }
    let (key, coin) = (pick(world, &world.logs()), world.rng.bool());
    match world.rng.u32(..20) {
        0 | 1 => world.kill(id, coin),
        2 => {
            world.kill(id, coin);
            world.start(id);
        }
        3 | 4 => {
            let calls = world.rng.u64(..60);
            world.crash_after(id, calls);
        }
        5 => world.nodes[&id].disk.fail_next_sync(),
        6 => world.pause(id),
        7 => key.into_iter().for_each(|key| world.hang(id, key)),
        8 => world.cut(id, other),
        9 => world.isolate(id),
        10 if coin => world.cut(id, COORDINATOR),
        10 => world.cut(COORDINATOR, id),
        11 | 12 => {
            world.lose(id, key.filter(|_| coin || id != other));
            world.start(id);
        }
        13 | 14 => world.reconnect(),
        15 | 16 => world.heal(),
        _ => {
            world.resume(id);
            world.start(id);
        }
    }
}
