//! Kafka's `group.protocol=consumer`, in which the coordinator assigns.
//!
//! Each change of the members or their topics gives the group a new epoch and a new target. A member
//! gets closer to that with each heartbeat: it first gives up what is no longer its own, then enters
//! the group's epoch, and then is given each partition of its share that nobody else still owns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::limits::{Context, check_id};
use super::members;
use super::messages::{ClientInfo, Code, ConsumerHeartbeat, ConsumerReply, GroupError, Sender};
use super::roster::{Roster, Seat, StoredMember, bytes_of, new_member_id, unknown_member};
use crate::groups::MemberId;
use crate::groups::assignor::{assign, assign_ranges};
use crate::groups::coordinator::Round;
use crate::groups::records::{Part, Record};
use crate::topics::{LogKey, TopicId};

/// The protocol leaves these to the server. The timeout is Kafka's default.
const SESSION_TIMEOUT: Duration = Duration::from_secs(45);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// For a member that waits for partitions.
const SHORT_INTERVAL: Duration = Duration::from_millis(200);

/// The epochs with which a member joins, leaves, and leaves to come back.
pub const JOINING: i32 = 0;
pub const LEAVING: i32 = -1;
pub const AWAY: i32 = -2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Assignor {
    Uniform,
    Range,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    pub client: ClientInfo,
    pub rack: Option<String>,
    pub epoch: i32,
    /// It may still use this one, if the answer that told it of the next was lost.
    previous_epoch: i32,
    rebalance_timeout: Duration,
    pub named: BTreeSet<String>,
    pub pattern: Option<String>,
    /// Those that it has named, and those that its pattern matches.
    topics: BTreeSet<String>,
    assignor: Option<Assignor>,
    pub assigned: BTreeSet<LogKey>,
    /// What it has been told to give up, and still owns.
    pub revoked: BTreeSet<LogKey>,
}

impl Member {
    pub fn owned(&self) -> impl Iterator<Item = LogKey> {
        self.assigned.iter().chain(&self.revoked).copied()
    }

    pub fn owns(&self, key: &LogKey) -> bool {
        self.assigned.contains(key) || self.revoked.contains(key)
    }

    /// Frees the revoked partitions, if the heartbeat shows that it has none of them.
    fn note_owned(&mut self, heartbeat: &ConsumerHeartbeat) {
        if heartbeat.owned.as_ref().is_some_and(|it| it.is_disjoint(&self.revoked)) {
            self.revoked.clear();
        }
    }
}

impl StoredMember for Member {
    fn part(seat: Seat) -> Part {
        Part::ConsumerMember(seat)
    }

    fn id(&self) -> &MemberId {
        &self.id
    }

    fn topics(&self) -> &BTreeSet<String> {
        &self.topics
    }

    /// Its partitions count against the limit on offsets.
    fn bytes(&self) -> usize {
        let texts =
            [&self.client.id, &self.client.host].into_iter().chain(&self.rack).chain(&self.pattern);
        self.id.len() + bytes_of(texts.chain(&self.named).chain(&self.topics))
    }
}

#[derive(Default)]
pub struct Session {
    expires_at: Duration,
    /// By when it must have given up its revoked partitions.
    release_by: Option<Duration>,
    /// The version of the directory that its pattern was last matched against.
    matched_at: u64,
}

pub(in crate::groups) struct ConsumerGroup {
    name: Arc<str>,
    epoch: i32,
    roster: Roster<Member, Session>,
    /// The partitions that have an owner.
    owned: BTreeSet<LogKey>,
    /// The topics that are read and exist, each with its id and how many partitions it has.
    topics: BTreeMap<String, (TopicId, u32)>,
    /// Who should own what. It is not stored, since the owners are nearly as good a start.
    target: BTreeMap<Seat, BTreeSet<LogKey>>,
    is_target_stale: bool,
}

impl ConsumerGroup {
    pub fn new(name: Arc<str>, epoch: i32, members: BTreeMap<Seat, Member>, now: Duration) -> Self {
        let session = |it: &Member| Session {
            expires_at: now + SESSION_TIMEOUT,
            release_by: (!it.revoked.is_empty()).then(|| now + it.rebalance_timeout),
            matched_at: 0,
        };
        Self {
            epoch,
            owned: members.values().flat_map(Member::owned).collect(),
            topics: BTreeMap::new(),
            target: members.iter().map(|(seat, it)| (seat.clone(), it.assigned.clone())).collect(),
            is_target_stale: true,
            roster: Roster::new(name.clone(), members, session),
            name,
        }
    }

    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    pub fn roster(&self) -> &Roster<Member, Session> {
        &self.roster
    }

    pub fn take_topics_changed(&mut self) -> bool {
        self.roster.take_topics_changed()
    }

    pub fn target_of(&self, seat: &Seat) -> impl Iterator<Item = LogKey> {
        self.target.get(seat).into_iter().flatten().copied()
    }

    /// Whether the target has yet to follow a change.
    pub fn is_assigning(&self) -> bool {
        self.is_target_stale
    }

    /// Whether every member has its share and nothing else.
    pub fn is_stable(&self) -> bool {
        self.roster.iter().all(|(seat, it, _)| {
            it.epoch == self.epoch && it.revoked.is_empty() && self.target_of(seat).eq(it.owned())
        })
    }

    /// The one that most members ask for.
    fn assignor(&self) -> Assignor {
        let votes =
            |it| self.roster.iter().filter(|(_, member, _)| member.assignor == Some(it)).count();
        match votes(Assignor::Range) > votes(Assignor::Uniform) {
            true => Assignor::Range,
            false => Assignor::Uniform,
        }
    }

    pub fn assignor_name(&self) -> &'static str {
        match self.assignor() {
            Assignor::Uniform => "uniform",
            Assignor::Range => "range",
        }
    }

    pub fn save_header(&self, out: &mut Round) {
        let header = members::Header::Consumer { epoch: self.epoch };
        out.records.push(Record::put(&self.name, Part::KafkaHeader, &header));
    }

    /// The sender's pattern, unless it has been matched against this version of the directory.
    pub fn unmatched_pattern(&self, sender: &Sender, version: u64) -> Option<&String> {
        let (member, session) = self.roster.get(&self.roster.find(sender).ok()?.0)?;
        member.pattern.as_ref().filter(|_| session.matched_at != version)
    }

    /// Takes the topics that are read and exist.
    pub fn set_topics(&mut self, topics: BTreeMap<String, (TopicId, u32)>) {
        self.is_target_stale |= topics != self.topics;
        self.topics = topics;
    }

    /// Decides whether a heartbeat is taken, and if so in which seat and as what. It changes nothing.
    pub fn admit(
        &self,
        heartbeat: &ConsumerHeartbeat,
        context: &Context,
    ) -> Result<(Seat, Member), GroupError> {
        let ConsumerHeartbeat { sender, client, .. } = heartbeat;
        let (seat, mut member) = match sender.epoch {
            JOINING => self.admit_join(heartbeat, context)?,
            _ => {
                let (seat, member) = self.roster.find(sender)?;
                let has_missed_reply = sender.epoch == member.previous_epoch
                    && member.epoch != AWAY
                    && heartbeat
                        .owned
                        .as_ref()
                        .is_some_and(|it| it.iter().all(|key| member.owns(key)));
                if sender.epoch != member.epoch && !has_missed_reply {
                    return Err(Code::FencedMemberEpoch.because(format!(
                        "this member's epoch is {}, not {}: give up all partitions and join again",
                        member.epoch, sender.epoch
                    )));
                }
                (seat, member.clone())
            }
        };
        member.client = client.clone();
        member.rack = heartbeat.rack.clone().or(member.rack);
        member.rebalance_timeout = heartbeat.rebalance_timeout.unwrap_or(member.rebalance_timeout);
        member.assignor = match heartbeat.assignor.as_deref() {
            None => member.assignor,
            Some("uniform") => Some(Assignor::Uniform),
            Some("range") => Some(Assignor::Range),
            Some(_) => {
                let message = "group.remote.assignor must be uniform or range";
                return Err(Code::UnsupportedAssignor.because(message));
            }
        };
        if let Some(pattern) = &heartbeat.pattern {
            member.pattern = Some(pattern.clone()).filter(|it| !it.is_empty());
        }
        let matches =
            heartbeat.matches.as_ref().filter(|it| member.pattern.as_ref() == Some(&it.pattern));
        if heartbeat.topics.is_some() || heartbeat.pattern.is_some() || matches.is_some() {
            member.named = heartbeat.topics.clone().unwrap_or(member.named);
            let matched = matches.into_iter().flat_map(|it| &it.topics);
            member.topics = member.named.iter().chain(matched).cloned().collect();
        }
        let old = self.roster.get(&seat).map_or(0, |(it, _)| it.bytes());
        context.check_bytes(
            member.bytes(),
            self.roster.bytes(),
            member.bytes().saturating_sub(old),
        )?;
        Ok((seat, member))
    }

    fn admit_join(
        &self,
        heartbeat: &ConsumerHeartbeat,
        context: &Context,
    ) -> Result<(Seat, Member), GroupError> {
        let ConsumerHeartbeat { sender, client, nonce, .. } = heartbeat;
        let invalid = |message: &str| Err(Code::InvalidRequest.because(message));
        if heartbeat.rebalance_timeout.is_none()
            || heartbeat.topics.is_none() && heartbeat.pattern.is_none()
            || heartbeat.owned.as_ref().is_none_or(|it| !it.is_empty())
        {
            return invalid(
                "a join needs a rebalance timeout, a subscription, and an empty list of partitions",
            );
        }
        let id = match sender.member.is_empty() {
            true => new_member_id(sender, client, *nonce),
            false => sender.member.clone(),
        };
        check_id("member", &id)?;
        sender.instance.iter().try_for_each(|it| check_id("static member", it))?;
        let seat = Seat::new(&id, sender.instance.as_deref());
        if self.roster.with_id(&id).is_some_and(|(other, _)| *other != seat) {
            return invalid("another member has this member id: make up a new one");
        }
        let assigned = match self.roster.get(&seat) {
            Some((old, _)) if old.id == id || old.epoch == AWAY => old.assigned.clone(),
            Some(_) => {
                return Err(Code::UnreleasedInstanceId.because(
                    "a member with this group.instance.id has not left: stop it, or wait until it times out",
                ));
            }
            None => context.check_new_member(self.roster.len()).map(|()| BTreeSet::new())?,
        };
        Ok((seat, Member { id, assigned, ..Member::default() }))
    }

    /// Takes a heartbeat that has been [admitted](Self::admit). [`Self::reconcile`] must follow.
    pub fn update(
        &mut self,
        heartbeat: &ConsumerHeartbeat,
        seat: &Seat,
        mut member: Member,
        context: &mut Context,
    ) {
        member.note_owned(heartbeat);
        self.is_target_stale |= self.roster.get(seat).is_none_or(|(old, _)| {
            (&old.topics, old.assignor) != (&member.topics, member.assignor)
        });
        self.store(seat, member, context);
        if let Some((_, session)) = self.roster.get_mut(seat) {
            session.expires_at = context.now.elapsed + SESSION_TIMEOUT;
            session.matched_at =
                heartbeat.matches.as_ref().map_or(session.matched_at, |it| it.version);
        }
    }

    fn store(&mut self, seat: &Seat, member: Member, context: &mut Context) {
        let old = self.roster.get(seat).map(|(it, _)| it);
        if old == Some(&member) {
            return;
        }
        old.into_iter().flat_map(Member::owned).for_each(|key| _ = self.owned.remove(&key));
        self.owned.extend(member.owned());
        self.roster.put(seat, member, Session::default, context.out);
        if let Some((member, session)) = self.roster.get_mut(seat) {
            let release_by =
                session.release_by.unwrap_or(context.now.elapsed + member.rebalance_timeout);
            session.release_by = (!member.revoked.is_empty()).then_some(release_by);
        }
    }

    /// Takes a member a step towards the target, and answers its heartbeat.
    pub fn reconcile(
        &mut self,
        heartbeat: &ConsumerHeartbeat,
        seat: &Seat,
        context: &mut Context,
    ) -> Result<ConsumerReply, GroupError> {
        self.retarget(context.out);
        let (old, _) = self.roster.get(seat).ok_or_else(unknown_member)?;
        let (mut member, target) = (old.clone(), BTreeSet::from_iter(self.target_of(seat)));
        if member.revoked.is_empty() {
            member.revoked = &member.assigned - &target;
            member.assigned.retain(|key| target.contains(key));
            // A client that has never taken them up would see no change, and confirm none.
            member.note_owned(heartbeat);
        }
        if member.revoked.is_empty() {
            member.assigned.extend(target.iter().filter(|key| !self.owned.contains(key)));
            if member.epoch != self.epoch {
                (member.previous_epoch, member.epoch) = (heartbeat.sender.epoch, self.epoch);
            }
        }
        // A client states everything again when it may have missed an answer.
        let is_full = heartbeat.rebalance_timeout.is_some() && heartbeat.owned.is_some();
        let is_news =
            is_full || member.assigned != old.assigned || heartbeat.sender.epoch != old.epoch;
        let reply = ConsumerReply {
            member: member.id.clone(),
            epoch: member.epoch,
            heartbeat_interval: if member.assigned == target {
                HEARTBEAT_INTERVAL
            } else {
                SHORT_INTERVAL
            },
            assignment: is_news.then(|| member.assigned.clone()),
        };
        self.store(seat, member, context);
        Ok(reply)
    }

    fn retarget(&mut self, out: &mut Round) {
        if !std::mem::take(&mut self.is_target_stale) {
            return;
        }
        let ids = |it: &Member| {
            it.topics.iter().filter_map(|name| Some(self.topics.get(name)?.0)).collect()
        };
        let read: Vec<BTreeSet<_>> = self.roster.iter().map(|(_, member, _)| ids(member)).collect();
        let (read, topics) = (Vec::from_iter(&read), self.topics.values().copied().collect());
        let mut kept = Vec::new();
        for (at, (seat, member, _)) in self.roster.iter().enumerate() {
            let keys = self.target_of(seat).filter(|key| read[at].contains(&key.topic));
            // Those that a member does not own yet can move at no cost, so they come last.
            kept.extend(keys.map(|key| (!member.assigned.contains(&key), key, at)));
        }
        kept.sort_unstable();
        let owners = match self.assignor() {
            Assignor::Uniform => {
                assign(&read, &topics, kept.into_iter().map(|(_, key, at)| (key, at)))
            }
            Assignor::Range => assign_ranges(&read, &topics),
        };
        let mut shares = vec![BTreeSet::new(); read.len()];
        owners.into_iter().for_each(|(key, at)| _ = shares[at].insert(key));
        let target = self.roster.iter().map(|(seat, ..)| seat.clone()).zip(shares).collect();
        // A new coordinator that comes to the same target keeps the epoch, so no commit goes stale.
        if target != self.target || self.epoch == JOINING {
            (self.target, self.epoch) = (target, self.epoch.checked_add(1).unwrap_or(1));
            self.save_header(out);
        }
    }

    pub fn leave(
        &mut self,
        sender: &Sender,
        context: &mut Context,
    ) -> Result<ConsumerReply, GroupError> {
        let (seat, member) = self.roster.find(sender)?;
        match (sender.epoch, &seat) {
            (AWAY, Seat::Static(_)) => {
                let away = Member { epoch: AWAY, revoked: BTreeSet::new(), ..member.clone() };
                self.store(&seat, away, context);
            }
            (AWAY, Seat::Dynamic(_)) => {
                return Err(
                    Code::InvalidRequest.because("only a static member can leave with epoch -2")
                );
            }
            _ => _ = self.remove(&seat, context.out),
        }
        let (member, epoch) = (sender.member.clone(), sender.epoch);
        Ok(ConsumerReply { member, epoch, heartbeat_interval: Duration::ZERO, assignment: None })
    }

    /// Removes members for an operator.
    pub fn evict(&mut self, senders: &[Sender], out: &mut Round) -> Vec<Result<(), Code>> {
        let evict = |sender: &Sender| {
            let seat = self.roster.find_leaver(sender)?;
            self.remove(&seat, out).map(drop).ok_or(Code::UnknownMemberId)
        };
        senders.iter().map(evict).collect()
    }

    fn remove(&mut self, seat: &Seat, out: &mut Round) -> Option<Member> {
        let (member, _) = self.roster.remove(seat, out)?;
        member.owned().for_each(|key| _ = self.owned.remove(&key));
        self.is_target_stale = true;
        if self.roster.len() == 0 {
            self.retarget(out);
        }
        Some(member)
    }

    /// This member, if it owns a partition of a topic that is deleted, or that nobody reads any more.
    pub fn owner_of_unread_topic(&self, id: &MemberId) -> Option<&Member> {
        let (_, member) = self.roster.with_id(id)?;
        let read = BTreeSet::from_iter(self.topics.values().map(|(id, _)| *id));
        member.owned().any(|key| !read.contains(&key.topic)).then_some(member)
    }

    /// Checks the sender of a commit, or of a request for the offsets.
    pub fn check_epoch(&self, sender: &Sender) -> Result<(), GroupError> {
        let (_, member) = self.roster.with_id(&sender.member).ok_or_else(unknown_member)?;
        match member.epoch == sender.epoch && member.epoch > JOINING {
            true => Ok(()),
            false => Err(Code::StaleMemberEpoch
                .because("this member has a newer epoch: try again with that")),
        }
    }

    pub fn tick(&mut self, stalled: Duration, context: &mut Context) {
        let (now, mut late) = (context.now.elapsed, Vec::new());
        for (seat, _, session) in self.roster.iter_mut() {
            session.expires_at += stalled;
            session.release_by = session.release_by.map(|it| it + stalled);
            if session.expires_at <= now {
                late.push((seat.clone(), "its heartbeats have stopped"));
            } else if session.release_by.is_some_and(|it| it <= now) {
                late.push((seat.clone(), "it does not give up a partition"));
            }
        }
        for (seat, why) in late {
            if let Some(Member { id, .. }) = self.remove(&seat, context.out) {
                tracing::info!("the group {:?} drops its member {id:?}: {why}", self.name);
            }
        }
        // A new coordinator that knows no topics yet would take every partition away.
        if context.directory.version() > 0 {
            self.retarget(context.out);
        }
    }
}
