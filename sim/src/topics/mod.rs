//! Simulates nodes that hold many logs: the real [`Machine`](log_replica::topics::Machine) and
//! stores, with topics being made, changed, moved and deleted among the faults.
//!
//! | after every step | |
//! |---|---|
//! | Durable | the newest leader of a partition holds every entry that was committed |
//! | Stable | no two replicas serve different entries at one offset, or other than acknowledged |
//! | Isolated | a partition serves only what was appended to it, in this life of its topic |
//! | Redundant | no move leaves a partition with fewer voters than it should have |
//! | Published | a bucket holds only committed entries, without a hole, and never loses one |
//!
//! | once the faults have ended | |
//! |---|---|
//! | Live | every partition that has a quorum left gets a leader, with no append to prompt it |
//! | Placed | each is on the nodes of its target and led by the first, and no move is left to make |
//! | Tidy | no file or record of a deleted topic or a moved replica is left |
//! | Whole | all reaches the bucket, and every replica serves it from the first offset on |
//! | Asleep | no replica keeps a timer or an open log, or sends a message |

mod bucket;
mod chaos;
mod coordinator;
mod ledger;
mod operator;
mod verdict;
mod world;

pub use chaos::{BUGS, run_seed, run_seed_with_bucket};
pub use world::World;
