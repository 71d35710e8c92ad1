//! Drops the start of the log: up to an offset, or whole segments by a rule.

use log_core::Offset;

use crate::format::{Edit, Role, Segment, Splice};
use crate::options::millis;
use crate::store::{Reach, Store, View};
use crate::write::{Dropping, Removed};
use crate::{Error, ErrorKind, Result, Retention};

impl Store {
    pub fn trim_before(&self, offset: Offset) -> Result<()> {
        self.writable()?;
        // A replica's cursors are kept by its group.
        let has_cursors = self.view().layout.head.role != Role::Replica;
        let lock = has_cursors.then(|| self.lock_cursors()).transpose()?;
        let removed = self.trim(offset, Dropping::ForGood)?;
        drop(lock);
        self.wind_down(removed);
        Ok(())
    }

    fn trim(&self, offset: Offset, dropping: Dropping) -> Result<Removed> {
        self.writable()?;
        if offset <= self.first_offset.get() {
            return Ok(Removed::default());
        }
        if offset > self.high_watermark.get() {
            self.sync()?;
        }
        check_trim(&self.view(), offset)?;
        match self.roll_if(|active| active.next_offset == offset) {
            // The active segment then stays, and the others make room.
            Err(error) if error.kind() == ErrorKind::Full => {}
            rolled => rolled?,
        }
        let build = |view: &View, edit: &mut Edit| {
            check_trim(view, offset)?;
            edit.head.first_offset = offset.max(view.first_offset());
            edit.epochs = view.layout.history.trim(edit.head.first_offset);
            edit.segments = Splice::new(0..view.layout.find(offset), vec![]);
            Ok(())
        };
        let removed = self.commit_and(dropping, build, |_| {})?;
        self.recall_producers().map(|()| removed)
    }

    /// Applies `rule`, given how far the log has been applied and where the last cursor stands.
    pub fn retain(&self, rule: &Retention, applied: Offset, cursor: Option<Offset>) -> Result<()> {
        self.trim_before(self.retained_start(rule, applied, cursor)?)
    }

    /// Where the log would start after [`Self::retain`].
    pub fn retained_start(
        &self,
        rule: &Retention,
        applied: Offset,
        cursor: Option<Offset>,
    ) -> Result<Offset> {
        self.writable()?;
        Ok(after_whole_segments(&self.view(), rule, applied, cursor, self.dir.disk.now()))
    }

    /// Applies `rule` by this log's own checkpoints and cursors.
    pub fn retain_local(&self, rule: &Retention, dropping: Dropping) -> Result<()> {
        self.writable()?;
        let start = || -> Result<Offset> {
            let cursor = self.least_cursor()?;
            let applied = cursor.into_iter().chain(self.view().layout.newest_checkpoint()).min();
            self.retained_start(rule, applied.unwrap_or_default(), cursor)
        };
        if start()? <= self.first_offset.get() {
            return Ok(());
        }
        let lock = self.lock_cursors()?;
        self.settle_cursors()?;
        let removed = self.trim(start()?, dropping)?;
        drop(lock);
        self.wind_down(removed);
        Ok(())
    }
}

fn check_trim(view: &View, offset: Offset) -> Result<()> {
    let mark = view.end(Reach::Committed);
    if offset > mark {
        return Err(Error::invalid(format!("cannot trim before {offset}: the log ends at {mark}")));
    }
    match view.layout.newest_checkpoint() {
        Some(newest) if offset > newest => Err(Error::conflict(format!(
            "cannot trim before {offset}: a restart replays from the checkpoint at {newest}, so \
             take a later one first"
        ))),
        _ => Ok(()),
    }
}

/// Where the log starts once `rule` has dropped all the segments that it may.
fn after_whole_segments(
    view: &View,
    rule: &Retention,
    applied: Offset,
    cursor: Option<Offset>,
    now: i64,
) -> Offset {
    let (layout, mark) = (&view.layout, view.end(Reach::Committed));
    let holds = [layout.newest_checkpoint(), cursor.filter(|_| !rule.pass_cursors)];
    let floor = holds.into_iter().flatten().fold(mark, Offset::min);
    let expired = rule.max_age.map_or(0, |age| expired(&layout.segments, now, millis(age)));
    let mut bytes: u64 =
        rule.max_bytes.map_or(0, |_| layout.segments.iter().map(|it| it.bytes).sum());
    let mut start = view.first_offset();
    for (index, segment) in layout.segments.iter().enumerate() {
        // Only age takes the active segment too, so that a quiet log still expires.
        let is_sealed = index < layout.sealed().len();
        let is_too_much = rule.max_bytes.is_some_and(|limit| bytes > limit);
        let is_applied = rule.drop_applied && segment.next_offset <= applied;
        if segment.next_offset > floor
            || !(index < expired || is_sealed && (is_too_much || is_applied))
        {
            break;
        }
        start = start.max(segment.next_offset);
        bytes = bytes.saturating_sub(segment.bytes);
    }
    start
}

/// How many segments, from the oldest on, have passed `max_age`. One from the future was written
/// under a wrong clock: it is at least as old as the next one that has a believable time.
fn expired(segments: &[Segment], now: i64, max_age: i64) -> usize {
    let believable =
        segments.iter().enumerate().filter(|(_, it)| !it.is_empty() && it.last_time <= now);
    let old = believable.take_while(|(_, it)| now.saturating_sub(it.last_time) >= max_age);
    old.last().map_or(0, |(index, _)| index + 1)
}
