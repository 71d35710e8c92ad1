//! The settings of the cluster's bucket.

use std::fmt;
use std::sync::Arc;

use log_segment::Result;
use log_segment::bucket::Prefix;

use super::invalid;
use super::topic::Shape;

/// Gives the prefix that a URL names. It makes no request.
pub type OpenPrefix = Arc<dyn Fn(&str) -> Result<Arc<dyn Prefix>> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct BucketSettings {
    pub url: Option<String>,
    pub open: Option<OpenPrefix>,
}

/// Leaves out the URL, which is not yet known to hold no password.
impl fmt::Debug for BucketSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.is_some().fmt(f)
    }
}

impl BucketSettings {
    pub(super) fn check(&self, topic_defaults: &Shape) -> Result<()> {
        Err(invalid(match self.url {
            None if topic_defaults.settings.is_in_bucket() => {
                "local_bytes and local_age in topic_defaults need --bucket URL"
            }
            Some(_) if self.open.is_none() => {
                "this node cannot use buckets: build with the Cargo feature `bucket`, and in Rust \
                 pass the config through `tidelog::bucket::enable`"
            }
            _ => return Ok(()),
        }))
    }
}
