//! A description of a log, for people and for monitoring.

use log_core::{Compression, Offset};

use crate::bucket::{Published, evicted_pieces};
use crate::format::Segment;
use crate::segments::{LogState, ReadLimit};
use crate::store::Store;
use crate::{Damage, Result};

/// The write rate is that of the segments written to within this many milliseconds.
const RATE_WINDOW: i64 = 24 * 60 * 60 * 1000;

/// A log at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Stats {
    /// The low-water mark: reads below it fail as gone.
    pub first_offset: Offset,
    /// Every entry below it is committed.
    pub high_watermark: Offset,
    /// The offset that the next entry gets.
    pub next_offset: Offset,
    /// The size of all segments on disk, with whatever has been trimmed of the first.
    pub bytes: u64,
    /// About what they would take without compression.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "is_default"))]
    pub uncompressed_bytes: u64,
    /// The setting that the log remembers.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "is_default"))]
    pub compression: Compression,
    /// Oldest first. The last is the active one.
    pub segments: Vec<SegmentStats>,
    /// The offset of the newest checkpoint.
    pub checkpoint: Option<Offset>,
    /// The write rate, averaged up to now over the segments that were written to in the last day.
    pub bytes_per_second: f64,
    /// The room left on the disk.
    pub free_bytes: u64,
    /// How many times this handle has synced appended entries.
    pub syncs: u64,
    /// The remains of an unacknowledged write that this handle found past the end when it opened.
    pub torn_bytes: u64,
    /// The damage that this handle has met. Only a verify looks everywhere.
    pub damage: Vec<Damage>,
    /// Why background cleaning or an upload last failed, until it succeeds.
    pub cleaning_error: Option<String>,
    /// `None` if the log has no bucket.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "is_default"))]
    pub bucket: Option<BucketStats>,
}

/// A log's part in its bucket. What is not known until the bucket has been asked is `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct BucketStats {
    /// Where it is.
    pub url: String,
    /// The first offset on the disk. Only the bucket has the entries below.
    pub local_offset: Offset,
    /// Every entry below this is in the bucket.
    pub published_offset: Option<Offset>,
    /// The size of the log's objects in the bucket.
    pub bytes: Option<u64>,
    /// About how much of the disk the entries take that the bucket lacks.
    pub lag_bytes: Option<u64>,
    /// The latest append time in the oldest object that has evicted entries, in Unix milliseconds.
    pub oldest_append: Option<i64>,
}

fn bucket_stats(state: &LogState, published: Option<&Published>) -> Option<BucketStats> {
    let published_offset = published.map(|it| it.offsets().end);
    let oldest = published.and_then(|it| evicted_pieces(state, it).into_iter().next());
    Some(BucketStats {
        url: state.layout.head.bucket.as_ref()?.url.clone(),
        local_offset: state.first_offset(),
        published_offset,
        bytes: published.map(|it| it.pieces.iter().map(|piece| piece.bytes).sum()),
        lag_bytes: published_offset.map(|end| state.bytes_from(end)),
        oldest_append: oldest.map(|piece| piece.last_append),
    })
}

#[cfg(feature = "serde")]
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// One segment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct SegmentStats {
    /// Its name in the directory. That of a [`Pack`](crate::Pack) ends in `.pack`.
    pub file: String,
    /// The first offset in the file, which may be below the log's.
    pub first_offset: Offset,
    /// The offset after its last.
    pub next_offset: Offset,
    /// The part of the file that is in use.
    pub bytes: u64,
    /// When it was last appended to, in Unix milliseconds.
    pub last_append: Option<i64>,
}

pub(crate) fn stats(store: &Store) -> Result<Stats> {
    store.segments.check()?;
    let (dir, writer) = (&store.segments.dir, store.writer.as_ref());
    let has_directory = store.segments.mirror.is_none();
    let free_bytes = if has_directory { dir.free_bytes()? } else { 0 };
    // A writer knows what it has published. Any other handle asks, and does without an answer.
    if writer.is_none() && has_directory && store.segments.current()?.layout.head.bucket.is_some() {
        let _ = store.segments.tier().and_then(|tier| tier.refresh());
    }
    let published = store.segments.published();
    let cleaning_error = writer.and_then(|it| it.maintenance.cleaning_error());
    let (damage, state) = (store.segments.damage(), store.segments.current()?);
    let segments = if has_directory { &state.layout.segments[..] } else { &[] };
    let describe = |segment: &Segment| SegmentStats {
        file: segment.file_name(),
        first_offset: segment.first_offset,
        next_offset: segment.next_offset,
        bytes: segment.disk_bytes(),
        last_append: (!segment.is_empty()).then_some(segment.last_time),
    };
    Ok(Stats {
        first_offset: state.start(),
        high_watermark: state.end(ReadLimit::Committed),
        next_offset: store.segments.next_offset(),
        bytes: segments.iter().map(Segment::disk_bytes).sum(),
        uncompressed_bytes: segments
            .iter()
            .map(|it| it.bytes.saturating_add(it.saved_bytes))
            .fold(0, u64::saturating_add),
        compression: state.layout.head.compression,
        segments: segments.iter().map(describe).collect(),
        checkpoint: state.layout.newest_checkpoint(),
        bytes_per_second: write_rate(segments, dir.disk.now()),
        free_bytes,
        syncs: writer.map_or(0, |writer| writer.appender.syncs()),
        torn_bytes: store.segments.torn_bytes,
        damage,
        cleaning_error: cleaning_error.map(|error| error.to_string()),
        bucket: bucket_stats(&state, published.as_deref()),
    })
}

fn write_rate(segments: &[Segment], now: i64) -> f64 {
    let recent = || segments.iter().filter(|it| it.last_time >= now.saturating_sub(RATE_WINDOW));
    let since = recent().map(|segment| segment.first_time).min().unwrap_or(now);
    let seconds = now.saturating_sub(since).max(1000) as f64 / 1000.0;
    recent().map(Segment::disk_bytes).sum::<u64>() as f64 / seconds
}
