//! Many logs on one node, as a state machine without I/O, clock or threads.
//!
//! | part | owns |
//! |---|---|
//! | `records`, `settings` | what the coordinator stores: nodes, topics, and a record for each log |
//! | `catalog` | this node's copy of that |
//! | `liveness` | which nodes are up, by one heartbeat for all logs |
//! | `replica` | one running protocol, and when it may sleep |
//! | `shelf` | the directories, and the jobs that open and delete them |
//! | `machine` | every replica on this node, and the order in which they get attention |
//! | `schedule`, `throttle` | its queues: visits, timers, and reads for followers that catch up |
//! | `chores` | when it works out the steward's changes |
//! | `bucket` | what the cluster keeps about itself in its bucket |
//! | `placement`, `steward`, `admin`, `rebuild` | pure functions from the catalog to its next changes |
//!
//! The node and the simulator are the two drivers of a [`Machine`].

mod action;
pub mod admin;
pub mod bucket;
mod catalog;
mod chores;
mod liveness;
mod machine;
mod placement;
pub mod rebuild;
mod records;
mod replica;
mod report;
mod schedule;
mod settings;
mod shelf;
mod steward;
mod throttle;

pub use self::action::{Action, Config, Packet};
pub use self::catalog::{Catalog, Change, Stored};
pub use self::liveness::Heartbeat;
pub use self::machine::Machine;
pub use self::records::{
    Key, Label, LogKey, NameRecord, NodeEntry, Nodes, Tombstone, Topic, TopicId, decode, encode,
};
pub use self::report::{LogReport, NodeReport, View};
pub use self::settings::Settings;
pub use self::shelf::{Done, Group, Job, Lane, Shelf};
pub use crate::protocol::partition_store::PartitionStore;
