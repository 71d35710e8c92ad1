//! The answering side of a connection that carries numbered requests.
//!
//! A caller holds a bounded amount of memory, and cannot keep what others need:
//!
//! | while | a message counts against | which the caller can hold |
//! |---|---|---|
//! | it arrives | the connection's allowance, or else the buffers for requests | only while it sends |
//! | it is carried out | the bytes in flight | not at all: the node answers at its own pace |
//! | its answer leaves | the connection's allowance, or else the buffers for answers | only while it reads |
//!
//! A caller that floods is no longer read from. One that stalls is dropped as soon as another waits
//! for the buffers that it holds.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use log_segment::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::Stream;
use super::budget::{Budget, Buffers, Share};
use super::frame::{self, Frames, Monitor, Outgoing};

/// Unanswered requests on one connection.
const OPEN_REQUESTS: usize = 1024;
/// Requests up to this size do not wait for the bytes in flight, so a flood starves no status call.
const SMALL_BYTES: usize = 2048;
/// A message up to this size needs no share of the buffers. A client's merged appends fit.
pub(crate) const ALLOWANCE_BYTES: usize = 192 << 10;
/// While the buffers for answers are taken, readers get about this much at a time.
const SHORT_ANSWER_BYTES: usize = 32 << 10;
/// Bulky answers that are being prepared or written on one connection.
const BULKY_ANSWERS: usize = 2;

/// What all the connections of one service share.
#[derive(Clone, Debug)]
pub(crate) struct Budgets {
    /// The largest request.
    pub frame_bytes: usize,
    open_requests: usize,
    in_flight: Budget,
    requests: Buffers,
    pub answers: Buffers,
}

impl Budgets {
    pub fn new(frame_bytes: usize, in_flight: Budget) -> Self {
        // Two of the largest requests fit, so that one slow upload keeps no other waiting.
        let requests = Buffers::new(32 << 20, frame_bytes.saturating_mul(2));
        let answers = Buffers::new(32 << 20, 64 << 20);
        Self { frame_bytes, open_requests: OPEN_REQUESTS, in_flight, requests, answers }
    }

    /// The same budgets, for connections that carry the requests of many logs.
    pub fn for_many_logs(&self) -> Self {
        Self { open_requests: 16 * OPEN_REQUESTS, ..self.clone() }
    }

    /// Waits for the memory to receive or hold a request of this size.
    pub async fn room_for_request(&self, bytes: usize) -> Arriving {
        Arriving(match bytes > ALLOWANCE_BYTES {
            true => Some((self.requests.take(bytes).await, self.requests.clone())),
            false => None,
        })
    }

    /// Waits for the turn to carry out a request of this size.
    pub async fn turn_for_request(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        if bytes > SMALL_BYTES { self.in_flight.take(bytes).await } else { None }
    }

    /// The bytes of the requests that are not answered yet.
    pub fn in_flight_bytes(&self) -> usize {
        self.in_flight.in_use()
    }
}

/// What the requests of one connection share.
struct Connection {
    bulky: Arc<Semaphore>,
    answers: Buffers,
    /// Each answer that has a share of the buffers holds a clone.
    sharers: Arc<()>,
}

impl Monitor for Connection {
    const KEEP_BYTES: usize = 2 * SHORT_ANSWER_BYTES;

    fn is_in_the_way(&self) -> bool {
        Arc::strong_count(&self.sharers) > 1 && self.answers.is_contended()
    }
}

/// A request that is arriving, with the buffers that it has a share of.
pub(crate) struct Arriving(Option<(Share, Buffers)>);

impl Monitor for Arriving {
    const KEEP_BYTES: usize = ALLOWANCE_BYTES;

    fn is_in_the_way(&self) -> bool {
        self.0.as_ref().is_some_and(|(_, buffers)| buffers.is_contended())
    }
}

/// What an answer keeps until it has been written.
struct Held {
    _slot: Option<OwnedSemaphorePermit>,
    bulky: Option<OwnedSemaphorePermit>,
    share: Option<(Share, Arc<()>)>,
}

/// The way back for the answer to one request.
pub(crate) struct Responder<A> {
    number: u64,
    answers: mpsc::UnboundedSender<Outgoing<(u64, A), Held>>,
    connection: Arc<Connection>,
    held: Held,
    /// Given back with the answer and not after writing it, or a caller that reads nothing could
    /// keep what all callers share.
    _in_flight: Option<OwnedSemaphorePermit>,
}

impl<A> Responder<A> {
    pub fn send(self, answer: A) {
        let _ = self.answers.send(((self.number, answer), self.held));
    }

    /// Waits until the connection has room for an answer that carries entries.
    pub async fn make_room(&mut self) {
        if self.held.bulky.is_none() {
            self.held.bulky = self.connection.bulky.clone().acquire_owned().await.ok();
        }
    }

    /// Gets the bytes for this answer from `read`, as [`fill`] does.
    pub async fn fill<F: Future<Output = Result<Bytes>>>(
        &mut self,
        max_bytes: usize,
        read: impl Fn(usize) -> F,
    ) -> Result<Bytes> {
        let (bytes, share) = fill(&self.connection.answers, max_bytes, read, Bytes::len).await?;
        self.held.share = share.map(|share| (share, self.connection.sharers.clone()));
        Ok(bytes)
    }
}

/// Gets an answer from `read`, with the share of `buffers` that its `size` needs.
///
/// `read` takes the most that is wanted, and may give one batch that is larger. That size shows
/// only afterwards, so a batch without room is let go, and read again when its turn has come.
pub(crate) async fn fill<T, F: Future<Output = Result<T>>>(
    buffers: &Buffers,
    max_bytes: usize,
    read: impl Fn(usize) -> F,
    size: impl Fn(&T) -> usize,
) -> Result<(T, Option<Share>)> {
    let short = max_bytes.min(SHORT_ANSWER_BYTES);
    let mut wanted = if buffers.has_room(max_bytes) { max_bytes } else { short };
    let mut share = None;
    loop {
        let answer = read(wanted).await?;
        let length = size(&answer);
        if length <= ALLOWANCE_BYTES {
            return Ok((answer, None));
        }
        if let Some(share) = share.take().or_else(|| buffers.try_take(length)) {
            return Ok((answer, Some(share)));
        }
        drop(answer);
        if std::mem::replace(&mut wanted, short) == short {
            share = Some(buffers.take(length).await);
        }
    }
}

/// Hands each request to `handle`, in order, until the connection ends. Work that `handle` returns
/// ends before the next request is read.
pub(crate) async fn serve<Q: DeserializeOwned + Send + 'static, A: Serialize + Send + 'static>(
    stream: Stream,
    budgets: &Budgets,
    mut handle: impl FnMut(Q, Responder<A>) -> Option<BoxFuture<'static, ()>>,
) -> io::Result<()> {
    let (reader, writer) = tokio::io::split(stream);
    let (answers, mut queue) = mpsc::unbounded_channel();
    let slots = Arc::new(Semaphore::new(budgets.open_requests));
    let connection = Arc::new(Connection {
        bulky: Arc::new(Semaphore::new(BULKY_ANSWERS)),
        answers: budgets.answers.clone(),
        sharers: Arc::default(),
    });
    let requests = async {
        let mut frames = Frames::new(reader, budgets.frame_bytes);
        while let Some(length) = frames.next_length().await? {
            let _slot = slots.clone().acquire_owned().await.ok();
            let arriving = budgets.room_for_request(length).await;
            let (number, request) = frames.body(length, &arriving).await?;
            let _in_flight = budgets.turn_for_request(length).await;
            drop(arriving);
            let (answers, connection) = (answers.clone(), connection.clone());
            let held = Held { _slot, bulky: None, share: None };
            let responder = Responder { number, answers, connection, held, _in_flight };
            if let Some(work) = handle(request, responder) {
                work.await;
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = requests => ended,
        ended = frame::write_all(writer, None, &mut queue, &*connection) => ended,
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn requests_beyond_the_bytes_in_flight_wait_until_one_is_answered() {
        let (mut caller, stream) = tokio::io::duplex(1 << 20);
        let mut flood = Vec::new();
        for number in 0..20u64 {
            frame::encode(&(number, Bytes::from(vec![0; 10_000])), &mut flood).unwrap();
        }
        caller.write_all(&flood).await.unwrap();
        let budgets = Budgets::new(1 << 20, Budget::new(35_000));
        let open = parking_lot::Mutex::new(Vec::new());
        let served = serve(Box::new(stream), &budgets, |_: Bytes, responder: Responder<()>| {
            open.lock().push(responder);
            None
        });
        // Without tokio's limit on the work of one poll, a poll goes as far as the budget lets it.
        let mut served = Box::pin(tokio::task::unconstrained(served));
        for _ in 0..3 {
            assert!((&mut served).now_or_never().is_none());
            assert_eq!(open.lock().len(), 3);
            open.lock().remove(0).send(());
        }
    }
}
