//! Where two logs part, worked out from their epochs alone.
//!
//! An epoch has one writer, so two logs that hold the same position agree on all before it.

use log_core::{Epoch, Offset, Position};

/// A log's epochs with the offset at which each starts, oldest first.
#[derive(Debug)]
pub(super) struct History(pub Vec<Position>);

/// How a follower's log stands to the leader's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Relation {
    Prefix,
    /// It has entries or markers that the leader lacks. The leader's newest epoch that is no
    /// newer than the follower's ends here.
    Diverged(Position),
    /// It ends in an epoch older than any that the leader remembers.
    Forgotten,
}

impl History {
    /// The end of the newest epoch up to `epoch`, in a log that ends at `end`.
    fn end_of(&self, epoch: Epoch, end: Offset) -> Option<Position> {
        let later = self.0.partition_point(|start| start.epoch <= epoch);
        let found = self.0.get(later.checked_sub(1)?)?;
        let end = self.0.get(later).map_or(end, |next| next.offset);
        Some(Position::new(found.epoch, end))
    }

    /// Compares a follower's position with this log, which ends at `end`.
    pub fn relate(&self, follower: Position, end: Offset) -> Relation {
        match self.end_of(follower.epoch, end) {
            None => Relation::Forgotten,
            Some(at) if at.epoch == follower.epoch && follower <= at => Relation::Prefix,
            Some(at) => Relation::Diverged(at),
        }
    }

    /// Where to cut this log, which ends at `end`, when the leader reports `Diverged(at)`.
    ///
    /// What is cut is certainly not in the leader's log. What is left may still diverge, and the
    /// next fetch shows that. It holds whole batches, for this node may lead before then.
    pub fn cut_for(&self, at: Position, end: Offset) -> Option<Position> {
        let own = self.end_of(at.epoch, end)?;
        // The leader's offset lies between two batches of this log only if it is of the same epoch.
        let offset = if own.epoch == at.epoch { own.offset.min(at.offset) } else { own.offset };
        let kept = |start: &&Position| start.epoch <= at.epoch && start.offset <= offset;
        Some(Position::new(self.0.iter().rfind(kept)?.epoch, offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A log as the epoch of each step: a marker where the epoch changes, else an entry.
    type Steps = Vec<u64>;

    fn describe(steps: &[u64]) -> (History, Position) {
        let mut end = Position::default();
        let mut starts = vec![end];
        for &epoch in steps {
            if epoch == end.epoch.0 {
                end.offset += 1;
            } else {
                end.epoch = Epoch(epoch);
                starts.push(end);
            }
        }
        (History(starts), end)
    }

    /// Every log that `epochs` leaders can leave, each having continued any prefix of any other.
    fn each_world(logs: &mut Vec<Steps>, epochs: u64, visit: &mut impl FnMut(&[Steps])) {
        let epoch = logs.len() as u64;
        if epoch > epochs {
            return visit(logs);
        }
        for parent in logs.clone() {
            for kept in 0..=parent.len() {
                for written in 1..=3 {
                    logs.push([&parent[..kept], &vec![epoch; written]].concat());
                    each_world(logs, epochs, visit);
                    logs.pop();
                }
            }
        }
    }

    #[test]
    fn cutting_by_epochs_ends_at_exactly_the_common_prefix() {
        each_world(&mut vec![vec![]], 4, &mut |logs| {
            let leader = &logs[4];
            let (history, end) = describe(leader);
            for log in &logs[..4] {
                let common = log.iter().zip(leader).take_while(|(a, b)| a == b).count();
                let mut log = &log[..];
                while let Relation::Diverged(at) = history.relate(describe(log).1, end.offset) {
                    let (own, own_end) = describe(log);
                    let cut = own.cut_for(at, own_end.offset).unwrap();
                    let kept = (0..log.len()).find(|&n| describe(&log[..n]).1 == cut);
                    log = &log[..kept.expect("a cut shortens the log")];
                }
                assert_eq!(log.len(), common);
            }
        });
    }

    #[test]
    fn cut_never_uses_an_offset_from_an_epoch_that_this_log_lacks() {
        let at = |epoch, offset| Position::new(Epoch(epoch), Offset(offset));
        let history = History(vec![at(2, 0), at(4, 34)]);
        assert_eq!(history.cut_for(at(3, 31), Offset(36)), Some(at(2, 34)));
        assert_eq!(history.cut_for(at(2, 21), Offset(34)), Some(at(2, 21)));
    }

    #[test]
    fn log_older_than_every_remembered_epoch_is_forgotten() {
        let history = History(vec![Position::new(Epoch(5), Offset(100))]);
        let follower = Position::new(Epoch(4), Offset(120));
        assert_eq!(history.relate(follower, Offset(200)), Relation::Forgotten);
    }
}
