//! `tidelog cat`. A cursor moves only past entries that have reached the output, or that `--key`
//! leaves out.

mod group;
mod selection;
mod topic;

use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use clap::Args;
use tidelog::cluster::Config;
use tidelog::{Entry, Log, Offset, Reader, Result};

use self::selection::{Bounds, Selection, Verdict};
use crate::append::Format;
use crate::target::Target;
use crate::terminal::output_error;

/// While entries keep coming, the cursor is committed this often.
const COMMIT_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Args)]
pub struct Cat {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    selection: Selection,
    /// Wait for new entries at the end
    #[arg(long, short)]
    follow: bool,
    /// Go on where this cursor stands, and move it past what is printed
    #[arg(long, value_name = "NAME", conflicts_with = "last")]
    cursor: Option<String>,
    /// Join this consumer group of a topic, print its share, and commit what is printed
    #[arg(long, value_name = "NAME", conflicts_with_all = ["cursor", "from", "to", "since", "until", "last"])]
    group: Option<String>,
    /// Go on at a partition's first entry if retention has passed the group's offset
    #[arg(long, requires = "group")]
    skip_gone: bool,
    /// How long this member may be frozen or cut off before it loses its partitions [default: 8s]
    #[arg(long, value_name = "TIME", requires = "group", value_parser = Config::parse_duration)]
    session_timeout: Option<Duration>,
    /// How to print entries
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
}

/// Why a round of printing ended.
enum Pause {
    CommitDue,
    /// There is nothing more to read for now.
    CaughtUp,
    /// The selection takes no later entry.
    Done,
}

impl Cat {
    pub fn run(self) -> Result<()> {
        self.selection.check()?;
        if let Some(flag) =
            self.selection.offset_flag().or(self.cursor.as_ref().map(|_| "--cursor"))
        {
            self.target.require_one_log(flag)?;
        }
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        if let Some(group) = &self.group {
            return self.print_group(group, &mut out);
        }
        if let Some(topic) = self.target.open_topic()? {
            return self.print_topic(&topic, &mut out);
        }
        let log = self.target.open_to_read()?;
        let bounds = self.selection.bounds(&log, self.cursor.as_deref(), self.follow)?;
        self.print_log(&log, self.target.partition()?, bounds, &mut out)
    }

    fn print_log(
        &self,
        log: &Log,
        partition: Option<u32>,
        (start, stop): Bounds,
        out: &mut impl Write,
    ) -> Result<()> {
        let mut reader = log.read((start, stop))?;
        let mut committed = reader.next_offset();
        loop {
            let printed = self.print_some(&mut reader, partition, out);
            out.flush().map_err(output_error)?;
            let (next, outcome) = printed?;
            if let Some(name) = self.cursor.as_ref().filter(|_| next != committed) {
                log.cursor(name)?.commit(next)?;
                committed = next;
            }
            match outcome? {
                Pause::CommitDue => {}
                Pause::CaughtUp if self.follow && stop.is_none_or(|stop| next < stop) => {
                    reader.wait(Duration::from_secs(60))?;
                }
                Pause::CaughtUp | Pause::Done => return Ok(()),
            }
        }
    }

    /// Prints until the end of the log, an error, or the time to commit. Gives how far it got, and
    /// why it paused. The outer error is the output's, after which nothing counts as read.
    fn print_some(
        &self,
        reader: &mut Reader,
        partition: Option<u32>,
        out: &mut impl Write,
    ) -> Result<(Offset, Result<Pause>)> {
        let start = Instant::now();
        let mut count = 0u32;
        let outcome = loop {
            let entry = match reader.next_ref() {
                None => break Ok(Pause::CaughtUp),
                Some(Err(error)) => break Err(error),
                Some(Ok(entry)) => entry,
            };
            match self.selection.judge(entry) {
                Verdict::Print => self.print(entry, partition, out).map_err(output_error)?,
                Verdict::Skip => {}
                Verdict::Stop => return Ok((entry.offset(), Ok(Pause::Done))),
            }
            count = count.wrapping_add(1);
            if count.is_multiple_of(256) && start.elapsed() > COMMIT_EVERY {
                break Ok(Pause::CommitDue);
            }
        };
        Ok((reader.next_offset(), outcome))
    }

    fn print(&self, entry: &Entry, partition: Option<u32>, out: &mut impl Write) -> io::Result<()> {
        match self.format {
            Format::Lines => out.write_all(entry.value().unwrap_or_default())?,
            Format::Json => {
                serde_json::to_writer(&mut *out, &crate::json::of_entry(entry, partition))?
            }
        }
        out.write_all(b"\n")
    }
}
