//! History in a bucket. A log that is opened through [`Options`](crate::Options) needs nothing from
//! here: name its [bucket](local::Options::bucket) there.
//!
//! ```
//! # let dir = tempfile::tempdir()?; std::env::set_current_dir(&dir)?;
//! # let url = format!("file://{}/history", dir.path().display());
//! let options = tidelog::local::Options::new().bucket(&url).local_bytes(10 << 30);
//! let log = tidelog::Options::new().local(options).open("events")?;
//! log.append("deposit 100")?;
//! log.close()?;
//!
//! assert_eq!(tidelog::open(&url)?.high_watermark()?, tidelog::Offset(1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use crate::local;

/// Lets the node of this config use a bucket. It does so only if it is given one, by
/// [`Config::bucket`](crate::cluster::Config::bucket) or the setting `bucket`.
#[cfg(feature = "replication")]
pub fn enable(config: crate::cluster::Config) -> crate::cluster::Config {
    use std::sync::Arc;
    config.open_bucket(Arc::new(|url| Ok(Arc::new(log_bucket::Bucket::open(url)?))))
}

/// Lets what is done with `options` use a log's bucket, as [`local::repair`] does to mend it.
pub fn enable_local(options: local::Options) -> local::Options {
    log_bucket::enable(options)
}
