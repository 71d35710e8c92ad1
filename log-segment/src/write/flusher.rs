//! What one flush hands on to the next.

use std::time::Duration;

use crate::format::{Point, Segment};

/// The right to write the active segment, with the state that only its holder needs. It is kept in
/// the queue while nobody flushes.
#[derive(Debug)]
pub(super) struct Flusher {
    /// These two are swapped with the queue's, so that neither is allocated anew.
    pub buffer: Vec<u8>,
    pub points: Vec<Point>,
    /// The file has been written, with batches or zeros, up to here.
    pub prepared: u64,
    /// If the file is a reused one, the bytes of its former segment end here. Otherwise it is 0.
    pub reused_end: u64,
    /// The end of the segment when its index was last saved.
    pub indexed: u64,
    /// How many threads took part in or waited during the last sync, and how long it took.
    pub last_group_size: u64,
    pub last_sync_time: Duration,
    /// When the manifest and the marks were last seen in place.
    pub metadata_checked_at: i64,
}

impl Flusher {
    pub fn new(active: &Segment, reused_end: u64) -> Self {
        let (prepared, indexed) = (active.bytes, active.bytes);
        Self {
            buffer: vec![],
            points: vec![],
            prepared,
            reused_end,
            indexed,
            last_group_size: 0,
            last_sync_time: Duration::ZERO,
            metadata_checked_at: i64::MIN,
        }
    }
}
