//! The three forms in which a node holds its cluster's record: the newest that it has seen, the one
//! on its disk, and the one that it has proposed.
//!
//! A proposal stays pending until a later version is seen, or until the node withdraws it, since a
//! swap that timed out can still happen.

use std::sync::Arc;
use std::time::Duration;

use super::action::Action;
use super::record::{ClusterRecord, Identity, NodeId, VersionedRecord};

/// A record that this node has asked the coordinator to store in place of the newest.
pub(super) struct Proposal {
    pub record: ClusterRecord,
    pub since: Duration,
    pub sent_at: Duration,
}

pub(super) struct RecordState {
    newest: Arc<VersionedRecord>,
    /// The record on this node's disk. Its epoch is the fence.
    saved: Arc<VersionedRecord>,
    proposal: Option<Proposal>,
    /// After a forced recovery, the version of the former cluster's record, which is to be
    /// replaced.
    superseded: u64,
}

impl RecordState {
    pub fn new(saved: Arc<VersionedRecord>) -> Self {
        Self { newest: saved.clone(), saved, proposal: None, superseded: 0 }
    }

    pub fn newest(&self) -> &Arc<VersionedRecord> {
        &self.newest
    }

    /// Zero until the coordinator has stored the first record.
    pub fn version(&self) -> u64 {
        self.newest.version
    }

    /// Makes `other` the newest if it is later, which settles any proposal. Returns the one before.
    pub fn adopt(&mut self, other: VersionedRecord) -> Option<Arc<VersionedRecord>> {
        let (new, own) = (&other.record, &self.newest.record);
        // A coordinator that was restored to an older state can give an epoch out a second time.
        let is_rival = new.epoch == own.epoch && new.owner != own.owner;
        if other.version <= self.version() || new.epoch < own.epoch || is_rival {
            return None;
        }
        self.proposal = None;
        Some(std::mem::replace(&mut self.newest, Arc::new(other)))
    }

    /// Whether the disk holds this node's promise to ignore older epochs. It must also agree on
    /// whether the node is a member, because one that restarts as an outsider may empty its log.
    pub fn is_fenced(&self, id: NodeId, identity: Identity) -> bool {
        let (saved, newest) = (&self.saved.record, &self.newest.record);
        saved.epoch == newest.epoch && saved.admits(id, identity) == newest.admits(id, identity)
    }

    /// Whether the newest record differs from the saved one in something that a restart needs.
    pub fn must_save(&self, id: NodeId, identity: Identity) -> bool {
        let (saved, newest) = (&self.saved, &self.newest);
        saved.version != newest.version
            && (!self.is_fenced(id, identity)
                || saved.version == 0
                || saved.record.members != newest.record.members
                || saved.record.tombstones_below != newest.record.tombstones_below)
    }

    pub fn on_saved(&mut self, saved: Arc<VersionedRecord>) {
        self.saved = saved;
    }

    pub fn proposal(&self) -> Option<&Proposal> {
        self.proposal.as_ref()
    }

    pub fn propose(&mut self, now: Duration, record: ClusterRecord) {
        self.proposal = Some(Proposal { record, since: now, sent_at: now });
    }

    /// Stops asking for the proposal. The swap may still happen.
    pub fn withdraw(&mut self) {
        self.proposal = None;
    }

    /// Notes the version of a former cluster's record. Returns whether it is news.
    pub fn supersede(&mut self, version: u64) -> bool {
        let before = self.superseded;
        self.superseded = before.max(version);
        version > before
    }

    /// The swap that asks for the proposal, if there is one.
    pub fn swap(&mut self, now: Duration) -> Option<Action> {
        let expected = self.version().max(self.superseded);
        let proposal = self.proposal.as_mut()?;
        proposal.sent_at = now;
        Some(Action::SwapRecord { expected, record: proposal.record.clone() })
    }
}
