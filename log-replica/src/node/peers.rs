//! Carries the protocol's messages to each peer, and from each.
//!
//! Entries and checkpoints have one connection, and all other messages another, so that a heartbeat
//! never waits behind a large batch. Messages may be lost, and are when a peer is down or slow, so
//! no peer can make this node's memory grow.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use log_segment::ErrorKind;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, sleep};

use super::shared::{Event, Shared, request_bytes};
use crate::net::Stream;
use crate::net::budget::Budget;
use crate::net::frame::{self, Frames, Monitor, Outgoing};
use crate::net::handshake::{Hello, Purpose, dial};
use crate::protocol::{Message, NodeId};
use crate::runtime::Task;

/// What a message counts for besides its entries.
const OVERHEAD_BYTES: usize = 1024;
/// The connections to a peer that has been sent nothing for this long are closed.
const IDLE: Duration = Duration::from_secs(60);

type Queued = Outgoing<Message, OwnedSemaphorePermit>;

/// One connection to a peer, which is dialled whenever there is something to send.
struct Lane {
    queue: mpsc::UnboundedSender<Queued>,
    room: Budget,
    _courier: Task,
}

impl Lane {
    fn new(shared: &Arc<Shared>, to: NodeId, address: &Arc<str>, bytes: usize) -> Self {
        let (queue, queued) = mpsc::unbounded_channel();
        let _courier = Task::spawn(carry(shared.clone(), to, address.clone(), queued));
        Self { queue, room: Budget::new(bytes), _courier }
    }
}

struct Outbox {
    control: Lane,
    bulk: Lane,
    used: Instant,
}

pub(super) struct Peers {
    shared: Arc<Shared>,
    outboxes: HashMap<(NodeId, Arc<str>), Outbox>,
    swept: Instant,
}

impl Peers {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, outboxes: HashMap::new(), swept: Instant::now() }
    }

    pub fn send(&mut self, to: NodeId, address: Arc<str>, message: Message) {
        let (now, shared) = (Instant::now(), &self.shared);
        if now > self.swept + IDLE {
            self.outboxes.retain(|_, outbox| now < outbox.used + IDLE);
            self.swept = now;
        }
        let outbox = self.outboxes.entry((to, address)).or_insert_with_key(|(_, address)| {
            // A full window, a batch that compaction has widened, and news of the mark behind it.
            let window = 8 * shared.config.protocol.fetch_bytes;
            let bulk_bytes = window + request_bytes(&shared.config) * 3 / 2;
            let control = Lane::new(shared, to, address, 4096 * OVERHEAD_BYTES);
            Outbox { control, bulk: Lane::new(shared, to, address, bulk_bytes), used: now }
        });
        outbox.used = now;
        let lane = if message.is_bulk() { &outbox.bulk } else { &outbox.control };
        if let Some(room) = lane.room.try_take(message.payload_len() + OVERHEAD_BYTES) {
            let _ = lane.queue.send((message, room));
        }
    }
}

/// Tells the protocol, now and then, that a large message is making its way.
struct Transfers<'a> {
    shared: &'a Shared,
    peer: Option<NodeId>,
    told_at: Mutex<Instant>,
}

impl<'a> Transfers<'a> {
    fn new(shared: &'a Shared, peer: Option<NodeId>) -> Self {
        Self { shared, peer, told_at: Instant::now().into() }
    }
}

impl Monitor for Transfers<'_> {
    fn on_progress(&self) {
        let mut told_at = self.told_at.lock();
        if told_at.elapsed() >= self.shared.config.protocol.failure_timeout / 16 {
            *told_at = Instant::now();
            self.peer.into_iter().for_each(|peer| self.shared.tell(Event::Transfer(peer)));
        }
    }
}

async fn carry(
    shared: Arc<Shared>,
    to: NodeId,
    address: Arc<str>,
    mut queue: mpsc::UnboundedReceiver<Queued>,
) {
    // The protocol checks the group in every message, and can say more about a mismatch.
    let hello = Hello { purpose: Purpose::Peer { address: shared.address().into() }, group: None };
    let (transfers, mut complaint) = (Transfers::new(&shared, Some(to)), String::new());
    while let Some(first) = queue.recv().await {
        match dial(&address, &shared.credentials, &hello).await {
            Ok((stream, _)) => {
                if !std::mem::take(&mut complaint).is_empty() {
                    tracing::info!("reached node {to} at {address}");
                }
                let (mut reader, writer) = tokio::io::split(stream);
                tokio::select! {
                    // Nothing comes this way, so reading ends only with the connection.
                    _ = reader.read_u8() => {}
                    _ = frame::write_all(writer, Some(first), &mut queue, &transfers) => {}
                }
                shared.tell(Event::Unreachable(to, Some(address.clone())));
            }
            Err(failed) => {
                while queue.try_recv().is_ok() {}
                if failed.dead {
                    shared.tell(Event::Unreachable(to, Some(address.clone())));
                }
                if complaint != failed.error.to_string() {
                    complaint = failed.error.to_string();
                    tracing::warn!("cannot reach node {to}: {complaint}");
                }
                let refused = failed.error.kind() == ErrorKind::InvalidInput;
                sleep(Duration::from_millis(if refused { 250 } else { 20 })).await;
            }
        }
    }
}

/// Passes on what the peer that is reached at `address` sends, until the connection ends.
pub(super) async fn receive(shared: &Shared, stream: Stream, address: &str) -> io::Result<()> {
    // Only a message names its sender, and the very first may be one that takes long to arrive.
    let record = shared.record.borrow().clone();
    let mut members = record.into_iter().flat_map(|record| record.members);
    let presumed = members.find_map(|(id, member)| (member.address == address).then_some(id));
    let (mut transfers, mut sender) = (Transfers::new(shared, presumed), None);
    // The leader's limits decide the size of a batch, and they may be higher than this node's.
    let mut frames = Frames::new(stream, frame::MAX_BYTES);
    let room = Budget::new(16 << 20);
    let messages = async {
        while let Some(length) = frames.next_length().await? {
            let share = room.take(length + OVERHEAD_BYTES).await;
            let message: Message = frames.body(length, &transfers).await?;
            (sender, transfers.peer) = (Some(message.from()), Some(message.from()));
            shared.tell(Event::Message(message, share));
        }
        Ok(())
    };
    let ended = messages.await;
    if let Some(sender) = sender {
        shared.tell(Event::Unreachable(sender, None));
    }
    ended
}
