//! Where `append` puts its entries: one log, in batches, or a topic, which batches by itself.

use std::io::{self, Write};
use std::mem::take;

use tidelog::{Batch, Limits, Log, Record, Result, Ticket, Topic, TopicTicket};

use crate::terminal::output_error;

/// So many lines of offsets fit in a page. A write that ends with a newline and fits in a page
/// leaves no half number behind a kill.
const LINES_A_WRITE: usize = 128;

pub enum Sink {
    Log(Log, Batch),
    Topic(Topic, Vec<TopicTicket>),
}

/// What has been submitted since the last receipt.
pub enum Receipt {
    Log(Ticket),
    Topic(Vec<TopicTicket>),
}

impl Sink {
    pub fn limits(&self) -> Result<Limits> {
        match self {
            Self::Log(log, _) => Ok(log.limits()),
            Self::Topic(topic, _) => Ok(topic.partition(0)?.limits()),
        }
    }

    /// The size of the batch that is being filled. A topic has none.
    pub fn batch_bytes(&self) -> Option<usize> {
        match self {
            Self::Log(_, batch) => Some(batch.bytes()),
            Self::Topic(..) => None,
        }
    }

    pub fn push(&mut self, record: Record<'_>) -> Result<()> {
        match self {
            Self::Log(_, batch) => batch.push(record),
            Self::Topic(topic, tickets) => tickets.push(topic.submit(record)?),
        }
        Ok(())
    }

    /// Sends off what has been pushed, if there is any.
    pub fn submit(&mut self) -> Result<Option<Receipt>> {
        match self {
            Self::Log(log, batch) if !batch.is_empty() => {
                let ticket = log.submit_batch(batch)?;
                batch.clear();
                Ok(Some(Receipt::Log(ticket)))
            }
            Self::Topic(_, tickets) if !tickets.is_empty() => {
                Ok(Some(Receipt::Topic(take(tickets))))
            }
            _ => Ok(None),
        }
    }
}

impl Receipt {
    /// Waits until the entries are acknowledged, and prints where each one is to `out`.
    pub fn wait(self, out: Option<&mut impl Write>) -> Result<()> {
        match self {
            Self::Log(ticket) => {
                let offsets = ticket.wait()?;
                out.map_or(Ok(()), |out| print(out, offsets.start.0..offsets.end.0))
                    .map_err(output_error)
            }
            Self::Topic(tickets) => {
                let mut placed = Vec::with_capacity(tickets.len());
                let outcome =
                    tickets.into_iter().try_for_each(|it| it.wait().map(|at| placed.push(at)));
                let lines = placed.iter().map(|at| format!("{} {}", at.partition, at.offset));
                outcome.and(out.map_or(Ok(()), |out| print(out, lines)).map_err(output_error))
            }
        }
    }
}

fn print(out: &mut impl Write, lines: impl Iterator<Item: std::fmt::Display>) -> io::Result<()> {
    for (count, line) in (1usize..).zip(lines) {
        writeln!(out, "{line}")?;
        if count.is_multiple_of(LINES_A_WRITE) {
            out.flush()?;
        }
    }
    out.flush()
}
