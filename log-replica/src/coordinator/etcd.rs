//! etcd as the coordinator. A record is a key, and its version is the key's last revision.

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
    client: Client,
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
        let client = Client::connect(endpoints, Some(options)).await.map_err(|e| invalid(&e))?;
        Ok(Self { client, urls: urls.to_owned() })
    }

    fn failed(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Unavailable, format!("{self:?} failed: {cause}"))
    }
}

impl Coordinator for Etcd {
    fn read<'a>(&'a self, name: &'a str) -> Reply<'a, Versioned> {
        Box::pin(async move {
            let found =
                self.client.kv_client().get(name, None).await.map_err(|e| self.failed(e))?;
            Ok(record(found.kvs().first()))
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Reply<'a, Vec<(String, Versioned)>> {
        Box::pin(async move {
            let options = Some(GetOptions::new().with_prefix());
            let found = self.client.kv_client().get(prefix, options).await;
            let named =
                |kv: &KeyValue| (String::from_utf8_lossy(kv.key()).into(), record(Some(kv)));
            Ok(found.map_err(|e| self.failed(e))?.kvs().iter().map(named).collect())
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
            let done =
                self.client.kv_client().txn(transaction).await.map_err(|e| self.failed(e))?;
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
                let found = self.client.kv_client().get(name, None).await;
                let found = found.map_err(|e| self.failed(e))?;
                let now = record(found.kvs().first());
                if now.version > seen {
                    return Ok(now);
                }
                // Watching from the revision just read leaves no gap, and none that is compacted.
                let after = found.header().map_or(0, |header| header.revision() + 1);
                let options = Some(WatchOptions::new().with_start_revision(after));
                let changes = self.client.watch_client().watch(name, options).await;
                let mut changes = changes.map_err(|e| self.failed(e))?;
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
