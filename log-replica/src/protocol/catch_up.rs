//! Bringing back a follower that is far behind, without slowing the appends of the others.
//!
//! One whose next entry the leader has trimmed first gets a *base*: the newest checkpoint, chunk
//! by chunk, and then the store's snapshot of where the log starts. Each fetch says how much has
//! arrived, so a lost chunk costs only itself. Nothing changes at the follower until the last.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log_core::Position;
use log_segment::{Checkpoint, CheckpointWriter, Error};

use super::appends::Appends;
use super::context::Context;
use super::job::{Work, Write};
use super::leader::Leader;
use super::message::{Base, Body, Fetch};
use super::record::NodeId;
use super::trash::Guarded;

/// Lets a follower read as fast as the log grows, plus the configured rate.
pub(super) struct Throttle {
    credit: i64,
    filled_at: Duration,
    /// The leader's count of appended bytes at that time.
    appended: u64,
}

impl Throttle {
    pub fn new(now: Duration) -> Self {
        Self { credit: 0, filled_at: now, appended: 0 }
    }

    pub fn allows(&mut self, cx: &mut Context, appends: &Appends) -> bool {
        let rate = cx.config.catch_up_bytes_per_second as f64;
        let earned = |time: Duration| (rate * time.as_secs_f64()) as i64;
        let grown = (appends.total_bytes - self.appended) as i64;
        let most = earned(cx.config.heartbeat()).saturating_add(cx.config.fetch_bytes as i64);
        let credit = self.credit.saturating_add(earned(cx.since(self.filled_at)));
        self.credit = credit.saturating_add(grown).min(most);
        (self.filled_at, self.appended) = (cx.now, appends.total_bytes);
        if !appends.are_flowing(cx) {
            self.credit = self.credit.max(0);
        }
        cx.counters.throttled += u64::from(self.credit < 0);
        self.credit >= 0
    }

    pub fn spend(&mut self, bytes: usize) {
        self.credit = self.credit.saturating_sub(bytes as i64);
    }
}

/// A base as it was at one moment. It stays readable while newer checkpoints replace it.
pub(super) struct Offer {
    pub id: u64,
    pub position: Position,
    pub start: Bytes,
    pub checkpoint: Option<Guarded<Checkpoint>>,
}

/// The leader's side of sending a base.
#[derive(Default)]
pub(super) struct Upload {
    /// A position after which the leader's log could not be read.
    gone: Option<Position>,
    offer: Option<Arc<Offer>>,
    /// The byte from which the follower wants a chunk.
    requested: Option<u64>,
    /// The session and the byte of the last request, and when its chunk last made progress.
    serving: Option<((u64, u64), Duration)>,
}

impl Upload {
    pub fn require(&mut self, gone: Position) {
        *self = Self { gone: Some(gone), requested: Some(0), ..Self::default() };
    }

    /// Whether the follower's log ends before the leader's starts.
    pub fn is_needed_by(&self, fetch: &Fetch) -> bool {
        self.gone.is_some_and(|gone| fetch.received <= gone)
    }

    /// Every fetch repeats the request until the chunk has arrived. Answering each would fill a slow
    /// link with copies, so a chunk goes again only once it seems lost.
    pub fn request(&mut self, cx: &Context, fetch: &Fetch) {
        let offer = self.offer.as_ref().map(|offer| offer.id);
        let resumed = fetch.download.filter(|&(id, _)| Some(id) == offer);
        let wanted = (fetch.session, resumed.map_or(0, |(_, at)| at));
        let is_on_its_way =
            |(served, at)| served == wanted && cx.since(at) < cx.config.failure_timeout;
        if !self.serving.is_some_and(is_on_its_way) {
            self.offer
                .take_if(|offer| offer.position <= fetch.received && fetch.download.is_none());
            (self.requested, self.serving) = (Some(wanted.1), Some((wanted, cx.now)));
        }
    }

    pub fn on_transfer(&mut self, now: Duration) {
        self.serving = self.serving.map(|(served, _)| (served, now));
    }

    pub fn is_requested(&self) -> bool {
        self.requested.is_some()
    }

    pub fn is_active(&self) -> bool {
        self.offer.is_some()
    }

    pub fn read(&mut self, cx: &mut Context, peer: NodeId) {
        let work = Work::ReadBase {
            epoch: cx.epoch(),
            peer,
            offer: self.offer.clone().ok_or_else(|| cx.unique()),
            at: self.requested.take().unwrap_or(0),
            max_bytes: cx.config.fetch_bytes,
        };
        cx.start(work);
    }
}

impl Leader {
    pub fn on_base_read(
        &mut self,
        cx: &mut Context,
        peer: NodeId,
        result: Result<(Arc<Offer>, Base), Error>,
    ) {
        let Some(follower) = self.followers.get_mut(&peer) else { return };
        follower.is_reading = false;
        match result {
            Ok((offer, base)) => {
                follower.upload.offer = Some(offer);
                follower.upload.on_transfer(cx.now);
                follower.throttle.spend(base.chunk.len());
                cx.send(peer, Body::Base(base));
            }
            Err(error) => {
                tracing::warn!(follower = %peer, %error, "cannot read the checkpoint");
                follower.upload.offer = None;
                follower.retry_at = cx.now + cx.config.failure_timeout;
            }
        }
    }
}

/// The follower's side of receiving a base.
#[derive(Default)]
pub(super) struct Download {
    /// The offer, and how many of its bytes have arrived.
    progress: Option<(u64, u64)>,
    /// A chunk that waits for the disk.
    next: Option<Base>,
    writer: Option<Guarded<CheckpointWriter>>,
    is_complete: bool,
}

/// Whether a base is of use to this node.
///
/// Replacing the log is safe only if that makes it greater, for else entries would go that the
/// leader has counted. A node that is stranded, or whose own checkpoint is damaged, takes the
/// checkpoint alone.
fn is_useful(cx: &Context, base: &Base) -> bool {
    let helps = |offset| match cx.is_stranded() {
        true => offset >= cx.lost_below,
        false => {
            let reach = cx.log.first_offset()..=cx.log.high_watermark();
            cx.damaged_checkpoint.is_some() && reach.contains(&offset)
        }
    };
    base.position > cx.log.position() || base.checkpoint.is_some_and(helps)
}

impl Download {
    /// What to ask the leader for. While a chunk waits for the disk there is no room for the next.
    pub fn progress(&self) -> Option<(u64, u64)> {
        self.next.as_ref().map(|waiting| (waiting.offer, waiting.at)).or(self.progress)
    }

    pub fn on_base(&mut self, cx: &Context, base: Base) {
        if self.is_complete || self.next.is_some() {
            return;
        }
        if !is_useful(cx, &base) {
            // A fetch without a download makes the leader replace its offer.
            *self = Self::default();
            return;
        }
        if self.progress.is_none_or(|(offer, _)| offer != base.offer) {
            *self = Self { progress: Some((base.offer, 0)), ..Self::default() };
        }
        if self.progress == Some((base.offer, base.at)) {
            self.progress = Some((base.offer, base.at + base.chunk.len() as u64));
            self.is_complete = base.start.is_some();
            self.next = Some(base);
        }
    }

    /// Writes the chunk that waits. Returns whether there is room for another.
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        let Some(base) = self.next.take_if(|_| cx.can_write()) else { return false };
        let writer = self.writer.take();
        if !is_useful(cx, &base) || writer.is_some() != (base.at > 0) {
            *self = Self::default();
            return false;
        }
        let keeps_log = base.position <= cx.log.position();
        cx.write(Write::Base { base: base.into(), writer, keeps_log });
        !self.is_complete
    }

    pub fn on_written(&mut self, offer: u64, writer: Option<Guarded<CheckpointWriter>>) {
        if self.progress.is_some_and(|(current, _)| current == offer) {
            self.writer = writer;
        }
    }
}
