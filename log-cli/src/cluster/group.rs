//! `tidelog group`: lists, shows, resets and deletes consumer groups.

use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;
use tidelog::cluster::{GroupDescription, GroupPartition, GroupSummary};
use tidelog::{GroupStart, Result};

use super::Cluster;
use crate::cursor::{Place, place};
use crate::moment::Moment;
use crate::terminal::{counted, invalid, print, say, table};

/// The commands about consumer groups.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show every group
    List {
        #[command(flatten)]
        cluster: Cluster,
        /// Print one JSON list
        #[arg(long)]
        json: bool,
    },
    /// Show a group's members, and each partition's offset, lag and owner
    Show {
        #[command(flatten)]
        group: Named,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Move the offsets of a group that has no members, or make the group
    #[command(group = ArgGroup::new("place").required(true))]
    Reset {
        #[command(flatten)]
        group: Named,
        /// The topic whose offsets to move
        #[arg(long)]
        topic: String,
        /// Only this partition [default: all]
        #[arg(long, value_name = "N")]
        partition: Option<u32>,
        /// The next offset to read, the first offset, or the high-water mark
        #[arg(long, value_name = "N|start|end", value_parser = place, group = "place")]
        to: Option<Place>,
        /// The first entry since: 7d (ago), 2026-01-31T08:00:00+05:00, Unix milliseconds, or @SECONDS
        #[arg(long, value_name = "TIME", group = "place")]
        since: Option<Moment>,
    },
    /// Delete a group that has no members, with its offsets
    Delete {
        #[command(flatten)]
        group: Named,
    },
}

#[derive(Debug, Args)]
pub struct Named {
    #[command(flatten)]
    cluster: Cluster,
    /// The group's name
    name: String,
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::List { cluster, json } => list(&cluster.client()?.groups()?, json)?,
            Self::Show { group: Named { cluster, name }, json } => {
                show(&cluster.client()?.describe_group(&name)?, json)?;
            }
            Self::Reset { group: Named { cluster, name }, topic, partition, to, since } => {
                since.into_iter().for_each(Moment::warn_of_zone);
                let to = match to.or(since.map(Place::Since)) {
                    Some(Place::At(offset)) => GroupStart::Offset(offset),
                    Some(Place::Start) => GroupStart::First,
                    Some(Place::End) => GroupStart::End,
                    Some(Place::Since(time)) => GroupStart::Time(time.millis()),
                    None => return Err(invalid("give --to or --since")),
                };
                cluster.client()?.reset_group(&name, &topic, partition, to)?;
                say(format!("reset the group {name:?} in {topic}"));
            }
            Self::Delete { group: Named { cluster, name } } => {
                cluster.client()?.delete_group(&name)?;
                say(format!("deleted the group {name:?}"));
            }
        }
        Ok(())
    }
}

fn plain(text: &str) -> String {
    text.escape_debug().to_string()
}

fn list(groups: &[GroupSummary], as_json: bool) -> Result<()> {
    if as_json {
        return print(json!(groups));
    }
    let row =
        |it: &GroupSummary| [plain(&it.name), it.members.to_string(), plain(&it.topics.join(","))];
    print(table(["NAME", "MEMBERS", "TOPICS"], groups.iter().map(row)).trim_end())
}

fn show(group: &GroupDescription, as_json: bool) -> Result<()> {
    if as_json {
        return print(json!(group));
    }
    let row = |it: &GroupPartition| {
        [
            plain(&it.topic),
            it.partition.to_string(),
            it.offset.map_or("none".into(), |offset| offset.to_string()),
            it.lag.map_or("?".into(), |lag| lag.to_string()),
            it.member.as_deref().map_or("none".into(), plain),
        ]
    };
    let rows =
        table(["TOPIC", "PARTITION", "OFFSET", "LAG", "MEMBER"], group.partitions.iter().map(row));
    let (name, members) = (plain(&group.name), counted(group.members.len(), "member"));
    let lag: u64 = group.partitions.iter().flat_map(|it| it.lag).sum();
    print(format!("{name}: {members}, and a lag of {lag}\n\n{}", rows.trim_end()))
}
