//! Follows the coordinator's records of the topics.
//!
//! A copy of the coordinator may be far behind, as raft's is just after a start. Acting on it would
//! make directories for topics that are long gone. So before it trusts a list that may be older
//! than what it knew, the feed writes a record, and waits to see that come back.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use log_segment::Result;
use tokio::time::sleep;

use super::RETRY_PAUSE;
use crate::coordinator::{Bookmark, Changes, Swap, Versioned};
use crate::net::handshake::ClusterKey;
use crate::node::records::Records;
use crate::protocol::NodeId;
use crate::topics::{Change, Key};

pub(super) struct Feed {
    records: Arc<Records>,
    prefix: String,
    barrier: String,
    after: Option<Bookmark>,
    /// The greatest version that has been seen.
    version: u64,
}

impl Feed {
    pub fn new(records: Arc<Records>, cluster: ClusterKey, id: NodeId) -> Self {
        let prefix = records.topics_prefix(cluster.cluster);
        let barrier = format!("{prefix}{}", Key::Barrier(id));
        Self { records, prefix, barrier, after: None, version: u64::MAX }
    }

    /// The next changes, and whether they are the whole catalog.
    pub async fn next(&mut self) -> (Vec<Change>, bool) {
        loop {
            match self.try_next().await {
                Ok((records, is_whole)) => {
                    let change = |(name, Versioned { version, value }): (String, Versioned)| {
                        let key = Key::parse(name.strip_prefix(&self.prefix)?)?;
                        Some(Change { key, version, value: (version > 0).then_some(value) })
                    };
                    return (records.into_iter().filter_map(change).collect(), is_whole);
                }
                Err(error) => tracing::debug!("cannot follow the topics: {error}"),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn changes(&self, after: Option<Bookmark>) -> Result<Changes> {
        self.records.coordinator().await?.changes(&self.prefix, after).await
    }

    async fn try_next(&mut self) -> Result<(Vec<(String, Versioned)>, bool)> {
        let Changes { mut until, is_whole, mut records } = self.changes(self.after).await?;
        let newest = |records: &[(String, Versioned)]| {
            records.iter().map(|it| it.1.version).max().unwrap_or(0)
        };
        if is_whole && newest(&records) < self.version {
            let (written, mut all) = (self.write_barrier().await?, BTreeMap::from_iter(records));
            while all.get(&self.barrier).is_none_or(|barrier| barrier.version < written) {
                let changes = self.changes(Some(until)).await?;
                if changes.is_whole {
                    all.clear();
                }
                all.extend(changes.records);
                until = changes.until;
            }
            records = all.into_iter().filter(|(_, record)| record.version > 0).collect();
            self.version = 0;
        }
        (self.after, self.version) = (Some(until), self.version.max(newest(&records)));
        Ok((records, is_whole))
    }

    async fn write_barrier(&self) -> Result<u64> {
        let mut version = 0;
        loop {
            match self.records.swap(&self.barrier, version, Some(Bytes::new())).await? {
                Swap::Done(written) => return Ok(written),
                Swap::Stale(stored) => version = stored.version,
            }
        }
    }
}
