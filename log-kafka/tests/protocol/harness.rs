//! A cluster in this process, and a connection that speaks through the `kafka-protocol` crate.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use log_replica::blocking::{Client, Node};
use log_replica::{ClientOptions, Config};
use tempfile::TempDir;
use tidelog_testkit::{PATIENCE, free_address, wait_for, wait_until};

pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

pub fn name(name: &str) -> TopicName {
    TopicName(text(name))
}

pub struct Cluster {
    pub nodes: BTreeMap<u64, Node>,
    /// For the nodes that start from now on.
    pub settings: Vec<(String, String)>,
    pub peers: BTreeMap<u64, String>,
    root: TempDir,
}

impl Cluster {
    pub fn plan(size: u64, settings: &[(&str, &str)]) -> Self {
        Self {
            nodes: BTreeMap::new(),
            settings: settings.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            peers: (1..=size).map(|id| (id, free_address())).collect(),
            root: TempDir::new().unwrap(),
        }
    }

    pub fn running(size: u64, settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::plan(size, settings);
        (1..=size).for_each(|id| cluster.start(id));
        for id in 1..=size {
            let mut connection = cluster.connect(id);
            wait_until("every broker is listed", || connection.brokers().len() as u64 == size);
        }
        cluster
    }

    pub fn dir(&self, id: u64) -> PathBuf {
        self.root.path().join(id.to_string())
    }

    /// Without a port for Kafka's clients.
    pub fn config(&self, id: u64) -> Config {
        let mut config = Config::new(self.dir(id)).id(id).peers(self.peers.clone());
        self.settings.iter().for_each(|(name, value)| config.set(name, value).unwrap());
        log_kafka::enable(config)
    }

    /// Its port for Kafka's clients is a new one each time.
    pub fn start(&mut self, id: u64) {
        self.nodes.insert(id, Node::serve(self.config(id).kafka("127.0.0.1:0")).unwrap());
    }

    /// Without a handover.
    pub fn kill(&mut self, id: u64) {
        self.nodes.remove(&id);
    }

    /// One of our own.
    pub fn client(&self) -> Client {
        let addresses = Vec::from_iter(self.peers.values().cloned()).join(",");
        Client::connect(&format!("tidelog://{addresses}"), ClientOptions::new().timeout(PATIENCE))
            .unwrap()
    }

    pub fn socket(&self, id: u64) -> TcpStream {
        let socket = TcpStream::connect(self.nodes[&id].kafka_address().unwrap()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        socket
    }

    pub fn connect(&self, id: u64) -> Connection {
        Connection::over(self.socket(id))
    }

    /// To the first node that runs.
    pub fn any(&self) -> Connection {
        self.connect(*self.nodes.keys().next().unwrap())
    }

    /// The running node that says that it leads a partition, once one does.
    pub fn leader(&self, topic: &str, partition: usize) -> u64 {
        let leads = |&id: &u64| {
            let found = self.connect(id).topic(topic).partitions;
            found.get(partition).is_some_and(|it| it.leader_id.0 as u64 == id)
        };
        wait_for("the partition has a leader", || self.nodes.keys().copied().find(leads))
    }
}

pub trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

pub struct Connection {
    pub stream: Box<dyn Stream>,
    sent: i32,
    received: i32,
}

impl Connection {
    pub fn over(stream: impl Stream + 'static) -> Self {
        Self { stream: Box::new(stream), sent: 0, received: 0 }
    }

    pub fn send_frame(&mut self, frame: &[u8]) {
        self.stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat()).unwrap();
    }

    /// `None` if the server has closed the connection.
    pub fn receive_frame(&mut self) -> Option<Bytes> {
        let mut length = [0; 4];
        if let Err(error) = self.stream.read_exact(&mut length) {
            assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "the server does not answer");
            return None;
        }
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.stream.read_exact(&mut frame).unwrap();
        Some(frame.into())
    }

    /// The next request as a frame's body.
    pub fn encode<R: Request>(&mut self, version: i16, request: &R) -> BytesMut {
        self.sent += 1;
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.sent)
            .with_client_id(Some(text("test")));
        let mut frame = BytesMut::new();
        header.encode(&mut frame, R::header_version(version)).unwrap();
        request.encode(&mut frame, version).unwrap();
        frame
    }

    pub fn send<R: Request>(&mut self, version: i16, request: &R) {
        let frame = self.encode(version, request);
        self.send_frame(&frame);
    }

    /// The next answer, which must be to a later request than the last was, and fill its frame.
    pub fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        let mut frame = self.receive_frame().expect("the server has closed the connection");
        let header =
            ResponseHeader::decode(&mut frame, R::Response::header_version(version)).unwrap();
        assert!((self.received + 1..=self.sent).contains(&header.correlation_id));
        self.received = header.correlation_id;
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert!(frame.is_empty(), "stray bytes after version {version} of answer {}", R::KEY);
        response
    }

    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request);
        self.receive::<R>(version)
    }

    /// The versions of a request that the server advertises.
    pub fn versions<R: Request>(&mut self) -> RangeInclusive<i16> {
        let apis = self.call(0, &ApiVersionsRequest::default()).api_keys;
        let api = apis.iter().find(|api| api.api_key == R::KEY).unwrap();
        api.min_version..=api.max_version
    }

    pub fn brokers(&mut self) -> Vec<i32> {
        let response = self.call(12, &MetadataRequest::default().with_topics(Some(Vec::new())));
        response.brokers.iter().map(|broker| broker.node_id.0).collect()
    }

    /// It makes no topic.
    pub fn topic(&mut self, topic: &str) -> MetadataResponseTopic {
        let topics = vec![MetadataRequestTopic::default().with_name(Some(name(topic)))];
        let request = MetadataRequest::default().with_topics(Some(topics));
        self.call(12, &request.with_allow_auto_topic_creation(false)).topics.remove(0)
    }

    /// Makes a topic with the default number of replicas.
    pub fn create(&mut self, topic: &str, partitions: i32, configs: &[(&str, &str)]) {
        let request = CreateTopicsRequest::default()
            .with_topics(vec![new_topic(topic, partitions, -1, configs)]);
        let created = self.call(7, &request).topics.remove(0);
        assert_eq!((created.error_code, created.error_message), (0, None));
    }
}

pub fn new_topic(
    topic: &str,
    partitions: i32,
    replicas: i16,
    configs: &[(&str, &str)],
) -> CreatableTopic {
    let config = |&(name, value): &(&str, &str)| {
        CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
    };
    CreatableTopic::default()
        .with_name(name(topic))
        .with_num_partitions(partitions)
        .with_replication_factor(replicas)
        .with_configs(configs.iter().map(config).collect())
}
