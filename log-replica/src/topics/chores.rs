//! When a node works out the [`steward`]'s changes, and how it sees the other nodes then.

use std::collections::BTreeMap;
use std::time::Duration;

use super::action::Config;
use super::catalog::{Catalog, Change, Stored};
use super::liveness::Liveness;
use super::placement::Presence;
use super::records::TopicId;
use super::steward;
use crate::protocol::NodeId;

/// After this many failure timeouts, moves no longer wait for a node.
const LOST_TIMEOUTS: u32 = 8;

/// The cluster as one node sees it.
pub(super) struct Survey<'a> {
    pub config: &'a Config,
    pub catalog: &'a Catalog,
    pub liveness: &'a Liveness,
}

impl Survey<'_> {
    fn node_count(&self) -> usize {
        self.catalog.nodes.value.entries.len()
    }

    fn nodes_up(&self) -> impl Iterator<Item = NodeId> {
        self.catalog.nodes.value.entries.keys().copied().filter(|&id| self.liveness.is_up(id))
    }

    pub fn is_steward(&self) -> bool {
        self.nodes_up().next() == Some(self.config.protocol.id)
    }

    pub fn presence(&self, id: NodeId) -> Presence {
        let Some(down) = self.liveness.down_for(id) else { return Presence::Up };
        // Without half of the nodes, this one may be the one that is cut off.
        let is_sure = || self.nodes_up().count() * 2 >= self.node_count();
        match down {
            _ if down >= self.config.replace_after && is_sure() => Presence::Gone,
            _ if down >= self.config.protocol.failure_timeout * LOST_TIMEOUTS && is_sure() => {
                Presence::Lost
            }
            _ => Presence::Away,
        }
    }

    pub fn moves(&self) -> Vec<Change> {
        steward::moves(self.catalog, |id| self.presence(id))
    }
}

#[derive(Default)]
pub(super) struct Chores {
    /// The default log's members, if this node is one.
    members: Stored<BTreeMap<NodeId, String>>,
    /// Whether nothing has happened since the last look that could call for a swap.
    are_done: bool,
    /// When to plan moves next.
    plan_at: Option<Duration>,
}

impl Chores {
    pub fn look_again(&mut self) {
        self.are_done = false;
    }

    /// As [`Self::look_again`], and plans moves too, after a pause that gathers further changes.
    pub fn plan_again(&mut self, now: Duration, config: &Config) {
        self.look_again();
        self.plan_at.get_or_insert(now + config.protocol.failure_timeout / 2);
    }

    pub fn set_members(&mut self, members: Stored<BTreeMap<NodeId, String>>) {
        self.members = members;
        self.look_again();
    }

    /// The change that the record of the nodes lacks, if any.
    pub fn roster(&self, Survey { config, catalog, .. }: &Survey) -> Option<Change> {
        steward::roster(catalog, &self.members, config.protocol.id, &config.zone)
    }

    /// The swaps to ask for now. `has_files` tells whether this node holds any of a topic.
    pub fn take_due(
        &mut self,
        now: Duration,
        survey: &Survey,
        has_files: impl Fn(TopicId) -> bool,
        random: impl FnMut() -> u64,
    ) -> Vec<Change> {
        let (config, mut changes) = (&survey.config.protocol, Vec::new());
        if !std::mem::replace(&mut self.are_done, true) {
            changes.extend(self.roster(survey));
            changes.extend(steward::confirmations(survey.catalog, config.id, has_files));
            if survey.is_steward() {
                changes.extend(steward::finish(survey.catalog, random));
            }
        }
        if self.plan_at.take_if(|at| *at <= now).is_some() && survey.is_steward() {
            let moves = survey.moves();
            // Time alone can make a node that is down count as lost, and then as gone.
            if !moves.is_empty() || survey.nodes_up().count() < survey.node_count() {
                self.plan_at = Some(now + config.failure_timeout * 2);
            }
            changes.extend(moves);
        }
        changes
    }
}
