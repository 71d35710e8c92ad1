//! The blocking cursor.

use crate::kind::either;
use crate::{Offset, Result, aio};

/// A named, durable offset: that of the next entry which its consumer needs.
///
/// Reading never moves it. Retention keeps what it has not reached.
#[derive(Clone, Debug)]
pub struct Cursor(pub(crate) aio::Cursor);

impl Cursor {
    /// Its name.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Where it stands, or `None` if it has not been committed.
    pub fn offset(&self) -> Result<Option<Offset>> {
        either!(&self.0.log.kind, log => log.cursor(self.name())?.offset())
    }

    /// Moves it, durably, to any offset from the start of the log up to the high-water mark.
    pub fn commit(&self, offset: impl Into<Offset>) -> Result<()> {
        either!(&self.0.log.kind, log => log.cursor(self.name())?.commit(offset))
    }

    /// Moves it only if it stands at `expected`, where `None` means that it does not exist.
    /// Otherwise it fails as [`Conflict`](crate::ErrorKind::Conflict).
    pub fn commit_if(&self, expected: Option<Offset>, offset: impl Into<Offset>) -> Result<()> {
        either!(&self.0.log.kind, log => log.cursor(self.name())?.commit_if(expected, offset))
    }

    /// Removes it, so that it no longer holds retention back.
    pub fn delete(&self) -> Result<()> {
        either!(&self.0.log.kind, log => log.cursor(self.name())?.delete())
    }
}
