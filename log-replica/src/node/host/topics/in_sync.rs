//! Which replicas keep up, in partitions that any node may lead.
//!
//! Only a leader knows that. So each is asked for its exceptions, which are usually none.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::driver::Driver;
use super::health::PATIENCE;
use crate::api::topics::PeerRequest;
use crate::protocol::NodeId;
use crate::topics::admin::Presence;
use crate::topics::{LogKey, Machine};

/// How long the answers are used, if they name nobody and if they do.
const KEEP_WHILE_WELL: Duration = Duration::from_secs(1);
const KEEP_WHILE_LAGGING: Duration = Duration::from_millis(100);

/// A node that takes longer keeps its last answer. It must not hold up a failover.
const LONGEST_WAIT: Duration = Duration::from_millis(200);

/// The followers that each leader has found behind.
pub(super) type Lagging = BTreeMap<NodeId, BTreeSet<(LogKey, NodeId)>>;

#[derive(Default)]
pub(super) struct InSync {
    /// With when they are to be asked for again.
    answers: Mutex<(Option<Instant>, Arc<Lagging>)>,
}

impl InSync {
    pub async fn lagging(&self, driver: &Driver) -> Arc<Lagging> {
        let mut answers = self.answers.lock().await;
        if answers.0.is_none_or(|due| due <= Instant::now()) {
            let up = driver.look(|machine| {
                let nodes = machine.catalog().nodes.value.entries.keys().copied();
                Vec::from_iter(nodes.filter(|&id| machine.presence(id) == Presence::Up))
            });
            let old = &answers.1;
            let renew = async |id| Some((id, ask(driver, id).await.or(old.get(&id).cloned())?));
            let new: Lagging =
                join_all(up.into_iter().map(renew)).await.into_iter().flatten().collect();
            let is_well = new.values().all(BTreeSet::is_empty);
            let keep = if is_well { KEEP_WHILE_WELL } else { KEEP_WHILE_LAGGING };
            *answers = (Some(Instant::now() + keep), Arc::new(new));
        }
        answers.1.clone()
    }
}

async fn ask(driver: &Driver, id: NodeId) -> Option<BTreeSet<(LogKey, NodeId)>> {
    if driver.look(Machine::id) == id {
        return Some(driver.look(Machine::lagging).into_iter().collect());
    }
    let address = driver.address(id)?;
    let asked = driver.calls.ask(&address, PeerRequest::Lagging, PATIENCE);
    timeout(LONGEST_WAIT, asked).await.ok()?.ok()?.unpack().ok()
}
