//! Every group of a cluster, on the node that leads their topic.
//!
//! Its driver gives it requests and ticks, and takes one [`Round`] at a time. It appends the round's
//! records, or without any has its leadership confirmed, and only then gives the round's replies. If
//! that fails, it drops the coordinator, and a new one starts from what the topic holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use log_core::Position;
use log_segment::{Error, ErrorKind, Result};

use super::group::{Group, Overview, Size};
use super::kafka::{self, Context, Directory, GroupError, Rights};
use super::messages::{
    Heartbeat, MAX_GROUPS, MAX_MEMBERS, MAX_MEMBERS_IN_ALL, MAX_METADATA, MAX_METADATA_IN_ALL,
    MAX_OFFSETS_IN_ALL, MAX_TOPICS, Reply, Request, Subscribed, check_name, invalid, not_permitted,
};
use super::records::{Record, Snapshot, Stored};
use crate::protocol::{Bug, RequestId};
use crate::topics::{LogKey, TopicId};

/// How often members' timeouts are looked at, and how often groups' expiry.
const TICK: Duration = Duration::from_millis(25);
const SWEEP: Duration = Duration::from_secs(1);

/// A tick that is later than this shows that the coordinator's own process has stood still.
const STALL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// By a clock that never goes back.
    pub elapsed: Duration,
    pub unix_millis: i64,
}

/// Records to commit in order, and the answers that may be given afterwards.
#[derive(Debug, Default)]
pub struct Round {
    pub records: Vec<Record>,
    pub replies: Vec<(RequestId, Result<Reply>)>,
    pub kafka_replies: Vec<(RequestId, Result<kafka::Reply, GroupError>)>,
}

pub struct GroupCoordinator {
    groups: BTreeMap<Arc<str>, Group>,
    /// Those with members.
    active: BTreeSet<Arc<str>>,
    /// Those that may have partitions to move or heartbeats to answer.
    unsettled: BTreeSet<Arc<str>>,
    size: Size,
    directory: Arc<Directory>,
    max_member_bytes: usize,
    round: Round,
    started: Duration,
    tick_at: Duration,
    sweep_at: Duration,
    bug: Option<Bug>,
}

fn check_limit(count: usize, limit: usize, whole: &str, what: &str) -> Result<()> {
    match count <= limit {
        true => Ok(()),
        false => {
            Err(Error::new(ErrorKind::TooLarge, format!("{whole} has at most {limit} {what}")))
        }
    }
}

impl GroupCoordinator {
    /// `snapshot` must have all that the topic has committed. `partitions` is as for
    /// [`Self::handle_partitions`], and `bug` is for the simulator.
    pub fn new(
        now: Duration,
        snapshot: Snapshot,
        partitions: impl Fn(TopicId) -> u32,
        bug: Option<Bug>,
    ) -> Self {
        let mut this = Self {
            groups: BTreeMap::new(),
            active: BTreeSet::new(),
            unsettled: BTreeSet::new(),
            size: Size::default(),
            directory: Arc::default(),
            max_member_bytes: kafka::MAX_MEMBER_BYTES,
            round: Round::default(),
            started: now,
            tick_at: now,
            sweep_at: now,
            bug,
        };
        for (name, stored) in snapshot.0 {
            this.with_group(now, &name, |group, _| {
                *group = Group::new(name.clone(), stored, now, bug)
            });
        }
        this.handle_partitions(now, partitions);
        this
    }

    /// Works on a group, which is made for that if need be, and dropped if it is left empty.
    fn with_group<T>(
        &mut self,
        now: Duration,
        name: &Arc<str>,
        work: impl FnOnce(&mut Group, &mut Round) -> T,
    ) -> T {
        let new = || Group::new(name.clone(), Stored::default(), now, self.bug);
        let group = self.groups.entry(name.clone()).or_insert_with(new);
        let (before, output, after) = (group.size(), work(group, &mut self.round), group.size());
        self.size = Size {
            members: self.size.members + after.members - before.members,
            partitions: self.size.partitions + after.partitions - before.partitions,
            metadata: self.size.metadata + after.metadata - before.metadata,
            member_bytes: self.size.member_bytes + after.member_bytes - before.member_bytes,
        };
        if group.is_empty() {
            group.finish(&mut self.round);
            self.groups.remove(name);
        }
        if after.members != before.members {
            if self.active.is_empty() {
                self.tick_at = now + TICK;
            }
            self.unsettled.insert(name.clone());
            match after.members {
                0 => self.active.remove(name),
                _ => self.active.insert(name.clone()),
            };
        }
        output
    }

    /// `connection` is the one that the request came on, and `may_read` checks its caller's right
    /// to read a topic.
    pub fn handle_request(
        &mut self,
        now: Now,
        (id, connection): (RequestId, u64),
        name: &str,
        request: Request,
        may_read: impl Fn(&str) -> Result<()>,
    ) {
        if let Err(error) = self.check(name, &request, may_read) {
            return self.round.replies.push((id, Err(error)));
        }
        let name = name.into();
        if matches!(request, Request::Join(_) | Request::Heartbeat(_)) {
            self.unsettled.insert(Arc::clone(&name));
        }
        self.with_group(now.elapsed, &name, |group, out| {
            group.handle_request(now, (id, connection), request, out);
        });
    }

    /// The coordinator must have had [the topics](Self::handle_topics) by now.
    pub fn handle_kafka_request(
        &mut self,
        now: Now,
        id: RequestId,
        name: &str,
        request: kafka::Request,
        rights: Rights,
    ) {
        if let Err(error) = kafka::check_group_name(name) {
            return self.round.kafka_replies.push((id, Err(error)));
        }
        let has_room = self.groups.len() < MAX_GROUPS || self.groups.contains_key(name);
        self.with_context(now, &name.into(), |group, context| {
            context.has_room_for_group = has_room;
            if let Some(reply) =
                group.handle_kafka_request(id, request, rights, context).transpose()
            {
                context.out.kafka_replies.push((id, reply));
            }
        });
    }

    fn with_context(
        &mut self,
        now: Now,
        name: &Arc<str>,
        work: impl FnOnce(&mut Group, &mut Context),
    ) {
        let (directory, used, max_member_bytes) =
            (self.directory.clone(), self.size, self.max_member_bytes);
        self.with_group(now.elapsed, name, |group, out| {
            let directory = &*directory;
            work(
                group,
                &mut Context {
                    now,
                    directory,
                    used,
                    max_member_bytes,
                    has_room_for_group: true,
                    out,
                },
            );
        });
    }

    /// Takes the largest entry that the groups' topic accepts, which a member's record must fit.
    pub fn limit_records(&mut self, entry_bytes: usize) {
        self.max_member_bytes = kafka::MAX_MEMBER_BYTES.min(entry_bytes / 2);
    }

    /// Takes the cluster's topics, for Kafka's members. They must be no older than any that an
    /// earlier coordinator knew, or a deleted topic could displace the offsets of its successor.
    pub fn handle_topics(&mut self, now: Now, directory: Directory) {
        let Some(directory) = directory.after(&self.directory) else { return };
        self.directory = directory.into();
        for name in self.active.clone() {
            self.with_context(now, &name, Group::follow_topics);
        }
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    /// The groups, as Kafka's clients see them.
    pub fn kafka_view<'a>(&'a self, rights: Rights<'a>) -> kafka::View<'a> {
        kafka::View::new(&self.groups, &self.directory, rights)
    }

    /// Whether a group has another topic under the name of one of these.
    pub fn has_namesake(&self, group: &str, topics: &[Subscribed]) -> bool {
        let mut known = self.groups.get(group).into_iter().flat_map(|it| it.offsets().topics());
        let ids = BTreeMap::from_iter(topics.iter().map(|it| (&it.name, it.id)));
        known.any(|(id, it)| ids.get(&it.name).is_some_and(|asked| *asked != id))
    }

    /// Checks the caller's rights and the limits.
    fn check(
        &self,
        name: &str,
        request: &Request,
        may_read: impl Fn(&str) -> Result<()>,
    ) -> Result<()> {
        check_name("group", name)?;
        let group = self.groups.get(name);
        let member = match request {
            Request::Heartbeat(Heartbeat { member, .. })
            | Request::Commit(member, _)
            | Request::Leave(member) => Some(member),
            _ => None,
        };
        // One that is no member any more is told so, whatever the group reads by now.
        let guarded = group.filter(|it| member.is_none_or(|id| it.has_member(id)));
        if !guarded.iter().flat_map(|it| it.guarded_names(member)).all(|it| may_read(it).is_ok()) {
            return not_permitted();
        }
        match request {
            Request::Join(join) if !group.is_some_and(|it| it.has_member(&join.member)) => {
                check_name("member", &join.member)?;
                join.timeouts.check()?;
                group.map_or(Ok(()), Group::require_no_kafka_members)?;
                let members = group.map_or(0, |it| it.size().members);
                check_limit(members + 1, MAX_MEMBERS, "a group", "members")?;
                check_limit(
                    self.size.members + 1,
                    MAX_MEMBERS_IN_ALL,
                    "a cluster",
                    "members of groups",
                )?;
                self.check_topics(group, &join.topics, may_read)
            }
            Request::Reset(topic) => {
                self.check_topics(group, std::slice::from_ref(topic), may_read)
            }
            Request::Commit(_, commits) => {
                let lengths = || commits.iter().map(|it| it.committed.metadata.len());
                check_limit(
                    lengths().max().unwrap_or(0),
                    MAX_METADATA,
                    "a commit",
                    "bytes of metadata",
                )?;
                match lengths().sum() {
                    0 => Ok(()),
                    more => check_limit(
                        self.size.metadata + more,
                        MAX_METADATA_IN_ALL,
                        "a cluster",
                        "bytes of commits' metadata",
                    ),
                }
            }
            _ => Ok(()),
        }
    }

    fn check_topics(
        &self,
        group: Option<&Group>,
        topics: &[Subscribed],
        may_read: impl Fn(&str) -> Result<()>,
    ) -> Result<()> {
        if topics.is_empty() {
            return invalid("a consumer needs at least one topic".into());
        }
        for Subscribed { name, partitions, offsets, .. } in topics {
            may_read(name)?;
            for (index, _) in offsets {
                crate::topics::admin::check_index(name, *index, *partitions)?;
            }
        }
        let new = || {
            topics.iter().filter(|it| !group.is_some_and(|group| group.offsets().has_topic(it.id)))
        };
        let mut names = BTreeSet::from_iter(group.iter().flat_map(|it| it.offsets().live_names()));
        // Kafka's members may have brought in more, and those can still be reset.
        let kept = names.len();
        names.extend(topics.iter().map(|it| it.name.as_str()));
        if names.len() > kept {
            check_limit(names.len(), MAX_TOPICS, "a group", "topics")?;
        }
        let groups = self.groups.len() + usize::from(group.is_none());
        check_limit(groups, MAX_GROUPS, "a cluster", "groups: delete some")?;
        match new().map(|it| it.partitions as usize).sum() {
            0 => Ok(()),
            more => check_limit(
                self.size.partitions + more,
                MAX_OFFSETS_IN_ALL,
                "a cluster",
                "offsets of groups: delete some groups",
            ),
        }
    }

    /// Replies once all that can be seen of the groups now is committed, under a confirmed leader.
    pub fn handle_barrier(&mut self, id: RequestId) {
        self.round.replies.push((id, Ok(Reply::Done)));
    }

    /// Takes the end of a connection that has carried heartbeats for a group.
    pub fn handle_disconnected(&mut self, now: Duration, name: &str, connection: u64) {
        self.groups.get_mut(name).into_iter().for_each(|it| it.on_disconnected(now, connection));
    }

    /// Takes how many partitions each topic has: none if it is unknown.
    pub fn handle_partitions(&mut self, now: Duration, count: impl Fn(TopicId) -> u32) {
        for name in Vec::from_iter(self.groups.keys().cloned()) {
            if self.with_group(now, &name, |group, _| group.on_partitions(&count)) {
                self.unsettled.insert(name);
            }
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Duration {
        if self.active.is_empty() { self.sweep_at } else { self.tick_at.min(self.sweep_at) }
    }

    pub fn handle_timeout(&mut self, now: Now) {
        if let Some(late) = now.elapsed.checked_sub(self.tick_at) {
            let stalled = if late > STALL { late } else { Duration::ZERO };
            self.tick_at = now.elapsed + TICK;
            for name in self.active.clone() {
                self.with_context(now, &name, |group, context| group.tick(stalled, context));
                self.unsettled.insert(name);
            }
        }
        if now.elapsed >= self.sweep_at {
            self.sweep_at = now.elapsed + SWEEP;
            let running = now.elapsed - self.started;
            for name in Vec::from_iter(self.groups.keys().cloned()) {
                self.with_context(now, &name, |group, context| group.expire(running, context));
            }
        }
    }

    /// What there is to commit and to answer. The round before must have ended.
    pub fn poll_round(&mut self, now: Duration) -> Option<Round> {
        for name in std::mem::take(&mut self.unsettled) {
            self.groups.get_mut(&name).into_iter().for_each(|it| it.settle(now, &mut self.round));
        }
        let Round { records, replies, kafka_replies } = &self.round;
        let is_empty = records.is_empty() && replies.is_empty() && kafka_replies.is_empty();
        (!is_empty).then(|| std::mem::take(&mut self.round))
    }

    pub fn has_members(&self, name: &str) -> bool {
        self.active.contains(name)
    }

    /// Each group's name, how many members it has, and its topics, if the caller may see it.
    pub fn list<'a>(
        &'a self,
        rights: Rights<'a>,
    ) -> impl Iterator<Item = (&'a str, usize, Vec<&'a str>)> {
        let groups = self.groups.iter().filter(move |(_, it)| it.guarded_names(None).all(rights));
        groups.map(|(name, it)| (&**name, it.member_ids().count(), it.offsets().names().collect()))
    }

    /// The topics of all groups.
    pub fn topics(&self) -> Vec<TopicId> {
        let topics = self.groups.values().flat_map(|it| it.offsets().topics());
        BTreeSet::from_iter(topics.map(|(id, _)| id)).into_iter().collect()
    }

    pub fn overview(&self, name: &str) -> Option<Overview> {
        self.groups.get(name).map(Group::overview)
    }

    /// For each of these partitions of a topic, the least epoch and the least offset of any group.
    /// Empty if no group has the topic.
    pub fn holds(&self, id: TopicId, indexes: std::ops::Range<u32>) -> Vec<Position> {
        let groups: Vec<_> =
            self.groups.values().map(Group::offsets).filter(|it| it.has_topic(id)).collect();
        let least = |key: LogKey| {
            let positions = groups.iter().map(|group| group.position(key));
            positions.reduce(|a, b| Position::new(a.epoch.min(b.epoch), a.offset.min(b.offset)))
        };
        indexes.map_while(|index| least(id.log(index))).collect()
    }
}
