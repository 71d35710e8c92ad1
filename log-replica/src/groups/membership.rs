//! One member's side of a group: which partitions it owns, and how far its program has got in each.
//!
//! The program is given entries only under a lease, which ends before the coordinator's timeout
//! does. A revoked partition gives no more entries, and is released once the program is done with
//! those that it has: it has committed them all, or has seen the notice and come back for more.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use log_core::{Offset, Position};
use log_segment::{Error, ErrorKind, Result};

use super::messages::{Assignment, Commit, Committed, Heartbeat, MemberId, Reply, Timeouts};
use crate::topics::LogKey;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// With where the group stands there.
    Assigned(Option<Committed>),
    Revoked,
    Lost,
}

/// Something to tell the program.
#[derive(Clone, Debug)]
pub struct Notice {
    pub key: LogKey,
    /// That of the grant.
    pub epoch: u64,
    pub change: Change,
}

struct Held {
    epoch: u64,
    is_revoked: bool,
    /// Whether the program has seen that it is revoked, and has come back for more since.
    is_finished: bool,
    /// After the last entry that the program was given. Before that, where the group stood.
    given: Option<Position>,
    committed: Offset,
    commits_under_way: usize,
    is_released: bool,
}

impl Held {
    fn is_ready_to_release(&self) -> bool {
        let is_done = self.is_finished || self.given.is_none_or(|it| it.offset <= self.committed);
        self.is_revoked && is_done && self.commits_under_way == 0
    }
}

pub struct Membership {
    id: MemberId,
    timeouts: Timeouts,
    /// That of its last assignment. Zero while it is no member.
    epoch: u64,
    lease_until: Duration,
    held: BTreeMap<LogKey, Held>,
    /// What it has given up and the coordinator may not know of, with the epoch of each grant.
    released: BTreeMap<LogKey, u64>,
    has_new_releases: bool,
    notices: VecDeque<Notice>,
    /// The revocation that the program was told of last.
    told: Option<(LogKey, u64)>,
}

impl Membership {
    pub fn new(id: MemberId, timeouts: Timeouts) -> Self {
        Self {
            id,
            timeouts,
            epoch: 0,
            lease_until: Duration::ZERO,
            held: BTreeMap::new(),
            released: BTreeMap::new(),
            has_new_releases: false,
            notices: VecDeque::new(),
            told: None,
        }
    }

    pub fn id(&self) -> &MemberId {
        &self.id
    }

    /// It changes whenever what the member owns does.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn is_member(&self) -> bool {
        self.epoch > 0
    }

    pub fn has_lease(&self, now: Duration) -> bool {
        now < self.lease_until
    }

    /// The partitions to read, each with the epoch of its grant and where to go on.
    pub fn active(&self) -> impl Iterator<Item = (LogKey, u64, Option<Position>)> {
        let active = self.held.iter().filter(|(_, held)| !held.is_revoked);
        active.map(|(&key, held)| (key, held.epoch, held.given))
    }

    pub fn heartbeat(&mut self, now: Duration) -> Heartbeat {
        self.has_new_releases = false;
        Heartbeat {
            member: self.id.clone(),
            epoch: self.epoch,
            released: self.released.iter().map(|(&key, &epoch)| (key, epoch)).collect(),
            waits: self.has_lease(now + 2 * self.timeouts.hold()),
        }
    }

    /// Whether a heartbeat should go now, without waiting for the answer to the last.
    pub fn has_new_releases(&self) -> bool {
        self.has_new_releases
    }

    /// Takes the answer to a join or a heartbeat. After [`Reply::NotAMember`] it must be
    /// [reset](Self::reset) instead.
    pub fn on_reply(&mut self, sent_at: Duration, reply: Reply) {
        self.lease_until = self.lease_until.max(sent_at + self.timeouts.session);
        let Reply::Assignment(Assignment { epoch, grants }) = reply else { return };
        if epoch <= self.epoch {
            return;
        }
        let granted: BTreeMap<_, _> = grants.iter().map(|(key, it, _)| (*key, it.epoch)).collect();
        self.released.retain(|key, epoch| granted.get(key) == Some(epoch));
        self.lose(|key, held| !held.is_released && granted.get(key) != Some(&held.epoch));
        for (key, grant, committed) in grants {
            if grant.epoch > self.epoch {
                let given = committed.as_ref().map(|it| it.position);
                let held = Held {
                    epoch: grant.epoch,
                    is_revoked: false,
                    is_finished: false,
                    given,
                    committed: given.unwrap_or_default().offset,
                    commits_under_way: 0,
                    is_released: false,
                };
                self.held.insert(key, held);
                let change = Change::Assigned(committed);
                self.notices.push_back(Notice { key, epoch: grant.epoch, change });
            }
            if let Some(held) =
                self.held.get_mut(&key).filter(|it| grant.is_revoked && !it.is_revoked)
            {
                held.is_revoked = true;
                self.notices.push_back(Notice { key, epoch: grant.epoch, change: Change::Revoked });
                self.release_if_ready(key);
            }
        }
        self.epoch = epoch;
    }

    /// The coordinator takes a connection that ends for the end of the member, so the lease ends too.
    pub fn on_disconnected(&mut self) {
        self.lease_until = Duration::ZERO;
    }

    /// Loses every partition, and takes a new id to join with.
    pub fn reset(&mut self, id: MemberId) {
        self.lose(|_, _| true);
        (self.released, self.has_new_releases) = Default::default();
        (self.id, self.epoch, self.lease_until) = (id, 0, Duration::ZERO);
    }

    fn lose(&mut self, is_lost: impl Fn(&LogKey, &Held) -> bool) {
        self.held.retain(|&key, held| {
            let is_lost = is_lost(&key, held);
            if is_lost && !held.is_released {
                self.notices.push_back(Notice { key, epoch: held.epoch, change: Change::Lost });
            }
            !is_lost
        });
    }

    fn release_if_ready(&mut self, key: LogKey) {
        let Some(held) = self.held.get_mut(&key).filter(|it| it.is_ready_to_release()) else {
            return;
        };
        if !std::mem::replace(&mut held.is_released, true) {
            self.released.insert(key, held.epoch);
            self.has_new_releases = true;
        }
        if held.is_finished {
            self.held.remove(&key);
        }
    }

    /// The program has come back for more, so it has done what it wanted to about the last notice.
    pub fn on_poll(&mut self) {
        if let Some((key, epoch)) = self.told.take()
            && let Some(held) = self.held.get_mut(&key).filter(|held| held.epoch == epoch)
        {
            held.is_finished = true;
            self.release_if_ready(key);
        }
    }

    pub fn has_notice(&self) -> bool {
        !self.notices.is_empty()
    }

    /// These come before any entry.
    pub fn next_notice(&mut self) -> Option<Notice> {
        let notice = self.notices.pop_front()?;
        self.told = Some((notice.key, notice.epoch)).filter(|_| notice.change == Change::Revoked);
        Some(notice)
    }

    /// The program has been given all of an [active](Self::active) partition before `position`.
    pub fn on_given(&mut self, key: LogKey, position: Position) {
        self.held.get_mut(&key).into_iter().for_each(|held| held.given = Some(position));
    }

    /// Goes on no later than `end`, and in its epoch. That is the start of a partition in which the
    /// group has no offset, or where a forced recovery has cut it. Returns where to go on.
    pub fn rewind(&mut self, key: LogKey, end: Position) -> Position {
        let Some(held) = self.held.get_mut(&key) else { return end };
        held.committed = held.given.map_or(end.offset, |_| held.committed.min(end.offset));
        let offset = held.given.map_or(end.offset, |it| it.offset.min(end.offset));
        *held.given.insert(Position::new(end.epoch, offset))
    }

    /// Each partition in which the program has been given more than is committed, and how far.
    pub fn uncommitted(&self) -> Vec<(LogKey, Offset)> {
        let ahead = |(&key, held): (&LogKey, &Held)| {
            Some((key, held.given?.offset)).filter(|it| it.1 > held.committed && !held.is_released)
        };
        self.held.iter().filter_map(ahead).collect()
    }

    /// What to send for a commit, or `None` if there is no need. [`Self::end_commit`] must follow.
    /// An error's text lacks the partition's name, which goes before it.
    pub fn begin_commit(
        &mut self,
        key: LogKey,
        offset: Offset,
        metadata: String,
    ) -> Result<Option<Commit>> {
        let held = match self.held.get_mut(&key) {
            Some(held) if !held.is_released => held,
            Some(held) if offset <= held.committed => return Ok(None),
            _ => {
                let message = "is not this member's: it may have lost it to another";
                return Err(Error::new(ErrorKind::Conflict, message));
            }
        };
        let Some(given) = held.given.filter(|given| offset <= given.offset) else {
            let end = held.given.unwrap_or_default().offset;
            let message = format!(
                "has been given to this member up to offset {end}, and {offset} is beyond that"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        held.commits_under_way += 1;
        let committed = Committed { position: Position::new(given.epoch, offset), metadata };
        Ok(Some(Commit { key, epoch: held.epoch, committed }))
    }

    /// `sender` is the id that it had then. Epochs alone repeat if the group is deleted meanwhile.
    pub fn end_commit(&mut self, sender: &MemberId, commit: &Commit, has_succeeded: bool) {
        let is_same_grant = |held: &&mut Held| *sender == self.id && held.epoch == commit.epoch;
        let Some(held) = self.held.get_mut(&commit.key).filter(is_same_grant) else { return };
        held.commits_under_way -= 1;
        let position = commit.committed.position;
        if has_succeeded && held.given.is_some_and(|given| position.offset <= given.offset) {
            held.committed = held.committed.max(position.offset);
        }
        self.release_if_ready(commit.key);
    }

    pub fn has_commits_under_way(&self) -> bool {
        self.held.values().any(|held| held.commits_under_way > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::groups::messages::Grant;
    use crate::topics::TopicId;

    #[test]
    fn a_commit_from_before_the_group_was_made_again_does_not_count_for_a_new_grant() {
        let (key, time) = (TopicId(1).log(0), Duration::from_secs(1));
        let join_and_read = |membership: &mut Membership| {
            let grants = vec![(key, Grant { epoch: 1, is_revoked: false }, None)];
            membership.on_reply(time, Reply::Assignment(Assignment { epoch: 1, grants }));
            membership.on_given(key, Position::new(log_core::Epoch(1), Offset(5)));
        };
        let mut membership =
            Membership::new("old".into(), Timeouts { session: time, handler: time });
        join_and_read(&mut membership);
        let commit = membership.begin_commit(key, Offset(5), String::new()).unwrap().unwrap();
        membership.reset("new".into());
        join_and_read(&mut membership);
        membership.end_commit(&"old".into(), &commit, true);
        assert_eq!(membership.uncommitted(), [(key, Offset(5))]);
        assert!(!membership.has_commits_under_way());
    }
}
