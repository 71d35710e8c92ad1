//! A group's cursors: one record each in the coordinator, holding the offset in decimal.
//!
//! Once a move is acknowledged, no retention passes that cursor. Only the leader moves cursors and
//! decides on retention, and a lock keeps the two apart there. A later leader reads the cursors
//! only after its election, so a move counts once its leader has been confirmed after the swap.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use log_core::{Epoch, Offset};
use log_segment::{Error, ErrorKind, Result};
use tokio::time::sleep;

use super::coordination::{Joined, journals};
use super::shared::{Event, Shared};
use crate::api::Failure;
use crate::coordinator::raft::Embedded;
use crate::coordinator::{Swap, Versioned};
use crate::protocol::Request;
use crate::runtime::{closed, unblock};

/// They all travel in one snapshot of the coordinator.
const MAX_CURSORS: usize = 10_000;

fn encode(offset: Offset) -> Bytes {
    offset.to_string().into()
}

fn decode(name: &str, record: &Versioned) -> Result<Offset> {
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
pub(super) async fn adopted(shared: &Shared) -> Result<()> {
    let mut ready = shared.records.cursors_ready.subscribe();
    ready.wait_for(|ready| *ready).await.map(drop).map_err(|_| closed())
}

async fn prefix(shared: &Shared) -> Result<String> {
    shared.records.limited(ErrorKind::Unavailable, adopted(shared)).await?;
    Ok(shared.records.cursor_prefix(shared.log()?.id()))
}

pub(super) async fn read(shared: &Shared, name: &str) -> Result<Option<Offset>> {
    log_segment::Cursor::check_name(name)?;
    let record = shared.records.read(&(prefix(shared).await? + name)).await?;
    (record.version != 0).then(|| decode(name, &record)).transpose()
}

pub(super) async fn list(shared: &Shared) -> Result<Vec<(String, Offset)>> {
    let prefix = prefix(shared).await?;
    let cursors = strip(&prefix, shared.records.list(&prefix).await?)?;
    shared.records.cursor_count.store(cursors.len(), Ordering::Relaxed);
    Ok(cursors)
}

pub(super) async fn change(
    shared: &Shared,
    name: &str,
    expected: Option<Option<Offset>>,
    to: Option<Offset>,
) -> Result<(), Failure> {
    log_segment::Cursor::check_name(name)?;
    let key = prefix(shared).await? + name;
    let mut record = shared.records.read(&key).await?;
    if record.version == 0
        && to.is_some()
        && shared.records.cursor_count.fetch_add(1, Ordering::Relaxed) >= MAX_CURSORS
        && list(shared).await?.len() >= MAX_CURSORS
    {
        let message = format!("a group has at most {MAX_CURSORS} cursors: delete some");
        return Err(Error::new(ErrorKind::TooLarge, message).into());
    }
    let _no_trim_begins = shared.cursor_moves.read().await;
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
        let epoch = shared.leadership.borrow().epoch;
        let first_offset = shared.ask_offset(Request::ConfirmStart).await?;
        if let Some(asked) = to.filter(|to| *to < first_offset) {
            return Err(Failure::Gone { asked, first_offset });
        }
        let holds_more = to.is_some_and(|to| !decode(name, &record).is_ok_and(|was| was <= to));
        match shared.records.swap(&key, record.version, to.map(encode)).await? {
            Swap::Done(_) if holds_more => return confirm_still_leading(shared, epoch).await,
            Swap::Done(_) => return Ok(()),
            Swap::Stale(now) => record = now,
        }
    }
}

async fn confirm_still_leading(shared: &Shared, epoch: Epoch) -> Result<(), Failure> {
    let confirmed = shared.send(|asker| Event::RequestIn(epoch, Request::ConfirmMark, asker));
    confirmed.await.map(drop).map_err(|_| {
        let message = "the leader changed while the cursor moved, and may not have seen it";
        Error::new(ErrorKind::OutcomeUnknown, message).into()
    })
}

pub(super) async fn least(shared: &Shared) -> Result<Option<Offset>> {
    Ok(list(shared).await?.into_iter().map(|(_, offset)| offset).min())
}

/// Returns once the cursors that this directory brought along are in the coordinator.
pub(super) async fn bring_along(shared: &Shared, joined: &Joined) {
    let end = shared.log.get().map_or(Offset::MAX, |log| log.next_offset());
    while let Err(error) = adopt(shared, joined, end).await {
        tracing::warn!("cannot move this directory's cursors to the coordinator yet: {error}");
        sleep(Duration::from_millis(200)).await;
    }
    shared.records.cursors_ready.send_replace(true);
}

/// A founder brings its cursors into the new group: those of a local log, and after a forced
/// recovery those in its former journal. The log ended at `end` when the group began.
async fn adopt(shared: &Shared, joined: &Joined, end: Offset) -> Result<()> {
    let (log, founder) = (shared.log()?, joined.founders.is_some());
    let prefix = shared.records.cursor_prefix(log.id());
    let (folder, own) = (journals(shared), format!("{:016x}", joined.identity));
    let (on_log, on_prefix) = (log.clone(), prefix.clone());
    let (former, local, salvaged) = unblock(move || {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let is_former =
            |name: &str| name.len() == 16 && u64::from_str_radix(name, 16).is_ok() && name != own;
        let former: Vec<PathBuf> = entries
            .filter(|entry| entry.file_name().to_str().is_some_and(is_former))
            .map(|entry| entry.path())
            .collect();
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
        shared.records.swap(&format!("{prefix}{name}"), 0, Some(encode(*offset))).await?;
    }
    if joined.founders.as_ref().is_some_and(|founders| founders.len() == 1) {
        // A recovery can lose entries. A cursor past them would skip their replacements.
        for (key, record) in shared.records.list(&prefix).await? {
            if decode(&key, &record).is_ok_and(|offset| offset > end) {
                shared.records.swap(&key, record.version, Some(encode(end))).await?;
            }
        }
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
