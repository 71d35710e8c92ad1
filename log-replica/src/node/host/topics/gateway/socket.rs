//! A connection whose messages each follow a big-endian 32-bit length.
//!
//! It holds memory by the rules of [`crate::net::service`], out of the same budgets.

use std::io::{self, IoSlice};
use std::sync::{Arc, Weak};

use bytes::{Buf, Bytes, BytesMut};
use log_segment::Result;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, ReadHalf, WriteHalf};
use tokio::sync::OwnedSemaphorePermit;

use crate::net::Stream;
use crate::net::budget::{Buffers, Share};
use crate::net::frame::{Monitor, read_paced, write_paced};
use crate::net::service::{ALLOWANCE_BYTES, Arriving, Budgets, fill};

const LENGTH_BYTES: usize = 4;
const READ_BYTES: usize = 32 << 10;

pub struct Socket {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

impl Socket {
    pub(super) fn new(stream: Stream, budgets: &Budgets) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        let (buffer, arrived) = Default::default();
        let incoming = Incoming { reader, buffer, budgets: budgets.clone(), arrived };
        Self { incoming, outgoing: Outgoing(writer) }
    }
}

pub struct Incoming {
    reader: ReadHalf<Stream>,
    buffer: BytesMut,
    budgets: Budgets,
    /// The room of the request that has arrived last, until that is carried out.
    arrived: Arrived,
}

type Arrived = Arc<Mutex<Weak<Arriving>>>;

/// What a request counts against, until this is dropped.
pub struct Turn {
    _arriving: Option<Arc<Arriving>>,
    _in_flight: Option<OwnedSemaphorePermit>,
}

impl Incoming {
    /// The next request, or `None` if the client has left. One that is longer than `limit`, or
    /// than the node's own limit, is an error.
    pub async fn next(&mut self, limit: usize) -> io::Result<Option<(Bytes, Turn)>> {
        while self.buffer.len() < LENGTH_BYTES {
            if !self.read_more().await? {
                return Ok(None);
            }
        }
        let (length, limit) = (self.buffer.get_u32() as usize, limit.min(self.budgets.frame_bytes));
        if length > limit {
            let message = format!(
                "a request of {length} bytes is over the limit of {limit}: it may be of another \
                 protocol, or of TLS where this port has none"
            );
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        let arriving = self.budgets.room_for_request(length).await;
        read_paced(&mut self.reader, &mut self.buffer, length, &arriving).await?;
        let request = self.buffer.split_to(length).freeze();
        if length > ALLOWANCE_BYTES {
            // Otherwise the connection would keep that much memory for good.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        let arriving = Arc::new(arriving);
        *self.arrived.lock() = Arc::downgrade(&arriving);
        Ok(Some((request, Turn { _arriving: Some(arriving), _in_flight: None })))
    }

    async fn read_more(&mut self) -> io::Result<bool> {
        self.buffer.reserve(READ_BYTES);
        Ok(self.reader.read_buf(&mut self.buffer).await? > 0)
    }

    /// Ends if the client leaves before it has sent much more.
    pub async fn closed(&mut self) {
        while self.buffer.len() < READ_BYTES {
            if !self.read_more().await.unwrap_or(false) {
                return;
            }
        }
        std::future::pending().await
    }

    /// Counts a request of this size among the bytes in flight. It must be one that the node
    /// answers at its own pace.
    pub async fn carry_out(&mut self, arrived: Turn, bytes: usize) -> Turn {
        let _in_flight = self.budgets.turn_for_request(bytes).await;
        drop(arrived);
        Turn { _arriving: None, _in_flight }
    }

    /// Whether a request of this size may wait for as long as its client likes, and count
    /// against no budget meanwhile.
    pub fn is_within_allowance(bytes: usize) -> bool {
        bytes <= ALLOWANCE_BYTES
    }

    /// Room for an answer, which holds nothing yet.
    pub fn room(&self) -> Room {
        let (buffers, next) = (self.budgets.answers.clone(), self.arrived.clone());
        Room { buffers, bytes: 0, shares: Vec::new(), next }
    }
}

/// The memory of an answer, which is held until that has been written.
pub struct Room {
    buffers: Buffers,
    bytes: usize,
    shares: Vec<Share>,
    /// The connection's next request may wait for this answer to be read, and holds memory too.
    next: Arrived,
}

impl Monitor for Room {
    fn is_in_the_way(&self) -> bool {
        let next = self.next.lock().upgrade();
        self.is_shared() && self.buffers.is_contended() || next.is_some_and(|it| it.is_in_the_way())
    }
}

impl Room {
    /// Whether it holds memory that others may come to wait for.
    pub fn is_shared(&self) -> bool {
        !self.shares.is_empty()
    }

    /// Gets a part of the answer from `read`, which takes the most bytes that are wanted. The
    /// first part waits for room. A later one that has none gives `None`.
    pub async fn fill<T, F: Future<Output = Result<T>>>(
        &mut self,
        max_bytes: usize,
        read: impl Fn(usize) -> F,
        size: impl Fn(&T) -> usize,
    ) -> Result<Option<T>> {
        let (part, share) = match self.bytes {
            0 => fill(&self.buffers, max_bytes, read, &size).await?,
            _ if !self.buffers.has_room(max_bytes) => return Ok(None),
            held => match read(max_bytes).await? {
                part if held + size(&part) <= ALLOWANCE_BYTES => (part, None),
                part => match self.buffers.try_take(size(&part)) {
                    None => return Ok(None),
                    share => (part, share),
                },
            },
        };
        self.bytes += size(&part);
        self.shares.extend(share);
        Ok(Some(part))
    }

    /// Counts a whole answer of this size, and waits for room unless that has been made.
    pub async fn hold(&mut self, bytes: usize) {
        if !self.is_shared() && bytes > self.bytes + ALLOWANCE_BYTES {
            self.shares.push(self.buffers.take(bytes).await);
        }
    }
}

pub struct Outgoing(WriteHalf<Stream>);

impl Outgoing {
    /// Sends one message that consists of `parts`.
    pub async fn send(&mut self, parts: &[Bytes], room: &Room) -> io::Result<()> {
        let length = parts.iter().map(Bytes::len).sum::<usize>();
        let length = i32::try_from(length).map_err(io::Error::other)?.to_be_bytes();
        let parts = parts.iter().map(|part| IoSlice::new(part));
        let mut slices = Vec::from_iter([IoSlice::new(&length)].into_iter().chain(parts));
        write_paced(&mut self.0, &mut slices, room).await
    }
}
