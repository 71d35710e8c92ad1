//! What an application gives a node so that it is replicated.

use std::io::{self, Read, Write};

use log_segment::Entry;

/// Any error of the application's.
pub type ApplyError = Box<dyn std::error::Error + Send + Sync>;

/// State that every replica builds by applying the same entries in the same order.
///
/// Its methods are called one at a time, on threads of the node's. An error or a panic in `apply`
/// or `restore` stops this replica's applying, and no entry is skipped.
pub trait StateMachine: Send + 'static {
    /// What [`Node::propose`](crate::Node::propose) returns.
    type Output: Send + 'static;

    /// Applies one committed entry. The result must depend on nothing but the state and the entry.
    ///
    /// A command that the application turns down, such as an overdraft, is an `Ok` with an output
    /// that says so.
    fn apply(&mut self, entry: &Entry) -> Result<Self::Output, ApplyError>;

    /// Captures the state. Applying waits for this call, but not for the snapshot to be written.
    fn save(&self) -> Result<Snapshot, ApplyError>;

    /// Replaces the whole state with one that was saved, here or on another replica.
    fn restore(&mut self, saved: &mut dyn Read) -> Result<(), ApplyError>;
}

type WriteState = dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send;

/// A state at one moment: its bytes, or a way to write them while applying goes on.
pub struct Snapshot(pub(crate) Box<WriteState>);

impl Snapshot {
    /// A snapshot that `write` streams out later, on another thread.
    pub fn new(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static) -> Self {
        Self(Box::new(write))
    }
}

impl From<Vec<u8>> for Snapshot {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(move |out| out.write_all(&bytes))
    }
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshot").finish_non_exhaustive()
    }
}

/// Stands in for the state machine of a node that has none.
#[derive(Debug)]
pub enum Stateless {}

impl StateMachine for Stateless {
    type Output = ();

    fn apply(&mut self, _: &Entry) -> Result<(), ApplyError> {
        match *self {}
    }

    fn save(&self) -> Result<Snapshot, ApplyError> {
        match *self {}
    }

    fn restore(&mut self, _: &mut dyn Read) -> Result<(), ApplyError> {
        match *self {}
    }
}
