//! The blocking topic.

use std::time::Duration;

use log_core::{Offset, Record};
use log_segment::Result;

use super::{Client, Consumer, waiting};
use crate::runtime::{block_on, block_on_timeout};
use crate::{Ack, ConsumerOptions, Placed, TopicEntry, TopicStart, TopicStatus, TopicTicket};

/// A [`Topic`](crate::Topic) whose calls block.
#[derive(Clone, Debug)]
pub struct Topic(crate::Topic);

impl Topic {
    /// The same topic, for calls that should not block.
    pub fn as_async(&self) -> &crate::Topic {
        &self.0
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// How many partitions it has, as far as this client knows.
    pub fn partitions(&self) -> u32 {
        self.0.partitions()
    }

    /// The same topic, with another time limit for the calls made through the result.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self(self.0.with_timeout(timeout))
    }

    /// The same topic, with another acknowledgement level for appends through the result.
    #[must_use]
    pub fn with_ack(&self, ack: Ack) -> Self {
        Self(self.0.with_ack(ack))
    }

    /// One partition, with all that a log can do.
    pub fn partition(&self, index: u32) -> Result<Client> {
        self.0.partition(index).map(Client)
    }

    /// Appends one entry: by its key, or else to the partition whose batch is being filled.
    pub fn append<'a>(&self, record: impl Into<Record<'a>>) -> Result<Placed> {
        block_on(self.0.append(record))
    }

    /// Queues one entry, blocking only while the client's queue is full.
    pub fn submit<'a>(&self, record: impl Into<Record<'a>>) -> Result<TopicTicket> {
        block_on(self.0.submit(record))
    }

    /// Blocks on [`crate::Topic::sync`].
    pub fn sync(&self) -> Result<()> {
        block_on(self.0.sync())
    }

    /// Blocks on [`crate::Topic::read`].
    pub fn read(&self, start: TopicStart) -> Result<TopicReader> {
        self.0.read(start).wait().map(TopicReader)
    }

    /// Blocks on [`crate::Topic::consume`].
    pub fn consume(&self, group: &str, options: &ConsumerOptions) -> Result<Consumer> {
        self.0.consume(group, options).wait().map(Consumer::from)
    }

    waiting! { "crate::Topic":
        describe() -> TopicStatus;
    }
}

impl From<crate::Topic> for Topic {
    fn from(topic: crate::Topic) -> Self {
        Self(topic)
    }
}

/// The committed entries of a topic. It gives `None` at the high-water marks, and can go on later.
#[derive(Debug)]
pub struct TopicReader(crate::TopicReader);

impl TopicReader {
    /// For each partition, the offset that reading goes on from.
    pub fn next_offsets(&self) -> Vec<Offset> {
        self.0.next_offsets()
    }

    /// Blocks until there is an entry. `false` after `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        block_on_timeout(self.0.wait(), timeout).transpose().map(|waited| waited.is_some())
    }

    /// The same reader, for calls that should not block.
    pub fn as_async(&mut self) -> &mut crate::TopicReader {
        &mut self.0
    }
}

impl From<crate::TopicReader> for TopicReader {
    fn from(reader: crate::TopicReader) -> Self {
        Self(reader)
    }
}

impl Iterator for TopicReader {
    type Item = Result<TopicEntry>;

    fn next(&mut self) -> Option<Result<TopicEntry>> {
        block_on(self.0.next())
    }
}
