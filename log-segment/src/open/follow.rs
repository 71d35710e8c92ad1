//! Reads a log without its lock, while a writer in any process goes on.

use std::sync::Arc;

use super::found::{marks_of, reconcile};
use super::{Found, scan_tail};
use crate::dir::{self, Dir};
use crate::disk::Access;
use crate::format::{Layout, Role};
use crate::read::OpenSegment;
use crate::store::{Reach, Store, View};
use crate::{Options, Result};

pub(crate) fn open_read_only(options: &Options, dir: Dir) -> Result<Arc<Store>> {
    let mut layout = Found::read(&dir)?.layout;
    let has_writer = || dir.is_locked(dir::MARKS);
    let mut torn_bytes = 0;
    if layout.head.role != Role::Replica && !has_writer()? {
        let mut recovered = layout.clone();
        let torn = read_orphaned_tail(&dir, &mut recovered)?;
        // If a writer has come meanwhile, what was found may be its unacknowledged entries.
        match has_writer()? {
            true => layout = Found::read(&dir)?.layout,
            false => (layout, torn_bytes) = (recovered, torn),
        }
    }
    Ok(Arc::new(Store::new(dir, options, layout, torn_bytes, None)))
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

impl Store {
    /// Catches up with the writer, if that is another handle. With `reload` it reads the manifest
    /// even if the marks show no change to it.
    #[inline]
    pub fn follow(&self, reload: bool) -> Result<()> {
        if self.writer.is_some() { Ok(()) } else { self.catch_up(reload) }
    }

    fn catch_up(&self, reload: bool) -> Result<()> {
        let marks = marks_of(&self.dir, self.id)?;
        let is_behind = marks.revision > self.view().layout.head.revision;
        let newer = if reload || is_behind { Some(Found::read(&self.dir)?.layout) } else { None };
        self.update(|view| {
            let (known, revision) = (*view.layout.active(), view.layout.head.revision);
            if let Some(layout) = newer.filter(|it| it.id == self.id && it.head.revision > revision)
            {
                view.layout = layout;
                view.layout.extend_active(&known);
            }
            // Another thread may have got further than these marks, which then add nothing.
            let _ = reconcile(&mut view.layout, &marks);
            let View { layout, written, group_mark, .. } = view;
            (*written, *group_mark) = (*layout.active(), layout.head.high_watermark);
            self.next_offset.set(view.end(Reach::Durable));
        });
        Ok(())
    }
}
