//! Lets callers in at a port, within the limits, and hands each to its service.
//!
//! Clients cannot crowd out peers or the store. Only clients count towards the limit on
//! connections, none may keep one of the last file descriptors, and when too many handshakes are
//! open it is the oldest that gives way.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::relay::Upstream;
use super::{Host, requests};
use crate::coordinator::raft::transport::{FRAME_BYTES, Outcome};
use crate::net::budget::Budget;
use crate::net::descriptors::reserved_below;
use crate::net::handshake::{Listener, Purpose, Relay, Wire, accept};
use crate::net::service::{Budgets, Responder, serve};
use crate::net::{Stream, printable};

/// Serves the node's main port.
pub(in crate::node) async fn run(host: Arc<Host>, listener: Listener) {
    accept_all(host, listener, |host, socket, evicted| async move {
        attend(&host, socket, evicted).await
    })
    .await
}

/// Its sender is dropped when a handshake must give way to newer ones.
pub(super) type Eviction = oneshot::Receiver<()>;

/// Has `attend` serve each connection. It must start with [`in_time`].
pub(super) async fn accept_all<F: Future<Output = io::Result<()>> + Send + 'static>(
    host: Arc<Host>,
    listener: Listener,
    attend: impl Fn(Arc<Host>, TcpStream, Eviction) -> F,
) {
    let mut connections = JoinSet::new();
    let mut handshakes: VecDeque<oneshot::Sender<()>> = VecDeque::new();
    loop {
        let (socket, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(cause) => {
                tracing::warn!("cannot accept a connection: {cause}");
                handshakes.pop_front();
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        while connections.try_join_next().is_some() {}
        handshakes.retain(|handshake| !handshake.is_closed());
        // A caller on a reserved descriptor may be a peer, so a few of them are heard out.
        let in_reserve =
            reserved_below(&socket).map_or(usize::MAX, |limit| limit as usize / 32 + 1);
        if handshakes.len() >= host.config.max_handshakes.min(in_reserve) {
            handshakes.pop_front();
        }
        let (handshake, evicted) = oneshot::channel();
        handshakes.push_back(handshake);
        let (attended, host) = (attend(host.clone(), socket, evicted), host.clone());
        connections.spawn(async move {
            let Err(cause) = attended.await else { return };
            let text = printable(&cause.to_string());
            match cause.kind() {
                io::ErrorKind::InvalidData | io::ErrorKind::Other => {
                    host.measures.rejected_connections.inc();
                    tracing::warn!("closed the connection from {from}: {text}");
                }
                _ => tracing::debug!("lost the connection from {from}: {text}"),
            }
        });
        // A caller whose greeting is already here gets in before later ones can push it out.
        tokio::task::yield_now().await;
    }
}

/// Counts a client's connection for as long as it lives.
pub(super) struct Seat<'a>(&'a Host);

impl<'a> Seat<'a> {
    /// Fails with the reason if there is none. `descriptor_limit` is from [`reserved_below`].
    pub fn take(host: &'a Host, descriptor_limit: Option<u64>) -> Result<Self, String> {
        let (others, seat) = (host.measures.connections.inc(), Self(host));
        match (host.config.max_connections, descriptor_limit) {
            (limit, _) if others as usize >= limit => {
                Err(format!("it has its limit of {limit} client connections (max_connections)"))
            }
            (_, Some(limit)) => {
                Err(format!("it is near its limit of {limit} open files (ulimit -n)"))
            }
            _ => Ok(seat),
        }
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.measures.connections.dec();
    }
}

/// Runs a handshake, unless it takes too long or is evicted.
pub(super) async fn in_time<T>(
    host: &Host,
    evicted: Eviction,
    handshake: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    tokio::select! {
        biased;
        done = timeout(host.config.handshake_timeout, handshake) => {
            done.map_err(|_| io::Error::other("it did not finish its handshake in time"))?
        }
        _ = evicted => Err(io::Error::other("too many handshakes are open")),
    }
}

async fn attend(host: &Arc<Host>, socket: TcpStream, evicted: Eviction) -> io::Result<()> {
    let descriptor_limit = reserved_below(&socket);
    let handshake = async {
        let caller = accept(socket, &host.credentials).await?;
        let (purpose, wire, access) =
            (caller.hello.purpose.clone(), caller.wire, caller.access.clone());
        let seat = (purpose == Purpose::Client).then(|| Seat::take(host, descriptor_limit));
        let seat = match seat.transpose() {
            Ok(seat) => seat,
            Err(reason) => return Err(caller.turn_away(reason).await),
        };
        let upstream = match wire {
            // The leader would not learn of its limits. This node refuses it what the leader would.
            Wire::Relayed(_) if access.is_limited() => Ok(None),
            Wire::Relayed(Relay::ToLeader) => Upstream::dial(host, access.right).await,
            _ => Ok(None),
        };
        let upstream = match upstream {
            Ok(upstream) => upstream,
            Err(reason) => return Err(caller.turn_away(reason).await),
        };
        let cluster = host.cluster();
        Ok((caller.welcome(cluster).await?, purpose, (wire, access), upstream, seat))
    };
    let (stream, purpose, (wire, access), upstream, _seat) =
        in_time(host, evicted, handshake).await?;
    match (purpose, upstream) {
        (_, Some(upstream)) => upstream.serve(host, stream).await,
        (Purpose::Peer { address }, _) if wire == Wire::Topics => {
            host.topics.receive(stream, &address).await
        }
        (Purpose::Coordinator { .. }, _) if wire == Wire::Topics => {
            requests::serve(host, stream, wire, access).await
        }
        (Purpose::Client, _) => requests::serve(host, stream, wire, access).await,
        (Purpose::Peer { address }, _) => host.peers.receive(stream, &address).await,
        (Purpose::Coordinator { .. }, _) => coordinate(host, stream).await,
    }
}

async fn coordinate(host: &Host, stream: Stream) -> io::Result<()> {
    let mut answers = JoinSet::new();
    let handle = |question, responder: Responder<Outcome>| {
        while answers.try_join_next().is_some() {}
        match host.records.raft().cloned() {
            Some(raft) => {
                _ = answers.spawn(async move { responder.send(raft.answer(question).await) })
            }
            None => responder.send(Outcome::Refused("this node runs no coordinator yet".into())),
        }
        None
    };
    serve(stream, &Budgets::new(FRAME_BYTES, Budget::new(FRAME_BYTES)), handle).await
}
