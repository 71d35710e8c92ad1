//! Waits for a future on the calling thread, without a runtime.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn unparker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

/// Polls `future` until it is ready, or gives `None` once `timeout` has passed.
pub fn park_for<F: Future>(future: F, timeout: Duration) -> Option<F::Output> {
    // With one waker for each thread, a future that is waited for in slices is told of it once.
    thread_local!(static WAKER: Waker = unparker());
    // A handle may be closed by a destructor that runs after the thread's locals have gone.
    let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| unparker());
    let (mut future, start) = (pin!(future), Instant::now());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        thread::park_timeout(timeout.checked_sub(start.elapsed())?);
    }
}
