//! A time limit that does not run out while a large message is making its way over a slow link.

use std::pin::pin;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

/// Runs out once `timeout` has passed both since its start and since the last progress.
pub(super) struct Deadline {
    timeout: Duration,
    began: Instant,
    moved_at: Mutex<Instant>,
}

impl Deadline {
    pub fn new(timeout: Duration) -> Self {
        let began = Instant::now();
        // Anything beyond a few decades counts as never.
        Self { timeout: timeout.min(Duration::from_secs(1 << 30)), began, moved_at: began.into() }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn on_progress(&self, at: Instant) {
        *self.moved_at.lock() = at.max(self.began);
    }

    /// Takes back the time that a failed attempt had earned, or retries could go on for ever.
    pub fn forget_progress(&self) {
        self.on_progress(self.began);
    }

    fn end(&self) -> Instant {
        *self.moved_at.lock() + self.timeout
    }

    pub fn has_passed(&self) -> bool {
        self.end() <= Instant::now()
    }

    /// The output of `work`, or `None` if time runs out first.
    pub async fn limit<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        loop {
            // Progress can be taken back, so the end is looked at again now and then.
            let next_look = self.end().min(Instant::now() + Duration::from_secs(1));
            match timeout_at(next_look, &mut work).await {
                Ok(output) => return Some(output),
                Err(_) if self.has_passed() => return None,
                Err(_) => {}
            }
        }
    }
}
