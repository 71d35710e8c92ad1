//! Appending through a client.

use std::sync::Arc;
use std::time::Duration;

use log_replica::blocking::{Client, Node};
use log_replica::coordinator::MemoryCoordinator;
use log_replica::{Ack, Batch, Config, ErrorKind, Offset, Producer};
use tidelog_testkit::{Proxy, free_address, wait_until};

use crate::harness::{Cluster, connect, options, values};

fn batch(values: &[&str]) -> Batch {
    let mut batch = Batch::new();
    values.iter().for_each(|value| batch.push(value));
    batch
}

/// Three threads pipeline appends through one client while leaders die.
fn append_through_failovers(mut cluster: Cluster) {
    let client = cluster.client();
    let running = std::sync::atomic::AtomicBool::new(true);
    let acknowledged: Vec<Vec<Offset>> = std::thread::scope(|scope| {
        let write = |writer: usize| {
            let mut offsets = Vec::new();
            while running.load(std::sync::atomic::Ordering::Relaxed) {
                let submit = |n| client.submit(&format!("{writer} {n}")).unwrap();
                let tickets: Vec<_> = (offsets.len()..offsets.len() + 50).map(submit).collect();
                offsets.extend(tickets.into_iter().map(|ticket| ticket.wait().unwrap().start));
            }
            offsets
        };
        let writers: Vec<_> = (0..3).map(|writer| scope.spawn(move || write(writer))).collect();
        for _ in 0..3 {
            let (leader, mark) = (cluster.leader(), client.high_watermark().unwrap());
            cluster.kill(leader);
            wait_until("appends go on", || client.high_watermark().unwrap() > mark + 500);
            cluster.start(leader);
            cluster.settle();
        }
        running.store(false, std::sync::atomic::Ordering::Relaxed);
        writers.into_iter().map(|writer| writer.join().unwrap()).collect()
    });
    let stored = values(&client);
    assert_eq!(stored.len(), acknowledged.iter().map(Vec::len).sum::<usize>());
    for (writer, offsets) in acknowledged.iter().enumerate() {
        assert!(offsets.is_sorted());
        for (n, offset) in offsets.iter().enumerate() {
            assert_eq!(stored[offset.0 as usize], format!("{writer} {n}"));
        }
    }
}

#[test]
fn pipelined_appends_are_stored_once_and_in_order_across_failovers() {
    append_through_failovers(Cluster::running(3, &[]));
}

#[test]
fn failovers_lose_nothing_under_the_in_sync_rule() {
    append_through_failovers(Cluster::running(3, &[("commit", "in-sync")]));
}

#[test]
fn failovers_lose_nothing_with_the_coordinator_in_memory() {
    let coordinator = Arc::new(MemoryCoordinator::default());
    let launch = move |_, config: Config| Node::serve(config.coordinator(coordinator.clone()));
    append_through_failovers(Cluster::custom(3, launch).started());
}

#[cfg(feature = "etcd")]
#[test]
fn a_cluster_on_etcd_appends_while_etcd_is_down_and_fails_over_once_it_is_back() {
    let mut etcd = tidelog_testkit::Etcd::start();
    let url = etcd.url().to_owned();
    // No election can be held during the outage, so a loaded machine must not start one.
    let launch = move |_, config| {
        Node::serve(crate::harness::with(config, &[("etcd", &url), ("failure_timeout", "4s")]))
    };
    let mut cluster = Cluster::custom(3, launch).started();
    let client = cluster.client();
    client.cursor("mailer").unwrap().commit(0).unwrap();
    etcd.kill();
    let mut expected = crate::harness::fill(&client, 0..100, 1);
    etcd.restart();
    cluster.kill(cluster.leader());
    expected.extend(crate::harness::fill(&client, 100..200, 1));
    assert_eq!(values(&client), expected);
    assert_eq!(client.cursors().unwrap(), [("mailer".to_owned(), Offset(0))]);
}

#[test]
fn appends_that_wait_together_share_a_batch() {
    let mut cluster = Cluster::plan(1, &[]);
    let client = Client::unconnected(&cluster.url(), options()).unwrap();
    let tickets: Vec<_> = (0..2000).map(|n| client.submit(&n.to_string()).unwrap()).collect();
    cluster.start(1);
    for (n, ticket) in (0..).zip(tickets) {
        assert_eq!(ticket.wait().unwrap(), Offset(n)..Offset(n + 1));
    }
    assert!(cluster.nodes[&1].status().unwrap().counters.appends < 200);
}

#[test]
fn a_failed_condition_stores_nothing_and_spares_the_appends_behind_it() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let conditional = |value, offset| {
        let mut batch = batch(&[value]);
        batch.set_if_next_offset(Offset(offset));
        client.submit_batch(&batch).unwrap()
    };
    let tickets = [
        conditional("a", 0),
        conditional("b", 0),
        client.submit("c").unwrap(),
        conditional("d", 2),
    ];
    let outcomes = tickets.map(|ticket| ticket.wait().map(|at| at.start.0).map_err(|e| e.kind()));
    assert_eq!(outcomes, [Ok(0), Err(ErrorKind::Conflict), Ok(1), Ok(2)]);
    assert_eq!(values(&client), ["a", "c", "d"]);
}

#[test]
fn a_batch_numbered_by_its_caller_is_stored_once_across_clients_and_leaders() {
    let mut cluster = Cluster::running(3, &[]);
    let mut numbered = batch(&["a", "b"]);
    numbered.set_producer(Producer { id: 7, sequence: 4 });
    let first = cluster.client().append_batch(&numbered).unwrap();
    cluster.kill(cluster.leader());

    let client = cluster.client();
    assert_eq!(client.append_batch(&numbered).unwrap(), first);
    assert_eq!(
        (client.last_sequence(7).unwrap(), client.last_sequence(8).unwrap()),
        (Some(4), None)
    );
    numbered.set_producer(Producer { id: 7, sequence: 9 });
    assert_eq!(client.append_batch(&numbered).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(values(&client), ["a", "b"]);
}

#[test]
fn a_client_that_the_log_has_forgotten_goes_on() {
    let cluster = Cluster::running(1, &[("max_producers", "2")]);
    let idle = cluster.client();
    idle.append("first").unwrap();
    for _ in 0..8 {
        cluster.client().append("other").unwrap();
    }
    assert_eq!(idle.append("last").unwrap(), Offset(9));
}

#[test]
fn a_leader_acknowledgement_comes_before_the_entry_can_be_read() {
    let listens = [free_address(), free_address()];
    let proxies = [Proxy::start(&listens[0]), Proxy::start(&listens[1])];
    let mut cluster = Cluster::custom(2, move |id, config| {
        Node::serve(
            config.listen(&listens[id as usize - 1]).failure_timeout(Duration::from_secs(10)),
        )
    });
    cluster.peers =
        (1..).zip(&proxies).map(|(id, proxy)| (id, proxy.address().to_owned())).collect();
    let cluster = cluster.started();
    let (leader, follower) =
        (&cluster.nodes[&cluster.leader()], &proxies[cluster.follower() as usize - 1]);
    follower.cut_all();
    assert_eq!(leader.client().with_ack(Ack::Leader).append("weak").unwrap(), Offset(0));
    let mut strong = leader.client().submit("strong").unwrap();
    assert!(strong.wait_timeout(Duration::from_millis(100)).is_none());
    assert_eq!(leader.status().unwrap().high_watermark, Offset(0));
    follower.heal();
    assert_eq!(strong.wait().unwrap().start, Offset(1));
}

#[test]
fn without_a_quorum_an_append_is_unavailable_and_is_never_stored() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    client.append("before").unwrap();
    cluster.kill(1);
    cluster.kill(2);
    wait_until("the last node has no leader", || cluster.nodes[&3].leadership().leader.is_none());

    let hasty = options().timeout(Duration::from_millis(300)).stop_on_error(true);
    let hasty = Client::unconnected(&cluster.url(), hasty).unwrap();
    assert_eq!(hasty.append("refused").unwrap_err().kind(), ErrorKind::Unavailable);
    cluster.start(1);
    client.append("after").unwrap();
    assert!(hasty.append("behind a failure").unwrap_err().to_string().contains("earlier append"));
    assert_eq!(values(&client), ["before", "after"]);
}

#[test]
fn an_append_whose_answer_never_comes_has_an_unknown_outcome() {
    let (dir, listen) = (tempfile::tempdir().unwrap(), free_address());
    let proxy = Proxy::start(&listen);
    let _node =
        Node::serve(Config::new(dir.path()).id(1).listen(listen).peers([(1, proxy.address())]))
            .unwrap();
    let client = connect(proxy.address());
    client.append("before").unwrap();
    proxy.cut_all();
    let error = client.with_timeout(Duration::from_secs(2)).append("in doubt").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
    proxy.heal();
    // It must not be taken for a repeat of the one in doubt, which arrives now.
    let offset = client.append("after").unwrap();
    assert_eq!(client.get(offset).unwrap().unwrap().value(), Some(&b"after"[..]));
}

#[test]
fn closing_a_client_ends_every_wait() {
    let client = Client::unconnected(&format!("tidelog://{}", free_address()), options()).unwrap();
    let (mut ticket, mut call) = (client.submit("a").unwrap(), client.as_async().stats());
    assert!(ticket.wait_timeout(Duration::from_millis(20)).is_none());
    assert!(call.wait_timeout(Duration::from_millis(20)).is_none());
    client.close();
    let errors =
        [ticket.wait().unwrap_err(), call.wait().unwrap_err(), client.append("b").unwrap_err()];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Closed; 3]);
}
