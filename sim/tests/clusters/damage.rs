//! Damaged and missing files.

use log_replica::protocol::Request;

use crate::script::Item::Plain;
use crate::script::*;

/// Flips a bit in the segment that holds an entry, some percent of the way through it.
fn flip(world: &mut World, node: u64, offset: u64, percent: u64) {
    let (file, bytes) = world.segment_of(node, offset).unwrap();
    world.disk(node).flip_bit(file, bytes * percent / 100 * 8);
}

/// Stops a node once it has recorded how far it has synced, and halves a segment of its log.
fn shorten(world: &mut World, node: u64, offset: u64) {
    world.run_for(ms(1200));
    let (file, bytes) = world.segment_of(node, offset).unwrap();
    world.kill(node);
    world.disk(node).shorten(file, bytes / 2);
}

fn is_repairing(world: &World, node: u64) -> bool {
    !world.replica(node).damage().is_empty()
}

#[test]
fn three_replicas_damaged_at_different_offsets_all_heal_with_or_without_a_leader() {
    for has_leader in [true, false] {
        let (mut world, ..) = cluster(Majority);
        world.fill(60);
        world.settle();
        for node in 1..=3 {
            flip(&mut world, node, 5, node * 25);
        }
        if !has_leader {
            world.isolate_coordinator();
            (1..=3).for_each(|node| world.power_cut(node));
            (1..=3).for_each(|node| world.start(node));
        }
        world.run_until("all heal", |w| (1..=3).all(|node| w.status(node).counters.repairs > 0));
        assert_eq!(world.leader().is_some(), has_leader);
        world.heal();
        assert_eq!(world.agreed_log().len(), 60);
    }
}

#[test]
fn scrub_finds_damage_on_the_leader_that_no_reader_has_met() {
    let (mut world, leader, _) = cluster(Majority);
    world.fill(60);
    world.settle();
    flip(&mut world, leader, 20, 50);
    world.run_until("it heals", |world| world.status(leader).counters.repairs == 1);
    assert_eq!((world.read(leader).len(), world.leader()), (60, Some(leader)));
}

#[test]
fn missing_segment_is_fetched_again_at_start() {
    for offset in [0, 30, 59] {
        let (mut world, _, [node, _]) = cluster(Majority);
        world.fill(60);
        world.run_for(ms(1200));
        let (file, _) = world.segment_of(node, offset).unwrap();
        world.kill(node);
        world.disk(node).delete(file);
        assert_eq!(world.agreed_log().len(), 60);
        assert!(world.status(node).counters.repairs > 0);
    }
}

#[test]
fn shortened_replica_neither_leads_nor_lets_a_shorter_one_lead() {
    for rule in RULES {
        let (mut world, healthy, [shortened, behind]) = cluster(rule);
        world.kill(behind);
        world.fill(10);
        shorten(&mut world, shortened, 9);
        world.kill(healthy);
        world.start(shortened);
        world.start(behind);
        world.run_for(ms(10_000));
        assert!(is_repairing(&world, shortened));
        assert_eq!((world.leader(), world.end(shortened).offset.0), (None, 10));
        assert_eq!(world.agreed_log().len(), 10);
        assert_eq!(world.tally().get("truncations"), 0);
    }
}

#[test]
fn others_elect_a_leader_when_the_longest_log_is_damaged_in_a_tail_that_it_alone_holds() {
    for rule in RULES {
        let (mut world, longest, followers) = cluster(rule);
        world.fill(1);
        world.settle();
        followers.into_iter().for_each(|node| world.power_cut(node));
        world.submit(longest, &[Plain(1000)]);
        shorten(&mut world, longest, 1);
        (1..=3).for_each(|node| world.start(node));
        assert!(is_repairing(&world, longest));
        assert_eq!(world.end(longest).offset.0, 2);
        assert_ne!(world.await_leader(), longest);
        world.commit(&[Plain(2)]);
        assert_eq!(world.agreed_log(), [Plain(100), Plain(2)]);
    }
}

#[test]
fn replica_whose_damaged_entries_the_others_have_trimmed_moves_on_by_their_checkpoint() {
    let (mut world, _, [node, _]) =
        three(Setup { checkpoint_every: Some(50), ..Setup::new(3, Majority) });
    world.fill(45);
    shorten(&mut world, node, 5);
    world.fill(10);
    world.ask(Request::Trim { before: 30.into() }).unwrap();
    assert_eq!(world.agreed_log().len(), 25);
    assert_eq!(world.status(node).counters.installs, 1);
}

#[test]
fn lone_node_with_damage_waits_until_its_operator_accepts_the_loss() {
    let mut world = World::formed(Setup::new(1, Majority));
    world.fill(60);
    shorten(&mut world, 1, 20);
    world.start(1);
    world.run_for(ms(5000));
    assert_eq!(world.leader(), None);
    assert!(world.status(1).problem.unwrap().contains("damaged"));

    world.kill(1);
    let report = world.recover(1).unwrap();
    let lost: u64 = report.damaged.iter().map(|lost| lost.end - lost.start).sum();
    assert!(lost > 0 && report.to_string().contains("were damaged"), "{report}");
    world.start(1);
    assert_eq!(world.commit(&[Plain(1)]), 60..61);
    assert_eq!(world.read(1).len() as u64, 61 - lost);
}

#[test]
fn leader_whose_sync_fails_stops_and_leaves_the_outcome_open() {
    let (mut world, old, _) = cluster(Majority);
    world.fill(1);
    world.disk(old).fail_next_sync();
    let id = world.submit(old, &[Plain(1)]);
    assert_eq!(refusal(world.wait(id)), Some(ErrorKind::OutcomeUnknown));
    assert!(world.failure(old).is_some());
    world.commit(&[Plain(2)]);
    assert_eq!(world.agreed_log().last(), Some(&Plain(2)));
}
