//! `tidelog cursor`: lists, moves and deletes cursors, beside a running writer too.

use std::fmt::Write;

use clap::{ArgGroup, Subcommand};
use serde_json::{Value, json};
use tidelog::{Error, ErrorKind, Log, Offset, Result};

use crate::moment::Moment;
use crate::target::Target;
use crate::terminal::{invalid, print, say};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show each cursor's offset, and how far that is below the high-water mark
    List {
        #[command(flatten)]
        target: Target,
        /// Print one JSON list
        #[arg(long)]
        json: bool,
    },
    /// Move a cursor, or make it
    #[command(group = ArgGroup::new("place").required(true))]
    Set {
        #[command(flatten)]
        target: Target,
        /// The cursor's name
        name: String,
        /// The next offset to read, the first offset, or the high-water mark
        #[arg(long, value_name = "N|start|end", value_parser = place, group = "place")]
        to: Option<Place>,
        /// The first entry since: 7d (ago), 2026-01-31T08:00:00+05:00, Unix milliseconds, or @SECONDS
        #[arg(long, value_name = "TIME", group = "place")]
        since: Option<Moment>,
    },
    /// Remove a cursor, so that it no longer holds retention back
    Delete {
        #[command(flatten)]
        target: Target,
        /// The cursor's name
        name: String,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    At(Offset),
    Start,
    End,
    Since(Moment),
}

pub fn place(text: &str) -> Result<Place, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "start" => Ok(Place::Start),
        "end" => Ok(Place::End),
        _ => text.parse().map(|at| Place::At(Offset(at))).or(Err("write an offset, start or end")),
    }
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::List { target, json } => list(&open(&target)?, json),
            Self::Set { target, name, to, since } => {
                since.into_iter().for_each(Moment::warn_of_zone);
                let place = to.or(since.map(Place::Since));
                set(&open(&target)?, &name, place.ok_or_else(|| invalid("give --to or --since"))?)
            }
            Self::Delete { target, name } => delete(&open(&target)?, &name),
        }
    }
}

fn open(target: &Target) -> Result<Log> {
    let log = target.open_to_read()?;
    if log.local().is_some_and(|log| log.path().join("node").exists()) {
        say("tidelog: this is a node's directory, whose own cursors hold nothing back; for the \
             cluster's, give its tidelog:// URL");
    }
    Ok(log)
}

fn list(log: &Log, as_json: bool) -> Result<()> {
    let (cursors, stats) = (log.cursors()?, log.stats()?);
    let rows =
        cursors.into_iter().map(|(name, offset)| (name, offset, stats.high_watermark - offset));
    if as_json {
        let object = |(name, offset, lag)| json!({"name": name, "offset": offset, "lag": lag});
        return print(rows.map(object).collect::<Value>());
    }
    let rows: Vec<_> =
        rows.map(|(name, at, lag)| (name.escape_debug().to_string(), at, lag)).collect();
    let width = rows.iter().map(|(name, ..)| name.chars().count()).fold(4, usize::max);
    let digits = stats.high_watermark.to_string().len().max(6);
    let mut text = format!("{:width$}  {:>digits$}  {:>digits$}", "NAME", "OFFSET", "LAG");
    for (name, offset, lag) in rows {
        let note = if offset < stats.first_offset { "  below the start of the log" } else { "" };
        let _ = write!(text, "\n{name:width$}  {:>digits$}  {lag:>digits$}{note}", offset.0);
    }
    print(text)
}

fn set(log: &Log, name: &str, place: Place) -> Result<()> {
    let commit = |offset: Offset| match log.first_offset()? {
        first if offset < first => Err(Error::gone(offset, first)),
        _ => log.cursor(name)?.commit(offset),
    };
    let mut overtaken = None;
    loop {
        let offset = match place {
            Place::At(offset) => offset,
            Place::Start => log.first_offset()?,
            Place::End => log.high_watermark()?,
            Place::Since(time) => time.offset_in(log)?,
        };
        match commit(offset) {
            // Retention moved the start meanwhile, so the place may stand for a later offset now.
            Err(error) if error.kind() == ErrorKind::Gone && overtaken < Some(offset) => {
                overtaken = Some(offset);
            }
            outcome => return outcome.map(|()| say(format!("the cursor {name:?} is at {offset}"))),
        }
    }
}

fn delete(log: &Log, name: &str) -> Result<()> {
    match log.cursor(name)?.offset() {
        Ok(None) => {
            return Err(invalid(format!("there is no cursor {name:?}: see `tidelog cursor list`")));
        }
        // Deleting is the way to be rid of a damaged one.
        Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
        _ => log.cursor(name)?.delete()?,
    }
    say(format!("deleted the cursor {name:?}"));
    Ok(())
}
