//! Keeps a lock without a descriptor. An open file description lock lasts as long as anything
//! refers to the open file. A map does, and no limit on descriptors counts it.

#![allow(unsafe_code)]

use std::fs::File;
use std::mem::ManuallyDrop;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::FileSystem;
use crate::disk::Lock;
use crate::disk::fork::ForkGuard;

/// Something that keeps the locks of `file` after it is closed, if its file system allows that.
pub fn keep_lock(file: &File) -> Option<Lock> {
    if !FileSystem::of(file).maps_keep_locks() {
        return None;
    }
    let map = MmapOptions::new().len(1).map_raw_read_only(file).ok()?;
    map.advise(Advice::DontFork).ok()?;
    Some(Box::new(ByMap { map: ManuallyDrop::new(map), process: ForkGuard::new() }))
}

/// One page of a locked file, which is never read. A forked child does not get it.
#[derive(Debug)]
struct ByMap {
    map: ManuallyDrop<MmapRaw>,
    process: ForkGuard,
}

impl Drop for ByMap {
    fn drop(&mut self) {
        // In a child, something else may have been mapped at this address.
        if !self.process.is_forked() {
            // SAFETY: it is dropped once, here, and not used again.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}
