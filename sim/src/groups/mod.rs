//! Simulates a consumer group: the real [`GroupCoordinator`](log_replica::groups::GroupCoordinator)
//! and [`Membership`](log_replica::groups::Membership), with members that join, leave, freeze and
//! die, coordinators that fail over, and a network that loses, delays and repeats.
//!
//! The groups' topic is a list here, with the guarantees that the other simulations check of a log.
//!
//! | after every step | |
//! |---|---|
//! | Fenced | no partition has two owners whose commits both count |
//! | Exclusive | no member is given an entry of a partition that has gone to another |
//! | Complete | entries are given in order, and none is skipped |
//! | Once | an entry is not given again after its commit has been acknowledged |
//!
//! | once the faults have ended | |
//! |---|---|
//! | Live | every entry is handled and committed, and the partitions are shared evenly |

mod ledger;
mod worker;
mod world;

use log_replica::protocol::Bug;

use self::world::World;
use crate::chaos::caught;
use crate::{Run, Tally, Violation};

/// The mistakes that can be planted, by name.
pub const BUGS: [(&str, Bug); 3] = [
    ("commit-without-grant", Bug::CommitWithoutGrant),
    ("grant-before-release", Bug::GrantBeforeRelease),
    ("answer-before-commit", Bug::AnswerBeforeCommit),
];

/// Plays one history, and returns the paths that it reached.
pub fn run_seed(run: Run) -> Result<Tally, Violation> {
    caught(run.seed, || World::new(run).play())
}
