//! The receipt for a submit.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use log_core::Offset;

use super::{Queued, Writer};
use crate::store::Store;
use crate::{Error, Result, SyncMode, park_for};

/// Entries that have their offsets but may not be durable yet. Wait for it or await it, on any
/// executor; either asks for a sync, whatever the sync mode. Dropping it cancels nothing.
#[derive(Debug)]
pub struct Ticket {
    store: Arc<Store>,
    queued: Queued,
    /// The waker that the queue already holds for this ticket.
    waker: Option<Waker>,
}

impl Ticket {
    pub(crate) fn new(store: &Arc<Store>, queued: Queued) -> Self {
        if let Some(writer) = &store.writer
            && store.options.sync_mode == SyncMode::Always
            && store.options.background
        {
            writer.demand(&mut writer.queue.lock(), queued.number);
        }
        Self::without_demand(store, queued)
    }

    /// For a caller that has already asked for whatever sync the mode calls for.
    pub(crate) fn without_demand(store: &Arc<Store>, queued: Queued) -> Self {
        Self { store: store.clone(), queued, waker: None }
    }

    /// The offset of the first entry.
    pub fn offset(&self) -> Offset {
        self.queued.offsets.start
    }

    /// The offsets of all the entries.
    pub fn offsets(&self) -> Range<Offset> {
        self.queued.offsets.clone()
    }

    /// Whether the log already had this numbered batch, and so gave the first offsets.
    pub fn is_duplicate(&self) -> bool {
        self.queued.is_duplicate
    }

    fn writer(&self) -> Result<&Writer> {
        self.store.process.check()?;
        self.store.writer.as_ref().ok_or_else(Error::closed)
    }

    /// Blocks until the entries are durable on this disk.
    pub fn wait(&self) -> Result<Range<Offset>> {
        self.store.wait_for(self.writer()?, self.queued.number).map(|()| self.offsets())
    }

    /// As [`Self::wait`], but gives `None` once `timeout` has passed.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<Range<Offset>>> {
        park_for(self, timeout)
    }

    fn poll_with(&mut self, waker: &Waker) -> Poll<Result<Range<Offset>>> {
        let (writer, number) = (self.writer()?, self.queued.number);
        if writer.outcome(number).is_none() && self.store.options.background {
            let mut queue = writer.queue.lock();
            if writer.outcome(number).is_none() {
                writer.demand(&mut queue, number);
                if !self.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
                    queue.waiters.add_task(number, waker.clone());
                    drop(queue);
                    self.waker = Some(waker.clone());
                }
                return Poll::Pending;
            }
        }
        Poll::Ready(self.wait())
    }
}

impl Future for Ticket {
    type Output = Result<Range<Offset>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_with(context.waker())
    }
}
