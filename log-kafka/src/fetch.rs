//! `Fetch`: committed batches, under Kafka's header and in the codec that they were stored in.
//!
//! There are no fetch sessions. Clients are told so, and name every partition each time.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use log_core::{BatchHeader, Compression, FormatError, KafkaBatch, Offset, batches};
use log_replica::gateway::{Led, LogKey, Room, Use};
use log_replica::{Error, ErrorKind, Result};
use log_segment::{Log, Source};
use tokio::time::{Instant, timeout_at};

use crate::call::{Call, deadline, kafka_offset, partition};
use crate::code::{Code, Outcome};
use crate::messages::{
    FetchPartition, FetchRequest, FetchResponse, FetchedPartition, FetchedTopic,
};
use crate::record_batch::{self, HEADER_BYTES};
use crate::wire::BORROWED_BYTES;

/// The most that one answer and one read carry, unless a single batch is larger.
const MAX_ANSWER_BYTES: usize = 8 << 20;
const MAX_READ_BYTES: usize = 2 << 20;

/// The longest wait of a request that is so large that it counts against the node's budget.
const SHORT_WAIT: Duration = Duration::from_millis(100);

const READ_COMMITTED: i8 = 1;

/// Some batches as they are served.
#[derive(Default)]
struct Read {
    /// They lie end to end.
    pieces: Vec<Bytes>,
    /// The last piece, which is still growing.
    open: Vec<u8>,
    bytes: usize,
    next: Offset,
    mark: Offset,
}

impl Read {
    /// Records of some size are served from `stored`, where they were read to.
    fn add(&mut self, header: &BatchHeader, batch: &KafkaBatch<'_>, stored: &Bytes) {
        self.bytes += HEADER_BYTES + batch.records.len();
        record_batch::put_header(header, batch, &mut self.open);
        match batch.records {
            Cow::Borrowed(records) if records.len() >= BORROWED_BYTES => {
                let before = std::mem::take(&mut self.open).into();
                self.pieces.extend([before, stored.slice_ref(records)]);
            }
            _ => self.open.extend_from_slice(&batch.records),
        }
    }
}

/// Reads the batches from `from` on that fit in `max_bytes`, and at least one if there is any.
fn read(log: &Log, from: Offset, max_bytes: usize) -> Result<Read> {
    let mark = log.high_watermark();
    let (mut out, mut gap) = (Read { next: from, mark, ..Read::default() }, None::<BatchHeader>);
    let damaged = |cause: FormatError| Error::new(ErrorKind::Damaged, cause);
    while out.bytes == 0 && out.next < mark {
        // This checks every batch that it gives.
        let (start, stored) = (out.next, log.read_batches(out.next, max_bytes)?);
        for batch in batches(&stored, log.id()) {
            let batch = batch.map_err(damaged)?;
            let header = batch.header();
            if header.next_offset() <= out.next || header.next_offset() > mark {
                continue;
            }
            if header.count == 0 {
                gap = Some(*header);
            } else {
                let served = batch.intact_to_kafka().map_err(damaged)?;
                if out.bytes > 0 && out.bytes + HEADER_BYTES + served.records.len() > max_bytes {
                    break;
                }
                out.add(header, &served, &stored);
            }
            out.next = header.next_offset();
        }
        if out.next == start {
            break;
        }
    }
    // Compaction has left nothing up to the mark. A batch without records takes the consumer there.
    if let Some(mut gap) = gap.filter(|_| out.bytes == 0) {
        let end = gap.next_offset();
        gap.first_offset = gap.first_offset.max(from);
        gap.span = (end - gap.first_offset) as u32;
        let mut empty = KafkaBatch::new(&[], 0, Compression::None, -1);
        empty.max_timestamp = gap.max_timestamp;
        out.add(&gap, &empty, &Bytes::new());
    }
    out.pieces.push(std::mem::take(&mut out.open).into());
    Ok(out)
}

/// One partition of a request, and its answer so far.
struct Wanted {
    key: Outcome<LogKey>,
    asked: FetchPartition,
    next: Offset,
    /// How many more bytes it may have.
    left: usize,
    answer: FetchedPartition,
}

struct Fetch<'a> {
    call: &'a Call<'a>,
    room: &'a mut Room,
    max_bytes: usize,
    bytes: usize,
    /// Whether some batch was left out for lack of room, so that waiting would add nothing.
    is_full: bool,
}

impl Fetch<'_> {
    /// Adds what is new in one partition.
    async fn visit(&mut self, wanted: &mut Wanted) -> Outcome<()> {
        let led = self.call.led(wanted.key.clone()?, wanted.asked.current_leader_epoch)?;
        let mut mark = led.mark;
        if wanted.next > mark {
            mark = led.confirmed_mark().await?;
        }
        if wanted.asked.offset < 0 || !(led.first_offset..=mark).contains(&wanted.next) {
            return Err(Code::OFFSET_OUT_OF_RANGE.into());
        }
        if wanted.next < mark {
            mark = mark.max(self.add(&led, wanted).await?);
        }
        let answer = &mut wanted.answer;
        (answer.high_watermark, answer.last_stable_offset) =
            (kafka_offset(mark), kafka_offset(mark));
        answer.log_start_offset = kafka_offset(led.first_offset);
        Ok(())
    }

    /// Returns the mark that the read has seen.
    async fn add(&mut self, led: &Led, wanted: &mut Wanted) -> Outcome<Offset> {
        let (from, limit) =
            (wanted.next, wanted.left.min(self.max_bytes.saturating_sub(self.bytes)));
        // The first batch of an answer may be of any size, or the consumer could never get past it.
        let is_first = self.bytes == 0;
        let reading = |most| led.visit(from, move |log| read(log, from, most));
        let read = match is_first || limit > HEADER_BYTES {
            true => self.room.fill(limit.clamp(1, MAX_READ_BYTES), reading, |it| it.bytes).await?,
            false => None,
        };
        let read = match read {
            Some(read) if is_first || read.bytes <= limit => read,
            dropped => {
                // It counts, or a full answer would read and drop a batch of every partition.
                self.max_bytes = self.max_bytes.saturating_sub(dropped.map_or(0, |it| it.bytes));
                self.is_full = true;
                return Ok(from);
            }
        };
        self.bytes += read.bytes;
        (wanted.next, wanted.left) = (read.next, wanted.left.saturating_sub(read.bytes));
        wanted.answer.records.0.extend(read.pieces);
        // A read also ends where its segment does.
        self.is_full |= read.next < read.mark;
        Ok(read.mark)
    }
}

pub(crate) async fn answer(
    call: &Call<'_>,
    request: FetchRequest,
    is_large: bool,
    room: &mut Room,
) -> FetchResponse {
    if request.session_id != 0 && request.session_epoch > 0 {
        return FetchResponse { error: Code::FETCH_SESSION_ID_NOT_FOUND, ..Default::default() };
    }
    let size = |bytes: i32| usize::try_from(bytes).unwrap_or(0);
    let aborted_transactions = (request.isolation_level == READ_COMMITTED).then(Vec::new);
    let mut all = Vec::new();
    for asked in &request.topics {
        let topic = match call.version() {
            ..13 => call.topic(Use::Read, &asked.name),
            _ => call.topic_by_id(Use::Read, asked.id),
        };
        all.extend(asked.partitions.iter().map(|asked| Wanted {
            key: partition(&topic, asked.index),
            asked: asked.clone(),
            next: Offset(asked.offset.try_into().unwrap_or(0)),
            left: size(asked.max_bytes),
            answer: FetchedPartition {
                index: asked.index,
                aborted_transactions: aborted_transactions.clone(),
                ..Default::default()
            },
        }));
    }
    let topics = BTreeSet::from_iter(all.iter().flat_map(|it| &it.key).map(|key| key.topic));
    let mut news = call.session.news(topics.into_iter());
    let mut until = deadline(request.max_wait_ms);
    if is_large {
        until = until.min(Instant::now() + SHORT_WAIT);
    }
    let max_bytes = size(request.max_bytes).min(MAX_ANSWER_BYTES);
    let mut fetch = Fetch { call, room, max_bytes, bytes: 0, is_full: false };
    loop {
        let mut has_failed = false;
        for wanted in &mut all {
            if let Err(failure) = fetch.visit(wanted).await {
                let (index, error) = (wanted.asked.index, failure.code.for_fetch(call.version()));
                (wanted.answer, has_failed) =
                    (FetchedPartition { index, error, ..Default::default() }, true);
            }
        }
        let has_enough = fetch.bytes >= size(request.min_bytes) || fetch.is_full;
        if has_failed
            || has_enough
            || all.is_empty()
            || fetch.room.is_shared()
            || Instant::now() >= until
            || timeout_at(until, news.changed()).await.is_err()
        {
            break;
        }
    }
    let mut answers = all.into_iter().map(|wanted| wanted.answer);
    let topics = request.topics.into_iter().map(|asked| FetchedTopic {
        partitions: answers.by_ref().take(asked.partitions.len()).collect(),
        name: asked.name,
        id: asked.id,
    });
    FetchResponse { topics: topics.collect(), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use log_core::{Batch, Limits};

    use super::*;

    #[test]
    fn large_batches_are_served_from_the_buffer_that_they_were_read_to() {
        // One record without a key, whose value has 5,000 bytes.
        let records = [&b"\x9e\x4e\0\0\0\x01\x90\x4e"[..], &[7; 5000], b"\0"].concat();
        let sent = KafkaBatch::new(&records, 1, Compression::None, 0);
        let (dir, batch) =
            (tempfile::tempdir().unwrap(), Batch::from_kafka(&sent, &Limits::default()).unwrap());
        let log = Log::open(&dir).unwrap();
        (0..2).for_each(|_| _ = log.append_batch(&batch).unwrap());
        let stored_bytes = log.read_batches(Offset(0), 1).unwrap().len();
        let pieces = read(&log, Offset(0), 1 << 20).unwrap().pieces;
        assert!(pieces[1] == records && pieces[3] == records);
        assert_eq!(pieces[3].as_ptr().addr() - pieces[1].as_ptr().addr(), stored_bytes);
        record_batch::parse(&pieces[..2].concat()).unwrap();
    }
}
