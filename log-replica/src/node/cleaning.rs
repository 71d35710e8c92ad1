//! Decides, for the whole cluster, which entries retention drops and whether compaction runs.
//!
//! What is dropped cannot be brought back, so no single node's settings, clock or view of the
//! cursors is trusted with it. The leader works out how far every member's rule would go, and
//! stores that offset in the record as a trim, which all members then follow.

use std::time::Duration;

use futures_util::future::join_all;
use log_core::Offset;
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, Result, Retention};
use tokio::time::timeout;

use super::cursors;
use super::shared::{Event, Shared};
use crate::api::{self, Answer, Failure, Response};
use crate::net::frame::ENVELOPE_BYTES;
use crate::net::handshake::{Hello, Purpose, dial};
use crate::net::link::Link;
use crate::protocol::Request;

/// How often a node that has nothing to clean compares its settings with the others'.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How long a member has to tell the time. Clocks that differ by less count as equal.
const CLOCK_PATIENCE: Duration = Duration::from_millis(500);

/// Never returns.
pub(super) async fn run(shared: &Shared) -> Error {
    let config = &shared.config.protocol;
    let mut leaderships = shared.leadership.subscribe();
    // Until there is a leader, the coordinator has more urgent swaps to make.
    let _ = leaderships.wait_for(|now| now.leader.is_some()).await;
    loop {
        let retains = leaderships.borrow_and_update().is_leader && config.retention.is_some();
        let rest = match round(shared, retains).await {
            Ok(()) if config.retention.is_some() || config.compaction.is_some() => {
                config.clean_interval
            }
            Ok(()) => IDLE_INTERVAL,
            Err(failure) => {
                tracing::debug!("cleaning waits: {}", Error::from(failure));
                // A cursor may have been set meanwhile, or a member's settings changed.
                shared.tell(Event::Compaction(None));
                config.clean_interval.min(RETRY_INTERVAL)
            }
        };
        let _ = timeout(rest, leaderships.changed()).await;
    }
}

async fn round(shared: &Shared, retains: bool) -> Result<(), Failure> {
    let agreed = shared.settings.exchange(shared).await?;
    if agreed.compaction.is_some() {
        shared.tell(Event::LeastCursor(cursors::least(shared).await?));
    }
    shared.tell(Event::Compaction(agreed.compaction));
    if retains && !agreed.retention.is_empty() {
        retain(shared, agreed.retention).await?;
    }
    Ok(())
}

/// Trims every member as far as all of `rules` allow.
pub(super) async fn retain(shared: &Shared, mut rules: Vec<Retention>) -> Result<(), Failure> {
    let leadership = *shared.leadership.borrow();
    if !leadership.is_leader {
        return Err(Failure::NotLeader);
    }
    shared.tell(Event::LeastCursor(cursors::least(shared).await?));
    let first_offset = shared.log()?.first_offset();
    let mut before = planned_start(shared, &rules).await?;
    if before > first_offset && rules.iter().any(|rule| rule.max_age.is_some()) {
        let lead = clock_lead(shared).await;
        if lead > CLOCK_PATIENCE {
            let ages = rules.iter_mut().filter_map(|rule| rule.max_age.as_mut());
            ages.for_each(|age| *age = age.saturating_add(lead));
            before = planned_start(shared, &rules).await?;
        }
    }
    if before <= first_offset {
        return Ok(());
    }
    // A cursor that moves after this lock is released finds the trim already asked for.
    let no_cursor_moves = shared.cursor_moves.write().await;
    if rules.iter().any(|rule| !rule.pass_cursors) {
        before = before.min(cursors::least(shared).await?.unwrap_or(before));
    }
    let trim = Request::Trim { before };
    let trimmed = shared.send(|asker| Event::RequestIn(leadership.epoch, trim, asker));
    drop(no_cursor_moves);
    trimmed.await.map(drop)
}

async fn planned_start(shared: &Shared, rules: &[Retention]) -> Result<Offset, Failure> {
    let mut least = None;
    for rule in rules {
        let start = shared.ask_offset(Request::PlanRetention(rule.clone())).await?;
        least = Some(start.min(least.unwrap_or(start)));
    }
    Ok(least.unwrap_or_default())
}

/// How far this node's clock is ahead of the median of the members that answer.
async fn clock_lead(shared: &Shared) -> Duration {
    let mut others = shared.record.borrow().clone().map(|it| it.members).unwrap_or_default();
    others.remove(&shared.config.protocol.id);
    let asked = others.values().map(|it| timeout(CLOCK_PATIENCE, lead_over(shared, &it.address)));
    let answers = join_all(asked).await.into_iter().filter_map(|lead| lead.ok().flatten());
    let mut leads: Vec<i64> = answers.chain([0]).collect();
    leads.sort_unstable();
    Duration::from_millis(leads[leads.len() / 2].try_into().unwrap_or(0))
}

/// By how many milliseconds this node's clock is ahead of the one at `address`.
async fn lead_over(shared: &Shared, address: &str) -> Option<i64> {
    let hello = Hello { purpose: Purpose::Client, group: shared.view.borrow().group };
    let (stream, _) = dial(address, &shared.credentials, &hello).await.ok()?;
    let link = Link::<_, Answer>::new(stream, address, ENVELOPE_BYTES);
    match link.call(api::Request::Status).await {
        Ok(Ok(Response::Status(status, _))) => Some(OsDisk.now().saturating_sub(status.clock?)),
        _ => None,
    }
}
