//! One entry: what a caller gives, its bytes, and the borrowed view of them.
//!
//! An entry's bytes hold no offset, so they are encoded and checksummed before any lock is taken.

use alloc::vec::Vec;

use crate::{FormatError, Take};

const KEY: u8 = 1;
const HEADERS: u8 = 2;
const TIMESTAMP: u8 = 4;
const TOMBSTONE: u8 = 8;
/// It has a null that only format 2 can store: a header's value, or a value without a key. So only
/// an entry that was inflated from that format has this flag.
const NULLS: u8 = 16;
/// In place of the length of a header's value.
const NULL: u32 = u32::MAX;

/// An entry to append. Any bytes convert into one that has only a value.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    value: Option<&'a [u8]>,
    pub(crate) key: Option<&'a [u8]>,
    headers: &'a [(&'a [u8], &'a [u8])],
    pub(crate) timestamp: Option<i64>,
}

impl<'a> Record<'a> {
    /// An entry with this value, which may be empty.
    #[inline]
    pub fn new(value: &'a [u8]) -> Self {
        Self { value: Some(value), key: None, headers: &[], timestamp: None }
    }

    /// Its key, if it has one.
    #[inline]
    pub fn key_bytes(&self) -> Option<&'a [u8]> {
        self.key
    }

    /// An entry without a value, which says that `key` is deleted.
    pub fn tombstone(key: &'a [u8]) -> Self {
        Self { value: None, ..Self::new(&[]).key(key) }
    }

    /// Sets the key. Compaction keeps the newest entry of each key.
    #[must_use]
    pub fn key(self, key: &'a [u8]) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Sets the headers: pairs of name and value, kept in order.
    #[must_use]
    pub fn headers(self, headers: &'a [(&'a [u8], &'a [u8])]) -> Self {
        Self { headers, ..self }
    }

    /// Sets the timestamp, in Unix milliseconds. Without one, an entry has its append time.
    #[must_use]
    pub fn timestamp(self, timestamp: i64) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// The size that counts against the entry limit: key, headers and value.
    #[inline]
    pub fn bytes(&self) -> usize {
        let length = |part: Option<&[u8]>| part.map_or(0, <[u8]>::len);
        length(self.key).saturating_add(self.header_bytes()).saturating_add(length(self.value))
    }

    #[inline]
    fn header_bytes(&self) -> usize {
        let sizes = self.headers.iter().map(|(name, value)| 8 + name.len() + value.len());
        sizes.fold(0, usize::saturating_add)
    }

    /// The caller has checked that every length fits in 32 bits.
    #[inline(always)]
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let headers = self.headers.iter().map(|&(name, value)| (name, Some(value)));
        put_entry(out, self.timestamp, self.key, (headers, self.header_bytes()), self.value);
    }
}

/// Appends an entry. The headers come with the size that they will take.
#[inline(always)]
pub(crate) fn put_entry<'a>(
    out: &mut Vec<u8>,
    timestamp: Option<i64>,
    key: Option<&[u8]>,
    (headers, header_bytes): (impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>, usize),
    value: Option<&[u8]>,
) {
    let (flag, start) = (|flag, set| if set { flag } else { 0 }, out.len());
    out.push(
        flag(KEY, key.is_some())
            | flag(HEADERS, header_bytes > 0)
            | flag(TIMESTAMP, timestamp.is_some())
            | flag(TOMBSTONE, value.is_none())
            | flag(NULLS, value.is_none() && key.is_none()),
    );
    if let Some(timestamp) = timestamp {
        out.extend(timestamp.to_le_bytes());
    }
    if let Some(key) = key {
        put_sized(out, key);
    }
    if header_bytes > 0 {
        out.extend((header_bytes as u32).to_le_bytes());
        for (name, value) in headers {
            put_sized(out, name);
            match value {
                Some(value) => put_sized(out, value),
                None => {
                    out[start] |= NULLS;
                    out.extend(NULL.to_le_bytes());
                }
            }
        }
    }
    out.extend_from_slice(value.unwrap_or_default());
}

/// Whether these bytes of an entry may stand in a stored batch of format 1.
pub(crate) fn has_plain_flags(entry: &[u8]) -> bool {
    entry.first().is_some_and(|&flags| flags < NULLS)
}

fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u32).to_le_bytes());
    out.extend_from_slice(bytes);
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Record<'a> {
    #[inline]
    fn from(value: &'a T) -> Self {
        Self::new(value.as_ref())
    }
}

/// A stored entry, borrowed from its batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EntryRef<'a> {
    value: Option<&'a [u8]>,
    key: Option<&'a [u8]>,
    headers: &'a [u8],
    timestamp: Option<i64>,
}

impl<'a> EntryRef<'a> {
    /// Splits an entry's bytes into their parts. It checks no checksum: the batch holds those.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FormatError> {
        match bytes {
            [0, value @ ..] => Ok(Self { value: Some(value), ..Self::default() }),
            [flags, ..] if *flags >= 2 * NULLS => Err(FormatError::Unsupported),
            _ => Self::parse_parts(Take(bytes)).ok_or(FormatError::Malformed),
        }
    }

    fn parse_parts(mut rest: Take<'a>) -> Option<Self> {
        let flags = rest.u8()?;
        let mut entry = Self::default();
        if flags & TIMESTAMP != 0 {
            entry.timestamp = Some(rest.i64()?);
        }
        if flags & KEY != 0 {
            entry.key = Some(rest.sized()?);
        }
        if flags & HEADERS != 0 {
            entry.headers = rest.sized()?;
            let mut pairs = Take(entry.headers);
            while !pairs.0.is_empty() {
                let (_, value) = take_header(&mut pairs)?;
                if value.is_none() && flags & NULLS == 0 {
                    return None;
                }
            }
        }
        if flags & TOMBSTONE == 0 {
            entry.value = Some(rest.0);
        } else if entry.key.is_none() && flags & NULLS == 0 || !rest.0.is_empty() {
            return None;
        }
        Some(entry)
    }

    /// Whether a batch of format 1 can hold it. One from Kafka may have a header with a null value,
    /// or neither a key nor a value.
    #[doc(hidden)]
    pub fn fits_format_1(&self) -> bool {
        (self.key.is_some() || self.value.is_some())
            && self.headers().nullable().all(|(_, value)| value.is_some())
    }

    /// The value, or `None` for a tombstone.
    #[inline]
    pub fn value(&self) -> Option<&'a [u8]> {
        self.value
    }

    /// The key, if it has one.
    #[inline]
    pub fn key(&self) -> Option<&'a [u8]> {
        self.key
    }

    /// The headers, in the order given.
    #[inline]
    pub fn headers(&self) -> Headers<'a> {
        Headers(Take(self.headers))
    }

    /// The timestamp that the caller gave, if any.
    #[inline]
    pub fn timestamp(&self) -> Option<i64> {
        self.timestamp
    }

    /// The size that counts against the entry limit: key, headers and value.
    pub fn bytes(&self) -> usize {
        self.key.map_or(0, <[u8]>::len) + self.headers.len() + self.value.map_or(0, <[u8]>::len)
    }
}

#[inline]
fn take_header<'a>(rest: &mut Take<'a>) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    let (name, length) = (rest.sized()?, rest.u32()?);
    Some((name, if length == NULL { None } else { Some(rest.bytes(length as usize)?) }))
}

/// An entry's headers, as pairs of name and value. A null value, which only a Kafka producer can
/// send, is given as empty.
#[derive(Clone, Debug)]
pub struct Headers<'a>(Take<'a>);

impl<'a> Headers<'a> {
    /// The same, with `None` for a null value.
    #[inline]
    pub fn nullable(mut self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + Clone {
        core::iter::from_fn(move || take_header(&mut self.0))
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a [u8], &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        take_header(&mut self.0).map(|(name, value)| (name, value.unwrap_or_default()))
    }
}
