//! Makes a log. It exists from the moment its manifest has its name.

use std::sync::Arc;

use log_core::{LogId, Offset, Position};

use crate::Result;
use crate::dir::Dir;
use crate::files::{NewSegment, WriterLock};
use crate::format::{Head, History, Layout, LogKind, Producers};
use crate::manifest::{ManifestFile, MarksFile};

pub(super) fn create(
    writer_lock: &Arc<WriterLock>,
    kind: LogKind,
    id: Option<LogId>,
) -> Result<()> {
    let random = || u128::from(writer_lock.dir.disk.random());
    let id = id.unwrap_or_else(|| LogId(random() << 64 | random()));
    let mut first = NewSegment::create(writer_lock, id, Offset(0), &Producers::new(0, Offset(0)))?;
    // Its name is synced with those of the marks and the manifest.
    first.sync_contents()?;
    let head = Head {
        revision: 1,
        next_generation: writer_lock.next_generation(),
        kind,
        ..Head::default()
    };
    let layout = Layout {
        id,
        head,
        history: History(vec![Position::default()]),
        segments: vec![first.segment],
    };
    first.file.keep();
    install_manifest(&writer_lock.dir, &layout)
}

/// Writes the marks and the manifest anew. The recovery that follows syncs the manifest's name.
pub(crate) fn install_manifest(dir: &Dir, layout: &Layout) -> Result<()> {
    MarksFile::create(dir, layout)?;
    ManifestFile::draft(dir, &layout.encode())?;
    dir.sync()?;
    ManifestFile::install(dir)
}
