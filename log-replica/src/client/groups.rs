//! A client's calls about consumer groups, and its way to their coordinator.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use log_core::{Epoch, Offset, Position};
use log_segment::{Error, ErrorKind, Result};

use super::pool::{Lane, Request};
use super::route::{Manner, Route};
use super::scope::Scope;
use super::{Client, Consumer, ConsumerOptions, Topic};
use crate::Call;
use crate::api::Response;
use crate::api::groups::{GroupDescription, GroupSummary, Span};
use crate::api::topics::{Found, TopicRequest};
use crate::groups::{self, Subscribed, TOPIC, check_name};

/// How many partitions' leaders are asked at a time.
const AT_ONCE: usize = 64;

/// Where in each partition a group begins, or is reset to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupStart {
    /// At the first entry that is kept.
    #[default]
    First,
    /// After the last committed entry.
    End,
    /// So as to skip no entry of this time, in Unix milliseconds, or later.
    Time(i64),
    /// At this offset.
    Offset(Offset),
}

impl GroupStart {
    /// The position that it stands for in each of these partitions.
    pub(super) async fn resolve(
        self,
        topic: &Topic,
        indexes: Vec<u32>,
    ) -> Result<Vec<(u32, Position)>> {
        let resolve = |index| async move {
            let timed = match self {
                Self::Time(time) => topic.partition(index)?.offset_at(time).await?,
                _ => Offset(0),
            };
            let Span { epoch, start, mark, .. } = topic.span(index, Epoch(u64::MAX)).await?;
            let offset = match self {
                Self::First | Self::Time(_) => timed.min(mark).max(start),
                Self::End => mark,
                Self::Offset(offset) if offset < start => {
                    return Err(gone(topic, index, offset, start));
                }
                Self::Offset(offset) if offset > mark => {
                    let name = topic.name();
                    let message =
                        format!("offset {offset} is beyond the end of {name}/{index}, {mark}");
                    return Err(Error::new(ErrorKind::InvalidInput, message));
                }
                Self::Offset(offset) => offset,
            };
            Ok((index, Position::new(epoch, offset)))
        };
        futures_util::stream::iter(indexes).map(resolve).buffered(AT_ONCE).try_collect().await
    }
}

pub(super) fn gone(topic: &Topic, index: u32, asked: Offset, first: Offset) -> Error {
    Error::gone(asked, first).context(format_args!("{}/{index}", topic.name()))
}

pub(super) fn subscribed(topic: &Topic, offsets: Vec<(u32, Position)>) -> Subscribed {
    Subscribed {
        id: topic.id(),
        name: topic.name().into(),
        partitions: topic.partitions(),
        offsets,
    }
}

fn unknown(name: &str) -> Error {
    Error::new(ErrorKind::NotALog, format!("there is no group {name:?}: see `tidelog group list`"))
}

/// The way to the leader of the groups' topic.
#[derive(Clone)]
pub(super) struct Coordinator(Arc<Route>);

impl Coordinator {
    /// `None` if no group has ever been used, unless it `creates` their topic.
    async fn find(client: &Client, creates: bool) -> Result<Option<Self>> {
        if let Some(route) = client.session.groups.lock().clone() {
            return Ok(Some(Self(route)));
        }
        let found = client.call_any(TopicRequest::FindGroups(creates), false).await?;
        let Some(found) = found.unpack::<Option<Found>>()? else { return Ok(None) };
        let scope = Scope::partition(TOPIC.into(), 0, Some(&found));
        let route = client.session.own.route.beside(scope);
        if let Some((leader, epoch)) = found.leaders.first().copied().flatten()
            && let Some(address) = found.nodes.get(&leader)
        {
            route.hint(address.clone(), epoch);
        }
        Ok(Some(Self(client.session.groups.lock().get_or_insert(route.into()).clone())))
    }

    pub async fn find_or_create(client: &Client) -> Result<Self> {
        let no_topics = || Error::new(ErrorKind::NotALog, "the cluster has no topics");
        Self::find(client, true).await?.ok_or_else(no_topics)
    }

    async fn call(
        &self,
        request: TopicRequest,
        manner: Manner<'_>,
        limit: Duration,
    ) -> Result<Response> {
        // The route would take a missing group or topic for the end of its own.
        let missing = parking_lot::Mutex::new(None);
        let on_failure = |error: &Error| {
            *missing.lock() = Some(error.clone()).filter(|it| it.kind() == ErrorKind::NotALog);
            (manner.on_failure)(error);
        };
        let manner = Manner { lane: Lane::Groups, on_failure: &on_failure, ..manner };
        let answer =
            self.0.call_leader_with(|_| Request::Topics(request.clone()), manner, limit).await;
        answer.map_err(|error| missing.into_inner().unwrap_or(error))
    }

    pub async fn ask(
        &self,
        group: &str,
        request: groups::Request,
        manner: Manner<'_>,
        limit: Duration,
    ) -> Result<groups::Reply> {
        self.call(TopicRequest::Group(group.into(), request), manner, limit).await?.unpack()
    }

    /// For a request that changes the group.
    pub async fn change(
        &self,
        group: &str,
        request: groups::Request,
        limit: Duration,
    ) -> Result<()> {
        self.ask(group, request, Manner { changes_state: true, ..Manner::PLAIN }, limit)
            .await
            .map(drop)
    }

    /// Gives up on a connection that has gone silent.
    pub fn hang_up(&self) {
        self.0.leave_leader(Lane::Groups);
    }

    pub async fn describe(&self, name: &str, limit: Duration) -> Result<GroupDescription> {
        match self.call(TopicRequest::DescribeGroup(name.into()), Manner::PLAIN, limit).await {
            Err(error) if error.kind() == ErrorKind::NotALog => Err(unknown(name)),
            answer => answer?.into_report(),
        }
    }
}

impl Client {
    /// Runs `work` with a clone of this client and a group's name that has been checked.
    fn about_group<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(Self, String) -> F,
    ) -> Call<T> {
        let work = check_name("group", name).map(|()| work(self.clone(), name.to_owned()));
        self.spawn(|_| async { work?.await })
    }

    /// Joins a consumer group, which is made if there is none of this name. The group shares the
    /// partitions of `topics` among its members, and remembers how far each has been handled.
    pub fn consume(
        &self,
        group: &str,
        topics: &[&str],
        options: &ConsumerOptions,
    ) -> Call<Consumer> {
        let names =
            std::collections::BTreeSet::from_iter(topics.iter().map(|name| name.to_string()));
        let options = options.clone();
        self.about_group(group, |client, group| async move {
            let mut topics = Vec::new();
            for name in names {
                topics.push(client.topic(&name).await?);
            }
            Consumer::join(client, group, topics, options).await
        })
    }

    /// Every group whose topics this client may read, in order of name.
    pub fn groups(&self) -> Call<Vec<GroupSummary>> {
        let client = self.clone();
        self.spawn(|_| async move {
            let Some(coordinator) = Coordinator::find(&client, false).await? else {
                return Ok(Vec::new());
            };
            coordinator
                .call(TopicRequest::ListGroups, Manner::PLAIN, client.timeout)
                .await?
                .into_report()
        })
    }

    /// A group's members, offsets and lag. It fails as `NotALog` if there is none of this name.
    pub fn describe_group(&self, name: &str) -> Call<GroupDescription> {
        self.about_group(name, |client, name| async move {
            let coordinator =
                Coordinator::find(&client, false).await?.ok_or_else(|| unknown(&name))?;
            coordinator.describe(&name, client.timeout).await
        })
    }

    /// Moves a group's offsets in one partition of a topic, or in all. It makes the group if there is
    /// none, and fails as `Conflict` while the group has members.
    pub fn reset_group(
        &self,
        name: &str,
        topic: &str,
        partition: Option<u32>,
        to: GroupStart,
    ) -> Call<()> {
        let topic = self.topic(topic);
        self.about_group(name, |client, name| async move {
            let (topic, coordinator) = (topic.await?, Coordinator::find_or_create(&client).await?);
            let mut indexes =
                partition.map_or_else(|| (0..topic.partitions()).collect(), |it| vec![it]);
            while !indexes.is_empty() {
                let offsets = to.resolve(&topic, indexes.clone()).await?;
                let reset = groups::Request::Reset(subscribed(&topic, offsets.clone()));
                coordinator.change(&name, reset, client.timeout).await?;
                if !topic.drops_applied() {
                    break;
                }
                // A trim may have been decided on meanwhile. From now on the group holds any other.
                let starts = GroupStart::First.resolve(&topic, indexes).await?;
                let passed =
                    offsets.iter().zip(starts).filter(|(set, start)| set.1.offset < start.1.offset);
                indexes = passed.map(|(set, _)| set.0).collect();
            }
            Ok(())
        })
    }

    /// Deletes a group with its offsets. It fails as `Conflict` while the group has members.
    pub fn delete_group(&self, name: &str) -> Call<()> {
        self.about_group(name, |client, name| async move {
            client.describe_group(&name).await?;
            let coordinator = Coordinator::find_or_create(&client).await?;
            coordinator.change(&name, groups::Request::Delete, client.timeout).await
        })
    }
}
