//! What a log remembers of its bucket.

use std::time::Duration;

use log_core::Take;

use super::Put;

/// Stands for a number that is not set.
const UNSET: u64 = u64::MAX;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Binding {
    pub url: String,
    /// Names the directory that may publish there, as opposed to its copies.
    pub home: Option<u64>,
    pub local_bytes: Option<u64>,
    pub local_age: Option<Duration>,
    pub upload_interval: Option<Duration>,
}

impl Binding {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let millis = |time: Option<Duration>| time.and_then(|it| it.as_millis().try_into().ok());
        let numbers =
            [self.home, self.local_bytes, millis(self.local_age), millis(self.upload_interval)];
        out.put(&numbers.map(|number| number.unwrap_or(UNSET)));
        out.put(&[self.url.len() as u64]);
        out.extend(self.url.as_bytes());
    }

    pub fn decode(rest: &mut Take<'_>) -> Option<Self> {
        let mut number = || rest.u64().map(|it| (it != UNSET).then_some(it));
        let (home, local_bytes) = (number()?, number()?);
        let [local_age, upload_interval] =
            [number()?, number()?].map(|it| it.map(Duration::from_millis));
        let length = rest.u64()?.try_into().ok()?;
        let url = str::from_utf8(rest.bytes(length)?).ok()?.to_owned();
        Some(Self { url, home, local_bytes, local_age, upload_interval })
    }
}
