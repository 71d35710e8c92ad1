//! etcd as the coordinator. A record is a key, and its version is the key's last revision.

mod members;
#[cfg(test)]
mod tests;

use std::time::Duration;

use bytes::Bytes;
use etcd_client::{
    Client, Compare, CompareOp, EventType, GetOptions, KeyValue, Txn, TxnOp, TxnOpResponse,
    WatchOptions, WatchStream,
};
use log_segment::{Error, ErrorKind, Result};

use self::members::Members;
use super::{Bookmark, Changes, Coordinator, Reply, Swap, Versioned};
use crate::config::EtcdAccess;
use crate::net::tls::Security;

/// A watch reads its record again this often. Behind a proxy its stream can outlive a restore of
/// etcd, and would then wait for a revision that is far ahead.
const REREAD_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct Etcd {
    members: Members,
    urls: String,
    /// The watch on a prefix, with the revision that it has reached. etcd serves a new watch of a
    /// past revision only every 100 ms, so it is kept between calls.
    following: parking_lot::Mutex<Option<(String, u64, WatchStream)>>,
}

impl std::fmt::Debug for Etcd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "etcd at {}", self.urls)
    }
}

fn record(found: Option<&KeyValue>) -> Versioned {
    found.map_or_else(Versioned::default, |found| {
        Versioned::new(found.mod_revision().cast_unsigned(), Bytes::copy_from_slice(found.value()))
    })
}

fn name_of(found: &KeyValue) -> String {
    String::from_utf8_lossy(found.key()).into()
}

impl Etcd {
    /// Connects lazily to a comma-separated list of URLs. With `https`, the `node`'s own TLS files
    /// stand in for those that `access` lacks.
    pub async fn with_access(urls: &str, node: &Security, access: &EtcdAccess) -> Result<Self> {
        let members = Members::new(urls, node, access).await?;
        Ok(Self { members, urls: urls.to_owned(), following: None.into() })
    }

    #[cfg(test)]
    pub async fn new(urls: &str, node: &Security) -> Result<Self> {
        Self::with_access(urls, node, &EtcdAccess::default()).await
    }

    async fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        self.members.call(call).await.map_err(|cause| self.failed(cause))
    }

    /// Waits until the record may have changed, at `revision` or later.
    async fn change_from(&self, name: &str, revision: i64) -> Result<()> {
        let options = Some(WatchOptions::new().with_start_revision(revision));
        let mut changes =
            self.call(|mut etcd| async move { etcd.watch(name, options).await }).await?;
        loop {
            match changes.message().await.map_err(|cause| self.failed(cause))? {
                Some(news) if !news.events().is_empty() => return Ok(()),
                // Compaction has dropped revisions that the watch had not reached.
                Some(news) if news.compact_revision() > 0 => return Ok(()),
                Some(news) if !news.canceled() => {}
                Some(news) => {
                    return Err(
                        self.failed(format!("it ended the watch: {}", news.cancel_reason()))
                    );
                }
                None => return Err(self.failed("it ended the watch")),
            }
        }
    }

    /// The records under a prefix, and the revision that they are of.
    async fn list_at(&self, prefix: &str) -> Result<(u64, Vec<(String, Versioned)>)> {
        let options = Some(GetOptions::new().with_prefix());
        let get = |etcd: Client| async move {
            etcd.kv_client().max_decoding_message_size(usize::MAX).get(prefix, options).await
        };
        let found = self.call(get).await?;
        let revision = found.header().map_or(0, |header| header.revision().cast_unsigned());
        Ok((revision, found.kvs().iter().map(|kv| (name_of(kv), record(Some(kv)))).collect()))
    }

    /// The next changes after a revision. `None` if etcd can no longer tell them.
    async fn changes_after(&self, prefix: &str, revision: u64) -> Result<Option<Changes>> {
        let kept = self.following.lock().take().filter(|it| (&*it.0, it.1) == (prefix, revision));
        let options =
            WatchOptions::new().with_prefix().with_start_revision(revision.cast_signed() + 1);
        let watch = |etcd: Client| async move {
            etcd.watch_client()
                .max_decoding_message_size(usize::MAX)
                .watch(prefix, Some(options))
                .await
        };
        let mut stream = match kept {
            Some((.., stream)) => stream,
            None => self.call(watch).await?,
        };
        loop {
            let Ok(news) = tokio::time::timeout(REREAD_EVERY, stream.message()).await else {
                let now = self.call(|mut etcd| async move { etcd.get(prefix, None).await }).await?;
                match now.header().is_some_and(|it| it.revision().cast_unsigned() >= revision) {
                    true => continue,
                    false => return Ok(None),
                }
            };
            // After a broken stream, etcd may be one that was restored.
            let Some(news) = news.ok().flatten().filter(|news| !news.canceled()) else {
                return Ok(None);
            };
            let events = || news.events().iter().filter_map(|it| Some((it.event_type(), it.kv()?)));
            if let Some(until) = events().map(|(_, kv)| kv.mod_revision().cast_unsigned()).max() {
                let change =
                    |(kind, kv)| (name_of(kv), record(Some(kv).filter(|_| kind == EventType::Put)));
                let records = events().map(change).collect();
                *self.following.lock() = Some((prefix.into(), until, stream));
                return Ok(Some(Changes { until: (0, until), is_whole: false, records }));
            }
        }
    }

    fn failed(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Unavailable, format!("{self:?} failed: {cause}"))
    }
}

impl Coordinator for Etcd {
    fn read<'a>(&'a self, name: &'a str) -> Reply<'a, Versioned> {
        Box::pin(async move {
            let found = self.call(|mut etcd| async move { etcd.get(name, None).await }).await?;
            Ok(record(found.kvs().first()))
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Reply<'a, Vec<(String, Versioned)>> {
        Box::pin(async move { Ok(self.list_at(prefix).await?.1) })
    }

    fn changes<'a>(&'a self, prefix: &'a str, after: Option<Bookmark>) -> Reply<'a, Changes> {
        Box::pin(async move {
            if let Some((_, revision)) = after
                && let Some(changes) = self.changes_after(prefix, revision).await?
            {
                return Ok(changes);
            }
            let (revision, records) = self.list_at(prefix).await?;
            Ok(Changes { until: (0, revision), is_whole: true, records })
        })
    }

    fn swap<'a>(&'a self, name: &'a str, expected: u64, value: Option<Bytes>) -> Reply<'a, Swap> {
        Box::pin(async move {
            let change = match value {
                Some(value) => TxnOp::put(name, value, None),
                None => TxnOp::delete(name, None),
            };
            let transaction = Txn::new()
                .when([Compare::mod_revision(name, CompareOp::Equal, expected.cast_signed())])
                .and_then([change, TxnOp::get(name, None)])
                .or_else([TxnOp::get(name, None)]);
            let done = self.call(|mut etcd| async move { etcd.txn(transaction).await }).await?;
            let Some(TxnOpResponse::Get(found)) = done.op_responses().pop() else {
                return Err(self.failed("its answer lacks the record"));
            };
            let now = record(found.kvs().first());
            Ok(if done.succeeded() { Swap::Done(now.version) } else { Swap::Stale(now) })
        })
    }

    fn watch<'a>(&'a self, name: &'a str, seen: u64) -> Reply<'a, Versioned> {
        Box::pin(async move {
            loop {
                let found = self.call(|mut etcd| async move { etcd.get(name, None).await }).await?;
                let now = record(found.kvs().first());
                // The read is linearizable, so a lower version is no stale one: etcd was restored
                // from an older snapshot, or the record was deleted. The caller must learn of both.
                if now.version != seen {
                    return Ok(now);
                }
                // Watching from the revision just read leaves no gap.
                let after = found.header().map_or(0, |header| header.revision() + 1);
                let change = tokio::time::timeout(REREAD_EVERY, self.change_from(name, after));
                change.await.unwrap_or(Ok(()))?;
            }
        })
    }
}
