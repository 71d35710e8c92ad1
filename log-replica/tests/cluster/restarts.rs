//! Nodes that start from a directory with a past: a backup, a local log, or one with damage.

use std::path::Path;
use std::sync::{Arc, Mutex};

use log_replica::blocking::Node;
use log_replica::coordinator::{Coordinator, MemoryCoordinator, Reply, Swap, Versioned};
use log_replica::{ErrorKind, Record, Role};
use log_segment::{Bytes, Options};
use tidelog_testkit::{free_address, wait_until};

use crate::harness::{Cluster, files, fill, values, with};
use crate::shelf::{Shelf, items};

fn shelves(size: u64, settings: &'static [(&str, &str)]) -> Cluster<Shelf> {
    Cluster::custom(size, move |_, config| Node::start(with(config, settings), Shelf::default()))
        .started()
}

const COMPACTING: &[(&str, &str)] = &[
    ("segment_bytes", "4KiB"),
    ("clean_interval", "20ms"),
    ("compact", "true"),
    ("tombstone_grace", "1ms"),
];

/// Deletes a key, and appends until compaction has left no trace of it on node 1.
fn delete_without_trace(cluster: &Cluster<Shelf>, key: &[u8]) {
    let node = &cluster.nodes[&1];
    node.propose(Record::tombstone(key)).unwrap();
    let padding = "x".repeat(2000);
    wait_until("the tombstone is gone", || {
        node.propose(Record::new(padding.as_bytes()).key(b"padding")).unwrap();
        node.checkpoint().unwrap();
        node.client().read(..).unwrap().all(|entry| entry.unwrap().key() != Some(key))
    });
    node.propose(Record::tombstone(b"padding")).unwrap();
}

#[test]
fn a_key_deleted_since_a_backup_does_not_return_in_the_state_of_a_node_restored_from_it() {
    let mut cluster = shelves(1, COMPACTING);
    for key in [b"gone", b"kept"] {
        cluster.nodes[&1].propose(Record::new(b"v").key(key)).unwrap();
    }
    log_segment::backup(&cluster.client(), cluster.dir(2), &Options::new()).unwrap();
    delete_without_trace(&cluster, b"gone");

    cluster.peers.insert(2, free_address());
    cluster.nodes[&1].client().add_member(2, &cluster.peers[&2]).unwrap();
    cluster.start(2);
    cluster.settle();
    assert_eq!(cluster.nodes[&2].status().unwrap().counters.resets, 1);
    assert_eq!(items(&cluster.nodes[&2]), ["kept=v"]);
}

#[test]
fn a_running_node_whose_log_starts_over_stops_applying_until_it_is_restarted() {
    let mut cluster = shelves(2, COMPACTING);
    for key in [b"gone", b"kept"] {
        cluster.nodes[&1].propose(Record::new(b"v").key(key)).unwrap();
    }
    assert_eq!(items(&cluster.nodes[&2]), ["gone=v", "kept=v"]);
    let client = cluster.nodes[&1].client();
    client.remove_member(2).unwrap();
    delete_without_trace(&cluster, b"gone");

    client.add_member(2, &cluster.peers[&2]).unwrap();
    wait_until("applying has stopped", || cluster.nodes[&2].applied().is_err());
    let error = cluster.nodes[&2].inspect(|_| ()).unwrap_err();
    assert!(error.to_string().contains("restart this node"), "{error}");
    cluster.kill(2);
    cluster.start(2);
    assert_eq!(items(&cluster.nodes[&2]), ["kept=v"]);
}

#[test]
fn a_member_that_has_lost_its_votes_in_the_coordinator_does_not_pass_for_itself() {
    let mut cluster = Cluster::running(3, &[]);
    let expected = fill(&cluster.client(), 0..10, 1);
    cluster.kill(3);
    std::fs::remove_dir_all(cluster.dir(3).join("coordinator")).unwrap();
    let error = Node::serve(cluster.config(3)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Damaged);
    assert!(error.to_string().contains("empty this node's directory"), "{error}");

    cluster.wipe(3);
    cluster.start(3);
    cluster.settle();
    assert_eq!(values(&cluster.nodes[&3].client()), expected);
}

#[test]
fn entries_appended_to_a_backup_are_not_served_while_no_leader_can_check_them() {
    let mut cluster = Cluster::running(3, &[]);
    let expected = fill(&cluster.client(), 0..3, 1);
    assert_eq!(cluster.copy(1, 3).unwrap(), expected);
    log_segment::backup(&cluster.client(), cluster.dir(4), &Options::new()).unwrap();
    let log = Options::new().open(cluster.dir(4)).unwrap();
    log.append("outside").unwrap();
    log.close().unwrap();

    cluster.kill(2);
    cluster.wipe(3);
    wait_until("no node leads", || cluster.nodes[&1].leadership().leader.is_none());
    std::fs::rename(cluster.dir(4), cluster.dir(3)).unwrap();
    cluster.start(3);
    let node = &cluster.nodes[&3];
    wait_until("it has found the cluster", || node.status().unwrap().role == Role::Learner);
    let offsets = node.client().read(..).unwrap().map(|entry| entry.unwrap().offset().0);
    assert_eq!(offsets.collect::<Vec<_>>(), [0, 1, 2]);
}

/// Notes the name of every record that is swapped.
#[derive(Debug, Default)]
struct Noting(MemoryCoordinator, Mutex<Vec<String>>);

impl Coordinator for Noting {
    fn read<'a>(&'a self, name: &'a str) -> Reply<'a, Versioned> {
        self.0.read(name)
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Reply<'a, Vec<(String, Versioned)>> {
        self.0.list(prefix)
    }

    fn swap<'a>(&'a self, name: &'a str, expected: u64, value: Option<Bytes>) -> Reply<'a, Swap> {
        self.1.lock().unwrap().push(name.into());
        self.0.swap(name, expected, value)
    }

    fn watch<'a>(&'a self, name: &'a str, seen: u64) -> Reply<'a, Versioned> {
        self.0.watch(name, seen)
    }
}

#[test]
fn a_founder_stores_its_cursors_before_the_record_so_that_a_crash_loses_none() {
    let cluster = Cluster::plan(1, &[]);
    let log = Options::new().open(cluster.dir(1)).unwrap();
    log.append("a").unwrap();
    log.cursor("mailer").unwrap().commit(1).unwrap();
    log.close().unwrap();

    let noting = Arc::new(Noting::default());
    let node = Node::serve(cluster.config(1).coordinator(noting.clone())).unwrap();
    assert_eq!(node.client().cursors().unwrap(), [("mailer".to_owned(), 1.into())]);
    let swapped = noting.1.lock().unwrap().clone();
    assert!(swapped[0].ends_with("/mailer"), "{swapped:?}");
}

/// Overwrites every file directly in `dir` whose name has `part` in it.
fn ruin(dir: &Path, part: &str) {
    let is_meant = |name: &Path| {
        name.components().count() == 1 && name.to_str().is_some_and(|name| name.contains(part))
    };
    let found: Vec<_> = files(dir).into_iter().filter(|(name, _)| is_meant(name)).collect();
    assert!(!found.is_empty(), "{dir:?} has no {part}");
    for (name, bytes) in found {
        std::fs::write(dir.join(name), vec![0x55; bytes.len()]).unwrap();
    }
}

#[test]
fn damage_that_no_peer_can_mend_is_reported_with_the_way_out() {
    for part in ["node", "manifest", "checkpoint"] {
        let mut cluster = shelves(1, &[]);
        cluster.nodes[&1].propose(Record::new(b"v").key(b"k")).unwrap();
        let saved = cluster.nodes[&1].checkpoint().unwrap();
        cluster.client().trim_before(saved).unwrap();
        cluster.kill(1);
        ruin(&cluster.dir(1), part);
        let started = Node::start(cluster.config(1), Shelf::default());
        let error = started.and_then(|node| node.wait_applied(saved)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
        let text = error.to_string();
        assert!(text.contains(part) && text.contains("empty this node's directory"), "{text}");
    }
}
