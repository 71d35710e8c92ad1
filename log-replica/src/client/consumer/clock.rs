//! A consumer's time. It checks its lease for every entry, and reading the exact time for that would
//! take a sixth of its speed.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A clock that is cheap to read, and how far it may trail the exact one: a tick of the kernel.
#[cfg(target_os = "linux")]
const COARSE: (ClockId, Duration) = (ClockId::MonotonicCoarse, Duration::from_millis(10));
#[cfg(not(target_os = "linux"))]
const COARSE: (ClockId, Duration) = (ClockId::Monotonic, Duration::ZERO);

#[inline]
fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

pub(super) fn now() -> Duration {
    read(ClockId::Monotonic)
}

/// No earlier than [`now`], so a lease that holds at this time holds now.
#[inline]
pub(super) fn now_at_the_latest() -> Duration {
    read(COARSE.0) + COARSE.1
}
