//! `tidelog cat` on a whole topic. Each partition's entries come in order, and `--since` and
//! `--until` cut each partition as they do a log.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::Write;
use std::time::Duration;

use tidelog::{Log, Offset, Result, Topic, TopicStart};

use super::Cat;
use super::selection::Verdict;
use crate::terminal::output_error;

/// What to read of one partition.
struct Span {
    start: Offset,
    /// Where `--until` or else the high-water mark was when the command began.
    end: Offset,
    /// Whether `end` is where `--until` is reached, so that following adds nothing.
    is_final: bool,
}

impl Cat {
    pub(super) fn print_topic(&self, topic: &Topic, out: &mut impl Write) -> Result<()> {
        if let Some(start) = self.selection.topic_start() {
            return self.print_together(topic, start, Vec::new(), out);
        }
        let spans = self.spans(topic)?;
        if self.follow {
            let start = TopicStart::Offsets(spans.iter().map(|span| span.start).collect());
            let is_done = spans.iter().map(|span| span.is_final && span.start >= span.end);
            return self.print_together(topic, start, is_done.collect(), out);
        }
        // One by one, since a topic's reader cannot leave out the rest of a partition.
        for (index, span) in (0..).zip(spans).filter(|(_, span)| span.start < span.end) {
            let bounds = (Some(span.start), Some(span.end));
            self.print_log(&topic.partition(index)?.into(), Some(index), bounds, out)?;
        }
        Ok(())
    }

    /// Reads all partitions at once. `is_done` marks those that have reached `--until`.
    fn print_together(
        &self,
        topic: &Topic,
        start: TopicStart,
        mut is_done: Vec<bool>,
        out: &mut impl Write,
    ) -> Result<()> {
        let mut reader = topic.read(start)?;
        loop {
            let printed = reader.by_ref().try_for_each(|entry| {
                let entry = entry?;
                let index = entry.partition as usize;
                is_done.resize(is_done.len().max(index + 1), false);
                match self.selection.judge(&entry) {
                    Verdict::Print if !is_done[index] => {
                        self.print(&entry, Some(entry.partition), out).map_err(output_error)?;
                    }
                    Verdict::Stop => is_done[index] = true,
                    _ => {}
                }
                Ok(())
            });
            out.flush().map_err(output_error).and(printed)?;
            let done = is_done.iter().filter(|is_done| **is_done).count();
            if !self.follow || done >= topic.partitions() as usize {
                return Ok(());
            }
            reader.wait(Duration::from_secs(60))?;
        }
    }

    fn spans(&self, topic: &Topic) -> Result<Vec<Span>> {
        let mut spans = Vec::new();
        for status in topic.describe()?.partitions {
            let (first, mark) = (status.first_offset, status.high_watermark);
            // An empty partition is left asleep.
            if status.leader.is_some() && first == mark {
                spans.push(Span { start: mark, end: mark, is_final: false });
                continue;
            }
            let log = Log::from(topic.partition(status.partition)?);
            let (start, stop) = self.selection.bounds(&log, None, true)?;
            let start = start.map_or_else(|| log.first_offset(), Ok)?;
            let end = stop.map_or_else(|| log.high_watermark(), Ok)?;
            spans.push(Span { start, end, is_final: stop.is_some() });
        }
        if let Some(count) = self.selection.last() {
            self.keep_newest(topic, count, &mut spans)?;
        }
        Ok(spans)
    }

    /// Narrows the last `count` entries of each partition to the `count` that were appended last.
    fn keep_newest(&self, topic: &Topic, count: u64, spans: &mut [Span]) -> Result<()> {
        let mut newest = BinaryHeap::new();
        for (index, span) in (0..).zip(&mut *spans).filter(|(_, span)| span.start < span.end) {
            // It never goes back, even if a clock did, so what is kept of a partition is its end.
            let mut time = i64::MIN;
            for entry in topic.partition(index)?.read(span.start..span.end)? {
                let entry = entry?;
                time = time.max(entry.append_time());
                if self.selection.judge(&entry) == Verdict::Print {
                    newest.push(Reverse((time, entry.offset(), index)));
                }
                if newest.len() as u64 > count {
                    newest.pop();
                }
            }
            span.start = span.end;
        }
        for Reverse((_, offset, index)) in newest {
            let span = &mut spans[index as usize];
            span.start = span.start.min(offset);
        }
        Ok(())
    }
}
