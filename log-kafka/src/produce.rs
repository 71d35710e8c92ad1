//! `Produce` and `InitProducerId`.
//!
//! Whatever its `acks`, a batch is answered only when it is committed.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use log_core::{Batch, Compression, FormatError, Limits, Offset};
use log_replica::ErrorKind;
use log_replica::gateway::{Led, Refused, Topic, Use};
use tokio::time::timeout_at;

use crate::call::{Call, deadline, kafka_offset, partition};
use crate::code::{Code, Failure, Outcome};
use crate::messages::{
    InitProducerIdRequest, InitProducerIdResponse, ProducePartition, ProduceRequest,
    ProduceResponse, ProducedPartition, ProducedTopic,
};
use crate::record_batch::{self, HEADER_BYTES, NO_TRANSACTIONS, claimed_codec};
use crate::settings::ProduceRules;
use crate::unconfirmed::{Standing, Unconfirmed};

/// A request's batches are checked on the event loop up to this size, if they are not compressed.
const INLINE_BYTES: usize = 1 << 20;

/// A topic's codec can make batches larger than the budgets have counted them. After this much of
/// that, the connection waits for a commit.
const MAX_GROWTH: usize = 4 << 20;

/// An id is random, so none repeats whatever the cluster has lost or been restored to. It has 62
/// bits, and a partition compares it with no more than the producers that it remembers.
pub(crate) fn init_producer_id(
    call: &Call<'_>,
    request: &InitProducerIdRequest,
) -> InitProducerIdResponse {
    if request.transactional_id.is_some() {
        let error = Code::TRANSACTIONAL_ID_AUTHORIZATION_FAILED;
        return InitProducerIdResponse { error, ..Default::default() };
    }
    let producer_id = (call.session.random() >> 2 | 1 << 62).cast_signed();
    InitProducerIdResponse { producer_id, producer_epoch: 0, ..Default::default() }
}

pub(crate) fn batches_in(request: &ProduceRequest) -> u32 {
    request.topics.iter().map(|topic| topic.partitions.len() as u32).sum()
}

/// What one connection remembers between its `Produce` requests.
#[derive(Default)]
pub(crate) struct Producing {
    unconfirmed: Unconfirmed,
    growth: usize,
    /// What is left of [`INLINE_BYTES`] for this request.
    inline_bytes: usize,
}

type Committing = BoxFuture<'static, Outcome<ProducedPartition>>;

impl Producing {
    /// Queues the request's batches. The future gives its answer.
    pub async fn start(
        &mut self,
        call: &Call<'_>,
        request: ProduceRequest,
    ) -> impl Future<Output = io::Result<Vec<Bytes>>> + Send + use<> {
        let refusal = match request.acks {
            _ if request.transactional_id.is_some() => {
                Some(Code::TRANSACTIONAL_ID_AUTHORIZATION_FAILED.because(NO_TRANSACTIONS))
            }
            -1..=1 => None,
            _ => Some(Failure::from(Code::INVALID_REQUIRED_ACKS)),
        };
        // Kafka times out only the wait for replicas, so a short timeout must not fail the others.
        let until = deadline(if request.acks == -1 { request.timeout_ms } else { i32::MAX });
        let mut topics = Vec::with_capacity(request.topics.len());
        self.inline_bytes = INLINE_BYTES;
        for asked in request.topics {
            let topic = call.topic(Use::Write, &asked.name);
            let name: Arc<str> = asked.name.into();
            let mut partitions = Vec::with_capacity(asked.partitions.len());
            for ProducePartition { index, records } in asked.partitions {
                let bytes = records.and_then(|mut it| it.0.pop()).unwrap_or_default();
                // No topic has a long name, so such a one is not worth remembering.
                let producer = record_batch::claimed_producer(&bytes).filter(|_| name.len() < 256);
                let on_sent = |it| self.unconfirmed.on_sent((name.clone(), index), it);
                let standing = producer.map(on_sent).unwrap_or_default();
                // Of several errors, Kafka gives the first in this order.
                let is_taken = partition(&topic, index)
                    .and(record_batch::check_outline(&bytes, call.version()))
                    .and(refusal.clone().map_or(Ok(()), Err));
                let queued = match is_taken {
                    _ if call.version() < 3 => Err(Failure::from(Code::UNSUPPORTED_VERSION)),
                    Ok(()) => self.queue(call, &topic, index, bytes, standing).await,
                    Err(failure) => Err(failure),
                };
                partitions.push((index, producer, queued));
            }
            topics.push((name, partitions));
        }
        let (header, unconfirmed) = (call.header.clone(), self.unconfirmed.clone());
        async move {
            let mut response = ProduceResponse::default();
            for (name, queued) in topics {
                let mut partitions = Vec::with_capacity(queued.len());
                for (index, producer, queued) in queued {
                    let late = |_| Err(Code::REQUEST_TIMED_OUT.into());
                    let committed = async { timeout_at(until, queued?).await.unwrap_or_else(late) };
                    let answer = committed.await.unwrap_or_else(|Failure { code, message }| {
                        ProducedPartition { error: code, message, ..Default::default() }
                    });
                    if let Some(producer) = producer {
                        unconfirmed.on_answered(&(name.clone(), index), producer, answer.error);
                    }
                    partitions.push(ProducedPartition { index, ..answer });
                }
                response.topics.push(ProducedTopic { name: name.to_string(), partitions });
            }
            match request.acks {
                0 => answer_without_acks(&response),
                _ => Ok(header.answer(&response)),
            }
        }
    }

    async fn queue(
        &mut self,
        call: &Call<'_>,
        topic: &Outcome<Arc<Topic>>,
        index: i32,
        bytes: Bytes,
        standing: Standing,
    ) -> Outcome<Committing> {
        let led = call.led(partition(topic, index)?, -1)?;
        let rules = ProduceRules::of(&topic.clone()?.label.settings);
        let (sent, limits) = (bytes.len(), call.session.limits());
        let is_light =
            claimed_codec(&bytes) == Some(Compression::None) && rules.compression.is_none();
        let check = move || check(&bytes, rules, &limits);
        let batch = match self.inline_bytes.checked_sub(sent).filter(|_| is_light) {
            Some(left) => (check(), self.inline_bytes = left).0?,
            None => call.session.compute(check).await??,
        };
        self.growth += batch.bytes().saturating_sub(sent);
        let appended = led.append(batch, standing.is_behind());
        let committed = answer(led, appended, standing, rules.has_append_time);
        if self.growth <= MAX_GROWTH {
            return Ok(committed.boxed());
        }
        self.growth = 0;
        Ok(std::future::ready(committed.await).boxed())
    }
}

/// Closing the connection is the only way to tell such a client to look for the leader again.
fn answer_without_acks(response: &ProduceResponse) -> io::Result<Vec<Bytes>> {
    let mut partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
    match partitions.find(|partition| partition.error != Code::NONE) {
        None => Ok(Vec::new()),
        Some(ProducedPartition { error: Code(code), message, .. }) => {
            let cause = message.clone().unwrap_or_else(|| format!("Kafka's error {code}"));
            Err(io::Error::other(format!("a batch with acks=0 has failed: {cause}")))
        }
    }
}

/// The batch to store for what a producer has sent.
pub(crate) fn check(bytes: &[u8], rules: ProduceRules, limits: &Limits) -> Outcome<Batch> {
    let check_size = |size: usize| match rules.max_bytes {
        Some(limit) if size as u64 > limit => Err(Code::MESSAGE_TOO_LARGE
            .because(format!("the batch has {size} bytes, and max.message.bytes is {limit}"))),
        _ => Ok(()),
    };
    let unreadable = |cause| match cause {
        FormatError::TooLarge(_) => Code::MESSAGE_TOO_LARGE.because(cause),
        _ => Code::INVALID_RECORD.because(cause),
    };
    // Kafka names a wrong base offset first, then the size, and then all else.
    if bytes.starts_with(&[0; 8]) {
        check_size(bytes.len())?;
    }
    let mut sent = record_batch::parse(bytes)?;
    sent.log_append_time = rules.has_append_time;
    if let Some(codec) = rules.compression.filter(|codec| *codec != sent.compression) {
        sent = sent.recompressed(codec, limits).map_err(unreadable)?;
        check_size(HEADER_BYTES + sent.records.len())?;
    }
    let batch = Batch::from_kafka(&sent, limits).map_err(unreadable)?;
    if rules.needs_keys && batch.lacks_a_key() {
        return Err(Code::INVALID_RECORD.because("every record of a compacted topic needs a key"));
    }
    Ok(batch)
}

async fn answer(
    led: Led,
    appended: impl Future<Output = Result<Range<Offset>, Refused>>,
    standing: Standing,
    has_append_time: bool,
) -> Outcome<ProducedPartition> {
    let offsets = appended.await.map_err(|refused| match refused {
        Refused::Error(error) if error.kind() == ErrorKind::Unavailable => {
            Code::NOT_ENOUGH_REPLICAS.because(error)
        }
        Refused::Error(error)
            if error.kind() == ErrorKind::Conflict && standing.may_be_early(led.epoch) =>
        {
            Code::NOT_ENOUGH_REPLICAS.because("the producer's previous batch is not stored yet")
        }
        refused => refused.into(),
    })?;
    let mut answer = ProducedPartition {
        base_offset: kafka_offset(offsets.start),
        log_start_offset: kafka_offset(led.first_offset),
        ..Default::default()
    };
    if has_append_time {
        let stored = led.visit(offsets.start, move |log| log.get(offsets.start));
        // The batch is stored, whatever becomes of this.
        answer.log_append_time = stored.await.ok().flatten().map_or(-1, |it| it.timestamp());
    }
    Ok(answer)
}
