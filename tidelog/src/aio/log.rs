//! The async handle on a log. It holds the state of the blocking one too.

use std::ops::Range;
use std::sync::Arc;

use super::helpers::Helpers;
use super::{Cursor, Reader};
use crate::kind::{Client, Kind, either};
use crate::{
    Batch, Entry, Limits, Offset, OffsetRange, Record, Result, Retention, Stats, Ticket, local,
};

/// A [`Log`](crate::Log) for async code. [`open`](super::open) makes one.
///
/// Dropping the last handle on a directory blocks for its last sync, and [`Self::close`] does not.
#[derive(Clone, Debug)]
pub struct Log {
    pub(crate) kind: Kind<local::Log, Client>,
    pub(crate) helpers: Arc<Helpers>,
}

/// Makes a call that waits for the disk: on a helper thread for a directory, and through the async
/// client for a cluster.
macro_rules! unblocked {
    ($handle:expr, $log:ident => $call:expr) => {
        $crate::kind::either!(&$handle.kind, log => {
            $handle.helpers.call(log, move |$log| $call).await
        }, {
            let $log = log.as_async();
            $call.await
        })
    };
}
pub(super) use unblocked;

/// Defines the methods that give one of a log's offsets, which a directory has in memory.
macro_rules! offsets {
    ($($name:ident)*) => {$(
        #[doc = concat!("As [`crate::Log::", stringify!($name), "`].")]
        pub async fn $name(&self) -> Result<Offset> {
            let of = |log: &local::Log| log.check().map(|()| log.$name());
            either!(&self.kind,
                log => if log.is_bucket() { self.helpers.call(log, of).await } else { of(log) },
                log.as_async().$name().await)
        }
    )*};
}

impl Log {
    /// Appends one entry, and gives its offset once it is durable. It waits for that in every
    /// [`SyncMode`](local::SyncMode): to go on without a sync, use [`Self::submit`].
    pub async fn append<'a>(&self, record: impl Into<Record<'a>>) -> Result<Offset> {
        Ok(self.submit(record).await?.await?.start)
    }

    /// As [`Self::append`], for entries that are stored together or not at all.
    pub async fn append_batch(&self, batch: &Batch) -> Result<Range<Offset>> {
        self.submit_batch(batch).await?.await
    }

    /// As [`crate::Log::submit`].
    pub async fn submit<'a>(&self, record: impl Into<Record<'a>>) -> Result<Ticket> {
        Ok(Ticket(either!(&self.kind, log => Kind::Local(log.submit(record)?),
            Kind::Cluster(log.as_async().submit(record).await?))))
    }

    /// As [`crate::Log::submit_batch`].
    pub async fn submit_batch(&self, batch: &Batch) -> Result<Ticket> {
        Ok(Ticket(either!(&self.kind, log => Kind::Local(log.submit_batch(batch)?),
            Kind::Cluster(log.as_async().submit_batch(batch).await?))))
    }

    /// As [`crate::Log::sync`].
    pub async fn sync(&self) -> Result<()> {
        unblocked!(self, log => log.sync())
    }

    /// As [`crate::Log::read`].
    pub async fn read(&self, range: impl OffsetRange) -> Result<Reader> {
        let kind = either!(&self.kind, log => Kind::Local(log.read(range)?),
            Kind::Cluster(log.as_async().read(range).await?.into()));
        Ok(Reader { kind })
    }

    /// As [`crate::Log::get`].
    pub async fn get(&self, offset: impl Into<Offset>) -> Result<Option<Entry>> {
        let offset: Offset = offset.into();
        either!(&self.kind, log => match offset < log.local_offset() {
            true => self.helpers.call(log, move |log| log.get(offset)).await,
            false => log.get(offset),
        }, log.as_async().get(offset).await)
    }

    /// As [`crate::Log::offset_at`].
    pub async fn offset_at(&self, time: i64) -> Result<Offset> {
        unblocked!(self, log => log.offset_at(time))
    }

    offsets!(first_offset high_watermark next_offset);

    /// As [`crate::Log::last_sequence`].
    pub async fn last_sequence(&self, producer: u64) -> Result<Option<u64>> {
        unblocked!(self, log => log.last_sequence(producer))
    }

    /// As [`crate::Log::cursor`].
    pub fn cursor(&self, name: &str) -> Result<Cursor> {
        either!(&self.kind, log => log.cursor(name).map(drop))?;
        Ok(Cursor { log: self.clone(), name: name.into() })
    }

    /// As [`crate::Log::cursors`].
    pub async fn cursors(&self) -> Result<Vec<(String, Offset)>> {
        unblocked!(self, log => log.cursors())
    }

    /// As [`crate::Log::trim_before`].
    pub async fn trim_before(&self, offset: impl Into<Offset>) -> Result<()> {
        let offset: Offset = offset.into();
        unblocked!(self, log => log.trim_before(offset))
    }

    /// As [`crate::Log::retain`].
    pub async fn retain(&self, rule: &Retention) -> Result<()> {
        let rule = rule.clone();
        unblocked!(self, log => log.retain(&rule))
    }

    /// As [`crate::Log::stats`].
    pub async fn stats(&self) -> Result<Stats> {
        unblocked!(self, log => log.stats())
    }

    /// As [`crate::Log::limits`].
    #[inline]
    pub fn limits(&self) -> Limits {
        either!(&self.kind, log => log.limits())
    }

    /// As [`crate::Log::close`].
    pub async fn close(&self) -> Result<()> {
        either!(&self.kind, log => self.helpers.call(log, local::Log::close).await?, log.close());
        Ok(())
    }

    /// If it is a directory, the handle with the calls that only a directory has. Those block.
    #[inline]
    pub fn local(&self) -> Option<&local::Log> {
        either!(&self.kind, _log => Some(_log), None)
    }

    /// If it is a cluster, the client with the calls that only a cluster has.
    #[cfg(feature = "replication")]
    pub fn cluster(&self) -> Option<&crate::cluster::Client> {
        either!(&self.kind, _log => None, Some(_log.as_async()))
    }
}
