//! The protocol for one of many logs on a node, whose host does for all of them what one log alone
//! does by timers: it watches the other nodes, and starts scrubs and compactions.
//!
//! Once it [is quiet](Supervised::is_quiet) the host sets no timer for it. Its clock then stands
//! still, so that on waking it finds nobody overdue. Safety depends on none of this.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use log_core::Offset;
use log_segment::{Compaction, Error};

use super::config::Config;
use super::context::Context;
use super::machine::Protocol;
use super::partition_store::{PartitionStore, Saved};
use super::record::NodeId;

pub(crate) struct Supervised(Protocol);

impl Supervised {
    /// `seed` must be random, and new for each start.
    pub fn new(
        mut config: Config,
        store: &PartitionStore,
        saved: Saved,
        seed: u64,
        now: Duration,
    ) -> Self {
        (config.is_supervised, config.state_machine) = (true, false);
        (config.retention, config.compaction) = (None, None);
        let cx =
            Context::new(config, saved.identity, seed, store.storage(), saved.versioned.into());
        Self(Protocol::joined(cx, store.trash().clone(), now))
    }

    /// Whether no timer could change anything. Poll the actions first.
    pub fn is_quiet(&self) -> bool {
        self.0.participant().is_none_or(|it| it.cx.failure().is_some() || it.is_quiet())
    }

    /// Call it before the first input after a time without a timer.
    pub fn resume(&mut self, now: Duration) {
        self.0.resume(now);
    }

    /// Gives back memory that only a busy log needs.
    pub fn shrink(&mut self) {
        self.0.shrink();
    }

    /// Says whether a peer's replica is up. With `has_returned` it has been down since the last call.
    pub fn handle_peer(&mut self, now: Duration, peer: NodeId, is_up: bool, has_returned: bool) {
        let was_up = self.0.participant().is_some_and(|it| !it.cx.addresses.is_unreachable(peer));
        if was_up != is_up || is_up && has_returned {
            self.0.disturb(now, |participant| {
                participant.on_unreachable(peer);
                if is_up {
                    participant.on_reachable(peer);
                }
            });
        }
    }

    /// Takes the settings that may change, and who should lead if it can.
    pub fn configure(&mut self, now: Duration, max_lag: Duration, preferred: &[NodeId]) {
        let differs = |it: &Config| it.max_lag != max_lag || it.preferred != preferred;
        if self.0.participant().is_some_and(|it| differs(&it.cx.config)) {
            self.0.disturb(now, |it| {
                (it.cx.config.max_lag, it.cx.config.preferred) = (max_lag, preferred.to_vec());
            });
        }
    }

    /// Has it look at its log again, for damage that a read has found or for work that new settings
    /// bring.
    pub fn look(&mut self, now: Duration) {
        self.0.disturb(now, |_| {});
    }

    /// Has it check the whole log once.
    pub fn scrub(&mut self, now: Duration) {
        self.0.disturb(now, |participant| participant.repairer.scrub_soon());
    }

    pub fn is_scrubbing(&self) -> bool {
        self.0.participant().is_some_and(|it| it.repairer.is_scrub_due())
    }

    /// Has it clean once, with this least cursor, and compact if there is a rule.
    pub fn clean(&mut self, now: Duration, cursor: Option<Offset>, rule: Option<Compaction>) {
        self.0.disturb(now, |participant| {
            participant.cleaner.on_cursors(cursor);
            participant.cleaner.request();
            participant.cx.config.compaction = rule;
        });
    }

    /// Stops it for good. It answers all that waits, and tells its peers.
    pub fn halt(&mut self, now: Duration, cause: Error) {
        self.0.disturb(now, |participant| participant.cx.fail(cause));
    }

    /// Whether this node leads, and `id` is a fit voter that keeps up.
    pub fn is_sound(&self, id: NodeId) -> bool {
        self.0.participant().is_some_and(|it| it.is_sound(id))
    }
}

impl Deref for Supervised {
    type Target = Protocol;

    fn deref(&self) -> &Protocol {
        &self.0
    }
}

impl DerefMut for Supervised {
    fn deref_mut(&mut self) -> &mut Protocol {
        &mut self.0
    }
}
