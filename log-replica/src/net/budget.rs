//! Limits on the bytes that many connections hold together.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

/// Messages above this size have a pool of their own, so that they keep no ordinary one waiting.
const LARGE_BYTES: usize = 4 << 20;

/// Bytes that may be in flight, given out in order. One item larger than the whole passes alone.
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

/// Memory for messages that are crossing a socket, and so are held at the other side's pace.
///
/// The holder of a share may be a client that has stalled, and so may most of those who wait. In a
/// plain queue, a healthy newcomer would wait until each of them had been served and then dropped.
/// So the newest and the oldest waiter are served in turn.
#[derive(Clone, Debug)]
pub(crate) struct Buffers {
    ordinary: Arc<Mutex<Pool>>,
    large: Arc<Mutex<Pool>>,
}

#[derive(Debug)]
struct Pool {
    total: usize,
    free: usize,
    waiting: VecDeque<(usize, oneshot::Sender<Share>)>,
    is_newest_next: bool,
}

/// A part of [`Buffers`]. Dropping it gives it back.
#[derive(Debug)]
pub(crate) struct Share {
    pool: Arc<Mutex<Pool>>,
    bytes: usize,
}

impl Pool {
    fn new(total: usize) -> Arc<Mutex<Self>> {
        let waiting = VecDeque::new();
        Arc::new(Mutex::new(Self { total, free: total, waiting, is_newest_next: false }))
    }

    fn has_room(&self, bytes: usize) -> bool {
        self.waiting.is_empty() && bytes.min(self.total) <= self.free
    }
}

/// Serves the waiters whose turn it is, for as long as there is room.
fn grant(pool: &Arc<Mutex<Pool>>) {
    let mut state = pool.lock();
    state.waiting.retain(|(_, waiter)| !waiter.is_closed());
    let mut served = Vec::new();
    while let Some(newest) = state.waiting.len().checked_sub(1) {
        let turn = if state.is_newest_next { newest } else { 0 };
        let Some(left) = state.free.checked_sub(state.waiting[turn].0) else { break };
        (state.free, state.is_newest_next) = (left, !state.is_newest_next);
        served.extend(state.waiting.remove(turn));
    }
    // A share that nobody takes is dropped, which needs the lock.
    drop(state);
    for (bytes, waiter) in served {
        let _ = waiter.send(Share { pool: pool.clone(), bytes });
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.pool.lock().free += self.bytes;
        grant(&self.pool);
    }
}

impl Buffers {
    /// One message that is larger than its whole pool passes alone.
    pub fn new(ordinary_bytes: usize, large_bytes: usize) -> Self {
        Self { ordinary: Pool::new(ordinary_bytes), large: Pool::new(large_bytes) }
    }

    fn pool(&self, bytes: usize) -> &Arc<Mutex<Pool>> {
        if bytes > LARGE_BYTES { &self.large } else { &self.ordinary }
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.pool(bytes).lock().has_room(bytes)
    }

    pub fn try_take(&self, bytes: usize) -> Option<Share> {
        let pool = self.pool(bytes);
        let mut state = pool.lock();
        state.has_room(bytes).then(|| {
            let bytes = bytes.min(state.total);
            state.free -= bytes;
            Share { pool: pool.clone(), bytes }
        })
    }

    pub async fn take(&self, bytes: usize) -> Share {
        let (pool, (waiter, share)) = (self.pool(bytes), oneshot::channel());
        let total = pool.lock().total;
        pool.lock().waiting.push_back((bytes.min(total), waiter));
        grant(pool);
        share.await.expect("a waiter is dropped only once it has given up")
    }

    /// Whether anybody waits for memory that others hold.
    pub fn is_contended(&self) -> bool {
        let is_awaited =
            |pool: &Mutex<Pool>| pool.lock().waiting.iter().any(|it| !it.1.is_closed());
        is_awaited(&self.ordinary) || is_awaited(&self.large)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn newest_and_oldest_waiter_are_served_in_turn() {
        let buffers = Buffers::new(10, 10);
        let mut held = buffers.try_take(10).unwrap();
        let mut waiters: Vec<_> = (0..5).map(|n| (n, Box::pin(buffers.take(10)))).collect();
        assert!(waiters.iter_mut().all(|(_, waiter)| waiter.now_or_never().is_none()));
        let mut order = Vec::new();
        while buffers.is_contended() {
            drop(held);
            let mut polled = waiters.iter_mut().map(|(n, waiter)| (*n, waiter.now_or_never()));
            let (number, share) = polled.find(|(_, share)| share.is_some()).unwrap();
            held = share.unwrap();
            waiters.retain(|(n, _)| *n != number);
            order.push(number);
        }
        assert_eq!(order, [0, 4, 1, 3, 2]);
    }

    #[test]
    fn large_messages_leave_room_for_ordinary_ones_and_a_waiter_that_left_holds_nothing() {
        let buffers = Buffers::new(1 << 20, 8 << 20);
        let large = buffers.try_take(100 << 20).unwrap();
        assert!(buffers.take(5 << 20).now_or_never().is_none());
        assert!(buffers.try_take(1 << 20).is_some() && !buffers.is_contended());
        drop(large);
        assert!(buffers.try_take(8 << 20).is_some());
    }
}
