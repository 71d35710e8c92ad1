//! Keeps a consumer in its group, with no call from its program.
//!
//! The coordinator holds each heartbeat's answer back until it has news, so a change of owners
//! reaches the member at once.

use std::time::Duration;

use log_segment::{Error, ErrorKind, Result};
use tokio::time::sleep;

use super::{Shared, State, clock, new_id};
use crate::client::GroupStart;
use crate::client::groups::subscribed;
use crate::client::route::Manner;
use crate::groups::{Join, Reply, Request};

/// Joins under the member's current id. `start` is where to begin in topics that are new to the group.
pub(super) async fn join(shared: &Shared, start: GroupStart) -> Result<()> {
    let (limit, mut topics) = (shared.client.timeout, Vec::new());
    let mut known = Vec::new();
    if start != GroupStart::First {
        match shared.coordinator.describe(&shared.group, limit).await {
            Ok(group) => known = group.partitions,
            Err(error) if error.kind() == ErrorKind::NotALog => {}
            Err(error) => return Err(error),
        }
    }
    for (_, topic) in shared.topics.values() {
        let is_placed =
            start == GroupStart::First || known.iter().any(|it| it.topic == topic.name());
        let count = if is_placed { 0 } else { topic.partitions() };
        topics.push(subscribed(topic, start.resolve(topic, (0..count).collect()).await?));
    }
    let (member, options) = (shared.state.lock().membership.id().clone(), &shared.options);
    let join =
        Join { member, topics, timeouts: options.timeouts, expire_after: options.expire_after };
    let sent_at = clock::now();
    let reply =
        shared.coordinator.ask(&shared.group, Request::Join(join), Manner::PLAIN, limit).await?;
    shared.on_reply(sent_at, reply);
    Ok(())
}

impl Shared {
    fn on_reply(&self, sent_at: Duration, reply: Reply) {
        self.change_grants(|State { membership, .. }| match reply {
            Reply::NotAMember => membership.reset(new_id(&self.options)),
            reply => membership.on_reply(sent_at, reply),
        });
    }

    /// Whether the program has stayed away for so long that it counts as hung.
    fn is_hung(&self) -> bool {
        let state = self.state.lock();
        state.waiting == 0 && clock::now() >= state.called_at + self.options.timeouts.handler
    }

    /// Gives up every partition. If the coordinator does not hear of it, the member times out.
    pub(super) async fn leave(&self) {
        let id = self.state.lock().membership.id().clone();
        self.change_grants(|state| state.membership.reset(new_id(&self.options)));
        let limit = self.client.timeout.min(self.options.timeouts.session);
        let _ = self.coordinator.change(&self.group, Request::Leave(id), limit).await;
    }
}

pub(super) async fn run(shared: &Shared) -> ! {
    let (timeouts, mut heard_at) = (shared.options.timeouts, clock::now());
    loop {
        let is_member = shared.state.lock().membership.is_member();
        if !is_member {
            // It would only take partitions that nobody reads.
            while !shared.state.lock().wants_to_join() {
                shared.has_request.notified().await;
            }
            if let Err(error) = join(shared, GroupStart::First).await {
                shared.fail(error);
                sleep(timeouts.hold()).await;
            }
            heard_at = clock::now();
        } else if shared.is_hung() {
            let (group, limit) = (&shared.group, humantime::format_duration(timeouts.handler));
            tracing::warn!(
                "a consumer leaves the group {group:?}: its program has not called for {limit}"
            );
            shared.leave().await;
        } else {
            match beat(shared).await {
                Ok(()) => heard_at = clock::now(),
                Err(error) if error.kind() != ErrorKind::Unavailable => {
                    shared.fail(error);
                    sleep(timeouts.hold()).await;
                }
                Err(error) => {
                    shared.state.lock().membership.on_disconnected();
                    shared.coordinator.hang_up();
                    if clock::now() - heard_at > shared.client.timeout {
                        shared.fail(error.context("the group's coordinator does not answer"));
                        heard_at = clock::now();
                    }
                }
            }
        }
    }
}

/// One heartbeat. It ends early when there is something to tell the coordinator.
async fn beat(shared: &Shared) -> Result<()> {
    let (timeouts, sent_at) = (shared.options.timeouts, clock::now());
    let heartbeat = shared.state.lock().membership.heartbeat(sent_at);
    let held = if heartbeat.waits { timeouts.hold() } else { Duration::ZERO };
    let on_failure = |_: &Error| shared.state.lock().membership.on_disconnected();
    let manner = Manner { held, on_failure: &on_failure, ..Manner::PLAIN };
    let limit = held + (timeouts.session / 3).min(Duration::from_secs(3));
    let answer =
        shared.coordinator.ask(&shared.group, Request::Heartbeat(heartbeat), manner, limit);
    let has_releases = async {
        while !shared.state.lock().membership.has_new_releases() {
            shared.has_request.notified().await;
        }
    };
    tokio::select! {
        biased;
        reply = answer => shared.on_reply(sent_at, reply?),
        () = has_releases => {}
    }
    Ok(())
}
