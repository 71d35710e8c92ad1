//! Kafka's settings of a topic: their names, and the values that each takes.

use log_core::{Compression, Limits};
use log_replica::gateway::Shape;

use crate::code::{Code, Failure, Outcome};

/// The bits of `cleanup.policy`.
pub(super) const DELETE: i64 = 1;
pub(super) const COMPACT: i64 = 2;
/// It has both, and was written with `delete` first. Tools expect to read back what they wrote.
const DELETE_FIRST: i64 = 4;

/// A policy with more items at its end.
pub(super) fn appended(policy: i64, more: i64) -> i64 {
    match policy {
        0 => more,
        DELETE if more & COMPACT != 0 => DELETE | COMPACT | DELETE_FIRST,
        _ => policy | more & !DELETE_FIRST,
    }
}

pub(super) fn subtracted(policy: i64, fewer: i64) -> i64 {
    if fewer == 0 { policy } else { policy & !fewer & !DELETE_FIRST }
}

/// `compression.type` is a codec's number, or this.
pub(super) const PRODUCER: i64 = -1;

/// A setting that has an effect. Every value is kept as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    CleanupPolicy,
    CompressionType,
    DeleteRetentionMs,
    MaxMessageBytes,
    TimestampType,
    MinCompactionLagMs,
    MinInSyncReplicas,
    RetentionBytes,
    RetentionMs,
    SegmentBytes,
    SegmentMs,
}

/// Kafka's numbers for the types of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueType {
    Boolean = 1,
    String = 2,
    Int = 3,
    Long = 5,
    List = 7,
}

/// They tune Kafka's insides, or ask for less than every topic here has. They are not stored.
const WITHOUT_EFFECT: [&str; 16] = [
    "compression.gzip.level",
    "compression.lz4.level",
    "compression.zstd.level",
    "file.delete.delay.ms",
    "flush.messages",
    "flush.ms",
    "follower.replication.throttled.replicas",
    "index.interval.bytes",
    "leader.replication.throttled.replicas",
    "message.downconversion.enable",
    "message.format.version",
    "min.cleanable.dirty.ratio",
    "preallocate",
    "remote.log.delete.on.disable",
    "segment.index.bytes",
    "segment.jitter.ms",
];

const NO_LIMIT: &str = "9223372036854775807";

/// They promise something that tidelog does not do, unless they have this value.
const ONLY_OFF: [(&str, &str); 9] = [
    ("local.retention.bytes", "-2"),
    ("local.retention.ms", "-2"),
    ("max.compaction.lag.ms", NO_LIMIT),
    ("message.timestamp.after.max.ms", NO_LIMIT),
    ("message.timestamp.before.max.ms", NO_LIMIT),
    ("message.timestamp.difference.max.ms", NO_LIMIT),
    ("remote.log.copy.disable", "false"),
    ("remote.storage.enable", "false"),
    ("unclean.leader.election.enable", "false"),
];

pub(super) fn invalid(message: String) -> Failure {
    Code::INVALID_CONFIG.because(message)
}

/// Checks a setting that is no [`Key`].
pub(super) fn check_other(name: &str, text: &str) -> Outcome<()> {
    match ONLY_OFF.iter().find(|(known, _)| *known == name) {
        Some((_, off)) if off.eq_ignore_ascii_case(text.trim()) => Ok(()),
        Some((_, off)) => Err(invalid(format!("tidelog lacks {name}: leave it out, or at {off}"))),
        None if WITHOUT_EFFECT.contains(&name) => Ok(()),
        None => Err(invalid(format!("a topic has no setting {name:?}"))),
    }
}

impl Key {
    pub const ALL: [Self; 11] = [
        Self::CleanupPolicy,
        Self::CompressionType,
        Self::DeleteRetentionMs,
        Self::MaxMessageBytes,
        Self::TimestampType,
        Self::MinCompactionLagMs,
        Self::MinInSyncReplicas,
        Self::RetentionBytes,
        Self::RetentionMs,
        Self::SegmentBytes,
        Self::SegmentMs,
    ];

    /// Its names for a topic and for a broker, its type, and its least value if it is a number.
    fn facts(self) -> (&'static str, &'static str, ValueType, i64) {
        use ValueType::{Int, List, Long, String};
        match self {
            Self::CleanupPolicy => ("cleanup.policy", "log.cleanup.policy", List, 0),
            Self::CompressionType => ("compression.type", "compression.type", String, 0),
            Self::DeleteRetentionMs => {
                ("delete.retention.ms", "log.cleaner.delete.retention.ms", Long, 0)
            }
            Self::MaxMessageBytes => ("max.message.bytes", "message.max.bytes", Int, 0),
            Self::TimestampType => {
                ("message.timestamp.type", "log.message.timestamp.type", String, 0)
            }
            Self::MinCompactionLagMs => {
                ("min.compaction.lag.ms", "log.cleaner.min.compaction.lag.ms", Long, 0)
            }
            Self::MinInSyncReplicas => ("min.insync.replicas", "min.insync.replicas", Int, 1),
            Self::RetentionBytes => ("retention.bytes", "log.retention.bytes", Long, i64::MIN),
            Self::RetentionMs => ("retention.ms", "log.retention.ms", Long, -1),
            Self::SegmentBytes => ("segment.bytes", "log.segment.bytes", Int, 1 << 20),
            Self::SegmentMs => ("segment.ms", "log.roll.ms", Long, 1),
        }
    }

    pub fn name(self) -> &'static str {
        self.facts().0
    }

    pub fn broker_name(self) -> &'static str {
        self.facts().1
    }

    pub fn value_type(self) -> ValueType {
        self.facts().2
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|key| key.name() == name)
    }

    /// What holds for a topic that has not set it.
    pub fn default(self, shape: &Shape, limits: &Limits) -> i64 {
        match self {
            Self::CleanupPolicy => DELETE,
            Self::CompressionType => PRODUCER,
            Self::DeleteRetentionMs => {
                log_segment::Compaction::new().tombstone_grace.as_millis() as i64
            }
            Self::MaxMessageBytes => super::largest_batch(limits),
            Self::TimestampType | Self::MinCompactionLagMs => 0,
            Self::MinInSyncReplicas => super::least_copies(shape).into(),
            Self::RetentionBytes | Self::RetentionMs => -1,
            Self::SegmentBytes => 1 << 30,
            Self::SegmentMs => i64::MAX,
        }
    }

    /// The words that it takes in place of numbers.
    fn words(self) -> &'static [(&'static str, i64)] {
        match self {
            Self::CleanupPolicy => &[("compact", COMPACT), ("delete", DELETE)],
            Self::TimestampType => &[("CreateTime", 0), ("LogAppendTime", 1)],
            Self::CompressionType => &[
                ("producer", PRODUCER),
                ("uncompressed", Compression::None as i64),
                ("gzip", Compression::Gzip as i64),
                ("snappy", Compression::Snappy as i64),
                ("lz4", Compression::Lz4 as i64),
                ("zstd", Compression::Zstd as i64),
            ],
            _ => &[],
        }
    }

    fn greatest(self) -> i64 {
        if self.value_type() == ValueType::Int { i32::MAX.into() } else { i64::MAX }
    }

    pub(super) fn parse(self, text: &str) -> Outcome<i64> {
        let (name, _, value_type, least) = self.facts();
        let word = |text: &str| self.words().iter().find(|it| it.0 == text.trim()).map(|it| it.1);
        let value = match value_type {
            ValueType::List if text.trim().is_empty() => Some(0),
            ValueType::List => {
                text.split(',').try_fold(0, |all, text| Some(appended(all, word(text)?)))
            }
            ValueType::String => word(text),
            _ => text.trim().parse().ok().filter(|it| (least..=self.greatest()).contains(it)),
        };
        value.ok_or_else(|| {
            let advice = match Vec::from_iter(self.words().iter().map(|it| it.0)).join(", ") {
                words if words.is_empty() => {
                    format!("a whole number from {least} to {}", self.greatest())
                }
                words => format!("one of {words}"),
            };
            invalid(format!("{name} cannot be {text:?}: it takes {advice}"))
        })
    }

    pub fn show(self, value: i64) -> String {
        let is_list = self.value_type() == ValueType::List;
        let words = self.words().iter();
        let words = words.filter(|(_, it)| if is_list { value & it != 0 } else { value == *it });
        match self.words() {
            [] => value.min(self.greatest()).to_string(),
            _ if is_list && value & DELETE_FIRST != 0 => "delete,compact".into(),
            _ => Vec::from_iter(words.map(|it| it.0)).join(","),
        }
    }
}
