//! A client's calls about the cluster rather than its entries.

use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use log_core::{Epoch, Offset};
use log_segment::{Error, ErrorKind, Result, Retention};
use serde::Serialize;
use tokio::time::timeout;

use super::Client;
use super::pool::{Endpoint, Request};
use super::route::Route;
use crate::Call;
use crate::api::topics::{Health, TopicRequest, TopicsStatus};
use crate::api::{ClientRequest, Response};
use crate::net::{address, printable};
use crate::protocol::{NodeId, ReplicaStatus, Role, Status};

/// How long a node has to collect what the others say of their partitions.
const HEALTH_PATIENCE: Duration = Duration::from_secs(5);

/// A cluster as its leader sees it, or as its members do while it has none.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The leader, if one answered.
    pub leader: Option<NodeId>,
    /// The newest epoch known.
    pub epoch: Epoch,
    /// The first offset that can be read.
    pub first_offset: Offset,
    /// The offset after the last committed entry.
    pub high_watermark: Offset,
    /// Every member.
    pub replicas: Vec<ReplicaStatus>,
    /// What keeps the cluster from being healthy. Empty if it has a leader that takes appends and
    /// every member is a voter, in sync and whole, and has answered since the status was asked for.
    pub problems: Vec<String>,
    /// What needs an operator's eye though the cluster works, such as settings that differ.
    pub warnings: Vec<String>,
    /// The topics in figures, if the cluster has any. What is wrong with them is among the problems,
    /// and so is any move that is left to make.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topics: Option<TopicsStatus>,
}

impl ClusterStatus {
    /// `reported` holds what members have said is wrong with themselves.
    fn new(status: Status, coordinator: Option<String>, reported: Vec<String>) -> Self {
        let leader = Some(status.id).filter(|_| status.role == Role::Leader);
        let mut problems: Vec<String> = status.problem.into_iter().chain(coordinator).collect();
        if leader.is_none() {
            problems.insert(0, "no leader answers".into());
        } else if !status.ready && problems.is_empty() {
            problems.push("the leader takes no appends yet".into());
        }
        let mut replicas = status.replicas;
        for replica in &mut replicas {
            replica.address = printable(&replica.address);
            replica.behind = replica.behind.as_deref().map(printable);
            let problem = match replica {
                ReplicaStatus { reachable: false, .. } => "is unreachable",
                ReplicaStatus { repairing: true, .. } => "is repairing damage",
                _ if leader.is_none() => continue,
                ReplicaStatus { in_sync: false, .. } => "is not in sync",
                ReplicaStatus { role: Role::Leader | Role::Follower, .. } => continue,
                _ => "does not vote yet",
            };
            problems.push(format!("node {} {problem}", replica.id));
        }
        problems.extend(reported);
        let [problems, warnings] = [problems, status.warnings]
            .map(|lines| lines.iter().map(|line| printable(line)).collect());
        let Status { epoch, first_offset, high_watermark, .. } = status;
        Self {
            leader,
            epoch,
            first_offset,
            high_watermark,
            replicas,
            problems,
            warnings,
            topics: None,
        }
    }

    fn address_of(&self, id: NodeId) -> Option<String> {
        self.replicas.iter().find(|replica| replica.id == id).map(|it| it.address.clone())
    }

    fn add_topics(&mut self, health: Result<Health>) {
        let Health { mut status, problems, warnings } = match health {
            Ok(health) => health,
            Err(error) => {
                return self.problems.push(format!("nothing is known of the topics: {error}"));
            }
        };
        for node in &mut status.nodes {
            (node.address, node.zone) =
                (printable(&node.address), node.zone.as_deref().map(printable));
        }
        self.problems.extend(problems.iter().map(|line| printable(line)));
        self.warnings.extend(warnings.iter().map(|line| printable(line)));
        self.topics = Some(status);
    }
}

/// A node's status, and why its coordinator is not as it should be.
type Report = (Status, Option<String>);

/// An error is a refusal for good.
async fn report(route: &Route, from: Endpoint) -> Option<Result<Report>> {
    match timeout(
        Duration::from_secs(1),
        route.ask(&from, ClientRequest::Status, Duration::MAX, None),
    )
    .await
    {
        Ok(Some(Err(error))) if error.kind() == ErrorKind::InvalidInput => Some(Err(error)),
        Ok(Some(Ok(Response::Status(status, coordinator)))) => Some(Ok((*status, coordinator))),
        _ => None,
    }
}

/// What a member knows to be wrong with itself, which its leader cannot see.
fn own_problem((status, coordinator): &Report) -> Option<String> {
    let unready = (!status.ready).then(|| "it is not up to date".into());
    let problem = status.problem.clone().or(unready).or(coordinator.clone())?;
    Some(format!("node {}: {problem}", status.id))
}

async fn gather(route: &Route) -> Result<ClusterStatus> {
    loop {
        route.reach().await?;
        let asked = route.addresses().into_iter().map(|at| report(route, route.scope.endpoint(at)));
        let answers: Vec<_> = join_all(asked).await.into_iter().flatten().collect();
        if let Some(Err(refusal)) = answers.first().filter(|_| answers.iter().all(Result::is_err)) {
            return Err(refusal.clone());
        }
        let mut reports: Vec<_> = answers.into_iter().flatten().collect();
        if reports.iter().all(|(status, _)| status.role != Role::Leader)
            && reports.iter().any(|(status, _)| status.leader.is_some())
        {
            // The leader may be out of this client's reach, and within a member's.
            if let Some(leader) = route.leader_at_hand().await {
                reports.extend(report(route, leader).await.and_then(Result::ok));
            }
        }
        let best = reports.iter().max_by_key(|(status, _)| {
            (status.role == Role::Leader, status.epoch, status.high_watermark)
        });
        let Some((mut status, coordinator)) = best.cloned() else { continue };
        for replica in &mut status.replicas {
            let own = reports.iter().filter(|(report, _)| report.id == replica.id);
            let own = own.flat_map(|(report, _)| &report.replicas).find(|r| r.id == replica.id);
            match (own, status.role) {
                // The leader may not have heard yet.
                (Some(own), Role::Leader) => replica.repairing |= own.repairing,
                (None, Role::Leader) => {}
                // Only a leader knows about the others, so without one each speaks for itself.
                (Some(own), _) => *replica = own.clone(),
                (None, _) => replica.reachable = false,
            }
        }
        let is_follower = |id| id != status.id && status.replicas.iter().any(|it| it.id == id);
        let followers = reports.iter().filter(|(report, _)| is_follower(report.id));
        let mut reported: Vec<_> = followers.filter_map(own_problem).collect();
        reported.sort();
        reported.dedup();
        let mut status = ClusterStatus::new(status, coordinator, reported);
        if reports.iter().any(|(report, _)| report.has_topics) {
            status.add_topics(
                topics_health(route, status.leader.and_then(|id| status.address_of(id))).await,
            );
        }
        return Ok(status);
    }
}

/// The default log's leader is asked first, since it is the first to know of a new member.
async fn topics_health(route: &Route, leader: Option<String>) -> Result<Health> {
    let ask = async |address| {
        let (to, request) = (Endpoint::for_topics(address), Request::Topics(TopicRequest::Health));
        route.pool.ask_patiently(&to, request, HEALTH_PATIENCE, None).await?.ok()
    };
    match OptionFuture::from(leader.map(ask)).await.flatten() {
        Some(answer) => answer,
        None => route.call_any(TopicRequest::Health, false, HEALTH_PATIENCE).await?,
    }
    .into_report()
}

impl Client {
    /// The leader and every member's progress. Works without a leader too.
    pub fn status(&self) -> Call<ClusterStatus> {
        let limit = self.timeout;
        self.spawn(|route| async move { route.within(limit, gather(&route)).await })
    }

    /// Waits until the status has no problems. Fails with `Unavailable`, naming them, at the
    /// timeout.
    pub fn wait_healthy(&self) -> Call<ClusterStatus> {
        let limit = self.timeout;
        self.spawn(|route| async move {
            let mut problems = Vec::new();
            let healthy = async {
                loop {
                    let status = gather(&route).await?;
                    if status.problems.is_empty() {
                        return Ok(status);
                    }
                    // Each look at many partitions takes the nodes a while.
                    let partitions = status.topics.map_or(0, |topics| topics.partitions as u64);
                    problems = status.problems;
                    tokio::time::sleep(Duration::from_millis(25 + partitions / 20)).await;
                }
            };
            route.within(limit, healthy).await.map_err(|error| match problems.is_empty() {
                true => error,
                false => {
                    let message = format!("the cluster is not healthy: {}", problems.join("; "));
                    Error::new(ErrorKind::Unavailable, message)
                }
            })
        })
    }

    /// Drops the entries below `offset` on every replica.
    pub fn trim_before(&self, offset: impl Into<Offset>) -> Call<()> {
        self.command(ClientRequest::Trim(offset.into()))
    }

    /// Drops, once and on every replica, the old segments that `rule` lets go.
    pub fn retain(&self, rule: &Retention) -> Call<()> {
        let Retention { max_bytes, max_age, drop_applied, pass_cursors, .. } = *rule;
        self.command(ClientRequest::Retain { max_bytes, max_age, drop_applied, pass_cursors })
    }

    /// Adds a member. It copies the log as a learner and then becomes a voter by itself.
    pub fn add_member(&self, id: u64, address: &str) -> Call<()> {
        self.command_about(address, ClientRequest::AddMember(NodeId(id), address.to_owned()))
    }

    /// Adds a node that holds partitions, but neither the default log nor a vote in the coordinator.
    pub fn add_topics_only_member(&self, id: u64, address: &str) -> Call<()> {
        let (request, limit) =
            (TopicRequest::AddNode(NodeId(id), address.to_owned()), self.timeout);
        self.spawn(|route| async move { route.call_any(request, true, limit).await.map(drop) })
    }

    /// Records that a member is now reached at another address.
    pub fn move_member(&self, id: u64, address: &str) -> Call<()> {
        self.command_about(address, ClientRequest::MoveMember(NodeId(id), address.to_owned()))
    }

    /// Removes a member, after moving its partitions to the others. Once this has returned, the node
    /// can be stopped. If time runs out first, the cluster goes on with it.
    pub fn remove_member(&self, id: u64) -> Call<()> {
        self.command(ClientRequest::RemoveMember(NodeId(id)))
    }

    /// Makes this member the leader.
    pub fn transfer_leader(&self, to: u64) -> Call<()> {
        self.command(ClientRequest::TransferLeader(NodeId(to)))
    }

    fn command_about(&self, address: &str, request: ClientRequest) -> Call<()> {
        match address::host(address) {
            Ok(_) => self.command(request),
            Err(error) => self.spawn(|_| async { Err(error) }),
        }
    }
}
