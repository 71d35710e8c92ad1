//! The client and the node for programs without an async runtime.
//!
//! These run on threads of their own. In a forked child every call fails with `Forked`, and
//! dropping a handle leaves the parent's alone.
//!
//! To wait in slices, between checks for a signal say, start the call through `as_async()` and
//! use [`Call::wait_timeout`](crate::Call::wait_timeout) or
//! [`Ticket::wait_timeout`](crate::Ticket).

mod client;
mod consumer;
mod node;
mod topic;

pub use client::{Client, Cursor, Reader};
pub use consumer::Consumer;
pub use node::Node;
pub use topic::{Topic, TopicReader};

use std::time::Duration;

/// Blocks on a future of this crate for at most `timeout`.
///
/// Pass a pinned future by `&mut` to go on waiting for it later. A `submit` or a reader's `next`
/// can also just be dropped and called again.
#[doc(hidden)]
pub fn wait_timeout<F: Future>(future: F, timeout: Duration) -> Option<F::Output> {
    crate::runtime::block_on_timeout(future, timeout)
}

/// Defines methods that block on the [`Call`](crate::Call) of the same name.
macro_rules! waiting {
    ($owner:literal: $($name:ident($($arg:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[doc = concat!("Blocks on [`", $owner, "::", stringify!($name), "`].")]
        pub fn $name(&self, $($arg: $type),*) -> Result<$output> {
            self.0.$name($($arg),*).wait()
        }
    )*};
}
use waiting;
