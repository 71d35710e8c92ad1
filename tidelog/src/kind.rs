//! The kinds of target. Only this crate tells them apart, so a new kind breaks no caller.

/// The log, reader or ticket of one kind of target.
#[derive(Clone, Debug)]
pub(crate) enum Kind<L, C> {
    Local(L),
    #[cfg_attr(not(feature = "replication"), allow(dead_code, reason = "nothing makes one"))]
    Cluster(C),
}

#[cfg(feature = "replication")]
pub(crate) use log_replica::{
    Ticket as ClusterTicket, blocking::Client, blocking::Reader as ClusterReader,
};
#[cfg(not(feature = "replication"))]
pub(crate) use std::convert::{
    Infallible as Client, Infallible as ClusterReader, Infallible as ClusterTicket,
};

/// Evaluates one expression on either kind, since their methods have the same names; or else the
/// first on a directory and the second on a cluster.
macro_rules! either {
    ($kind:expr, $it:ident => $both:expr) => {
        $crate::kind::either!($kind, $it => $both, $both)
    };
    ($kind:expr, $it:ident => $local:expr, $cluster:expr) => {
        match $kind {
            $crate::kind::Kind::Local($it) => $local,
            #[cfg(feature = "replication")]
            $crate::kind::Kind::Cluster($it) => $cluster,
            #[cfg(not(feature = "replication"))]
            $crate::kind::Kind::Cluster(_) => unreachable!("its type has no values"),
        }
    };
}
pub(crate) use either;
