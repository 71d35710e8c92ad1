//! The members of a group under either of Kafka's protocols, and their records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::messages::{ClientInfo, Code, GroupError, Sender};
use crate::groups::MemberId;
use crate::groups::coordinator::Round;
use crate::groups::records::{Part, Record};

/// A member's place in its group, and the key of its record. A static member that restarts gets a
/// new id in the same seat, so one record replaces the old member by the new.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Seat {
    Static(Arc<str>),
    Dynamic(MemberId),
}

impl Seat {
    pub fn new(member: &MemberId, instance: Option<&str>) -> Self {
        instance.map_or_else(|| Self::Dynamic(member.clone()), |it| Self::Static(it.into()))
    }

    pub fn instance(&self) -> Option<String> {
        match self {
            Self::Static(instance) => Some(instance.to_string()),
            Self::Dynamic(_) => None,
        }
    }
}

/// An id that starts with the instance's or the client's, as Kafka's do.
pub fn new_member_id(sender: &Sender, client: &ClientInfo, nonce: u128) -> MemberId {
    let name = sender.instance.as_ref().unwrap_or(&client.id);
    let name: String = name.chars().filter(|it| !it.is_control()).take(50).collect();
    format!("{name}-{nonce:032x}").into()
}

/// What is stored of a member.
pub(in crate::groups) trait StoredMember: Serialize {
    fn part(seat: Seat) -> Part;
    fn id(&self) -> &MemberId;
    fn topics(&self) -> &BTreeSet<String>;
    /// What it counts for against the limits.
    fn bytes(&self) -> usize;
}

/// About what these texts take in memory.
pub fn bytes_of<'a>(texts: impl IntoIterator<Item = &'a String>) -> usize {
    texts.into_iter().map(|it| it.len() + size_of::<String>()).sum()
}

/// `M` is stored, and changes only by [`Self::put`]. `S` is known to this coordinator alone.
pub(in crate::groups) struct Roster<M, S> {
    group: Arc<str>,
    seats: BTreeMap<Seat, (M, S)>,
    /// How many members read each topic.
    readers: BTreeMap<String, usize>,
    bytes: usize,
    have_topics_changed: bool,
}

impl<M: StoredMember, S> Roster<M, S> {
    pub fn new(group: Arc<str>, members: BTreeMap<Seat, M>, session: impl Fn(&M) -> S) -> Self {
        let (seats, readers) = (BTreeMap::new(), BTreeMap::new());
        let mut this = Self { group, seats, readers, bytes: 0, have_topics_changed: false };
        for (seat, member) in members {
            this.count(&member);
            let session = session(&member);
            this.seats.insert(seat, (member, session));
        }
        this
    }

    fn count(&mut self, member: &M) {
        self.bytes += member.bytes();
        for topic in member.topics() {
            let readers = self.readers.entry(topic.clone()).or_default();
            self.have_topics_changed |= *readers == 0;
            *readers += 1;
        }
    }

    fn discount(&mut self, member: &M) {
        self.bytes -= member.bytes();
        for topic in member.topics() {
            match self.readers.get_mut(topic) {
                Some(readers) if *readers > 1 => *readers -= 1,
                _ => self.have_topics_changed |= self.readers.remove(topic).is_some(),
            }
        }
    }

    pub fn len(&self) -> usize {
        self.seats.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The topics that any member reads, each with how many do.
    pub fn readers(&self) -> &BTreeMap<String, usize> {
        &self.readers
    }

    /// Whether the topics that are read have changed since the last call.
    pub fn take_topics_changed(&mut self) -> bool {
        std::mem::take(&mut self.have_topics_changed)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Seat, &M, &S)> {
        self.seats.iter().map(|(seat, (member, session))| (seat, member, session))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Seat, &M, &mut S)> {
        self.seats.iter_mut().map(|(seat, (member, session))| (seat, &*member, session))
    }

    pub fn get(&self, seat: &Seat) -> Option<(&M, &S)> {
        self.seats.get(seat).map(|(member, session)| (member, session))
    }

    pub fn get_mut(&mut self, seat: &Seat) -> Option<(&M, &mut S)> {
        self.seats.get_mut(seat).map(|(member, session)| (&*member, session))
    }

    /// The member with this id. A static one does not name its instance in every request.
    pub fn with_id(&self, id: &MemberId) -> Option<(&Seat, &M)> {
        let statics = || self.seats.iter().take_while(|(seat, _)| matches!(seat, Seat::Static(_)));
        let found = self.seats.get_key_value(&Seat::Dynamic(id.clone()));
        let found = found.or_else(|| statics().find(|(_, (member, _))| member.id() == id));
        found.map(|(seat, (member, _))| (seat, member))
    }

    /// The member that a request comes from.
    pub fn find(&self, sender: &Sender) -> Result<(Seat, &M), GroupError> {
        let seat = Seat::new(&sender.member, sender.instance.as_deref());
        let found = match (self.get(&seat), &sender.instance) {
            (Some((member, _)), _) => Some((seat, member)),
            (None, None) => self.with_id(&sender.member).map(|(seat, it)| (seat.clone(), it)),
            (None, Some(_)) => None,
        };
        match found {
            Some((_, member)) if *member.id() != sender.member => Err(fenced()),
            found => found.ok_or_else(unknown_member),
        }
    }

    /// The seat that is to be left. An operator names a static member by its instance id alone.
    pub fn find_leaver(&self, sender: &Sender) -> Result<Seat, Code> {
        match &sender.instance {
            Some(instance) if sender.member.is_empty() => {
                Ok(Seat::Static(instance.as_str().into()))
            }
            _ => self.find(sender).map(|(seat, _)| seat).map_err(|error| error.code),
        }
    }

    /// Stores a member. One that is new to the seat gets the `session`, and any other keeps its own.
    pub fn put(&mut self, seat: &Seat, member: M, session: impl FnOnce() -> S, out: &mut Round) {
        out.records.push(Record::put(&self.group, M::part(seat.clone()), &member));
        self.count(&member);
        let old = self.seats.remove(seat).inspect(|(old, _)| self.discount(old));
        self.seats.insert(seat.clone(), (member, old.map_or_else(session, |(_, it)| it)));
    }

    pub fn remove(&mut self, seat: &Seat, out: &mut Round) -> Option<(M, S)> {
        let removed = self.seats.remove(seat)?;
        self.discount(&removed.0);
        out.records.push(Record::delete(&self.group, M::part(seat.clone())));
        Some(removed)
    }
}

pub fn unknown_member() -> GroupError {
    Code::UnknownMemberId.because("this member has left the group or has timed out: join again")
}

pub fn fenced() -> GroupError {
    Code::FencedInstanceId
        .because("another member has taken this group.instance.id: give each consumer its own")
}
