//! Partitions follow the nodes.

use std::time::Duration;

use log_replica::blocking::{Client, Node};
use log_replica::{ErrorKind, NodeId, TopicOptions, TopicStart};
use tidelog_testkit::{PATIENCE, free_address, wait_until};

use super::{assert_holds, create, put};
use crate::harness::{Cluster, options};

/// Each node's replicas and leaders, once nothing is left to move.
fn spread(client: &Client) -> Vec<(usize, usize)> {
    let nodes = client.wait_healthy().unwrap().topics.unwrap().nodes;
    nodes.iter().map(|node| (node.replicas, node.leaders)).collect()
}

#[test]
fn one_node_grows_into_three() {
    let mut cluster = Cluster::running(1, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 6);
    put(&topic, 0..300);
    (2..=3).for_each(|id| cluster.grow(&client, id, false));
    client.alter_topic("orders", &TopicOptions::new().replicas(3)).unwrap();
    assert_eq!(spread(&client), [(6, 2); 3]);
    cluster.kill(1);
    put(&topic, 300..400);
    assert_holds(&topic, 0..400);
}

#[test]
fn new_nodes_take_their_share_and_a_leaving_one_is_drained() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 12);
    put(&topic, 0..500);
    let error = client.remove_member(1).unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains("add a node first"),
        "{error}"
    );

    cluster.grow(&client, 4, true);
    put(&topic, 500..1000);
    assert_eq!(spread(&client), [(9, 3); 4]);
    assert!(cluster.nodes[&4].status().unwrap().ready);
    assert_eq!(client.status().unwrap().replicas.len(), 3);

    cluster.grow(&client, 5, false);
    client.remove_member(1).unwrap();
    cluster.kill(1);
    assert_eq!(spread(&client), [(9, 3); 4]);
    assert!((2..=5).all(|id| cluster.partition_dirs(id, "orders-").len() == 9));
    client.remove_member(4).unwrap();
    cluster.kill(4);
    assert_eq!(spread(&client), [(12, 4); 3]);
    assert_holds(&topic, 0..1000);
}

#[test]
fn leaders_are_handed_over_at_a_shutdown_and_spread_again_after_it() {
    let mut cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    let topic = create(&client, "orders", 9);
    put(&topic, 0..100);
    assert_eq!(spread(&client), [(9, 3); 3]);
    cluster.nodes[&2].shutdown().unwrap();
    let partitions = topic.describe().unwrap().partitions;
    assert!(
        partitions.iter().all(|it| it.leader.is_some_and(|id| id != NodeId(2))),
        "{partitions:?}"
    );
    cluster.kill(2);
    cluster.start(2);
    assert_eq!(spread(&client), [(9, 3); 3]);
    assert_holds(&topic, 0..100);
}

#[test]
fn a_dead_nodes_replicas_are_rebuilt_and_it_drops_them_when_it_returns() {
    let mut cluster = Cluster::running(4, &[("replace_after", "1s")]);
    let client = cluster.client();
    let topic = create(&client, "orders", 8);
    put(&topic, 0..200);
    cluster.kill(4);
    wait_until("every partition has three replicas again", || {
        let partitions = topic.describe().unwrap().partitions;
        partitions.iter().all(|it| it.in_sync == [1, 2, 3].map(NodeId) && it.replicas == it.in_sync)
    });
    put(&topic, 200..300);
    cluster.start(4);
    assert_eq!(spread(&client), [(6, 2); 4]);
    assert!((1..=4).all(|id| cluster.partition_dirs(id, "orders-").len() == 6));
    assert_holds(&topic, 0..300);
}

#[test]
fn a_partition_has_one_replica_in_each_zone() {
    let zone = |id: u64| format!("rack-{}", id.min(3));
    let cluster =
        Cluster::custom(4, move |id, config| Node::serve(config.zone(zone(id)))).started();
    let client = cluster.client();
    let topic = create(&client, "orders", 6);
    client.wait_healthy().unwrap();
    for partition in topic.describe().unwrap().partitions {
        assert!(
            partition.replicas.iter().map(|id| zone(id.0)).eq((1..=3).map(zone)),
            "{partition:?}"
        );
    }
}

/// Its time limit is shorter than the wait after which it would look the nodes up in any case.
#[test]
fn a_reader_looks_the_nodes_up_again_once_none_answers() {
    let (mut cluster, next_address) = (Cluster::running(1, &[]), free_address());
    let client = Client::connect(&format!("{},{next_address}", cluster.url()), options()).unwrap();
    let topic = create(&client, "orders", 2).with_timeout(Duration::from_secs(4));
    let mut reader = topic.read(TopicStart::First).unwrap();

    cluster.kill(1);
    cluster.peers.insert(1, next_address.clone());
    cluster.start(1);
    wait_until("the topics know the new address", || {
        cluster
            .client()
            .status()
            .unwrap()
            .topics
            .is_some_and(|it| it.nodes[0].address == next_address)
    });
    put(&cluster.client().topic("orders").unwrap(), 0..1);
    assert!(reader.wait(PATIENCE).unwrap());
    assert_eq!(reader.next().unwrap().unwrap().value(), Some(&b"0"[..]));
}
