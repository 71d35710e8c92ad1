//! What every handler is given, and our names for things in Kafka's terms.

use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, Offset};
use log_replica::NodeId;
use log_replica::gateway::{Led, LogKey, Session, Topic, TopicId, Use, check_name, is_internal};
use tokio::time::Instant;

use crate::apis::Header;
use crate::code::{Code, Outcome};
use crate::wire::Uuid;

/// The upper half of every topic's UUID. It keeps its text from starting with a dash.
const UUID_PREFIX: u64 = u64::from_be_bytes(*b"tidelog\0");

/// The longest that a request waits, whatever its client allows.
const MAX_PATIENCE: Duration = Duration::from_secs(120);

pub(crate) fn uuid_of(id: TopicId) -> Uuid {
    u128::from(UUID_PREFIX) << 64 | u128::from(id.0)
}

pub(crate) fn topic_id(uuid: Uuid) -> Option<TopicId> {
    Some(TopicId(uuid as u64)).filter(|&id| uuid_of(id) == uuid)
}

/// A node with a larger id cannot serve Kafka's clients, but may hold replicas.
pub(crate) fn broker_id(id: NodeId) -> i32 {
    id.0.try_into().unwrap_or(i32::MAX)
}

/// It stays at the greatest that Kafka has, and so never falls.
pub(crate) fn leader_epoch(epoch: Epoch) -> i32 {
    epoch.0.try_into().unwrap_or(i32::MAX)
}

pub(crate) fn kafka_offset(offset: Offset) -> i64 {
    offset.0.try_into().unwrap_or(i64::MAX)
}

/// When a request that allows this many milliseconds has to be answered.
pub(crate) fn deadline(timeout_ms: i32) -> Instant {
    Instant::now() + Duration::from_millis(timeout_ms.try_into().unwrap_or(0)).min(MAX_PATIENCE)
}

/// One request of one client.
pub(crate) struct Call<'a> {
    pub session: &'a Session,
    pub header: &'a Header,
}

impl Call<'_> {
    pub fn version(&self) -> i16 {
        self.header.version
    }

    /// Checks the client's right to a topic. A name that is no topic's passes.
    pub fn allow(&self, wanted: Use, name: &str) -> Outcome<()> {
        match self.session.allow(wanted, name) {
            Err(_) if check_name(name).is_err() => Ok(()),
            Err(error) if is_internal(name) && wanted != Use::Read => {
                Err(Code::INVALID_TOPIC.because(error))
            }
            allowed => allowed.map_err(|error| Code::TOPIC_AUTHORIZATION_FAILED.because(error)),
        }
    }

    /// A topic that the client may use in this way.
    pub fn topic(&self, wanted: Use, name: &str) -> Outcome<Arc<Topic>> {
        self.allow(wanted, name)?;
        self.session.topic(name).ok_or(Code::UNKNOWN_TOPIC_OR_PARTITION.into())
    }

    pub fn topic_by_id(&self, wanted: Use, uuid: Uuid) -> Outcome<Arc<Topic>> {
        let topic = topic_id(uuid).and_then(|id| self.session.topic_by_id(id));
        let topic = topic.ok_or(Code::UNKNOWN_TOPIC_ID)?;
        self.allow(wanted, &topic.label.name).map(|()| topic)
    }

    /// A partition that this node leads, in the epoch that the client knows unless that is -1.
    pub fn led(&self, key: LogKey, known_epoch: i32) -> Outcome<Led> {
        let led = self.session.led(key).ok_or(Code::NOT_LEADER_OR_FOLLOWER)?;
        match leader_epoch(led.epoch) {
            epoch if known_epoch == -1 || known_epoch == epoch => Ok(led),
            epoch if known_epoch < epoch => Err(Code::FENCED_LEADER_EPOCH.into()),
            _ => Err(Code::UNKNOWN_LEADER_EPOCH.into()),
        }
    }
}

/// One partition of a topic that has been looked up.
pub(crate) fn partition(topic: &Outcome<Arc<Topic>>, index: i32) -> Outcome<LogKey> {
    let topic = topic.as_ref().map_err(Clone::clone)?;
    let index = u32::try_from(index).ok().filter(|index| *index < topic.label.partitions);
    Ok(topic.id.log(index.ok_or(Code::UNKNOWN_TOPIC_OR_PARTITION)?))
}
