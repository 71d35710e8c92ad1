//! The entries that have been fetched for a consumer, and what there is to fetch next.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use log_core::{Epoch, Offset, Position};
use log_segment::{Entries, Entry, Result};

use crate::api::topics::KnownMarks;
use crate::topics::rebuild::is_recovered_between;
use crate::topics::{LogKey, TopicId};

/// With this much at hand, only a partition that has nothing is fetched.
const AHEAD_BYTES: usize = 4 << 20;
/// With this much, none is.
const MAX_BYTES: usize = 32 << 20;
/// A partition gives entries for this long, and then the next has its turn.
const TURN: Duration = Duration::from_millis(5);

/// Entries of one answer.
pub(super) struct Fetched {
    pub entries: Entries,
    pub bytes: usize,
    /// The epoch of the last batch, and the offset after the last entry or gap.
    pub end: Position,
    pub mark: Offset,
}

struct Feed {
    /// That of its grant.
    epoch: u64,
    /// Where to fetch from. `None` until its start has been asked for.
    next: Option<Position>,
    /// The partition's epoch and mark, as far as they are known.
    mark: Position,
    /// Whether it is in the queue, or being fetched.
    is_wanted: bool,
    at_hand: VecDeque<Fetched>,
}

/// What to ask about a partition.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Start,
    /// Where this position's epoch ended, since the partition may have been recovered.
    Check(Position),
    Read(Position),
}

impl Feed {
    fn step(&self) -> Option<Step> {
        match self.next {
            None => (self.mark.offset > Offset(0)).then_some(Step::Start),
            Some(next) if is_recovered_between(next.epoch, self.mark.epoch) => {
                Some(Step::Check(next))
            }
            Some(next) => (next.offset < self.mark.offset).then_some(Step::Read(next)),
        }
    }
}

#[derive(Default)]
pub(super) struct Feeds {
    feeds: BTreeMap<LogKey, Feed>,
    /// Those with something to fetch, oldest first.
    due: VecDeque<LogKey>,
    /// Those with entries at hand. The first gives them, since this time.
    ready: VecDeque<LogKey>,
    turn_began: Duration,
    bytes: usize,
}

impl Feeds {
    /// Keeps the feeds of exactly these grants. Returns whether there is a new one.
    pub fn keep(&mut self, active: impl Iterator<Item = (LogKey, u64, Option<Position>)>) -> bool {
        let (mut old, mut has_new) = (std::mem::take(&mut self.feeds), false);
        for (key, epoch, next) in active {
            let kept = old.remove(&key).filter(|feed| feed.epoch == epoch);
            has_new |= kept.is_none();
            let (mark, at_hand) = (next.unwrap_or_default(), VecDeque::new());
            self.feeds
                .insert(key, kept.unwrap_or(Feed { epoch, next, mark, is_wanted: false, at_hand }));
        }
        self.due.retain(|key| self.feeds.get(key).is_some_and(|feed| feed.is_wanted));
        self.recount();
        has_new
    }

    fn recount(&mut self) {
        self.ready.retain(|key| self.feeds.get(key).is_some_and(|feed| !feed.at_hand.is_empty()));
        self.bytes =
            self.ready.iter().flat_map(|key| &self.feeds[key].at_hand).map(|it| it.bytes).sum();
    }

    pub fn has(&self, key: LogKey, epoch: u64) -> bool {
        self.feeds.get(&key).is_some_and(|feed| feed.epoch == epoch)
    }

    /// `None` if it reads no partition of the topic.
    pub fn known_marks(&self, id: TopicId) -> Option<KnownMarks> {
        let known = self
            .feeds
            .range(id.logs())
            .map(|(key, it)| (key.index, Some(it.mark.epoch), it.mark.offset));
        Some(KnownMarks { known: known.collect(), beyond: u32::MAX })
            .filter(|it| !it.known.is_empty())
    }

    pub fn has_backlog(&self) -> bool {
        !self.due.is_empty()
    }

    fn queue(&mut self, key: LogKey) {
        if let Some(feed) =
            self.feeds.get_mut(&key).filter(|it| !it.is_wanted && it.step().is_some())
        {
            feed.is_wanted = true;
            self.due.push_back(key);
        }
    }

    pub fn on_mark(&mut self, key: LogKey, new: Position) {
        let Some(Feed { mark, .. }) = self.feeds.get_mut(&key) else { return };
        if is_recovered_between(mark.epoch, new.epoch) {
            *mark = new;
        } else if !is_recovered_between(new.epoch, mark.epoch) {
            *mark = Position::new(mark.epoch.max(new.epoch), mark.offset.max(new.offset));
        }
        self.queue(key);
    }

    /// The next step that there is room for, with the epoch of its grant. [`Self::on_done`] must follow.
    pub fn next_step(&mut self) -> Option<(LogKey, u64, Step)> {
        while self.bytes < MAX_BYTES {
            let has_room =
                |key: &LogKey| self.bytes < AHEAD_BYTES || self.feeds[key].at_hand.is_empty();
            let key = self.due.remove(self.due.iter().position(has_room)?)?;
            let feed = self.feeds.get_mut(&key)?;
            match feed.step() {
                Some(step) => return Some((key, feed.epoch, step)),
                None => feed.is_wanted = false,
            }
        }
        None
    }

    pub fn on_done(&mut self, key: LogKey) {
        self.feeds.get_mut(&key).into_iter().for_each(|feed| feed.is_wanted = false);
        self.queue(key);
    }

    pub fn on_fetched(&mut self, key: LogKey, mut fetched: Fetched) {
        let Some(feed) = self.feeds.get_mut(&key) else { return };
        let (epoch, mark) = (feed.next.map_or(Epoch(0), |it| it.epoch), fetched.mark);
        fetched.end.epoch = fetched.end.epoch.max(epoch);
        let mark = Position::new(fetched.end.epoch, mark);
        // What follows a recovery is given out only once it is known where that has cut the log.
        if !is_recovered_between(epoch, fetched.end.epoch) {
            self.ready.extend(feed.at_hand.is_empty().then_some(key));
            (feed.next, self.bytes) = (Some(fetched.end), self.bytes + fetched.bytes);
            feed.at_hand.push_back(fetched);
        }
        self.on_mark(key, mark);
    }

    /// Drops what is at hand, and goes on at `next`, in a log that ends at `mark` if that is known.
    pub fn seek(&mut self, key: LogKey, next: Position, mark: Option<Offset>) {
        let Some(feed) = self.feeds.get_mut(&key) else { return };
        feed.next = Some(next);
        feed.mark = mark.map_or(feed.mark, |mark| Position::new(next.epoch, mark));
        if !std::mem::take(&mut feed.at_hand).is_empty() {
            self.recount();
        }
        self.queue(key);
    }

    /// Whether all that was fetched of a partition has been given out.
    pub fn is_drained(&self, key: LogKey) -> bool {
        self.feeds.get(&key).is_none_or(|feed| feed.at_hand.is_empty())
    }

    pub fn has_entries(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next entry, or `None` for it at the end of an answer; with the position after that.
    #[inline]
    pub fn next(&mut self, now: Duration) -> Option<(LogKey, Result<Option<Entry>>, Position)> {
        if now > self.turn_began + TURN && !self.ready.is_empty() {
            self.ready.rotate_left(1);
            self.turn_began = now;
        }
        let key = *self.ready.front()?;
        let at_hand = &mut self.feeds.get_mut(&key)?.at_hand;
        let fetched = at_hand.front_mut()?;
        let entry = fetched.entries.next().transpose();
        let position = Position::new(fetched.end.epoch, fetched.entries.next_offset());
        if matches!(entry, Ok(None)) {
            self.bytes -= at_hand.pop_front()?.bytes;
            if at_hand.is_empty() {
                self.ready.pop_front();
            }
        }
        Some((key, entry, position))
    }
}
