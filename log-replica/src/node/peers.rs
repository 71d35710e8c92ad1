//! Carries the protocol's messages: one connection to each peer, and one from each.
//!
//! Messages may be lost, and are when a peer is down or slow, so no peer can make this node's
//! memory grow.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use log_segment::ErrorKind;
use tokio::io::AsyncReadExt;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, sleep};

use super::shared::{Event, Shared};
use crate::net::Stream;
use crate::net::frame::{self, Frames, Outgoing};
use crate::net::handshake::{Hello, Purpose, dial};
use crate::net::service::Budget;
use crate::protocol::{Message, NodeId};
use crate::runtime::Task;

/// What a message counts for besides its entries.
const OVERHEAD_BYTES: usize = 1024;
/// A connection that has carried nothing for this long is closed.
const IDLE: Duration = Duration::from_secs(60);

type Queued = Outgoing<Message, OwnedSemaphorePermit>;

struct Outbox {
    queue: mpsc::UnboundedSender<Queued>,
    room: Budget,
    used: Instant,
    _courier: Task,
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
        let now = Instant::now();
        if now > self.swept + IDLE {
            self.outboxes.retain(|_, outbox| now < outbox.used + IDLE);
            self.swept = now;
        }
        let outbox = self.outboxes.entry((to, address)).or_insert_with_key(|(_, address)| {
            let (queue, queued) = mpsc::unbounded_channel();
            let window = 8 * self.shared.config.protocol.fetch_bytes;
            let room = Budget::new(self.shared.request_bytes() * 3 / 2 + window);
            let _courier = Task::spawn(carry(self.shared.clone(), to, address.clone(), queued));
            Outbox { queue, room, used: now, _courier }
        });
        outbox.used = now;
        if let Some(room) = outbox.room.try_take(message.payload_len() + OVERHEAD_BYTES) {
            let _ = outbox.queue.send((message, room));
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
    let mut complaint = String::new();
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
                    _ = frame::write_all(writer, Some(first), &mut queue) => {}
                }
                shared.tell(Event::Unreachable(to));
            }
            Err(failed) => {
                while queue.try_recv().is_ok() {}
                if failed.dead {
                    shared.tell(Event::Unreachable(to));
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

/// Passes on what a peer sends, until the connection ends.
pub(super) async fn receive(shared: &Shared, stream: Stream) -> io::Result<()> {
    let mut frames = Frames::new(stream, shared.message_bytes());
    let room = Budget::new(16 << 20);
    let mut sender = None;
    let messages = async {
        while let Some(length) = frames.next_length().await? {
            let share = room.take(length + OVERHEAD_BYTES).await;
            let message: Message = frames.body(length).await?;
            sender = Some(message.from());
            shared.tell(Event::Message(message, share));
        }
        Ok(())
    };
    let ended = messages.await;
    if let Some(sender) = sender {
        shared.tell(Event::Unreachable(sender));
    }
    ended
}
