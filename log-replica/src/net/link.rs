//! The calling side of a connection that carries numbered requests and their answers.
//!
//! Requests leave in the order of the calls. Answers may come in any order. When the connection
//! ends, every call that is still open learns of it.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use log_segment::{Error, ErrorKind};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::Stream;
use super::frame::{self, Frames, Monitor, Outgoing};
use crate::runtime::Task;

struct Calls<A> {
    open: HashMap<u64, oneshot::Sender<A>>,
    last: u64,
    /// Why the connection ended.
    ended: Option<Error>,
    /// When an answer last came, or else when the connection was made.
    answered_at: Instant,
    moved_at: Option<Instant>,
}

impl<A: Send> Monitor for Mutex<Calls<A>> {
    fn on_progress(&self) {
        self.lock().moved_at = Some(Instant::now());
    }
}

pub(crate) struct Link<Q, A> {
    requests: mpsc::UnboundedSender<Outgoing<(u64, Q), ()>>,
    calls: Arc<Mutex<Calls<A>>>,
    _pump: Task,
}

impl<Q: Serialize + Send + 'static, A: DeserializeOwned + Send + 'static> Link<Q, A> {
    pub fn new(stream: Stream, address: &str, frame_limit: usize) -> Self {
        let (requests, mut queue) = mpsc::unbounded_channel();
        let (open, answered_at) = (HashMap::new(), Instant::now());
        let calls = Calls { open, last: 0, ended: None, answered_at, moved_at: None };
        let calls = Arc::new(Mutex::new(calls));
        let (address, shared) = (address.to_owned(), calls.clone());
        let pump = Task::spawn(async move {
            let (reader, writer) = tokio::io::split(stream);
            let mut frames = Frames::new(reader, frame_limit);
            let answers = async {
                while let Some(length) = frames.next_length().await? {
                    let (number, answer): (u64, A) = frames.body(length, &*shared).await?;
                    let mut calls = shared.lock();
                    calls.answered_at = Instant::now();
                    if let Some(caller) = calls.open.remove(&number) {
                        let _ = caller.send(answer);
                    }
                }
                Ok(())
            };
            let ended = tokio::select! {
                ended = answers => ended,
                ended = frame::write_all(writer, None, &mut queue, &*shared) => ended,
            };
            let cause = ended.map_or_else(|cause| cause.to_string(), |()| "it was closed".into());
            let message = format!("lost the connection to {address}: {cause}");
            let mut calls = shared.lock();
            calls.ended = Some(Error::new(ErrorKind::Unavailable, message));
            calls.open.clear();
        });
        Self { requests, calls, _pump: pump }
    }

    /// Sends the request now. An error from the answer leaves open whether it arrived.
    pub fn call(&self, request: Q) -> PendingAnswer<A> {
        let (caller, answer) = oneshot::channel();
        let mut calls = self.calls.lock();
        calls.last += 1;
        let number = calls.last;
        if calls.ended.is_none() {
            calls.open.insert(number, caller);
            let _ = self.requests.send(((number, request), ()));
        }
        PendingAnswer { answer, number, calls: self.calls.clone() }
    }

    /// When a message that is too large to pass at once last made progress, in either direction.
    pub fn moved_at(&self) -> Option<Instant> {
        self.calls.lock().moved_at
    }

    /// How long the other side has given no sign of life.
    pub fn silence(&self) -> Duration {
        let calls = self.calls.lock();
        calls.moved_at.map_or(calls.answered_at, |at| at.max(calls.answered_at)).elapsed()
    }

    pub fn is_open(&self) -> bool {
        !self.requests.is_closed() && self.calls.lock().ended.is_none()
    }

    pub async fn closed(&self) {
        self.requests.closed().await;
    }
}

impl<Q, A> Drop for Link<Q, A> {
    fn drop(&mut self) {
        self.calls.lock().open.clear();
    }
}

pub(crate) struct PendingAnswer<A> {
    answer: oneshot::Receiver<A>,
    number: u64,
    calls: Arc<Mutex<Calls<A>>>,
}

impl<A> Future for PendingAnswer<A> {
    type Output = Result<A, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.answer).poll(cx).map_err(|_| {
            let ended = self.calls.lock().ended.clone();
            ended.unwrap_or_else(|| Error::new(ErrorKind::Unavailable, "the connection was closed"))
        })
    }
}

impl<A> Drop for PendingAnswer<A> {
    fn drop(&mut self) {
        self.calls.lock().open.remove(&self.number);
    }
}
