//! A member of a consumer group, as a program uses it.
//!
//! One task sends its heartbeats and fetches its entries. The program's calls only take what that
//! has left for them, so they run on any executor.

mod clock;
mod feeds;
mod fetcher;
mod heartbeats;
mod options;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use log_core::Offset;
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Entry, Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use self::feeds::{Feeds, Step};
pub use self::options::ConsumerOptions;
use super::groups::Coordinator;
use super::{Client, GroupStart, Topic};
use crate::Call;
use crate::groups::{Change, Commit, MemberId, Membership, Notice, Request, check_name};
use crate::runtime::closed;
use crate::topics::{LogKey, TopicId};

/// An entry that a consumer was given. It derefs to the [`Entry`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConsumedEntry {
    /// Its topic.
    pub topic: Arc<str>,
    /// Its partition.
    pub partition: u32,
    /// The entry.
    pub entry: Entry,
}

impl std::ops::Deref for ConsumedEntry {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

/// A partition that a consumer gains or loses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OwnedPartition {
    /// Its topic.
    pub topic: Arc<str>,
    /// Its number.
    pub partition: u32,
    /// When it is assigned, the group's offset there, if it has one.
    pub offset: Option<Offset>,
    /// The text that was committed with that offset.
    pub metadata: String,
}

/// What a consumer has for its program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ConsumerEvent {
    /// The next entry of one of its partitions.
    Entry(ConsumedEntry),
    /// It owns this partition from now on.
    Assigned(OwnedPartition),
    /// This partition is going to another member. Commit what has been handled of it now: the next
    /// call for an entry or event lets it go.
    Revoked(OwnedPartition),
    /// This partition may be another member's already, and commits for it are refused.
    Lost(OwnedPartition),
}

struct State {
    membership: Membership,
    feeds: Feeds,
    /// The oldest failure that the program has not been told of.
    failure: Option<Error>,
    /// When the program last called, and how many of its calls wait now.
    called_at: Duration,
    waiting: usize,
    /// Whether it has asked for more since the member lost its place.
    has_asked: bool,
    is_closed: bool,
}

impl State {
    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    fn wants_to_join(&self) -> bool {
        self.has_asked || self.waiting > 0
    }
}

struct Shared {
    client: Client,
    coordinator: Coordinator,
    group: String,
    topics: BTreeMap<TopicId, (Arc<str>, Topic)>,
    options: ConsumerOptions,
    state: Mutex<State>,
    /// For the program.
    has_news: Notify,
    /// For the fetcher.
    has_steps: Notify,
    grants: watch::Sender<()>,
    /// For the heartbeats.
    has_request: Notify,
}

fn new_id(options: &ConsumerOptions) -> MemberId {
    format!("{}-{:016x}", options.name, OsDisk.random()).into()
}

impl Shared {
    fn fail(&self, error: Error) {
        self.state.lock().fail(error);
        self.has_news.notify_waiters();
    }

    fn next_step(&self) -> Option<(LogKey, u64, Step)> {
        self.state.lock().feeds.next_step()
    }

    /// Makes a change that concerns one grant, unless that has ended.
    fn change<T>(&self, key: LogKey, epoch: u64, change: impl FnOnce(&mut State) -> T) {
        let mut state = self.state.lock();
        if state.feeds.has(key, epoch) {
            change(&mut state);
            drop(state);
            self.has_news.notify_waiters();
        }
    }

    /// Makes a change to the membership, which the feeds then follow.
    fn change_grants(&self, change: impl FnOnce(&mut State)) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let epoch = state.membership.epoch();
        change(state);
        if state.membership.epoch() != epoch {
            state.has_asked = false;
            if state.feeds.keep(state.membership.active()) {
                self.grants.send_replace(());
            }
        }
        drop(guard);
        self.has_steps.notify_one();
        self.has_news.notify_waiters();
    }

    /// Notes that the program has come back for more.
    fn on_poll(&self, state: &mut State, now: Duration) -> Result<()> {
        if state.is_closed {
            return Err(Error::new(ErrorKind::Closed, "the consumer has been closed"));
        }
        (state.called_at, state.has_asked) = (now, true);
        state.membership.on_poll();
        if state.membership.has_new_releases() || !state.membership.is_member() {
            self.has_request.notify_one();
        }
        Ok(())
    }

    fn event(&self, Notice { key, change, .. }: Notice) -> ConsumerEvent {
        let (topic, partition) = (self.name_of(key), key.index);
        let plain = OwnedPartition { topic, partition, offset: None, metadata: String::new() };
        match change {
            Change::Assigned(None) => ConsumerEvent::Assigned(plain),
            Change::Assigned(Some(it)) => ConsumerEvent::Assigned(OwnedPartition {
                offset: Some(it.position.offset),
                metadata: it.metadata,
                ..plain
            }),
            Change::Revoked => ConsumerEvent::Revoked(plain),
            Change::Lost => ConsumerEvent::Lost(plain),
        }
    }

    #[inline]
    fn name_of(&self, key: LogKey) -> Arc<str> {
        self.topics.get(&key.topic).map_or_else(|| "".into(), |(name, _)| name.clone())
    }

    /// Waits until `is_done`, which is asked whenever there is news.
    async fn until(&self, mut is_done: impl FnMut(&mut State) -> Result<bool>) -> Result<()> {
        loop {
            let mut news = pin!(self.has_news.notified());
            news.as_mut().enable();
            if is_done(&mut self.state.lock())? {
                return Ok(());
            }
            news.await;
        }
    }
}

/// Counts a call that waits for an entry, since a program that waits is not hung.
struct Waiting<'a>(&'a Shared);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.waiting, state.called_at) = (state.waiting - 1, clock::now());
    }
}

/// Commits that are under way. Their partitions are not released meanwhile.
struct Committing {
    shared: Arc<Shared>,
    member: MemberId,
    commits: Vec<Commit>,
    has_succeeded: bool,
}

impl Drop for Committing {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        self.commits
            .iter()
            .for_each(|it| state.membership.end_commit(&self.member, it, self.has_succeeded));
        if state.membership.has_new_releases() {
            self.shared.has_request.notify_one();
        }
        if state.is_closed {
            self.shared.has_news.notify_waiters();
        }
    }
}

/// Ends the consumer's task when the last clone goes.
struct Handle {
    shared: Arc<Shared>,
    /// Closed once that task has left the group.
    ended: watch::Receiver<()>,
}

impl Handle {
    fn close(&self) {
        self.shared.state.lock().is_closed = true;
        self.shared.has_news.notify_waiters();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        match self.shared.client.session.executor.process.is_forked() {
            // After a fork nothing may be woken or shut: it is the parent's.
            true => std::mem::forget((self.shared.clone(), self.ended.clone())),
            false => self.close(),
        }
    }
}

/// A member of a consumer group. It is given the entries of the partitions that it owns, each
/// partition's in order, and sends its heartbeats by itself.
///
/// Every entry is handled at least once: whoever owns a partition next goes on after the last
/// [commit](Self::commit). Clones are the same member, so other threads can commit. It leaves the
/// group when it is closed, or its last clone is dropped. Its futures may be dropped at any point
/// without losing an entry.
#[derive(Clone)]
pub struct Consumer(Arc<Handle>);

impl std::fmt::Debug for Consumer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Consumer").field(&self.group()).finish()
    }
}

impl Consumer {
    pub(super) async fn join(
        client: Client,
        group: String,
        topics: Vec<Topic>,
        options: ConsumerOptions,
    ) -> Result<Self> {
        check_name("group", &group)?;
        options.timeouts.check()?;
        if topics.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "a consumer needs at least one topic"));
        }
        let state = State {
            membership: Membership::new(new_id(&options), options.timeouts),
            feeds: Feeds::default(),
            failure: None,
            called_at: clock::now(),
            waiting: 0,
            has_asked: false,
            is_closed: false,
        };
        let shared = Arc::new(Shared {
            coordinator: Coordinator::find_or_create(&client).await?,
            client,
            group,
            topics: topics.into_iter().map(|it| (it.id(), (it.name().into(), it))).collect(),
            options,
            state: state.into(),
            has_news: Notify::new(),
            has_steps: Notify::new(),
            grants: watch::Sender::new(()),
            has_request: Notify::new(),
        });
        heartbeats::join(&shared, shared.options.start).await?;
        let (running, ended) = watch::channel(());
        tokio::spawn(run(shared.clone(), running));
        let consumer = Self(Arc::new(Handle { shared: shared.clone(), ended }));
        // The leaders finish any trim that did not know of this group.
        shared.state.lock().waiting += 1;
        let _waiting = Waiting(&shared);
        for (_, topic) in shared.topics.values().filter(|(_, topic)| topic.drops_applied()) {
            GroupStart::First.resolve(topic, (0..topic.partitions()).collect()).await?;
        }
        Ok(consumer)
    }

    /// The name of its group.
    pub fn group(&self) -> &str {
        &self.0.shared.group
    }

    /// The partitions that it reads now, each as its topic and its number.
    pub fn assignment(&self) -> Result<Vec<(Arc<str>, u32)>> {
        let shared = self.checked()?;
        let state = shared.state.lock();
        let mut all: Vec<_> =
            state.membership.active().map(|(key, ..)| (shared.name_of(key), key.index)).collect();
        all.sort();
        Ok(all)
    }

    #[inline]
    fn checked(&self) -> Result<&Arc<Shared>> {
        self.0.shared.client.session.check().map(|()| &self.0.shared)
    }

    /// The next event, or `None` if that takes a wait. It can be called again after an error.
    pub fn try_next_event(&self) -> Result<Option<ConsumerEvent>> {
        let shared = self.checked()?;
        let (state, now) = (&mut *shared.state.lock(), clock::now_at_the_latest());
        shared.on_poll(state, now)?;
        if let Some(notice) = state.membership.next_notice() {
            return Ok(Some(shared.event(notice)));
        }
        state.failure.take().map_or(Ok(()), Err)?;
        while state.membership.has_lease(now)
            && let Some((key, entry, position)) = state.feeds.next(now)
        {
            state.membership.on_given(key, position);
            if let Ok(Some(entry)) = entry {
                let (topic, partition) = (shared.name_of(key), key.index);
                return Ok(Some(ConsumerEvent::Entry(ConsumedEntry { topic, partition, entry })));
            }
            shared.has_steps.notify_one();
            entry.inspect_err(|_| state.feeds.seek(key, position, None))?;
        }
        Ok(None)
    }

    /// Waits until [`Self::try_next_event`] may have something.
    pub async fn wait(&self) -> Result<()> {
        let shared = self.checked()?;
        shared.state.lock().waiting += 1;
        let _waiting = Waiting(shared);
        let has_something = |state: &mut State| {
            let now = clock::now_at_the_latest();
            shared.client.session.check()?;
            shared.on_poll(state, now)?;
            let has_entries = state.feeds.has_entries() && state.membership.has_lease(now);
            Ok(has_entries || state.membership.has_notice() || state.failure.is_some())
        };
        shared.until(has_something).await
    }

    /// Waits for the next event, across failovers.
    pub async fn next_event(&self) -> Result<ConsumerEvent> {
        loop {
            match self.try_next_event()? {
                Some(event) => return Ok(event),
                None => self.wait().await?,
            }
        }
    }

    /// Waits for the next entry, and passes over other events. This suits a program that commits
    /// each entry before it asks for the next.
    pub async fn next(&self) -> Result<ConsumedEntry> {
        loop {
            if let ConsumerEvent::Entry(entry) = self.next_event().await? {
                return Ok(entry);
            }
        }
    }

    /// Stores that this entry has been handled, and so have all before it in its partition.
    ///
    /// It fails as `Conflict` if the partition is no longer this member's, and then moves nothing. A
    /// commit never moves an offset back.
    pub fn commit(&self, entry: &ConsumedEntry) -> Call<()> {
        self.commit_offset(&entry.topic, entry.partition, entry.offset() + 1, "")
    }

    /// The same for all entries before `offset`, which may not be beyond those that this member has
    /// been given. The next owner gets `metadata`, of 4 KiB at most.
    pub fn commit_offset(
        &self,
        topic: &str,
        partition: u32,
        offset: impl Into<Offset>,
        metadata: &str,
    ) -> Call<()> {
        let id = self.0.shared.topics.iter().find(|(_, (name, _))| **name == *topic).map(|it| it.0);
        let unread = || {
            Error::new(ErrorKind::InvalidInput, format!("this consumer does not read {topic:?}"))
        };
        self.send(|_| Ok(vec![(id.ok_or_else(unread)?.log(partition), offset.into())]), metadata)
    }

    /// Commits every entry that this member has been given of the partitions that it still owns.
    pub fn commit_all(&self) -> Call<()> {
        self.send(|membership| Ok(membership.uncommitted()), "")
    }

    fn send(
        &self,
        choose: impl FnOnce(&Membership) -> Result<Vec<(LogKey, Offset)>>,
        metadata: &str,
    ) -> Call<()> {
        let begun = self.checked().and_then(|shared| {
            // It is dropped after the lock is released.
            let mut committing = Committing {
                shared: shared.clone(),
                member: MemberId::default(),
                commits: Vec::new(),
                has_succeeded: false,
            };
            let mut state = shared.state.lock();
            if state.is_closed {
                return Err(closed());
            }
            (state.called_at, committing.member) = (clock::now(), state.membership.id().clone());
            for (key, offset) in choose(&state.membership)? {
                let named = |error: Error| {
                    let (topic, index) = (shared.name_of(key), key.index);
                    Error::new(
                        error.kind(),
                        format!("nothing was committed: {topic}/{index} {error}"),
                    )
                };
                let commit = state.membership.begin_commit(key, offset, metadata.into());
                committing.commits.extend(commit.map_err(named)?);
            }
            drop(state);
            Ok(committing)
        });
        self.0.shared.client.spawn(|_| async move {
            let mut committing = begun?;
            if !committing.commits.is_empty() {
                let Shared { coordinator, group, client, .. } = &*committing.shared;
                let request =
                    Request::Commit(committing.member.clone(), committing.commits.clone());
                coordinator.change(group, request, client.timeout).await?;
            }
            committing.has_succeeded = true;
            drop(committing);
            Ok(())
        })
    }

    /// Leaves the group, after any commits that are under way, so that the other members take over at
    /// once. It commits nothing itself. Closing again does nothing.
    pub fn close(&self) -> Call<()> {
        let executor = &self.0.shared.client.session.executor;
        if !executor.process.is_forked() {
            self.0.close();
        }
        let mut ended = self.0.ended.clone();
        Call::spawn(executor, async move {
            while ended.changed().await.is_ok() {}
            Ok(())
        })
    }
}

/// A consumer's task. `_running` goes with it.
async fn run(shared: Arc<Shared>, _running: watch::Sender<()>) {
    let mut closing = shared.client.session.closing.subscribe();
    let serve = async {
        let is_over =
            |state: &mut State| Ok(state.is_closed && !state.membership.has_commits_under_way());
        tokio::select! {
            never = heartbeats::run(&shared) => never,
            never = fetcher::run(&shared) => never,
            _ = shared.until(is_over) => {}
        }
        shared.leave().await;
    };
    tokio::select! {
        biased;
        _ = closing.wait_for(|closed| *closed) => {}
        () = serve => {}
    }
    shared.has_news.notify_waiters();
}
