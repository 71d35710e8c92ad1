//! Runs the coordinator inside the node, and keeps its members the same as the default log's.

use std::sync::Arc;
use std::time::Duration;

use log_segment::disk::OsDisk;
use log_segment::{Error, ErrorKind, Result};
use tokio::time::timeout;

use super::Host;
use crate::coordinator::raft::transport::Transport;
use crate::coordinator::raft::{Embedded, Journal, Wanted};
use crate::net::handshake::{Hello, Purpose};
use crate::node::partition::with_way_out;
use crate::node::records::Records;
use crate::protocol::{self, ClusterRecord, Standing, Store};
use crate::runtime::unblock;

/// The journal is made before the node joins a cluster, so that a member without one is known to
/// have lost it. Such a member has forgotten its votes, and could let one epoch be given out twice.
pub(in crate::node) async fn open_journal(
    records: &Records,
    store: &Store,
) -> Result<Option<Journal>> {
    if !records.embedded {
        return Ok(None);
    }
    let (dir, is_member) = (records.journal(store.identity()), store.cluster().is_some());
    let opened = unblock(move || {
        if is_member && log_segment::log_id(Arc::new(OsDisk), &dir)?.is_none() {
            let message = format!(
                "the coordinator's journal {dir:?} is missing, which is right only for a cluster \
                 that uses --etcd or a coordinator of its own"
            );
            return Err(Error::new(ErrorKind::Damaged, message));
        }
        Journal::open(&dir)
    });
    opened.await.map(Some).map_err(with_way_out)
}

/// Starts raft once the node belongs to a cluster. Returns only if raft fails.
pub(in crate::node) async fn run(host: Arc<Host>, journal: Journal) -> Error {
    let (identity, founders) =
        (host.default_log.identity().0, host.default_log.joined().await.founders);
    let purpose = Purpose::Coordinator { address: host.address().into() };
    let hello = Hello { purpose, cluster: host.cluster() };
    let protocol::Config { failure_timeout, disk_timeout, .. } = host.config.protocol;
    let patience = (4 * failure_timeout).max(disk_timeout).max(Duration::from_secs(3));
    let transport = Transport::new(host.credentials.clone(), hello, patience);
    let started =
        Embedded::start(journal, identity, founders, transport, failure_timeout, disk_timeout);
    let raft = match started.await {
        Ok(raft) => Arc::new(raft),
        Err(error) => return with_way_out(error),
    };
    host.records.use_raft(raft.clone());
    tokio::select! {
        error = raft.failure() => error,
        never = follow_members(&host, &raft) => never,
        never = follow_addresses(&host, &raft) => never,
    }
}

fn wanted(record: &ClusterRecord) -> Wanted {
    let known = || record.members.values().filter_map(|member| Some((member.identity?.0, member)));
    // A replacement votes in raft only when it does in the cluster. Until then its seat stays
    // empty.
    let settled = record.members.values().all(|member| member.standing != Standing::Replacing);
    let voters = known().filter(|(_, member)| member.standing == Standing::Voter);
    Wanted {
        nodes: known().map(|(identity, member)| (identity, member.address.clone())).collect(),
        voters: settled.then(|| voters.map(|(identity, _)| identity).collect()),
    }
}

/// From the record that the nodes pass among themselves, which needs no working raft.
async fn follow_addresses(host: &Host, raft: &Embedded) -> Error {
    let mut changes = host.default_log.watch_record();
    loop {
        if let Some(record) = &*changes.borrow_and_update() {
            raft.set_addresses(wanted(record).nodes);
        }
        let _ = changes.changed().await;
    }
}

async fn follow_members(host: &Host, raft: &Embedded) -> Error {
    let mut changes = host.default_log.watch_record();
    loop {
        let stored = || ClusterRecord::from_bytes(&raft.local(&host.records.record_name()).value);
        let step = raft.move_towards(|| stored().ok().map(|record| wanted(&record)));
        match timeout(Duration::from_secs(10), step).await {
            Ok(Ok(true)) => continue,
            Ok(Err(error)) => tracing::debug!("cannot change raft's members yet: {error}"),
            _ => {}
        }
        let _ = timeout(Duration::from_millis(250), changes.changed()).await;
    }
}

/// Why the coordinator might not survive what the cluster would, if that is so.
pub(super) fn problem(host: &Host) -> Option<String> {
    let wanted = host.default_log.with_record(wanted).filter(|_| host.records.embedded)?;
    let settled = host.records.raft().is_some_and(|raft| raft.has_settled_on(&wanted));
    (!settled).then(|| "the coordinator is electing a leader or changing its members".into())
}
