//! Opening: which kind of target a name stands for, and the options of each kind.

use std::path::Path;
use std::sync::Arc;

use crate::aio::helpers::Helpers;
use crate::{Log, Result, aio, local};

/// Opens a target with the default [`Options`].
///
/// | target | is |
/// |---|---|
/// | `DIR` | a log in that directory, made if there is none |
/// | `tidelog://HOST:PORT[,HOST:PORT...]` | a cluster's default log, where one live member is enough |
/// | `tidelog://HOST:PORT[,HOST:PORT...]/TOPIC/N` | one partition of a topic |
/// | `s3://BUCKET/PREFIX`, `file:///PATH` | what a bucket holds of one log, read-only. A cluster's are at `PREFIX/TOPIC/N`. It needs the feature `bucket`. |
///
/// Any other name that looks like a network address is refused, unless it starts with `./` or
/// already holds a log.
pub fn open(target: impl AsRef<Path>) -> Result<Log> {
    Options::new().open(target)
}

/// How to open a target. Each kind of target takes its own part, and ignores the others.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    local: local::Options,
    #[cfg(feature = "replication")]
    cluster: crate::cluster::ClientOptions,
}

fn url(target: &Path) -> Option<&str> {
    target.to_str().filter(|text| local::is_url(text))
}

impl Options {
    /// The defaults: every append is durable, and nothing is ever deleted.
    pub fn new() -> Self {
        Self::default()
    }

    /// The options for a directory.
    pub fn local(mut self, options: local::Options) -> Self {
        self.local = options;
        self
    }

    /// The options for a cluster.
    #[cfg(feature = "replication")]
    pub fn cluster(mut self, options: crate::cluster::ClientOptions) -> Self {
        self.cluster = options;
        self
    }

    /// Opens a target, as [`open`] describes.
    pub fn open(&self, target: impl AsRef<Path>) -> Result<Log> {
        let target = target.as_ref();
        match url(target) {
            #[cfg(feature = "replication")]
            Some(url) => crate::kind::Client::connect(url, self.cluster.clone()).map(Log::from),
            #[cfg(not(feature = "replication"))]
            Some(url) => Err(crate::Error::new(
                crate::ErrorKind::InvalidInput,
                format!(
                    "{url:?} names a cluster, and this program was built without them: \
                     turn on tidelog's feature `replication`"
                ),
            )),
            None => {
                let options = self.local.clone();
                #[cfg(feature = "bucket")]
                let options = log_bucket::enable(options);
                match target.to_str().filter(|text| local::is_bucket_url(text)) {
                    Some(url) => options.open_bucket(url),
                    None => local::check_directory(target).and_then(|()| options.open(target)),
                }
                .map(Log::from)
            }
        }
    }

    /// As [`Self::open`], for async code.
    pub async fn open_async(&self, target: impl AsRef<Path>) -> Result<aio::Log> {
        let (options, target) = (self.clone(), target.as_ref().to_owned());
        #[cfg(feature = "replication")]
        if let Some(url) = url(&target) {
            // This client has a thread of its own, so it asks nothing of the caller's executor.
            let client = crate::kind::Client::unconnected(url, options.cluster)?;
            return client.as_async().reach().await.map(|()| Log::from(client).0);
        }
        Arc::<Helpers>::default().run(move || Ok(options.open(target)?.0)).await
    }
}
