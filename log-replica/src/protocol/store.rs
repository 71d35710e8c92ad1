//! A node's directory: its log and its own file, and the running of the protocol's jobs on them.
//!
//! The log is opened, made or adopted only once the node has a cluster to join. Until then a
//! directory that turns out to be the wrong one has had nothing in it changed.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use bytes::Bytes;
use log_core::{Batch, Offset, Position};
use log_segment::disk::{Disk, Lock};
use log_segment::{Damage, Error, ErrorKind, Log, Options, Replica, SyncMode};

use super::history::History;
use super::job::{Done, Job, Outcome, Work, Write, Written};
use super::message::LocalLog;
use super::node_file::{NodeFile, NodeState};
use super::record::{ClusterId, Identity, NodeId, VersionedRecord};
use super::storage::{INLINE_BYTES, Placed, Storage};
use super::trash::Trash;
use super::work;

/// The directory of one member. Clones share it.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    dir: PathBuf,
    options: Options,
    /// The node's file as it was at opening.
    found: NodeState,
    /// The log that a directory without a cluster held at opening.
    held: Option<LocalLog>,
    joined: OnceLock<(ClusterId, Replica)>,
    trash: Trash,
    /// Absent once closed.
    file: Mutex<Option<(NodeFile, Lock)>>,
}

/// Keeps a second node out of the directory, even before there is a log to lock.
pub(crate) fn lock(disk: &dyn Disk, dir: &Path) -> Result<Lock, Error> {
    let path = dir.join("node.lock");
    let lock = disk.try_lock(&path).map_err(|error| Error::io("lock", &path, &error))?;
    let message = || format!("{dir:?} is in use by a running node: stop it first");
    lock.ok_or_else(|| Error::new(ErrorKind::Locked, message()))
}

/// Makes `dir` and any missing parents, durably.
fn make_dir(disk: &dyn Disk, dir: &Path) -> std::io::Result<()> {
    let Some(parent) = dir.parent() else { return Ok(()) };
    if disk.list(dir).is_err() {
        make_dir(disk, parent)?;
        match disk.create_dir(dir) {
            Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => return Err(error),
            _ => disk.sync_dir(parent)?,
        }
    }
    Ok(())
}

impl Store {
    /// Opens the directory of node `id`, making it if need be. It blocks.
    pub fn open(
        disk: Arc<dyn Disk>,
        dir: &Path,
        options: Options,
        id: NodeId,
    ) -> Result<Self, Error> {
        let dir = std::path::absolute(dir).map_err(|error| Error::io("find", dir, &error))?;
        make_dir(&*disk, &dir).map_err(|error| Error::io("create", &dir, &error))?;
        let lock = lock(&*disk, &dir)?;
        // The protocol decides when to sync, and bounds what waits, so a submit never blocks.
        let options = options.disk(disk.clone()).sync_mode(SyncMode::Manual).queue_bytes(1 << 30);
        let file = NodeFile::open(disk.clone(), &dir)?;
        let state = file.read()?;
        if let Some(other) = state.as_ref().map(|state| state.id).filter(|&other| other != id) {
            let message = format!(
                "{dir:?} is the directory of node {other}, not of node {id}: \
                 start it as node {other}, or give node {id} a directory of its own"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let log = log_segment::log_id(disk.clone(), &dir)?;
        // A member without its log has forgotten what it held, and must not pass for itself.
        let is_whole = |s: &NodeState| log.is_some() || s.versioned.is_none() && s.former.is_none();
        let found = match state.filter(is_whole) {
            Some(state) => state,
            None => {
                let identity = Identity(disk.random());
                let state = NodeState { id, identity, versioned: None, former: None };
                file.write(&state)?;
                state
            }
        };
        let (joined, mut held) = (OnceLock::new(), None);
        if let Some(VersionedRecord { record, .. }) = &found.versioned {
            let replica = options.open_replica(&dir, record.log)?;
            joined.get_or_init(|| (record.cluster, replica));
        } else if let Some(log) = log {
            let reader = options.clone().read_only(true).background(false).open(&dir)?;
            let end = match work::end_of(&reader) {
                Err(error) if error.kind() == ErrorKind::Damaged => None,
                end => Some(end?),
            };
            held = Some(LocalLog { log, end });
        }
        let file = Mutex::new(Some((file, lock)));
        Ok(Self(Arc::new(Inner {
            dir,
            options,
            found,
            held,
            joined,
            trash: Trash::default(),
            file,
        })))
    }

    /// The record in a stopped node's directory, if it belongs to a cluster. It blocks.
    pub(crate) fn saved_record(
        disk: Arc<dyn Disk>,
        dir: &Path,
    ) -> Result<Option<VersionedRecord>, Error> {
        Ok(NodeFile::open(disk, dir)?.read()?.and_then(|state| state.versioned))
    }

    /// Whether the directory has left a cluster in a forced recovery.
    pub(crate) fn was_recovered(&self) -> bool {
        self.0.found.former.is_some()
    }

    /// The identity of this directory.
    pub fn identity(&self) -> Identity {
        self.0.found.identity
    }

    /// The cluster that it belongs to, once it does.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.0.joined.get().map(|(cluster, _)| *cluster)
    }

    /// The log, once the directory belongs to a cluster. Read it and checkpoint it, but append
    /// only through the protocol.
    pub fn log(&self) -> Option<Log> {
        self.opened().ok().map(|replica| replica.log().clone())
    }

    /// The log with its history, for the simulator's checks. Unstable.
    #[doc(hidden)]
    #[cfg(feature = "planted-bugs")]
    pub fn replica(&self) -> Option<&Replica> {
        self.opened().ok()
    }

    /// Does a job. It blocks, and may be called from many threads at once.
    pub fn run(&self, Job(job): Job) -> Done {
        Done(match (job, self.opened()) {
            (Work::Write(Write::Save(versioned)), _) => {
                let result = self.save(&versioned);
                Outcome::Written(Written::Save(versioned), result)
            }
            (job, Ok(replica)) => work::run(replica, &self.0.trash, job),
            (_, Err(error)) => Outcome::Written(Written::Sync, Err(error)),
        })
    }

    /// Syncs and closes the log, and lets go of the directory.
    pub fn close(&self) -> Result<(), Error> {
        let mut file = self.file();
        drop(self.0.trash.take());
        let result = self.opened().map_or(Ok(()), |replica| replica.log().close());
        *file = None;
        result
    }

    fn file(&self) -> MutexGuard<'_, Option<(NodeFile, Lock)>> {
        self.0.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn opened(&self) -> Result<&Replica, Error> {
        let joined = self.0.joined.get().map(|(_, replica)| replica);
        joined.ok_or_else(|| Error::new(ErrorKind::Unavailable, "the node has no cluster yet"))
    }

    fn save(&self, versioned: &VersionedRecord) -> Result<(), Error> {
        let file = self.file();
        let Some((file, _)) = &*file else {
            return Err(Error::new(ErrorKind::Closed, "the node's store is closed"));
        };
        // The log comes first, so that a member's file without a log means a lost log.
        let open = || self.0.options.open_replica(&self.0.dir, versioned.record.log);
        let replica = self.0.joined.get().is_none().then(open).transpose()?;
        file.write(&NodeState { versioned: Some(versioned.clone()), ..self.0.found.clone() })?;
        if let Some(replica) = replica {
            self.0.joined.get_or_init(|| (versioned.record.cluster, replica));
        }
        Ok(())
    }

    pub(super) fn found(&self) -> NodeState {
        self.0.found.clone()
    }

    pub(super) fn trash(&self) -> &Trash {
        &self.0.trash
    }

    pub(super) fn held(&self) -> Option<LocalLog> {
        self.0.held
    }

    pub(super) fn storage(&self) -> Option<Box<dyn Storage>> {
        Some(Box::new(self.opened().ok()?.clone()))
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.0.dir).finish()
    }
}

impl Storage for Replica {
    fn first_offset(&self) -> Offset {
        self.log().first_offset()
    }

    fn high_watermark(&self) -> Offset {
        self.log().high_watermark()
    }

    fn position(&self) -> Position {
        Replica::position(self)
    }

    fn synced(&self) -> Position {
        self.synced_position()
    }

    fn history(&self) -> History {
        History(self.epochs())
    }

    fn damage(&self) -> Vec<Damage> {
        Replica::damage(self)
    }

    fn is_packing_due(&self) -> bool {
        Replica::is_packing_due(self)
    }

    fn last_sequence(&self, producer: u64) -> Option<u64> {
        self.log().last_sequence(producer).ok().flatten()
    }

    fn raise_high_watermark(&self, mark: Offset) -> Result<(), Error> {
        Replica::raise_high_watermark(self, mark)
    }

    fn try_submit(&self, batch: &Batch) -> Result<Option<Placed>, Error> {
        if batch.bytes() > INLINE_BYTES {
            return Ok(None);
        }
        Ok(Replica::try_submit(self, batch)?.map(Placed::from))
    }

    fn try_submit_encoded(&self, batches: &[u8]) -> Result<usize, Error> {
        if batches.len() > INLINE_BYTES {
            return Ok(0);
        }
        Replica::try_submit_encoded(self, batches)
    }

    fn read_recent(&self, after: Position, max_bytes: usize) -> Option<(Bytes, Position)> {
        let batches = Replica::read_recent(self, after, max_bytes)?;
        let end = work::end_after(after, &batches, self.log()).ok()?;
        Some((batches, end))
    }
}
