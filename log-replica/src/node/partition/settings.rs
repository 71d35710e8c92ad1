//! The settings that members should agree on, which each of them stores in the coordinator.
//!
//! Where they differ, the cluster cleans only what every member's settings allow, and its status
//! names the difference. They are stored as JSON, so that a later release can add to them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use humantime::format_duration;
use log_segment::{Compaction, Result, Retention};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Partition;
use crate::Config;
use crate::coordinator::Swap;
use crate::protocol::{ClusterRecord, CommitRule, Identity, NodeId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Settings {
    /// The directory that they are of. A wiped node's say nothing about its successor.
    identity: Identity,
    max_bytes: Option<u64>,
    max_age: Option<Duration>,
    drop_applied: bool,
    pass_cursors: bool,
    /// Present if it compacts.
    tombstone_grace: Option<Duration>,
    commit: CommitRule,
    entry_bytes: usize,
    batch_bytes: usize,
    key_bytes: usize,
    failure_timeout: Duration,
    max_lag: Duration,
}

impl Settings {
    fn new(config: &Config, identity: Identity) -> Self {
        let (protocol, limits) = (&config.protocol, &config.limits);
        let retention = protocol.retention.clone().unwrap_or_default();
        Self {
            identity,
            max_bytes: retention.max_bytes,
            max_age: retention.max_age,
            drop_applied: retention.drop_applied,
            pass_cursors: retention.pass_cursors,
            tombstone_grace: protocol.compaction.as_ref().map(|rule| rule.tombstone_grace),
            commit: protocol.commit,
            entry_bytes: limits.entry_bytes,
            batch_bytes: limits.batch_bytes,
            key_bytes: limits.key_bytes,
            failure_timeout: protocol.failure_timeout,
            max_lag: protocol.max_lag,
        }
    }

    fn retention(&self) -> Retention {
        let mut rule = Retention::new().drop_applied(self.drop_applied);
        (rule.max_bytes, rule.max_age) = (self.max_bytes, self.max_age);
        rule.pass_cursors(self.pass_cursors)
    }

    /// Each setting's name, its value as text, and what happens where members differ on it.
    fn shown(&self) -> [(&'static str, String, &'static str); 11] {
        const LENIENT: &str = "the most lenient counts";
        const LEADERS: &str = "the leader's counts";
        let size = |bytes: u64| bytesize::ByteSize(bytes).to_string();
        let time = |time: Duration| format_duration(time).to_string();
        let or_unset = |text: Option<String>| text.unwrap_or_else(|| "unset".into());
        [
            ("max_bytes", or_unset(self.max_bytes.map(size)), LENIENT),
            ("max_age", or_unset(self.max_age.map(time)), LENIENT),
            ("drop_applied", self.drop_applied.to_string(), LENIENT),
            ("pass_cursors", self.pass_cursors.to_string(), LENIENT),
            ("compact", self.tombstone_grace.is_some().to_string(), "none compacts"),
            ("tombstone_grace", or_unset(self.tombstone_grace.map(time)), LENIENT),
            ("entry_bytes", size(self.entry_bytes as u64), LEADERS),
            ("batch_bytes", size(self.batch_bytes as u64), LEADERS),
            ("key_bytes", size(self.key_bytes as u64), LEADERS),
            ("max_lag", time(self.max_lag), LEADERS),
            ("failure_timeout", time(self.failure_timeout), "a sound leader may be deposed"),
        ]
    }
}

/// The settings of each admitted member, if it has stored them.
struct Members(BTreeMap<NodeId, Option<Settings>>);

/// What every member's settings allow.
#[derive(Default)]
pub(super) struct Agreed {
    /// An entry may go only if each of these lets it. If there are none, nothing may go.
    pub retention: Vec<Retention>,
    pub compaction: Option<Compaction>,
}

impl Members {
    fn known(&self) -> impl Iterator<Item = (NodeId, &Settings)> + Clone {
        self.0.iter().filter_map(|(&id, settings)| Some((id, settings.as_ref()?)))
    }

    fn agreed(&self, compaction: Option<Compaction>) -> Agreed {
        if self.0.values().any(Option::is_none) {
            return Agreed::default();
        }
        let mut retention: Vec<_> = self.known().map(|(_, it)| it.retention()).collect();
        retention.dedup();
        let graces: Option<Vec<_>> = self.known().map(|(_, it)| it.tombstone_grace).collect();
        let grace = graces.and_then(|graces| graces.into_iter().max());
        let compaction = compaction.zip(grace).map(|(rule, grace)| rule.tombstone_grace(grace));
        Agreed { retention, compaction }
    }

    fn warnings(&self, record: &ClusterRecord, cleans: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        let shown: Vec<_> = self.known().map(|(id, settings)| (id, settings.shown())).collect();
        for (index, (name, value, effect)) in shown.iter().take(1).flat_map(|it| &it.1).enumerate()
        {
            if shown.iter().any(|(_, all)| all[index].1 != *value) {
                let each = shown.iter().map(|(id, all)| format!("{} on node {id}", all[index].1));
                let each = each.collect::<Vec<_>>().join(", ");
                warnings.push(format!("members differ on {name} ({each}): {effect}"));
            }
        }
        for (id, settings) in &self.0 {
            match settings {
                None if cleans => warnings.push(format!(
                    "retention and compaction wait for the settings of node {id}: start it, \
                     upgrade it, or remove it"
                )),
                // Majority is also what a node has that was told nothing.
                Some(it) if it.commit == CommitRule::InSync && it.commit != record.commit => {
                    warnings.push(format!(
                        "node {id} has commit = in-sync, but the cluster was formed with majority, \
                         and keeps that"
                    ));
                }
                _ => {}
            }
        }
        warnings
    }
}

/// What this node found when it last compared its settings with the others'.
#[derive(Default)]
pub(super) struct Comparison {
    is_stored: AtomicBool,
    /// Each with how many comparisons in a row have given it.
    warnings: Mutex<Vec<(String, u32)>>,
}

impl Comparison {
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.lock().iter().map(|(warning, _)| warning.clone()).collect()
    }

    /// Logs a warning when it is found a second time. Members that start together do not all have
    /// their settings stored at the first look.
    fn note(&self, found: Vec<String>) {
        let mut warnings = self.warnings.lock();
        let count = |warning: String| {
            let before = warnings.iter().find(|(old, _)| *old == warning).map_or(0, |it| it.1);
            if before == 1 {
                tracing::warn!("{warning}");
            }
            (warning, before.saturating_add(1))
        };
        *warnings = found.into_iter().map(count).collect();
    }

    pub fn are_stored(&self) -> bool {
        self.is_stored.load(Ordering::Relaxed)
    }

    /// Reads every member's settings, and stores this node's if they are not there.
    pub async fn exchange(&self, partition: &Partition) -> Result<Agreed> {
        let (config, own) =
            (&partition.config.protocol, Settings::new(&partition.config, partition.identity()));
        let prefix = partition.records.settings_prefix(partition.served_log()?.id());
        let stored: BTreeMap<_, _> = partition.records.list(&prefix).await?.into_iter().collect();
        let of = |id: NodeId| -> Option<Settings> {
            serde_json::from_slice(&stored.get(&format!("{prefix}{id}"))?.value).ok()
        };
        if of(config.id).as_ref() != Some(&own) {
            let key = format!("{prefix}{}", config.id);
            let mut version = stored.get(&key).map_or(0, |stored| stored.version);
            let value = bytes::Bytes::from(serde_json::to_vec(&own).expect("settings encode"));
            while let Swap::Stale(now) =
                partition.records.swap(&key, version, Some(value.clone())).await?
            {
                version = now.version;
            }
        }
        self.is_stored.store(true, Ordering::Relaxed);

        let Some(record) = partition.record.borrow().clone() else { return Ok(Agreed::default()) };
        let admitted = record.members.iter().filter_map(|(&id, member)| {
            let identity = member.identity?;
            let settings = if id == config.id { Some(own.clone()) } else { of(id) };
            Some((id, settings.filter(|settings| settings.identity == identity)))
        });
        let members = Members(admitted.collect());
        let cleans = config.retention.is_some() || config.compaction.is_some();
        self.note(members.warnings(&record, cleans));
        Ok(members.agreed(config.compaction.clone()))
    }
}
