//! Trimming, retention and compaction of one replica, within the limits that the cluster sets.
//!
//! The record says where the log starts and which tombstones may go; the leader says what every
//! member has applied. A stale limit is a lower one, so it only makes a replica keep more.

use std::time::Duration;

use log_core::Offset;
use log_segment::{Compaction, Error, Retention};

use super::action::RequestId;
use super::context::Context;
use super::job::Work;

/// One round of dropping old entries.
pub(super) struct Plan {
    pub trim_before: Offset,
    pub retention: Option<Retention>,
    pub applied: Offset,
    pub least_cursor: Option<Offset>,
    pub state_machine: bool,
}

/// A request that waits to learn how far a rule of retention would go.
#[derive(Clone, Copy)]
pub(super) struct RetentionRequest {
    pub id: RequestId,
    /// Whether to trim that far, rather than only say.
    pub trims: bool,
}

/// What a round found.
pub(super) struct CleanReport {
    pub checkpoint: Option<Offset>,
    pub compacted: Offset,
}

#[derive(Default)]
pub(super) struct Cleaner {
    /// `None` until the driver has read the cursors, and `Some(None)` if there are none.
    least_cursor: Option<Option<Offset>>,
    /// The last failure, until the same kind of work succeeds.
    clean_error: Option<Error>,
    compact_error: Option<Error>,
    has_checkpoint: bool,
    is_cleaning: bool,
    is_compacting: bool,
    cleaned_at: Option<Duration>,
    compacted_at: Duration,
    tried_trim: Offset,
    /// Whether a supervised replica has been asked for a round.
    is_requested: bool,
}

impl Cleaner {
    pub fn on_cursors(&mut self, least: Option<Offset>) {
        self.least_cursor = Some(least);
    }

    pub fn knows_cursors(&self) -> bool {
        self.least_cursor.is_some()
    }

    pub fn plan(&self, cx: &Context, retention: Option<Retention>) -> Plan {
        let least_cursor = self.least_cursor.flatten();
        // With neither a checkpoint nor a cursor, nothing shows that an entry has been used.
        let applied = match least_cursor {
            Some(cursor) => cursor.min(cx.limits.applied_by_all),
            None if self.has_checkpoint => cx.limits.applied_by_all,
            None => Offset(0),
        };
        Plan {
            trim_before: trim_limit(cx).min(cx.log.high_watermark()),
            retention: retention.filter(|_| self.knows_cursors() && cx.is_admitted()),
            applied,
            least_cursor,
            state_machine: cx.config.state_machine,
        }
    }

    /// Looks at the log again, now that its start or its checkpoint has been replaced.
    pub fn start_over(&mut self) {
        (self.cleaned_at, self.tried_trim) = (None, Offset(0));
    }

    pub fn advance(&mut self, cx: &mut Context) {
        if cx.config.is_supervised {
            return self.advance_on_request(cx);
        }
        let interval = cx.config.clean_interval;
        let wanted = trim_limit(cx).min(cx.mark());
        let is_due = self.cleaned_at.is_none_or(|at| cx.since(at) >= interval);
        if !self.is_cleaning && (is_due || wanted > self.tried_trim) {
            let plan = self.plan(cx, cx.config.retention.clone());
            if is_due || plan.trim_before > self.tried_trim {
                (self.is_cleaning, self.tried_trim) = (true, plan.trim_before);
                cx.start(Work::Clean(plan));
            }
        }
        if !self.is_compacting
            && cx.since(self.compacted_at) >= interval
            && (self.has_checkpoint || !cx.config.state_machine)
            && let (Some(compaction), Some(cursor)) = (&cx.config.compaction, self.least_cursor)
            && cx.is_admitted()
        {
            self.compact(cx, compaction.clone(), cursor);
        }
    }

    /// Has a supervised replica do one round, which also tries a failed trim again.
    pub fn request(&mut self) {
        self.is_requested = true;
    }

    /// Follows the record's trims. Otherwise it keeps no timer, and compacts once for each rule.
    fn advance_on_request(&mut self, cx: &mut Context) {
        let plan = self.plan(cx, None);
        let must_trim = plan.trim_before > self.tried_trim.max(cx.log.first_offset());
        if !self.is_cleaning && (std::mem::take(&mut self.is_requested) || must_trim) {
            (self.is_cleaning, self.tried_trim) = (true, plan.trim_before);
            cx.start(Work::Clean(plan));
        }
        if let Some(cursor) = self.least_cursor.filter(|_| !self.is_compacting && cx.is_admitted())
            && let Some(compaction) = cx.config.compaction.take()
        {
            self.compact(cx, compaction, cursor);
        }
    }

    fn compact(&mut self, cx: &mut Context, compaction: Compaction, cursor: Option<Offset>) {
        self.is_compacting = true;
        let tombstones_below = cx.record().tombstones_below.min(cursor.unwrap_or(Offset::MAX));
        cx.start(Work::Compact { compaction, tombstones_below });
    }

    pub fn on_cleaned(&mut self, cx: &mut Context, result: Result<CleanReport, Error>) {
        (self.is_cleaning, self.cleaned_at) = (false, Some(cx.now));
        if let Ok(report) = &result {
            self.has_checkpoint = report.checkpoint.is_some();
            let held = if cx.config.state_machine { Offset(0) } else { cx.log.high_watermark() };
            cx.limits.applied = report.checkpoint.unwrap_or(held);
            cx.limits.compacted = report.compacted;
            cx.damages.on_newest_checkpoint(report.checkpoint);
        }
        note(&mut self.clean_error, result.err());
    }

    pub fn on_compacted(&mut self, cx: &Context, result: Result<(), Error>) {
        (self.is_compacting, self.compacted_at) = (false, cx.now);
        self.request();
        note(&mut self.compact_error, result.err());
    }

    pub fn problem(&self) -> Option<String> {
        let error = self.clean_error.as_ref().or(self.compact_error.as_ref())?;
        Some(format!("cleaning failed, and will be tried again: {error}"))
    }
}

/// Until a directory is admitted, its log may turn out not to be the cluster's, and must stay whole.
fn trim_limit(cx: &Context) -> Offset {
    let start = if cx.is_admitted() { cx.record().first_offset } else { Offset(0) };
    start.max(cx.damages.lost_below())
}

fn note(slot: &mut Option<Error>, error: Option<Error>) {
    if let (None, Some(error)) = (&slot, &error) {
        tracing::warn!(%error, "cleaning failed, and will be tried again");
    }
    *slot = error;
}
