//! One sync for the small writes of many logs of a [`Family`](crate::Family).
//!
//! A log writes to its segment as ever, but leaves that unsynced, and gives the journal a record of
//! the write. Records of many logs go to the journal's file as one group, with one sync. After a
//! crash they are written to the segments again before anything else looks at those.
//!
//! - A log's manifest names the journal from before its first record until it is closed, so a log
//!   that has lost its journal does not open.
//! - Records are only ever needed for the active segment, since that is synced before it is sealed.
//! - A lap is written over only once each log with a record in it has synced its segment.
//! - Nothing waits for the journal. Whenever it cannot take a group, each log syncs by itself.

mod file;
mod replay;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use file::{JournalFile, replace};
use replay::{Contents, Replayed, UNCLAIMED, lost};
pub(crate) use replay::{check_replayed, replay_alone};

use crate::Result;
use crate::dir::Dir;
use crate::format::{Layout, Lease};
use crate::locks::Mutex;

/// Stands for no lap, and is later than any.
const NO_LAP: u64 = u64::MAX;

/// A log that has a lease on the journal.
#[derive(Debug)]
pub(crate) struct Member {
    pub name: String,
    pub lease: Lease,
    /// The first lap that has a record which its segment may lack.
    needs: AtomicU64,
}

impl Member {
    pub fn needs_records(&self) -> bool {
        self.needs.load(Ordering::SeqCst) != NO_LAP
    }

    /// Says that the segment has just been synced, with no write to it since.
    pub fn release(&self) {
        self.needs.store(NO_LAP, Ordering::SeqCst);
    }
}

#[derive(Debug)]
pub(crate) struct Journal {
    dir: Dir,
    /// The size of a half, for a file that is yet to be made.
    lap_bytes: u64,
    /// `None` until a log needs one, if there was none or it was damaged. It is held during a commit.
    file: Mutex<Option<JournalFile>>,
    /// The file's id, or 0, and its lap. They can be read during a commit.
    id: AtomicU64,
    lap: AtomicU64,
    has_failed: AtomicBool,
    /// By name. A log that has failed stays one until it has been recovered or removed.
    members: Mutex<BTreeMap<String, Arc<Member>>>,
    /// The tokens of the leases that it no longer honours.
    unclaimed: Vec<u64>,
    last_to_sync: AtomicU64,
}

impl Journal {
    /// Gives the logs in `dir` what a crash has left in its journal. The caller holds the family.
    pub fn open(dir: &Dir, lap_bytes: u64) -> Result<Self> {
        let (mut file, mut members, mut unclaimed) = (None, BTreeMap::new(), Vec::new());
        let found = Contents::read(dir)?.map(|contents| (contents.replay_all(dir), contents));
        // Nothing changes a damaged one until it is replaced, so every start comes to the same.
        if let Some((Replayed { failed, unclaimed: tokens }, contents)) = found
            && contents.is_whole()
        {
            let file = file.insert(JournalFile::resume(dir, contents.head)?);
            if contents.unclaimed.as_ref() != Some(&tokens) {
                file.succeeded(replace(dir, UNCLAIMED, &contents.head.encode_unclaimed(&tokens)));
            }
            unclaimed = tokens;
            for (name, error) in failed {
                tracing::warn!("the journal is not used until {name:?} opens or is gone: {error}");
                let lease = Lease { journal: contents.head.id, token: 0 };
                members.insert(name.clone(), Arc::new(Member { name, lease, needs: 0.into() }));
            }
        }
        let head = file.as_ref().map(JournalFile::head);
        Ok(Self {
            dir: dir.clone(),
            lap_bytes,
            id: head.map_or(0, |it| it.id).into(),
            lap: head.map_or(0, |it| it.lap).into(),
            has_failed: false.into(),
            file: Mutex::new(file),
            members: Mutex::new(members),
            unclaimed,
            last_to_sync: 0.into(),
        })
    }

    /// Sees to it that the active segment of a log which is being opened has all its records.
    pub fn recover(&self, log: &Dir, layout: &Layout, accepts_loss: bool) -> Result<()> {
        let is_honoured = |lease: Lease| {
            lease.journal == self.id.load(Ordering::SeqCst)
                && !self.unclaimed.contains(&lease.token)
        };
        let was_replayed =
            || self.members.lock().get(log.name()).is_none_or(|it| !it.needs_records());
        match layout.head.lease {
            None => {}
            Some(Lease::GIVEN_UP) if accepts_loss => {}
            Some(lease) if lease == Lease::GIVEN_UP || !is_honoured(lease) => {
                return Err(lost(&self.dir));
            }
            Some(_) if was_replayed() => {}
            Some(_) => {
                // A commit meanwhile could look like damage. It need not wait for the log's disk.
                let no_commit = self.file.lock();
                let contents = Contents::read(&self.dir)?.ok_or_else(|| lost(&self.dir))?;
                drop(no_commit);
                contents.replay_one(&self.dir, log, layout)?;
            }
        }
        self.forget(log.name());
        Ok(())
    }

    /// Notes a sync that a log has made by itself, and says whether the one before was another's.
    pub fn is_after_another(&self, log: u64) -> bool {
        self.last_to_sync.swap(log, Ordering::Relaxed) != log
    }

    /// A new lease for the log `name`, which must be in its manifest before its first record.
    pub fn join(&self, name: &str) -> Result<Arc<Member>> {
        if self.id.load(Ordering::SeqCst) == 0
            && let file @ None = &mut *self.file.lock()
        {
            let head = file.insert(JournalFile::create(&self.dir, self.lap_bytes)?).head();
            self.lap.store(head.lap, Ordering::SeqCst);
            self.id.store(head.id, Ordering::SeqCst);
        }
        let (journal, token) = (self.id.load(Ordering::SeqCst), self.dir.disk.random());
        let lease = Lease { journal, token };
        let member = Arc::new(Member { name: name.into(), lease, needs: NO_LAP.into() });
        self.members.lock().insert(name.into(), member.clone());
        Ok(member)
    }

    /// Says that the log `name` needs none of its records any more.
    pub fn forget(&self, name: &str) {
        self.members.lock().remove(name);
    }

    /// Whether the next lap has to wait for this log to sync its segment.
    pub fn waits_for(&self, member: &Member) -> bool {
        member.needs.load(Ordering::SeqCst) < self.lap.load(Ordering::SeqCst)
    }

    /// Makes the records durable with one sync, and says whether it could.
    pub fn commit<'a>(
        &self,
        records: impl Iterator<Item = (&'a Member, &'a [u8])> + Clone,
    ) -> bool {
        let Some(file) = &mut *self.file.lock() else { return false };
        let bytes = records.clone().map(|(_, record)| record.len()).sum();
        if !file.has_room(bytes) {
            let members = self.members.lock();
            if members.values().any(|it| self.waits_for(it)) {
                return false;
            }
            let is_needed = members.values().any(|it| it.needs_records());
            drop(members);
            file.begin_lap(bytes, is_needed);
            self.lap.store(file.head().lap, Ordering::SeqCst);
        }
        for (member, _) in records.clone() {
            member.needs.fetch_min(file.head().lap, Ordering::SeqCst);
        }
        let is_durable = file.append(bytes, records.map(|(_, record)| record));
        self.has_failed.store(file.has_failed(), Ordering::Relaxed);
        is_durable
    }

    /// Whether it takes no more records until the family is held anew.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }
}
