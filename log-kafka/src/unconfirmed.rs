//! The batches of a connection's producer that are not known to be stored.
//!
//! A log takes any sequence from a producer that it does not know. If it has refused the first
//! batch, because it had no leader yet say, it must not take the second in its place. And from a
//! producer that it knows, the second is then no gap, but only early.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use log_core::KafkaProducer;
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

/// What has become of an earlier batch that is not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Behind {
    /// It has no answer yet, or one that tells the client to send it again.
    Delayed,
    /// It was refused for what it holds. Some clients mend it, and others give it up.
    Rejected,
}

struct Sent {
    producer: KafkaProducer,
    at: Instant,
    state: Behind,
}

/// Each partition's batches are of one producer and epoch, and in the order of their numbers.
#[derive(Clone, Default)]
pub(crate) struct Unconfirmed(Arc<Mutex<HashMap<Place, Vec<Sent>>>>);

impl Unconfirmed {
    /// Says whether the batch comes behind one that is not stored.
    pub fn on_sent(&self, place: Place, producer: KafkaProducer) -> Option<Behind> {
        let (mut all, now) = (self.0.lock(), Instant::now());
        if all.len() >= MAX_PLACES {
            all.clear();
        }
        let earlier = all.entry(place).or_default();
        earlier.retain(|sent| {
            (sent.producer.id, sent.producer.epoch) == (producer.id, producer.epoch)
                && sent.producer.base_sequence < producer.base_sequence
                && now < sent.at + RETRY_PATIENCE
        });
        let behind = earlier.iter().map(|sent| sent.state).max();
        earlier.truncate(MAX_BATCHES - 1);
        earlier.push(Sent { producer, at: now, state: Behind::Delayed });
        behind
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
            Code::CORRUPT_MESSAGE | Code::MESSAGE_TOO_LARGE => {
                batches[index].state = Behind::Rejected;
            }
            _ => drop(batches.remove(index)),
        }
        if batches.is_empty() {
            all.remove(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_behind_any_earlier_one_that_is_not_stored() {
        let (unconfirmed, place) = (Unconfirmed::default(), ("t".into(), 0));
        let batch = |sequence| KafkaProducer::new(7, 0, sequence).unwrap();
        let send = |sequence| unconfirmed.on_sent(Place::clone(&place), batch(sequence));
        let answer = |sequence, code| unconfirmed.on_answered(&place, batch(sequence), code);
        assert_eq!([send(0), send(1)], [None, Some(Behind::Delayed)]);
        answer(0, Code::NONE);
        answer(1, Code::NOT_ENOUGH_REPLICAS);
        assert_eq!([send(2), send(1)], [Some(Behind::Delayed), None]);
        answer(1, Code::MESSAGE_TOO_LARGE);
        assert_eq!([send(2), send(3)], [Some(Behind::Rejected); 2]);
        answer(3, Code::NONE);
        assert!(unconfirmed.0.lock().is_empty());
    }
}
