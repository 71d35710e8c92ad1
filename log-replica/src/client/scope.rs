//! Which log a route leads to, and the form that requests for it take.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use log_core::Compression;
use log_segment::{Error, ErrorKind, Result};

use super::pool::{Endpoint, Pool, Request};
use crate::api::ClientRequest;
use crate::api::topics::{Found, TopicRequest};
use crate::net::handshake::Wire;
use crate::topics::LogKey;
use crate::topics::admin::check_index;

/// How long a node has to say which topic a name stands for.
const FIND_PATIENCE: Duration = Duration::from_secs(5);

pub(super) enum Scope {
    DefaultLog,
    /// The key is found at the first contact, and stays: a topic made again is another log.
    Partition {
        topic: String,
        index: u32,
        key: OnceLock<LogKey>,
        /// As [`Found::compression`].
        compression: AtomicU8,
    },
}

/// Puts the requests for one log into the form that their connection takes.
#[derive(Clone, Copy)]
pub(super) struct Envelope(Option<LogKey>);

impl Envelope {
    pub fn around(self, request: ClientRequest) -> Request {
        match self.0 {
            Some(key) => Request::Topics(TopicRequest::Log(key, request)),
            None => Request::DefaultLog(request),
        }
    }
}

impl Scope {
    /// A partition. Without `found`, its topic is looked up at the first contact.
    pub fn partition(topic: String, index: u32, found: Option<&Found>) -> Self {
        let scope = Self::Partition { topic, index, key: OnceLock::new(), compression: 0.into() };
        found.inspect(|found| scope.learn(found));
        scope
    }

    pub fn learn(&self, found: &Found) {
        if let Self::Partition { index, key, compression, .. } = self {
            let _ = key.set(found.id.log(*index));
            compression.store(found.compression, Ordering::Relaxed);
        }
    }

    /// The codec for batches to this log, given the client's own choice.
    pub fn compression(&self, chosen: Option<Compression>) -> Compression {
        let Self::Partition { compression, .. } = self else { return Compression::None };
        chosen.or(Compression::from_code(compression.load(Ordering::Relaxed))).unwrap_or_default()
    }

    pub fn is_partition(&self) -> bool {
        matches!(self, Self::Partition { .. })
    }

    pub fn endpoint(&self, address: String) -> Endpoint {
        Endpoint {
            address,
            wire: if self.is_partition() { Wire::Topics } else { Wire::DefaultLog },
        }
    }

    /// It asks the node at `to` only the first time.
    pub async fn envelope(&self, pool: &Pool, to: &Endpoint) -> Result<Envelope> {
        let Self::Partition { topic, index, key, .. } = self else { return Ok(Envelope(None)) };
        if key.get().is_none() {
            let find = Request::Topics(TopicRequest::Find(topic.clone()));
            let silent =
                || Error::new(ErrorKind::Unavailable, format!("{} does not answer", to.address));
            let found: Found = pool
                .ask_patiently(to, find, FIND_PATIENCE, None)
                .await
                .ok_or_else(silent)??
                .unpack()?;
            check_index(topic, *index, found.leaders.len() as u32)?;
            self.learn(&found);
        }
        Ok(Envelope(key.get().copied()))
    }

    /// A node knows a deleted topic by its id alone, so its name is put in here.
    pub fn explain(&self, error: Error) -> Error {
        match self {
            Self::Partition { topic, key, .. }
                if error.kind() == ErrorKind::NotALog && key.get().is_some() =>
            {
                deleted(topic)
            }
            _ => error,
        }
    }
}

pub(super) fn deleted(topic: &str) -> Error {
    let message = format!("the topic {topic:?} has been deleted: if there is a new one, open that");
    Error::new(ErrorKind::NotALog, message)
}
