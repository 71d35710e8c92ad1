//! `tidelog stat`.

use std::fmt::Write;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use serde_json::{Value, json};
use tidelog::cluster::Config;
use tidelog::local::{BucketStats, SegmentStats};
use tidelog::{Compression, Offset, Result, Stats};

use crate::hold::Hold;
use crate::moment;
use crate::target::Target;
use crate::terminal::print;

const SECONDS_A_DAY: f64 = 86_400.0;
/// Appends that were all made within fewer seconds are a burst, and say nothing of the days ahead.
const FORECAST_NEEDS_SECONDS: f64 = 3600.0;
/// Of a longer table, only this many rows from each end are shown.
const ROWS_AT_EACH_END: usize = 20;

#[derive(Debug, Args)]
pub struct Stat {
    #[command(flatten)]
    target: Target,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

struct Report {
    stats: Stats,
    cursors: Vec<(String, Offset)>,
    /// A cluster's, which include the members whose settings hold retention back.
    warnings: Vec<String>,
    /// In Unix milliseconds.
    now: i64,
}

impl Stat {
    pub fn run(self) -> Result<()> {
        let log = self.target.open_to_read()?;
        let (stats, cursors) = (log.stats()?, log.cursors()?);
        let status = log.cluster().map(|cluster| cluster.status()).transpose()?;
        let warnings = status.map_or_else(Vec::new, |status| status.warnings);
        let report = Report { stats, cursors, warnings, now: moment::now() };
        if self.json {
            print(report.json())
        } else {
            print(report.text().unwrap_or_default().trim_end())
        }
    }
}

impl Report {
    /// A node of the first release does not say.
    fn uncompressed_bytes(&self) -> u64 {
        Some(self.stats.uncompressed_bytes).filter(|&bytes| bytes > 0).unwrap_or(self.stats.bytes)
    }

    fn bytes_a_day(&self) -> f64 {
        self.stats.bytes_per_second * SECONDS_A_DAY
    }

    /// The time from the first to the last of the appends that the write rate is an average of.
    fn seconds_of_appends(&self) -> Option<f64> {
        let age =
            |it: &SegmentStats| Some(self.now.saturating_sub(it.last_append?) as f64 / 1000.0);
        let segments = || self.stats.segments.iter();
        let recent = segments().filter(|it| age(it).is_some_and(|age| age <= SECONDS_A_DAY));
        // The rate is these segments' size, divided by the time since the first of their appends.
        let since_first =
            recent.map(|it| it.bytes as f64).sum::<f64>() / self.stats.bytes_per_second;
        Some(since_first - segments().rev().find_map(age)?).filter(|seconds| seconds.is_finite())
    }

    fn days_until_full(&self) -> Option<f64> {
        let is_steady = self.seconds_of_appends()? >= FORECAST_NEEDS_SECONDS;
        is_steady.then(|| self.stats.free_bytes as f64 / self.bytes_a_day())
    }

    fn json(&self) -> Value {
        let stats = &self.stats;
        let cursors = self.cursors.iter().map(|(name, offset)| (name.clone(), json!(offset)));
        json!({
            "first_offset": stats.first_offset,
            "high_watermark": stats.high_watermark,
            "next_offset": stats.next_offset,
            "bytes": stats.bytes,
            "uncompressed_bytes": self.uncompressed_bytes(),
            "compression": stats.compression,
            "segments": stats.segments,
            "checkpoint": stats.checkpoint,
            "cursors": cursors.collect::<Value>(),
            "retention_held_by": Hold::least(stats, &self.cursors).map(|hold| hold.json()),
            "warnings": self.warnings,
            "bytes_per_second": stats.bytes_per_second,
            "bytes_per_day": self.bytes_a_day(),
            "free_bytes": stats.free_bytes,
            "days_until_full": self.days_until_full(),
            "cleaning_error": stats.cleaning_error,
            "bucket": stats.bucket,
        })
    }

    fn text(&self) -> Result<String, std::fmt::Error> {
        let (stats, mut out) = (&self.stats, String::new());
        writeln!(out, "first offset     {}", stats.first_offset)?;
        writeln!(out, "high-water mark  {}", stats.high_watermark)?;
        writeln!(out, "next offset      {}", stats.next_offset)?;
        if let Some(bucket) = &stats.bucket {
            Self::bucket(&mut out, bucket, stats)?;
        }
        // Only a bucket has no segment.
        let has_disk = !stats.segments.is_empty();
        if has_disk {
            self.disk(&mut out)?;
        }
        self.holds(&mut out)?;
        if has_disk {
            self.table(&mut out)?;
        }
        Ok(out)
    }

    fn bucket(out: &mut String, bucket: &BucketStats, stats: &Stats) -> std::fmt::Result {
        let holds = match bucket.bytes.zip(bucket.published_offset) {
            Some((bytes, end)) => format!("has {}, up to offset {end}", ByteSize(bytes)),
            None => "has not answered".into(),
        };
        writeln!(out, "bucket           {} {holds}", bucket.url.escape_debug())?;
        if let Some(lag) = bucket.lag_bytes.filter(|lag| *lag > 0) {
            writeln!(out, "unpublished      {}", ByteSize(lag))?;
        }
        if !stats.segments.is_empty() {
            writeln!(out, "on the disk      from offset {}", bucket.local_offset)?;
        }
        Ok(())
    }

    fn disk(&self, out: &mut String) -> std::fmt::Result {
        let stats = &self.stats;
        writeln!(out, "size             {}", ByteSize(stats.bytes))?;
        if stats.compression != Compression::None || self.uncompressed_bytes() > stats.bytes {
            writeln!(out, "uncompressed     {}", ByteSize(self.uncompressed_bytes()))?;
            writeln!(out, "compression      {}", stats.compression)?;
        }
        let (rate, growth) =
            (ByteSize(stats.bytes_per_second as u64), ByteSize(self.bytes_a_day() as u64));
        let free = ByteSize(stats.free_bytes);
        if let Some(days) = self.days_until_full() {
            let left = Duration::try_from_secs_f64(days * SECONDS_A_DAY).unwrap_or(Duration::MAX);
            let left = Config::describe_duration(left);
            writeln!(out, "write rate       {rate} a second, so {growth} a day")?;
            writeln!(out, "disk             {free} free, full in {left} if nothing is trimmed")?;
        } else {
            writeln!(out, "write rate       {rate} a second; a forecast needs an hour of appends")?;
            writeln!(out, "disk             {free} free")?;
        }
        Ok(())
    }

    fn holds(&self, out: &mut String) -> std::fmt::Result {
        let stats = &self.stats;
        if let Some(offset) = stats.checkpoint {
            writeln!(out, "checkpoint       at {offset}")?;
        }
        for (name, offset) in &self.cursors {
            let behind = stats.high_watermark - *offset;
            writeln!(out, "cursor           {name:?} at {offset}, {behind} behind")?;
        }
        if let Some(hold) = Hold::least(stats, &self.cursors) {
            writeln!(out, "retention        held back by {hold}")?;
        }
        for warning in &self.warnings {
            writeln!(out, "warning          {warning}")?;
        }
        let problems =
            stats.damage.iter().map(ToString::to_string).chain(stats.cleaning_error.clone());
        for problem in problems {
            writeln!(out, "problem          {}", problem.replace(char::is_control, " "))?;
        }
        Ok(())
    }

    fn table(&self, out: &mut String) -> std::fmt::Result {
        let segments = &self.stats.segments;
        let width = segments.iter().map(|segment| segment.file.len()).max().unwrap_or(0);
        let digits = self.stats.next_offset.to_string().len().max(5);
        let row = |out: &mut String, [file, first, next, size, time]: [&str; 5]| {
            writeln!(out, "{file:width$}  {first:>digits$}  {next:>digits$}  {size:>10}  {time}")
        };
        writeln!(out)?;
        row(out, ["SEGMENT", "FIRST", "NEXT", "SIZE", "LAST APPEND"])?;
        let left_out = ROWS_AT_EACH_END..segments.len().saturating_sub(ROWS_AT_EACH_END);
        for (index, SegmentStats { file, first_offset, next_offset, bytes, last_append, .. }) in
            segments.iter().enumerate()
        {
            if !left_out.contains(&index) {
                let (first, next) = (first_offset.to_string(), next_offset.to_string());
                let (size, time) =
                    (ByteSize(*bytes).to_string(), last_append.map_or("-".into(), moment::show));
                row(out, [&file.escape_debug().to_string(), &first, &next, &size, &time])?;
            } else if index == left_out.start {
                writeln!(out, "... and {} more; --json lists them all", left_out.len())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A log that took 1 GB between these two ages, in minutes, and has room for 24 GB more.
    fn report(first: i64, last: i64) -> Report {
        let (now, bytes) = (1_800_000_000_000, 1_000_000_000u64);
        let segment = json!({
            "file": "", "first_offset": 0, "next_offset": 9, "bytes": bytes,
            "last_append": now - last * 60_000,
        });
        let mut stats = Stats::default();
        stats.segments.push(serde_json::from_value(segment).unwrap());
        stats.bytes_per_second = bytes as f64 / (first * 60) as f64;
        stats.free_bytes = 24 * bytes;
        Report { stats, cursors: Vec::new(), warnings: Vec::new(), now }
    }

    #[test]
    fn hours_of_appends_give_a_forecast_and_an_old_burst_gives_none() {
        assert!(report(120, 1).text().unwrap().contains("full in 2 days"));
        assert_eq!(report(120, 119).days_until_full(), None);
    }
}
