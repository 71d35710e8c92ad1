//! How a cluster begins, whom it refuses, and how it begins again after a loss.

use log_replica::protocol::{NodeId, Role};

use crate::script::Item::Plain;
use crate::script::*;

#[test]
fn one_cluster_forms_wherever_its_founder_crashes() {
    for calls in 0.. {
        let mut world = World::new(Setup { seed: calls, ..Setup::new(3, Majority) });
        world.disk(1).crash_at_call(calls);
        (1..=3).for_each(|node| world.start(node));
        world.run_until("it crashes or a leader is elected", |world| {
            !world.is_running(1) || world.leader().is_some()
        });
        let has_crashed = !world.is_running(1);
        world.power_cut(1);
        world.run_for(ms(calls % 3 * 200));
        assert_eq!(world.agreed_log(), []);
        assert_eq!(world.commit(&[Plain(1)]), 0..1);
        if !has_crashed {
            assert!(calls > 10);
            return;
        }
    }
}

#[test]
fn no_cluster_forms_until_every_listed_peer_has_answered() {
    let mut world = World::new(Setup::new(3, Majority));
    world.start(1);
    world.start(2);
    world.run_for(ms(10_000));
    assert!(!world.has_formed());
    assert!(world.status(1).problem.unwrap().contains("waiting for node 3"));
    assert_eq!(world.agreed_log(), []);
}

#[test]
fn two_wiped_nodes_do_not_start_afresh_over_a_survivor() {
    let (mut world, ..) = cluster(Majority);
    world.fill(3);
    world.settle();
    world.forget_record();
    for node in [1, 2] {
        world.wipe(node);
        world.start(node);
    }
    world.run_for(ms(10_000));
    assert!(!world.has_formed());
    assert_eq!(world.replica(1).log().id(), world.replica(3).log().id());
    assert_eq!(world.read(3).len(), 3);
}

#[test]
fn local_log_on_any_peer_becomes_the_clusters_log() {
    for (node, rule) in [(1, Majority), (3, Majority), (2, InSync)] {
        let mut world = World::new(Setup::new(3, rule));
        world.write_local_log(node, &[vec![Plain(1), Plain(2)], vec![Plain(3)]]);
        assert_eq!(world.agreed_log(), [Plain(1), Plain(2), Plain(3)]);
        assert_eq!(world.commit(&[Plain(4)]), 3..4);
    }
}

#[test]
fn no_cluster_forms_from_two_different_logs() {
    let mut world = World::new(Setup::new(3, Majority));
    world.write_local_log(2, &[]);
    world.write_local_log(3, &[]);
    (1..=3).for_each(|node| world.start(node));
    assert!(refusal_of(&mut world, 1).contains("a cluster starts from one log"));
    assert!(!world.has_formed());
}

fn refusal_of(world: &mut World, node: u64) -> String {
    world.start(node);
    world.run_until("it is refused", |world| world.failure(node).is_some());
    let error = world.failure(node).unwrap();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    error.to_string()
}

#[test]
fn node_on_another_clusters_directory_is_refused_and_changes_nothing() {
    for knows_coordinator in [true, false] {
        let (mut foreign, ..) = three(Setup { seed: 99, ..Setup::new(3, Majority) });
        let (mut world, leader, [node, _]) = cluster(Majority);
        let end = foreign.end(node);
        foreign.kill(node);
        world.fill(3);
        world.replace_disk(node, foreign.disk(node));
        if !knows_coordinator {
            world.isolate_coordinator();
        }
        let message = refusal_of(&mut world, node);
        for cluster in [&world, &foreign] {
            assert!(message.contains(&cluster.record().cluster.to_string()), "{message}");
        }
        assert_eq!(world.leader(), Some(leader));
        foreign.start(node);
        assert_eq!(foreign.end(node), end);
        assert_eq!(foreign.agreed_log(), []);
    }
}

#[test]
fn node_on_an_unrelated_local_log_is_refused_and_leaves_it_local() {
    let (mut world, _, [node, _]) = cluster(Majority);
    world.wipe(node);
    world.write_local_log(node, &[]);
    assert!(refusal_of(&mut world, node).contains(&world.record().log.to_string()));
    // This would panic had the log become a replica.
    world.write_local_log(node, &[]);
}

#[test]
fn node_started_under_another_id_than_its_directorys_is_refused() {
    let (mut world, _, [node, other]) = cluster(Majority);
    world.fill(3);
    world.kill(node);
    world.rename(node, other);
    assert!(refusal_of(&mut world, node).contains(&format!("of node {node}, not of node {other}")));
    world.rename(node, node);
    assert_eq!(world.agreed_log().len(), 3);
}

#[test]
fn new_node_that_claims_a_members_id_is_refused() {
    let (mut world, _, [member, _]) = cluster(Majority);
    let before = world.record().clone();
    world.rename(4, member);
    assert!(refusal_of(&mut world, 4).contains(&format!("the node at node:{member}")));
    assert_eq!(*world.record(), before);
}

#[test]
fn forced_recovery_starts_a_new_cluster_from_a_survivor_and_says_what_is_lost() {
    for rule in RULES {
        let (mut world, _, [survivor, _]) = cluster(rule);
        world.fill(5);
        world.settle();
        assert_eq!(world.recover(survivor).unwrap_err().kind(), ErrorKind::Locked);
        world.kill(survivor);
        world.fill(2);
        others(survivor).into_iter().for_each(|node| world.wipe(node));
        let old = world.record().clone();
        let report = world.recover(survivor).unwrap();
        assert!(report.to_string().contains("below offset 5"), "{report}");
        assert_eq!(report.dropped.len(), 2);

        world.start(survivor);
        assert_eq!(world.commit(&[Plain(1)]), 5..6);
        assert_ne!(world.record().cluster, old.cluster);
        assert!(world.record().epoch > old.epoch);
        assert_eq!(world.agreed_log().len(), 6);
    }
}

#[test]
fn status_names_who_is_behind_and_why() {
    let (mut world, leader, [dead, deaf]) = three(Setup::new(5, Majority));
    world.fill(2);
    world.settle();
    world.kill(dead);
    world.cut(leader, deaf);
    world.fill(1);
    world.run_for(ms(2000));
    let status = world.status(leader);
    assert_eq!(
        (status.role, status.leader, status.ready),
        (Role::Leader, Some(NodeId(leader)), true)
    );
    for replica in &status.replicas {
        let is_well = ![dead, deaf].contains(&replica.id.0);
        assert_eq!((replica.reachable, replica.in_sync), (is_well, is_well));
        assert_eq!(replica.next_offset.0, if is_well { 3 } else { 2 });
    }
    assert_eq!(world.why_behind(dead), "it is not fetching");
    assert_eq!(world.why_behind(deaf), "it fetches but does not hear the leader");
    assert!(!world.status(deaf).ready);
}
