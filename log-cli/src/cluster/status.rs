//! `tidelog status`: a cluster as a table or as JSON.

use std::io::{self, Write};

use clap::Args;
use serde_json::json;
use tidelog::Result;
use tidelog::cluster::{ClusterStatus, NodeStatus, ReplicaStatus, TopicsStatus};

use super::Cluster;
use crate::terminal::{counted, table};

/// The flags of `status`.
#[derive(Debug, Args)]
pub struct Status {
    #[command(flatten)]
    cluster: Cluster,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// First wait for a leader, for every replica to be reachable and in sync, and for moves to end
    #[arg(long)]
    wait_healthy: bool,
}

impl Status {
    pub(super) fn run(self) -> Result<()> {
        let client = self.cluster.log()?;
        let status = if self.wait_healthy { client.wait_healthy()? } else { client.status()? };
        let text = if self.json { as_json(&status) } else { as_table(&status) };
        match io::stdout().write_all(text.as_bytes()) {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(cause.into()),
            _ => Ok(()),
        }
    }
}

fn as_json(status: &ClusterStatus) -> String {
    let replica = |replica: &ReplicaStatus| {
        json!({
            "id": replica.id,
            "address": replica.address,
            "role": replica.role,
            "reachable": replica.reachable,
            "repairing": replica.repairing,
            "next_offset": replica.next_offset,
            "in_sync": replica.in_sync,
            "lag_seconds": replica.lag.as_secs_f64(),
            "behind": replica.behind,
        })
    };
    let mut object = json!({
        "leader": status.leader,
        "epoch": status.epoch,
        "first_offset": status.first_offset,
        "high_watermark": status.high_watermark,
        "replicas": status.replicas.iter().map(replica).collect::<Vec<_>>(),
        "problems": status.problems,
        "warnings": status.warnings,
    });
    if let Some(topics) = &status.topics {
        object["topics"] = json!(topics);
    }
    format!("{object}\n")
}

fn as_table(status: &ClusterStatus) -> String {
    let ClusterStatus { epoch, first_offset, high_watermark, .. } = status;
    let leader = status.leader.map_or("none".into(), |id| id.to_string());
    let which = if status.topics.is_some() { "default log: " } else { "" };
    let mut text = format!(
        "{which}leader {leader}, epoch {epoch}, first offset {first_offset}, high-water mark {high_watermark}\n\n"
    );
    let end = status.replicas.iter().map(|replica| replica.next_offset).max().unwrap_or_default();
    let head = ["ID", "ADDRESS", "ROLE", "NEXT OFFSET", "BEHIND", "IN SYNC", "STATE"];
    let rows = status.replicas.iter().map(|replica| {
        let state = match replica {
            ReplicaStatus { reachable: false, .. } => "unreachable",
            ReplicaStatus { behind: Some(why), .. } => why,
            ReplicaStatus { repairing: true, .. } => "repairing",
            _ => "ok",
        };
        [
            replica.id.to_string(),
            replica.address.clone(),
            replica.role.to_string(),
            replica.next_offset.to_string(),
            (end - replica.next_offset).to_string(),
            if replica.in_sync { "yes" } else { "no" }.into(),
            state.into(),
        ]
    });
    text += &table(head, rows);
    text.extend(status.topics.as_ref().map(topics_table));
    for problem in &status.problems {
        text += &format!("problem: {problem}\n");
    }
    for warning in &status.warnings {
        text += &format!("warning: {warning}\n");
    }
    text
}

fn topics_table(status: &TopicsStatus) -> String {
    let TopicsStatus { without_leader, under_replicated, moving, entries_to_copy, .. } = status;
    let (topics, partitions) =
        (counted(status.topics, "topic"), counted(status.partitions, "partition"));
    let progress = if *moving > 0 {
        format!(" (entries left to copy: {entries_to_copy})")
    } else {
        String::new()
    };
    let row = |node: &NodeStatus| {
        let state = [
            (true, if node.reachable { "ok" } else { "unreachable" }),
            (node.leaving, "leaving"),
            (node.topics_only, "topics only"),
        ];
        let state: Vec<_> =
            state.iter().filter_map(|(holds, word)| holds.then_some(*word)).collect();
        [
            node.id.to_string(),
            node.address.clone(),
            node.zone.clone().unwrap_or("-".into()),
            node.replicas.to_string(),
            node.leaders.to_string(),
            state.join(", "),
        ]
    };
    let lacking = |bytes| format!("{} not yet in the bucket\n", bytesize::ByteSize(bytes));
    let bucket = status.bucket_lag_bytes.map(lacking).unwrap_or_default();
    let head = ["ID", "ADDRESS", "ZONE", "REPLICAS", "LEADERS", "STATE"];
    format!(
        "\n{topics}, {partitions}: {without_leader} without a leader, {under_replicated} \
         under-replicated, {moving} moving{progress}, counting internal ones\n{bucket}\n{}",
        table(head, status.nodes.iter().map(row))
    )
}
