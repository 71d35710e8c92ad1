//! Everything that drops entries. None of it happens unless it is asked for.

mod compaction;
mod keys;
mod punch;
mod retention;
mod truncate;

pub(crate) use compaction::Hold;
pub(crate) use punch::Punching;

use crate::Result;
use crate::format::Role;
use crate::store::Store;
use crate::write::Dropping;

/// One of the rules that a log is opened with. Each has its own task, so that a compaction of
/// hours does not hold up retention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cleaning {
    Retention,
    Compaction,
}

impl Store {
    /// Whether the log applies this rule by itself. A replica is told when to.
    pub fn cleans_itself(&self, cleaning: Cleaning) -> bool {
        let has_rule = match cleaning {
            Cleaning::Retention => self.options.retention.is_set(),
            Cleaning::Compaction => {
                self.options.compaction.as_ref().is_some_and(|it| it.background)
            }
        };
        has_rule && self.view().layout.head.role != Role::Replica
    }

    pub fn clean(&self, cleaning: Cleaning) -> Result<()> {
        match (cleaning, &self.options.compaction) {
            (Cleaning::Retention, _) => {
                self.retain_local(&self.options.retention, Dropping::ByRetention)
            }
            (Cleaning::Compaction, Some(rule)) if self.is_compaction_due()? => {
                self.compact(rule, Hold::Cursors, true)
            }
            (Cleaning::Compaction, _) => Ok(()),
        }
    }
}
