//! The receipt for a submit, which serves blocking and async code alike.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::kind::{ClusterTicket, Kind, either};
use crate::{Offset, Result, local};

/// Entries that have been submitted, and may not be durable yet. Wait for it, or await it on any
/// executor, for their offsets. Dropping it cancels nothing.
#[derive(Debug)]
pub struct Ticket(pub(crate) Kind<local::Ticket, ClusterTicket>);

impl Ticket {
    /// The entries' offsets, if the target gives them out before the entries are durable. A
    /// directory does, and a cluster does not.
    #[inline]
    pub fn offsets(&self) -> Option<Range<Offset>> {
        either!(&self.0, _ticket => Some(_ticket.offsets()), None)
    }

    /// Blocks until the entries are acknowledged, or have failed.
    #[inline]
    pub fn wait(self) -> Result<Range<Offset>> {
        either!(self.0, ticket => ticket.wait())
    }

    /// As [`Self::wait`], but gives `None` once `timeout` has passed. The append then goes on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<Range<Offset>>> {
        either!(&mut self.0, ticket => ticket.wait_timeout(timeout))
    }
}

impl Future for Ticket {
    type Output = Result<Range<Offset>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        either!(&mut self.0, ticket => Pin::new(ticket).poll(context))
    }
}
