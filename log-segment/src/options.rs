//! How a log is opened, and the rules by which it is cleaned.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use log_core::{Compression, Limits};

use crate::bucket::{BucketOptions, OpenTier};
use crate::disk::{Disk, OsDisk};
use crate::journal::Journal;
use crate::{Error, Family, Result};

/// When appended entries are made durable. Readers see only durable entries in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SyncMode {
    /// An append returns once its entries are durable.
    #[default]
    Always,
    /// An append returns at once, and a sync follows within this time. A crash can lose it.
    Interval(Duration),
    /// An append returns at once. A crash can lose it until the caller syncs or closes the log.
    Manual,
}

/// How entries are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadMode {
    /// From a memory map, without a copy. An I/O error under a map ends the process (SIGBUS).
    #[default]
    Map,
    /// With `pread`, which copies, and reports an I/O error as an error.
    Pread,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(self, $name: $type) -> Self {
            Self { $name: $name.into(), ..self }
        }
    )*};
}

/// Which old segments to drop. A segment goes once any one rule says so.
///
/// Retention never passes the high-water mark or the newest checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Retention {
    /// See [`Self::max_bytes()`].
    pub max_bytes: Option<u64>,
    /// See [`Self::max_age()`].
    pub max_age: Option<Duration>,
    /// See [`Self::drop_applied()`].
    pub drop_applied: bool,
    /// See [`Self::pass_cursors()`].
    pub pass_cursors: bool,
}

impl Retention {
    /// No rule: nothing is dropped.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Drops the oldest sealed segments while the log is larger than this.
        max_bytes: u64,
        /// Drops segments whose newest entry was appended longer ago than this.
        max_age: Duration,
        /// Drops segments that are below the newest checkpoint and every cursor.
        drop_applied: bool,
        /// Lets size and age drop entries that a cursor has not reached.
        pass_cursors: bool,
    }

    /// Whether any rule is set.
    pub fn is_set(&self) -> bool {
        self.max_bytes.is_some() || self.max_age.is_some() || self.drop_applied
    }
}

/// How to keep only the newest entry of each key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Compaction {
    /// See [`Self::tombstone_grace()`].
    pub tombstone_grace: Duration,
    /// See [`Self::memory_bytes()`].
    pub memory_bytes: usize,
    /// See [`Self::bytes_per_second()`].
    pub bytes_per_second: u64,
    /// See [`Self::background()`].
    pub background: bool,
    /// A segment that was appended to within this time is left alone. Unstable: for topics.
    #[doc(hidden)]
    #[cfg_attr(feature = "serde", serde(skip))]
    pub lag: Duration,
}

impl Default for Compaction {
    fn default() -> Self {
        Self {
            tombstone_grace: DAY,
            memory_bytes: 128 << 20,
            bytes_per_second: 64 << 20,
            background: true,
            lag: Duration::ZERO,
        }
    }
}

impl Compaction {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// How long after its append a tombstone stays. Default: one day.
        tombstone_grace: Duration,
        /// Memory for the table of keys. With less, compaction takes more passes. Default 128 MiB.
        memory_bytes: usize,
        /// How fast background compaction reads and writes. Default 64 MiB a second.
        bytes_per_second: u64,
        /// With `false` a local log compacts only when [`Log::compact`](crate::Log::compact) is
        /// called.
        background: bool,
    }
}

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Told how many bytes of how many are done.
#[derive(Clone, Default)]
pub(crate) struct Progress(Option<Arc<dyn Fn(u64, u64) + Send + Sync>>);

impl Progress {
    pub fn report(&self, done: u64, total: u64) {
        if let Some(report) = &self.0 {
            report(done.min(total), total);
        }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

/// How to open a log. Options are not stored, so each open gives them anew. The exceptions
/// are [`Self::compression`], and [`Self::bucket`] with its limits.
#[derive(Clone, Debug)]
pub struct Options {
    segment_bytes: Option<u64>,
    segment_age: Duration,
    pub(crate) sync_mode: SyncMode,
    pub(crate) read_mode: ReadMode,
    pub(crate) limits: Limits,
    pub(crate) retention: Retention,
    pub(crate) compaction: Option<Compaction>,
    /// Once a writer has opened the log, `None` has become what the log remembers.
    pub(crate) compression: Option<Compression>,
    pub(crate) bucket: BucketOptions,
    pub(crate) plain_batches: bool,
    pub(crate) lock_timeout: Duration,
    pub(crate) read_only: bool,
    pub(crate) create: bool,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) max_producers: usize,
    pub(crate) queue_bytes: usize,
    pub(crate) background: bool,
    pub(crate) use_reserve: bool,
    /// The journal of the family that the caller holds, if the log is in one.
    pub(crate) family: Option<Arc<Journal>>,
    pub(crate) accepts_lost_journal: bool,
    pub(crate) progress: Progress,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            segment_bytes: None,
            segment_age: 7 * DAY,
            sync_mode: SyncMode::Always,
            read_mode: ReadMode::Map,
            limits: Limits::default(),
            retention: Retention::new(),
            compaction: None,
            compression: None,
            bucket: BucketOptions::default(),
            plain_batches: false,
            lock_timeout: Duration::ZERO,
            read_only: false,
            create: true,
            disk: Arc::new(OsDisk),
            max_producers: 4096,
            queue_bytes: 8 << 20,
            background: true,
            use_reserve: false,
            family: None,
            accepts_lost_journal: false,
            progress: Progress::default(),
        }
    }
}

impl Options {
    /// The defaults: every append is durable, and nothing is ever deleted.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The size at which a segment is sealed. Default 1 GiB, or 64 MiB with compression or a
        /// bucket, or a quarter of [`Retention::max_bytes()`] or [`Self::local_bytes`] if that is
        /// less. A larger batch gets a segment of its own.
        segment_bytes: u64,
        /// The age at which a segment is sealed. Default: a week, or [`Retention::max_age()`] or
        /// [`Self::local_age`] if that is less.
        segment_age: Duration,
        /// When entries are made durable.
        sync_mode: SyncMode,
        /// How entries are read. A read-only log always uses `pread`.
        read_mode: ReadMode,
        /// The largest entry, key and batch that may be appended.
        limits: Limits,
        /// Drops old segments in the background.
        retention: Retention,
        /// Compacts in the background, once half of the sealed bytes are new.
        compaction: Compaction,
        /// Compresses batches as they are appended, and packs sealed segments in the background.
        /// The log remembers it, and readers need no setting. Default: what the log remembers, and
        /// none for a new one. Any other takes the log to format 2, which the first release refuses.
        compression: Compression,
        /// Appends batches in format 1, and gives them to other copies in that, whatever it holds.
        /// It is for a log whose peers or readers may be of the first release. Packs are still made.
        plain_batches: bool,
        /// How long to wait for another writer to let go. Default: not at all.
        lock_timeout: Duration,
        /// Takes no lock and changes nothing but cursors. It follows a writer in any process.
        read_only: bool,
        /// Whether a writer makes the log, and its directory, if there is none. Default: yes.
        create: bool,
        /// The disk to use in place of the operating system's.
        disk: Arc<dyn Disk>,
        /// How many producers the log remembers. Default 4096.
        max_producers: usize,
        /// How much may wait to be written before a submit blocks. Default 8 MiB.
        queue_bytes: usize,
        /// With `false` the log uses no thread of ours: whoever waits for a ticket does its sync,
        /// and the caller runs [`Log::maintain`](crate::Log::maintain) about twice a second.
        background: bool,
        /// Lets appends use the reserve that keeps a log trimmable on a full disk.
        use_reserve: bool,
        /// Outside its family, a log that has lost its journal gives that up. Inside, it opens only
        /// if that has been done, and with this again: there must be no better copy. Unstable.
        #[doc(hidden)]
        accepts_lost_journal: bool,
    }

    /// Says that the log is in this family. Unstable.
    #[doc(hidden)]
    #[must_use]
    pub fn in_family(self, family: &Family) -> Self {
        Self { family: Some(family.journal.clone()), ..self }
    }

    /// Keeps the log's history at `s3://BUCKET/PREFIX` or `file:///PATH` too. It needs the crate
    /// `tidelog` with its feature `bucket`, or `log_bucket::enable`, and takes the log to format 2.
    ///
    /// The log remembers its bucket, and the three settings below. Naming one sets those anew, and
    /// an empty text takes the bucket away.
    #[must_use]
    pub fn bucket(mut self, url: impl Into<String>) -> Self {
        self.bucket.named = Some(url.into());
        self
    }

    /// Drops the oldest segments from the disk, once the bucket has them, while all take more than
    /// this. They stay part of the log.
    #[must_use]
    pub fn local_bytes(mut self, bytes: u64) -> Self {
        self.bucket.local_bytes = Some(bytes);
        self
    }

    /// As [`Self::local_bytes`], for segments whose newest entry is older than this.
    #[must_use]
    pub fn local_age(mut self, age: Duration) -> Self {
        self.bucket.local_age = Some(age);
        self
    }

    /// How long a committed entry or a cursor waits at most before its upload starts. Default 10 s.
    #[must_use]
    pub fn upload_interval(mut self, interval: Duration) -> Self {
        self.bucket.upload_interval = Some(interval);
        self
    }

    /// Says how to reach buckets, unless that has been said. Unstable.
    #[doc(hidden)]
    #[must_use]
    pub fn open_tier(mut self, open: OpenTier) -> Self {
        self.bucket.open_tier.get_or_insert(open);
        self
    }

    /// Calls `report` with the bytes done and the total in verify, compact, pack, repair and backup.
    #[must_use]
    pub fn progress(self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Progress(Some(Arc::new(report))), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.compression.unwrap_or_default().check()?;
        let evicts = self.bucket.local_bytes.is_some() || self.bucket.local_age.is_some();
        if evicts && self.compaction.as_ref().is_some_and(|it| it.background) {
            return Err(Error::invalid(
                "a compacted log stays whole on the disk: give it a bucket without local_bytes and \
                 local_age",
            ));
        }
        let zero = [
            ("segment_bytes", self.segment_bytes == Some(0)),
            ("max_producers", self.max_producers == 0),
            ("upload_interval", self.bucket.upload_interval == Some(Duration::ZERO)),
            ("the sync interval", self.sync_mode == SyncMode::Interval(Duration::ZERO)),
        ];
        match zero.into_iter().find(|(_, is_zero)| *is_zero) {
            Some((name, _)) => Err(Error::invalid(format!("{name} must be above zero"))),
            None => Ok(()),
        }
    }

    /// Retention drops only sealed segments, so they must be small beside its limits.
    #[inline]
    pub(crate) fn seal_bytes(&self) -> u64 {
        let quarter = self.retention.max_bytes.map_or(u64::MAX, |bytes| bytes / 4);
        // Only sealed segments are packed, so those of a compressed log are small too.
        let most = if self.compresses() || self.bucket.is_bound { 64 << 20 } else { 1 << 30 };
        // Unpublished segments pile up in an outage, so even the least limit must not make tiny ones.
        let local = self.bucket.local_bytes.map_or(u64::MAX, |bytes| (bytes / 4).max(256 << 10));
        self.segment_bytes.unwrap_or(quarter.min(local).clamp(4096, most))
    }

    #[inline]
    pub(crate) fn compresses(&self) -> bool {
        self.compression.is_some_and(|it| it != Compression::None)
    }

    #[inline]
    pub(crate) fn seal_age(&self) -> Duration {
        let local = self.bucket.local_age.map(|age| age.max(Duration::from_secs(1)));
        [self.retention.max_age, local].into_iter().flatten().fold(self.segment_age, Duration::min)
    }
}
