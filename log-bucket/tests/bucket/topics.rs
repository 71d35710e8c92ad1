//! A cluster's topics in a bucket.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use log_bucket::Bucket;
use log_replica::blocking::Node;
use log_replica::{Config, ConsumerOptions, TopicOptions};
use log_segment::{ErrorKind, Offset, Record, Retention};
use tidelog_testkit::{PATIENCE, flip_byte, segment_files, wait_for, wait_until};

use crate::cluster::{Cluster, Store, fill, in_bucket, leader_of, read};
use crate::faulty::{Fault, Faulty};
use crate::fixture::assert_fails;

#[test]
fn every_replica_evicts_and_serves_all_and_a_wiped_one_takes_only_the_local_part() {
    let store = Store::new();
    let mut cluster = Cluster::start(3, &store);
    let client = cluster.client();
    let topic = client.create_topic("orders", &in_bucket()).unwrap();
    let log = topic.partition(0).unwrap();
    for round in 1..=3 {
        fill(&log, 200);
        // The next leader goes on where this one has got to.
        cluster.restart(leader_of(&topic));
        cluster.await_evicted("orders-0-", 200 * round);
    }
    assert_eq!((read(&log), log.offset_at(71).unwrap()), (0..600, Offset(8)));
    assert_eq!(topic.describe().unwrap().partitions[0].first_offset, Offset(0));
    store.await_published("orders/0", 0..600);

    client.wait_healthy().unwrap();
    let follower = leader_of(&topic) % 3 + 1;
    cluster.wipe(follower);
    // It could not evict what it had taken.
    cluster.faulty.set(|_| Some(Fault::Refused));
    cluster.restart(follower);
    cluster.await_evicted("orders-0-", 600);
    cluster.faulty.set(|_| None);
    client.wait_healthy().unwrap();
    let copy = log_bucket::enable(log_segment::Options::new()).read_only(true);
    let copy = copy.open(cluster.dir(follower, "orders-0-").unwrap()).unwrap();
    assert_eq!(crate::fixture::read_log(&copy).unwrap(), 0..600);
}

#[test]
fn o3_an_outage_shows_and_a_hung_bucket_holds_up_neither_appends_nor_the_tail() {
    let store = Store::new();
    let cluster = Cluster::start(1, &store);
    let client = cluster.client();
    let log = client.create_topic("orders", &in_bucket()).unwrap().partition(0).unwrap();
    fill(&log, 200);
    cluster.await_evicted("orders-0-", 200);
    store.await_published("orders/0", 0..200);
    let lag = || client.status().unwrap().topics.unwrap().bucket_lag_bytes.unwrap();

    cluster.faulty.set(|_| Some(Fault::Refused));
    fill(&log, 200);
    cluster.await_warning("planted fault");
    wait_until("the lag shows", || lag() >= 200_000);
    assert!(cluster.on_disk(1, "orders-0-").unwrap().start <= 200);
    client.wait_healthy().unwrap();

    let (release, hung) = mpsc::channel::<()>();
    let (on_call, calls) = mpsc::channel();
    cluster.faulty.set(move |_| (on_call.send(()), hung.recv(), None).2);
    std::thread::scope(|scope| {
        let readers = Vec::from_iter((0..20).map(|_| {
            let log = cluster.client().topic("orders").unwrap().partition(0).unwrap();
            scope.spawn(move || log.get(0).unwrap().unwrap().offset())
        }));
        // The readers and the upload may all wait for the same fetch.
        calls.recv_timeout(PATIENCE).unwrap();
        fill(&log, 200);
        assert_eq!(log.read(200..600).unwrap().map(Result::unwrap).count(), 400);
        wait_until("the lag grows", || lag() >= 400_000);
        drop(release);
        readers.into_iter().for_each(|it| assert_eq!(it.join().unwrap(), Offset(0)));
    });
    cluster.await_evicted("orders-0-", 600);
    wait_until("all is well", || lag() == 0 && client.status().unwrap().warnings.is_empty());
    assert_eq!(read(&log), 0..600);
}

#[test]
fn an_idle_cluster_makes_no_request() {
    let store = Store::new();
    let cluster = Cluster::start(3, &store);
    let client = cluster.client();
    let log = client.create_topic("orders", &in_bucket()).unwrap().partition(0).unwrap();
    fill(&log, 200);
    store.await_published("orders/0", 0..200);
    cluster.await_evicted("orders-0-", 200);
    let clock = client.create_topic("clock", &TopicOptions::new().set("max_age", "3s")).unwrap();
    // A topic outside the bucket expires meanwhile, so every timer has had its turn.
    let expire = || {
        let end = clock.append("tick").unwrap().offset + 1;
        wait_until("it expires", || clock.describe().unwrap().partitions[0].first_offset == end);
        cluster.faulty.calls()
    };
    assert_eq!(expire(), expire());
}

#[test]
fn trims_retention_and_deletion_reach_the_bucket_and_the_name_can_be_used_again_at_once() {
    let store = Store::new();
    let cluster = Cluster::start(3, &store);
    let client = cluster.client();
    let log = client.create_topic("orders", &TopicOptions::new()).unwrap().partition(0).unwrap();
    fill(&log, 200);
    client.alter_topic("orders", &in_bucket()).unwrap();
    fill(&log, 200);
    cluster.await_evicted("orders-0-", 400);
    let alter = |name, value| client.alter_topic("orders", &TopicOptions::new().set(name, value));
    assert_fails(alter("compact", "true"), ErrorKind::InvalidInput, "fixed");
    let leave = in_bucket().set("local_bytes", "default").set("upload_interval", "default");
    assert_fails(client.alter_topic("orders", &leave), ErrorKind::InvalidInput, "cannot leave");

    log.trim_before(10).unwrap();
    store.await_published("orders/0", 10..400);
    log.cursor("slow").unwrap().commit(10).unwrap();
    log.retain(&Retention::new().max_bytes(0)).unwrap();
    assert_eq!(read(&log), 10..400);
    log.cursor("slow").unwrap().delete().unwrap();
    alter("max_age", "1s").unwrap();
    store.await_published("orders/0", 400..400);
    wait_until("the packs have gone", || store.packs("orders").is_empty());

    alter("max_age", "default").unwrap();
    fill(&log, 200);
    store.await_published("orders/0", 400..600);
    let old = store.packs("orders");
    client.delete_topic("orders").unwrap();
    fill(&client.create_topic("orders", &in_bucket()).unwrap().partition(0).unwrap(), 8);
    store.await_published("orders/0", 0..8);
    assert!(!old.iter().any(|pack| pack.exists()));
    client.delete_topic("orders").unwrap();
    client.wait_healthy().unwrap();
    assert_fails(store.published("orders/0"), ErrorKind::NotALog, "deleted");
    assert!(store.packs("orders").is_empty());
}

#[test]
fn an_only_replica_is_mended_from_the_bucket() {
    let store = Store::new();
    let mut cluster = Cluster::start(1, &store);
    let options = in_bucket().set("local_bytes", "1GiB");
    let log = cluster.client().create_topic("orders", &options).unwrap().partition(0).unwrap();
    // The client merges appends that wait, so one fill of 200 may make only two segments.
    (0..10).for_each(|_| fill(&log, 20));
    store.await_published("orders/0", 0..200);
    cluster.nodes.clear();
    flip_byte(&segment_files(&cluster.dir(1, "orders-0-").unwrap())[2], 2000).unwrap();
    cluster.restart(1);
    let log = cluster.client().topic("orders").unwrap().partition(0).unwrap();
    wait_until("it reads whole", || log.read(..).unwrap().all(|entry| entry.is_ok()));
    assert_eq!(read(&log), 0..200);
}

#[test]
fn o7_a_restore_brings_back_entries_settings_cursors_and_groups_and_shuts_the_old_cluster_out() {
    let store = Store::new();
    let old = Cluster::start(3, &store);
    let client = old.client();
    let topic = client.create_topic("orders", &in_bucket().partitions(2)).unwrap();
    let state = client.create_topic("state", &in_bucket().set("compact", "true")).unwrap();
    client.create_topic("scratch", &TopicOptions::new()).unwrap();
    let log = topic.partition(0).unwrap();
    fill(&log, 400);
    log.trim_before(4).unwrap();
    log.cursor("billing").unwrap().commit(30).unwrap();
    for number in 0..300u32 {
        let value = vec![number as u8; 1000];
        drop(state.submit(Record::new(&value).key(&[number as u8 % 3])).unwrap());
    }
    state.append(Record::new(b"last").key(b"k")).unwrap();
    let consumer = topic.consume("mailer", &ConsumerOptions::new()).unwrap();
    let seen = std::iter::repeat_with(|| consumer.next(PATIENCE).unwrap().unwrap());
    let seen = seen.take(46).last().unwrap();
    consumer.commit(&seen).unwrap();
    consumer.close().unwrap();
    let is_published = |name: &str| {
        let own = client.topic(name).unwrap().partition(0).unwrap();
        let bucket = log_bucket::open(&format!("{}/{name}/0", store.url()));
        bucket.is_ok_and(|it| {
            (it.first_offset(), it.high_watermark(), it.cursors().unwrap())
                == (
                    own.first_offset().unwrap(),
                    own.high_watermark().unwrap(),
                    own.cursors().unwrap(),
                )
        })
    };
    wait_until("all is published", || {
        ["orders", "state", "__groups"].into_iter().all(is_published)
    });

    // The tail is lost, though a reader has seen it.
    old.faulty.set(|_| Some(Fault::Refused));
    (0..10).for_each(|_| _ = log.append("lost").unwrap());
    let epoch = log.status().unwrap().epoch;

    let new = Cluster::start(1, &store);
    new.await_warning("belongs to another cluster");
    let (client, before) = (new.client(), store.packs("orders"));
    client.create_topic("orders", &in_bucket()).unwrap().append("early").unwrap();
    assert_fails(client.restore(&store.url()), ErrorKind::Conflict, "\"orders\" of its own");
    client.delete_topic("orders").unwrap();
    assert_fails(
        client.restore(&(store.url() + "/other")),
        ErrorKind::InvalidInput,
        "started with",
    );
    client.wait_healthy().unwrap();
    assert_eq!(store.packs("orders"), before);

    let is_pack = |key: &str| key.contains("orders") && key.ends_with(".pack");
    new.faulty.set(move |key| is_pack(key).then_some(Fault::Refused));
    for _ in 0..2 {
        let restored = client.restore(&store.url()).unwrap();
        let ends =
            restored.iter().map(|it| (&*it.topic, it.partition, it.next_offset.0, it.replicas));
        assert!(ends.eq([("orders", 0, 400, 1), ("orders", 1, 0, 1), ("state", 0, 301, 1)]));
    }
    new.faulty.set(|_| None);
    let topic = client.topic("orders").unwrap();
    let restored = topic.partition(0).unwrap();
    assert_eq!(topic.describe().unwrap().settings["local_bytes"], "40960");
    assert_eq!((read(&restored), client.topics().unwrap().len()), (4..400, 2));
    assert_eq!(restored.cursors().unwrap(), [("billing".to_owned(), Offset(30))]);
    assert!(restored.status().unwrap().epoch.0 > epoch.0 + 60_000);
    let consumer = topic.consume("mailer", &ConsumerOptions::new()).unwrap();
    assert_eq!(consumer.next(PATIENCE).unwrap().unwrap().offset(), Offset(50));
    let state = client.topic("state").unwrap().partition(0).unwrap();
    assert_eq!(state.get(299).unwrap().unwrap().value(), Some(&[299u32 as u8; 1000][..]));
    assert_eq!(new.on_disk(1, "state-0-"), Some(0..301));

    old.faulty.set(|_| None);
    old.await_warning("belongs to another cluster");
    old.client().delete_topic("orders").unwrap();
    old.client().wait_healthy().unwrap();
    fill(&restored, 200);
    store.await_published("orders/0", 4..600);
    assert_eq!(read(&restored), 4..600);
}

#[test]
fn a_restore_that_is_cut_short_at_any_call_can_be_run_again() {
    let store = Store::new();
    let old = Cluster::start(1, &store);
    let topic = old.client().create_topic("orders", &in_bucket().partitions(2)).unwrap();
    fill(&topic.partition(1).unwrap(), 200);
    store.await_published("orders/1", 0..200);
    drop(old);

    let new = Cluster::start(3, &store);
    let client = new.client();
    for crash_at in 0.. {
        let mut calls = 0..;
        new.faulty.set(move |_| (calls.next() >= Some(crash_at)).then_some(Fault::Unanswered));
        if client.with_timeout(Duration::from_millis(300)).restore(&store.url()).is_ok() {
            assert!(crash_at > 4);
            break;
        }
    }
    new.faulty.set(|_| None);
    let log = client.topic("orders").unwrap().partition(1).unwrap();
    fill(&log, 100);
    store.await_published("orders/1", 0..300);
    assert_eq!(read(&log), 0..300);
}

#[test]
fn o9_a_recovery_goes_on_from_the_bucket_if_that_has_more_than_the_survivor() {
    let store = Store::new();
    let mut cluster = Cluster::start(3, &store);
    let client = cluster.client();
    let log = client.create_topic("orders", &in_bucket()).unwrap().partition(0).unwrap();
    fill(&log, 100);
    cluster.await_evicted("orders-0-", 100);
    cluster.nodes.remove(&3);
    fill(&log, 200);
    store.await_published("orders/0", 0..300);
    cluster.nodes.clear();
    (1..=2).for_each(|id| std::fs::remove_dir_all(cluster.dir(id, "orders-0-").unwrap()).unwrap());
    (1..=3).for_each(|id| cluster.restart(id));

    let recovered = client.recover_partitions(Some("orders"), Some(0)).unwrap();
    assert_eq!((recovered[0].from_bucket, recovered[0].next_offset), (true, Offset(300)));
    client.wait_healthy().unwrap();
    let log = cluster.client().topic("orders").unwrap().partition(0).unwrap();
    fill(&log, 200);
    cluster.await_evicted("orders-0-", 500);
    assert_eq!(read(&log), 0..500);
}

#[test]
fn a_node_with_a_wrong_bucket_or_none_is_named_and_starts_no_second_history() {
    let (store, other) = (Store::new(), Store::new());
    let mut cluster = Cluster::start(3, &store);
    let client = cluster.client();
    let log = client.create_topic("orders", &in_bucket()).unwrap().partition(0).unwrap();
    fill(&log, 200);
    cluster.await_evicted("orders-0-", 200);
    cluster.nodes.remove(&3);
    cluster.nodes.insert(3, Node::serve(cluster.config(3).bucket(other.url())).unwrap());
    cluster.await_warning("correct its --bucket");
    cluster.await_warning("give all the same");
    assert_eq!(std::fs::read_dir(other.path()).unwrap().count(), 0);

    let dir = tempfile::tempdir().unwrap();
    let alone = || Config::new(dir.path()).listen("127.0.0.1:0");
    assert_fails(Node::serve(alone().bucket(store.url())), ErrorKind::InvalidInput, "enable");
    let node = Node::serve(alone()).unwrap();
    assert_fails(
        node.client().create_topic("a", &in_bucket()),
        ErrorKind::InvalidInput,
        "--bucket",
    );
}

#[test]
fn a_replica_whose_manifest_was_rebuilt_finds_its_history_again_and_does_not_delete_it() {
    let store = Store::new();
    let mut cluster = Cluster::start(1, &store);
    let log = cluster.client().create_topic("orders", &in_bucket()).unwrap().partition(0).unwrap();
    fill(&log, 200);
    log.trim_before(8).unwrap();
    cluster.await_evicted("orders-0-", 200);
    cluster.nodes.clear();
    let dir = cluster.dir(1, "orders-0-").unwrap();
    std::fs::remove_file(dir.join("manifest")).unwrap();
    log_segment::repair(&dir, None, true, &log_segment::Options::new()).unwrap();
    cluster.restart(1);
    fill(&log, 100);
    store.await_published("orders/0", 8..300);
    assert_eq!(read(&log), 8..300);
}

#[test]
fn a_replica_that_has_lost_the_entries_after_its_history_does_not_delete_that() {
    let store = Store::new();
    let mut cluster = Cluster::start(1, &store);
    let log = cluster.client().create_topic("orders", &in_bucket()).unwrap().partition(0).unwrap();
    fill(&log, 200);
    store.await_published("orders/0", 0..200);
    cluster.await_evicted("orders-0-", 200);
    cluster.faulty.set(|_| Some(Fault::Refused));
    let dir = cluster.dir(1, "orders-0-").unwrap();
    let is_late =
        |file: &PathBuf| file.file_name().unwrap().to_str() > Some(&format!("{:020}", 201));
    wait_until("a segment starts after the bucket's end", || {
        fill(&log, 20);
        segment_files(&dir).iter().any(is_late)
    });
    fill(&log, 4);
    cluster.nodes.clear();
    let lost =
        segment_files(&dir).into_iter().filter(|it| !is_late(it)).chain([dir.join("manifest")]);
    lost.for_each(|file| std::fs::remove_file(file).unwrap());
    log_segment::repair(&dir, None, true, &log_segment::Options::new()).unwrap();
    cluster.faulty.set(|_| None);
    cluster.restart(1);
    fill(&log, 4);
    cluster.await_warning("the bucket ends at 200");
    assert_eq!(store.published("orders/0").unwrap(), 0..200);

    let start = log.first_offset().unwrap();
    log.trim_before(start).unwrap();
    store.await_published("orders/0", start.0..log.next_offset().unwrap().0);
}

#[test]
fn a_node_that_sees_another_store_at_the_same_url_is_named_and_evicts_nothing() {
    let (store, other) = (Store::new(), Store::new());
    let mut cluster = Cluster::start(3, &store);
    let client = cluster.client();
    let topic = client.create_topic("orders", &in_bucket()).unwrap();
    let odd = leader_of(&topic) % 3 + 1;
    let (objects, _) = Faulty::over(&Bucket::open(&other.url()).unwrap());
    let config = cluster
        .config(odd)
        .open_bucket(Arc::new(move |url| Ok(Arc::new(Bucket::over(objects.clone(), url)))));
    cluster.nodes.remove(&odd);
    let _node = Node::serve(config).unwrap();
    cluster.await_warning("do not see the same bucket");
    // The others evict twice, so it has had its turn.
    for end in [200, 400] {
        fill(&topic.partition(0).unwrap(), 200);
        cluster.await_evicted("orders-0-", end);
    }
    wait_until("it has all", || cluster.on_disk(odd, "orders-0-") == Some(0..400));
}

#[test]
fn nothing_counts_as_applied_until_the_groups_have_been_restored_too() {
    let store = Store::new();
    let old = Cluster::start(1, &store);
    let topic =
        old.client().create_topic("jobs", &in_bucket().set("drop_applied", "true")).unwrap();
    let consumer = topic.consume("slow", &ConsumerOptions::new()).unwrap();
    let log = topic.partition(0).unwrap();
    fill(&log, 200);
    consumer.commit(&consumer.next(PATIENCE).unwrap().unwrap()).unwrap();
    consumer.close().unwrap();
    log.cursor("fast").unwrap().commit(200).unwrap();
    let groups = old.client().topic("__groups").unwrap().partition(0).unwrap();
    let open = |name| log_bucket::open(&format!("{}/{name}/0", store.url()));
    wait_until("all is published", || {
        open("jobs").is_ok_and(|it| it.cursors().unwrap() == [("fast".to_owned(), Offset(200))])
            && open("__groups")
                .is_ok_and(|it| it.high_watermark() == groups.high_watermark().unwrap())
    });
    drop(old);

    let new = Cluster::start(1, &store);
    let client = new.client();
    new.faulty.set(|key| key.contains("__groups").then_some(Fault::Refused));
    let log = wait_for("the topic is back", || {
        client.with_timeout(Duration::from_millis(500)).restore(&store.url()).unwrap_err();
        client.topic("jobs").ok()?.partition(0).ok()
    });
    let hasty = log.with_timeout(Duration::from_secs(3));
    hasty.retain(&Retention::new().drop_applied(true)).unwrap_err();
    new.faulty.set(|_| None);
    client.restore(&store.url()).unwrap();
    let consumer = client.topic("jobs").unwrap().consume("slow", &ConsumerOptions::new()).unwrap();
    assert_eq!(consumer.next(PATIENCE).unwrap().unwrap().offset(), Offset(1));
}

#[test]
fn a_restore_finishes_the_deletion_of_an_earlier_topic_of_the_same_name() {
    let store = Store::new();
    let old = Cluster::start(1, &store);
    let client = old.client();
    fill(&client.create_topic("orders", &in_bucket()).unwrap().partition(0).unwrap(), 100);
    store.await_published("orders/0", 0..100);
    old.faulty.set(|key| key.contains("orders/0").then_some(Fault::Refused));
    client.delete_topic("orders").unwrap();
    let topic = client.create_topic("orders", &in_bucket().partitions(2)).unwrap();
    fill(&topic.partition(1).unwrap(), 8);
    store.await_published("orders/1", 0..8);
    // The deed lists the topics in the order in which they were made.
    client.create_topic("later", &in_bucket()).unwrap();
    wait_until("the deed has them", || {
        let deed = std::fs::read(store.path().join("__cluster")).unwrap();
        deed.windows(5).any(|it| it == b"later")
    });
    drop(old);

    let restored = Cluster::start(1, &store).client().restore(&store.url()).unwrap();
    let ends = restored.iter().map(|it| (&*it.topic, it.partition, it.next_offset.0));
    assert!(ends.eq([("later", 0, 0), ("orders", 0, 0), ("orders", 1, 8)]), "{restored:?}");
}

#[test]
fn quiet_partitions_are_published_once_their_topic_is_given_a_local_limit() {
    let store = Store::new();
    let cluster = Cluster::start(1, &store);
    let client = cluster.client();
    let topic = client.create_topic("orders", &TopicOptions::new().partitions(16)).unwrap();
    (0..16).for_each(|index| fill(&topic.partition(index).unwrap(), 4));
    client.alter_topic("orders", &in_bucket()).unwrap();
    (0..16).for_each(|index| store.await_published(&format!("orders/{index}"), 0..4));
}
