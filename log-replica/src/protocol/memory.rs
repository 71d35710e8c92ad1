//! A coordinator that keeps its record in memory.

use super::record::{GroupRecord, Versioned};

/// A coordinator for groups that live in one process, such as simulated ones.
///
/// It must outlive the group: a coordinator that forgets its record could give out an epoch twice.
#[derive(Clone, Debug, Default)]
pub struct MemoryCoordinator {
    stored: Option<Versioned>,
}

impl MemoryCoordinator {
    /// A coordinator without a record.
    pub fn new() -> Self {
        Self::default()
    }

    /// The stored record.
    pub fn read(&self) -> Option<Versioned> {
        self.stored.clone()
    }

    /// Stores `record` if the version is still `expected`, and returns what is stored afterwards.
    pub fn swap(&mut self, expected: u64, record: GroupRecord) -> Option<Versioned> {
        if self.stored.as_ref().map_or(0, |stored| stored.version) == expected {
            let version = expected + 1;
            self.stored = Some(Versioned { version, record });
        }
        self.read()
    }
}
