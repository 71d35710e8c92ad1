//! A topic's settings as text. They have the names and the forms of a node's.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use log_segment::{Compression, Result};

use super::invalid;
use super::text::{Parsed, canonical, codec, count, rule, size, switch, time};
use crate::TopicOptions;
use crate::protocol::CommitRule;
use crate::topics::{Label, Settings};

#[derive(Clone, Copy)]
enum Form {
    /// With the least that makes sense.
    Size(u64),
    Time(u64),
    Count,
    Switch,
    Rule,
    Codec,
}

const FORMS: [(&str, Form); 19] = [
    ("commit", Form::Rule),
    ("compact", Form::Switch),
    ("compaction_lag", Form::Time(0)),
    ("compression", Form::Codec),
    ("drop_applied", Form::Switch),
    ("kafka_append_time", Form::Switch),
    ("kafka_batch_bytes", Form::Size(0)),
    ("local_age", Form::Time(0)),
    ("local_bytes", Form::Size(0)),
    ("max_age", Form::Time(0)),
    ("max_bytes", Form::Size(0)),
    ("max_lag", Form::Time(10)),
    ("max_producers", Form::Count),
    ("min_in_sync", Form::Count),
    ("pass_cursors", Form::Switch),
    ("segment_age", Form::Time(1)),
    ("segment_bytes", Form::Size(1)),
    ("tombstone_grace", Form::Time(0)),
    ("upload_interval", Form::Time(1)),
];

fn form(name: &str) -> Option<Form> {
    FORMS.iter().find(|(known, _)| *known == name).map(|(_, form)| *form)
}

impl Form {
    /// `None` for the default.
    fn parse(self, text: &str) -> Parsed<Option<u64>> {
        let value = match self {
            _ if text.eq_ignore_ascii_case("default") => return Ok(None),
            Self::Size(_) => size(text)?,
            Self::Time(_) => time(text)?.as_millis().try_into().map_err(|_| "it is too long")?,
            Self::Count => count(text)? as u64,
            Self::Switch => return Ok(switch(text)?.then_some(1)),
            Self::Rule => return Ok((rule(text)? == CommitRule::InSync).then_some(1)),
            Self::Codec => return Ok(Some(codec(text)?.code().into()).filter(|&code| code > 0)),
        };
        match self {
            Self::Size(least) | Self::Time(least) if value < least => {
                Err(format!("the least is {}", self.show(least)))
            }
            _ => Ok(Some(value)),
        }
    }

    fn show(self, value: u64) -> String {
        match self {
            Self::Size(_) | Self::Count => value.to_string(),
            Self::Time(_) => humantime::format_duration(Duration::from_millis(value)).to_string(),
            Self::Switch => (value != 0).to_string(),
            Self::Rule => if value == 0 { "majority" } else { "in-sync" }.into(),
            Self::Codec => (value.try_into().ok().and_then(Compression::from_code))
                .map_or_else(|| value.to_string(), |codec| codec.to_string()),
        }
    }
}

/// `settings` with these changes.
fn change(mut settings: Settings, changes: &[(String, String)]) -> Result<Settings> {
    let was_compacted = settings.compaction().is_some();
    for (name, text) in changes {
        let known_as = canonical(name);
        let Some(form) = form(&known_as) else {
            let names = FORMS.map(|(name, _)| name).join(", ");
            return Err(invalid(format!("a topic has no setting {name:?}: it has {names}")));
        };
        match form.parse(text.trim()) {
            Ok(Some(value)) => settings.0.insert(known_as, value),
            Ok(None) => settings.0.remove(&known_as),
            Err(advice) => return Err(invalid(format!("{name} cannot be {text:?}: {advice}"))),
        };
    }
    // Turning compaction off takes its settings along.
    if was_compacted && settings.compaction().is_none() {
        settings.0.retain(|name, _| !Settings::OF_COMPACTION.contains(&name.as_str()));
    }
    Ok(settings)
}

/// The settings that are not at their default, as text that [`change`] takes.
pub(crate) fn show(settings: &Settings) -> BTreeMap<String, String> {
    let shown = |(name, &value): (&String, &u64)| {
        (name.clone(), form(name).unwrap_or(Form::Count).show(value))
    };
    settings.0.iter().filter(|(name, _)| !Settings::is_note(name)).map(shown).collect()
}

/// What a topic is made with. A number that is left open is the cluster's choice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct Shape {
    pub partitions: Option<u32>,
    pub replicas: Option<u32>,
    pub settings: Settings,
}

#[doc(hidden)]
impl Shape {
    pub fn of(label: &Label) -> Self {
        let Label { partitions, replicas, settings, .. } = label.clone();
        Self { partitions: Some(partitions), replicas: Some(replicas), settings }
    }

    pub(crate) fn with(self, options: &TopicOptions) -> Result<Self> {
        Ok(Self {
            partitions: options.partitions.or(self.partitions),
            replicas: options.replicas.or(self.replicas),
            settings: change(self.settings, &options.settings)?,
        })
    }

    /// From text such as `partitions=3,max_age=7d`.
    pub(super) fn parse(text: &str) -> Parsed<Self> {
        let mut options = TopicOptions::new();
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (name, value) =
                pair.split_once('=').ok_or("write NAME=VALUE for each, with commas between")?;
            let number = || count(value.trim()).map(|it| it.try_into().unwrap_or(u32::MAX));
            options = match canonical(name.trim()).as_str() {
                "partitions" => options.partitions(number()?),
                "replicas" => options.replicas(number()?),
                name => options.set(name, value),
            };
        }
        let shape = Self::default().with(&options).map_err(|error| error.to_string())?;
        let Self { partitions, replicas, settings } = shape.clone();
        let replicas = replicas.unwrap_or(settings.min_in_sync().unwrap_or(1) as u32);
        let (name, partitions) = ("topic".into(), partitions.unwrap_or(1));
        let label = Label { name, created: 0, revision: 0, partitions, replicas, settings };
        crate::topics::admin::check_new(&label).map(|()| shape).map_err(|it| it.to_string())
    }
}

/// As [`Shape::parse`] takes it.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = [("partitions", self.partitions), ("replicas", self.replicas)];
        let numbers = numbers.into_iter().filter_map(|(name, it)| Some(format!("{name}={}", it?)));
        let settings = show(&self.settings).into_iter().map(|(name, it)| format!("{name}={it}"));
        f.write_str(&numbers.chain(settings).collect::<Vec<_>>().join(","))
    }
}
