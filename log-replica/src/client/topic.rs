//! One topic, as a client uses it: appends that find their partition, and a client for each of those.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::join_all;
use log_core::{Epoch, Offset, Record};
use log_segment::Result;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::pool::Request;
use super::route::Manner;
use super::scope::Scope;
use super::session::LogSession;
use super::{Client, Consumer, ConsumerOptions, Ticket, TopicReader, TopicStart};
use crate::Call;
use crate::api::groups::Span;
use crate::api::topics::{Found, TopicRequest, TopicStatus};
use crate::net::printable;
use crate::protocol::Ack;
use crate::runtime::{block_on, block_on_timeout};
use crate::topics::TopicId;
use crate::topics::admin::check_index;

/// Entries without a key go to one partition until they add up to this, so that they share a batch.
const STICKY_BYTES: usize = 16 << 10;

/// How often a topic that is being appended to is asked whether it has gained partitions, or
/// changed its compression.
const REFRESH_EVERY: Duration = Duration::from_secs(30);

/// The partition that a key goes to. It is the one that Kafka's Java client chooses: the key's
/// 32-bit MurmurHash2, without its top bit, modulo the number of partitions.
pub fn partition_for_key(key: &[u8], partitions: u32) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const MIX: u32 = 0x5bd1_e995;
    let (words, rest) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(SEED ^ key.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(MIX);
        hash.wrapping_mul(MIX) ^ (word ^ word >> 24).wrapping_mul(MIX)
    });
    if !rest.is_empty() {
        let word = rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
        hash = (hash ^ word).wrapping_mul(MIX);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MIX);
    ((hash ^ hash >> 15) & 0x7fff_ffff) % partitions.max(1)
}

/// What all of one client's handles on a topic share, so that their appends keep one order.
pub(super) struct Partitions {
    name: String,
    id: TopicId,
    state: Mutex<State>,
}

struct State {
    found: Found,
    found_at: Instant,
    /// Each is started when it is first used.
    logs: Vec<Option<Arc<LogSession>>>,
    /// The partition for entries without a key, and how many bytes it has had.
    sticky: (u32, usize),
}

impl State {
    fn update(&mut self, found: Found) {
        if found.id == self.found.id && found.leaders.len() >= self.logs.len() {
            self.logs.resize(found.leaders.len(), None);
            self.logs.iter().flatten().for_each(|log| log.route.scope.learn(&found));
            self.found = found;
        }
    }

    fn choose(&mut self, record: &Record<'_>) -> u32 {
        let count = self.logs.len().max(1) as u32;
        if let Some(key) = record.key_bytes() {
            return partition_for_key(key, count);
        }
        if self.sticky.1 >= STICKY_BYTES {
            self.sticky = (self.sticky.0 % count + 1, 0);
        }
        // An empty entry takes room too.
        self.sticky.1 += record.bytes().max(16);
        self.sticky.0 % count
    }
}

/// Where an entry was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placed {
    /// The partition.
    pub partition: u32,
    /// Its offset there.
    pub offset: Offset,
}

/// A submitted append to a topic. It is to [`Placed`] what a [`Ticket`] is to its offsets.
#[derive(Debug)]
pub struct TopicTicket {
    partition: u32,
    ticket: Ticket,
}

impl TopicTicket {
    /// The partition that the entry goes to.
    pub fn partition(&self) -> u32 {
        self.partition
    }

    /// Blocks until the append is acknowledged or has failed.
    pub fn wait(self) -> Result<Placed> {
        block_on(self)
    }

    /// Blocks for at most `timeout`. After `None` the append goes on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<Placed>> {
        block_on_timeout(self, timeout)
    }
}

impl Future for TopicTicket {
    type Output = Result<Placed>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let partition = self.partition;
        Pin::new(&mut self.ticket)
            .poll(cx)
            .map_ok(|offsets| Placed { partition, offset: offsets.start })
    }
}

/// A named set of logs, its *partitions*. It uses its client's connections, and closes with it.
///
/// Entries of one key go to one partition, and are stored there once each, in the order of their
/// submission. There is no order across partitions, and a batch is atomic only within one: append
/// it through [`Self::partition`].
///
/// It stays with the topic that it was opened on. Once that is deleted, calls fail as `NotALog`,
/// also if another is made under its name.
#[derive(Clone)]
pub struct Topic {
    pub(super) client: Client,
    partitions: Arc<Partitions>,
}

impl std::fmt::Debug for Topic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Topic").field(&self.name()).finish()
    }
}

impl Drop for Topic {
    fn drop(&mut self) {
        // After a fork nothing may be woken or shut: it is the parent's.
        if self.client.session.executor.process.is_forked() {
            std::mem::forget(self.partitions.clone());
        }
    }
}

impl Topic {
    pub(super) fn new(client: Client, name: String, found: Found) -> Self {
        let mut topics = client.session.topics.lock();
        let partitions = match topics.get(&name).filter(|known| known.id == found.id).cloned() {
            Some(known) => {
                known.state.lock().update(found);
                known
            }
            None => {
                let (id, logs) = (found.id, vec![None; found.leaders.len()]);
                let state =
                    State { found, found_at: Instant::now(), logs, sticky: (fastrand::u32(..), 0) };
                let new = Arc::new(Partitions { name: name.clone(), id, state: state.into() });
                topics.insert(name, new.clone());
                new
            }
        };
        drop(topics);
        Self { client, partitions }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.partitions.name
    }

    pub(super) fn id(&self) -> TopicId {
        self.partitions.id
    }

    /// How many partitions it has, as far as this client knows.
    pub fn partitions(&self) -> u32 {
        self.partitions.state.lock().logs.len() as u32
    }

    pub(super) fn drops_applied(&self) -> bool {
        self.partitions.state.lock().found.drops_applied
    }

    /// One partition as its leader sees it, with where `epoch` ended.
    pub(super) async fn span(&self, index: u32, epoch: Epoch) -> Result<Span> {
        let (client, request) =
            (self.partition(index)?, TopicRequest::Span(self.id().log(index), epoch));
        let request = |_| Request::Topics(request.clone());
        client.log.route.call_leader_with(request, Manner::PLAIN, client.timeout).await?.unpack()
    }

    pub(super) fn addresses(&self) -> Vec<String> {
        self.partitions.state.lock().found.nodes.values().cloned().collect()
    }

    /// The same topic, with another time limit for the calls made through the result.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { client: self.client.with_timeout(timeout), partitions: self.partitions.clone() }
    }

    /// The same topic, with another acknowledgement level for appends through the result.
    #[must_use]
    pub fn with_ack(&self, ack: Ack) -> Self {
        Self { client: self.client.with_ack(ack), partitions: self.partitions.clone() }
    }

    /// One partition, with all that a log can do.
    pub fn partition(&self, index: u32) -> Result<Client> {
        self.client.session.check()?;
        self.client_of(&mut self.partitions.state.lock(), index)
    }

    fn client_of(&self, State { found, logs, .. }: &mut State, index: u32) -> Result<Client> {
        check_index(self.name(), index, logs.len() as u32)?;
        let session = &self.client.session;
        let log = logs[index as usize].get_or_insert_with(|| {
            let scope = Scope::partition(self.name().into(), index, Some(found));
            let hint = found.leaders[index as usize]
                .and_then(|(id, epoch)| Some((found.nodes.get(&id)?, epoch)));
            let route = session.own.route.beside(scope);
            hint.into_iter().for_each(|(address, epoch)| route.hint(address.clone(), epoch));
            session.open(route)
        });
        Ok(Client { log: log.clone(), session: session.clone(), ..self.client })
    }

    /// Appends one entry: by its key, or else to the partition whose batch is being filled.
    pub async fn append<'a>(&self, record: impl Into<Record<'a>>) -> Result<Placed> {
        self.submit(record).await?.await
    }

    /// Queues one entry, waiting only while the client's queue is full.
    pub async fn submit<'a>(&self, record: impl Into<Record<'a>>) -> Result<TopicTicket> {
        self.client.session.check()?;
        let record = record.into();
        let (partition, client) = {
            let mut state = self.partitions.state.lock();
            if state.found_at.elapsed() > REFRESH_EVERY {
                state.found_at = Instant::now();
                // It gets no answer once the client has closed, and must not keep that open.
                let (route, partitions, limit) =
                    (self.client.session.own.route.clone(), self.partitions.clone(), REFRESH_EVERY);
                self.client.session.executor.handle.spawn(async move {
                    let found = route
                        .call_any(TopicRequest::Find(partitions.name.clone()), false, limit)
                        .await;
                    found
                        .and_then(|it| it.unpack())
                        .map(|found| partitions.state.lock().update(found))
                });
            }
            let partition = state.choose(&record);
            (partition, self.client_of(&mut state, partition)?)
        };
        Ok(TopicTicket { partition, ticket: client.submit(record).await? })
    }

    /// Waits for the append that was submitted last to each partition, and fails if one of those
    /// fails. See [`Client::sync`].
    pub async fn sync(&self) -> Result<()> {
        self.client.session.check()?;
        let logs: Vec<_> = self.partitions.state.lock().logs.iter().flatten().cloned().collect();
        let sync = async |log| Client { log, ..self.client.clone() }.sync().await;
        join_all(logs.into_iter().map(sync)).await.into_iter().collect()
    }

    /// Learns of partitions that have been added.
    pub(super) async fn refresh(&self) -> Result<()> {
        let found = self.client.find(self.name()).await?;
        self.partitions.state.lock().update(found);
        Ok(())
    }

    /// Its settings, and each partition's leader, replicas and marks.
    pub fn describe(&self) -> Call<TopicStatus> {
        let topic = self.clone();
        self.client.spawn(|_| async move {
            let request = TopicRequest::Describe(topic.id(), topic.name().into());
            let mut status: TopicStatus =
                topic.client.call_any(request, false).await?.into_report()?;
            if status.partitions.len() > topic.partitions() as usize {
                topic.refresh().await?;
            }
            status.name = topic.name().into();
            status.settings = status
                .settings
                .iter()
                .map(|(name, value)| (printable(name), printable(value)))
                .collect();
            Ok(status)
        })
    }

    /// Joins a consumer group that reads this topic. See [`Client::consume`].
    pub fn consume(&self, group: &str, options: &ConsumerOptions) -> Call<Consumer> {
        let (topic, group, options) = (self.clone(), group.to_owned(), options.clone());
        self.client.spawn(|_| async move {
            topic.refresh().await?;
            Consumer::join(topic.client.clone(), group, vec![topic], options).await
        })
    }

    /// Reads every partition. The reader stops no earlier than each one's mark at this call.
    pub fn read(&self, start: TopicStart) -> Call<TopicReader> {
        let topic = self.clone();
        self.client.spawn(|_| TopicReader::open(topic, start))
    }
}

#[cfg(test)]
mod tests {
    use super::partition_for_key;

    /// The hashes are those that Apache Kafka's `Utils.murmur2` gives.
    #[test]
    fn keys_go_where_kafka_sends_them() {
        for (key, hash) in [
            ("21", -973_932_308_i32),
            ("foobar", -790_332_482),
            ("a-little-bit-long-string", -985_981_536),
            ("abc", 479_470_107),
        ] {
            assert_eq!(
                partition_for_key(key.as_bytes(), u32::MAX),
                hash.cast_unsigned() & 0x7fff_ffff
            );
        }
    }
}
