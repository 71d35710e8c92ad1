//! Frames: a little-endian 32-bit length, a CRC-32 of the body, and a body in postcard.
//!
//! The length is checked against the limit before anything is allocated. Many small frames share
//! one system call in either direction. A large one is encoded and decoded on another thread, since
//! that takes long enough to hold up the heartbeats.

use std::io::{self, IoSlice};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

const HEADER_BYTES: usize = 8;
/// Room for the rest of a message around the largest batch.
pub(crate) const ENVELOPE_BYTES: usize = 1 << 20;
/// No frame is larger than the largest batch that a log can hold, widened by compaction.
pub(crate) const MAX_BYTES: usize = 1600 << 20;
/// Work on more bytes than this is done off the event loop.
pub(crate) const INLINE_BYTES: usize = 2 << 20;
/// The most by which a buffer grows ahead of the bytes that have arrived, or else it doubles.
const GROWTH_BYTES: usize = 4 << 20;
/// How much is gathered for one write.
const WRITE_BYTES: usize = 256 << 10;
/// How long the other side may leave a frame half sent or half read.
const STALL: Duration = Duration::from_secs(30);
/// A connection whose memory others wait for must move this much in each [`PERIOD`].
const LEAST_BYTES: usize = 16 << 10;
const PERIOD: Duration = Duration::from_secs(1);

/// The owner of a connection, as far as frames that do not pass at once concern it.
pub(crate) trait Monitor: Sync {
    /// A buffer that has grown beyond this for one frame is given back.
    const KEEP_BYTES: usize = 4 << 20;

    /// Part of a frame has arrived, or the socket has taken more of one after it was full.
    fn on_progress(&self) {}

    /// Whether the connection holds memory that others wait for.
    fn is_in_the_way(&self) -> bool {
        false
    }
}

impl Monitor for () {}

/// Ends the transfer of a frame that stands still, or that crawls while it is in the way.
struct Pace {
    moved_at: Instant,
    period_end: Instant,
    period_bytes: usize,
}

impl Pace {
    fn new() -> Self {
        let now = Instant::now();
        Self { moved_at: now, period_end: now + PERIOD, period_bytes: 0 }
    }

    /// Waits for one read or write, which gives the number of bytes that it moved.
    async fn wait(
        &mut self,
        monitor: &impl Monitor,
        step: impl Future<Output = io::Result<usize>>,
    ) -> io::Result<usize> {
        let mut step = std::pin::pin!(step);
        loop {
            let moved = timeout_at(self.period_end, &mut step).await.ok().transpose()?;
            let now = Instant::now();
            if let Some(bytes) = moved {
                (self.moved_at, self.period_bytes) = (now, self.period_bytes + bytes);
                monitor.on_progress();
            }
            if now >= self.period_end {
                let crawls = self.period_bytes < LEAST_BYTES && monitor.is_in_the_way();
                if crawls || now >= self.moved_at + STALL {
                    return Err(stalled());
                }
                (self.period_end, self.period_bytes) = (now + PERIOD, 0);
            }
            if let Some(bytes) = moved {
                return Ok(bytes);
            }
        }
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

fn stalled() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "the connection stalled in the middle of a message")
}

/// Lets postcard copy a payload in one piece.
struct Append<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Append<'_> {
    type Output = ();

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// Adds one frame to `out`.
pub(crate) fn encode(message: &impl Serialize, out: &mut Vec<u8>) -> io::Result<()> {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_BYTES]);
    postcard::serialize_with_flavor(message, Append(out)).map_err(io::Error::other)?;
    let (header, body) = out[start..].split_at_mut(HEADER_BYTES);
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    header[..4].copy_from_slice(&length.to_le_bytes());
    header[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    Ok(())
}

/// The message in a frame's body, which it must fill.
pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    match postcard::take_from_bytes(body) {
        Ok((message, [])) => Ok(message),
        Ok(_) => Err(invalid("a message is followed by stray bytes".into())),
        Err(cause) => Err(invalid(format!("a message cannot be read: {cause}"))),
    }
}

/// The receiving half of a connection.
pub(crate) struct Frames<R> {
    stream: R,
    buffer: BytesMut,
    limit: usize,
}

impl<R: AsyncRead + Unpin> Frames<R> {
    pub fn new(stream: R, limit: usize) -> Self {
        Self { stream, buffer: BytesMut::new(), limit }
    }

    /// The length of the next frame's body, or `None` if the stream ended between frames.
    pub async fn next_length(&mut self) -> io::Result<Option<usize>> {
        while self.buffer.len() < HEADER_BYTES {
            self.buffer.reserve(32 << 10);
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return match self.buffer.is_empty() {
                    true => Ok(None),
                    false => Err(io::ErrorKind::UnexpectedEof.into()),
                };
            }
        }
        body_length(&self.buffer, self.limit).map(Some)
    }

    /// The message whose length [`Self::next_length`] has just given.
    pub async fn body<T: DeserializeOwned + Send + 'static, M: Monitor>(
        &mut self,
        length: usize,
        monitor: &M,
    ) -> io::Result<T> {
        let end = HEADER_BYTES + length;
        read_paced(&mut self.stream, &mut self.buffer, end, monitor).await?;
        if length <= M::KEEP_BYTES.min(INLINE_BYTES) {
            let message = open(&self.buffer[..end]);
            self.buffer.advance(end);
            return message;
        }
        let rest = BytesMut::from(&self.buffer[end..]);
        let frame = std::mem::replace(&mut self.buffer, rest);
        match length <= INLINE_BYTES {
            true => open(&frame[..end]),
            false => spawn_blocking(move || open(&frame[..end])).await?,
        }
    }

    pub async fn next<T: DeserializeOwned + Send + 'static>(&mut self) -> io::Result<Option<T>> {
        match self.next_length().await? {
            Some(length) => self.body(length, &()).await.map(Some),
            None => Ok(None),
        }
    }
}

/// Reads until `buffer` has `end` bytes, unless the other side stalls.
pub(crate) async fn read_paced(
    stream: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
    end: usize,
    monitor: &impl Monitor,
) -> io::Result<()> {
    let mut pace = None;
    while buffer.len() < end {
        if buffer.len() == buffer.capacity() {
            // Memory grows with what has arrived, not with what was announced.
            let step = buffer.len().max(GROWTH_BYTES);
            buffer.reserve(step.min(end - buffer.len()));
        }
        let read = stream.read_buf(buffer);
        if pace.get_or_insert_with(Pace::new).wait(monitor, read).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

fn body_length(mut header: &[u8], limit: usize) -> io::Result<usize> {
    match header.get_u32_le() as usize {
        length if length <= limit => Ok(length),
        length => Err(invalid(format!("a message of {length} bytes is over the limit of {limit}"))),
    }
}

fn open<T: DeserializeOwned>(frame: &[u8]) -> io::Result<T> {
    let (header, body) = frame.split_at(HEADER_BYTES);
    if header[4..] != crc32fast::hash(body).to_le_bytes() {
        return Err(invalid("a message fails its checksum".into()));
    }
    decode(body)
}

/// Reads one frame and not a byte more, for the handshake.
pub(crate) async fn read_exactly_one<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    let mut frame = vec![0; HEADER_BYTES];
    stream.read_exact(&mut frame).await?;
    frame.resize(HEADER_BYTES + body_length(&frame, limit)?, 0);
    stream.read_exact(&mut frame[HEADER_BYTES..]).await?;
    open(&frame)
}

/// Writes and flushes all of `parts`, unless the other side stalls.
pub(crate) async fn write_paced(
    stream: &mut (impl AsyncWrite + Unpin),
    mut parts: &mut [IoSlice<'_>],
    monitor: &impl Monitor,
) -> io::Result<()> {
    let mut pace = None;
    while !parts.is_empty() {
        let written = match stream.write_vectored(parts).now_or_never() {
            Some(written) => written?,
            None => {
                pace.get_or_insert_with(Pace::new)
                    .wait(monitor, stream.write_vectored(parts))
                    .await?
            }
        };
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        IoSlice::advance_slices(&mut parts, written);
    }
    match stream.flush().now_or_never() {
        Some(flushed) => flushed,
        None => Pace::new().wait(monitor, stream.flush().map(|it| it.map(|()| 0))).await.map(drop),
    }
}

/// A message to send, and what must be held until it has been written.
pub(crate) type Outgoing<T, Hold> = (T, Hold);

/// Writes `first`, then what arrives in `queue` until that closes.
pub(crate) async fn write_all<T: Serialize + Send + 'static, Hold, M: Monitor>(
    mut stream: impl AsyncWrite + Unpin,
    mut first: Option<Outgoing<T, Hold>>,
    queue: &mut mpsc::UnboundedReceiver<Outgoing<T, Hold>>,
    monitor: &M,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    let mut held = Vec::new();
    loop {
        let mut next = if first.is_some() { first.take() } else { queue.recv().await };
        if next.is_none() {
            return Ok(());
        }
        while let Some((message, hold)) = next {
            held.push(hold);
            let size = postcard::ser_flavors::Size::default();
            let size = postcard::serialize_with_flavor(&message, size).map_err(io::Error::other)?;
            buffer.reserve(HEADER_BYTES + size);
            if size <= INLINE_BYTES {
                encode(&message, &mut buffer)?;
            } else {
                let work = move || encode(&message, &mut buffer).map(|()| buffer);
                buffer = spawn_blocking(work).await??;
            }
            next = if buffer.len() < WRITE_BYTES { queue.try_recv().ok() } else { None };
        }
        write_paced(&mut stream, &mut [IoSlice::new(&buffer)], monitor).await?;
        held.clear();
        buffer.clear();
        if buffer.capacity() > M::KEEP_BYTES {
            buffer = Vec::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_frames() -> Vec<u8> {
        let mut bytes = Vec::new();
        encode(&"first", &mut bytes).unwrap();
        encode(&"second", &mut bytes).unwrap();
        bytes
    }

    async fn read_all(bytes: &[u8]) -> io::Result<Vec<String>> {
        let mut frames = Frames::new(bytes, 100);
        let mut messages = Vec::new();
        while let Some(message) = frames.next().await? {
            messages.push(message);
        }
        Ok(messages)
    }

    #[tokio::test]
    async fn any_flipped_bit_is_an_error() {
        assert_eq!(read_all(&two_frames()).await.unwrap(), ["first", "second"]);
        for bit in 0..two_frames().len() * 8 {
            let mut bytes = two_frames();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(read_all(&bytes).await.is_err(), "bit {bit}");
        }
    }

    #[tokio::test]
    async fn a_length_over_the_limit_is_refused_before_its_body_arrives() {
        let error = read_all(&[0xff; HEADER_BYTES]).await.unwrap_err();
        assert!(error.to_string().contains("over the limit of 100"), "{error}");
    }
}
