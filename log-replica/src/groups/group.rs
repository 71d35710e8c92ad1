//! One group: its offsets, and its members.
//!
//! All members are of one kind: ours, or those of one of Kafka's two protocols. Each kind shares the
//! partitions in its own way, so two kinds together would read them twice. A group without members
//! takes any kind, and keeps its offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use log_segment::Result;

use super::coordinator::{Now, Round};
use super::kafka::{self, Context, GroupError, KafkaMembers, Rights};
use super::messages::{Committed, Heartbeat, MemberId, Reply, Request, Subscribed};
use super::offsets::Offsets;
use super::records::Stored;
use super::sessions::{Sessions, conflict};
use crate::protocol::{Bug, RequestId};
use crate::topics::{LogKey, TopicId};

/// How long Kafka's members leave a trace where they have committed nothing. Many of their tools
/// make up a group for each run.
const IDLE_LIFETIME: Duration = Duration::from_secs(600);

/// What a group counts for against the limits on all groups together.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    /// With the ids that have been given out for a join.
    pub members: usize,
    pub partitions: usize,
    pub metadata: usize,
    /// The records of Kafka's members.
    pub member_bytes: usize,
}

/// A copy of a group, for an operator.
#[derive(Clone, Debug)]
pub struct Overview {
    pub name: Arc<str>,
    pub topics: BTreeMap<TopicId, String>,
    /// The names that a caller must be allowed to read to see it.
    pub guarded: Vec<String>,
    pub members: Vec<(MemberId, BTreeSet<String>)>,
    pub owners: BTreeMap<LogKey, MemberId>,
    pub offsets: BTreeMap<LogKey, Committed>,
}

pub(super) struct Group {
    name: Arc<str>,
    offsets: Offsets,
    sessions: Sessions,
    kafka: KafkaMembers,
    /// Since when it has had neither members nor topics.
    idle_since: Option<Duration>,
}

impl Group {
    pub fn new(name: Arc<str>, stored: Stored, now: Duration, bug: Option<Bug>) -> Self {
        let Stored { header, topics, members, offsets, kafka, classic, consumers } = stored;
        Self {
            offsets: Offsets::new(name.clone(), topics, offsets),
            sessions: Sessions::new(name.clone(), header, members, now, bug),
            kafka: KafkaMembers::new(name.clone(), kafka, classic, consumers, now),
            name,
            idle_since: None,
        }
    }

    pub fn offsets(&self) -> &Offsets {
        &self.offsets
    }

    pub fn sessions(&self) -> &Sessions {
        &self.sessions
    }

    pub fn kafka(&self) -> &KafkaMembers {
        &self.kafka
    }

    pub fn size(&self) -> Size {
        Size {
            members: self.sessions.len() + self.kafka.places(),
            partitions: self.offsets.partitions(),
            metadata: self.offsets.metadata_bytes(),
            member_bytes: self.kafka.bytes(),
        }
    }

    /// Whether nothing is left of it.
    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty() && self.sessions.len() == 0 && !self.kafka.is_in_use()
    }

    /// Deletes the last record of a group that [is empty](Self::is_empty).
    pub fn finish(&mut self, out: &mut Round) {
        self.sessions.delete_header(out);
    }

    /// Whether this is a member that uses our own client.
    pub fn has_member(&self, id: &str) -> bool {
        self.sessions.topics_of(id).is_some()
    }

    pub fn member_ids(&self) -> impl Iterator<Item = &MemberId> {
        self.sessions.members().map(|(id, _)| id).chain(self.kafka.members().map(|(id, _)| id))
    }

    /// What a caller must be allowed to read: the topics of one of our members, or without one all
    /// that the group uses.
    pub fn guarded_names(&self, member: Option<&MemberId>) -> impl Iterator<Item = &str> {
        let read = member.and_then(|id| self.sessions.topics_of(id));
        let topics =
            self.offsets.topics().filter(move |(id, _)| read.is_none_or(|it| it.contains(id)));
        topics.map(|(_, it)| it.name.as_str()).chain(self.kafka.guarded_names())
    }

    pub fn overview(&self) -> Overview {
        let topics =
            BTreeMap::from_iter(self.offsets.topics().map(|(id, it)| (id, it.name.clone())));
        let names =
            |ids: &BTreeSet<_>| ids.iter().filter_map(|id| topics.get(id).cloned()).collect();
        let ours = self.sessions.members().map(|(id, read)| (id.clone(), names(read)));
        let kafkas = self.kafka.members().map(|(id, read)| (id.clone(), read.clone()));
        let mut members = Vec::from_iter(ours.chain(kafkas));
        members.sort();
        let mut owners = self.sessions.owners().clone();
        owners.extend(self.kafka.owners(&self.offsets));
        let offsets = topics.keys().flat_map(|&id| self.offsets.of_topic(id));
        Overview {
            name: self.name.clone(),
            guarded: self.guarded_names(None).map(String::from).collect(),
            members,
            owners,
            offsets: offsets.map(|(key, it)| (key, it.committed.clone())).collect(),
            topics,
        }
    }

    /// Takes a request of our own client, which has been checked.
    pub fn handle_request(
        &mut self,
        now: Now,
        from: (RequestId, u64),
        request: Request,
        out: &mut Round,
    ) {
        let Self { sessions, offsets, kafka, .. } = self;
        let done = match request {
            Request::Join(join) => {
                let member = join.member.clone();
                kafka.clear(out);
                sessions.join(now, join, offsets, out);
                let first = Heartbeat { member, epoch: 0, released: Vec::new(), waits: false };
                return sessions.heartbeat(now, from, first, offsets, out);
            }
            Request::Heartbeat(heartbeat) => {
                return sessions.heartbeat(now, from, heartbeat, offsets, out);
            }
            Request::Commit(member, commits) => sessions.commit(&member, commits, offsets, out),
            Request::Leave(member) => {
                sessions.remove(now, &member, offsets, out);
                Ok(())
            }
            Request::Reset(topic) => self.reset(now, &topic, out),
            Request::Delete => self.delete(now, out),
        };
        out.replies.push((from.0, done.map(|()| Reply::Done)));
    }

    /// Returns the reply, unless that comes later.
    pub fn handle_kafka_request(
        &mut self,
        id: RequestId,
        request: kafka::Request,
        rights: Rights,
        context: &mut Context,
    ) -> Result<Option<kafka::Reply>, GroupError> {
        match self.kafka.topics_of_sender(&request) {
            Some(topics) => kafka::require_rights(topics.iter().map(String::as_str), rights)?,
            None => kafka::require_rights(self.guarded_names(None), rights)?,
        }
        let exists = !self.is_empty();
        let Self { sessions, offsets, kafka, .. } = self;
        kafka.handle_request(
            id,
            request,
            kafka::Beside { sessions, offsets, exists, rights },
            context,
        )
    }

    pub fn require_no_kafka_members(&self) -> Result<()> {
        let Some((first, _)) = self.kafka.members().next() else { return Ok(()) };
        conflict(format!(
            "the group {:?} has members that use Kafka's protocol, such as {first:?}, and cannot \
             mix them with tidelog's own: stop them first, or use another group",
            self.name
        ))
    }

    fn require_no_members(&self, what: &str) -> Result<()> {
        let Some(first) = self.member_ids().next() else { return Ok(()) };
        let more = match self.member_ids().count() - 1 {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        conflict(format!(
            "the group {:?} cannot be {what} while it has members: stop {first:?}{more} first",
            self.name
        ))
    }

    fn reset(&mut self, now: Now, topic: &Subscribed, out: &mut Round) -> Result<()> {
        self.require_no_members("reset")?;
        self.sessions.save_header(out);
        self.offsets.subscribe(topic, Some(now.unix_millis), out);
        self.offsets.reset(topic, out);
        Ok(())
    }

    fn delete(&mut self, now: Now, out: &mut Round) -> Result<()> {
        self.require_no_members("deleted")?;
        self.offsets.clear(now, out);
        self.kafka.clear(out);
        Ok(())
    }

    /// Drops what no member has used for too long. The coordinator has been `running` so long.
    pub fn expire(&mut self, running: Duration, context: &mut Context) {
        let Self { sessions, offsets, kafka, .. } = self;
        let Context { now, directory, ref mut out, .. } = *context;
        offsets.note_unused(
            now,
            |id, name| sessions.reads(id) || kafka.reads(id, name, directory),
            out,
        );
        // Under `drop_applied`, a group that has committed nothing yet holds the whole topic.
        let is_idle = |name: &str| kafka.is_in_use() && !directory.may_drop_applied(name);
        let lifetime = |name: &str, has_offsets: bool| match !has_offsets && is_idle(name) {
            true => IDLE_LIFETIME.min(sessions.expire_after()),
            false => sessions.expire_after(),
        };
        let had_topics = !offsets.is_empty();
        offsets.expire(now, running, lifetime, out);
        if !offsets.is_empty() || kafka.places() > 0 {
            self.idle_since = None;
        } else if had_topics
            || *self.idle_since.get_or_insert(now.elapsed) + IDLE_LIFETIME <= now.elapsed
        {
            kafka.clear(out);
        }
    }

    /// Takes how many partitions each topic has. Returns whether one has gained some.
    pub fn on_partitions(&mut self, count: impl Fn(TopicId) -> u32) -> bool {
        let has_grown = self.offsets.on_partitions(count);
        if has_grown {
            self.sessions.on_partitions();
        }
        has_grown
    }

    /// The cluster's topics have changed.
    pub fn follow_topics(&mut self, context: &mut Context) {
        if self.kafka.is_in_use() {
            self.kafka.follow_topics(&mut self.offsets, context);
        }
    }

    pub fn on_disconnected(&mut self, now: Duration, connection: u64) {
        self.sessions.on_disconnected(now, connection);
    }

    /// Acts on timeouts. Time in which the coordinator itself was `stalled` does not count.
    pub fn tick(&mut self, stalled: Duration, context: &mut Context) {
        self.idle_since = None;
        self.sessions.tick(context.now, stalled, &mut self.offsets, context.out);
        self.kafka.tick(stalled, &mut self.offsets, context);
    }

    pub fn settle(&mut self, now: Duration, out: &mut Round) {
        self.sessions.settle(now, &self.offsets, out);
    }
}
