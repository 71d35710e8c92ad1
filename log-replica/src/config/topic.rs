//! A topic's settings as text. They have the names and the forms of a node's.

use std::collections::BTreeMap;
use std::time::Duration;

use log_segment::{Compression, Result};

use super::invalid;
use super::text::{Parsed, canonical, codec, count, rule, size, switch, time};
use crate::protocol::CommitRule;
use crate::topics::Settings;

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

const FORMS: [(&str, Form); 13] = [
    ("commit", Form::Rule),
    ("compact", Form::Switch),
    ("compression", Form::Codec),
    ("drop_applied", Form::Switch),
    ("max_age", Form::Time(0)),
    ("max_bytes", Form::Size(0)),
    ("max_lag", Form::Time(10)),
    ("max_producers", Form::Count),
    ("min_in_sync", Form::Count),
    ("pass_cursors", Form::Switch),
    ("segment_age", Form::Time(1)),
    ("segment_bytes", Form::Size(1)),
    ("tombstone_grace", Form::Time(0)),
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
pub(crate) fn change(mut settings: Settings, changes: &[(String, String)]) -> Result<Settings> {
    let had_grace = settings.0.contains_key("tombstone_grace");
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
    // Turning compaction off takes its grace along.
    if had_grace && settings.compaction().is_none() {
        settings.0.remove("tombstone_grace");
    }
    Ok(settings)
}

/// The settings that are not at their default, as text that [`change`] takes.
pub(crate) fn show(settings: &Settings) -> BTreeMap<String, String> {
    let shown = |(name, &value): (&String, &u64)| {
        (name.clone(), form(name).unwrap_or(Form::Count).show(value))
    };
    settings.0.iter().map(shown).collect()
}
