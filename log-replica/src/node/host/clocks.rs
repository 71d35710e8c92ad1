//! Compares this node's wall clock with those of other nodes.

use std::time::Duration;

use futures_util::future::join_all;
use log_segment::disk::{Disk, OsDisk};
use tokio::time::timeout;

use super::Host;
use crate::api::{Answer, ClientRequest, Response};
use crate::net::frame::ENVELOPE_BYTES;
use crate::net::handshake::{Hello, Purpose, dial};
use crate::net::link::Link;

/// How long a node has to tell the time.
const PATIENCE: Duration = Duration::from_millis(500);

/// How far this node's clock is ahead of the median of the nodes that answer, itself included.
pub(super) async fn lead(host: &Host, addresses: Vec<String>) -> Duration {
    let asked = addresses.iter().map(|address| timeout(PATIENCE, lead_over(host, address)));
    let answers = join_all(asked).await.into_iter().filter_map(|lead| lead.ok().flatten());
    let mut leads: Vec<i64> = answers.chain([0]).collect();
    leads.sort_unstable();
    Duration::from_millis(leads[leads.len() / 2].try_into().unwrap_or(0))
}

/// By how many milliseconds this node's clock is ahead of the one at `address`.
async fn lead_over(host: &Host, address: &str) -> Option<i64> {
    let hello = Hello { purpose: Purpose::Client, cluster: host.cluster() };
    let (stream, _) = dial(address, &host.credentials, &hello).await.ok()?;
    let link = Link::<_, Answer>::new(stream, address, ENVELOPE_BYTES);
    match link.call(ClientRequest::Status).await {
        Ok(Ok(Response::Status(status, _))) => Some(OsDisk.now().saturating_sub(status.clock?)),
        _ => None,
    }
}
