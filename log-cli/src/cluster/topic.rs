//! `tidelog topic`: creates, lists, shows, alters and deletes topics.

use clap::{Args, Subcommand};
use serde_json::json;
use tidelog::cluster::{NodeId, PartitionStatus, TopicStatus, TopicSummary};
use tidelog::{Result, TopicOptions};

use super::Cluster;
use crate::terminal::{counted, invalid, print, say, table};

/// The commands about topics.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a topic, and wait until every partition takes appends
    Create {
        #[command(flatten)]
        topic: Named,
        #[command(flatten)]
        shape: Shape,
    },
    /// Show every topic
    List {
        #[command(flatten)]
        cluster: Cluster,
        /// Print one JSON list
        #[arg(long)]
        json: bool,
    },
    /// Show a topic's settings, and each partition's leader, replicas and offsets
    Show {
        #[command(flatten)]
        topic: Named,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Add partitions, or change replicas or settings
    Alter {
        #[command(flatten)]
        topic: Named,
        #[command(flatten)]
        shape: Shape,
    },
    /// Delete a topic with all its entries and cursors
    Delete {
        #[command(flatten)]
        topic: Named,
        /// Agree that this cannot be undone
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Debug, Args)]
pub struct Named {
    #[command(flatten)]
    cluster: Cluster,
    /// The topic's name
    name: String,
}

#[derive(Debug, Default, PartialEq, Args)]
pub struct Shape {
    /// How many partitions it has; they can be added and never removed [a new topic: 1]
    #[arg(long, value_name = "N")]
    partitions: Option<u32>,
    /// How many nodes hold each partition [a new topic: up to 3]
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// A setting, such as max_age=7d or compact=true; the value `default` takes one back
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write KEY=VALUE, such as max_age=7d")?;
    Ok((name.trim().into(), value.into()))
}

impl Shape {
    fn options(self) -> TopicOptions {
        let options =
            self.partitions.into_iter().fold(TopicOptions::new(), TopicOptions::partitions);
        let options = self.replicas.into_iter().fold(options, TopicOptions::replicas);
        self.set.into_iter().fold(options, |options, (name, value)| options.set(name, value))
    }
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Create { topic: Named { cluster, name }, shape } => {
                let topic = cluster.client()?.create_topic(&name, &shape.options())?;
                say(format!("created {name} with {}", counted(topic.partitions(), "partition")));
            }
            Self::List { cluster, json } => list(&cluster.client()?.topics()?, json)?,
            Self::Show { topic: Named { cluster, name }, json } => {
                show(&cluster.client()?.topic(&name)?.describe()?, json)?;
            }
            Self::Alter { shape, .. } if shape == Shape::default() => {
                return Err(invalid("nothing to change: give --partitions, --replicas or --set"));
            }
            Self::Alter { topic: Named { cluster, name }, shape } => {
                let topic = cluster.client()?.alter_topic(&name, &shape.options())?;
                say(format!(
                    "altered {name}, which has {}",
                    counted(topic.partitions(), "partition")
                ));
            }
            Self::Delete { topic: Named { name, .. }, yes: false } => {
                return Err(invalid(format!(
                    "deleting the topic {name:?} loses all its entries for good: give --yes"
                )));
            }
            Self::Delete { topic: Named { cluster, name }, yes: true } => {
                cluster.client()?.delete_topic(&name)?;
                say(format!("deleted {name}"));
            }
        }
        Ok(())
    }
}

fn list(topics: &[TopicSummary], as_json: bool) -> Result<()> {
    if as_json {
        return print(json!(topics));
    }
    let row = |it: &TopicSummary| {
        [it.name.escape_debug().to_string(), it.partitions.to_string(), it.replicas.to_string()]
    };
    print(table(["NAME", "PARTITIONS", "REPLICAS"], topics.iter().map(row)).trim_end())
}

fn show(status: &TopicStatus, as_json: bool) -> Result<()> {
    if as_json {
        return print(json!(status));
    }
    let TopicStatus { name, replicas, settings, partitions, .. } = status;
    let (count, replicas) = (counted(partitions.len(), "partition"), counted(replicas, "replica"));
    let settings: String =
        settings.iter().map(|(name, value)| format!(", {name}={value}")).collect();
    let row = |it: &PartitionStatus| {
        let offset = |offset| if it.reachable { format!("{offset}") } else { "?".into() };
        [
            it.partition.to_string(),
            ids(it.leader.as_slice()),
            ids(&it.replicas),
            ids(&it.in_sync),
            offset(it.first_offset),
            offset(it.high_watermark),
        ]
    };
    let head = ["PARTITION", "LEADER", "REPLICAS", "IN SYNC", "FIRST OFFSET", "HIGH-WATER MARK"];
    let rows = table(head, partitions.iter().map(row));
    print(format!("{name}: {count} of {replicas}{settings}\n\n{}", rows.trim_end()))
}

fn ids(nodes: &[NodeId]) -> String {
    let ids: Vec<_> = nodes.iter().map(NodeId::to_string).collect();
    if ids.is_empty() { "none".into() } else { ids.join(",") }
}
