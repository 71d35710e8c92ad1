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

use crate::net::Stream;
use crate::net::budget::Budget;
use crate::net::frame::{self, Frames, Monitor, Outgoing};
use crate::net::handshake::{Hello, Purpose, dial};
use crate::net::tls::Credentials;
use crate::node::partition::{Event, Partition};
use crate::protocol::{self, Message, NodeId};
use crate::runtime::Task;

/// What a message counts for besides its entries.
const OVERHEAD_BYTES: usize = 1024;
/// The connections to a peer that has been sent nothing for this long are closed.
const IDLE: Duration = Duration::from_secs(60);

type Queued = Outgoing<Message, OwnedSemaphorePermit>;

/// What the tasks that carry messages share.
struct Shared {
    /// The address that this node announces.
    address: String,
    credentials: Arc<Credentials>,
    /// The least time between two reports that a message is making its way.
    activity_pause: Duration,
    /// Every message of wire version 1 is about this log.
    log: Arc<Partition>,
}

/// One connection to a peer, which is dialled whenever there is something to send.
struct Channel {
    queue: mpsc::UnboundedSender<Queued>,
    room: Budget,
    _courier: Task,
}

impl Channel {
    fn new(shared: &Arc<Shared>, to: NodeId, address: &Arc<str>, bytes: usize) -> Self {
        let (queue, queued) = mpsc::unbounded_channel();
        let _courier = Task::spawn(carry(shared.clone(), to, address.clone(), queued));
        Self { queue, room: Budget::new(bytes), _courier }
    }
}

struct Outbox {
    control: Channel,
    bulk: Channel,
    used: Instant,
}

struct Outboxes {
    by_peer: HashMap<(NodeId, Arc<str>), Outbox>,
    swept: Instant,
}

pub(super) struct Peers {
    shared: Arc<Shared>,
    /// How much may wait on a connection for entries.
    bulk_bytes: usize,
    outboxes: Mutex<Outboxes>,
}

impl Peers {
    pub fn new(
        config: &protocol::Config,
        request_bytes: usize,
        credentials: &Arc<Credentials>,
        log: &Arc<Partition>,
    ) -> Self {
        let shared = Shared {
            address: config.peers[&config.id].clone(),
            credentials: credentials.clone(),
            activity_pause: config.failure_timeout / 16,
            log: log.clone(),
        };
        // A full window, a batch that compaction has widened, and news of the mark behind it.
        let bulk_bytes = 8 * config.fetch_bytes + request_bytes * 3 / 2;
        let outboxes = Mutex::new(Outboxes { by_peer: HashMap::new(), swept: Instant::now() });
        Self { shared: Arc::new(shared), bulk_bytes, outboxes }
    }

    pub fn send(&self, to: NodeId, address: Arc<str>, message: Message) {
        let (now, outboxes) = (Instant::now(), &mut *self.outboxes.lock());
        if now > outboxes.swept + IDLE {
            outboxes.by_peer.retain(|_, outbox| now < outbox.used + IDLE);
            outboxes.swept = now;
        }
        let outbox = outboxes.by_peer.entry((to, address)).or_insert_with_key(|(_, address)| {
            let channel = |bytes| Channel::new(&self.shared, to, address, bytes);
            Outbox {
                control: channel(4096 * OVERHEAD_BYTES),
                bulk: channel(self.bulk_bytes),
                used: now,
            }
        });
        outbox.used = now;
        let channel = if message.is_bulk() { &outbox.bulk } else { &outbox.control };
        if let Some(room) = channel.room.try_take(message.payload_len() + OVERHEAD_BYTES) {
            let _ = channel.queue.send((message, room));
        }
    }

    /// Passes on what the peer that is reached at `address` sends, until the connection ends.
    pub async fn receive(&self, stream: Stream, address: &str) -> io::Result<()> {
        receive(&self.shared, stream, address).await
    }

    pub fn disconnect(&self) {
        self.outboxes.lock().by_peer.clear();
    }
}

/// Tells the protocol, now and then, that a large message is making its way.
struct ActivityMonitor<'a> {
    shared: &'a Shared,
    peer: Option<NodeId>,
    told_at: Mutex<Instant>,
}

impl<'a> ActivityMonitor<'a> {
    fn new(shared: &'a Shared, peer: Option<NodeId>) -> Self {
        Self { shared, peer, told_at: Instant::now().into() }
    }
}

impl Monitor for ActivityMonitor<'_> {
    fn on_progress(&self) {
        let mut told_at = self.told_at.lock();
        if told_at.elapsed() >= self.shared.activity_pause {
            *told_at = Instant::now();
            self.peer.into_iter().for_each(|peer| self.shared.log.tell(Event::Activity(peer)));
        }
    }
}

async fn carry(
    shared: Arc<Shared>,
    to: NodeId,
    address: Arc<str>,
    mut queue: mpsc::UnboundedReceiver<Queued>,
) {
    // The protocol checks the cluster in every message, and can say more about a mismatch.
    let hello = Hello { purpose: Purpose::Peer { address: shared.address.clone() }, cluster: None };
    let (monitor, mut complaint) = (ActivityMonitor::new(&shared, Some(to)), String::new());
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
                    _ = frame::write_all(writer, Some(first), &mut queue, &monitor) => {}
                }
                shared.log.tell(Event::Unreachable(to, Some(address.clone())));
            }
            Err(failed) => {
                while queue.try_recv().is_ok() {}
                if failed.dead {
                    shared.log.tell(Event::Unreachable(to, Some(address.clone())));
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

async fn receive(shared: &Shared, stream: Stream, address: &str) -> io::Result<()> {
    // Only a message names its sender, and the very first may be one that takes long to arrive.
    let record = shared.log.with_record(Clone::clone);
    let mut members = record.into_iter().flat_map(|record| record.members);
    let presumed = members.find_map(|(id, member)| (member.address == address).then_some(id));
    let (mut monitor, mut sender) = (ActivityMonitor::new(shared, presumed), None);
    // The leader's limits decide the size of a batch, and they may be higher than this node's.
    let mut frames = Frames::new(stream, frame::MAX_BYTES);
    let room = Budget::new(16 << 20);
    let messages = async {
        while let Some(length) = frames.next_length().await? {
            let share = room.take(length + OVERHEAD_BYTES).await;
            let message: Message = frames.body(length, &monitor).await?;
            (sender, monitor.peer) = (Some(message.from()), Some(message.from()));
            shared.log.tell(Event::Message(message, share));
        }
        Ok(())
    };
    let ended = messages.await;
    if let Some(sender) = sender {
        shared.log.tell(Event::Unreachable(sender, None));
    }
    ended
}
