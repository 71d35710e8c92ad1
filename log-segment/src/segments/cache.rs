//! The segments that are open for reading. Files, maps and indexes are bounded however long the
//! log is.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::Result;
use crate::dir::{Dir, File};
use crate::disk::Access;
use crate::format::{Index, Layout, Segment};
use crate::locks::{Mutex, RwLock};
use crate::pack::Pack;

const MAX_FILES: usize = 32;
/// The indexes of this many bytes of segments take 24 MiB at most.
const MAX_BYTES: u64 = 16 << 30;

#[derive(Debug)]
pub(crate) struct OpenSegment {
    /// `None` if it is missing.
    pub file: Option<File>,
    pub path: PathBuf,
    pub index: Arc<RwLock<Indexed>>,
    /// Whether `file` is `None` only because the file cache has closed it.
    pub is_evicted: bool,
    /// The index of a pack, once it has been read.
    pub pack: OnceLock<Arc<Pack>>,
    map: Mutex<Option<Arc<Bytes>>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Indexed {
    /// `None` until a seek needs it.
    pub index: Option<Index>,
    /// Whether it came from an index file, which may be wrong even though its checksum holds.
    pub is_unverified: bool,
}

impl OpenSegment {
    pub fn open(dir: &Dir, segment: &Segment, access: Access) -> Result<Arc<Self>> {
        let name = segment.file_name();
        Ok(Self::new(dir.open(&name, access)?, dir.join(&name), None))
    }

    pub fn new(file: Option<File>, path: PathBuf, index: Option<Index>) -> Arc<Self> {
        let index = Arc::new(RwLock::new(Indexed { index, is_unverified: false }));
        Arc::new(Self::unmapped(file, path, index))
    }

    fn unmapped(file: Option<File>, path: PathBuf, index: Arc<RwLock<Indexed>>) -> Self {
        Self { file, path, index, is_evicted: false, pack: OnceLock::new(), map: Mutex::default() }
    }

    /// The same segment and index, on another handle.
    pub fn with_file(&self, file: Option<File>) -> Arc<Self> {
        Arc::new(Self::unmapped(file, self.path.clone(), self.index.clone()))
    }

    /// The same segment and index, without a descriptor or a map.
    pub fn evicted(&self) -> Arc<Self> {
        let (path, index) = (self.path.clone(), self.index.clone());
        Arc::new(Self { is_evicted: true, ..Self::unmapped(None, path, index) })
    }

    /// At least the first `size` bytes, which must be durable.
    pub fn map(&self, size: u64) -> Option<Arc<Bytes>> {
        let mut map = self.map.lock();
        if map.as_ref().is_none_or(|map| (map.len() as u64) < size) {
            *map = Some(Arc::new(self.file.as_ref()?.raw.map(size)?));
        }
        map.clone()
    }
}

#[derive(Debug, Default)]
pub(super) struct Cache(Mutex<Cached>);

#[derive(Debug, Default)]
struct Cached {
    /// The most recently used is last.
    segments: Vec<(Segment, Arc<OpenSegment>)>,
    is_closed: bool,
}

impl Cache {
    pub fn get(&self, segment: &Segment) -> Option<Arc<OpenSegment>> {
        let segments = &mut self.0.lock().segments;
        let index = segments.iter().rposition(|(it, _)| it.generation == segment.generation)?;
        segments[index..].rotate_left(1);
        segments.last().map(|(_, open)| open.clone())
    }

    pub fn insert(&self, segment: &Segment, open: Arc<OpenSegment>) {
        let Cached { segments, is_closed: false } = &mut *self.0.lock() else { return };
        let mut bytes = segment.bytes + segments.iter().map(|(it, _)| it.bytes).sum::<u64>();
        while !segments.is_empty() && (segments.len() >= MAX_FILES || bytes > MAX_BYTES) {
            bytes -= segments.remove(0).0.bytes;
        }
        segments.push((*segment, open));
    }

    pub fn remove(&self, segment: &Segment) {
        self.0.lock().segments.retain(|(it, _)| it.generation != segment.generation);
    }

    /// Takes out the dropped segments, whose space is freed once they are closed.
    pub fn keep_only(&self, layout: &Layout) -> Vec<Arc<OpenSegment>> {
        let segments = &mut self.0.lock().segments;
        let dropped = segments.extract_if(.., |(segment, _)| layout.index_of(segment).is_none());
        dropped.map(|(_, open)| open).collect()
    }

    pub fn clear(&self) {
        // Closing a file can wait for the disk, so they are dropped after the lock.
        let segments = std::mem::take(&mut self.0.lock().segments);
        drop(segments);
    }

    pub fn close(&self) {
        *self.0.lock() = Cached { segments: Vec::new(), is_closed: true };
    }
}
