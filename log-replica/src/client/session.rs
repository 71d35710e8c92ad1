//! What the clones of a client share, and what it has for each log that it uses.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use log_segment::Result;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::ClientOptions;
use super::queue::SendQueue;
use super::route::{Affinity, Route};
use super::sender::AppendSender;
use super::topic::Partitions;
use crate::runtime::{EventLoop, Executor, closed};

/// A client's part in one log.
pub(super) struct LogSession {
    pub route: Arc<Route>,
    pub queue: Arc<SendQueue>,
    pub source: Arc<Mutex<Affinity>>,
    sender: AbortHandle,
}

/// Stops a queue when its sender is gone, as it is with the caller's runtime. Only the sender
/// times appends out, so they would wait for ever.
struct Served(Arc<SendQueue>);

impl Drop for Served {
    fn drop(&mut self) {
        self.0.stop(closed());
    }
}

impl LogSession {
    fn start(
        route: Route,
        queue: SendQueue,
        executor: &Executor,
        closing: &watch::Sender<bool>,
    ) -> Arc<Self> {
        let (route, queue, mut ended) = (Arc::new(route), Arc::new(queue), closing.subscribe());
        let (sender, served) =
            (AppendSender::run(route.clone(), queue.clone()), Served(queue.clone()));
        let sender = executor.handle.spawn(async move {
            let _served = served;
            tokio::select! {
                biased;
                () = sender => {}
                _ = ended.wait_for(|closed| *closed) => {}
            }
        });
        Arc::new(Self { route, queue, source: Arc::default(), sender: sender.abort_handle() })
    }
}

impl Drop for LogSession {
    fn drop(&mut self) {
        self.sender.abort();
    }
}

/// It closes with the last clone of its client.
pub(super) struct Session {
    pub executor: Executor,
    /// The log that the client's URL names.
    pub own: Arc<LogSession>,
    /// The topics that it has opened, by name.
    pub topics: Mutex<HashMap<String, Arc<Partitions>>>,
    /// The way to the coordinator of the consumer groups, once it is known.
    pub groups: Mutex<Option<Arc<Route>>>,
    /// Ends the work that is under way.
    pub closing: watch::Sender<bool>,
    /// The same fact, cheap enough to check for every entry.
    closed: AtomicBool,
    _thread: Option<EventLoop>,
}

impl Session {
    pub fn new(
        route: Route,
        options: &ClientOptions,
        executor: Executor,
        thread: Option<EventLoop>,
    ) -> Self {
        let queue = SendQueue::new(options);
        let (closing, (topics, groups, closed)) = (watch::Sender::new(false), Default::default());
        let own = LogSession::start(route, queue, &executor, &closing);
        Self { executor, own, topics, groups, closing, closed, _thread: thread }
    }

    /// Starts to use another log, over the same connections and within the same limit on bytes.
    pub fn open(&self, route: Route) -> Arc<LogSession> {
        LogSession::start(route, self.own.queue.beside(), &self.executor, &self.closing)
    }

    pub fn check(&self) -> Result<()> {
        self.executor.process.check()?;
        if self.closed.load(Ordering::Relaxed) { Err(closed()) } else { Ok(()) }
    }

    pub fn close(&self) {
        if !self.executor.process.is_forked() {
            self.closed.store(true, Ordering::Relaxed);
            self.closing.send_replace(true);
            self.own.queue.stop(closed());
            self.own.queue.room.close();
            self.own.route.pool.disconnect();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.close();
        if self.executor.process.is_forked() {
            // After a fork nothing may be woken or shut: it is the parent's.
            std::mem::forget((
                self.own.clone(),
                std::mem::take(self.topics.get_mut()),
                self.groups.get_mut().take(),
                self.closing.clone(),
            ));
        }
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for LogSession {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LogSession").finish_non_exhaustive()
    }
}
