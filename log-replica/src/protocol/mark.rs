//! Writes the high-water mark to the directory, a moment after it has moved in memory.
//!
//! Other processes that read the directory stop at the recorded mark, and a restart begins with it.
//! No guarantee rests on it, so a busy node records it only now and then.

use std::time::Duration;

use log_core::Offset;
use log_segment::Error;

use super::context::Context;
use super::job::Work;

#[derive(Default)]
pub(super) struct MarkRecorder {
    recorded: Offset,
    is_recording: bool,
    rests_until: Duration,
}

/// Whether the directory is the only copy. Whoever reads it after the node has been killed should
/// then find every acknowledged entry, since no other member could supply the mark.
fn is_alone(cx: &Context) -> bool {
    cx.record().seats().count() == 1
}

impl MarkRecorder {
    /// The offset up to which appends may be acknowledged as committed.
    pub fn acknowledgeable(&self, cx: &Context) -> Offset {
        if is_alone(cx) { self.recorded.min(cx.mark()) } else { cx.mark() }
    }

    /// Whether a job is due as soon as the rest has ended.
    pub fn is_behind(&self, cx: &Context) -> bool {
        // A job for each of many logs would cost as much as their appends. Their ticks record it.
        let is_left_to_tick = cx.config.is_supervised && !is_alone(cx);
        !is_left_to_tick && !self.is_recording && self.recorded != cx.log.high_watermark()
    }

    pub fn advance(&mut self, cx: &mut Context) {
        if self.is_behind(cx) && (cx.now >= self.rests_until || is_alone(cx)) {
            (self.is_recording, self.rests_until) = (true, cx.now + cx.config.heartbeat() / 4);
            cx.start(Work::RecordMark(cx.log.high_watermark()));
        }
    }

    pub fn on_recorded(&mut self, cx: &mut Context, result: Result<Offset, Error>) {
        self.is_recording = false;
        match result {
            Ok(mark) => self.recorded = mark,
            Err(error) => cx.fail(error),
        }
    }
}
