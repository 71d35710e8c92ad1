//! Adds, moves, drains and removes the nodes that hold topics.
//!
//! The default log's members are all among them, and are copied from its record. One that is to go
//! is first marked as leaving. The default log's leader removes it once it holds nothing, also if
//! whoever asked has stopped waiting.

use std::sync::Arc;
use std::time::Duration;

use log_segment::{Error, ErrorKind, Result};
use tokio::time::{sleep, timeout};

use super::RETRY_PAUSE;
use super::driver::Driver;
use crate::api::Failure;
use crate::coordinator::Swap;
use crate::net::address;
use crate::node::host::Host;
use crate::node::hosted::Hosted;
use crate::protocol::{ClusterRecord, NodeId, Request};
use crate::topics::admin::{self, MAX_NODES, Presence};
use crate::topics::{Key, Machine, NodeEntry, Nodes, Stored, decode, encode};

pub(super) async fn read(host: &Host) -> Result<Stored<Nodes>> {
    let stored = host.topics.records.read(&host.topics.name(&Key::Nodes)?).await?;
    let value = (stored.version > 0).then(|| decode(&stored.value)).transpose()?;
    Ok(Stored { version: stored.version, value: value.unwrap_or_default() })
}

/// The record of the nodes, or what it would start as.
pub(super) async fn read_or_first(host: &Host) -> Result<Stored<Nodes>> {
    let mut nodes = read(host).await?;
    if nodes.version == 0 {
        let stored = host.topics.records.read(&host.records.record_name()).await?;
        let forming = |_| Error::new(ErrorKind::Unavailable, "the cluster is still forming");
        let members = ClusterRecord::from_bytes(&stored.value).map_err(forming)?.members;
        let entry = |address| NodeEntry { address, ..NodeEntry::default() };
        nodes.value.entries = members.into_iter().map(|(id, it)| (id, entry(it.address))).collect();
        nodes.value.members_version = stored.version;
        super::recovery::recall_nodes(host, &mut nodes.value).await?;
    }
    Ok(nodes)
}

/// Replaces the record of the nodes with what `next` makes of it. It is made if there is none.
pub(super) async fn update(host: &Host, next: impl Fn(Nodes) -> Result<Nodes>) -> Result<()> {
    loop {
        let Stored { version, value: old } = read_or_first(host).await?;
        let (new, name) = (next(old.clone())?, host.topics.name(&Key::Nodes)?);
        if version > 0 && new == old {
            return Ok(());
        }
        if let Swap::Done(_) = host.topics.records.swap(&name, version, Some(encode(&new))).await? {
            return Ok(());
        }
    }
}

/// Has every node start its topics, if this is the first use of them.
pub(super) async fn start(host: &Host) -> Result<Arc<Driver>> {
    update(host, Ok).await?;
    host.topics.started().await
}

fn invalid<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::InvalidInput, message))
}

fn check_address(nodes: &Nodes, id: NodeId, address: &str) -> Result<()> {
    match nodes.entries.iter().find(|(other, it)| **other != id && it.address == address) {
        Some((other, _)) => invalid(format!("{address} is the address of member {other}")),
        None if !nodes.entries.contains_key(&id) && nodes.entries.len() >= MAX_NODES => {
            invalid(format!("a cluster has at most {MAX_NODES} nodes"))
        }
        None => address::host(address).map(drop),
    }
}

/// Adds a node for topics only.
pub(super) async fn add(host: &Host, id: NodeId, address: String) -> Result<()> {
    update(host, |mut nodes| {
        check_address(&nodes, id, &address)?;
        let new =
            NodeEntry { address: address.clone(), is_topics_only: true, ..NodeEntry::default() };
        match nodes.entries.entry(id).or_insert(new) {
            NodeEntry { is_topics_only: false, .. } => {
                return invalid(format!("{id} is already a member that holds the default log"));
            }
            NodeEntry { address: at, .. } if *at != address => {
                return invalid(format!("{id} is already a member, at {at}: move it instead"));
            }
            entry => entry.is_leaving = false,
        }
        Ok(nodes)
    })
    .await?;
    host.topics.started().await.map(drop)
}

/// Readies the topics for a member that is being added to the default log. That ends its draining.
pub(in crate::node::host) async fn keep(host: &Host, id: NodeId, address: &str) -> Result<()> {
    if !host.topics.is_in_use() {
        return Ok(());
    }
    update(host, |mut nodes| {
        check_address(&nodes, id, address)?;
        if let Some(entry) = nodes.entries.get_mut(&id) {
            if entry.address != address {
                return invalid(format!(
                    "{id} is already a member, at {}: move it instead",
                    entry.address
                ));
            }
            entry.is_leaving = false;
        }
        Ok(nodes)
    })
    .await
}

/// Moves a node, if it is one for topics only. Returns whether it is.
pub(in crate::node::host) async fn move_node(
    host: &Host,
    id: NodeId,
    address: &str,
) -> Result<bool> {
    let is_ours = |nodes: &Nodes| nodes.entries.get(&id).is_some_and(|it| it.is_topics_only);
    if !host.topics.is_in_use() || !is_ours(&read(host).await?.value) {
        return Ok(false);
    }
    update(host, |mut nodes| {
        check_address(&nodes, id, address)?;
        nodes.entries.entry(id).and_modify(|entry| entry.address = address.into());
        Ok(nodes)
    })
    .await
    .map(|()| true)
}

/// Moves every partition off a node, and waits until it is no longer one that holds topics.
pub(in crate::node::host) async fn drain(host: &Host, id: NodeId) -> Result<(), Failure> {
    // The default log refuses to lose its only voter, and says so.
    let is_last = host.default_log.with_record(|it| it.seats().eq([id])) == Some(true);
    if !host.topics.is_in_use() || is_last {
        return Ok(());
    }
    let driver = host.topics.started().await?;
    driver.catch_up().await?;
    update(host, |nodes| match nodes.entries.contains_key(&id) {
        true => driver.look(|machine| {
            admin::drain(machine.catalog(), nodes, id, machine.presence(id) == Presence::Up)
        }),
        false => Ok(nodes),
    })
    .await?;
    driver.catch_up().await?;
    loop {
        match driver.look(|it| it.catalog().nodes.value.entries.get(&id).map(|it| it.is_leaving)) {
            None => return Ok(()),
            Some(false) => {
                return Err(
                    Error::new(ErrorKind::Conflict, format!("{id} has been added again")).into()
                );
            }
            Some(true) if !host.default_log.leadership().is_leader => {
                return Err(Failure::NotLeader);
            }
            Some(true) => sleep(Duration::from_millis(20)).await,
        }
    }
}

/// Tells the machine of the default log's members, and removes the nodes that have been drained.
pub(super) async fn follow(host: &Host, driver: &Driver) -> ! {
    let copy = async {
        let mut records = host.default_log.watch_record();
        loop {
            if let Some(record) = &*records.borrow_and_update() {
                let members =
                    record.members.iter().map(|(&id, it)| (id, it.address.clone())).collect();
                driver.tell(|machine, _| {
                    machine.handle_members(host.default_log.record_version(), members)
                });
            }
            let _ = records.changed().await;
        }
    };
    let remove = async {
        loop {
            sleep(RETRY_PAUSE).await;
            let drained = |machine: &Machine| {
                let (catalog, mut nodes) =
                    (machine.catalog(), machine.catalog().nodes.value.entries.iter());
                nodes
                    .find(|(id, it)| it.is_leaving && catalog.held_by(**id) == 0)
                    .map(|(&id, it)| (id, it.is_topics_only))
            };
            if host.default_log.leadership().is_leader
                && let Some((id, is_topics_only)) = driver.look(drained)
                && let Ok(Err(failure)) =
                    timeout(Duration::from_secs(10), remove(host, id, is_topics_only)).await
            {
                tracing::debug!("cannot remove node {id} yet: {}", Error::from(failure));
            }
        }
    };
    tokio::select! {
        never = copy => never,
        never = remove => never,
    }
}

async fn remove(host: &Host, id: NodeId, is_topics_only: bool) -> Result<(), Failure> {
    if !is_topics_only {
        return host.default_log.ask(Request::RemoveMember { id }).await.map(drop);
    }
    let without = |mut nodes: Nodes| {
        nodes.entries.retain(|other, entry| *other != id || !entry.is_leaving);
        Ok(nodes)
    };
    Ok(update(host, without).await?)
}
