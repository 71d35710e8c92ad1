//! Keeps the bucket's [`Deed`]. Each node reads it once, and again only when an upload is refused.
//! The steward writes it when a topic changes.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use log_core::{Epoch, LogId};
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Result};
use tokio::time::timeout;

use super::super::admin::{self, Mode};
use super::super::driver::Driver;
use super::Bucket;
use crate::coordinator::Swap;
use crate::node::host::Host;
use crate::runtime::{closed, unblock};
use crate::topics::bucket::{Deed, Departed};
use crate::topics::{Label, Machine, TopicId};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// How many partitions are deleted or restored at once.
pub(super) const AT_ONCE: usize = 16;

/// The coordinator's record of the URL that the cluster has first used.
fn url_record(driver: &Driver) -> String {
    format!("{}bucket", driver.prefix)
}

pub(super) fn cluster(host: &Host) -> Result<LogId> {
    host.topics.cluster().map(|it| it.log).ok_or_else(closed)
}

pub(super) async fn keep(host: &Host, driver: &Driver, bucket: &Bucket) -> ! {
    let (mut listed, mut is_in_doubt) = (None, true);
    loop {
        let mut outcome = Ok(());
        if is_in_doubt {
            outcome = establish(host, driver, bucket).await;
        }
        let is_foreign = outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Conflict);
        if is_foreign {
            bucket.state.lock().deed = None;
            driver.may_lack_groups.store(true, Ordering::SeqCst);
        }
        if (outcome.is_ok() || is_foreign) && driver.look(Machine::is_steward) {
            outcome = outcome.and(tend(host, driver, bucket, &mut listed).await);
        }
        let pause = if outcome.is_ok() { LOOK_EVERY } else { RETRY_PAUSE };
        is_in_doubt = outcome.is_err();
        let former = std::mem::replace(&mut bucket.state.lock().deed_error, outcome.clone().err());
        if let (None, Err(error)) = (former, outcome) {
            tracing::warn!("{error}");
        }
        is_in_doubt |= timeout(pause, bucket.doubt.notified()).await.is_ok();
    }
}

/// Reads the deed, or makes it if the prefix is new.
async fn establish(host: &Host, driver: &Driver, bucket: &Bucket) -> Result<()> {
    let (cluster, prefix) = (cluster(host)?, bucket.prefix.clone());
    let mut deed = unblock(move || Deed::read(&*prefix)).await?;
    if deed.as_ref().is_none_or(|it| it.cluster == cluster) {
        // A node with a mistyped URL must not start a second history there.
        let (name, url) = (url_record(driver), bucket.prefix.url());
        if let Swap::Stale(first) = driver.records.swap(&name, 0, Some(url.clone().into())).await?
            && first.value != url
            && deed.is_none()
        {
            let first = String::from_utf8_lossy(&first.value);
            let message = format!(
                "the cluster's bucket is {first}, and this node has been given {url}: correct its \
                 --bucket, or first copy all objects there"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
    }
    if deed.is_none() {
        let new = Deed { id: OsDisk.random(), cluster, generation: 0, topics: BTreeMap::new() };
        let prefix = bucket.prefix.clone();
        let make = move || Deed::update(&*prefix, |old| Ok(old.unwrap_or(new.clone())));
        deed = Some(unblock(make).await?);
    }
    let deed = deed.ok_or_else(closed)?;
    deed.check(&*bucket.prefix, cluster)?;
    driver.may_lack_groups.store(driver.look(|it| deed.has_groups(it.catalog())), Ordering::SeqCst);
    bucket.state.lock().deed = Some((deed.id, deed.generation));
    Ok(())
}

/// Brings the deed's topics up to date, and then deletes what the bucket has of deleted ones.
async fn tend(
    host: &Host,
    driver: &Driver,
    bucket: &Bucket,
    listed: &mut Option<BTreeMap<TopicId, Label>>,
) -> Result<()> {
    let (live, departed) = driver.look(|it| {
        let topics = it.catalog().topics().filter(|it| it.label.settings.is_in_bucket());
        (BTreeMap::from_iter(topics.map(|it| (it.id, it.label.clone()))), it.catalog().departed())
    });
    // What is below another cluster's prefix is not this one's to list or delete.
    let generation = bucket.generation();
    if generation.is_some() && (listed.as_ref() != Some(&live) || !departed.is_empty()) {
        let (cluster, prefix) = (cluster(host)?, bucket.prefix.clone());
        let (topics, departed) = (live.clone(), departed.clone());
        let note = move || {
            Deed::update(&*prefix, |deed| {
                let missing = || Error::new(ErrorKind::Unavailable, "the bucket's deed has gone");
                let mut deed = deed.ok_or_else(missing)?;
                deed.check(&*prefix, cluster)?;
                deed.note(&topics, &departed);
                Ok(deed)
            })
        };
        *listed = None;
        unblock(note).await?;
        *listed = Some(live);
    }
    // A node that has been given the wrong bucket leaves the deletions to one with the right one.
    if generation.is_none() && !departed.is_empty() {
        let first = driver.records.read(&url_record(driver)).await?;
        if first.version != 0 && first.value != bucket.prefix.url() {
            return Ok(());
        }
    }
    for Departed { name, id, partitions } in departed {
        if let Some(generation) = generation {
            let delete = async |index| {
                let (_, tier) = bucket.prefix.partition(&name, index)?;
                unblock(move || tier.delete(Deed::owner(generation, id, Epoch(0)))).await
            };
            let deletions = stream::iter(0..partitions).map(delete).buffer_unordered(AT_ONCE);
            deletions.try_collect::<()>().await?;
        }
        admin::update(host, driver, &name, Mode::Apply, |_, mut record| {
            let tombstones = record.tombstones.iter_mut();
            tombstones.filter(|it| it.id == id).for_each(|it| it.in_bucket = 0);
            Ok(record)
        })
        .await?;
    }
    Ok(())
}
