//! Members that move, and clients that cannot reach them all.

use tidelog_testkit::{Proxy, wait_until};

use crate::cluster::{Cluster, attempt, run};

fn addresses(cluster: &Cluster) -> Vec<String> {
    let replicas = cluster.healthy()["replicas"].as_array().unwrap().clone();
    replicas.iter().map(|replica| replica["address"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn members_that_all_restart_at_new_addresses_find_each_other() {
    let mut old = Cluster::plan(3, false, &[]).started();
    run(&["append", &old.url()], b"before\n");
    let new = Cluster::plan(3, false, &[]);
    for id in old.ids() {
        old.kill(id);
        std::fs::rename(old.dir(id), new.dir(id)).unwrap();
    }
    let mut new = new.started();
    assert_eq!(addresses(&new), [1, 2, 3].map(|id| new.address(id)));

    // A wiped node is let in only at the address that the record has for it.
    let leader = new.leader();
    new.wipe(leader);
    let new = new.started();
    run(&["append", &new.url()], b"after\n");
    assert_eq!(run(&["cat", &new.url()], b""), "before\nafter\n");
}

#[test]
fn a_client_that_reaches_one_follower_only_is_passed_on_to_each_leader() {
    let cluster = Cluster::plan(3, true, &[]);
    let mut cluster = cluster.started();
    let leader = cluster.leader();
    let (door, heir) = (leader % 3 + 1, (leader + 1) % 3 + 1);
    // Only a client's greeting has one of these lengths, which depend on the cluster's id.
    for length in [2].into_iter().chain(34..=40u8) {
        let greeting = format!("tidelog\0\x01\0{}\0\0", char::from(length));
        [leader, heir].iter().for_each(|id| cluster.proxy(*id).cut_from(&greeting));
    }
    let forwarded_port = Proxy::start(cluster.address(door));
    let url = format!("tidelog://{}", forwarded_port.address());
    run(&["append", &url], b"one\n");
    run(&["transfer-leader", &url, "--to", &heir.to_string()], b"");
    cluster.kill(leader);
    run(&["append", &url], b"two\n");
    assert_eq!(run(&["cat", &url, "--cursor", "reader"], b""), "one\ntwo\n");
    wait_until("the status is the leader's", || {
        run(&["status", &url], b"").starts_with(&format!("leader {heir},"))
    });
}

#[test]
fn a_url_with_addresses_of_two_clusters_is_refused() {
    let [a, b] = [(); 2].map(|()| Cluster::plan(1, false, &[]).started());
    let output = attempt(&["append", &format!("{},{}", a.url(), b.address(1))], b"entry\n");
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && message.contains("two clusters"), "{message}");
    assert_eq!([a, b].map(|cluster| run(&["cat", &cluster.url()], b"")), ["", ""]);
}
