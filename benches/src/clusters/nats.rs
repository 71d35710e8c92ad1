//! One JetStream stream of three replicas, in files. With its default settings NATS acknowledges
//! before it syncs.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use async_nats::jetstream::consumer::pull::OrderedConfig;
use async_nats::jetstream::{self, Context, stream};
use futures_util::TryStreamExt;

use super::cluster::{Ports, Result, System};

const STREAM: &str = "log";

pub struct Nats(Context);

impl System for Nats {
    const NAME: &str = "NATS, unsynced";

    fn command(dir: &Path, node: usize, all: &[Ports]) -> Command {
        let routes: Vec<_> = all.iter().map(|at| format!("nats://{}", at.peers)).collect();
        let (host, port) = all[node].clients.split_once(':').unwrap();
        let mut command = Command::new("nats-server");
        command.arg("--jetstream").arg("--store_dir").arg(dir);
        command.args(["--name", &node.to_string(), "--addr", host, "--port", port]);
        command.args(["--cluster_name", "bench", "--cluster", &routes[node]]);
        command.args(["--routes", &routes.join(",")]);
        command
    }

    async fn connect(node: usize, all: &[Ports]) -> Result<Self> {
        let context = jetstream::new(async_nats::connect(&all[node].clients).await?);
        let config = stream::Config { name: STREAM.into(), num_replicas: 3, ..Default::default() };
        context.get_or_create_stream(config).await?;
        Ok(Self(context))
    }

    async fn leader(&self) -> Result<usize> {
        let stream = self.0.get_stream(STREAM).await?;
        let cluster = stream.cached_info().cluster.as_ref().ok_or("no cluster")?;
        if cluster.replicas.iter().filter(|replica| replica.current).count() < 2 {
            return Err("a replica is behind".into());
        }
        Ok(cluster.leader.as_ref().ok_or("no leader")?.parse()?)
    }

    async fn append(&self, _: u64, value: &'static [u8]) -> Result<()> {
        Ok(self.0.publish(STREAM, value.into()).await?.await.map(drop)?)
    }

    async fn replay(&self, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        // After a failover the cluster may still lack the leader that makes consumers.
        let mut attempts = 0..20;
        let (count, mut messages) = loop {
            let opened = tokio::time::timeout(Duration::from_secs(3), async {
                let stream = self.0.get_stream(STREAM).await?;
                let consumer = stream.create_consumer(OrderedConfig::default()).await?;
                Result::Ok((stream.cached_info().state.messages, consumer.messages().await?))
            });
            match opened.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Err(_) if attempts.next().is_some() => {
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
                opened => break opened?,
            }
        };
        for _ in 0..count {
            visit(&messages.try_next().await?.ok_or("the stream ended early")?.payload);
        }
        Ok(())
    }
}
