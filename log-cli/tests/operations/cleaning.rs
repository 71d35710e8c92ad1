//! Retention and compaction are the cluster's decisions, and no single node's.

use std::sync::mpsc::TryRecvError;

use log_replica::blocking::Client;
use log_replica::{ErrorKind, Offset, Record};
use tidelog_testkit::wait_until;

use crate::cluster::{Cluster, run};

const SMALL: [&str; 2] = ["--segment-bytes", "16KiB"];

/// Appends so many entries of 4,000 bytes under one key, each in a batch of its own.
fn fill(client: &Client, entries: u64) {
    for _ in 0..entries {
        client.append(Record::new(&[b'x'; 4000]).key(b"key")).unwrap();
    }
}

#[test]
fn a_cursor_that_is_set_at_the_start_under_load_holds_on_every_node_or_is_refused() {
    let cluster = Cluster::plan(3, false, &[&SMALL[..], &["--max-bytes", "32KiB"]].concat());
    let cluster = cluster.started();
    let client = cluster.client();
    let cursor = client.cursor("late").unwrap();
    let (loading, is_loading) = std::sync::mpsc::channel::<()>();
    let writer = client.clone();
    let load = std::thread::spawn(move || {
        while is_loading.try_recv() == Err(TryRecvError::Empty) {
            writer.append(&[0; 15_000]).unwrap();
        }
    });
    for round in 0..20 {
        // Every other round moves the cursor back, and the rest make a new one.
        let before = client.first_offset().unwrap();
        match round % 2 {
            0 => cursor.delete().unwrap(),
            _ => wait_until("it is at the end", || {
                cursor
                    .commit(client.next_offset().unwrap())
                    .is_ok_and(|()| client.first_offset().unwrap() > before)
            }),
        }
        wait_until("retention runs", || client.first_offset().unwrap() > before);
        let start = client.first_offset().unwrap();
        match cursor.commit(start) {
            Err(error) if error.kind() == ErrorKind::Gone => continue,
            result => result.unwrap(),
        }
        let end = client.next_offset().unwrap();
        wait_until("the log grows", || client.next_offset().unwrap() > end + 20);
        let firsts = cluster.first_offsets();
        assert!(
            firsts.iter().all(|first| *first <= start),
            "{firsts:?} pass the cursor at {start}"
        );
    }
    drop(loading);
    load.join().unwrap();
    let error = cursor.commit(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Gone, "{error}");
}

#[test]
fn one_node_with_shorter_retention_or_with_compaction_drops_nothing_and_is_named() {
    let cluster = Cluster::plan(3, false, &SMALL);
    cluster.before_start("[ $id = 1 ] && flags='--max-bytes 32KiB --compact'");
    let mut cluster = cluster.started();
    for leader in ["1", "2"] {
        run(&["transfer-leader", &cluster.url(), "--to", leader], b"");
        fill(&cluster.client(), 50);
        assert_eq!(cluster.first_offsets(), [Offset(0); 3]);
        let warnings = cluster.healthy()["warnings"].to_string();
        let named = "max_bytes (32.0 KiB on node 1, unset on node 2, unset on node 3)";
        assert!(warnings.contains(named) && warnings.contains("on compact (true"), "{warnings}");
    }
    assert_eq!(
        run(&["cat", &format!("tidelog://{}", cluster.address(1))], b"").lines().count(),
        100
    );

    // With a limit on every node, the greatest counts.
    cluster.before_start("flags=\"--max-bytes $((id * id * 32))KiB\"");
    cluster.ids().into_iter().for_each(|id| cluster.kill(id));
    let cluster = cluster.started();
    wait_until("all have dropped some", || !cluster.first_offsets().contains(&Offset(0)));
    assert!(cluster.first_offsets().iter().all(|first| *first < Offset(50)));
}

#[test]
fn a_leader_whose_clock_is_days_ahead_expires_nothing_early() {
    let cluster = Cluster::plan(3, false, &[&SMALL[..], &["--max-age", "1h"]].concat());
    let ahead = format!("[ $id = 1 ] && {} CLOCK_AHEAD_S=200000", cluster.impairment());
    cluster.before_start(&ahead);
    let cluster = cluster.started();
    for leader in ["2", "1"] {
        run(&["transfer-leader", &cluster.url(), "--to", leader], b"");
        fill(&cluster.client(), 50);
        assert_eq!(cluster.first_offsets(), [Offset(0); 3]);
    }
}
