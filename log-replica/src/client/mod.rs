//! The client of a cluster.

mod admin;
mod consumer;
mod cursor;
mod deadline;
mod groups;
mod options;
mod pool;
mod queue;
mod reader;
mod route;
mod scope;
mod sender;
mod session;
mod source;
mod ticket;
mod topic;
mod topic_reader;
mod topics;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use log_core::{Batch, Limits, LogId, Offset, Record};
use log_segment::{Entry, Error, ErrorKind, OffsetRange, Result, Stats};

pub use self::admin::ClusterStatus;
pub use self::consumer::{ConsumedEntry, Consumer, ConsumerEvent, ConsumerOptions, OwnedPartition};
pub use self::cursor::Cursor;
use self::deadline::Deadline;
pub use self::groups::GroupStart;
pub use self::options::ClientOptions;
pub(crate) use self::pool::Local;
use self::pool::Pool;
use self::queue::{MERGED_BYTES, Payload};
pub use self::reader::Reader;
use self::reader::{AtMark, ReadTask};
use self::route::Route;
use self::scope::Scope;
use self::session::{LogSession, Session};
use self::ticket::Outcome;
pub use self::ticket::Ticket;
pub use self::topic::{Placed, Topic, TopicTicket, partition_for_key};
pub use self::topic_reader::{TopicEntry, TopicReader, TopicStart};
use crate::Call;
use crate::api::{ClientRequest, Response, unexpected};
use crate::net::address::Url;
use crate::net::tls::Credentials;
use crate::protocol::Ack;
use crate::runtime::{EventLoop, Executor, closed};

/// A connection to a cluster. It finds the leader, and follows it through failovers.
///
/// Appends through one client and its clones are stored once each, in the order of submission.
/// Reads go to any replica and see every committed append of this client. The futures can be
/// polled on any executor.
#[derive(Clone, Debug)]
pub struct Client {
    session: Arc<Session>,
    log: Arc<LogSession>,
    timeout: Duration,
    ack: Ack,
}

impl Client {
    /// Connects to `tidelog://HOST:PORT[,HOST:PORT...]`, where one live member is enough, even if
    /// no other can be reached from here. With `/TOPIC/N` after that, the client's log is that
    /// partition.
    ///
    /// The client runs on the tokio runtime that this is polled on, or else on a thread of its own.
    pub async fn connect(url: &str, options: ClientOptions) -> Result<Self> {
        let executor = tokio::runtime::Handle::try_current().ok().map(Executor::new);
        let client = Self::lazy(url, &options, executor)?;
        client.reach().await?;
        Ok(client)
    }

    /// A client that has not connected yet. Without an executor it starts a thread.
    pub(crate) fn lazy(
        url: &str,
        options: &ClientOptions,
        executor: Option<Executor>,
    ) -> Result<Self> {
        let Url { addresses, topic, partition } = Url::parse(url)?;
        let scope = match (topic, partition) {
            (Some(topic), Some(index)) => Scope::partition(topic, index, None),
            (Some(topic), None) => {
                let message = format!(
                    "{url:?} names a whole topic, and this needs one log: add /0 for its first \
                     partition, or connect to the cluster and open the topic {topic:?}"
                );
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            (None, _) => Scope::DefaultLog,
        };
        let route = Route::new(
            Pool::new(addresses, Credentials::load(&options.security)?, None).into(),
            scope,
        );
        Ok(match executor {
            Some(executor) => Self::new(route, options, executor, None),
            None => {
                let thread = EventLoop::start("tidelog-client")?;
                Self::new(route, options, thread.executor().clone(), Some(thread))
            }
        })
    }

    /// The client of a node in this process.
    pub(crate) fn local(
        local: Local,
        credentials: Arc<Credentials>,
        options: &ClientOptions,
        executor: Executor,
    ) -> Self {
        let pool = Pool::new(vec![local.address.clone()], credentials, Some(local));
        Self::new(Route::new(pool.into(), Scope::DefaultLog), options, executor, None)
    }

    fn new(
        route: Route,
        options: &ClientOptions,
        executor: Executor,
        thread: Option<EventLoop>,
    ) -> Self {
        let session = Arc::new(Session::new(route, options, executor, thread));
        Self { log: session.own.clone(), session, timeout: options.timeout, ack: options.ack }
    }

    fn spawn<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(Arc<Route>) -> F,
    ) -> Call<T> {
        let work = work(self.log.route.clone());
        let closing = self.session.closing.clone();
        Call::spawn(&self.session.executor, async move {
            let mut ended = closing.subscribe();
            tokio::select! {
                biased;
                _ = ended.wait_for(|closed| *closed) => Err(closed()),
                result = work => result,
            }
        })
    }

    fn ask_leader<T: Send + 'static>(
        &self,
        request: ClientRequest,
        read: fn(Response) -> Option<T>,
    ) -> Call<T> {
        let limit = self.timeout;
        self.spawn(|route| async move {
            read(route.call_leader(request, limit).await?).ok_or_else(unexpected)
        })
    }

    fn command(&self, request: ClientRequest) -> Call<()> {
        self.ask_leader(request, |_| Some(()))
    }

    /// Asks the leader, or any replica while there is none.
    fn ask_freshest<T: Send + 'static>(
        &self,
        request: ClientRequest,
        read: fn(Response) -> Option<T>,
    ) -> Call<T> {
        let limit = self.timeout;
        self.spawn(|route| async move {
            let deadline = Deadline::new(limit);
            let mut affinity = deadline.limit(route.freshest()).await.unwrap_or_default();
            read(route.call_replica(&mut affinity, &request, &deadline).await?)
                .ok_or_else(unexpected)
        })
    }

    /// Waits until any member answers. Connecting has done so once.
    pub fn reach(&self) -> Call<()> {
        let limit = self.timeout;
        self.spawn(|route| async move { route.within(limit, route.reach()).await })
    }

    /// The same client, with another time limit for the calls made through the result.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// The same client, with another acknowledgement level for appends through the result.
    #[must_use]
    pub fn with_ack(&self, ack: Ack) -> Self {
        Self { ack, ..self.clone() }
    }

    /// The sizes that the cluster takes.
    pub fn limits(&self) -> Limits {
        self.log.route.limits()
    }

    /// Appends one entry and returns its offset.
    pub async fn append<'a>(&self, record: impl Into<Record<'a>>) -> Result<Offset> {
        Ok(self.submit(record).await?.await?.start)
    }

    /// Appends a batch, whole or not at all. It may carry a producer or a condition.
    pub async fn append_batch(&self, batch: &Batch) -> Result<Range<Offset>> {
        self.submit_batch(batch).await?.await
    }

    /// Queues one entry, waiting only while the queue is full. If it is dropped before it has
    /// returned, nothing was queued.
    pub async fn submit<'a>(&self, record: impl Into<Record<'a>>) -> Result<Ticket> {
        self.enqueue(Payload::One(record.into())).await
    }

    /// Queues a batch, as [`Self::submit`] does an entry.
    pub async fn submit_batch(&self, batch: &Batch) -> Result<Ticket> {
        self.enqueue(Payload::Many(batch)).await
    }

    async fn enqueue(&self, payload: Payload<'_>) -> Result<Ticket> {
        self.session.check()?;
        let LogSession { queue, route, .. } = &*self.log;
        let limits = route.limits();
        match payload {
            Payload::One(record) => limits.check(&record)?,
            Payload::Many(batch) if batch.is_empty() => return Ok(self.settled_ticket()),
            Payload::Many(batch) => batch.check(&limits)?,
        }
        // The caller's thread does this for a large batch, so that the client's own stays free.
        let compressed = match payload {
            Payload::Many(batch) if batch.bytes() > MERGED_BYTES => {
                batch.compressed(route.scope.compression(queue.compression), &limits)?
            }
            _ => None,
        };
        let payload = compressed.as_ref().map_or(payload, Payload::Many);
        let room = match queue.room.try_take(payload.bytes()) {
            Some(room) => room,
            None => queue.room.take(payload.bytes()).await.ok_or_else(closed)?,
        };
        let (outcome, part) =
            queue.push(payload, self.ack, self.timeout, limits.batch_bytes, room)?;
        Ok(Ticket::new(outcome, part, self.session.clone()))
    }

    fn settled_ticket(&self) -> Ticket {
        let outcome = Outcome::new();
        outcome.settle(Ok(self.log.route.mark()));
        Ticket::new(outcome, 0..0, self.session.clone())
    }

    /// Waits for the append that was submitted last, and fails if that one fails. That vouches for
    /// the earlier ones only with [`ClientOptions::stop_on_error`]: without it, ask their tickets.
    pub async fn sync(&self) -> Result<()> {
        self.session.check()?;
        match self.log.queue.newest() {
            Some(outcome) => Ticket::new(outcome, 0..0, self.session.clone()).await.map(drop),
            None => Ok(()),
        }
    }

    /// Reads a range of offsets from any replica. An open start means the first offset.
    ///
    /// While the cluster has a leader, the reader stops no earlier than the mark at this call.
    /// Without one it reads as far as a replica knows the log to be committed.
    pub fn read(&self, range: impl OffsetRange) -> Call<Reader> {
        self.open_reader(range, false)
    }

    /// Like [`Self::read`], but sure to see every append acknowledged to anyone before this call.
    /// It needs a leader with a quorum.
    pub fn read_linearizable(&self, range: impl OffsetRange) -> Call<Reader> {
        self.open_reader(range, true)
    }

    fn open_reader(&self, range: impl OffsetRange, confirm: bool) -> Call<Reader> {
        let (from, end) = range.bounds();
        let (client, timeout) = (self.clone(), self.timeout);
        self.spawn(|route| async move {
            if confirm {
                client.high_watermark().await?;
            }
            let affinity = route.first_choice();
            let fetch = ReadTask { route, from, end, at_mark: AtMark::Stop, timeout };
            Reader::new(client, end, fetch.run(affinity).await?, confirm)
        })
    }

    /// The entry at `offset`, or `None` if it is not committed yet or was compacted away.
    pub fn get(&self, offset: impl Into<Offset>) -> Call<Option<Entry>> {
        let offset: Offset = offset.into();
        let reader = self.read(offset..offset + 1);
        self.spawn(|_| async move { reader.await?.next().await.transpose() })
    }

    /// The offset to read from so as to skip no entry of this time, in Unix milliseconds, or later.
    pub fn offset_at(&self, time: i64) -> Call<Offset> {
        self.ask_freshest(ClientRequest::OffsetAt(time), |response| match response {
            Response::Offset(offset) => Some(offset),
            _ => None,
        })
    }

    /// The offset after the last committed entry, confirmed with a quorum. It never goes back.
    pub fn high_watermark(&self) -> Call<Offset> {
        let limit = self.timeout;
        self.spawn(|route| async move {
            let Response::Offset(mark) =
                route.call_leader(ClientRequest::ConfirmMark, limit).await?
            else {
                return Err(unexpected());
            };
            route.raise_mark(mark);
            Ok(mark)
        })
    }

    /// The first offset that can be read.
    pub fn first_offset(&self) -> Call<Offset> {
        let stats = self.stats();
        self.spawn(|_| async move { Ok(stats.await?.first_offset) })
    }

    /// The offset that the next append would get.
    pub fn next_offset(&self) -> Call<Offset> {
        let stats = self.stats();
        self.spawn(|_| async move { Ok(stats.await?.next_offset) })
    }

    /// The log's identity.
    pub fn id(&self) -> Call<LogId> {
        if self.log.route.scope.is_partition() {
            let nothing =
                ClientRequest::Read { from: Some(Offset::MAX), max_bytes: 1, mark: Offset(0) };
            return self.ask_freshest(nothing, |response| match response {
                Response::Chunk(chunk) => Some(chunk.log),
                _ => None,
            });
        }
        let reachable = self.stats();
        self.spawn(|route| async move {
            reachable.await?;
            route.pool.cluster().map(|cluster| cluster.log).ok_or_else(unexpected)
        })
    }

    /// The sequence number of this producer's last committed batch, if the log remembers it.
    pub fn last_sequence(&self, producer: u64) -> Call<Option<u64>> {
        self.ask_leader(ClientRequest::LastSequence(producer), |response| match response {
            Response::Number(sequence) => Some(sequence),
            _ => None,
        })
    }

    /// The marks, size and segments of the leader's copy, or of any while there is no leader.
    pub fn stats(&self) -> Call<Stats> {
        self.ask_freshest(ClientRequest::Stats, |response| match response {
            Response::Stats(stats) => Some(*stats),
            _ => None,
        })
    }

    /// The cursor of this name, which need not exist yet.
    pub fn cursor(&self, name: &str) -> Result<Cursor> {
        log_segment::Cursor::check_name(name)?;
        Ok(Cursor { client: self.clone(), name: name.to_owned() })
    }

    /// Every cursor, in order of name.
    pub fn cursors(&self) -> Call<Vec<(String, Offset)>> {
        self.ask_leader(ClientRequest::Cursors, |response| match response {
            Response::Cursors(cursors) => Some(cursors),
            _ => None,
        })
    }

    /// Closes this client and its clones at once. Calls under way fail as `Closed`, and appends
    /// already sent as `OutcomeUnknown`; [`Self::sync`] first lets them finish.
    ///
    /// Its topics close with it. A client that came from [`Topic::partition`] closes only so.
    pub fn close(&self) {
        if Arc::ptr_eq(&self.log, &self.session.own) {
            self.session.close();
        }
    }
}
