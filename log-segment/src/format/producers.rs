//! The offsets of each producer's latest batches, by which a retry is stored once.
//!
//! The table follows from the batch headers alone, so every copy of a log has the same. It is
//! bounded, and when it cannot tell whether a batch is new it refuses rather than guess.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use log_core::{BatchHeader, KafkaProducer, Offset, Producer, Take};

use super::{Put, take_list};
use crate::{Error, ErrorKind, Result};

/// How many of each producer's latest batches a log remembers, and so how many a producer may have
/// in flight.
pub const PRODUCER_WINDOW: usize = 16;

const NONE: u64 = u64::MAX;

/// Never empty. The batches have consecutive sequence numbers up to `last_sequence`. Those of a
/// Kafka producer are in one epoch, and each starts at the number after the last one's last record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Window {
    last_sequence: u64,
    batches: VecDeque<Range<Offset>>,
}

impl Window {
    fn end(&self) -> Offset {
        self.batches.back().map_or(Offset(0), |offsets| offsets.end)
    }

    fn find(&self, sequence: u64) -> Option<&Range<Offset>> {
        let back = self.last_sequence.checked_sub(sequence)?;
        self.batches.iter().nth_back(back.try_into().ok()?)
    }

    fn last_of_kafka(&self, id: u64) -> KafkaProducer {
        Producer { id, sequence: self.last_sequence }.into()
    }

    /// What a Kafka producer's next batch is numbered.
    fn next_of_kafka(&self, id: u64) -> KafkaProducer {
        self.last_of_kafka(id).advanced_by(self.batches.back().map_or(0, records_in))
    }

    fn find_of_kafka(&self, producer: KafkaProducer) -> Option<&Range<Offset>> {
        let mut number = self.next_of_kafka(producer.id);
        self.batches.iter().rev().find(|offsets| {
            number = number.advanced_by(-records_in(offsets));
            number == producer
        })
    }
}

fn records_in(offsets: &Range<Offset>) -> i64 {
    ((offsets.end - offsets.start) as u32).into()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Producers {
    windows: BTreeMap<u64, Window>,
    limit: usize,
    /// Batches that ended at or below this may have been forgotten.
    horizon: Offset,
    /// Headers from here on were unreadable, so the table lacks something until they are repaired.
    pub unknown_from: Option<Offset>,
}

impl Producers {
    /// The table of a log whose batches below `horizon` are unknown.
    pub fn new(limit: usize, horizon: Offset) -> Self {
        Self { windows: BTreeMap::new(), limit, horizon, unknown_from: None }
    }

    /// The same table on a copy that starts at `first_offset`, and can repair nothing before it.
    pub fn for_copy(mut self, limit: usize, first_offset: Offset) -> Self {
        if self.unknown_from.take().is_some() {
            self.forget_below(first_offset);
        }
        Self { limit, ..self }
    }

    /// The most that these producers can take in a header, however much they go on to append.
    pub fn room(&self) -> u64 {
        Self::max_bytes(self.windows.len())
    }

    pub fn last_sequence(&self, id: u64) -> Option<u64> {
        self.windows.get(&id).map(|window| window.last_sequence)
    }

    /// The first offsets of the batch, if it is on record.
    pub fn find(&self, producer: Producer, is_kafka: bool) -> Option<Range<Offset>> {
        let window = self.windows.get(&producer.id)?;
        let found = if is_kafka {
            window.find_of_kafka(producer.into())
        } else {
            window.find(producer.sequence)
        };
        found.cloned()
    }

    /// Where each batch on record starts, in no order.
    pub fn first_offsets(&self) -> Vec<Offset> {
        self.windows.values().flat_map(|window| &window.batches).map(|at| at.start).collect()
    }

    /// Whether a batch that is not on record is certainly new, and next in its producer's order.
    pub fn admit(&self, Producer { id, sequence }: Producer, seen: Option<Offset>) -> Result<()> {
        let expired = || {
            let message = format!(
                "the log no longer knows whether it stored batch {sequence} of producer {id}: \
                 read the log to find out, and go on under a new producer id"
            );
            Err(Error::new(ErrorKind::ProducerExpired, message))
        };
        if let Some(window) = self.windows.get(&id) {
            let last = window.last_sequence;
            if sequence <= last {
                return expired();
            }
            let is_current = window.end() >= self.horizon;
            if sequence - 1 == last && (is_current || seen.is_none()) {
                return Ok(());
            }
            if is_current {
                return Err(Error::conflict(format!(
                    "producer {id} sent batch {sequence} after batch {last}: send them in order"
                )));
            }
        }
        // Without a mark, only a number that looks like a first one can be taken for new.
        let is_new = seen.map_or(sequence <= 1 || self.horizon.0 == 0, |seen| seen >= self.horizon);
        if is_new { Ok(()) } else { expired() }
    }

    /// As [`Self::admit`], by Kafka's rules. A producer that the log may have forgotten goes on at
    /// any sequence, and a later epoch starts at 0.
    pub fn admit_of_kafka(&self, producer: KafkaProducer) -> Result<()> {
        let KafkaProducer { id, epoch, base_sequence, .. } = producer;
        let Some(window) = self.windows.get(&id) else { return Ok(()) };
        let next = window.next_of_kafka(id);
        if epoch < next.epoch {
            let message = format!(
                "producer {id} has gone on in epoch {}, so epoch {epoch} may append no more",
                next.epoch
            );
            return Err(Error::new(ErrorKind::ProducerExpired, message));
        }
        let expected = if epoch == next.epoch { next.base_sequence } else { 0 };
        if base_sequence == expected || window.end() < self.horizon {
            return Ok(());
        }
        Err(Error::conflict(format!(
            "producer {id} sent sequence {base_sequence} where {expected} is next: send them in order"
        )))
    }

    #[inline]
    pub fn add(&mut self, batch: &BatchHeader) {
        // The rest of a batch that a trim has split is on record already, from the log's start.
        let end = batch.next_offset();
        let is_on_record = || self.windows.values().any(|window| window.end() == end);
        if batch.forgets_producers && !is_on_record() {
            self.forget_below(batch.next_offset());
        }
        if let Some(producer) = batch.producer {
            self.record(producer, batch.kafka_producer(), batch.first_offset..batch.next_offset());
        }
    }

    pub fn forget_below(&mut self, offset: Offset) {
        self.horizon = self.horizon.max(offset);
    }

    fn record(&mut self, producer: Producer, kafka: Option<KafkaProducer>, offsets: Range<Offset>) {
        let window = self.windows.entry(producer.id).or_default();
        let follows = match kafka {
            Some(kafka) => window.next_of_kafka(kafka.id) == kafka,
            None => window.last_sequence.checked_add(1) == Some(producer.sequence),
        };
        if !follows {
            window.batches.clear();
        } else if window.batches.len() == PRODUCER_WINDOW {
            window.batches.pop_front();
        }
        window.last_sequence = producer.sequence;
        window.batches.push_back(offsets);
        while self.windows.len() > self.limit {
            let oldest = self.windows.iter().map(|(&id, window)| (window.end(), id)).min();
            let Some((end, id)) = oldest else { break };
            self.windows.remove(&id);
            self.forget_below(end);
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put(&[self.horizon.0, self.unknown_from.map_or(NONE, u64::from)]);
        out.put_list(self.windows.iter(), |out, (&id, window)| {
            out.put(&[id, window.last_sequence]);
            out.put_list(window.batches.iter(), |out, at| out.put(&[at.start.0, at.end.0]));
        });
    }

    pub fn decode(rest: &mut Take<'_>, limit: usize) -> Option<Self> {
        let horizon = Offset(rest.u64()?);
        let unknown_from = Some(rest.u64()?).filter(|&from| from != NONE).map(Offset);
        let windows = take_list(rest, |rest| {
            let (id, last_sequence) = (rest.u64()?, rest.u64()?);
            let batches = take_list(rest, |rest| Some(Offset(rest.u64()?)..Offset(rest.u64()?)))?;
            let fits = (1..=PRODUCER_WINDOW).contains(&batches.len());
            fits.then(|| (id, Window { last_sequence, batches: batches.into() }))
        })?;
        Some(Self { windows: windows.into_iter().collect(), limit, horizon, unknown_from })
    }

    /// The largest encoding of a table of `limit` producers.
    pub fn max_bytes(limit: usize) -> u64 {
        (limit as u64).saturating_mul(24 + 16 * PRODUCER_WINDOW as u64)
    }
}
