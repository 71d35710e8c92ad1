//! The members of groups that speak Kafka's protocols. Nothing here knows a request's bytes.
//!
//! | part | owns |
//! |---|---|
//! | `members` | which protocol a group uses, and the way from a request to that |
//! | `classic` | generations: the members join, one of them assigns, and all sync |
//! | `consumer` | `group.protocol=consumer`: the coordinator assigns, and each member follows |
//! | `roster` | the members of either, by id and by instance id, and their records |
//! | `commits` | functions that change a group's offsets |
//! | `view` | what a client can read: offsets, descriptions and the list of groups |
//! | `directory` | a copy of the cluster's topics by name |
//! | `embedded` | reads the subscriptions and assignments that classic consumers exchange |
//! | `messages`, `limits` | requests, replies and errors, and how much a client can make us hold |

#![allow(missing_docs, reason = "it is hidden, and names that say it all have no comment")]

pub(super) mod classic;
mod commits;
pub(super) mod consumer;
mod directory;
mod embedded;
mod limits;
mod members;
mod messages;
mod roster;
#[cfg(test)]
mod tests;
mod view;

pub use self::directory::{Directory, ListedTopic};
pub(super) use self::limits::{Context, MAX_MEMBER_BYTES, check_group_name, require_rights};
pub(super) use self::members::{Beside, Header, KafkaMembers};
pub use self::messages::{
    ClientInfo, Code, ConsumerHeartbeat, ConsumerReply, GroupError, Join, Joined, Matches,
    OffsetCommit, Reply, Request, Rights, Sender, SyncRequest, Synced,
};
pub(super) use self::roster::Seat;
pub use self::view::{
    Description, FetchedTopic, GroupType, Listing, MemberDescription, State, TopicPartitions, View,
};
pub use super::records::StoredOffset;
