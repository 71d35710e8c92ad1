//! Keeps a log's committed entries in a bucket, where they can be read without the log.
//!
//! ```
//! use log_bucket::{Archive, Bucket, Owner, Publisher};
//! use log_segment::{Log, Offset};
//!
//! # let (dir, folder) = (tempfile::tempdir()?, tempfile::tempdir()?);
//! # let url = format!("file://{}/orders", folder.path().display());
//! let log = Log::open(&dir)?;
//! log.append(b"deposit 100")?;
//!
//! let bucket = Bucket::open(&url)?; // or "s3://BUCKET/PREFIX"
//! let mut publisher = Publisher::claim(&bucket, &log, Owner::default())?;
//! while publisher.publish(&log)? {}
//!
//! let entry = Archive::open(&bucket)?.entries(Offset(0))?.next().unwrap()?;
//! assert_eq!(entry.value(), Some(&b"deposit 100"[..]));
//! # Ok::<(), log_segment::Error>(())
//! ```
//!
//! A log's place in a bucket holds packs, and a catalog that lists them without hole or overlap. An
//! entry counts as published once the catalog names its pack. Every call blocks.

mod archive;
mod bucket;
mod cache;
mod catalog;
mod objects;
mod publisher;

pub use archive::Archive;
pub use bucket::Bucket;
pub use catalog::Owner;
#[doc(hidden)]
pub use catalog::fuzz_catalog;
pub use objects::{Objects, Version};
pub use publisher::Publisher;
