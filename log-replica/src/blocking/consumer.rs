//! The blocking consumer.

use std::sync::Arc;
use std::time::Duration;

use log_core::Offset;
use log_segment::Result;

use super::waiting;
use crate::runtime::block_on_timeout;
use crate::{ConsumedEntry, ConsumerEvent};

/// A [`Consumer`](crate::Consumer) whose calls block.
#[derive(Clone, Debug)]
pub struct Consumer(crate::Consumer);

impl Consumer {
    /// The same consumer, for calls that should not block.
    pub fn as_async(&self) -> &crate::Consumer {
        &self.0
    }

    /// The name of its group.
    pub fn group(&self) -> &str {
        self.0.group()
    }

    /// The partitions that it reads now, each as its topic and its number.
    pub fn assignment(&self) -> Result<Vec<(Arc<str>, u32)>> {
        self.0.assignment()
    }

    /// Blocks on [`crate::Consumer::next`]. `None` after `timeout`.
    #[inline]
    pub fn next(&self, timeout: Duration) -> Result<Option<ConsumedEntry>> {
        match self.0.try_next_event()? {
            Some(ConsumerEvent::Entry(entry)) => Ok(Some(entry)),
            _ => block_on_timeout(self.0.next(), timeout).transpose(),
        }
    }

    /// Blocks on [`crate::Consumer::next_event`]. `None` after `timeout`.
    #[inline]
    pub fn next_event(&self, timeout: Duration) -> Result<Option<ConsumerEvent>> {
        match self.0.try_next_event()? {
            None => block_on_timeout(self.0.next_event(), timeout).transpose(),
            event => Ok(event),
        }
    }

    waiting! { "crate::Consumer":
        commit(entry: &ConsumedEntry) -> ();
        commit_offset(topic: &str, partition: u32, offset: impl Into<Offset>, metadata: &str) -> ();
        commit_all() -> ();
        close() -> ();
    }
}

impl From<crate::Consumer> for Consumer {
    fn from(consumer: crate::Consumer) -> Self {
        Self(consumer)
    }
}
