//! What serving clients needs of a log, whether that is the default log or a partition of a topic.

use std::time::Duration;

use log_core::{Epoch, LogId, Offset};
use log_segment::{Error, ErrorKind, Log, Result};
use tokio::sync::oneshot;

use super::Leadership;
use super::partition::cursors::Moves;
use super::records::Records;
use crate::api::{Failure, unexpected};
use crate::protocol::{Refusal, Reply, Request};

/// Takes the answer to a request, on the event loop.
pub(super) type Asker = Box<dyn FnOnce(Result<Reply, Refusal>) + Send>;

/// What can be said of a replica without a disk call.
pub(super) struct Bounds {
    pub log: LogId,
    pub first_offset: Offset,
    pub mark: Offset,
}

/// Runs some work on a log. It blocks.
pub(super) type Visitor<T> = Box<dyn FnOnce(&Log) -> Result<T> + Send>;

/// That work, with its log.
pub(super) type Visit<T> = Box<dyn FnOnce() -> Result<T> + Send>;

pub(super) trait Hosted: Sync {
    fn leadership(&self) -> Leadership;

    /// Fails unless clients may see this node's replica.
    fn bounds(&self) -> Result<Bounds>;

    /// Waits until the mark has reached `offset`, or `limit` has passed.
    fn await_mark(&self, offset: Offset, limit: Duration) -> impl Future<Output = ()> + Send;

    /// What does `work` on the replica, for a thread that may block.
    fn visit<T: 'static>(&self, work: Visitor<T>) -> impl Future<Output = Result<Visit<T>>> + Send;

    /// The same for work that may wait for a bucket, and so takes no other reader's turn.
    fn visit_slowly<T: 'static>(&self, work: Visitor<T>) -> Result<Visit<T>>;

    /// Gives the protocol a request now, ahead of any later one. With an epoch, the request rests
    /// on what this node learned while it led that, and is refused in any other.
    fn submit(&self, epoch: Option<Epoch>, request: Request, asker: Asker);

    fn records(&self) -> &Records;

    /// What the names of its cursors start with, once they may be used.
    fn cursor_prefix(&self) -> impl Future<Output = Result<String>> + Send;

    fn cursor_moves(&self) -> &Moves;

    /// Fails if there may be no more cursors.
    fn check_room_for_cursor(&self) -> impl Future<Output = Result<()>> + Send;

    /// The least offset that a consumer group has yet to handle, if any reads this log.
    fn least_of_groups(&self) -> impl Future<Output = Result<Option<Offset>>> + Send {
        async { Ok(None) }
    }

    /// Tells the protocol how far the cursors let it clean.
    fn on_least_cursor(&self, least: Option<Offset>);

    /// The addresses of the other members.
    fn other_addresses(&self) -> Vec<String>;

    /// As [`Self::submit`]. The future is the answer.
    fn ask_in(
        &self,
        epoch: Option<Epoch>,
        request: Request,
    ) -> impl Future<Output = Result<Reply, Failure>> + Send {
        let (asker, reply) = oneshot::channel();
        self.submit(epoch, request, Box::new(|result| drop(asker.send(result))));
        let stopped = |_| Error::new(ErrorKind::OutcomeUnknown, "the node stopped meanwhile");
        async move { Ok(reply.await.map_err(stopped)??) }
    }

    fn ask(&self, request: Request) -> impl Future<Output = Result<Reply, Failure>> + Send {
        self.ask_in(None, request)
    }

    fn ask_offset(&self, request: Request) -> impl Future<Output = Result<Offset, Failure>> + Send {
        async {
            match self.ask(request).await? {
                Reply::Mark(offset) => Ok(offset),
                _ => Err(unexpected().into()),
            }
        }
    }
}
