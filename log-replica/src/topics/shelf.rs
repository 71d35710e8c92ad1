//! The directories of a node's partitions, and the jobs that wait for the disk.
//!
//! A directory is named `TOPIC-N-ID`, where only the topic's id counts. One that can no longer
//! serve is set aside: it stays as it is, and the next has `.1` after its name.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use log_core::Epoch;
use log_segment::bucket::{Prefix, Tier};
use log_segment::disk::{Access, Disk};
use log_segment::{Error, ErrorKind, Family, Options, Replica, Result, Staged};

use super::rebuild::Copy;
use super::records::{Label, LogKey, TopicId, decode, encode};
use crate::protocol::partition_store::{Fill, PartitionStore, Saved};
use crate::protocol::{self, ClusterRecord, Identity, NodeId, VersionedRecord};

/// A directory with this file is being deleted.
const DELETED: &str = "deleted";

/// What the catalog says of a partition, for the job that opens its directory.
pub(super) struct Order {
    /// Absent if the catalog lacks the topic or the record. The directory is then only looked at.
    pub known: Option<(Label, VersionedRecord)>,
    pub is_target: bool,
    /// The directories that the partition has here, the current one last.
    pub dirs: Vec<String>,
    /// The identity to give a new directory. Without one, none is made.
    pub identity: Option<Identity>,
    /// Whether the current directory has turned out to be of no use.
    pub is_spoiled: bool,
}

pub(super) enum Opened {
    Store(PartitionStore, Box<Saved>),
    /// There is no replica, and none was made.
    Absent,
    /// There is one that is not to run, with the reason if that is a fault.
    Idle(Box<Copy>, Option<Error>),
}

pub(super) enum Work {
    Protocol(PartitionStore, protocol::Job),
    Open(Box<Order>),
    Park(PartitionStore),
    Relabel(PartitionStore, Box<Label>),
    Close(PartitionStore),
    Delete(Vec<String>),
}

pub(super) enum Outcome {
    Protocol(protocol::Done),
    /// With the directories that there are now.
    Opened(Vec<String>, Result<Opened>),
    /// Of a job beside the protocol's, on a running replica.
    Chore(Result<()>),
    Relabeled(Result<()>),
    Closed,
    Crashed(Error),
}

/// Disk work for [`Shelf::run`]. Jobs may run at once and in any order.
pub struct Job {
    pub(super) key: LogKey,
    pub(super) work: Work,
}

/// The result of a [`Job`].
pub struct Done {
    pub(super) key: LogKey,
    pub(super) outcome: Outcome,
}

/// Syncs whose entries have been written, for [`Shelf::sync`].
#[derive(Default)]
pub struct Group {
    jobs: Vec<Job>,
    writes: Vec<Staged>,
}

impl Group {
    pub fn push(&mut self, job: Job, write: Staged) {
        self.jobs.push(job);
        self.writes.push(write);
    }

    pub fn jobs(&self) -> &[Job] {
        &self.jobs
    }
}

/// Kinds of job that should not queue behind each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Commits wait for these.
    Writes,
    /// Syncs for [`Job::stage`].
    Journal,
    /// Writes of a few bytes, with no sync.
    Marks,
    Reads,
    Directories,
    Compactions,
}

impl Job {
    pub fn key(&self) -> LogKey {
        self.key
    }

    pub fn is_sync(&self) -> bool {
        matches!(&self.work, Work::Protocol(_, job) if job.is_sync())
    }

    /// Writes the entries of a sync that the journal can make. It blocks.
    pub fn stage(&self) -> Option<Staged> {
        let Work::Protocol(store, job) = &self.work else { return None };
        store.for_journal(job)?.stage()
    }

    pub fn lane(&self) -> Lane {
        match &self.work {
            Work::Protocol(store, job) if store.for_journal(job).is_some() => Lane::Journal,
            Work::Protocol(store, job) if job.name() == "mark" && store.is_open() => Lane::Marks,
            Work::Protocol(_, job) if job.is_write() || job.name() == "mark" => Lane::Writes,
            Work::Protocol(_, job) if matches!(job.name(), "compact" | "pack") => Lane::Compactions,
            Work::Protocol(..) => Lane::Reads,
            _ => Lane::Directories,
        }
    }
}

impl Done {
    /// The result of a job that did not end as jobs do.
    pub fn crashed(key: LogKey, error: Error) -> Self {
        Self { key, outcome: Outcome::Crashed(error) }
    }
}

/// The folder of one node's partitions, which is locked while this lives.
pub struct Shelf {
    disk: Arc<dyn Disk>,
    family: Family,
    options: Options,
    id: NodeId,
    bucket: Option<Arc<dyn Prefix>>,
    /// The places in the bucket that open replicas use. One outlasts a change of its log's settings.
    tiers: Mutex<BTreeMap<LogKey, Weak<dyn Tier>>>,
}

/// The partition of a directory, and how many were set aside before it.
fn parse(name: &str) -> Option<(LogKey, u32)> {
    let mut parts = name.rsplitn(3, '-');
    let (last, index) = (parts.next()?, parts.next()?.parse().ok()?);
    let (id, number) = last.split_once('.').unwrap_or((last, "0"));
    Some((TopicId::parse(id)?.log(index), number.parse().ok()?))
}

fn dir_name(key: LogKey, topic: &str, after: Option<&String>) -> String {
    let number = after.and_then(|name| parse(name)).map(|(_, number)| format!(".{}", number + 1));
    format!("{topic:.64}-{}-{}{}", key.index, key.topic, number.unwrap_or_default())
}

impl Shelf {
    /// It blocks. `options` are for every log, before its topic's settings.
    pub fn open(
        disk: Arc<dyn Disk>,
        dir: &Path,
        options: Options,
        id: NodeId,
        journal_bytes: u64,
    ) -> Result<Self> {
        let family = Family::hold(disk.clone(), dir, journal_bytes)?;
        let options = options.disk(disk.clone()).in_family(&family);
        Ok(Self { family, disk, options, id, bucket: None, tiers: Mutex::default() })
    }

    /// Gives the topics that ask for it this bucket.
    #[must_use]
    pub fn with_bucket(self, bucket: Option<Arc<dyn Prefix>>) -> Self {
        Self { bucket, ..self }
    }

    fn options_for(&self, key: LogKey, label: &Label) -> Result<Options> {
        let options = label.settings.apply_to(self.options.clone());
        let Some(bucket) = self.bucket.as_ref().filter(|_| label.settings.is_in_bucket()) else {
            return Ok(options);
        };
        let (url, new) = bucket.partition(&label.name, key.index)?;
        let mut tiers = self.tiers.lock().unwrap_or_else(PoisonError::into_inner);
        let tier = tiers.get(&key).and_then(Weak::upgrade).unwrap_or(new);
        tiers.insert(key, Arc::downgrade(&tier));
        let options = options.bucket(url).open_tier(Arc::new(move |_| Ok(tier.clone())));
        Ok(label.settings.apply_bucket_to(options))
    }

    /// Has a new replica start where the bucket ends, if its partition has been restored.
    fn fill(
        &self,
        replica: &Replica,
        key: LogKey,
        label: &Label,
        record: &ClusterRecord,
    ) -> Result<()> {
        if !(label.settings.is_in_bucket() && record.is_unused() && record.epoch > Epoch(0)) {
            return Ok(());
        }
        let refusal = |cause| {
            let message =
                format!("the partition is to be restored, and this node's bucket {cause}");
            Error::new(ErrorKind::InvalidInput, message)
        };
        let bucket = self.bucket.as_ref().ok_or_else(|| refusal("is not set: give --bucket"))?;
        match bucket.partition(&label.name, key.index)?.1.refresh()? {
            published if published.summary.id() == record.log => {
                replica.restore(&published, label.settings.compaction().is_some())
            }
            _ => Err(refusal("has another log: correct --bucket")),
        }
    }

    /// The directories of each partition, the current one last. It blocks.
    pub fn list(&self) -> Result<BTreeMap<LogKey, Vec<String>>> {
        let names = self.family.list()?.into_iter();
        let sorted: BTreeMap<_, _> = names.filter_map(|name| Some((parse(&name)?, name))).collect();
        let mut dirs = BTreeMap::<_, Vec<_>>::new();
        sorted.into_iter().for_each(|((key, _), name)| dirs.entry(key).or_default().push(name));
        Ok(dirs)
    }

    /// Does a job. It blocks, and may be called from many threads at once.
    pub fn run(&self, Job { key, work }: Job) -> Done {
        let outcome = match work {
            Work::Protocol(store, job) => Outcome::Protocol(store.run(job)),
            Work::Open(mut order) => {
                let opened = self.open_replica(key, &mut order);
                if let (Ok(Opened::Store(..)), [aside @ .., _]) = (&opened, &order.dirs[..]) {
                    aside.iter().for_each(|name| self.family.abandon(name));
                }
                Outcome::Opened(order.dirs, opened)
            }
            Work::Park(store) => Outcome::Chore(store.park()),
            Work::Relabel(store, label) => {
                let saved = store.save(|saved| saved.label = encode(&label));
                let options = saved.and_then(|()| self.options_for(key, &label));
                Outcome::Relabeled(options.and_then(|options| store.set_options(options)))
            }
            Work::Close(store) => {
                if let Err(error) = store.close() {
                    tracing::warn!("{error}");
                }
                Outcome::Closed
            }
            Work::Delete(mut dirs) => {
                self.tiers.lock().unwrap_or_else(PoisonError::into_inner).remove(&key);
                let deleted = self.delete(&mut dirs).map(|()| Opened::Absent);
                Outcome::Opened(dirs, deleted)
            }
        };
        Done { key, outcome }
    }

    /// Ends the jobs of a group with one sync. It gives back those that [`Self::run`] has to end.
    pub fn sync(&self, Group { jobs, writes }: Group) -> (Vec<Done>, Vec<Job>) {
        let (mut done, mut refused) = (Vec::with_capacity(jobs.len()), Vec::new());
        for (job, is_durable) in jobs.into_iter().zip(self.family.sync(&writes)) {
            let outcome = Outcome::Protocol(protocol::Done::synced());
            if is_durable { done.push(Done { key: job.key, outcome }) } else { refused.push(job) }
        }
        (done, refused)
    }

    /// The oldest go first, or a crash would leave one that was set aside as the current one.
    fn delete(&self, dirs: &mut Vec<String>) -> Result<()> {
        while let Some(name) = dirs.first() {
            let dir = self.family.path(name);
            let marked = self.disk.open(&dir.join(DELETED), Access::Create);
            // If there is no room even for the mark, deleting is the way to make some.
            if marked.is_ok() {
                self.disk.sync_dir(&dir).map_err(|error| Error::io("sync", &dir, &error))?;
            }
            self.family.remove(name, DELETED)?;
            dirs.remove(0);
        }
        Ok(())
    }

    fn open_replica(&self, key: LogKey, order: &mut Order) -> Result<Opened> {
        let is_marked = |name: &String| {
            self.disk.open(&self.family.path(name).join(DELETED), Access::Read).is_ok()
        };
        if order.dirs.iter().any(is_marked) {
            self.delete(&mut order.dirs)?;
        }
        // It is safe to start over where another member has a copy, or a recovery has given it up.
        let may_start_over =
            order.known.as_ref().is_some_and(|(_, VersionedRecord { record, .. })| {
                record.seats().any(|id| id != self.id)
                    || record.is_unused() && record.epoch > Epoch(0)
            });
        let found = match order.dirs.last() {
            Some(_) if order.is_spoiled && may_start_over => Err(None),
            Some(name) => self.open_existing(key, &self.family.path(name), order),
            None => Ok(Opened::Absent),
        };
        let is_member = order.known.as_ref().map(|it| it.1.record.members.contains_key(&self.id));
        let is_set_aside = match found {
            Ok(Opened::Absent) => false,
            Ok(Opened::Idle(copy, None)) if is_member == Some(false) && !order.is_target => {
                let record = order.known.as_ref().map(|(_, stored)| stored);
                if !record.is_some_and(|stored| copy.is_superseded_by(stored)) {
                    return Ok(Opened::Idle(copy, None));
                }
                return self.delete(&mut order.dirs).map(|()| Opened::Absent);
            }
            Ok(opened) => return Ok(opened),
            Err(Some(error)) if error.kind() != ErrorKind::Damaged || !may_start_over => {
                return Err(error);
            }
            Err(_) => true,
        };
        if is_member == Some(false) && !order.is_target && !is_set_aside {
            self.delete(&mut order.dirs)?;
        }
        let (Some((label, versioned)), Some(identity), Some(true)) =
            (&order.known, order.identity, is_member)
        else {
            return Ok(Opened::Absent);
        };
        if let Some(old) = order.dirs.last().filter(|_| is_set_aside) {
            let old = self.family.path(old);
            tracing::warn!("{old:?} is of no use, and is set aside: copying the partition anew");
        }
        if is_set_aside || order.dirs.is_empty() {
            order.dirs.push(dir_name(key, &label.name, order.dirs.last()));
        }
        let dir = self.family.path(order.dirs.last().expect("there is one by now"));
        let saved =
            Saved { id: self.id, identity, versioned: versioned.clone(), label: encode(label) };
        let fill = |replica: &Replica| self.fill(replica, key, label, &versioned.record);
        let store = self.store(key, &dir, label, saved.clone(), Some(&fill))?;
        Ok(Opened::Store(store, saved.into()))
    }

    fn store(
        &self,
        key: LogKey,
        dir: &Path,
        label: &Label,
        saved: Saved,
        fill: Option<Fill<'_>>,
    ) -> Result<PartitionStore> {
        let is_only_copy = saved.versioned.record.seats().all(|id| id == self.id);
        let options = self.options_for(key, label)?.accepts_lost_journal(is_only_copy);
        PartitionStore::open(self.disk.clone(), dir.into(), options, saved, fill)
    }

    /// `Err(None)` if a recovery has gone on without this copy.
    fn open_existing(
        &self,
        key: LogKey,
        dir: &Path,
        order: &Order,
    ) -> Result<Opened, Option<Error>> {
        // A replica without its log has forgotten what it held, and must not pass for itself.
        let has_log = log_segment::log_id(self.disk.clone(), dir)?.is_some();
        let Some(mut saved) = Saved::read(self.disk.clone(), dir)?.filter(|_| has_log) else {
            return Ok(Opened::Absent);
        };
        if saved.id != self.id {
            let message = format!("{dir:?} is node {}'s: move it back, or delete it", saved.id);
            return Err(Some(Error::new(ErrorKind::InvalidInput, message)));
        }
        let (mut runs, mut fault, mut adopted) = (false, None, None);
        if let Some((_, stored)) = &order.known {
            let (own, new) = (&saved.versioned.record, &stored.record);
            let is_listed = new.members.contains_key(&self.id);
            if own.cluster == new.cluster {
                runs = is_listed
                    || stored.version <= saved.versioned.version
                        && own.members.contains_key(&self.id);
            } else if new.epoch <= own.epoch {
                let message = "the coordinator has lost its record, and made another: restart it \
                               from its copies with `tidelog recover`";
                fault = Some(Error::new(ErrorKind::Conflict, message));
            } else if new.admits(self.id, saved.identity) {
                (runs, adopted) = (true, Some(stored.clone()));
            } else if is_listed {
                return Err(None);
            }
        }
        let label: Label = decode(&saved.label)?;
        // A coordinator that was restored has an older one, which must not replace it.
        let listed = order.known.as_ref().map(|(label, _)| label);
        let newest = listed.filter(|it| it.revision >= label.revision).unwrap_or(&label);
        let store = self.store(key, dir, newest, saved.clone(), None)?;
        if !runs {
            let (identity, position) = (saved.identity, store.end());
            let copy = Copy { key, identity, label, versioned: saved.versioned, position };
            store.close()?;
            return Ok(Opened::Idle(copy.into(), fault));
        }
        if adopted.is_some() || *newest != label {
            saved.versioned = adopted.unwrap_or(saved.versioned);
            saved.label = encode(newest);
            store.save(|file| *file = saved.clone())?;
        }
        Ok(Opened::Store(store, saved.into()))
    }
}
