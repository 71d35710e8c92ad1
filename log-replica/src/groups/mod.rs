//! Consumer groups, as two state machines without I/O, clock or threads.
//!
//! | part | owns |
//! |---|---|
//! | `coordinator` | every group, on the leader of the topic [`TOPIC`], and the answers that wait |
//! | `group` | one group's members, who owns which partition, and its offsets |
//! | `assignor` | a pure function from the members to who should own what |
//! | `membership` | one member's side: which entries it may give out, and when it lets a partition go |
//! | `messages`, `records` | what the two say to each other, and what the topic stores |
//!
//! The node and the client drive them, and so does the simulator.

mod assignor;
mod coordinator;
mod group;
mod membership;
mod messages;
mod records;

pub use self::coordinator::{GroupCoordinator, Now, Round};
pub use self::group::Overview;
pub use self::membership::{Change, Membership, Notice};
pub use self::messages::{
    Assignment, Commit, Committed, Grant, Heartbeat, Join, MemberId, Reply, Request, Subscribed,
    Timeouts, check_name,
};
pub use self::records::{Record, Snapshot};

/// The internal topic that stores the groups. It has one partition, and is compacted.
pub const TOPIC: &str = "__groups";
