//! Each node is this program again, which runs it as `tidelog serve` does.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use log_replica::{Client, ClientOptions, Config, Node};

use super::cluster::{Ports, Result, System};

pub struct Tidelog(pub Client);

/// Runs a node until it is killed. The arguments are its directory, then names and values.
pub fn serve(arguments: &[String]) {
    let open = |url: &str| Ok(Arc::new(log_bucket::Bucket::open(url)?) as _);
    let mut config = Config::new(&arguments[0]).open_bucket(Arc::new(open));
    for [name, value] in arguments[1..].as_chunks().0 {
        config.set(name, value).unwrap();
    }
    let config = log_kafka::enable(config);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { Node::serve(config).await?.stopped().await }).unwrap();
}

impl System for Tidelog {
    const NAME: &str = "tidelog";

    fn command(dir: &Path, node: usize, all: &[Ports]) -> Command {
        let peers: Vec<_> = (1..).zip(all).map(|(id, at)| format!("{id}={}", at.clients)).collect();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("--node").arg(dir);
        command.args(["id", &(node + 1).to_string(), "peers", &peers.join(",")]);
        command
    }

    async fn connect(node: usize, all: &[Ports]) -> Result<Self> {
        let url = format!("tidelog://{}", all[node].clients);
        Ok(Self(Client::connect(&url, ClientOptions::new()).await?))
    }

    async fn leader(&self) -> Result<usize> {
        Ok(self.0.wait_healthy().await?.leader.ok_or("no leader")?.0 as usize - 1)
    }

    async fn append(&self, _: u64, value: &'static [u8]) -> Result<()> {
        Ok(self.0.append(value).await.map(drop)?)
    }

    /// The client retries by itself.
    async fn append_through_failover(&self, index: u64, value: &'static [u8]) {
        self.append(index, value).await.unwrap();
    }

    async fn replay(&self, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let mut reader = self.0.read(..).await?;
        while let Some(entry) = reader.next().await {
            visit(entry?.value().ok_or("a tombstone")?);
        }
        Ok(())
    }
}
