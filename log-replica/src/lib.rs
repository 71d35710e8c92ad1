#![cfg_attr(feature = "net", doc = include_str!("../README.md"))]
#![cfg_attr(not(feature = "net"), doc = "The replication protocol of tidelog, without I/O.")]
#![cfg_attr(not(feature = "net"), allow(dead_code, unused_imports, reason = "topics need a node"))]

/// Unstable: for the simulator only.
#[cfg(feature = "planted-bugs")]
#[doc(hidden)]
pub mod groups;
#[cfg(all(feature = "net", not(feature = "planted-bugs")))]
#[allow(
    dead_code,
    unreachable_pub,
    unused_imports,
    reason = "some of it serves only the simulator"
)]
mod groups;
pub mod protocol;
/// Unstable: for the simulator only.
#[cfg(feature = "planted-bugs")]
#[doc(hidden)]
pub mod topics;
#[cfg(all(feature = "net", not(feature = "planted-bugs")))]
#[allow(
    dead_code,
    missing_docs,
    unreachable_pub,
    unused_imports,
    reason = "some of it serves only the simulator, and none is for users"
)]
mod topics;

pub use log_segment::{
    Batch, Compression, Entry, Error, ErrorKind, Offset, Producer, Record, Result, Retention,
};
pub use protocol::{Ack, CommitRule, NodeId, Recovery, ReplicaStatus, Role, Status};

/// Everything but the protocol needs the network.
macro_rules! with_net {
    ($($item:item)*) => { $(#[cfg(feature = "net")] $item)* };
}

#[cfg(feature = "net")]
mod api;
#[cfg(feature = "net")]
pub mod blocking;
#[cfg(feature = "net")]
mod client;
#[cfg(feature = "net")]
mod config;
#[cfg(feature = "net")]
pub mod coordinator;
#[cfg(all(test, feature = "net"))]
mod frozen;
#[cfg(feature = "net")]
mod fuzz;
#[cfg(feature = "net")]
mod net;
#[cfg(feature = "net")]
mod node;
#[cfg(feature = "net")]
mod runtime;
#[cfg(feature = "net")]
mod state_machine;

with_net! {
    pub use client::{Client, ClientOptions, Cursor, ClusterStatus, Reader, Ticket};
    /// The first release's name for [`ClusterStatus`].
    pub use client::ClusterStatus as GroupStatus;
    pub use api::topics::{NodeStatus, PartitionRecovery, PartitionStatus, RestoredPartition, TopicOptions, TopicStatus, TopicSummary, TopicsStatus};
    pub use client::{Placed, Topic, TopicEntry, TopicReader, TopicStart, TopicTicket, partition_for_key};
    pub use api::groups::{GroupDescription, GroupMember, GroupPartition, GroupSummary};
    pub use client::{ConsumedEntry, Consumer, ConsumerEvent, ConsumerOptions, GroupStart, OwnedPartition};
    #[doc(hidden)]
    pub use net::address::Url;
    pub use config::Config;
    pub use coordinator::Coordinator;
    #[doc(hidden)]
    pub use fuzz::fuzz_wire;
    pub use net::tls::Security;
    #[doc(hidden)]
    pub use node::gateway;
    pub use node::{Leadership, Node, recover};
    pub use runtime::Call;
    pub use state_machine::{ApplyError, Snapshot, StateMachine, Stateless};
}
