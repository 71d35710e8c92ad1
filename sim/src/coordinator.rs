//! The coordinator: one linearizable record, which outlives every node.

use log_replica::protocol::{ClusterRecord, VersionedRecord};

#[derive(Default)]
pub(crate) struct Coordinator {
    stored: Option<VersionedRecord>,
}

impl Coordinator {
    pub fn read(&self) -> Option<VersionedRecord> {
        self.stored.clone()
    }

    /// Stores `record` if the version is still `expected`, and returns what is stored afterwards.
    pub fn swap(&mut self, expected: u64, record: ClusterRecord) -> Option<VersionedRecord> {
        if self.stored.as_ref().map_or(0, |stored| stored.version) == expected {
            self.stored = Some(VersionedRecord::new(expected + 1, record));
        }
        self.read()
    }
}
