//! The receipt for a submit.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use log_core::Offset;

use super::Appender;
use super::submit::Queued;
use crate::Result;
use crate::options::SyncMode;
use crate::park::park_for;

/// Entries that have their offsets but may not be durable yet. Wait for it or await it, on any
/// executor; either asks for a sync, whatever the sync mode. Dropping it cancels nothing.
#[derive(Debug)]
pub struct Ticket {
    appender: Arc<Appender>,
    queued: Queued,
    /// The waker that the queue already holds for this ticket.
    waker: Option<Waker>,
}

impl Ticket {
    /// It asks for a sync if the sync mode calls for one.
    pub(crate) fn new(appender: &Arc<Appender>, queued: Queued) -> Self {
        let options = &appender.segments.options;
        if options.sync_mode == SyncMode::Always && options.background {
            appender.request_flush(&mut appender.queue.lock(), queued.number);
        }
        Self::without_sync_request(appender, queued)
    }

    /// For a caller that has already asked for whatever sync the mode calls for.
    pub(crate) fn without_sync_request(appender: &Arc<Appender>, queued: Queued) -> Self {
        Self { appender: appender.clone(), queued, waker: None }
    }

    /// A ticket for all that has been submitted so far.
    pub(crate) fn for_all(appender: &Arc<Appender>) -> Self {
        let end = appender.segments.next_offset();
        Self::new(
            appender,
            Queued { offsets: end..end, number: appender.last_number(), is_duplicate: false },
        )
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

    /// Blocks until the entries are durable on this disk.
    pub fn wait(&self) -> Result<Range<Offset>> {
        self.appender.segments.process.check()?;
        self.appender.wait_for(self.queued.number).map(|()| self.offsets())
    }

    /// As [`Self::wait`], but gives `None` once `timeout` has passed.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<Range<Offset>>> {
        park_for(self, timeout)
    }

    fn poll_with(&mut self, waker: &Waker) -> Poll<Result<Range<Offset>>> {
        let (appender, number) = (&self.appender, self.queued.number);
        appender.segments.process.check()?;
        if appender.outcome(number).is_none() && appender.segments.options.background {
            let mut queue = appender.queue.lock();
            if appender.outcome(number).is_none() {
                appender.request_flush(&mut queue, number);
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
