//! The answering side of a connection that carries numbered requests.
//!
//! A request takes its share of the limits before it is read and keeps it until its answer is
//! written. So a caller that floods, or stops reading, is no longer read from, and holds a
//! bounded amount of memory.

use std::io;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::Stream;
use super::frame::{self, Frames, Outgoing};

/// Unanswered requests on one connection.
const OPEN_REQUESTS: usize = 1024;
/// Requests up to this size do not wait for the shared budget, so a flood starves no status call.
const SMALL_BYTES: usize = 2048;
/// Bulky answers that are being prepared or written on one connection.
const BULKY_ANSWERS: usize = 2;

/// Bytes that may be in flight. One item larger than the whole passes alone.
#[derive(Clone, Debug)]
pub(crate) struct Budget {
    free: Arc<Semaphore>,
    total: u32,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let total = u32::try_from(bytes.clamp(1, Semaphore::MAX_PERMITS)).unwrap_or(u32::MAX);
        Self { free: Arc::new(Semaphore::new(total as usize)), total }
    }

    fn share(&self, bytes: usize) -> u32 {
        u32::try_from(bytes).unwrap_or(u32::MAX).min(self.total)
    }

    /// Waits in line. `None` once the budget is closed.
    pub async fn take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().acquire_many_owned(self.share(bytes)).await.ok()
    }

    pub fn try_take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().try_acquire_many_owned(self.share(bytes)).ok()
    }

    pub fn in_use(&self) -> usize {
        self.total as usize - self.free.available_permits()
    }

    pub fn close(&self) {
        self.free.close();
    }
}

type Held = [Option<OwnedSemaphorePermit>; 2];

/// The way back for the answer to one request.
pub(crate) struct Responder<A> {
    number: u64,
    answers: mpsc::UnboundedSender<Outgoing<(u64, A), Held>>,
    bulky: Arc<Semaphore>,
    held: Held,
    /// Given back with the answer and not after writing it, or a caller that reads nothing could
    /// keep what all callers share.
    _request_bytes: Option<OwnedSemaphorePermit>,
}

impl<A> Responder<A> {
    pub fn send(self, answer: A) {
        let _ = self.answers.send(((self.number, answer), self.held));
    }

    /// Waits until the connection has room for an answer that carries entries.
    pub async fn make_room(&mut self) {
        if self.held[1].is_none() {
            self.held[1] = self.bulky.clone().acquire_owned().await.ok();
        }
    }
}

/// Hands each request to `handle`, in order, until the connection ends.
pub(crate) async fn serve<Q: DeserializeOwned, A: Serialize>(
    stream: Stream,
    frame_limit: usize,
    budget: &Budget,
    mut handle: impl FnMut(Q, Responder<A>),
) -> io::Result<()> {
    let (reader, writer) = tokio::io::split(stream);
    let (answers, mut queue) = mpsc::unbounded_channel();
    let slots = Arc::new(Semaphore::new(OPEN_REQUESTS));
    let bulky = Arc::new(Semaphore::new(BULKY_ANSWERS));
    let requests = async {
        let mut frames = Frames::new(reader, frame_limit);
        while let Some(length) = frames.next_length().await? {
            let held = [slots.clone().acquire_owned().await.ok(), None];
            let _request_bytes =
                if length > SMALL_BYTES { budget.take(length).await } else { None };
            let (number, request) = frames.body(length).await?;
            let (answers, bulky) = (answers.clone(), bulky.clone());
            handle(request, Responder { number, answers, bulky, held, _request_bytes });
        }
        Ok(())
    };
    tokio::select! {
        ended = requests => ended,
        ended = frame::write_all(writer, None, &mut queue) => ended,
    }
}
