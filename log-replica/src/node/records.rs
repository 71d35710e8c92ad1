//! The node's way to its coordinator: the names of the records, and a time limit on every call.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use log_core::LogId;
use log_segment::{Error, ErrorKind, Result};
use tokio::sync::watch;

use crate::config::EtcdAccess;
use crate::coordinator::raft::Embedded;
use crate::coordinator::{Coordinator, Swap, Versioned};
use crate::protocol::Identity;
use crate::runtime::closed;
use crate::{Config, Security};

pub(super) struct Records {
    /// `None` until raft has started, which it does once the node belongs to a cluster.
    coordinator: watch::Sender<Option<Arc<dyn Coordinator>>>,
    raft: OnceLock<Arc<Embedded>>,
    /// Whether the coordinator is raft, started or not.
    pub embedded: bool,
    prefix: String,
    patience: Duration,
    /// The folder of the node's directory that holds a raft journal for each identity.
    journals: PathBuf,
}

#[cfg(feature = "etcd")]
async fn etcd(
    urls: &str,
    security: &Security,
    access: &EtcdAccess,
) -> Result<Arc<dyn Coordinator>> {
    Ok(Arc::new(crate::coordinator::etcd::Etcd::with_access(urls, security, access).await?))
}

#[cfg(not(feature = "etcd"))]
async fn etcd(_: &str, _: &Security, _: &EtcdAccess) -> Result<Arc<dyn Coordinator>> {
    let message = "this build cannot use etcd: build it with `--features etcd`";
    Err(Error::new(ErrorKind::InvalidInput, message))
}

impl Records {
    pub async fn new(config: &Config, security: &Security) -> Result<Self> {
        let outside = match &config.etcd {
            Some(urls) => Some(etcd(urls, security, &config.etcd_access).await?),
            None => config.coordinator.clone(),
        };
        let embedded = outside.is_none();
        Ok(Self {
            coordinator: watch::Sender::new(outside),
            raft: OnceLock::new(),
            embedded,
            prefix: if embedded { String::new() } else { config.etcd_prefix.clone() },
            patience: (2 * config.protocol.failure_timeout).max(Duration::from_secs(1)),
            journals: config.dir.join("coordinator"),
        })
    }

    /// The same names and limits, on another way to the coordinator.
    pub fn through(&self, coordinator: Arc<dyn Coordinator>) -> Self {
        Self {
            coordinator: watch::Sender::new(Some(coordinator)),
            raft: OnceLock::new(),
            prefix: self.prefix.clone(),
            journals: self.journals.clone(),
            ..*self
        }
    }

    /// What the names of one cluster's topics, partitions and their cursors start with.
    pub fn topics_prefix(&self, cluster: u128) -> String {
        format!("{}/topics/{cluster:032x}/", self.prefix)
    }

    pub fn record_name(&self) -> String {
        format!("{}/group", self.prefix)
    }

    pub fn cursor_prefix(&self, log: LogId) -> String {
        format!("{}/cursors/{log}/", self.prefix)
    }

    pub fn settings_prefix(&self, log: LogId) -> String {
        format!("{}/settings/{log}/", self.prefix)
    }

    pub fn journal(&self, identity: Identity) -> PathBuf {
        self.journals.join(identity.to_string())
    }

    /// The journals that the directory had under other identities. Blocks.
    pub fn former_journals(&self, own: Identity) -> Vec<PathBuf> {
        let is_journal = |name: &str| name.len() == 16 && u64::from_str_radix(name, 16).is_ok();
        let entries = std::fs::read_dir(&self.journals).into_iter().flatten().flatten();
        let journals = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_journal));
        journals.map(|entry| entry.path()).filter(|path| *path != self.journal(own)).collect()
    }

    pub fn raft(&self) -> Option<&Arc<Embedded>> {
        self.raft.get()
    }

    pub fn use_raft(&self, raft: Arc<Embedded>) {
        self.coordinator.send_replace(Some(self.raft.get_or_init(|| raft).clone()));
    }

    pub async fn coordinator(&self) -> Result<Arc<dyn Coordinator>> {
        let mut slot = self.coordinator.subscribe();
        let filled = slot.wait_for(Option::is_some).await;
        filled.ok().and_then(|filled| filled.clone()).ok_or_else(closed)
    }

    /// Every failure is `kind`, whatever the coordinator calls it.
    pub async fn limited<T>(
        &self,
        kind: ErrorKind,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match tokio::time::timeout(self.patience, call).await {
            Ok(answer) => answer.map_err(|error| Error::new(kind, error)),
            Err(_) => Err(Error::new(kind, "the coordinator does not answer")),
        }
    }

    pub async fn read(&self, name: &str) -> Result<Versioned> {
        let call = async { self.coordinator().await?.read(name).await };
        self.limited(ErrorKind::Unavailable, call).await
    }

    pub async fn list(&self, prefix: &str) -> Result<Vec<(String, Versioned)>> {
        let call = async { self.coordinator().await?.list(prefix).await };
        self.limited(ErrorKind::Unavailable, call).await
    }

    pub async fn swap(&self, name: &str, expected: u64, value: Option<Bytes>) -> Result<Swap> {
        let call = async { self.coordinator().await?.swap(name, expected, value).await };
        self.limited(ErrorKind::OutcomeUnknown, call).await
    }

    pub async fn watch(&self, name: &str, seen: u64) -> Result<Versioned> {
        self.coordinator().await?.watch(name, seen).await
    }
}
