//! Reads entries in order, across rolls, trims, compaction and eviction, without gap or repeat.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use log_core::{Epoch, Offset};

use crate::bucket::{Fetched, Fetching, fetch};
use crate::dir::poll_pause;
use crate::read::{Entry, OffsetRange, Rows, next_rows, received_flaw, seek};
use crate::segments::{LogState, ReadLimit, ReaderPlace, Registration, Walk};
use crate::store::Store;
use crate::{Error, ErrorKind, Result};

/// The entries of a range, in order. It keeps the log open, unless that is closed explicitly.
///
/// At the end of the log it gives `None`, and more entries once there are any: see [`Self::wait`].
/// It never steps over damage. After an error it gives `None` once, so that loops end, and then
/// tries the same offset again.
#[derive(Debug)]
pub struct Reader {
    store: Store,
    read_limit: ReadLimit,
    next: Offset,
    stop: Offset,
    /// Whether it is to start wherever the log does, and has read nothing yet.
    follows_start: bool,
    /// The store's revision, as of which the rest holds.
    revision: u64,
    /// How far it may read without another look at the state.
    limit: Offset,
    /// The epoch of the last batch that it read from, by which it notices a truncation.
    epoch: Option<Epoch>,
    /// Only the bucket has the entries below this.
    local_offset: Offset,
    fetched: Option<Fetched>,
    fetching: Option<Fetching>,
    walk: Option<Walk>,
    rows: Option<Rows>,
    has_failed: bool,
    /// Set while a task waits for more.
    registration: Option<Registration>,
}

impl Reader {
    pub(crate) fn new(
        store: Store,
        range: impl OffsetRange,
        read_limit: ReadLimit,
    ) -> Result<Self> {
        let (start, stop) = range.bounds();
        let state = store.segments.current()?;
        let next = start.unwrap_or(state.start());
        state.check_in_log(next)?;
        let (revision, local_offset) = (store.segments.revision(), state.first_offset());
        drop(state);
        let (follows_start, limit) = (start.is_none(), Offset(0));
        let (epoch, walk, rows, has_failed) = (None, None, None, false);
        Ok(Self {
            store,
            read_limit,
            next,
            stop,
            follows_start,
            revision,
            limit,
            epoch,
            local_offset,
            fetched: None,
            fetching: None,
            walk,
            rows,
            has_failed,
            registration: None,
        })
    }

    /// The offset that it reads next.
    pub fn next_offset(&self) -> Offset {
        self.next
    }

    /// Whether it has reached the end of its range, so that waiting is of no use.
    pub fn is_done(&self) -> bool {
        self.next >= self.stop
    }

    /// Blocks until the log has grown past [`Self::next_offset`], for `timeout` at most, and says
    /// whether it has.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        let (start, segments) = (Instant::now(), self.store.segments.clone());
        loop {
            segments.check()?;
            if !self.is_done() {
                self.refresh()?;
            }
            let left = timeout.saturating_sub(start.elapsed());
            if self.next < self.limit || self.is_done() || left.is_zero() {
                return Ok(self.next < self.limit);
            }
            if self.store.writer.is_none() || self.read_limit == ReadLimit::Written {
                std::thread::sleep(poll_pause(start).min(left));
            } else {
                segments.watch(left, || segments.has_news(&self.place()));
            }
        }
    }

    /// As [`Self::wait`] without a timeout, for async code on any executor. The writer's handle
    /// wakes the task itself. A read-only one has a thread look at the directory while tasks wait.
    pub fn poll_wait(&mut self, context: &mut Context<'_>) -> Poll<Result<bool>> {
        self.registration = None;
        let mut has_more = self.wait(Duration::ZERO)?;
        if !has_more && !self.is_done() {
            let registration =
                Registration::new(&self.store.segments, self.place(), context.waker())?;
            // A submit that is under way may have missed the waker, so the next look must see it.
            if let (ReadLimit::Written, Some(writer)) = (self.read_limit, &self.store.writer) {
                writer.appender.await_submits();
            }
            has_more = self.wait(Duration::ZERO)?;
            if !has_more && !self.is_done() {
                self.registration = Some(registration);
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(has_more))
    }

    /// Whether the next entry has to come from the bucket first. Unstable.
    #[doc(hidden)]
    #[inline]
    pub fn needs_fetch(&self) -> bool {
        self.next < self.store.segments.first_offset()
            && !self.is_done()
            && !self.fetched.as_ref().is_some_and(|it| it.reaches(self.next))
    }

    /// Has another thread wait for the bucket, if the next entry is there. Unstable.
    #[doc(hidden)]
    #[cold]
    pub fn poll_fetch(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.store.segments.check()?;
        while self.needs_fetch() {
            let started = self.fetching.take().filter(|it| it.from == self.next);
            let fetching =
                started.map_or_else(|| Fetching::start(&self.store.segments, self.next), Ok)?;
            let Poll::Ready(fetched) = fetching.poll(context) else {
                self.fetching = Some(fetching);
                return Poll::Pending;
            };
            match fetched {
                Ok(fetched) => self.fetched = Some(fetched),
                // This moves a reader that is to start wherever the log does, and fails any other.
                Err(error) if error.kind() == ErrorKind::Gone => self.refresh()?,
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn place(&self) -> ReaderPlace {
        ReaderPlace { next: self.next, read_limit: self.read_limit, revision: self.revision }
    }

    /// As `next`, but lends the entry until the next call. That spares counting references,
    /// and is the fastest way to replay.
    #[inline(always)]
    pub fn next_ref(&mut self) -> Option<Result<&Entry>> {
        // The first entry of each batch takes the slow path, which notes its epoch.
        if !(self.is_current() && self.rows.as_mut().and_then(Rows::run_on).is_some())
            && let Err(error) = self.step_slowly()?
        {
            return Some(Err(error));
        }
        let entry = &self.rows.as_ref()?.entry;
        self.next = entry.offset() + 1;
        Some(Ok(entry))
    }

    /// As [`Self::next_ref`], but only if that entry has the very next offset and lies in the same
    /// bytes as the last. Whatever keeps the last entry alive then keeps this one too. It does not
    /// look at the log again, so it is for calls that follow `next_ref` at once.
    #[inline(always)]
    pub fn next_adjoining(&mut self) -> Option<&Entry> {
        let rows = self.rows.as_mut()?;
        rows.run_on()?;
        self.next = rows.entry.offset() + 1;
        Some(&rows.entry)
    }

    /// Finds out how far it may read, and whether what it has read still stands.
    fn refresh(&mut self) -> Result<()> {
        if let (ReadLimit::Written, Some(writer)) = (self.read_limit, &self.store.writer) {
            writer.appender.write_out()?;
        }
        let segments = self.store.segments.clone();
        let state = segments.current()?;
        if segments.revision() != self.revision {
            (self.walk, self.rows, self.limit) = (None, None, Offset(0));
            self.check_still_valid(&state)?;
            (self.revision, self.local_offset) = (segments.revision(), state.first_offset());
        }
        self.limit = state.end(self.read_limit).min(self.stop);
        let segment = state.segment(self.next, self.read_limit);
        drop(state);
        self.walk.take_if(|walk| walk.segment.generation != segment.generation);
        if let Some(walk) = self.walk.as_mut().filter(|walk| walk.segment.bytes < segment.bytes) {
            walk.extend(segment);
        }
        Ok(())
    }

    fn check_still_valid(&mut self, state: &LogState) -> Result<()> {
        if self.follows_start {
            self.next = state.start();
        }
        state.check_in_log(self.next)?;
        let is_valid = |epoch| {
            self.next <= state.end(ReadLimit::Written)
                && state.layout.history.position_at(self.next).epoch == epoch
        };
        if self.epoch.is_none_or(is_valid) {
            return Ok(());
        }
        let message = format!(
            "the log was truncated below offset {}, which this reader had reached: read it anew",
            self.next
        );
        Err(Error::new(ErrorKind::Truncated, message))
    }

    /// Moves on to the next batch. `false` at the end.
    fn refill(&mut self) -> Result<bool> {
        self.store.segments.check()?;
        if let Some(rows) = self.rows.take().filter(|_| self.is_current()) {
            self.next = self.next.max(rows.end);
            // Even a batch without entries has moved the reader on.
            (self.epoch, self.follows_start) = (Some(rows.epoch), false);
        }
        while !self.is_done() {
            if self.next >= self.limit || !self.is_current() {
                self.refresh()?;
            }
            if self.next >= self.limit {
                break;
            }
            let segments = &*self.store.segments;
            // The mark may have stood in the middle of the last batch.
            let rows = match self.walk.as_mut().filter(|walk| walk.at.offset == self.next) {
                _ if self.next < self.local_offset => {
                    let known = self.fetched.take().filter(|it| it.reaches(self.next));
                    known.map_or_else(|| fetch(segments, self.next), Ok).and_then(|fetched| {
                        self.fetched.insert(fetched).rows(segments, self.next..self.limit).map(Some)
                    })
                }
                Some(walk) => next_rows(segments, walk, self.next..self.limit),
                None => seek(segments, self.next, self.read_limit).and_then(|walk| {
                    next_rows(segments, self.walk.insert(walk), self.next..self.limit)
                }),
            };
            // What was found may belong to a log that has been cut and written anew since.
            if self.is_current() {
                self.rows = rows?;
                if self.rows.is_some() {
                    return Ok(true);
                }
            }
            self.walk = None;
        }
        Ok(false)
    }

    #[inline]
    fn is_current(&self) -> bool {
        self.store.segments.revision() == self.revision && !self.store.segments.process.is_forked()
    }

    fn advance(&mut self) -> Result<Option<()>> {
        loop {
            let is_current = self.is_current();
            if let Some(rows) = self.rows.as_mut().filter(|_| is_current) {
                match (rows.step(), &self.walk) {
                    (Some(Ok(())), _) => {
                        (self.epoch, self.follows_start) = (Some(rows.epoch), false);
                        return Ok(Some(()));
                    }
                    (Some(Err((offsets, flaw))), Some(walk)) => {
                        return Err(self
                            .store
                            .segments
                            .report_damage(&walk.segment, walk.damage(offsets, flaw)));
                    }
                    (Some(Err((offsets, flaw))), None) => {
                        return Err(received_flaw(offsets.start, flaw));
                    }
                    (None, _) => {}
                }
            }
            if !self.refill()? {
                return Ok(None);
            }
        }
    }

    #[inline(never)]
    fn step_slowly(&mut self) -> Option<Result<()>> {
        if std::mem::take(&mut self.has_failed) {
            return None;
        }
        let entry = self.advance();
        if entry.is_err() {
            (self.has_failed, self.rows, self.walk, self.fetched) = (true, None, None, None);
        }
        entry.transpose()
    }
}

impl Iterator for Reader {
    type Item = Result<Entry>;

    #[inline]
    fn next(&mut self) -> Option<Result<Entry>> {
        self.next_ref().map(Result::<&Entry>::cloned)
    }
}
