//! A client's calls about the group rather than its entries.

use std::time::Duration;

use futures_util::future::join_all;
use log_core::{Epoch, Offset};
use log_segment::{Error, ErrorKind, Result, Retention};
use serde::Serialize;

use super::Client;
use super::router::Router;
use crate::Call;
use crate::api::{Request, Response};
use crate::net::{address, printable};
use crate::protocol::{NodeId, ReplicaStatus, Role, Status};

/// A group as its leader sees it, or as its members do while it has none.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GroupStatus {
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
    /// What keeps the group from being healthy. Empty if it has a leader that takes appends and
    /// every member is a voter, reachable, in sync and whole.
    pub problems: Vec<String>,
}

impl GroupStatus {
    fn new(status: Status, coordinator: Option<String>) -> Self {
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
        let problems = problems.iter().map(|problem| printable(problem)).collect();
        let Status { epoch, first_offset, high_watermark, .. } = status;
        Self { leader, epoch, first_offset, high_watermark, replicas, problems }
    }
}

async fn gather(router: &Router) -> Result<GroupStatus> {
    let ask = |address: String| async move {
        let asked = router.ask(&address, Request::Status);
        match tokio::time::timeout(Duration::from_secs(1), asked).await {
            Ok(Ok(Response::Status(status, coordinator))) => Some((*status, coordinator)),
            _ => None,
        }
    };
    loop {
        router.reach().await?;
        let reports = join_all(router.addresses().into_iter().map(ask)).await;
        let reports: Vec<_> = reports.into_iter().flatten().collect();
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
        return Ok(GroupStatus::new(status, coordinator));
    }
}

impl Client {
    /// The leader and every member's progress. Works without a leader too.
    pub fn status(&self) -> Call<GroupStatus> {
        let limit = self.timeout;
        self.spawn(|router| async move { router.within(limit, gather(&router)).await })
    }

    /// Waits until the status has no problems. Fails with `Unavailable`, naming them, at the timeout.
    pub fn wait_healthy(&self) -> Call<GroupStatus> {
        let limit = self.timeout;
        self.spawn(|router| async move {
            let mut problems = Vec::new();
            let healthy = async {
                loop {
                    let status = gather(&router).await?;
                    if status.problems.is_empty() {
                        return Ok(status);
                    }
                    problems = status.problems;
                    tokio::time::sleep(Duration::from_millis(25)).await;
                }
            };
            router.within(limit, healthy).await.map_err(|error| match problems.is_empty() {
                true => error,
                false => {
                    let message = format!("the group is not healthy: {}", problems.join("; "));
                    Error::new(ErrorKind::Unavailable, message)
                }
            })
        })
    }

    /// Drops the entries below `offset` on every replica.
    pub fn trim_before(&self, offset: impl Into<Offset>) -> Call<()> {
        self.command(Request::Trim(offset.into()))
    }

    /// Drops, once and on every replica, the old segments that `rule` lets go.
    pub fn retain(&self, rule: &Retention) -> Call<()> {
        let Retention { max_bytes, max_age, drop_applied, pass_cursors, .. } = *rule;
        self.command(Request::Retain { max_bytes, max_age, drop_applied, pass_cursors })
    }

    /// Adds a member. It copies the log as a learner and then becomes a voter by itself.
    pub fn add_member(&self, id: u64, address: &str) -> Call<()> {
        self.command_about(address, Request::AddMember(NodeId(id), address.to_owned()))
    }

    /// Records that a member is now reached at another address.
    pub fn move_member(&self, id: u64, address: &str) -> Call<()> {
        self.command_about(address, Request::MoveMember(NodeId(id), address.to_owned()))
    }

    /// Removes a member. Once this has returned, the node can be stopped.
    pub fn remove_member(&self, id: u64) -> Call<()> {
        self.command(Request::RemoveMember(NodeId(id)))
    }

    /// Makes this member the leader.
    pub fn transfer_leader(&self, to: u64) -> Call<()> {
        self.command(Request::TransferLeader(NodeId(to)))
    }

    fn command_about(&self, address: &str, request: Request) -> Call<()> {
        match address::host(address) {
            Ok(_) => self.command(request),
            Err(error) => self.spawn(|_| async { Err(error) }),
        }
    }
}
