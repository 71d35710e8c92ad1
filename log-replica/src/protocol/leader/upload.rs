//! Sends a follower a [snapshot](crate::protocol::snapshot), one chunk for each request.

use std::sync::Arc;
use std::time::Duration;

use log_core::Position;

use crate::protocol::context::Context;
use crate::protocol::job::Work;
use crate::protocol::message::Fetch;
use crate::protocol::record::NodeId;
use crate::protocol::snapshot::OpenSnapshot;

/// After this many failure timeouts a chunk counts as lost, even if the link has been busy.
const MAX_CHUNK_TIMEOUTS: u32 = 40;

#[derive(Default)]
pub(super) struct Upload {
    /// A position after which the leader's log could not be read.
    gone: Option<Position>,
    snapshot: Option<Arc<OpenSnapshot>>,
    /// The byte from which the follower wants a chunk.
    requested: Option<u64>,
    serving: Option<Serving>,
}

/// The last request that was taken.
#[derive(Clone, Copy)]
struct Serving {
    /// The follower's session, and the byte that it wants.
    wanted: (u64, u64),
    since: Duration,
    /// When a large message to the follower, which may be the chunk, last made progress.
    moved_at: Duration,
}

impl Upload {
    pub fn require(&mut self, gone: Position) {
        *self = Self { gone: Some(gone), requested: Some(0), ..Self::default() };
    }

    /// Whether the follower's log ends before the leader's starts.
    pub fn is_needed_by(&self, fetch: &Fetch) -> bool {
        self.gone.is_some_and(|gone| fetch.received <= gone)
    }

    /// Every fetch repeats the request until the chunk has arrived. Answering each would fill a
    /// slow link with copies, so a chunk goes again only once it seems lost.
    pub fn request(&mut self, cx: &Context, fetch: &Fetch) {
        let snapshot = self.snapshot.as_ref().map(|snapshot| snapshot.id);
        let resumed = fetch.download.filter(|&(id, _)| Some(id) == snapshot);
        let wanted = (fetch.session, resumed.map_or(0, |(_, at)| at));
        let timeout = cx.config.failure_timeout;
        let is_on_its_way = |serving: Serving| {
            serving.wanted == wanted
                && cx.since(serving.moved_at) < timeout
                && cx.since(serving.since) < timeout * MAX_CHUNK_TIMEOUTS
        };
        if !self.serving.is_some_and(is_on_its_way) {
            self.snapshot.take_if(|snapshot| {
                snapshot.position <= fetch.received && fetch.download.is_none()
            });
            self.requested = Some(wanted.1);
            self.serving = Some(Serving { wanted, since: cx.now, moved_at: cx.now });
        }
    }

    pub fn on_activity(&mut self, now: Duration) {
        self.serving = self.serving.map(|serving| Serving { moved_at: now, ..serving });
    }

    /// Takes the snapshot that a chunk has just been read from, or `None` if the read failed.
    pub fn on_read(&mut self, now: Duration, snapshot: Option<Arc<OpenSnapshot>>) {
        self.snapshot = snapshot;
        self.on_activity(now);
    }

    pub fn is_requested(&self) -> bool {
        self.requested.is_some()
    }

    pub fn is_active(&self) -> bool {
        self.snapshot.is_some()
    }

    pub fn read(&mut self, cx: &mut Context, peer: NodeId) {
        let work = Work::ReadSnapshot {
            epoch: cx.epoch(),
            peer,
            snapshot: self.snapshot.clone().ok_or_else(|| cx.unique()),
            at: self.requested.take().unwrap_or(0),
            max_bytes: cx.config.fetch_bytes,
        };
        cx.start(work);
    }
}
