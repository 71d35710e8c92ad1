//! Brings topics back from a bucket. Every step can be repeated, so a restore that was cut short is
//! simply run again.
//!
//! The deed is taken over first, and then each partition's catalog. Only then do the partitions get
//! records, and last of all the topic, so no leader publishes before its place has been fenced.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::{StreamExt, TryStreamExt, stream};
use log_core::{Epoch, LogId};
use log_segment::bucket::Published;
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Result};

use super::super::admin::{self, Mode};
use super::super::driver::Driver;
use super::super::members;
use super::deed::{AT_ONCE, cluster};
use super::require;
use crate::api::topics::RestoredPartition;
use crate::groups;
use crate::node::host::Host;
use crate::node::partition::cursors;
use crate::runtime::unblock;
use crate::topics::admin::is_internal;
use crate::topics::bucket::{Deed, restored_record};
use crate::topics::{Catalog, Change, Key, Label, LogKey, NameRecord, Topic, TopicId};

fn conflict<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::Conflict, message))
}

async fn read_deed(host: &Host) -> Result<Deed> {
    let prefix = require(host, "a restore")?.prefix.clone();
    let message = format!("no cluster has published to {}", prefix.url());
    let deed = unblock(move || Deed::read(&*prefix)).await?;
    deed.ok_or_else(|| Error::new(ErrorKind::NotALog, message))
}

/// The topics of the deed that are in this cluster or are to be, with the groups' last.
fn wanted(deed: &Deed, catalog: &Catalog) -> Vec<(TopicId, Label)> {
    let mut topics = Vec::from_iter(deed.topics.clone());
    topics.retain(|(id, _)| !catalog.is_deleted(*id));
    topics.sort_by_key(|(_, it)| (is_internal(&it.name), it.name.clone(), it.created));
    topics
}

/// Takes the prefix over, and lists the topics to restore.
pub(in super::super) async fn begin(host: &Host, url: String) -> Result<Vec<(TopicId, String)>> {
    let (bucket, open) = (require(host, "a restore")?, host.config.bucket.open.clone());
    let own = bucket.prefix.url();
    // No request is made to a URL that a client names.
    let named = unblock(move || open.map(|open| open(&url).map(|it| it.url())).transpose()).await?;
    if named.as_ref() != Some(&own) {
        let message =
            format!("the cluster has been started with the bucket {own}, and not with that");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let (driver, deed) = (members::start(host).await?, read_deed(host).await?);
    driver.catch_up().await?;
    let (topics, own_groups) = driver.look(|machine| {
        let (catalog, topics) = (machine.catalog(), wanted(&deed, machine.catalog()));
        let rival = |(id, label): &(TopicId, Label)| {
            catalog.named(&label.name).filter(|it| it.id != *id).cloned()
        };
        let rivals = Vec::from_iter(topics.iter().filter_map(rival));
        let is_own = |it: &Topic| !is_internal(&it.label.name) && !deed.topics.contains_key(&it.id);
        match (rivals.first(), catalog.topics().find(|it| is_own(it))) {
            (Some(it), _) if !is_internal(&it.label.name) => conflict(format!(
                "the cluster has a topic {:?} of its own: delete that, and restore again",
                it.label.name
            )),
            (Some(_), Some(own)) => conflict(format!(
                "the cluster has consumer groups and a topic {:?} of its own: delete that topic, \
                 or restore into a new cluster",
                own.label.name
            )),
            (rival, _) => Ok((topics, rival.map(|it| it.id))),
        }
    })?;
    let (cluster, prefix) = (cluster(host)?, bucket.prefix.clone());
    let take = move |stored: Option<Deed>| {
        let stored = stored.unwrap_or(deed.clone());
        let generation = stored.generation + u64::from(stored.cluster != cluster);
        Ok(Deed { cluster, generation, ..stored })
    };
    unblock(move || Deed::update(&*prefix, take)).await?;
    bucket.doubt.notify_one();
    // Consumers that have come early have made it. With no topic, it holds no offset.
    if let Some(id) = own_groups {
        admin::delete(host, id, groups::TOPIC).await?;
    }
    Ok(topics.into_iter().map(|(id, label)| (id, label.name)).collect())
}

/// Fails while the groups' offsets have yet to be restored, so that no empty topic takes their place.
pub(in super::super) async fn check_no_groups_are_due(host: &Host, driver: &Driver) -> Result<()> {
    if !driver.may_lack_groups.load(Ordering::SeqCst) {
        return Ok(());
    }
    let deed = match read_deed(host).await {
        Err(error) if error.kind() == ErrorKind::NotALog => return Ok(()),
        deed => deed?,
    };
    if deed.cluster == cluster(host)? && driver.look(|it| deed.has_groups(it.catalog())) {
        let message = "the groups' offsets are in the bucket: let `tidelog restore` finish";
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(())
}

/// Shuts the old leaders of a partition out of its place, and says what they have left there.
pub(in super::super) async fn fence(
    host: &Host,
    name: &str,
    key: LogKey,
    (generation, epoch): (u64, Epoch),
) -> Result<Option<Arc<Published>>> {
    let (_, tier) = require(host, "this topic")?.prefix.partition(name, key.index)?;
    let log = LogId(u128::from(OsDisk.random()) << 64 | u128::from(OsDisk.random()));
    unblock(move || tier.take_over(Deed::owner(generation, key.topic, epoch), log)).await
}

/// The deed, if it is this cluster's.
pub(in super::super) async fn own_deed(host: &Host) -> Result<Deed> {
    let deed = read_deed(host).await?;
    deed.check(&*require(host, "this topic")?.prefix, cluster(host)?).map(|()| deed)
}

/// Restores one topic, unless the cluster has it, and says what the bucket holds of it. That is
/// nothing if the topic was being deleted.
pub(in super::super) async fn topic(host: &Host, id: TopicId) -> Result<Vec<RestoredPartition>> {
    let (driver, deed) = (host.topics.started().await?, own_deed(host).await?);
    let Some(label) = deed.topics.get(&id) else { return Ok(Vec::new()) };
    admin::await_nodes(host, &driver).await?;
    let (topic, is_new) = driver.look(|it| match it.catalog().topic(id) {
        Some(topic) => Ok((topic.clone(), false)),
        None => crate::topics::admin::restore(it.catalog(), |id| it.presence(id), id, label)
            .map(|topic| (topic, true)),
    })?;
    let keys = Vec::from_iter(topic.logs());
    let partitions = stream::iter(keys).map(|key| partition(host, &driver, &deed, &topic, key));
    let partitions: Vec<_> = partitions.buffered(AT_ONCE).try_collect().await?;
    let Some(partitions) = partitions.into_iter().collect() else { return Ok(Vec::new()) };
    if is_new {
        admin::update(host, &driver, &label.name, Mode::Apply, |_, record| match &record.live {
            Some(live) if live.id == id => Ok(record),
            Some(_) => conflict(format!(
                "a topic {:?} has been made meanwhile: delete that, and restore again",
                label.name
            )),
            None => Ok(NameRecord { live: Some(topic.clone()), ..record }),
        })
        .await?;
    }
    Ok(partitions)
}

/// Clears a place of an earlier topic of the same name, whose deletion the old cluster had begun.
async fn finish_deletion(host: &Host, deed: &Deed, name: &str, index: u32) -> Result<()> {
    let (_, tier) = require(host, "a restore")?.prefix.partition(name, index)?;
    let asked = tier.clone();
    let occupant = unblock(move || asked.occupant()).await?.map(TopicId);
    let Some(id) = occupant.filter(|id| !deed.topics.contains_key(id)) else { return Ok(()) };
    let owner = Deed::owner(deed.generation, id, Epoch(0));
    unblock(move || tier.delete(owner)).await
}

async fn partition(
    host: &Host,
    driver: &Driver,
    deed: &Deed,
    topic: &Topic,
    key: LogKey,
) -> Result<Option<RestoredPartition>> {
    let Label { name, replicas, .. } = &topic.label;
    let is_new = |it: &Catalog| it.topic(key.topic).is_none() && !it.logs.contains_key(&key);
    let published = if driver.look(|it| is_new(it.catalog())) {
        finish_deletion(host, deed, name, key.index).await?;
        let fenced = fence(host, name, key, (deed.generation, Epoch(0))).await?;
        let Some(published) = fenced else { return Ok(None) };
        for (cursor, offset) in published.summary.cursors() {
            let (key, value) = (Key::Cursor(key, cursor.clone()), Some(cursors::encode(*offset)));
            driver.swap(Change { key, version: 0, value }).await?;
        }
        let record =
            restored_record(topic, topic.target(key.index), &published, &mut || OsDisk.random());
        driver.swap(Change::of_log(key, 0, &record)).await?;
        published
    } else {
        let (_, tier) = require(host, "a restore")?.prefix.partition(name, key.index)?;
        unblock(move || tier.refresh()).await?
    };
    let offsets = published.offsets();
    Ok(Some(RestoredPartition {
        topic: name.clone(),
        partition: key.index,
        replicas: *replicas,
        first_offset: offsets.start,
        next_offset: offsets.end,
    }))
}
