//! The door through which another protocol is served: all that `log-kafka` sees of a node.
//! Unstable.
//!
//! The node keeps the port, TLS, the rights and the budgets. A [`Frontend`] only translates. It runs
//! on the event loop, so it must leave work that grows with a batch to [`Session::compute`].
//!
//! | part | is |
//! |---|---|
//! | `port` | the listener, which lets a client in and hands it to the frontend |
//! | `socket` | a connection's two halves, within the node's budgets |
//! | `session` | one client's view of the cluster: the nodes, the topics, and changes to them |
//! | `partition` | a partition that this node leads |
//! | `groups` | the consumer groups |

#![allow(missing_docs, reason = "it is hidden, and names that say it all have no comment")]

pub mod groups;
mod partition;
mod port;
mod session;
mod socket;

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use log_segment::Result;

pub use self::partition::{Led, News, Refused};
pub(in crate::node) use self::port::KafkaPort;
pub use self::session::{Broker, Placement, Session};
pub use self::socket::{Incoming, Outgoing, Room, Socket, Turn};
pub use super::admin::Mode;
pub use crate::config::topic::Shape;
pub use crate::net::tls::Use;
pub use crate::topics::admin::{MAX_PER_TOPIC, check_name, is_internal};
pub use crate::topics::{Label, LogKey, Settings, Topic, TopicId};

/// Makes a frontend, given the file of users if there is one. It may block.
pub type OpenFrontend = fn(Option<&Path>) -> Result<Arc<dyn Frontend>>;

/// What a user may do who has logged in. It means what it does in a certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    pub is_admin: bool,
    /// Each with a topic's name, or a prefix and `*`.
    pub grants: Vec<(Use, String)>,
}

pub trait Frontend: Send + Sync {
    /// Has a client prove who it is, which has come over TLS without a certificate.
    fn log_in<'a>(
        &'a self,
        socket: &'a mut Socket,
        from: IpAddr,
    ) -> BoxFuture<'a, io::Result<Rights>>;

    /// Answers a client until its connection ends. An error of the kind `InvalidData` or `Other`
    /// is the client's fault, and is logged as a warning.
    fn serve(&self, socket: Socket, door: Door) -> BoxFuture<'_, io::Result<()>>;
}

/// A client that has been let in, and has not used the cluster yet.
pub struct Door {
    host: Arc<super::Host>,
    access: Arc<crate::net::tls::Access>,
    from: IpAddr,
}
