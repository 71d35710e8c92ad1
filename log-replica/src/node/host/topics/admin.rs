//! Makes, changes, deletes and finds topics. Any node does, by swaps in the coordinator.

use std::sync::Arc;

use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Result};
use tokio::time::{Duration, sleep};

use super::driver::Driver;
use super::members;
use crate::api::topics::{Found, PeerRequest, TopicOptions, TopicSummary};
use crate::config::topic::Shape;
use crate::coordinator::Swap;
use crate::node::host::Host;
use crate::topics::admin::{self, Presence, unknown_topic};
use crate::topics::{Change, Key, Label, Machine, NameRecord, Stored, Topic, TopicId, decode};

async fn read(host: &Host, name: &str) -> Result<Stored<NameRecord>> {
    let stored = host.topics.records.read(&host.topics.name(&Key::Name(name.into()))?).await?;
    let value = (stored.version > 0).then(|| decode(&stored.value)).transpose()?;
    Ok(Stored { version: stored.version, value: value.unwrap_or_default() })
}

fn deleted(name: &str) -> Error {
    Error::new(ErrorKind::NotALog, format!("the topic {name:?} has been deleted"))
}

/// The topic as it is now, once this node's catalog has it too. With an id, it must be that one.
pub(super) async fn current(
    host: &Host,
    name: &str,
    id: Option<TopicId>,
) -> Result<(Arc<Driver>, Arc<Topic>)> {
    let Stored { version, value } = read(host, name).await?;
    let topic = value.live.filter(|topic| id.is_none_or(|id| id == topic.id));
    let missing = || if id.is_some() { deleted(name) } else { unknown_topic(name) };
    let Some(topic) = topic else {
        // After a forced recovery the topics come back as the nodes answer.
        let is_rebuilding = host.topics.is_in_use()
            && members::read(host).await?.value.unheard.contains(&host.config.protocol.id);
        return Err(match is_rebuilding {
            true => {
                Error::new(ErrorKind::Unavailable, "the topics are being rebuilt from the nodes")
            }
            false => missing(),
        });
    };
    let driver = host.topics.started().await?;
    driver.await_version(version).await.map(|()| (driver, topic))
}

pub(super) async fn find(host: &Host, name: &str) -> Result<Found> {
    let (driver, topic) = current(host, name, None).await?;
    Ok(driver.look(|machine| {
        let nodes = machine.catalog().nodes.value.entries.iter();
        let views = topic.logs().map(|key| machine.view(key));
        Found {
            id: topic.id,
            drops_applied: topic.label.settings.drops_applied(),
            compression: topic.label.settings.compression().code(),
            nodes: nodes.map(|(&id, entry)| (id, entry.address.clone())).collect(),
            leaders: views.map(|view| Some((view.leader?, view.epoch))).collect(),
        }
    }))
}

pub(super) async fn list(host: &Host) -> Result<Vec<TopicSummary>> {
    let prefix = host.topics.name(&Key::Name(String::new()))?;
    let mut topics = Vec::new();
    for (_, stored) in host.topics.records.list(&prefix).await? {
        topics.extend(decode::<NameRecord>(&stored.value)?.live.map(|topic| {
            let Label { name, partitions, replicas, .. } = topic.label.clone();
            TopicSummary { name, partitions, replicas }
        }));
    }
    topics.retain(|topic| !admin::is_internal(&topic.name));
    Ok(topics)
}

/// Replaces a name's record with what `next` makes of it.
pub(super) async fn update(
    host: &Host,
    driver: &Driver,
    name: &str,
    mode: Mode,
    next: impl Fn(&Machine, NameRecord) -> Result<NameRecord>,
) -> Result<()> {
    loop {
        driver.catch_up().await?;
        let Stored { version, value: old } = read(host, name).await?;
        let new = driver.look(|machine| next(machine, old.clone()))?;
        if new == old
            || mode == Mode::Check
            || matches!(driver.swap(Change::of_name(name, version, &new)).await?, Swap::Done(_))
        {
            return Ok(());
        }
    }
}

/// Gives the nodes that have only just started, or been added, a moment to be heard.
pub(super) async fn await_nodes(host: &Host, driver: &Driver) -> Result<()> {
    driver.catch_up().await?;
    let is_settled = |machine: &Machine| {
        let mut nodes = machine.catalog().nodes.value.entries.keys();
        !machine.is_roster_stale() && nodes.all(|&id| machine.presence(id) != Presence::Away)
    };
    let waiting = async {
        while !driver.look(is_settled) {
            sleep(Duration::from_millis(5)).await;
        }
    };
    let _ = tokio::time::timeout(2 * host.config.protocol.failure_timeout, waiting).await;
    Ok(())
}

fn check_has_bucket(host: &Host, label: &Label) -> Result<()> {
    match label.settings.is_in_bucket() {
        true => super::bucket::require(host, "a topic with local_bytes or local_age").map(drop),
        false => Ok(()),
    }
}

/// Whether a change is made, or only checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It is made.
    Apply,
    /// It fails as it would, and otherwise nothing happens.
    Check,
}

pub(super) async fn create(
    host: &Host,
    id: TopicId,
    name: String,
    options: TopicOptions,
) -> Result<()> {
    let mut defaults = if admin::is_internal(&name) {
        Shape::default()
    } else {
        host.config.topic_defaults.clone()
    };
    // Whoever asks for compaction means to keep each key, and does not think of a default's limit.
    if Shape::default().with(&options)?.settings.compaction().is_some() {
        defaults.settings.0.retain(|name, _| !matches!(name.as_str(), "max_age" | "max_bytes"));
    }
    create_as(host, id, name, defaults.with(&options)?, Mode::Apply).await
}

pub(super) async fn create_as(
    host: &Host,
    id: TopicId,
    name: String,
    Shape { partitions, replicas: asked, settings }: Shape,
    mode: Mode,
) -> Result<()> {
    let (partitions, created) = (partitions.unwrap_or(1), OsDisk.now());
    let nodes = members::read_or_first(host).await?.value;
    let replicas = asked.unwrap_or_else(|| admin::default_replicas(&nodes));
    let label = Label { name: name.clone(), created, revision: 1, partitions, replicas, settings };
    if name != crate::groups::TOPIC {
        admin::check_new(&label)?;
    }
    check_has_bucket(host, &label)?;
    let driver = members::start(host).await?;
    await_nodes(host, &driver).await?;
    update(host, &driver, &name, mode, |machine, record| {
        let nodes = &machine.catalog().nodes.value;
        if record.live.is_none() {
            nodes.require_all_heard(format_args!("the topic {name:?}"))?;
        }
        let replicas = asked.unwrap_or_else(|| admin::default_replicas(nodes));
        admin::create(
            machine.catalog(),
            |id| machine.presence(id),
            record,
            id,
            Label { replicas, ..label.clone() },
        )
    })
    .await
}

pub(super) async fn alter(
    host: &Host,
    id: TopicId,
    name: &str,
    options: TopicOptions,
) -> Result<()> {
    alter_with(host, id, name, Mode::Apply, |shape| shape.with(&options)).await
}

/// Gives a topic the shape that `next` makes of the one that it has.
pub(super) async fn alter_with(
    host: &Host,
    id: TopicId,
    name: &str,
    mode: Mode,
    next: impl Fn(Shape) -> Result<Shape>,
) -> Result<()> {
    let (driver, topic) = current(host, name, Some(id)).await?;
    let relabel = |old: &Label| {
        let Shape { partitions, replicas, settings } = next(Shape::of(old))?;
        let (partitions, replicas) =
            (partitions.unwrap_or(old.partitions), replicas.unwrap_or(old.replicas));
        Ok::<_, Error>(Label { partitions, replicas, settings, ..old.clone() })
    };
    let (old, new) = (&topic.label, relabel(&topic.label)?);
    if !old.settings.is_in_bucket() {
        check_has_bucket(host, &new)?;
    }
    if (old.partitions, old.replicas) != (new.partitions, new.replicas) {
        await_nodes(host, &driver).await?;
    }
    update(host, &driver, name, mode, |machine, record| {
        let live = record.live.as_ref().filter(|it| it.id == id).ok_or_else(|| deleted(name))?;
        let label = relabel(&live.label)?;
        admin::alter(machine.catalog(), |id| machine.presence(id), record, label)
    })
    .await
}

/// Waits until every node that is up knows of the changes that came before this call.
pub(super) async fn spread(host: &Host, driver: &Driver) -> Result<()> {
    let version = driver.catch_up().await?;
    super::health::ask_all(host, driver, PeerRequest::Report(version)).await;
    Ok(())
}

pub(super) async fn delete(host: &Host, id: TopicId, name: &str) -> Result<()> {
    let driver = host.topics.started().await?;
    update(host, &driver, name, Mode::Apply, |machine, record| {
        Ok(admin::delete(&machine.catalog().nodes.value, record, id))
    })
    .await?;
    // Once this has returned, no node that is up takes another append.
    spread(host, &driver).await
}
