//! A cluster's cursors: one record each in the coordinator, holding the offset in decimal.
//!
//! Once a move is acknowledged, no retention passes that cursor. Only the leader moves cursors and
//! decides on retention, and a lock keeps the two apart there. A later leader reads the cursors
//! only after its election, so a move counts once its leader has been confirmed after the swap.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use log_core::{Epoch, Offset};
use log_segment::{Error, ErrorKind, Result};
use tokio::sync::{RwLock, watch};
use tokio::time::sleep;

use super::{Joined, Partition};
use crate::api::Failure;
use crate::coordinator::raft::Embedded;
use crate::coordinator::{Swap, Versioned};
use crate::node::hosted::Hosted;
use crate::protocol::Request;
use crate::runtime::{closed, unblock};

/// They all travel in one snapshot of the coordinator.
const MAX_CURSORS: usize = 10_000;

/// Each move of a cursor has a share of this, and whoever decides on a trim has it whole.
pub(in crate::node) type Moves = RwLock<()>;

#[derive(Default)]
pub(super) struct Cursors {
    /// Whether those that this directory brought along are in the coordinator.
    are_adopted: watch::Sender<bool>,
    /// About how many there are, or zero before they have been counted.
    count: AtomicUsize,
    pub moves: Moves,
}

pub(in crate::node) fn encode(offset: Offset) -> Bytes {
    offset.to_string().into()
}

pub(in crate::node) fn decode(name: &str, record: &Versioned) -> Result<Offset> {
    let offset = str::from_utf8(&record.value).ok().and_then(|text| text.parse().ok());
    let unreadable =
        || Error::new(ErrorKind::Damaged, format!("the cursor {name:?} holds no offset"));
    offset.map(Offset).ok_or_else(unreadable)
}

fn strip(prefix: &str, records: Vec<(String, Versioned)>) -> Result<Vec<(String, Offset)>> {
    let cursor = |(key, record): (String, Versioned)| {
        Ok((key.strip_prefix(prefix).unwrap_or(&key).to_owned(), decode(&key, &record)?))
    };
    records.into_iter().map(cursor).collect()
}

/// Waits until the cursors that this directory brought along are in the coordinator.
pub(in crate::node) async fn adopted(partition: &Partition) -> Result<()> {
    let mut ready = partition.cursors.are_adopted.subscribe();
    ready.wait_for(|ready| *ready).await.map(drop).map_err(|_| closed())
}

pub(super) async fn check_room(partition: &Partition) -> Result<()> {
    let count = &partition.cursors.count;
    if !(1..MAX_CURSORS).contains(&count.fetch_add(1, Ordering::Relaxed)) {
        let listed = list(partition).await?.len();
        count.store(listed + 1, Ordering::Relaxed);
        if listed >= MAX_CURSORS {
            let message = format!("a cluster has at most {MAX_CURSORS} cursors: delete some");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
    }
    Ok(())
}

pub(in crate::node) async fn read(log: &impl Hosted, name: &str) -> Result<Option<Offset>> {
    log_segment::Cursor::check_name(name)?;
    let record = log.records().read(&(log.cursor_prefix().await? + name)).await?;
    (record.version != 0).then(|| decode(name, &record)).transpose()
}

pub(in crate::node) async fn list(log: &impl Hosted) -> Result<Vec<(String, Offset)>> {
    let prefix = log.cursor_prefix().await?;
    strip(&prefix, log.records().list(&prefix).await?)
}

pub(in crate::node) async fn change(
    log: &impl Hosted,
    name: &str,
    expected: Option<Option<Offset>>,
    to: Option<Offset>,
) -> Result<(), Failure> {
    if let Some(to) = to.filter(|to| !log.bounds().is_ok_and(|it| *to <= it.mark)) {
        let mark = log.ask_offset(Request::ConfirmMark).await?;
        if to > mark {
            let message = format!("offset {to} is past the high-water mark, {mark}");
            return Err(Error::new(ErrorKind::InvalidInput, message).into());
        }
    }
    log_segment::Cursor::check_name(name)?;
    let key = log.cursor_prefix().await? + name;
    let mut record = log.records().read(&key).await?;
    if record.version == 0 && to.is_some() {
        log.check_room_for_cursor().await?;
    }
    let _no_trim_begins = log.cursor_moves().read().await;
    loop {
        if let Some(expected) = expected {
            let now = (record.version != 0).then(|| decode(name, &record)).transpose()?;
            if now != expected {
                let show = |at: Option<Offset>| at.map_or("unset".into(), |at| format!("at {at}"));
                let message =
                    format!("the cursor {name:?} is {}, not {}", show(now), show(expected));
                return Err(Error::new(ErrorKind::Conflict, message).into());
            }
        }
        // A client that has moved on to a new leader may have made later commits. A version that
        // was read while this node still led is older than those, so the swap cannot undo them.
        let epoch = log.leadership().epoch;
        let first_offset = log.ask_offset(Request::ConfirmStart).await?;
        if let Some(asked) = to.filter(|to| *to < first_offset) {
            return Err(Failure::Gone { asked, first_offset });
        }
        let holds_more = to.is_some_and(|to| !decode(name, &record).is_ok_and(|was| was <= to));
        match log.records().swap(&key, record.version, to.map(encode)).await? {
            Swap::Done(_) if holds_more => return confirm_still_leading(log, epoch).await,
            Swap::Done(_) => return Ok(()),
            Swap::Stale(now) => record = now,
        }
    }
}

async fn confirm_still_leading(log: &impl Hosted, epoch: Epoch) -> Result<(), Failure> {
    let confirmed = log.ask_in(Some(epoch), Request::ConfirmMark);
    confirmed.await.map(drop).map_err(|_| {
        let message = "the leader changed while the cursor moved, and may not have seen it";
        Error::new(ErrorKind::OutcomeUnknown, message).into()
    })
}

pub(in crate::node) async fn least(log: &impl Hosted) -> Result<Option<Offset>> {
    Ok(list(log).await?.into_iter().map(|(_, offset)| offset).min())
}

/// Returns once the cursors that this directory brought along are in the coordinator.
pub(super) async fn bring_along(partition: &Partition, joined: &Joined) {
    let end = partition.log.get().map_or(Offset::MAX, |log| log.next_offset());
    while let Err(error) = adopt(partition, joined, end).await {
        tracing::warn!("cannot move this directory's cursors to the coordinator yet: {error}");
        sleep(Duration::from_millis(200)).await;
    }
    partition.cursors.are_adopted.send_replace(true);
}

/// A founder brings its cursors into the new cluster: those of a local log, and after a forced
/// recovery those in its former journal. The log ended at `end` when the cluster began.
async fn adopt(partition: &Partition, joined: &Joined, end: Offset) -> Result<()> {
    let (log, founder) = (partition.log()?, joined.founders.is_some());
    let prefix = partition.records.cursor_prefix(log.id());
    let (records, own) = (partition.records.clone(), partition.identity());
    let (on_log, on_prefix) = (log.clone(), prefix.clone());
    let (former, local, salvaged) = unblock(move || {
        let former = records.former_journals(own);
        let mut salvaged = Vec::new();
        for journal in former.iter().filter(|_| founder) {
            match Embedded::salvage(journal, &on_prefix).and_then(|all| strip(&on_prefix, all)) {
                Ok(cursors) => salvaged.extend(cursors),
                Err(error) => tracing::warn!("the cursors in {journal:?} are lost: {error}"),
            }
        }
        Ok((former, on_log.cursors()?, salvaged))
    })
    .await?;
    for (name, offset) in local.iter().chain(&salvaged).filter(|_| founder) {
        partition.records.swap(&format!("{prefix}{name}"), 0, Some(encode(*offset))).await?;
    }
    if joined.founders.as_ref().is_some_and(|founders| founders.len() == 1) {
        // A recovery can lose entries. A cursor past them would skip their replacements.
        for (key, record) in partition.records.list(&prefix).await? {
            if decode(&key, &record).is_ok_and(|offset| offset > end) {
                partition.records.swap(&key, record.version, Some(encode(end))).await?;
            }
        }
    }
    if founder {
        crate::node::host::topics::recovery::salvage_cursors(
            partition,
            &partition.config.dir,
            &former,
        )
        .await?;
    }
    unblock(move || {
        for journal in former {
            std::fs::remove_dir_all(&journal)
                .map_err(|cause| Error::io("remove", &journal, &cause))?;
        }
        local.iter().filter(|_| founder).try_for_each(|(name, _)| log.cursor(name)?.delete())
    })
    .await
}
