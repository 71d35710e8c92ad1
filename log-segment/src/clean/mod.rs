//! Everything that drops entries. None of it happens unless it is asked for.

mod compaction;
mod keys;
mod retention;
mod truncate;

pub(crate) use compaction::Hold;

use crate::Result;
use crate::store::Store;
use crate::write::Dropping;

impl Store {
    /// Applies the rules that the log was opened with.
    pub fn clean(&self) -> Result<()> {
        if self.options.retention.is_set() {
            self.retain_local(&self.options.retention, Dropping::ByRetention)?;
        }
        match &self.options.compaction {
            Some(rule) if rule.background && self.is_compaction_due()? => {
                self.compact(rule, Hold::Cursors, true)
            }
            _ => Ok(()),
        }
    }
}
