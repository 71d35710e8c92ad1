//! openraft's vote, log and snapshot, kept in a tidelog log.
//!
//! The whole image is small and lives in memory. Every change is appended durably before it shows
//! in the image; a checkpoint of the image lets the journal be trimmed.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::{self, Read, Write};
use std::ops::RangeBounds;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use log_core::Batch;
use log_segment::{Error, ErrorKind, Log, Options, Result};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Types;
use super::format::{Entry, EntryId, Snapshot, Vote};
use super::transport::FRAME_BYTES;
use crate::net::frame::decode;
use crate::runtime::unblock;

/// The first byte of every change and of every checkpoint.
const FORMAT: u8 = 1;

#[derive(Serialize, Deserialize)]
pub(super) enum Change {
    Vote(Vote),
    Entry(Entry),
    TruncateFrom(u64),
    Purge(EntryId),
    Snapshot(Snapshot),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Image {
    vote: Option<Vote>,
    purged: Option<EntryId>,
    entries: BTreeMap<u64, Entry>,
    snapshot: Option<Snapshot>,
}

impl Image {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Vote(vote) => self.vote = Some(vote),
            Change::Entry(entry) => drop(self.entries.insert(entry.id.index, entry)),
            Change::TruncateFrom(index) => drop(self.entries.split_off(&index)),
            Change::Purge(last) => {
                self.entries = self.entries.split_off(&(last.index + 1));
                self.purged = self.purged.max(Some(last));
            }
            // One that was being built can finish after a newer one was installed.
            Change::Snapshot(new) => {
                if self.snapshot.as_ref().is_none_or(|old| old.last <= new.last) {
                    self.snapshot = Some(new);
                }
            }
        }
    }
}

/// When a write began, and how long it took if it has ended.
type Timing = (Instant, Option<Duration>);

#[derive(Clone)]
pub(crate) struct Journal {
    /// Locked for the length of a write, so that the image changes in the journal's order.
    log: Arc<Mutex<Log>>,
    image: Arc<Mutex<Image>>,
    last_write: Arc<Mutex<Option<Timing>>>,
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|cause| Error::new(ErrorKind::Io, cause.to_string()))
}

pub(super) fn seal(value: &impl Serialize) -> Result<Vec<u8>> {
    encode(&(FORMAT, value))
}

fn unreadable(dir: &Path, cause: io::Error) -> Error {
    let message = format!("cannot read the coordinator's journal in {dir:?}: {cause}");
    Error::new(ErrorKind::Damaged, message)
}

fn unseal<T: DeserializeOwned>(dir: &Path, bytes: &[u8]) -> Result<T> {
    match bytes.split_first() {
        Some((&FORMAT, rest)) => decode(rest).map_err(|cause| unreadable(dir, cause)),
        Some((format, _)) => {
            let message = format!(
                "the coordinator's journal in {dir:?} has format {format}, and this release reads \
                 format {FORMAT}: upgrade this node"
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        }
        None => Err(unreadable(dir, io::ErrorKind::UnexpectedEof.into())),
    }
}

impl Journal {
    /// Blocks.
    pub fn open(dir: &Path) -> Result<Self> {
        // A snapshot is one entry.
        let mut limits = log_core::Limits::default();
        (limits.entry_bytes, limits.batch_bytes) = (FRAME_BYTES, FRAME_BYTES);
        let log =
            Options::new().segment_bytes(1 << 20).limits(limits).use_reserve(true).open(dir)?;
        let (mut image, mut from) = (Image::default(), log_core::Offset(0));
        if let Some(checkpoint) = log.latest_checkpoint()? {
            let mut bytes = Vec::new();
            checkpoint.reader().read_to_end(&mut bytes).map_err(|cause| unreadable(dir, cause))?;
            (image, from) = (unseal(dir, &bytes)?, checkpoint.offset());
        }
        for entry in log.read(from..)? {
            image.apply(unseal(dir, entry?.value().unwrap_or_default())?);
        }
        let (log, image) = (Arc::new(Mutex::new(log)), Arc::new(Mutex::new(image)));
        Ok(Self { log, image, last_write: Arc::default() })
    }

    /// How long the last write took, or has taken so far.
    pub fn write_time(&self) -> Duration {
        self.last_write.lock().map_or(Duration::ZERO, |(at, took)| took.unwrap_or(at.elapsed()))
    }

    /// How long ago the last write ended.
    pub fn idle_time(&self) -> Duration {
        self.last_write.lock().map_or(Duration::MAX, |(at, took)| {
            took.map_or(Duration::ZERO, |took| at.elapsed().saturating_sub(took))
        })
    }

    pub(super) async fn record(&self, changes: Vec<Change>) -> io::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let Self { log, image, last_write } = self.clone();
        let written = unblock(move || {
            let mut batch = Batch::new();
            for change in &changes {
                batch.push(&seal(change)?);
            }
            let purged = matches!(changes[..], [Change::Purge(_)]);
            let log = log.lock();
            let began = Instant::now();
            *last_write.lock() = Some((began, None));
            let appended = log.append_batch(&batch);
            *last_write.lock() = Some((began, Some(began.elapsed())));
            appended?;
            let mut locked = image.lock();
            changes.into_iter().for_each(|change| locked.apply(change));
            let bytes = purged.then(|| seal(&*locked)).transpose()?;
            drop(locked);
            // On a full disk the journal just stays longer until the next purge.
            if let Some(Err(error)) = bytes.map(|bytes| shorten(&log, &bytes)) {
                tracing::warn!("cannot shorten the coordinator's journal: {error}");
            }
            Ok(())
        });
        written.await.map_err(io::Error::other)
    }

    pub(super) fn snapshot(&self) -> Option<Snapshot> {
        self.image.lock().snapshot.clone()
    }

    /// Every entry that is held, committed or not.
    pub fn entries(&self) -> Vec<EntryOf<Types>> {
        self.image.lock().entries.values().cloned().map(Into::into).collect()
    }

    /// Blocks.
    pub fn close(&self) -> Result<()> {
        self.log.lock().close()
    }
}

fn shorten(log: &Log, image: &[u8]) -> Result<()> {
    let previous = log.latest_checkpoint()?.map(|checkpoint| checkpoint.offset());
    let mut writer = log.checkpoint(log.high_watermark())?;
    writer.write_all(image).map_err(|cause| Error::new(ErrorKind::Io, cause.to_string()))?;
    writer.commit()?;
    // What follows the previous checkpoint stays, in case the new one is ever found damaged.
    previous.map_or(Ok(()), |previous| log.trim_before(previous))
}

impl RaftLogReader<Types> for Journal {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let image = self.image.lock();
        // Bounding only the start keeps a backward range from panicking.
        let onward = image.entries.range((range.start_bound(), std::ops::Bound::Unbounded));
        Ok(onward
            .take_while(|(index, _)| range.contains(index))
            .map(|(_, e)| e.clone().into())
            .collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.image.lock().vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Journal {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let image = self.image.lock();
        let last = image.entries.last_key_value().map(|(_, entry)| entry.id.into());
        let purged = image.purged.map(Into::into);
        Ok(LogState { last_purged_log_id: purged, last_log_id: last.or(purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.record(vec![Change::Vote((*vote).into())]).await
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
        I::IntoIter: Send,
    {
        self.record(entries.into_iter().map(|entry| Change::Entry(entry.into())).collect()).await?;
        callback.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.record(vec![Change::TruncateFrom(last.map_or(0, |last| last.index + 1))]).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.record(vec![Change::Purge(last.into())]).await
    }
}
