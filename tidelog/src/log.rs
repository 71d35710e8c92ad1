//! The blocking handle on a log. Each call goes straight to the target's own.

use std::ops::Range;
use std::sync::Arc;

use crate::kind::{Kind, either};
use crate::{
    Batch, Cursor, Entry, Limits, Offset, OffsetRange, Reader, Record, Result, Retention, Stats,
    Ticket, aio, local,
};

/// A log, wherever it is kept. [`open`](crate::open) makes one.
///
/// Any number of threads may use it at once, and clones are the same log. On a cluster, calls
/// follow the leader and retry across failovers, storing nothing twice. It is closed by
/// [`Self::close`], or when its last clone, reader and cursor are dropped.
#[derive(Clone, Debug)]
pub struct Log(pub(crate) aio::Log);

impl Log {
    /// Appends one entry and gives its offset. With the default options it is durable on return.
    #[inline]
    pub fn append<'a>(&self, record: impl Into<Record<'a>>) -> Result<Offset> {
        either!(&self.0.kind, log => log.append(record))
    }

    /// Appends entries that are stored together or not at all.
    #[inline]
    pub fn append_batch(&self, batch: &Batch) -> Result<Range<Offset>> {
        either!(&self.0.kind, log => log.append_batch(batch))
    }

    /// Queues one entry, without waiting for it to be durable. Entries are stored in the order of
    /// the calls. It blocks only while the queue is full or a segment is being sealed.
    #[inline]
    pub fn submit<'a>(&self, record: impl Into<Record<'a>>) -> Result<Ticket> {
        either!(&self.0.kind, log => log.submit(record).map(Kind::Local),
            log.submit(record).map(Kind::Cluster))
        .map(Ticket)
    }

    /// As [`Self::submit`], for a batch.
    #[inline]
    pub fn submit_batch(&self, batch: &Batch) -> Result<Ticket> {
        either!(&self.0.kind, log => log.submit_batch(batch).map(Kind::Local),
            log.submit_batch(batch).map(Kind::Cluster))
        .map(Ticket)
    }

    /// Waits until all that has been submitted is durable. On a cluster it reports only how the
    /// last submit ended: ask the others' tickets, or connect with `stop_on_error`.
    pub fn sync(&self) -> Result<()> {
        either!(&self.0.kind, log => log.sync())
    }

    /// The committed entries in `range`. With no start, it begins at [`Self::first_offset`].
    pub fn read(&self, range: impl OffsetRange) -> Result<Reader> {
        let kind = either!(&self.0.kind, log => Kind::Local(log.read(range)?),
            Kind::Cluster(log.read(range)?));
        Ok(aio::Reader { kind }.into())
    }

    /// The entry at `offset`, or `None` if that is not committed or was removed by compaction.
    #[inline]
    pub fn get(&self, offset: impl Into<Offset>) -> Result<Option<Entry>> {
        either!(&self.0.kind, log => log.get(offset))
    }

    /// The offset of the first entry whose [timestamp](Entry::timestamp) is `time` or later, in
    /// Unix milliseconds; or else the high-water mark.
    pub fn offset_at(&self, time: i64) -> Result<Offset> {
        either!(&self.0.kind, log => log.offset_at(time))
    }

    /// The first offset that can be read.
    pub fn first_offset(&self) -> Result<Offset> {
        either!(&self.0.kind, log => log.check().map(|()| log.first_offset()), log.first_offset())
    }

    /// Every entry below this is committed, and only those are read.
    pub fn high_watermark(&self) -> Result<Offset> {
        either!(&self.0.kind, log => log.check().map(|()| log.high_watermark()),
            log.high_watermark())
    }

    /// The offset that the next entry gets.
    pub fn next_offset(&self) -> Result<Offset> {
        either!(&self.0.kind, log => log.check().map(|()| log.next_offset()), log.next_offset())
    }

    /// The sequence number of the last batch from `producer`, if the log remembers it.
    pub fn last_sequence(&self, producer: u64) -> Result<Option<u64>> {
        either!(&self.0.kind, log => log.last_sequence(producer))
    }

    /// The cursor called `name`, which has 1 to 80 bytes. It exists once it has been committed.
    pub fn cursor(&self, name: &str) -> Result<Cursor> {
        self.0.cursor(name).map(Cursor)
    }

    /// Every cursor with its offset, in order of name.
    pub fn cursors(&self) -> Result<Vec<(String, Offset)>> {
        either!(&self.0.kind, log => log.cursors())
    }

    /// Makes `offset` the first of the log. It passes cursors, but not the high-water mark or the
    /// newest checkpoint.
    pub fn trim_before(&self, offset: impl Into<Offset>) -> Result<()> {
        either!(&self.0.kind, log => log.trim_before(offset))
    }

    /// Drops the segments that `rule` allows, now.
    pub fn retain(&self, rule: &Retention) -> Result<()> {
        either!(&self.0.kind, log => log.retain(rule))
    }

    /// Describes the log. On a cluster that is the leader's copy, or any while there is no leader.
    pub fn stats(&self) -> Result<Stats> {
        either!(&self.0.kind, log => log.stats())
    }

    /// The largest entry, key and batch that it takes.
    #[inline]
    pub fn limits(&self) -> Limits {
        self.0.limits()
    }

    /// Closes the log and its clones. Other calls, waiting ones too, then fail as closed; entries
    /// stay valid. Closing again does nothing.
    ///
    /// A directory first makes all that was submitted durable. A cluster's client does not wait, so
    /// appends in flight end as outcome unknown: call [`Self::sync`] first.
    pub fn close(&self) -> Result<()> {
        either!(&self.0.kind, log => log.close()?, log.close());
        Ok(())
    }

    /// The same log, for async code.
    pub fn as_async(&self) -> &aio::Log {
        &self.0
    }

    /// The same log, as the copy that [`local::backup`] and [`local::repair`] read from.
    pub fn as_source(&self) -> &dyn local::Source {
        either!(&self.0.kind, log => log)
    }

    /// If it is a directory or a bucket, the handle with the calls that a cluster lacks.
    #[inline]
    pub fn local(&self) -> Option<&local::Log> {
        self.0.local()
    }

    /// If it is a cluster, the client with the calls that only a cluster has.
    #[cfg(feature = "replication")]
    pub fn cluster(&self) -> Option<&crate::cluster::blocking::Client> {
        either!(&self.0.kind, _log => None, Some(_log))
    }
}

impl From<aio::Log> for Log {
    fn from(log: aio::Log) -> Self {
        Self(log)
    }
}

impl From<local::Log> for Log {
    fn from(log: local::Log) -> Self {
        Self(aio::Log { kind: Kind::Local(log), helpers: Arc::default() })
    }
}

#[cfg(feature = "replication")]
impl From<crate::cluster::blocking::Client> for Log {
    fn from(client: crate::cluster::blocking::Client) -> Self {
        Self(aio::Log { kind: Kind::Cluster(client), helpers: Arc::default() })
    }
}
