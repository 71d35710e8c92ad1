//! Forming a cluster and changing it.

use log_replica::blocking::Node;
use log_replica::{Config, ErrorKind, Offset};
use log_segment::{Log, Options};
use tidelog_testkit::{free_address, wait_until};

use crate::harness::{Cluster, connect, fill, values};

#[test]
fn a_cluster_grows_from_one_to_three_and_goes_on_without_its_founder() {
    let mut cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let mut expected = fill(&client, 0..100, 1);
    for id in [2, 3] {
        cluster.peers.insert(id, free_address());
        client.add_member(id, &cluster.peers[&id]).unwrap();
        cluster.start(id);
        cluster.settle();
    }
    client.remove_member(1).unwrap();
    cluster.kill(1);
    expected.extend(fill(&client, 100..200, 1));
    client.remove_member(2).unwrap();
    cluster.kill(2);
    // A restart needs an election, and so a coordinator that has shrunk with the cluster.
    cluster.kill(3);
    cluster.start(3);
    assert_eq!(values(&client), expected);
    assert_eq!(client.status().unwrap().replicas.len(), 1);
}

#[test]
fn every_node_can_be_wiped_in_turn() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let mut expected = Vec::new();
    for id in 1..=3 {
        expected.extend(fill(&client, id * 100..id * 100 + 100, 1));
        client.cursor("kept").unwrap().commit_if((id > 1).then_some(Offset(id - 1)), id).unwrap();
        cluster.wipe(id);
        cluster.start(id);
        cluster.settle();
    }
    cluster.kill(cluster.leader());
    assert_eq!(values(&client), expected);
    assert_eq!(client.cursor("kept").unwrap().offset().unwrap(), Some(Offset(3)));
}

#[test]
fn a_member_can_move_to_another_address() {
    let mut cluster = Cluster::running(3, &[]);
    let (client, moved) = (cluster.client(), cluster.follower());
    cluster.kill(moved);
    cluster.peers.insert(moved, free_address());
    client.move_member(moved, &cluster.peers[&moved]).unwrap();
    cluster.start(moved);
    cluster.settle();
    cluster.kill(*cluster.nodes.keys().find(|id| **id != moved).unwrap());
    let expected = fill(&client, 0..10, 1);
    assert_eq!(cluster.copy(moved, 10).unwrap(), expected);
}

#[test]
fn leadership_moves_on_request_and_at_shutdown() {
    // Nobody is taken for dead in this time, so only a handover can move the leader.
    let cluster = Cluster::running(3, &[("failure_timeout", "10s")]);
    let (client, next) = (cluster.client(), cluster.follower());
    let node = &cluster.nodes[&next];
    let mut known = node.leadership();
    client.transfer_leader(next).unwrap();
    while !known.is_leader {
        known = node.as_async().leadership_changed(known).wait().unwrap();
    }
    assert_eq!(client.transfer_leader(9).unwrap_err().kind(), ErrorKind::InvalidInput);

    node.shutdown().unwrap();
    assert_eq!(node.client().append("late").unwrap_err().kind(), ErrorKind::Closed);
    let successor = &cluster.nodes[&cluster.leader()];
    assert!(successor.leadership().epoch > known.epoch);
    assert_eq!(client.append("on").unwrap(), Offset(0));
}

#[test]
fn a_local_log_becomes_a_cluster_with_its_entries_and_cursors() {
    let cluster = Cluster::plan(3, &[]);
    let log = Log::open(cluster.dir(2)).unwrap();
    for value in ["a", "b", "c"] {
        log.append(value).unwrap();
    }
    log.trim_before(1).unwrap();
    log.cursor("mailer").unwrap().commit(2).unwrap();
    log.close().unwrap();

    let cluster = cluster.started();
    let client = cluster.client();
    assert_eq!(client.append("d").unwrap(), Offset(3));
    assert_eq!(cluster.copy(1, 4).unwrap(), ["b", "c", "d"]);
    wait_until("the cursor is there", || {
        client.cursors().unwrap() == [("mailer".into(), Offset(2))]
    });
}

#[test]
fn a_node_restored_from_an_old_backup_joins_as_a_new_member() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let mut expected = fill(&client, 0..100, 1);
    client.cursor("gone").unwrap().commit(5).unwrap();
    let backup = cluster.dir(9);
    log_segment::backup(&client, &backup, &Options::new()).unwrap();
    assert_eq!(cluster.copy(9, 100).unwrap(), expected);
    client.cursor("gone").unwrap().delete().unwrap();
    expected.extend(fill(&client, 100..200, 1));

    cluster.wipe(1);
    std::fs::rename(backup, cluster.dir(1)).unwrap();
    cluster.start(1);
    cluster.settle();
    cluster.kill(2);
    expected.extend(fill(&client, 200..300, 1));
    assert_eq!(cluster.copy(1, 300).unwrap(), expected);
    assert_eq!(client.cursors().unwrap(), []);
}

#[test]
fn a_directory_of_another_node_or_cluster_is_refused_and_left_whole() {
    let (mut ours, mut theirs) = (Cluster::running(3, &[]), Cluster::running(1, &[]));
    let foreign = fill(&theirs.client(), 0..5, 1);
    let expected = fill(&ours.client(), 10..20, 1);
    assert_eq!(theirs.copy(1, 5).unwrap(), foreign);
    theirs.kill(1);
    ours.kill(1);

    let error = Node::serve(Config::new(ours.dir(1)).id(7).listen(free_address())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("node 1"), "{error}");

    let stranger = Node::serve(Config::new(theirs.dir(1)).id(1).peers(ours.peers.clone())).unwrap();
    let error = stranger.stopped().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("cluster"), "{error}");
    assert_eq!(theirs.copy(1, 5).unwrap(), foreign);
    assert_eq!(values(&connect(&ours.peers[&2])), expected);
}

#[test]
fn a_survivor_is_recovered_with_its_entries_and_cursors_and_the_others_rejoin() {
    let mut cluster = Cluster::running(3, &[]);
    let mut expected = fill(&cluster.client(), 0..50, 1);
    cluster.client().cursor("mailer").unwrap().commit(20).unwrap();
    // The one change after it is what shows that node 3 holds the cursor too.
    cluster.kill(1);
    cluster.client().cursor("later").unwrap().commit(0).unwrap();
    assert_eq!(cluster.copy(3, 50).unwrap(), expected);
    assert_eq!(log_replica::recover(cluster.dir(3)).unwrap_err().kind(), ErrorKind::Locked);
    cluster.wipe(1);
    cluster.wipe(2);
    cluster.kill(3);

    assert_eq!(log_replica::recover(cluster.dir(3)).unwrap().next_offset, Offset(50));
    cluster.start(3);
    let client = cluster.client();
    expected.extend(fill(&client, 50..60, 1));
    assert_eq!(client.cursor("mailer").unwrap().offset().unwrap(), Some(Offset(20)));
    cluster.start(1);
    cluster.start(2);
    cluster.settle();
    cluster.kill(3);
    assert_eq!(values(&client), expected);
}
