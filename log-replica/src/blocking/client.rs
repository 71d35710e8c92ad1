//! The blocking client, with the method names of a local log.

use std::ops::Range;
use std::time::Duration;

use log_core::{Batch, Limits, LogId, Offset, Record};
use log_segment::{Entry, OffsetRange, Result, Retention, Stats};

use super::{Consumer, Topic, waiting};
use crate::runtime::{block_on, block_on_timeout};
use crate::{
    Ack, ClientOptions, ClusterStatus, ConsumerOptions, GroupDescription, GroupStart, GroupSummary,
    PartitionRecovery, Ticket, TopicOptions, TopicSummary,
};

/// A [`Client`](crate::Client) whose calls block. Clones share one connection and one thread.
#[derive(Clone, Debug)]
pub struct Client(pub(super) crate::Client);

impl Client {
    /// Connects to `tidelog://HOST:PORT[,HOST:PORT...]`, where one live member is enough.
    pub fn connect(url: &str, options: ClientOptions) -> Result<Self> {
        let client = Self::unconnected(url, options)?;
        client.0.reach().wait()?;
        Ok(client)
    }

    /// Like [`Self::connect`], but returns at once. Call [`reach`](crate::Client::reach) before
    /// appending, so that the cluster's limits are known.
    pub fn unconnected(url: &str, options: ClientOptions) -> Result<Self> {
        crate::Client::lazy(url, &options, None).map(Self)
    }

    /// The same client, for calls that should not block.
    pub fn as_async(&self) -> &crate::Client {
        &self.0
    }

    /// The same client, with another time limit for the calls made through the result.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self(self.0.with_timeout(timeout))
    }

    /// The same client, with another acknowledgement level for appends through the result.
    #[must_use]
    pub fn with_ack(&self, ack: Ack) -> Self {
        Self(self.0.with_ack(ack))
    }

    /// The sizes that the cluster takes.
    pub fn limits(&self) -> Limits {
        self.0.limits()
    }

    /// Appends one entry and returns its offset.
    pub fn append<'a>(&self, record: impl Into<Record<'a>>) -> Result<Offset> {
        block_on(self.0.append(record))
    }

    /// Appends a batch, whole or not at all. It may carry a producer or a condition.
    pub fn append_batch(&self, batch: &Batch) -> Result<Range<Offset>> {
        block_on(self.0.append_batch(batch))
    }

    /// Queues one entry, blocking only while the queue is full.
    pub fn submit<'a>(&self, record: impl Into<Record<'a>>) -> Result<Ticket> {
        block_on(self.0.submit(record))
    }

    /// Queues a batch, blocking only while the queue is full.
    pub fn submit_batch(&self, batch: &Batch) -> Result<Ticket> {
        block_on(self.0.submit_batch(batch))
    }

    /// Blocks on [`crate::Client::sync`].
    pub fn sync(&self) -> Result<()> {
        block_on(self.0.sync())
    }

    /// Blocks on [`crate::Client::read`].
    pub fn read(&self, range: impl OffsetRange) -> Result<Reader> {
        self.0.read(range).wait().map(Reader)
    }

    /// Blocks on [`crate::Client::read_linearizable`].
    pub fn read_linearizable(&self, range: impl OffsetRange) -> Result<Reader> {
        self.0.read_linearizable(range).wait().map(Reader)
    }

    /// The cursor of this name, which need not exist yet.
    pub fn cursor(&self, name: &str) -> Result<Cursor> {
        self.0.cursor(name).map(Cursor)
    }

    /// Blocks on [`crate::Client::topic`].
    pub fn topic(&self, name: &str) -> Result<Topic> {
        self.0.topic(name).wait().map(Topic::from)
    }

    /// Blocks on [`crate::Client::create_topic`].
    pub fn create_topic(&self, name: &str, options: &TopicOptions) -> Result<Topic> {
        self.0.create_topic(name, options).wait().map(Topic::from)
    }

    /// Blocks on [`crate::Client::alter_topic`].
    pub fn alter_topic(&self, name: &str, options: &TopicOptions) -> Result<Topic> {
        self.0.alter_topic(name, options).wait().map(Topic::from)
    }

    /// Blocks on [`crate::Client::consume`].
    pub fn consume(
        &self,
        group: &str,
        topics: &[&str],
        options: &ConsumerOptions,
    ) -> Result<Consumer> {
        self.0.consume(group, topics, options).wait().map(Consumer::from)
    }

    waiting! { "crate::Client":
        groups() -> Vec<GroupSummary>;
        describe_group(name: &str) -> GroupDescription;
        reset_group(name: &str, topic: &str, partition: Option<u32>, to: GroupStart) -> ();
        delete_group(name: &str) -> ();
        delete_topic(name: &str) -> ();
        topics() -> Vec<TopicSummary>;
        recover_partitions(topic: Option<&str>, partition: Option<u32>) -> Vec<PartitionRecovery>;
        restore(bucket: &str) -> Vec<crate::RestoredPartition>;
        add_topics_only_member(id: u64, address: &str) -> ();
        get(offset: impl Into<Offset>) -> Option<Entry>;
        offset_at(time: i64) -> Offset;
        id() -> LogId;
        first_offset() -> Offset;
        high_watermark() -> Offset;
        next_offset() -> Offset;
        last_sequence(producer: u64) -> Option<u64>;
        stats() -> Stats;
        cursors() -> Vec<(String, Offset)>;
        trim_before(offset: impl Into<Offset>) -> ();
        retain(rule: &Retention) -> ();
        status() -> ClusterStatus;
        wait_healthy() -> ClusterStatus;
        add_member(id: u64, address: &str) -> ();
        move_member(id: u64, address: &str) -> ();
        remove_member(id: u64) -> ();
        transfer_leader(to: u64) -> ();
    }

    /// See [`crate::Client::close`].
    pub fn close(&self) {
        self.0.close();
    }
}

/// Committed entries in order. It gives `None` at the high-water mark, and can go on later.
#[derive(Debug)]
pub struct Reader(crate::Reader);

impl Reader {
    /// The offset that reading goes on from.
    pub fn next_offset(&self) -> Offset {
        self.0.next_offset()
    }

    /// Blocks until there is an entry. `false` after `timeout`, or at the end of the range.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        block_on_timeout(self.0.wait(), timeout).unwrap_or(Ok(false))
    }

    /// The same reader, for calls that should not block.
    pub fn as_async(&mut self) -> &mut crate::Reader {
        &mut self.0
    }
}

impl From<crate::Reader> for Reader {
    fn from(reader: crate::Reader) -> Self {
        Self(reader)
    }
}

impl Iterator for Reader {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Result<Entry>> {
        block_on(self.0.next())
    }
}

/// A [`Cursor`](crate::Cursor) whose calls block.
#[derive(Clone, Debug)]
pub struct Cursor(crate::Cursor);

impl Cursor {
    /// Its name.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The same cursor, for calls that should not block.
    pub fn as_async(&self) -> &crate::Cursor {
        &self.0
    }

    waiting! { "crate::Cursor":
        offset() -> Option<Offset>;
        commit(offset: impl Into<Offset>) -> ();
        commit_if(expected: Option<Offset>, offset: impl Into<Offset>) -> ();
        delete() -> ();
    }
}

impl From<crate::Client> for Client {
    fn from(client: crate::Client) -> Self {
        Self(client)
    }
}
