//! The settings of a node.

mod bucket;
mod etcd;
pub(crate) mod kafka;
pub(crate) mod text;
pub(crate) mod topic;
mod units;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use log_core::Limits;
use log_segment::{Compaction, Compression, Error, ErrorKind, Options, Result, Retention};

use self::bucket::{BucketSettings, OpenPrefix};
pub(crate) use self::etcd::{EtcdAccess, Password};
use self::kafka::KafkaSettings;
use self::topic::Shape;
use crate::net::address;
use crate::protocol::{self, CommitRule, NodeId};
use crate::{ClientOptions, Coordinator, Security};

/// The settings of a [`Node`](crate::Node).
///
/// The common ones have a method each. [`Config::set`] takes every setting by name, as text, and
/// [`Config::load`] reads them from a TOML file.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) dir: PathBuf,
    id: Option<u64>,
    listen: Option<String>,
    /// Its id and peers are filled in when the node starts.
    pub(crate) protocol: protocol::Config,
    pub(crate) store: Options,
    pub(crate) limits: Limits,
    tls: [Option<PathBuf>; 3],
    insecure: bool,
    pub(crate) etcd: Option<String>,
    pub(crate) etcd_prefix: String,
    pub(crate) etcd_access: EtcdAccess,
    pub(crate) coordinator: Option<Arc<dyn Coordinator>>,
    pub(crate) metrics: Option<String>,
    pub(crate) max_connections: usize,
    pub(crate) max_handshakes: usize,
    pub(crate) handshake_timeout: Duration,
    pub(crate) in_flight_bytes: usize,
    pub(crate) checkpoint_entries: u64,
    pub(crate) checkpoint_bytes: u64,
    pub(crate) client: ClientOptions,
    pub(crate) zone: Option<String>,
    pub(crate) replace_after: Duration,
    pub(crate) topic_defaults: Shape,
    pub(crate) kafka: KafkaSettings,
    pub(crate) bucket: BucketSettings,
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Config {
    /// A node that keeps its files in `dir`. It needs at least [`Self::listen`], for a cluster of
    /// one, or [`Self::id`] and [`Self::peers`].
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            id: None,
            listen: None,
            protocol: protocol::Config::new(NodeId(1), BTreeMap::new()),
            store: Options::new(),
            limits: Limits::default(),
            tls: [None, None, None],
            insecure: false,
            etcd: None,
            etcd_prefix: "tidelog".into(),
            etcd_access: EtcdAccess::default(),
            coordinator: None,
            metrics: None,
            max_connections: 900,
            max_handshakes: 64,
            handshake_timeout: crate::net::handshake::HANDSHAKE_TIMEOUT,
            in_flight_bytes: 32 << 20,
            checkpoint_entries: 100_000,
            checkpoint_bytes: 256 << 20,
            client: ClientOptions::new(),
            zone: None,
            replace_after: Duration::from_secs(600),
            topic_defaults: Shape::default(),
            kafka: KafkaSettings::default(),
            bucket: BucketSettings::default(),
        }
    }

    /// This node's id among its peers.
    pub fn id(self, id: u64) -> Self {
        Self { id: Some(id), ..self }
    }

    /// The address to listen on. Default: this node's address among the peers.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: Some(address.into()), ..self }
    }

    /// The address to listen on if there is neither one nor peers so far. Unstable.
    #[doc(hidden)]
    pub fn listen_by_default(self, address: &str) -> Self {
        let has_address = self.listen.is_some() || !self.protocol.peers.is_empty();
        if has_address { self } else { self.listen(address) }
    }

    /// The members as others reach them, this one too. They only form or find the cluster; after
    /// that the stored membership counts.
    pub fn peers<A: Into<String>>(mut self, peers: impl IntoIterator<Item = (u64, A)>) -> Self {
        self.protocol.peers = peers.into_iter().map(|(id, at)| (NodeId(id), at.into())).collect();
        self
    }

    /// The rack or zone that this node is in. A partition's replicas go to different ones.
    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: Some(zone.into()), ..self }
    }

    /// How long a node may be dead before its partitions are rebuilt on others. Default: 10 min.
    pub fn replace_after(self, replace_after: Duration) -> Self {
        Self { replace_after, ..self }
    }

    /// Serves Kafka's clients at this address. The config must also pass through
    /// `tidelog::kafka::enable`, which adds the code for that.
    pub fn kafka(mut self, address: impl Into<String>) -> Self {
        self.kafka.listen = Some(address.into());
        self
    }

    /// Supplies what speaks Kafka's protocol. Unstable: for `log-kafka`.
    #[doc(hidden)]
    pub fn kafka_frontend(mut self, open: crate::gateway::OpenFrontend) -> Self {
        self.kafka.frontend = Some(open);
        self
    }

    /// Keeps the history of topics with `local_bytes` or `local_age` at `s3://BUCKET/PREFIX` or
    /// `file:///PATH`. The config must also pass through `tidelog::bucket::enable`, which adds the
    /// code for that.
    pub fn bucket(mut self, url: impl Into<String>) -> Self {
        self.bucket.url = Some(url.into());
        self
    }

    /// Says how to reach a bucket. Unstable.
    #[doc(hidden)]
    pub fn open_bucket(mut self, open: OpenPrefix) -> Self {
        self.bucket.open = Some(open);
        self
    }

    /// TLS, or leave to do without it beyond loopback.
    pub fn security(self, security: Security) -> Self {
        let tls = security.files.map_or([None, None, None], |files| files.map(Some));
        Self { tls, insecure: security.insecure, ..self }
    }

    /// The commit rule of a cluster that this node forms.
    pub fn commit(mut self, rule: CommitRule) -> Self {
        self.protocol.commit = rule;
        self
    }

    /// How long a peer may be silent before it counts as dead.
    pub fn failure_timeout(mut self, timeout: Duration) -> Self {
        self.protocol.failure_timeout = timeout;
        self
    }

    /// The size at which a segment is sealed.
    pub fn segment_bytes(self, bytes: u64) -> Self {
        Self { store: self.store.segment_bytes(bytes), ..self }
    }

    /// With any codec, this node packs the sealed segments of its copy of the default log. That
    /// copy remembers it. A topic has a setting of its own.
    pub fn compression(self, compression: Compression) -> Self {
        Self { store: self.store.compression(compression), ..self }
    }

    /// Which segments to drop. By default none are.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.protocol.retention = Some(retention);
        self
    }

    /// Keeps only the newest entry of each key.
    pub fn compaction(mut self, compaction: Compaction) -> Self {
        self.protocol.compaction = Some(compaction);
        self
    }

    /// Saves the state machine after this many entries or this many bytes, whichever is first.
    pub fn checkpoint_every(self, entries: u64, bytes: u64) -> Self {
        Self { checkpoint_entries: entries, checkpoint_bytes: bytes, ..self }
    }

    /// Keeps the cluster's records here rather than in openraft.
    pub fn coordinator(self, coordinator: Arc<dyn Coordinator>) -> Self {
        Self { coordinator: Some(coordinator), ..self }
    }

    pub(crate) fn checked_security(&self) -> Result<Security> {
        let [ca, cert, key] = self.tls.clone();
        Security::from_settings(ca, cert, key, self.insecure)
    }

    /// Checks everything that needs no I/O, fills in the id, and returns the address to listen on.
    pub(crate) fn check(&mut self) -> Result<String> {
        let peers = &self.protocol.peers;
        self.protocol.id = NodeId(match self.id {
            Some(id) => id,
            None if peers.is_empty() => 1,
            None => return Err(invalid("with peers, a node needs its own id: give --id")),
        });
        let listen = match (&self.listen, peers.get(&self.protocol.id)) {
            (_, None) if !peers.is_empty() => {
                let id = self.protocol.id;
                return Err(invalid(format!("the peers must list this node, {id}, too")));
            }
            (Some(listen), _) | (None, Some(listen)) => listen.clone(),
            (None, None) => {
                return Err(invalid("a node needs an address: give --listen HOST:PORT"));
            }
        };
        for address in peers.values().chain([&listen]).chain(&self.metrics) {
            address::host(address)?;
        }
        if self.etcd.is_some() && self.coordinator.is_some() {
            return Err(invalid("give either etcd or a coordinator of your own, not both"));
        }
        self.kafka.check(self.protocol.id, self.tls[0].is_some())?;
        self.bucket.check(&self.topic_defaults)?;
        self.etcd_access.check(self.etcd.as_deref())?;
        let is_zone =
            |it: &String| (1..=64).contains(&it.len()) && it.bytes().all(|b| b.is_ascii_graphic());
        if !self.zone.iter().all(is_zone) {
            return Err(invalid("a zone is 1 to 64 letters, digits and signs, without spaces"));
        }
        if self.checkpoint_entries == 0 || self.checkpoint_bytes == 0 {
            return Err(invalid("checkpoint_entries and checkpoint_bytes must be above zero"));
        }
        Ok(listen)
    }
}
