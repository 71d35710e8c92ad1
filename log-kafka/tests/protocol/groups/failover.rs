use log_replica::TopicOptions;
use log_replica::blocking::Node;
use tidelog_testkit::{free_address, wait_until};

use super::*;

#[test]
fn members_and_offsets_survive_the_coordinator_and_no_node_ever_says_that_there_is_no_offset() {
    let mut cluster = Cluster::running(3, &[]);
    cluster.any().create("orders", 2, &[]);
    let mut it = cluster.connect(coordinator(&cluster));
    let classic = it.join_alone(GROUP);
    let joined = it.call(1, &subscribe("new", "one", &["orders"]));
    let consumer = Member { group: id("new"), id: text("one"), epoch: joined.member_epoch };
    for offset in 1..=2 {
        let node = coordinator(&cluster);
        let (mut it, mut other) = (cluster.connect(node), cluster.connect(node % 3 + 1));
        assert_eq!(
            [&classic, &consumer].map(|member| it.commit(member, "orders", offset)),
            [None; 2]
        );
        assert_eq!(other.beat(&classic), Some(NotCoordinator));
        cluster.kill(node);

        wait_until("another node has the offset", || {
            cluster.nodes.keys().any(|&id| match cluster.connect(id).committed(GROUP, "orders") {
                Ok(found) => {
                    assert_eq!(found, offset);
                    true
                }
                Err(error) => {
                    assert!(error.is_retriable(), "{error}");
                    false
                }
            })
        });
        let mut it = cluster.connect(coordinator(&cluster));
        assert_eq!(it.beat(&classic), None);
        assert_eq!(it.call(5, &classic.sync(&[])).assignment, assignment(&[0, 1]));
        let beat = it.call(1, &consumer.consumer_heartbeat());
        assert_eq!((partitions_in(&beat), beat.member_epoch), (None, consumer.epoch));
        assert_eq!(it.groups(), [GROUP, "new"]);
        if offset == 1 {
            cluster.start(node);
            cluster.client().wait_healthy().unwrap();
        }
    }
}

#[test]
fn an_offset_from_before_a_recovery_is_lowered_to_where_the_partition_was_cut() {
    let cluster = Cluster::running(3, &[]);
    let (client, address) = (cluster.client(), free_address());
    coordinator(&cluster);
    let mut peers = cluster.peers.clone();
    peers.insert(4, address.clone());
    let fourth = Node::serve(cluster.config(4).peers(peers)).unwrap();
    client.add_topics_only_member(4, &address).unwrap();
    client.wait_healthy().unwrap();
    // It holds nothing yet, so it is given the new partition.
    let topic = client.create_topic("orders", &TopicOptions::new().replicas(1)).unwrap();
    topic.append("lost").unwrap();
    assert_eq!(cluster.any().topic("orders").partitions[0].replica_nodes, [BrokerId(4)]);
    let commit = |offset| {
        let outsider = Member::outsider(GROUP);
        at_coordinator(&cluster, |it| it.commit(&outsider, "orders", offset).map_or(Ok(()), Err))
    };
    let committed = || at_coordinator(&cluster, |it| it.committed(GROUP, "orders"));
    commit(1);

    drop(fourth);
    wait_for("it is recovered", || {
        client.recover_partitions(Some("orders"), Some(0)).unwrap().pop()
    });
    let topic = cluster.client().topic("orders").unwrap();
    (0..3).for_each(|_| _ = topic.append("new").unwrap());
    assert_eq!(committed(), 0);
    commit(2);
    assert_eq!(committed(), 2);
}

/// Follows the coordinator as a client does. Leaders are balanced anew when nodes come and go.
fn at_coordinator<T>(
    cluster: &Cluster,
    ask: impl Fn(&mut Connection) -> Result<T, ResponseError>,
) -> T {
    wait_for("the coordinator answers", || match ask(&mut cluster.connect(coordinator(cluster))) {
        Err(NotCoordinator | CoordinatorLoadInProgress | CoordinatorNotAvailable) => None,
        answer => Some(answer.unwrap()),
    })
}
