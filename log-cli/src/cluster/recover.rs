//! `tidelog recover`: the way out after a quorum is lost for good. It does nothing without consent.

use std::path::PathBuf;

use clap::Args;
use tidelog::Result;
use tidelog::cluster::blocking::Client;

use crate::target::{Access, cluster_url};
use crate::terminal::{invalid, say};

/// The flags of `recover`.
#[derive(Debug, Args)]
pub struct Recover {
    /// The directory of a stopped node, to make it the only voter; or tidelog://HOST:PORT[/TOPIC[/N]],
    /// to restart the partitions there that have no leader
    target: PathBuf,
    /// Agree to lose whatever was committed without the copies that are left
    #[arg(long)]
    accept_loss: bool,
    #[command(flatten)]
    access: Access,
}

impl Recover {
    pub(super) fn run(self) -> Result<()> {
        let url = cluster_url(&self.target)?;
        if !self.accept_loss {
            let lost = match url {
                Some(_) => "a partition committed without the nodes that are up",
                None => "the cluster committed without this node",
            };
            return Err(invalid(format!(
                "recovering loses every entry that {lost}: bring a quorum back if you can, or else \
                 give --accept-loss"
            )));
        }
        let Some(url) = url else { return tidelog::cluster::recover(self.target).map(say) };
        let client = Client::unconnected(&url.cluster(), self.access.client()?)?;
        let recovered = client.recover_partitions(url.topic.as_deref(), url.partition)?;
        if recovered.is_empty() {
            say("no partition needed recovering");
        }
        recovered.into_iter().for_each(say);
        Ok(())
    }
}
