//! Slow links and slow disks make a cluster slow, and do nothing worse.

use tidelog_testkit::Proxy;

use crate::cluster::{Cluster, line, run};

const MEGABIT: u64 = 1_000_000 / 8;

#[test]
fn a_large_entry_commits_over_slow_links_between_the_nodes_with_no_election() {
    let cluster = Cluster::plan(3, true, &[]).started();
    let (epoch, leader) = (cluster.healthy()["epoch"].clone(), cluster.leader());
    for rate in [100 * MEGABIT, 10 * MEGABIT] {
        let followers = cluster.ids().into_iter().filter(|id| *id != leader);
        followers.for_each(|id| cluster.proxy(id).set_rate(Some(rate)));
        run(&["append", &cluster.url(), "--timeout", "60s"], &line(15_000_000));
        assert_eq!(cluster.healthy()["epoch"], epoch);
    }
}

#[test]
fn an_entry_that_takes_longer_than_any_timeout_to_send_or_to_read_arrives() {
    let cluster = Cluster::plan(1, true, &[]).started();
    let link: &Proxy = cluster.proxy(1);
    let entry = line(3_000_000);
    link.set_rate(Some(MEGABIT));
    run(&["append", &cluster.url(), "--timeout", "10s"], &entry);
    link.set_rate(Some(4 * MEGABIT));
    assert!(run(&["cat", &cluster.url(), "--timeout", "3s"], b"").as_bytes() == entry);
}

#[test]
fn allocations_renames_and_directory_syncs_of_a_second_cause_no_election() {
    let cluster = Cluster::plan(3, false, &["--segment-bytes", "64KiB"]);
    cluster.before_start(&format!("{} SLOW_LAYOUT_MS=1000", cluster.impairment()));
    let cluster = cluster.started();
    let epoch = cluster.healthy()["epoch"].clone();
    std::fs::write(cluster.slow_flag(), "").unwrap();
    for _ in 0..4 {
        run(&["append", &cluster.url(), "--timeout", "60s"], &line(40_000));
    }
    assert_eq!(cluster.healthy()["epoch"], epoch);
}

#[test]
fn a_cluster_whose_syncs_take_300_ms_forms_keeps_its_leader_and_fails_over() {
    let cluster = Cluster::plan(3, false, &["--segment-bytes", "64KiB"]);
    cluster.before_start(&format!("{} SLOW_SYNC_MS=300", cluster.impairment()));
    let mut cluster = cluster.started();
    let (epoch, leader) = (cluster.healthy()["epoch"].clone(), cluster.leader());
    for _ in 0..3 {
        run(&["append", &cluster.url(), "--timeout", "60s"], &line(40_000));
    }
    assert_eq!(cluster.healthy()["epoch"], epoch);
    cluster.kill(leader);
    run(&["append", &cluster.url(), "--timeout", "60s"], b"last\n");
}
