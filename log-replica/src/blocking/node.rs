//! The blocking node.

use std::net::SocketAddr;
use std::time::Duration;

use log_core::{Offset, Record};
use log_segment::Result;

use super::{Client, waiting};
use crate::protocol::{NodeId, Status};
use crate::runtime::block_on;
use crate::{Call, Config, Leadership, StateMachine, Stateless};

/// A [`Node`](crate::Node) whose calls block.
pub struct Node<S: StateMachine = Stateless>(crate::Node<S>);

impl<S: StateMachine> Clone for Node<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: StateMachine> std::fmt::Debug for Node<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl Node {
    /// Blocks on [`crate::Node::serve`].
    pub fn serve(config: Config) -> Result<Self> {
        block_on(crate::Node::serve(config)).map(Self)
    }
}

impl<S: StateMachine> Node<S> {
    /// Blocks on [`crate::Node::start`].
    pub fn start(config: Config, machine: S) -> Result<Self> {
        block_on(crate::Node::start(config, machine)).map(Self)
    }

    /// The same node, for calls that should not block.
    pub fn as_async(&self) -> &crate::Node<S> {
        &self.0
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        self.0.id()
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.0.address()
    }

    /// Where it serves metrics and probes, if it does.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.0.metrics_address()
    }

    /// Where it serves Kafka's clients, if it does.
    pub fn kafka_address(&self) -> Option<SocketAddr> {
        self.0.kafka_address()
    }

    /// A client of the cluster that reads from this node. It closes when the node stops.
    pub fn client(&self) -> Client {
        Client(self.0.client().clone())
    }

    /// Blocks on [`crate::Node::propose`].
    pub fn propose<'a>(&self, record: impl Into<Record<'a>>) -> Result<S::Output> {
        block_on(self.0.propose(record))
    }

    /// Blocks on [`crate::Node::submit`].
    pub fn submit<'a>(&self, record: impl Into<Record<'a>>) -> Result<Call<S::Output>> {
        block_on(self.0.submit(record))
    }

    /// See [`crate::Node::applied`].
    pub fn applied(&self) -> Result<Offset> {
        self.0.applied()
    }

    /// See [`crate::Node::inspect`].
    pub fn inspect<T>(&self, look: impl FnOnce(&S) -> T) -> Result<T> {
        self.0.inspect(look)
    }

    /// Who leads now.
    pub fn leadership(&self) -> Leadership {
        self.0.leadership()
    }

    /// Blocks until the leadership differs from `known`. After `timeout` it returns `known`.
    pub fn leadership_changed(&self, known: Leadership, timeout: Duration) -> Result<Leadership> {
        self.0.leadership_changed(known).wait_timeout(timeout).unwrap_or(Ok(known))
    }

    waiting! { "crate::Node":
        wait_applied(offset: impl Into<Offset>) -> ();
        catch_up() -> ();
        checkpoint() -> Offset;
        status() -> Status;
        shutdown() -> ();
        stopped() -> ();
    }
}
