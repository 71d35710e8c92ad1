//! openraft's messages, and calls forwarded to its leader, over the nodes' own port.
//!
//! Every call names the identity that it is meant for. A wiped node has a new identity, so it
//! never answers for its former self.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use log_segment::{Error, ErrorKind, Result};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Types;
use super::format::{self, SwapCommand};
use crate::coordinator::{Swap, Versioned};
use crate::net::handshake::{Hello, dial};
use crate::net::link::Link;
use crate::net::printable;
use crate::net::tls::Credentials;

/// Enough for a snapshot with as many partitions and cursors as a cluster may have.
pub(crate) const FRAME_BYTES: usize = 1 << 30;
/// For a snapshot, whose time openraft leaves to the transport to limit, and for a vote, which is
/// lost if it is given up while a slow disk syncs it.
const LONG_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Operation {
    Read(String),
    List(String),
    Swap(SwapCommand),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    Append(format::AppendRequest),
    Vote(format::VoteRequest),
    PreVote(format::VoteRequest),
    Snapshot(format::Vote, format::Snapshot),
    Transfer(format::TransferRequest),
    Forwarded(Operation),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Outcome {
    Append(format::AppendResponse),
    Vote(format::VoteResponse),
    Snapshot(format::Vote),
    Transfer(Result<(), format::TransferRefusal>),
    Read(Versioned),
    List(Vec<(String, Versioned)>),
    Swap(Swap),
    /// Nothing was done, for this reason.
    Refused(String),
    /// It may or may not have been done.
    Failed(String),
}

/// The identity that a question is for, and the question.
pub(crate) type Addressed = (u64, Question);

type PeerLink = Arc<Link<Addressed, Outcome>>;
type Dial = Shared<BoxFuture<'static, Result<PeerLink>>>;

#[derive(Clone)]
pub(crate) struct Transport {
    credentials: Arc<Credentials>,
    hello: Hello,
    patience: Duration,
    links: Arc<Mutex<HashMap<String, Dial>>>,
    /// Newer than raft's own addresses: it keeps dialling the one that a stream began with.
    pub(super) addresses: Arc<Mutex<BTreeMap<u64, String>>>,
}

impl Transport {
    pub fn new(credentials: Arc<Credentials>, hello: Hello, patience: Duration) -> Self {
        Self { credentials, hello, patience, links: Arc::default(), addresses: Arc::default() }
    }

    /// The dial goes on if the caller gives up, as openraft does after one heartbeat's time. So a
    /// slow handshake still ends, and slow lookups of a name do not pile up.
    fn link(&self, address: &str) -> Dial {
        let mut links = self.links.lock();
        let is_open = |link: &Result<PeerLink>| link.as_ref().is_ok_and(|link| link.is_open());
        links.retain(|_, dial| dial.peek().is_none_or(is_open));
        let start = |address: &String| {
            let (address, credentials, hello) =
                (address.clone(), self.credentials.clone(), self.hello.clone());
            let link = async move {
                let (stream, _) =
                    dial(&address, &credentials, &hello).await.map_err(|e| e.error)?;
                Ok(Arc::new(Link::new(stream, &address, FRAME_BYTES)))
            };
            let link = link.boxed().shared();
            tokio::spawn(link.clone());
            link
        };
        links.entry(address.to_owned()).or_insert_with_key(start).clone()
    }

    pub(super) async fn ask(&self, address: &str, identity: u64, question: Question) -> Outcome {
        let newest = self.addresses.lock().get(&identity).cloned();
        let address = newest.as_deref().unwrap_or(address);
        let link = match self.link(address).await {
            Ok(link) => link,
            Err(error) => return Outcome::Refused(error.to_string()),
        };
        let patience = match question {
            Question::Snapshot(..) | Question::Vote(_) => self.patience.max(LONG_PATIENCE),
            _ => self.patience,
        };
        match tokio::time::timeout(patience, link.call((identity, question))).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(error)) => Outcome::Failed(error.to_string()),
            Err(_) => {
                // Also keeps questions to a frozen peer from piling up in its queue.
                let is_this =
                    |dial: &Dial| matches!(dial.peek(), Some(Ok(it)) if Arc::ptr_eq(it, &link));
                self.links.lock().retain(|_, dial| !is_this(dial));
                Outcome::Failed(format!("{address} does not answer"))
            }
        }
    }
}

impl Outcome {
    /// The error for an outcome that is not the one asked for.
    pub(super) fn into_error(self) -> Error {
        let cause = match &self {
            Self::Refused(cause) | Self::Failed(cause) => printable(cause),
            _ => "a peer answered another question".into(),
        };
        Error::new(ErrorKind::Unavailable, format!("the coordinator failed: {cause}"))
    }

    fn unreachable(self) -> Unreachable<Types> {
        Unreachable::new(&self.into_error())
    }
}

impl RaftNetworkFactory<Types> for Transport {
    type Network = Peer;

    async fn new_client(&mut self, identity: u64, node: &BasicNode) -> Peer {
        Peer { transport: self.clone(), identity, address: node.addr.clone() }
    }
}

pub(crate) struct Peer {
    transport: Transport,
    identity: u64,
    address: String,
}

type Rpc<T> = Result<T, RPCError<Types>>;

impl Peer {
    async fn ask(&self, question: Question) -> Outcome {
        self.transport.ask(&self.address, self.identity, question).await
    }

    async fn ballot(&self, question: Question) -> Rpc<VoteResponse<Types>> {
        match self.ask(question).await {
            Outcome::Vote(response) => Ok(response.into()),
            other => Err(other.unreachable().into()),
        }
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Rpc<AppendEntriesResponse<Types>> {
        match self.ask(Question::Append(request.into())).await {
            Outcome::Append(response) => Ok(response.into()),
            other => Err(other.unreachable().into()),
        }
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Rpc<VoteResponse<Types>> {
        self.ballot(Question::Vote(request.into())).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Rpc<VoteResponse<Types>> {
        self.ballot(Question::PreVote(request.into())).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Bytes>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let question = Question::Snapshot(vote.into(), snapshot.into());
        tokio::select! {
            closed = cancel => Err(closed.into()),
            outcome = self.ask(question) => match outcome {
                Outcome::Snapshot(vote) => Ok(SnapshotResponse::new(vote.into())),
                other => Err(other.unreachable().into()),
            },
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Rpc<TransferLeaderResponse<Types>> {
        match self.ask(Question::Transfer(request.into())).await {
            Outcome::Transfer(response) => Ok(response.map_err(Into::into)),
            other => Err(other.unreachable().into()),
        }
    }
}
