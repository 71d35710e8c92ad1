//! Reading all the partitions of a topic.
//!
//! It learns every partition's mark in one request, and then reads those that have something, a few
//! at a time. To wait for more it keeps one request open with each node, which wakes no log.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt};
use log_core::{Offset, Position};
use log_segment::{Entry, Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};

use super::pool::{Endpoint, Request};
use super::scope::deleted;
use super::{Reader, Topic};
use crate::Call;
use crate::api::LONG_POLL;
use crate::api::topics::{KnownMarks, PartitionStatus, TopicRequest};

/// How many partitions are being fetched ahead of the one that is read.
const AHEAD: usize = 4;

/// How long to wait for leaders, when any replica would do.
const LEADER_PATIENCE: Duration = Duration::from_secs(2);

/// Where in each partition a reader begins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TopicStart {
    /// At the first entry that is kept.
    #[default]
    First,
    /// After the last committed entry.
    End,
    /// So as to skip no entry of this time, in Unix milliseconds, or later.
    Time(i64),
    /// At these offsets, by partition. Any further partitions begin at their first entry.
    Offsets(Vec<Offset>),
}

/// An entry and its partition. It derefs to the [`Entry`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopicEntry {
    /// The partition that it is in.
    pub partition: u32,
    /// The entry.
    pub entry: Entry,
}

impl std::ops::Deref for TopicEntry {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

/// Partitions, each with an offset.
type Marks = Vec<(u32, Offset)>;

/// How far one partition has been read, and is known to go.
#[derive(Clone, Copy, Debug, Default)]
struct Span {
    next: Offset,
    end: Offset,
    /// Whether `next` was asked for or reached, so that entries from there on must not be skipped.
    is_exact: bool,
}

/// The committed entries of a topic: each partition's in order, and in no order across partitions.
/// Its futures may be dropped at any point without losing an entry.
#[derive(Debug)]
pub struct TopicReader {
    topic: Topic,
    spans: Vec<Span>,
    /// The partitions with entries to read. The first few are being opened.
    due: VecDeque<(u32, Option<Call<Reader>>)>,
    current: Option<(u32, Reader)>,
    peeked: Option<TopicEntry>,
    /// With whether it waits for news.
    asking: Option<(Call<Marks>, bool)>,
    /// Whether the marks have been asked for since the reader last came to an end.
    is_fresh: bool,
}

/// Every partition, once a replica of each has answered, and a leader if there soon is one.
async fn survey(topic: &Topic) -> Result<Vec<PartitionStatus>> {
    let began = Instant::now();
    loop {
        let partitions = topic.describe().await?.partitions;
        let is_late = began.elapsed() > topic.client.timeout;
        let is_led = partitions.iter().all(|it| it.leader.is_some());
        match partitions.iter().find(|it| !it.reachable) {
            None if is_led || is_late || began.elapsed() > LEADER_PATIENCE => {
                return Ok(partitions);
            }
            Some(PartitionStatus { partition, .. }) if is_late => {
                let message = format!("no replica of {}/{partition} answers", topic.name());
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            _ => sleep(Duration::from_millis(20 + partitions.len() as u64 / 20)).await,
        }
    }
}

/// Waits until some node has news, and gives those partitions' epochs and marks. It fails if none
/// answers for too long.
pub(super) async fn await_marks(topic: &Topic, known: KnownMarks) -> Result<Vec<(u32, Position)>> {
    let (route, limit) = (&topic.client.session.own.route, topic.client.timeout);
    let ask = async |to: Endpoint, pause| {
        sleep(pause).await;
        let request = Request::Topics(TopicRequest::Marks(topic.id(), known.clone()));
        let answer = route.pool.ask_patiently(&to, request, 4 * LONG_POLL, None).await;
        (to, answer.map(|answer| answer?.unpack::<Vec<(u32, Position)>>()))
    };
    let (mut heard, retry_pause) = (Instant::now(), LONG_POLL / 5);
    loop {
        let first =
            topic.addresses().into_iter().map(|at| ask(Endpoint::for_topics(at), Duration::ZERO));
        let (mut asked, began) = (FuturesUnordered::from_iter(first), Instant::now());
        let mut silent = HashSet::new();
        // Partitions may move to nodes that have been added since, and nodes to other addresses.
        while began.elapsed() < 10 * LONG_POLL
            && let Some((to, answer)) = asked.next().await
        {
            match answer {
                Some(Ok(marks)) if !marks.is_empty() => return Ok(marks),
                Some(Ok(_)) => {
                    heard = Instant::now();
                    silent.remove(&to.address);
                    asked.push(ask(to, Duration::ZERO));
                    continue;
                }
                Some(Err(error)) if error.kind() == ErrorKind::NotALog => {
                    return Err(deleted(topic.name()));
                }
                Some(Err(error)) => route.note(&to.address, error),
                None => {}
            }
            silent.insert(to.address.clone());
            asked.push(ask(to, retry_pause));
            if silent.len() == asked.len() {
                if heard.elapsed() > limit.saturating_add(LONG_POLL) {
                    return Err(route.timed_out(limit, false));
                }
                sleep(retry_pause).await;
                break;
            }
        }
        topic.refresh().await?;
    }
}

impl TopicReader {
    pub(super) async fn open(topic: Topic, start: TopicStart) -> Result<Self> {
        let partitions = survey(&topic).await?;
        let exact = match start {
            TopicStart::First => Vec::new(),
            TopicStart::End => partitions.iter().map(|it| it.high_watermark).collect(),
            TopicStart::Offsets(offsets) => offsets,
            TopicStart::Time(time) => {
                let ends: Vec<_> = partitions
                    .iter()
                    .map(|it| (it.partition, it.first_offset, it.high_watermark))
                    .collect();
                let find = |(index, first, mark): (u32, Offset, Offset)| {
                    let client = topic.partition(index);
                    async move { if first < mark { client?.offset_at(time).await } else { Ok(mark) } }
                };
                futures_util::stream::iter(ends).map(find).buffered(16).try_collect().await?
            }
        };
        if exact.len() > partitions.len() {
            let message =
                format!("{} offsets were given for {} partitions", exact.len(), partitions.len());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let span = |(index, partition): (usize, &PartitionStatus)| {
            let next = exact.get(index).copied().unwrap_or(partition.first_offset);
            Span { next, end: next, is_exact: index < exact.len() }
        };
        let (spans, due) = (partitions.iter().enumerate().map(span).collect(), VecDeque::new());
        let mut reader =
            Self { topic, spans, due, current: None, peeked: None, asking: None, is_fresh: true };
        reader.take(partitions.iter().map(|it| (it.partition, it.high_watermark)).collect());
        Ok(reader)
    }

    /// For each partition, the offset that reading goes on from.
    pub fn next_offsets(&self) -> Vec<Offset> {
        self.spans.iter().map(|span| span.next).collect()
    }

    /// The next entry, or `None` at the high-water marks. It can be called again later, after an
    /// error too.
    pub async fn next(&mut self) -> Option<Result<TopicEntry>> {
        if let Err(error) = self.fill(false).await {
            return Some(Err(error));
        }
        self.is_fresh &= self.peeked.is_some();
        let entry = self.peeked.take()?;
        self.spans[entry.partition as usize].next = entry.offset() + 1;
        Some(Ok(entry))
    }

    /// Waits until [`Self::next`] has an entry, across failovers.
    pub async fn wait(&mut self) -> Result<()> {
        self.fill(true).await
    }

    fn take(&mut self, marks: Marks) {
        for (index, mark) in marks.into_iter().filter(|(index, _)| *index < self.topic.partitions())
        {
            self.spans.resize(self.spans.len().max(index as usize + 1), Span::default());
            let span = &mut self.spans[index as usize];
            if mark > span.end {
                span.end = mark;
                self.due.push_back((index, None));
            }
        }
    }

    fn fetch_ahead(&mut self) -> Result<()> {
        for (index, call) in self.due.iter_mut().take(AHEAD).filter(|(_, call)| call.is_none()) {
            let (client, Span { next, end, is_exact }) =
                (self.topic.partition(*index)?, self.spans[*index as usize]);
            client.log.route.raise_mark(end);
            *call = Some(if is_exact { client.read(next..end) } else { client.read(..end) });
        }
        Ok(())
    }

    async fn fill(&mut self, waits: bool) -> Result<()> {
        self.topic.client.session.check()?;
        while self.peeked.is_none() {
            if let Some((partition, reader)) = &mut self.current {
                match reader.next().await.transpose()? {
                    Some(entry) => self.peeked = Some(TopicEntry { partition: *partition, entry }),
                    None => {
                        let span = &mut self.spans[*partition as usize];
                        (span.next, self.current) = (span.end.max(reader.next_offset()), None);
                    }
                }
                continue;
            }
            self.fetch_ahead()?;
            if let Some((index, slot @ Some(_))) = self.due.front_mut() {
                let opened = slot.as_mut().expect("it was matched").await;
                *slot = None;
                self.current = Some((*index, opened?));
                self.spans[*index as usize].is_exact = true;
                self.due.pop_front();
                continue;
            }
            if self.is_fresh && !waits {
                break;
            }
            self.asking.take_if(|(_, waited)| *waited != waits);
            let asking = self.asking.take().unwrap_or_else(|| (self.ask(waits), waits));
            let marks = (&mut self.asking.insert(asking).0).await;
            self.asking = None;
            self.take(marks?);
            self.is_fresh = true;
        }
        Ok(())
    }

    fn ask(&self, waits: bool) -> Call<Marks> {
        let known = (0..).zip(&self.spans).map(|(index, span)| (index, None, span.end)).collect();
        let (topic, known) =
            (self.topic.clone(), KnownMarks { known, beyond: self.spans.len() as u32 });
        self.topic.client.spawn(|_| async move {
            if !waits {
                return Ok(survey(&topic)
                    .await?
                    .iter()
                    .map(|it| (it.partition, it.high_watermark))
                    .collect());
            }
            let marks = await_marks(&topic, known).await?;
            if marks.iter().any(|(index, _)| *index >= topic.partitions()) {
                topic.refresh().await?;
            }
            Ok(marks.into_iter().map(|(index, mark)| (index, mark.offset)).collect())
        })
    }
}
