//! The codecs. Each is a Cargo feature, and a build without one says so when it meets it.
//!
//! Inflating takes memory as the output grows, never by a size that the input claims, and stops at
//! the limit.

use alloc::borrow::Cow;
use alloc::vec::Vec;
use core::fmt;
use core::str::FromStr;

use crate::FormatError;

#[cfg(feature = "gzip")]
mod gzip;
#[cfg(feature = "lz4")]
mod lz4;
#[cfg(feature = "snappy")]
mod snappy;
#[cfg(any(feature = "gzip", feature = "lz4"))]
mod stream;
#[cfg(feature = "zstd")]
mod zstd;

/// How entries are compressed. The numbers are Kafka's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    #[default]
    None = 0,
    /// For Kafka's clients that have nothing better.
    Gzip = 1,
    /// For Kafka's clients. It is read both raw and in the framing of xerial's library.
    Snappy = 2,
    /// The fastest.
    Lz4 = 3,
    /// The smallest.
    Zstd = 4,
}

/// Why bytes did not inflate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(any(feature = "gzip", feature = "snappy", feature = "lz4", feature = "zstd")),
    allow(dead_code)
)]
enum InflateError {
    Corrupt,
    PastLimit,
}

struct Codec {
    /// Appends to its output.
    compress: fn(&[u8], &mut Vec<u8>) -> Option<()>,
    /// Gives no more bytes than the limit.
    inflate: fn(&[u8], usize) -> Result<Vec<u8>, InflateError>,
}

impl Compression {
    const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The one with this [number](Self::code).
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }

    /// Its number, on disk and in Kafka's protocol.
    pub fn code(self) -> u8 {
        self as u8
    }

    /// Its name in settings, which is also that of its Cargo feature.
    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    /// Fails if this build lacks the codec.
    pub fn check(self) -> Result<(), FormatError> {
        if self == Self::None { Ok(()) } else { self.codec().map(drop) }
    }

    fn codec(self) -> Result<Codec, FormatError> {
        match self {
            #[cfg(feature = "gzip")]
            Self::Gzip => Ok(gzip::CODEC),
            #[cfg(feature = "snappy")]
            Self::Snappy => Ok(snappy::CODEC),
            #[cfg(feature = "lz4")]
            Self::Lz4 => Ok(lz4::CODEC),
            #[cfg(feature = "zstd")]
            Self::Zstd => Ok(zstd::CODEC),
            _ => Err(FormatError::MissingCodec(self)),
        }
    }

    /// Appends `bytes` to `out`, compressed.
    pub(crate) fn compress(self, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), FormatError> {
        if self == Self::None {
            out.extend_from_slice(bytes);
            return Ok(());
        }
        (self.codec()?.compress)(bytes, out).ok_or(FormatError::Malformed)
    }

    /// `None` if there is more than `limit`.
    pub(crate) fn inflate_within(
        self,
        bytes: &[u8],
        limit: usize,
    ) -> Result<Option<Cow<'_, [u8]>>, FormatError> {
        if self == Self::None {
            return Ok((bytes.len() <= limit).then_some(bytes.into()));
        }
        match (self.codec()?.inflate)(bytes, limit) {
            Ok(inflated) => Ok(Some(inflated.into())),
            Err(InflateError::PastLimit) => Ok(None),
            Err(InflateError::Corrupt) => Err(FormatError::Malformed),
        }
    }

    /// Fails unless `bytes` inflate to exactly `size`.
    pub(crate) fn inflate(self, bytes: &[u8], size: usize) -> Result<Cow<'_, [u8]>, FormatError> {
        let inflated = self.inflate_within(bytes, size)?;
        inflated.filter(|it| it.len() == size).ok_or(FormatError::WrongSize)
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A name that is no [`Compression`]'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no such compression: choose none, lz4 or zstd (or gzip or snappy, for Kafka)")]
#[non_exhaustive]
pub struct UnknownCompression;

impl FromStr for Compression {
    type Err = UnknownCompression;

    fn from_str(name: &str) -> Result<Self, UnknownCompression> {
        let is_named = |it: &Self| it.name().eq_ignore_ascii_case(name);
        Self::ALL.into_iter().find(is_named).ok_or(UnknownCompression)
    }
}
