//! Consumer groups, as two state machines without I/O, clock or threads.
//!
//! | part | owns |
//! |---|---|
//! | `coordinator` | every group, on the leader of the topic [`TOPIC`], and the answers that wait |
//! | `group` | one group: its offsets, and members of one kind at a time |
//! | `offsets` | a group's topics, and where it goes on in each partition |
//! | `sessions` | the members that use our own client, and who owns which partition |
//! | `kafka` | the members that use either of Kafka's protocols |
//! | `assignor` | a pure function from the members to who should own what |
//! | `membership` | one member's side: which entries it may give out, and when it lets a partition go |
//! | `messages`, `records` | what the two say to each other, and what the topic stores |
//!
//! The node and the client drive them, and so does the simulator.

mod assignor;
mod coordinator;
mod group;
pub mod kafka;
mod membership;
mod messages;
mod offsets;
mod records;
mod sessions;

pub use self::coordinator::{GroupCoordinator, Now, Round};
pub use self::group::Overview;
pub use self::membership::{Change, Membership, Notice};
pub use self::messages::{
    Assignment, Commit, Committed, Grant, Heartbeat, Join, MemberId, Reply, Request, Subscribed,
    Timeouts, check_name, not_permitted,
};
pub use self::records::{Record, Snapshot};

/// The internal topic that stores the groups. It has one partition, and is compacted.
pub const TOPIC: &str = "__groups";
