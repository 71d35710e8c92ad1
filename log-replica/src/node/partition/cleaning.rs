//! Decides, for the whole cluster, which entries retention drops and whether compaction runs.
//!
//! What is dropped cannot be brought back, so no single node's settings, clock or view of the
//! cursors is trusted with it. The leader works out how far every member's rule would go, and
//! stores that offset in the record as a trim, which all members then follow.

use std::time::Duration;

use log_core::Offset;
use log_segment::{Error, Result, Retention};
use tokio::time::timeout;

use super::{Event, Partition, Services, cursors};
use crate::api::Failure;
use crate::node::hosted::Hosted;
use crate::protocol::Request;

/// How often a node that has nothing to clean compares its settings with the others'.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
const WARNING_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// Clocks that differ by less count as equal.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);

/// Never returns.
pub(super) async fn run(partition: &Partition, host: &dyn Services) -> Error {
    let config = &partition.config.protocol;
    let mut leaderships = partition.leadership.subscribe();
    // Until there is a leader, the coordinator has more urgent swaps to make.
    let _ = leaderships.wait_for(|now| now.leader.is_some()).await;
    loop {
        let retains = leaderships.borrow_and_update().is_leader && config.retention.is_some();
        let rest = match round(partition, host, retains).await {
            Ok(()) if retains || config.compaction.is_some() => config.clean_interval,
            // Its warnings should not outlast by long the start of the member that they name.
            Ok(()) if !partition.settings.warnings().is_empty() => WARNING_INTERVAL,
            Ok(()) => IDLE_INTERVAL,
            Err(failure) => {
                tracing::debug!("cleaning waits: {}", Error::from(failure));
                // A cursor may have been set meanwhile, or a member's settings changed.
                partition.tell(Event::Compaction(None));
                config.clean_interval.min(RETRY_INTERVAL)
            }
        };
        let _ = timeout(rest, leaderships.changed()).await;
    }
}

async fn round(partition: &Partition, host: &dyn Services, retains: bool) -> Result<(), Failure> {
    let agreed = partition.settings.exchange(partition).await?;
    if agreed.compaction.is_some() {
        partition.tell(Event::LeastCursor(cursors::least(partition).await?));
    }
    partition.tell(Event::Compaction(agreed.compaction));
    if retains && !agreed.retention.is_empty() {
        retain(partition, host, agreed.retention).await?;
    }
    Ok(())
}

/// Trims every member as far as all of `rules` allow.
pub(in crate::node) async fn retain(
    log: &impl Hosted,
    host: &dyn Services,
    mut rules: Vec<Retention>,
) -> Result<(), Failure> {
    let leadership = log.leadership();
    if !leadership.is_leader {
        return Err(Failure::NotLeader);
    }
    // A group counts as a cursor, but only where what has been applied is dropped.
    let drops_applied = rules.iter().any(|rule| rule.drop_applied);
    let least = async || -> Result<Option<Offset>> {
        let groups = if drops_applied { log.least_of_groups().await? } else { None };
        Ok(cursors::least(log).await?.into_iter().chain(groups).min())
    };
    log.on_least_cursor(least().await?);
    let first_offset = log.bounds()?.first_offset;
    let mut before = planned_start(log, &rules).await?;
    if before > first_offset && rules.iter().any(|rule| rule.max_age.is_some()) {
        let lead = host.clock_lead(log.other_addresses()).await;
        if lead > CLOCK_TOLERANCE {
            let ages = rules.iter_mut().filter_map(|rule| rule.max_age.as_mut());
            ages.for_each(|age| *age = age.saturating_add(lead));
            before = planned_start(log, &rules).await?;
        }
    }
    if before <= first_offset {
        return Ok(());
    }
    // A cursor that moves after this lock is released finds the trim already asked for.
    let no_cursor_moves = log.cursor_moves().write().await;
    if rules.iter().any(|rule| !rule.pass_cursors) {
        before = before.min(least().await?.unwrap_or(before));
    }
    let trim = Request::Trim { before };
    let trimmed = log.ask_in(Some(leadership.epoch), trim);
    drop(no_cursor_moves);
    trimmed.await.map(drop)
}

async fn planned_start(log: &impl Hosted, rules: &[Retention]) -> Result<Offset, Failure> {
    let mut least = None;
    for rule in rules {
        let start = log.ask_offset(Request::PlanRetention(rule.clone())).await?;
        least = Some(start.min(least.unwrap_or(start)));
    }
    Ok(least.unwrap_or_default())
}
