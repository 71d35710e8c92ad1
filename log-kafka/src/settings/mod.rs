//! A topic's settings in Kafka's terms, and the way to and from ours.
//!
//! Ours are the ones that count. Kafka's say more: a `retention.ms` waits unused while the policy is
//! only `compact`, and a default can be set expressly. So what a client gave is also kept, as notes
//! among the settings. A note is believed only while it still leads to the setting that is there.

mod keys;

use std::collections::BTreeMap;

use log_core::{Compression, Limits};
use log_replica::CommitRule;
use log_replica::gateway::{Label, Settings, Shape};

use self::keys::{COMPACT, DELETE, appended, check_other, invalid, subtracted};
pub(crate) use self::keys::{Key, ValueType};
use crate::code::Outcome;

/// Our setting for each of Kafka's. `min.insync.replicas` is apart, since ours is fixed at creation.
const OURS: [(Key, &str); 10] = [
    (Key::CleanupPolicy, "compact"),
    (Key::CompressionType, "compression"),
    (Key::DeleteRetentionMs, "tombstone_grace"),
    (Key::MaxMessageBytes, "kafka_batch_bytes"),
    (Key::TimestampType, "kafka_append_time"),
    (Key::MinCompactionLagMs, "compaction_lag"),
    (Key::RetentionBytes, "max_bytes"),
    (Key::RetentionMs, "max_age"),
    (Key::SegmentBytes, "segment_bytes"),
    (Key::SegmentMs, "segment_age"),
];

/// The fewest replicas that hold an entry when it is acknowledged.
fn least_copies(shape: &Shape) -> u32 {
    let majority = shape.replicas.unwrap_or(1) / 2 + 1;
    shape.settings.min_in_sync().map_or(majority, |least| least as u32)
}

/// A batch of up to this size is within the node's limits, also if it is all one record.
fn largest_batch(limits: &Limits) -> i64 {
    limits.entry_bytes.min(limits.batch_bytes) as i64
}

/// The settings that a topic has been given, and so are not at their default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Configs(BTreeMap<Key, i64>);

impl Configs {
    pub fn of(shape: &Shape) -> Self {
        let settings = &shape.settings;
        let note = |key: Key| Some((key, settings.get(key.name())?.cast_signed()));
        let noted = Self(Key::ALL.into_iter().filter_map(note).collect());
        let (mut configs, mut has_other_limits) = (noted.clone(), false);
        for (key, name) in OURS.into_iter().filter(|&(key, it)| noted.ours(key) != settings.get(it))
        {
            has_other_limits |=
                matches!(key, Key::CleanupPolicy | Key::RetentionBytes | Key::RetentionMs);
            configs.put(key, settings.get(name).map(|it| it.try_into().unwrap_or(i64::MAX)));
        }
        if has_other_limits {
            let limits = [(Key::RetentionBytes, "max_bytes"), (Key::RetentionMs, "max_age")];
            let deletes = limits.iter().any(|(_, name)| settings.get(name).is_some());
            let policy =
                settings.compaction().map(|_| if deletes { COMPACT | DELETE } else { COMPACT });
            configs.put(Key::CleanupPolicy, policy);
        }
        // A change of the policy must not wake a note that was unused.
        for (key, name) in OURS {
            if configs.ours(key) != settings.get(name) {
                configs.put(key, None);
            }
        }
        if configs.asks_for_more_copies(shape) || configs.get(Key::MinInSyncReplicas).is_none() {
            configs.put(Key::MinInSyncReplicas, settings.min_in_sync().map(|least| least as i64));
        }
        configs
    }

    pub fn get(&self, key: Key) -> Option<i64> {
        self.0.get(&key).copied()
    }

    fn put(&mut self, key: Key, value: Option<i64>) {
        match value {
            Some(value) => self.0.insert(key, value),
            None => self.0.remove(&key),
        };
    }

    pub fn set(&mut self, name: &str, text: Option<&str>, limits: &Limits) -> Outcome<()> {
        let text = text.ok_or_else(|| invalid(format!("{name:?} needs a value")))?;
        match Key::named(name) {
            Some(key) => match (key.parse(text)?, largest_batch(limits)) {
                (value, most) if key == Key::MaxMessageBytes && value > most => {
                    Err(invalid(format!(
                        "{name} cannot be above {most}: first raise the nodes' entry_bytes and batch_bytes"
                    )))
                }
                (value, _) => {
                    self.put(key, Some(value));
                    Ok(())
                }
            },
            None => check_other(name, text),
        }
    }

    pub fn reset(&mut self, name: &str) {
        Key::named(name).into_iter().for_each(|key| self.put(key, None));
    }

    /// Adds items to a list, or takes them from it.
    pub fn edit_list(&mut self, name: &str, text: &str, adds: bool) -> Outcome<()> {
        match Key::named(name) {
            Some(key @ Key::CleanupPolicy) => {
                let known = text.split(',').filter_map(|word| key.parse(word).ok());
                let policy = match adds {
                    true => appended(self.policy(), key.parse(text)?),
                    false => known.fold(self.policy(), subtracted),
                };
                self.put(key, Some(policy));
                Ok(())
            }
            Some(_) => Err(invalid(format!("{name} is no list"))),
            None => check_other(name, text),
        }
    }

    fn policy(&self) -> i64 {
        self.get(Key::CleanupPolicy).unwrap_or(DELETE)
    }

    /// The value of our setting for `key`.
    fn ours(&self, key: Key) -> Option<u64> {
        let (deletes, compacts) = (self.policy() & DELETE != 0, self.policy() & COMPACT != 0);
        let value = self.get(key).and_then(|value| u64::try_from(value).ok());
        match key {
            Key::CleanupPolicy => compacts.then_some(1),
            Key::RetentionBytes | Key::RetentionMs => value.filter(|_| deletes),
            Key::DeleteRetentionMs | Key::MinCompactionLagMs => value.filter(|_| compacts),
            Key::CompressionType | Key::TimestampType => value.filter(|value| *value > 0),
            _ => value,
        }
    }

    /// As in Kafka, `min.insync.replicas` counts only up to the number of replicas.
    fn wanted_copies(&self, shape: &Shape) -> u32 {
        let wanted = self.get(Key::MinInSyncReplicas).unwrap_or(1);
        wanted.min(shape.replicas.unwrap_or(1).into()) as u32
    }

    fn asks_for_more_copies(&self, shape: &Shape) -> bool {
        self.wanted_copies(shape) > least_copies(shape)
    }

    fn apply_to(&self, mut shape: Shape) -> Shape {
        let ours = OURS.map(|(key, name)| (name, self.ours(key)));
        let notes = Key::ALL.map(|key| (key.name(), self.get(key).map(i64::cast_unsigned)));
        for (name, value) in ours.into_iter().chain(notes) {
            match value {
                Some(value) => shape.settings.0.insert(name.into(), value),
                None => shape.settings.0.remove(name),
            };
        }
        shape
    }

    /// A topic that is to be made, with these settings. It commits by a majority if that is enough.
    pub fn for_new(&self, mut shape: Shape) -> Shape {
        let is_in_sync = shape.settings.commit() == CommitRule::InSync;
        if self.asks_for_more_copies(&shape)
            || is_in_sync && self.get(Key::MinInSyncReplicas).is_some()
        {
            let least = self.wanted_copies(&shape).into();
            shape.settings.0.extend([("commit".into(), 1), ("min_in_sync".into(), least)]);
        }
        self.apply_to(shape)
    }

    pub fn for_existing(&self, shape: Shape) -> Outcome<Shape> {
        if self.asks_for_more_copies(&shape) {
            let least = least_copies(&shape);
            return Err(invalid(format!(
                "min.insync.replicas cannot rise above {least} once a topic is made: make a new one"
            )));
        }
        Ok(self.apply_to(shape))
    }
}

/// Whether its policy lacks `delete`, so that Kafka would keep `DeleteRecords` from it.
pub(crate) fn is_only_compacted(label: &Label) -> bool {
    Configs::of(&Shape::of(label)).policy() & DELETE == 0
}

/// What a topic asks of the batches that Kafka's producers send.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ProduceRules {
    pub max_bytes: Option<u64>,
    /// `None` keeps the producer's.
    pub compression: Option<Compression>,
    pub has_append_time: bool,
    pub needs_keys: bool,
}

impl ProduceRules {
    pub fn of(settings: &Settings) -> Self {
        let codec = settings.compression();
        let is_chosen =
            codec != Compression::None || settings.get(Key::CompressionType.name()) == Some(0);
        Self {
            max_bytes: settings.get("kafka_batch_bytes"),
            compression: is_chosen.then_some(codec),
            has_append_time: settings.get("kafka_append_time").is_some(),
            needs_keys: settings.compaction().is_some(),
        }
    }
}
