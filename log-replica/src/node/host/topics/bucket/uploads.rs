//! Has each leader publish its partition, and each replica evict what is published.
//!
//! A *look* at a partition never waits for the bucket, so the lag is known while that hangs. It is
//! taken when the partition has changed or has asked for one, so one that sleeps costs nothing. What
//! needs the bucket is a *trip*, and waits for its turn.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use log_core::{Epoch, Offset};
use log_segment::bucket::{Backlog, Duty};
use log_segment::{Error, ErrorKind, Log, Result, Summary};
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::super::driver::Driver;
use super::super::health::PATIENCE;
use super::super::log::TopicLog;
use super::Bucket;
use crate::api::topics::PeerRequest;
use crate::node::host::Host;
use crate::node::host::requests::on_log;
use crate::node::hosted::Hosted;
use crate::node::partition::cursors;
use crate::runtime::{deadline_in, unblock};
use crate::topics::LogKey;
use crate::topics::bucket::Deed;

const TICK: Duration = Duration::from_millis(250);
/// How often a replica that waits for something looks again, and damage is looked for.
const PAUSE: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const MAX_LOOKS: usize = 4;
/// Each may have a pack in memory.
const MAX_TRIPS: usize = 4;

/// What is remembered of a partition that has something to do.
#[derive(Default)]
struct Note {
    due: Option<Instant>,
    is_looked_at: bool,
    is_travelling: bool,
    /// Whether a look has asked for a trip since the last one began.
    wants_trip: bool,
    /// Nothing that is unpublished has waited since before this.
    waiting_since: Option<Instant>,
    /// After a failure, when the next trip may begin, and how long that is after the last.
    backoff: Option<(Instant, Duration)>,
}

#[derive(Default)]
struct Schedule {
    notes: BTreeMap<LogKey, Note>,
    looks: BTreeSet<(Instant, LogKey)>,
    trips: VecDeque<LogKey>,
}

/// What a look has found.
#[derive(Default)]
struct Sight {
    /// The bytes that the bucket lacks, if this node leads.
    lag: Option<u64>,
    needs_trip: bool,
    again_in: Option<Duration>,
}

/// What a trip has left to do.
struct Left {
    backlog: Backlog,
    /// Whether it was to publish all that had waited.
    was_due: bool,
    interval: Duration,
}

impl Schedule {
    fn look_at(&mut self, key: LogKey, at: Instant) {
        let note = self.notes.entry(key).or_default();
        if note.due.is_none_or(|due| at < due) {
            note.due.replace(at).into_iter().for_each(|due| _ = self.looks.remove(&(due, key)));
            self.looks.insert((at, key));
        }
    }

    fn next_look(&mut self, now: Instant) -> Option<LogKey> {
        let is_free = |(_, key): &&(_, LogKey)| !self.notes[key].is_looked_at;
        let (at, key) = *self.looks.iter().take_while(|it| it.0 <= now).find(is_free)?;
        self.looks.remove(&(at, key));
        let note = self.notes.get_mut(&key)?;
        (note.due, note.is_looked_at) = (None, true);
        Some(key)
    }

    fn on_look(&mut self, key: LogKey, sight: &Sight) {
        let note = self.notes.entry(key).or_default();
        note.is_looked_at = false;
        if !sight.needs_trip {
            (note.waiting_since, note.backoff) = (None, None);
        }
        match note.backoff.filter(|(until, _)| *until > Instant::now()) {
            Some((until, _)) => self.look_at(key, until),
            None if sight.needs_trip => self.ask_for_trip(key),
            None => {}
        }
        sight.again_in.into_iter().for_each(|pause| self.look_at(key, deadline_in(pause)));
        self.forget_if_idle(key);
    }

    fn ask_for_trip(&mut self, key: LogKey) {
        let note = self.notes.entry(key).or_default();
        if !std::mem::replace(&mut note.wants_trip, true) && !note.is_travelling {
            self.trips.push_back(key);
        }
    }

    /// With the time since which something may have waited.
    fn next_trip(&mut self) -> Option<(LogKey, Instant)> {
        let key = self.trips.pop_front()?;
        let note = self.notes.get_mut(&key)?;
        (note.wants_trip, note.is_travelling) = (false, true);
        Some((key, *note.waiting_since.get_or_insert_with(Instant::now)))
    }

    fn on_trip(&mut self, key: LogKey, began: Instant, left: Option<&Left>) {
        let note = self.notes.entry(key).or_default();
        note.is_travelling = false;
        let mut goes_again = std::mem::take(&mut note.wants_trip);
        let Some(&Left { backlog, was_due, interval }) = left else {
            let pause = note.backoff.map_or(TICK, |(_, last)| (last * 2).min(MAX_BACKOFF));
            note.backoff = Some((deadline_in(pause), pause));
            return self.look_at(key, deadline_in(pause));
        };
        note.backoff = None;
        match backlog {
            Backlog::None => note.waiting_since = None,
            Backlog::Pressing => goes_again = true,
            Backlog::Waiting => {
                let since = note.waiting_since.filter(|_| !was_due).unwrap_or(began);
                note.waiting_since = Some(since);
                self.look_at(key, deadline_in(interval.saturating_sub(since.elapsed()).max(TICK)));
            }
        }
        if goes_again {
            self.ask_for_trip(key);
        }
        self.forget_if_idle(key);
    }

    fn forget_if_idle(&mut self, key: LogKey) {
        let is_busy =
            |it: &Note| it.due.is_some() || it.is_looked_at || it.is_travelling || it.wants_trip;
        if !self.notes.get(&key).is_some_and(is_busy) {
            self.notes.remove(&key);
        }
    }
}

pub(super) async fn run(host: &Host, driver: &Arc<Driver>, bucket: &Bucket) -> ! {
    let (mut schedule, mut ticks) = (Schedule::default(), interval(TICK));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut looks, mut trips) = (FuturesUnordered::new(), FuturesUnordered::new());
    let (log, mut searched_at) = (|key| TopicLog { driver: driver.clone(), key }, Instant::now());
    loop {
        while looks.len() < MAX_LOOKS
            && let Some(key) = schedule.next_look(Instant::now())
        {
            looks.push(async move { (key, look(host, bucket, &log(key)).await) });
        }
        while trips.len() < MAX_TRIPS
            && let Some((key, since)) = schedule.next_trip()
        {
            trips.push(async move { (key, Instant::now(), trip(bucket, &log(key), since).await) });
        }
        tokio::select! {
            now = ticks.tick() => {
                let mut keys = driver.tell(|machine, _| machine.take_unpublished());
                if searched_at.elapsed() >= PAUSE {
                    searched_at = now;
                    keys.extend(driver.look(|machine| machine.damaged_in_bucket()));
                    // A partition that has left the node says so to nobody.
                    let state = bucket.state.lock();
                    let known = Vec::from_iter(state.lag.keys().chain(state.failures.keys()).copied());
                    drop(state);
                    keys.extend(known.into_iter().filter(|&key| log(key).bounds().is_err()));
                }
                keys.into_iter().for_each(|key| schedule.look_at(key, now));
            }
            Some((key, sight)) = looks.next() => {
                let sight = sight.unwrap_or_else(|error| {
                    tracing::debug!("eviction waits: {error}");
                    Sight { again_in: Some(PAUSE), ..Sight::default() }
                });
                schedule.on_look(key, &sight);
                bucket.note_lag(key, sight.lag);
                if !sight.needs_trip {
                    bucket.note_failure(driver, key, None);
                }
            }
            Some((key, began, left)) = trips.next() => {
                schedule.on_trip(key, began, left.as_ref().ok());
                bucket.note_failure(driver, key, left.err());
                // Retention needs to know what the bucket holds.
                driver.tell(|machine, _| machine.ask_for_cleaning(key));
            }
        }
    }
}

impl Bucket {
    fn note_lag(&self, key: LogKey, lag: Option<u64>) {
        let lags = &mut self.state.lock().lag;
        match lag.filter(|lag| *lag > 0) {
            Some(lag) => lags.insert(key, lag),
            None => lags.remove(&key),
        };
    }

    fn note_failure(&self, driver: &Driver, key: LogKey, error: Option<Error>) {
        let Some(error) = error else { return drop(self.state.lock().failures.remove(&key)) };
        let error = error.context(driver.look(|it| it.catalog().name_of(key)));
        if error.kind() == ErrorKind::Conflict {
            self.doubt.notify_one();
        }
        let failures = &mut self.state.lock().failures;
        // An outage concerns every partition, and is told once.
        if failures.is_empty() {
            tracing::warn!("an upload has failed, and will be tried again: {error}");
        }
        failures.insert(key, error);
    }
}

fn lag(log: &Log) -> u64 {
    let end = log.published().map_or(Offset(0), |it| it.offsets().end);
    if end < log.high_watermark() { log.bytes_from(end) } else { 0 }
}

async fn look(host: &Host, bucket: &Bucket, log: &TopicLog) -> Result<Sight> {
    if log.bounds().is_err() {
        return Ok(Sight::default());
    }
    let see = |log: &Log| Ok((log.upload_interval(), lag(log), log.next_eviction()?));
    let (interval, lag, eviction) = on_log(host, log, see).await?;
    let (leadership, is_damaged) =
        (log.leadership(), log.driver.look(|machine| machine.is_damaged(log.key)));
    let lag = leadership.is_leader.then_some(lag);
    // The log has yet to be opened with its new settings, or the deed to be read.
    let Some((url, deed)) = bucket.identity().filter(|_| interval.is_some()) else {
        let store = log.driver.tell(|machine, now| machine.store(now, log.key));
        // These looks would keep it from ever being idle for long enough.
        if let Some(store) = store.filter(|_| interval.is_none()) {
            unblock(move || store.park()).await?;
        }
        return Ok(Sight { lag, needs_trip: false, again_in: Some(PAUSE) });
    };
    let mut sight =
        Sight { lag, needs_trip: leadership.is_leader || is_damaged, again_in: eviction };
    if eviction == Some(Duration::ZERO) {
        // A leader's trips evict, and a look after them finds out when more is due.
        sight.again_in = Some(PAUSE);
        let leader = leadership.leader.filter(|_| !leadership.is_leader);
        if let Some(address) = leader.and_then(|id| log.driver.address(id)) {
            let request = PeerRequest::Published(log.key, url, deed);
            let asked = log.driver.calls.ask(&address, request, PATIENCE);
            if let Some(bytes) = asked.await?.unpack::<Option<Vec<u8>>>()? {
                let published = Summary::from_bytes(&bytes)?;
                unblock(log.visit_slowly(Box::new(move |log| log.evict(&published)))?).await?;
            }
        }
    }
    Ok(sight)
}

async fn trip(bucket: &Bucket, log: &TopicLog, since: Instant) -> Result<Left> {
    let idle = Left { backlog: Backlog::None, was_due: false, interval: PAUSE };
    let (leadership, key) = (log.leadership(), log.key);
    let Some(generation) = bucket.generation().filter(|_| log.bounds().is_ok()) else {
        return Ok(idle);
    };
    let has_cursors = leadership.is_leader && log.driver.look(|it| it.catalog().has_cursors(key));
    let cursors = if has_cursors { cursors::list(log).await? } else { Vec::new() };
    let epoch: Option<Epoch> = leadership.is_leader.then_some(leadership.epoch);
    // In this order, since every trim is in the record before it is in the log.
    let start = log.bounds()?.first_offset;
    let limits =
        log.driver.look(|it| it.record(key).map(|it| (it.first_offset, it.tombstones_below)));
    let Some((trimmed, purged)) = limits else { return Ok(idle) };
    let earlier_start = Some(trimmed).filter(|it| *it < start);
    let work = move |log: &Log| {
        let mended = log.mend_from_bucket();
        let Some((epoch, interval)) = epoch.zip(log.upload_interval()) else {
            return mended.map(|()| (idle, None));
        };
        let (owner, is_due) =
            (Deed::owner(generation, key.topic, epoch), since.elapsed() >= interval);
        let backlog = log.publish_some(&Duty { owner, cursors, is_due, earlier_start, purged })?;
        mended.map(|()| (Left { backlog, was_due: is_due, interval }, Some(lag(log))))
    };
    let (left, lag) = unblock(log.visit_slowly(Box::new(work))?).await?;
    bucket.note_lag(key, lag);
    Ok(left)
}

/// Answers [`PeerRequest::Published`].
pub(in super::super) async fn published(
    host: &Host,
    log: &TopicLog,
    asker: (String, u64),
) -> Result<Option<Vec<u8>>> {
    if host.topics.bucket.as_ref().and_then(Bucket::identity) != Some(asker) {
        return Ok(None);
    }
    let describe = |log: &Log| {
        Ok(log.published().map(|it| it.summary.clone().with_cursors(Vec::new()).to_bytes()))
    };
    on_log(host, log, describe).await
}
