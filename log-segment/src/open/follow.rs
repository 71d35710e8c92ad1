//! Reads a log without its lock, while a writer in any process goes on.

use std::sync::Arc;

use crate::Result;
use crate::dir::Dir;
use crate::disk::Access;
use crate::format::{Layout, LogKind, MARKS};
use crate::journal::check_replayed;
use crate::options::Options;
use crate::segments::{OpenSegment, Segments, StoredLog, scan_tail};

pub(crate) fn open_read_only(options: &Options, dir: Dir) -> Result<Arc<Segments>> {
    let mut layout = StoredLog::read(&dir)?.layout;
    check_replayed(&dir, &layout)?;
    let has_writer = || dir.is_locked(MARKS);
    let mut torn_bytes = 0;
    if layout.head.kind != LogKind::Replica && !has_writer()? {
        let mut recovered = layout.clone();
        let torn = read_orphaned_tail(&dir, &mut recovered)?;
        // If a writer has come meanwhile, what was found may be its unacknowledged entries.
        match has_writer()? {
            true => layout = StoredLog::read(&dir)?.layout,
            false => (layout, torn_bytes) = (recovered, torn),
        }
    }
    Ok(Segments::new(dir, options, layout, torn_bytes, None))
}

/// After a power cut the marks may lag behind what was acknowledged, and no writer has recovered
/// the rest. A reader cannot write it again as recovery does, so it drops the cache, which may lie
/// after a failed sync, and syncs what it then finds.
fn read_orphaned_tail(dir: &Dir, layout: &mut Layout) -> Result<u64> {
    let known = layout.active().bytes;
    let open = OpenSegment::open(dir, layout.active(), Access::Read)?;
    let Some(file) = open.file.as_ref() else { return Ok(0) };
    if file.size()? > known {
        file.raw.evict(known);
    }
    let torn_bytes = scan_tail(&open, layout, |_| Ok(()))?;
    if layout.active().bytes > known {
        match file.sync() {
            // A file system that cannot be written has nothing to sync.
            Err(error) if matches!(error.os_error(), Some(libc::EROFS | libc::EINVAL)) => {}
            synced => synced?,
        }
    }
    Ok(torn_bytes)
}
