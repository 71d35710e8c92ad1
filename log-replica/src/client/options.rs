//! The settings of a client.

use std::time::Duration;

use log_core::Compression;

use crate::Security;
use crate::protocol::Ack;

/// How a [`Client`](crate::Client) connects and appends.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientOptions {
    pub(crate) security: Security,
    pub(crate) timeout: Duration,
    pub(crate) ack: Ack,
    pub(crate) queue_bytes: usize,
    pub(crate) stop_on_error: bool,
    pub(crate) compression: Option<Compression>,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            security: Security::default(),
            timeout: Duration::from_secs(30),
            ack: Ack::Committed,
            queue_bytes: 16 << 20,
            stop_on_error: false,
            compression: None,
        }
    }
}

impl ClientOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// TLS, or leave to do without it beyond loopback.
    pub fn security(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// How long one call keeps trying, across failovers. Default 30 s. While entries are moving
    /// over a slow link, the time counts from when they last did.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// When an append counts as done. Default [`Ack::Committed`]. An entry acknowledged by the
    /// leader alone can be lost with that leader.
    pub fn ack(self, ack: Ack) -> Self {
        Self { ack, ..self }
    }

    /// How much may be submitted and not yet acknowledged before `submit` waits. Default 16 MiB.
    pub fn queue_bytes(self, queue_bytes: usize) -> Self {
        Self { queue_bytes, ..self }
    }

    /// Once an append has failed, sends no later one, so that the log holds a prefix of what was
    /// submitted. Off by default.
    pub fn stop_on_error(self, stop_on_error: bool) -> Self {
        Self { stop_on_error, ..self }
    }

    /// How this client compresses its batches to topics. Default: as each topic is set to. Batches
    /// to the default log are always plain, since the first release may be reading that.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }
}
