//! Keeps a log's history in a bucket, where it can be read without the log.
//!
//! ```
//! use log_segment::Options;
//!
//! # let (dir, folder) = (tempfile::tempdir()?, tempfile::tempdir()?);
//! # let url = format!("file://{}/orders", folder.path().display());
//! let options = Options::new().bucket(&url).local_bytes(10 << 30); // or "s3://BUCKET/PREFIX"
//! let log = log_bucket::enable(options).open(&dir)?;
//! log.append(b"deposit 100")?;
//! log.close()?;
//!
//! let entry = log_bucket::open(&url)?.get(0)?.unwrap();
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
mod place;
mod prefix;
mod publisher;

use std::sync::Arc;

use log_segment::{Log, Options, Result};

/// These are for the project's own crates and tests. Unstable.
#[doc(hidden)]
pub use self::{
    archive::Archive,
    bucket::Bucket,
    catalog::fuzz_catalog,
    objects::{Objects, Version},
    publisher::Publisher,
};
use crate::place::Place;

/// Lets the logs that `options` open use buckets. The endpoint and the credentials of S3 come from
/// the `AWS_*` variables.
pub fn enable(options: Options) -> Options {
    options.open_tier(Arc::new(|url| Ok(Arc::new(Place::new(Bucket::open(url)?)))))
}

/// As [`enable`], with these in place of the `AWS_*` variables, under the same names.
pub fn enable_with(
    options: Options,
    settings: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
) -> Options {
    let settings = Vec::from_iter(settings.into_iter().map(|(name, it)| (name.into(), it.into())));
    options.open_tier(Arc::new(move |url| {
        Ok(Arc::new(Place::new(Bucket::open_with(url, settings.clone())?)))
    }))
}

/// Opens what the bucket at `url` holds of one log, read-only. It looks for news every two seconds
/// while it is used.
pub fn open(url: &str) -> Result<Log> {
    enable(Options::new()).open_bucket(url)
}

/// Has the logs that `options` open use `bucket`, whatever URL they name. Unstable.
#[doc(hidden)]
pub fn enable_on(options: Options, bucket: Bucket) -> Options {
    options.open_tier(Arc::new(move |_| Ok(Arc::new(Place::new(bucket.clone())))))
}
