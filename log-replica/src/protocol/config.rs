//! The settings of one member.

use std::collections::BTreeMap;
use std::time::Duration;

use log_segment::{Compaction, Error, ErrorKind, Retention};

use super::record::{ClusterId, CommitRule, MAX_MEMBERS, NodeId, check_address};

/// The settings of one member. [`Config::new`] gives the defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// This node's id.
    pub id: NodeId,
    /// The members as others reach them, this one too. They only form or find the cluster.
    pub peers: BTreeMap<NodeId, String>,
    /// The commit rule of a cluster that this node forms.
    pub commit: CommitRule,
    /// The least in-sync set of a cluster that this node forms. Default: a majority.
    pub min_in_sync: Option<usize>,
    /// A follower that has not caught up for this long is out of sync. Default: 10 s.
    pub max_lag: Duration,
    /// A peer that is silent for this long is taken for dead. Default: 750 ms.
    pub failure_timeout: Duration,
    /// A disk that takes this long over one write is taken for hung. Default: 5 s.
    pub disk_timeout: Duration,
    /// The size of a message of entries, unless one batch is larger. Default: 1 MiB.
    pub fetch_bytes: usize,
    /// A leader refuses appends while this much is uncommitted. Default: 128 MiB.
    pub max_pending_bytes: usize,
    /// How fast a follower may gain on a leader that is taking appends. Default: 64 MiB.
    pub catch_up_bytes_per_second: u64,
    /// How fast the log is checked for damage. Zero turns that off. Default: 16 MiB.
    pub scrub_bytes_per_second: u64,
    /// The rest between two checks of the whole log. Default: one hour.
    pub scrub_interval: Duration,
    /// How often retention and compaction look for work. Default: 1 s.
    pub clean_interval: Duration,
    /// Which segments to drop. Default: none.
    pub retention: Option<Retention>,
    /// Whether to keep only the newest entry of each key. Default: no.
    pub compaction: Option<Compaction>,
    /// Whether an application rebuilds its state from this log. If so, nothing is cleaned
    /// until it has written a checkpoint.
    pub state_machine: bool,
    /// Whether the host watches the peers and starts the chores, so that an idle log can sleep.
    pub(crate) is_supervised: bool,
    /// Who goes first in an election among equal logs.
    pub(crate) preferred: Vec<NodeId>,
    /// A cluster that is known to have a recovered successor. Some of its nodes may still run, and
    /// this one never joins them.
    pub(crate) superseded: Option<ClusterId>,
    /// A bug to plant, for the simulator to find. Unstable.
    #[doc(hidden)]
    #[cfg(feature = "planted-bugs")]
    pub bug: Option<super::Bug>,
}

impl Config {
    /// The default settings for node `id` among `peers`.
    pub fn new(id: NodeId, peers: BTreeMap<NodeId, String>) -> Self {
        Self {
            id,
            peers,
            commit: CommitRule::Majority,
            min_in_sync: None,
            max_lag: Duration::from_secs(10),
            failure_timeout: Duration::from_millis(750),
            disk_timeout: Duration::from_secs(5),
            fetch_bytes: 1 << 20,
            max_pending_bytes: 128 << 20,
            catch_up_bytes_per_second: 64 << 20,
            scrub_bytes_per_second: 16 << 20,
            scrub_interval: Duration::from_secs(3600),
            clean_interval: Duration::from_secs(1),
            retention: None,
            compaction: None,
            state_machine: false,
            is_supervised: false,
            preferred: Vec::new(),
            superseded: None,
            #[cfg(feature = "planted-bugs")]
            bug: None,
        }
    }

    /// Says what is wrong with these settings, if anything is.
    pub fn check(&self) -> Result<(), Error> {
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidInput, message));
        if !self.peers.contains_key(&self.id) {
            return invalid(format!("the peers must list this node, {}, too", self.id));
        }
        if self.peers.len() > MAX_MEMBERS {
            return invalid(format!("a cluster has at most {MAX_MEMBERS} members"));
        }
        for (&id, address) in &self.peers {
            check_address(id, address)?;
            if let Some((other, _)) = self.peers.range(..id).find(|(_, a)| *a == address) {
                return invalid(format!(
                    "nodes {other} and {id} both have the address {address}: give each its own"
                ));
            }
        }
        match self.min_in_sync {
            Some(_) if self.commit != CommitRule::InSync => {
                return invalid("min_in_sync needs the commit rule in-sync".into());
            }
            Some(least) if least == 0 || least > self.peers.len() => {
                let peers = self.peers.len();
                return invalid(format!("min_in_sync must be from 1 to {peers}, not {least}"));
            }
            _ => {}
        }
        let year = Duration::from_secs(365 * 86_400);
        for (name, time) in [
            ("max_lag", self.max_lag),
            ("failure_timeout", self.failure_timeout),
            ("disk_timeout", self.disk_timeout),
            ("scrub_interval", self.scrub_interval),
            ("clean_interval", self.clean_interval),
        ] {
            if !(Duration::from_millis(10)..=year).contains(&time) {
                return invalid(format!("{name} must be from 10 ms to a year, not {time:?}"));
            }
        }
        if !(1..=64 << 20).contains(&self.fetch_bytes) {
            return invalid("fetch_bytes must be from 1 byte to 64 MiB".into());
        }
        if self.max_pending_bytes == 0 || self.catch_up_bytes_per_second == 0 {
            return invalid(
                "max_pending_bytes and catch_up_bytes_per_second must be above zero".into(),
            );
        }
        Ok(())
    }

    /// How often an idle leader and its followers hear from each other.
    pub(crate) fn heartbeat(&self) -> Duration {
        self.failure_timeout / 8
    }

    /// How long a member may be silent. Where the host reports dead nodes, silence means only that
    /// a live one is busy with other logs.
    pub(super) fn silence(&self) -> Duration {
        match self.is_supervised {
            true => self.failure_timeout.max(self.disk_timeout),
            false => self.failure_timeout,
        }
    }

    pub(super) fn address(&self) -> &str {
        &self.peers[&self.id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(change: impl FnOnce(&mut Config)) -> String {
        let peers = (1..=3).map(|id| (NodeId(id), format!("host:{id}")));
        let mut config = Config::new(NodeId(1), peers.collect());
        config.check().unwrap();
        change(&mut config);
        config.check().unwrap_err().to_string()
    }

    #[test]
    fn bad_settings_are_refused_by_name() {
        assert!(complaint(|c| c.id = NodeId(9)).contains("this node, 9"));
        assert!(complaint(|c| c.min_in_sync = Some(2)).contains("in-sync"));
        assert!(complaint(|c| c.failure_timeout = Duration::MAX).contains("failure_timeout"));
        assert!(complaint(|c| c.fetch_bytes = 0).contains("fetch_bytes"));
        let add = |address: &str| complaint(|c| drop(c.peers.insert(NodeId(4), address.into())));
        assert!(add("host:2").contains("nodes 2 and 4"));
        assert!(add("a\nb:1").contains("node 4"));
    }
}
