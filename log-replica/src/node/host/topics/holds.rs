//! How far consumer groups let `drop_applied` go.
//!
//! A partition's leader asks the group coordinator while it decides on a trim, and holds the lock
//! that [`TopicLog::span`] waits for. A join or a reset is stored first, and then asks each leader
//! for its span. So either the trim knows of the group, or the span knows of the trim.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use futures_util::StreamExt;
use log_core::{Offset, Position};
use log_segment::{Error, ErrorKind, Result};
use tokio::time::timeout;

use super::driver::Driver;
use super::groups;
use super::health::PATIENCE;
use super::log::TopicLog;
use crate::api::topics::PeerRequest;
use crate::api::{Failure, LONG_POLL};
use crate::node::host::Host;
use crate::node::hosted::Hosted;
use crate::topics::rebuild::is_recovered_between;
use crate::topics::{LogKey, Machine, TopicId};

/// Answers [`PeerRequest::Holds`].
pub(super) async fn answer(host: &Host, id: TopicId, index: Option<u32>) -> Result<Vec<Position>> {
    look(&*host.topics.started().await?, id, index).await
}

async fn look(driver: &Driver, id: TopicId, index: Option<u32>) -> Result<Vec<Position>> {
    let holds = match index {
        Some(index) => {
            groups::query(driver, |it| it.holds(id, index..index.saturating_add(1))).await
        }
        None => {
            let count =
                driver.look(|it| it.catalog().topic(id).map_or(0, |it| it.label.partitions));
            groups::peek(driver, |it| it.holds(id, 0..count)).ok_or(Failure::NotLeader)
        }
    };
    Ok(holds?)
}

/// The same, from whichever node coordinates the groups.
async fn ask(driver: &Driver, id: TopicId, index: Option<u32>) -> Result<Vec<Position>> {
    let Some(key) = driver.look(groups::log_key) else {
        let is_in_bucket = |it: &Machine| {
            it.catalog().topic(id).is_some_and(|topic| topic.label.settings.is_in_bucket())
        };
        if driver.may_lack_groups.load(Ordering::SeqCst) && driver.look(is_in_bucket) {
            let message = "the bucket may have groups' offsets that are yet to be restored";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        return groups::check_absent(driver).await.map(|()| Vec::new());
    };
    match driver.look(|it| it.view(key).leader.map(|leader| (leader, leader == it.id()))) {
        Some((_, true)) => look(driver, id, index).await,
        leader => {
            let leaderless =
                || Error::new(ErrorKind::Unavailable, "the groups have no coordinator");
            let address = leader.and_then(|(id, _)| driver.address(id)).ok_or_else(leaderless)?;
            driver.calls.ask(&address, PeerRequest::Holds(id, index), PATIENCE).await?.unpack()
        }
    }
}

/// The least offset that any group has yet to handle in a partition that this node leads.
pub(super) async fn least(log: &TopicLog) -> Result<Option<Offset>> {
    let holds = ask(&log.driver, log.key.topic, Some(log.key.index)).await?;
    let Some(&Position { epoch, offset }) = holds.first() else { return Ok(None) };
    let end = match is_recovered_between(epoch, log.leadership().epoch) {
        true => log.end_of_epoch(epoch).await?,
        false => None,
    };
    Ok(Some(end.map_or(offset, |end| end.min(offset))))
}

/// What the groups held of each topic with `drop_applied` at the last look.
#[derive(Default)]
pub(super) struct Progress(BTreeMap<TopicId, Vec<Position>>);

impl Progress {
    /// The partitions that this node leads and whose groups have moved.
    pub async fn changes(&mut self, driver: &Driver) -> Vec<LogKey> {
        let watched = |machine: &Machine| {
            let topics =
                groups::log_key(machine).into_iter().flat_map(|_| machine.catalog().topics());
            let topics = topics.filter(|it| it.label.settings.drops_applied());
            Vec::from_iter(topics.map(|it| it.id).filter(|&id| machine.marks(id).next().is_some()))
        };
        let (ids, mut changed) = (driver.look(watched), Vec::new());
        let mut known = std::mem::take(&mut self.0);
        self.0.extend(ids.iter().filter_map(|id| known.remove_entry(id)));
        let answers =
            futures_util::stream::iter(ids).map(async |id| (id, ask(driver, id, None).await));
        let compare = answers.buffer_unordered(16).for_each(|(id, answer)| {
            if let Ok(new) = answer {
                let old = self.0.entry(id).or_default();
                let indexes =
                    (0..new.len().max(old.len())).filter(|&at| new.get(at) != old.get(at));
                changed.extend(indexes.map(|index| id.log(index as u32)));
                *old = new;
            }
            async {}
        });
        // Other partitions must be cleaned whatever becomes of the groups.
        let _ = timeout(LONG_POLL, compare).await;
        driver.look(|it| changed.retain(|&key| it.view(key).leader == Some(it.id())));
        changed
    }
}
