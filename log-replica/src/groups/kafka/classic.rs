//! Kafka's classic protocol, in which the members assign among themselves.
//!
//! | phase | what happens | it ends when |
//! |---|---|---|
//! | `Joining` | Heartbeats tell the members to join again, and the joins wait. | all have, or time is up: a new generation |
//! | `Syncing` | The leader has all the metadata, and works out the assignments. The syncs wait. | the leader syncs |
//! | `Stable` | Each member gets its assignment. | a member comes, goes or changes |
//!
//! The header is stored as `Joining` before a member's record changes, and as `Stable` after the
//! assignments. So no prefix of the records shows a stable generation with a part missing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::embedded::CONSUMER;
use super::limits::{Context, MAX_PROTOCOLS, check_id, check_limit};
use super::members;
use super::messages::{
    ClientInfo, Code, GroupError, Join, Joined, Reply, Sender, SyncRequest, Synced,
};
use super::roster::{Roster, Seat, StoredMember, bytes_of, fenced, new_member_id, unknown_member};
use crate::groups::MemberId;
use crate::groups::coordinator::Round;
use crate::groups::records::{Part, Record};
use crate::protocol::RequestId;

/// An empty group waits this long after each join for more, so that members that start together
/// share one rebalance. It waits no longer than the second time in all.
const GATHER: Duration = Duration::from_millis(100);
const GATHER_AT_MOST: Duration = Duration::from_secs(3);

const SESSION_TIMEOUTS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(200)..=Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Empty,
    Joining,
    Syncing,
    Stable,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    pub phase: Phase,
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    leader: Option<Seat>,
    /// Whether the members' assignments are those of this generation, or of the one just before.
    pub has_assignments: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    pub client: ClientInfo,
    session_timeout: Duration,
    rebalance_timeout: Duration,
    protocols: Vec<(String, Bytes)>,
    /// Those of its metadata, if it is a consumer.
    topics: BTreeSet<String>,
    /// It counts only while the group is stable.
    pub assignment: Bytes,
}

impl Member {
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, metadata)| metadata)
    }
}

impl StoredMember for Member {
    fn part(seat: Seat) -> Part {
        Part::ClassicMember(seat)
    }

    fn id(&self) -> &MemberId {
        &self.id
    }

    fn topics(&self) -> &BTreeSet<String> {
        &self.topics
    }

    fn bytes(&self) -> usize {
        let protocols = self.protocols.iter().map(|(name, it)| name.len() + it.len());
        let texts = bytes_of(self.topics.iter().chain([&self.client.id, &self.client.host]));
        self.id.len() + texts + protocols.sum::<usize>() + self.assignment.len()
    }
}

#[derive(Default)]
pub struct Session {
    expires_at: Duration,
    /// Its join or its sync, as the phase has it. It does not time out while it waits.
    waiting: Option<RequestId>,
    /// Whether it has yet to ask for its assignment in this generation.
    owes_sync: bool,
}

impl Session {
    fn answer(&mut self, reply: Result<Reply, GroupError>, member: &Member, context: &mut Context) {
        if let Some(request) = self.waiting.take() {
            self.expires_at = context.now.elapsed + member.session_timeout;
            context.out.kafka_replies.push((request, reply));
        }
    }
}

fn rebalancing() -> GroupError {
    Code::RebalanceInProgress.because("the group is rebalancing: join again")
}

pub(in crate::groups) struct ClassicGroup {
    name: Arc<str>,
    header: Header,
    roster: Roster<Member, Session>,
    /// The ids that have been given out for a join, and until when each is good.
    pending: BTreeMap<MemberId, Duration>,
    /// When those that have not joined again, or have not synced, are removed.
    deadline: Duration,
    /// In a first rebalance: until when it waits for more members, and until when at most.
    gathering: Option<(Duration, Duration)>,
}

impl ClassicGroup {
    pub fn new(
        name: Arc<str>,
        header: Header,
        members: BTreeMap<Seat, Member>,
        now: Duration,
    ) -> Self {
        let owes_sync = header.phase == Phase::Syncing;
        let session = |it: &Member| Session {
            expires_at: now + it.session_timeout,
            waiting: None,
            owes_sync,
        };
        let roster = Roster::new(name.clone(), members, session);
        let mut this =
            Self { name, header, roster, pending: BTreeMap::new(), deadline: now, gathering: None };
        this.deadline += this.rebalance_timeout();
        this
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn roster(&self) -> &Roster<Member, Session> {
        &self.roster
    }

    pub fn take_topics_changed(&mut self) -> bool {
        self.roster.take_topics_changed()
    }

    /// Its members, and those that have been given an id.
    pub fn places(&self) -> usize {
        self.roster.len() + self.pending.len()
    }

    /// Whether its members are something else than consumers, so that their topics are unknown.
    pub fn is_opaque(&self) -> bool {
        !matches!(self.header.protocol_type.as_str(), "" | CONSUMER)
    }

    pub fn save_header(&self, out: &mut Round) {
        let header = members::Header::Classic(self.header.clone());
        out.records.push(Record::put(&self.name, Part::KafkaHeader, &header));
    }

    fn rebalance_timeout(&self) -> Duration {
        self.roster.iter().map(|(_, it, _)| it.rebalance_timeout).max().unwrap_or_default()
    }

    /// Decides whether a join is taken, and if so in which seat and as what. It changes nothing.
    pub fn admit(
        &self,
        join: &Join,
        topics: BTreeSet<String>,
        context: &Context,
    ) -> Result<(Seat, Member), GroupError> {
        let Join { sender, session_timeout, .. } = join;
        if !SESSION_TIMEOUTS.contains(session_timeout) {
            let message =
                format!("session.timeout.ms must be from 200ms to 1h, not {session_timeout:?}");
            return Err(Code::InvalidSessionTimeout.because(message));
        }
        sender.instance.iter().try_for_each(|it| check_id("static member", it))?;
        let is_pending = sender.instance.is_none() && self.pending.contains_key(&sender.member);
        let (seat, id) = if sender.member.is_empty() {
            let id = new_member_id(sender, &join.client, join.nonce);
            (Seat::new(&id, sender.instance.as_deref()), id)
        } else if is_pending {
            (Seat::Dynamic(sender.member.clone()), sender.member.clone())
        } else {
            (self.roster.find(sender)?.0, sender.member.clone())
        };
        self.check_protocols(&seat, join)?;
        let old = self.roster.get(&seat).map(|(it, _)| it);
        if old.is_none() && !is_pending {
            context.check_new_member(self.places())?;
        }
        // A copy, since a slice would keep the whole request in memory.
        let copy =
            |(name, metadata): &(String, Bytes)| (name.clone(), Bytes::copy_from_slice(metadata));
        let member = Member {
            id,
            client: join.client.clone(),
            session_timeout: *session_timeout,
            rebalance_timeout: join.rebalance_timeout,
            protocols: join.protocols.iter().map(copy).collect(),
            topics,
            assignment: old.map(|it| it.assignment.clone()).unwrap_or_default(),
        };
        let more = member.bytes().saturating_sub(old.map_or(0, Member::bytes));
        context.check_bytes(member.bytes(), self.roster.bytes(), more)?;
        Ok((seat, member))
    }

    /// Keeps it true that the members have a protocol in common.
    fn check_protocols(&self, seat: &Seat, join: &Join) -> Result<(), GroupError> {
        let refuse = |message: String| Err(Code::InconsistentGroupProtocol.because(message));
        if join.protocol_type.is_empty() || join.protocols.is_empty() {
            return refuse("a join needs a protocol type and at least one protocol".into());
        }
        check_limit(join.protocols.len(), MAX_PROTOCOLS, "a member", "protocols")?;
        check_id("protocol type", &join.protocol_type)?;
        join.protocols.iter().try_for_each(|(name, _)| check_id("protocol", name))?;
        let protocol_type = &self.header.protocol_type;
        if self.roster.len() > 0 && join.protocol_type != *protocol_type {
            return refuse(format!("the members are of type {protocol_type:?}: use another group"));
        }
        let others = || self.roster.iter().filter(|(other, ..)| *other != seat);
        match join.protocols.iter().any(|(name, _)| others().all(|it| it.1.metadata(name).is_some())) {
            true => Ok(()),
            false => refuse("the members have no protocol in common with this one: give all the same partition.assignment.strategy".into()),
        }
    }

    /// Takes a join that has been [admitted](Self::admit). Returns the reply, unless that waits.
    pub fn join(
        &mut self,
        request: RequestId,
        join: &Join,
        (seat, member): (Seat, Member),
        context: &mut Context,
    ) -> Option<Reply> {
        let now = context.now.elapsed;
        if join.sender.member.is_empty()
            && join.sender.instance.is_none()
            && join.can_repeat_with_id
        {
            self.pending.insert(member.id.clone(), now + member.session_timeout);
            return Some(Reply::MemberIdRequired(member.id));
        }
        self.pending.remove(&member.id);
        let old = self.roster.get_mut(&seat).map(|(old, session)| {
            let error = if old.id == member.id { rebalancing() } else { fenced() };
            session.answer(Err(error), old, context);
            old.clone()
        });
        let is_leader = self.header.leader.as_ref() == Some(&seat);
        let stays_in_generation = old.as_ref().is_some_and(|old| match self.header.phase {
            // A restart changes the metadata, which holds what a member owned before.
            Phase::Stable if old.id != member.id => {
                let names =
                    |it: &Member| Vec::from_iter(it.protocols.iter().map(|it| it.0.clone()));
                old.topics == member.topics && names(old) == names(&member)
            }
            // A leader joins again to have the assignments made anew, as for new partitions.
            Phase::Stable => !is_leader && old.protocols == member.protocols,
            Phase::Syncing => old.id == member.id && old.protocols == member.protocols,
            Phase::Empty | Phase::Joining => false,
        });
        if !stays_in_generation {
            self.start_rebalance(Some(&join.protocol_type), context);
        }
        if old.is_none() {
            self.gathering =
                self.gathering.map(|(_, at_most)| (at_most.min(now + GATHER), at_most));
        }
        if self.roster.len() == 0 {
            self.deadline = now + member.rebalance_timeout;
        }
        let expires_at = now + member.session_timeout;
        if old.as_ref() != Some(&member) {
            self.roster.put(&seat, member, Session::default, context.out);
        }
        let (_, session) = self.roster.get_mut(&seat)?;
        session.expires_at = expires_at;
        if !stays_in_generation {
            session.waiting = Some(request);
            self.try_complete_join(context);
            return None;
        }
        let mut joined = self.joined(&seat)?;
        if is_leader && self.header.phase == Phase::Stable {
            joined.skips_assignment = join.can_skip_assignment;
            // An older client would assign in vain, so it is not told that it leads.
            if !join.can_skip_assignment {
                (joined.leader, joined.members) = (old?.id, Vec::new());
            }
        }
        Some(Reply::Joined(joined))
    }

    /// What a member is told of the present generation.
    fn joined(&self, seat: &Seat) -> Option<Joined> {
        let Header { generation, protocol_type, protocol, leader, .. } = self.header.clone();
        let describe = |(seat, member, _): (&Seat, &Member, _)| {
            (
                member.id.clone(),
                seat.instance(),
                member.metadata(&protocol).cloned().unwrap_or_default(),
            )
        };
        let members = match leader.as_ref() == Some(seat) {
            true => self.roster.iter().map(describe).collect(),
            false => Vec::new(),
        };
        let id = |seat| self.roster.get(seat).map(|(it, _)| it.id.clone());
        let (member, leader) = (id(seat)?, leader.as_ref().and_then(id).unwrap_or_default());
        Some(Joined {
            member,
            generation,
            protocol_type,
            protocol,
            leader,
            skips_assignment: false,
            members,
        })
    }

    /// `protocol_type` is that of a member that joins.
    fn start_rebalance(&mut self, protocol_type: Option<&String>, context: &mut Context) {
        let now = context.now.elapsed;
        if self.roster.len() == 0 {
            self.gathering = Some((now + GATHER, now + GATHER_AT_MOST));
        } else if self.header.phase == Phase::Joining {
            return;
        }
        protocol_type.into_iter().for_each(|it| self.header.protocol_type.clone_from(it));
        self.header.has_assignments &= self.header.phase == Phase::Stable;
        (self.header.phase, self.deadline) = (Phase::Joining, now + self.rebalance_timeout());
        self.save_header(context.out);
        for (_, member, session) in self.roster.iter_mut() {
            session.answer(Err(rebalancing()), member, context);
            session.owes_sync = false;
        }
    }

    fn try_complete_join(&mut self, context: &mut Context) {
        let now = context.now.elapsed;
        if self.header.phase != Phase::Joining {
            return;
        }
        let absent = || self.roster.iter().filter(|(.., session)| session.waiting.is_none());
        let is_gathering = self.gathering.is_some_and(|(until, _)| now < until);
        let awaits_more = is_gathering || !self.pending.is_empty() || absent().next().is_some();
        if awaits_more && now < self.deadline && self.roster.len() > 0 {
            return;
        }
        // A static member keeps its seat until its session ends, and is assigned its share.
        let late =
            absent().map(|(seat, ..)| seat.clone()).filter(|it| matches!(it, Seat::Dynamic(_)));
        for seat in Vec::from_iter(late) {
            self.remove(&seat, Some("it has not joined the rebalance in time"), context);
        }
        let present = || self.roster.iter().filter(|it| it.2.waiting.is_some()).map(|it| it.0);
        let leader = present().find(|it| self.header.leader.as_ref() == Some(it));
        let leader = leader.or_else(|| present().next()).cloned();
        if leader.is_none() && self.roster.len() > 0 {
            self.deadline = now + self.rebalance_timeout();
            return;
        }
        self.header.phase = if leader.is_some() { Phase::Syncing } else { Phase::Empty };
        self.header.generation = self.header.generation.checked_add(1).unwrap_or(1);
        (self.header.leader, self.header.protocol) = (leader, self.select_protocol());
        (self.gathering, self.deadline) = (None, now + self.rebalance_timeout());
        self.save_header(context.out);
        for seat in Vec::from_iter(self.roster.iter().map(|(seat, ..)| seat.clone())) {
            if let Some((joined, (member, session))) =
                self.joined(&seat).zip(self.roster.get_mut(&seat))
            {
                session.answer(Ok(Reply::Joined(joined)), member, context);
                session.owes_sync = true;
            }
        }
    }

    /// Of the protocols that all members have, the one that most of them prefer.
    fn select_protocol(&self) -> String {
        let members = || self.roster.iter().map(|(_, member, _)| member);
        let offered = members().take(1).flat_map(|it| &it.protocols).map(|(name, _)| name);
        let common =
            Vec::from_iter(offered.filter(|name| members().all(|it| it.metadata(name).is_some())));
        let choices =
            members().filter_map(|it| it.protocols.iter().find(|it| common.contains(&&it.0)));
        let choices = Vec::from_iter(choices.map(|(name, _)| name));
        let votes = |name: &&String| choices.iter().filter(|it| *it == name).count();
        common.iter().copied().rev().max_by_key(votes).cloned().unwrap_or_default()
    }

    /// Checks that the sender is a member of this generation, and takes that as a sign of life.
    fn hear(&mut self, sender: &Sender, now: Duration) -> Result<Seat, GroupError> {
        let (seat, _) = self.roster.find(sender)?;
        if sender.epoch != self.header.generation {
            let message =
                format!("the group is in generation {}: join again", self.header.generation);
            return Err(Code::IllegalGeneration.because(message));
        }
        let (member, session) = self.roster.get_mut(&seat).ok_or_else(unknown_member)?;
        session.expires_at = now + member.session_timeout;
        Ok(seat)
    }

    pub fn heartbeat(&mut self, sender: &Sender, now: Duration) -> Result<(), GroupError> {
        self.hear(sender, now)?;
        if self.header.phase == Phase::Joining { Err(rebalancing()) } else { Ok(()) }
    }

    /// A member may commit until the next generation starts, so as to hand its partitions over.
    pub fn check_commit(&mut self, sender: &Sender, now: Duration) -> Result<(), GroupError> {
        self.hear(sender, now)?;
        if self.header.phase == Phase::Syncing { Err(rebalancing()) } else { Ok(()) }
    }

    /// Unless it fails, the reply is given through the round.
    pub fn sync(
        &mut self,
        request: RequestId,
        sync: SyncRequest,
        context: &mut Context,
    ) -> Result<(), GroupError> {
        let seat = self.hear(&sync.sender, context.now.elapsed)?;
        let Header { phase, protocol_type, protocol, leader, .. } = self.header.clone();
        if sync.protocol_type.is_some_and(|it| it != protocol_type)
            || sync.protocol.is_some_and(|it| it != protocol)
        {
            let message = format!("this generation uses {protocol:?} of type {protocol_type:?}");
            return Err(Code::InconsistentGroupProtocol.because(message));
        }
        if phase == Phase::Joining {
            return Err(rebalancing());
        }
        if phase == Phase::Syncing && leader.as_ref() == Some(&seat) {
            self.store_assignments(sync.assignments, context)
                .inspect_err(|_| self.start_rebalance(None, context))?;
        }
        let (member, session) = self.roster.get_mut(&seat).ok_or_else(unknown_member)?;
        session.answer(Err(rebalancing()), member, context);
        (session.waiting, session.owes_sync) = (Some(request), false);
        if self.header.phase == Phase::Stable {
            for (_, member, session) in self.roster.iter_mut().filter(|it| it.2.waiting.is_some()) {
                let (protocol_type, protocol) = (protocol_type.clone(), protocol.clone());
                let synced =
                    Synced { protocol_type, protocol, assignment: member.assignment.clone() };
                session.answer(Ok(Reply::Synced(synced)), member, context);
            }
        }
        Ok(())
    }

    fn store_assignments(
        &mut self,
        assignments: Vec<(String, Bytes)>,
        context: &mut Context,
    ) -> Result<(), GroupError> {
        let (assignments, mut changed) = (BTreeMap::from_iter(assignments), Vec::new());
        let (mut largest, mut total) = (0, 0);
        for (seat, old, _) in self.roster.iter() {
            let assignment = assignments.get(&*old.id).map_or(&[][..], |it| it);
            let bytes = old.bytes() - old.assignment.len() + assignment.len();
            (largest, total) = (largest.max(bytes), total + bytes);
            if *assignment != old.assignment {
                changed.push((seat.clone(), old.clone(), assignment));
            }
        }
        context.check_bytes(
            largest,
            self.roster.bytes(),
            total.saturating_sub(self.roster.bytes()),
        )?;
        for (seat, old, assignment) in changed {
            let member = Member { assignment: Bytes::copy_from_slice(assignment), ..old };
            self.roster.put(&seat, member, Session::default, context.out);
        }
        (self.header.phase, self.header.has_assignments) = (Phase::Stable, true);
        self.save_header(context.out);
        Ok(())
    }

    pub fn leave(&mut self, senders: &[Sender], context: &mut Context) -> Vec<Result<(), Code>> {
        let leave = |sender: &Sender| {
            if self.pending.remove(&sender.member).is_some() {
                return Ok(());
            }
            let seat = self.roster.find_leaver(sender)?;
            self.remove(&seat, None, context).ok_or(Code::UnknownMemberId)
        };
        let outcomes = senders.iter().map(leave).collect();
        self.try_complete_join(context);
        outcomes
    }

    /// `why` is logged for one that has not asked to leave.
    fn remove(&mut self, seat: &Seat, why: Option<&str>, context: &mut Context) -> Option<()> {
        let (member, session) = self.roster.get_mut(seat)?;
        session.answer(Err(unknown_member()), member, context);
        if let Some(why) = why {
            tracing::info!("the group {:?} drops its member {:?}: {why}", self.name, member.id);
        }
        self.start_rebalance(None, context);
        self.roster.remove(seat, context.out).map(drop)
    }

    pub fn tick(&mut self, stalled: Duration, context: &mut Context) {
        let (now, mut late) = (context.now.elapsed, Vec::new());
        self.deadline += stalled;
        self.pending.retain(|_, until| {
            *until += stalled;
            now < *until
        });
        for (seat, _, session) in self.roster.iter_mut().filter(|it| it.2.waiting.is_none()) {
            session.expires_at += stalled;
            if session.expires_at <= now {
                late.push((seat.clone(), "its heartbeats have stopped"));
            } else if session.owes_sync && self.deadline <= now {
                late.push((seat.clone(), "it has not asked for its assignment in time"));
            }
        }
        for (seat, why) in late {
            self.remove(&seat, Some(why), context);
        }
        self.try_complete_join(context);
    }
}
