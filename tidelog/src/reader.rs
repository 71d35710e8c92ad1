//! The blocking reader, which treats an error alike on every kind of target.

use std::time::Duration;

use crate::kind::{Kind, either};
use crate::{Entry, Offset, Result, aio, local};

/// The committed entries of a range, in order.
///
/// At the end of the log it gives `None`, and more entries once there are any: see [`Self::wait`].
/// It never steps over damage. After an error it gives `None` once, so that loops end, and then
/// tries the same offset again.
#[derive(Debug)]
pub struct Reader {
    inner: aio::Reader,
    /// What a cluster gave last. A directory's reader keeps that itself.
    #[cfg(feature = "replication")]
    last: Option<Result<Entry>>,
}

impl Reader {
    /// The offset that it reads next, which is what to commit to a cursor.
    #[inline]
    pub fn next_offset(&self) -> Offset {
        self.inner.next_offset()
    }

    /// Blocks until there is more to read. `false` after `timeout`, or at the end of the range.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        either!(&mut self.inner.kind, reader => reader.wait(timeout))
    }

    /// As `next`, but lends the entry until the next call, which makes a replay faster.
    #[inline(always)]
    pub fn next_ref(&mut self) -> Option<Result<&Entry>> {
        either!(&mut self.inner.kind, reader => reader.next_ref(), lend(reader, &mut self.last))
    }

    /// The same reader, for async code.
    #[inline]
    pub fn as_async(&mut self) -> &mut aio::Reader {
        &mut self.inner
    }

    /// If it reads a directory, the reader with the calls that only a directory's has.
    #[inline]
    pub fn local(&mut self) -> Option<&mut local::Reader> {
        either!(&mut self.inner.kind, _reader => Some(_reader), None)
    }
}

/// Not inlined, so that it adds nothing to a loop over a directory.
#[cfg(feature = "replication")]
#[inline(never)]
fn lend<'a>(
    reader: &mut crate::kind::ClusterReader,
    last: &'a mut Option<Result<Entry>>,
) -> Option<Result<&'a Entry>> {
    *last = if matches!(last, Some(Err(_))) { None } else { reader.next() };
    last.as_ref().map(|next| next.as_ref().map_err(Clone::clone))
}

impl Iterator for Reader {
    type Item = Result<Entry>;

    #[inline]
    fn next(&mut self) -> Option<Result<Entry>> {
        self.next_ref().map(Result::<&Entry>::cloned)
    }
}

impl From<aio::Reader> for Reader {
    fn from(inner: aio::Reader) -> Self {
        Self {
            inner,
            #[cfg(feature = "replication")]
            last: None,
        }
    }
}

impl From<local::Reader> for Reader {
    fn from(reader: local::Reader) -> Self {
        aio::Reader { kind: Kind::Local(reader) }.into()
    }
}

#[cfg(feature = "replication")]
impl From<crate::cluster::Reader> for Reader {
    fn from(reader: crate::cluster::Reader) -> Self {
        aio::Reader { kind: Kind::Cluster(reader.into()) }.into()
    }
}
