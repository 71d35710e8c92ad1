//! Reads, swaps and watches the partition's record in the coordinator, for the protocol.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log_segment::Error;
use tokio::time::sleep;

use super::{Event, Partition, cursors};
use crate::coordinator::{Swap, Versioned};
use crate::protocol::{self, ClusterRecord, NodeId};
use crate::runtime::Task;

/// The driver's calls to the coordinator. At most one of each kind is under way.
pub(super) struct RecordCalls {
    partition: Arc<Partition>,
    reading: Option<Task>,
    swapping: Option<(u64, ClusterRecord, Task)>,
    suspecting: Option<Task>,
}

/// Compares what the coordinator holds with the version that was `known` before it was asked.
///
/// No swap can succeed against a record that has gone back, so without a word on it the next
/// election would simply never end.
fn check_version(partition: &Partition, known: u64, stored: &Versioned) {
    let fault = (stored.version < known).then(|| {
        let name = partition.records.record_name();
        let holds = match stored.version {
            0 => "no record".into(),
            version => format!("version {version}"),
        };
        format!(
            "the coordinator has gone back: it holds {holds} under {name:?}, where this node has \
             seen version {known}, so no leader can be elected. Check --etcd and --etcd-prefix; if \
             etcd was restored or emptied, stop the writers and use `tidelog recover`"
        )
    });
    let before = std::mem::replace(&mut *partition.coordinator_fault.lock(), fault.clone());
    if let (None, Some(fault)) = (before, fault) {
        tracing::error!("{fault}");
    }
}

fn deliver(partition: &Partition, stored: &Versioned) {
    if stored.version == 0 {
        return partition.tell(Event::Record(None));
    }
    match ClusterRecord::from_bytes(&stored.value) {
        Ok(record) => {
            partition
                .tell(Event::Record(Some(protocol::VersionedRecord::new(stored.version, record))));
        }
        Err(error) => tracing::error!("the coordinator holds an unreadable record: {error}"),
    }
}

impl RecordCalls {
    pub fn new(partition: Arc<Partition>) -> Self {
        Self { partition, reading: None, swapping: None, suspecting: None }
    }

    /// `known` is the newest version of the record that this node has seen.
    pub fn read(&mut self, known: u64) {
        // A coordinator in the nodes starts only once they have a cluster, so it is empty until
        // then.
        if self.partition.records.embedded && self.partition.joined.borrow().is_none() {
            return self.partition.tell(Event::Record(None));
        }
        let partition = self.partition.clone();
        self.reading.take_if(|task| task.is_finished());
        self.reading.get_or_insert_with(|| {
            Task::spawn(async move {
                match partition.records.read(&partition.records.record_name()).await {
                    Ok(stored) => {
                        check_version(&partition, known, &stored);
                        deliver(&partition, &stored);
                    }
                    Err(error) => tracing::warn!("cannot read the cluster's record: {error}"),
                }
            })
        });
    }

    pub fn swap(&mut self, expected: u64, record: ClusterRecord) {
        if let Some((version, sent, task)) = &self.swapping
            && (*version, sent) == (expected, &record)
            && !task.is_finished()
        {
            return;
        }
        let (partition, value) = (self.partition.clone(), Bytes::from(record.to_bytes()));
        let is_founder = partition.joined.borrow().as_ref().is_some_and(|it| it.founders.is_some());
        let task = Task::spawn(async move {
            // Once the record is stored, a restart no longer knows that there are cursors to bring.
            if is_founder && cursors::adopted(&partition).await.is_err() {
                return;
            }
            let name = partition.records.record_name();
            // An election waits on this, and the first attempt often went to a dead raft leader.
            for last in [false, true] {
                match partition.records.swap(&name, expected, Some(value.clone())).await {
                    Ok(Swap::Done(version)) => {
                        return deliver(&partition, &Versioned::new(version, value));
                    }
                    Ok(Swap::Stale(stored)) => return deliver(&partition, &stored),
                    Err(error) if last => {
                        tracing::warn!("cannot store the cluster's record yet: {error}")
                    }
                    Err(_) => {}
                }
            }
        });
        self.swapping = Some((expected, record, task));
    }

    pub fn suspect(&mut self, node: NodeId) {
        let record = self.partition.record.borrow();
        let identity = record.as_ref().and_then(|record| record.members.get(&node)?.identity);
        if let (Some(raft), Some(identity)) = (self.partition.records.raft().cloned(), identity) {
            self.suspecting.take_if(|task| task.is_finished());
            self.suspecting
                .get_or_insert_with(|| Task::spawn(async move { raft.suspect(identity.0).await }));
        }
    }
}

/// Never returns.
pub(super) async fn watch(partition: Arc<Partition>) -> Error {
    let (name, mut seen) = (partition.records.record_name(), 0);
    loop {
        match partition.records.watch(&name, seen).await {
            Ok(stored) => {
                seen = stored.version;
                deliver(&partition, &stored);
            }
            Err(error) => {
                tracing::debug!("cannot watch the cluster's record: {error}");
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
}
