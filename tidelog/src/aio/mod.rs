//! The same log for async code, on any executor. Each call means what the blocking one does.
//!
//! ```
//! # let dir = tempfile::tempdir()?; std::env::set_current_dir(&dir)?;
//! # tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
//! let log = tidelog::aio::open("orders").await?; // or "tidelog://HOST:PORT"
//! let offset = log.append("deposit 100").await?; // durable on return
//! let mut reader = log.read(offset..).await?;
//! while let Some(entry) = reader.next().await {
//!     println!("{:?}", entry?.value());
//! }
//! # Ok::<(), tidelog::Error>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Dropping a future stops the waiting, and what it began may still take effect. A reader loses no
//! entry that way.
//!
//! A cluster's client runs on a thread of its own. On a directory, the work is divided so:
//!
//! | calls | run |
//! |---|---|
//! | appends and submits | on the caller's thread until they are queued, which blocks only while the queue is full or a segment is being sealed. Concurrent appends share a sync. |
//! | reads, and the three offsets | on the caller's thread, which waits for the disk if the bytes are not cached. Entries that only a bucket has are fetched on another. |
//! | a wait for new entries | on no thread: the writer wakes the task. A read-only handle has one thread look at the directory while tasks wait, at most 20 ms apart. |
//! | all others | on a few threads that last only while there are such calls |

mod cursor;
pub(crate) mod helpers;
mod log;
mod reader;

pub use cursor::Cursor;
pub use log::Log;
#[cfg(feature = "replication")]
pub use log_replica::{Consumer, Topic, TopicReader};
pub use reader::Reader;

/// As [`crate::open`]. For options, see [`Options::open_async`](crate::Options::open_async).
pub async fn open(target: impl AsRef<std::path::Path>) -> crate::Result<Log> {
    crate::Options::new().open_async(target).await
}
