//! A report of health is true when it is given.

use tidelog_testkit::Signal;

use crate::cluster::{Cluster, run};

#[test]
fn a_script_can_wipe_each_node_in_turn_with_no_pause_but_the_wait_for_health() {
    let mut cluster = Cluster::plan(3, false, &[]).started();
    let entries = "entry\n".repeat(10_000);
    run(&["append", &cluster.url()], entries.as_bytes());
    for _ in 0..2 {
        let leader = cluster.leader();
        for id in [leader % 3 + 1, (leader + 1) % 3 + 1, leader] {
            cluster.wipe(id);
            cluster.start(id);
            cluster.healthy();
            let copy = run(&["cat", cluster.dir(id).to_str().unwrap()], b"");
            assert!(copy == entries, "node {id} was called healthy with {} bytes", copy.len());
        }
    }
}

#[test]
fn a_follower_that_froze_just_before_the_question_is_not_called_healthy() {
    let mut cluster = Cluster::plan(3, false, &["--failure-timeout", "5s"]).started();
    let follower = cluster.leader() % 3 + 1;
    cluster.process(follower).unwrap().signal(Signal::STOP);
    let status = run(&["status", &cluster.url()], b"");
    assert!(status.contains(&format!("problem: node {follower} is unreachable")), "{status}");
}

#[cfg(feature = "etcd")]
#[test]
fn a_restored_etcd_is_named_and_recovery_leads_back_with_every_entry() {
    let mut etcd = tidelog_testkit::Etcd::start();
    let mut cluster = Cluster::plan(3, false, &["--etcd", etcd.url()]).started();
    etcd.save();
    let leader = cluster.leader() % 3 + 1;
    run(&["transfer-leader", &cluster.url(), "--to", &leader.to_string()], b"");
    run(&["append", &cluster.url()], b"one\n");
    etcd.restore();
    run(&["append", &cluster.url()], b"two\n");
    tidelog_testkit::wait_until("the status names the cause", || {
        run(&["status", &cluster.url()], b"").contains("the coordinator has gone back")
    });

    for id in cluster.ids() {
        if id == leader { cluster.kill(id) } else { cluster.wipe(id) }
    }
    run(&["recover", cluster.dir(leader).to_str().unwrap(), "--accept-loss"], b"");
    cluster.start(leader);
    run(&["append", &cluster.url(), "--timeout", "90s"], b"three\n");
    let cluster = cluster.started();
    assert_eq!(cluster.healthy()["replicas"].as_array().unwrap().len(), 3);
    assert_eq!(run(&["cat", &cluster.url()], b""), "one\ntwo\nthree\n");
}
