//! `tidelog restore`: the way home when every node is gone.

use clap::Args;
use serde_json::json;
use tidelog::Result;
use tidelog::cluster::RestoredPartition;

use super::Cluster;
use crate::terminal::{counted, print, say, table};

/// The flags of `restore`.
#[derive(Debug, Args)]
pub struct Restore {
    /// The old cluster's --bucket, which the new one must have been started with too
    bucket: String,
    #[command(flatten)]
    cluster: Cluster,
    /// Print one JSON list
    #[arg(long)]
    json: bool,
}

impl Restore {
    pub(super) fn run(self) -> Result<()> {
        let restored = self.cluster.client()?.restore(&self.bucket)?;
        if self.json {
            return print(json!(restored));
        }
        let row = |it: &RestoredPartition| {
            let RestoredPartition { partition, replicas, first_offset, next_offset, .. } = it;
            let (first, next) = (first_offset.to_string(), next_offset.to_string());
            [it.topic.clone(), partition.to_string(), replicas.to_string(), first, next]
        };
        let head = ["TOPIC", "PARTITION", "REPLICAS", "FIRST OFFSET", "NEXT OFFSET"];
        print(table(head, restored.iter().map(row)).trim_end())?;
        say(format!(
            "restored {}: any entries that were acknowledged from their next offsets on are lost",
            counted(restored.len(), "partition")
        ));
        Ok(())
    }
}
