//! Prometheus metrics, and the probes for liveness and readiness, over plain HTTP.

mod usage;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::usage::Usage;
use super::Host;
use crate::net::handshake::Listener;
use crate::protocol::{ReplicaStatus, Role, Status};

const OPEN_SCRAPES: usize = 16;
const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What the host measures. The rest comes from the protocol's status at each scrape.
pub(super) struct Measures {
    pub sync_seconds: Histogram,
    pub commit_seconds: Histogram,
    pub connections: Gauge,
    pub rejected_connections: Counter,
}

impl Default for Measures {
    fn default() -> Self {
        let latency = || Histogram::new(exponential_buckets(0.000_05, 2.0, 18));
        let (connections, rejected_connections) = Default::default();
        Self {
            sync_seconds: latency(),
            commit_seconds: latency(),
            connections,
            rejected_connections,
        }
    }
}

fn render(host: &Host, usage: &Usage, status: &Status) -> String {
    let mut registry = Registry::with_prefix("tidelog");
    let applied = host.default_log.applied().ok().filter(|_| host.config.protocol.state_machine);
    for (name, help, value) in [
        ("first_offset", "The low-water mark", Some(status.first_offset.0)),
        (
            "high_watermark",
            "The offset after the last committed entry",
            Some(status.high_watermark.0),
        ),
        ("next_offset", "The end of this node's log", Some(status.next_offset.0)),
        ("applied_offset", "The offset after the last applied entry", applied.map(u64::from)),
        ("epoch", "The newest epoch known", Some(status.epoch.0)),
        ("is_leader", "Whether this node leads", Some((status.role == Role::Leader).into())),
        ("has_leader", "Whether this node knows a leader", Some(status.leader.is_some().into())),
        ("ready", "What the readiness probe says", Some(status.ready.into())),
        (
            "in_flight_bytes",
            "Unanswered client requests",
            Some(host.budgets.in_flight_bytes() as u64),
        ),
    ] {
        if let Some(value) = value {
            registry.register(name, help, ConstGauge::new(value.cast_signed()));
        }
    }
    if let Some(report) = host.topics.report() {
        for (name, help, value) in [
            ("partitions", "How many this node holds", report.replicas),
            ("partitions_led", "How many of them it leads", report.leads),
            ("partitions_without_leader", "How many of them have no leader", report.without_leader),
            (
                "partitions_under_replicated",
                "How many that it leads lack a replica",
                report.under_replicated,
            ),
            ("partitions_moving", "How many that it leads are being moved", report.moving),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        if report.bucket.is_some() {
            let help = "How much the bucket lacks of the partitions that this node leads";
            let lag = ConstGauge::new(report.bucket_lag_bytes.cast_signed());
            registry.register("bucket_lag_bytes", help, lag);
            let help = "How many uses of the bucket are failing";
            registry.register(
                "bucket_failures",
                help,
                ConstGauge::new(report.bucket_failures as i64),
            );
        }
    }
    if let Some(seconds) = host.credentials.seconds_left() {
        let help = "Until the TLS certificate in use expires";
        registry.register("certificate_expiry_seconds", help, ConstGauge::new(seconds));
    }
    usage.register(&mut registry, status.high_watermark);
    for (name, value) in status.counters.iter() {
        registry.register(name, "Since this node started", ConstCounter::new(value));
    }
    let mut per_replica = |name, help, value: &dyn Fn(&ReplicaStatus) -> f64| {
        let family =
            Family::<[(&str, u64); 1], Gauge<f64, std::sync::atomic::AtomicU64>>::default();
        for replica in status.replicas.iter().filter(|_| status.role == Role::Leader) {
            family.get_or_create(&[("replica", replica.id.0)]).set(value(replica));
        }
        registry.register(name, help, family);
    };
    per_replica("replica_lag_entries", "How far it is behind the leader", &|replica| {
        (status.next_offset - replica.next_offset) as f64
    });
    per_replica("replica_lag_seconds", "Since it last caught up", &|replica| {
        replica.lag.as_secs_f64()
    });
    per_replica("replica_in_sync", "Whether it is in sync", &|replica| replica.in_sync.into());
    per_replica("replica_reachable", "Whether it is heard from", &|replica| {
        replica.reachable.into()
    });
    let Measures { sync_seconds, commit_seconds, connections, rejected_connections } =
        &host.measures;
    registry.register("sync_seconds", "One sync of the log", sync_seconds.clone());
    registry.register(
        "commit_seconds",
        "From an append's arrival to its answer",
        commit_seconds.clone(),
    );
    registry.register("connections", "Open client connections", connections.clone());
    registry.register(
        "rejected_connections",
        "Closed for a fault or a limit",
        rejected_connections.clone(),
    );
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

async fn page(host: &Host, usage: &Usage, path: &str) -> (&'static str, &'static str, String) {
    const DOWN: &str = "503 Service Unavailable";
    let path = path.split('?').next();
    if path == Some("/metrics") {
        usage.refresh(host).await;
    }
    let Ok(Ok(status)) = timeout(Duration::from_secs(2), host.status()).await else {
        return (DOWN, TEXT, "the node does not respond\n".into());
    };
    match path {
        Some("/metrics") => ("200 OK", OPEN_METRICS, render(host, usage, &status)),
        Some("/readyz") if !status.ready => {
            (DOWN, TEXT, status.problem.unwrap_or_else(|| "not ready".into()) + "\n")
        }
        Some("/livez" | "/healthz" | "/readyz") => ("200 OK", TEXT, "ok\n".into()),
        _ => ("404 Not Found", TEXT, "try /metrics, /livez or /readyz\n".into()),
    }
}

async fn attend(host: &Host, usage: &Usage, mut socket: TcpStream) -> io::Result<()> {
    let mut received = Vec::new();
    let (head_only, (status, kind, body)) = loop {
        if received.len() > 16 << 10 || socket.read_buf(&mut received).await? == 0 {
            return Ok(());
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match (request.parse(&received), request.method, request.path) {
            (Ok(httparse::Status::Partial), ..) => {}
            (Ok(_), Some(method @ ("GET" | "HEAD")), Some(path)) => {
                break (method == "HEAD", page(host, usage, path).await);
            }
            _ => break (false, ("400 Bad Request", TEXT, "only GET is served here\n".into())),
        }
    };
    let (length, body) = (body.len(), if head_only { "" } else { &body });
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\
         Connection: close\r\n\r\n{body}"
    );
    socket.write_all(response.as_bytes()).await
}

pub(in crate::node) async fn run(host: Arc<Host>, listener: Listener) {
    let (mut scrapes, usage) = (JoinSet::new(), Arc::new(Usage::default()));
    let mut order = std::collections::VecDeque::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        while scrapes.try_join_next().is_some() {}
        let (host, usage) = (host.clone(), usage.clone());
        let scrape =
            async move { timeout(Duration::from_secs(5), attend(&host, &usage, socket)).await };
        order.retain(|open: &tokio::task::AbortHandle| !open.is_finished());
        order.push_back(scrapes.spawn(scrape));
        // Idle connections must not keep a probe out, or the node would be restarted for them.
        if order.len() > OPEN_SCRAPES
            && let Some(oldest) = order.pop_front()
        {
            oldest.abort();
        }
    }
}
