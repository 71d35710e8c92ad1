//! The async cursor. It holds the state of the blocking one too.

use std::sync::Arc;

use super::Log;
use super::log::unblocked;
use crate::{Offset, Result};

/// A [`Cursor`](crate::Cursor) for async code.
#[derive(Clone, Debug)]
pub struct Cursor {
    pub(crate) log: Log,
    pub(super) name: Arc<str>,
}

impl Cursor {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// As [`crate::Cursor::offset`].
    pub async fn offset(&self) -> Result<Option<Offset>> {
        let name = self.name.clone();
        unblocked!(self.log, log => log.cursor(&name)?.offset())
    }

    /// As [`crate::Cursor::commit`].
    pub async fn commit(&self, offset: impl Into<Offset>) -> Result<()> {
        let (name, offset): (_, Offset) = (self.name.clone(), offset.into());
        unblocked!(self.log, log => log.cursor(&name)?.commit(offset))
    }

    /// As [`crate::Cursor::commit_if`].
    pub async fn commit_if(
        &self,
        expected: Option<Offset>,
        offset: impl Into<Offset>,
    ) -> Result<()> {
        let (name, offset): (_, Offset) = (self.name.clone(), offset.into());
        unblocked!(self.log, log => log.cursor(&name)?.commit_if(expected, offset))
    }

    /// As [`crate::Cursor::delete`].
    pub async fn delete(&self) -> Result<()> {
        let name = self.name.clone();
        unblocked!(self.log, log => log.cursor(&name)?.delete())
    }
}
