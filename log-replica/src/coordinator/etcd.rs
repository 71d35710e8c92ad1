//! etcd as the coordinator. A record is a key, and its version is the key's last revision.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use etcd_client::{
    Certificate, Client, Compare, CompareOp, ConnectOptions, GetOptions, Identity, KeyValue,
    TlsOptions, Txn, TxnOp, TxnOpResponse, WatchOptions,
};
use log_segment::{Error, ErrorKind, Result};

use super::{Coordinator, Reply, Swap, Versioned};
use crate::net::tls::Security;

pub(crate) struct Etcd {
    /// One for each member. A client of several would go on giving a dead one its share of calls.
    clients: Vec<Client>,
    /// Counts the times that a member was given up, and so says which is asked now.
    turn: AtomicUsize,
    urls: String,
}

/// Moves on to the next member when it is dropped, unless its call has succeeded.
struct Attempt<'a>(&'a AtomicUsize, usize);

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.0.fetch_max(self.1 + 1, Ordering::Relaxed);
    }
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
    /// Connects lazily to a comma-separated list of URLs. With `https` the node's own TLS files
    /// are used.
    pub async fn new(urls: &str, security: &Security) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::InvalidInput, format!("cannot use etcd at {urls:?}: {cause}"))
        };
        let endpoints: Vec<_> = urls.split(',').map(str::trim).collect();
        let mut options = ConnectOptions::new()
            .with_connect_timeout(Duration::from_secs(2))
            .with_keep_alive(Duration::from_secs(10), Duration::from_secs(5))
            .with_require_leader(true);
        if endpoints.iter().all(|url| url.starts_with("https://")) {
            let Some([ca, cert, key]) = &security.files else {
                return Err(invalid(&"https needs --tls-ca, --tls-cert and --tls-key"));
            };
            let read = |path| std::fs::read(path).map_err(|cause| invalid(&cause));
            let tls = TlsOptions::new()
                .ca_certificate(Certificate::from_pem(read(ca)?))
                .identity(Identity::from_pem(read(cert)?, read(key)?));
            options = options.with_tls(tls);
        } else {
            for url in &endpoints {
                let Some(address) = url.strip_prefix("http://") else {
                    return Err(invalid(&"write http://HOST:PORT, or https:// for every endpoint"));
                };
                let address = address.trim_end_matches('/');
                crate::net::address::host(address)?;
                if !security.insecure {
                    let resolved = tokio::net::lookup_host(address).await;
                    let resolved: Vec<_> = resolved.map_err(|cause| invalid(&cause))?.collect();
                    crate::net::address::require_loopback(address, &resolved).map_err(|_| {
                        invalid(&"it is not on loopback: use https, or give --insecure")
                    })?;
                }
            }
        }
        let mut clients = Vec::new();
        for url in endpoints {
            let client = Client::connect([url], Some(options.clone())).await;
            clients.push(client.map_err(|cause| invalid(&cause))?);
        }
        Ok(Self { clients, turn: AtomicUsize::new(0), urls: urls.to_owned() })
    }

    /// Asks one member. After a failure, or if the caller gives up, the next call asks another.
    async fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let attempt = Attempt(&self.turn, self.turn.load(Ordering::Relaxed));
        let answer = call(self.clients[attempt.1 % self.clients.len()].clone()).await;
        answer.inspect(|_| std::mem::forget(attempt)).map_err(|cause| self.failed(cause))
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
                if now.version > seen {
                    return Ok(now);
                }
                // Watching from the revision just read leaves no gap, and none that is compacted.
                let after = found.header().map_or(0, |header| header.revision() + 1);
                let options = Some(WatchOptions::new().with_start_revision(after));
                let mut changes =
                    self.call(|mut etcd| async move { etcd.watch(name, options).await }).await?;
                loop {
                    match changes.message().await.map_err(|e| self.failed(e))? {
                        Some(news) if !news.events().is_empty() => break,
                        Some(news) if !news.canceled() => {}
                        _ => return Err(self.failed("it ended the watch")),
                    }
                }
            }
        })
    }
}
