//! What the log holds at one moment, and how far each kind of reader may go in it.

use std::sync::Arc;

use log_core::Offset;

use super::cache::OpenSegment;
use crate::format::{Layout, LogKind, Segment};
use crate::{Error, Result};

/// How far into the log a read may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReadLimit {
    Committed,
    Durable,
    Written,
}

#[derive(Debug)]
pub(crate) struct LogState {
    /// The manifest's contents, with the active segment as far as it is durable.
    pub layout: Layout,
    /// The active segment as far as it is in its file.
    pub written: Segment,
    /// On a replica, the mark that its cluster has reached.
    pub cluster_mark: Offset,
    /// The writer's handle on the active segment.
    pub(super) active: Option<Arc<OpenSegment>>,
}

impl LogState {
    pub fn new(layout: Layout) -> Self {
        let (written, cluster_mark) = (*layout.active(), layout.head.high_watermark);
        Self { layout, written, cluster_mark, active: None }
    }

    /// The first offset on the disk.
    pub fn first_offset(&self) -> Offset {
        self.layout.head.first_offset
    }

    /// The first offset of the log, which may be in its bucket.
    pub fn start(&self) -> Offset {
        self.layout.head.start()
    }

    /// About how much of the disk the entries from `offset` on take.
    pub fn bytes_from(&self, offset: Offset) -> u64 {
        self.layout.segments[self.layout.find(offset)..]
            .iter()
            .map(|it| it.bytes_from(offset))
            .sum()
    }

    pub fn end(&self, read_limit: ReadLimit) -> Offset {
        let durable = self.layout.active().next_offset;
        match read_limit {
            ReadLimit::Committed if self.layout.head.kind == LogKind::Replica => {
                self.cluster_mark.min(durable).max(self.first_offset())
            }
            ReadLimit::Committed | ReadLimit::Durable => durable,
            ReadLimit::Written => self.written.next_offset,
        }
    }

    /// The segment that holds `offset`, or the active one if it is past the end.
    pub fn segment(&self, offset: Offset, read_limit: ReadLimit) -> Segment {
        let index = self.layout.find(offset);
        let is_active = index == self.layout.sealed().len();
        if is_active && read_limit == ReadLimit::Written {
            self.written
        } else {
            self.layout.segments[index]
        }
    }

    /// Fails if `offset` has been trimmed.
    pub fn check_in_log(&self, offset: Offset) -> Result<()> {
        if offset < self.start() { Err(Error::gone(offset, self.start())) } else { Ok(()) }
    }

    /// Fails if `offset` has left the disk.
    pub fn check_not_gone(&self, offset: Offset) -> Result<()> {
        let first_offset = self.first_offset();
        if offset < first_offset { Err(Error::gone(offset, first_offset)) } else { Ok(()) }
    }
}
