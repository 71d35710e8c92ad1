//! Finds the key of a line of JSON in one of its fields, for `append --key-field`.

use std::borrow::Cow;

use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The key that the field `name` of `line` holds: a string's text, or a number as it is written.
/// An empty line has none.
pub fn key_field<'a>(line: &'a [u8], name: &str) -> Result<Option<Cow<'a, str>>, String> {
    let Some(line) = super::text_of(line)? else { return Ok(None) };
    if line.starts_with('[') {
        return Err(
            "expected an object, not a list: put each on a line, as `jq -c '.[]'` does".into()
        );
    }
    let mut input = serde_json::Deserializer::from_str(line);
    let found = input.deserialize_map(Field(name)).and_then(|it| input.end().map(|()| it));
    let text = found.map_err(|error| {
        super::explain(line, &error, "write one object on each line, with the key's field once")
    })?;
    let text = text.ok_or_else(|| {
        format!("it has no field {name:?}: add it, or check the spelling of --key-field")
    })?;
    let kind = match text.get().as_bytes().first() {
        Some(b'"') => {
            let key = serde_json::from_str(text.get()).map(|key| Some(Cow::Owned(key)));
            return key.map_err(|_| format!("{name:?} has half of a \\u surrogate pair: mend it"));
        }
        Some(b'-' | b'0'..=b'9') => return Ok(Some(text.get().into())),
        Some(b'{') => "an object",
        Some(b'[') => "a list",
        _ => text.get(),
    };
    Err(format!("{name:?} is {kind}, but a key must be a string or a number"))
}

/// Takes one field of an object as it is written, and checks only the syntax of the others.
struct Field<'a>(&'a str);

impl<'de> Visitor<'de> for Field<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some(name) = fields.next_key::<String>()? {
            if name != self.0 {
                fields.next_value::<IgnoredAny>()?;
            } else if found.replace(fields.next_value()?).is_some() {
                return Err(A::Error::custom(format_args!("it has {name:?} twice")));
            }
        }
        Ok(found)
    }
}
