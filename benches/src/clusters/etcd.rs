//! etcd with its default settings, which sync before they acknowledge. Keys ascend.

use std::path::Path;
use std::process::Command;

use etcd_client::{Client, GetOptions};

use super::cluster::{Ports, Result, System};

pub struct Etcd(Client);

impl System for Etcd {
    const NAME: &str = "etcd";

    fn command(dir: &Path, node: usize, all: &[Ports]) -> Command {
        let url = |address: &str| format!("http://{address}");
        let members: Vec<_> =
            all.iter().enumerate().map(|(name, at)| format!("{name}={}", url(&at.peers))).collect();
        let (clients, peers) = (url(&all[node].clients), url(&all[node].peers));
        let mut command = Command::new("etcd");
        command.arg("--data-dir").arg(dir).args(["--name", &node.to_string()]);
        command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        command.args(["--initial-cluster", &members.join(",")]);
        command
    }

    async fn connect(node: usize, all: &[Ports]) -> Result<Self> {
        let mut client = Client::connect([&all[node].clients], None).await?;
        client.get("ready", None).await?;
        Ok(Self(client))
    }

    async fn leader(&self) -> Result<usize> {
        let mut client = self.0.clone();
        let (leader, list) = (client.status().await?.leader(), client.member_list().await?);
        if list.members().iter().any(|member| member.client_urls().is_empty()) {
            return Err("a member has not started".into());
        }
        let leader = list.members().iter().find(|member| member.id() == leader);
        Ok(leader.ok_or("no leader")?.name().parse()?)
    }

    async fn append(&self, index: u64, value: &'static [u8]) -> Result<()> {
        Ok(self.0.kv_client().put(index.to_be_bytes(), value, None).await.map(drop)?)
    }

    async fn replay(&self, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        const PAGE: u64 = 1000;
        let mut first = 0;
        loop {
            let range = GetOptions::new().with_range((first + PAGE).to_be_bytes());
            let page = self.0.kv_client().get(first.to_be_bytes(), Some(range)).await?;
            if page.kvs().is_empty() {
                return Ok(());
            }
            page.kvs().iter().for_each(|pair| visit(pair.value()));
            first += PAGE;
        }
    }
}
