//! Kafka's error codes, and which of them stands for each of our errors.

use log_replica::gateway::Refused;
use log_replica::{Error, ErrorKind};

use crate::wire::{Field, Malformed, Reader, Writer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Code(pub i16);

impl Code {
    pub const NONE: Self = Self(0);
    pub const UNKNOWN_SERVER_ERROR: Self = Self(-1);
    pub const OFFSET_OUT_OF_RANGE: Self = Self(1);
    pub const CORRUPT_MESSAGE: Self = Self(2);
    pub const UNKNOWN_TOPIC_OR_PARTITION: Self = Self(3);
    pub const LEADER_NOT_AVAILABLE: Self = Self(5);
    pub const NOT_LEADER_OR_FOLLOWER: Self = Self(6);
    pub const REQUEST_TIMED_OUT: Self = Self(7);
    pub const MESSAGE_TOO_LARGE: Self = Self(10);
    pub const INVALID_TOPIC: Self = Self(17);
    pub const NOT_ENOUGH_REPLICAS: Self = Self(19);
    pub const INVALID_REQUIRED_ACKS: Self = Self(21);
    pub const INVALID_COMMIT_OFFSET_SIZE: Self = Self(28);
    pub const TOPIC_AUTHORIZATION_FAILED: Self = Self(29);
    pub const CLUSTER_AUTHORIZATION_FAILED: Self = Self(31);
    pub const INVALID_TIMESTAMP: Self = Self(32);
    pub const UNSUPPORTED_SASL_MECHANISM: Self = Self(33);
    pub const ILLEGAL_SASL_STATE: Self = Self(34);
    pub const UNSUPPORTED_VERSION: Self = Self(35);
    pub const TOPIC_ALREADY_EXISTS: Self = Self(36);
    pub const INVALID_PARTITIONS: Self = Self(37);
    pub const INVALID_REPLICATION_FACTOR: Self = Self(38);
    pub const INVALID_REPLICA_ASSIGNMENT: Self = Self(39);
    pub const INVALID_CONFIG: Self = Self(40);
    pub const INVALID_REQUEST: Self = Self(42);
    pub const POLICY_VIOLATION: Self = Self(44);
    pub const OUT_OF_ORDER_SEQUENCE_NUMBER: Self = Self(45);
    pub const INVALID_PRODUCER_EPOCH: Self = Self(47);
    pub const TRANSACTIONAL_ID_AUTHORIZATION_FAILED: Self = Self(53);
    pub const KAFKA_STORAGE_ERROR: Self = Self(56);
    pub const SASL_AUTHENTICATION_FAILED: Self = Self(58);
    pub const FETCH_SESSION_ID_NOT_FOUND: Self = Self(70);
    pub const FENCED_LEADER_EPOCH: Self = Self(74);
    pub const UNKNOWN_LEADER_EPOCH: Self = Self(75);
    pub const UNSUPPORTED_COMPRESSION_TYPE: Self = Self(76);
    pub const MEMBER_ID_REQUIRED: Self = Self(79);
    pub const GROUP_MAX_SIZE_REACHED: Self = Self(81);
    pub const INVALID_RECORD: Self = Self(87);
    pub const UNKNOWN_TOPIC_ID: Self = Self(100);
    pub const MISMATCHED_ENDPOINT_TYPE: Self = Self(114);

    pub fn because(self, message: impl ToString) -> Failure {
        Failure { code: self, message: Some(message.to_string()) }
    }
}

impl Field for Code {
    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        reader.read().map(Self)
    }

    fn write(&self, writer: &mut Writer) {
        writer.write(&self.0);
    }
}

impl Code {
    /// A sound request to read can fail only for the node's own reasons, such as its bucket's keys.
    pub fn for_read(self) -> Self {
        match self {
            Self::INVALID_REQUEST | Self::MESSAGE_TOO_LARGE => Self::KAFKA_STORAGE_ERROR,
            other => other,
        }
    }

    /// Java's consumer throws at any code that a broker does not give for a fetch, where it should
    /// ask again. Versions up to 5 are older than the code for a storage error.
    pub fn for_fetch(self, version: i16) -> Self {
        match self.for_read() {
            Self::KAFKA_STORAGE_ERROR if version <= 5 => Self::NOT_LEADER_OR_FOLLOWER,
            Self::REQUEST_TIMED_OUT => Self::NOT_LEADER_OR_FOLLOWER,
            other => other,
        }
    }
}

/// What a client is told about one part of its request. The default says that all is well.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Failure {
    pub code: Code,
    /// Only some answers have room for it.
    pub message: Option<String>,
}

pub(crate) type Outcome<T> = Result<T, Failure>;

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Self { code, message: None }
    }
}

/// For an error of one partition.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Gone => Code::OFFSET_OUT_OF_RANGE,
            ErrorKind::Unavailable | ErrorKind::Closed => Code::NOT_LEADER_OR_FOLLOWER,
            ErrorKind::OutcomeUnknown | ErrorKind::TimedOut => Code::REQUEST_TIMED_OUT,
            ErrorKind::NotALog => Code::UNKNOWN_TOPIC_OR_PARTITION,
            ErrorKind::Conflict => Code::OUT_OF_ORDER_SEQUENCE_NUMBER,
            ErrorKind::ProducerExpired => Code::INVALID_PRODUCER_EPOCH,
            ErrorKind::TooLarge => Code::MESSAGE_TOO_LARGE,
            ErrorKind::InvalidInput => Code::INVALID_REQUEST,
            ErrorKind::Unsupported => Code::UNKNOWN_SERVER_ERROR,
            _ => Code::KAFKA_STORAGE_ERROR,
        };
        code.because(error)
    }
}

impl From<Refused> for Failure {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::NotLeader => Code::NOT_LEADER_OR_FOLLOWER.into(),
            Refused::Error(error) => error.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fetch_that_fails_for_the_nodes_own_reasons_is_one_that_clients_repeat() {
        let codes = |kind| {
            let code = Failure::from(Error::new(kind, "cause")).code;
            [5, 6].map(|version| code.for_fetch(version).0)
        };
        // A bucket's refusal of the node's keys is invalid input.
        for kind in [ErrorKind::InvalidInput, ErrorKind::TooLarge, ErrorKind::Io] {
            assert_eq!(codes(kind), [6, 56]);
        }
        assert_eq!((codes(ErrorKind::OutcomeUnknown), codes(ErrorKind::Gone)), ([6, 6], [1, 1]));
    }
}
