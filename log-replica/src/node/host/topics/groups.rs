//! Drives the [`GroupCoordinator`], while this node leads the groups' topic.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use log_core::{Batch, Epoch, Offset, Record};
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout, timeout_at};

use super::driver::Driver;
use super::log::TopicLog;
use super::requests::known;
use super::{RETRY_PAUSE, admin, members};
use crate::api::topics::{Found, TopicOptions};
use crate::api::{Failure, LONG_POLL, unexpected};
use crate::groups::kafka::{self, GroupError, ListedTopic, Rights};
use crate::groups::{self, GroupCoordinator, Now, Reply, Request, Round, Snapshot, TOPIC};
use crate::net::tls::{Access, Use};
use crate::node::host::Host;
use crate::node::host::requests::on_log;
use crate::node::hosted::Hosted;
use crate::protocol::{self, Ack, RequestId};
use crate::topics::{Key, Label, LogKey, Machine, TopicId};

/// How many entries a replay reads with one turn at the disk.
const REPLAY_STEP: u64 = 20_000;

/// A round's records are appended in batches of about this size.
const BATCH_BYTES: usize = 512 << 10;

struct Serving {
    coordinator: GroupCoordinator,
    askers: HashMap<RequestId, oneshot::Sender<Result<Reply>>>,
    kafka_askers: HashMap<RequestId, oneshot::Sender<Result<kafka::Reply, GroupError>>>,
    /// The version of the catalog whose topics the coordinator has, once a Kafka client has come.
    topics_version: Option<u64>,
}

impl Serving {
    /// Gives the coordinator the topics, if the catalog has changed.
    fn refresh_topics(&mut self, driver: &Driver) {
        let version = Some(*driver.watch_catalog().borrow());
        if std::mem::replace(&mut self.topics_version, version) == version {
            return;
        }
        let topics = driver.look(|it| Vec::from_iter(it.catalog().topics().cloned()));
        let listed = topics.iter().map(|topic| {
            let Label { name, partitions, settings, .. } = &topic.label;
            let (id, drops_applied) = (topic.id, settings.drops_applied());
            (name.clone(), ListedTopic { id, partitions: *partitions, drops_applied })
        });
        self.coordinator.handle_topics(now(driver), listed.collect());
    }
}

#[derive(Default)]
pub(super) struct Groups {
    /// Set once the topic has been replayed, and until its leadership is lost.
    serving: Mutex<Option<Serving>>,
    is_serving: watch::Sender<bool>,
    has_input: Notify,
    /// Numbers requests and connections.
    serial: AtomicU64,
}

/// One connection. Its end counts as the end of the members that used it.
pub(super) struct Caller {
    pub access: Arc<Access>,
    host: Arc<Host>,
    /// Its number, and the groups that it has members in.
    presence: Mutex<Option<(u64, HashSet<String>)>>,
}

impl Caller {
    pub fn new(host: &Arc<Host>, access: Arc<Access>) -> Self {
        Self { access, host: host.clone(), presence: Mutex::default() }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if let Some((connection, names)) = self.presence.get_mut()
            && let Some(driver) = self.host.topics.driver()
            && let Some(Serving { coordinator, .. }) = &mut *driver.groups.serving.lock()
        {
            for name in &*names {
                coordinator.handle_disconnected(driver.started.elapsed(), name, *connection);
            }
        }
    }
}

fn now(driver: &Driver) -> Now {
    Now { elapsed: driver.started.elapsed(), unix_millis: OsDisk.now() }
}

/// The one partition of the groups' topic.
pub(super) fn log_key(machine: &Machine) -> Option<LogKey> {
    machine.catalog().named(TOPIC).map(|topic| topic.id.log(0))
}

/// The partition and its epoch, if this node leads it.
fn leading(machine: &Machine) -> Option<(LogKey, Epoch)> {
    let (key, id) = (log_key(machine)?, machine.id());
    Some(machine.view(key)).filter(|view| view.leader == Some(id)).map(|view| (key, view.epoch))
}

/// Whether there is no groups' topic, as the coordinator confirms. After a forced recovery that is
/// not known until every node has been heard or removed.
pub(super) async fn check_absent(driver: &Driver) -> Result<()> {
    let name = driver.name(&Key::Name(TOPIC.into()));
    let heard = driver.look(|it| it.catalog().nodes.value.require_all_heard("the groups' offsets"));
    match driver.records.read(&name).await?.version {
        0 => heard,
        _ => Err(Error::new(ErrorKind::Unavailable, "the groups' topic is being made")),
    }
}

/// `None` if no group has ever been used, unless it `creates` their topic.
pub(super) async fn find(host: &Host, creates: bool) -> Result<Option<Found>> {
    match admin::find(host, TOPIC).await {
        Err(error) if error.kind() == ErrorKind::NotALog => {}
        found => return found.map(Some),
    }
    if members::read(host).await?.version == 0 {
        return Ok(None);
    }
    let driver = host.topics.started().await?;
    check_absent(&driver).await?;
    if !creates {
        return Ok(None);
    }
    super::bucket::restore::check_no_groups_are_due(host, &driver).await?;
    let options = TopicOptions::new().set("compact", "true").set("segment_bytes", "4MiB");
    match admin::create(host, TopicId(OsDisk.random()), TOPIC.into(), options).await {
        Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
        _ => admin::find(host, TOPIC).await.map(Some),
    }
}

/// Waits a while for a coordinator that is replaying its topic on this node.
async fn await_replay(driver: &Driver) {
    let is_serving = &driver.groups.is_serving;
    if !*is_serving.borrow() && driver.look(leading).is_some() {
        let _ = timeout(LONG_POLL, is_serving.subscribe().wait_for(|it| *it)).await;
    }
}

/// Gives the coordinator an input that it will reply to. Returns what `input` does, and the reply.
async fn ask<T>(
    driver: &Driver,
    input: impl FnOnce(&mut GroupCoordinator, RequestId) -> T,
) -> Result<(T, Reply), Failure> {
    let groups = &driver.groups;
    await_replay(driver).await;
    let (id, (asker, reply)) =
        (RequestId(groups.serial.fetch_add(1, Ordering::Relaxed)), oneshot::channel());
    let output = {
        let mut serving = groups.serving.lock();
        let Serving { coordinator, askers, .. } = serving.as_mut().ok_or(Failure::NotLeader)?;
        askers.insert(id, asker);
        input(coordinator, id)
    };
    groups.has_input.notify_one();
    let stopped = |_| Error::new(ErrorKind::OutcomeUnknown, "the group coordinator has stopped");
    Ok((output, reply.await.map_err(stopped)??))
}

/// Makes sure that the coordinator has this node's topics. The first time, this node catches up, since
/// the coordinator before may have known of later topics.
pub(super) async fn share_topics(driver: &Driver) -> Result<(), Failure> {
    await_replay(driver).await;
    let (groups, led) = (&driver.groups, driver.look(leading));
    let is_first =
        groups.serving.lock().as_ref().ok_or(Failure::NotLeader)?.topics_version.is_none();
    if is_first {
        driver.catch_up().await?;
    }
    let mut serving = groups.serving.lock();
    let serving = serving.as_mut().filter(|_| driver.look(leading) == led);
    serving.ok_or(Failure::NotLeader)?.refresh_topics(driver);
    Ok(())
}

/// Has the coordinator answer a Kafka client, after [`share_topics`]. `None` if there is no
/// coordinator on this node, or it stops meanwhile.
pub(super) async fn ask_kafka(
    driver: &Driver,
    name: &str,
    request: kafka::Request,
    access: &Access,
) -> Option<Result<kafka::Reply, GroupError>> {
    let groups = &driver.groups;
    let (id, (asker, reply)) =
        (RequestId(groups.serial.fetch_add(1, Ordering::Relaxed)), oneshot::channel());
    {
        let mut serving = groups.serving.lock();
        let serving = serving.as_mut().filter(|it| it.topics_version.is_some())?;
        let rights: Rights = &|topic| access.allows(Use::Read, topic);
        serving.kafka_askers.insert(id, asker);
        serving.coordinator.handle_kafka_request(now(driver), id, name, request, rights);
    }
    groups.has_input.notify_one();
    reply.await.ok()
}

/// What `look` sees, once that is known to be committed and current.
pub(super) async fn query<T>(
    driver: &Driver,
    look: impl FnOnce(&GroupCoordinator) -> T,
) -> Result<T, Failure> {
    let asked = ask(driver, |coordinator, id| {
        coordinator.handle_barrier(id);
        look(coordinator)
    });
    Ok(asked.await?.0)
}

/// What `look` sees now, which may be stale or never be committed. It wakes no log.
pub(super) fn peek<T>(driver: &Driver, look: impl FnOnce(&GroupCoordinator) -> T) -> Option<T> {
    driver.groups.serving.lock().as_ref().map(|serving| look(&serving.coordinator))
}

pub(super) async fn answer(
    host: &Host,
    caller: &Caller,
    name: &str,
    mut request: Request,
) -> Result<Reply, Failure> {
    let driver = host.topics.started().await?;
    let topics = match &mut request {
        Request::Join(join) => &mut join.topics[..],
        Request::Reset(topic) => std::slice::from_mut(topic),
        _ => &mut [],
    };
    if !topics.is_empty() {
        await_replay(&driver).await;
        // A topic that joins a group displaces any other of its name. With a stale catalog, a deleted
        // topic could so take the offsets of its successor away.
        if peek(&driver, |it| it.has_namesake(name, topics)) == Some(true) {
            driver.catch_up().await?;
        }
    }
    for topic in topics {
        let last = topic.id.log(topic.partitions.saturating_sub(1));
        known(host, last, &caller.access, Use::Read).await?;
        let label =
            driver.look(|it| Some(it.topic_of(last)?.label.clone())).ok_or_else(unexpected)?;
        (topic.name, topic.partitions) = (label.name, label.partitions);
    }
    let is_heartbeat = matches!(request, Request::Join(_) | Request::Heartbeat(_));
    let asked = ask(&driver, |coordinator, id| {
        let mut presence = caller.presence.lock();
        let (connection, names) = presence.get_or_insert_with(|| (id.0, HashSet::new()));
        let may_read = |topic: &str| caller.access.require(Use::Read, topic);
        coordinator.handle_request(now(&driver), (id, *connection), name, request, may_read);
        if is_heartbeat && !names.contains(name) {
            names.retain(|name| coordinator.has_members(name));
            names.insert(name.into());
        }
    });
    Ok(asked.await?.1)
}

pub(super) async fn run(host: &Host, driver: &Arc<Driver>) -> ! {
    let mut catalog = driver.watch_catalog();
    loop {
        let Some(key) = driver.look(log_key) else {
            let _ = catalog.changed().await;
            continue;
        };
        let Some(led @ (key, epoch)) = driver.await_log(key, 10 * LONG_POLL, leading).await else {
            continue;
        };
        let is_deposed = |machine: &Machine| (leading(machine) != Some(led)).then_some(());
        let deposed =
            async { while driver.await_log(key, LONG_POLL, is_deposed).await.is_none() {} };
        let log = TopicLog { driver: driver.clone(), key };
        let cause = tokio::select! {
            () = deposed => Error::from(Failure::NotLeader),
            Err(failure) = lead(host, &log, epoch) => Error::from(failure),
        };
        driver.groups.is_serving.send_replace(false);
        let askers = driver.groups.serving.lock().take().into_iter().flat_map(|it| it.askers);
        let message = format!("the group coordinator has stopped: {cause}");
        for (_, asker) in askers {
            let _ = asker.send(Err(Error::new(ErrorKind::OutcomeUnknown, &message)));
        }
        if driver.look(leading) == Some(led) {
            match cause.kind() {
                ErrorKind::Unavailable | ErrorKind::OutcomeUnknown => tracing::debug!("{message}"),
                _ => tracing::warn!("{message}"),
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}

/// The groups, and the offset after their last record.
async fn replay(host: &Host, log: &TopicLog, epoch: Epoch) -> Result<(Snapshot, Offset), Failure> {
    let confirmed = log.ask_in(Some(epoch), protocol::Request::ConfirmMark).await?;
    let protocol::Reply::Mark(end) = confirmed else { return Err(unexpected().into()) };
    let (mut snapshot, mut next) = (Snapshot::default(), log.bounds()?.first_offset);
    while next < end {
        let step = on_log(host, log, move |log| {
            let mut reader = log.read(next..end)?;
            for entry in reader.by_ref().take(REPLAY_STEP as usize) {
                let entry = entry?;
                snapshot.apply(entry.key().unwrap_or_default(), entry.value())?;
            }
            Ok((snapshot, reader.next_offset()))
        });
        let from = next;
        (snapshot, next) = step.await?;
        if next == from {
            return Err(Failure::NotLeader);
        }
    }
    Ok((snapshot, end))
}

async fn lead(host: &Host, log: &TopicLog, epoch: Epoch) -> Result<Infallible, Failure> {
    let (driver, groups) = (&*log.driver, &log.driver.groups);
    let (snapshot, mut end) = replay(host, log, epoch).await?;
    let mut catalog = driver.watch_catalog();
    let partitions =
        |id| driver.look(|it| it.catalog().topic(id).map_or(0, |topic| topic.label.partitions));
    let mut coordinator =
        GroupCoordinator::new(driver.started.elapsed(), snapshot, partitions, None);
    coordinator.limit_records(host.config.limits.entry_bytes);
    let (askers, kafka_askers) = Default::default();
    *groups.serving.lock() =
        Some(Serving { coordinator, askers, kafka_askers, topics_version: None });
    groups.is_serving.send_replace(true);
    fn with<T>(groups: &Groups, work: impl FnOnce(&mut Serving) -> T) -> T {
        work(groups.serving.lock().as_mut().expect("it is taken only after this has ended"))
    }

    let keep_time = async {
        let mut looked = Duration::ZERO;
        loop {
            let due = with(groups, |serving| {
                let now = now(driver);
                if now.elapsed > looked + RETRY_PAUSE && catalog.has_changed().unwrap_or(false) {
                    catalog.mark_unchanged();
                    serving.coordinator.handle_partitions(now.elapsed, partitions);
                    if serving.topics_version.is_some() {
                        serving.refresh_topics(driver);
                    }
                    looked = now.elapsed;
                }
                serving.coordinator.handle_timeout(now);
                serving.coordinator.poll_timeout()
            });
            groups.has_input.notify_one();
            // A first member brings the next tick forward.
            let _ = timeout_at(driver.started + due, sleep(RETRY_PAUSE)).await;
        }
    };
    let commit = async {
        loop {
            let round = with(groups, |it| it.coordinator.poll_round(driver.started.elapsed()));
            let Some(Round { records, replies, kafka_replies }) = round else {
                groups.has_input.notified().await;
                // Requests that have arrived together share a round.
                tokio::task::yield_now().await;
                continue;
            };
            end = store(host, log, (epoch, end), &records).await?;
            with(groups, |Serving { askers, kafka_askers, .. }| {
                for (id, reply) in kafka_replies {
                    let _ = kafka_askers.remove(&id).map(|asker| asker.send(reply));
                }
                for (id, reply) in replies {
                    let _ = askers.remove(&id).map(|asker| asker.send(reply));
                }
            });
        }
    };
    tokio::select! {
        never = keep_time => never,
        failed = commit => failed,
    }
}

/// Commits the records from offset `end` on, and returns the new end.
async fn store(
    host: &Host,
    log: &TopicLog,
    (epoch, mut end): (Epoch, Offset),
    mut records: &[groups::Record],
) -> Result<Offset, Failure> {
    if records.is_empty() {
        log.ask_in(Some(epoch), protocol::Request::ConfirmMark).await?;
    }
    while !records.is_empty() {
        let mut batch = Batch::new();
        batch.set_if_next_offset(end);
        while batch.bytes() < BATCH_BYTES.min(host.config.limits.batch_bytes / 2)
            && let Some(groups::Record { key, value }) = records.split_off_first()
        {
            batch
                .push(value.as_ref().map_or(Record::tombstone(key), |it| Record::new(it).key(key)));
        }
        end += batch.len() as u64;
        let append = protocol::Request::Append { batch, ack: Ack::Committed, pipelined: false };
        log.ask_in(Some(epoch), append).await?;
    }
    Ok(end)
}
