//! Connections between nodes and from clients: addresses, TLS, the handshake, frames and calls.
//!
//! Nothing here knows what the messages mean. No bytes from a socket can cause a panic, or an
//! allocation above the frame limit.

pub(crate) mod address;
pub(crate) mod budget;
pub(crate) mod descriptors;
pub(crate) mod frame;
pub(crate) mod handshake;
pub(crate) mod link;
pub(crate) mod named;
pub(crate) mod service;
pub(crate) mod tls;

use tokio::io::{AsyncRead, AsyncWrite};

/// A byte stream: plain TCP, TLS, or a pipe inside the process.
pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for T {}

pub(crate) type Stream = Box<dyn Duplex>;

/// Text from another machine, made safe to show on a terminal or in a log line.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars().take(2000) {
        if c.is_control() {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}
