//! openraft's state machine: the table of records, in memory, rebuilt from the journal at start.

use std::io;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{
    EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf,
};
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership};
use tokio::sync::watch;

use super::Types;
use super::journal::{Change, Journal, encode};
use crate::coordinator::Swap;
use crate::coordinator::table::Table;
use crate::net::frame::decode;

#[derive(Clone, Default)]
pub(super) struct Applied {
    pub table: Table,
    last: Option<LogIdOf<Types>>,
    membership: StoredMembershipOf<Types>,
}

impl Applied {
    fn restore(Snapshot { meta, snapshot: table }: &SnapshotOf<Types, Bytes>) -> io::Result<Self> {
        let membership = meta.last_membership.clone();
        Ok(Self { table: decode(table)?, last: meta.last_log_id, membership })
    }

    /// What the journal's snapshot holds.
    pub fn saved(journal: &Journal) -> io::Result<Self> {
        journal.snapshot().map_or(Ok(Self::default()), |saved| Self::restore(&saved.into()))
    }

    pub fn apply(&mut self, entry: EntryOf<Types>) -> Option<Swap> {
        self.last = Some(entry.log_id);
        match entry.payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(swap) => {
                Some(self.table.swap(&swap.name, swap.expected, swap.value))
            }
            EntryPayload::Membership(membership) => {
                self.membership = StoredMembership::new(self.last, membership);
                None
            }
        }
    }

    pub fn covers(&self, entry: &EntryOf<Types>) -> bool {
        self.last.is_some_and(|last| last.index >= entry.log_id.index)
    }
}

pub(super) struct Machine {
    pub applied: watch::Sender<Applied>,
    journal: Journal,
}

impl Machine {
    pub fn new(journal: Journal) -> io::Result<Self> {
        Ok(Self { applied: watch::Sender::new(Applied::saved(&journal)?), journal })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = Frozen;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let applied = self.applied.borrow();
        Ok((applied.last, applied.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.next().await.transpose()? {
            let mut outcome = None;
            self.applied.send_modify(|applied| outcome = applied.apply(entry));
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Frozen {
        Frozen { applied: self.applied.borrow().clone(), journal: self.journal.clone() }
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        table: Bytes,
    ) -> io::Result<()> {
        let snapshot = Snapshot { meta: meta.clone(), snapshot: table };
        let applied = Applied::restore(&snapshot)?;
        self.journal.record(vec![Change::Snapshot(snapshot.into())]).await?;
        self.applied.send_replace(applied);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Bytes>>> {
        Ok(self.journal.snapshot().map(Into::into))
    }
}

/// The state at one moment, on its way into a snapshot.
pub(super) struct Frozen {
    applied: Applied,
    journal: Journal,
}

impl RaftSnapshotBuilder<Types> for Frozen {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Bytes>> {
        let Applied { table, last, membership } = &self.applied;
        let meta = SnapshotMeta { last_log_id: *last, last_membership: membership.clone() };
        let snapshot = Bytes::from(encode(table).map_err(io::Error::other)?);
        let snapshot = Snapshot { meta, snapshot };
        self.journal.record(vec![Change::Snapshot(snapshot.clone().into())]).await?;
        Ok(snapshot)
    }
}
