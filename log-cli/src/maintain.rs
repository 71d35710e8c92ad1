//! The commands that check, mend, clean and copy a log.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use clap::Subcommand;
use serde_json::json;
use tidelog::cluster::Config;
use tidelog::local::{self, Compaction, Damage, Options};
use tidelog::{Error, ErrorKind, Log, Result};

use crate::target::{Access, Target, directory};
use crate::terminal::{print, say, with_progress};
use crate::trim::Trim;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Read and check everything in a log, changing nothing
    Verify {
        /// The log's directory, or its URL in a bucket
        dir: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Mend damage from another copy of the log
    Repair {
        /// The log's directory
        dir: PathBuf,
        /// A backup, a replica's directory or a cluster; the log's own bucket is tried too
        #[arg(long, value_name = "TARGET")]
        from: Option<PathBuf>,
        /// Give up what no copy has, salvage the rest, and keep the damaged files aside
        #[arg(long)]
        accept_loss: bool,
        #[command(flatten)]
        access: Access,
    },
    /// Drop the oldest entries
    Trim(Trim),
    /// Remove the newest entries
    Truncate {
        /// The log's directory
        dir: PathBuf,
        /// The first offset to remove
        #[arg(long, value_name = "N")]
        from: u64,
        /// Also remove the checkpoints and cursors past it
        #[arg(long)]
        discard: bool,
    },
    /// Keep only the newest entry of each key
    Compact {
        /// The log's directory
        dir: PathBuf,
        /// Keep tombstones that are younger than this [default: 1d]
        #[arg(long, value_name = "TIME", value_parser = Config::parse_duration)]
        tombstone_grace: Option<Duration>,
        /// Merge small segments up to this size [default: 1GiB]
        #[arg(long, value_name = "SIZE", value_parser = Config::parse_size)]
        segment_bytes: Option<u64>,
    },
    /// Compress all that a log holds, whatever its setting; the first release then refuses it
    Pack {
        /// The log's directory
        dir: PathBuf,
    },
    /// Copy a running log into a directory; again, to copy only what is new
    Backup {
        #[command(flatten)]
        target: Target,
        /// Where the copy goes
        dir: PathBuf,
    },
}

/// For a writer that does one job on a log that exists.
pub fn existing() -> Options {
    tidelog::bucket::enable_local(Options::new()).create(false).background(false)
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Verify { dir, json } if dir.to_str().is_some_and(local::is_bucket_url) => {
                verify(&dir, json)
            }
            Self::Verify { dir, json } => verify(directory(&dir)?, json),
            Self::Repair { dir, from, accept_loss, access } => {
                repair(directory(&dir)?, from.as_deref(), accept_loss, &access)
            }
            Self::Trim(trim) => trim.run(),
            Self::Truncate { dir, from, discard } => {
                let log = existing().open(directory(&dir)?)?;
                let removed = log.next_offset() - from.into();
                if discard { log.truncate_discarding(from) } else { log.truncate_from(from) }?;
                log.close()?;
                say(format!("removed {removed} offsets: the next is {from}"));
                Ok(())
            }
            Self::Compact { dir, tombstone_grace, segment_bytes } => {
                let rule = tombstone_grace
                    .into_iter()
                    .fold(Compaction::new(), Compaction::tombstone_grace);
                let options = segment_bytes.into_iter().fold(existing(), Options::segment_bytes);
                shrink(directory(&dir)?, options.compaction(rule), "compacted", local::Log::compact)
            }
            Self::Pack { dir } => shrink(directory(&dir)?, existing(), "packed", local::Log::pack),
            Self::Backup { target, dir } => {
                let (log, dir) = (target.open_to_read()?, directory(&dir)?);
                let options = target.access.local(Options::new());
                let copied = with_progress(options, |it| local::backup(log.as_source(), dir, &it))?;
                say(format!(
                    "copied {} offsets: the backup ends at {}",
                    copied.end - copied.start,
                    copied.end
                ));
                Ok(())
            }
        }
    }
}

fn verify(dir: &Path, as_json: bool) -> Result<()> {
    let verified = with_progress(Options::new().read_only(true), |options| {
        let log = tidelog::Options::new().local(options).open(dir)?;
        log.local().expect("a cluster has been refused").verify()
    });
    let report = verified.or_else(|error| {
        let mut report = local::Verified::default();
        report.damage.push(error.damage().cloned().ok_or(error)?);
        Ok::<_, Error>(report)
    })?;
    let (entries, bytes, is_whole) = (report.entries, report.bytes, report.damage.is_empty());
    let printed = if as_json {
        let root = std::path::absolute(dir)?;
        let describe = |Damage { file, offsets, cause, .. }: &Damage| {
            let file = file.strip_prefix(&root).unwrap_or(file).to_string_lossy();
            json!({"file": file, "first_offset": offsets.start, "next_offset": offsets.end, "cause": cause})
        };
        let damage: Vec<_> = report.damage.iter().map(describe).collect();
        let torn_bytes = report.torn_bytes;
        print(
            json!({"ok": is_whole, "entries": entries, "bytes": bytes, "torn_bytes": torn_bytes, "damage": damage}),
        )
    } else {
        if report.torn_bytes > 0 {
            say(format!(
                "the next writer will cut off {} bytes of an unacknowledged write",
                report.torn_bytes
            ));
        }
        let verdict = if is_whole { "no damage" } else { "DAMAGED" };
        let summary = format!("{entries} good entries in {}: {verdict}", ByteSize(bytes));
        report.damage.iter().try_for_each(print).and_then(|()| print(summary))
    };
    report.damage.into_iter().next().map_or(printed, |damage| Err(Error::damaged(damage)))
}

fn repair(dir: &Path, from: Option<&Path>, accept_loss: bool, access: &Access) -> Result<()> {
    let copy = from.map(|from| access.open(from, Options::new().read_only(true))).transpose()?;
    let source = copy.as_ref().map(Log::as_source);
    let done = with_progress(access.local(existing()), |options| {
        local::repair(dir, source, accept_loss, &options)
    });
    let done = done.map_err(|error| match error.damage() {
        Some(damage) if !accept_loss => Error::new(
            ErrorKind::Damaged,
            format!(
                "{damage}; give --from a copy that has it, or --accept-loss to salvage the rest"
            ),
        ),
        _ => error,
    })?;
    say(done);
    Ok(())
}

fn shrink(
    dir: &Path,
    options: Options,
    done: &str,
    work: fn(&local::Log) -> Result<()>,
) -> Result<()> {
    let (before, after) = with_progress(options, |options| {
        let log = options.open(dir)?;
        let before = log.stats()?.bytes;
        work(&log)?;
        let after = log.stats()?.bytes;
        log.close().map(|()| (before, after))
    })?;
    say(format!("{done} {} to {}", ByteSize(before), ByteSize(after)));
    Ok(())
}
