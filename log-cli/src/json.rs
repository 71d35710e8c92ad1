//! The `json` format: one object a line. What `cat` writes, `append` reads back unchanged,
//! except for the nulls that only a Kafka producer can store.

mod key_field;
mod unique;

use std::collections::HashSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value};
use tidelog::{Entry, Record};

pub use self::key_field::key_field;
use self::unique::Unique;

type Object = Map<String, Value>;
type Header = (Vec<u8>, Vec<u8>);

/// Bytes go under `name` if they are text, and otherwise under `name_base64`.
fn put(object: &mut Object, name: &str, bytes: Option<&[u8]>) {
    match bytes.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)).transpose() {
        Ok(text) => object.insert(name.into(), text.into()),
        Err(bytes) => object.insert(format!("{name}_base64"), BASE64_STANDARD.encode(bytes).into()),
    };
}

pub fn of_entry(entry: &Entry, partition: Option<u32>) -> Value {
    let mut object = Object::new();
    object.extend(partition.map(|partition| ("partition".into(), partition.into())));
    object.insert("offset".into(), entry.offset().0.into());
    object.insert("timestamp".into(), entry.timestamp().into());
    put(&mut object, "key", entry.key());
    put(&mut object, "value", entry.value());
    object.insert("headers".into(), of_headers(entry));
    object.into()
}

/// An object if that can hold them; a list if a name repeats or any bytes are not text.
fn of_headers(entry: &Entry) -> Value {
    let mut seen = HashSet::new();
    let as_text = entry.headers().nullable().map(|(name, value)| {
        let name = str::from_utf8(name).ok().filter(|name| seen.insert(*name))?;
        Some((name.to_owned(), value.map(str::from_utf8).transpose().ok()?.into()))
    });
    let as_pair = |(name, value)| {
        let mut pair = Object::new();
        put(&mut pair, "name", Some(name));
        put(&mut pair, "value", value);
        Value::from(pair)
    };
    let object = as_text.collect::<Option<Object>>();
    object.map_or_else(|| entry.headers().nullable().map(as_pair).collect(), Value::from)
}

/// The fields of an object that have not been taken yet, with their names in lower case.
struct Fields(Object);

impl Fields {
    fn new(value: Value) -> Result<Self, String> {
        let Value::Object(object) = value else {
            return Err(r#"it is no object like {"value": "text"}"#.into());
        };
        let count = object.len();
        let fields: Object =
            object.into_iter().map(|(name, it)| (name.to_lowercase(), it)).collect();
        if fields.len() < count { Err("it has a field twice".into()) } else { Ok(Self(fields)) }
    }

    /// `None` if the field is absent, and `Some(None)` if it is null.
    fn bytes(&mut self, name: &str) -> Result<Option<Option<Vec<u8>>>, String> {
        let encoded_name = format!("{name}_base64");
        match (self.0.remove(name), self.0.remove(&encoded_name)) {
            (None, None) => Ok(None),
            (None | Some(Value::Null), None | Some(Value::Null)) => Ok(Some(None)),
            (Some(Value::String(text)), None | Some(Value::Null)) => Ok(Some(Some(text.into()))),
            (None | Some(Value::Null), Some(Value::String(text))) => {
                match BASE64_STANDARD.decode(text) {
                    Ok(bytes) => Ok(Some(Some(bytes))),
                    Err(error) => Err(format!("`{encoded_name}` is not base64: {error}")),
                }
            }
            (Some(Value::String(_)), Some(_)) => {
                Err(format!("it has both `{name}` and `{encoded_name}`"))
            }
            _ => Err(format!("`{name}` must be a string: put it in quotes")),
        }
    }

    /// A mistyped name would otherwise drop its data without a word.
    fn finish(self, known: &str) -> Result<(), String> {
        let unknown = self.0.keys().next();
        unknown.map_or(Ok(()), |name| Err(format!("the field {name:?} is unknown: use {known}")))
    }
}

fn headers(value: Option<Value>) -> Result<Vec<Header>, String> {
    let from_text = |(name, value): (String, Value)| match value {
        Value::String(value) => Ok((name.into(), value.into())),
        Value::Null => Err(format!(
            "the header {name:?} is null, which only a Kafka producer can store: write \"\""
        )),
        _ => Err(format!("the header {name:?} must be a string: put it in quotes")),
    };
    let from_pair = |pair: Value| {
        let mut fields = match pair {
            Value::Array(parts) if parts.len() == 2 => {
                Fields(["name", "value"].map(String::from).into_iter().zip(parts).collect())
            }
            pair => {
                Fields::new(pair).map_err(|_| "a header in a list needs a `name` and a `value`")?
            }
        };
        let pair = fields.bytes("name")?.flatten().zip(fields.bytes("value")?.flatten());
        fields.finish("name and value")?;
        pair.ok_or_else(|| "a header in a list needs a `name` and a `value`".to_owned())
    };
    match value {
        None | Some(Value::Null) => Ok(vec![]),
        Some(Value::Object(object)) => object.into_iter().map(from_text).collect(),
        Some(Value::Array(list)) => list.into_iter().map(from_pair).collect(),
        Some(_) => Err(r#"`headers` must be an object like {"name": "text"}"#.into()),
    }
}

/// The JSON on `line`, without a byte order mark or space around it. An empty line has none.
fn text_of(line: &[u8]) -> Result<Option<&str>, String> {
    let line = str::from_utf8(line).map_err(|_| "it is not UTF-8: save the file as UTF-8")?;
    Ok(Some(line.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty()))
}

/// Says why `line` did not parse. `advice` is for one that is JSON, but of the wrong shape.
fn explain(line: &str, error: &serde_json::Error, advice: &str) -> String {
    let cause = error.to_string().replace("at line 1 column", "at column");
    if error.is_data() {
        return format!("{cause}: {advice}");
    }
    // The parser's own words do not say what it met, such as a NaN or a comment.
    let (before, rest) =
        line.split_at_checked(error.column().saturating_sub(1)).unwrap_or_default();
    let found: String = rest.chars().take(if error.is_eof() { 0 } else { 12 }).collect();
    let place = if found.is_empty() { found } else { format!(", at {found:?}") };
    let advice = match before.ends_with('\r') {
        true => "end each line with a newline, not with a carriage return alone",
        false => "write one object on each line",
    };
    format!("it is not JSON ({cause}{place}): {advice}")
}

/// Gives `store` the record on `line`. An empty line has none.
pub fn parse<T>(line: &[u8], store: impl FnOnce(Record<'_>) -> T) -> Result<Option<T>, String> {
    let Some(line) = text_of(line)? else { return Ok(None) };
    let Unique(value) = serde_json::from_str(line).map_err(|error| {
        explain(line, &error, "drop one, or for headers write a list of names and values")
    })?;
    let mut fields = Fields::new(value)?;
    fields.0.remove("partition");
    fields.0.remove("offset");
    let (key, value) = (fields.bytes("key")?.flatten(), fields.bytes("value")?);
    let headers = headers(fields.0.remove("headers"))?;
    let timestamp = fields.0.remove("timestamp").filter(|time| !time.is_null());
    let timestamp =
        timestamp.map(|time| time.as_i64().ok_or("`timestamp` must be whole Unix milliseconds"));
    fields.finish("value, key, headers and timestamp")?;

    let record = match (&value, &key) {
        (None, _) => return Err("it has no `value`".into()),
        (Some(None), None) => {
            return Err("a null `value` deletes a key, and it has no `key`".into());
        }
        (Some(None), Some(key)) => Record::tombstone(key),
        (Some(Some(value)), key) => {
            key.iter().fold(Record::new(value), |record, key| record.key(key))
        }
    };
    let headers: Vec<_> = headers.iter().map(|(name, value)| (&name[..], &value[..])).collect();
    let record = timestamp.transpose()?.into_iter().fold(record, Record::timestamp);
    Ok(Some(store(record.headers(&headers))))
}
