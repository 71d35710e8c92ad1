//! Where the members are reached, also after they have restarted at other addresses.
//!
//! The record holds the addresses, but only a leader can change it, and none can be elected among
//! members that cannot reach each other. So a member without a leader announces the address that it
//! was started with. Whoever knows it at another one greets it at both, and switches if the same
//! directory answers only at the new one. A mistyped address, or a second copy of a directory,
//! thus cannot take the place of one that works. The leader then stores what it has found.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::record::{ClusterRecord, NodeId, check_address};

/// After this many failure timeouts a probe ends, and an announcement in vain may be tried again.
const PROBE_TIMEOUTS: u32 = 4;
/// For this many, a member is not moved back to an address that the record has just given up. The
/// operator may have moved it first, and be about to restart it.
const LEFT_TIMEOUTS: u32 = 80;

/// A test of an announced address against the one in use.
struct Probe {
    announced: Arc<str>,
    /// Goes to the announced address in a greeting, and comes back in the answer. Its complement
    /// goes to the address in use.
    nonce: u64,
    since: Duration,
    answered_at: Option<Duration>,
}

struct Known {
    recorded: Arc<str>,
    /// Where the member was found instead.
    found: Option<Arc<str>>,
    probe: Option<Probe>,
    /// Whether a connection to or from it has failed since its last message.
    is_unreachable: bool,
    /// An address whose announcement counts for nothing until that time.
    ignored: Option<(Arc<str>, Duration)>,
}

impl Known {
    fn address(&self) -> &Arc<str> {
        self.found.as_ref().unwrap_or(&self.recorded)
    }
}

pub(super) struct Addresses {
    members: BTreeMap<NodeId, Known>,
    failure_timeout: Duration,
}

impl Addresses {
    pub fn new(failure_timeout: Duration) -> Self {
        Self { members: BTreeMap::new(), failure_timeout }
    }

    pub fn get(&self, id: NodeId) -> Option<&Arc<str>> {
        self.members.get(&id).map(Known::address)
    }

    pub fn is_unreachable(&self, id: NodeId) -> bool {
        self.members.get(&id).is_some_and(|known| known.is_unreachable)
    }

    /// Returns whether that is news of a member.
    pub fn set_unreachable(&mut self, id: NodeId, is_so: bool) -> bool {
        let known = self.members.get_mut(&id);
        known.is_some_and(|known| std::mem::replace(&mut known.is_unreachable, is_so) != is_so)
    }

    /// Takes a later record. An address that has changed there replaces any that was found.
    pub fn on_record(&mut self, now: Duration, record: &ClusterRecord) {
        self.members.retain(|id, _| record.members.contains_key(id));
        for (&id, member) in &record.members {
            let old = self.members.get(&id).map(|known| &known.recorded);
            if old.is_none_or(|old| **old != member.address) {
                let until = now + self.failure_timeout * LEFT_TIMEOUTS;
                let was_found = self.get(id).is_some_and(|found| **found == member.address);
                let ignored = old.filter(|_| !was_found).map(|old| (old.clone(), until));
                let recorded = member.address.as_str().into();
                self.members.insert(
                    id,
                    Known { recorded, found: None, probe: None, is_unreachable: false, ignored },
                );
            }
        }
    }

    /// Takes a member's word on where it is. `nonce` must not have been used before.
    pub fn on_announced(&mut self, now: Duration, id: NodeId, address: &str, nonce: u64) {
        let Some(known) = self.members.get_mut(&id) else { return };
        let is_ignored = |(at, until): &(Arc<str>, Duration)| **at == *address && now < *until;
        let is_wildcard = address.parse::<SocketAddr>().is_ok_and(|at| at.ip().is_unspecified());
        if **known.address() != *address
            && known.probe.is_none()
            && !known.ignored.as_ref().is_some_and(is_ignored)
            && !is_wildcard
            && check_address(id, address).is_ok()
        {
            let announced = address.into();
            known.probe = Some(Probe { announced, nonce, since: now, answered_at: None });
        }
    }

    /// Takes a member's answer to the greeting that carried `nonce`.
    pub fn on_answer(&mut self, now: Duration, id: NodeId, nonce: u64) {
        let Some(known) = self.members.get_mut(&id) else { return };
        if let Some(probe) = known.probe.take_if(|probe| nonce == !probe.nonce) {
            // Without a rest, two members could prompt each other's probes for ever.
            known.ignored = Some((probe.announced, now + self.failure_timeout * PROBE_TIMEOUTS));
        } else if let Some(probe) = known.probe.as_mut().filter(|probe| nonce == probe.nonce) {
            probe.answered_at.get_or_insert(now);
        }
    }

    /// Ends the probes that have had their time. Returns whether an address has changed.
    pub fn conclude(&mut self, now: Duration) -> bool {
        let (timeout, mut has_changed) = (self.failure_timeout, false);
        for (id, known) in &mut self.members {
            let is_over = |probe: &mut Probe| match probe.answered_at {
                Some(at) => now >= at + timeout,
                None => now >= probe.since + timeout * PROBE_TIMEOUTS,
            };
            match known.probe.take_if(is_over) {
                Some(Probe { announced, answered_at: Some(_), .. }) => {
                    tracing::info!("node {id} has moved from {} to {announced}", known.address());
                    known.found = Some(announced).filter(|found| *found != known.recorded);
                    has_changed = true;
                }
                Some(probe) => known.ignored = Some((probe.announced, now + timeout)),
                None => {}
            }
        }
        has_changed
    }

    /// The greetings that the open probes call for: to whom, where, and with which nonce.
    pub fn greetings(&self) -> Vec<(NodeId, Arc<str>, u64)> {
        let mut greetings = Vec::new();
        for (&id, known) in &self.members {
            if let Some(Probe { announced, nonce, .. }) = &known.probe {
                greetings.push((id, announced.clone(), *nonce));
                greetings.push((id, known.address().clone(), !nonce));
            }
        }
        greetings
    }

    /// `record` with the addresses that have been found, if any have.
    pub fn corrected(&self, record: &ClusterRecord) -> Option<ClusterRecord> {
        let mut corrected = None;
        for (id, known) in &self.members {
            if let Some(found) = &known.found {
                let record = corrected.get_or_insert_with(|| record.clone());
                record.members.get_mut(id)?.address = found.to_string();
            }
        }
        corrected
    }
}
