//! Keeps the topics' history in the cluster's bucket.
//!
//! | part | does |
//! |---|---|
//! | `deed` | finds out whether the prefix is this cluster's; lists the topics there, and deletes them |
//! | `uploads` | has each leader publish, and each replica evict |
//! | `restore` | brings the topics back into a new cluster |

mod deed;
pub(super) mod restore;
pub(super) mod uploads;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use log_segment::bucket::Prefix;
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::driver::Driver;
use crate::Config;
use crate::node::host::Host;
use crate::runtime::unblock;
use crate::topics::{LogKey, NodeReport};

/// How a node stands with its bucket.
pub(in crate::node) struct Bucket {
    pub(super) prefix: Arc<dyn Prefix>,
    state: Mutex<State>,
    /// Has the deed read again.
    doubt: Notify,
}

#[derive(Default)]
struct State {
    /// The deed's id and generation, while the prefix is known to be this cluster's.
    deed: Option<(u64, u64)>,
    /// Why the deed could not be read or kept, the last time.
    deed_error: Option<Error>,
    /// The bytes that the bucket lacks, of each partition that this node leads.
    lag: BTreeMap<LogKey, u64>,
    failures: BTreeMap<LogKey, Error>,
}

impl Bucket {
    /// Opens the config's bucket, if it has one. A wrong one is refused only while the node has no
    /// topics: after that, taking appends comes first.
    pub async fn open(config: &Config) -> Result<Option<Self>> {
        let (Some(url), Some(open)) = (config.bucket.url.clone(), config.bucket.open.clone())
        else {
            return Ok(None);
        };
        let folder = config.dir.join(super::FOLDER);
        let prefix = unblock(move || {
            let prefix = open(&url)?;
            match (!folder.is_dir()).then(|| prefix.read()) {
                Some(Err(error)) if error.kind() != ErrorKind::Unavailable => Err(error),
                _ => Ok(prefix),
            }
        });
        Ok(Some(Self { prefix: prefix.await?, state: Mutex::default(), doubt: Notify::new() }))
    }

    fn generation(&self) -> Option<u64> {
        self.state.lock().deed.map(|(_, generation)| generation)
    }

    /// What two nodes have in common only if they see the same objects.
    fn identity(&self) -> Option<(String, u64)> {
        self.state.lock().deed.map(|(id, _)| (self.prefix.url(), id))
    }

    /// Adds the bucket's figures.
    pub(super) fn report(&self, report: &mut NodeReport) {
        let state = self.state.lock();
        report.bucket = Some(self.prefix.url());
        report.deed = state.deed.map(|(id, _)| id);
        report.bucket_lag_bytes = state.lag.values().sum();
        report.bucket_failures = state.failures.len() + usize::from(state.deed_error.is_some());
        let error = state.deed_error.iter().chain(state.failures.values()).next();
        report.bucket_error = error.map(Error::to_string);
    }
}

/// The node's bucket, for something that cannot do without.
pub(super) fn require<'a>(host: &'a Host, what: &str) -> Result<&'a Bucket> {
    host.topics.bucket.as_ref().ok_or_else(|| {
        let id = host.config.protocol.id;
        let message =
            format!("{what} needs a bucket, and node {id} has none: start it with --bucket");
        Error::new(ErrorKind::InvalidInput, message)
    })
}

pub(super) async fn run(host: &Host, driver: &Arc<Driver>) -> ! {
    let Some(bucket) = &host.topics.bucket else {
        match std::future::pending::<Infallible>().await {}
    };
    tokio::select! {
        never = deed::keep(host, driver, bucket) => never,
        never = uploads::run(host, driver, bucket) => never,
    }
}
