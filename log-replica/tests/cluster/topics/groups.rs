//! Consumer groups on real nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use log_replica::blocking::{Client, Consumer, Node, Topic};
use log_replica::{
    ConsumedEntry, ConsumerEvent, ConsumerOptions, ErrorKind, GroupStart, Offset, Result,
    TopicOptions,
};
use tidelog_testkit::{PATIENCE, Proxy, free_address, wait_for, wait_until};

use super::{create, leader_of, put};
use crate::harness::{Cluster, connect, fill};

const GROUP: &str = "workers";
const MOMENT: Duration = Duration::from_millis(20);
const QUICK: &[(&str, &str)] = &[("clean_interval", "20ms")];

fn join(topic: &Topic) -> Consumer {
    topic.consume(GROUP, &ConsumerOptions::new()).unwrap()
}

fn next(consumer: &Consumer) -> ConsumedEntry {
    consumer.next(PATIENCE).unwrap().unwrap()
}

fn event(consumer: &Consumer) -> ConsumerEvent {
    consumer.next_event(PATIENCE).unwrap().unwrap()
}

fn number(entry: &ConsumedEntry) -> u64 {
    str::from_utf8(entry.value().unwrap()).unwrap().parse().unwrap()
}

fn offsets(client: &Client) -> Vec<Option<u64>> {
    let partitions = client.describe_group(GROUP).unwrap().partitions;
    partitions.iter().map(|it| it.offset.map(u64::from)).collect()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

/// Polls the consumers until they own so many partitions each, and returns their revocations.
fn settle(consumers: &[&Consumer], counts: &[usize]) -> Vec<u32> {
    let mut revoked = Vec::new();
    wait_until("the partitions are shared", || {
        for consumer in consumers {
            while let Some(event) = consumer.next_event(Duration::ZERO).unwrap() {
                match event {
                    ConsumerEvent::Revoked(it) => revoked.push(it.partition),
                    event => assert!(matches!(event, ConsumerEvent::Assigned(_)), "{event:?}"),
                }
            }
        }
        consumers.iter().map(|it| it.assignment().unwrap().len()).eq(counts.iter().copied())
    });
    revoked
}

#[test]
fn members_share_the_partitions_and_a_join_or_a_leave_moves_only_what_it_must() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    assert!(client.groups().unwrap().is_empty());
    create(&client, "orders", 8);
    create(&client, "refunds", 4);
    let join = || client.consume(GROUP, &["orders", "refunds"], &ConsumerOptions::new()).unwrap();
    let (a, b) = (join(), join());
    assert_eq!(settle(&[&a, &b], &[6, 6]).len(), 6);
    let c = join();
    assert_eq!(settle(&[&a, &b, &c], &[4, 4, 4]).len(), 4);
    b.close().unwrap();
    assert_eq!(client.describe_group(GROUP).unwrap().members.len(), 2);
    assert_eq!(settle(&[&a, &c], &[6, 6]).len(), 0);
    assert_fails(b.next(MOMENT), ErrorKind::Closed, "closed");
    drop(c);
    assert_eq!(settle(&[&a], &[12]).len(), 0);

    let listed = client.groups().unwrap();
    assert!(listed[0].members == 1 && listed[0].topics == ["orders", "refunds"], "{listed:?}");
    assert_eq!(client.topics().unwrap().len(), 2);
    assert_eq!(client.status().unwrap().topics.unwrap().partitions, 12);
}

#[test]
fn a_member_that_is_cut_off_gets_no_more_entries_and_its_late_commit_is_refused() {
    let (listen, root) = (free_address(), tempfile::tempdir().unwrap());
    let proxy = Proxy::start(&listen);
    let config = log_replica::Config::new(root.path()).id(1).listen(&listen);
    let node = Node::serve(config.peers([(1, proxy.address())])).unwrap();
    let near = node.client().with_timeout(PATIENCE);
    let topic = create(&near, "orders", 1);
    fill(&topic.partition(0).unwrap(), 0..10, 1);
    let far = connect(proxy.address());
    let options = ConsumerOptions::new().session_timeout(Duration::from_secs(2));
    let cut_off = far.consume(GROUP, &["orders"], &options).unwrap();
    cut_off.commit(&next(&cut_off)).unwrap();
    let second = next(&cut_off);

    proxy.cut_all();
    let successor = join(&topic);
    assert_eq!(number(&next(&successor)), 1);
    assert!(cut_off.next(MOMENT).unwrap().is_none(), "it has entries at hand, and no lease");
    let late = cut_off.as_async().commit(&second);
    proxy.heal();
    assert_fails(late.wait(), ErrorKind::Conflict, "has lost its partitions");
    assert_eq!(offsets(&near), [Some(1)]);
    assert!(matches!(event(&cut_off), ConsumerEvent::Lost(it) if it.partition == 0));
    assert_fails(cut_off.commit(&second), ErrorKind::Conflict, "orders/0 is not this member's");

    successor.commit(&next(&successor)).unwrap();
    successor.close().unwrap();
    assert_eq!(number(&next(&cut_off)), 3);
}

#[test]
fn a_slow_handler_keeps_its_partition_until_it_is_done_and_a_hung_one_loses_it() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 2);
    (0..2).for_each(|index| drop(fill(&topic.partition(index).unwrap(), 0..1, 1)));
    let session = Duration::from_secs(2);
    let slow = topic.consume(GROUP, &ConsumerOptions::new().session_timeout(session)).unwrap();
    let held = [next(&slow), next(&slow)];
    let handler = Duration::from_secs(3);
    let other = topic.consume(GROUP, &ConsumerOptions::new().handler_timeout(handler)).unwrap();
    // Neither the slow member's silence nor the other's long wait counts against them.
    assert!(other.next_event(2 * session).unwrap().is_none());
    held.iter().for_each(|entry| slow.commit(entry).unwrap());
    let ConsumerEvent::Assigned(moved) = event(&other) else { panic!() };
    assert_eq!(moved.offset, Some(Offset(1)));

    topic.partition(moved.partition).unwrap().append("7").unwrap();
    let (began, stuck) = (Instant::now(), next(&other));
    let again = next(&slow);
    assert_eq!(number(&again), 7);
    slow.commit(&again).unwrap();
    assert!(began.elapsed() >= handler);
    assert_fails(other.commit(&stuck), ErrorKind::Conflict, "not this member's");
    assert!(matches!(event(&other), ConsumerEvent::Lost(_)));
    settle(&[&slow, &other], &[1, 1]);
}

#[test]
fn a_bad_commit_is_refused_with_its_cause_and_moves_nothing() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 1);
    fill(&topic.partition(0).unwrap(), 0..3, 1);
    let consumer = join(&topic);
    let entries = [next(&consumer), next(&consumer)];
    consumer.commit_offset("orders", 0, 2, "half").unwrap();
    assert_fails(consumer.commit_offset("orders", 0, 4, ""), ErrorKind::InvalidInput, "beyond");
    assert_fails(consumer.commit_offset("orders", 1, 0, ""), ErrorKind::Conflict, "orders/1");
    assert_fails(consumer.commit_offset("other", 0, 0, ""), ErrorKind::InvalidInput, "other");
    let long = "x".repeat(4097);
    assert_fails(consumer.commit_offset("orders", 0, 2, &long), ErrorKind::TooLarge, "4096");
    consumer.commit(&entries[0]).unwrap();
    let row = client.describe_group(GROUP).unwrap().partitions.remove(0);
    assert_eq!((row.offset, row.lag, &*row.metadata), (Some(Offset(2)), Some(1), "half"));

    for name in ["", "a\nb", &"x".repeat(256)] {
        assert_fails(topic.consume(name, &ConsumerOptions::new()), ErrorKind::InvalidInput, "name");
    }
    let hasty = ConsumerOptions::new().session_timeout(Duration::from_millis(1));
    assert_fails(topic.consume(GROUP, &hasty), ErrorKind::InvalidInput, "session_timeout");
    assert_fails(client.consume(GROUP, &["no"], &ConsumerOptions::new()), ErrorKind::NotALog, "no");
    assert_fails(client.describe_group("nobody"), ErrorKind::NotALog, "no group \"nobody\"");
    assert_fails(client.delete_topic("__groups"), ErrorKind::InvalidInput, "internal");
    assert_fails(
        client.topic("__groups").unwrap().append("x"),
        ErrorKind::InvalidInput,
        "internal",
    );

    client.delete_topic("orders").unwrap();
    let error = wait_for("the consumer learns of it", || consumer.next(MOMENT).err());
    assert!(error.kind() == ErrorKind::NotALog && error.to_string().contains("orders"), "{error}");
    consumer.close().unwrap();
    fill(&create(&client, "orders", 1).partition(0).unwrap(), 10..13, 1);
    assert_eq!(number(&next(&join(&client.topic("orders").unwrap()))), 10);
}

#[test]
fn members_come_and_go_while_the_coordinator_fails_over_and_only_uncommitted_entries_repeat() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 6);
    drop(join(&topic));
    // For each partition, how far it has been handled and how far committed.
    let ledger = &Mutex::new(BTreeMap::<u32, (u64, u64)>::new());
    let (is_done, url) = (&AtomicBool::new(false), &cluster.url());
    let work = |seed: u64| {
        let mut rng = fastrand::Rng::with_seed(seed);
        while !is_done.load(Ordering::Relaxed) {
            let client = Client::connect(url, crate::harness::options()).unwrap();
            let consumer = client.consume(GROUP, &["orders"], &ConsumerOptions::new()).unwrap();
            for _ in 0..rng.u32(..80) {
                let before = ledger.lock().unwrap().clone();
                let Some(entry) = consumer.next(MOMENT).unwrap() else { continue };
                let (index, offset) = (entry.partition, entry.offset().0);
                assert!(offset >= before.get(&index).map_or(0, |it| it.1), "{entry:?} repeats");
                let mut known = ledger.lock().unwrap();
                let (handled, _) = known.entry(index).or_default();
                assert!(offset <= *handled, "an entry before {entry:?} was skipped");
                *handled = (offset + 1).max(*handled);
                drop(known);
                if rng.u8(..4) > 0 && consumer.commit(&entry).is_ok() {
                    ledger
                        .lock()
                        .unwrap()
                        .entry(index)
                        .and_modify(|it| it.1 = it.1.max(offset + 1));
                }
            }
            // Without its connections, it is as good as killed.
            if rng.bool() { consumer.close().unwrap() } else { client.close() }
        }
    };
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    std::thread::scope(|scope| {
        let (_stop, handled) =
            (Stop(is_done), || ledger.lock().unwrap().values().map(|it| it.0).sum::<u64>());
        (0..3).for_each(|seed| drop(scope.spawn(move || work(seed))));
        for round in 0..4 {
            put(&topic, round * 300..(round + 1) * 300);
            wait_until("they are at it", || handled() > round * 300 + 50);
            let coordinator = leader_of(&client.topic("__groups").unwrap(), 0);
            cluster.kill(coordinator);
            wait_until("all is handled", || handled() == (round + 1) * 300);
            cluster.start(coordinator);
            client.wait_healthy().unwrap();
        }
    });
}

#[test]
fn retention_passes_a_group_which_then_fails_as_gone_unless_it_skips() {
    let cluster = Cluster::running(1, QUICK);
    let client = cluster.client();
    let options = TopicOptions::new().set("max_bytes", "8KiB").set("segment_bytes", "1KiB");
    let topic = client.create_topic("orders", &options).unwrap();
    let (log, consumer) = (topic.partition(0).unwrap(), join(&topic));
    log.append("0").unwrap();
    consumer.commit(&next(&consumer)).unwrap();
    consumer.close().unwrap();
    fill(&log, 1..200, 200);
    wait_until("old entries go", || log.first_offset().unwrap() > Offset(1));
    client.alter_topic("orders", &TopicOptions::new().set("max_bytes", "default")).unwrap();

    let strict = join(&topic);
    for _ in 0..2 {
        let error = strict.next(PATIENCE).unwrap_err();
        assert!(
            error.first_offset() > Some(Offset(1)) && error.to_string().contains("orders/0"),
            "{error}"
        );
    }
    strict.close().unwrap();
    assert_eq!(offsets(&client), [Some(1)]);
    let skipping = topic.consume(GROUP, &ConsumerOptions::new().skip_gone(true)).unwrap();
    assert_eq!(next(&skipping).offset(), log.first_offset().unwrap());
}

#[test]
fn a_group_that_began_at_the_end_stays_there_and_reads_new_partitions_from_their_start() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 1);
    fill(&topic.partition(0).unwrap(), 0..5, 1);
    let options = ConsumerOptions::new().start(GroupStart::End);
    topic.consume(GROUP, &options).unwrap().close().unwrap();
    fill(&topic.partition(0).unwrap(), 5..6, 1);
    let consumer = topic.consume(GROUP, &options).unwrap();
    assert_eq!(number(&next(&consumer)), 5);

    let grown = cluster.client().alter_topic("orders", &TopicOptions::new().partitions(3)).unwrap();
    (1..3).for_each(|index| drop(fill(&grown.partition(index).unwrap(), 10..11, 1)));
    let added = [next(&consumer), next(&consumer)].map(|it| (it.partition, it.offset().0));
    assert_eq!(BTreeSet::from(added), [(1, 0), (2, 0)].into());
}

#[test]
fn a_group_is_reset_or_deleted_only_without_members_and_expires_when_it_is_left_alone() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 2);
    for (index, time) in (0..2).flat_map(|index| (0..4).map(move |time| (index, time))) {
        topic
            .partition(index)
            .unwrap()
            .append(log_replica::Record::new(b"0").timestamp(time))
            .unwrap();
    }
    let consumer = topic.consume(GROUP, &ConsumerOptions::new().name("busy")).unwrap();
    let reset = |partition, to| client.reset_group(GROUP, "orders", partition, to);
    assert_fails(reset(None, GroupStart::End), ErrorKind::Conflict, "stop \"busy-");
    assert_fails(client.delete_group(GROUP), ErrorKind::Conflict, "while it has members");
    consumer.close().unwrap();
    assert_eq!(offsets(&client), [None, None]);

    reset(None, GroupStart::End).unwrap();
    reset(Some(1), GroupStart::Time(2)).unwrap();
    assert_fails(
        reset(None, GroupStart::Offset(Offset(5))),
        ErrorKind::InvalidInput,
        "beyond the end",
    );
    assert_fails(reset(Some(2), GroupStart::First), ErrorKind::NotALog, "no partition 2");
    topic.partition(1).unwrap().trim_before(1).unwrap();
    assert_fails(reset(None, GroupStart::Offset(Offset(0))), ErrorKind::Gone, "orders/1");
    assert_eq!(offsets(&client), [Some(4), Some(2)]);
    reset(None, GroupStart::First).unwrap();
    assert_eq!(offsets(&client), [Some(0), Some(1)]);
    client.delete_group(GROUP).unwrap();
    assert_fails(client.delete_group(GROUP), ErrorKind::NotALog, "no group");

    let brief = ConsumerOptions::new().expire_after(Duration::from_millis(1));
    let (staying, leaving) =
        (topic.consume("stays", &brief).unwrap(), topic.consume("goes", &brief).unwrap());
    leaving.close().unwrap();
    wait_until("it has expired", || {
        client.groups().unwrap().iter().map(|it| &it.name).eq(["stays"])
    });
    staying.commit(&next(&staying)).unwrap();
}

#[test]
fn after_a_partition_is_recovered_to_an_earlier_end_no_new_entry_is_skipped() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    cluster.grow(&client, 4, true);
    let topic =
        client.create_topic("orders", &TopicOptions::new().partitions(4).replicas(1)).unwrap();
    let index = (0..4).find(|&index| leader_of(&topic, index) == 4).unwrap() as u32;
    let log = topic.partition(index).unwrap();
    fill(&log, 0..10, 1);
    let (stopped, running) =
        (join(&topic), topic.consume("live", &ConsumerOptions::new()).unwrap());
    for consumer in [&stopped, &running] {
        (0..10).for_each(|_| drop(next(consumer)));
        consumer.commit_all().unwrap();
    }
    stopped.close().unwrap();

    // The only replica is lost, and the partition restarts empty.
    client.wait_healthy().unwrap();
    cluster.wipe(4);
    let restarted = wait_for("it is recovered", || {
        client.recover_partitions(Some("orders"), Some(index)).unwrap().pop()
    });
    assert_eq!(restarted.next_offset, Offset(0));
    let log = cluster.client().topic("orders").unwrap().partition(index).unwrap();
    fill(&log, 100..102, 1);
    assert_eq!(number(&next(&running)), 100);
    running.commit_all().unwrap();
    assert_eq!(
        client.describe_group("live").unwrap().partitions[index as usize].offset,
        Some(Offset(1))
    );
    // By now the new log is longer than the old one was.
    fill(&log, 102..120, 1);
    assert_eq!(offsets(&client)[index as usize], Some(0));
    assert_eq!(number(&next(&join(&cluster.client().topic("orders").unwrap()))), 100);
}

#[test]
fn drop_applied_waits_for_every_group_also_for_one_that_has_not_committed() {
    let cluster = Cluster::running(3, QUICK);
    let client = cluster.client();
    let options =
        TopicOptions::new().partitions(3).set("drop_applied", "true").set("segment_bytes", "1KiB");
    let topic = client.create_topic("orders", &options).unwrap();
    let logs = [0, 1, 2].map(|index| topic.partition(index).unwrap());
    let idle = topic.consume("idle", &ConsumerOptions::new()).unwrap();
    logs.iter().for_each(|log| drop(fill(log, 0..100, 200)));
    let eager = join(&topic);
    (0..300).for_each(|_| drop(next(&eager)));
    eager.commit_all().unwrap();
    for log in &logs {
        log.retain(&log_replica::Retention::new().drop_applied(true)).unwrap();
        assert_eq!(log.first_offset().unwrap(), Offset(0));
    }

    idle.close().unwrap();
    client.reset_group("idle", "orders", None, GroupStart::Offset(Offset(50))).unwrap();
    let starts = || logs.each_ref().map(|log| log.first_offset().unwrap().0);
    wait_until("what both have handled goes", || starts().iter().all(|start| *start > 0));
    assert!(starts().iter().all(|start| *start <= 50));
    client.delete_group("idle").unwrap();
    wait_until("the rest goes", || starts().iter().all(|start| *start > 50));
}

#[test]
fn the_offsets_follow_the_cluster_as_it_grows_restarts_and_shrinks() {
    let mut cluster = Cluster::running(1, QUICK);
    let client = cluster.client();
    let topic = create(&client, "orders", 1);
    fill(&topic.partition(0).unwrap(), 0..2, 1);
    let consumer = join(&topic);
    next(&consumer);
    // Enough for the groups' topic to be compacted.
    let long = "x".repeat(4000);
    (0..1200).for_each(|_| consumer.commit_offset("orders", 0, 1, &long).unwrap());
    let internal = client.topic("__groups").unwrap();
    wait_until("it is compacted", || {
        internal.partition(0).unwrap().stats().unwrap().bytes < 2 << 20
    });

    let replicas = || {
        client.wait_healthy().unwrap();
        internal.describe().unwrap().partitions[0].in_sync.len()
    };
    (2..=4).for_each(|id| cluster.grow(&client, id, false));
    wait_until("it has three replicas", || replicas() == 3);
    (1..=4).for_each(|id| cluster.kill(id));
    (1..=4).for_each(|id| cluster.start(id));
    consumer.commit(&next(&consumer)).unwrap();
    for id in [1, 2] {
        client.wait_healthy().unwrap();
        client.remove_member(id).unwrap();
        cluster.kill(id);
    }
    wait_until("it has two", || replicas() == 2);
    assert_eq!(offsets(&client), [Some(2)]);
}

#[test]
fn many_partitions_that_are_unavailable_hold_up_no_other() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    cluster.grow(&client, 4, true);
    let options = TopicOptions::new().partitions(96).replicas(1);
    let topic = client.create_topic("orders", &options).unwrap();
    client.wait_healthy().unwrap();
    let partitions = topic.describe().unwrap().partitions;
    let (lost, kept): (Vec<_>, Vec<_>) = partitions.iter().partition(|it| it.replicas[0].0 == 4);
    assert!(lost.len() > 20);
    // No answer holds two of these, so each partition has more to fetch when its node dies.
    for log in lost.iter().map(|it| topic.partition(it.partition).unwrap()) {
        (0..3).for_each(|_| _ = log.append(&vec![0; 600_000]).unwrap());
    }
    let consumer = join(&topic);
    next(&consumer);
    cluster.kill(4);
    while consumer.next(MOMENT).unwrap().is_some() {}

    topic.partition(kept[0].partition).unwrap().append("7").unwrap();
    while next(&consumer).partition != kept[0].partition {}
}

#[test]
fn a_deleted_topic_does_not_count_toward_a_groups_limit() {
    let cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let names = Vec::from_iter((0..101).map(|number| format!("topic{number}")));
    names.iter().for_each(|name| drop(create(&client, name, 1)));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let join = |names| client.consume(GROUP, names, &ConsumerOptions::new());
    join(&names[..100]).unwrap().close().unwrap();
    assert_fails(join(&names[100..]), ErrorKind::TooLarge, "100 topics");
    client.delete_topic(names[0]).unwrap();
    wait_until("there is room for one more", || join(&names[100..]).is_ok());
}
