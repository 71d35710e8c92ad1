//! The consumer groups, for one client.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use log_segment::Error;
use regex_lite::RegexBuilder;

use super::super::{groups, lag};
use super::{Broker, Session, Use, check_name, is_internal};
use crate::api::{Failure, LONG_POLL};
use crate::groups::GroupCoordinator;
pub use crate::groups::kafka::*;
use crate::topics::Machine;
use crate::topics::rebuild::is_recovered_between;

/// A subscription's pattern: its text, what that compiles to, and the time to match all topics.
const MAX_PATTERN_BYTES: usize = 16 << 10;
const MAX_COMPILED_BYTES: usize = 1 << 20;
const MAX_MATCH_TIME: Duration = Duration::from_secs(2);

fn unavailable(error: Error) -> GroupError {
    Code::CoordinatorNotAvailable.because(error.to_string())
}

fn not_coordinator() -> GroupError {
    Code::NotCoordinator.because("this node does not coordinate the groups now")
}

impl From<Failure> for GroupError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NotLeader => not_coordinator(),
            failure => unavailable(failure.into()),
        }
    }
}

/// Those of the `names` that the whole pattern matches.
fn matching<'a>(
    pattern: &str,
    names: impl Iterator<Item = &'a str>,
) -> Result<BTreeSet<String>, GroupError> {
    let refuse = |cause: String| {
        Code::InvalidRegularExpression.because(format!("the subscription's pattern {cause}"))
    };
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(refuse(format!("has over {MAX_PATTERN_BYTES} bytes: shorten it")));
    }
    let compile = |text: &str| RegexBuilder::new(text).size_limit(MAX_COMPILED_BYTES).build();
    // It is checked alone first, since `a)|(b` would be valid between the brackets.
    let regex = compile(pattern).and_then(|_| compile(&format!("^(?:{pattern})$")));
    let regex = regex.map_err(|error| refuse(format!("is not valid: {error}")))?;
    let (started, mut matched) = (Instant::now(), BTreeSet::new());
    for name in names {
        matched.extend(regex.is_match(name).then(|| name.to_owned()));
        if started.elapsed() > MAX_MATCH_TIME {
            return Err(refuse("takes too long to match: simplify it".into()));
        }
    }
    Ok(matched)
}

impl Session {
    /// The node that coordinates every group. Their topic is made on first use.
    pub async fn group_coordinator(&self) -> Result<Broker, GroupError> {
        let key = match self.driver.look(groups::log_key) {
            Some(key) => Some(key),
            None => {
                groups::find(&self.host, true).await.map_err(unavailable)?;
                self.catch_up().await.map_err(unavailable)?;
                self.driver.look(groups::log_key)
            }
        };
        let leaderless =
            || Code::CoordinatorNotAvailable.because("the groups have no coordinator yet");
        let key = key.ok_or_else(leaderless)?;
        let leader = |machine: &Machine| machine.view(key).leader;
        if self.driver.look(leader).is_none() {
            self.driver.tell(|machine, _| machine.hasten(key));
        }
        let leader = self.driver.await_log(key, LONG_POLL, leader).await.ok_or_else(leaderless)?;
        self.brokers().into_iter().find(|broker| broker.id == leader).ok_or_else(|| {
            Code::CoordinatorNotAvailable.because(format!(
                "node {leader} coordinates the groups, and serves no Kafka clients: start it with --kafka"
            ))
        })
    }

    /// Has the coordinator carry out a request. The answer to a join or a sync can take long.
    pub async fn ask_group(&self, name: &str, mut request: Request) -> Result<Reply, GroupError> {
        groups::share_topics(&self.driver).await?;
        match &mut request {
            Request::Commit { topics, .. } => self.add_epochs(topics).await?,
            Request::ConsumerHeartbeat(heartbeat) => self.add_matches(name, heartbeat).await?,
            _ => {}
        }
        let reply = groups::ask_kafka(&self.driver, name, request, &self.access).await;
        reply.unwrap_or_else(|| Err(not_coordinator()))
    }

    /// Gives each commit its partition's epoch. A partition may be too new for this node to know.
    async fn add_epochs(
        &self,
        topics: &mut [(String, Vec<OffsetCommit>)],
    ) -> Result<(), GroupError> {
        let mut add = |machine: &Machine| {
            let mut are_all_known = true;
            for (name, commits) in topics.iter_mut() {
                let topic = machine.catalog().named(name);
                let could_exist = check_name(name).is_ok() && self.access.allows(Use::Read, name);
                for commit in commits {
                    let Ok(index) = u32::try_from(commit.partition) else { continue };
                    match topic.filter(|it| index < it.label.partitions) {
                        Some(topic) => {
                            commit.current_epoch = machine.view(topic.id.log(index)).epoch
                        }
                        None => are_all_known &= !could_exist,
                    }
                }
            }
            are_all_known
        };
        if !self.driver.look(&mut add) {
            self.catch_up().await.map_err(unavailable)?;
            groups::share_topics(&self.driver).await?;
            self.driver.look(add);
        }
        Ok(())
    }

    /// Matches the member's pattern, off the event loop, if it or the topics have changed.
    async fn add_matches(
        &self,
        group: &str,
        heartbeat: &mut ConsumerHeartbeat,
    ) -> Result<(), GroupError> {
        let unmatched = |it: &GroupCoordinator| {
            let pattern = it.kafka_view(&|_| true).unmatched_pattern(group, heartbeat)?;
            Some((pattern, it.directory().clone()))
        };
        let unmatched = groups::peek(&self.driver, unmatched).ok_or_else(not_coordinator)?;
        let Some((pattern, directory)) = unmatched else { return Ok(()) };
        let access = self.access.clone();
        let matches = self.compute(move || {
            let is_readable = |name: &&str| !is_internal(name) && access.allows(Use::Read, name);
            let topics = matching(&pattern, directory.names().filter(is_readable))?;
            Ok::<_, GroupError>(Matches { pattern, version: directory.version(), topics })
        });
        heartbeat.matches = Some(matches.await.map_err(unavailable)??);
        Ok(())
    }

    /// What `look` sees of the groups, once that is known to be committed and current.
    pub async fn view_groups<T>(&self, look: impl FnOnce(View) -> T) -> Result<T, GroupError> {
        groups::share_topics(&self.driver).await?;
        let rights = |topic: &str| self.access.allows(Use::Read, topic);
        let look = |it: &GroupCoordinator| {
            (it.directory().version() > 0).then(|| look(it.kafka_view(&rights)))
        };
        groups::query(&self.driver, look).await?.ok_or_else(not_coordinator)
    }

    /// The groups that this node coordinates. A client asks every node and adds up the answers, so
    /// one may say "none" only while another has them.
    pub async fn list_groups(&self) -> Result<Vec<Listing>, GroupError> {
        if self.driver.look(groups::log_key).is_none() {
            return groups::check_absent(&self.driver)
                .await
                .map(|()| Vec::new())
                .map_err(unavailable);
        }
        match self.group_coordinator().await?.id == self.node_id() {
            true => self.view_groups(|view| view.list()).await,
            false => Ok(Vec::new()),
        }
    }

    /// Lowers each offset that is from before a recovery of its partition to where that cut it.
    /// Otherwise the group would skip the entries that have been appended since.
    pub async fn lower_recovered(&self, topics: &mut [FetchedTopic]) -> Result<(), GroupError> {
        for (key, offset) in topics.iter_mut().flat_map(|topic| &mut topic.offsets) {
            let StoredOffset { committed, as_sent } = offset;
            if is_recovered_between(
                committed.position.epoch,
                self.driver.look(|it| it.view(*key).epoch),
            ) {
                let end = lag::end_of_epoch(&self.host, *key, committed.position).await;
                let leaderless = || {
                    Code::CoordinatorNotAvailable.because("a recovered partition has no leader yet")
                };
                let end = end.ok_or_else(leaderless)?;
                if end < committed.position.offset {
                    (committed.position.offset, *as_sent) = (end, None);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_and_a_bad_or_huge_one_is_refused() {
        let matched =
            |pattern| matching(pattern, ["ab", "abc", "b"].into_iter()).map_err(|it| it.code);
        assert_eq!(matched("a.|b"), Ok(["ab".into(), "b".into()].into()));
        assert_eq!(matched("(^ab.+)"), Ok(["abc".into()].into()));
        for pattern in
            ["a)|(b", "[", "((a{1000}){1000}){1000}", &"(".repeat(10_000), &"a".repeat(20_000)]
        {
            assert_eq!(matched(pattern), Err(Code::InvalidRegularExpression));
        }
    }
}
