//! etcd as the coordinator. A record is a key, and its version is the key's last revision.

mod members;
#[cfg(test)]
mod tests;

use std::time::Duration;

use bytes::Bytes;
use etcd_client::{
    Client, Compare, CompareOp, GetOptions, KeyValue, Txn, TxnOp, TxnOpResponse, WatchOptions,
};
use log_segment::{Error, ErrorKind, Result};

use self::members::Members;
use super::{Coordinator, Reply, Swap, Versioned};
use crate::config::EtcdAccess;
use crate::net::tls::Security;

/// A watch reads its record again this often. Behind a proxy its stream can outlive a restore of
/// etcd, and would then wait for a revision that is far ahead.
const REREAD_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct Etcd {
    members: Members,
    urls: String,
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

impl Etcd {
    /// Connects lazily to a comma-separated list of URLs. With `https`, the `node`'s own TLS files
    /// stand in for those that `access` lacks.
    pub async fn with_access(urls: &str, node: &Security, access: &EtcdAccess) -> Result<Self> {
        Ok(Self { members: Members::new(urls, node, access).await?, urls: urls.to_owned() })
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
        Box::pin(async move {
            let options = Some(GetOptions::new().with_prefix());
            let found =
                self.call(|mut etcd| async move { etcd.get(prefix, options).await }).await?;
            let named =
                |kv: &KeyValue| (String::from_utf8_lossy(kv.key()).into(), record(Some(kv)));
            Ok(found.kvs().iter().map(named).collect())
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
