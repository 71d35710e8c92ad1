//! One simulated file: what the cache holds, what the device holds, and how they come to differ.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;

const SECTOR: usize = 512;

/// Bytes followed by as many zeros as it takes to reach `size`.
#[derive(Clone, Debug, Default)]
pub(super) struct Image {
    pub bytes: Vec<u8>,
    pub size: usize,
}

impl Image {
    pub fn read(&self, position: usize, buffer: &mut [u8]) -> usize {
        let length = buffer.len().min(self.size.saturating_sub(position));
        let stored = self.bytes.get(position..).unwrap_or_default();
        let copied = stored.len().min(length);
        buffer[..copied].copy_from_slice(&stored[..copied]);
        buffer[copied..length].fill(0);
        length
    }

    pub fn write(&mut self, position: usize, bytes: &[u8]) {
        let end = position + bytes.len();
        if self.bytes.len() < end {
            self.bytes.resize(end, 0);
        }
        self.bytes[position..end].copy_from_slice(bytes);
    }

    pub fn resize(&mut self, size: usize) {
        self.bytes.truncate(size);
        self.size = size;
    }

    fn sector(&self, sector: usize) -> [u8; SECTOR] {
        let mut bytes = [0; SECTOR];
        let stored = self.bytes.get(sector * SECTOR..).unwrap_or_default();
        let length = stored.len().min(SECTOR);
        bytes[..length].copy_from_slice(&stored[..length]);
        bytes
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct File {
    pub handles: usize,
    pub cache: Image,
    pub device: Image,
    dirty: BTreeSet<usize>,
    /// The sectors that take no room.
    holes: BTreeSet<usize>,
    /// The least size that the file has been cut to since its last sync.
    cut_to: Option<usize>,
}

impl File {
    pub fn write(&mut self, position: usize, bytes: &[u8]) {
        self.cache.write(position, bytes);
        self.cache.size = self.cache.size.max(position + bytes.len());
        self.dirty.extend(position / SECTOR..(position + bytes.len()).div_ceil(SECTOR));
        self.fill_holes(position..position + bytes.len());
    }

    /// The room that the file takes.
    pub fn used(&self) -> usize {
        self.cache.size.saturating_sub(self.holes.len() * SECTOR)
    }

    pub fn punch_hole(&mut self, range: Range<usize>) {
        self.zero(range.clone());
        self.holes.extend(range.start.div_ceil(SECTOR)..range.end.min(self.cache.size) / SECTOR);
    }

    /// How much of `range` lies in holes.
    pub fn hole_bytes(&self, range: Range<usize>) -> usize {
        self.holes.range(range.start / SECTOR..range.end.div_ceil(SECTOR)).count() * SECTOR
    }

    pub fn fill_holes(&mut self, range: Range<usize>) {
        let sectors = range.start / SECTOR..range.end.div_ceil(SECTOR);
        self.holes.retain(|sector| !sectors.contains(sector));
    }

    /// Zeros over zeros change nothing, so only what has been written before is touched.
    pub fn zero(&mut self, range: Range<usize>) {
        let length = range.end.min(self.cache.bytes.len()).saturating_sub(range.start);
        if length > 0 {
            self.write(range.start, &vec![0; length]);
        }
    }

    pub fn truncate(&mut self, size: usize) {
        if size < self.cache.size {
            self.cut_to = Some(self.cut_to.unwrap_or(size).min(size));
        }
        self.cache.resize(size);
        self.fill_holes(size..usize::MAX - SECTOR);
    }

    pub fn sync(&mut self) {
        self.write_back(|| true);
    }

    /// As Linux does, a failed sync forgets which sectors it could not write.
    pub fn fail_sync(&mut self, rng: &mut Rng) {
        self.write_back(|| rng.bool());
    }

    fn write_back(&mut self, mut lands: impl FnMut() -> bool) {
        if let Some(size) = self.cut_to.take() {
            self.device.bytes.truncate(size);
        }
        for sector in std::mem::take(&mut self.dirty) {
            if lands() {
                self.device.write(sector * SECTOR, &self.cache.sector(sector));
            }
        }
        self.device.resize(self.cache.size);
    }

    /// Clean sectors are read from the device again.
    pub fn evict(&mut self, position: usize) {
        for sector in position / SECTOR..self.cache.bytes.len().div_ceil(SECTOR) {
            let was_cut = self.cut_to.is_some_and(|size| size < (sector + 1) * SECTOR);
            if !self.dirty.contains(&sector) && !was_cut {
                self.cache.write(sector * SECTOR, &self.device.sector(sector));
            }
        }
        self.cache.resize(self.cache.size);
    }

    /// Each unsynced change lands or not, by itself.
    pub fn lose_power(&mut self, rng: &mut Rng) {
        let odds = [0.0, 0.5, 0.9, 1.0][rng.usize(..4)];
        if let Some(size) = self.cut_to.take().filter(|_| rng.bool()) {
            self.device.resize(size.min(self.device.size));
        }
        let (old_size, new_size) = (self.device.size, self.cache.size.max(self.device.size));
        for sector in std::mem::take(&mut self.dirty) {
            let (old, mut new) = (self.device.sector(sector), self.cache.sector(sector));
            if rng.f32() >= odds {
                // A write onto zeros may also stop at any byte.
                let cut = rng.usize(..SECTOR);
                if odds == 0.0 || rng.bool() || old.iter().zip(&new).any(|(o, n)| *o != 0 && o != n)
                {
                    continue;
                }
                new[cut..].copy_from_slice(&old[cut..]);
            }
            self.device.write(sector * SECTOR, &new);
        }
        self.device.resize([old_size, new_size, rng.usize(old_size..=new_size)][rng.usize(..3)]);
        self.cache = self.device.clone();
    }
}
