//! Applies each topic's retention and compaction, to the partitions that may need it.
//!
//! A partition is looked at when it has changed, and when its oldest entries expire. So one that
//! sleeps costs nothing until then.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use log_core::Offset;
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Stats};
use tokio::time::{Instant, sleep, timeout};

use super::driver::Driver;
use super::holds::Progress;
use super::log::TopicLog;
use crate::api::Failure;
use crate::node::host::Host;
use crate::node::host::requests::on_log;
use crate::node::hosted::Hosted;
use crate::node::partition::{cleaning, cursors};
use crate::runtime::deadline_in;
use crate::topics::{LogKey, Settings};

/// How many partitions are looked at together.
const AT_ONCE: usize = 4;

/// The longest pause while entries that have expired are held back, as by a cursor.
const MAX_PAUSE: Duration = Duration::from_secs(600);

/// What the last look at a partition found.
#[derive(Clone, Copy, Default)]
struct Note {
    due: Option<Instant>,
    /// What a compaction's result depends on: the sealed entries, and how far tombstones may go.
    compacted: Option<(Offset, Offset)>,
    /// When that last changed.
    changed_at: Option<Instant>,
    /// When to compact all the same, for the tombstones that have come of age.
    compact_at: Option<Instant>,
}

pub(super) async fn run(host: &Host, driver: &Arc<Driver>) -> ! {
    let (mut notes, mut keys) = (BTreeMap::<LogKey, Note>::new(), BTreeSet::new());
    let mut progress = Progress::default();
    loop {
        sleep(host.config.protocol.clean_interval).await;
        keys.extend(progress.changes(driver).await);
        keys.append(&mut driver.tell(|machine, _| machine.take_dirty()));
        let now = Instant::now();
        keys.extend(
            notes.iter().filter(|(_, it)| it.due.is_some_and(|due| due <= now)).map(|it| *it.0),
        );
        // What is dropped cannot be brought back, so the rules must be the newest.
        if keys.is_empty() || driver.catch_up().await.is_err() {
            continue;
        }
        let looks: Vec<_> = std::mem::take(&mut keys)
            .into_iter()
            .map(|key| (key, notes.remove(&key).unwrap_or_default()))
            .collect();
        let look = |(key, note)| async move {
            // One partition whose disk hangs must not end the cleaning of all.
            let looked =
                timeout(2 * host.config.protocol.disk_timeout, look(host, driver, key, note));
            let late =
                |_| Err(Error::new(ErrorKind::TimedOut, "a partition takes too long").into());
            (key, note, looked.await.unwrap_or_else(late))
        };
        let mut looks = futures_util::stream::iter(looks).map(look).buffer_unordered(AT_ONCE);
        while let Some((key, old, looked)) = looks.next().await {
            match looked {
                Ok(note) => notes.extend(note.map(|note| (key, note))),
                Err(failure) => {
                    tracing::debug!("cleaning waits: {}", Error::from(failure));
                    notes.insert(
                        key,
                        Note { due: Some(deadline_in(Duration::from_secs(2))), ..old },
                    );
                }
            }
        }
    }
}

/// `None` if there is nothing to do until the partition changes.
async fn look(
    host: &Host,
    driver: &Arc<Driver>,
    key: LogKey,
    mut note: Note,
) -> Result<Option<Note>, Failure> {
    let log = TopicLog { driver: driver.clone(), key };
    let settings: Option<Settings> =
        driver.look(|it| Some(it.catalog().topic(key.topic)?.label.settings.clone()));
    let (Some(settings), Ok(_)) = (settings, log.bounds()) else { return Ok(None) };
    if driver.look(|machine| machine.is_ahead_of_catalog(key)) {
        return Err(Error::new(ErrorKind::Unavailable, "the catalog is behind").into());
    }
    let retention = settings.retention().filter(|_| log.leadership().is_leader);
    let compaction = settings.compaction();
    if retention.is_none() && compaction.is_none() {
        return Ok(None);
    }
    // This seals the last segment if it is old enough, since only sealed ones are cleaned.
    let mut stats = on_log(host, &log, |log| log.maintain().and_then(|()| log.stats())).await?;
    note.due = None;
    if let Some(rule) = retention {
        let has_evicted =
            stats.bucket.as_ref().is_some_and(|it| it.local_offset > stats.first_offset);
        if stats.segments.len() > 1 || has_evicted {
            cleaning::retain(&log, host, vec![rule.clone()]).await?;
            stats = on_log(host, &log, |log| log.stats()).await?;
        }
        note.due = rule.max_age.and_then(|age| expiry(&stats, age)).map(deadline_in);
    }
    if let Some(rule) = compaction {
        let (cursor, now) = (cursors::least(&log).await?, Instant::now());
        let young = first_within(&stats, rule.lag);
        let sealed = young.map(|it| it.0).or(stats.segments.last().map(|it| it.first_offset));
        let sealed = sealed.unwrap_or_default().min(stats.high_watermark);
        let freed =
            driver.look(|it| it.record(key).map(|it| it.tombstones_below)).unwrap_or_default();
        let has_changed = note.compacted.replace((sealed, freed)) != Some((sealed, freed));
        if has_changed || note.compact_at.is_some_and(|at| at <= now) {
            let changed_at =
                *note.changed_at.insert(note.changed_at.filter(|_| !has_changed).unwrap_or(now));
            // A pass may read the whole log, so those of one that stays the same get ever rarer.
            note.compact_at = Some(deadline_in(rule.tombstone_grace.max(now - changed_at)));
            driver.tell(|machine, now| machine.handle_cleaning(now, key, cursor, Some(rule)));
        }
        note.due = [note.due, note.compact_at, young.map(|it| it.1)].into_iter().flatten().min();
    }
    Ok(Some(note).filter(|note| note.due.is_some()))
}

/// Where the first segment starts that was appended to within `lag`, and when that no longer holds.
fn first_within(stats: &Stats, lag: Duration) -> Option<(Offset, Instant)> {
    stats.segments.iter().find_map(|segment| {
        let passed = OsDisk.now().saturating_sub(segment.last_append?).try_into().unwrap_or(0);
        let left = lag.checked_sub(Duration::from_millis(passed)).filter(|it| !it.is_zero())?;
        Some((segment.first_offset, deadline_in(left)))
    })
}

/// How long until the oldest segment, or object in the bucket, may have expired.
fn expiry(stats: &Stats, age: Duration) -> Option<Duration> {
    let kept = stats.segments.iter().filter(|it| it.next_offset > stats.first_offset);
    let evicted = stats.bucket.as_ref().and_then(|it| it.oldest_append);
    let oldest = evicted.into_iter().chain(kept.filter_map(|it| it.last_append)).min()?;
    let passed = OsDisk.now().saturating_sub(oldest);
    let passed = Duration::from_millis(passed.try_into().unwrap_or(0));
    Some(age.checked_sub(passed).unwrap_or_else(|| (passed - age).min(MAX_PAUSE)))
}
