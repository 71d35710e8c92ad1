//! The ranges that a read accepts.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo};

use log_core::Offset;

/// A range of [`Offset`] or `u64`, such as `..`, `7..` or `7..9`.
pub trait OffsetRange: sealed::Sealed {
    /// The first offset, or `None` for wherever the log starts; and the offset to stop before.
    fn bounds(self) -> (Option<Offset>, Offset);
}

mod sealed {
    use super::*;

    pub trait Sealed {}

    impl Sealed for RangeFull {}
    impl<T> Sealed for RangeFrom<T> {}
    impl<T> Sealed for RangeTo<T> {}
    impl<T> Sealed for Range<T> {}
    impl<T> Sealed for RangeInclusive<T> {}
    impl Sealed for (Option<Offset>, Option<Offset>) {}
}

impl OffsetRange for RangeFull {
    fn bounds(self) -> (Option<Offset>, Offset) {
        (None, Offset::MAX)
    }
}

impl<T: Into<Offset>> OffsetRange for RangeFrom<T> {
    fn bounds(self) -> (Option<Offset>, Offset) {
        (Some(self.start.into()), Offset::MAX)
    }
}

impl<T: Into<Offset>> OffsetRange for RangeTo<T> {
    fn bounds(self) -> (Option<Offset>, Offset) {
        (None, self.end.into())
    }
}

impl<T: Into<Offset>> OffsetRange for Range<T> {
    fn bounds(self) -> (Option<Offset>, Offset) {
        (Some(self.start.into()), self.end.into())
    }
}

impl<T: Into<Offset>> OffsetRange for RangeInclusive<T> {
    fn bounds(self) -> (Option<Offset>, Offset) {
        let (start, last) = self.into_inner();
        (Some(start.into()), last.into() + 1)
    }
}

/// An optional start and an optional end, as a front end gets them.
impl OffsetRange for (Option<Offset>, Option<Offset>) {
    fn bounds(self) -> (Option<Offset>, Offset) {
        (self.0, self.1.unwrap_or(Offset::MAX))
    }
}
