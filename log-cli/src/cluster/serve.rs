//! `tidelog serve`: runs a node until a signal or a failure stops it.

use std::convert::Infallible;
use std::io::IsTerminal;
use std::path::PathBuf;

use clap::Args;
use sd_notify::NotifyState;
use tidelog::Result;
use tidelog::cluster::{Config, Node};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::TlsArgs;
use crate::target::directory;

/// Where a node listens if it is given neither an address nor peers.
const DEFAULT_ADDRESS: &str = "127.0.0.1:7001";

/// The flags of `serve`. Their values are read by [`Config::set`], as a file's are.
#[derive(Debug, Args)]
pub struct Serve {
    /// The node's directory; a local log in it becomes the cluster's default log
    dir: PathBuf,
    /// This node's id among the peers
    #[arg(long, value_name = "N")]
    id: Option<String>,
    /// The address for peers and clients [default: this node's among the peers, or 127.0.0.1:7001]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// All members as others reach them; without it the node is a cluster of one
    #[arg(long, value_name = "1=ADDR,2=ADDR,...")]
    peers: Option<String>,
    /// This node's rack or zone; a partition's replicas go to different ones
    #[arg(long, value_name = "NAME")]
    zone: Option<String>,
    /// How long a node may be dead before its partitions are rebuilt on others [default: 10m]
    #[arg(long, value_name = "TIME")]
    replace_after: Option<String>,
    /// When an entry is committed [default: majority]
    #[arg(long, value_name = "majority|in-sync")]
    commit: Option<String>,
    /// Under in-sync, the fewest copies of a committed entry [default: a majority]
    #[arg(long, value_name = "N")]
    min_in_sync: Option<String>,
    /// How long a follower may trail and stay in sync [default: 10s]
    #[arg(long, value_name = "TIME")]
    max_lag: Option<String>,
    /// The size at which a segment is sealed [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    segment_bytes: Option<String>,
    /// Drop the oldest segments beyond this total size
    #[arg(long, value_name = "SIZE")]
    max_bytes: Option<String>,
    /// Drop segments older than this
    #[arg(long, value_name = "TIME")]
    max_age: Option<String>,
    /// Keep only the newest entry of each key
    #[arg(long)]
    compact: bool,
    /// Pack the default log's sealed segments; a topic has a setting of its own
    #[arg(long, value_name = "none|lz4|zstd")]
    compression: Option<String>,
    /// How long a peer may be silent before it counts as dead [default: 750ms]
    #[arg(long, value_name = "TIME")]
    failure_timeout: Option<String>,
    /// The size of a message of entries to a follower [default: 1MiB]
    #[arg(long, value_name = "SIZE")]
    fetch_bytes: Option<String>,
    /// What a new topic has unless it is told otherwise, such as partitions=6,max_age=7d
    #[arg(long, value_name = "KEY=VALUE,...")]
    topic_defaults: Option<String>,
    /// Where topics with local_bytes or local_age keep their history: s3://BUCKET/PREFIX or file:///PATH
    #[arg(long, value_name = "URL")]
    bucket: Option<String>,
    /// Serve Kafka's clients on this address
    #[arg(long, value_name = "ADDR", help_heading = "Kafka's clients")]
    kafka: Option<String>,
    /// Where they are told to find this node [default: the address of --kafka]
    #[arg(long, value_name = "HOST:PORT", help_heading = "Kafka's clients")]
    kafka_advertise: Option<String>,
    /// Whether they make a topic by using it [default: true]
    #[arg(long, value_name = "true|false", help_heading = "Kafka's clients")]
    auto_create_topics: Option<String>,
    /// Let them log in over TLS, as the users that `tidelog user` keeps in this file
    #[arg(long, value_name = "FILE", help_heading = "Kafka's clients")]
    users: Option<String>,
    /// Keep the cluster's records in etcd rather than in the nodes
    #[arg(long, value_name = "URL")]
    etcd: Option<String>,
    /// The authority of etcd's certificate [default: that of --tls-ca]
    #[arg(long, value_name = "FILE", help_heading = "Access to etcd")]
    etcd_tls_ca: Option<String>,
    /// The certificate to show etcd [default: the node's, or none with --etcd-tls-ca]
    #[arg(long, value_name = "FILE", help_heading = "Access to etcd")]
    etcd_tls_cert: Option<String>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", help_heading = "Access to etcd")]
    etcd_tls_key: Option<String>,
    /// The user to log in to etcd as
    #[arg(long, value_name = "NAME", help_heading = "Access to etcd")]
    etcd_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, value_name = "FILE", help_heading = "Access to etcd")]
    etcd_password_file: Option<String>,
    /// Serve /metrics, /livez and /readyz on this address
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// A TOML file of settings; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Which messages to show, such as debug or info,openraft=debug
    #[arg(long, env = "TIDELOG_LOG", value_name = "FILTER", default_value = "info")]
    log: Targets,
    #[command(flatten)]
    tls: TlsArgs,
}

impl Serve {
    fn config(&self) -> Result<Config> {
        let config = tidelog::kafka::enable(Config::new(directory(&self.dir)?));
        let mut config = tidelog::bucket::enable(config);
        TlsArgs::environment().configure(&mut config)?;
        if let Some(file) = &self.config {
            config.load(file)?;
        }
        self.tls.configure(&mut config)?;
        for (name, value) in [
            ("id", &self.id),
            ("listen", &self.listen),
            ("peers", &self.peers),
            ("zone", &self.zone),
            ("replace-after", &self.replace_after),
            ("commit", &self.commit),
            ("min-in-sync", &self.min_in_sync),
            ("max-lag", &self.max_lag),
            ("segment-bytes", &self.segment_bytes),
            ("max-bytes", &self.max_bytes),
            ("max-age", &self.max_age),
            ("compact", &self.compact.then(|| "true".to_owned())),
            ("compression", &self.compression),
            ("failure-timeout", &self.failure_timeout),
            ("fetch-bytes", &self.fetch_bytes),
            ("topic-defaults", &self.topic_defaults),
            ("bucket", &self.bucket),
            ("kafka", &self.kafka),
            ("kafka-advertise", &self.kafka_advertise),
            ("auto-create-topics", &self.auto_create_topics),
            ("users", &self.users),
            ("etcd", &self.etcd),
            ("etcd-tls-ca", &self.etcd_tls_ca),
            ("etcd-tls-cert", &self.etcd_tls_cert),
            ("etcd-tls-key", &self.etcd_tls_key),
            ("etcd-user", &self.etcd_user),
            ("etcd-password-file", &self.etcd_password_file),
            ("metrics", &self.metrics),
        ] {
            if let Some(value) = value {
                config.set(name, value)?;
            }
        }
        Ok(config.listen_by_default(DEFAULT_ADDRESS))
    }

    pub(super) fn run(self) -> Result<()> {
        let config = self.config()?;
        // openraft calls every missed heartbeat an error. The node reports what matters of that.
        let named = self.log.iter().any(|(target, _)| target.starts_with("openraft"));
        let filter =
            if named { self.log } else { self.log.with_target("openraft", LevelFilter::OFF) };
        let lines =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(named);
        let lines = lines.with_ansi(std::io::stderr().is_terminal()).log_internal_errors(false);
        let _ = tracing_subscriber::registry().with(lines.with_filter(filter)).try_init();

        // Every client takes descriptors, and the usual soft limit of 1024 is far below the hard one.
        if let Err(cause) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the limit on open files: {cause}");
        }

        tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
            let mut terminate = signal(SignalKind::terminate())?;
            let mut interrupt = signal(SignalKind::interrupt())?;
            let hangup = signal(SignalKind::hangup())?;
            let node = Node::serve(config).await?;
            // Ready means listening. To wait for a leader would make a node's start depend on its
            // peers, and systemd would kill those that came up first.
            if let Err(cause) = sd_notify::notify(&[NotifyState::Ready]) {
                tracing::warn!("cannot tell systemd at NOTIFY_SOCKET that the node is up: {cause}");
            }
            tokio::select! {
                never = reload_at(hangup, &node) => match never {},
                failed = node.stopped() => failed,
                _ = terminate.recv() => node.shutdown().await,
                _ = interrupt.recv() => node.shutdown().await,
            }
        })
    }
}

async fn reload_at(mut hangup: Signal, node: &Node) -> Infallible {
    while hangup.recv().await.is_some() {
        match node.reload_certificates().await {
            Ok(()) => tracing::info!("SIGHUP: any TLS files are reloaded; settings need a restart"),
            Err(error) => tracing::warn!("SIGHUP: keeping the TLS certificates in use: {error}"),
        }
    }
    std::future::pending().await
}
