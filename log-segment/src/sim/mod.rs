//! A simulated disk, to crash-test the store and code that is built on it.
//!
//! It lives in memory, and the same seed and calls give the same outcome. The faults:
//!
//! - At a power cut each unsynced 512-byte sector, size and directory entry lands or not, in any
//!   order, and a write onto zeros can stop at any byte.
//! - Any call can fail. A failed write has written part; a failed sync has lost some sectors, which
//!   the cache goes on showing.
//! - The disk can fill up, bits can flip, and files can be shortened or deleted.
//!
//! ```
//! use std::sync::Arc;
//! use log_segment::{Options, sim::SimDisk};
//!
//! let disk = SimDisk::new(7);
//! let options = Options::new().disk(Arc::new(disk.clone())).background(false);
//! let log = options.open("/orders")?;
//! let offset = log.append(b"deposit 100")?;
//! disk.power_cut();
//! assert!(options.open("/orders")?.get(offset)?.is_some());
//! # Ok::<(), log_segment::Error>(())
//! ```

mod file;
mod handles;
mod state;

use std::collections::BTreeMap;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use state::State;

use crate::locks::Mutex;

/// A disk in memory. Clones are the same disk.
#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<State>>);

impl std::fmt::Debug for SimDisk {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SimDisk")
    }
}

/// The store makes its paths absolute, so the same must happen to those that tests give.
fn absolute(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    match path.is_absolute() {
        true => path.to_owned(),
        false => std::path::absolute(path).unwrap_or_default(),
    }
}

impl SimDisk {
    /// An empty disk whose faults follow from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State::new(seed))))
    }

    /// A separate disk in the same state, unsynced changes included.
    #[must_use]
    pub fn snapshot(&self) -> Self {
        Self(Arc::new(Mutex::new(self.0.lock().deep_copy())))
    }

    /// Makes the faults from here on follow from `seed`.
    pub fn reseed(&self, seed: u64) {
        self.0.lock().rng.seed(seed);
    }

    /// The process dies: its files fail from now on and its locks go, but the cache stays. Faults
    /// that were due are called off.
    pub fn kill(&self) {
        self.0.lock().kill();
    }

    /// As [`Self::kill`], and whatever was not synced may be lost.
    pub fn power_cut(&self) {
        self.0.lock().lose_power();
    }

    /// Sets the clock, in Unix milliseconds. It never moves by itself.
    pub fn set_time(&self, now: i64) {
        self.0.lock().now = now;
    }

    /// Limits the total size of all files.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.0.lock().capacity = bytes;
    }

    /// How many calls have been made.
    pub fn calls(&self) -> u64 {
        self.0.lock().calls
    }

    /// How many of the [calls](Self::calls) were syncs, of a file or of a directory.
    pub fn syncs(&self) -> u64 {
        self.0.lock().sync_sites.values().sum()
    }

    /// Lets `after` calls pass, and fails the next one.
    pub fn fail_call(&self, after: u64) {
        let mut state = self.0.lock();
        state.fail_at = Some(state.calls.saturating_add(after));
    }

    /// Lets `after` calls pass, and fails all others, without effect, until [`Self::kill`] or
    /// [`Self::power_cut`].
    pub fn crash_at_call(&self, after: u64) {
        let mut state = self.0.lock();
        state.crash_at = Some(state.calls.saturating_add(after));
    }

    /// Whether the call given to [`Self::crash_at_call`] has been reached.
    pub fn has_crashed(&self) -> bool {
        self.0.lock().has_crashed()
    }

    /// Fails the next sync of a file or directory.
    pub fn fail_next_sync(&self) {
        self.0.lock().fail_next_sync = true;
    }

    /// Each place in the source that has asked for a sync, and how often.
    pub fn sync_sites(&self) -> BTreeMap<&'static Location<'static>, u64> {
        self.0.lock().sync_sites.clone()
    }

    /// Makes the syncs from one of the [sites](Self::sync_sites) do nothing, to show that a test
    /// notices.
    pub fn skip_syncs_from(&self, site: Option<&'static Location<'static>>) {
        self.0.lock().skipped_sync = site;
    }

    /// Every file with its size, in order.
    pub fn files(&self) -> Vec<(PathBuf, u64)> {
        let state = self.0.lock();
        state.files().map(|(path, file)| (path.clone(), file.lock().cache.size as u64)).collect()
    }

    /// Flips bit number `bit` of a file, on the device and in the cache.
    pub fn flip_bit(&self, path: impl AsRef<Path>, bit: u64) {
        self.damage(path, |image| {
            let (position, mut byte) = ((bit / 8) as usize, [0]);
            if image.read(position, &mut byte) == 1 {
                image.write(position, &[byte[0] ^ 1 << (bit % 8)]);
            }
        });
    }

    /// Cuts a file to `size` bytes, on the device and in the cache.
    pub fn shorten(&self, path: impl AsRef<Path>, size: u64) {
        self.damage(path, |image| image.resize(image.size.min(size as usize)));
    }

    /// Deletes a file, or a directory with all in it, for good.
    pub fn delete(&self, path: impl AsRef<Path>) {
        let (path, mut state) = (absolute(path), self.0.lock());
        state.names.retain(|name, _| !name.starts_with(&path));
        state.durable_names.retain(|name, _| !name.starts_with(&path));
        for change in &mut state.unsynced {
            change.link.take_if(|(name, _)| name.starts_with(&path));
        }
    }

    fn damage(&self, path: impl AsRef<Path>, change: impl Fn(&mut file::Image)) {
        if let Ok(file) = self.0.lock().file(&absolute(path)) {
            let mut file = file.lock();
            change(&mut file.cache);
            change(&mut file.device);
        }
    }
}
