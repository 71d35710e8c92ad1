//! S3 through `object_store`, on a thread of its own.
//!
//! An object is written by one request, which takes up to 5 GiB, so there are no multipart uploads
//! to be left behind.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use log_segment::{Error, ErrorKind, ForkGuard, Result, park_for, spawn_thread};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{
    ClientConfigKey, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion,
};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::{Objects, Version};

/// A failed call is the caller's to repeat, so it is tried again only briefly here.
const RETRIES: usize = 3;

/// The default of 30 s for a request would never let a whole pack cross a slow link. So a call has
/// [`PATIENCE`], and more for each MiB that it is known to move.
const REQUEST_TIMEOUT: &str = "1h";
const PATIENCE: Duration = Duration::from_secs(30);
const PATIENCE_PER_MIB: Duration = Duration::from_secs(2);

pub(crate) struct S3 {
    name: String,
    store: Arc<AmazonS3>,
    runtime: Handle,
    process: ForkGuard,
    /// Dropping it ends the thread.
    _stop: oneshot::Sender<()>,
}

/// Leaves out the credentials.
impl std::fmt::Debug for S3 {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "s3://{}", self.name)
    }
}

type Stored<T> = object_store::Result<T>;

impl S3 {
    /// `settings` have the names of the `AWS_*` variables.
    pub fn new(name: &str, settings: impl Iterator<Item = (String, String)>) -> Result<Self> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs no cmake")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = AmazonS3Builder::new()
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), REQUEST_TIMEOUT)
            .with_retry(RetryConfig { max_retries: RETRIES, ..RetryConfig::default() });
        let known =
            settings.filter_map(|(name, it)| Some((name.to_ascii_lowercase().parse().ok()?, it)));
        let builder = known.fold(builder, |builder, (key, value)| builder.with_config(key, value));
        // Otherwise every request would fail, with no word of the cause.
        let value = |key| builder.get_config_value(&key);
        let endpoint = value(AmazonS3ConfigKey::S3Endpoint).or(value(AmazonS3ConfigKey::Endpoint));
        if endpoint.is_some_and(|it| it.starts_with("http://"))
            && value(AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp)).as_deref()
                == Some("false")
        {
            let message = format!(
                "the endpoint of s3://{name} has no TLS: use https://, or set AWS_ALLOW_HTTP=true"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let store = builder.with_bucket_name(name).build().map_err(|cause| {
            Error::new(ErrorKind::InvalidInput, format!("cannot use s3://{name}: {cause}"))
        })?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, (_stop, stopped)) = (runtime.handle().clone(), oneshot::channel::<()>());
        spawn_thread("tidelog-bucket", move || {
            let _ = runtime.block_on(stopped);
            runtime.shutdown_background();
        })?;
        Ok(Self {
            name: name.into(),
            store: store.into(),
            runtime: handle,
            process: ForkGuard::new(),
            _stop,
        })
    }

    fn call<T: Send + 'static, F: Future<Output = Stored<T>> + Send + 'static>(
        &self,
        action: &str,
        key: &str,
        bytes: u64,
        work: impl FnOnce(Arc<AmazonS3>, Path) -> F,
    ) -> Result<T> {
        self.process.check()?;
        let failed = |kind, cause: &dyn std::fmt::Display, advice: &str| {
            let cause = without_body(&cause.to_string()).replace(char::is_control, " ");
            Error::new(kind, format!("cannot {action} s3://{}/{key}{advice}: {cause}", self.name))
        };
        let path = Path::parse(key).map_err(|cause| failed(ErrorKind::InvalidInput, &cause, ""))?;
        let task = self.runtime.spawn(work(self.store.clone(), path));
        let (abort, patience) =
            (task.abort_handle(), PATIENCE + PATIENCE_PER_MIB * (bytes >> 20) as u32);
        let Some(ended) = park_for(tokio::task::unconstrained(task), patience) else {
            abort.abort();
            let cause = format!("no answer in {} s", patience.as_secs());
            return Err(failed(ErrorKind::Unavailable, &cause, ""));
        };
        ended.map_err(|cause| failed(ErrorKind::Io, &cause, ""))?.map_err(|cause| match cause {
            _ if is_no_bucket(&cause) => {
                failed(ErrorKind::InvalidInput, &cause, ", since there is no such bucket")
            }
            _ if is_denied(&cause) => failed(
                ErrorKind::InvalidInput,
                &cause,
                ", so check the AWS_* credentials and their rights",
            ),
            _ => failed(ErrorKind::Unavailable, &cause, ""),
        })
    }
}

/// Keeps only the code of S3's answer in an error's text. The rest can repeat a session token.
fn without_body(text: &str) -> String {
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
    format!("{}{}", text.split('<').next().unwrap_or_default(), code.unwrap_or_default())
}

/// `object_store` has the same error for this as for a missing object, so only S3's text tells.
fn is_no_bucket(error: &object_store::Error) -> bool {
    error.to_string().contains("NoSuchBucket")
}

/// For a listing, `object_store` has one error whatever the status, so again the text must tell.
fn is_denied(error: &object_store::Error) -> bool {
    use object_store::Error::{PermissionDenied, Unauthenticated};
    matches!(error, PermissionDenied { .. } | Unauthenticated { .. })
        || error.to_string().contains("status code: 403")
}

fn unless_missing<T>(result: Stored<T>) -> Stored<Option<T>> {
    match result {
        Err(error @ object_store::Error::NotFound { .. }) if !is_no_bucket(&error) => Ok(None),
        result => result.map(Some),
    }
}

impl Objects for S3 {
    fn get(&self, key: &str) -> Result<Option<(Bytes, Version)>> {
        self.call("read", key, 0, |store, path| async move {
            let Some(found) = unless_missing(store.get(&path).await)? else { return Ok(None) };
            let version = found.meta.e_tag.clone().unwrap_or_default();
            Ok(Some((found.bytes().await?, version)))
        })
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.call("read", key, range.end - range.start, |store, path| async move {
            match unless_missing(store.get_range(&path, range).await) {
                // It starts past the end.
                Err(error) if error.to_string().contains("InvalidRange") => Ok(Some(Bytes::new())),
                read => read,
            }
        })
    }

    fn put_if(
        &self,
        key: &str,
        bytes: Bytes,
        expected: Option<&Version>,
    ) -> Result<Option<Version>> {
        let update = |it: &Version| {
            PutMode::Update(UpdateVersion { e_tag: Some(it.clone()), version: None })
        };
        let mode = expected.map_or(PutMode::Create, update);
        self.call("write", key, bytes.len() as u64, |store, path| async move {
            use object_store::Error::{AlreadyExists, Precondition};
            match store.put_opts(&path, bytes.into(), mode.into()).await {
                Err(error @ (AlreadyExists { .. } | Precondition { .. }))
                    if !is_no_bucket(&error) =>
                {
                    Ok(None)
                }
                put => put.map(|put| Some(put.e_tag.unwrap_or_default())),
            }
        })
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        // A listing has a page for each thousand objects.
        self.call("list", folder, 64 << 20, |store, folder| async move {
            let found: Vec<_> = store.list(Some(&folder)).try_collect().await?;
            let name = |path: &Path| {
                let mut below = path.prefix_match(&folder)?;
                below.next().filter(|_| below.next().is_none()).map(|name| name.as_ref().to_owned())
            };
            Ok(found.iter().filter_map(|object| name(&object.location)).collect())
        })
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.call("delete", key, 0, |store, path| async move {
            unless_missing(store.delete(&path).await).map(drop)
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_error_keeps_only_the_code_of_the_answer() {
        let text = "400: <?xml?><Error><Code>ExpiredToken</Code><Token-0>secret</Token-0></Error>";
        assert_eq!(super::without_body(text), "400: ExpiredToken");
        assert_eq!(super::without_body("connection refused"), "connection refused");
    }
}
