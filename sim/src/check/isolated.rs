//! Isolated: a slow disk or link holds up nothing else, and deposes no healthy leader.

use log_core::Epoch;

/// The event loop sends the heartbeats, so any disk call there could cost the leadership.
pub(crate) fn event_loop_calls_no_disk(node: u64, calls: u64) {
    assert!(calls == 0, "Isolated: node {node} made {calls} disk calls on its event loop");
}

/// For a history in which disks and links were slow, and nothing failed.
pub(crate) fn healthy_leader_stays(before: Epoch, after: Epoch) {
    assert!(before == after, "Isolated: slowness alone took the epoch from {before} to {after}");
}
