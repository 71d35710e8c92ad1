//! Reading, tailing and cursors.

use std::time::Duration;

use log_replica::{ErrorKind, Offset, Record};
use tidelog_testkit::{PATIENCE, wait_until};

use crate::harness::{Cluster, connect, fill, values};

#[test]
fn a_client_on_a_follower_reads_its_own_writes_and_those_of_others() {
    let cluster = Cluster::running(3, &[]);
    let (near, other) = (connect(&cluster.peers[&cluster.follower()]), cluster.client());
    for round in 0..100 {
        let value = round.to_string();
        let offset = if round % 2 == 0 { &near } else { &other }.append(&value).unwrap();
        assert_eq!(near.get(offset).unwrap().unwrap().value(), Some(value.as_bytes()));
    }
    assert!(near.get(100).unwrap().is_none());
    let offsets: Vec<_> =
        near.read(10..13).unwrap().map(|entry| entry.unwrap().offset().0).collect();
    assert_eq!(offsets, [10, 11, 12]);
}

#[test]
fn a_tail_has_no_gap_or_repeat_while_every_replica_dies_in_turn() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let mut reader = cluster.client().read(..400).unwrap();
    let tail = std::thread::spawn(move || {
        let mut seen = Vec::new();
        while reader.wait(PATIENCE).unwrap() {
            seen.push(
                String::from_utf8(reader.next().unwrap().unwrap().value().unwrap().into()).unwrap(),
            );
        }
        seen
    });
    let mut expected = fill(&client, 0..100, 1);
    for id in 1..=3 {
        cluster.kill(id);
        expected.extend(fill(&client, id * 100..id * 100 + 100, 1));
        cluster.start(id);
        cluster.settle();
    }
    assert_eq!(tail.join().unwrap(), expected);
}

#[test]
fn readers_on_followers_see_an_append_without_waiting_for_a_heartbeat() {
    // With a heartbeat every 2.5 s, a hundred rounds that each waited for one would not finish.
    let cluster = Cluster::running(3, &[("failure_timeout", "20s"), ("max_lag", "1m")]);
    let (client, follower) = (cluster.client(), cluster.follower());
    let mut reader = cluster.nodes[&follower].client().read(..).unwrap();
    let began = std::time::Instant::now();
    for round in 0..300 {
        let offset = client.append("x").unwrap();
        assert!(reader.wait(PATIENCE).unwrap());
        assert_eq!(reader.next().unwrap().unwrap().offset(), offset);
        assert!(began.elapsed() < PATIENCE, "only {round} rounds were done");
    }
}

#[test]
fn a_lone_survivor_serves_reads_but_no_linearizable_one() {
    let mut cluster = Cluster::running(3, &[]);
    let expected = fill(&cluster.client(), 0..10, 1);
    assert_eq!(cluster.copy(3, 10).unwrap(), expected);
    cluster.kill(1);
    cluster.kill(2);
    let client = cluster.client();
    assert_eq!(client.read(..).unwrap().map(Result::unwrap).count(), 10);
    let error = client.with_timeout(Duration::from_millis(300)).read_linearizable(..).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    wait_until("the status shows it", || {
        let status = client.status().unwrap();
        status.leader.is_none()
            && status.replicas.iter().map(|r| r.reachable).eq([false, false, true])
    });
}

#[test]
fn keys_headers_tombstones_and_times_arrive_and_can_be_sought() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let headers: [(&[u8], &[u8]); 1] = [(b"h", b"1")];
    client.append(Record::new(b"v").key(b"k").headers(&headers).timestamp(1000)).unwrap();
    client.append(Record::tombstone(b"k").timestamp(2000)).unwrap();
    let [first, second] = [0, 1].map(|offset| client.get(offset).unwrap().unwrap());
    assert_eq!((first.key(), first.timestamp()), (Some(&b"k"[..]), 1000));
    assert!(first.headers().eq(headers));
    assert_eq!(second.value(), None);
    assert_eq!([0, 1500, 3000].map(|time| client.offset_at(time).unwrap().0), [0, 1, 2]);
}

#[test]
fn an_entry_of_the_largest_size_replicates_whatever_the_fetch_size() {
    let cluster = Cluster::running(3, &[("fetch_bytes", "1KiB"), ("failure_timeout", "5s")]);
    let client = cluster.client();
    let largest = "x".repeat(16 << 20);
    assert_eq!(client.append(&(largest.clone() + "x")).unwrap_err().kind(), ErrorKind::TooLarge);
    client.append(&largest).unwrap();
    client.append("next").unwrap();
    let expected = [largest, "next".into()];
    assert!(values(&client) == expected);
    assert!((1..=3).all(|id| cluster.copy(id, 2).unwrap() == expected));
}

#[test]
fn a_cursor_survives_failover_and_moves_only_from_the_expected_offset() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    fill(&client, 0..10, 1);
    let cursor = client.cursor("mailer").unwrap();
    assert_eq!(cursor.offset().unwrap(), None);
    cursor.commit_if(None, 4).unwrap();
    assert_eq!(cursor.commit_if(None, 5).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(cursor.commit(11).unwrap_err().kind(), ErrorKind::InvalidInput);

    cluster.kill(cluster.leader());
    assert_eq!(cursor.offset().unwrap(), Some(Offset(4)));
    cursor.commit_if(Some(Offset(4)), 10).unwrap();
    assert_eq!(client.cursors().unwrap(), [("mailer".to_owned(), Offset(10))]);
    cursor.delete().unwrap();
    assert_eq!(client.cursors().unwrap(), []);
}
