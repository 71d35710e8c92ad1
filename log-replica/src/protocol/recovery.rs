//! The operator's way out when a cluster has lost its quorum for good.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use log_core::Offset;
use log_segment::disk::Disk;
use log_segment::{Error, ErrorKind, Options};

use super::node_file::{self, Former, NodeFile, NodeState};
use super::record::{Identity, NodeId, VersionedRecord};
use super::store::lock;

/// What [`recover`] kept, and what may be lost. Its text is meant for the operator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recovery {
    /// The node whose log the new cluster starts from.
    pub id: NodeId,
    /// The mark that it knew. Entries from here on are kept, but may not have been committed.
    pub high_watermark: Offset,
    /// Where its log ends. Entries that the old cluster committed from here on are lost.
    pub next_offset: Offset,
    /// Entries that were damaged, with no other copy to repair them from. They are gaps now.
    pub damaged: Vec<Range<Offset>>,
    /// The members that were left behind.
    pub dropped: Vec<NodeId>,
    has_topics: bool,
}

/// Takes a stopped node out of its cluster, so that it next starts as the only voter of a new one.
///
/// Whatever the old cluster committed without this node is lost, so choose the survivor with the
/// greatest log. Entries that are damaged here are given up too. Unless they hold topics, the
/// other members must be wiped before they return.
pub fn recover(disk: Arc<dyn Disk>, dir: &Path, options: Options) -> Result<Recovery, Error> {
    let outside = || {
        let message = format!("{dir:?} is not the directory of a cluster's member");
        Error::new(ErrorKind::NotALog, message)
    };
    if !disk.list(dir).is_ok_and(|names| names.iter().any(|name| name == node_file::NAME)) {
        return Err(outside());
    }
    let _lock = lock(&*disk, dir)?;
    let file = NodeFile::open(disk.clone(), dir)?;
    let state = file.read()?.ok_or_else(outside)?;
    let former = state.versioned.as_ref().map(|VersionedRecord { record, .. }| Former {
        cluster: record.cluster,
        epoch: record.epoch,
        tombstones_below: record.tombstones_below,
    });
    // Without a cluster, an earlier recovery has been cut short or is being repeated.
    let former = former.or(state.former).ok_or_else(outside)?;
    let members =
        state.versioned.iter().flat_map(|versioned| versioned.record.members.keys().copied());
    let log = log_segment::log_id(disk.clone(), dir)?.ok_or_else(outside)?;
    let options = options.disk(disk.clone()).background(false).create(false);
    let replica = options.open_replica(dir, log)?;
    let mut recovery = Recovery {
        id: state.id,
        high_watermark: replica.log().high_watermark(),
        next_offset: replica.position().offset,
        damaged: Vec::new(),
        has_topics: disk.list(&dir.join("topics")).is_ok(),
        dropped: members.filter(|&id| id != state.id).collect(),
    };
    // This one write leaves the cluster. It comes first, so that the old cluster never sees a log
    // that has been tampered with.
    let identity = Identity(disk.random());
    file.write(&NodeState { id: state.id, identity, versioned: None, former: Some(former) })?;
    replica.into_local()?.close()?;
    recovery.damaged = log_segment::repair(dir, None, true, &options)?.lost;
    Ok(recovery)
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, high_watermark, next_offset, damaged, dropped, has_topics } = self;
        write!(
            f,
            "Node {id} will start a new cluster, with the entries below offset {next_offset}. "
        )?;
        write!(f, "Any that the old cluster acknowledged from there on are lost.")?;
        if high_watermark < next_offset {
            write!(
                f,
                " Those from offset {high_watermark} on may never have been committed, or may \
                 have been replaced by others that are now lost."
            )?;
        }
        for Range { start, end } in damaged {
            write!(f, " The entries {start}..{end} were damaged, and are lost.")?;
        }
        if *has_topics {
            f.write_str(
                " Keep the directories of the other nodes, which hold partitions, and start every \
                 node that is left: this one rebuilds the topics from them. Each of the others \
                 stops once, to be started again. `tidelog status` then names what is left to do.",
            )?;
        } else if !dropped.is_empty() {
            let ids: Vec<_> = dropped.iter().map(NodeId::to_string).collect();
            let ids = ids.join(", ");
            write!(f, " Empty the directories of the other members ({ids}) before they return.")?;
        }
        Ok(())
    }
}
