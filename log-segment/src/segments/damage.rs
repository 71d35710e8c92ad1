//! The damage that readers have met, for statistics and for repair.

use super::state::LogState;
use crate::Damage;
use crate::format::{Layout, Segment};
use crate::locks::Mutex;

/// More damage than this is still reported to whoever meets it, but not remembered.
const MAX_KNOWN: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct KnownDamage(Mutex<Vec<(Segment, Damage)>>);

impl KnownDamage {
    pub fn add(&self, segment: &Segment, damage: &Damage) {
        let mut known = self.0.lock();
        if known.len() < MAX_KNOWN && !known.iter().any(|(_, known)| known == damage) {
            known.push((*segment, damage.clone()));
            drop(known);
            tracing::error!("{damage}");
        }
    }

    /// Forgets the damage in segments that have left the log.
    pub fn keep_only(&self, layout: &Layout) {
        self.0.lock().retain(|(segment, _)| layout.index_of(segment).is_some());
    }

    /// What trims and cuts have left of it, in order.
    pub fn within(&self, state: &LogState) -> Vec<Damage> {
        let still_there = |(segment, damage): &(Segment, Damage)| {
            let end = state.layout.segments[state.layout.index_of(segment)?].next_offset;
            let offsets =
                damage.offsets.start.max(state.first_offset())..damage.offsets.end.min(end);
            match damage.offsets.is_empty() {
                true => Some(damage.clone()),
                false => (!offsets.is_empty()).then(|| Damage { offsets, ..damage.clone() }),
            }
        };
        let mut all: Vec<_> = self.0.lock().iter().filter_map(still_there).collect();
        all.sort_by_key(|damage| damage.offsets.start);
        all
    }
}
