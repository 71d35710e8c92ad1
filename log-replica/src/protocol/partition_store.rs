//! The directory of one replica of a partition. Its log is open only while it is in use.
//!
//! A *parked* log has no descriptor, buffer or room allocated ahead. The protocol still knows its
//! position, and whatever needs more is a job, which opens the log again.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use log_core::{Batch, LogId, Offset, Position};
use log_segment::disk::Disk;
use log_segment::{Damage, Error, ErrorKind, Options, Register, Replica, SyncMode};
use serde::{Deserialize, Serialize};

use super::history::History;
use super::job::{Done, Job, Outcome, Work, Write, Written};
use super::record::{Identity, NodeId, VersionedRecord};
use super::storage::{Placed, Storage};
use super::trash::Trash;
use super::work;

/// The file that makes the directory a replica. It is written after the log has been made.
const FILE: &str = "partition";

const FORMAT: u8 = 1;

/// Room for a record with the most members, and a label with the longest name.
const CAPACITY: usize = 2000;

/// What a replica has promised, and what it is a replica of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub id: NodeId,
    pub identity: Identity,
    /// The last record that mattered. Its epoch is the fence.
    pub versioned: VersionedRecord,
    /// Names the topic, so that a lost catalog can be rebuilt.
    pub label: Bytes,
}

impl Saved {
    /// `None` if the directory has no such file.
    pub fn read(disk: Arc<dyn Disk>, dir: &Path) -> Result<Option<Self>, Error> {
        let path = dir.join(FILE);
        let Some(bytes) = Register::open(disk, &path, CAPACITY)?.read()? else { return Ok(None) };
        match bytes.split_first().map(|(&format, rest)| (format, postcard::take_from_bytes(rest))) {
            Some((FORMAT, Ok((saved, [])))) => Ok(Some(saved)),
            Some((format, _)) if format > FORMAT => {
                let message = format!("{path:?} has the later format {format}: upgrade this node");
                Err(Error::new(ErrorKind::Unsupported, message))
            }
            _ => Err(Error::new(ErrorKind::Damaged, format!("{path:?} is no partition's file"))),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![FORMAT]).expect("the state always encodes")
    }
}

pub(crate) type Fill<'a> = &'a dyn Fn(&Replica) -> Result<(), Error>;

/// All that is known of a log that is not open. Everything in it is durable.
#[derive(Clone)]
struct Parked {
    first_offset: Offset,
    high_watermark: Offset,
    position: Position,
    epochs: Vec<Position>,
    is_packing_due: bool,
}

enum State {
    /// Whoever uses the log outside the lock holds a clone.
    Open(Arc<Replica>),
    Parked(Parked),
}

/// What changes only with a disk call. Its lock is held meanwhile.
struct Files {
    saved: Saved,
    register: Register,
    is_closed: bool,
}

struct Inner {
    dir: PathBuf,
    log: LogId,
    options: Mutex<Options>,
    has_old_options: AtomicBool,
    /// Never held during a disk call.
    state: Mutex<State>,
    files: Mutex<Files>,
    trash: Trash,
}

/// One replica of a partition. Clones share it. Unstable.
#[derive(Clone)]
pub struct PartitionStore(Arc<Inner>);

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn for_partition(options: Options) -> Options {
    // The protocol decides when to sync, and bounds what waits, so a submit never blocks.
    options.sync_mode(SyncMode::Manual).queue_bytes(1 << 30)
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "this node's replica of the partition is closed")
}

impl PartitionStore {
    /// Opens the replica that `saved` describes. With `fill` it makes the log, gives that what it is to
    /// start with, and then makes the file.
    pub(crate) fn open(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        options: Options,
        saved: Saved,
        fill: Option<Fill<'_>>,
    ) -> Result<Self, Error> {
        let (options, log) =
            (for_partition(options).disk(disk.clone()), saved.versioned.record.log);
        let replica = options.clone().create(fill.is_some()).open_replica(&dir, log)?;
        let register = Register::open(disk, dir.join(FILE), CAPACITY)?;
        if let Some(fill) = fill {
            fill(&replica)?;
            register.write(&saved.to_bytes())?;
        }
        Ok(Self(Arc::new(Inner {
            dir,
            log,
            options: options.into(),
            has_old_options: false.into(),
            state: State::Open(replica.into()).into(),
            files: Files { saved, register, is_closed: false }.into(),
            trash: Trash::default(),
        })))
    }

    /// Changes the file, durably.
    pub(crate) fn save(&self, change: impl FnOnce(&mut Saved)) -> Result<(), Error> {
        let mut files = locked(&self.0.files);
        if files.is_closed {
            return Err(closed());
        }
        let mut saved = files.saved.clone();
        change(&mut saved);
        files.register.write(&saved.to_bytes())?;
        files.saved = saved;
        Ok(())
    }

    /// Has the log take these. It is opened anew for that, as soon as nothing waits to be synced.
    pub(crate) fn set_options(&self, options: Options) -> Result<(), Error> {
        *locked(&self.0.options) = for_partition(options);
        self.0.has_old_options.store(true, Ordering::SeqCst);
        self.park()
    }

    fn if_open(&self) -> Option<Arc<Replica>> {
        match &*locked(&self.0.state) {
            State::Open(replica) => Some(replica.clone()),
            State::Parked(_) => None,
        }
    }

    /// The log, which stays open while the result lives. It blocks.
    pub fn pin(&self) -> Result<Arc<Replica>, Error> {
        if let Some(replica) = self.if_open() {
            return Ok(replica);
        }
        let files = locked(&self.0.files);
        if files.is_closed {
            return Err(closed());
        }
        if let Some(replica) = self.if_open() {
            return Ok(replica);
        }
        self.0.has_old_options.store(false, Ordering::SeqCst);
        let options = locked(&self.0.options).clone().create(false);
        let replica = Arc::new(options.open_replica(&self.0.dir, self.0.log)?);
        let mut state = locked(&self.0.state);
        if let State::Parked(parked) = &*state {
            if parked.position != Replica::position(&replica) {
                let message = format!(
                    "{:?} was changed while its log was idle: it ended at {}, and now ends at {}",
                    self.0.dir,
                    parked.position,
                    Replica::position(&replica)
                );
                return Err(Error::new(ErrorKind::Forked, message));
            }
            Replica::raise_high_watermark(&replica, parked.high_watermark)?;
        }
        *state = State::Open(replica.clone());
        Ok(replica)
    }

    /// Whether the log is open.
    pub fn is_open(&self) -> bool {
        matches!(*locked(&self.0.state), State::Open(_))
    }

    /// Whether damage has been found that is not mended yet.
    pub fn is_damaged(&self) -> bool {
        !self.damage().is_empty()
    }

    /// Where the log starts, and its high-water mark.
    pub fn bounds(&self) -> (Offset, Offset) {
        (self.first_offset(), self.high_watermark())
    }

    /// The end of all that has been submitted.
    pub fn end(&self) -> Position {
        self.position()
    }

    /// Closes the log until it is next needed, unless it is in use. It blocks.
    pub(crate) fn park(&self) -> Result<(), Error> {
        let _files = locked(&self.0.files);
        let mut state = locked(&self.0.state);
        let State::Open(replica) = &*state else { return Ok(()) };
        let is_used = Arc::strong_count(replica) > 1
            || replica.synced_position() != Replica::position(replica);
        // What is known of damage would be forgotten.
        if is_used || !Replica::damage(replica).is_empty() {
            return Ok(());
        }
        let replica = replica.clone();
        *state = State::Parked(Parked::of(&replica));
        drop(state);
        replica.log().close()
    }

    /// Syncs and closes the log for good. It blocks.
    pub fn close(&self) -> Result<(), Error> {
        let mut files = locked(&self.0.files);
        files.is_closed = true;
        drop(self.0.trash.take());
        let Some(replica) = self.if_open() else { return Ok(()) };
        *locked(&self.0.state) = State::Parked(Parked::of(&replica));
        replica.log().close()
    }

    /// Does a job. It blocks, and may be called from many threads at once.
    pub(crate) fn run(&self, Job(job): Job) -> Done {
        // A busy log is never idle for long, but is often so just after a sync.
        let parks = matches!(job, Work::Write(Write::Sync))
            && self.0.has_old_options.load(Ordering::SeqCst);
        // A fence must not be saved beside a log that is gone, so even that opens the log.
        let outcome = match (job, self.pin()) {
            (Work::PlanRetention(request, _), Err(error)) => {
                Outcome::RetentionPlanned(request, Err(error))
            }
            (_, Err(error)) => Outcome::Failed(error),
            (Work::Write(Write::Save(versioned)), Ok(_)) => {
                let result = self.save(|saved| saved.versioned = (*versioned).clone());
                Outcome::Written(Written::Save(versioned), result)
            }
            (job, Ok(replica)) => work::run(&replica, &self.0.trash, job),
        };
        Done(if parks { self.park().map_or_else(Outcome::Failed, |()| outcome) } else { outcome })
    }

    /// The log, if this job is a sync that the node's journal can make. It never blocks.
    pub(crate) fn for_journal(&self, job: &Job) -> Option<Arc<Replica>> {
        let is_plain_sync = job.is_sync() && !self.0.has_old_options.load(Ordering::SeqCst);
        is_plain_sync.then(|| self.if_open()).flatten().filter(|replica| replica.can_stage())
    }

    pub(super) fn trash(&self) -> &Trash {
        &self.0.trash
    }

    pub(super) fn storage(&self) -> Box<dyn Storage> {
        Box::new(self.clone())
    }

    fn look<T>(
        &self,
        open: impl FnOnce(&dyn Storage) -> T,
        parked: impl FnOnce(&mut Parked) -> T,
    ) -> T {
        match &mut *locked(&self.0.state) {
            State::Open(replica) => open(&**replica),
            State::Parked(known) => parked(known),
        }
    }
}

impl Parked {
    fn of(replica: &Replica) -> Self {
        Self {
            first_offset: replica.first_offset(),
            high_watermark: replica.high_watermark(),
            position: replica.position(),
            epochs: replica.epochs(),
            is_packing_due: replica.is_packing_due(),
        }
    }
}

impl std::fmt::Debug for PartitionStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("PartitionStore").field(&self.0.dir).finish()
    }
}

impl Storage for PartitionStore {
    fn first_offset(&self) -> Offset {
        self.look(|it| it.first_offset(), |it| it.first_offset)
    }

    fn high_watermark(&self) -> Offset {
        self.look(|it| it.high_watermark(), |it| it.high_watermark)
    }

    fn position(&self) -> Position {
        self.look(|it| it.position(), |it| it.position)
    }

    fn synced(&self) -> Position {
        self.look(|it| it.synced(), |it| it.position)
    }

    fn history(&self) -> History {
        self.look(|it| it.history(), |it| History(it.epochs.clone()))
    }

    fn damage(&self) -> Vec<Damage> {
        self.look(|it| it.damage(), |_| Vec::new())
    }

    /// New options may have turned compression on, which only opening the log shows.
    fn is_packing_due(&self) -> bool {
        let is_altered = || self.0.has_old_options.load(Ordering::SeqCst);
        self.look(|it| it.is_packing_due(), |it| it.is_packing_due || is_altered())
    }

    fn last_sequence(&self, producer: u64) -> Option<u64> {
        self.look(|it| it.last_sequence(producer), |_| None)
    }

    fn raise_high_watermark(&self, mark: Offset) -> Result<(), Error> {
        let raise = |it: &mut Parked| {
            it.high_watermark = it.high_watermark.max(mark.min(it.position.offset));
            Ok(())
        };
        self.look(|it| it.raise_high_watermark(mark), raise)
    }

    fn try_submit(&self, batch: &Batch) -> Result<Option<Placed>, Error> {
        self.look(|it| it.try_submit(batch), |_| Ok(None))
    }

    fn try_submit_encoded(&self, batches: &[u8]) -> Result<usize, Error> {
        self.look(|it| it.try_submit_encoded(batches), |_| Ok(0))
    }

    fn read_recent(&self, after: Position, max_bytes: usize) -> Option<(Bytes, Position)> {
        self.look(|it| it.read_recent(after, max_bytes), |_| None)
    }
}
