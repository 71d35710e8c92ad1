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
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, sleep};

use crate::net::Stream;
use crate::net::budget::Budget;
use crate::net::frame::{self, Frames, Monitor, Outgoing};
use crate::net::handshake::{ClusterKey, Hello, Purpose, Wire, dial_for};
use crate::net::tls::Credentials;
use crate::node::partition::{Event, Partition};
use crate::protocol::{self, Message, NodeId};
use crate::runtime::Task;

/// What a message counts for besides its entries.
const OVERHEAD_BYTES: usize = 1024;
/// The connections to a peer that has been sent nothing for this long are closed.
const IDLE: Duration = Duration::from_secs(60);

type Queued<R> = Outgoing<<R as Recipient>::Message, OwnedSemaphorePermit>;

/// Each has a connection of its own, which is dialled when it is first needed.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Control,
    Bulk,
    /// The entries of partitions that send few, so that they do not wait behind a flood.
    Trickle,
}

/// Whoever speaks through the connections: the default log, or the topics.
pub(super) trait Recipient: Send + Sync + 'static {
    type Message: Serialize + DeserializeOwned + Send + 'static;
    const WIRE: Wire;

    /// The sender, and the bytes of entries in it.
    fn describe(message: &Self::Message) -> (NodeId, usize);
    /// The cluster that a peer must belong to, unless the messages say that.
    fn cluster(&self) -> Option<ClusterKey>;
    fn peer_at(&self, address: &str) -> Option<NodeId>;
    fn on_message(&self, message: Self::Message, share: Option<OwnedSemaphorePermit>);
    /// Part of a large message has crossed the link to or from this peer.
    fn on_activity(&self, peer: NodeId);
    /// A connection has failed: the one from this peer, or the one to it at this address.
    fn on_unreachable(&self, peer: NodeId, address: Option<Arc<str>>);
}

impl Recipient for Partition {
    type Message = Message;
    const WIRE: Wire = Wire::DefaultLog;

    fn describe(message: &Message) -> (NodeId, usize) {
        (message.from(), message.payload_len())
    }

    /// The protocol checks the cluster in every message, and can say more about a mismatch.
    fn cluster(&self) -> Option<ClusterKey> {
        None
    }

    fn peer_at(&self, address: &str) -> Option<NodeId> {
        self.with_record(|it| {
            it.members.iter().find(|(_, it)| it.address == address).map(|it| *it.0)
        })?
    }

    fn on_message(&self, message: Message, share: Option<OwnedSemaphorePermit>) {
        self.tell(Event::Message(message, share));
    }

    fn on_activity(&self, peer: NodeId) {
        self.tell(Event::Activity(peer));
    }

    fn on_unreachable(&self, peer: NodeId, address: Option<Arc<str>>) {
        self.tell(Event::Unreachable(peer, address));
    }
}

/// What the tasks that carry messages share.
struct Shared<R> {
    /// The address that this node announces.
    address: String,
    credentials: Arc<Credentials>,
    /// The least time between two reports that a message is making its way.
    activity_pause: Duration,
    log: Arc<R>,
}

/// One connection to a peer, which is dialled whenever there is something to send.
struct Channel<R: Recipient> {
    queue: mpsc::UnboundedSender<Queued<R>>,
    room: Budget,
    _courier: Task,
}

impl<R: Recipient> Channel<R> {
    fn new(shared: &Arc<Shared<R>>, to: NodeId, address: &Arc<str>, bytes: usize) -> Self {
        let (queue, queued) = mpsc::unbounded_channel();
        let _courier = Task::spawn(carry(shared.clone(), to, address.clone(), queued));
        Self { queue, room: Budget::new(bytes), _courier }
    }
}

struct Outbox<R: Recipient> {
    /// By lane.
    channels: [Channel<R>; 3],
    used: Instant,
}

struct Outboxes<R: Recipient> {
    by_peer: HashMap<(NodeId, Arc<str>), Outbox<R>>,
    swept: Instant,
}

pub(super) struct Peers<R: Recipient> {
    shared: Arc<Shared<R>>,
    /// How much may wait on a connection for entries.
    bulk_bytes: usize,
    control_bytes: usize,
    outboxes: Mutex<Outboxes<R>>,
}

impl<R: Recipient> Peers<R> {
    /// `logs` is how many logs may each fill their window at once.
    pub fn new(
        config: &protocol::Config,
        request_bytes: usize,
        credentials: &Arc<Credentials>,
        log: &Arc<R>,
        logs: usize,
    ) -> Self {
        let shared = Shared {
            address: config.peers[&config.id].clone(),
            credentials: credentials.clone(),
            activity_pause: config.failure_timeout / 16,
            log: log.clone(),
        };
        // A full window, a batch that compaction has widened, and news of the mark behind it.
        let bulk_bytes = logs * protocol::WINDOW * config.fetch_bytes + request_bytes * 3 / 2;
        let outboxes = Mutex::new(Outboxes { by_peer: HashMap::new(), swept: Instant::now() });
        Self {
            shared: Arc::new(shared),
            control_bytes: logs * 4096 * OVERHEAD_BYTES,
            bulk_bytes,
            outboxes,
        }
    }

    pub fn send(&self, to: NodeId, address: Arc<str>, message: R::Message, lane: Lane) {
        let (now, outboxes) = (Instant::now(), &mut *self.outboxes.lock());
        if now > outboxes.swept + IDLE {
            outboxes.by_peer.retain(|_, outbox| now < outbox.used + IDLE);
            outboxes.swept = now;
        }
        let outbox = outboxes.by_peer.entry((to, address)).or_insert_with_key(|(_, address)| {
            let channel = |bytes| Channel::new(&self.shared, to, address, bytes);
            let bytes = [self.control_bytes, self.bulk_bytes, self.bulk_bytes];
            Outbox { channels: bytes.map(channel), used: now }
        });
        outbox.used = now;
        let (channel, (_, bytes)) = (&outbox.channels[lane as usize], R::describe(&message));
        if let Some(room) = channel.room.try_take(bytes + OVERHEAD_BYTES) {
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
struct ActivityMonitor<'a, R> {
    shared: &'a Shared<R>,
    peer: Option<NodeId>,
    told_at: Mutex<Instant>,
}

impl<'a, R> ActivityMonitor<'a, R> {
    fn new(shared: &'a Shared<R>, peer: Option<NodeId>) -> Self {
        Self { shared, peer, told_at: Instant::now().into() }
    }
}

impl<R: Recipient> Monitor for ActivityMonitor<'_, R> {
    fn on_progress(&self) {
        let mut told_at = self.told_at.lock();
        if told_at.elapsed() >= self.shared.activity_pause {
            *told_at = Instant::now();
            self.peer.into_iter().for_each(|peer| self.shared.log.on_activity(peer));
        }
    }
}

async fn carry<R: Recipient>(
    shared: Arc<Shared<R>>,
    to: NodeId,
    address: Arc<str>,
    mut queue: mpsc::UnboundedReceiver<Queued<R>>,
) {
    let purpose = Purpose::Peer { address: shared.address.clone() };
    let hello = Hello { purpose, cluster: shared.log.cluster() };
    let (monitor, mut complaint) = (ActivityMonitor::new(&shared, Some(to)), String::new());
    while let Some(first) = queue.recv().await {
        match dial_for(&address, &shared.credentials, &hello, R::WIRE).await {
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
                shared.log.on_unreachable(to, Some(address.clone()));
            }
            Err(failed) => {
                while queue.try_recv().is_ok() {}
                if failed.dead {
                    shared.log.on_unreachable(to, Some(address.clone()));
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

async fn receive<R: Recipient>(
    shared: &Shared<R>,
    stream: Stream,
    address: &str,
) -> io::Result<()> {
    // Only a message names its sender, and the very first may be one that takes long to arrive.
    let presumed = shared.log.peer_at(address);
    let (mut monitor, mut sender) = (ActivityMonitor::new(shared, presumed), None);
    // The leader's limits decide the size of a batch, and they may be higher than this node's.
    let mut frames = Frames::new(stream, frame::MAX_BYTES);
    let room = Budget::new(16 << 20);
    let messages = async {
        while let Some(length) = frames.next_length().await? {
            let share = room.take(length + OVERHEAD_BYTES).await;
            let message: R::Message = frames.body(length, &monitor).await?;
            sender = Some(R::describe(&message).0);
            monitor.peer = sender;
            shared.log.on_message(message, share);
        }
        Ok(())
    };
    let ended = messages.await;
    if let Some(sender) = sender {
        shared.log.on_unreachable(sender, None);
    }
    ended
}
