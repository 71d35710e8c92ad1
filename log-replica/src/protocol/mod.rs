//! The replication protocol, as a state machine without I/O, clock or threads.
//!
//! [`Protocol`] decides everything: who leads, what is committed, what to cut, repair and drop.
//! A driver gives it messages, requests and the time, and carries out its [`Action`]s. [`Store`]
//! does the disk work that those actions ask for. The node and the simulator are two such
//! drivers; write your own to bring another transport.

mod action;
mod addresses;
mod bugs;
mod cleaning;
mod clock;
mod config;
mod context;
mod damages;
mod election;
mod follower;
mod forming;
mod history;
mod job;
mod leader;
mod machine;
mod mark;
mod message;
mod node_file;
mod packing;
mod participant;
pub(crate) mod partition_store;
mod record;
mod record_state;
mod recovery;
mod repair;
mod report;
#[cfg(all(test, feature = "net"))]
pub(crate) mod samples;
mod snapshot;
mod status;
mod storage;
mod store;
mod supervised;
mod transfer;
mod trash;
mod work;

pub use action::{Ack, Action, Refusal, Reply, Request, RequestId};
#[cfg(feature = "planted-bugs")]
#[doc(hidden)]
pub use bugs::Bug;
#[cfg(not(feature = "planted-bugs"))]
pub(crate) use bugs::Bug;
pub(crate) use clock::Clock;
pub use config::Config;
pub use job::{Done, Job};
pub(crate) use leader::WINDOW;
pub use machine::Protocol;
pub use message::Message;
/// The first release's name for [`ClusterRecord`].
pub use record::ClusterRecord as GroupRecord;
pub(crate) use record::MAX_MEMBERS;
pub use record::{
    ClusterId, ClusterRecord, CommitRule, Identity, Member, NodeId, Standing, VersionedRecord,
};
pub use recovery::{Recovery, recover};
pub use status::{Counters, ReplicaStatus, Role, Status};
pub use store::Store;
pub(crate) use store::lock as lock_node;
pub(crate) use supervised::Supervised;
