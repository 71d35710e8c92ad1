//! A state machine that keeps the newest value of each key.

use std::collections::BTreeMap;
use std::io::Read;

use log_replica::blocking::Node;
use log_replica::{ApplyError, Entry, Offset, Snapshot, StateMachine};

#[derive(Default)]
pub struct Shelf {
    items: BTreeMap<String, String>,
    /// The entries that this very value has applied.
    pub applied_here: Vec<Offset>,
}

impl StateMachine for Shelf {
    type Output = ();

    fn apply(&mut self, entry: &Entry) -> Result<(), ApplyError> {
        self.applied_here.push(entry.offset());
        let Some(key) = entry.key().map(str::from_utf8).transpose()? else { return Ok(()) };
        match entry.value() {
            Some(value) => self.items.insert(key.into(), str::from_utf8(value)?.into()),
            None => self.items.remove(key),
        };
        Ok(())
    }

    fn save(&self) -> Result<Snapshot, ApplyError> {
        let lines = self.items.iter().map(|(key, value)| format!("{key}={value}\n"));
        Ok(lines.collect::<String>().into_bytes().into())
    }

    fn restore(&mut self, saved: &mut dyn Read) -> Result<(), ApplyError> {
        let text = std::io::read_to_string(saved)?;
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        self.items = pairs.map(|(key, value)| (key.into(), value.into())).collect();
        Ok(())
    }
}

/// What the node holds once it has caught up, as `key=value`.
pub fn items(node: &Node<Shelf>) -> Vec<String> {
    node.catch_up().unwrap();
    let show = |(key, value): (&String, &String)| format!("{key}={value}");
    node.inspect(|shelf| shelf.items.iter().map(show).collect()).unwrap()
}
