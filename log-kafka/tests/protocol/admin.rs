//! Topics and their settings, under Kafka's names.

use std::collections::BTreeMap;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use log_replica::TopicOptions;
use tidelog_testkit::wait_until;

use crate::batches::batch;
use crate::harness::{Cluster, Connection, name, new_topic, text};

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;

fn pairs(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

impl Connection {
    /// Those that are not at their default.
    fn configs(&mut self, version: i16, kind: i8, name: &str) -> BTreeMap<String, String> {
        let resource = DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name));
        let request = DescribeConfigsRequest::default()
            .with_resources(vec![resource])
            .with_include_synonyms(true);
        let result = self.call(version, &request).results.remove(0);
        assert_eq!(result.error_code, 0);
        let set = result.configs.into_iter().filter(|it| it.config_source != 5);
        set.map(|it| (it.name.to_string(), it.value.unwrap().to_string())).collect()
    }

    /// The error code and its message.
    pub fn alter(
        &mut self,
        version: i16,
        topic: &str,
        (name, operation, value): (&str, i8, &str),
    ) -> (i16, String) {
        use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
        let config =
            AlterableConfig::default().with_name(text(name)).with_config_operation(operation);
        let resource =
            AlterConfigsResource::default().with_resource_type(2).with_resource_name(text(topic));
        let resource = resource.with_configs(vec![config.with_value(Some(text(value)))]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let result = self.call(version, &request).responses.remove(0);
        (result.error_code, result.error_message.unwrap_or_default().to_string())
    }
}

fn ours(cluster: &Cluster, topic: &str) -> BTreeMap<String, String> {
    cluster.client().topic(topic).unwrap().describe().unwrap().settings
}

#[test]
fn every_version_of_metadata_makes_a_topic_that_is_ready_and_has_the_defaults() {
    let cluster =
        Cluster::running(1, &[("topic_defaults", "partitions=2, Max-Age=1h"), ("zone", "z")]);
    let (mut connection, address) = (cluster.any(), cluster.nodes[&1].kafka_address().unwrap());
    for version in connection.versions::<MetadataRequest>() {
        let topic = format!("t{version}");
        let asked = vec![MetadataRequestTopic::default().with_name(Some(name(&topic))); 2];
        let response =
            connection.call(version, &MetadataRequest::default().with_topics(Some(asked)));
        assert_eq!(
            (response.brokers[0].host.as_str(), response.brokers[0].port),
            ("127.0.0.1", address.port().into())
        );
        assert_eq!(response.topics.len(), 1);
        wait_until("it is led", || {
            connection.topic(&topic).partitions.iter().filter(|it| it.leader_id.0 == 1).count() == 2
        });
        assert_eq!(connection.configs(4, 2, &topic), pairs(&[("retention.ms", "3600000")]));
    }
    assert_eq!(
        [connection.topic("missing").error_code, connection.topic("a b").error_code],
        [3, 17]
    );
    assert_eq!(connection.configs(4, 4, "1")["num.partitions"], "2");
    let metadata = connection.call(12, &MetadataRequest::default().with_topics(None));
    for version in connection.versions::<DescribeClusterRequest>() {
        let described = connection.call(version, &DescribeClusterRequest::default());
        assert_eq!(
            (Some(described.cluster_id), described.controller_id.0),
            (metadata.cluster_id.clone(), 1)
        );
        assert_eq!(described.brokers[0].rack, Some(text("z")));
    }
    let ours =
        cluster.client().create_topic("ours", &TopicOptions::new()).unwrap().describe().unwrap();
    assert_eq!((ours.partitions.len(), ours.settings), (2, pairs(&[("max_age", "1h")])));
}

#[test]
fn making_topics_on_first_use_can_be_turned_off_and_the_address_can_be_another() {
    let cluster =
        Cluster::running(1, &[("auto_create_topics", "false"), ("kafka_advertise", "[::1]:9")]);
    let asked = vec![MetadataRequestTopic::default().with_name(Some(name("t")))];
    let response = cluster.any().call(12, &MetadataRequest::default().with_topics(Some(asked)));
    assert_eq!((response.topics[0].error_code, cluster.client().topics().unwrap().len()), (3, 0));
    assert_eq!((response.brokers[0].host.as_str(), response.brokers[0].port), ("::1", 9));
}

#[test]
fn a_topic_that_can_never_be_made_on_first_use_is_refused_for_good() {
    let cluster = Cluster::running(1, &[("topic_defaults", "replicas=3")]);
    let asked = vec![MetadataRequestTopic::default().with_name(Some(name("t")))];
    let response = cluster.any().call(12, &MetadataRequest::default().with_topics(Some(asked)));
    assert_eq!(response.topics[0].error_code, 44, "POLICY_VIOLATION");
}

#[test]
fn topics_are_made_grown_and_deleted_in_every_version_and_each_node_knows_at_once() {
    let cluster = Cluster::running(3, &[]);
    let (mut connection, mut other) = (cluster.connect(1), cluster.connect(3));
    let grows = connection.versions::<CreatePartitionsRequest>().cycle();
    let deletes = connection.versions::<DeleteTopicsRequest>();
    for ((create, grow), delete) in
        connection.versions::<CreateTopicsRequest>().zip(grows).zip(deletes)
    {
        let request = CreateTopicsRequest::default().with_topics(vec![new_topic("t", 2, 2, &[])]);
        assert_eq!(
            connection.call(create, &request.clone().with_validate_only(true)).topics[0].error_code,
            0
        );
        assert_eq!(
            [(); 2].map(|()| connection.call(create, &request).topics[0].error_code),
            [0, 36]
        );
        let more = CreatePartitionsTopic::default()
            .with_name(name("t"))
            .with_count(3)
            .with_assignments(None);
        let request = CreatePartitionsRequest::default().with_topics(vec![more]);
        assert_eq!(
            [(); 2].map(|()| connection.call(grow, &request).results[0].error_code),
            [0, 37]
        );
        let topic = other.topic("t");
        assert_eq!(
            Vec::from_iter(topic.partitions.iter().map(|it| it.replica_nodes.len())),
            [2; 3]
        );

        let (request, gone) = match delete {
            6 => (
                DeleteTopicsRequest::default()
                    .with_topics(vec![DeleteTopicState::default().with_topic_id(topic.topic_id)]),
                100,
            ),
            _ => (DeleteTopicsRequest::default().with_topic_names(vec![name("t")]), 3),
        };
        assert_eq!(
            [(); 2].map(|()| connection.call(delete, &request).responses[0].error_code),
            [0, gone]
        );
        assert_eq!(other.topic("t").error_code, 3);
    }
    let bad = [
        new_topic("a/b", 1, 1, &[]),
        new_topic("__x", 1, 1, &[]),
        new_topic("p", 0, 1, &[]),
        new_topic("r", 1, 4, &[]),
    ];
    let response = connection.call(7, &CreateTopicsRequest::default().with_topics(bad.into()));
    assert_eq!(Vec::from_iter(response.topics.iter().map(|it| it.error_code)), [17, 17, 37, 38]);
}

#[test]
fn settings_read_back_as_they_were_given_and_are_ours_underneath() {
    let cluster = Cluster::running(1, &[]);
    let (mut connection, longest) = (cluster.any(), &"t".repeat(249));
    let given = [
        ("cleanup.policy", "compact,delete"),
        ("compression.type", "lz4"),
        ("delete.retention.ms", "9223372036854775807"),
        ("max.message.bytes", "16777216"),
        ("message.timestamp.type", "LogAppendTime"),
        ("min.compaction.lag.ms", "9223372036854775807"),
        ("min.insync.replicas", "1"),
        ("retention.bytes", "-1"),
        ("retention.ms", "9223372036854775807"),
        ("segment.bytes", "1048576"),
        ("segment.ms", "9223372036854775807"),
    ];
    connection.create(
        longest,
        1,
        &[&given[..], &[("flush.ms", "5"), ("remote.storage.enable", "false")]].concat(),
    );
    assert_eq!(connection.produce(longest, batch(&["v"])), (0, 0));
    for version in connection.versions::<DescribeConfigsRequest>() {
        assert_eq!(connection.configs(version, 2, longest), pairs(&given));
    }
    assert_eq!(ours(&cluster, longest).len(), 9);

    for version in connection.versions::<AlterConfigsRequest>() {
        use alter_configs_request::{AlterConfigsResource, AlterableConfig};
        let value = format!("{}000", version + 1);
        let config = AlterableConfig::default()
            .with_name(text("retention.ms"))
            .with_value(Some(text(&value)));
        let resource =
            AlterConfigsResource::default().with_resource_type(2).with_resource_name(text(longest));
        let request = AlterConfigsRequest::default()
            .with_resources(vec![resource.with_configs(vec![config])]);
        assert_eq!(connection.call(version, &request).responses[0].error_code, 0);
        assert_eq!(ours(&cluster, longest), pairs(&[("max_age", &format!("{}s", version + 1))]));
    }
}

#[test]
fn retention_waits_unused_while_the_policy_is_only_compact() {
    let cluster = Cluster::running(1, &[("topic_defaults", "max_age=1h")]);
    let mut connection = cluster.any();
    connection.create("t", 1, &[("cleanup.policy", "compact")]);
    assert_eq!(ours(&cluster, "t"), pairs(&[("compact", "true")]));
    assert_eq!(connection.alter(0, "t", ("retention.ms", SET, "5000")).0, 0);
    assert_eq!(ours(&cluster, "t"), pairs(&[("compact", "true")]));
    assert_eq!(connection.alter(1, "t", ("cleanup.policy", APPEND, "delete")).0, 0);
    assert_eq!(ours(&cluster, "t"), pairs(&[("compact", "true"), ("max_age", "5s")]));
    assert_eq!(connection.alter(1, "t", ("retention.ms", DELETE, "")).0, 0);
    assert_eq!(ours(&cluster, "t"), pairs(&[("compact", "true")]), "and not the default's hour");
    assert_eq!(connection.alter(1, "t", ("retention.ms", SET, "5000")).0, 0);
    cluster.client().create_topic("ours", &TopicOptions::new().set("compact", "true")).unwrap();
    assert_eq!(ours(&cluster, "ours"), pairs(&[("compact", "true")]));

    // A change by our own names wins, and wakes no limit that was unused.
    assert_eq!(connection.alter(1, "t", ("cleanup.policy", SET, "compact")).0, 0);
    cluster.client().alter_topic("t", &TopicOptions::new().set("max_bytes", "9")).unwrap();
    assert_eq!(
        connection.configs(4, 2, "t"),
        pairs(&[("cleanup.policy", "compact,delete"), ("retention.bytes", "9")])
    );
    assert_eq!(connection.alter(1, "t", ("segment.ms", SET, "1000")).0, 0);
    assert_eq!(
        ours(&cluster, "t"),
        pairs(&[("compact", "true"), ("max_bytes", "9"), ("segment_age", "1s")])
    );
}

#[test]
fn min_insync_replicas_above_a_majority_is_kept_or_refused() {
    let mut cluster = Cluster::running(3, &[]);
    let mut connection = cluster.any();
    connection.create("two", 1, &[("min.insync.replicas", "2")]);
    connection.create("all", 1, &[("min.insync.replicas", "3")]);
    assert_eq!(ours(&cluster, "two"), pairs(&[]));
    assert_eq!(ours(&cluster, "all"), pairs(&[("commit", "in-sync"), ("min_in_sync", "3")]));
    let (error, message) = connection.alter(1, "two", ("min.insync.replicas", SET, "3"));
    assert!(error == 40 && message.contains("make a new one"), "{message}");

    cluster.client().wait_healthy().unwrap();
    let leader = cluster.leader("all", 0);
    cluster.kill(1 + leader % 3);
    let request = crate::batches::produce("all", batch(&["v"])).with_timeout_ms(300);
    let answer = crate::batches::produced(cluster.connect(leader).call(12, &request));
    assert!([6, 7, 19].contains(&answer.error_code), "{answer:?}");
}
