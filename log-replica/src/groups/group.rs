//! One group: its members, who owns each partition, and its offsets.
//!
//! A partition has one owner at most. It goes to the next only once that one has released it, or has
//! been removed. Each change is made here at once and leaves a record, and nobody hears of it before
//! that record is committed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use log_core::Position;
use log_segment::{Error, ErrorKind, Result};

use super::assignor::assign;
use super::coordinator::{Now, Round};
use super::messages::{
    Assignment, Commit, Committed, Grant, Heartbeat, Join, MemberId, Reply, Subscribed,
};
use super::records::{Header, Member, Part, Record, Stored, Subscription};
use crate::protocol::{Bug, RequestId};
use crate::topics::rebuild::is_recovered_between;
use crate::topics::{LogKey, TopicId};

const EXPIRE_AFTER: Duration = Duration::from_secs(30 * 86_400);

/// How long a member whose connection has ended has to show that it is still there.
const RECONNECT_GRACE: Duration = Duration::from_millis(250);

/// A heartbeat that waits for its answer.
struct Waiting {
    request: RequestId,
    known_epoch: u64,
    until: Duration,
}

/// A member, with what only this coordinator knows of it.
struct Session {
    member: Member,
    expires_at: Duration,
    /// Since when it has had a partition to give up.
    revoked_at: Option<Duration>,
    /// The newest connection that a heartbeat of its has come on. A late one may come on an older.
    connection: Option<u64>,
    waiting: Option<Waiting>,
}

impl Session {
    fn new(member: Member, now: Duration) -> Self {
        let revoked_at = member.owned.values().any(|grant| grant.is_revoked).then_some(now);
        let expires_at = now + member.timeouts.session;
        Self { member, expires_at, revoked_at, connection: None, waiting: None }
    }

    /// Whether it has kept a revoked partition for too long. It leaves by itself after one handler
    /// timeout, unless it keeps committing.
    fn is_overdue(&self, now: Duration) -> bool {
        self.revoked_at.is_some_and(|at| at + 2 * self.member.timeouts.handler <= now)
    }
}

/// What a group counts for against the limits on all groups together.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    pub members: usize,
    pub partitions: usize,
    pub metadata: usize,
}

/// A copy of a group, for an operator.
#[derive(Clone, Debug)]
pub struct Overview {
    pub name: Arc<str>,
    pub topics: BTreeMap<TopicId, String>,
    pub members: Vec<(MemberId, BTreeSet<TopicId>)>,
    pub owners: BTreeMap<LogKey, MemberId>,
    pub offsets: BTreeMap<LogKey, Committed>,
}

pub(super) struct Group {
    name: Arc<str>,
    header: Header,
    topics: BTreeMap<TopicId, Subscription>,
    sessions: BTreeMap<MemberId, Session>,
    offsets: BTreeMap<LogKey, Committed>,
    metadata_bytes: usize,
    owners: BTreeMap<LogKey, MemberId>,
    /// Who should own each partition. It is not stored, since the owners are nearly as good a start.
    target: BTreeMap<LogKey, MemberId>,
    is_target_stale: bool,
    /// Whether the owners may be able to get closer to the target.
    may_converge: bool,
    bug: Option<Bug>,
}

fn conflict<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::Conflict, message))
}

impl Group {
    pub fn new(name: Arc<str>, stored: Stored, now: Duration, bug: Option<Bug>) -> Self {
        let Stored { header, topics, members, offsets } = stored;
        let mut header = header.unwrap_or(Header { epoch: 0, expire_after: EXPIRE_AFTER });
        header.epoch = members.values().map(|it| it.epoch).fold(header.epoch, u64::max);
        let (mut owners, mut target) = (BTreeMap::new(), BTreeMap::new());
        for (id, member) in &members {
            for (&key, grant) in &member.owned {
                owners.insert(key, id.clone());
                target.extend((!grant.is_revoked).then(|| (key, id.clone())));
            }
        }
        Self {
            name,
            header,
            topics,
            sessions: members.into_iter().map(|(id, it)| (id, Session::new(it, now))).collect(),
            metadata_bytes: offsets.values().map(|it| it.metadata.len()).sum(),
            offsets,
            owners,
            target,
            is_target_stale: true,
            may_converge: true,
            bug,
        }
    }

    pub fn size(&self) -> Size {
        let partitions = self.topics.values().map(|it| it.partitions as usize).sum();
        Size { members: self.sessions.len(), partitions, metadata: self.metadata_bytes }
    }

    /// Whether nothing is left of it.
    pub fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.sessions.is_empty()
    }

    pub fn has_member(&self, id: &str) -> bool {
        self.sessions.contains_key(id)
    }

    pub fn has_topic(&self, id: TopicId) -> bool {
        self.topics.contains_key(&id)
    }

    pub fn topic_ids(&self) -> impl Iterator<Item = TopicId> {
        self.topics.keys().copied()
    }

    /// The names of the topics that a member reads, or without one of all the group's.
    pub fn topic_names(&self, member: Option<&MemberId>) -> impl Iterator<Item = &str> {
        let read = member.and_then(|id| self.sessions.get(id)).map(|it| &it.member.topics);
        let topics =
            self.topics.iter().filter(move |(id, _)| read.is_none_or(|it| it.contains(id)));
        topics.map(|(_, it)| it.name.as_str())
    }

    /// Where it goes on in a partition. Without an offset that is the very start.
    pub fn position(&self, key: LogKey) -> Position {
        self.offsets.get(&key).map(|it| it.position).unwrap_or_default()
    }

    pub fn overview(&self) -> Overview {
        let members = self.sessions.iter().map(|(id, it)| (id.clone(), it.member.topics.clone()));
        Overview {
            name: self.name.clone(),
            topics: self.topics.iter().map(|(&id, it)| (id, it.name.clone())).collect(),
            members: members.collect(),
            owners: self.owners.clone(),
            offsets: self.offsets.clone(),
        }
    }

    fn save_header(&self, out: &mut Round) {
        out.records.push(Record::put(&self.name, Part::Header, &self.header));
    }

    /// Stores a member that has changed, under the group's current epoch.
    fn save_member(&mut self, id: &MemberId, out: &mut Round) {
        let Some(Session { member, .. }) = self.sessions.get_mut(id) else { return };
        member.epoch = self.header.epoch;
        out.records.push(Record::put(&self.name, Part::Member(id.clone()), member));
    }

    fn set_offset(&mut self, key: LogKey, committed: Committed, out: &mut Round) {
        out.records.push(Record::put(&self.name, Part::Offset(key), &committed));
        self.metadata_bytes += committed.metadata.len();
        self.metadata_bytes -=
            self.offsets.insert(key, committed).map_or(0, |it| it.metadata.len());
    }

    fn subscribe(&mut self, topic: &Subscribed, unused_since: Option<i64>, out: &mut Round) {
        let name = topic.name.clone();
        let known = self.topics.get(&topic.id).map_or(0, |it| it.partitions);
        let new = Subscription { name, unused_since, partitions: topic.partitions.max(known) };
        out.records.push(Record::put(&self.name, Part::Subscription(topic.id), &new));
        self.topics.insert(topic.id, new);
        // A topic that was made again shares nothing with the one before.
        self.forget(out, |id, old| id != topic.id && old.name == topic.name);
    }

    fn set_offsets(&mut self, topic: &Subscribed, out: &mut Round) {
        for &(index, position) in &topic.offsets {
            self.set_offset(
                topic.id.log(index),
                Committed { position, ..Committed::default() },
                out,
            );
        }
    }

    /// Drops the chosen topics that no member reads, with their offsets. With the last goes the group.
    fn forget(
        &mut self,
        out: &mut Round,
        mut is_chosen: impl FnMut(TopicId, &Subscription) -> bool,
    ) {
        let unused = self.topics.iter().filter(|(_, it)| it.unused_since.is_some());
        let chosen: Vec<_> =
            unused.filter(|(id, it)| is_chosen(**id, it)).map(|it| *it.0).collect();
        for id in chosen {
            for key in Vec::from_iter(self.offsets.range(id.logs()).map(|(key, _)| *key)) {
                self.metadata_bytes -= self.offsets.remove(&key).map_or(0, |it| it.metadata.len());
                out.records.push(Record::delete(&self.name, Part::Offset(key)));
            }
            self.topics.remove(&id);
            out.records.push(Record::delete(&self.name, Part::Subscription(id)));
            out.records.extend(self.is_empty().then(|| Record::delete(&self.name, Part::Header)));
        }
    }

    /// Adds a member, unless this is a repeat. Its [heartbeat](Self::heartbeat) must follow.
    pub fn join(&mut self, now: Now, join: Join, out: &mut Round) {
        if self.has_member(&join.member) {
            return;
        }
        self.header.expire_after = join.expire_after.unwrap_or(self.header.expire_after);
        self.header.epoch += 1;
        self.save_header(out);
        for topic in &join.topics {
            let is_new = !self.has_topic(topic.id);
            self.subscribe(topic, None, out);
            if is_new {
                self.set_offsets(topic, out);
            }
        }
        let (topics, timeouts) = (join.topics.iter().map(|it| it.id).collect(), join.timeouts);
        let member = Member { epoch: 0, topics, timeouts, owned: BTreeMap::new() };
        self.sessions.insert(join.member.clone(), Session::new(member, now.elapsed));
        self.save_member(&join.member, out);
        self.is_target_stale = true;
    }

    /// The answer comes from [`Self::settle`].
    pub fn heartbeat(
        &mut self,
        now: Now,
        (request, connection): (RequestId, u64),
        heartbeat: Heartbeat,
        out: &mut Round,
    ) {
        // The member knows of an epoch that was never stored, if a forced recovery has lost it.
        if self.sessions.get(&heartbeat.member).is_some_and(|it| it.member.epoch < heartbeat.epoch)
        {
            self.remove(now, &heartbeat.member, out);
        }
        let now = now.elapsed;
        // One that is overdue may still hold a lease, so it is not removed before that has run out.
        let session = self.sessions.get_mut(&heartbeat.member).filter(|it| !it.is_overdue(now));
        let Some(session) = session else {
            return out.replies.push((request, Ok(Reply::NotAMember)));
        };
        let Member { owned, timeouts, .. } = &mut session.member;
        (session.expires_at, session.connection) =
            (now + timeouts.session, session.connection.max(Some(connection)));
        let until = if heartbeat.waits { now + timeouts.hold() } else { now };
        let waiting = Waiting { request, known_epoch: heartbeat.epoch, until };
        out.replies
            .extend(session.waiting.replace(waiting).map(|it| (it.request, Ok(Reply::Done))));

        let before = owned.len();
        for (key, epoch) in heartbeat.released {
            if owned.get(&key).is_some_and(|grant| grant.epoch == epoch) {
                owned.remove(&key);
                self.owners.remove(&key);
            }
        }
        if owned.len() < before {
            session.revoked_at = owned.values().any(|grant| grant.is_revoked).then_some(now);
            (self.header.epoch, self.may_converge) = (self.header.epoch + 1, true);
            self.save_member(&heartbeat.member, out);
        }
    }

    pub fn commit(&mut self, id: &MemberId, commits: Vec<Commit>, out: &mut Round) -> Result<()> {
        let Some(session) = self.sessions.get(id) else {
            return conflict(format!(
                "nothing was committed: this member has left the group {:?} or has timed out, and \
                 has lost its partitions",
                self.name
            ));
        };
        for &Commit { key, epoch, .. } in &commits {
            let cause = match session.member.owned.get(&key) {
                _ if self.bug == Some(Bug::CommitWithoutGrant) => continue,
                Some(grant) if grant.epoch == epoch => continue,
                Some(grant) => {
                    format!("has been this member's since epoch {}, not {epoch}", grant.epoch)
                }
                None => "is not this member's".into(),
            };
            let topic = self.topics.get(&key.topic).map_or("?", |it| &it.name);
            return conflict(format!("nothing was committed: {topic}/{} {cause}", key.index));
        }
        for Commit { key, committed, .. } in commits {
            let (old, new) = (self.position(key), committed.position);
            // A commit that was overtaken must not undo a later one. Only a recovery goes back.
            if is_recovered_between(old.epoch, new.epoch)
                || new.offset >= old.offset && !is_recovered_between(new.epoch, old.epoch)
            {
                self.set_offset(key, committed, out);
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, now: Now, id: &MemberId, out: &mut Round) {
        let Some(Session { member, waiting, .. }) = self.sessions.remove(id) else { return };
        out.replies.extend(waiting.map(|it| (it.request, Ok(Reply::NotAMember))));
        member.owned.keys().for_each(|key| drop(self.owners.remove(key)));
        self.save_header(out);
        out.records.push(Record::delete(&self.name, Part::Member(id.clone())));
        self.is_target_stale = true;
        self.note_unused(now, out);
    }

    /// Starts the clock on the topics that no member reads any more.
    fn note_unused(&mut self, now: Now, out: &mut Round) {
        for (&id, topic) in self.topics.iter_mut().filter(|(_, it)| it.unused_since.is_none()) {
            if !self.sessions.values().any(|it| it.member.topics.contains(&id)) {
                topic.unused_since = Some(now.unix_millis);
                out.records.push(Record::put(&self.name, Part::Subscription(id), topic));
            }
        }
    }

    fn require_no_members(&self, what: &str) -> Result<()> {
        let Some(first) = self.sessions.keys().next() else { return Ok(()) };
        let more = match self.sessions.len() - 1 {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        conflict(format!(
            "the group {:?} cannot be {what} while it has members: stop {first:?}{more} first",
            self.name
        ))
    }

    pub fn reset(&mut self, now: Now, topic: &Subscribed, out: &mut Round) -> Result<()> {
        self.require_no_members("reset")?;
        self.save_header(out);
        self.subscribe(topic, Some(now.unix_millis), out);
        self.set_offsets(topic, out);
        Ok(())
    }

    pub fn delete(&mut self, now: Now, out: &mut Round) -> Result<()> {
        self.require_no_members("deleted")?;
        self.note_unused(now, out);
        self.forget(out, |_, _| true);
        Ok(())
    }

    /// Drops the offsets of the topics that no member has read for too long. The clock may have
    /// jumped, so some of that time must have passed under this coordinator, which is `running`.
    pub fn expire(&mut self, now: Now, running: Duration, out: &mut Round) {
        self.note_unused(now, out);
        let (group, after) = (self.name.clone(), self.header.expire_after);
        let is_due = |since: i64| {
            u128::try_from(now.unix_millis.saturating_sub(since))
                .is_ok_and(|it| it >= after.as_millis())
                && running >= after.min(Duration::from_secs(600))
        };
        self.forget(out, |_, topic| {
            let has_expired = topic.unused_since.is_some_and(is_due);
            if has_expired {
                let (name, seconds) = (&topic.name, after.as_secs());
                tracing::warn!(
                    "the group {group:?} has not read {name} for {seconds} s: its offsets expire"
                );
            }
            has_expired
        });
    }

    /// Takes how many partitions each topic has. Returns whether one has gained some.
    pub fn on_partitions(&mut self, count: impl Fn(TopicId) -> u32) -> bool {
        for (&id, topic) in self.topics.iter_mut().filter(|(id, it)| count(**id) > it.partitions) {
            (topic.partitions, self.is_target_stale) = (count(id), true);
        }
        self.is_target_stale
    }

    /// A process that ends closes its connections, so its members need not be waited for.
    pub fn on_disconnected(&mut self, now: Duration, connection: u64) {
        for session in self.sessions.values_mut().filter(|it| it.connection == Some(connection)) {
            session.expires_at = session.expires_at.min(now + RECONNECT_GRACE);
        }
    }

    /// Removes the members that have timed out. Time in which the coordinator itself was `stalled`
    /// does not count against them.
    pub fn tick(&mut self, now: Now, stalled: Duration, out: &mut Round) {
        let mut late = Vec::new();
        for (id, session) in &mut self.sessions {
            session.expires_at += stalled;
            if session.expires_at <= now.elapsed {
                let why = match session.is_overdue(now.elapsed) {
                    true => "it does not give up a partition",
                    false => "its heartbeats have stopped",
                };
                late.push((id.clone(), why));
            }
        }
        for (id, why) in late {
            tracing::info!("the group {:?} drops its member {id:?}: {why}", self.name);
            self.remove(now, &id, out);
        }
    }

    /// Takes the owners a step towards the target, and answers the heartbeats that are due.
    pub fn settle(&mut self, now: Duration, out: &mut Round) {
        if std::mem::take(&mut self.is_target_stale) {
            self.retarget();
        }
        if std::mem::take(&mut self.may_converge) {
            self.converge(now, out);
        }
        for Session { member, waiting, .. } in self.sessions.values_mut() {
            let is_due = |it: &mut Waiting| it.known_epoch != member.epoch || it.until <= now;
            let Some(Waiting { request, known_epoch, .. }) = waiting.take_if(is_due) else {
                continue;
            };
            let grant = |(&key, &grant): (&LogKey, &Grant)| {
                (key, grant, self.offsets.get(&key).filter(|_| grant.epoch > known_epoch).cloned())
            };
            let reply = match known_epoch == member.epoch {
                true => Reply::Done,
                false => Reply::Assignment(Assignment {
                    epoch: member.epoch,
                    grants: member.owned.iter().map(grant).collect(),
                }),
            };
            out.replies.push((request, Ok(reply)));
        }
    }

    fn retarget(&mut self) {
        let ids: Vec<_> = self.sessions.keys().collect();
        let read: Vec<_> = self.sessions.values().map(|it| &it.member.topics).collect();
        let topics = self.topics.iter().map(|(&id, it)| (id, it.partitions)).collect();
        let kept =
            self.target.iter().filter_map(|(&key, id)| Some((key, ids.binary_search(&id).ok()?)));
        // Those that a member does not own yet can move at no cost, so they come last.
        let mut kept: Vec<_> = kept.collect();
        kept.sort_by_key(|&(key, member)| self.owners.get(&key) != Some(ids[member]));
        let target = assign(&read, &topics, kept.into_iter());
        self.target = target.into_iter().map(|(key, member)| (key, ids[member].clone())).collect();
        self.may_converge = true;
    }

    fn converge(&mut self, now: Duration, out: &mut Round) {
        let (epoch, mut changed) = (self.header.epoch + 1, BTreeSet::new());
        for (id, session) in &mut self.sessions {
            for (key, grant) in &mut session.member.owned {
                if !grant.is_revoked && self.target.get(key) != Some(id) {
                    grant.is_revoked = true;
                    session.revoked_at.get_or_insert(now);
                    changed.insert(id.clone());
                    if self.bug == Some(Bug::GrantBeforeRelease) {
                        self.owners.remove(key);
                    }
                }
            }
        }
        for (&key, id) in &self.target {
            if let Some(session) =
                self.sessions.get_mut(id).filter(|_| !self.owners.contains_key(&key))
            {
                session.member.owned.insert(key, Grant { epoch, is_revoked: false });
                self.owners.insert(key, id.clone());
                changed.insert(id.clone());
            }
        }
        for id in &changed {
            self.header.epoch = epoch;
            self.save_member(id, out);
        }
    }
}
