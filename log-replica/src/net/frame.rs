//! Frames: a little-endian 32-bit length, a CRC-32 of the body, and a body in postcard.
//!
//! The length is checked against the limit before anything is allocated. Many small frames share
//! one system call in either direction.

use std::io;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

const HEADER_BYTES: usize = 8;
/// Room for the rest of a message around the largest batch.
pub(crate) const ENVELOPE_BYTES: usize = 1 << 20;
/// A buffer that grew beyond this for one large frame is given back.
const KEEP_BYTES: usize = 4 << 20;
/// How much is gathered for one write.
const WRITE_BYTES: usize = 256 << 10;
/// How long the other side may leave a frame half sent or half read.
const STALL: Duration = Duration::from_secs(30);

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
    pub async fn body<T: DeserializeOwned>(&mut self, length: usize) -> io::Result<T> {
        let end = HEADER_BYTES + length;
        while self.buffer.len() < end {
            if self.buffer.len() == self.buffer.capacity() {
                // Memory grows with what has arrived, not with what was announced.
                let step = self.buffer.len().max(KEEP_BYTES);
                self.buffer.reserve(step.min(end - self.buffer.len()));
            }
            let read = tokio::time::timeout(STALL, self.stream.read_buf(&mut self.buffer));
            if read.await.map_err(|_| stalled())?? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let message = open(&self.buffer[..end]);
        self.buffer.advance(end);
        if length > KEEP_BYTES {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        message
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        match self.next_length().await? {
            Some(length) => self.body(length).await.map(Some),
            None => Ok(None),
        }
    }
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

/// A message to send, and what must be held until it has been written.
pub(crate) type Outgoing<T, Hold> = (T, Hold);

/// Writes `first`, then what arrives in `queue` until that closes.
pub(crate) async fn write_all<T: Serialize, Hold>(
    mut stream: impl AsyncWrite + Unpin,
    mut first: Option<Outgoing<T, Hold>>,
    queue: &mut mpsc::UnboundedReceiver<Outgoing<T, Hold>>,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    let mut held = Vec::new();
    loop {
        let mut next = if first.is_some() { first.take() } else { queue.recv().await };
        if next.is_none() {
            return Ok(());
        }
        while let Some((message, hold)) = next {
            encode(&message, &mut buffer)?;
            held.push(hold);
            next = if buffer.len() < WRITE_BYTES { queue.try_recv().ok() } else { None };
        }
        let mut rest = &buffer[..];
        while !rest.is_empty() {
            match tokio::time::timeout(STALL, stream.write(rest)).await.map_err(|_| stalled())?? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => rest = &rest[written..],
            }
        }
        tokio::time::timeout(STALL, stream.flush()).await.map_err(|_| stalled())??;
        held.clear();
        buffer.clear();
        buffer.shrink_to(KEEP_BYTES);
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
