//! A log's history in a bucket. This crate speaks no bucket's protocol: it is given a [`Tier`].
//!
//! Committed entries are first *published* there, and may then be *evicted* from the disk. The
//! manifest says which have been, so a log knows where it starts without asking the bucket. A trim
//! is an edit of the manifest too, and the bucket follows.
//!
//! | part | does |
//! |---|---|
//! | `binding` | gives a log its bucket when it is opened |
//! | `upload` | publishes, evicts and mends |
//! | `evicted` | reads what only the bucket has |
//! | `mirror` | makes a read-only log of a bucket alone |

mod binding;
mod evicted;
mod mirror;
mod upload;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{Epoch, LogId, Offset};

pub(crate) use self::binding::{BucketOptions, attach};
pub(crate) use self::evicted::{
    Fetched, Fetching, check_evicted, evicted_entry, evicted_offset_at, evicted_pieces, fetch,
    read_evicted, spanning,
};
pub(crate) use self::mirror::Mirror;
pub use self::upload::{Backlog, Duty};
pub(crate) use self::upload::{Uploader, without_publishing};
use crate::Result;
use crate::log::Log;
use crate::source::{Start, Summary};

/// One log's place in a bucket. All calls but [`Self::known`] may wait for the network.
pub trait Tier: fmt::Debug + Send + Sync {
    /// What it held when it was last seen.
    fn known(&self) -> Option<Arc<Published>>;

    /// What it holds now. It fails as `NotALog` if that is nothing.
    fn refresh(&self) -> Result<Arc<Published>>;

    /// As [`Source::read_batches`](crate::Source::read_batches), of entries that it must have.
    fn read_batches(&self, id: LogId, from: Offset, max_bytes: usize) -> Result<Bytes>;

    /// The first of `offsets` whose timestamp is `time` or later, or else their end.
    fn offset_at(&self, id: LogId, time: i64, offsets: Range<Offset>) -> Result<Offset>;

    /// Takes the place for `log` unless `owner` has it already, and calls `work` while nothing else
    /// changes it.
    fn with_claim(
        &self,
        log: &Log,
        owner: Owner,
        work: &mut dyn FnMut(&mut dyn Claim) -> Result<()>,
    ) -> Result<()>;

    /// Shuts out its last owner and all before `owner`, and says what they have left. A place that
    /// is empty is given to `log`. `None` if the topic has been deleted from it.
    fn take_over(&self, owner: Owner, log: LogId) -> Result<Option<Arc<Published>>>;

    /// The topic that has the place, unless that has been deleted from it to the end.
    fn occupant(&self) -> Result<Option<u64>>;

    /// Deletes what it holds of the owner's topic, which can then never publish there again.
    fn delete(&self, owner: Owner) -> Result<()>;
}

/// A cluster's place in a bucket.
pub trait Prefix: fmt::Debug + Send + Sync {
    /// Its URL, which is the same however it was written.
    fn url(&self) -> String;

    /// The place of a partition, with its URL. It makes no request.
    fn partition(&self, topic: &str, index: u32) -> Result<(String, Arc<dyn Tier>)>;

    /// What the cluster has last stored about itself, and the version of that.
    fn read(&self) -> Result<Option<(Bytes, String)>>;

    /// Replaces that if it has this version, and says whether it had.
    fn write(&self, bytes: &[u8], version: Option<&String>) -> Result<bool>;
}

/// The right to change a [`Tier`].
pub trait Claim {
    /// What it holds, which the log continues.
    fn published(&self) -> Arc<Published>;

    /// Drops the entries below `before`, which the log has trimmed.
    fn trim(&mut self, log: &Log, before: Offset) -> Result<()>;

    /// Publishes about one more pack, and the cursors.
    fn publish(&mut self, log: &Log, order: &Order<'_>) -> Result<()>;
}

/// What to publish besides the entries, and in what sizes.
#[derive(Clone, Copy, Debug)]
pub struct Order<'a> {
    /// Every cursor of the log, in order of name.
    pub cursors: &'a [(String, Offset)],
    /// The size at which a pack is complete.
    pub pack_bytes: usize,
    /// A pack with no later entry than this gets no more, so that it can expire.
    pub merge_since: i64,
    /// Tombstones below this may be missing from the log, even if it has dropped none itself.
    pub purged: Offset,
}

/// Gives the tier that a URL names. It makes no request.
pub type OpenTier = Arc<dyn Fn(&str) -> Result<Arc<dyn Tier>> + Send + Sync>;

/// What a bucket holds of a log.
#[derive(Clone, Debug)]
pub struct Published {
    /// Its high-water mark is the end of what is published.
    pub summary: Summary,
    /// What a copy needs to go on from that end.
    pub end: Start,
    /// Who has claimed it last.
    pub owner: Owner,
    /// The units in which entries leave the bucket, oldest first.
    pub pieces: Vec<Piece>,
}

impl Published {
    /// The offsets that it has.
    pub fn offsets(&self) -> Range<Offset> {
        self.summary.start().position().offset..self.summary.high_watermark()
    }
}

/// One object in a bucket.
#[derive(Clone, Debug)]
pub struct Piece {
    /// The offsets in it.
    pub offsets: Range<Offset>,
    /// Its size.
    pub bytes: u64,
    /// None of its batches has a later append time.
    pub last_append: i64,
}

/// Who publishes a log. It can never be taken over from a later generation, or within one from a
/// later epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Owner {
    /// It rises when the log is restored from the bucket.
    pub generation: u64,
    /// The epoch that a replicated log's leader has.
    pub epoch: Epoch,
    /// Tells a partition from those of other topics that have had its topic's name.
    pub topic: u64,
}

impl Owner {
    /// The default suits a local log.
    pub fn new(generation: u64, epoch: Epoch) -> Self {
        Self { generation, epoch, topic: 0 }
    }

    /// The same owner, for a partition of this topic.
    #[must_use]
    pub fn of_topic(self, topic: u64) -> Self {
        Self { topic, ..self }
    }

    /// Whether `other` has come after it.
    pub fn is_before(&self, other: &Self) -> bool {
        (self.generation, self.epoch) < (other.generation, other.epoch)
    }
}
