//! Trimming, retention and repair across a cluster.

use log_replica::{ErrorKind, Offset, Retention};
use tidelog_testkit::{flip_byte, segment_files, wait_until};

use crate::harness::{Cluster, fill, values};

fn first_offsets(cluster: &Cluster) -> Vec<u64> {
    cluster.nodes.values().map(|node| node.status().unwrap().first_offset.0).collect()
}

#[test]
fn a_trim_reaches_every_replica_and_a_read_below_it_is_gone() {
    let cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let expected = fill(&client, 0..50, 1);
    client.trim_before(30).unwrap();
    wait_until("all have trimmed", || first_offsets(&cluster) == [30; 3]);
    let error = client.read(29..).unwrap_err();
    assert_eq!((error.kind(), error.first_offset()), (ErrorKind::Gone, Some(Offset(30))));
    assert_eq!(values(&client), expected[30..]);
    assert_eq!((client.first_offset().unwrap().0, client.next_offset().unwrap().0), (30, 50));
}

#[test]
fn retention_stops_at_a_cursor_until_it_moves() {
    let settings =
        &[("segment_bytes", "16KiB"), ("max_bytes", "64KiB"), ("clean_interval", "50ms")];
    let cluster = Cluster::running(3, settings);
    let client = cluster.client();
    let cursor = client.cursor("slow").unwrap();
    cursor.commit(0).unwrap();
    fill(&client, 0..400, 1000);
    cursor.commit(100).unwrap();
    wait_until("all have dropped some", || first_offsets(&cluster).iter().all(|first| *first > 0));
    assert!(first_offsets(&cluster).iter().all(|first| *first <= 100));
    cursor.delete().unwrap();
    wait_until("all have dropped more", || {
        first_offsets(&cluster).iter().all(|first| *first > 300)
    });
}

#[test]
fn retention_on_request_passes_a_cursor_only_if_told_to() {
    let cluster = Cluster::running(3, &[("segment_bytes", "16KiB")]);
    let client = cluster.client();
    client.cursor("slow").unwrap().commit(0).unwrap();
    (0..100).for_each(|_| _ = client.append(&[0; 1000]).unwrap());
    let rule = Retention::new().max_bytes(0);
    client.retain(&rule).unwrap();
    assert_eq!(client.first_offset().unwrap(), Offset(0));
    client.retain(&rule.pass_cursors(true)).unwrap();
    wait_until("all have passed it", || first_offsets(&cluster).iter().all(|first| *first > 50));
}

#[test]
fn three_replicas_damaged_in_different_places_all_heal() {
    let mut cluster =
        Cluster::running(3, &[("segment_bytes", "32KiB"), ("scrub_interval", "100ms")]);
    let expected = fill(&cluster.client(), 0..300, 1000);
    for id in 1..=3 {
        assert_eq!(cluster.copy(id, 300).unwrap(), expected);
    }
    cluster.nodes.clear();
    for id in 1..=3 {
        flip_byte(&segment_files(&cluster.dir(id))[3 * id as usize], 5000).unwrap();
        assert_eq!(cluster.copy(id, 300).unwrap_err().kind(), ErrorKind::Damaged);
    }
    let cluster = cluster.started();
    for id in 1..=3 {
        wait_until("the copy is whole", || {
            cluster.copy(id, 300).is_ok_and(|copy| copy == expected)
        });
    }
}

#[test]
fn a_read_that_meets_damage_is_served_by_another_replica_and_starts_a_repair() {
    let cluster =
        Cluster::running(3, &[("segment_bytes", "32KiB"), ("scrub_bytes_per_second", "0")]);
    let expected = fill(&cluster.client(), 0..300, 1000);
    let leader = cluster.leader();
    flip_byte(&segment_files(&cluster.dir(leader))[1], 5000).unwrap();
    assert_eq!(values(&cluster.nodes[&leader].client()), expected);
    wait_until("the copy is whole", || {
        cluster.copy(leader, 300).is_ok_and(|copy| copy == expected)
    });
}
