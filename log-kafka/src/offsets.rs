//! `ListOffsets`, `OffsetForLeaderEpoch` and `DeleteRecords`: the ends of partitions and of their
//! epochs. Each answer is from a leader that a quorum has confirmed, so none is ever taken back.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use log_core::{Offset, Position};
use log_replica::Result;
use log_replica::gateway::{Led, LogKey, Use};
use log_segment::Log;
use tokio::time::timeout_at;

use crate::call::{Call, deadline, kafka_offset, leader_epoch, partition};
use crate::code::{Code, Outcome};
use crate::messages::*;
use crate::settings;

/// How many partitions of a request are asked together.
const AT_ONCE: usize = 64;

/// What `ListOffsets` takes in place of a time.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;

async fn together<T>(work: impl Iterator<Item: Future<Output = T>>) -> Vec<T> {
    stream::iter(work).buffered(AT_ONCE).collect().await
}

/// The partition as it is once this node has been confirmed as its leader.
async fn confirmed(call: &Call<'_>, key: Outcome<LogKey>, known_epoch: i32) -> Outcome<Led> {
    let key = key?;
    let mark = call.led(key, known_epoch)?.confirmed_mark().await?;
    let mut led = call.led(key, known_epoch)?;
    led.mark = led.mark.max(mark);
    Ok(led)
}

pub(crate) async fn list(call: &Call<'_>, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let mut counts = HashMap::<_, usize>::new();
    for topic in &request.topics {
        for asked in &topic.partitions {
            *counts.entry((topic.name.as_str(), asked.index)).or_default() += 1;
        }
    }
    let mut response = ListOffsetsResponse::default();
    for ListOffsetsTopic { name, partitions } in &request.topics {
        let topic = call.topic(Use::Look, name);
        let answers = Vec::from_iter(partitions.iter().map(|asked| {
            let is_repeated = counts[&(name.as_str(), asked.index)] > 1;
            let key = partition(&topic, asked.index);
            async move {
                let found = match is_repeated {
                    true => Err(Code::INVALID_REQUEST),
                    false => find(call, key, asked).await.map_err(|it| it.code.for_read()),
                };
                let found =
                    found.unwrap_or_else(|error| ListedOffset { error, ..Default::default() });
                ListedOffset { index: asked.index, ..found }
            }
        }));
        let partitions = together(answers.into_iter()).await;
        response.topics.push(ListedTopic { name: name.clone(), partitions });
    }
    response
}

async fn find(
    call: &Call<'_>,
    key: Outcome<LogKey>,
    asked: &ListOffsetsPartition,
) -> Outcome<ListedOffset> {
    let since_version = match asked.timestamp {
        EARLIEST.. => 0,
        MAX_TIMESTAMP => 7,
        EARLIEST_LOCAL => 8,
        LATEST_TIERED => 9,
        _ => i16::MAX,
    };
    if call.version() < since_version {
        return Err(Code::UNSUPPORTED_VERSION.into());
    }
    let led = confirmed(call, key, asked.current_leader_epoch).await?;
    let start = led.first_offset;
    let found = match asked.timestamp {
        LATEST => {
            let (offset, leader_epoch) = (kafka_offset(led.mark), leader_epoch(led.epoch));
            return Ok(ListedOffset { offset, leader_epoch, ..Default::default() });
        }
        EARLIEST => Some((start, -1)),
        EARLIEST_LOCAL => {
            Some((led.visit(Offset::MAX, |log| Ok(log.local_offset())).await?.max(start), -1))
        }
        LATEST_TIERED => {
            let published = led.visit(Offset::MAX, |log| Ok(log.published())).await?;
            published
                .map(|it| it.offsets())
                .filter(|it| !it.is_empty())
                .map(|it| (Offset(it.end.0 - 1), -1))
        }
        MAX_TIMESTAMP => led.visit(start, move |log| newest(log, start)).await?,
        time => led.visit(start, move |log| first_since(log, start, time)).await?,
    };
    let Some((offset, timestamp)) = found else { return Ok(ListedOffset::default()) };
    let begun = led.epochs().await?.into_iter().rfind(|begun| begun.offset <= offset);
    let leader_epoch = begun.map_or(-1, |begun| leader_epoch(begun.epoch));
    Ok(ListedOffset { offset: kafka_offset(offset), timestamp, leader_epoch, ..Default::default() })
}

/// The first entry from `start` on whose timestamp is `time` or later.
fn first_since(log: &Log, start: Offset, time: i64) -> Result<Option<(Offset, i64)>> {
    for entry in log.read(log.offset_at(time)?.max(start)..)? {
        let entry = entry?;
        if entry.timestamp() >= time {
            return Ok(Some((entry.offset(), entry.timestamp())));
        }
    }
    Ok(None)
}

/// The first entry with the greatest timestamp, by a binary search over the times.
fn newest(log: &Log, start: Offset) -> Result<Option<(Offset, i64)>> {
    let (mut best, mut low, mut high) = (None, 0, i64::MAX);
    while low <= high {
        let time = low + (high - low) / 2;
        match first_since(log, start, time)? {
            Some(found @ (_, i64::MAX)) => return Ok(Some(found)),
            Some(found) => (best, low) = (Some(found), found.1 + 1),
            None => high = time - 1,
        }
    }
    Ok(best)
}

pub(crate) async fn ends_of_epochs(
    call: &Call<'_>,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let mut response = OffsetForLeaderEpochResponse::default();
    for EpochTopic { name, partitions } in request.topics {
        let topic = call.topic(Use::Look, &name);
        let answers = partitions.into_iter().map(|asked| {
            let key = partition(&topic, asked.index);
            async move {
                let end = end_of_epoch(call, key, &asked).await;
                let end =
                    end.unwrap_or_else(|it| EpochEnd { error: it.code, ..Default::default() });
                EpochEnd { index: asked.index, ..end }
            }
        });
        let partitions = together(answers).await;
        response.topics.push(EpochEndTopic { name, partitions });
    }
    response
}

/// Where the log leaves the asked epoch, and the last epoch up to there. A consumer that has read
/// past that point has read entries that a forced recovery has lost.
async fn end_of_epoch(
    call: &Call<'_>,
    key: Outcome<LogKey>,
    asked: &EpochPartition,
) -> Outcome<EpochEnd> {
    let led = confirmed(call, key, asked.current_leader_epoch).await?;
    if !(0..=leader_epoch(led.epoch)).contains(&asked.leader_epoch) {
        return Ok(EpochEnd::default());
    }
    let epochs = led.epochs().await?;
    let is_no_later = |begun: &Position| leader_epoch(begun.epoch) <= asked.leader_epoch;
    let (before, after) = epochs.split_at(epochs.partition_point(is_no_later));
    Ok(EpochEnd {
        leader_epoch: before.last().map_or(asked.leader_epoch, |it| leader_epoch(it.epoch)),
        end_offset: kafka_offset(after.first().map_or(led.mark, |it| it.offset.min(led.mark))),
        ..Default::default()
    })
}

pub(crate) async fn delete_records(
    call: &Call<'_>,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let (mut response, until) =
        (DeleteRecordsResponse::default(), deadline(request.timeout_ms.max(1000)));
    for DeleteRecordsTopic { name, partitions } in request.topics {
        let topic = call.topic(Use::Manage, &name);
        let is_kept = topic.as_ref().is_ok_and(|it| settings::is_only_compacted(&it.label));
        let answers = partitions.into_iter().map(|DeleteRecordsPartition { index, offset }| {
            let key = partition(&topic, index)
                .and_then(|key| if is_kept { Err(Code::POLICY_VIOLATION.into()) } else { Ok(key) });
            async move {
                let trimmed = timeout_at(until, trim(call, key, offset)).await;
                match trimmed.unwrap_or(Err(Code::REQUEST_TIMED_OUT.into())) {
                    Ok(start) => TrimmedPartition {
                        index,
                        low_watermark: kafka_offset(start),
                        error: Code::NONE,
                    },
                    Err(failure) => {
                        TrimmedPartition { index, low_watermark: -1, error: failure.code }
                    }
                }
            }
        });
        let partitions = together(answers).await;
        response.topics.push(TrimmedTopic { name, partitions });
    }
    response
}

async fn trim(call: &Call<'_>, key: Outcome<LogKey>, offset: i64) -> Outcome<Offset> {
    let led = confirmed(call, key, -1).await?;
    let before = if offset == LATEST { Some(led.mark) } else { offset.try_into().ok().map(Offset) };
    match before.filter(|before| *before <= led.mark).ok_or(Code::OFFSET_OUT_OF_RANGE)? {
        before if before <= led.first_offset => Ok(led.first_offset),
        before => Ok(led.trim(before).await?),
    }
}
