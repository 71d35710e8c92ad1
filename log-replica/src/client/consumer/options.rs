//! How a consumer takes part in its group.

use std::time::Duration;

use log_segment::{Error, ErrorKind, Result};

use crate::client::GroupStart;
use crate::config::text::{switch, time};
use crate::groups::Timeouts;

/// How a [`Consumer`](crate::Consumer) takes part in its group.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsumerOptions {
    pub(super) name: String,
    pub(super) start: GroupStart,
    pub(super) skip_gone: bool,
    pub(super) timeouts: Timeouts,
    pub(super) expire_after: Option<Duration>,
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl ConsumerOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            name: format!("pid-{}", std::process::id()),
            start: GroupStart::First,
            skip_gone: false,
            timeouts: Timeouts {
                session: Duration::from_secs(8),
                handler: Duration::from_secs(300),
            },
            expire_after: None,
        }
    }

    /// What this member's id starts with, for operators. Default: `pid-` and the process's id.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Where the group begins in a topic that is new to it. Partitions that are added later are read
    /// from their first entry in any case.
    pub fn start(self, start: GroupStart) -> Self {
        Self { start, ..self }
    }

    /// Whether to go on at a partition's first entry, rather than fail as `Gone`, when retention has
    /// passed the group's offset.
    pub fn skip_gone(self, skip_gone: bool) -> Self {
        Self { skip_gone, ..self }
    }

    /// How long this member may be frozen or cut off before it loses its partitions. Default: 8 s.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.session = timeout;
        self
    }

    /// How long the program may go without asking for an entry or committing, before it counts as
    /// hung and loses its partitions. Default: 5 min.
    pub fn handler_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.handler = timeout;
        self
    }

    /// How long the group keeps the offsets of a topic that no member reads. The group remembers
    /// this. Default: 30 days.
    pub fn expire_after(self, time: Duration) -> Self {
        Self { expire_after: Some(time), ..self }
    }

    /// Changes an option by its method's name, written as a node's settings are. Unstable.
    #[doc(hidden)]
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let invalid = |message| Error::new(ErrorKind::InvalidInput, message);
        let set = match name {
            "name" => Ok(text).map(|name| self.name = name.into()),
            "skip_gone" => switch(text).map(|it| self.skip_gone = it),
            "session_timeout" => time(text).map(|it| self.timeouts.session = it),
            "handler_timeout" => time(text).map(|it| self.timeouts.handler = it),
            "expire_after" => time(text).map(|it| self.expire_after = Some(it)),
            _ => {
                let names = "name, skip_gone, session_timeout, handler_timeout and expire_after";
                return Err(invalid(format!("a consumer has no option {name:?}: it has {names}")));
            }
        };
        set.map_err(|advice| invalid(format!("{name} cannot be {text:?}: {advice}")))
    }
}
