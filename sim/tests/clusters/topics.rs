//! Scripted and random histories of many logs.

use std::time::Duration;

use log_replica::protocol::NodeId;
use log_replica::topics::LogKey;
use tidelog_sim::topics::{BUGS, World, run_seed, run_seed_with_bucket};
use tidelog_sim::{Run, Tally};

const SECOND: Duration = Duration::from_secs(1);

/// Nodes with one topic of three replicas, which has an entry in each partition and sleeps.
fn sleeping(seed: u64, nodes: u64, partitions: u32) -> World {
    let mut world = World::new(seed, nodes, |_| {});
    world.create("t", partitions, 3, false).unwrap();
    world.settle();
    write_to_all(&mut world);
    world.settle();
    world
}

/// Appends to every partition, and returns those that did not commit within a moment.
fn write_to_all(world: &mut World) -> Vec<LogKey> {
    let before: Vec<_> = world.logs().into_iter().map(|key| (key, world.committed(key))).collect();
    for (key, _) in &before {
        world.leader(*key).into_iter().for_each(|id| world.append(id, *key));
    }
    world.run_for(SECOND / 10);
    before
        .into_iter()
        .filter(|(key, count)| world.committed(*key) == *count)
        .map(|it| it.0)
        .collect()
}

#[test]
fn random_histories_with_a_failing_bucket_lose_nothing() {
    let mut tally = Tally::default();
    for seed in 0..100 {
        let reached = run_seed_with_bucket(Run { seed, ..Run::default() });
        tally.merge(&reached.unwrap_or_else(|violation| panic!("{violation}")));
    }
    for path in [
        "uploads",
        "uploads failed",
        "uploads refused",
        "late writes",
        "replicas that have evicted",
        "recoveries from the bucket",
    ] {
        assert!(tally.get(path) > 0, "no history has reached {path:?}");
    }
}

#[test]
fn random_histories_keep_every_guarantee_and_reach_the_rare_paths() {
    let mut tally = Tally::default();
    for seed in 0..150 {
        let reached = run_seed(Run { seed, ..Run::default() });
        tally.merge(&reached.unwrap_or_else(|violation| panic!("{violation}")));
    }
    for path in [
        "replicas dropped",
        "seats refilled",
        "nodes removed",
        "topics deleted",
        "forced recoveries",
        "crashes inside a job",
        "syncs by the journal",
        "syncs that the journal refused",
    ] {
        assert!(tally.get(path) > 0, "no seed reached {path}");
    }
    assert_eq!(run_seed(Run::default()).unwrap(), run_seed(Run::default()).unwrap());
}

#[test]
fn every_planted_bug_is_caught_breaking_its_guarantee() {
    let guarantees = [&["Durable", "Stable"][..], &["Redundant"], &["Isolated"]];
    for ((name, bug), guarantees) in BUGS.into_iter().zip(guarantees) {
        let play = |seed| run_seed(Run { seed, bug: Some(bug), trace: false }).err();
        let mut found = (0..1000).filter_map(play);
        let caught = found.find(|found| guarantees.iter().any(|it| found.message.starts_with(it)));
        println!("{name}: {}", caught.unwrap_or_else(|| panic!("{name} went unnoticed")));
    }
}

#[test]
fn a_follower_that_restarts_beside_a_sleeping_leader_recovers_whichever_answer_is_lost() {
    let await_messages = |world: &mut World, count| {
        for _ in 0..5000 {
            if world.tally.get("messages of logs") <= count {
                world.run_for(SECOND / 20_000);
            }
        }
    };
    for (seed, passed) in (0..10).flat_map(|seed| (0..12).map(move |passed| (seed, passed))) {
        let mut world = sleeping(seed, 3, 1);
        let leader = world.leader(world.logs()[0]).unwrap();
        let follower = leader % 3 + 1;
        world.kill(follower, true);
        world.tally = Tally::default();
        world.start(follower);
        await_messages(&mut world, passed);
        world.cut(leader, follower);
        await_messages(&mut world, passed + 1);
        world.settle();
        assert_eq!(write_to_all(&mut world), []);
    }
}

/// In this history both followers are wiped between their leader's election and its first write.
#[test]
fn replicas_that_are_not_admitted_yet_start_no_storm_of_messages() {
    run_seed(Run { seed: 97970, ..Run::default() }).unwrap();
}

/// Three nodes whose three partitions have just been written through the journal.
fn journaling(seed: u64) -> World {
    let mut world = sleeping(seed, 3, 3);
    (0..5).for_each(|_| assert_eq!(write_to_all(&mut world), []));
    assert!(world.tally.get("syncs by the journal") > 0);
    world
}

#[test]
fn an_append_costs_each_replica_one_job() {
    let mut world = journaling(1);
    world.tally = Tally::default();
    assert_eq!(write_to_all(&mut world), []);
    assert_eq!((world.tally.get("syncs"), world.tally.get("other jobs")), (9, 0));
}

#[test]
fn a_log_in_use_is_not_parked_however_many_others_are_open() {
    let mut world = World::new(1, 2, |world| world.config.park_after = 60 * SECOND);
    world.create("t", 1100, 2, false).unwrap();
    world.run_for(5 * SECOND);
    assert_eq!(write_to_all(&mut world), []);
    world.tally = Tally::default();
    world.run_for(SECOND);
    assert_eq!(world.tally.get("other jobs"), 0);
}

#[test]
fn the_power_of_all_nodes_fails_while_only_their_journals_have_the_last_entries() {
    for seed in 0..10 {
        let mut world = journaling(seed);
        (1..=3).for_each(|id| world.kill(id, true));
        world.settle();
        assert_eq!(world.tally.get("seats refilled"), 0);
    }
}

#[test]
fn a_node_that_has_lost_its_journal_copies_its_partitions_anew() {
    let mut world = journaling(1);
    world.lose_journal(2);
    world.settle();
    assert_eq!(world.tally.get("seats refilled"), 3);
    assert_eq!(write_to_all(&mut world), []);
}

#[test]
fn a_partition_whose_disk_hangs_holds_up_no_other_and_is_named() {
    let mut world = sleeping(1, 3, 6);
    let key = world.logs()[0];
    let leader = world.leader(key).unwrap();
    world.hang(leader, key);
    assert_eq!(write_to_all(&mut world), [key]);
    world.run_for(7 * SECOND);
    assert_eq!(write_to_all(&mut world), []);
    let problems = world.machine(leader).unwrap().report().problems;
    assert_eq!(problems, [format!("t/0 on node {leader}: its disk hangs")]);
    world.settle();
}

#[test]
fn a_crash_at_any_disk_call_of_a_change_leaves_it_finished_and_no_files_behind() {
    type Change = fn(&mut World);
    let changes: [(Change, u64); 4] = [
        (|world| _ = world.create("new", 1, 3, false).unwrap(), 1),
        (|world| world.alter("t", 1, 2), 1),
        (|world| world.delete("t"), 1),
        (|world| world.drain(1), 4),
    ];
    for (change, victim) in changes {
        let crashes =
            |calls: &u64| {
                let mut world = sleeping(*calls, 3, 1);
                if victim == 4 {
                    world.add_node(4);
                }
                world.crash_after(victim, *calls);
                change(&mut world);
                world.run_for(2 * SECOND);
                let has_crashed = world.machine(victim).is_none();
                world.settle();
                assert!(world.logs().into_iter().all(|key| key.index > 0
                    || world.logs().len() > 1
                    || world.committed(key) == 1));
                has_crashed
            };
        assert!((0..).take_while(crashes).count() > 10);
    }
}

#[test]
fn a_sleeping_log_finds_a_leader_unprompted_however_the_old_one_went() {
    type Fault = fn(&mut World, u64);
    let faults: [Fault; 4] = [
        |world, id| world.kill(id, true),
        |world, id| world.pause(id),
        // It restarts, too quickly to be missed and with no connection seen to break.
        |world, id| {
            world.kill(id, true);
            world.start(id);
        },
        // It steps down, and what it says then is lost.
        |world, id| {
            (1..=4).for_each(|other| world.cut(other, id));
            world.run_for(SECOND);
            world.isolate(id);
            world.run_for(SECOND / 2);
            world.reconnect();
        },
    ];
    for (number, fault) in faults.into_iter().enumerate() {
        let mut world = sleeping(1, 4, 4);
        let key = world.logs()[0];
        let old = world.leader(key).unwrap();
        let epoch = world.machine(old).unwrap().view(key).epoch;
        fault(&mut world, old);
        world.run_for(2 * SECOND);
        let leader = world.leader(key).unwrap();
        for id in (1..=4).filter(|id| *id != old) {
            let view = world.machine(id).unwrap().view(key);
            assert!(
                view.leader == Some(NodeId(leader)) && view.epoch > epoch,
                "fault {number}: {view:?}"
            );
        }
        world.settle();
    }
}

#[test]
fn asking_wakes_no_log_and_one_without_a_quorum_sleeps_too() {
    let mut world = sleeping(1, 3, 6);
    let topic = world.logs()[0].topic;
    for machine in (1..=3).map(|id| world.machine(id).unwrap()) {
        assert_eq!(
            (machine.report().leads, machine.describe(topic).len(), machine.marks(topic).count()),
            (2, 6, 6)
        );
    }
    world.assert_silent_for(60 * SECOND);
    (1..=2).for_each(|id| world.kill(id, true));
    world.run_for(3 * SECOND);
    assert_eq!(world.machine(3).unwrap().activity(), (0, 0));
    assert_eq!(world.machine(3).unwrap().report().without_leader, 6);
    world.settle();
}

#[test]
fn a_node_with_many_partitions_dies_and_returns_on_slow_machines_and_deposes_nobody_else() {
    let mut world = sleeping(1, 3, 90);
    world.disk_micros = 50_000..400_000;
    let epochs = |world: &World| {
        let healthy = world.logs().into_iter().filter(|key| world.leader(*key) == Some(1));
        healthy.map(|key| (key, world.machine(1).unwrap().view(key).epoch)).collect::<Vec<_>>()
    };
    let (before, elections) = (epochs(&world), world.tally.get("elections"));
    world.kill(3, true);
    let mut most_awake = 0;
    while world.logs().into_iter().any(|key| world.leader(key).is_none()) {
        world.run_for(SECOND / 10);
        most_awake = most_awake.max(world.machine(1).unwrap().activity().0);
    }
    assert_eq!(world.tally.get("elections") - elections, 30);
    assert!(most_awake <= 2 * world.config.max_visits, "{most_awake} were awake at once");
    world.settle();
    assert_eq!(epochs(&world), before);
    assert_eq!(world.tally.get("elections") - elections, 60);
}

#[test]
fn a_move_whose_source_or_target_dies_ends_with_all_its_copies() {
    for (seed, victim) in (0..20).zip([1, 4].into_iter().cycle()) {
        let mut world = sleeping(seed, 3, 3);
        (4..=5).for_each(|id| world.add_node(id));
        world.drain(1);
        world.run_for(Duration::from_millis(380 + 10 * seed));
        world.kill(victim, true);
        world.run_for(15 * SECOND);
        assert_eq!(write_to_all(&mut world), []);
        world.settle();
        assert_eq!(world.members(), [2, 3, 4, 5]);
        assert_eq!(world.members().into_iter().map(|id| world.dirs(id).len()).sum::<usize>(), 9);
    }
}
