//! The promise of an append's offsets. Appends that travel in one batch share one outcome.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use log_core::Offset;
use log_segment::Result;
use parking_lot::Mutex;

use super::Session;
use crate::runtime::{block_on, block_on_timeout};

#[derive(Debug)]
enum State {
    Waiting(Vec<Waker>),
    /// With the batch's first offset.
    Settled(Result<Offset>),
}

#[derive(Debug)]
pub(super) struct Outcome(Mutex<State>);

impl Outcome {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State::Waiting(Vec::new()))))
    }

    /// The first result stands.
    pub fn settle(&self, result: Result<Offset>) {
        let mut state = self.0.lock();
        if let State::Waiting(wakers) = &mut *state {
            let wakers = std::mem::take(wakers);
            *state = State::Settled(result);
            drop(state);
            wakers.into_iter().for_each(Waker::wake);
        }
    }

    pub fn is_settled(&self) -> bool {
        matches!(*self.0.lock(), State::Settled(_))
    }
}

/// A submitted append. Await it on any executor, or block on it, for its offsets.
///
/// Dropping it does not take the append back. If it fails as `OutcomeUnknown` the entries may
/// have been stored, as may a batch that the caller numbered if it fails as `ProducerExpired`.
/// After any other error they were not.
#[derive(Debug)]
pub struct Ticket {
    outcome: Arc<Outcome>,
    /// Which entries of the batch are this append's.
    part: Range<u64>,
    /// Where this ticket's waker is, so that polling again replaces it.
    slot: Option<usize>,
    session: Arc<Session>,
}

impl Ticket {
    pub(super) fn new(outcome: Arc<Outcome>, part: Range<u64>, session: Arc<Session>) -> Self {
        Self { outcome, part, slot: None, session }
    }

    /// Blocks until the append is acknowledged or has failed.
    pub fn wait(self) -> Result<Range<Offset>> {
        block_on(self)
    }

    /// Blocks for at most `timeout`. After `None` the append goes on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<Range<Offset>>> {
        block_on_timeout(self, timeout)
    }
}

impl Future for Ticket {
    type Output = Result<Range<Offset>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        this.session.executor.process.check()?;
        match (&mut *this.outcome.0.lock(), this.slot) {
            (State::Settled(result), _) => {
                let first = result.clone()?;
                return Poll::Ready(Ok(first + this.part.start..first + this.part.end));
            }
            (State::Waiting(wakers), Some(slot)) => wakers[slot].clone_from(cx.waker()),
            (State::Waiting(wakers), None) => {
                this.slot = Some(wakers.len());
                wakers.push(cx.waker().clone());
            }
        }
        Poll::Pending
    }
}
