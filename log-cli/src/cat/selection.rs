//! Which entries `cat` prints. It finds the range to read in one log, and judges single entries
//! wherever they come from.

use std::ffi::OsString;
use std::ops::Range;

use clap::Args;
use tidelog::{Entry, ErrorKind, Log, Offset, Result, TopicStart};

use crate::moment::Moment;
use crate::terminal::invalid;

#[derive(Debug, Args)]
pub struct Selection {
    /// The first offset [default: the cursor's, or the start of the log]
    #[arg(long, value_name = "N", conflicts_with = "since")]
    from: Option<u64>,
    /// The offset to stop before
    #[arg(long, value_name = "N")]
    to: Option<u64>,
    /// Start at this time: 7d (ago), 2026-01-31T08:00:00+05:00, Unix milliseconds, or @SECONDS
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// Stop before the first entry of this time or later
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
    /// Print only the entries that have exactly this key
    #[arg(long, allow_negative_numbers = true)]
    key: Option<OsString>,
    /// Print only the last N of the entries that the other flags select
    #[arg(long, value_name = "N")]
    last: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Print,
    Skip,
    /// Neither this entry nor any later one of its log is printed.
    Stop,
}

/// The offsets to read. Without a start they begin where the log does.
pub type Bounds = (Option<Offset>, Option<Offset>);

impl Selection {
    /// Refuses a range that ends before it starts.
    pub fn check(&self) -> Result<()> {
        self.since.into_iter().chain(self.until).for_each(Moment::warn_of_zone);
        if let Some((from, to)) = self.from.zip(self.to).filter(|(from, to)| from > to) {
            return Err(invalid(format!("--from {from} is after --to {to}")));
        }
        match self.since.zip(self.until).filter(|(since, until)| since.millis() > until.millis()) {
            Some((since, until)) => {
                Err(invalid(format!("--since {since} is after --until {until}")))
            }
            None => Ok(()),
        }
    }

    /// A flag that was given and takes an offset, which means nothing across partitions.
    pub fn offset_flag(&self) -> Option<&'static str> {
        self.from.map(|_| "--from").or(self.to.map(|_| "--to"))
    }

    pub fn last(&self) -> Option<u64> {
        self.last
    }

    /// Where to read a topic from, unless that takes the [bounds](Self::bounds) of each partition.
    pub fn topic_start(&self) -> Option<TopicStart> {
        let start = || self.since.map_or(TopicStart::First, |time| TopicStart::Time(time.millis()));
        (self.until.is_none() && self.last.is_none()).then(start)
    }

    /// What to read of `log`. `cursor` gives the start if no flag does.
    pub fn bounds(&self, log: &Log, cursor: Option<&str>, follow: bool) -> Result<Bounds> {
        let mut start = match (self.from, self.since, cursor) {
            (Some(from), ..) => Some(Offset(from)),
            (_, Some(time), _) => Some(time.offset_in(log)?),
            (.., Some(name)) => log.cursor(name)?.offset()?,
            _ => None,
        };
        let mut stop = self.to.map(Offset);
        // A cluster's mark takes a leader, which a plain read does not need.
        if log.local().is_none() && self.until.is_none() && self.last.is_none() {
            return Ok((start, stop));
        }
        let mark = log.high_watermark()?;
        if let Some(time) = self.until {
            // If no entry is that late yet, `judge` stops at the first that is.
            let found = Some(time.offset_in(log)?).filter(|&offset| offset < mark);
            stop = stop.into_iter().chain(found).min();
        }
        let end = stop.map_or(mark, |stop| stop.min(mark));
        if let Some(count) = self.last {
            start = self.start_of_last(log, count, start, end)?;
        }
        // Without an end, a writer that is faster than the output would keep the command going.
        Ok((start, if follow { stop } else { Some(end) }))
    }

    #[inline]
    pub fn judge(&self, entry: &Entry) -> Verdict {
        if self.until.is_some_and(|until| entry.timestamp() >= until.millis()) {
            return Verdict::Stop;
        }
        match &self.key {
            Some(key) if entry.key() != Some(key.as_encoded_bytes()) => Verdict::Skip,
            _ => Verdict::Print,
        }
    }

    /// Where the last `count` selected entries before `end` begin, or `start` if there are fewer.
    ///
    /// Compaction leaves gaps and a key may be rare, so offsets alone do not tell. It counts
    /// backwards in windows that double, which takes no memory and reads little of a long log.
    fn start_of_last(
        &self,
        log: &Log,
        count: u64,
        start: Option<Offset>,
        mut end: Offset,
    ) -> Result<Option<Offset>> {
        let mut floor = log.first_offset()?.max(start.unwrap_or_default());
        let (mut missing, mut width) = (count, count);
        while missing > 0 && end > floor {
            let window = Offset(end.0.saturating_sub(width)).max(floor)..end;
            let found = match self.skip(log, window.clone(), u64::MAX) {
                Ok((found, _)) => found,
                // Retention has moved the start of the log meanwhile.
                Err(error) if error.kind() == ErrorKind::Gone => {
                    floor = error.first_offset().filter(|&first| first > floor).ok_or(error)?;
                    continue;
                }
                Err(error) => return Err(error),
            };
            if found >= missing {
                return Ok(Some(self.skip(log, window, found - missing)?.1));
            }
            (missing, end, width) = (missing - found, window.start, width.saturating_mul(2));
        }
        Ok(if missing == 0 { start.max(Some(end)) } else { start })
    }

    /// Reads past `limit` selected entries at most. Gives how many, and the offset that follows.
    fn skip(&self, log: &Log, window: Range<Offset>, limit: u64) -> Result<(u64, Offset)> {
        let (mut reader, mut count) = (log.read(window)?, 0);
        while count < limit
            && let Some(entry) = reader.next_ref()
        {
            count += u64::from(self.judge(entry?) == Verdict::Print);
        }
        Ok((count, reader.next_offset()))
    }
}
