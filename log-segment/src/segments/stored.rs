//! What a directory says of its log, before anything in it is changed.
//!
//! The marks tell a torn write from damage. `docs/format.md` has the table of every case.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use log_core::{BatchHeader, LogId, Offset};

use super::cache::OpenSegment;
use super::walk::Walk;
use crate::dir::Dir;
use crate::disk::{Access, Disk};
use crate::format::{
    Extension, FileKind, Flaw, Layout, MANIFEST, MARKS, Marks, PREAMBLE_BYTES, Place, Producers,
    Segment,
};
use crate::options::ReadMode;
use crate::{Error, ErrorKind, Result};

/// Room for ten million segments.
const MAX_MANIFEST_BYTES: u64 = 4 << 30;
/// How far past the end of the log to look for the remains of a torn write.
const TORN_WINDOW: usize = 256 << 10;

/// Where the manifest's last edit lies, and its bytes.
type LastEdit = (Range<usize>, Vec<u8>);

#[derive(Debug)]
pub(crate) struct StoredLog {
    /// With the active segment as far as it is known to be durable.
    pub layout: Layout,
    pub marks: Marks,
    pub last_edit: LastEdit,
}

/// The id of the log in `dir`, or `None` if there is no log.
pub fn log_id(disk: Arc<dyn Disk>, dir: impl AsRef<Path>) -> Result<Option<LogId>> {
    let dir = Dir::new(disk, dir.as_ref())?;
    let manifest = || dir.open(MANIFEST, Access::Read);
    let file = match manifest()?.ok_or_else(|| absent(&dir)) {
        Err(absent) if absent.kind() == ErrorKind::NotALog => return Ok(None),
        // A writer may have made the log between the two looks.
        Err(absent) => manifest()?.ok_or(absent)?,
        Ok(file) => file,
    };
    let preamble = file.read_or_damage(0, PREAMBLE_BYTES)?;
    let (id, _) = FileKind::of_manifest(&preamble)
        .open(&preamble)
        .map_err(|flaw| flaw.in_file(&file.path))?;
    Ok(Some(id))
}

/// Why a directory without a manifest cannot be opened: it holds no log, or it has lost it.
fn absent(dir: &Dir) -> Error {
    match was_used(dir) {
        Err(error) => error,
        Ok(true) => Flaw::MISSING.in_file(&dir.join(MANIFEST)),
        Ok(false) => not_a_log(dir),
    }
}

pub(crate) fn not_a_log(dir: &Dir) -> Error {
    let message = format!("{:?} holds no log: check the path, or append to make one", dir.path);
    Error::new(ErrorKind::NotALog, message)
}

/// A crash while a log is being made leaves at most an empty first segment and marks of revision 0.
fn was_used(dir: &Dir) -> Result<bool> {
    let (empty, _) = Segment::with_header(
        FileKind::Segment,
        LogId(0),
        1,
        Offset(0),
        &Producers::new(0, Offset(0)),
    );
    for name in dir.list()? {
        let is_used = match Extension::parse(&name) {
            Some((Extension::Segment, Offset(0), 1)) => match dir.open(&name, Access::Read)? {
                Some(file) => file.size()? > empty.bytes,
                None => false,
            },
            Some(_) => true,
            None if name == MARKS => {
                let bytes = read_marks(dir)?;
                let marks =
                    FileKind::Marks.open(&bytes).and_then(|(id, _)| Marks::decode(&bytes, id));
                marks.is_ok_and(|marks| marks.revision > 0)
            }
            None => false,
        };
        if is_used {
            return Ok(true);
        }
    }
    Ok(false)
}

fn read_marks(dir: &Dir) -> Result<Vec<u8>> {
    dir.open(MARKS, Access::Read)?
        .map_or(Ok(vec![]), |file| file.read_or_damage(0, Marks::FILE_BYTES))
}

/// A read that overlaps a write can see half of it, so it takes several bad reads to mean damage.
pub(super) fn marks_of(dir: &Dir, id: LogId) -> Result<Marks> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        match Marks::decode(&read_marks(dir)?, id) {
            Err(flaw) if attempts == 8 => return Err(flaw.in_file(&dir.join(MARKS))),
            Err(_) => std::thread::yield_now(),
            Ok(marks) => return Ok(marks),
        }
    }
}

/// The manifest alone, with its last edit.
pub(crate) fn read_layout(dir: &Dir) -> Result<(Layout, LastEdit)> {
    let file = dir.open(MANIFEST, Access::Read)?.ok_or_else(|| absent(dir))?;
    let bytes = file.read_all(MAX_MANIFEST_BYTES)?;
    let (layout, last) = Layout::decode(&bytes).map_err(|flaw| flaw.in_file(&file.path))?;
    Ok((layout, (last.clone(), bytes[last].to_vec())))
}

impl StoredLog {
    pub fn read(dir: &Dir) -> Result<Self> {
        let id = log_id(dir.disk.clone(), &dir.path)?.ok_or_else(|| not_a_log(dir))?;
        // In this order, a running writer's marks are never ahead of its manifest.
        let marks = marks_of(dir, id)?;
        let (mut layout, last_edit) = read_layout(dir)?;
        reconcile(&mut layout, &marks).map_err(|flaw| flaw.in_file(&dir.join(MANIFEST)))?;
        Ok(Self { layout, marks, last_edit })
    }
}

/// Adds to the manifest's layout what the marks know to have happened since its last edit.
pub(super) fn reconcile(layout: &mut Layout, marks: &Marks) -> Result<(), Flaw> {
    let is_current = marks.revision == layout.head.revision;
    let is_same_segment = layout.extend_active(&marks.active);
    if marks.revision > layout.head.revision || (is_current && !is_same_segment) {
        return Err(Flaw::Damaged("its latest changes are missing or fail their checksum"));
    }
    // Any change that lowers the mark also starts a new segment.
    if is_same_segment {
        layout.head.high_watermark = layout.head.high_watermark.max(marks.high_watermark);
    }
    Ok(())
}

/// Extends the active segment by the whole batches past its known end, giving each to `keep`.
/// Returns how many bytes of a torn write follow them.
pub(crate) fn scan_tail(
    open: &Arc<OpenSegment>,
    layout: &mut Layout,
    mut keep: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u64> {
    let Some(file) = &open.file else { return Ok(0) };
    let (size, known) = (file.size()?, *layout.active());
    if size <= known.bytes {
        return Ok(0);
    }
    let whole_file = known.ending_at(Place { position: size, offset: Offset::MAX });
    let mut walk = Walk::new(open.clone(), whole_file, layout.id, ReadMode::Pread).strict();
    walk.at = known.end();
    loop {
        let header = match walk.peek()? {
            Ok(header) => header,
            Err(flaw) => break walk.refuse_newer(flaw)?,
        };
        walk.pass(&header);
        match walk.batch(header)? {
            Ok(batch) if batch.is_intact() && header.epoch == layout.history.last() => {
                keep(batch.as_bytes())?;
            }
            _ => break,
        }
        layout.active_mut().add(&header);
    }
    let rest =
        file.read(layout.active().bytes, TORN_WINDOW.min((size - layout.active().bytes) as usize))?;
    // Past zeros, a file that has been used again holds old entries.
    if rest.iter().take(BatchHeader::MIN_BYTES).all(|&byte| byte == 0) {
        return Ok(0);
    }
    Ok(rest.iter().rposition(|&byte| byte != 0).map_or(0, |last| last as u64 + 1))
}
