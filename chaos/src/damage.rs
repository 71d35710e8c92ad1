//! Damage to one node's files, of the kinds that a bad disk or a careless cleaner does.

use std::fs::File;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use log_segment::Options;
use tidelog_testkit::{flip_byte, segment_files};

/// The files beside the segments, by the end of their names.
const SIDE_FILES: [&str; 6] = [".index", "marks", "lock", "manifest", "node", "reserve"];

/// Whether every entry in a directory reads back.
pub fn is_whole(dir: &Path) -> bool {
    let log = Options::new().read_only(true).open(dir);
    log.and_then(|log| log.verify()).is_ok_and(|verified| verified.damage.is_empty())
}

/// A file, and how much of it is in use. The node may replace it at any moment, so each kind of
/// harm returns whether it was done.
pub struct Victim {
    path: PathBuf,
    bytes: u64,
}

impl Victim {
    fn whole(path: PathBuf) -> Option<Self> {
        Some(Self { bytes: path.metadata().ok()?.len(), path })
    }

    pub fn sealed_segment(dir: &Path, random: &mut Rng) -> Option<Self> {
        let mut sealed = segment_files(dir);
        sealed.truncate(sealed.len().saturating_sub(2));
        Self::whole(random.choice(sealed)?)
    }

    /// Only the part that the marks vouch for counts as in use. Damage past that is a torn write.
    pub fn active_segment(dir: &Path) -> Option<Self> {
        let active = Options::new().read_only(true).open(dir).ok()?.stats().ok()?.segments.pop()?;
        Some(Self { path: dir.join(active.file), bytes: active.bytes })
    }

    pub fn side_file(dir: &Path, random: &mut Rng) -> Option<Self> {
        let kind = random.choice(SIDE_FILES)?;
        let files = std::fs::read_dir(dir).ok()?.flatten().map(|entry| entry.path());
        let of_kind: Vec<_> = files.filter(|path| path.to_string_lossy().ends_with(kind)).collect();
        Self::whole(random.choice(of_kind)?)
    }

    pub fn flip(&self, random: &mut Rng) -> bool {
        self.bytes > 0 && flip_byte(&self.path, random.u64(..self.bytes)).is_ok()
    }

    pub fn delete(&self) -> bool {
        std::fs::remove_file(&self.path).is_ok()
    }

    fn shorten(&self, random: &mut Rng) -> bool {
        let file = File::options().write(true).open(&self.path);
        file.and_then(|file| file.set_len(random.u64(..self.bytes))).is_ok()
    }

    /// Flips a byte in it, shortens it or deletes it.
    pub fn harm(&self, random: &mut Rng) -> bool {
        let (how, done) = match random.u8(..4) {
            0 | 1 if self.bytes > 0 => ("flipped a byte of", self.flip(random)),
            2 if self.bytes > 0 => ("shortened", self.shorten(random)),
            _ => ("deleted", self.delete()),
        };
        if done {
            eprintln!("{how} {:?}", self.path);
        }
        done
    }
}
