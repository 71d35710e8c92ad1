//! What keeps retention from dropping entries: the least cursor, or the newest checkpoint.

use std::fmt;

use serde_json::{Value, json};
use tidelog::{Offset, Stats};

pub struct Hold<'a> {
    /// `None` for the checkpoint.
    cursor: Option<&'a str>,
    pub offset: Offset,
}

impl<'a> Hold<'a> {
    /// All that stand below the high-water mark, the least first.
    pub fn all(stats: &Stats, cursors: &'a [(String, Offset)]) -> Vec<Self> {
        let cursors = cursors.iter().map(|(name, at)| Self { cursor: Some(name), offset: *at });
        let checkpoint = stats.checkpoint.map(|offset| Self { cursor: None, offset });
        let mut holds: Vec<_> =
            cursors.chain(checkpoint).filter(|hold| hold.offset < stats.high_watermark).collect();
        holds.sort_by_key(|hold| hold.offset);
        holds
    }

    pub fn least(stats: &Stats, cursors: &'a [(String, Offset)]) -> Option<Self> {
        Self::all(stats, cursors).into_iter().next()
    }

    pub fn way_out(&self) -> &'static str {
        match self.cursor {
            Some(_) => "move it with `tidelog cursor set`, or drop it with `tidelog cursor delete`",
            None => "a restart replays from there, so the application must take a later one",
        }
    }

    pub fn json(&self) -> Value {
        let kind = if self.cursor.is_some() { "cursor" } else { "checkpoint" };
        json!({"kind": kind, "name": self.cursor, "offset": self.offset})
    }
}

impl fmt::Display for Hold<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cursor {
            Some(name) => write!(f, "the cursor {name:?} at {}", self.offset),
            None => write!(f, "the checkpoint at {}", self.offset),
        }
    }
}
