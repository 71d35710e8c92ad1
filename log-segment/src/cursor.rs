//! A consumer's named, durable offset.

use log_core::Offset;

use crate::cursors::Cursors;
use crate::segments::ReadLimit;
use crate::store::Store;
use crate::wakeups::TICK;
use crate::{Error, Result};

/// Escaped, the longest name still fits in a file name.
const MAX_NAME_BYTES: usize = 80;

/// How far one consumer has got: the offset of the next entry that it needs.
///
/// Reading never moves it. Retention keeps what it has not reached.
#[derive(Clone, Debug)]
pub struct Cursor {
    store: Store,
    name: String,
}

/// What a commit requires, besides that its offset is not past the high-water mark.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Condition {
    MayBeGone,
    InTheLog,
    /// The offset is in the log, and the cursor stands here so far.
    StandsAt(Option<Offset>),
}

impl Cursor {
    pub(crate) fn new(store: Store, name: &str) -> Result<Self> {
        Self::check_name(name)?;
        Ok(Self { store, name: name.to_owned() })
    }

    /// Checks that `name` can name a cursor: it is any text of 1 to 80 bytes.
    pub fn check_name(name: &str) -> Result<()> {
        match name.len() {
            1..=MAX_NAME_BYTES => Ok(()),
            bytes => Err(Error::invalid(format!(
                "a cursor's name has 1 to {MAX_NAME_BYTES} bytes, and this one has {bytes}"
            ))),
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it stands, or `None` if it has not been committed.
    pub fn offset(&self) -> Result<Option<Offset>> {
        self.store.segments.check()?;
        Cursors(&self.store.segments).offset(&self.name)
    }

    /// Moves it, durably, to any offset from the start of the log up to the high-water mark. Below
    /// the start it fails as [`Gone`](crate::ErrorKind::Gone).
    pub fn commit(&self, offset: impl Into<Offset>) -> Result<()> {
        self.set(Condition::InTheLog, offset.into())
    }

    /// Moves it only if it stands at `expected`, where `None` means that it does not exist.
    pub fn commit_if(&self, expected: Option<Offset>, offset: impl Into<Offset>) -> Result<()> {
        self.set(Condition::StandsAt(expected), offset.into())
    }

    /// Sets it to where it stands in another copy of the log, where a trim may have passed it.
    pub(crate) fn restore(&self, offset: Offset) -> Result<()> {
        self.set(Condition::MayBeGone, offset)
    }

    fn set(&self, condition: Condition, offset: Offset) -> Result<()> {
        let (segments, name) = (&*self.store.segments, &self.name);
        let _lock = Cursors(segments).lock()?;
        // A writer that died during a truncation has left it in the manifest, and not in the marks.
        segments.follow(true)?;
        let mark = segments.state().end(ReadLimit::Committed);
        if offset > mark {
            let message =
                format!("cursor {name:?} cannot move to {offset}: the log ends at {mark}");
            return Err(Error::invalid(message));
        }
        if condition != Condition::MayBeGone {
            segments.state().check_in_log(offset)?;
        }
        if let Condition::StandsAt(expected) = condition {
            let actual = Cursors(segments).offset(name)?;
            if actual != expected {
                let show = |at: Option<Offset>| at.map_or("unset".into(), |at| format!("at {at}"));
                let (actual, expected) = (show(actual), show(expected));
                return Err(Error::conflict(format!(
                    "cursor {name:?} is {actual}, not {expected}"
                )));
            }
        }
        let register = Cursors(segments).register(name)?;
        segments.dir.with_reserve(|| register.settle())?;
        segments.dir.with_reserve(|| register.write(&offset.0.to_le_bytes()))?;
        self.store.writer.iter().for_each(|it| it.appender.wakeups.upload.run_in(TICK));
        Ok(())
    }

    /// Removes it, so that it no longer holds retention back.
    pub fn delete(&self) -> Result<()> {
        let _lock = Cursors(&self.store.segments).lock()?;
        Cursors(&self.store.segments).delete([&self.name])
    }
}
