//! Which of Kafka's protocols a group uses, and the way from a request to that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::classic::{self, ClassicGroup, Phase};
use super::commits::{self, Checked, check_topics};
use super::consumer::{self, AWAY, ConsumerGroup, JOINING, LEAVING};
use super::directory::Directory;
use super::embedded::{self, CONSUMER};
use super::limits::Context;
use super::messages::{Code, ConsumerHeartbeat, GroupError, Join, Reply, Request, Rights, Sender};
use super::roster::{Seat, StoredMember, unknown_member};
use crate::groups::MemberId;
use crate::groups::coordinator::Round;
use crate::groups::messages::{MAX_GROUPS, MAX_MEMBERS, MAX_OFFSETS_IN_ALL};
use crate::groups::offsets::Offsets;
use crate::groups::records::{Part, Record};
use crate::groups::sessions::Sessions;
use crate::protocol::RequestId;
use crate::topics::{LogKey, TopicId};

/// It is stored before the first member of its protocol, and replaced only after the last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Header {
    Classic(classic::Header),
    Consumer { epoch: i32 },
}

pub(in crate::groups) enum Protocol {
    None,
    Classic(ClassicGroup),
    Consumer(ConsumerGroup),
}

/// The rest of the group, and the rights of the caller.
pub(in crate::groups) struct Beside<'a> {
    pub sessions: &'a Sessions,
    pub offsets: &'a mut Offsets,
    /// Whether there was such a group before this request.
    pub exists: bool,
    pub rights: Rights<'a>,
}

pub(in crate::groups) struct KafkaMembers {
    name: Arc<str>,
    protocol: Protocol,
}

pub fn not_found(name: &str) -> GroupError {
    Code::GroupIdNotFound.because(format!("there is no group {name:?}"))
}

fn require_topics<'a>(
    mut names: impl Iterator<Item = &'a str>,
    code: Code,
    rights: Rights,
) -> Result<(), GroupError> {
    let denied = names.find(|name| !rights(name));
    denied.map_or(Ok(()), |name| Err(code.because(format!("this client may not read {name:?}"))))
}

impl KafkaMembers {
    pub fn new(
        name: Arc<str>,
        header: Option<Header>,
        classic: BTreeMap<Seat, classic::Member>,
        consumers: BTreeMap<Seat, consumer::Member>,
        now: Duration,
    ) -> Self {
        let protocol = match header {
            None => Protocol::None,
            Some(Header::Classic(header)) => {
                Protocol::Classic(ClassicGroup::new(name.clone(), header, classic, now))
            }
            Some(Header::Consumer { epoch }) => {
                Protocol::Consumer(ConsumerGroup::new(name.clone(), epoch, consumers, now))
            }
        };
        Self { name, protocol }
    }

    pub(super) fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    pub fn is_in_use(&self) -> bool {
        !matches!(self.protocol, Protocol::None)
    }

    /// How many members there are, with those that have only been given an id.
    pub fn places(&self) -> usize {
        match &self.protocol {
            Protocol::None => 0,
            Protocol::Classic(group) => group.places(),
            Protocol::Consumer(group) => group.roster().len(),
        }
    }

    pub fn bytes(&self) -> usize {
        match &self.protocol {
            Protocol::None => 0,
            Protocol::Classic(group) => group.roster().bytes(),
            Protocol::Consumer(group) => group.roster().bytes(),
        }
    }

    /// Each member, with the topics that it reads.
    pub fn members(&self) -> Box<dyn Iterator<Item = (&MemberId, &BTreeSet<String>)> + '_> {
        match &self.protocol {
            Protocol::None => Box::new(std::iter::empty()),
            Protocol::Classic(group) => {
                Box::new(group.roster().iter().map(|(_, it, _)| (it.id(), it.topics())))
            }
            Protocol::Consumer(group) => {
                Box::new(group.roster().iter().map(|(_, it, _)| (it.id(), it.topics())))
            }
        }
    }

    fn readers(&self) -> Option<&BTreeMap<String, usize>> {
        match &self.protocol {
            Protocol::None => None,
            Protocol::Classic(group) => Some(group.roster().readers()),
            Protocol::Consumer(group) => Some(group.roster().readers()),
        }
    }

    /// The topics that the members read, whether or not they exist.
    fn topic_names(&self) -> impl Iterator<Item = &str> {
        self.readers().into_iter().flat_map(|it| it.keys()).map(String::as_str)
    }

    fn is_opaque(&self) -> bool {
        matches!(&self.protocol, Protocol::Classic(group) if group.is_opaque())
    }

    /// Whether a member reads this topic, or may.
    pub fn reads(&self, id: TopicId, name: &str, directory: &Directory) -> bool {
        let may_read_any = self.is_opaque() && self.members().next().is_some();
        (may_read_any || self.readers().is_some_and(|it| it.contains_key(name)))
            && !directory.is_gone(id, name)
    }

    /// What a caller must be allowed to read. A group whose members are not consumers names no
    /// topics, so its own name stands for one.
    pub fn guarded_names(&self) -> impl Iterator<Item = &str> {
        self.topic_names().chain(self.is_opaque().then_some(&*self.name))
    }

    /// The topics of the member that sends a request, if that concerns it alone. So a member can go
    /// on, commit and leave after another with more rights has joined.
    pub fn topics_of_sender(&self, request: &Request) -> Option<&BTreeSet<String>> {
        let sender = match request {
            Request::Heartbeat(sender) | Request::Commit { sender, .. } => sender,
            Request::ConsumerHeartbeat(it) if it.sender.epoch != JOINING => &it.sender,
            Request::Leave(senders) if senders.len() == 1 => &senders[0],
            _ => return None,
        };
        self.topics_of(sender)
    }

    pub(super) fn topics_of(&self, sender: &Sender) -> Option<&BTreeSet<String>> {
        match &self.protocol {
            Protocol::Classic(group) if !group.is_opaque() => {
                Some(group.roster().find(sender).ok()?.1.topics())
            }
            Protocol::Consumer(group) => Some(group.roster().find(sender).ok()?.1.topics()),
            _ => None,
        }
    }

    pub fn owners(&self, offsets: &Offsets) -> BTreeMap<LogKey, MemberId> {
        let mut owners = BTreeMap::new();
        match &self.protocol {
            Protocol::Classic(group)
                if !group.is_opaque() && group.header().phase == Phase::Stable =>
            {
                let topics = BTreeMap::from_iter(
                    offsets.topics().map(|(id, it)| (&*it.name, (id, it.partitions))),
                );
                for (_, member, _) in group.roster().iter() {
                    embedded::visit_partitions(&member.assignment, |name, index| {
                        let topic = topics.get(name).filter(|(_, count)| index < *count);
                        owners.extend(topic.map(|(id, _)| (id.log(index), member.id.clone())));
                    });
                }
            }
            Protocol::Consumer(group) => {
                for (_, member, _) in group.roster().iter() {
                    owners.extend(member.owned().map(|key| (key, member.id.clone())));
                }
            }
            _ => {}
        }
        owners
    }

    /// Forgets the protocol of a group that has no members of Kafka's.
    pub fn clear(&mut self, out: &mut Round) {
        if self.is_in_use() {
            self.protocol = Protocol::None;
            out.records.push(Record::delete(&self.name, Part::KafkaHeader));
        }
    }

    /// Brings the group's topics into line with what the members read, and with what exists.
    pub fn follow_topics(&mut self, offsets: &mut Offsets, context: &mut Context) {
        let (directory, mut topics) = (context.directory, BTreeMap::new());
        offsets.note_unused(context.now, |id, name| self.reads(id, name, directory), context.out);
        for (name, topic) in
            self.topic_names().filter_map(|name| Some((name, directory.get(name)?)))
        {
            let known = offsets.topic(topic.id);
            if known.is_none() {
                if context.used.partitions + topic.partitions as usize > MAX_OFFSETS_IN_ALL {
                    tracing::warn!(
                        "the group {:?} cannot take up {name}: a cluster has at most {MAX_OFFSETS_IN_ALL} offsets of groups: delete some groups",
                        self.name
                    );
                    continue;
                }
                context.used.partitions += topic.partitions as usize;
            }
            if known.is_none_or(|it| it.unused_since.is_some() || it.partitions < topic.partitions)
            {
                offsets.subscribe(&topic.subscribed(name), None, context.out);
            }
            topics.insert(name.to_owned(), (topic.id, topic.partitions));
        }
        if let Protocol::Consumer(group) = &mut self.protocol {
            group.set_topics(topics);
        }
    }

    fn follow_members(&mut self, offsets: &mut Offsets, context: &mut Context) {
        let has_changed = match &mut self.protocol {
            Protocol::None => false,
            Protocol::Classic(group) => group.take_topics_changed(),
            Protocol::Consumer(group) => group.take_topics_changed(),
        };
        if has_changed {
            self.follow_topics(offsets, context);
        }
    }

    pub fn tick(&mut self, stalled: Duration, offsets: &mut Offsets, context: &mut Context) {
        match &mut self.protocol {
            Protocol::None => {}
            Protocol::Classic(group) => group.tick(stalled, context),
            Protocol::Consumer(group) => group.tick(stalled, context),
        }
        self.follow_members(offsets, context);
    }

    /// Returns the reply, unless that comes later.
    pub fn handle_request(
        &mut self,
        id: RequestId,
        request: Request,
        mut beside: Beside,
        context: &mut Context,
    ) -> Result<Option<Reply>, GroupError> {
        let reply = match (request, &mut self.protocol) {
            (Request::Join(join), _) => self.join(id, &join, &beside, context)?,
            (Request::Sync(sync), Protocol::Classic(group)) => {
                group.sync(id, sync, context).map(|()| None)?
            }
            (Request::Heartbeat(sender), Protocol::Classic(group)) => {
                group.heartbeat(&sender, context.now.elapsed).map(|()| Some(Reply::Done))?
            }
            (Request::Leave(senders), _) if senders.len() > MAX_MEMBERS => {
                let message = format!("at most {MAX_MEMBERS} members can leave in one request");
                return Err(Code::InvalidRequest.because(message));
            }
            (Request::Leave(senders), Protocol::Classic(group)) => {
                Some(Reply::Each(group.leave(&senders, context)))
            }
            (Request::Leave(senders), Protocol::Consumer(group)) => {
                Some(Reply::Each(group.evict(&senders, context.out)))
            }
            (Request::Leave(senders), _) => {
                Some(Reply::Each(vec![Err(Code::UnknownMemberId); senders.len()]))
            }
            (Request::Sync(_) | Request::Heartbeat(_), _) => {
                return Err(unknown_member());
            }
            (Request::ConsumerHeartbeat(heartbeat), _) => {
                Some(self.consumer_heartbeat(&heartbeat, &mut beside, context)?)
            }
            (Request::Commit { sender, knows_member_epochs, topics }, _) => {
                let is_stale = self.stale_commits_of(&sender);
                let checked =
                    Checked::new(&topics, is_stale, beside.offsets, beside.rights, context)?;
                let now = context.now.elapsed;
                let allowed = self
                    .check_committer(&sender, knows_member_epochs, &beside, now)
                    .map_err(|it| it.code);
                if allowed.is_ok() && !checked.is_empty() {
                    self.commit(&checked, &mut beside, context)?;
                }
                Some(Reply::Each(checked.outcomes(allowed)))
            }
            (Request::DeleteOffsets(_) | Request::Delete, _) if !beside.exists => {
                return Err(not_found(&self.name));
            }
            (Request::DeleteOffsets(topics), _) => {
                if self.is_opaque() {
                    self.require_no_members(&beside)?;
                }
                let Context { now, directory, .. } = *context;
                let is_read =
                    |id, name: &str| beside.sessions.reads(id) || self.reads(id, name, directory);
                beside.offsets.note_unused(now, is_read, context.out);
                Some(Reply::Each(commits::delete(&topics, beside.offsets, beside.rights, context)))
            }
            (Request::Delete, _) => {
                self.require_no_members(&beside)?;
                beside.offsets.clear(context.now, context.out);
                self.clear(context.out);
                Some(Reply::Done)
            }
        };
        self.follow_members(beside.offsets, context);
        Ok(reply)
    }

    fn has_members(&self, beside: &Beside) -> bool {
        beside.sessions.len() > 0 || self.members().next().is_some()
    }

    fn require_no_members(&self, beside: &Beside) -> Result<(), GroupError> {
        match self.has_members(beside) {
            true => Err(Code::NonEmptyGroup.because("the group has members: stop them first")),
            false => Ok(()),
        }
    }

    /// Checks that the group can be made, or change its protocol. `code` refuses a mixture.
    fn check_vacant(
        &self,
        code: Code,
        beside: &Beside,
        context: &Context,
    ) -> Result<(), GroupError> {
        if !context.has_room_for_group {
            return Err(Code::LimitReached
                .because(format!("a cluster has at most {MAX_GROUPS} groups: delete some")));
        }
        let kind = match self.protocol {
            _ if !self.has_members(beside) => return Ok(()),
            Protocol::None => "tidelog's own client",
            Protocol::Classic(_) => "group.protocol=classic",
            Protocol::Consumer(_) => "group.protocol=consumer",
        };
        Err(code.because(format!(
            "the group {:?} has members that use {kind}, and cannot mix them with others: stop them first, or use another group",
            self.name
        )))
    }

    fn new_classic(&self, now: Duration) -> ClassicGroup {
        ClassicGroup::new(self.name.clone(), classic::Header::default(), BTreeMap::new(), now)
    }

    fn join(
        &mut self,
        id: RequestId,
        join: &Join,
        beside: &Beside,
        context: &mut Context,
    ) -> Result<Option<Reply>, GroupError> {
        context.check_bytes(join.protocols.iter().map(|(_, it)| it.len()).sum(), 0, 0)?;
        let (mut topics, is_consumer) = (BTreeSet::new(), join.protocol_type == CONSUMER);
        for (_, metadata) in join.protocols.iter().filter(|_| is_consumer) {
            embedded::add_topics(metadata, &mut topics);
        }
        let names = || topics.iter().map(String::as_str);
        let guarded = names().chain((!is_consumer).then_some(&*self.name));
        require_topics(guarded, Code::GroupAuthorizationFailed, beside.rights)?;
        check_topics(beside.offsets, self.topic_names(), names(), context)?;
        if let Protocol::Classic(group) = &mut self.protocol {
            let admitted = group.admit(join, topics, context)?;
            return Ok(group.join(id, join, admitted, context));
        }
        self.check_vacant(Code::InconsistentGroupProtocol, beside, context)?;
        let mut group = self.new_classic(context.now.elapsed);
        let admitted = match group.admit(join, topics, context) {
            // As in Kafka, a join that offers no protocol still makes the group.
            Err(error) if error.code != Code::InconsistentGroupProtocol => return Err(error),
            admitted => admitted,
        };
        group.save_header(context.out);
        let reply = admitted.map(|admitted| group.join(id, join, admitted, context));
        self.protocol = Protocol::Classic(group);
        reply
    }

    fn consumer_heartbeat(
        &mut self,
        heartbeat: &ConsumerHeartbeat,
        beside: &mut Beside,
        context: &mut Context,
    ) -> Result<Reply, GroupError> {
        let sender = &heartbeat.sender;
        if sender.epoch < AWAY || sender.epoch != JOINING && sender.member.is_empty() {
            return Err(Code::InvalidRequest
                .because("a heartbeat needs a member id, and an epoch of -2 or more"));
        }
        let named = || heartbeat.topics.iter().flatten().map(String::as_str);
        require_topics(named(), Code::TopicAuthorizationFailed, beside.rights)?;
        let matched = heartbeat.matches.iter().flat_map(|it| &it.topics).map(String::as_str);
        if sender.epoch >= JOINING {
            check_topics(beside.offsets, self.topic_names(), named().chain(matched), context)?;
        }
        let (seat, member) = match (&mut self.protocol, sender.epoch) {
            (Protocol::Consumer(group), LEAVING | AWAY) => {
                return group.leave(sender, context).map(Reply::Consumer);
            }
            (Protocol::Consumer(group), _) => group.admit(heartbeat, context)?,
            (_, JOINING) => {
                self.check_vacant(Code::GroupIdNotFound, beside, context)?;
                let group =
                    ConsumerGroup::new(self.name.clone(), 0, BTreeMap::new(), context.now.elapsed);
                let admitted = group.admit(heartbeat, context)?;
                group.save_header(context.out);
                self.protocol = Protocol::Consumer(group);
                admitted
            }
            _ => return Err(unknown_member()),
        };
        self.consumers()?.update(heartbeat, &seat, member, context);
        self.follow_members(beside.offsets, context);
        self.consumers()?.reconcile(heartbeat, &seat, context).map(Reply::Consumer)
    }

    fn consumers(&mut self) -> Result<&mut ConsumerGroup, GroupError> {
        match &mut self.protocol {
            Protocol::Consumer(group) => Ok(group),
            _ => Err(unknown_member()),
        }
    }

    /// A commit names its topic, and a member that is told to give up a deleted one commits first.
    /// So until it has, it may commit only what it owns, or a successor would start at that offset.
    fn stale_commits_of(&self, sender: &Sender) -> impl Fn(LogKey) -> bool {
        let member = match &self.protocol {
            Protocol::Consumer(group) => group.owner_of_unread_topic(&sender.member),
            _ => None,
        };
        move |key| member.is_some_and(|it| !it.owns(&key))
    }

    fn check_committer(
        &mut self,
        sender: &Sender,
        knows_member_epochs: bool,
        beside: &Beside,
        now: Duration,
    ) -> Result<(), GroupError> {
        if sender.epoch < 0 && !self.has_members(beside) {
            return Ok(());
        }
        match &mut self.protocol {
            _ if sender.is_outsider() => Err(Code::UnknownMemberId
                .because("the group has members, and only they can commit: stop them first")),
            Protocol::Classic(group) => group.check_commit(sender, now),
            Protocol::Consumer(group)
                if !knows_member_epochs && group.roster().with_id(&sender.member).is_some() =>
            {
                Err(Code::UnsupportedVersion
                    .because("under group.protocol=consumer a commit needs version 9 or later"))
            }
            Protocol::Consumer(group) => group.check_epoch(sender),
            Protocol::None if beside.exists => Err(unknown_member()),
            Protocol::None if knows_member_epochs => Err(not_found(&self.name)),
            Protocol::None => Err(Code::IllegalGeneration.because("the group is gone: join again")),
        }
    }

    fn commit(
        &mut self,
        checked: &Checked,
        beside: &mut Beside,
        context: &mut Context,
    ) -> Result<(), GroupError> {
        if !beside.exists {
            self.check_vacant(Code::UnknownMemberId, beside, context)?;
            let group = self.new_classic(context.now.elapsed);
            group.save_header(context.out);
            self.protocol = Protocol::Classic(group);
        }
        let directory = context.directory;
        checked.store(beside.offsets, |key, name| self.reads(key.topic, name, directory), context);
        Ok(())
    }
}
