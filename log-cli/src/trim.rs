//! `tidelog trim`. When it drops less than it was asked to, it says what stood in the way.

use std::time::Duration;

use bytesize::ByteSize;
use clap::{ArgGroup, Args};
use tidelog::cluster::Config;
use tidelog::local::SegmentStats;
use tidelog::{Log, Offset, Result, Retention, Stats};

use crate::hold::Hold;
use crate::maintain::existing;
use crate::moment;
use crate::target::Target;
use crate::terminal::say;

/// Of more cursors than this, only the least are named.
const NAMED_HOLDS: usize = 10;

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("rule").required(true).multiple(true))]
pub struct Trim {
    #[command(flatten)]
    target: Target,
    /// Make this the first offset, whatever cursors there are
    #[arg(long, value_name = "N", group = "rule")]
    before: Option<u64>,
    /// Drop sealed segments while the log is larger than this, up to the least cursor
    #[arg(long, value_name = "SIZE", value_parser = Config::parse_size, group = "rule")]
    max_bytes: Option<u64>,
    /// Drop segments that are older than this, up to the least cursor
    #[arg(long, value_name = "TIME", value_parser = Config::parse_duration, group = "rule")]
    max_age: Option<Duration>,
}

impl Trim {
    pub fn run(self) -> Result<()> {
        let log = self.target.open(existing())?;
        if let Some(before) = self.before {
            log.trim_before(before)?;
        }
        if let Some(age) = self.max_age {
            say(format!("dropping segments older than {}", Config::describe_duration(age)));
        }
        // What expires while the trim runs was not asked for.
        let age = self.max_age.map(|age| age.as_millis().try_into().unwrap_or(i64::MAX));
        let expired_by = age.map(|age| moment::now().saturating_sub(age));
        let mut rule = Retention::new();
        (rule.max_bytes, rule.max_age) = (self.max_bytes, self.max_age);
        if rule.is_set() {
            log.retain(&rule)?;
        }
        let stats = log.stats()?;
        if let Some(Err(error)) =
            log.local().filter(|_| stats.bucket.is_some()).map(|it| it.publish())
        {
            say(format!("the bucket keeps what was trimmed until the log's next upload: {error}"));
        }
        say(format!(
            "the log starts at {} and takes {}",
            stats.first_offset,
            ByteSize(stats.bytes)
        ));

        let before = self.before.map(Offset);
        if let Some(hold) = Hold::least(&stats, &[]).filter(|hold| Some(hold.offset) < before) {
            say(format!("held back by {hold}: {}", hold.way_out()));
        }
        if rule.is_set() {
            self.explain_retention(&log, &stats, expired_by)?;
        }
        log.close()
    }

    /// The offset that the log would start at if nothing held retention back.
    fn wanted_start(&self, stats: &Stats, expired_by: Option<i64>) -> Offset {
        let (mut start, mut bytes) = (stats.first_offset, stats.bytes);
        for (index, SegmentStats { next_offset, bytes: size, last_append, .. }) in
            stats.segments.iter().enumerate()
        {
            let is_sealed = index + 1 < stats.segments.len();
            let is_too_much = is_sealed && self.max_bytes.is_some_and(|limit| bytes > limit);
            if !is_too_much && last_append.is_none_or(|time| Some(time) > expired_by) {
                break;
            }
            (start, bytes) = (*next_offset, bytes.saturating_sub(*size));
        }
        start
    }

    fn explain_retention(&self, log: &Log, stats: &Stats, expired_by: Option<i64>) -> Result<()> {
        let wanted = self.wanted_start(stats, expired_by);
        if wanted > stats.first_offset {
            let cursors = log.cursors()?;
            let mut holds = Hold::all(stats, &cursors);
            holds.retain(|hold| hold.offset < wanted);
            for hold in holds.iter().take(NAMED_HOLDS) {
                say(format!("held back by {hold}: {}", hold.way_out()));
            }
            match holds.len() {
                0 => say(format!(
                    "the segments below {wanted} stay for now: their entries are not all \
                     committed, or the node's state machine has no checkpoint yet"
                )),
                1..=NAMED_HOLDS => {}
                all => say(format!("and by {} more: see `tidelog cursor list`", all - NAMED_HOLDS)),
            }
            return Ok(());
        }
        let is_too_large = self.max_bytes.is_some_and(|limit| stats.bytes > limit);
        // The trim is done, and a first entry that cannot be read does not undo it.
        let first = || log.read(..).ok()?.next()?.ok();
        let is_too_old = |limit| first().is_some_and(|entry| entry.append_time() < limit);
        if stats.first_offset < stats.high_watermark
            && (is_too_large || expired_by.is_some_and(is_too_old))
        {
            say("held back by whole segments: the oldest one left is still being written or has \
                 newer entries too; --before N cuts inside a segment");
        }
        Ok(())
    }
}
