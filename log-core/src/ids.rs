//! The numbers that name a log, a place in it and a writer of it.

use core::fmt;
use core::ops::{Add, AddAssign, Sub};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        pub struct $name(pub u64);

        impl From<u64> for $name {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl From<$name> for u64 {
            fn from(number: $name) -> Self {
                number.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// The number of an entry in its log. The first is 0.
    Offset
}

number! {
    /// One stretch of a log's history with a single writer. An epoch and an offset together
    /// name one entry for ever, on every copy of the log.
    Epoch
}

impl Offset {
    /// No log reaches past this offset, so that sums of offsets and spans never overflow.
    pub const MAX: Self = Self(i64::MAX as u64);
}

impl Add<u64> for Offset {
    type Output = Self;

    fn add(self, entries: u64) -> Self {
        Self(self.0.saturating_add(entries))
    }
}

impl AddAssign<u64> for Offset {
    fn add_assign(&mut self, entries: u64) {
        *self = *self + entries;
    }
}

/// How many offsets lie from `earlier` up to `self`: zero if `earlier` is later.
impl Sub for Offset {
    type Output = u64;

    fn sub(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl Epoch {
    /// The epoch after this one.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// The end of a log: the epoch of its last batch, markers included, and its next offset.
///
/// Positions order by epoch first, so the greater position is the more recent log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Position {
    /// The epoch of the last batch or marker.
    pub epoch: Epoch,
    /// The offset after the last entry.
    pub offset: Offset,
}

impl Position {
    /// The position with these two parts.
    pub const fn new(epoch: Epoch, offset: Offset) -> Self {
        Self { epoch, offset }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "offset {} in epoch {}", self.offset, self.epoch)
    }
}

/// The random identity of a log, shared by its replicas and backups. It salts every batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct LogId(pub u128);

impl fmt::Display for LogId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// Who wrote a batch, and which of their batches it is. A log stores each pair once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Producer {
    /// Any number that no other writer of this log uses.
    pub id: u64,
    /// Rises by one with each batch.
    pub sequence: u64,
}
