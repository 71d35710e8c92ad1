//! `tidelog stat`.

use std::fmt::Write;

use bytesize::ByteSize;
use clap::Args;
use log_segment::{Offset, Result, SegmentStats, Stats};
use serde_json::{Value, json};

use crate::target::{Opened, Target, either};
use crate::terminal::{print, show_moment};

const SECONDS_A_DAY: f64 = 86_400.0;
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
}

impl Stat {
    pub fn run(self) -> Result<()> {
        let log = self.target.open_to_read()?;
        let (stats, cursors) = either!(&log, Opened, log => (log.stats()?, log.cursors()?));
        let report = Report { stats, cursors };
        if self.json {
            print(report.json())
        } else {
            print(report.text().unwrap_or_default().trim_end())
        }
    }
}

impl Report {
    fn bytes_a_day(&self) -> f64 {
        self.stats.bytes_per_second * SECONDS_A_DAY
    }

    fn days_until_full(&self) -> Option<f64> {
        (self.bytes_a_day() > 0.0).then(|| self.stats.free_bytes as f64 / self.bytes_a_day())
    }

    fn json(&self) -> Value {
        let stats = &self.stats;
        let cursors = self.cursors.iter().map(|(name, offset)| (name.clone(), json!(offset)));
        json!({
            "first_offset": stats.first_offset,
            "high_watermark": stats.high_watermark,
            "next_offset": stats.next_offset,
            "bytes": stats.bytes,
            "segments": stats.segments,
            "checkpoint": stats.checkpoint,
            "cursors": cursors.collect::<Value>(),
            "bytes_per_second": stats.bytes_per_second,
            "bytes_per_day": self.bytes_a_day(),
            "free_bytes": stats.free_bytes,
            "days_until_full": self.days_until_full(),
            "cleaning_error": stats.cleaning_error,
        })
    }

    fn text(&self) -> Result<String, std::fmt::Error> {
        let (stats, mut out) = (&self.stats, String::new());
        writeln!(out, "first offset     {}", stats.first_offset)?;
        writeln!(out, "high-water mark  {}", stats.high_watermark)?;
        writeln!(out, "next offset      {}", stats.next_offset)?;
        writeln!(out, "size             {}", ByteSize(stats.bytes))?;
        let (rate, growth) =
            (ByteSize(stats.bytes_per_second as u64), ByteSize(self.bytes_a_day() as u64));
        writeln!(out, "write rate       {rate} a second, so {growth} a day")?;
        write!(out, "disk             {} free", ByteSize(stats.free_bytes))?;
        match self.days_until_full() {
            Some(days) => writeln!(out, ", full in {days:.1} days if nothing is trimmed")?,
            None => writeln!(out)?,
        }
        if let Some(offset) = stats.checkpoint {
            writeln!(out, "checkpoint       at {offset}")?;
        }
        for (name, offset) in &self.cursors {
            let behind = stats.high_watermark - *offset;
            writeln!(out, "cursor           {name:?} at {offset}, {behind} behind")?;
        }
        let problems =
            stats.damage.iter().map(ToString::to_string).chain(stats.cleaning_error.clone());
        for problem in problems {
            writeln!(out, "problem          {}", problem.replace(char::is_control, " "))?;
        }
        self.table(&mut out)?;
        Ok(out)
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
                    (ByteSize(*bytes).to_string(), last_append.map_or("-".into(), show_moment));
                row(out, [&file.escape_debug().to_string(), &first, &next, &size, &time])?;
            } else if index == left_out.start {
                writeln!(out, "... and {} more; --json lists them all", left_out.len())?;
            }
        }
        Ok(())
    }
}
