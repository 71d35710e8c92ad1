//! The ways out of a loss, on a node that holds partitions. None of them deletes a copy that has
//! entries.
//!
//! After `recover DIR`, that node starts a new cluster, lists the old one's nodes as its own, and
//! rebuilds the catalog from their copies. Each of the others finds that its cluster has a
//! successor, stops, and at its next start sets its default log aside. It never joins the former
//! cluster again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt};
use log_core::Offset;
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Options, Result};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::bucket::restore;
use super::driver::Driver;
use super::health::ask_all;
use super::{FOLDER, RETRY_PAUSE, members};
use crate::api::topics::{PartitionRecovery, PeerRequest};
use crate::coordinator::Swap;
use crate::coordinator::raft::Embedded;
use crate::node::host::Host;
use crate::node::hosted::Hosted;
use crate::node::partition::{Partition, cursors};
use crate::protocol::{ClusterId, NodeId, Store, lock_node};
use crate::runtime::unblock;
use crate::topics::admin::{Presence, unknown_topic};
use crate::topics::rebuild::{self, Copy, Inventory, Plan};
use crate::topics::{Change, Key, LogKey, Machine, NodeEntry, Nodes, Topic, decode, encode};

/// How often a node that misses another asks whether its cluster has been recovered elsewhere.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Opening a register may write it, so only one thread uses any at a time.
static IN_USE: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

/// Whose partitions a node's folder holds. It is the file `cluster` there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Register {
    cluster: u128,
    /// The cluster that this one was recovered from.
    former: Option<u128>,
    pub nodes: Nodes,
}

impl Register {
    fn file(dir: &Path) -> Result<log_segment::Register> {
        log_segment::Register::open(Arc::new(OsDisk), dir.join(FOLDER).join("cluster"), 128 << 10)
    }

    fn read_now(dir: &Path) -> Result<Option<Self>> {
        let _alone = IN_USE.lock();
        match Self::file(dir).and_then(|file| file.read()) {
            // It is written again from the catalog.
            Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
            read => read?.map(|bytes| decode(&bytes)).transpose(),
        }
    }

    pub async fn read(dir: &Path) -> Result<Option<Self>> {
        let dir = dir.to_owned();
        unblock(move || Self::read_now(&dir)).await
    }

    async fn write(&self, dir: &Path) -> Result<()> {
        let (dir, bytes) = (dir.to_owned(), encode(self));
        unblock(move || {
            let _alone = IN_USE.lock();
            Self::file(&dir)?.write(&bytes)
        })
        .await
    }
}

/// Moves the default log and the coordinator's journal into a folder of their own.
fn set_aside(dir: &Path, why: &str) -> Result<()> {
    let _lock = lock_node(&OsDisk, dir)?;
    let aside = dir.join(format!("aside-{}", OsDisk.now()));
    tracing::warn!("{why}: moving the default log to {aside:?}, which can be deleted");
    let moved = || {
        OsDisk.create_dir(&aside)?;
        let names = OsDisk.list(dir)?.into_iter();
        let names = names.filter(|name| log_segment::is_log_file(name) || name == "coordinator");
        // With the node's file still there, a start after a crash comes here again.
        for name in names.chain(["node".into()]) {
            OsDisk.rename(&dir.join(&name), &aside.join(&name))?;
            OsDisk.sync_dir(dir)?;
        }
        OsDisk.sync_dir(&aside)
    };
    moved().map_err(|error| Error::io("move the default log to", &aside, &error))
}

/// What a node finds in its directory when it starts.
pub(in crate::node) struct Found {
    pub default_log: Store,
    pub holds_topics: bool,
    /// The cluster that its own was recovered from.
    pub former: Option<ClusterId>,
}

/// If the node holds topics, a default log that cannot go on is set aside, since emptying the
/// directory is then no way out. It blocks.
pub(in crate::node) fn open_default_log(dir: &Path, options: Options, id: NodeId) -> Result<Found> {
    let open = || Store::open(Arc::new(OsDisk), dir, options.clone(), id);
    if !dir.join(FOLDER).is_dir() {
        return Ok(Found { default_log: open()?, holds_topics: false, former: None });
    }
    let lock = lock_node(&OsDisk, dir)?;
    let saved = Store::saved_record(Arc::new(OsDisk), dir).ok().flatten().map(|saved| saved.record);
    let former = Register::read_now(dir)?.and_then(|register| register.former).map(ClusterId);
    drop(lock);
    if saved.as_ref().is_some_and(|record| Some(record.cluster) == former) {
        set_aside(dir, "the cluster has been recovered on another node")?;
    }
    match open() {
        Err(error)
            if error.kind() == ErrorKind::Damaged
                && saved.is_some_and(|it| it.seats().any(|seat| seat != id)) =>
        {
            set_aside(dir, &error.to_string())?;
            open()
        }
        opened => opened,
    }
    .map(|default_log| Found { default_log, holds_topics: true, former })
}

/// This node's cluster, and the one that it was recovered from.
pub(super) async fn ancestry(host: &Host) -> Result<Option<(u128, u128)>> {
    Ok(Register::read(&host.config.dir).await?.and_then(|it| Some((it.cluster, it.former?))))
}

/// If the node's cluster has been recovered on another node, notes that for the next start, and
/// returns what to tell the operator.
pub(in crate::node) async fn follow_successor(host: &Host) -> Option<Error> {
    let mut register = Register::read(&host.config.dir).await.ok()??;
    let ask = async |address: String| {
        let asked =
            timeout(LOOK_EVERY, host.topics.calls.ask_stranger(&address, PeerRequest::Ancestry));
        asked.await.ok()?.ok()?.unpack::<Option<(u128, u128)>>().ok()?
    };
    let own = host.cluster().map(|it| it.cluster);
    if own.is_none() || own != register.former {
        let mut answers =
            join_all(host.topics.calls.everyone().into_iter().map(ask)).await.into_iter().flatten();
        let (cluster, former) =
            answers.find(|(new, former)| *former == register.cluster && Some(*new) != own)?;
        (register.cluster, register.former) = (cluster, Some(former));
        register.write(&host.config.dir).await.ok()?;
    }
    // One that has only partitions, and has not started them, can simply go on.
    own?;
    let message = "the cluster has been recovered on another node: start this node again, on the same \
                   directory. It keeps its partitions, and `tidelog member add` gives it back its \
                   vote and the default log";
    Some(Error::new(ErrorKind::Unavailable, message))
}

/// Returns once the cluster has been recovered on another node.
pub(super) async fn await_successor(host: &Host) -> Error {
    let _ = host
        .topics
        .running
        .subscribe()
        .wait_for(|it| it.is_some() || host.topics.is_in_use())
        .await;
    loop {
        sleep(LOOK_EVERY).await;
        let all_are_up = |machine: &Machine| {
            machine.is_member()
                && machine
                    .catalog()
                    .nodes
                    .value
                    .entries
                    .keys()
                    .all(|&id| machine.presence(id) == Presence::Up)
        };
        if !host.topics.driver().is_some_and(|driver| driver.look(all_are_up))
            && let Some(advice) = follow_successor(host).await
        {
            return advice;
        }
    }
}

/// Brings the partitions' cursors along into a recovered cluster, from its former journals or from
/// a coordinator outside the nodes.
pub(in crate::node) async fn salvage_cursors(
    default_log: &Partition,
    dir: &Path,
    journals: &[PathBuf],
) -> Result<()> {
    let (records, cluster) = (default_log.records(), default_log.with_record(|it| it.cluster.0));
    let register = Register::read(dir)
        .await?
        .filter(|it| default_log.was_recovered() && Some(it.cluster) != cluster);
    let (Some(register), Some(cluster)) = (register, cluster) else { return Ok(()) };
    let [old, new] = [register.cluster, cluster].map(|it| records.topics_prefix(it) + "cursor/");
    let (journals, prefix) = (journals.to_vec(), old.clone());
    let salvage = move || {
        Ok(journals
            .iter()
            .flat_map(|it| Embedded::salvage(it, &prefix).unwrap_or_default())
            .collect())
    };
    let salvaged: Vec<_> = unblock(salvage).await?;
    let cursors = records.list(&old).await?.into_iter().chain(salvaged);
    let copy = async |(name, stored): (String, crate::coordinator::Versioned)| {
        records.swap(&name.replacen(&old, &new, 1), 0, Some(stored.value)).await.map(drop)
    };
    futures_util::stream::iter(cursors).map(copy).buffer_unordered(64).try_collect().await
}

/// Adds to a first record of the nodes those that only this node's register knows of: after a forced
/// recovery all of the former cluster's, and after the loss of that record those for topics only.
pub(super) async fn recall_nodes(host: &Host, nodes: &mut Nodes) -> Result<()> {
    let Some(register) = Register::read(&host.config.dir).await? else { return Ok(()) };
    let is_own = host.topics.cluster().is_some_and(|it| it.cluster == register.cluster);
    let is_former = !is_own && host.default_log.was_recovered();
    for (id, entry) in register.nodes.entries {
        if is_former || is_own && entry.is_topics_only {
            let entry = NodeEntry { is_topics_only: true, is_leaving: false, ..entry };
            nodes.entries.entry(id).or_insert(entry);
            nodes.unheard.extend(is_former.then_some(id));
        }
    }
    Ok(())
}

/// On the node that was recovered, lists the former cluster's nodes as those of the new one.
pub(super) async fn begin(host: &Host, register: &Register) -> Result<()> {
    match host.topics.cluster().is_some_and(|it| it.cluster != register.cluster) {
        true => members::update(host, Ok).await,
        false => Ok(()),
    }
}

/// Keeps the register up to date, and rebuilds the catalog after a forced recovery.
pub(super) async fn run(host: &Host, driver: &Driver, mut saved: Option<Register>) -> ! {
    let (cluster, mut catalog) =
        (host.topics.cluster().map_or(0, |it| it.cluster), driver.watch_catalog());
    let mut tried = BTreeSet::new();
    loop {
        let former = saved.as_ref().and_then(|it| match it.cluster == cluster {
            true => it.former,
            false => host.default_log.was_recovered().then_some(it.cluster),
        });
        let (nodes, is_steward) =
            driver.look(|it| (it.catalog().nodes.value.clone(), it.is_steward()));
        let register = Register { cluster, former, nodes };
        // A node that has noted a successor is about to stop, and must not forget it.
        if saved.as_ref() != Some(&register)
            && former != Some(cluster)
            && !register.nodes.entries.is_empty()
        {
            match register.write(&host.config.dir).await {
                Ok(()) => saved = Some(register.clone()),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        let up = driver.look(|it| {
            register
                .nodes
                .entries
                .keys()
                .copied()
                .filter(|&id| it.presence(id) == Presence::Up)
                .collect()
        });
        let has_news = tried != up || register.nodes.unheard.iter().any(|id| up.contains(id));
        if is_steward && !register.nodes.unheard.is_empty() && has_news {
            match rebuild(host, driver, |_, _| false, &mut BTreeMap::new()).await {
                Ok(()) => tried = up,
                Err(error) => tracing::debug!("cannot rebuild the topics yet: {error}"),
            }
        }
        sleep(RETRY_PAUSE).await;
        if register.nodes.unheard.is_empty() {
            let _ = catalog.changed().await;
        }
    }
}

async fn store(driver: &Driver, changes: Vec<Change>) -> Result<()> {
    let swap = async |change| match driver.swap(change).await? {
        Swap::Done(_) => Ok(()),
        Swap::Stale(_) => {
            Err(Error::new(ErrorKind::Unavailable, "the catalog has changed meanwhile"))
        }
    };
    futures_util::stream::iter(changes).map(swap).buffer_unordered(64).try_collect().await
}

/// Asks the nodes what they hold, and stores what the catalog lacks. Partitions without a quorum
/// restart from their greatest copy if `accepts_loss` says so.
async fn rebuild(
    host: &Host,
    driver: &Driver,
    accepts_loss: impl Fn(&Topic, u32) -> bool,
    restarted: &mut BTreeMap<LogKey, PartitionRecovery>,
) -> Result<()> {
    let logs_prefix = format!("{}{}", driver.prefix, Key::LOGS);
    driver.check_not_ahead().await?;
    let version = driver.catch_up().await?.max(driver.catch_up_with(&logs_prefix).await?);
    let mut inventory = Inventory::new();
    for (id, answer) in ask_all(host, driver, PeerRequest::Inventory(version)).await {
        inventory.extend(answer.unpack::<Option<Vec<Copy>>>()?.map(|copies| (id, copies)));
    }
    driver.catch_up_with(&logs_prefix).await?;
    let plan = |machine: &Machine, published: &_| {
        let mut nodes = machine.catalog().nodes.value.entries.keys();
        // A copy that is left out for a moment's delay would be lost for good.
        if let Some(id) =
            nodes.find(|&&id| machine.presence(id) == Presence::Up && !inventory.contains_key(&id))
        {
            let message = format!("node {id} has not looked at all its partitions yet");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        // One whose record has changed since the nodes were asked is alive, whatever they said.
        let is_still =
            |key| machine.catalog().logs.get(&key).is_none_or(|it| it.version <= version);
        let restarts =
            |topic: &Topic, index| accepts_loss(topic, index) && is_still(topic.id.log(index));
        Ok(rebuild::plan(machine.catalog(), &inventory, published, restarts, || OsDisk.random()))
    };
    let mut published = BTreeMap::new();
    let Plan { logs, names, restarts, .. } = loop {
        let plan = driver.look(|machine| plan(machine, &published))?;
        if plan.to_look_up.is_empty() {
            break plan;
        }
        let generation = restore::own_deed(host).await?.generation;
        for (key, name) in plan.to_look_up {
            let epoch = driver.look(|it| it.record(key).map(|it| it.epoch.next()));
            let fenced = restore::fence(host, &name, key, (generation, epoch.unwrap_or_default()));
            let busy = || {
                let message = format!("a deleted topic {name:?} has yet to leave the bucket");
                Error::new(ErrorKind::Unavailable, message)
            };
            published.insert(key, fenced.await?.ok_or_else(busy)?);
        }
    };
    for restart in &restarts {
        rewind_cursors(driver, restart.key, restart.end.offset).await?;
    }
    // A swap that fails may have happened, so the operator is told of each that is asked for.
    for rebuild::Restart { key, topic, from: node, is_from_bucket: from_bucket, end } in restarts {
        let (partition, next_offset) = (key.index, end.offset);
        let recovery = PartitionRecovery { topic, partition, node, from_bucket, next_offset };
        tracing::warn!("{recovery}");
        restarted.insert(key, recovery);
    }
    store(driver, logs).await?;
    store(driver, names).await?;
    members::update(host, |mut nodes| {
        nodes.unheard.retain(|id| !inventory.contains_key(id));
        Ok(nodes)
    })
    .await
}

/// A cursor past the entries that are left would skip their replacements.
async fn rewind_cursors(driver: &Driver, key: LogKey, end: Offset) -> Result<()> {
    if driver.look(|it| it.catalog().has_cursors(key)) {
        for (name, stored) in
            driver.records.list(&driver.name(&Key::Cursor(key, String::new()))).await?
        {
            if cursors::decode(&name, &stored).is_ok_and(|offset| offset > end) {
                driver.records.swap(&name, stored.version, Some(cursors::encode(end))).await?;
            }
        }
    }
    Ok(())
}

/// Restarts the partitions that have no quorum: all, those of one topic, or one.
pub(super) async fn restart(
    host: &Host,
    topic: Option<String>,
    index: Option<u32>,
) -> Result<Vec<PartitionRecovery>> {
    // To start the topics would end the way back to the first release, for nothing.
    if members::read(host).await?.version == 0
        && !host.topics.is_in_use()
        && Register::read(&host.config.dir).await?.is_none()
    {
        return topic.map_or(Ok(Vec::new()), |name| Err(unknown_topic(&name)));
    }
    let driver = members::start(host).await?;
    driver.catch_up().await?;
    // A node that has only just started, or died, must not cost a partition its best copy.
    let is_in_doubt = |machine: &Machine| {
        machine
            .catalog()
            .nodes
            .value
            .entries
            .keys()
            .any(|&id| machine.presence(id) == Presence::Away)
    };
    let settled = async {
        while driver.look(is_in_doubt) {
            sleep(RETRY_PAUSE).await;
        }
    };
    let _ =
        timeout((4 * host.config.protocol.failure_timeout).min(Duration::from_secs(5)), settled)
            .await;
    let is_meant = |it: &Topic, at| {
        topic.as_ref().is_none_or(|name| *name == it.label.name)
            && index.is_none_or(|index| index == at)
    };
    let mut restarted = BTreeMap::new();
    while let Err(error) = rebuild(host, &driver, is_meant, &mut restarted).await {
        // The client would ask again, and not hear of those that have a leader by then.
        if restarted.is_empty() {
            return Err(error);
        }
        sleep(RETRY_PAUSE).await;
    }
    driver.catch_up().await?;
    if let Some(name) = &topic {
        let partitions = driver.look(|it| it.catalog().named(name).map(|it| it.label.partitions));
        crate::topics::admin::check_index(
            name,
            index.unwrap_or(0),
            partitions.ok_or_else(|| unknown_topic(name))?,
        )?;
    }
    Ok(restarted.into_values().collect())
}
