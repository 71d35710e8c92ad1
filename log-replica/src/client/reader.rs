//! Reading a cluster's log from any replica.
//!
//! Replicas give out only committed entries, and an offset names the same entry on each. So a
//! reader needs nothing but its next offset to change replicas without a gap or a repeat.

use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, Offset, Position};
use log_segment::{Entries, Entry, Error, ErrorKind, Result};

use super::Client;
use super::deadline::Deadline;
use super::route::{Affinity, RETRY_PAUSE, Route};
use crate::Call;
use crate::api::{CHUNK_BYTES, Chunk, ClientRequest, LONG_POLL, Response, unexpected};

/// What to do on finding nothing at the next offset.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AtMark {
    /// Ask the leader, if one is at hand, whether that is really the end.
    Check,
    Stop,
    Wait,
}

#[derive(Debug)]
pub(super) struct Fetched {
    chunk: Chunk,
    affinity: Affinity,
    checked: bool,
}

pub(super) struct ReadTask {
    pub route: Arc<Route>,
    pub from: Option<Offset>,
    pub end: Offset,
    pub at_mark: AtMark,
    pub timeout: Duration,
}

impl ReadTask {
    pub async fn run(mut self, mut affinity: Affinity) -> Result<Fetched> {
        let mut checked = false;
        loop {
            // A replica that holds a request to wait for news is not failing to answer.
            let held = if self.at_mark == AtMark::Wait { LONG_POLL } else { Duration::ZERO };
            let deadline = Deadline::new(self.timeout.saturating_add(held));
            let mut fetched = self.once(&mut affinity, &deadline).await;
            // This replica may have dropped more than the cluster has, as the first release let it.
            let starts_late = match &fetched {
                Ok((chunk, _)) => self.from.is_none() && chunk.from > Offset(0) && chunk.has_leader,
                Err(error) => error.kind() == ErrorKind::Gone,
            };
            if starts_late
                && let Some(mut leader) = self.route.leader_other_than(&affinity).await
                && let Ok(whole) = self.once(&mut leader, &deadline).await
                && fetched.as_ref().ok().is_none_or(|(chunk, _)| whole.0.from < chunk.from)
            {
                (fetched, affinity) = (Ok(whole), leader);
            }
            let (chunk, settled) = fetched?;
            self.from = Some(chunk.from);
            match self.at_mark {
                _ if settled => return Ok(Fetched { chunk, affinity, checked }),
                AtMark::Stop => return Ok(Fetched { chunk, affinity, checked }),
                AtMark::Check => {
                    self.route.refresh_mark().await;
                    (self.at_mark, checked) = (AtMark::Stop, true);
                    if self.route.mark() <= chunk.from {
                        return Ok(Fetched { chunk, affinity, checked });
                    }
                }
                // A replica that is cut off from its cluster would keep this reader waiting for
                // ever.
                AtMark::Wait if !chunk.has_leader => affinity.move_on(),
                AtMark::Wait => {}
            }
        }
    }

    /// A chunk from a replica that is not behind this client, and whether it ends the fetch.
    async fn once(&self, affinity: &mut Affinity, deadline: &Deadline) -> Result<(Chunk, bool)> {
        loop {
            let known = self.route.mark();
            let mark = match self.from {
                Some(from) if self.at_mark == AtMark::Wait || from < known => from + 1,
                Some(_) => Offset(0),
                None => known.min(Offset(1)),
            };
            // One entry or none is wanted by `get`, and by a read of an empty range.
            let narrow = self.from.is_some_and(|from| self.end - from <= 1);
            let max_bytes = if narrow { 1 } else { CHUNK_BYTES };
            let request = ClientRequest::Read { from: self.from, max_bytes, mark };
            let response = self.route.call_replica(affinity, &request, deadline).await?;
            let Response::Chunk(chunk) = response else { return Err(unexpected()) };
            self.route.raise_mark(chunk.mark);
            let settled = !chunk.batches.is_empty() || chunk.from >= self.end;
            if settled || chunk.from >= known {
                return Ok((chunk, settled));
            }
            if deadline.has_passed() {
                return Err(self.route.timed_out(deadline.timeout(), false));
            }
            affinity.move_on();
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

/// Where a chunk's last batch ends.
pub(super) fn end_of(chunk: &Chunk) -> Result<Position> {
    let mut end = Position::new(Epoch(0), chunk.from);
    for batch in log_core::batches(&chunk.batches, chunk.log) {
        let unreadable = |cause| {
            Error::new(ErrorKind::Damaged, format!("cannot read offset {}: {cause}", end.offset))
        };
        end = batch.map_err(unreadable)?.header().end();
    }
    Ok(end)
}

/// Committed entries in order. Its futures may be dropped at any point without losing an entry.
#[derive(Debug)]
pub struct Reader {
    client: Client,
    next: Offset,
    end: Offset,
    /// The entries at hand, and the offset where they stop.
    entries: Option<(Entries, Offset)>,
    peeked: Option<Entry>,
    fetching: Option<(Call<Fetched>, AtMark)>,
    affinity: Affinity,
    /// Whether the leader was asked where the log ends.
    checked: bool,
}

impl Reader {
    pub(super) fn new(client: Client, end: Offset, first: Fetched, checked: bool) -> Result<Self> {
        let (next, affinity) = (first.chunk.from, Affinity::default());
        let (entries, peeked, fetching) = (None, None, None);
        let mut reader = Self { client, next, end, entries, peeked, fetching, affinity, checked };
        reader.take(first)?;
        Ok(reader)
    }

    /// The offset that reading goes on from.
    pub fn next_offset(&self) -> Offset {
        self.next
    }

    /// The next entry, or `None` at the high-water mark or the end of the range. It can be called
    /// again later, after an error too.
    pub async fn next(&mut self) -> Option<Result<Entry>> {
        let at_mark = if self.checked { AtMark::Stop } else { AtMark::Check };
        if let Err(error) = self.fill(at_mark).await {
            return Some(Err(error));
        }
        let entry = self.peeked.take()?;
        self.next = entry.offset() + 1;
        Some(Ok(entry))
    }

    /// Waits until [`Self::next`] has an entry, across failovers. `false` at the end of the range.
    pub async fn wait(&mut self) -> Result<bool> {
        self.fill(AtMark::Wait).await?;
        Ok(self.peeked.is_some())
    }

    async fn fill(&mut self, at_mark: AtMark) -> Result<()> {
        self.client.session.check()?;
        while self.peeked.is_none() {
            if let Some((entries, until)) = &mut self.entries {
                match entries.next() {
                    Some(Ok(entry)) => self.peeked = Some(entry),
                    Some(Err(error)) => {
                        (self.entries, self.fetching) = (None, None);
                        self.affinity.move_on();
                        return Err(error);
                    }
                    None => (self.next, self.entries) = (*until, None),
                }
                continue;
            }
            if self.next >= self.end {
                break;
            }
            self.fetching.take_if(|(_, began)| *began == AtMark::Wait && at_mark != AtMark::Wait);
            let fetching = self.fetching.take().unwrap_or_else(|| self.fetch(self.next, at_mark));
            let (call, began) = self.fetching.insert(fetching);
            let (fetched, began) = (call.await, *began);
            self.fetching = None;
            if !self.take(fetched?)? && began == at_mark {
                break;
            }
        }
        Ok(())
    }

    fn fetch(&self, from: Offset, at_mark: AtMark) -> (Call<Fetched>, AtMark) {
        let (end, timeout) = (self.end, self.client.timeout);
        let affinity = self.affinity.clone();
        let work =
            move |route| ReadTask { route, from: Some(from), end, at_mark, timeout }.run(affinity);
        (self.client.spawn(work), at_mark)
    }

    /// Returns whether the chunk held anything.
    fn take(&mut self, Fetched { chunk, affinity, checked }: Fetched) -> Result<bool> {
        self.affinity = affinity;
        self.checked |= checked;
        let available = chunk.mark.min(self.end);
        let until = end_of(&chunk)?.offset.min(available);
        if until <= self.next {
            return Ok(false);
        }
        self.entries = Some((Entries::new(chunk.log, chunk.batches, self.next..until), until));
        if until < available {
            self.fetching = Some(self.fetch(until, AtMark::Stop));
        }
        Ok(true)
    }
}
