//! A client's calls about the cluster's topics.

use std::time::Duration;

use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};

use super::{Client, Topic};
use crate::Call;
use crate::api::topics::{
    Found, PartitionRecovery, RestoredPartition, TopicOptions, TopicRequest, TopicSummary,
};
use crate::topics::TopicId;
use crate::topics::admin::{check_name, is_internal};

impl Client {
    /// Runs `work` with a clone of this client and a name that has been checked.
    fn about<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(Self, String) -> F,
    ) -> Call<T> {
        let work = check_name(name).map(|()| work(self.clone(), name.to_owned()));
        self.spawn(|_| async { work?.await })
    }

    pub(super) async fn call_any(
        &self,
        request: TopicRequest,
        changes_state: bool,
    ) -> Result<crate::api::Response> {
        self.session.own.route.call_any(request, changes_state, self.timeout).await
    }

    pub(super) async fn find(&self, name: &str) -> Result<Found> {
        self.call_any(TopicRequest::Find(name.into()), false).await?.unpack()
    }

    /// Opens a topic. It fails as `NotALog` if there is none of this name.
    pub fn topic(&self, name: &str) -> Call<Topic> {
        self.about(name, |client, name| async move {
            let found = client.find(&name).await?;
            Ok(Topic::new(client, name, found))
        })
    }

    /// Makes a topic, and waits until every partition takes appends. It fails as `Conflict` if there
    /// is one of this name. The timeout counts from when the last partition became ready.
    pub fn create_topic(&self, name: &str, options: &TopicOptions) -> Call<Topic> {
        let (id, options) = (TopicId(OsDisk.random()), options.clone());
        self.about(name, |client, name| async move {
            client.call_any(TopicRequest::Create(id, name.clone(), options), true).await?;
            client.await_leaders(id, name, 0).await
        })
    }

    /// Changes a topic's settings or replicas, or adds partitions and waits until they take appends.
    ///
    /// More partitions send keys to other partitions than before. Clients follow within a minute.
    pub fn alter_topic(&self, name: &str, options: &TopicOptions) -> Call<Topic> {
        let options = options.clone();
        self.about(name, |client, name| async move {
            let Found { id, leaders, .. } = client.find(&name).await?;
            client.call_any(TopicRequest::Alter(id, name.clone(), options), true).await?;
            client.await_leaders(id, name, leaders.len()).await
        })
    }

    /// Opens a topic once its partitions from `first` on have leaders.
    async fn await_leaders(self, id: TopicId, name: String, first: usize) -> Result<Topic> {
        let (mut fewest, mut since) = (usize::MAX, Instant::now());
        loop {
            let status = self.call_any(TopicRequest::Describe(id, name.clone()), false).await?;
            let partitions = status.into_report::<crate::TopicStatus>()?.partitions;
            let waiting = partitions.iter().skip(first).filter(|it| it.leader.is_none()).count();
            if waiting == 0 {
                let found = self.find(&name).await?;
                return (found.id == id)
                    .then(|| Topic::new(self, name.clone(), found))
                    .ok_or_else(|| super::scope::deleted(&name));
            }
            if waiting < fewest {
                (fewest, since) = (waiting, Instant::now());
            } else if since.elapsed() > self.timeout {
                let message = format!(
                    "the topic {name:?} is stored, but {waiting} of its partitions have no leader \
                     yet: see `tidelog status`"
                );
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            sleep(Duration::from_millis(10 + waiting as u64 / 10)).await;
        }
    }

    /// Deletes a topic with all its entries and cursors. The nodes delete the files soon after.
    pub fn delete_topic(&self, name: &str) -> Call<()> {
        self.about(name, |client, name| async move {
            let id = client.find(&name).await?.id;
            client.call_any(TopicRequest::Delete(id, name.clone()), true).await?;
            client.session.topics.lock().remove(&name);
            Ok(())
        })
    }

    /// Every topic that this client may use, in order of name.
    pub fn topics(&self) -> Call<Vec<TopicSummary>> {
        let client = self.clone();
        self.spawn(
            |_| async move { client.call_any(TopicRequest::List, false).await?.into_report() },
        )
    }

    /// Brings back the topics in a bucket, with their cursors and groups' offsets, and waits until
    /// they take appends. The cluster must have been started with this `bucket`. Whichever cluster
    /// has published there before can do so no more.
    ///
    /// Only compacted topics are downloaded. If it is cut short, call it again.
    pub fn restore(&self, bucket: &str) -> Call<Vec<RestoredPartition>> {
        let (client, begin) = (self.clone(), TopicRequest::BeginRestore(bucket.into()));
        self.spawn(|_| async move {
            let topics: Vec<(TopicId, String)> = client.call_any(begin, true).await?.unpack()?;
            let (mut restored, mut awaited) = (Vec::new(), Vec::new());
            for (id, name) in topics {
                let answer = client.call_any(TopicRequest::RestoreTopic(id), true).await?;
                let partitions: Vec<RestoredPartition> = answer.into_report()?;
                awaited.extend((!partitions.is_empty()).then_some((id, name)));
                restored.extend(partitions.into_iter().filter(|it| !is_internal(&it.topic)));
            }
            for (id, name) in awaited {
                client.clone().await_leaders(id, name, 0).await?;
            }
            Ok(restored)
        })
    }

    /// Restarts partitions that have lost their quorum for good, each from the greatest copy on a
    /// node that is up, or from its bucket if that has more. **Entries that this copy lacks are lost, acknowledged or not.**
    ///
    /// It takes all partitions that cannot elect a leader, or those of one topic, or one of those. It also
    /// brings back topics whose record the coordinator has lost.
    pub fn recover_partitions(
        &self,
        topic: Option<&str>,
        partition: Option<u32>,
    ) -> Call<Vec<PartitionRecovery>> {
        let (client, request) =
            (self.clone(), TopicRequest::Recover(topic.map(String::from), partition));
        self.spawn(|_| async move {
            if let TopicRequest::Recover(None, Some(_)) = request {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    "a partition needs its topic's name",
                ));
            }
            client.call_any(request, true).await?.into_report()
        })
    }
}
