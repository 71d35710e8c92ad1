//! Sends a field as JSON inside a message, for reports that will gain fields.
//!
//! An older reader skips a field that it does not know. So a new one needs no new wire version, as
//! long as it has `#[serde(default)]` for the sake of older senders.

use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(crate) fn serialize<T: Serialize, S: Serializer>(value: &T, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&serde_json::to_string(value).map_err(S::Error::custom)?)
}

pub(crate) fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(
    input: D,
) -> Result<T, D::Error> {
    serde_json::from_str(<&str>::deserialize(input)?).map_err(D::Error::custom)
}
