//! Puts together the [`Status`] of a node that belongs to a cluster.

use std::time::Duration;

use log_core::Offset;

use super::context::Context;
use super::election::PreVote;
use super::follower::Follower;
use super::leader::Leader;
use super::record::{CommitRule, Member, NodeId, Standing};
use super::status::{ReplicaStatus, Role, Status};

/// What a report is made from. The parts are those of the role that the node has now.
pub(super) struct Report<'a> {
    pub cx: &'a Context,
    pub known_leader: Option<NodeId>,
    pub leader: Option<&'a Leader>,
    pub follower: Option<&'a Follower>,
    pub pre_vote: Option<&'a PreVote>,
}

impl Report<'_> {
    /// `urgent` is reported before the node's other problems, and `minor` after them.
    pub fn status(&self, urgent: Option<String>, minor: Option<String>) -> Status {
        let (cx, role) = (self.cx, self.role());
        let is_current = self.follower.is_none_or(|it| role == Role::Follower && it.is_current(cx));
        let members = cx.record().members.iter();
        let failure = cx.failure().map(ToString::to_string);
        Status {
            id: cx.id(),
            role,
            leader: self.known_leader,
            epoch: cx.epoch(),
            first_offset: cx.log.first_offset(),
            high_watermark: cx.log.high_watermark(),
            next_offset: cx.log.position().offset,
            ready: self.known_leader.is_some() && is_current,
            problem: failure.or(urgent).or_else(|| self.problem()).or(minor),
            replicas: members.map(|(&id, member)| self.replica(id, member)).collect(),
            counters: cx.counters,
            warnings: Vec::new(),
            clock: None,
            has_topics: false,
        }
    }

    fn role(&self) -> Role {
        let cx = self.cx;
        match self.follower {
            None if self.leader.is_some_and(Leader::is_established) => Role::Leader,
            None => Role::Candidate,
            _ if !cx.record().members.contains_key(&cx.id()) => Role::Outsider,
            _ if cx.is_admitted() && cx.record().is_voter(cx.id()) => Role::Follower,
            _ => Role::Learner,
        }
    }

    fn problem(&self) -> Option<String> {
        let cx = self.cx;
        let waited = cx.records.proposal().map(|proposal| cx.since(proposal.since));
        let lack = match self.role() {
            Role::Outsider => Some("it has been removed from the cluster"),
            _ if waited > Some(cx.config.failure_timeout) => {
                Some("the coordinator does not answer")
            }
            Role::Candidate => Some("a quorum does not hold its epoch's marker yet"),
            _ if self.known_leader.is_none() => {
                Some("there is no leader: too few up-to-date members answer")
            }
            _ => None,
        };
        (cx.damages.segments().first().map(ToString::to_string))
            .or_else(|| Some(format!("its checkpoint at {} is damaged", cx.damages.checkpoint()?)))
            .or_else(|| cx.health().problem().or(lack).map(String::from))
    }

    fn replica(&self, id: NodeId, member: &Member) -> ReplicaStatus {
        let cx = self.cx;
        let is_counted = cx.record().counts(id);
        let is_stored = is_counted && cx.record().commit == CommitRule::InSync;
        let leads = self.known_leader == Some(id);
        let mut status = ReplicaStatus {
            id,
            address: cx.addresses.get(id).map_or("", |at| at).to_owned(),
            role: match member.standing {
                _ if leads => Role::Leader,
                Standing::Voter => Role::Follower,
                Standing::Learner | Standing::Replacing => Role::Learner,
            },
            reachable: leads || self.pre_vote.is_some_and(|it| it.has_heard(id)),
            repairing: false,
            next_offset: Offset(0),
            in_sync: is_stored || leads,
            lag: Duration::ZERO,
            behind: None,
        };
        if id == cx.id() {
            let health = cx.health();
            (status.role, status.reachable) = (self.role(), true);
            status.repairing = health.damaged || cx.wants_checkpoint();
            status.next_offset = cx.log.position().offset;
            status.behind = health.problem().map(String::from);
            status.in_sync |= is_counted && self.follower.is_some_and(|it| it.is_current(cx));
        } else if let Some(Leader { followers, .. }) = self.leader
            && let Some(follower) = followers.get(id)
        {
            status.reachable = follower.is_present(cx);
            status.repairing = follower.health().damaged || follower.wants_checkpoint();
            status.next_offset = follower.received().offset;
            let is_recent = follower.lags_less_than(cx, cx.config.max_lag);
            status.in_sync |= is_counted && is_recent && follower.keeps_up(cx);
            if follower.synced() < cx.log.position() {
                status.lag = follower.lag(cx);
            }
            status.behind = followers.why_behind(cx, id);
        }
        status
    }
}
