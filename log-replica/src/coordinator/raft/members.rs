//! Who is in raft and who leads it.
//!
//! Raft's membership follows the cluster's. Its elections are hurried when the cluster has found
//! its leader dead, because the cluster's own election waits for them.

use std::collections::{BTreeMap, BTreeSet};

use log_segment::Result;
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers, Membership, ReadPolicy};

use super::{Embedded, failed};

/// The membership that raft should have.
#[derive(Debug)]
pub(crate) struct Wanted {
    /// Addresses by identity.
    pub nodes: BTreeMap<u64, String>,
    /// `None` leaves the voters as they are.
    pub voters: Option<BTreeSet<u64>>,
}

impl Wanted {
    /// The next step from `now`, if one is needed.
    fn step(&self, now: &Membership<u64, BasicNode>) -> Option<ChangeMembers<u64, BasicNode>> {
        let missing: BTreeMap<_, _> = (self.nodes.iter())
            .filter(|(id, address)| now.get_node(id).is_none_or(|node| node.addr != **address))
            .map(|(id, address)| (*id, BasicNode::new(address)))
            .collect();
        if !missing.is_empty() {
            return Some(ChangeMembers::SetNodes(missing));
        }
        if let Some(voters) = &self.voters
            && now.get_joint_config()[..] != *std::slice::from_ref(voters)
        {
            return Some(ChangeMembers::ReplaceAllVoters(voters.clone()));
        }
        let gone: BTreeSet<_> =
            now.learner_ids().filter(|id| !self.nodes.contains_key(id)).collect();
        (!gone.is_empty()).then_some(ChangeMembers::RemoveNodes(gone))
    }
}

impl Embedded {
    pub(super) fn leader(&self) -> Option<(u64, String)> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let leader = metrics.current_leader?;
        let address = metrics.membership_config.get_node(&leader).map(|node| node.addr.clone());
        Some((leader, address.or_else(|| (leader == self.identity).then(String::new))?))
    }

    pub fn has_leader(&self) -> bool {
        self.leader().is_some()
    }

    /// Resolves once raft has a leader, and not this one.
    pub(super) async fn leader_other_than(&self, known: Option<u64>) {
        let mut metrics = self.raft.server_metrics();
        while self.leader().is_none_or(|(leader, _)| Some(leader) == known) {
            if metrics.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Says where the members are now, by identity.
    pub fn set_addresses(&self, addresses: BTreeMap<u64, String>) {
        *self.transport.addresses.lock() = addresses;
    }

    /// Whether raft has a leader and has committed this membership, as far as this node knows.
    pub fn has_settled_on(&self, wanted: &Wanted) -> bool {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let membership = &metrics.membership_config;
        metrics.current_leader.is_some()
            && metrics.last_applied >= *membership.log_id()
            && wanted.step(membership.membership()).is_none()
    }

    /// Takes one step towards `wanted` if this node leads raft, and says whether it took one.
    ///
    /// `wanted` reads this node's copy of the records.
    pub async fn move_towards(&self, wanted: impl Fn() -> Option<Wanted>) -> Result<bool> {
        let step = || {
            let now = self.raft.metrics().borrow_watched().membership_config.clone();
            wanted()?.step(now.membership()).filter(|_| self.raft.is_leader())
        };
        if step().is_none() {
            return Ok(false);
        }
        // A membership counts once it is in the log, a record once it is applied. So a new leader's
        // copy can be the older of the two, and would bring back members that are gone.
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(failed)?;
        let Some(step) = step() else { return Ok(false) };
        self.raft.change_membership(step, false).await.map_err(failed)?;
        Ok(true)
    }

    /// Replaces raft's leader now if it is the node with this identity, which seems dead.
    pub async fn suspect(&self, dead: u64) {
        self.elections.campaign(Some(dead)).await;
    }

    /// Passes raft's leadership on, if this node has it. The caller limits the time.
    pub async fn hand_over(&self) {
        self.elections.retire();
        let metrics = self.raft.metrics().borrow_watched().clone();
        let others = metrics.membership_config.voter_ids().filter(|id| *id != self.identity);
        let successor = others.max_by_key(|id| {
            let heard = metrics.heartbeat.as_ref().and_then(|heard| *heard.get(id)?);
            (metrics.replication.as_ref().and_then(|matched| *matched.get(id)?), heard)
        });
        if let Some(successor) = successor.filter(|_| self.raft.is_leader())
            && self.raft.trigger().transfer_leader(successor).await.is_ok()
        {
            self.leader_other_than(Some(self.identity)).await;
        }
    }
}
