//! The members of one group that use tidelog's own client, and which of them owns each partition.
//!
//! A partition has one owner at most. It goes to the next only once that one has released it, or has
//! been removed. Each change is made here at once and leaves a record, and nobody hears of it before
//! that record is committed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use log_segment::{Error, ErrorKind, Result};

use super::assignor::assign;
use super::coordinator::{Now, Round};
use super::messages::{Assignment, Commit, Grant, Heartbeat, Join, MemberId, Reply};
use super::offsets::Offsets;
use super::records::{Header, Member, Part, Record};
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

pub(super) struct Sessions {
    name: Arc<str>,
    header: Header,
    is_header_stored: bool,
    sessions: BTreeMap<MemberId, Session>,
    owners: BTreeMap<LogKey, MemberId>,
    /// Who should own each partition. It is not stored, since the owners are nearly as good a start.
    target: BTreeMap<LogKey, MemberId>,
    is_target_stale: bool,
    /// Whether the owners may be able to get closer to the target.
    may_converge: bool,
    bug: Option<Bug>,
}

pub(super) fn conflict<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::Conflict, message))
}

impl Sessions {
    pub fn new(
        name: Arc<str>,
        header: Option<Header>,
        members: BTreeMap<MemberId, Member>,
        now: Duration,
        bug: Option<Bug>,
    ) -> Self {
        let is_header_stored = header.is_some();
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
            is_header_stored,
            sessions: members.into_iter().map(|(id, it)| (id, Session::new(it, now))).collect(),
            owners,
            target,
            is_target_stale: true,
            may_converge: true,
            bug,
        }
    }

    pub fn len(&self) -> usize {
        self.sessions.len()
    }

    /// Each member, with the topics that it reads.
    pub fn members(&self) -> impl Iterator<Item = (&MemberId, &BTreeSet<TopicId>)> {
        self.sessions.iter().map(|(id, it)| (id, &it.member.topics))
    }

    /// The topics that a member reads, if it is one.
    pub fn topics_of(&self, id: &str) -> Option<&BTreeSet<TopicId>> {
        self.sessions.get(id).map(|it| &it.member.topics)
    }

    pub fn reads(&self, id: TopicId) -> bool {
        self.sessions.values().any(|it| it.member.topics.contains(&id))
    }

    pub fn owners(&self) -> &BTreeMap<LogKey, MemberId> {
        &self.owners
    }

    /// How long the group keeps the offsets of a topic that no member reads.
    pub fn expire_after(&self) -> Duration {
        self.header.expire_after
    }

    pub fn save_header(&mut self, out: &mut Round) {
        self.is_header_stored = true;
        out.records.push(Record::put(&self.name, Part::Header, &self.header));
    }

    pub fn delete_header(&mut self, out: &mut Round) {
        if std::mem::take(&mut self.is_header_stored) {
            out.records.push(Record::delete(&self.name, Part::Header));
        }
    }

    /// Stores a member that has changed, under the group's current epoch.
    fn save_member(&mut self, id: &MemberId, out: &mut Round) {
        let Some(Session { member, .. }) = self.sessions.get_mut(id) else { return };
        member.epoch = self.header.epoch;
        out.records.push(Record::put(&self.name, Part::Member(id.clone()), member));
    }

    /// Adds a member, unless this is a repeat. Its [heartbeat](Self::heartbeat) must follow.
    pub fn join(&mut self, now: Now, join: Join, offsets: &mut Offsets, out: &mut Round) {
        if self.sessions.contains_key(&join.member) {
            return;
        }
        self.header.expire_after = join.expire_after.unwrap_or(self.header.expire_after);
        self.header.epoch += 1;
        self.save_header(out);
        for topic in &join.topics {
            let is_new = !offsets.has_topic(topic.id);
            offsets.subscribe(topic, None, out);
            if is_new {
                offsets.reset(topic, out);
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
        offsets: &mut Offsets,
        out: &mut Round,
    ) {
        // The member knows of an epoch that was never stored, if a forced recovery has lost it.
        if self.sessions.get(&heartbeat.member).is_some_and(|it| it.member.epoch < heartbeat.epoch)
        {
            self.remove(now, &heartbeat.member, offsets, out);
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

    pub fn commit(
        &self,
        id: &MemberId,
        commits: Vec<Commit>,
        offsets: &mut Offsets,
        out: &mut Round,
    ) -> Result<()> {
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
            let topic = offsets.name_of(key.topic).unwrap_or("?");
            return conflict(format!("nothing was committed: {topic}/{} {cause}", key.index));
        }
        for Commit { key, committed, .. } in commits {
            let (old, new) = (offsets.position(key), committed.position);
            // A commit that was overtaken must not undo a later one. Only a recovery goes back.
            if is_recovered_between(old.epoch, new.epoch)
                || new.offset >= old.offset && !is_recovered_between(new.epoch, old.epoch)
            {
                offsets.set(key, committed.into(), out);
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, now: Now, id: &MemberId, offsets: &mut Offsets, out: &mut Round) {
        let Some(Session { member, waiting, .. }) = self.sessions.remove(id) else { return };
        out.replies.extend(waiting.map(|it| (it.request, Ok(Reply::NotAMember))));
        member.owned.keys().for_each(|key| drop(self.owners.remove(key)));
        self.save_header(out);
        out.records.push(Record::delete(&self.name, Part::Member(id.clone())));
        self.is_target_stale = true;
        offsets.note_unused(now, |id, _| self.reads(id), out);
    }

    /// A topic has gained partitions.
    pub fn on_partitions(&mut self) {
        self.is_target_stale = true;
    }

    /// A process that ends closes its connections, so its members need not be waited for.
    pub fn on_disconnected(&mut self, now: Duration, connection: u64) {
        for session in self.sessions.values_mut().filter(|it| it.connection == Some(connection)) {
            session.expires_at = session.expires_at.min(now + RECONNECT_GRACE);
        }
    }

    /// Removes the members that have timed out. Time in which the coordinator itself was `stalled`
    /// does not count against them.
    pub fn tick(&mut self, now: Now, stalled: Duration, offsets: &mut Offsets, out: &mut Round) {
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
            self.remove(now, &id, offsets, out);
        }
    }

    /// Takes the owners a step towards the target, and answers the heartbeats that are due.
    pub fn settle(&mut self, now: Duration, offsets: &Offsets, out: &mut Round) {
        if std::mem::take(&mut self.is_target_stale) {
            self.retarget(offsets);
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
                let stored = offsets.get(key).filter(|_| grant.epoch > known_epoch);
                (key, grant, stored.map(|it| it.committed.clone()))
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

    fn retarget(&mut self, offsets: &Offsets) {
        let ids: Vec<_> = self.sessions.keys().collect();
        let read: Vec<_> = self.sessions.values().map(|it| &it.member.topics).collect();
        let topics = offsets.topics().map(|(id, it)| (id, it.partitions)).collect();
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
