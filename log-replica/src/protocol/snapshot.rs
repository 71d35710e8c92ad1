//! Brings back a follower whose next entry the leader has trimmed.
//!
//! It first gets a *snapshot*: the leader's newest checkpoint, chunk by chunk, and then the store's
//! account of where the log starts. Each fetch says how much has arrived, so a lost chunk costs
//! only itself. Nothing changes at the follower until the last chunk. This is the follower's side.

use bytes::Bytes;
use log_core::Position;
use log_segment::{Checkpoint, CheckpointWriter};

use super::context::Context;
use super::job::Write;
use super::message::SnapshotChunk;
use super::trash::Guarded;

/// A snapshot as it was at one moment. It stays readable while newer checkpoints replace it.
pub(super) struct OpenSnapshot {
    pub id: u64,
    pub position: Position,
    pub start: Bytes,
    pub checkpoint: Option<Guarded<Checkpoint>>,
}

/// The follower's side of receiving a snapshot.
#[derive(Default)]
pub(super) struct Download {
    /// The snapshot, and how many of its bytes have arrived.
    progress: Option<(u64, u64)>,
    /// A chunk that waits for the disk.
    next: Option<SnapshotChunk>,
    writer: Option<Guarded<CheckpointWriter>>,
    is_complete: bool,
}

/// Whether a snapshot is of use to this node.
///
/// The leader may have counted our entries towards a commit. So the log is replaced only by a
/// snapshot that starts beyond its end. A node that is stranded, or whose own checkpoint is
/// damaged, takes the checkpoint alone.
fn is_useful(cx: &Context, chunk: &SnapshotChunk) -> bool {
    let helps = |offset| match cx.is_stranded() {
        true => offset >= cx.damages.lost_below(),
        false => {
            let reach = cx.log.first_offset()..=cx.log.high_watermark();
            cx.damages.checkpoint().is_some() && reach.contains(&offset)
        }
    };
    chunk.position > cx.log.position() || chunk.checkpoint.is_some_and(helps)
}

impl Download {
    /// What to ask the leader for. While a chunk waits for the disk there is no room for the next.
    pub fn progress(&self) -> Option<(u64, u64)> {
        self.next.as_ref().map(|waiting| (waiting.snapshot, waiting.at)).or(self.progress)
    }

    pub fn on_chunk(&mut self, cx: &Context, chunk: SnapshotChunk) {
        if self.is_complete || self.next.is_some() {
            return;
        }
        if !is_useful(cx, &chunk) {
            // A fetch without a download makes the leader replace its snapshot.
            *self = Self::default();
            return;
        }
        if self.progress.is_none_or(|(snapshot, _)| snapshot != chunk.snapshot) {
            *self = Self { progress: Some((chunk.snapshot, 0)), ..Self::default() };
        }
        if self.progress == Some((chunk.snapshot, chunk.at)) {
            self.progress = Some((chunk.snapshot, chunk.at + chunk.bytes.len() as u64));
            self.is_complete = chunk.start.is_some();
            self.next = Some(chunk);
        }
    }

    /// Writes the chunk that waits. Returns whether there is room for another.
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        let Some(chunk) = self.next.take_if(|_| cx.can_write()) else { return false };
        let writer = self.writer.take();
        if !is_useful(cx, &chunk) || writer.is_some() != (chunk.at > 0) {
            *self = Self::default();
            return false;
        }
        let keeps_log = chunk.position <= cx.log.position();
        // A log that had the cluster's entries beyond the snapshot's start would not be replaced.
        if !keeps_log && chunk.position.offset < cx.mark() {
            cx.fail_as_forked();
            return false;
        }
        cx.write(Write::Snapshot { chunk: chunk.into(), writer, keeps_log });
        !self.is_complete
    }

    pub fn on_written(&mut self, snapshot: u64, writer: Option<Guarded<CheckpointWriter>>) {
        if self.progress.is_some_and(|(current, _)| current == snapshot) {
            self.writer = writer;
        }
    }
}
