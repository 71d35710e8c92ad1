//! An embeddable commit log, in one directory or replicated across a cluster. An acknowledged entry
//! is never lost, changed or reordered.
//!
//! ```
//! # let dir = tempfile::tempdir()?; std::env::set_current_dir(&dir)?;
//! let log = tidelog::open("orders")?; // or "tidelog://HOST:PORT"
//! let offset = log.append("deposit 100")?; // durable on return
//! for entry in log.read(offset..)? {
//!     println!("{:?}", entry?.value());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`open`] gives a [`Log`], which has the calls that every kind of target shares. [`aio`] has the
//! same for async code, on any executor.
//!
//! What only one kind has is in [`local`] (a directory's options, checkpoints, compaction and
//! repair) and in `cluster` (a client's options, nodes, state machines and changes of members).
//!
//! A cluster also holds topics, each a named set of logs. Its client makes and opens a `Topic`, and
//! `open("tidelog://HOST:PORT/TOPIC/3")` gives one partition as a [`Log`]. A `Consumer` shares a topic
//! with the other members of its group.
//!
//! | feature | |
//! |---|---|
//! | `replication` (default) | clusters and their topics. Without it there is no tokio, openraft or rustls, and a URL is refused. |
//! | `lz4`, `zstd`, `gzip`, `snappy` | the codecs, for a build without `replication`, which has them all |
//! | `bucket` | history in S3 or a directory: the module `bucket`, and such URLs in [`open`] |
//! | `kafka` | the module `kafka`, with which a node serves Kafka's clients |
//! | `etcd` | etcd as a cluster's coordinator; building it needs `protoc` |

pub mod aio;
#[cfg(feature = "bucket")]
pub mod bucket;
mod cursor;
mod kind;
mod log;
mod options;
mod reader;
mod ticket;

pub use cursor::Cursor;
pub use log::Log;
#[cfg(feature = "kafka")]
pub use log_kafka as kafka;
#[cfg(feature = "replication")]
pub use log_replica as cluster;
#[cfg(feature = "replication")]
pub use log_replica::{
    ConsumedEntry, ConsumerEvent, ConsumerOptions, GroupStart, OwnedPartition, Placed, TopicEntry,
    TopicOptions, TopicStart, TopicTicket,
    blocking::{Consumer, Topic, TopicReader},
};
pub use log_segment as local;
pub use log_segment::{
    Batch, Compression, Entry, Error, ErrorKind, Limits, Offset, OffsetRange, Producer, Record,
    Result, Retention, Stats,
};
pub use options::{Options, open};
pub use reader::Reader;
pub use ticket::Ticket;
