//! The batches of a connection's producer that are not known to be stored.
//!
//! A log takes any sequence from a producer that it does not know. If it has refused the first
//! batch, because it had no leader yet say, it must not take the second in its place. And from a
//! producer that it knows, the second is then no gap, but only early. That matters: told of a gap,
//! librdkafka starts a new epoch in every partition, and sends under new numbers what may be stored.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, KafkaProducer};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::code::Code;

/// How long a refused batch is waited for, and for how many partitions at once.
const RETRY_PATIENCE: Duration = Duration::from_secs(60);
const MAX_PLACES: usize = 20_000;
/// For each partition. Kafka's clients have five on their way at most.
const MAX_BATCHES: usize = 8;

/// A topic and a partition.
type Place = (Arc<str>, i32);

/// Where a batch stands among those that its connection has sent and that are not stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    #[default]
    First,
    /// It is the first, and has come before.
    Repeated,
    /// The earlier ones have no answer yet, or one that tells the client to send them again.
    BehindDelayed,
    /// An earlier one was refused for what it holds. Some clients mend it, and others give it up.
    BehindRejected,
}

impl Standing {
    pub fn is_behind(self) -> bool {
        matches!(self, Self::BehindDelayed | Self::BehindRejected)
    }

    /// Whether the client may yet fill a gap before the batch, at a leader of this epoch.
    pub fn may_be_early(self, epoch: Epoch) -> bool {
        match self {
            // librdkafka can turn to a new leader with the batch after one that the last refused.
            Self::First => epoch > Epoch(1),
            Self::BehindDelayed => true,
            Self::Repeated | Self::BehindRejected => false,
        }
    }
}

struct Sent {
    producer: KafkaProducer,
    at: Instant,
    is_rejected: bool,
}

/// Each partition's batches are of one producer and epoch, and in the order of their numbers.
#[derive(Clone, Default)]
pub(crate) struct Unconfirmed(Arc<Mutex<HashMap<Place, Vec<Sent>>>>);

impl Unconfirmed {
    pub fn on_sent(&self, place: Place, producer: KafkaProducer) -> Standing {
        let (mut all, now) = (self.0.lock(), Instant::now());
        if all.len() >= MAX_PLACES {
            all.clear();
        }
        let earlier = all.entry(place).or_default();
        let is_repeated = earlier.iter().any(|sent| sent.producer == producer);
        earlier.retain(|sent| {
            (sent.producer.id, sent.producer.epoch) == (producer.id, producer.epoch)
                && sent.producer.base_sequence < producer.base_sequence
                && now < sent.at + RETRY_PATIENCE
        });
        let standing = match &earlier[..] {
            [] if is_repeated => Standing::Repeated,
            [] => Standing::First,
            some if some.iter().any(|sent| sent.is_rejected) => Standing::BehindRejected,
            _ => Standing::BehindDelayed,
        };
        earlier.truncate(MAX_BATCHES - 1);
        earlier.push(Sent { producer, at: now, is_rejected: false });
        standing
    }

    /// Unless the client may send this batch again, nothing need wait for it.
    pub fn on_answered(&self, place: &Place, producer: KafkaProducer, code: Code) {
        let mut all = self.0.lock();
        let Some(batches) = all.get_mut(place) else { return };
        let Some(index) = batches.iter().position(|sent| sent.producer == producer) else { return };
        match code {
            Code::NONE => drop(batches.drain(..=index)),
            Code::UNKNOWN_TOPIC_OR_PARTITION
            | Code::NOT_LEADER_OR_FOLLOWER
            | Code::NOT_ENOUGH_REPLICAS
            | Code::REQUEST_TIMED_OUT
            | Code::KAFKA_STORAGE_ERROR => {}
            // The Java client splits a large one, and sends the parts under the same numbers.
            Code::CORRUPT_MESSAGE | Code::MESSAGE_TOO_LARGE => batches[index].is_rejected = true,
            _ => drop(batches.remove(index)),
        }
        if batches.is_empty() {
            all.remove(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::*;
    use super::*;

    #[test]
    fn a_batch_is_behind_any_earlier_one_that_is_not_stored() {
        let (unconfirmed, place) = (Unconfirmed::default(), ("t".into(), 0));
        let batch = |sequence| KafkaProducer::new(7, 0, sequence).unwrap();
        let send = |sequence| unconfirmed.on_sent(Place::clone(&place), batch(sequence));
        let answer = |sequence, code| unconfirmed.on_answered(&place, batch(sequence), code);
        assert_eq!([send(0), send(1)], [First, BehindDelayed]);
        answer(0, Code::NONE);
        answer(1, Code::NOT_ENOUGH_REPLICAS);
        assert_eq!([send(2), send(1)], [BehindDelayed, Repeated]);
        answer(1, Code::MESSAGE_TOO_LARGE);
        assert_eq!([send(2), send(3)], [BehindRejected; 2]);
        answer(3, Code::NONE);
        assert!(unconfirmed.0.lock().is_empty());
    }
}
