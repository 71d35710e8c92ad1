//! Puts the parts of an open log together, and closes them in order.
//!
//! Each part has its own state and locks. Locks are taken in this order: the bucket's claim, the
//! compactor's, the cursors', the puncher's, the appender's queue, the journal, the manifest, the
//! marks, and the segments' state.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};

use log_core::LogId;

use crate::Result;
use crate::bucket::{Mirror, attach};
use crate::dir::Dir;
use crate::file_cache::Evict;
use crate::format::LogKind;
use crate::maintenance::Maintenance;
use crate::open::{open_read_only, open_writer};
use crate::options::Options;
use crate::segments::Segments;
use crate::write::Appender;

/// What every public handle holds. The log is closed when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Store {
    pub segments: Arc<Segments>,
    /// `None` if the log is read-only.
    pub writer: Option<Writer>,
    /// `None` for a handle that the log's own background work uses, which must not keep it open.
    closer: Option<Arc<Closer>>,
}

/// The parts that only a writable log has.
#[derive(Clone)]
pub(crate) struct Writer {
    pub appender: Arc<Appender>,
    pub maintenance: Arc<Maintenance>,
}

struct Closer(Arc<Segments>, Option<Writer>);

impl Store {
    pub fn open(options: &Options, dir: &Path, kind: LogKind, id: Option<LogId>) -> Result<Self> {
        options.check()?;
        let dir =
            Dir { in_family: options.family.is_some(), ..Dir::new(options.disk.clone(), dir)? };
        let (segments, writer) = if options.read_only {
            (open_read_only(options, dir)?, None)
        } else {
            let appender = open_writer(options, dir, kind, id)?;
            let maintenance = Maintenance::new(&appender);
            (appender.segments.clone(), Some(Writer { appender, maintenance }))
        };
        let closer = Arc::new(Closer(segments.clone(), writer.clone()));
        if let Some(writer) = &writer {
            attach(&writer.maintenance.log())?;
        }
        if let Some(writer) = writer.as_ref().filter(|_| options.background) {
            writer.maintenance.start()?;
        }
        if options.disk.uses_descriptors() {
            let log: Weak<dyn Evict> = match &writer {
                Some(writer) => Arc::<Maintenance>::downgrade(&writer.maintenance),
                None => Arc::<Segments>::downgrade(&segments),
            };
            segments.dir.cache.join(log, segments.dir.in_family);
        }
        Ok(Self { segments, writer, closer: Some(closer) })
    }

    /// Opens what the bucket at `url` holds, read-only.
    pub fn open_mirror(options: &Options, url: &str) -> Result<Self> {
        let mirror = Mirror::open(url, options.bucket.open(url)?)?;
        let dir = Dir { path: url.into(), ..Dir::new(options.disk.clone(), "/".as_ref())? };
        let segments = Segments::of_mirror(dir, options, mirror);
        let closer = Some(Arc::new(Closer(segments.clone(), None)));
        Ok(Self { segments, writer: None, closer })
    }

    /// A handle that neither keeps the log open nor can close it.
    pub fn borrowed(writer: Writer) -> Self {
        Self { segments: writer.appender.segments.clone(), writer: Some(writer), closer: None }
    }

    /// The writer, if the log takes changes.
    #[inline]
    pub fn writer(&self) -> Result<&Writer> {
        let Some(writer) = &self.writer else {
            self.segments.check()?;
            return Err(self.segments.read_only());
        };
        writer.appender.check_writable().map(|()| writer)
    }

    /// The appender, if the log takes changes.
    #[inline]
    pub fn appender(&self) -> Result<&Arc<Appender>> {
        self.writer().map(|writer| &writer.appender)
    }

    pub fn close(&self) -> Result<()> {
        self.closer.as_ref().map_or(Ok(()), |closer| closer.close())
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.segments.dir.path.fmt(f)
    }
}

impl Closer {
    fn close(&self) -> Result<()> {
        let Self(segments, writer) = self;
        if segments.process.is_forked() {
            // The workers and the locks are the parent's.
            return Ok(());
        }
        if let Some(writer) = writer {
            writer.maintenance.publish_rest();
            // The sync in this is reported below. A lease that stays is ended by the next open.
            let _ = writer.appender.leave_journal();
        }
        segments.close();
        let Some(writer) = writer else { return Ok(()) };
        let Some(outcome) = writer.appender.close() else { return Ok(()) };
        writer.maintenance.stop();
        outcome
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::error!("closing {:?}: {error}", self.0.dir.path);
        }
    }
}
