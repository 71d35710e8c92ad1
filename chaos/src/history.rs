//! What the clients were told, and whether the final log agrees with all of it.

use std::collections::{BTreeMap, HashMap};

/// One append: its writer, and how many that writer had made before.
pub type Id = (usize, u64);

/// How an append ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Acknowledged(u64),
    /// The client promised that it was not stored.
    Refused,
    Unknown,
}

#[derive(Debug, Default)]
pub struct History {
    /// For each writer, in the order of submission.
    pub appends: Vec<Vec<Fate>>,
    /// What each read saw at an offset.
    pub reads: BTreeMap<u64, Id>,
    /// What a client saw go wrong by itself.
    pub violations: Vec<String>,
}

/// Entries vary in size, and their filling depends on their id, so that any change shows.
pub fn value((writer, number): Id) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed((writer as u64) << 48 | number);
    let length =
        if random.u16(..2000) == 0 { random.usize(..300_000) } else { random.usize(..300) };
    let mut value = format!("{writer} {number} ").into_bytes();
    value.resize(value.len() + length, random.lowercase() as u8);
    value
}

/// The id in an entry, if it is exactly what that append wrote.
pub fn identify(bytes: &[u8]) -> Option<Id> {
    let mut words = bytes.split(|byte| *byte == b' ').map(|word| str::from_utf8(word).ok());
    let id = (words.next()??.parse().ok()?, words.next()??.parse().ok()?);
    (value(id) == bytes).then_some(id)
}

impl History {
    pub fn saw(&mut self, offset: u64, bytes: &[u8]) {
        let Some(id) = identify(bytes) else {
            return self
                .violations
                .push(format!("a reader got a changed entry at offset {offset}"));
        };
        if let Some(other) = self.reads.insert(offset, id).filter(|other| *other != id) {
            self.violations
                .push(format!("readers saw both {other:?} and {id:?} at offset {offset}"));
        }
    }

    /// Everything in which `log`, from offset 0, contradicts the history.
    pub fn check(&self, log: &[Id]) -> Vec<String> {
        let mut wrong = self.violations.clone();
        let mut places = HashMap::new();
        for (offset, &(writer, number)) in log.iter().enumerate() {
            let id = (writer, number);
            if let Some(first) = places.insert(id, offset) {
                wrong.push(format!("{id:?} is doubled, at offsets {first} and {offset}"));
            }
            match self.appends.get(writer).and_then(|fates| fates.get(number as usize)) {
                None => wrong.push(format!("{id:?} at offset {offset} was never appended")),
                Some(Fate::Refused) => {
                    wrong.push(format!("{id:?} was refused, yet is at offset {offset}"))
                }
                Some(_) => {}
            }
        }
        for (writer, fates) in self.appends.iter().enumerate() {
            let mut previous = None;
            for (number, fate) in (0..).zip(fates) {
                let (Fate::Acknowledged(offset), id) = (*fate, (writer, number)) else { continue };
                if log.get(offset as usize) != Some(&id) {
                    wrong.push(format!(
                        "{id:?} was acknowledged at offset {offset} and is lost from there"
                    ));
                }
                if previous.replace(offset) >= Some(offset) {
                    wrong.push(format!("{id:?} is reordered: it comes before an earlier append"));
                }
            }
        }
        let taken_back =
            self.reads.iter().filter(|(offset, id)| log.get(**offset as usize) != Some(id));
        wrong.extend(
            taken_back
                .map(|(offset, id)| format!("{id:?} was read at offset {offset} and taken back")),
        );
        wrong
    }
}

#[cfg(test)]
mod tests {
    use super::Fate::*;
    use super::*;

    #[test]
    fn the_check_finds_each_kind_of_violation() {
        let fates = vec![Acknowledged(0), Unknown, Refused, Acknowledged(1)];
        let mut history = History { appends: vec![fates], ..History::default() };
        let [a, unknown, refused, b] = [0, 1, 2, 3].map(|number| (0, number));
        assert!(history.check(&[a, b]).is_empty() && history.check(&[a, b, unknown]).is_empty());
        for (log, word) in [
            (&[a][..], "lost"),
            (&[b, a], "lost"),
            (&[a, b, b], "doubled"),
            (&[a, b, refused], "refused"),
            (&[a, b, (1, 0)], "never appended"),
        ] {
            assert!(history.check(log).concat().contains(word), "{log:?}");
        }
        history.saw(2, &value(unknown));
        assert!(history.check(&[a, b]).concat().contains("taken back"));
        history.saw(3, b"0 1 other");
        assert!(history.check(&[a, b, unknown]).concat().contains("changed"));

        let swapped =
            History { appends: vec![vec![Acknowledged(1), Acknowledged(0)]], ..History::default() };
        assert!(swapped.check(&[(0, 1), (0, 0)]).concat().contains("reordered"));
    }
}
