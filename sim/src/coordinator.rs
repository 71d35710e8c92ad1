//! The coordinator: one linearizable record, which outlives every node.

use log_replica::protocol::{GroupRecord, Versioned};

#[derive(Default)]
pub(crate) struct Coordinator {
    stored: Option<Versioned>,
}

impl Coordinator {
    pub fn read(&self) -> Option<Versioned> {
        self.stored.clone()
    }

    /// Stores `record` if the version is still `expected`, and returns what is stored afterwards.
    pub fn swap(&mut self, expected: u64, record: GroupRecord) -> Option<Versioned> {
        if self.stored.as_ref().map_or(0, |stored| stored.version) == expected {
            self.stored = Some(Versioned { version: expected + 1, record });
        }
        self.read()
    }
}
