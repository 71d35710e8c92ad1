//! Settings as text: the one place that reads them, for files, flags and bindings alike.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use log_segment::{Compression, Result};
use toml::Value;

use super::topic::Shape;
use super::{Config, Password, invalid};
use crate::net::printable;
use crate::protocol::{CommitRule, NodeId};

pub(crate) type Parsed<T> = Result<T, String>;

fn number<T: std::str::FromStr>(text: &str) -> Parsed<T> {
    text.parse().map_err(|_| "write a whole number".into())
}

pub(super) fn count(text: &str) -> Parsed<usize> {
    number(text).ok().filter(|count| *count > 0).ok_or("write a whole number above zero".into())
}

pub(super) fn size<T: TryFrom<u64>>(text: &str) -> Parsed<T> {
    Config::parse_size(text)?.try_into().map_err(|_| "it is too large for this machine".into())
}

pub(crate) fn time(text: &str) -> Parsed<Duration> {
    Config::parse_duration(text)
}

pub(crate) fn switch(text: &str) -> Parsed<bool> {
    text.to_ascii_lowercase().parse().map_err(|_| "write true or false".into())
}

pub(super) fn rule(text: &str) -> Parsed<CommitRule> {
    match text.to_ascii_lowercase().replace('_', "-").as_str() {
        "majority" => Ok(CommitRule::Majority),
        "in-sync" => Ok(CommitRule::InSync),
        _ => Err("write majority or in-sync".into()),
    }
}

pub(super) fn codec(text: &str) -> Parsed<Compression> {
    text.parse::<Compression>().map_err(|unknown| unknown.to_string())
}

fn peers(text: &str) -> Parsed<BTreeMap<NodeId, String>> {
    let mut peers = BTreeMap::new();
    for peer in text.split(',') {
        let parsed = peer.split_once('=').and_then(|(id, at)| Some((id.trim().parse().ok()?, at)));
        let (id, address) =
            parsed.ok_or("write ID=HOST:PORT for each member, with commas between")?;
        if peers.insert(NodeId(id), address.trim().to_owned()).is_some() {
            return Err(format!("node {id} is listed twice"));
        }
    }
    Ok(peers)
}

pub(super) fn canonical(name: &str) -> String {
    name.to_ascii_lowercase().replace('-', "_")
}

/// A TOML value as the text that the flag of the same name would take.
fn flatten(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(flatten).collect::<Vec<_>>().join(","),
        Value::Table(table) => {
            let pairs = table.iter().map(|(key, value)| format!("{key}={}", flatten(value)));
            pairs.collect::<Vec<_>>().join(",")
        }
        other => other.to_string(),
    }
}

/// The text for the setting `name`. A refusal never shows the value, which may hold a password.
fn text_of(name: &str, value: &Value) -> Parsed<String> {
    match value {
        Value::Table(peers) if name == "peers" => {
            match peers.keys().find(|key| !key.trim().starts_with(|c: char| c.is_ascii_digit())) {
                Some(key) => Err(format!("{key} is no node's id: put settings above [peers]")),
                None => Ok(flatten(value)),
            }
        }
        Value::Table(_) if name == "topic_defaults" => Ok(flatten(value)),
        Value::Table(_) => Err(format!("there is no section [{name}]: put settings at the top")),
        Value::String(_) => Ok(flatten(value)),
        // TOML would turn `1.10` into 1.1, and `1_000` into 1000.
        _ if name == "etcd_password" => Err(format!("{name} is text: put it in quotes")),
        _ => Ok(flatten(value)),
    }
}

fn is_path(name: &str) -> bool {
    name.starts_with("tls_")
        || name.starts_with("etcd_tls_")
        || matches!(name, "etcd_password_file" | "users")
}

impl Config {
    /// Changes one setting, named as in the configuration file: `set("max_lag", "5s")`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let known_as = canonical(name);
        // Spaces around a password are part of it.
        let text = if known_as == "etcd_password" { value } else { value.trim() };
        match self.assign(&known_as, text) {
            Ok(true) => Ok(()),
            Ok(false) => Err(invalid(format!("there is no setting {name:?}"))),
            Err(advice) => Err(invalid(format!("{name} cannot be {value:?}: {advice}"))),
        }
    }

    /// Applies the settings in a TOML file. Relative paths in it start from the file's directory.
    pub fn load(&mut self, file: impl AsRef<Path>) -> Result<()> {
        let file = file.as_ref();
        let unusable = |cause: &str| invalid(format!("cannot use {file:?}: {}", printable(cause)));
        let text = std::fs::read_to_string(file).map_err(|cause| unusable(&cause.to_string()))?;
        let table = text.parse::<toml::Table>().map_err(|cause| {
            let before =
                &text.as_bytes()[..cause.span().map_or(0, |span| span.start.min(text.len()))];
            let line = 1 + before.iter().filter(|byte| **byte == b'\n').count();
            unusable(&format!("line {line} is not valid TOML: {}", cause.message()))
        })?;
        // In order of name, however that is spelled: `compact` comes before `tombstone_grace`.
        let mut settings = BTreeMap::new();
        for (name, value) in &table {
            let setting = canonical(name).replace("password_file", "password");
            if let Some((other, _)) = settings.insert(setting, (name, value)) {
                return Err(unusable(&format!("{other} and {name} are the same setting")));
            }
        }
        for (name, value) in settings.into_values() {
            let mut text = text_of(&canonical(name), value).map_err(|cause| unusable(&cause))?;
            if is_path(&canonical(name)) {
                text = file.with_file_name("").join(text.trim()).to_string_lossy().into_owned();
            }
            self.set(name, &text).map_err(|error| unusable(&error.to_string()))?;
        }
        Ok(())
    }

    /// Returns whether the name is known.
    fn assign(&mut self, name: &str, text: &str) -> Parsed<bool> {
        let protocol = &mut self.protocol;
        match name {
            "id" => self.id = Some(number(text)?),
            "listen" => self.listen = Some(text.into()),
            "peers" => protocol.peers = peers(text)?,
            "commit" => protocol.commit = rule(text)?,
            "min_in_sync" => protocol.min_in_sync = Some(count(text)?),
            "max_lag" => protocol.max_lag = time(text)?,
            "failure_timeout" => protocol.failure_timeout = time(text)?,
            "disk_timeout" => protocol.disk_timeout = time(text)?,
            "fetch_bytes" => protocol.fetch_bytes = size(text)?,
            "catch_up_bytes_per_second" => protocol.catch_up_bytes_per_second = size(text)?,
            "scrub_bytes_per_second" => protocol.scrub_bytes_per_second = size(text)?,
            "scrub_interval" => protocol.scrub_interval = time(text)?,
            "clean_interval" => protocol.clean_interval = time(text)?,
            "segment_bytes" => self.store = self.store.clone().segment_bytes(size(text)?),
            "segment_age" => self.store = self.store.clone().segment_age(time(text)?),
            "max_producers" => self.store = self.store.clone().max_producers(count(text)?),
            "compression" => self.store = self.store.clone().compression(codec(text)?),
            "max_bytes" => protocol.retention.get_or_insert_default().max_bytes = Some(size(text)?),
            "max_age" => protocol.retention.get_or_insert_default().max_age = Some(time(text)?),
            "drop_applied" => {
                protocol.retention.get_or_insert_default().drop_applied = switch(text)?
            }
            "pass_cursors" => {
                protocol.retention.get_or_insert_default().pass_cursors = switch(text)?
            }
            "compact" => {
                let compaction = protocol.compaction.take().unwrap_or_default();
                protocol.compaction = switch(text)?.then_some(compaction);
            }
            "tombstone_grace" => match &mut protocol.compaction {
                Some(compaction) => compaction.tombstone_grace = time(text)?,
                None => return Err("it needs compact = true".into()),
            },
            "entry_bytes" => self.limits.entry_bytes = size(text)?,
            "batch_bytes" => self.limits.batch_bytes = size(text)?,
            "key_bytes" => self.limits.key_bytes = size(text)?,
            "max_pending_bytes" => protocol.max_pending_bytes = size(text)?,
            "in_flight_bytes" => self.in_flight_bytes = size(text)?,
            "max_connections" => self.max_connections = count(text)?,
            "max_handshakes" => self.max_handshakes = count(text)?,
            "handshake_timeout" => self.handshake_timeout = time(text)?,
            "tls_ca" => self.tls[0] = Some(PathBuf::from(text)),
            "tls_cert" => self.tls[1] = Some(PathBuf::from(text)),
            "tls_key" => self.tls[2] = Some(PathBuf::from(text)),
            "insecure" => self.insecure = switch(text)?,
            "etcd" => self.etcd = Some(text.into()),
            "etcd_prefix" => self.etcd_prefix = text.into(),
            "etcd_tls_ca" => self.etcd_access.tls_ca = Some(text.into()),
            "etcd_tls_cert" => self.etcd_access.tls_cert = Some(text.into()),
            "etcd_tls_key" => self.etcd_access.tls_key = Some(text.into()),
            "etcd_user" => self.etcd_access.user = Some(text.into()),
            "etcd_password" => self.etcd_access.password = Some(Password::Given(text.into())),
            "etcd_password_file" => self.etcd_access.password = Some(Password::File(text.into())),
            "metrics" => self.metrics = Some(text.into()),
            "checkpoint_entries" => self.checkpoint_entries = number(text)?,
            "checkpoint_bytes" => self.checkpoint_bytes = size(text)?,
            "zone" => self.zone = Some(text.into()),
            "replace_after" => self.replace_after = time(text)?,
            "topic_defaults" => self.topic_defaults = Shape::parse(text)?,
            "kafka" => self.kafka.listen = Some(text.into()),
            "kafka_advertise" => self.kafka.advertise = Some(text.into()),
            "auto_create_topics" => self.kafka.auto_create_topics = Some(switch(text)?),
            "bucket" => self.bucket.url = Some(text.into()),
            "users" => self.kafka.users = Some(text.into()),
            "timeout" => self.client.timeout = time(text)?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Config> {
        let dir = tempfile::TempDir::new().unwrap();
        std::fs::write(dir.path().join("node.toml"), text).unwrap();
        let mut config = Config::new("data");
        config.load(dir.path().join("node.toml"))?;
        config.check().map(|_| config)
    }

    #[test]
    fn a_file_reads_the_same_however_it_is_spelled() {
        let plain = "id = 2\npeers = '1=a:1,2=b:2'\ncommit = 'in-sync'\nmax_bytes = '1MiB'\n";
        let windows = "\u{feff}ID = \"2\"\r\n\r\nCommit = 'IN-SYNC'\r\nmax-bytes = 1048576\r\n\
                       [peers]\r\n1 = 'a:1'\r\n2 = ' b:2 '\r\n";
        let listed = "id = 2\npeers = ['1=a:1', '2=b:2']\ncommit = 'in_sync'\nmax_bytes = '1 mib'";
        for text in [plain, windows, listed] {
            let protocol = load(text).unwrap().protocol;
            assert_eq!((protocol.id, protocol.commit), (NodeId(2), CommitRule::InSync));
            assert_eq!(protocol.peers.into_values().collect::<Vec<_>>(), ["a:1", "b:2"]);
            assert_eq!(protocol.retention.unwrap().max_bytes, Some(1 << 20));
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_the_cause() {
        for (text, cause) in [
            ("max_lagg = '1s'", "no setting \"max_lagg\""),
            ("max_lag = 10", "such as 500ms"),
            ("max_bytes = -1", "such as 64MiB"),
            ("id = 1\n\nlisten = a:1", "line 3"),
            ("peers = '1=a:1,1=b:2'", "listed twice"),
            ("peers = '1=a:1'", "--id"),
            ("id = 2\npeers = '1=a:1'", "this node, 2"),
            ("max-lag = '1s'\nmax_lag = '2s'", "same setting"),
            ("listen = 'nowhere'", "HOST:PORT"),
            ("", "--listen"),
            ("max_age = '1 30m'", "M is months"),
            ("etcd_password = 1.10", "in quotes"),
            ("[peers]\n1 = 'a:1'\nmax_age = '7d'", "above [peers]"),
            ("listen = 'a:1'\netcd_user = 'u'", "need --etcd URL"),
            ("listen = 'a:1'\netcd = 'http://a:2'\netcd_user = 'u'", "--etcd-password-file"),
            ("listen = 'a:1'\netcd = 'http://a:2'\netcd_tls_ca = 'ca'", "https://"),
            ("listen = 'a:1'\netcd = 'https://a:2'\netcd_tls_cert = 'c'", "--etcd-tls-key"),
            ("etcd_password = 'a'\netcd_password_file = 'b'", "same setting"),
        ] {
            let error = load(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?} gave {error:?}");
        }
    }

    #[test]
    fn a_password_shows_in_no_error_and_no_debug_output() {
        let node = "listen = 'a:1'\netcd_user = 'u'\n";
        for rest in [
            "etcd = 'http://a:2'\netcd_password = 'hunter2'",
            "etcd = 'http://u:hunter2@a:2'",
            "etcd_pasword = 'hunter2'",
            "etcd_password = hunter2",
            "[etcd]\npassword = 'hunter2'",
            "[peers]\n1 = 'a:1'\netcd_password = 'hunter2'",
        ] {
            let shown = format!("{:?}", load(&format!("{node}{rest}")));
            assert!(!shown.contains("hunter2"), "{shown}");
        }
    }

    #[test]
    fn paths_in_a_file_start_from_its_directory() {
        let [ca, cert, _] =
            load("listen = 'a:1'\ntls_ca = 'ca.pem'\ntls_cert = '/c.pem'").unwrap().tls;
        assert!(ca.is_some_and(|ca| ca.is_absolute() && ca.ends_with("ca.pem")));
        assert_eq!(cert, Some("/c.pem".into()));
    }
}
