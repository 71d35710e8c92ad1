//! `tidelog cat`. A cursor moves only past entries that have reached the output.

use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use clap::Args;
use tidelog::{Entry, Log, Offset, Reader, Result};

use crate::append::Format;
use crate::moment::Moment;
use crate::target::Target;
use crate::terminal::{self, output_error};

/// While entries keep coming, the cursor is committed this often.
const COMMIT_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Args)]
pub struct Cat {
    #[command(flatten)]
    target: Target,
    /// The first offset [default: the cursor's, or the start of the log]
    #[arg(long, value_name = "N", conflicts_with = "since")]
    from: Option<u64>,
    /// The offset to stop before
    #[arg(long, value_name = "N")]
    to: Option<u64>,
    /// Start at this time: 7d (ago), 2026-01-31T08:00:00+05:00, Unix milliseconds, or @SECONDS
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// Wait for new entries at the end
    #[arg(long, short)]
    follow: bool,
    /// Go on where this cursor stands, and move it past what is printed
    #[arg(long, value_name = "NAME")]
    cursor: Option<String>,
    /// How to print entries
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
}

impl Cat {
    pub fn run(self) -> Result<()> {
        if let Some((from, to)) = self.from.zip(self.to).filter(|(from, to)| from > to) {
            return Err(terminal::invalid(format!("--from {from} is after --to {to}")));
        }
        let log = self.target.open_to_read()?;
        let mut reader = self.reader(&log)?;
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        let mut committed = reader.next_offset();
        loop {
            let printed = self.print_some(&mut reader, &mut out);
            out.flush().map_err(output_error)?;
            let (next, outcome) = printed?;
            if let Some(name) = self.cursor.as_ref().filter(|_| next != committed) {
                log.cursor(name)?.commit(next)?;
                committed = next;
            }
            if !outcome? {
                if !self.follow || self.to.is_some_and(|to| next.0 >= to) {
                    return Ok(());
                }
                reader.wait(Duration::from_secs(60))?;
            }
        }
    }

    fn reader(&self, log: &Log) -> Result<Reader> {
        let start = match (self.from, self.since, &self.cursor) {
            (Some(from), ..) => Some(Offset(from)),
            (_, Some(time), _) => Some(time.offset_in(log)?),
            (.., Some(name)) => log.cursor(name)?.offset()?,
            _ => None,
        };
        // Without an end, a local writer that is faster than the output would keep it going.
        let end = log.local().filter(|_| !self.follow).map(|log| log.high_watermark());
        log.read((start, self.to.map(Offset).into_iter().chain(end).min()))
    }

    /// Prints until the end of the log, an error, or the time to commit. Gives how far it got, and
    /// whether there is more. The outer error is the output's, after which nothing counts as read.
    fn print_some(
        &self,
        reader: &mut Reader,
        out: &mut impl Write,
    ) -> Result<(Offset, Result<bool>)> {
        let start = Instant::now();
        let mut count = 0u32;
        let outcome = loop {
            match reader.next_ref() {
                None => break Ok(false),
                Some(Err(error)) => break Err(error),
                Some(Ok(entry)) => self.print(entry, out).map_err(output_error)?,
            }
            count = count.wrapping_add(1);
            if count.is_multiple_of(256) && start.elapsed() > COMMIT_EVERY {
                break Ok(true);
            }
        };
        Ok((reader.next_offset(), outcome))
    }

    fn print(&self, entry: &Entry, out: &mut impl Write) -> io::Result<()> {
        match self.format {
            Format::Lines => out.write_all(entry.value().unwrap_or_default())?,
            Format::Json => serde_json::to_writer(&mut *out, &crate::json::of_entry(entry))?,
        }
        out.write_all(b"\n")
    }
}
