//! Reads the entries that only the bucket has, and checks that they are this log's.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use log_core::{EncodedBatch, Offset};

use super::{Piece, Published};
use crate::locks::Mutex;
use crate::read::{Entries, Entry, Rows, received_flaw};
use crate::segments::{LogState, Segments};
use crate::verify::Verified;
use crate::{Damage, Error, ErrorKind, Result, spawn_thread};

const FETCH_BYTES: usize = 1 << 20;

/// Runs `local`, or `evicted` if the bucket has taken the disk's place for `offset`, also meanwhile.
pub(crate) fn spanning<T>(
    segments: &Segments,
    offset: Offset,
    local: impl FnOnce() -> Result<T>,
    evicted: impl FnOnce() -> Result<T>,
) -> Result<T> {
    match local() {
        Err(error) if error.kind() == ErrorKind::Gone => {
            segments.state().check_in_log(offset)?;
            evicted()
        }
        outcome => outcome,
    }
}

/// The part of each object that is evicted, with its share of the bytes.
pub(crate) fn evicted_pieces(state: &LogState, published: &Published) -> Vec<Piece> {
    let clip = |piece: &Piece| {
        let Range { start, end } = piece.offsets;
        let offsets = start.max(state.start())..end.min(state.first_offset());
        let share = u128::from(offsets.end.0.saturating_sub(offsets.start.0));
        let bytes = (u128::from(piece.bytes) * share / u128::from(end - start)) as u64;
        (share > 0).then_some(Piece { offsets, bytes, ..*piece })
    };
    published.pieces.iter().filter_map(clip).collect()
}

/// The bucket's own start says nothing about the log's: it may follow a trim that this copy has not
/// heard of, or have lost entries.
fn unless_gone<T>(segments: &Segments, from: Offset, outcome: Result<T>) -> Result<T> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Gone => {
            segments.follow(true)?;
            segments.state().check_in_log(from)?;
            Err(error.leading_to(ErrorKind::Unavailable, "the bucket has been trimmed further"))
        }
        outcome => outcome,
    }
}

/// At least one batch from `from` on, which must be evicted.
pub(crate) fn read_evicted(segments: &Segments, from: Offset, max_bytes: usize) -> Result<Bytes> {
    let read = segments.tier()?.read_batches(segments.id, from, max_bytes);
    let (mut bytes, state) = (unless_gone(segments, from, read)?, segments.state());
    state.check_in_log(from)?;
    let (mut next, mut length) = (from, 0);
    for batch in log_core::batches(&bytes, segments.id) {
        let batch = batch.map_err(|flaw| received_flaw(next, flaw))?;
        let header = batch.header();
        let is_ours =
            header.first_offset <= next && header.epoch == state.layout.history.epoch_of(next);
        if next >= state.first_offset() || header.next_offset() > next && !is_ours {
            break;
        }
        (next, length) = (next.max(header.next_offset()), length + batch.as_bytes().len());
    }
    if next == from {
        let url = state.layout.head.bucket.as_ref().map_or("the bucket", |it| &it.url);
        let cause = "it lacks these entries, or has others in their place";
        return Err(Error::damaged(Damage::new(url, from..state.first_offset(), cause)));
    }
    bytes.truncate(length);
    Ok(bytes)
}

pub(crate) fn evicted_entry(segments: &Segments, offset: Offset) -> Result<Option<Entry>> {
    let batches = read_evicted(segments, offset, 1)?;
    Entries::new(segments.id, batches, offset..offset + 1).next().transpose()
}

/// The first of `offsets`, which are evicted, whose timestamp is `time` or later; or else their end.
pub(crate) fn evicted_offset_at(
    segments: &Segments,
    time: i64,
    offsets: Range<Offset>,
) -> Result<Offset> {
    segments.tier()?.offset_at(segments.id, time, offsets)
}

/// Reads and checks the evicted entries from `from` on, up to damage or about a MiB. It says where
/// to go on.
pub(crate) fn check_evicted(
    segments: &Segments,
    from: Offset,
    report: &mut Verified,
) -> Result<Offset> {
    let mut check = || {
        let batches = read_evicted(segments, from, FETCH_BYTES)?;
        report.bytes += batches.len() as u64;
        let mut entries = Entries::new(segments.id, batches, from..segments.first_offset());
        entries.try_for_each(|entry| entry.map(|_| report.entries += 1))?;
        Ok(entries.next_offset())
    };
    check().or_else(|error: Error| {
        if let Some(start) = error.first_offset() {
            return Ok(start);
        }
        let damage = error.damage().cloned().ok_or(error)?;
        let next = Some(damage.offsets.end).filter(|end| *end > from);
        report.damage.push(damage);
        Ok(next.unwrap_or(segments.first_offset()))
    })
}

/// Evicted batches that a reader has yet to go through.
#[derive(Debug)]
pub(crate) struct Fetched {
    window: Arc<Bytes>,
    position: usize,
    /// Where the last of them ends.
    end: Offset,
}

pub(crate) fn fetch(segments: &Segments, from: Offset) -> Result<Fetched> {
    let bytes = read_evicted(segments, from, FETCH_BYTES)?;
    let ends = log_core::batches(&bytes, segments.id).flatten().map(|it| it.header().next_offset());
    Ok(Fetched { end: ends.max().unwrap_or(from), window: Arc::new(bytes), position: 0 })
}

/// A [`fetch`] on a thread of its own.
#[derive(Debug)]
pub(crate) struct Fetching {
    pub from: Offset,
    slot: Arc<Mutex<(Option<Result<Fetched>>, Waker)>>,
}

impl Fetching {
    pub fn start(segments: &Arc<Segments>, from: Offset) -> Result<Self> {
        let slot = Arc::new(Mutex::new((None, Waker::noop().clone())));
        let (segments, shared) = (segments.clone(), slot.clone());
        spawn_thread("tidelog-fetch", move || {
            let outcome = (Some(fetch(&segments, from)), Waker::noop().clone());
            let (_, waker) = std::mem::replace(&mut *shared.lock(), outcome);
            waker.wake();
        })?;
        Ok(Self { from, slot })
    }

    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Result<Fetched>> {
        let (outcome, waker) = &mut *self.slot.lock();
        waker.clone_from(context.waker());
        outcome.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Fetched {
    pub(crate) fn reaches(&self, offset: Offset) -> bool {
        offset < self.end
    }

    /// Those of `offsets` in the batch that has their start, which it must reach.
    pub(crate) fn rows(&mut self, segments: &Segments, offsets: Range<Offset>) -> Result<Rows> {
        let flawed = |flaw| received_flaw(offsets.start, flaw);
        loop {
            let batch = EncodedBatch::decode(&self.window[self.position..], segments.id);
            let batch = batch.map_err(flawed)?;
            if batch.header().next_offset() > offsets.start {
                return Rows::new(&batch, self.window.clone(), self.position, offsets.clone())
                    .map_err(flawed);
            }
            self.position += batch.as_bytes().len();
        }
    }
}
