//! A topic's settings, as the catalog stores them.

use std::collections::BTreeMap;
use std::time::Duration;

use log_segment::{Compaction, Compression, Options, Retention};
use serde::{Deserialize, Serialize};

use crate::protocol::CommitRule;

/// Those that were set, by name: sizes in bytes, times in milliseconds, switches as 0 or 1, and a
/// codec by its number. A node keeps any that it does not know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings(pub BTreeMap<String, u64>);

impl Settings {
    /// Those that need `compact`.
    pub const OF_COMPACTION: [&str; 2] = ["compaction_lag", "tombstone_grace"];

    /// A name with a dot is Kafka's. It has no effect, and notes what a client of Kafka's asked for.
    pub fn is_note(name: &str) -> bool {
        name.contains('.')
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied()
    }

    fn time(&self, name: &str) -> Option<Duration> {
        self.get(name).map(Duration::from_millis)
    }

    fn count(&self, name: &str) -> Option<usize> {
        self.get(name).map(|count| count.try_into().unwrap_or(usize::MAX))
    }

    fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value != 0)
    }

    pub fn commit(&self) -> CommitRule {
        if self.is_on("commit") { CommitRule::InSync } else { CommitRule::Majority }
    }

    pub fn min_in_sync(&self) -> Option<usize> {
        self.count("min_in_sync")
    }

    pub fn max_lag(&self) -> Option<Duration> {
        self.time("max_lag")
    }

    pub fn retention(&self) -> Option<Retention> {
        let mut rule = Retention::new().drop_applied(self.drops_applied());
        (rule.max_bytes, rule.max_age) = (self.get("max_bytes"), self.time("max_age"));
        Some(rule.pass_cursors(self.is_on("pass_cursors"))).filter(Retention::is_set)
    }

    pub fn drops_applied(&self) -> bool {
        self.is_on("drop_applied")
    }

    pub fn compaction(&self) -> Option<Compaction> {
        let mut rule = Compaction::new();
        rule.tombstone_grace = self.time("tombstone_grace").unwrap_or(rule.tombstone_grace);
        rule.lag = self.time("compaction_lag").unwrap_or_default();
        self.is_on("compact").then_some(rule)
    }

    pub fn compression(&self) -> Compression {
        let code = self.get("compression").and_then(|code| code.try_into().ok());
        code.and_then(Compression::from_code).unwrap_or_default()
    }

    /// Whether the topic's history goes to the cluster's bucket.
    pub fn is_in_bucket(&self) -> bool {
        self.get("local_bytes").or(self.get("local_age")).is_some()
    }

    /// `options` with the limits of a topic that is in the bucket. Compaction needs all of a log on
    /// the disk, so they do not apply there.
    pub fn apply_bucket_to(&self, mut options: Options) -> Options {
        let evicts = !self.is_on("compact");
        if let Some(bytes) = self.get("local_bytes").filter(|_| evicts) {
            options = options.local_bytes(bytes);
        }
        if let Some(age) = self.time("local_age").filter(|_| evicts) {
            options = options.local_age(age);
        }
        self.time("upload_interval").into_iter().fold(options, Options::upload_interval)
    }

    /// Whether entries are ever dropped unasked.
    pub fn cleans(&self) -> bool {
        self.retention().is_some() || self.is_on("compact")
    }

    /// `options` with the settings that concern the store.
    pub fn apply_to(&self, mut options: Options) -> Options {
        if let Some(bytes) = self.get("segment_bytes") {
            options = options.segment_bytes(bytes);
        }
        if let Some(age) = self.time("segment_age") {
            options = options.segment_age(age);
        }
        if let Some(count) = self.count("max_producers") {
            options = options.max_producers(count);
        }
        options.retention(self.retention().unwrap_or_default()).compression(self.compression())
    }
}
