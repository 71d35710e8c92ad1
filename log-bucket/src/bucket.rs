//! A place in a bucket.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Result};
use url::Url;

use crate::cache::Cache;
use crate::objects::{Directory, Objects, Version};

#[derive(Debug)]
struct Shared {
    objects: Arc<dyn Objects>,
    cache: Cache,
    is_checked: AtomicBool,
}

/// A prefix in a bucket. Its clones, and the places below it, share connections and a cache.
#[derive(Clone, Debug)]
pub struct Bucket {
    shared: Arc<Shared>,
    /// Empty, or it ends with a `/`.
    prefix: String,
    /// For messages. It ends with a `/`.
    url: String,
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url.trim_end_matches('/'))
    }
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Bucket {
    /// Opens `s3://BUCKET/PREFIX` or `file:///PATH`. The endpoint and the credentials of S3 come from
    /// the `AWS_*` variables. A directory, or else its parent, must exist: name one at least two
    /// levels below a mount point, so that a missing mount is noticed. It makes no request.
    pub fn open(url: &str) -> Result<Self> {
        let variables = std::env::vars_os()
            .filter_map(|(name, it)| name.into_string().ok().zip(it.into_string().ok()));
        Self::open_with(url, variables.filter(|(name, _)| name.starts_with("AWS_")))
    }

    /// As [`Self::open`], with these in place of the `AWS_*` variables.
    pub fn open_with(
        url: &str,
        settings: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self> {
        // No message shows the URL before it is known to hold no password.
        let wrong = || {
            invalid("a bucket is s3://BUCKET/PREFIX or file:///PATH, with no user, port, ? or #")
        };
        let parsed = Url::parse(url).map_err(|_| wrong())?;
        if parsed.authority().contains(['@', ':']) || parsed.query().or(parsed.fragment()).is_some()
        {
            return Err(wrong());
        }
        let (objects, root, prefix): (Arc<dyn Objects>, String, String) =
            match (parsed.scheme(), parsed.host_str()) {
                #[cfg(feature = "s3")]
                ("s3", Some(name)) => {
                    let store = crate::objects::S3::new(name, settings.into_iter())?;
                    (Arc::new(store), format!("s3://{name}"), parsed.path().to_owned())
                }
                ("file", None) => {
                    let path = parsed.to_file_path().map_err(|()| wrong())?;
                    let (root, name) = match (path.is_dir(), path.parent(), path.file_name()) {
                        (false, Some(parent), Some(name)) => {
                            (parent, name.to_str().ok_or_else(wrong)?)
                        }
                        _ => (&*path, ""),
                    };
                    let root_url = Url::from_file_path(root).map_err(|()| wrong())?;
                    (Arc::new(Directory(root.into())), root_url.into(), name.to_owned())
                }
                _ => {
                    return Err(if cfg!(feature = "s3") {
                        wrong()
                    } else {
                        (drop(settings), invalid(NO_S3)).1
                    });
                }
            };
        let mut parts = prefix.split('/').filter(|part| !part.is_empty());
        parts.try_fold(Self::over(objects, &root), |bucket, part| bucket.below(part))
    }

    /// Uses another kind of store. `name` is for messages.
    pub fn over(objects: Arc<dyn Objects>, name: &str) -> Self {
        let shared =
            Arc::new(Shared { objects, cache: Cache::default(), is_checked: false.into() });
        Self { shared, prefix: String::new(), url: format!("{}/", name.trim_end_matches('/')) }
    }

    /// The place of this name within this one.
    pub fn below(&self, name: &str) -> Result<Self> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-=".contains(&byte);
        if matches!(name, "" | "." | "..") || !name.bytes().all(is_allowed) {
            return Err(invalid(format!(
                "{name:?} cannot be part of a bucket's prefix: use letters, digits, \".\", \"_\", \"-\" and \"=\""
            )));
        }
        let (prefix, url) = (format!("{}{name}/", self.prefix), format!("{}{name}/", self.url));
        Ok(Self { shared: self.shared.clone(), prefix, url })
    }

    /// The store that it is in.
    pub fn objects(&self) -> &Arc<dyn Objects> {
        &self.shared.objects
    }

    /// The key in that store of the object of this name.
    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(crate) fn url_of(&self, name: &str) -> String {
        format!("{}{name}", self.url)
    }

    pub(crate) fn cache(&self) -> &Cache {
        &self.shared.cache
    }

    /// As [`Objects::put_if`], for bytes that no other writer has. A request that was repeated can
    /// fail its condition because its first attempt has succeeded.
    pub(crate) fn put_unique(
        &self,
        name: &str,
        bytes: Bytes,
        expected: Option<&Version>,
    ) -> Result<Option<Version>> {
        let (objects, key) = (self.objects(), self.key(name));
        if let Some(version) = objects.put_if(&key, bytes.clone(), expected)? {
            return Ok(Some(version));
        }
        match objects.get(&key)? {
            // S3 also refuses a write while another of the same key is under way.
            stored if stored.as_ref().map(|it| &it.1) == expected => {
                let message = format!(
                    "the store has refused a write of {}, which has not changed",
                    self.url_of(name)
                );
                Err(Error::new(ErrorKind::Unavailable, message))
            }
            stored => Ok(stored.filter(|(stored, _)| *stored == bytes).map(|it| it.1)),
        }
    }

    /// Fails if the store ignores conditions, so that two writers could both believe that they own a
    /// log. It tries that once.
    pub(crate) fn check_conditions(&self) -> Result<()> {
        if self.shared.is_checked.load(Ordering::Relaxed) {
            return Ok(());
        }
        let name = format!("probe-{:016x}", OsDisk.random());
        let (objects, key) = (self.objects(), self.key(&name));
        let first = self.put_unique(&name, "1".into(), None)?;
        let is_sound = first.is_some()
            && self.put_unique(&name, "2".into(), first.as_ref())?.is_some()
            && objects.put_if(&key, "3".into(), first.as_ref())?.is_none()
            && objects.put_if(&key, "4".into(), None)?.is_none();
        objects.delete(&key)?;
        self.shared.is_checked.store(is_sound, Ordering::Relaxed);
        is_sound.then_some(()).ok_or_else(|| {
            let message =
                format!("{self} does not honour If-Match and If-None-Match: use a store that does");
            Error::new(ErrorKind::Unsupported, message)
        })
    }
}

const NO_S3: &str =
    "this build takes only file:///PATH as a bucket: for S3, it needs the Cargo feature `s3`";
